//! Quantising to bytes and back, and their exact products.

use std::sync::Arc;

use hilt_core::prim::Reduction::{Max, Min, Sum};
use hilt_core::prim::{Composite, Conv, Elementwise};
use hilt_core::{DType, Prim, Result, Shape};

use crate::Val;

impl<'a> Val<'a> {
    /// Whether it is of `uint8` or `int8`.
    pub(crate) fn is_bytes(self) -> bool {
        matches!(self.dtype(), DType::U8 | DType::I8)
    }

    /// Itself, or a type error unless it is of `uint8` or `int8`.
    pub fn bytes(self) -> Self {
        self.typed("bytes", |_| self.is_bytes())
    }

    /// These floats in steps of `scale` from `zero`, as the nearest that the integer `dtype` holds.
    pub fn quantize(self, scale: Option<Self>, zero: Option<Self>, dtype: DType) -> Self {
        let is_step = self.dtype() == DType::F32
            && matches!(dtype, DType::U8 | DType::I8)
            && zero.is_none_or(|zero| zero.dtype() == dtype);
        if is_step {
            let [scale, zero] = [(scale, 1.0), (zero, 0.0)].map(|(given, neutral)| {
                given.map_or(self.trace.number(neutral, DType::F32), |x| x.cast(DType::F32))
            });
            return self.then(Prim::elementwise(Elementwise::Quantize(dtype)), &[scale, zero]);
        }
        let [low, high] = dtype.int_range().unwrap_or([f64::MIN, f64::MAX]);
        let whole = scale.map_or(self, |scale| self / scale).widen().round();
        let shifted = zero.map_or(whole, |zero| whole + zero.cast(whole.dtype())).clamp(low, high);
        if dtype.is_small() { shifted.cast(DType::I8) } else { shifted }.cast(dtype)
    }

    /// The `float32`s that these codes stand for, which count steps of `scale` from `zero`.
    pub fn dequantize(self, scale: Self, zero: Option<Self>) -> Self {
        let (scale, zero) = (scale.cast(DType::F32), zero.map(|zero| zero.cast(DType::F32)));
        if self.is_bytes() {
            let zero = zero.unwrap_or(self.trace.zero(DType::F32));
            return self.then(Prim::elementwise(Elementwise::Dequantize(self.dtype())), &[scale, zero]);
        }
        let x = self.cast(DType::F32);
        zero.map_or(x, |zero| x - zero) * scale
    }

    /// The least and the greatest of all its elements.
    pub fn extremes(self) -> Result<[Self; 2]> {
        let both = self.composite(Composite::Extremes { axes: self.rank()? }, &[]);
        Ok([both.at(0), both.at(1)])
    }

    /// The definition of [`Composite::Extremes`].
    pub(super) fn reduced_to_extremes(self, axes: usize) -> Result<Self> {
        let kept = self.rank_at_least(axes, "the input")? - axes;
        let axes: Shape = (kept..kept + axes).collect();
        Ok(self.trace.concat(&[Min, Max].map(|kind| self.reduce(kind, &axes).unsqueeze(&[kept])), kept))
    }

    /// This zero point, unless it is known to be all zeros.
    pub fn unless_zeros(self) -> Option<Self> {
        (!self.cast(DType::Bool).flat().reduce(Max, &[0]).is_literally(0.0)).then_some(self)
    }

    /// These bytes and their `zero` as `dtype`, with the same differences. Flipping the top bit moves a byte by 128.
    fn recoded(self, zero: Option<Self>, dtype: DType) -> [Self; 2] {
        let (x, shift) = (self.bytes(), if dtype == DType::U8 { 128.0 } else { -128.0 });
        let zero = zero.map_or(x.trace.zero(DType::I32), |zero| zero.cast(DType::I32));
        if x.dtype() == dtype { [x, zero] } else { [x.cast(dtype) ^ shift, zero + shift] }
    }

    /// The `int32` product of two matrices of bytes, each less its zero point, which is multiplied out.
    pub fn byte_matmul(self, other: Self, zeros: [Option<Self>; 2]) -> Self {
        // The kernel takes unsigned bytes by signed ones.
        let ([a, a_zero], [b, b_zero]) =
            (self.recoded(zeros[0], DType::U8), other.recoded(zeros[1], DType::I8));
        let (a_zero, b_zero) = (a_zero.unless_zeros(), b_zero.unless_zeros());
        let total = |x: Self, from_end: usize| {
            let sums =
                x.rank().map(|rank| x.cast(DType::I32).reduce_keeping(Sum, &[rank.saturating_sub(from_end)]));
            x.trace.or_fail(sums)
        };
        let y = match self.trace.target().multiplies_bytes() {
            true => a.matmul(b),
            false => a.cast(DType::I32).matmul(b.cast(DType::I32)),
        };
        let y = b_zero.map_or(y, |zero| y - total(a, 1) * zero);
        let Some(a_zero) = a_zero else { return y };
        y - a_zero * b_zero.map_or(total(b, 2), |zero| total(b, 2) - zero * a.dim(-1).cast(DType::I32))
    }

    /// The `int32` convolution of bytes, each less its zero point. The weights may have one for each filter.
    pub fn byte_conv(self, weights: Self, zeros: [Option<Self>; 2], conv: Conv) -> Result<Self> {
        let (trace, x, weights) = (self.trace, self.bytes(), weights.bytes());
        let like = |zero: Self, bytes: Self| zero.typed(bytes.dtype().name(), |dtype| dtype == bytes.dtype());
        let x_zero = zeros[0].map_or(trace.zero(x.dtype()), |zero| like(zero, x).only());
        let [weights, w_zero] = weights.recoded(zeros[1].map(|zero| like(zero, weights).flat()), DType::I8);
        let w_zero = w_zero.cast(DType::I8).broadcast(weights.shape().part(0, 1));
        if trace.target().multiplies_bytes() {
            return Ok(x.then(Prim::Conv(Arc::new(conv)), &[weights, x_zero, w_zero]));
        }
        // `float32` holds every sum of this many products exactly, and has the faster kernels.
        if weights.shape().part(1, i64::MAX).product().demand_one()? <= (1 << 24) / (255 * 255) {
            let [x, x_zero, weights, w_zero] = [x, x_zero, weights, w_zero].map(|part| part.cast(DType::F32));
            let filters = weights - w_zero.along(0, conv.strides.len() + 2);
            return Ok((x - x_zero).conv(filters, None, conv)?.cast(DType::I32));
        }
        let groups = trace.int(conv.groups as i64);
        let zeros = [x_zero, w_zero.resized(&[groups, trace.int(1), weights.dim(0) / groups])].map(Some);
        x.conv_by(weights, &conv, x_zero, |rows, filters| rows.byte_matmul(filters, zeros))
    }
}
