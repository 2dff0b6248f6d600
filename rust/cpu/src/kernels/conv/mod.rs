//! Convolution as a matrix product. Each output position is a row, read in place or gathered as the product
//! needs it, so the unrolled input never exists in memory.

mod narrow;
mod short;

use std::ops::Range;

use hilt_core::prim::Conv;
use hilt_core::schedule::Launch;
use hilt_core::{Layout, Result};
use smallvec::SmallVec;

use crate::call::{Call, Kernel, kernel};
use crate::gemm::{Gemm, Matrix, Operands, Rows, Weights};
use crate::simd::InstructionSet;
use crate::strided::{self, copy_run};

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

impl Geometry {
    /// Where the input has line `index` of the windows of `outer`, which counts the outputs along all but the
    /// innermost axis. `None` if that is padding.
    #[inline]
    fn line_start(&self, mut outer: usize, mut index: usize) -> Option<isize> {
        let mut position = 0;
        for axis in &self.axes[1..] {
            let x = (outer % axis.outputs) as isize * axis.step - axis.before
                + (index % axis.taps) as isize * axis.dilation;
            position += (0..axis.size).contains(&x).then(|| x * axis.stride)?;
            (outer, index) = (outer / axis.outputs, index / axis.taps);
        }
        Some(position + outer as isize * self.batch_stride)
    }

    /// Copies the part `within` of a line whose first tap is at `left`.
    ///
    /// # Safety
    /// `start` must be a row of the input, and `target` must have room.
    #[inline(always)]
    unsafe fn copy_line(
        &self,
        start: Option<*const f32>,
        left: isize,
        within: Range<usize>,
        mut target: *mut f32,
    ) {
        let Geometry { channels, channel_stride, run_stride, .. } = *self;
        let inner = &self.axes[0];
        // SAFETY: each run is inside the input, and the runs add up to `within`.
        unsafe {
            let Some(start) = start else { return target.write_bytes(0, within.len()) };
            let is_inside = left >= 0 && left + (inner.taps as isize - 1) * inner.dilation < inner.size;
            if let (Some(stride), true) = (run_stride, is_inside) {
                let source = start.offset(left * inner.stride + within.start as isize * stride);
                return copy_run(source, stride, within.len(), target);
            }
            let (mut tap, mut channel) =
                if within.start == 0 { (0, 0) } else { (within.start / channels, within.start % channels) };
            let mut rest = within.len();
            while rest > 0 {
                let (x, len) = (left + tap as isize * inner.dilation, rest.min(channels - channel));
                match (0..inner.size).contains(&x) {
                    true => copy_run(
                        start.offset(x * inner.stride + channel as isize * channel_stride),
                        channel_stride,
                        len,
                        target,
                    ),
                    false => target.write_bytes(0, len),
                }
                (tap, channel, rest, target) = (tap + 1, 0, rest - len, target.add(len));
            }
        }
    }
}

/// The elements in a dense line of a window from which it is best copied as it is.
const LONG_LINE: usize = 16;

struct Patches<'a>(&'a Geometry, *const f32);

impl Rows for Patches<'_> {
    unsafe fn strip(
        &self,
        rows: Range<usize>,
        depth: Range<usize>,
        scratch: *mut f32,
    ) -> (*const f32, isize) {
        let Patches(geometry, input) = *self;
        let (inner, mut row) = (&geometry.axes[0], rows.start);
        while row < rows.end {
            // The outputs along the innermost axis share all their other coordinates.
            let (column, target) =
                (row % inner.outputs, scratch.wrapping_add((row - rows.start) * depth.len()));
            let count = (inner.outputs - column).min(rows.end - row);
            let (left, step) = (column as isize * inner.step - inner.before, inner.step * inner.stride);
            let line = inner.taps * geometry.channels;
            for index in depth.start / line.max(1)..depth.end.div_ceil(line.max(1)) {
                // One line of the window: every tap of the innermost axis, at one tap of each other axis.
                let within = depth.start.saturating_sub(index * line)..line.min(depth.end - index * line);
                let start = geometry
                    .line_start(row / inner.outputs, index)
                    .map(|position| input.wrapping_offset(position));
                let last =
                    left + (count as isize - 1) * inner.step + (inner.taps as isize - 1) * inner.dilation;
                let is_inside = left >= 0 && last < inner.size;
                if let Some(start) = start
                    && (geometry.run_stride, within.len(), count) == (Some(1), depth.len(), rows.len())
                    && is_inside
                {
                    return (start.wrapping_offset(left * inner.stride).wrapping_add(within.start), step);
                }
                let target = target.wrapping_add(index * line + within.start - depth.start);
                if let Some(start) = start
                    && is_inside
                    && geometry.channel_stride > step
                    && (geometry.run_stride != Some(1) || line < LONG_LINE)
                    && within.len() == line
                {
                    // Each channel is a plane of its own, as in a model's input, so the outputs are the
                    // longest run.
                    let taps =
                        (0..inner.taps as isize).map(|tap| (left + tap * inner.dilation) * inner.stride);
                    for (tap, position) in taps.enumerate() {
                        for channel in 0..geometry.channels {
                            // SAFETY: every tap of these outputs is inside the input.
                            unsafe {
                                let source =
                                    start.offset(position + channel as isize * geometry.channel_stride);
                                let target = target.add(tap * geometry.channels + channel);
                                for window in 0..count {
                                    target
                                        .add(window * depth.len())
                                        .write(source.offset(window as isize * step).read());
                                }
                            }
                        }
                    }
                    continue;
                }
                for window in 0..count {
                    let left = left + window as isize * inner.step;
                    // SAFETY: the lines add up to the scratch's rows.
                    unsafe {
                        geometry.copy_line(start, left, within.clone(), target.add(window * depth.len()))
                    };
                }
            }
            row += count;
        }
        (scratch, depth.len() as isize)
    }
}

