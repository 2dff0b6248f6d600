//! Axes as users give them.

use hilt_core::prim::Axes;
use hilt_core::{Result, ensure};

/// `axis`, which counts from the end if it is negative, among `rank` axes.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    ensure!((-(rank as i64)..rank as i64).contains(&axis), "axis {axis} is out of range for rank {rank}");
    Ok(axis.rem_euclid(rank as i64) as usize)
}

/// Each of the axes once, in increasing order.
pub fn distinct_axes(given: &[i64], rank: usize) -> Result<Axes> {
    let mut axes: Axes = given.iter().map(|&each| axis(each, rank)).collect::<Result<_>>()?;
    axes.sort_unstable();
    axes.dedup();
    Ok(axes)
}

/// The same, or an error if any is given twice.
pub fn axes(given: &[i64], rank: usize) -> Result<Axes> {
    let axes = distinct_axes(given, rank)?;
    ensure!(axes.len() == given.len(), "the axes {given:?} repeat");
    Ok(axes)
}

/// The order of axes that undoes a transposition by `order`.
pub fn inverse(order: &[usize]) -> impl Iterator<Item = usize> {
    (0..order.len()).filter_map(|axis| order.iter().position(|&old| old == axis))
}
