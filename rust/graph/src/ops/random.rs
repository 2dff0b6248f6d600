//! Random draws. Each is a function of a key, which the effect `RandomKey` gives, so a gradient sees the same
//! draw.

use hilt_core::{DType, Result};

use crate::library::Draw;
use crate::{Attrs, Rule};

pub(super) fn rule(op_type: &str, _: &mut Attrs) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        // `(key, shape, mean, stddev)`
        "RandomNormal" => Rule::new(4..=4, |args| {
            Ok(Draw::new(args[0], args[1]).normal(args[2].dtype()) * args[3] + args[2])
        }),
        // `(key, shape, minval, maxval)`
        "RandomUniform" => Rule::new(4..=4, |args| {
            let (draw, low, high) = (Draw::new(args[0], args[1]), args[2], args[3]);
            Ok(if low.dtype().is_int() {
                draw.integers(low, high)
            } else {
                draw.uniform(low.dtype()) * (high - low) + low
            })
        }),
        // `(key, x, rate, noise_shape?)`
        "Dropout" => Rule::new(3..=4, |args| {
            let (x, rate) = (args[1], args[2].cast(DType::F64).of_rank(0, "the rate must be a scalar"));
            let rate = rate.check(rate.greater_equal(0.0) & rate.less(1.0), "the rate must be in [0, 1)");
            let draw = Draw::new(args[0], args.get(3).unwrap_or_else(|| x.shape()));
            let kept = draw.uniform(DType::F64).greater_equal(rate).broadcast(x.shape());
            Ok(x.precisely(|x| kept.select(x / (-rate + 1.0).cast(x.dtype()), 0.0)))
        })
        .like(1),
        _ => return Ok(None),
    }))
}
