//! Ops that check, measure and rearrange tensors.

use hilt_core::{DType, Fact, Prim, Result, Tensor, ensure, error};
use hilt_graph::library::inverse;
use hilt_graph::library::{PadMode, absent, axis, unique};
use hilt_graph::{Args, Attr, Rule, Val};

use super::host::some;
use super::{Use, apply};
use crate::tensorflow::values;

/// The sizes of the blocks, and the pair that the last operand has for each.
fn blocks<'a>(args: &Args<'a>, square: Option<i64>) -> Result<(Vec<i64>, Vec<[Val<'a>; 2]>)> {
    let sizes = square.map_or_else(|| args[1].demand(), |size| Ok(vec![size; 2]))?;
    ensure!(sizes.iter().all(|&size| size > 0), "the blocks must have positive sizes");
    args[0].rank_at_least(sizes.len() + 1, "the input")?;
    let pairs = args.all()[args.all().len() - 1].flat().entries(2 * sizes.len(), "paddings or crops");
    Ok((sizes, pairs.chunks(2).map(|pair| [pair[0], pair[1]]).collect()))
}

fn space_to_batch<'a>(args: &Args<'a>, square: Option<i64>) -> Result<Val<'a>> {
    let ((sizes, pads), trace) = (blocks(args, square)?, args.trace);
    let (count, zero) = (sizes.len(), trace.zero(args[0].dtype()));
    let x = (0..count).fold(args[0], |x, axis| x.pad(axis + 1, pads[axis], PadMode::Constant, zero));
    let (dims, sizes) = (x.dims()?, Vec::from_iter(sizes.iter().map(|&size| trace.int(size))));
    let outer: Vec<Val> = (0..count).map(|axis| dims[axis + 1] / sizes[axis]).collect();
    let split: Vec<Val> = (0..count).flat_map(|axis| [outer[axis], sizes[axis]]).collect();
    let rest = &dims[count + 1..];
    let [inner, between] = [2, 1].map(|first| (0..count).map(move |axis| first + 2 * axis));
    let order = inner.chain([0]).chain(between).chain(2 * count + 1..count + dims.len());
    let batch = dims[0] * trace.vector(&sizes).product();
    Ok(x.resized(&[&dims[..1], &split, rest].concat())
        .transpose(order)
        .resized(&[&[batch], &outer[..], rest].concat()))
}

fn batch_to_space<'a>(args: &Args<'a>, square: Option<i64>) -> Result<Val<'a>> {
    let ((sizes, crops), trace, dims) = (blocks(args, square)?, args.trace, args[0].dims()?);
    let (count, sizes) = (sizes.len(), Vec::from_iter(sizes.iter().map(|&size| trace.int(size))));
    let batch = [dims[0] / trace.vector(&sizes).product()];
    let order = (0..count).flat_map(|axis| [count + 1 + axis, axis]);
    let order = [count].into_iter().chain(order).chain(2 * count + 1..count + dims.len());
    let space: Vec<Val> = (0..count).map(|axis| dims[axis + 1] * sizes[axis]).collect();
    let x = args[0].resized(&[&sizes[..], &batch, &dims[1..]].concat()).transpose(order);
    let crop = |x: Val<'a>, axis: usize| {
        let ([before, after], size) = (crops[axis], space[axis]);
        let fits = before.min(after).greater_equal(0.0) & (before + after).less_equal(size);
        x.check(fits, "the crops must lie within the input").slice(axis + 1, before, size - after, 1)
    };
    Ok((0..count).fold(x.resized(&[&batch[..], &space, &dims[count + 1..]].concat()), crop))
}

fn between_space_and_depth(site: &mut Use, to_depth: bool) -> Result<Rule> {
    let size = site.count("block_size")? as i64;
    let channel = if hilt_graph::ops::channels_last(&mut site.attrs, ["NHWC", "NCHW"])? { 3 } else { 1 };
    Ok(Rule::new(1..=1, move |args| {
        let (x, size) =
            (args[0].of_rank(4, "the input must have rank 4").move_axis(channel, 3)?, args.trace.int(size));
        let [batch, height, width, depth] = [0, 1, 2, 3].map(|axis| x.dim(axis));
        let (split, joined) = match to_depth {
            true => (
                [batch, height / size, size, width / size, size, depth],
                [batch, height / size, width / size, depth * size * size],
            ),
            false => (
                [batch, height, width, size, size, depth / size / size],
                [batch, height * size, width * size, depth / size / size],
            ),
        };
        x.resized(&split).transpose([0, 1, 3, 2, 4, 5]).resized(&joined).move_axis(3, channel)
    }))
}

