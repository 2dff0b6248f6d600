//! Vectorised `f32` functions for which `rten-vecmath`'s were too slow (tanh, sigmoid) or accurate only in
//! absolute terms (erf, sine, cosine). The coefficients are minimax fits; `tests/math.rs` bounds the errors.

use std::f32::consts::{FRAC_2_PI, LN_2, LOG2_E};

use rten_simd::ops::{BitOps, FloatOps, IntOps, MaskOps, NumOps};
use rten_simd::{Isa, Simd, SimdUnaryOp};

/// Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
const ROUNDER: f32 = (3 << 22 | 127) as f32;
/// In two parts, the first of which has exact products with exponents.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// Keeps NaN. AVX's `min` and `max` do so for their second operand, but the portable ones drop it.
#[inline(always)]
fn clamp<I: Isa>(isa: I, x: I::F32, low: f32, high: f32) -> I::F32 {
    let ops = isa.f32();
    let (low, high) = (ops.splat(low), ops.splat(high));
    if cfg!(target_arch = "x86_64") && ops.len() > 4 {
        return ops.max(low, ops.min(high, x));
    }
    let x = ops.select(high, x, ops.lt(high, x));
    ops.select(low, x, ops.lt(x, low))
}

/// The coefficients run from the constant term up.
#[inline(always)]
fn polynomial<I: Isa, const N: usize>(isa: I, x: I::F32, coefficients: [f32; N]) -> I::F32 {
    let ops = isa.f32();
    let mut y = ops.splat(coefficients[N - 1]);
    for index in (0..N - 1).rev() {
        y = ops.mul_add(y, x, ops.splat(coefficients[index]));
    }
    y
}

/// `2^k`, from `k + ROUNDER`.
#[inline(always)]
fn power_of_two<I: Isa>(isa: I, rounded: I::F32) -> I::F32 {
    isa.i32().shift_left::<23>(rounded.reinterpret_cast()).reinterpret_cast()
}

/// `e^x` where `x` is not positive, as in a softmax. It is exactly zero from -104 down.
#[inline(always)]
pub(crate) fn exp_of_negative<I: Isa>(isa: I, x: I::F32) -> I::F32 {
    // The power is 2^24 too large and the fraction as much too small, so that subnormal results need no case.
    // At the clamp, the power's exponent is that of zero.
    const FRACTION: [f32; 7] = {
        let unit = 1.0 / (1 << 24) as f32;
        [
            unit,
            unit,
            0.49999994 * unit,
            0.16666521 * unit,
            0.04166839 * unit,
            0.008368724 * unit,
            0.0013814584 * unit,
        ]
    };
    let (ops, x) = (isa.f32(), clamp(isa, x, -104.7, 0.0));
    let rounded = ops.mul_add(x, ops.splat(LOG2_E), ops.splat(ROUNDER + 24.0));
    let k = ops.sub(rounded, ops.splat(ROUNDER + 24.0));
    let r = ops.mul_add(k, ops.splat(-LN_2_LOW), ops.mul_add(k, ops.splat(-LN_2_HIGH), x));
    ops.mul(polynomial(isa, r, FRACTION), power_of_two(isa, rounded))
}

#[derive(Default)]
pub(super) struct Tanh;

impl SimdUnaryOp<f32> for Tanh {
    /// `x p(x²) / q(x²)`. The fit passes 1 before `x` is 10, so the last clamp makes the tails exact.
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let x = clamp(isa, x, -10.0, 10.0);
        let square = ops.mul(x, x);
        let p = polynomial(isa, square, [1.0, 1.3381027e-1, 3.4955898e-3, 2.060911e-5, 1.3354697e-8]);
        let q = polynomial(isa, square, [1.0, 4.6714342e-1, 2.587699e-2, 3.2856376e-4, 7.7765736e-7]);
        clamp(isa, ops.div(ops.mul(x, p), q), -1.0, 1.0)
    }
}

#[derive(Default)]
pub(super) struct Sigmoid;

