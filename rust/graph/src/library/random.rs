//! Random values.

use std::f64::consts::TAU;

use hilt_core::{DType, Prim};

use crate::Val;

/// A source of values of one shape.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    key: Val<'a>,
    shape: Val<'a>,
}

impl<'a> Draw<'a> {
    /// The values that a `uint64` key decides.
    pub fn new(key: Val<'a>, shape: Val<'a>) -> Self {
        Draw { key, shape: shape.index() }
    }

    /// Two independent draws of `float64` in `[0, 1)`.
    fn pair(self) -> [Val<'a>; 2] {
        let other = self.key + 1.0;
        [self.key, other].map(|key| key.then(Prim::Random, &[self.shape]))
    }

    /// Floats in `[0, 1)`, cut to the precision that `dtype` has in `[1, 2)`, so that adding 1 rounds none
    /// up. TensorFlow 1's dropout relies on that.
    pub fn uniform(self, dtype: DType) -> Val<'a> {
        let bits = match dtype {
            DType::BF16 => 7,
            DType::F16 => 10,
            DType::F32 => 23,
            _ => 52,
        };
        let steps = (1u64 << bits) as f64;
        ((self.pair()[0] * steps).floor() / steps).cast(dtype).typed("floats", DType::is_float)
    }

    /// Standard normal floats, by the Box-Muller transform.
    pub fn normal(self, dtype: DType) -> Val<'a> {
        let [radius, angle] = self.pair();
        (((-radius).log1p() * -2.0).sqrt() * (angle * TAU).cos()).cast(dtype).typed("floats", DType::is_float)
    }

    /// Integers in `low..high`.
    pub fn integers(self, low: Val<'a>, high: Val<'a>) -> Val<'a> {
        const HALF: f64 = (1u64 << 32) as f64;
        let [upper, lower] = self.pair().map(|draw| (draw * HALF).cast(DType::U64));
        let span = (high.index() - low.index())
            .cast(DType::U64)
            .check(low.less(high), "minval must be less than maxval");
        low + (upper * HALF + lower).floor_mod(span).cast(low.dtype())
    }
}
