//! The vector operations that decoding needs, for each instruction set. The portable library that the other kernels
//! use has no dot product of bytes and no table lookup.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::simd::InstructionSet;

/// Lanes of 32 bits, which each operation takes as integers, floats or bytes. Each must be inlined into a function
/// that [`Vectors`] has compiled, and that is all that makes it unsafe, apart from any pointer.
#[allow(clippy::missing_safety_doc, reason = "it is the same for each")]
pub(super) trait Vector: Copy {
    const LANES: usize;

    unsafe fn load(source: *const u8) -> Self;
    /// A `float16` for each lane.
    unsafe fn load_halves(source: *const u8) -> Self;
    unsafe fn store(self, target: *mut f32);
    unsafe fn splat(bits: u32) -> Self;

    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn mul_add(self, other: Self, sum: Self) -> Self;

    unsafe fn and(self, other: Self) -> Self;
    unsafe fn shift_down(self, bits: usize) -> Self;
    unsafe fn shift_up_16(self) -> Self;
    unsafe fn to_float(self) -> Self;
    /// Each lane is less than 16.
    unsafe fn look_up(self, table: &[f32; 16]) -> Self;

    /// What [`Vector::dot`] takes off each code of `bits` first.
    #[inline(always)]
    fn taken_off(_bits: usize) -> i32 {
        0
    }

    /// A running sum for up to eight dot products, in a form of its own. It is to start from the integers `start`.
    #[inline(always)]
    unsafe fn start_dot(_bits: usize, start: Self) -> Self {
        start
    }

    /// Adds the four unsigned `codes` in each lane times the four signed bytes of `x`, of which none is -128.
    unsafe fn dot(self, bits: usize, codes: Self, x: Self) -> Self;

    /// The running sum as integers.
    #[inline(always)]
    unsafe fn end_dot(self, _bits: usize, _start: Self) -> Self {
        self
    }
}

/// A function that is compiled for each kind of [`Vector`].
pub(super) trait VectorFn {
    type Args;

    /// Must be `#[inline(always)]`, as must all that it calls.
    ///
    /// # Safety
    /// The pointers in `args` must be valid as its type describes.
    unsafe fn call<V: Vector>(args: &Self::Args);
}

/// An instruction set that this machine has, with or without its dot product of bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Vectors {
    isa: InstructionSet,
    has_dot: bool,
}

macro_rules! entry {
    ($name:ident, $arch:literal, $vector:ty, $features:literal) => {
        /// # Safety
        /// As for [`VectorFn::call`], on a CPU with these features.
        #[cfg(target_arch = $arch)]
        #[target_feature(enable = $features)]
        unsafe fn $name<F: VectorFn>(args: &F::Args) {
            // SAFETY: the caller's contract.
            unsafe { F::call::<$vector>(args) }
        }
    };
}

entry!(avx2, "x86_64", x86::Avx2<false>, "avx2,fma,f16c");
entry!(avx2_vnni, "x86_64", x86::Avx2<true>, "avx2,fma,f16c,avxvnni");
entry!(avx512, "x86_64", x86::Avx512<false>, "avx512f,avx512vl,avx512bw,avx512dq");
entry!(avx512_vnni, "x86_64", x86::Avx512<true>, "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni");
entry!(neon, "aarch64", neon::Neon<false>, "neon");
entry!(neon_dot, "aarch64", neon::Neon<true>, "neon,dotprod");

impl Vectors {
    pub fn best(isa: InstructionSet) -> Vectors {
        let has_dot = match isa.registers() {
            #[cfg(target_arch = "x86_64")]
            (8, _) => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            (16, _) => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "aarch64")]
            (_, 32) => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => false,
        };
        Vectors { isa, has_dot }
    }

    #[cfg(test)]
    pub fn without_dot(self) -> Vectors {
        Vectors { has_dot: false, ..self }
    }

    /// The rows in the largest tile.
    pub fn height(self) -> usize {
        self.isa.registers().1 / 4
    }

    pub fn for_floats<F: VectorFn>(self) -> unsafe fn(&F::Args) {
        match self.isa.registers() {
            #[cfg(target_arch = "x86_64")]
            (8, _) => avx2::<F>,
            #[cfg(target_arch = "x86_64")]
            (16, _) => avx512::<F>,
            #[cfg(target_arch = "aarch64")]
            (_, 32) => neon::<F>,
            _ => F::call::<portable::Portable>,
        }
    }

    pub fn for_bytes<F: VectorFn>(self) -> unsafe fn(&F::Args) {
        match (self.isa.registers(), self.has_dot) {
            #[cfg(target_arch = "x86_64")]
            ((8, _), true) => avx2_vnni::<F>,
            #[cfg(target_arch = "x86_64")]
            ((16, _), true) => avx512_vnni::<F>,
            #[cfg(target_arch = "aarch64")]
            ((_, 32), true) => neon_dot::<F>,
            _ => self.for_floats::<F>(),
        }
    }
}

/// Implements each operation of [`Vector`] as one expression.
macro_rules! operations {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)+) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "some are safe on some machines")]
        unsafe fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: the trait's contract.
            unsafe { $body }
        }
    )+};
}
use operations;
