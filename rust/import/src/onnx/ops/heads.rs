//! What the attention operators of all domains share. Heads are `[batch, heads, steps, size]`.

use std::sync::Arc;

use hilt_core::prim::{Composite, Program, Reduction};
use hilt_core::{DType, Result};
use hilt_graph::library::AttentionStages;
use hilt_graph::{Trace, Val};

/// The score of a key that is not seen.
pub(super) const HIDDEN: f64 = f64::NEG_INFINITY;

/// The heads of `[batch, steps, heads * size]`.
pub(super) fn split<'a>(x: Val<'a>, heads: Val<'a>) -> Val<'a> {
    x.resized(&[x.dim(0), x.dim(1), heads, x.dim(2) / heads]).transpose([0, 2, 1, 3])
}

/// The inverse of [`split`].
pub(super) fn joined(y: Val) -> Val {
    y.transpose([0, 2, 1, 3]).resized(&[y.dim(0), y.dim(2), y.dim(1) * y.dim(3)])
}

/// Turns the first `width` of each head, by cosines and sines of `[batch or 1, steps, width / 2]`.
pub(super) fn rotate<'a>(x: Val<'a>, angles: [Val<'a>; 2], width: Val<'a>, interleaved: bool) -> Val<'a> {
    let (trace, start, half) = (x.trace, x.trace.int(0), width / 2.0);
    let is_whole = width.equal(x.dim(3)).is_literally(1.0);
    let turned = if is_whole { x } else { x.slice(3, start, width, 1) };
    let [cos, sin] = angles.map(|rows| {
        rows.check(rows.dim(-1).equal(half), "the caches must be half as wide as what is turned")
            .unsqueeze(&[1])
    });
    let y = if interleaved {
        let [a, b] = [0, 1].map(|first| turned.slice(3, trace.int(first), width, 2));
        let pairs = [a * cos - b * sin, a * sin + b * cos].map(|part| part.unsqueeze(&[4]));
        trace.concat(&pairs, 4).reshape(turned.shape())
    } else {
        let [cos, sin] = [cos, sin].map(|part| trace.concat(&[part, part], 3));
        let [a, b] = [turned.slice(3, half, width, 1), turned.slice(3, start, half, 1)];
        turned.precisely(|x| x.composite(Composite::Rotary, &[cos, sin, a, b].map(Val::widen)))
    };
    if is_whole { y } else { trace.concat(&[y, x.slice(3, width, x.dim(3), 1)], 3) }
}

/// `scores` brought smoothly within `softcap`, if that is positive.
pub(super) fn capped(scores: Val, softcap: f64) -> Val {
    if softcap > 0.0 { (scores / softcap).tanh() * softcap } else { scores }
}

/// How the products of queries and keys become weights. The values are of the heads' dtype, which is no half.
#[derive(Clone, Copy)]
pub(super) struct Scoring<'a> {
    pub scale: Val<'a>,
    pub softcap: f64,
    /// What is added after the cap.
    pub bias: Option<Val<'a>>,
    /// The bias may hide every key from a query, which then gives zeros.
    pub may_hide_all: bool,
}

type Programs = [Option<Arc<Program>>; 2];

impl<'a> Scoring<'a> {
    /// The composite's programs, and its operands after the queries.
    fn parts(&self, keys: Val<'a>, values: Val<'a>) -> Result<(Programs, Vec<Val<'a>>)> {
        let Scoring { scale, softcap, bias, may_hide_all } = *self;
        let seen = match bias.filter(|_| may_hide_all) {
            Some(bias) => Some(bias.reduce_keeping(Reduction::Max, &[bias.rank()? - 1])),
            None => None,
        };
        let before = Trace::program(1 + usize::from(bias.is_some()), |x| {
            x.get(1).map_or(capped(x[0], softcap), |&bias| capped(x[0], softcap) + bias)
        })?;
        let after = Trace::program(2, |x| x[1].equal(HIDDEN).select(x[0].trace.zero(DType::F32), x[0]))?;
        let programs = [(softcap > 0.0 || bias.is_some()).then_some(before), seen.and(Some(after))];
        let operands = [keys.transpose_matrix()?, values].into_iter().chain(bias).chain(seen).chain([scale]);
        Ok((programs.map(|program| program.map(Arc::new)), operands.collect()))
    }

    /// Attention as one composite. A head of the keys and values may serve several of the queries.
    pub fn attend(&self, [queries, keys, values]: [Val<'a>; 3]) -> Result<Val<'a>> {
        let (programs, operands) = self.parts(keys, values)?;
        Ok(queries.composite(Composite::Attention { programs, grouped: true }, &operands))
    }

    /// The same step by step, for an operator that shows its scores.
    pub fn stages(&self, [queries, keys, values]: [Val<'a>; 3]) -> Result<AttentionStages<'a>> {
        let (programs, operands) = self.parts(keys, values)?;
        queries.attention_stages(&programs, true, &operands)
    }
}
