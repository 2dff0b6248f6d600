//! The attributes and operands that the attention operators have in common.

use hilt_core::{DType, Result, ensure};
use hilt_graph::Val;

use crate::onnx::ops::{Site, unsupported};

/// The number of heads that attribute `name` gives.
pub(super) fn head_count(site: &mut Site, name: &str) -> Result<i64> {
    let count = site.attrs.required(name)?;
    ensure!((1..=i32::MAX.into()).contains(&count), "{name} must be positive and below 2^31, but is {count}");
    Ok(count)
}

/// An error if any of these attributes is set, or any of these inputs given.
pub(super) fn refuse(site: &mut Site, attributes: &[&str], inputs: &[(usize, &str)]) -> Result<()> {
    for name in attributes {
        if let Some(value) = site.attrs.optional::<i64>(name)?.filter(|&value| value != 0) {
            return Err(unsupported(name, value));
        }
    }
    for &(index, name) in inputs {
        ensure!(site.dtype(index).is_none(), Unimplemented, "input {name} is not supported");
    }
    Ok(())
}

/// The factor of the scores of `queries`. A `scale` of 0 stands for the usual one.
pub(super) fn factor(scale: f64, queries: Val) -> Val {
    let usual = queries.dim(3).cast(DType::F32).sqrt().reciprocal();
    if scale == 0.0 { usual } else { queries.trace.number(scale, DType::F32) }.cast(queries.dtype())
}

/// Whether `x` has this shape.
pub(super) fn has_shape<'a>(x: Val<'a>, sizes: &[Val<'a>]) -> Val<'a> {
    x.shape().same_sizes(x.trace.vector(sizes))
}

/// The input `attention_bias`, for these `queries` and so many `keys`.
pub(super) fn attention_bias<'a>(bias: Val<'a>, queries: Val<'a>, keys: Val<'a>) -> Val<'a> {
    let message = "attention_bias must be [batch or 1, heads or 1, sequence length, total sequence length]";
    let bias = bias.of_rank(4, message);
    let [batch, heads] =
        [0, 1].map(|axis| bias.dim(axis).equal(1.0).select(bias.dim(axis), queries.dim(axis)));
    bias.check(has_shape(bias, &[batch, heads, queries.dim(2), keys]), message).cast(queries.dtype())
}

/// `past` and then `new`, along `axis`. Halves are rounded, so that a cache of them is not held in `float32` too.
pub(super) fn appended<'a>(past: Option<Val<'a>>, new: Val<'a>, axis: usize) -> Val<'a> {
    past.map_or(new, |past| new.trace.join(&[past, new.rounded()], axis))
}
