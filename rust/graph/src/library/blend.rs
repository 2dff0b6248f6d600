//! Weighted sums of entries that indices name, of which resizing, sampling and overlapping are made.

use hilt_core::prim::{Composite, Reduction};
use hilt_core::{DType, Prim, Result};

use crate::Val;

/// What each point of a [blend](Val::blend) reads along one axis. Both parts are `[taps, points...]`.
#[derive(Clone, Copy)]
pub struct Taps<'a> {
    /// What each tap adds to the number of an entry, as `int64`. A negative one takes no part.
    pub offsets: Val<'a>,
    /// They may have to be broadcast to the offsets, or those to them.
    pub weights: Val<'a>,
}

impl<'a> Taps<'a> {
    /// The taps at whole `places` along an axis of `len`, whose entries are `stride` apart. Those outside it
    /// take no part.
    pub fn within(places: Val<'a>, weights: Val<'a>, len: Val<'a>, stride: Val<'a>) -> Self {
        let at = places.cast(DType::I64);
        Taps { offsets: (at.greater_equal(0.0) & at.less(len)).select(at * stride, -1.0), weights }
    }

    /// The taps at whole `places` along an axis of `len`, or at its nearest edge.
    pub fn clamped(places: Val<'a>, weights: Val<'a>, len: Val<'a>) -> Self {
        Taps { offsets: places.cast(DType::I64).min(len - 1.0).max(0.0), weights }
    }

    /// Only those for which `condition` holds. A weight of zero would still pass an infinity on, as NaN.
    pub fn only(self, condition: Val<'a>) -> Self {
        Taps { offsets: condition.select(self.offsets, -1.0), ..self }
    }
}

impl<'a> Val<'a> {
    /// [`Composite::Blend`], for every dtype and device.
    pub fn blend(self, axis: usize, factors: &[Taps<'a>], kind: Reduction) -> Result<Self> {
        let pair = |taps: &Taps<'a>| {
            let offsets = taps.offsets.then(Prim::Broadcast { exact: false }, &[taps.weights.shape()]);
            [offsets, taps.weights.broadcast(offsets.shape())]
        };
        let pairs: Vec<[Val; 2]> = factors.iter().map(pair).collect();
        Ok(self.composite(Composite::Blend { axis, kind }, pairs.as_flattened()))
    }

    /// Gathers every combination of taps, with an axis for each factor, and reduces those.
    pub(super) fn gathered(self, axis: usize, pairs: &[[Self; 2]], kind: Reduction) -> Result<Self> {
        let count = pairs.len();
        let apart = pairs.iter().enumerate().map(|(index, pair)| {
            let others: Vec<usize> = (0..count).filter(|&other| other != index).collect();
            let [offsets, weights] = pair.map(|part| part.unsqueeze(&others));
            [offsets, weights, offsets.greater_equal(0.0)]
        });
        let all = apart.reduce(|a, b| [a[0] + b[0], a[1] * b[1], a[2] & b[2]]);
        let [offsets, weights, counts] = all.expect("a blend has a factor");
        let values = self.gather(counts.select(offsets, 0.0), axis, 0, false);
        let trailing: Vec<usize> = (offsets.rank()?..values.rank()? - axis).collect();
        let [weights, counts] = [counts.select(weights, 0.0), counts].map(|part| part.unsqueeze(&trailing));
        let terms = counts.select(values, 0.0) * weights;
        let terms = if kind == Reduction::Sum { terms } else { counts.select(terms, f64::NEG_INFINITY) };
        Ok(terms.reduce(kind, &(axis..axis + count).collect::<Vec<_>>()))
    }
}
