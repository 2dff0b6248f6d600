//! Convolution as a matrix product. Each output position is a row, gathered from the input as the product
//! needs it, so the unrolled input never exists in memory.

use std::ops::Range;

use hilt_core::Result;
use hilt_core::prim::{Conv, Product};
use hilt_core::schedule::Launch;
use smallvec::SmallVec;

use super::{Kernel, kernel};
use crate::gemm::{Gemm, Operands, Rows, Weights};
use crate::simd::Level;
use crate::strided::copy_run;

/// One spatial axis.
struct Axis {
    size: isize,
    stride: isize,
    outputs: usize,
    taps: usize,
    step: isize,
    dilation: isize,
    before: isize,
}

struct Geometry {
    /// Innermost first.
    axes: Vec<Axis>,
    batch_stride: isize,
    /// The input channels of one group.
    channels: usize,
    channel_stride: isize,
    /// The stride at which a row's elements continue from one tap of the innermost axis to the next, if any.
    run_stride: Option<isize>,
}

struct Patches<'a>(&'a Geometry, *const f32);

impl Rows for Patches<'_> {
    unsafe fn strip(
        &self,
        rows: Range<usize>,
        depth: Range<usize>,
        scratch: *mut f32,
    ) -> (*const f32, isize) {
        let Patches(Geometry { axes, batch_stride, channels, channel_stride, run_stride }, input) = *self;
        let (inner, mut target) = (&axes[0], scratch);
        let line = inner.taps * channels;
        for mut row in rows {
            let mut corner = SmallVec::<[isize; 3]>::new();
            for axis in axes {
                corner.push((row % axis.outputs) as isize * axis.step - axis.before);
                row /= axis.outputs;
            }
            let mut at = depth.start;
            while at < depth.end {
                // One line of the window: every tap of the innermost axis, at one tap of each other axis.
                let (mut taps, mut within) = (at / line, at % line);
                let end = line.min(within + depth.end - at);
                at += end - within;
                let (mut position, mut inside) = (row as isize * batch_stride, true);
                for (axis, corner) in axes.iter().zip(&corner).skip(1) {
                    let x = corner + (taps % axis.taps) as isize * axis.dilation;
                    inside &= (0..axis.size).contains(&x);
                    position = position.wrapping_add(x.wrapping_mul(axis.stride));
                    taps /= axis.taps;
                }
                while within < end {
                    let (tap, channel) = (within / channels, within % channels);
                    let x = corner[0] + tap as isize * inner.dilation;
                    let inside = inside && (0..inner.size).contains(&x);
                    let taps = match run_stride {
                        Some(_) if inside => ((inner.size - 1 - x) / inner.dilation) as usize + 1,
                        _ => 1,
                    };
                    let len = (taps * channels - channel).min(end - within);
                    // SAFETY: the run is inside the input, and the runs add up to the scratch's rows.
                    unsafe {
                        if inside {
                            let source =
                                input.offset(position + x * inner.stride + channel as isize * channel_stride);
                            copy_run(source, run_stride.unwrap_or(*channel_stride), len, target);
                        } else {
                            target.write_bytes(0, len);
                        }
                        target = target.add(len);
                    }
                    within += len;
                }
            }
        }
        (scratch, depth.len() as isize)
    }
}

pub(super) fn prepare(level: Level, launch: &Launch, conv: &Conv, product: &Product) -> Result<Kernel> {
    let order = conv.axes();
    let x = launch.inputs[0].layout.select(order.iter().copied());
    let out = launch.output.layout.select(order.iter().copied());
    let (filters, last) = (&launch.inputs[1].layout, order.len() - 1);
    let axis = |index: usize| Axis {
        size: x.shape[index + 1] as isize,
        stride: x.strides[index + 1],
        outputs: out.shape[index + 1],
        taps: filters.shape[index + 2],
        step: conv.strides[index] as isize,
        dilation: conv.dilations[index] as isize,
        before: conv.pads(index, x.shape[index + 1], filters.shape[index + 2]).0 as isize,
    };
    let axes: Vec<Axis> = (0..last - 1).rev().map(axis).collect();
    let (channels, channel_stride) = (filters.shape[1], x.strides[last]);
    let tap_stride = axes[0].stride.saturating_mul(axes[0].dilation);
    let run_stride = match channels {
        1 => Some(tap_stride),
        _ => (tap_stride == channels as isize * channel_stride).then_some(channel_stride),
    };
    let geometry = Geometry { axes, batch_stride: x.strides[0], channels, channel_stride, run_stride };
    let gemm = Gemm::new(level, out.len() / out.shape[last], Weights::of(&launch.prim, filters), product)?;
    let groups = conv.groups;
    // SAFETY: each group has its own input channels, and its own columns of the channels-last output.
    kernel(move |call| unsafe {
        gemm.run(call, groups, |group| Operands {
            a: Patches(
                &geometry,
                call.input::<f32>(0).wrapping_offset((group * channels) as isize * channel_stride),
            ),
            b: call.input(1),
            group,
            c: call.output(),
            bias: call.input(2),
        })
    })
}
