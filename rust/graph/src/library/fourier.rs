//! The discrete Fourier transform, as matrix products. A long one is split by the method of Cooley and Tukey.

use std::f64::consts::TAU;

use hilt_core::{DType, Result, ensure};

use crate::Val;

/// The longest transform that is one product.
const DIRECT: i64 = 128;
/// The largest prime factor of a length. Its matrix takes a gigabyte.
const LARGEST_FACTOR: i64 = 1 << 13;

/// Complex numbers: the real parts, and the imaginary ones unless those are zero.
#[derive(Clone, Copy)]
pub struct Complex<'a>(pub Val<'a>, pub Option<Val<'a>>);

impl<'a> Complex<'a> {
    /// With `change` made to both parts.
    pub fn map(self, change: impl Fn(Val<'a>) -> Val<'a>) -> Self {
        Complex(change(self.0), self.1.map(change))
    }

    /// The product with `e^(sign 2πi j k / n)` for `j < rows` and `k < columns`.
    fn turn(self, [rows, columns, n]: [i64; 3], sign: f64, times: fn(Val<'a>, Val<'a>) -> Val<'a>) -> Self {
        let trace = self.0.trace;
        let turns = trace.int(rows).iota().unsqueeze(&[1]) * trace.int(columns).iota();
        let angles = turns.floor_mod(n as f64).cast(DType::F64) * (sign * TAU / n as f64);
        let [cos, sin] = [angles.cos(), angles.sin()].map(|part| part.cast(self.0.dtype()));
        let (real, imaginary) = (times(self.0, cos), times(self.0, sin));
        match self.1 {
            Some(other) => Complex(real - times(other, sin), Some(imaginary + times(other, cos))),
            None => Complex(real, Some(imaginary)),
        }
    }

    /// The transform along the last axis, which has size `n`. The `inverse` is not divided by `n`.
    pub fn fourier(self, n: i64, inverse: bool) -> Result<Self> {
        let (trace, sign) = (self.0.trace, if inverse { 1.0 } else { -1.0 });
        let factor = (2..=n.isqrt().min(LARGEST_FACTOR)).rev().find(|factor| n % factor == 0);
        let Some(first) = factor.filter(|_| n > DIRECT) else {
            ensure!(n <= LARGEST_FACTOR, Unimplemented, "a length with a factor of {n} is not supported");
            return Ok(self.turn([n; 3], sign, Val::matmul));
        };
        let (second, shape) = (n / first, self.0.shape());
        let swap = |x: Val<'a>| x.transpose([0, 2, 1]);
        let sizes = [shape.part(0, -1).product(), trace.int(first), trace.int(second)];
        let columns = self.map(|x| swap(x.resized(&sizes))).fourier(first, inverse)?;
        let rows = columns.turn([second, first, n], sign, |x, y| x * y).map(swap).fourier(second, inverse)?;
        Ok(rows.map(|x| swap(x).reshape(shape)))
    }
}
