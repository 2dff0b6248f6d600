//! What the ops that the host computes have in common.

use std::ops::RangeInclusive;

use hilt_core::{
    DType, Dim, Element, Fact, MAX_RANK, Result, Tensor, Tensors, UNKNOWN, checked_len, ensure, error,
};
use hilt_graph::effect::Hosted;
use hilt_graph::library::text::element;
use hilt_graph::trace::Trace;
use hilt_graph::{Rule, Val};

/// An op whose `body` is given its operands, dense and on the host. What is known of its so many `outputs`
/// follows from what is known of those, whose ranks may not be. The body must check their shapes itself.
pub fn hosted(
    arity: RangeInclusive<usize>,
    outputs: usize,
    results: impl Fn(&[Fact]) -> Result<Vec<Fact>> + Send + Sync + 'static,
    body: impl Fn(&[Tensor], &Hosted) -> Result<Tensors> + Send + Sync + 'static,
) -> Rule {
    let body = std::sync::Arc::new(body);
    Rule::many(arity, outputs, move |args| {
        let (operands, body) = (args.all(), body.clone());
        let facts = results(&operands.iter().map(|x| x.fact().without_symbols()).collect::<Vec<_>>())?;
        Ok(computed(args.trace, &operands, &facts, move |operands, call| body(operands, call)))
    })
}

/// A result with these sizes, of which some may be unknown.
pub fn sized(dtype: DType, dims: &[Dim]) -> Fact {
    Fact::new(dtype, Some(dims.into()))
}

/// A vector of any length.
pub fn some(dtype: DType) -> Fact {
    sized(dtype, &[UNKNOWN])
}

/// A dense result. If no tensor can have these sizes, it is left to a run to say so.
pub fn dense(dtype: DType, dims: Option<Vec<Dim>>) -> Fact {
    Fact::declared(dtype, dims.map(Into::into)).unwrap_or(Fact::new(dtype, None))
}

/// The size of `axis`, if it is a number.
pub fn dim(fact: &Fact, axis: usize) -> Dim {
    fact.dims.as_ref().and_then(|dims| dims.get(axis)).map_or(UNKNOWN, |dim| dim.without_symbols())
}

/// What is known of the sizes that a vector states. A negative one is unknown.
pub fn stated(sizes: &Fact) -> Option<Vec<Dim>> {
    sizes.shape().filter(|shape| matches!(shape[..], [..=MAX_RANK]))?;
    Some(sizes.each()?.into_iter().map(|size| Dim::declared(size.to_declared())).collect())
}

/// An empty list with room for a number of items that comes from data.
pub fn room<T>(len: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(len).map_err(|_| error!(ResourceExhausted, "no memory for {len} items"))?;
    Ok(list)
}

/// A tensor of empty strings, of which `fill` changes some. Like [`Tensor::build`], it fails without memory.
pub fn build_objects(
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(&mut [Element]) -> Result<()>,
) -> Result<Tensor> {
    let mut objects = Tensor::room_for_objects(shape)?;
    objects.resize(checked_len(shape)?, element([]));
    fill(&mut objects)?;
    Tensor::from_objects(dtype, shape, objects)
}

/// The elements of a tensor of indices or counts.
pub fn integers(tensor: &Tensor) -> Result<Vec<i64>> {
    match tensor.dtype() {
        DType::I64 => tensor.to_vec(),
        DType::I32 => Ok(tensor.as_slice::<i32>()?.iter().map(|&value| value.into()).collect()),
        _ => Err(error!(InvalidType, "expected int32 or int64, but got {tensor:?}")),
    }
}

/// A scalar that is not negative, and is called `name`.
pub fn size(scalar: &Tensor, name: &str) -> Result<i64> {
    ensure!(scalar.shape().is_empty(), "{name} must be a scalar, but is {scalar:?}");
    let size = integers(scalar)?[0];
    ensure!(size >= 0, "{name} cannot be negative, but is {size}");
    Ok(size)
}

pub fn vector(values: &[i64]) -> Result<Tensor> {
    Tensor::from_slice(&[values.len()], values)
}

/// `values` as a tensor of `int32` or `int64`.
pub fn from_integers(dtype: DType, shape: &[usize], values: &[i64]) -> Result<Tensor> {
    if dtype == DType::I64 {
        return Tensor::from_slice(shape, values);
    }
    ensure!(dtype == DType::I32, InvalidType, "expected int32 or int64, but got {dtype}");
    let narrow = |&value: &i64| {
        i32::try_from(value).map_err(|_| error!(InvalidArgument, "{value} does not fit an int32"))
    };
    Tensor::from_slice(shape, &values.iter().map(narrow).collect::<Result<Vec<_>>>()?)
}

/// The same as [`hosted`], for a step of a rule. The `results` may not have symbols.
pub fn computed<'a>(
    trace: &'a Trace,
    operands: &[Val<'a>],
    results: &[Fact],
    body: impl Fn(&[Tensor], &Hosted) -> Result<Tensors> + Send + Sync + 'static,
) -> Vec<Val<'a>> {
    let operands: Vec<_> = operands.iter().map(|operand| operand.rounded()).collect();
    trace.on_host(&operands, results, move |call| body(&call.read_all()?, call))
}
