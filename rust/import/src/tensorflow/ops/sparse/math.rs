//! Arithmetic on sparse tensors. The host lines their values up, or puts them in groups.

use std::cmp::Ordering;

use hilt_core::prim::Reduction::{self, Max, Sum};
use hilt_core::{DType, Dim, MAX_RANK, Prim, Result, Tensor, Tensors, ensure};
use hilt_graph::library::axis;
use hilt_graph::{Args, Rule, Val};

use super::dense::to_dense;
use super::moving::{Run, picked, placed};
use super::tensor::{Sparse, parts, rank};
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{computed, integers, some, vector};

/// Merges two ordered tensors: the indices that either has, each one's values there, and whether both have them.
fn merged(operands: &[Tensor]) -> Result<Tensors> {
    let sides = [Sparse::of(operands)?, Sparse::of(&operands[3..])?];
    let [a, b] = &sides;
    ensure!(a.shape == b.shape, "the dense shapes {:?} and {:?} must be the same", a.shape, b.shape);
    let (mut indices, mut shared, mut runs) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
    loop {
        let next = [runs[0].len(), runs[1].len()];
        let order = match (next[0] < a.count, next[1] < b.count) {
            (true, true) => a.at(next[0]).cmp(b.at(next[1])),
            (true, false) => Ordering::Less,
            (false, true) => Ordering::Greater,
            (false, false) => break,
        };
        let first = usize::from(order.is_gt());
        indices.extend_from_slice(sides[first].at(next[first]));
        (first..=usize::from(order.is_ge()))
            .for_each(|side| runs[side].push(Run::one(next[side], shared.len())));
        shared.push(u8::from(order.is_eq()));
    }
    let len = shared.len();
    let values = |side: usize| placed(&[len], &operands[3 * side + 1], None, &mut runs[side].iter().copied());
    let indices = Tensor::from_slice(&[len, a.rank()], &indices)?;
    Ok(Tensors::from_iter([
        indices,
        values(0)?,
        values(1)?,
        Tensor::from_bytes(DType::Bool, &[len], &shared)?,
    ]))
}

fn lined_up<'a>(args: &Args<'a>) -> Vec<Val<'a>> {
    let indices = parts(DType::I64, rank(&args[0].fact(), &args[2].fact())).swap_remove(0);
    let results = [indices, some(args[1].dtype()), some(args[4].dtype()), some(DType::Bool)];
    computed(args.trace, &args.all()[..6], &results, |operands, _| merged(operands))
}

/// `(indices, values, shape, axes)`: the entries that differ only along `axes` are a group. Gives the groups'
/// indices, the values in order, the groups' dense shape, and the group of each value.
fn grouped(operands: &[Tensor], keeps: bool) -> Result<Tensors> {
    let (sparse, given) = (Sparse::of(operands)?.in_bounds()?, &operands[3]);
    ensure!(given.shape().len() <= 1, "the axes must be a scalar or a vector, but are {given:?}");
    let mut is_reduced = [false; MAX_RANK];
    for each in integers(given)? {
        is_reduced[axis(each, sparse.rank())?] = true;
    }
    let (reduced, kept): (Vec<usize>, Vec<usize>) = (0..sparse.rank()).partition(|&axis| is_reduced[axis]);
    let keys = sparse.entries().flat_map(|index| kept.iter().chain(&reduced).map(|&axis| index[axis]));
    let keys = Sparse { count: sparse.count, indices: keys.collect(), shape: sparse.shape.clone() };
    let order = keys.order();
    let axes = if keeps { (0..sparse.rank()).collect() } else { kept.clone() };
    let (mut indices, mut ids, mut count) = (Vec::new(), Vec::with_capacity(order.len()), 0);
    for group in order.chunk_by(|&a, &b| keys.at(a)[..kept.len()] == keys.at(b)[..kept.len()]) {
        indices.extend(axes.iter().map(|&axis| if is_reduced[axis] { 0 } else { sparse.at(group[0])[axis] }));
        ids.resize(ids.len() + group.len(), count as i64);
        count += 1;
    }
    let shape = axes.iter().map(|&axis| if is_reduced[axis] { 1 } else { sparse.shape[axis] });
    let (indices, shape) = (Tensor::from_slice(&[count, axes.len()], &indices)?, shape.collect::<Vec<_>>());
    Ok(Tensors::from_iter([indices, picked(&operands[1], &order)?, vector(&shape)?, vector(&ids)?]))
}