/// From this many reads of each element on, an input is first copied so that the lines of its windows are
/// dense.
const REREAD: usize = 8;

pub(super) fn prepare(isa: InstructionSet, launch: &Launch, conv: &Conv) -> Result<Kernel> {
    let x = launch.inputs[0].layout.select(conv.axes());
    let (filters, len) = (&launch.inputs[1].layout, x.len());
    let reads =
        (launch.output.layout.len() / filters.shape[0]).saturating_mul(filters.len() / filters.shape[0]);
    let has_dense_lines = x.select(x.rank() - 2..x.rank()).merged().strides[..] == [1];
    if has_dense_lines || len == 0 || reads / REREAD < len {
        return on_layout(isa, launch, conv, x);
    }
    let (inner, apart) = (on_layout(isa, launch, conv, Layout::dense(&x.shape))?, x.merged());
    kernel(move |call| {
        let copy = call.scratch(len * size_of::<f32>())?;
        // SAFETY: the ranges partition the copy, which has room for the input.
        call.split(len, 4, |range| unsafe {
            let target = copy.as_ptr().add(range.start * size_of::<f32>());
            strided::read(size_of::<f32>(), call.input(0), &apart, range.start, range.len(), target);
            Ok(())
        })?;
        let mut inputs = SmallVec::<[_; 8]>::from_slice(call.inputs);
        inputs[0] = copy.as_ptr().cast_const();
        inner(&Call { inputs: &inputs, ..*call })
    })
}

/// The kernel for an input like `x`, whose axes are batch, space and channels.
fn on_layout(isa: InstructionSet, launch: &Launch, conv: &Conv, x: Layout) -> Result<Kernel> {
    let order = conv.axes();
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
    let mut axes: Vec<Axis> = (0..last - 1).rev().map(axis).collect();
    let (channels, channel_stride) = (filters.shape[1], x.strides[last]);
    // Any stride serves an axis of one element, and this one makes a window one run.
    if axes[0].size == 1 {
        axes[0].stride = channels as isize * channel_stride;
    }
    let tap_stride = axes[0].stride.saturating_mul(axes[0].dilation);
    let run_stride = match channels {
        1 => Some(tap_stride),
        _ => (tap_stride == channels as isize * channel_stride).then_some(channel_stride),
    };
    let (rows, groups, prim_inputs) = (out.len() / out.shape[last], conv.groups, launch.prim_inputs().len());
    let mut gemm = Gemm::of(isa, rows, launch)?;
    // Most strips of a wide image can be read where they are, one line of the window at a time.
    if run_stride == Some(1) && axes[0].outputs >= 48 {
        gemm.prefer_depth(axes[0].taps * channels);
    }
    // Without a window, the input is the matrix already.
    let pixels = x.select(0..last).merged();
    let is_pointwise = axes.iter().all(|axis| axis.taps == 1 && axis.step == 1) && pixels.shape[..] == [rows];
    let geometry = Geometry { axes, batch_stride: x.strides[0], channels, channel_stride, run_stride };
    let weights = Weights::of(&launch.prim, filters);
    if narrow::suits(isa, &geometry, &weights, rows) {
        return narrow::prepare(isa, launch, geometry, weights, rows);
    }
    if !is_pointwise
        && groups == 1
        && let Some(kernel) = short::prepare(isa, launch, &geometry, rows)?
    {
        return Ok(kernel);
    }
    // SAFETY: each group has its own input channels, and its own columns of the channels-last output.
    kernel(move |call| unsafe {
        let first =
            |group: usize| call.input::<f32>(0).wrapping_offset((group * channels) as isize * channel_stride);
        fn operands<A>(call: &Call, a: A, group: usize, prim_inputs: usize) -> Operands<A> {
            Operands { a, b: call.input(1), group, c: call.output(), bias: call.bias(prim_inputs) }
        }
        let matrix = |group| Matrix(first(group), pixels.strides[0], channel_stride);
        match is_pointwise {
            true => gemm.run(call, groups, |group| operands(call, matrix(group), group, prim_inputs)),
            false => gemm.run(call, groups, |group| {
                operands(call, Patches(&geometry, first(group)), group, prim_inputs)
            }),
        }
    })
}
