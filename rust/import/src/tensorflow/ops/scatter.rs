//! Writing by index, to tensors and to variables, and reducing segments.

use hilt_core::prim::Reduction::{self, Max, Min, Prod, Sum};
use hilt_core::{Prim, Result};
use hilt_graph::{Attrs, Rule, Val};

use super::{Use, apply};

/// `x` with `updates` at these row-major `positions` of its first `depth` axes.
fn write<'a>(
    x: Val<'a>,
    depth: i64,
    positions: Val<'a>,
    updates: Val<'a>,
    reduction: Option<Reduction>,
) -> Val<'a> {
    let (outer, inner) = (x.shape().part(0, depth).product(), x.shape().part(depth, i64::MAX));
    let expected = x.trace.concat(&[positions.shape(), inner], 0);
    let suits = updates.shape().same_sizes(expected) | updates.shape().dim(0).equal(0.0);
    let updates = updates.check(suits, "the updates must have one entry for each index").broadcast(expected);
    let (rows, updates) =
        (x.resized(&[outer, inner.product()]), updates.resized(&[positions.size(), inner.product()]));
    rows.scatter_rows(positions.index().in_range(outer).flat(), updates, reduction).reshape(x.shape())
}

/// `(x, indices, updates)`. With `by_coordinates`, the last axis of the indices runs over axes of `x`.
fn scatter(kind: &str, by_coordinates: bool) -> Option<Rule> {
    let (reduction, inverts) = match kind {
        "Update" => (None, false),
        "Add" | "Sub" => (Some(Sum), kind == "Sub"),
        "Mul" | "Div" => (Some(Prod), kind == "Div"),
        "Min" => (Some(Min), false),
        "Max" => (Some(Max), false),
        _ => return None,
    };
    Some(Rule::new(3..=3, move |args| {
        let (x, mut positions, mut depth) = (args[0], args[1], 1);
        if by_coordinates && positions.rank()? > 1 {
            depth = positions.dim(-1).demand_one()?;
            positions = positions.flatten_coordinates(x.shape().part(0, depth))?;
        }
        Ok(match reduction {
            Some(Sum) if inverts => write(x, depth, positions, -args[2], reduction),
            Some(_) if inverts => {
                x / write(
                    args.trace.number(1.0, x.dtype()).broadcast(x.shape()),
                    depth,
                    positions,
                    args[2],
                    reduction,
                )
            }
            _ => write(x, depth, positions, args[2], reduction),
        })
    }))
}

/// The rule that gives a tensor's or a variable's new value from its old one and the other inputs.
pub fn update(op_type: &str, attrs: &mut Attrs) -> Result<Option<Rule>> {
    if op_type == "StridedSliceAssign" {
        let slice = hilt_graph::ops::find("StridedSlice", attrs)?;
        return Ok(slice.map(|slice| {
            Rule::new(5..=5, move |args| {
                let positions = apply(
                    &slice,
                    &[args[0].size().iota().reshape(args[0].shape()), args[1], args[2], args[3]],
                )?;
                Ok(write(args[0].flat(), 1, positions, args[4].broadcast(positions.shape()), None)
                    .reshape(args[0].shape()))
            })
        }));
    }
    Ok(op_type
        .strip_prefix("Scatter")
        .and_then(|kind| scatter(kind.trim_start_matches("Nd"), kind.starts_with("Nd"))))
}

/// Reduces the entries of `x` by their `ids` into `count`, and leaves out those whose id is negative. Also
/// gives how many each had.
fn segments<'a>(x: Val<'a>, ids: Val<'a>, count: Val<'a>, kind: Reduction) -> Result<[Val<'a>; 2]> {
    let (trace, depth) = (x.trace, ids.rank()? as i64);
    let x = x.check(x.shape().part(0, depth).same_sizes(ids.shape()), "each entry needs one segment");
    let (inner, ids) = (x.shape().part(depth, i64::MAX), ids.index().flat());
    let ids = ids.less(0.0).select(count, ids.max(0.0).in_range(count.max(1.0)));
    let into = |rows: Val<'a>, kind| {
        rows.then(Prim::Scatter(kind), &[ids, count + 1.0]).slice(0, trace.int(0), count, 1)
    };
    let reduced = into(x.resized(&[ids.size(), inner.product()]), kind);
    let sizes = into(trace.int(1).broadcast(ids.shape()).unsqueeze(&[1]), Sum).flat();
    let rank = x.rank()? + 1 - depth as usize;
    Ok([reduced.reshape(trace.concat(&[count.unsqueeze(&[0]), inner], 0)), sizes.along(0, rank)])
}

