//! A ragged tensor as one element of another, which is how a loop keeps its rows in a tensor list.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use hilt_core::{DType, Element, Fact, Object, Result, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::Rule;

use super::splits::Splits;
use crate::tensorflow::ops::host::{hosted, some};

#[derive(Clone)]
struct Ragged {
    levels: Vec<Splits>,
    values: Tensor,
}

impl Object for Ragged {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&[])
    }
}

impl Ragged {
    fn rows(&self) -> Result<usize> {
        let rows = self.levels.first().map(Splits::rows).or(self.values.shape().first().copied());
        rows.ok_or_else(|| error!(InvalidArgument, "a scalar has no rows"))
    }

    fn row(&self, row: usize) -> Ragged {
        let [first, rest @ ..] = &self.levels[..] else {
            return Ragged { levels: Vec::new(), values: self.values.row(row) };
        };
        let (mut span, mut levels) = (first.at(row)..first.at(row + 1), Vec::new());
        for level in rest {
            levels.push(level.part(span.clone()));
            span = level.at(span.start)..level.at(span.end);
        }
        Ragged { levels, values: self.values.view(self.values.layout().slice(0, span.start, span.len(), 1)) }
    }

    /// The `items`, which have so many ragged axes, as the elements of a tensor of `shape`.
    fn stacked(items: &[&Ragged], shape: &[usize], ragged: usize, dtype: DType) -> Result<Ragged> {
        let mut levels = Splits::uniform(shape)?;
        let lengths = items.iter().map(|item| item.rows()).collect::<Result<Vec<_>>>()?;
        levels.push(Splits::of_lengths(items.len(), lengths.into_iter())?);
        for level in 0..ragged {
            let lengths = items.iter().flat_map(|item| item.levels[level].spans()).map(|span| span.len());
            levels.push(Splits::of_lengths(levels[levels.len() - 1].end(), lengths)?);
        }
        let values: Vec<Tensor> = items.iter().map(|item| item.values.clone()).collect();
        Ok(Ragged {
            levels,
            values: if items.is_empty() { Tensor::empty(dtype, &[0]) } else { Tensor::concat(&values) }?,
        })
    }
}

/// `(splits..., values)`, with so many `ragged` axes, as a scalar or, if it `is_batch`, a vector of its rows.
pub(super) fn encoding(ragged: usize, is_batch: bool) -> Rule {
    let result = Fact::new(DType::Resource, Some(is_batch.then_some(UNKNOWN).into_iter().collect()));
    hosted(
        ragged + 1..=ragged + 1,
        1,
        move |_| Ok(vec![result.clone()]),
        move |operands, call| {
            let levels = Splits::nested(&operands[..ragged], &operands[ragged])?;
            let whole = Ragged { levels, values: operands[ragged].clone().into_owned()? };
            if !is_batch {
                return Ok(Tensors::from_iter([Tensor::from_objects(
                    DType::Resource,
                    &[],
                    vec![Arc::new(whole)],
                )?]));
            }
            let shape = [whole.rows()?];
            Tensor::check_object_shape(&shape)?;
            let rows =
                (0..shape[0]).map(|row| call.cancel.check().map(|()| Arc::new(whole.row(row)) as Element));
            Ok(Tensors::from_iter([Tensor::from_objects(
                DType::Resource,
                &shape,
                rows.collect::<Result<_>>()?,
            )?]))
        },
    )
}

/// The tensor of so many `ragged` axes that `encoded` holds. Its elements have `inner` ones, unless that is -1.
fn decoded(encoded: &Tensor, inner: i64, ragged: usize, dtype: DType) -> Result<Ragged> {
    ensure!(encoded.dtype() == DType::Resource, InvalidType, "expected variants, but got {encoded:?}");
    let (shape, left) = (encoded.shape(), ragged.saturating_sub(encoded.shape().len()));
    let suits = (ragged >= shape.len() || ragged == 0) && (inner == -1 || inner == left as i64);
    ensure!(suits, "{encoded:?} of ragged rank {inner} cannot have ragged rank {ragged}");
    let items = encoded.objects().map(|element| {
        let item = (&**element as &dyn Any).downcast_ref::<Ragged>();
        let item = item.filter(|item| item.levels.len() == left && item.values.dtype() == dtype);
        item.ok_or_else(|| {
            error!(InvalidArgument, "an element is no tensor of {dtype} with ragged rank {left}")
        })
    });
    match &items.collect::<Result<Vec<_>>>()?[..] {
        [only] if shape.is_empty() => Ok(Ragged::clone(only)),
        items if ragged == 0 => {
            let values: Vec<Tensor> = items.iter().map(|item| item.values.clone()).collect();
            let values = if items.is_empty() { Tensor::empty(dtype, &[0]) } else { Tensor::stack(&values) }?;
            Ok(Ragged { levels: Vec::new(), values })
        }
        items => Ragged::stacked(items, shape, left, dtype),
    }
}

/// The inverse of [`encoding`], with the dtypes of the `splits` and the `values`.
pub(super) fn decoding(inner: i64, ragged: usize, splits: DType, values: DType) -> Rule {
    let results = move |_: &[Fact]| Ok([vec![some(splits); ragged], vec![Fact::new(values, None)]].concat());
    hosted(1..=1, ragged + 1, results, move |operands, _| {
        let whole = decoded(&operands[0], inner, ragged, values)?;
        whole.levels.iter().map(|level| level.tensor(splits)).chain([Ok(whole.values)]).collect()
    })
}
