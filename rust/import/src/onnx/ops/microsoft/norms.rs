//! Layer normalisations of sums: of a residual, or of embeddings.

use hilt_core::prim::{Composite, Reduction};
use hilt_core::{DType, Result, ensure};
use hilt_graph::{Args, Rule, Val};

use super::operands::has_shape;
use crate::onnx::ops::{Site, unsupported};

const EPSILON: f64 = 1e-12f32 as f64;

/// A `vector` with an entry for each column of `x`, in its dtype.
fn by_column<'a>(vector: Val<'a>, x: Val<'a>) -> Val<'a> {
    let message = "gamma, beta and the bias must be vectors of the hidden size";
    vector.check(has_shape(vector, &[x.dim(-1)]), message).cast(x.dtype())
}

fn normalized<'a>(x: Val<'a>, gamma: Val<'a>, beta: Option<Val<'a>>, centred: bool, epsilon: f64) -> Val<'a> {
    let vectors: Vec<Val> = [gamma].into_iter().chain(beta).map(|vector| by_column(vector, x)).collect();
    x.composite(Composite::Normalize { centred, epsilon: (epsilon as f32).to_bits() }, &vectors)
}

fn skip<'a>(args: &Args<'a>, centred: bool, epsilon: f64) -> Result<Vec<Val<'a>>> {
    let (x, last) = (args[0].typed("floats", DType::is_float), args[0].rank_at_least(1, "the input")? - 1);
    let (beta, bias) = if centred { (args.get(3), args.get(4)) } else { (None, args.get(3)) };
    // The bias goes first, where the product that gave `x` can take it.
    let sum = (bias.map_or(x, |bias| x + by_column(bias, x)) + args[1]).widen();
    let sum = sum.check(sum.shape().same_sizes(x.shape()), "the skip must broadcast to the input");
    let [_, mean, root] = sum.normalize(&[last], centred, epsilon);
    let mean = if centred { mean } else { args.trace.zero(DType::F32).broadcast(root.shape()) };
    let y = normalized(sum, args[2], beta, centred, epsilon);
    Ok(vec![
        y.cast(x.dtype()),
        mean.cast(DType::F32),
        root.reciprocal().cast(DType::F32),
        sum.cast(x.dtype()),
    ])
}

/// The attribute, once the site is known to have the inputs that [`embed`] needs.
pub(super) fn embedding_epsilon(site: &mut Site) -> Result<f64> {
    for index in [2, 3, 5, 6] {
        ensure!(site.dtype(index).is_some(), "input {index} is missing");
    }
    let has_segments = [1, 4].map(|index| site.dtype(index).is_some());
    ensure!(has_segments[0] == has_segments[1], "segment_ids and segment_embedding go together");
    site.attrs.or("epsilon", EPSILON)
}

/// The normalised sum of the embeddings, each row's length, and the sum. `decode` gives the floats that a part of the
/// operand at some index stands for.
pub(super) fn embed<'a>(
    args: &Args<'a>,
    positions: Option<Val<'a>>,
    epsilon: f64,
    decode: impl Fn(usize, Val<'a>) -> Result<Val<'a>>,
) -> Result<Vec<Val<'a>>> {
    let ids = args[0].of_rank(2, "input_ids must be a matrix");
    let like_ids = |x: Val<'a>| {
        x.check(
            x.shape().same_sizes(ids.shape()),
            "segment_ids and the mask must have the shape of input_ids",
        )
    };
    let rows = |index: usize, indices: Val<'a>| {
        let fits = has_shape(args[index], &[args[index].dim(0), args[2].dim(-1)]);
        let table = args[index].check(fits, "the embeddings must be matrices of one width");
        decode(index, table.gather(indices, 0, 0, false))
    };
    let positions = positions.map_or(ids.dim(1).iota(), |given| {
        let fits = has_shape(given, &[args.trace.int(1), ids.dim(1)]) | given.shape().same_sizes(ids.shape());
        given.check(fits, "position_ids must be [batch or 1, sequence length]")
    });
    let sum = rows(2, ids)? + rows(3, positions)?;
    let sum = args.get(1).map_or(Ok(sum), |segments| rows(4, like_ids(segments)).map(|rows| sum + rows))?;
    let lengths = match args.get(7) {
        Some(mask) => like_ids(mask).equal(1.0).cast(DType::I32).reduce(Reduction::Sum, &[1]),
        None => args.trace.zero(DType::I32).broadcast(ids.shape().part(0, 1)),
    };
    let y = normalized(sum.widen(), decode(5, args[5])?, Some(decode(6, args[6])?), true, epsilon);
    Ok(vec![y.cast(sum.dtype()), lengths, sum])
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => {
            let (centred, epsilon) =
                (op_type == "SkipLayerNormalization", site.attrs.or("epsilon", EPSILON)?);
            Rule::many(3..=4 + usize::from(centred), 4, move |args| skip(args, centred, epsilon))
                .giving_at(1, DType::F32)
                .giving_at(2, DType::F32)
        }
        "EmbedLayerNormalization" => {
            let epsilon = embedding_epsilon(site)?;
            // It says only whether the second output's shape is inferred.
            if let other @ (..0 | 2..) = site.attrs.or("mask_index_type", 1i64)? {
                return Err(unsupported("mask_index_type", other));
            }
            Rule::many(1..=9, 3, move |args| {
                embed(args, args.get(8), epsilon, |_, x| Ok(x.typed("floats", DType::is_float)))
            })
            .like(2)
            .giving_at(1, DType::I32)
        }
        _ => return Ok(None),
    }))
}