fn segment_rule(op_type: &str) -> Option<Rule> {
    let (order, name) = op_type.trim_end_matches("V2").split_once("Segment")?;
    let kind = [("Sum", Sum), ("Mean", Sum), ("Prod", Prod), ("Max", Max), ("Min", Min)]
        .iter()
        .find(|own| own.0 == name)?
        .1;
    let (is_mean, has_count) = (name == "Mean", op_type.ends_with("V2") || order == "Unsorted");
    let operands = 2 + usize::from(has_count);
    let rule = Rule::new(operands..=operands, move |args| {
        let (x, ids) = (args[0], args[1].index());
        let ids = if has_count {
            ids
        } else {
            let ascends =
                ids.part(0, -1).less_equal(ids.part(1, i64::MAX)).all() & ids.greater_equal(0.0).all();
            ids.check(ascends, "the segment ids must be sorted, and not negative")
        };
        let count =
            args.get(2).map_or_else(|| ids.reduce(Max, &[0]).max(-1.0) + 1.0, |count| count.index().only());
        let [reduced, sizes] = segments(x, ids, count, kind)?;
        let largest = x.dtype().largest_float().unwrap_or(f64::MAX);
        Ok(match kind {
            Sum if is_mean => reduced / sizes.max(1.0).cast(x.dtype()),
            Max if has_count => reduced.max(-largest),
            Min if has_count => reduced.min(largest),
            Max | Min => sizes.greater(0.0).select(reduced, 0.0),
            _ => reduced,
        })
    });
    matches!(order, "" | "Unsorted").then_some(rule)
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "TensorStridedSliceUpdate" => return update("StridedSliceAssign", &mut site.attrs),
        "InvertPermutation" => Rule::unary(|order| {
            let inverse =
                write(order.trace.int(-1).broadcast(order.shape()), 1, order, order.size().iota(), None);
            inverse
                .check(inverse.greater_equal(0.0).all(), "the input must be a permutation")
                .cast(order.dtype())
        }),
        "DynamicStitch" | "ParallelDynamicStitch" => {
            let count = site.count("N")?;
            let stitch = Rule::new(2 * count..=2 * count, move |args| {
                let (trace, all) = (args.trace, args.all());
                let inner = all[count].shape().part(all[0].rank()? as i64, i64::MAX);
                let rows = |size| trace.concat(&[Val::unsqueeze(size, &[0]), inner], 0);
                let indices =
                    trace.concat(&all[..count].iter().map(|own| own.index().flat()).collect::<Vec<_>>(), 0);
                let data: Vec<Val> =
                    (0..count).map(|part| all[count + part].reshape(rows(all[part].size()))).collect();
                let blank =
                    trace.zero(data[0].dtype()).broadcast(rows(indices.reduce(Max, &[0]).max(-1.0) + 1.0));
                Ok(write(blank, 1, indices, trace.concat(&data, 0), None))
            });
            stitch.like(count)
        }
        // `(values, size, weights)`. Each row is counted apart, and without weights each value is one.
        "DenseBincount" | "Bincount" => {
            let (is_binary, is_flat) = (site.attrs.or("binary_output", false)?, op_type == "Bincount");
            let count = Rule::new(3..=3, move |args| {
                let (trace, size) = (args.trace, args[1].index());
                let values = if is_flat { args[0].flat() } else { args[0] }.index();
                let rows = values.shape().part(0, -1);
                let table = values
                    .check(values.greater_equal(0.0).flat().all(), "the values cannot be negative")
                    .resized(&[rows.product(), values.dim(-1)]);
                let bins =
                    table.less(size).select(table + rows.product().iota().unsqueeze(&[1]) * size, -1.0);
                let is_weighted = args[2].size().greater(0.0).demand_one()? == 1 && !is_binary;
                let weights = if is_weighted {
                    args[2].reshape(table.shape())
                } else {
                    trace.number(1.0, args[2].dtype()).broadcast(table.shape())
                };
                let sums = segments(weights, bins, rows.product() * size, Sum)?[0];
                Ok(if is_binary { sums.min(1.0) } else { sums }
                    .reshape(trace.concat(&[rows, size.unsqueeze(&[0])], 0)))
            });
            count.like(2)
        }
        "DynamicPartition" => {
            let count = site.count("num_partitions")?;
            Rule::many(2..=2, count, move |args| {
                let (trace, depth) = (args.trace, args[1].rank()? as i64);
                let x = args[0].check(
                    args[0].shape().part(0, depth).same_sizes(args[1].shape()),
                    "each entry needs one partition",
                );
                let parts = args[1].index().flat().in_range(trace.int(count as i64));
                let rows = x.reshape(trace.concat(&[parts.shape(), x.shape().part(depth, i64::MAX)], 0));
                Ok((0..count)
                    .map(|part| {
                        rows.gather(parts.equal(part as f64).then(Prim::NonZero, &[]).flat(), 0, 0, false)
                    })
                    .collect())
            })
        }
        _ => {
            return Ok(op_type
                .strip_prefix("TensorScatter")
                .map_or_else(|| segment_rule(op_type), |kind| scatter(kind, true)));
        }
    }))
}
