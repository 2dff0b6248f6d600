//! Convolution and pooling.

use std::sync::Arc;

use hilt_core::prim::{Conv, Padding, Product, Reduction};
use hilt_core::{DType, Fact, Prim, Result, ensure};

use super::PadMode;
use crate::Val;

/// What a pooling window gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    /// Its largest element.
    Max,
    /// The mean of its elements that are not padding.
    Average,
}

impl<'a> Val<'a> {
    /// The windows of `geometry`, with one new last axis for each size of `kernel`.
    pub fn windows(self, geometry: &Conv, kernel: &[usize], fill: Self) -> Self {
        let (trace, mut x) = (self.trace, self);
        for (index, &axis) in geometry.axes()[1..=kernel.len()].iter().enumerate() {
            let (size, stride, dilation) =
                (kernel[index], geometry.strides[index], geometry.dilations[index]);
            let pads = match &geometry.padding {
                Padding::Explicit(pads) => [pads[index].0, pads[index].1].map(|pad| trace.int(pad as i64)),
                same => {
                    let (len, step) = (self.dim(axis as i64), trace.int(stride.max(1) as i64));
                    let span = size.saturating_sub(1) as f64 * dilation as f64 + 1.0;
                    let total = ((len - 1.0).floor_div(step) * step + span - len).max(0.0);
                    let less = total / 2.0;
                    if *same == Padding::SameUpper { [less, total - less] } else { [total - less, less] }
                }
            };
            x = x
                .pad(axis, pads, PadMode::Constant, fill)
                .then(Prim::Window { axis, size, stride, dilation }, &[]);
        }
        x
    }

    /// Pools windows of `kernel`. The geometry's groups are not used.
    pub fn pool(self, pooling: Pooling, geometry: &Conv, kernel: &[usize]) -> Self {
        let (trace, rank) = (self.trace, kernel.len() + 2);
        let x = self.of_rank(rank, &format!("the input must have rank {rank}"));
        let within: Vec<usize> = (rank..rank + kernel.len()).collect();
        if pooling == Pooling::Max {
            let lowest = trace.number(f64::NEG_INFINITY, x.dtype());
            let windows = x.typed("numbers", DType::is_number).windows(geometry, kernel, lowest);
            // The first of equal elements takes the whole gradient.
            return windows.reduce(Reduction::Max, &within).differentiated_as(|| {
                let area = trace.ints(&[kernel.iter().product::<usize>() as i64]);
                let flat = windows.reshape(trace.concat(&[windows.shape().part(0, rank as i64), area], 0));
                flat.gather(flat.reduce(Reduction::ArgMax, &[rank]), rank, rank, false)
            });
        }
        x.precisely(|x| {
            let sum =
                |x: Self| x.windows(geometry, kernel, trace.zero(x.dtype())).reduce(Reduction::Sum, &within);
            let spatial = |axis| geometry.axes()[1..rank - 1].contains(&axis);
            let plane: Vec<Val> =
                (0..rank).map(|axis| if spatial(axis) { x.dim(axis as i64) } else { trace.int(1) }).collect();
            sum(x) / sum(trace.number(1.0, x.dtype()).broadcast(trace.vector(&plane)))
        })
    }

    /// [`Prim::Conv`], for every dtype.
    pub fn conv(self, weights: Self, bias: Option<Self>, conv: Conv) -> Result<Self> {
        let dtype = self.dtype();
        let operands: Vec<Val> = [weights].into_iter().chain(bias).collect();
        let prim = Prim::Conv(Arc::new(conv.clone()), Product::default());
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

    /// The transposed convolution of channels-first images with `weights[in, out / groups, kernel...]`,
    /// before any padding is cut off. It may end in more zeros.
    ///
    /// Each phase of the stride is a plain convolution with its share of the taps. All are computed at once,
    /// as more channels, and then interleaved.
    pub fn conv_transposed(self, weights: Self, conv: &Conv) -> Result<Self> {
        let (x, trace, spatial) = (self, self.trace, conv.strides.len());
        let int = |value: usize| trace.int(value as i64);
        let (groups, outputs, zero) = (int(conv.groups), weights.dim(1), trace.zero(weights.dtype()));
        let mut sizes = vec![groups, weights.dim(0) / groups, outputs];
        let (mut weights, mut taps) = (weights, Vec::new());
        for (index, (&stride, &dilation)) in conv.strides.iter().zip(&conv.dilations).enumerate() {
            let (axis, kernel) = (index + 2, weights.dim(index as i64 + 2).demand_one()?.max(1) as usize);
            taps.push(((kernel - 1).saturating_mul(dilation) / stride).min(1 << 31) + 1);
            if dilation > 1 {
                let spaced = weights.unsqueeze(&[axis + 1]).pad(
                    axis + 1,
                    [0, dilation - 1].map(int),
                    PadMode::Constant,
                    zero,
                );
                weights = spaced.reshape(weights.shape_with(axis, int(kernel) * int(dilation)));
            }
            weights = weights.span(axis, int(0), int(taps[index] * stride));
            sizes.extend([taps[index], stride].map(int));
        }
        let pairs = || (0..spatial).map(|index| 3 + 2 * index);
        let phases = int(conv.strides.iter().fold(1, |all, &stride| stride.saturating_mul(all)));
        let filters = pairs().fold(weights.resized(&sizes), Val::reverse);
        let filters = filters
            .transpose([0].into_iter().chain(pairs().map(|axis| axis + 1)).chain([2, 1]).chain(pairs()));
        let shape = [groups * phases * outputs, sizes[1]].into_iter().chain(taps.iter().copied().map(int));
        let padding = Padding::Explicit(taps.iter().map(|taps| (taps - 1, taps - 1)).collect());
        let ones = || vec![1; spatial].into();
        let plain = Conv { strides: ones(), dilations: ones(), padding, ..conv.clone() };
        let y =
            x.conv(filters.resized(&shape.collect::<Vec<_>>()), None, plain)?.move_axis(1, spatial + 1)?;

        let (outer, strides) = (&y.dims()?[..=spatial], conv.strides.iter().copied().map(int));
        let split: Vec<Val> =
            outer.iter().copied().chain([groups]).chain(strides.clone()).chain([outputs]).collect();
        let interleaved = (1..=spatial).flat_map(|axis| [axis, spatial + 1 + axis]);
        let order = [0].into_iter().chain(interleaved).chain([spatial + 1, 2 * spatial + 2]);
        let space = outer[1..].iter().zip(strides).map(|(&size, stride)| size * stride);
        let joined: Vec<Val> = [outer[0]].into_iter().chain(space).chain([groups * outputs]).collect();
        y.resized(&split).transpose(order).resized(&joined).move_axis(spatial + 1, 1)
    }

    /// It serves the dtypes without a kernel, and gradients.
    fn conv_as_product(self, weights: Self, bias: Option<Self>, conv: &Conv) -> Result<Self> {
        let result = self.conv_by(weights, conv, self.trace.zero(self.dtype()), Val::matmul)?;
        let rank = conv.strides.len() + 2;
        Ok(bias.map_or(result, |bias| result + bias.along(conv.axes()[rank - 1], rank)))
    }

    /// Each window, padded with `fill`, becomes a row of a matrix product with one batch for each group.
    pub fn conv_by(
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
