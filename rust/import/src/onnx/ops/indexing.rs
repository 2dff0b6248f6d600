//! Gathers and scatters.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Prim, Result, ensure};
use hilt_graph::library::axis;
use hilt_graph::{Args, Rule, Val};

use super::Site;

/// The entries of `x` along `axis` that `indices` name, which has an index for each element of the result.
fn gather_elements<'a>(x: Val<'a>, indices: Val<'a>, axis: usize) -> Result<Val<'a>> {
    let (last, zero) = (x.rank()? - 1, x.trace.int(0));
    let indices = indices.of_rank(last + 1, "the indices must have the rank of the data");
    let others = (0..=last).filter(|&other| other != axis);
    let x = others.fold(x, |x, other| x.slice(other, zero, indices.dim(other as i64), 1));
    x.move_axis(axis, last)?.gather(indices.move_axis(axis, last)?, last, last, true).move_axis(last, axis)
}

/// What a scatter does with the entries that are already there.
#[derive(Clone, Copy)]
enum Merge {
    Replace,
    Reduce(Reduction),
    Mean,
}

impl Merge {
    fn scatter<'a>(self, rows: Val<'a>, positions: Val<'a>, updates: Val<'a>) -> Val<'a> {
        match self {
            Merge::Replace => rows.scatter_rows(positions, updates, None),
            Merge::Reduce(kind) => rows.scatter_rows(positions, updates, Some(kind)),
            Merge::Mean => rows.average_rows(positions, updates),
        }
    }
}

fn scatter_elements<'a>(args: &Args<'a>, axis: usize, reduction: Merge) -> Result<Val<'a>> {
    let (x, rank) = (args[0], args[0].rank()?);
    let indices = args[1].of_rank(rank, "the indices must have the rank of the data");
    let updates = args[2].check(args[2].shape().same_sizes(indices.shape()), "each index needs one update");
    let positions = x.dims()?.into_iter().enumerate().fold(args.trace.int(0), |position, (along, size)| {
        let counted = || indices.dim(along as i64).iota().along(along, rank);
        position * size + if along == axis { indices.wrapped(size) } else { counted() }.in_range(size)
    });
    let [column, updates] = [x, updates].map(|all| all.flat().unsqueeze(&[1]));
    Ok(reduction.scatter(column, positions.flat(), updates).reshape(x.shape()))
}

fn scatter_nd<'a>(args: &Args<'a>, reduction: Merge) -> Result<Val<'a>> {
    let (shape, depth) = (args[0].shape(), args[1].dim(-1).demand_one()?);
    ensure!(depth <= args[0].rank()? as i64, "{depth} coordinates are too many for {}", args[0].fact());
    let (outer, inner) = (shape.part(0, depth), shape.part(depth, i64::MAX));
    let positions = args[1].wrapped(outer).flatten_coordinates(outer)?;
    let expected = args.trace.concat(&[positions.shape(), inner], 0);
    let updates = args[2].check(args[2].shape().same_sizes(expected), "each index needs one update");
    let (rows, updates) = (
        args[0].resized(&[outer.product(), inner.product()]),
        updates.resized(&[positions.size(), inner.product()]),
    );
    Ok(reduction.scatter(rows, positions.flat(), updates).reshape(shape))
}

/// Writes each batch's update along `axis` from its own start.
fn write_cache<'a>(args: &Args<'a>, axis: usize, circular: bool) -> Result<Val<'a>> {
    let (cache, rank) = (args[0], args[0].rank()?);
    ensure!(axis > 0, "the first axis is the batch");
    let (size, count) = (cache.dim(axis as i64), args[1].dim(axis as i64));
    let starts = args.get(2).map_or(args.trace.ints(&[0]), Val::index);
    let fits = if circular {
        count.less_equal(size)
    } else {
        (starts.greater_equal(0.0) & (starts + count).less_equal(size)).all()
    };
    let places = size.iota().along(axis, rank);
    let offset = places - starts.check(fits, "the update does not fit the cache").along(0, rank);
    let offset = if circular { offset.floor_mod(size) } else { offset };
    let sources = (offset.greater_equal(0.0) & offset.less(count)).select(offset + size, places);
    gather_elements(args.trace.concat(&[cache, args[1]], axis), sources.broadcast(cache.shape()), axis)
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    use Reduction::*;
    let reductions = [
        ("none", Merge::Replace),
        ("add", Merge::Reduce(Sum)),
        ("mul", Merge::Reduce(Prod)),
        ("max", Merge::Reduce(Max)),
        ("min", Merge::Reduce(Min)),
        ("mean", Merge::Mean),
    ];
    let attrs = &mut site.attrs;
    Ok(Some(match op_type {
        "Gather" => {
            let given = attrs.or("axis", 0)?;
            Rule::new(2..=2, move |args| Ok(args[0].gather(args[1], axis(given, args[0].rank()?)?, 0, true)))
        }
        "GatherElements" => {
            let given = attrs.or("axis", 0)?;
            Rule::new(2..=2, move |args| gather_elements(args[0], args[1], axis(given, args[0].rank()?)?))
        }
        "GatherND" => {
            let batch: usize = attrs.or("batch_dims", 0)?;
            Rule::new(2..=2, move |args| {
                let first = args.trace.int(batch as i64);
                let sizes = args[0].shape().slice(0, first, first + args[1].dim(-1), 1);
                args[0].gather_nd(args[1].wrapped(sizes), batch)
            })
        }
        "Scatter" | "ScatterElements" => {
            let (given, reduction) = (attrs.or("axis", 0)?, site.choice("reduction", &reductions)?);
            Rule::new(3..=3, move |args| scatter_elements(args, axis(given, args[0].rank()?)?, reduction))
        }
        "ScatterND" => {
            let reduction = site.choice("reduction", &reductions)?;
            Rule::new(3..=3, move |args| scatter_nd(args, reduction))
        }
        "TensorScatter" => {
            let (given, circular) =
                (attrs.or("axis", -2)?, site.choice("mode", &[("linear", false), ("circular", true)])?);
            Rule::new(2..=3, move |args| write_cache(args, axis(given, args[0].rank()?)?, circular))
        }
        "OneHot" => {
            let given = attrs.or("axis", -1)?;
            let wraps = site.opset >= 11;
            Rule::new(3..=3, move |args| {
                let (indices, depth) = (args[0].cast(DType::I64), args[1].only().cast(DType::I64));
                let values = args[2].resized(&[args.trace.int(2)]);
                let indices = if wraps { indices.wrapped(depth) } else { indices };
                indices.one_hot(depth, axis(given, args[0].rank()? + 1)?, values.at(1), values.at(0))
            })
            .like(2)
        }
        "Compress" => {
            let given: Option<i64> = attrs.optional("axis")?;
            Rule::new(2..=2, move |args| {
                let kept = args[1]
                    .of_rank(1, "the condition must be a vector")
                    .then(Prim::NonZero, &[])
                    .squeeze(&[1]);
                Ok(match given {
                    Some(given) => args[0].gather(kept, axis(given, args[0].rank()?)?, 0, false),
                    None => args[0].flat().gather(kept, 0, 0, false),
                })
            })
        }
        "ReverseSequence" => {
            let (batch, time): (usize, usize) = (attrs.or("batch_axis", 1)?, attrs.or("time_axis", 0)?);
            ensure!(
                batch.min(time) == 0 && batch.max(time) == 1,
                "the batch and the time must be axes 0 and 1"
            );
            Rule::new(2..=2, move |args| {
                args[0].move_axis(batch, 0)?.reverse_rows(args[1]).move_axis(0, batch)
            })
        }
        _ => return Ok(None),
    }))
}
