//! For any machine.

use std::array::from_fn;

use half::f16;

use super::{Vector, operations};

#[derive(Clone, Copy)]
pub struct Portable([u32; 4]);

impl Portable {
    #[inline(always)]
    fn floats(self, other: Self, join: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|lane| join(f32::from_bits(self.0[lane]), f32::from_bits(other.0[lane])).to_bits()))
    }
}

impl Vector for Portable {
    const LANES: usize = 4;

    operations! {
        fn load(source: *const u8) -> Self { Self(source.cast::<[u32; 4]>().read_unaligned()) }
        fn load_halves(source: *const u8) -> Self {
            Self(source.cast::<[f16; 4]>().read_unaligned().map(|half| half.to_f32().to_bits()))
        }
        fn store(self, target: *mut f32) { target.cast::<[u32; 4]>().write(self.0) }
        fn splat(bits: u32) -> Self { Self([bits; 4]) }
        fn add(self, other: Self) -> Self { self.floats(other, |a, b| a + b) }
        fn sub(self, other: Self) -> Self { self.floats(other, |a, b| a - b) }
        fn mul(self, other: Self) -> Self { self.floats(other, |a, b| a * b) }
        fn mul_add(self, other: Self, sum: Self) -> Self { self.mul(other).add(sum) }
        fn and(self, other: Self) -> Self { Self(from_fn(|lane| self.0[lane] & other.0[lane])) }
        fn shift_down(self, bits: usize) -> Self { Self(self.0.map(|lane| lane >> bits)) }
        fn shift_up_16(self) -> Self { Self(self.0.map(|lane| lane << 16)) }
        fn to_float(self) -> Self { Self(self.0.map(|lane| (lane as i32 as f32).to_bits())) }
        fn look_up(self, table: &[f32; 16]) -> Self { Self(self.0.map(|lane| table[lane as usize % 16].to_bits())) }
        fn dot(self, _: usize, codes: Self, x: Self) -> Self {
            Self(from_fn(|lane| {
                let pairs = codes.0[lane].to_le_bytes().into_iter().zip(x.0[lane].to_le_bytes());
                self.0[lane].wrapping_add_signed(pairs.map(|(code, x)| i32::from(code) * i32::from(x as i8)).sum())
            }))
        }
    }
}
