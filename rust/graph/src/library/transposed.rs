//! Transposed convolution. No zero that is only a filler is multiplied, which would turn an infinity into NaN.

use hilt_core::prim::{Conv, Padding, Reduction};
use hilt_core::{DType, Prim, Result};

use super::Taps;
use crate::Val;

/// Each spatial axis may double the convolutions that the phases take.
const MAX_PHASED_RANK: usize = 6;
/// A convolution with fewer filters is thin.
const FEW_FILTERS: f64 = 8.0;
/// The most taps for each output at which a thin one is faster as a product that is then overlapped.
const MAX_SPREAD: f64 = 8.0;

/// Neighbouring phases of the stride along one axis, which have the same number of taps.
#[derive(Clone, Copy)]
struct Phases {
    first: usize,
    count: usize,
    taps: usize,
}

/// How many inputs back along spatial axis `index` a phase of so many `taps` reads.
fn reach(conv: &Conv, index: usize, taps: usize) -> usize {
    (taps - 1).saturating_mul(conv.dilations[index])
}

impl<'a> Val<'a> {
    /// The transposed convolution of channels-first images with `weights[in, out / groups, kernel...]`. Of each
    /// spatial axis, the result has the part that `parts` gives by its start and size, with zeros beyond the end.
    pub fn conv_transposed(self, weights: Self, conv: &Conv, parts: &[[Self; 2]]) -> Result<Self> {
        let rank = parts.len() + 2;
        let x = self.of_rank(rank, "the input and the weights must have one rank");
        let suits = x.dim(1).equal(weights.dim(0)) & x.dim(1).floor_mod(conv.groups as f64).equal(0.0);
        let x = x.check(suits, "the weights and the groups do not match the input's channels");
        let kernel: Vec<usize> =
            weights.shape().part(2, i64::MAX).demand()?.into_iter().map(|size| size as usize).collect();
        let steps = || kernel.iter().zip(&conv.strides).zip(&conv.dilations);
        let has_phases = steps().all(|((&size, &stride), &dilation)| size > 0 && stride.min(dilation) == 1);
        // Unequal phases are apart, and with few filters each would leave most of a kernel's lanes idle.
        let spread: f64 = steps().map(|((&size, &stride), _)| size as f64 / stride as f64).product();
        let fewest = steps().map(|((size, &stride), _)| match size % stride {
            0 => stride as f64,
            longer => longer.min(stride - longer) as f64,
        });
        let is_thin = steps().any(|((size, stride), _)| size % stride != 0)
            && weights.dim(1).less((FEW_FILTERS / fewest.product::<f64>()).ceil()).is_literally(1.0)
            && spread <= MAX_SPREAD;
        if !has_phases || is_thin || rank > MAX_PHASED_RANK {
            return x.overlapped(weights, conv, &kernel, parts);
        }
        let y = x.in_phases(weights, conv, &kernel, &[])?;
        let dims = y.dims()?;
        let joined: Vec<Val> =
            [dims[0]].into_iter().chain(dims[1..].chunks(2).map(|pair| pair[0] * pair[1])).collect();
        let whole = y.resized(&joined).move_axis(rank - 1, 1)?;
        let y =
            parts.iter().enumerate().fold(whole, |y, (index, &[start, size])| y.span(index + 2, start, size));
        let total = weights.detached().reduce(Reduction::Sum, &(0..rank).collect::<Vec<_>>());
        if total.abs().less(f64::INFINITY).is_literally(1.0) {
            return Ok(y);
        }
        // Near the ends the phases pad the input, which is harmless only with weights that are known to be finite.
        (0..parts.len()).filter(|&index| kernel[index] > conv.strides[index]).try_fold(y, |y, index| {
            let (axis, [start, size], zero) = (index + 2, parts[index], x.trace.int(0));
            let (len, stride) = (x.dim(axis as i64), conv.strides[index] as f64);
            let reach = x.trace.int(reach(conv, index, kernel[index].div_ceil(conv.strides[index])) as i64);
            let end = |from: Self, to: Self, [first, last]: [Self; 2]| {
                let mut parts = parts.to_vec();
                parts[index] = [start + first - from * stride, last - first];
                x.slice(axis, from, to, 1).overlapped(weights, conv, &kernel, &parts)
            };
            let first = (reach * stride - start).clamp(0.0, size);
            let last = (len * stride - start).clamp(first, size);
            let (before, after) =
                (end(zero, reach, [zero, first])?, end((len - reach).max(0.0), len, [last, size])?);
            Ok(x.trace.concat(&[before, y.slice(axis, first, last, 1), after], axis))
        })
    }

    /// The result as `[batch, steps, phases, steps, phases, ..., groups, channels]`, with only the `chosen` phases
    /// of the first axes. Where the stride does not divide the kernel, the first phases have one tap more.
    fn in_phases(self, weights: Self, conv: &Conv, kernel: &[usize], chosen: &[Phases]) -> Result<Self> {
        let index = chosen.len();
        let Some(&size) = kernel.get(index) else { return self.phases(weights, conv, kernel, chosen) };
        let (stride, taps) = (conv.strides[index], size / conv.strides[index]);
        let longer = Phases { first: 0, count: size % stride, taps: taps + 1 };
        let shorter = Phases { first: longer.count, count: stride - longer.count, taps };
        let part = |phases: Phases| self.in_phases(weights, conv, kernel, &[chosen, &[phases]].concat());
        if longer.count == 0 {
            return part(shorter);
        }
        let both = self.trace.concat(&[part(longer)?, part(shorter)?], 2 + 2 * index);
        // This puts its axes of size 1 in order too, so that the next join is laid out as the result is.
        Ok(both.reshape(both.shape()))
    }

