//! Convolution with so few filters that a tile's lanes would be mostly idle. The lanes run along the lines of
//! the window instead, and are added up once for each output.

use hilt_core::Result;
use hilt_core::schedule::Launch;
use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};
use smallvec::SmallVec;

use super::Geometry;
use crate::call::{Kernel, kernel};
use crate::gemm::{Epilogue, Weights};
use crate::simd::{Compiled, InstructionSet, SimdFn};

/// The steps that it takes to add up the lanes of one sum.
const TOTAL_COST: usize = 8;
/// The outputs along the innermost axis that are one piece of work.
const PIECE: usize = 240;

/// Neighbouring outputs, whose windows have the same taps inside the input.
struct Windows {
    /// For each line of the first window: where it is in the input, and in a filter.
    lines: *const [(*const f32, usize)],
    /// The part of each line that is inside the input: its start and its length.
    span: (isize, usize),
    /// The distance between windows, and between the filters, each of which is dense.
    step: isize,
    depth: usize,
    weights: *const f32,
    /// Where in a line of a filter the span starts.
    skipped: usize,
    filters: usize,
    bias: *const f32,
    result: *mut f32,
}

struct Dots<const ROWS: usize, const FILTERS: usize>;

impl<const ROWS: usize, const FILTERS: usize> SimdFn for Dots<ROWS, FILTERS> {
    type Args = Windows;
    type Output = ();

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "all is unrolled into registers")]
    unsafe fn call<I: Isa>(isa: I, windows: &Windows) {
        let (ops, (start, len)) = (isa.f32(), windows.span);
        let (whole, mask) = (len - len % ops.len(), ops.first_n_mask(len % ops.len()));
        let mut sums = [[ops.zero(); FILTERS]; ROWS];
        // SAFETY: the list of lines outlives the call.
        for &(line, offset) in unsafe { &*windows.lines } {
            let (input, weights) =
                (line.wrapping_offset(start), windows.weights.wrapping_add(offset + windows.skipped));
            macro_rules! step {
                ($at:expr, $load:ident $(, $mask:ident)?) => {{
                    let mut x = [ops.zero(); ROWS];
                    for row in 0..ROWS {
                        // SAFETY: the span is inside the input for each of the `ROWS` windows.
                        x[row] = unsafe {
                            ops.$load(input.offset(row as isize * windows.step).add($at) $(, $mask)?)
                        };
                    }
                    for filter in 0..FILTERS {
                        // SAFETY: the weights are padded to `FILTERS` filters, and the span is within a line.
                        let weight = unsafe {
                            ops.$load(weights.add(filter * windows.depth + $at) $(, $mask)?)
                        };
                        for row in 0..ROWS {
                            sums[row][filter] = ops.mul_add(x[row], weight, sums[row][filter]);
                        }
                    }
                }};
            }
            for at in (0..whole).step_by(ops.len()) {
                step!(at, load_ptr);
            }
            if whole < len {
                step!(whole, load_ptr_mask, mask);
            }
        }
        let mut totals = [[0.0; FILTERS]; ROWS];
        for row in 0..ROWS {
            for filter in 0..FILTERS {
                totals[row][filter] = ops.sum(sums[row][filter]);
            }
        }
        for (row, totals) in totals.iter().enumerate() {
            for (filter, &total) in totals.iter().take(windows.filters).enumerate() {
                // SAFETY: the bias, and each row of the result, have an element for each real filter.
                unsafe {
                    let biased =
                        if windows.bias.is_null() { total } else { total + windows.bias.add(filter).read() };
                    windows.result.add(row * windows.filters + filter).write(biased);
                }
            }
        }
    }
}

/// Whether this takes fewer steps than a tile, which takes one for each weight of a filter.
pub(super) fn suits(isa: InstructionSet, geometry: &Geometry, weights: &Weights, rows: usize) -> bool {
    let (lanes, depth) = (isa.registers().0, weights.rows.len());
    let line = geometry.axes[0].taps * geometry.channels;
    let steps = depth / line.max(1) * line.div_ceil(lanes) + TOTAL_COST;
    let is_narrow = weights.groups == 1 && weights.columns <= lanes / 2 && geometry.run_stride == Some(1);
    is_narrow && rows >= 64 && weights.columns.next_power_of_two() * steps < depth
}

