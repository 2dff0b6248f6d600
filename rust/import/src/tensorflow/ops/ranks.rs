//! Values by their rank, and ranks as buckets or coordinates.

use hilt_core::{DType, Fact, Result, Tensor, Tensors, ensure};
use hilt_graph::{Attrs, Rule, library};

use super::Use;
use super::host::{dim, from_integers, hosted, integers, room, sized};
use super::sparse::tensor::strides;

/// It is exact, as on TensorFlow's CPU.
fn approximate_top_k(attrs: &mut Attrs) -> Result<Rule> {
    let (k, axis) = (attrs.required::<i64>("k")?, attrs.or("reduction_dimension", -1i64)?);
    let takes_max = attrs.or("is_max_k", true)?;
    ensure!(attrs.or("aggregate_to_topk", true)?, Unimplemented, "aggregate_to_topk must be true");
    // They bear only on how rough the result may be.
    attrs.optional::<f64>("recall_target")?;
    attrs.optional::<i64>("reduction_input_size_override")?;
    Ok(Rule::many(1..=1, 2, move |args| {
        let x = args[0].typed("floats", DType::is_float);
        let rank = x.rank_at_least(1, "the input")?;
        let (axis, last) = (library::axis(axis, rank)?, rank - 1);
        let signed = |x| if takes_max { x } else { std::ops::Neg::neg(x) };
        let [values, positions] = signed(x.move_axis(axis, last)?).top_k(args.trace.int(k))?;
        let positions = positions.cast(DType::I32);
        Ok(vec![signed(values).move_axis(last, axis)?, positions.move_axis(last, axis)?])
    }))
}

/// `(x, n)`
fn nth_element(is_reversed: bool) -> Rule {
    Rule::new(2..=2, move |args| {
        let (x, n) = (args[0], args[1].of_rank(0, "n must be a scalar").index());
        let (last, len) = (x.rank_at_least(1, "the input")? - 1, x.dim(-1));
        let n = n.check(n.greater_equal(0.0) & n.less(len), "n must be an index of the last axis");
        let larger = if is_reversed { n } else { len - n - 1.0 };
        Ok(x.top_k(larger + 1.0)?[0].take(last, larger))
    })
}

/// The first of the `bounds` that each value does not pass, or else the last.
fn buckets(values: &Tensor, bounds: &Tensor) -> Result<Tensor> {
    ensure!(bounds.shape().len() == 1, "the boundaries must be a vector, but are {bounds:?}");
    let (numbers, bounds) = (values.as_slice::<f32>()?, bounds.as_slice::<f32>()?);
    ensure!(values.shape().len() == 1, "the values must be a vector, but are {values:?}");
    ensure!(!bounds.windows(2).any(|pair| pair[0] > pair[1]), "the boundaries must be sorted");
    let inner = &bounds[..bounds.len().saturating_sub(1)];
    Tensor::build_as::<i32>(&[numbers.len()], |buckets| {
        for (bucket, value) in buckets.iter_mut().zip(numbers) {
            *bucket = inner.partition_point(|bound| bound < value) as i32;
        }
        Ok(())
    })
}

/// `(values..., boundaries...)`, of so many `features`.
fn bucketize(features: usize) -> Rule {
    let results =
        move |facts: &[Fact]| Ok(facts[..features].iter().map(|x| sized(DType::I32, &[dim(x, 0)])).collect());
    hosted(2 * features..=2 * features, features, results, move |operands, _| {
        operands.iter().zip(&operands[features..]).map(|(values, bounds)| buckets(values, bounds)).collect()
    })
}

/// `(indices, dims)`
fn unravel_index() -> Rule {
    let results = |facts: &[Fact]| {
        let dims = facts[0]
            .dims
            .as_ref()
            .map(|dims| [dim(&facts[1], 0)].into_iter().chain(dims.iter().copied()).collect());
        Ok(vec![Fact::declared(facts[0].dtype, dims)?])
    };
    hosted(2..=2, 1, results, |operands, _| {
        let (given, dims) = (&operands[0], &operands[1]);
        ensure!(given.shape().len() < 2, "the indices must be a scalar or a vector, but are {given:?}");
        ensure!(dims.shape().len() == 1, "dims must be a vector, but is {dims:?}");
        let (indices, sizes) = (integers(given)?, integers(dims)?);
        ensure!(sizes.iter().all(|&size| size > 0), "each of dims must be positive");
        let (strides, len) = strides(&sizes)?;
        for index in &indices {
            ensure!((0..len).contains(index), "index {index} is out of range for {len} elements");
        }
        let mut coordinates = room(sizes.len().saturating_mul(indices.len()))?;
        for (size, stride) in sizes.iter().zip(strides) {
            coordinates.extend(indices.iter().map(|index| index / stride % size));
        }
        let shape = [dims.shape(), given.shape()].concat();
        Ok(Tensors::from_iter([from_integers(given.dtype(), &shape, &coordinates)?]))
    })
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "ApproxTopK" => approximate_top_k(&mut site.attrs)?.giving(DType::I32),
        "BoostedTreesBucketize" => bucketize(site.count("num_features")?),
        "NthElement" => nth_element(site.attrs.or("reverse", false)?),
        "UnravelIndex" => unravel_index(),
        _ => return Ok(None),
    }))
}
