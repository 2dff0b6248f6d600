//! `GroupQueryAttention`: a decoder's self-attention, with its rotary embedding and its cache.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Result, ensure};
use hilt_graph::{Args, Rule, Val};

use super::cache::{Positions, Step};
use super::operands::{attention_bias, factor, has_shape, head_count, refuse};
use crate::onnx::ops::heads::{HIDDEN, Scoring, capped, rotate, split};
use crate::onnx::ops::{Site, unsupported};

const PAST: [usize; 2] = [3, 4];
const SEQLENS_K: usize = 5;
const TOTAL: usize = 6;
const ANGLES: [usize; 2] = [7, 8];
const POSITION_IDS: usize = 9;
const BIAS: usize = 10;
const HEAD_SINK: usize = 11;
const QUERY_SEQLENS: usize = 16;

/// What the fourth output is.
#[derive(Clone, Copy)]
enum Shown {
    Scores,
    Weights,
}

struct GroupQueryAttention {
    heads: i64,
    groups: i64,
    scale: f64,
    softcap: f64,
    causal: bool,
    /// How many keys a query sees, with its own.
    window: Option<i64>,
    rotates: bool,
    interleaved: bool,
    smooth: bool,
    shown: Option<Shown>,
}

impl GroupQueryAttention {
    fn read(site: &mut Site) -> Result<Self> {
        let inputs = [(12, "k_scale"), (13, "v_scale"), (14, "q_norm_weight"), (15, "k_norm_weight")];
        refuse(site, &["sliding_window_cache", "kv_cache_bit_width"], &inputs)?;
        for name in ["k_quant_type", "v_quant_type"] {
            site.choice(name, &[("NONE", ())])?;
        }
        // They concern only the weights that have just been refused.
        for name in ["qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"] {
            site.attrs.optional::<f64>(name)?;
        }
        let (heads, groups) = (head_count(site, "num_heads")?, head_count(site, "kv_num_heads")?);
        ensure!(heads % groups == 0, "kv_num_heads ({groups}) must divide num_heads ({heads})");
        let missing = [(SEQLENS_K, "seqlens_k"), (TOTAL, "total_sequence_length")];
        for (index, name) in missing {
            ensure!(site.dtype(index).is_some(), "input {name} is missing");
        }
        let is_given = |index: usize| site.dtype(index).is_some();
        for ([a, b], names) in
            [([1, 2], "key and value"), (PAST, "the pasts"), (ANGLES, "cos_cache and sin_cache")]
        {
            ensure!(is_given(a) == is_given(b), "{names} go together");
        }
        let (has_angles, attrs) = (is_given(ANGLES[0]), &mut site.attrs);
        let mut is_set = |name: &str| attrs.or(name, 0i64).map(|value| value == 1);
        let (rotates, interleaved) = (is_set("do_rotary")?, is_set("rotary_interleaved")?);
        let smooth = is_set("smooth_softmax")?;
        ensure!(has_angles || !rotates, "do_rotary needs cos_cache and sin_cache");
        let window = Some(attrs.or("local_window_size", -1i64)?).filter(|&size| size >= 0);
        let causal = attrs.or("causal", true)?;
        ensure!(causal || window.is_none(), "local_window_size needs causal attention");
        let shown = match attrs.or("qk_output", 0i64)? {
            0 => None,
            1 => Some(Shown::Scores),
            2 => Some(Shown::Weights),
            other => return Err(unsupported("qk_output", other)),
        };
        let (scale, softcap) = (attrs.or("scale", 0.0)?, attrs.or("softcap", 0.0)?);
        Ok(Self { heads, groups, scale, softcap, causal, window, rotates, interleaved, smooth, shown })
    }

