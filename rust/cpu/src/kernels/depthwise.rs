//! Convolution with one filter for each channel. The channels are dense in all operands, and are the lanes.

use std::ops::Range;

use hilt_core::Result;
use hilt_core::prim::Conv;
use hilt_core::schedule::Launch;
use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

use super::rows::vectors;
use crate::call::{Kernel, kernel};
use crate::gemm::Epilogue;
use crate::simd::{InstructionSet, SimdFn};

/// The neighbouring outputs that share each load of a weight.
const TOGETHER: usize = 8;

#[derive(Clone, Copy)]
struct Axis {
    size: isize,
    outputs: usize,
    taps: usize,
    step: isize,
    dilation: isize,
    before: isize,
    /// In the input, and in the weights.
    strides: [isize; 2],
}

impl Axis {
    /// Where the window of `output` starts, and its taps that are within the input.
    #[inline(always)]
    fn window(&self, output: usize) -> (isize, Range<usize>) {
        let start = output as isize * self.step - self.before;
        if start >= 0 && start + (self.taps as isize - 1) * self.dilation < self.size {
            return (start, 0..self.taps);
        }
        let reach =
            |distance: isize| (distance.max(0) as usize).div_ceil(self.dilation as usize).min(self.taps);
        (start, reach(-start)..reach(self.size - start))
    }
}

/// Some columns of one row of the result.
struct Line {
    axes: [Axis; 2],
    channels: usize,
    image: *const f32,
    weights: *const f32,
    bias: *const f32,
    row: usize,
    columns: Range<usize>,
    /// The start of the row.
    result: *mut f32,
}

impl Line {
    /// `COUNT` outputs from `column` on, whose windows have the same taps.
    ///
    /// # Safety
    /// Those columns must be among the line's, whose pointers must be valid.
    #[inline(always)]
    unsafe fn pixels<I: Isa, const COUNT: usize>(&self, isa: I, column: usize) {
        let (ops, [down, across]) = (isa.f32(), &self.axes);
        let ((top, rows), (left, taps)) = (down.window(self.row), across.window(column));
        // SAFETY: the taps are within the input, and the lanes within the channels.
        unsafe {
            vectors!(ops, self.channels, |load, store, keep| {
                let mut sums = [if self.bias.is_null() { ops.zero() } else { load(self.bias) }; COUNT];
                for y in rows.start as isize..rows.end as isize {
                    let line = self.image.offset((top + y * down.dilation) * down.strides[0]);
                    for x in taps.start as isize..taps.end as isize {
                        let weight = load(self.weights.offset(y * down.strides[1] + x * across.strides[1]));
                        let mut source = line.offset((left + x * across.dilation) * across.strides[0]);
                        for sum in &mut sums {
                            *sum = ops.mul_add(load(source), weight, *sum);
                            source = source.wrapping_offset(across.step * across.strides[0]);
                        }
                    }
                }
                for (pixel, sum) in sums.into_iter().enumerate() {
                    store(sum, self.result.add((column + pixel) * self.channels));
                }
            })
        }
    }
}

impl SimdFn for Line {
    type Args = Line;
    type Output = ();

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, line: &Line) {
        let (across, Range { start: mut column, end }) = (&line.axes[1], line.columns.clone());
        let is_whole = |column| column < end && across.window(column).1.len() == across.taps;
        while column < end {
            let count = [TOGETHER, TOGETHER / 2]
                .into_iter()
                .find(|count| is_whole(column) && is_whole(column + count - 1));
            // SAFETY: the columns are within the line.
            unsafe {
                match count {
                    Some(TOGETHER) => line.pixels::<I, TOGETHER>(isa, column),
                    Some(_) => line.pixels::<I, { TOGETHER / 2 }>(isa, column),
                    None => line.pixels::<I, 1>(isa, column),
                }
            }
            column += count.unwrap_or(1);
        }
    }
}

pub(super) fn prepare(isa: InstructionSet, launch: &Launch, conv: &Conv) -> Result<Kernel> {
    let (order, filters, channels) = (conv.axes(), &launch.inputs[1].layout, conv.groups);
    let [x, out] =
        [&launch.inputs[0], &launch.output].map(|operand| operand.layout.select(order.iter().copied()));
    let mut axes =
        [Axis { size: 1, outputs: 1, taps: 1, step: 1, dilation: 1, before: 0, strides: [0; 2] }; 2];
    for (index, axis) in axes[2 - conv.strides.len()..].iter_mut().enumerate() {
        *axis = Axis {
            size: x.shape[index + 1] as isize,
            outputs: out.shape[index + 1],
            taps: filters.shape[index + 2],
            step: conv.strides[index] as isize,
            dilation: conv.dilations[index] as isize,
            before: conv.pads(index, x.shape[index + 1], filters.shape[index + 2]).0 as isize,
            strides: [x.strides[index + 1], filters.strides[index + 2]],
        };
    }
    let (epilogue, compute) = (Epilogue::new(isa, launch)?, isa.compile::<Line>());
    let ([height, width], prim_inputs) = (axes.map(|axis| axis.outputs), launch.prim_inputs().len());
    // A long row is cut, so that it is still in cache when it is finished.
    let (piece, batch_stride) = (width.min((32 << 10) / channels + TOGETHER), x.strides[0]);
    let (pieces, cost) = (width.div_ceil(piece), piece * channels * (axes[0].taps * axes[1].taps + 4) / 2);
    kernel(move |call| {
        call.split(out.shape[0] * height * pieces, cost, |mut range| {
            range.try_for_each(|index| {
                let (line, start) = (index / pieces, index % pieces * piece);
                let (columns, result) = (
                    start..width.min(start + piece),
                    call.output::<f32>().wrapping_add(line * width * channels),
                );
                let (image, count) = (
                    call.input::<f32>(0).wrapping_offset((line / height) as isize * batch_stride),
                    columns.len(),
                );
                // SAFETY: each piece is its own part of the dense, channels-last output.
                unsafe {
                    compute(&Line {
                        axes,
                        channels,
                        image,
                        weights: call.input(1),
                        bias: call.bias(prim_inputs),
                        row: line % height,
                        columns,
                        result,
                    });
                    epilogue.run(call, result.add(start * channels), channels, count, channels)
                }
            })
        })
    })
}
