//! The features that an op asks for, as its attributes declare them.

use hilt_core::{DType, Dim, Element, Fact, Result, Shape, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::Attrs;

use super::batch::{Batch, Occurrence};
use super::column::Column;
use super::wire::Value;
use crate::tensorflow::ops::host::{sized, some};
use crate::tensorflow::ops::sparse::tensor::parts;
use crate::tensorflow::values;

/// The tensors that a feature becomes.
pub enum Form {
    Sparse,
    /// One item of this shape.
    Fixed(Shape),
    /// Any number of such items.
    Padded(Shape),
    /// Such an item for each step of a feature list.
    Steps(Shape),
    /// With splits of this dtype.
    Ragged(DType),
}

pub struct Feature {
    pub dtype: DType,
    pub form: Form,
    pub is_list: bool,
}

/// What an op's operands say of a feature.
pub struct Options<'a> {
    /// The default or the padding of a dense feature.
    pub default: Option<&'a Tensor>,
    /// Whether a dense feature list must be there.
    pub is_required: bool,
    /// Whether a feature without a kind counts as missing. TensorFlow's three parsers differ in that.
    pub needs_kind: bool,
}

fn dtypes(attrs: &mut Attrs, name: &str, allowed: &[DType]) -> Result<Vec<DType>> {
    let checked = |code: i64| {
        let dtype =
            i32::try_from(code).ok().and_then(DType::from_code).filter(|dtype| allowed.contains(dtype));
        dtype.ok_or_else(|| error!(InvalidType, "attribute {name:?} cannot have dtype {code}"))
    };
    attrs.or(name, Vec::<i64>::new())?.into_iter().map(checked).collect()
}

const KINDS: [DType; 3] = [DType::F32, DType::I64, DType::String];

/// The sparse, the dense and the ragged features, from the attributes that start with `prefix`.
pub fn declared(
    attrs: &mut Attrs,
    prefix: &str,
    dense_types: &str,
    is_list: bool,
) -> Result<[Vec<Feature>; 3]> {
    let sparse = dtypes(attrs, &format!("{prefix}sparse_types"), &KINDS)?;
    let (dense, shapes) =
        (dtypes(attrs, dense_types, &KINDS)?, values::shapes(attrs, &format!("{prefix}dense_shapes"))?);
    let ragged = dtypes(attrs, &format!("{prefix}ragged_value_types"), &KINDS)?;
    let splits = dtypes(attrs, &format!("{prefix}ragged_split_types"), &[DType::I32, DType::I64])?;
    ensure!(dense.len() == shapes.len(), "{} dense features have {} shapes", dense.len(), shapes.len());
    ensure!(ragged.len() == splits.len(), "{} ragged features have {} splits", ragged.len(), splits.len());
    let known = |dims: &[Dim]| dims.iter().map(Dim::size).collect::<Option<Shape>>();
    let forms = shapes.iter().map(|dims| {
        let form = dims.as_deref().and_then(|dims| match known(dims) {
            Some(shape) => Some(if is_list { Form::Steps(shape) } else { Form::Fixed(shape) }),
            None => known(&dims[1..]).filter(|_| !is_list).map(Form::Padded),
        });
        form.ok_or_else(|| error!(InvalidArgument, "the shape of a dense feature has unknown sizes"))
    });
    let feature = |(dtype, form)| Feature { dtype, form, is_list };
    Ok([
        sparse.into_iter().map(|dtype| feature((dtype, Form::Sparse))).collect(),
        dense.into_iter().zip(forms.collect::<Result<Vec<_>>>()?).map(feature).collect(),
        ragged.into_iter().zip(splits.into_iter().map(Form::Ragged)).map(feature).collect(),
    ])
}

fn known_size(size: usize) -> Dim {
    Dim::declared(size as i64)
}

impl Feature {
    /// What is known of its tensors, given the sizes of the batch if its rank is known.
    pub fn facts(&self, batch: Option<&[Dim]>) -> Vec<Fact> {
        let batched = |dtype, between: &[Dim], item: &[usize]| {
            let rest = between.iter().copied().chain(item.iter().map(|&size| known_size(size)));
            Fact::new(dtype, batch.map(|batch| batch.iter().copied().chain(rest).collect()))
        };
        match &self.form {
            Form::Sparse => {
                let rank =
                    batch.map_or(UNKNOWN, |batch| known_size(batch.len() + 1 + usize::from(self.is_list)));
                parts(self.dtype, rank)
            }
            Form::Fixed(item) => vec![batched(self.dtype, &[], item)],
            Form::Padded(item) => vec![batched(self.dtype, &[UNKNOWN], item)],
            Form::Steps(item) => vec![batched(self.dtype, &[UNKNOWN], item), batched(DType::I64, &[], &[])],
            Form::Ragged(splits) => {
                let examples = batch.and_then(|batch| batch.first().map_or(Some(1), Dim::size));
                let outer = sized(*splits, &[examples.map_or(UNKNOWN, |count| known_size(count + 1))]);
                [some(self.dtype), outer].into_iter().chain(self.is_list.then(|| some(*splits))).collect()
            }
        }
    }

    /// Its tensors.
    pub fn parse(&self, batch: &Batch, occurrences: &[Occurrence], options: &Options) -> Result<Tensors> {
        match self.dtype {
            DType::F32 => self.parse_as::<f32>(batch, occurrences, options),
            DType::I64 => self.parse_as::<i64>(batch, occurrences, options),
            _ => self.parse_as::<Element>(batch, occurrences, options),
        }
    }

    fn parse_as<T: Value>(
        &self,
        batch: &Batch,
        occurrences: &[Occurrence],
        options: &Options,
    ) -> Result<Tensors> {
        let column = Column::<T>::read(batch, occurrences, self.is_list, options.needs_kind)?;
        let default = || {
            let default = options.default.filter(|default| default.dtype() == self.dtype);
            default.ok_or_else(|| error!(InvalidType, "its default is not of {}", self.dtype))
        };
        match &self.form {
            Form::Sparse => column.sparse(),
            Form::Fixed(item) => column.fixed(item, default()?),
            Form::Padded(item) => column.padded(item, default()?),
            Form::Steps(item) => column.steps(item, options.is_required),
            Form::Ragged(splits) => column.ragged(*splits),
        }
    }
}