/// The one diagonal that the optional operand `k` names.
fn diagonal(k: Option<Val>) -> Result<i64> {
    match k.map_or(Ok(vec![0]), Val::demand)?[..] {
        [k] => Ok(k.clamp(-1 << 32, 1 << 32)),
        [k, last] if k == last => Ok(k.clamp(-1 << 32, 1 << 32)),
        _ => Err(error!(Unimplemented, "a band of diagonals is not supported")),
    }
}

/// `matrix`, of these sizes, with `values` on diagonal `k`.
fn with_diagonal<'a>(
    values: Val<'a>,
    k: i64,
    [rows, columns]: [Val<'a>; 2],
    matrix: Val<'a>,
) -> Result<Val<'a>> {
    let (trace, last) = (values.trace, values.rank_at_least(1, "the diagonal")? - 1);
    let len = (rows + trace.int(k.min(0))).min(columns - trace.int(k.max(0)));
    let values =
        values.check(values.dim(-1).equal(len), "the diagonal must have the length that the matrix gives it");
    let (row, column) = (rows.iota().unsqueeze(&[1]), columns.iota());
    let spread = values.gather(row.min(column).min(len - 1.0), last, 0, false);
    Ok((column - row).equal(trace.int(k)).select(spread, matrix))
}

fn diagonal_of(x: Val, k: i64) -> Result<Val> {
    let (trace, rank) = (x.trace, x.rank_at_least(2, "the input")?);
    let (top, left) = (trace.int((-k).max(0)), trace.int(k.max(0)));
    let steps = (x.dim(-2) - top).min(x.dim(-1) - left).iota();
    let flat = x.resized(&[&x.dims()?[..rank - 2], &[x.dim(-2) * x.dim(-1)]].concat());
    Ok(flat.gather((steps + top) * x.dim(-1) + steps + left, rank - 2, 0, false))
}

/// The same bytes as another dtype, with a last axis more or less if that has another size.
fn bitcast(x: Val, dtype: DType) -> Result<Val> {
    let (width, trace) = (x.dtype().size() as i64, x.trace);
    let (wanted, shape) = (dtype.size() as i64, x.shape());
    let shape = match width.cmp(&wanted) {
        std::cmp::Ordering::Less => shape.part(0, -1),
        std::cmp::Ordering::Equal => shape,
        std::cmp::Ordering::Greater => trace.concat(&[shape, trace.ints(&[width / wanted])], 0),
    };
    let flat = Val::hosted(&[x], some(dtype), move |call| {
        let x = (call.read)(&call.operands[0])?;
        let bytes = x.as_bytes().ok_or_else(|| error!(InvalidType, "{x:?} is not made of plain bytes"))?;
        Tensor::from_bytes(dtype, &[bytes.len() / dtype.size()], bytes)
    });
    Ok(flat.reshape(shape))
}

/// A float as one of less precision, rounded toward zero.
fn truncate(x: Val, dtype: DType) -> Result<Val> {
    let fraction = |dtype| {
        [(DType::BF16, 7), (DType::F16, 10), (DType::F32, 23), (DType::F64, 52)]
            .into_iter()
            .find(|row| row.0 == dtype)
    };
    match fraction(x.dtype()).zip(fraction(dtype)) {
        Some(((_, bits), (_, kept))) if bits > kept => {
            let cut = bitcast(
                bitcast(x.cast(DType::F64), DType::I64)? & x.trace.int(-1 << (52 - kept)),
                DType::F64,
            )?;
            Ok(cut.cast(dtype))
        }
        _ => Ok(x.convert(dtype)),
    }
}

