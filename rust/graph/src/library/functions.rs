//! Elementary functions and activations that have no primitive of their own.

use std::f64::consts::{FRAC_PI_2, LN_2};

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
    pub fn cosh(self) -> Self {
        self.precisely(|x| {
            let root = (x.abs() * 0.5).exp();
            root * (root * 0.5) + (root * root).reciprocal() * 0.5
        })
    }

    /// The inverse hyperbolic sine.
    pub fn asinh(self) -> Self {
        self.precisely(|x| {
            let size = x.abs();
            let usual = (size + size * size / ((size * size + 1.0).sqrt() + 1.0)).log1p();
            let odd = x.sign() * size.greater(HUGE).select(size.log() + LN_2, usual);
            odd.differentiated_as(|| (x + (x * x + 1.0).sqrt()).log())
        })
    }

    /// The inverse hyperbolic cosine.
    pub fn acosh(self) -> Self {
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

    /// `x` over its root mean square along `axes`, after taking off its mean if `centred`. Also gives that
    /// mean and that root.
    pub fn normalize(self, axes: &[usize], centred: bool, epsilon: f64) -> [Self; 3] {
        let mean = self.mean(axes).unsqueeze(axes);
        let x = if centred { self - mean } else { self };
        let root = ((x * x).mean(axes).unsqueeze(axes) + epsilon).sqrt();
        [x / root, mean, root]
    }
}
