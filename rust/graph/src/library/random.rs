//! Random values. Only a 64-bit result takes 64-bit arithmetic, which some GPUs lack.

use std::f64::consts::{LN_2, TAU};

use hilt_core::DType::{self, F32, F64, I32, U32, U64};
use hilt_core::Prim;

use crate::Val;

/// The number of different words.
const WORDS: f64 = (1u64 << 32) as f64;

/// A source of values of one shape.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    key: Val<'a>,
    shape: Val<'a>,
    skip: u32,
}

impl<'a> Draw<'a> {
    /// The values that a `uint64` key decides.
    pub fn new(key: Val<'a>, shape: Val<'a>) -> Self {
        Draw { key, shape: shape.index(), skip: 0 }
    }

    /// An independent source. A value takes up to two, so this is the `count`th that shares none.
    fn later(self, count: u32) -> Self {
        Draw { skip: self.skip + 2 * count, ..self }
    }

    fn pair(self) -> [Self; 2] {
        [self, Draw { skip: self.skip + 1, ..self }]
    }

    fn word(self, low: bool) -> Val<'a> {
        self.key.then(Prim::Random { skip: self.skip, low }, &[self.shape])
    }

    /// Any `uint64`s.
    pub fn bits(self) -> Val<'a> {
        self.word(false).cast(U64) * WORDS + self.word(true).cast(U64)
    }

    /// `float64`s in `[0, 1)`, of so many `bits`.
    fn fraction(self, bits: u32) -> Val<'a> {
        let low = (self.word(true) & leading(bits - 32)).cast(F64);
        (low * WORDS.recip() + self.word(false).cast(F64)) * WORDS.recip()
    }

    /// Floats in `[0, 1)`, cut to the precision that `dtype` has in `[1, 2)`, so that adding 1 rounds none
    /// up. TensorFlow 1's dropout relies on that.
    pub fn uniform(self, dtype: DType) -> Val<'a> {
        let short = |bits| (self.word(false) & leading(bits)).cast(F32) * WORDS.recip();
        let drawn = match dtype {
            DType::BF16 => short(7),
            DType::F16 => short(10),
            F64 => self.fraction(52),
            _ => short(23),
        };
        drawn.cast(dtype).typed("floats", DType::is_float)
    }

    /// Truths, of which the share `rate` is false. It is a `float32` or a `float64` in `[0, 1)`.
    pub(crate) fn survivors(self, rate: Val<'a>) -> Val<'a> {
        self.word(false).greater_equal((rate * WORDS).ceil().cast(U32))
    }

    /// Standard normal floats, by the Box-Muller transform. Those of `float32` take only sums, products and
    /// exact casts, so every device gives the same bits.
    pub fn normal(self, dtype: DType) -> Val<'a> {
        let [radius, angle] = self.pair();
        let drawn = match dtype {
            F64 => ((-radius.fraction(53)).log1p() * -2.0).sqrt() * (angle.fraction(53) * TAU).cos(),
            _ => root(squared_radius(radius.word(false))) * cosine(angle.word(false)),
        };
        drawn.cast(dtype).typed("floats", DType::is_float)
    }

    /// The same, but within two deviations.
    pub fn truncated_normal(self, dtype: DType) -> Val<'a> {
        // A draw is beyond that so many times in a row less than once in 10^10.
        let tries = (0..8).map(|index| self.later(index).normal(dtype));
        tries.fold(self.key.trace.zero(dtype), |earlier, draw| draw.abs().less(2.0).select(draw, earlier))
    }

    /// Integers in `low..high`: 64 bits, modulo the span.
    pub fn integers(self, low: Val<'a>, high: Val<'a>) -> Val<'a> {
        let [upper, lower] = self.pair().map(|draw| draw.word(false));
        let unsigned = if low.dtype().size() == 8 { U64 } else { U32 };
        let [start, end] = [low, high].map(|bound| bound.typed("integers", DType::is_int).cast(unsigned));
        let span = (end - start).check(low.less(high), "minval must be less than maxval");
        let rest = match unsigned {
            U64 => (upper.cast(U64) * WORDS + lower.cast(U64)).floor_mod(span),
            _ => {
                let digits = [(lower & leading(16)).cast(F32) * (1.0 / 65536.0), (lower & 65535.0).cast(F32)];
                digits.into_iter().fold(upper.floor_mod(span), |rest, digit| bring_down(rest, digit, span))
            }
        };
        low + rest.cast(low.dtype())
    }
}