/// A check whose message has the strings among the inputs. The numbers are not computed.
fn assertion(site: &mut Use) -> Rule {
    fn message<'t>(inputs: impl Iterator<Item = &'t Tensor>) -> String {
        let texts =
            inputs.filter(|input| input.dtype() == DType::String).flat_map(|texts| texts.objects().take(3));
        let texts =
            texts.map(|text| String::from_utf8_lossy(&text.bytes()).chars().take(500).collect::<String>());
        format!("assertion failed: {:?}", texts.collect::<Vec<_>>())
    }
    if site.inputs.iter().any(|(fact, _)| fact.dtype == DType::String && fact.value.is_none()) {
        let result = |_: &[Fact]| Ok(vec![Fact::shaped(DType::Bool, &[])]);
        return super::hosted(1..=Rule::ANY, 1, result, |operands, _| {
            ensure!(operands[0].to_ints()? == [1], "{}", message(operands.iter()));
            Ok([Tensor::boolean(true)].into_iter().collect())
        });
    }
    let message = message(site.inputs.iter().filter_map(|(fact, _)| fact.value.as_ref()));
    site.taken = 0..1;
    Rule::unary(move |holds| holds.check(holds.only(), &message))
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "Assert" => assertion(site),
        "CheckNumerics" | "CheckNumericsV2" => {
            let message =
                format!("{:?}: a value is NaN or infinite", site.attrs.or("message", String::new())?);
            Rule::unary(move |x| x.check(x.rounded().abs().less(f64::INFINITY).flat().all(), &message))
        }
        "PreventGradient" => site.attrs.optional::<String>("message").and(site.same_as("StopGradient"))?,
        "EnsureShape" => {
            let declared = values::shape(&mut site.attrs, "shape")?;
            let fact = Fact::new(site.dtype(0), declared);
            let (message, declared) = (format!("the input must be {fact}"), fact.declared_dims());
            Rule::unary(move |x| {
                declared.as_ref().map_or(x, |declared| {
                    let (sizes, actual) =
                        (x.trace.ints(declared), x.of_rank(declared.len(), &message).shape());
                    x.check((sizes.less(0.0) | sizes.equal(actual)).all(), &message)
                        .reshape(sizes.less(0.0).select(actual, sizes))
                })
            })
        }
        "ShapeN" => {
            let dtype = site.attrs.or("out_type", DType::I32)?;
            Rule::many(0..=Rule::ANY, site.inputs.len(), move |args| {
                Ok(args.all().iter().map(|x| x.shape().cast(dtype)).collect())
            })
        }
        "ZerosLike" | "OnesLike" => {
            ensure!(site.dtype(0) != DType::Resource, Unimplemented, "handles and lists are not supported");
            site.set("dtype", Attr::DType(site.dtype(0)));
            site.same_as(op_type)?
        }
        "Empty" => {
            let (dtype, _) = (site.attrs.required("dtype")?, site.attrs.or("init", false)?);
            Rule::unary(move |sizes| sizes.trace.zero(dtype).broadcast(sizes))
        }
        "BroadcastArgs" => Rule::binary(|a, b| {
            a.trace.int(1).broadcast(a).then(Prim::Broadcast { exact: false }, &[b]).shape().cast(a.dtype())
        }),
        "Concat" => {
            let concat = site.same_as("ConcatV2")?;
            Rule::new(2..=Rule::ANY, move |args| apply(&concat, &[&args.all()[1..], &[args[0]]].concat()))
                .like(1)
        }
        "Pad" => site.same_as("PadV2")?,
        "Gather" => site.same_as("GatherV2")?,
        "Reverse" => Rule::new(2..=2, |args| {
            let flags = args[1].demand()?;
            let x = args[0].of_rank(flags.len(), "each axis needs one flag");
            Ok((0..flags.len()).filter(|&axis| flags[axis] != 0).fold(x, Val::reverse))
        }),
        "ReverseSequence" => {
            let (along, batch) = (site.attrs.required("seq_dim")?, site.attrs.or("batch_dim", 0)?);
            Rule::new(2..=2, move |args| {
                let rank = args[0].rank()?;
                let (along, batch) = (axis(along, rank)?, axis(batch, rank)?);
                ensure!(along != batch, "seq_dim and batch_dim must differ");
                let order: Vec<usize> = [batch, along]
                    .into_iter()
                    .chain((0..rank).filter(|&axis| axis != batch && axis != along))
                    .collect();
                Ok(args[0].transpose(order.iter().copied()).reverse_rows(args[1]).transpose(inverse(&order)))
            })
        }
        "SpaceToBatch" | "SpaceToBatchND" | "BatchToSpace" | "BatchToSpaceND" => {
            let square = (!op_type.ends_with("ND")).then(|| site.attrs.required("block_size")).transpose()?;
            let (count, to_batch) = (if square.is_some() { 2 } else { 3 }, op_type.starts_with("Space"));
            Rule::new(count..=count, move |args| {
                if to_batch { space_to_batch(args, square) } else { batch_to_space(args, square) }
            })
        }
        "SpaceToDepth" | "DepthToSpace" => between_space_and_depth(site, op_type == "SpaceToDepth")?,

        "MatrixBandPart" => Rule::new(3..=3, |args| {
            let (x, [below, above]) = (args[0], [1, 2].map(|side| args[side].index()));
            let offsets = x.diagonals();
            let kept = (below.less(0.0) | (-offsets).less_equal(below))
                & (above.less(0.0) | offsets.less_equal(above));
            Ok(kept.select(x, args.trace.zero(x.dtype())))
        }),
        "Diag" => Rule::new(1..=1, |args| {
            let (x, trace) = (args[0], args.trace);
            Ok(with_diagonal(x.flat(), 0, [x.size(); 2], trace.zero(x.dtype()))?
                .reshape(trace.concat(&[x.shape(); 2], 0)))
        }),
        "DiagPart" => Rule::new(1..=1, |args| {
            let half = args[0].shape().part(0, args[0].rank()? as i64 / 2);
            Ok(diagonal_of(args[0].resized(&[half.product(); 2]), 0)?.reshape(half))
        }),
        _ if op_type.starts_with("Matrix") && op_type.contains("Diag") => {
            // It says how a band of diagonals is packed.
            site.attrs.optional::<String>("align")?;
            match op_type.trim_end_matches("V2").trim_end_matches("V3") {
                "MatrixDiagPart" => Rule::new(1..=3, |args| diagonal_of(args[0], diagonal(args.get(1))?)),
                "MatrixSetDiag" => Rule::new(2..=3, |args| {
                    with_diagonal(
                        args[1],
                        diagonal(args.get(2))?,
                        [-2, -1].map(|axis| args[0].dim(axis)),
                        args[0],
                    )
                }),
                "MatrixDiag" => Rule::new(1..=5, |args| {
                    let (trace, k, len) = (args.trace, diagonal(args.get(1))?, args[0].dim(-1));
                    let [rows, columns] =
                        [2, 3].map(|index| args.get(index).map_or(trace.int(-1), Val::index));
                    let is_square = rows.less(0.0) & columns.less(0.0);
                    let sizes = [(rows, -k), (columns, k)].map(|(given, more)| {
                        given
                            .less(0.0)
                            .select(len + is_square.select(trace.int(k.abs()), trace.int(more.max(0))), given)
                    });
                    with_diagonal(args[0], k, sizes, args.get(4).unwrap_or(trace.zero(args[0].dtype())))
                }),
                _ => return Ok(None),
            }
        }

        "Unique" | "UniqueV2" | "UniqueWithCounts" | "UniqueWithCountsV2" => {
            let (dtype, outputs) =
                (site.attrs.or("out_idx", DType::I32)?, 2 + usize::from(op_type.contains("Counts")));
            let distinct = Rule::many(1..=2, outputs, move |args| {
                let along = args.get(1).map(Val::demand).transpose()?.and_then(|axes| axes.first().copied());
                let found = unique(args[0], Some(along.unwrap_or(0)), false)?;
                Ok([found[0], found[2].cast(dtype), found[3].cast(dtype)][..outputs].to_vec())
            });
            distinct.giving_from(1, dtype)
        }
        "ListDiff" => {
            let dtype = site.attrs.or("out_idx", DType::I32)?;
            Rule::many(2..=2, 2, move |args| {
                let [x, others] = [0, 1].map(|index| args[index].of_rank(1, "the inputs must be vectors"));
                let positions = absent(x, others);
                Ok(vec![args[0].gather(positions, 0, 0, false), positions.cast(dtype)])
            })
            .giving(dtype)
        }
        "Cast" if site.attrs.or("Truncate", false)? => {
            let dtype = site.attrs.required("DstT")?;
            Rule::new(1..=1, move |args| truncate(args[0], dtype)).giving(dtype)
        }
        "Bitcast" => {
            let dtype = site.attrs.required("type")?;
            Rule::new(1..=1, move |args| bitcast(args[0], dtype))
        }
        _ => return Ok(None),
    }))
}
