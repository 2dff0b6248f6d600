//! For NEON, with and without its dot product. That takes two signed operands, so 8-bit codes are centred first.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Vector, operations};

#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool>(uint32x4_t);

/// An operation on floats, whose type is another name for the same register.
macro_rules! floats {
    ($operation:ident($($operand:expr),+)) => { Self(vreinterpretq_u32_f32($operation($(vreinterpretq_f32_u32($operand.0)),+))) };
}

/// Stable Rust has no intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it only computes on registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sum
}

impl<const DOT: bool> Vector for Neon<DOT> {
    const LANES: usize = 4;

    #[inline(always)]
    fn taken_off(bits: usize) -> i32 {
        if bits == 8 { 128 } else { 0 }
    }

    operations! {
        fn load(source: *const u8) -> Self { Self(vreinterpretq_u32_u8(vld1q_u8(source))) }
        fn load_halves(source: *const u8) -> Self {
            let wide;
            asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) vld1_u8(source), options(pure, nomem, nostack));
            Self(wide)
        }
        fn store(self, target: *mut f32) { vst1q_u32(target.cast(), self.0) }
        fn splat(bits: u32) -> Self { Self(vdupq_n_u32(bits)) }
        fn add(self, other: Self) -> Self { floats!(vaddq_f32(self, other)) }
        fn sub(self, other: Self) -> Self { floats!(vsubq_f32(self, other)) }
        fn mul(self, other: Self) -> Self { floats!(vmulq_f32(self, other)) }
        fn mul_add(self, other: Self, sum: Self) -> Self { floats!(vfmaq_f32(sum, self, other)) }
        fn and(self, other: Self) -> Self { Self(vandq_u32(self.0, other.0)) }
        fn shift_down(self, bits: usize) -> Self { Self(vshlq_u32(self.0, vdupq_n_s32(-(bits as i32)))) }
        fn shift_up_16(self) -> Self { Self(vshlq_n_u32::<16>(self.0)) }
        fn to_float(self) -> Self { Self(vreinterpretq_u32_f32(vcvtq_f32_s32(vreinterpretq_s32_u32(self.0)))) }
        fn look_up(self, table: &[f32; 16]) -> Self {
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), self.0, 0x0404_0404);
            Self(vreinterpretq_u32_u8(vqtbl4q_u8(vld1q_u8_x4(table.as_ptr().cast()), vreinterpretq_u8_u32(bytes))))
        }
        fn dot(self, bits: usize, codes: Self, x: Self) -> Self {
            let codes = if bits == 8 { veorq_u32(codes.0, vdupq_n_u32(0x8080_8080)) } else { codes.0 };
            let (sum, codes, x) = (vreinterpretq_s32_u32(self.0), vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(x.0));
            Self(vreinterpretq_u32_s32(if DOT {
                sdot(sum, codes, x)
            } else {
                vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(x)), vmull_high_s8(codes, x)))
            }))
        }
    }
}