/// The mask of a word's first `bits`.
fn leading(bits: u32) -> f64 {
    f64::from(u32::MAX << (32 - bits))
}

fn polynomial<'a>(x: Val<'a>, coefficients: &[f64]) -> Val<'a> {
    coefficients[2..].iter().fold(x * coefficients[0] + coefficients[1], |sum, &next| sum * x + next)
}

/// `-2 log(1 - u)`, where `u` is the middle of the part of `[0, 1)` that `word` stands for.
fn squared_radius(word: Val<'_>) -> Val<'_> {
    /// `-2 log(1 + x) / x`, interpolated at Chebyshev's points between the roots of a half and of two.
    const SERIES: [f64; 9] = [
        -0.17066626,
        0.28538516,
        -0.29954803,
        0.33155987,
        -0.39911866,
        0.50002706,
        -0.66668385,
        0.99999994,
        -2.0,
    ];
    let rest = word ^ leading(32);
    let (coarse, fine) = ((rest & leading(24)).cast(F32), (rest & 255.0).cast(F32) + 0.5);
    // The bits of the power of two that is nearest by ratio.
    let rounding = f64::from(2f32.to_bits() - std::f32::consts::SQRT_2.to_bits());
    let power = ((coarse + fine).bitcast(U32) + rounding) & leading(9);
    let inverse = (word.trace.number(f64::from(254 << 23), U32) - power).bitcast(F32);
    let excess = (coarse * inverse - 1.0) + fine * inverse;
    let exponent = power.cast(F32) * (1.0 / f64::from(1 << 23)) - (127.0 + 32.0);
    exponent * (-2.0 * LN_2) + excess * polynomial(excess, &SERIES)
}

/// The square root of a positive `x`. Halving its exponent estimates the reciprocal, which Newton's steps refine.
fn root(x: Val<'_>) -> Val<'_> {
    let halved = ((x.bitcast(U32) & leading(24)).cast(F32) * 0.5).cast(U32);
    let estimate = (x.trace.number(f64::from(0x5f37_59df), U32) - halved).bitcast(F32);
    let half = x * -0.5;
    x * (0..3).fold(estimate, |y, _| y * (half * y * y + 1.5))
}

/// The cosine of an angle of which `word` is the share of a turn.
fn cosine(word: Val<'_>) -> Val<'_> {
    /// `sin(pi x / 2) / x`, of `x^2`, interpolated at Chebyshev's points.
    const SERIES: [f64; 5] =
        [0.0001516717, -0.0046741436, 0.07968992, -0.6459638, std::f64::consts::FRAC_PI_2];
    let complement = -word.bitcast(I32).abs() + WORDS / 4.0;
    let x = (complement & -64.0).cast(F32) * (4.0 / WORDS);
    x * polynomial(x * x, &SERIES)
}

/// One step of long division: `(rest * 65536 + digit) % span`, where `rest < span` and `digit < 65536`.
fn bring_down<'a>(rest: Val<'a>, digit: Val<'a>, span: Val<'a>) -> Val<'a> {
    // This is within 0.1 of the quotient, however a device rounds.
    let estimate = (rest.cast(F32) * 65536.0 + digit) / span.cast(F32);
    let quotient = estimate.round();
    let (left, excess) = (rest * 65536.0 + digit.cast(U32) - quotient.cast(U32) * span, estimate - quotient);
    // What is left may overflow a signed word, but only where the estimate shows its sign.
    let is_negative = excess.less(-0.25) | (excess.less(0.25) & left.bitcast(I32).less(0.0));
    is_negative.select(left + span, left)
}
