//! What launches read and write.

use std::sync::Arc;

use crate::{DType, Fact, Layout, Packed, Tensor};

/// The storage that an [`Operand`] views.
#[derive(Clone)]
pub enum Place {
    /// This input of the run, counted from its first element.
    Input(usize),
    /// The buffer of this tensor.
    Constant(Arc<Tensor>),
    /// Packed weights, which only a product or a gather reads, and whole.
    Packed(Packed),
    /// This one of [`Schedule::cells`](super::Schedule::cells).
    Cell(usize),
}

/// A strided view of a [`Place`]. Only a [`Scheduler`](super::Scheduler) makes one, so it always lies within its place.
#[derive(Clone)]
#[non_exhaustive]
pub struct Operand {
    /// The storage.
    pub place: Place,
    /// The type of the elements.
    pub dtype: DType,
    /// Where the elements sit in the storage.
    pub layout: Layout,
}

impl Operand {
    /// The whole of a constant.
    pub fn constant(tensor: Tensor) -> Operand {
        Operand {
            dtype: tensor.dtype(),
            layout: tensor.layout().clone(),
            place: Place::Constant(Arc::new(tensor)),
        }
    }

    /// Packed weights. Of the layout, only the shape counts.
    pub fn packed(weights: Packed) -> Operand {
        Operand {
            dtype: weights.0.dtype,
            layout: Layout::dense(&weights.0.shape),
            place: Place::Packed(weights),
        }
    }

    /// Its axes in this `order`, which has each once. It is not packed.
    pub fn transposed(&self, order: &[usize]) -> Operand {
        let is_complete =
            order.len() == self.layout.rank() && (0..order.len()).all(|axis| order.contains(&axis));
        assert!(is_complete && !self.is_packed(), "{order:?} does not transpose {}", self.fact());
        Operand {
            place: self.place.clone(),
            dtype: self.dtype,
            layout: self.layout.select(order.iter().copied()),
        }
    }

    /// Whether it is laid out as `other` is, wherever each may be.
    pub(crate) fn is_like(&self, other: &Operand) -> bool {
        let is_held_alike = match (&self.place, &other.place) {
            (Place::Packed(a), Place::Packed(b)) => a.0.encoding == b.0.encoding,
            _ => self.is_packed() == other.is_packed(),
        };
        self.layout == other.layout && self.dtype == other.dtype && is_held_alike
    }

    /// Whether it is packed weights.
    pub fn is_packed(&self) -> bool {
        matches!(self.place, Place::Packed(_))
    }

    /// Whether it is seen to have the elements of `other`, of the same scheduler.
    pub fn is(&self, other: &Operand) -> bool {
        let is_same_place = match (&self.place, &other.place) {
            (Place::Input(a), Place::Input(b)) | (Place::Cell(a), Place::Cell(b)) => a == b,
            (Place::Constant(a), Place::Constant(b)) if Arc::ptr_eq(a.buffer(), b.buffer()) => true,
            (Place::Constant(a), Place::Constant(b)) => {
                let is_small = a.layout() == b.layout()
                    && a.layout().len() <= Tensor::SMALL
                    && *a.layout() == self.layout;
                is_small && a.as_bytes().is_some_and(|bytes| Some(bytes) == b.as_bytes())
            }
            _ => false,
        };
        is_same_place && self.layout == other.layout
    }

    /// The value, if it is a constant.
    pub fn value(&self) -> Option<Tensor> {
        match &self.place {
            Place::Constant(tensor) if *tensor.layout() == self.layout => Some(Tensor::clone(tensor)),
            Place::Constant(tensor) => Some(tensor.view(self.layout.clone())),
            _ => None,
        }
    }

    /// Whether it is a constant that the host can read.
    pub fn is_readable(&self) -> bool {
        matches!(&self.place, Place::Constant(tensor) if tensor.is_readable())
    }

    pub(super) fn cell(&self) -> Option<usize> {
        if let Place::Cell(cell) = self.place { Some(cell) } else { None }
    }

    /// The dtype and shape.
    pub fn fact(&self) -> Fact {
        Fact::shaped(self.dtype, &self.layout.shape)
    }
}
