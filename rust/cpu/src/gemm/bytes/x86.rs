//! The tiles for x86.

#![allow(clippy::needless_range_loop, reason = "plain counted loops unroll into registers")]

use std::arch::x86_64::*;

use super::{HEIGHT, WIDTH};

/// # Safety
/// As for [`vnni`], and `sums` must have room for `ROWS`.
#[target_feature(enable = "avx512f,avx512vnni")]
unsafe fn vnni_rows<const ROWS: usize>(a: *const i32, b: *const __m512i, quads: usize, sums: *mut __m512i) {
    let mut totals = [[_mm512_setzero_si512(); 2]; ROWS];
    // SAFETY: the caller's contract.
    unsafe {
        for quad in 0..quads {
            _mm_prefetch::<_MM_HINT_T0>(b.wrapping_add(2 * quad + 32).cast());
            _mm_prefetch::<_MM_HINT_T0>(b.wrapping_add(2 * quad + 33).cast());
            let weights = [_mm512_loadu_si512(b.add(2 * quad)), _mm512_loadu_si512(b.add(2 * quad + 1))];
            for row in 0..ROWS {
                let x = _mm512_set1_epi32(a.add(row * quads + quad).read_unaligned());
                totals[row] = [
                    _mm512_dpbusd_epi32(totals[row][0], x, weights[0]),
                    _mm512_dpbusd_epi32(totals[row][1], x, weights[1]),
                ];
            }
        }
        sums.cast::<[[__m512i; 2]; ROWS]>().write_unaligned(totals);
    }
}

/// # Safety
/// As for [`portable`](super::portable), on a CPU with AVX-512 VNNI.
pub unsafe fn vnni(a: *const u8, b: *const i8, quads: usize, sums: &mut [[i32; WIDTH]; HEIGHT], rows: usize) {
    let tile = match rows {
        1 => vnni_rows::<1>,
        2..=6 => vnni_rows::<6>,
        _ => vnni_rows::<HEIGHT>,
    };
    // SAFETY: the caller's contract.
    unsafe { tile(a.cast(), b.cast(), quads, sums.as_mut_ptr().cast()) }
}

/// For weights that [`avx2_small`] would saturate on. The bytes are widened: the even ones, and then the odd.
///
/// # Safety
/// As for [`portable`](super::portable), on a CPU with AVX2.
#[target_feature(enable = "avx2")]
pub unsafe fn avx2(a: *const u8, b: *const i8, quads: usize, sums: &mut [[i32; WIDTH]; HEIGHT], rows: usize) {
    for first in (0..rows).step_by(2) {
        let mut totals = [[_mm256_setzero_si256(); 4]; 2];
        // SAFETY: the caller's contract.
        unsafe {
            for quad in 0..quads {
                let mut x = [[_mm256_setzero_si256(); 2]; 2];
                for row in 0..2 {
                    let all =
                        _mm256_set1_epi32(a.cast::<i32>().add((first + row) * quads + quad).read_unaligned());
                    x[row] = [_mm256_and_si256(all, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(all)];
                }
                for part in 0..4 {
                    let all = _mm256_loadu_si256(b.cast::<__m256i>().add(4 * quad + part));
                    let (even, odd) =
                        (_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(all)), _mm256_srai_epi16::<8>(all));
                    for row in 0..2 {
                        let products = _mm256_add_epi32(
                            _mm256_madd_epi16(x[row][0], even),
                            _mm256_madd_epi16(x[row][1], odd),
                        );
                        totals[row][part] = _mm256_add_epi32(totals[row][part], products);
                    }
                }
            }
            sums.as_mut_ptr().add(first).cast::<[[__m256i; 4]; 2]>().write_unaligned(totals);
        }
    }
}

/// # Safety
/// As for [`avx2_small`], and `sums` must have room for `ROWS`.
#[target_feature(enable = "avx2")]
unsafe fn small_rows<const ROWS: usize, const VECTORS: usize>(
    a: *const i32,
    b: *const __m256i,
    quads: usize,
    sums: *mut [__m256i; 4],
) {
    for first in (0..4).step_by(VECTORS) {
        let mut totals = [[_mm256_setzero_si256(); VECTORS]; ROWS];
        // SAFETY: the caller's contract.
        unsafe {
            for quad in 0..quads {
                _mm_prefetch::<_MM_HINT_T0>(b.wrapping_add(4 * (quad + 8) + first).cast());
                let weights = b.add(4 * quad + first).cast::<[__m256i; VECTORS]>().read_unaligned();
                for row in 0..ROWS {
                    let x = _mm256_set1_epi32(a.add(row * quads + quad).read_unaligned());
                    for part in 0..VECTORS {
                        let pairs = _mm256_maddubs_epi16(x, weights[part]);
                        let products = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
                        totals[row][part] = _mm256_add_epi32(totals[row][part], products);
                    }
                }
            }
            for row in 0..ROWS {
                sums.add(row)
                    .cast::<__m256i>()
                    .add(first)
                    .cast::<[_; VECTORS]>()
                    .write_unaligned(totals[row]);
            }
        }
    }
}

/// AVX2's own product of bytes, which adds neighbours in 16 bits. It is exact for a [small](super::is_small)
/// panel.
///
/// # Safety
/// As for [`avx2`].
pub unsafe fn avx2_small(
    a: *const u8,
    b: *const i8,
    quads: usize,
    sums: &mut [[i32; WIDTH]; HEIGHT],
    rows: usize,
) {
    for first in (0..rows).step_by(4) {
        let tile = match rows - first {
            1 => small_rows::<1, 4>,
            2 => small_rows::<2, 4>,
            _ => small_rows::<4, 2>,
        };
        // SAFETY: the caller's contract.
        unsafe {
            tile(a.cast::<i32>().add(first * quads), b.cast(), quads, sums.as_mut_ptr().add(first).cast())
        }
    }
}
