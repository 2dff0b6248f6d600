//! What is known about a tensor before it is computed.

use std::fmt;
use std::sync::Arc;

use crate::{DType, Dim, Dims, Result, Shape, Tensor, UNKNOWN, checked_len, ensure};

/// A tensor's dtype, and as much of its shape and value as is known.
#[derive(Clone, Debug)]
pub struct Fact {
    /// The type of the elements.
    pub dtype: DType,
    /// The sizes, if the rank is known.
    pub dims: Option<Dims>,
    /// The value, if it is a constant.
    pub value: Option<Tensor>,
    /// For a few integers that are not all numbers, such as a shape: each, in row-major order.
    pub elements: Option<Arc<[Dim]>>,
}

impl Fact {
    /// A tensor whose value is unknown.
    pub fn new(dtype: DType, dims: Option<Dims>) -> Fact {
        Fact { dtype, dims, value: None, elements: None }
    }

    /// A type that a user or a file declares, or an error if no tensor can have it.
    pub fn declared(dtype: DType, dims: Option<Dims>) -> Result<Fact> {
        if let Some(dims) = &dims {
            ensure!(
                dims.iter().all(|dim| dim.get().is_none_or(|size| size >= 0)),
                "{} is not a shape",
                show(dims)
            );
            checked_len(&dims.iter().map(|dim| dim.size().unwrap_or(1).max(1)).collect::<Shape>())?;
        }
        Ok(Fact::new(dtype, dims))
    }

    /// A tensor whose value is unknown, of a fully known shape.
    pub fn shaped(dtype: DType, shape: &[usize]) -> Fact {
        Fact::new(dtype, Some(shape.iter().map(|&size| Dim::from(size as i64)).collect()))
    }

    /// A constant.
    pub fn constant(value: Tensor) -> Fact {
        let fact = Fact::shaped(value.dtype(), value.shape());
        Fact { value: Some(value), ..fact }
    }

    /// This fact less what it says about the value.
    pub fn without_value(&self) -> Fact {
        Fact::new(self.dtype, self.dims.clone())
    }

    /// This fact for another plan, in which its symbols would mean something else.
    pub fn without_symbols(&self) -> Fact {
        let dims = self.dims.as_ref().map(|dims| dims.iter().map(|dim| dim.without_symbols()).collect());
        Fact { value: self.value.clone(), ..Fact::new(self.dtype, dims) }
    }

    /// The sizes as users declare them, with -1 for one that is no number.
    pub fn declared_dims(&self) -> Option<Vec<i64>> {
        Some(self.dims.as_ref()?.iter().map(|dim| dim.to_declared()).collect())
    }

    /// What is known of each element of a few integers, if their number is known.
    pub fn each(&self) -> Option<Vec<Dim>> {
        Some(match (&self.value, &self.elements) {
            (Some(value), _) => value.to_ints().ok()?.into_iter().map(Dim::from).collect(),
            (_, Some(elements)) => elements.to_vec(),
            _ => vec![UNKNOWN; self.count()?],
        })
    }

    /// The number of axes.
    pub fn rank(&self) -> Option<usize> {
        self.dims.as_ref().map(|dims| dims.len())
    }

    /// The shape, if every size is known.
    pub fn shape(&self) -> Option<Shape> {
        self.dims.as_ref()?.iter().map(Dim::size).collect()
    }

    /// The number of elements, if every size is known.
    pub fn count(&self) -> Option<usize> {
        self.shape()?.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
    }

    /// Whether a tensor of `shape` agrees with what is known.
    #[inline]
    pub fn admits(&self, shape: &[usize]) -> bool {
        self.dims.as_ref().is_none_or(|dims| {
            dims.len() == shape.len()
                && dims.iter().zip(shape).all(|(dim, &size)| dim.get().is_none_or(|dim| dim == size as i64))
        })
    }

    /// An error unless `tensor` has this dtype and agrees with what is known of the shape.
    #[inline]
    pub fn check(&self, tensor: &Tensor) -> Result<()> {
        ensure!(tensor.dtype() == self.dtype, InvalidType, "expected {self}, but got {tensor:?}");
        ensure!(self.admits(tensor.shape()), "expected {self}, but got {tensor:?}");
        Ok(())
    }

    /// What holds for a tensor that is either this or `other`.
    pub fn either(&self, other: &Fact) -> Fact {
        let dims = self.dims.as_ref().zip(other.dims.as_ref()).filter(|(a, b)| a.len() == b.len());
        let common = |(a, b): (&Dims, &Dims)| {
            a.iter().zip(b).map(|(a, b)| if a == b { *a } else { UNKNOWN }).collect()
        };
        Fact::new(self.dtype, dims.map(common))
    }
}

/// Shows as `float32[2, ?]`, or `float32[...]` when the rank is unknown.
impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.dims {
            Some(dims) => write!(f, "{}{}", self.dtype, show(dims)),
            None => write!(f, "{}[...]", self.dtype),
        }
    }
}

pub(crate) fn show(dims: &[Dim]) -> String {
    format!("[{}]", dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "))
}