pub(super) fn prepare(
    isa: InstructionSet,
    launch: &Launch,
    geometry: Geometry,
    weights: Weights,
    rows: usize,
) -> Result<Kernel> {
    fn tiles<const ROWS: usize, const FILTERS: usize>(
        isa: InstructionSet,
    ) -> (usize, usize, [Compiled<Dots<1, 1>>; 2]) {
        (ROWS, FILTERS, [isa.compile::<Dots<1, FILTERS>>(), isa.compile::<Dots<ROWS, FILTERS>>()])
    }
    let (height, padded, [single, several]) = match weights.columns {
        1 => tiles::<6, 1>(isa),
        2 => tiles::<4, 2>(isa),
        3 | 4 => tiles::<3, 4>(isa),
        _ => tiles::<3, 8>(isa),
    };
    let (filters, depth, prim_inputs) = (weights.columns, weights.rows.len(), launch.prim_inputs().len());
    let (epilogue, is_packed) = (Epilogue::new(isa, launch)?, launch.inputs[1].is_packed());
    let (width, line) = (geometry.axes[0].outputs, geometry.axes[0].taps * geometry.channels);
    let (pieces, panel) = (width.div_ceil(PIECE), 2 * isa.registers().0);
    kernel(move |call| {
        let dense = call.scratch(padded * depth * size_of::<f32>())?;
        // SAFETY: packed weights are one panel, and the scratch has room for each filter.
        unsafe {
            dense.as_ptr().write_bytes(0, dense.bytes());
            for row in 0..depth {
                let (first, stride) = if is_packed {
                    ((row * panel) as isize, 1)
                } else {
                    (weights.rows.position(row), weights.column_stride)
                };
                for filter in 0..filters {
                    let weight = call.input::<f32>(1).offset(first + filter as isize * stride).read();
                    dense.as_ptr().cast::<f32>().add(filter * depth + row).write(weight);
                }
            }
        }
        let (inner, channels) = (&geometry.axes[0], geometry.channels);
        call.split(rows / width * pieces, width.min(PIECE) * padded * depth / 8, |mut range| {
            range.try_for_each(|piece| {
                let (outer, first) = (piece / pieces, piece % pieces * PIECE);
                let found = |index| {
                    Some((
                        call.input::<f32>(0).wrapping_offset(geometry.line_start(outer, index)?),
                        index * line,
                    ))
                };
                let lines: SmallVec<[_; 16]> = (0..depth / line).filter_map(found).collect();
                let (end, mut column) = (width.min(first + PIECE), first);
                let result = |column| call.output::<f32>().wrapping_add((outer * width + column) * filters);
                while column < end {
                    let (left, taps) = (column as isize * inner.step - inner.before, inner.taps as isize);
                    let reach = |tap: isize| {
                        (tap - left + inner.dilation - 1).div_euclid(inner.dilation).clamp(0, taps)
                    };
                    let (skipped, last) = (reach(0), reach(inner.size));
                    let right = left + (height as isize - 1) * inner.step + (taps - 1) * inner.dilation;
                    let is_inside = left >= 0 && right < inner.size && column + height <= end;
                    let windows = Windows {
                        lines: if last > skipped { &lines[..] } else { &[] },
                        span: (
                            (left + skipped * inner.dilation) * inner.stride,
                            (last - skipped) as usize * channels,
                        ),
                        step: inner.step * inner.stride,
                        depth,
                        weights: dense.as_ptr().cast(),
                        skipped: skipped as usize * channels,
                        filters,
                        bias: call.bias(prim_inputs),
                        result: result(column),
                    };
                    // SAFETY: the spans are inside the input, and each piece is its own part of the output.
                    unsafe { if is_inside { several(&windows) } else { single(&windows) } };
                    column += if is_inside { height } else { 1 };
                }
                // SAFETY: the piece is complete.
                unsafe { epilogue.run(call, result(first), filters, end - first, filters) }
            })
        })
    })
}