    /// Each phase is a plain convolution with its share of the taps. These are computed at once, as more channels.
    fn phases(self, weights: Self, conv: &Conv, kernel: &[usize], chosen: &[Phases]) -> Result<Self> {
        let (x, trace, spatial) = (self, self.trace, kernel.len());
        let int = |value: usize| trace.int(value as i64);
        let (groups, depth, outputs) = (int(conv.groups), weights.dim(0) / int(conv.groups), weights.dim(1));
        let longest = |index: usize| reach(conv, index, kernel[index].div_ceil(conv.strides[index]));
        let steps = (0..spatial).map(|index| x.dim(index as i64 + 2) + int(longest(index)));
        let counts = || chosen.iter().map(|phases| int(phases.count));
        let sizes: Vec<Val> =
            [x.dim(0)].into_iter().chain(steps).chain([groups]).chain(counts()).chain([outputs]).collect();
        let y = if chosen.iter().any(|phases| phases.taps == 0) {
            trace.zero(x.dtype()).broadcast(trace.vector(&sizes))
        } else {
            let shared = chosen.iter().enumerate().fold(weights, |all, (index, phases)| {
                let (axis, stride) = (index + 2, conv.strides[index]);
                let rest = all.slice(axis, int(phases.first), int(kernel[index]), 1);
                rest.then(Prim::Window { axis, stride, dilation: 1 }, &[int(phases.count)]).reverse(axis)
            });
            let grouped = shared.resized(&[&[groups, depth], &shared.dims()?[1..]].concat());
            let order =
                [0].into_iter().chain(spatial + 3..2 * spatial + 3).chain([2, 1]).chain(3..spatial + 3);
            let filters = counts().fold(groups * outputs, |all, count| all * count);
            let shape: Vec<Val> =
                [filters, depth].into_iter().chain(chosen.iter().map(|phases| int(phases.taps))).collect();
            let pads = chosen
                .iter()
                .enumerate()
                .map(|(index, phases)| (reach(conv, index, phases.taps), longest(index)));
            let plain = Conv {
                strides: vec![1; spatial].into(),
                padding: Padding::Explicit(pads.collect()),
                ..conv.clone()
            };
            x.conv(grouped.transpose(order).resized(&shape), None, plain)?
                .move_axis(1, spatial + 1)?
                .resized(&sizes)
        };
        let interleaved = (1..=spatial).flat_map(|axis| [axis, spatial + 1 + axis]);
        Ok(y.transpose([0].into_iter().chain(interleaved).chain([spatial + 1, 2 * spatial + 2])))
    }

    /// One product gives what each input adds through each tap, and each output sums those that fall on it.
    fn overlapped(self, weights: Self, conv: &Conv, kernel: &[usize], parts: &[[Self; 2]]) -> Result<Self> {
        let (x, trace, spatial) = (self, self.trace, kernel.len());
        let int = |value: usize| trace.int(value as i64);
        let after = |x: Self, axis: usize| x.shape().part(axis as i64 + 1, i64::MAX).product();
        let (groups, places) = (int(conv.groups), after(x, 1));
        let depth = x.dim(1) / groups;
        let filters = weights.resized(&[groups, depth, after(weights, 0)]).transpose([0, 2, 1]);
        let products = filters.matmul(x.resized(&[x.dim(0), groups, depth, places]));
        let products = products.resized(&[x.dim(0), groups * weights.dim(1), after(weights, 1) * places]);

        let factor = |(index, &[start, size]): (usize, &[Self; 2])| {
            let (stride, dilation) = (conv.strides[index], conv.dilations[index]);
            let at = (size.iota() + start).along(index + 1, spatial + 1);
            let counted = |count: usize| int(count).iota().along(0, spatial + 1);
            let (tap, source, meets) = if dilation == 1 {
                let (back, last) = (counted(kernel[index].div_ceil(stride)), at.floor_div(int(stride)));
                let tap = at - last * int(stride) + back * int(stride);
                (tap, last - back, tap.less(int(kernel[index])))
            } else {
                let tap = counted(kernel[index]);
                let source = (at - tap * int(dilation)).floor_div(int(stride));
                (tap, source, (source * int(stride) + tap * int(dilation)).equal(at))
            };
            let offsets = tap * (after(weights, index + 2) * places) + source * after(x, index + 2);
            let inside = source.greater_equal(0.0) & source.less(x.dim(index as i64 + 2));
            Taps { offsets, weights: trace.number(1.0, x.dtype()) }.only(meets & inside)
        };
        let factors: Vec<Taps> = parts.iter().enumerate().map(factor).collect();
        products.typed("numbers", DType::is_number).blend(2, &factors, Reduction::Sum)
    }
}
