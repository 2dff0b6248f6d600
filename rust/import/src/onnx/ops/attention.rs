//! Attention and rotary embeddings.

use hilt_core::{DType, Result, ensure, error};
use hilt_graph::library::PadMode;
use hilt_graph::{Args, Rule, Val};

use super::heads::{HIDDEN, Scoring, capped, joined, rotate, split};
use super::{Site, unsupported};

/// `[batch, heads, steps, size]`, from that or from `[batch, steps, heads * size]`.
fn split_heads(x: Val, heads: Option<usize>) -> Result<Val> {
    if x.rank()? != 3 {
        return Ok(x.of_rank(4, "the inputs must have rank 3 or 4"));
    }
    let heads =
        heads.ok_or_else(|| error!(InvalidArgument, "an input of rank 3 needs its number of heads"))?;
    Ok(split(x, x.trace.int(heads as i64)))
}

/// `y` in the form that `x` was given in.
fn join_heads<'a>(y: Val<'a>, x: Val<'a>) -> Result<Val<'a>> {
    Ok(if x.rank()? == 3 { joined(y) } else { y })
}

struct Attention {
    heads: [Option<usize>; 2],
    scale: Option<f64>,
    softcap: f64,
    /// How far back and how far ahead a query sees.
    reach: [Option<i64>; 2],
    precision: Option<DType>,
    /// Which stage of the scores is the last output.
    shown: usize,
}

impl Attention {
    /// What is added to the scores, if anything.
    fn bias<'a>(&self, args: &Args<'a>, queries: Val<'a>, keys: Val<'a>) -> Result<Option<Val<'a>>> {
        let (trace, dtype) = (args.trace, args[0].dtype());
        let hiding = |seen: Val<'a>| seen.select(trace.zero(dtype), HIDDEN);
        let mut parts = Vec::new();
        if let Some(mask) = args.get(3) {
            let mask = if mask.dtype() == DType::Bool { hiding(mask) } else { mask.cast(dtype) };
            let (last, short) = (mask.rank_at_least(1, "the mask")? - 1, (keys - mask.dim(-1)).max(0.0));
            parts.push(mask.pad(last, [trace.int(0), short], PadMode::Constant, trace.number(HIDDEN, dtype)));
        }
        let lengths = args.get(6).map(|lengths| lengths.index().along(0, 4));
        parts.extend(lengths.map(|lengths| hiding(keys.iota().less(lengths))));
        let earlier =
            lengths.map_or(args.get(4).map_or(trace.int(0), |past| past.dim(2)), |lengths| lengths - queries);
        let ahead = keys.iota() - queries.iota().unsqueeze(&[1]) - earlier;
        parts.extend(self.reach[0].map(|back| hiding(ahead.greater_equal(trace.int(-back)))));
        parts.extend(self.reach[1].map(|forward| hiding(ahead.less_equal(trace.int(forward)))));
        Ok(parts.into_iter().reduce(|sum, part| sum + part))
    }

    fn lower<'a>(&self, args: &Args<'a>) -> Result<Vec<Val<'a>>> {
        ensure!(args.get(4).is_some() == args.get(5).is_some(), "past_key and past_value go together");
        ensure!(args.get(4).and(args.get(6)).is_none(), "nonpad_kv_seqlen cannot be given with a past");
        let (trace, q) = (args.trace, split_heads(args[0], self.heads[0])?);
        let present = |index: usize| {
            let new = split_heads(args[index], self.heads[1])?;
            Ok::<_, hilt_core::Error>(args.get(index + 3).map_or(new, |past| trace.join(&[past, new], 2)))
        };
        let (keys, values) = (present(1)?, present(2)?);
        let is_double =
            [q.dtype(), values.dtype(), self.precision.unwrap_or(DType::F32)].contains(&DType::F64);
        let dtype = if is_double { DType::F64 } else { DType::F32 };
        // Each side takes a root of the scale, so that neither overflows where their product does not.
        let usual = q.dim(3).cast(DType::F32).sqrt().reciprocal();
        let scale = self.scale.map_or(usual, |scale| trace.number(scale, DType::F32));
        let [left, right] =
            [scale.abs().sqrt() * scale.sign(), scale.abs().sqrt()].map(|root| root.cast(dtype));
        let bias = self.bias(args, q.dim(2), keys.dim(2))?.map(|bias| bias.cast(dtype));
        let like_queries = |x: Val<'a>| x.typed(&q.dtype().to_string(), |given| given == q.dtype());
        let [queries, k, v] =
            [q.typed("floats", DType::is_float), like_queries(keys), values].map(|x| x.cast(dtype));
        let scoring = Scoring { scale: right, softcap: self.softcap, bias, may_hide_all: true };
        let heads = [queries * left, k, v];
        let (stages, y) = (scoring.stages(heads)?, scoring.attend(heads)?);
        let shown =
            [stages.product, capped(stages.product, self.softcap), stages.scores, stages.weights][self.shown];
        Ok(vec![join_heads(y.cast(q.dtype()), args[0])?, keys, values, shown.cast(q.dtype())])
    }
}

fn rotary<'a>(args: &Args<'a>, heads: Option<usize>, interleaved: bool, width: usize) -> Result<Val<'a>> {
    let x = split_heads(args[0], heads)?;
    let width = if width == 0 { x.dim(3) } else { args.trace.int(width as i64) };
    let angles = [args[1], args[2]]
        .map(|cache| args.get(3).map_or(cache, |positions| cache.gather(positions, 0, 0, false)));
    join_heads(rotate(x, angles, width, interleaved), args[0])
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    let attrs = &mut site.attrs;
    Ok(Some(match op_type {
        "Attention" => {
            let [back, ahead] = [attrs.or("left_window_size", -1)?, attrs.or("right_window_size", -1i64)?];
            ensure!(back.min(ahead) >= -1, "a window's size cannot be below -1");
            let ahead = if attrs.or("is_causal", false)? { 0 } else { ahead };
            let attention = Attention {
                heads: [attrs.optional("q_num_heads")?, attrs.optional("kv_num_heads")?],
                scale: attrs.optional("scale")?,
                softcap: attrs.or("softcap", 0.0)?,
                reach: [back, ahead].map(|reach| (reach >= 0).then_some(reach)),
                shown: attrs.or("qk_matmul_output_mode", 0)?,
                precision: site.dtype_attr("softmax_precision")?,
            };
            if attention.shown > 3 {
                return Err(unsupported("qk_matmul_output_mode", attention.shown));
            }
            Rule::many(3..=7, 4, move |args| attention.lower(args))
        }
        "RotaryEmbedding" => {
            let (heads, interleaved) = (attrs.optional("num_heads")?, attrs.or("interleaved", false)?);
            let width = attrs.or("rotary_embedding_dim", 0)?;
            Rule::new(3..=4, move |args| rotary(args, heads, interleaved, width))
        }
        _ => return Ok(None),
    }))
}
