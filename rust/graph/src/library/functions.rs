//! Elementary functions and activations that have no primitive of their own.

use std::f64::consts::{FRAC_PI_2, LN_2};

use hilt_core::DType;

use crate::Val;
use crate::trace::Operand;

/// Above this, `x² + 1` is `x²` in every float type.
const HUGE: f64 = 1e9;

impl<'a> Val<'a> {
    /// `e^x - 1`, without cancellation.
    pub fn expm1(self) -> Self {
        self.precisely(|x| (x * 0.5).tanh() * (x.exp() + 1.0))
    }

    /// The hyperbolic cosine, which overflows no earlier than its result.
    fn cosh(self) -> Self {
        self.precisely(|x| {
            let root = (x.abs() * 0.5).exp();
            root * (root * 0.5) + (root * root).reciprocal() * 0.5
        })
    }

    /// The inverse hyperbolic sine.
    fn asinh(self) -> Self {
        self.precisely(|x| {
            let size = x.abs();
            let usual = (size + size * size / ((size * size + 1.0).sqrt() + 1.0)).log1p();
            let odd = x.sign() * size.greater(HUGE).select(size.log() + LN_2, usual);
            odd.differentiated_as(|| (x + (x * x + 1.0).sqrt()).log())
        })
    }

    /// The inverse hyperbolic cosine.
    fn acosh(self) -> Self {
        self.precisely(|x| {
            let usual = (x - 1.0 + (x - 1.0).sqrt() * (x + 1.0).sqrt()).log1p();
            x.greater(HUGE).select(x.log() + LN_2, usual)
        })
    }

    /// The inverse tangent. The first guess is good to 0.005, and each step cubes its error.
    pub fn atan(self) -> Self {
        self.precisely(|x| {
            let steep = x.abs().greater(1.0);
            let slope = steep.select(steep.select(x, 1.0).reciprocal(), x);
            let mut angle = slope / (slope * slope * 0.28 + 1.0);
            for _ in 0..x.dtype().size() / 4 {
                let (sin, cos) = (angle.sin(), angle.cos());
                angle = angle + (slope * cos - sin) / (cos + slope * sin);
            }
            steep.select(x.sign() * FRAC_PI_2 - angle, angle)
        })
    }

    /// The remainder with the sign of this.
    pub fn fmod(self, y: Self) -> Self {
        let x = self;
        if x.dtype().is_int() { x - x / y * y } else { x.sign() * x.abs().floor_mod(y.abs()) }
    }

    /// A shift by less than nothing, or by all the bits, leaves only what the sign fills in.
    pub fn shift(self, by: Self, left: bool) -> Self {
        let (x, trace, dtype) = (self, self.trace, self.typed("integers", DType::is_int).dtype());
        let bits = 8 * dtype.size() - usize::from(!left && !dtype.is_unsigned());
        let within = by.greater_equal(0.0) & by.less(bits as f64);
        let factor = trace.number(2.0, dtype).pow(within.select(by, 0.0));
        match left {
            true => within.select(x * factor, 0.0),
            false => within.select(x.floor_div(factor), -x.less(0.0).cast(dtype)),
        }
    }

    /// The function that ONNX and TensorFlow both call `name`, if it is a circular or hyperbolic one.
    pub fn trigonometric(name: &str) -> Option<for<'b> fn(Val<'b>) -> Val<'b>> {
        Some(match name {
            "Tan" => |x| x.sin() / x.cos(),
            "Asin" => |x| (x / ((-x + 1.0) * (x + 1.0)).sqrt()).atan(),
            "Acos" => |x| ((-x + 1.0) / (x + 1.0)).sqrt().atan() * 2.0,
            "Atan" => |x| x.atan(),
            "Sinh" => |x| x.tanh() * x.cosh(),
            "Cosh" => |x| x.cosh(),
            "Asinh" => |x| x.asinh(),
            "Acosh" => |x| x.acosh(),
            "Atanh" => |x| (x.log1p() - (-x).log1p()) * 0.5,
            _ => return None,
        })
    }

    /// The weight of Keys's cubic filter with coefficient `a`, at this distance.
    pub fn cubic_weight(self, a: f64) -> Self {
        let (t, far) = (self, (((self - 5.0) * self + 8.0) * self - 4.0) * a);
        t.less_equal(1.0).select((t * (a + 2.0) - (a + 3.0)) * t * t + 1.0, t.less(2.0).select(far, 0.0))
    }

    /// Within `low` and `high`; `high` if they cross.
    pub fn clamp(self, low: impl Operand<'a>, high: impl Operand<'a>) -> Self {
        self.max(low).min(high)
    }

    /// `x` where it is not negative, and `alpha * (e^x - 1)` elsewhere.
    pub fn elu(self, alpha: f64) -> Self {
        self.precisely(|x| x.less(0.0).select(x.min(0.0).expm1() * alpha, x))
    }

    /// `alpha * x + beta`, within 0 and 1.
    pub fn hard_sigmoid(self, alpha: f64, beta: f64) -> Self {
        self.precisely(|x| (x * alpha + beta).clamp(0.0, 1.0))
    }
}
