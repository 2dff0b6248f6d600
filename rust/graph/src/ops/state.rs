//! Ops that depend on a session: handles and random draws.

use hilt_core::{DType, Result};

use crate::library::Draw;
use crate::trace::Effect;
use crate::{Attrs, Rule, Val};

fn handle(x: Val) -> Val {
    x.typed("a handle or its string", DType::is_object)
}

fn seed(attrs: &mut Attrs) -> Result<Option<u64>> {
    Ok(attrs.optional::<i64>("seed")?.map(i64::cast_unsigned))
}

pub(super) fn rule(op_type: &str, attrs: &mut Attrs) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "GetSessionHandleV2" => Rule::unary(|x| x.trace.effect(Effect::StoreHandle(DType::Resource), &[x])),
        "GetSessionHandle" => Rule::unary(|x| x.trace.effect(Effect::StoreHandle(DType::String), &[x])),
        "GetSessionTensor" => {
            let dtype = attrs.required("dtype")?;
            Rule::unary(move |x| x.trace.effect(Effect::ReadHandle(dtype), &[handle(x)]))
        }
        "DeleteSessionTensor" => Rule::many(1..=1, 0, |args| {
            args.trace.effect(Effect::DeleteHandle, &[handle(args[0])]);
            Ok(Vec::new())
        }),

        // `(shape, mean, stddev)`
        "RandomNormal" => {
            let seed = seed(attrs)?;
            Rule::new(3..=3, move |args| {
                Ok(Draw::new(args[0], seed).normal(args[1].dtype()) * args[2] + args[1])
            })
        }
        // `(shape, minval, maxval)`
        "RandomUniform" => {
            let seed = seed(attrs)?;
            Rule::new(3..=3, move |args| {
                let (draw, low, high) = (Draw::new(args[0], seed), args[1], args[2]);
                Ok(if low.dtype().is_int() {
                    draw.integers(low, high)
                } else {
                    draw.uniform(low.dtype()) * (high - low) + low
                })
            })
        }
        // `(x, rate, noise_shape?)`
        "Dropout" => {
            let seed = seed(attrs)?;
            Rule::new(2..=3, move |args| {
                let (x, rate) = (args[0], args[1].cast(DType::F64).of_rank(0, "the rate must be a scalar"));
                let rate = rate.check(rate.greater_equal(0.0) & rate.less(1.0), "the rate must be in [0, 1)");
                let draw = Draw::new(args.get(2).unwrap_or_else(|| x.shape()), seed);
                let kept = draw.uniform(DType::F64).greater_equal(rate).broadcast(x.shape());
                Ok(x.precisely(|x| kept.select(x / (-rate + 1.0).cast(x.dtype()), 0.0)))
            })
        }
        _ => return Ok(None),
    }))
}
