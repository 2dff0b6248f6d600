//! Products of `u8` by `i8`, summed exactly in `i32`.
//!
//! The weights are packed in panels of [`WIDTH`] columns, in which four rows are neighbours, as the CPU's
//! dot-product instructions take them.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use hilt_core::schedule::Launch;
use hilt_core::{Buffer, Result};

use super::Epilogue;
use crate::call::{Batch, Kernel, kernel};
use crate::simd::InstructionSet;

const WIDTH: usize = 32;
const HEIGHT: usize = 12;
/// A cache line before each panel, whose first byte says whether it [is small](is_small).
const HEADER: usize = 64;
/// The bytes of weights that one task takes, which stay in the second-level cache.
const BLOCK: usize = 128 << 10;

/// The sums for [`HEIGHT`] rows of `quads` times four bytes, one after the other, and one panel.
type Tile = unsafe fn(*const u8, *const i8, usize, &mut [[i32; WIDTH]; HEIGHT], usize);

/// # Safety
/// `a` and `b` must hold what a [`Tile`] reads.
unsafe fn portable(a: *const u8, b: *const i8, quads: usize, sums: &mut [[i32; WIDTH]; HEIGHT], rows: usize) {
    for (row, sums) in sums[..rows].iter_mut().enumerate() {
        *sums = [0; WIDTH];
        for quad in 0..quads {
            // SAFETY: the caller's contract.
            let (x, weights) = unsafe {
                (&*a.cast::<[u8; 4]>().add(row * quads + quad), &*b.cast::<[[i8; 4]; WIDTH]>().add(quad))
            };
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum = sum.wrapping_add((0..4).map(|at| i32::from(x[at]) * i32::from(weights[at])).sum());
            }
        }
    }
}

/// The tile for any panel, and the one for a [small](is_small) one.
fn tiles(isa: InstructionSet) -> [Tile; 2] {
    match isa.registers().0 {
        #[cfg(target_arch = "x86_64")]
        16 if is_x86_feature_detected!("avx512vnni") => [x86::vnni; 2],
        #[cfg(target_arch = "x86_64")]
        8 | 16 => [x86::avx2, x86::avx2_small],
        _ => [portable; 2],
    }
}

/// Whether each pair of neighbours, times any two bytes, sums to what an `i16` holds. Weights that were
/// quantised to 7 bits always do.
fn is_small(panel: &[i8]) -> bool {
    let fits = |&[a, b]: &[i8; 2]| (i16::from(a) + i16::from(b)).abs() <= 128;
    panel.as_chunks().0.iter().fold(true, |all, pair| all & fits(pair))
}

/// The bytes of a panel with its header.
fn panel_len(depth: usize) -> usize {
    HEADER + depth.next_multiple_of(4) * WIDTH
}

/// Packs `columns` of a matrix with these strides.
///
/// # Safety
/// The matrix must have `depth` rows, and these columns.
pub(super) unsafe fn pack(
    source: *const i8,
    strides: [isize; 2],
    depth: usize,
    columns: Range<usize>,
) -> Result<Buffer> {
    let panel = panel_len(depth);
    let buffer = Buffer::allocate(columns.len().div_ceil(WIDTH) * panel, None)?;
    let target = buffer.as_ptr().cast::<i8>();
    // SAFETY: the caller's contract, and each element has its own place in the buffer.
    unsafe {
        target.write_bytes(0, buffer.bytes());
        for row in 0..depth {
            for (index, column) in columns.clone().enumerate() {
                let place = index / WIDTH * panel + HEADER + (row / 4 * WIDTH + index % WIDTH) * 4 + row % 4;
                target
                    .add(place)
                    .write(source.offset(row as isize * strides[0] + column as isize * strides[1]).read());
            }
        }
        for panel in std::slice::from_raw_parts_mut(target, buffer.bytes()).chunks_mut(panel) {
            panel[0] = is_small(&panel[HEADER..]).into();
        }
    }
    Ok(buffer)
}

/// `count` products of `m` by `k` and `k` by `n`.
pub(crate) fn multiply_bytes(
    isa: InstructionSet,
    launch: &Launch,
    packed: bool,
    [count, m, k, n]: [usize; 4],
    a: Batch,
    b: Batch,
) -> Result<Kernel> {
    let (tiles, epilogue, depth) = (tiles(isa), Epilogue::new(isa, launch)?, k.next_multiple_of(4));
    let width = (BLOCK / depth.max(1)).clamp(WIDTH, 512) / WIDTH * WIDTH;
    let width = n.div_ceil(n.div_ceil(width)).next_multiple_of(WIDTH);
    // Weights that are packed here are worth more rows.
    let height = if packed { 5 * HEIGHT } else { 40 * HEIGHT };
    let (across, down) = (n.div_ceil(width), m.div_ceil(height));
    kernel(move |call| {
        call.split(count * down * across, m.clamp(4, height) * width * (depth + 64) / 16, |mut range| {
            let (strip, mut sums) = (call.scratch(HEIGHT * depth)?, [[0; WIDTH]; HEIGHT]);
            // SAFETY: it is the whole scratch. Later copies leave the zeros that pad each row.
            unsafe { strip.as_ptr().write_bytes(0, strip.bytes()) };
            range.try_for_each(|task| {
                let (index, top, left) =
                    (task / (across * down), task % down * height, task / down % across * width);
                let (columns, weights) = (
                    left..n.min(left + width),
                    call.input::<i8>(1).wrapping_offset(b.starts.position(index)),
                );
                // SAFETY: weights that are not packed are `k` by `n` with these strides.
                let packed_here = (!packed)
                    .then(|| unsafe { pack(weights, [b.row, b.column], k, columns.clone()) })
                    .transpose()?;
                let panels = packed_here
                    .as_ref()
                    .map_or(weights.wrapping_add(left / WIDTH * panel_len(k)), |buffer| {
                        buffer.as_ptr().cast()
                    });
                for top in (top..m.min(top + height)).step_by(HEIGHT) {
                    let (rows, result) = (
                        HEIGHT.min(m - top),
                        call.output::<i32>().wrapping_add((index * m + top) * n + left),
                    );
                    for row in 0..rows {
                        let source = call
                            .input::<u8>(0)
                            .wrapping_offset(a.starts.position(index) + (top + row) as isize * a.row);
                        // SAFETY: it is one row of the left operand, and the strip has `HEIGHT` longer ones.
                        unsafe {
                            crate::strided::copy_run(source, a.column, k, strip.as_ptr().add(row * depth))
                        };
                    }
                    for start in (0..columns.len()).step_by(WIDTH) {
                        let panel = panels.wrapping_add(start / WIDTH * panel_len(k));
                        // SAFETY: both are padded to whole quads, and the header picks a tile that suits.
                        unsafe {
                            let tile = tiles[usize::from(panel.read() != 0)];
                            tile(strip.as_ptr(), panel.add(HEADER), depth / 4, &mut sums, rows);
                        }
                        for (row, sums) in sums[..rows].iter().enumerate() {
                            // SAFETY: only this task's columns of the dense result are written.
                            unsafe {
                                match (result.add(row * n + start), columns.len() - start) {
                                    (target, WIDTH..) => target.cast::<[i32; WIDTH]>().write(*sums),
                                    (target, len) => sums.as_ptr().copy_to_nonoverlapping(target, len),
                                }
                            }
                        }
                    }
                    // SAFETY: these rows of the task's block are complete.
                    unsafe { epilogue.run(call, result.cast(), n, rows, columns.len())? };
                }
                Ok(())
            })
        })
    })
}
