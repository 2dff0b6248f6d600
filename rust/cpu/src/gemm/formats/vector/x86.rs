//! For AVX2 and AVX-512, each with and without VNNI.
//!
//! Without it, neighbouring products are added in 16 bits. Eight such pairs of small codes still fit there. One pair
//! of 8-bit codes fits only once they are centred, with their signs moved to the inputs.

use std::arch::x86_64::*;

use super::{Vector, operations};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(__m256i);

#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool>(__m512i);

/// An operation on floats, whose type is another name for the same register.
macro_rules! floats {
    (256, $operation:ident($($operand:expr),+)) => { Self(_mm256_castps_si256($operation($(_mm256_castsi256_ps($operand.0)),+))) };
    (512, $operation:ident($($operand:expr),+)) => { Self(_mm512_castps_si512($operation($(_mm512_castsi512_ps($operand.0)),+))) };
}

impl<const VNNI: bool> Vector for Avx2<VNNI> {
    const LANES: usize = 8;

    #[inline(always)]
    fn taken_off(bits: usize) -> i32 {
        if bits == 8 && !VNNI { 128 } else { 0 }
    }

    operations! {
        fn load(source: *const u8) -> Self { Self(_mm256_loadu_si256(source.cast())) }
        fn load_halves(source: *const u8) -> Self { Self(_mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128(source.cast())))) }
        fn store(self, target: *mut f32) { _mm256_storeu_si256(target.cast(), self.0) }
        fn splat(bits: u32) -> Self { Self(_mm256_set1_epi32(bits as i32)) }
        fn add(self, other: Self) -> Self { floats!(256, _mm256_add_ps(self, other)) }
        fn sub(self, other: Self) -> Self { floats!(256, _mm256_sub_ps(self, other)) }
        fn mul(self, other: Self) -> Self { floats!(256, _mm256_mul_ps(self, other)) }
        fn mul_add(self, other: Self, sum: Self) -> Self { floats!(256, _mm256_fmadd_ps(self, other, sum)) }
        fn and(self, other: Self) -> Self { Self(_mm256_and_si256(self.0, other.0)) }
        fn shift_down(self, bits: usize) -> Self { Self(_mm256_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32))) }
        fn shift_up_16(self) -> Self { Self(_mm256_slli_epi32::<16>(self.0)) }
        fn to_float(self) -> Self { Self(_mm256_castps_si256(_mm256_cvtepi32_ps(self.0))) }
        fn look_up(self, table: &[f32; 16]) -> Self {
            let low = Self(_mm256_permutevar8x32_epi32(Self::load(table.as_ptr().cast()).0, self.0));
            let high = Self(_mm256_permutevar8x32_epi32(Self::load(table[8..].as_ptr().cast()).0, self.0));
            floats!(256, _mm256_blendv_ps(low, high, Self(_mm256_slli_epi32::<28>(self.0))))
        }
        fn start_dot(bits: usize, start: Self) -> Self { if VNNI || bits == 8 { start } else { Self::splat(0) } }
        fn dot(self, bits: usize, codes: Self, x: Self) -> Self {
            Self(if VNNI {
                _mm256_dpbusd_avx_epi32(self.0, codes.0, x.0)
            } else if bits < 8 {
                _mm256_add_epi16(self.0, _mm256_maddubs_epi16(codes.0, x.0))
            } else {
                let centred = _mm256_xor_si256(codes.0, _mm256_set1_epi8(-128));
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(x.0, centred));
                _mm256_add_epi32(self.0, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            })
        }
        fn end_dot(self, bits: usize, start: Self) -> Self {
            if VNNI || bits == 8 { self } else { Self(_mm256_add_epi32(start.0, _mm256_madd_epi16(self.0, _mm256_set1_epi16(1)))) }
        }
    }
}

impl<const VNNI: bool> Vector for Avx512<VNNI> {
    const LANES: usize = 16;

    #[inline(always)]
    fn taken_off(bits: usize) -> i32 {
        Avx2::<VNNI>::taken_off(bits)
    }

    operations! {
        fn load(source: *const u8) -> Self { Self(_mm512_loadu_si512(source.cast())) }
        fn load_halves(source: *const u8) -> Self { Self(_mm512_castps_si512(_mm512_cvtph_ps(_mm256_loadu_si256(source.cast())))) }
        fn store(self, target: *mut f32) { _mm512_storeu_si512(target.cast(), self.0) }
        fn splat(bits: u32) -> Self { Self(_mm512_set1_epi32(bits as i32)) }
        fn add(self, other: Self) -> Self { floats!(512, _mm512_add_ps(self, other)) }
        fn sub(self, other: Self) -> Self { floats!(512, _mm512_sub_ps(self, other)) }
        fn mul(self, other: Self) -> Self { floats!(512, _mm512_mul_ps(self, other)) }
        fn mul_add(self, other: Self, sum: Self) -> Self { floats!(512, _mm512_fmadd_ps(self, other, sum)) }
        fn and(self, other: Self) -> Self { Self(_mm512_and_si512(self.0, other.0)) }
        fn shift_down(self, bits: usize) -> Self { Self(_mm512_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32))) }
        fn shift_up_16(self) -> Self { Self(_mm512_slli_epi32::<16>(self.0)) }
        fn to_float(self) -> Self { Self(_mm512_castps_si512(_mm512_cvtepi32_ps(self.0))) }
        fn look_up(self, table: &[f32; 16]) -> Self { Self(_mm512_permutexvar_epi32(self.0, Self::load(table.as_ptr().cast()).0)) }
        fn start_dot(bits: usize, start: Self) -> Self { if VNNI || bits == 8 { start } else { Self::splat(0) } }
        fn dot(self, bits: usize, codes: Self, x: Self) -> Self {
            Self(if VNNI {
                _mm512_dpbusd_epi32(self.0, codes.0, x.0)
            } else if bits < 8 {
                _mm512_add_epi16(self.0, _mm512_maddubs_epi16(codes.0, x.0))
            } else {
                let centred = _mm512_xor_si512(codes.0, _mm512_set1_epi8(-128));
                let signed = _mm512_mask_sub_epi8(x.0, _mm512_movepi8_mask(centred), _mm512_setzero_si512(), x.0);
                let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(centred), signed);
                _mm512_add_epi32(self.0, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
            })
        }
        fn end_dot(self, bits: usize, start: Self) -> Self {
            if VNNI || bits == 8 { self } else { Self(_mm512_add_epi32(start.0, _mm512_madd_epi16(self.0, _mm512_set1_epi16(1)))) }
        }
    }
}
