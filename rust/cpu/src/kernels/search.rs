//! The positions of the largest and smallest elements. NaN counts as the extreme, as in numpy.

use std::cmp::Ordering;
use std::hint::select_unpredictable;

use hilt_core::Result;
use hilt_core::schedule::Launch;

use super::reduce::{SHORT, kept};
use crate::call::{Kernel, kernel};
use crate::number::{Number, with_number};
use crate::strided::{copy_run, runs};

/// The outputs that advance together.
const COLUMNS: usize = 256;

pub(super) fn arg_extreme(launch: &Launch, largest: bool, axes: &[usize]) -> Result<Kernel> {
    with_number!(launch.inputs[0].dtype, T => match largest {
        true => search::<T>(launch, axes, |x, best| x <= best),
        false => search::<T>(launch, axes, |x, best| x >= best),
    })
}

fn search<T: Number>(
    launch: &Launch,
    axes: &[usize],
    is_beaten: impl Fn(T, T) -> bool + Send + Sync + 'static,
) -> Result<Kernel> {
    let (kept, searched) =
        (kept(launch, axes), launch.inputs[0].layout.select(axes.iter().copied()).merged());
    let (count, stride) = (searched.len(), searched.strides[searched.rank() - 1]);
    let (width, apart) = (kept.shape[kept.rank() - 1], kept.strides[kept.rank() - 1]);
    let is_across = apart.abs() < stride.abs() || searched.shape[searched.rank() - 1] < SHORT;
    let bundle = if is_across && width >= 8 && count <= u32::MAX as usize { width.min(COLUMNS) } else { 1 };
    let bundles = width.div_ceil(bundle);
    kernel(move |call| {
        // SAFETY: the two views together span the input, the searched one is not empty, and the ranges
        // partition the output.
        call.split(kept.len() / width * bundles, 4 * count * bundle, |range| unsafe {
            for index in range.map(|piece| piece / bundles * width + piece % bundles * bundle) {
                let (first, results) =
                    (call.input::<T>(0).offset(kept.position(index)), call.output::<i64>().add(index));
                if bundle == 1 {
                    let (mut best, mut best_at, mut at) = (first.read(), 0, 0);
                    runs(&searched, 0, count, |position, len| {
                        for x in (0..len as isize).map(|step| first.offset(position + step * stride).read()) {
                            if !is_beaten(x, best) && !best.is_nan() {
                                (best, best_at) = (x, at);
                            }
                            at += 1;
                        }
                    });
                    results.write(best_at);
                    continue;
                }
                let lanes = bundle.min(width - index % width);
                let (mut best, mut row, mut best_at, mut at) =
                    ([T::ZERO; COLUMNS], [T::ZERO; COLUMNS], [0u32; COLUMNS], 0);
                copy_run(first, apart, lanes, best.as_mut_ptr());
                runs(&searched, 0, count, |position, len| {
                    for step in 0..len as isize {
                        copy_run(first.offset(position + step * stride), apart, lanes, row.as_mut_ptr());
                        for ((best, best_at), &x) in best.iter_mut().zip(&mut best_at).zip(&row[..lanes]) {
                            let stays = is_beaten(x, *best) | best.is_nan();
                            *best = select_unpredictable(stays, *best, x);
                            *best_at = select_unpredictable(stays, *best_at, at);
                        }
                        at += 1;
                    }
                });
                (0..lanes).for_each(|lane| results.add(lane).write(best_at[lane].into()));
            }
            Ok(())
        })
    })
}

fn rank<T: Number>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

pub(super) fn top_k(launch: &Launch) -> Result<Kernel> {
    let (x, last) = (&launch.inputs[0].layout, launch.output.layout.rank() - 1);
    let (rows, size, k) = (x.len() / x.shape[last], x.shape[last], launch.output.layout.shape[last]);
    with_number!(launch.inputs[0].dtype, T => kernel(move |call| {
        // SAFETY: input and output are dense, each row has one task, and the scratch is filled before use.
        call.split(rows, 16 * size, |range| unsafe {
            let scratch = call.scratch(size * size_of::<i64>())?;
            for row in range {
                let values = std::slice::from_raw_parts(call.input::<T>(0).add(row * size), size);
                (0..size).for_each(|index| scratch.as_ptr().cast::<i64>().add(index).write(index as i64));
                let order = std::slice::from_raw_parts_mut(scratch.as_ptr().cast::<i64>(), size);
                let first = |a: &i64, b: &i64| rank(values[*b as usize], values[*a as usize]).then(a.cmp(b));
                order.select_nth_unstable_by(k - 1, first);
                order[..k].sort_unstable_by(first);
                order.as_ptr().copy_to_nonoverlapping(call.output::<i64>().add(row * k), k);
            }
            Ok(())
        })
    }))
}