/// What [`grouped`] gives.
fn groups<'a>(args: &Args<'a>, axes: Val<'a>, keeps: bool) -> Result<Vec<Val<'a>>> {
    let rank = (args[2].size().demand_one()? as usize).min(MAX_RANK);
    let dropped = if keeps { Vec::new() } else { axes.demand()? };
    let is_kept = |&each: &usize| !dropped.iter().any(|&given| axis(given, rank).ok() == Some(each));
    let mut results = parts(args[1].dtype(), Dim::from((0..rank).filter(is_kept).count() as i64));
    results.push(some(DType::I64));
    Ok(computed(args.trace, &[args[0], args[1], args[2], axes], &results, move |operands, _| {
        grouped(operands, keeps)
    }))
}

/// The vector `values`, reduced into `count` groups by their `ids`.
pub(super) fn by_groups<'a>(values: Val<'a>, kind: Reduction, ids: Val<'a>, count: Val<'a>) -> Val<'a> {
    values.unsqueeze(&[1]).then(Prim::Scatter(kind), &[ids, count]).squeeze(&[1])
}

fn reduction(site: &mut Use, kind: Reduction, is_sparse: bool) -> Result<Rule> {
    let keeps = site.attrs.or("keep_dims", false)?;
    let rule = Rule::many(4..=4, if is_sparse { 3 } else { 1 }, move |args| {
        let found = groups(args, args[3], keeps)?;
        let (indices, shape) = (found[0], found[2]);
        let values = by_groups(found[1], kind, found[3], indices.dim(0));
        Ok(match is_sparse {
            true => vec![indices, values, shape],
            false => vec![to_dense([indices, shape, values, args.trace.zero(values.dtype())], false)?],
        })
    });
    Ok(if is_sparse { rule.giving_at(0, DType::I64).giving(DType::I64) } else { rule }.like(1))
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        // A sum of two entries is left out if it is below the last operand.
        "SparseAdd" => {
            site.attrs.optional::<DType>("Treal")?;
            Rule::many(7..=7, 3, |args| {
                let (found, least) = (lined_up(args), args[6].of_rank(0, "the threshold must be a scalar"));
                let sums = found[1] + found[2];
                let is_kept = !found[3] | sums.abs().greater_equal(least.only().cast(sums.dtype()));
                let kept = is_kept.then(Prim::NonZero, &[]).flat();
                Ok(vec![found[0].gather(kept, 0, 0, false), sums.gather(kept, 0, 0, false), args[2]])
            })
        }
        "SparseSparseMaximum" | "SparseSparseMinimum" => {
            let is_maximum = op_type == "SparseSparseMaximum";
            Rule::many(6..=6, 2, move |args| {
                let found = lined_up(args);
                Ok(vec![found[0], if is_maximum { found[1].max(found[2]) } else { found[1].min(found[2]) }])
            })
        }
        "SparseReduceSum" | "SparseReduceSumSparse" => reduction(site, Sum, op_type.ends_with("Sparse"))?,
        "SparseReduceMax" | "SparseReduceMaxSparse" => reduction(site, Max, op_type.ends_with("Sparse"))?,
        // As in TensorFlow, the results are in row-major order even if the entries are not.
        "SparseSoftmax" => Rule::new(3..=3, |args| {
            let has_rows = args[2].size().greater_equal(2.0);
            let found = groups(args, args.trace.int(-1).check(has_rows, "the rank must be 2 or more"), true)?;
            let (values, ids) = (found[1].typed("floats", DType::is_float), found[3]);
            let of_row = |x, kind| by_groups(x, kind, ids, found[0].dim(0)).gather(ids, 0, 0, false);
            let powers = (values - of_row(values, Max)).exp();
            Ok(powers / of_row(powers, Sum))
        })
        .like(1),
        _ => return Ok(None),
    }))
}