impl SimdUnaryOp<f32> for Sigmoid {
    /// `e^-x = 2^k e^-r`. The clamp keeps `k` an exponent: its largest is infinity, which gives exactly 0.
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        let ops = isa.f32();
        let x = clamp(isa, x, -88.5, 30.0);
        let rounded = ops.mul_add(x, ops.splat(-LOG2_E), ops.splat(ROUNDER));
        let k = ops.sub(rounded, ops.splat(ROUNDER));
        let r = ops.mul_add(k, ops.splat(LN_2_LOW), ops.mul_add(k, ops.splat(LN_2_HIGH), x));
        let fraction =
            polynomial(isa, r, [1.0, -0.9999997, 0.4999915, -0.16667636, 0.04189793, -0.008290315]);
        ops.div(ops.one(), ops.mul_add(fraction, power_of_two(isa, rounded), ops.one()))
    }
}

#[derive(Default)]
pub(super) struct Erf;

impl SimdUnaryOp<f32> for Erf {
    /// An odd polynomial near 0, and `1 - 2^p(x)` beyond, so that `1 + erf(x)` in a GELU keeps its tail.
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        const SEAM: f32 = 0.875;
        let ops = isa.f32();
        let sign = ops.and(x, ops.splat(-0.0));
        let size = clamp(isa, ops.xor(x, sign), 0.0, 4.0);
        let near = [0.12837915, -0.3761255, 0.11282455, -0.026791466, 0.005032186, -0.0006203278];
        let near = ops.mul_add(polynomial(isa, ops.mul(size, size), near), size, size);
        let log =
            [-2.2113984, -3.5060627, -1.1924924, -0.06745064, 0.015935684, -0.0027673547, 0.00024330009];
        let log = polynomial(isa, ops.sub(size, ops.splat(SEAM)), log);
        let rounded = ops.add(log, ops.splat(ROUNDER));
        let rest = ops.sub(log, ops.sub(rounded, ops.splat(ROUNDER)));
        let fraction =
            polynomial(isa, rest, [-1.0, -LN_2, -0.24022242, -0.055507336, -0.009671513, -0.0013264737]);
        let far = ops.mul_add(fraction, power_of_two(isa, rounded), ops.one());
        ops.or(ops.select(far, near, ops.gt(size, ops.splat(SEAM))), sign)
    }
}

/// The sine, or with `COS` the cosine.
#[derive(Default)]
pub(super) struct Wave<const COS: bool>;

impl<const COS: bool> SimdUnaryOp<f32> for Wave<COS> {
    /// `±sin(r)` or `±cos(r)`, where `r = x - kπ/2`.
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        // π in parts of 11 bits, whose products with `k` are exact even without a fused multiply-add.
        const PARTS: [f32; 4] =
            [3.140625, 2029.0 / (1 << 21) as f32, 1297.0 / (1u64 << 33) as f32, 5.126688e-12];
        let ops = isa.f32();
        let sign = ops.and(x, ops.splat(-0.0));
        let size = ops.xor(x, sign);
        // The low bits count quarter turns, of which a cosine is one ahead.
        let rounder = ops.splat(ROUNDER + if COS { 2.0 } else { 1.0 });
        let k = ops.round_ties_even(ops.mul(size, ops.splat(FRAC_2_PI)));
        let quarters: I::I32 = ops.add(k, rounder).reinterpret_cast();
        let mut r = size;
        for part in PARTS {
            r = ops.mul_add(k, ops.splat(-part / 2.0), r);
        }
        let square = ops.mul(r, r);
        let sine = ops.mul_add(
            ops.mul(square, r),
            polynomial(isa, square, [-0.16666654, 0.008332133, -0.00019511458]),
            r,
        );
        let cosine = polynomial(isa, square, [1.0, -0.5, 0.041666646, -0.0013887278, 2.4428786e-05]);
        let ints = isa.i32();
        let y = ops.select(sine, cosine, ints.eq(ints.shift_left::<31>(quarters), ints.zero()));
        let flip = ops.and(ints.shift_left::<30>(quarters).reinterpret_cast(), ops.splat(-0.0));
        let y = ops.xor(y, if COS { flip } else { ops.xor(flip, sign) });

        let huge = ops.gt(size, ops.splat(12_000.0));
        if !isa.m32().any(huge) {
            return y;
        }
        let mut exact = x.to_array();
        for lane in 0..ops.len() {
            exact[lane] = if COS { exact[lane].cos() } else { exact[lane].sin() };
        }
        ops.select(ops.load(exact.as_ref()), y, huge)
    }
}