    /// The heads of `x` at their `positions`. Keys that another layer has cached have no steps.
    fn rotated<'a>(&self, args: &Args<'a>, x: Val<'a>, positions: &Positions<'a>) -> Val<'a> {
        if !self.rotates {
            return x;
        }
        let (start, steps) = (args.trace.int(0), x.dim(2));
        let leading = |all: Val<'a>| match all.dim(1).equal(steps).is_literally(1.0) {
            true => all,
            false => all.slice(1, start, steps, 1).resized(&[all.dim(0), steps]),
        };
        let rows = args.get(POSITION_IDS).map_or(leading(positions.queries), |given| {
            let message = "position_ids must be [batch, sequence length]";
            let given = given.index().of_rank(2, message);
            let given =
                given.check(given.dim(0).equal(x.dim(0)) & given.dim(1).greater_equal(steps), message);
            positions.is_first.select(given.at(0).at(0) + steps.iota(), leading(given))
        });
        let [cos, sin] =
            ANGLES.map(|index| args[index].of_rank(2, "cos_cache and sin_cache must be matrices"));
        let width = cos.dim(1) * 2.0;
        let x = x.check(width.less_equal(x.dim(3)), "cos_cache must be at most half as wide as a head");
        rotate(x, [cos, sin].map(|cache| cache.gather(rows, 0, 0, false)), width, self.interleaved)
    }

    /// The heads of the queries, the new keys and the new values, and their positions.
    fn inputs<'a>(&self, args: &Args<'a>) -> ([Val<'a>; 3], Positions<'a>) {
        let (trace, dtype) = (args.trace, args[0].typed("floats", DType::is_float).dtype());
        let heads_of = |index: usize, count: i64| {
            let x = args[index].typed(dtype.name(), |given| given == dtype);
            split(x.of_rank(3, "the query, key and value must have rank 3"), trace.int(count))
        };
        let (batch, steps) = (args[0].dim(0), args[0].dim(1));
        let [past, past_values] = PAST.map(|index| args.get(index).map_or(trace.int(0), |past| past.dim(2)));
        let step = Step {
            lengths: args[SEQLENS_K].index().flat() + 1.0,
            total: args[TOTAL].index().only(),
            counts: args.get(QUERY_SEQLENS).map(|counts| counts.index().flat()),
            sizes: [past, steps, args.get(1).map_or(steps, |keys| keys.dim(1))],
        };
        let positions = Positions::new(&step);
        let checked = |new: Val<'a>| {
            let counted =
                step.counts.map_or(batch, Val::size).equal(batch) & step.lengths.size().equal(batch);
            new.check(counted, "seqlens_k and query_seqlens must have an entry for each sequence")
                .check(past.equal(past_values), "past_key and past_value must be equally long")
        };
        let [q, k, v] = if args.get(1).is_some() {
            let [q, k, v] = [heads_of(0, self.heads), heads_of(1, self.groups), heads_of(2, self.groups)];
            let (new, size) = (step.sizes[2], q.dim(3));
            let [k, v] = [k, v].map(|x| {
                let fits = has_shape(x, &[batch, trace.int(self.groups), new, size]);
                let message =
                    "the key and value must have the query's batch and head size, and its steps or none";
                x.check(fits & (new.equal(steps) | new.equal(0.0)), message)
            });
            [self.rotated(args, q, &positions), self.rotated(args, k, &positions), v]
        } else {
            let part = |x: Val<'a>, start, count| x.slice(1, trace.int(start), trace.int(start + count), 1);
            let (all, turned) = (heads_of(0, self.heads + 2 * self.groups), self.heads + self.groups);
            // Queries and keys are neighbours, so one kernel turns both.
            let both = self.rotated(args, part(all, 0, turned), &positions);
            [part(both, 0, self.heads), part(both, self.heads, self.groups), part(all, turned, self.groups)]
        };
        ([q, checked(k), checked(v)], positions)
    }

    /// Which keys each query sees, unless it sees all.
    fn seen<'a>(&self, positions: &Positions<'a>) -> Option<Val<'a>> {
        let (keys, queries) = (positions.keys.iota(), positions.queries.unsqueeze(&[1, 3]));
        let limits = [
            positions.lengths.map(|lengths| keys.less(lengths.along(0, 4))),
            self.causal.then(|| keys.less_equal(queries)),
            self.window.map(|size| (queries - keys).less(keys.trace.int(size))),
        ];
        limits.into_iter().flatten().reduce(|all, each| all & each)
    }

    /// The scores, the weights and the result, where each head has one more score that weighs no value.
    fn with_sinks<'a>(
        &self,
        scoring: &Scoring<'a>,
        [q, k, v]: [Val<'a>; 3],
        sinks: Val<'a>,
    ) -> Result<[Val<'a>; 3]> {
        let (groups, steps) = (k.dim(1), q.dim(2));
        // A group's queries are the rows of one matrix, so that the cache is not repeated.
        let times = |x: Val<'a>, cache: Val<'a>| {
            let rows = x.resized(&[x.dim(0), groups, x.dim(1) / groups * steps, x.dim(3)]);
            rows.matmul(cache).reshape(x.shape_with(3, cache.dim(3)))
        };
        let scores = capped(times(q * scoring.scale, k.transpose_matrix()?), self.softcap);
        let scores = scoring.bias.map_or(scores, |bias| scores + bias);
        let sinks = sinks.along(1, 4);
        let largest = scores.reduce_keeping(Reduction::Max, &[3]).max(sinks);
        let powers = (scores - largest).exp();
        let weights = powers / (powers.reduce_keeping(Reduction::Sum, &[3]) + (sinks - largest).exp());
        Ok([scores, weights, times(weights, v)])
    }

    fn lower<'a>(&self, args: &Args<'a>) -> Result<Vec<Val<'a>>> {
        let (trace, ([q, k, v], positions)) = (args.trace, self.inputs(args));
        let [[keys, k], [values, v]] =
            [(PAST[0], k), (PAST[1], v)].map(|(past, new)| positions.extend(args.get(past), new));
        let heads @ [q, ..] = [q, k, v].map(Val::widen);
        let (seen, zero) = (self.seen(&positions), trace.zero(q.dtype()));
        let given = args.get(BIAS).map(|bias| attention_bias(bias, q, positions.keys));
        let scoring = Scoring {
            scale: factor(self.scale, q),
            softcap: self.softcap,
            bias: seen.map(|seen| seen.select(given.unwrap_or(zero), HIDDEN)).or(given),
            // Only padding is further from every key than a window reaches.
            may_hide_all: given.is_some()
                || self.window.is_some_and(|size| size == 0 || positions.lengths.is_some()),
        };
        let sinks = args.get(HEAD_SINK).map(|sinks| {
            let message = "head_sink must have an entry for each head";
            sinks.check(has_shape(sinks, &[q.dim(1)]), message).cast(q.dtype())
        });
        let (y, stages) = match sinks.or(self.smooth.then(|| zero.unsqueeze(&[0]))) {
            Some(sinks) => self.with_sinks(&scoring, heads, sinks).map(|[a, b, y]| (y, Some([a, b])))?,
            None => {
                let stages = self.shown.map(|_| scoring.stages(heads)).transpose()?;
                (scoring.attend(heads)?, stages.map(|stages| [stages.scores, stages.weights]))
            }
        };
        let shown = self.shown.zip(stages).map(|(shown, [scores, weights])| match shown {
            Shown::Scores => seen.map_or(scores, |seen| seen.select(scores, zero)),
            Shown::Weights => weights,
        });
        // The sizes are the query's own, so that later layers are seen to have the same.
        let y = y.transpose([0, 2, 1, 3]).resized(&[q.dim(0), q.dim(2), q.dim(1) * q.dim(3)]);
        let narrow = |x: Val<'a>| x.cast(args[0].dtype());
        Ok([narrow(y), keys, values].into_iter().chain(shown.map(narrow)).collect())
    }
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    if op_type != "GroupQueryAttention" {
        return Ok(None);
    }
    let attention = GroupQueryAttention::read(site)?;
    let outputs = 3 + usize::from(attention.shown.is_some());
    Ok(Some(Rule::many(1..=QUERY_SEQLENS + 1, outputs, move |args| attention.lower(args))))
}
