//! Products of `u8` by `i8`, summed exactly in `i32`.
//!
//! The weights are packed in panels of [`WIDTH`] columns, in which four rows are neighbours, as the CPU's
//! dot-product instructions take them.

use std::ops::Range;

use hilt_core::schedule::Launch;
use hilt_core::{Buffer, Result};

use super::Finish;
use crate::kernels::{Batch, Kernel, kernel};
use crate::simd::Level;

const WIDTH: usize = 32;
const HEIGHT: usize = 12;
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

#[cfg(target_arch = "x86_64")]
#[allow(clippy::needless_range_loop, reason = "plain counted loops unroll into registers")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{HEIGHT, WIDTH};

    /// # Safety
    /// As for [`vnni`], and `sums` must have room for `ROWS`.
    #[target_feature(enable = "avx512f,avx512vnni")]
    unsafe fn vnni_rows<const ROWS: usize>(
        a: *const i32,
        b: *const __m512i,
        quads: usize,
        sums: *mut __m512i,
    ) {
        let mut own = [[_mm512_setzero_si512(); 2]; ROWS];
        // SAFETY: the caller's contract.
        unsafe {
            for quad in 0..quads {
                _mm_prefetch::<_MM_HINT_T0>(b.wrapping_add(2 * quad + 32).cast());
                _mm_prefetch::<_MM_HINT_T0>(b.wrapping_add(2 * quad + 33).cast());
                let weights = [_mm512_loadu_si512(b.add(2 * quad)), _mm512_loadu_si512(b.add(2 * quad + 1))];
                for row in 0..ROWS {
                    let x = _mm512_set1_epi32(a.add(row * quads + quad).read_unaligned());
                    own[row] = [
                        _mm512_dpbusd_epi32(own[row][0], x, weights[0]),
                        _mm512_dpbusd_epi32(own[row][1], x, weights[1]),
                    ];
                }
            }
            sums.cast::<[[__m512i; 2]; ROWS]>().write_unaligned(own);
        }
    }

    /// # Safety
    /// As for [`portable`](super::portable), on a CPU with AVX-512 VNNI.
    pub unsafe fn vnni(
        a: *const u8,
        b: *const i8,
        quads: usize,
        sums: &mut [[i32; WIDTH]; HEIGHT],
        rows: usize,
    ) {
        let tile = match rows {
            1 => vnni_rows::<1>,
            2..=6 => vnni_rows::<6>,
            _ => vnni_rows::<HEIGHT>,
        };
        // SAFETY: the caller's contract.
        unsafe { tile(a.cast(), b.cast(), quads, sums.as_mut_ptr().cast()) }
    }

    /// AVX2's own product of bytes saturates, so these are widened: the even ones, and then the odd.
    ///
    /// # Safety
    /// As for [`portable`](super::portable), on a CPU with AVX2.
    #[target_feature(enable = "avx2")]
    pub unsafe fn avx2(
        a: *const u8,
        b: *const i8,
        quads: usize,
        sums: &mut [[i32; WIDTH]; HEIGHT],
        rows: usize,
    ) {
        for first in (0..rows).step_by(2) {
            let mut own = [[_mm256_setzero_si256(); 4]; 2];
            // SAFETY: the caller's contract.
            unsafe {
                for quad in 0..quads {
                    let mut x = [[_mm256_setzero_si256(); 2]; 2];
                    for row in 0..2 {
                        let all = _mm256_set1_epi32(
                            a.cast::<i32>().add((first + row) * quads + quad).read_unaligned(),
                        );
                        x[row] =
                            [_mm256_and_si256(all, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(all)];
                    }
                    for part in 0..4 {
                        let all = _mm256_loadu_si256(b.cast::<__m256i>().add(4 * quad + part));
                        let (even, odd) = (
                            _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(all)),
                            _mm256_srai_epi16::<8>(all),
                        );
                        for row in 0..2 {
                            let products = _mm256_add_epi32(
                                _mm256_madd_epi16(x[row][0], even),
                                _mm256_madd_epi16(x[row][1], odd),
                            );
                            own[row][part] = _mm256_add_epi32(own[row][part], products);
                        }
                    }
                }
                sums.as_mut_ptr().add(first).cast::<[[__m256i; 4]; 2]>().write_unaligned(own);
            }
        }
    }
}

