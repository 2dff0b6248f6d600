//! Sliding windows, and convolution.

use std::sync::Arc;

use hilt_core::prim::{Conv, Padding};
use hilt_core::{DType, Fact, Prim, Result, ensure};

use super::PadMode;
use crate::Val;

/// The padding before and after spatial axis `index`, whose size is `len`, for a `kernel` before dilation.
pub(super) fn pads<'a>(geometry: &Conv, index: usize, len: Val<'a>, kernel: usize) -> [Val<'a>; 2] {
    let trace = len.trace;
    if let Padding::Explicit(pads) = &geometry.padding {
        return [pads[index].0, pads[index].1].map(|pad| trace.int(pad as i64));
    }
    let step = trace.int(geometry.strides[index].max(1) as i64);
    let span = kernel.saturating_sub(1) as f64 * geometry.dilations[index] as f64 + 1.0;
    let total = ((len - 1.0).floor_div(step) * step + span - len).max(0.0);
    let less = total / 2.0;
    if geometry.padding == Padding::SameUpper { [less, total - less] } else { [total - less, less] }
}

impl<'a> Val<'a> {
    /// The windows of `geometry`, with one new last axis for each size of `kernel`.
    pub fn windows(self, geometry: &Conv, kernel: &[usize], fill: Self) -> Self {
        let axes = geometry.axes();
        let axes = || axes[1..=kernel.len()].iter().copied().enumerate();
        // Padding copies, so all of it comes before any window multiplies the elements.
        let padded = axes().fold(self, |x, (index, axis)| {
            x.pad(axis, pads(geometry, index, self.dim(axis as i64), kernel[index]), PadMode::Constant, fill)
        });
        axes().fold(padded, |x, (index, axis)| {
            let (stride, dilation) = (geometry.strides[index], geometry.dilations[index]);
            x.then(Prim::Window { axis, stride, dilation }, &[self.trace.int(kernel[index] as i64)])
        })
    }

    /// Itself, or an error unless with its padding it holds a whole window of the `weights` of `conv`.
    pub fn long_enough(self, weights: Self, conv: &Conv) -> Self {
        let Padding::Explicit(pads) = &conv.padding else { return self };
        let x = self.of_rank(pads.len() + 2, "the input and the weights must have one rank");
        pads.iter().zip(&conv.axes()[1..]).enumerate().fold(
            x,
            |checked, (index, (&(before, after), &axis))| {
                let span = (weights.dim(index as i64 + 2) - 1.0) * conv.dilations[index] as f64 + 1.0;
                let least = span - (before as f64 + after as f64);
                checked.check(least.less_equal(x.dim(axis as i64)), "the input is shorter than the kernel")
            },
        )
    }

    /// [`Prim::Conv`], for every dtype.
    pub fn conv(self, weights: Self, bias: Option<Self>, conv: Conv) -> Result<Self> {
        let dtype = self.dtype();
        let operands: Vec<Val> = [weights].into_iter().chain(bias).collect();
        let prim = Prim::Conv(Arc::new(conv.clone()));
        if dtype == DType::F32 || dtype.is_half() {
            let product = || self.trace.or_fail(self.conv_as_product(weights, bias, &conv));
            return Ok(self.then(prim, &operands).differentiated_as(product));
        }
        let as_f32 = |x: &Val| Fact::new(DType::F32, x.fact().dims);
        prim.infer(
            &[self].iter().chain(&operands).map(as_f32).collect::<Vec<_>>().iter().collect::<Vec<_>>(),
        )?;
        self.conv_as_product(weights, bias, &conv)
    }

    /// It serves the dtypes without a kernel, and gradients.
    fn conv_as_product(self, weights: Self, bias: Option<Self>, conv: &Conv) -> Result<Self> {
        let result = self.conv_by(weights, conv, self.trace.zero(self.dtype()), Val::matmul)?;
        let rank = conv.strides.len() + 2;
        Ok(bias.map_or(result, |bias| result + bias.along(conv.axes()[rank - 1], rank)))
    }

    /// Each window, padded with `fill`, becomes a row of a matrix product with one batch for each group.
    pub(crate) fn conv_by(
        self,
        weights: Self,
        conv: &Conv,
        fill: Self,
        multiply: impl FnOnce(Self, Self) -> Self,
    ) -> Result<Self> {
        let trace = self.trace;
        let (order, spatial) = (conv.axes(), conv.strides.len());
        let kernel: Vec<usize> =
            weights.shape().part(2, i64::MAX).demand()?.into_iter().map(|size| size as usize).collect();
        ensure!(
            kernel.len() == spatial,
            "the weights {} do not suit a {spatial}-D convolution",
            weights.fact()
        );
        let groups = trace.int(conv.groups as i64);
        let x = self.of_rank(order.len(), "the input and the weights must have one rank");
        let x = x.check(
            x.dim(order[spatial + 1] as i64).equal(weights.dim(1) * groups),
            "the weights do not match the input's channels",
        );
        let windows = x
            .windows(conv, &kernel, fill)
            .transpose(order.iter().copied().chain(order.len()..order.len() + spatial));
        let (positions, depth) =
            (windows.shape().part(0, spatial as i64 + 1), weights.shape().part(1, i64::MAX).product());
        let rows = windows.resized(&[positions.product(), groups, depth]).transpose([1, 0, 2]);
        let filters = weights.resized(&[groups, weights.dim(0) / groups, depth]).transpose([0, 2, 1]);
        let result = multiply(rows, filters)
            .transpose([1, 0, 2])
            .reshape(trace.concat(&[positions, weights.shape().part(0, 1)], 0));
        Ok(result.transpose(super::inverse(&order)))
    }
}
