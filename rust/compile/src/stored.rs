//! Constant weights as they are stored, before they are widened or decoded.

use std::sync::Arc;

use hilt_core::prim::{Composite, Elementwise};
use hilt_core::{Coded, DType, Format, Prim, Result, Tensor};
use hilt_cpu::Cpu;
use hilt_graph::trace::ValueId;

use crate::Ir;
use crate::ir::evaluate;

/// The rows of a matrix that are compared at a time.
const COMPARED: usize = 64;

pub(crate) enum Stored {
    /// It may be of halves where the entry is of `float32`.
    Plain(Tensor),
    /// With `true`, its rows are the entry's columns.
    Coded(Coded, bool),
}

impl Ir {
    /// What `id` is, if it is a constant, or a matrix that the trace has left unfolded.
    pub(crate) fn stored(&self, id: ValueId) -> Option<Stored> {
        let (mut id, mut is_transposed) = (id, false);
        while let Some(Prim::Transpose(order)) = self.prim(id).filter(|_| self[id].fact.rank() == Some(2)) {
            (id, is_transposed) = (self[id].operands[0], is_transposed ^ (order[0] == 1));
        }
        let values = || self.values(&self[id].operands);
        let stored = match self.prim(id) {
            None => Stored::Plain(self[id].fact.value.clone()?),
            Some(Prim::Composite(Composite::Decode(format))) => {
                let values = values().filter(|values| values[0].layout().is_stored())?;
                Stored::Coded(Coded::new((**format).clone(), &values).ok()?, false)
            }
            Some(Prim::Map(program)) if program.only_step() == Some(Elementwise::Cast(DType::F32)) => {
                let is_matrix =
                    |x: &Tensor| x.dtype().is_half() && x.shape().len() == 2 && x.layout().is_stored();
                Stored::Plain(values()?.pop().filter(is_matrix)?)
            }
            _ => return None,
        };
        Some(if is_transposed { stored.transposed() } else { stored })
    }
}

/// Whether two matrices have the same bytes, whatever their layouts.
fn are_equal(a: &Tensor, b: &Tensor) -> bool {
    if (a.dtype(), a.shape()) != (b.dtype(), b.shape()) || a.shape().len() != 2 {
        return false;
    }
    // Along the longer side, so that each part stays in cache.
    let axis = usize::from(a.shape()[1] > a.shape()[0]);
    let len = a.shape()[axis];
    let part = |x: &Tensor, start: usize| {
        let layout = x.layout().slice(axis, start, COMPARED.min(len - start), 1);
        Cpu::plain().dense(x.view(layout.select([axis, 1 - axis])))
    };
    let is_same =
        |start| matches!((part(a, start), part(b, start)), (Ok(a), Ok(b)) if a.as_bytes() == b.as_bytes());
    (Arc::ptr_eq(a.buffer(), b.buffer()) && a.layout() == b.layout())
        || (0..len).step_by(COMPARED).all(is_same)
}

impl Stored {
    /// It is a matrix.
    pub fn transposed(&self) -> Stored {
        match self {
            Stored::Plain(matrix) => Stored::Plain(matrix.view(matrix.layout().select([1, 0]))),
            Stored::Coded(coded, is_transposed) => Stored::Coded(coded.clone(), !is_transposed),
        }
    }

    /// Its codes, if their blocks run down its columns, as a product reads them.
    pub fn columns(&self) -> Option<Coded> {
        match self {
            Stored::Plain(_) => None,
            Stored::Coded(coded, true) => Some(coded.clone()),
            Stored::Coded(coded, false) => coded.transposed(),
        }
    }

    /// What weights must have in common to be packed side by side.
    pub fn kind(&self) -> (DType, Option<Format>) {
        match self {
            Stored::Plain(tensor) => (tensor.dtype(), None),
            Stored::Coded(coded, _) => (coded.codes.dtype(), self.columns().map(|coded| coded.format)),
        }
    }

    /// Its weights, decoded if they are codes.
    pub fn plain(&self) -> Result<Tensor> {
        let (Coded { format, codes, scales, zeros, .. }, is_transposed) = match self {
            Stored::Plain(tensor) => return Ok(tensor.clone()),
            Stored::Coded(coded, is_transposed) => (coded.clone(), *is_transposed),
        };
        let matrix = evaluate(&Prim::Composite(Composite::Decode(format.into())), &[codes, scales, zeros])?;
        Ok(if is_transposed { matrix.view(matrix.layout().select([1, 0])) } else { matrix })
    }

    /// Whether it is seen to be the same matrix as `other`.
    pub fn is(&self, other: &Stored) -> bool {
        match (self, other, self.columns().zip(other.columns())) {
            (Stored::Plain(a), Stored::Plain(b), _) => are_equal(a, b),
            (.., Some((a, mut b))) => {
                b.format.rounds_inputs = a.format.rounds_inputs;
                let operands = [(&a.scales, &b.scales), (&a.zeros, &b.zeros), (&a.codes, &b.codes)];
                a.format == b.format && operands.into_iter().all(|(a, b)| are_equal(a, b))
            }
            _ => false,
        }
    }
}