fn tile(level: Level) -> Tile {
    match level.registers().0 {
        #[cfg(target_arch = "x86_64")]
        16 if is_x86_feature_detected!("avx512vnni") => x86::vnni,
        #[cfg(target_arch = "x86_64")]
        8 | 16 => x86::avx2,
        _ => portable,
    }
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
    let panel = depth.next_multiple_of(4) * WIDTH;
    let buffer = Buffer::allocate(columns.len().div_ceil(WIDTH) * panel, None)?;
    let target = buffer.as_ptr().cast::<i8>();
    // SAFETY: the caller's contract, and each element has its own place in the buffer.
    unsafe {
        target.write_bytes(0, buffer.bytes());
        for row in 0..depth {
            for (index, column) in columns.clone().enumerate() {
                let place = index / WIDTH * panel + (row / 4 * WIDTH + index % WIDTH) * 4 + row % 4;
                target
                    .add(place)
                    .write(source.offset(row as isize * strides[0] + column as isize * strides[1]).read());
            }
        }
    }
    Ok(buffer)
}

/// `count` products of `m` by `k` and `k` by `n`.
pub(crate) fn multiply_bytes(
    level: Level,
    launch: &Launch,
    packed: bool,
    [count, m, k, n]: [usize; 4],
    a: Batch,
    b: Batch,
) -> Result<Kernel> {
    let (tile, finish, depth) = (tile(level), Finish::new(level, None, launch)?, k.next_multiple_of(4));
    let width = (BLOCK / depth.max(1)).clamp(WIDTH, 512) / WIDTH * WIDTH;
    let width = n.div_ceil(n.div_ceil(width)).next_multiple_of(WIDTH);
    // Weights that are packed here are worth more rows.
    let height = if packed { 5 * HEIGHT } else { 40 * HEIGHT };
    let (across, down) = (n.div_ceil(width), m.div_ceil(height));
    kernel(move |call| {
        call.split(count * down * across, m.clamp(4, height) * width * (depth + 64) / 16, |mut range| {
            let (strip, mut sums) = (call.scratch(HEIGHT * depth)?, [[0; WIDTH]; HEIGHT]);
            // SAFETY: each task is its own block of the dense result, and the strip has room for its rows.
            range.try_for_each(|task| unsafe {
                let (index, top, left) =
                    (task / (across * down), task % down * height, task / down % across * width);
                let (columns, weights) = (
                    left..n.min(left + width),
                    call.input::<i8>(1).wrapping_offset(b.starts.position(index)),
                );
                let own =
                    (!packed).then(|| pack(weights, [b.row, b.column], k, columns.clone())).transpose()?;
                let panels =
                    own.as_ref().map_or(weights.wrapping_add(left * depth), |own| own.as_ptr().cast());
                strip.as_ptr().write_bytes(0, strip.bytes());
                for top in (top..m.min(top + height)).step_by(HEIGHT) {
                    let (rows, result) =
                        (HEIGHT.min(m - top), call.output::<i32>().add((index * m + top) * n + left));
                    for row in 0..rows {
                        let source = call
                            .input::<u8>(0)
                            .wrapping_offset(a.starts.position(index) + (top + row) as isize * a.row);
                        crate::strided::copy_run(source, a.column, k, strip.as_ptr().add(row * depth));
                    }
                    for start in (0..columns.len()).step_by(WIDTH) {
                        tile(strip.as_ptr(), panels.add(start * depth), depth / 4, &mut sums, rows);
                        for (row, sums) in sums[..rows].iter().enumerate() {
                            match (result.add(row * n + start), columns.len() - start) {
                                (target, WIDTH..) => target.cast::<[i32; WIDTH]>().write(*sums),
                                (target, len) => sums.as_ptr().copy_to_nonoverlapping(target, len),
                            }
                        }
                    }
                    finish.run(call, result.cast(), n, rows, columns.len())?;
                }
                Ok(())
            })
        })
    })
}
