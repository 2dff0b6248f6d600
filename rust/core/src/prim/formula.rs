//! Sizes that follow directly from the shapes of some tensors.

use smallvec::SmallVec;

use crate::{DType, Dim, Result, Shape, Symbol, Tensor, error};

/// A few integers, each a sum of symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Formula {
    /// `int32` or `int64`.
    pub dtype: DType,
    /// The shape of the result.
    pub shape: Shape,
    /// Its elements, in row-major order.
    pub elements: Vec<Dim>,
    /// For each operand, a symbol and the axis whose size that is.
    pub symbols: Vec<(Symbol, usize)>,
}

impl Formula {
    /// Its value for operands of these `shapes`.
    pub(crate) fn evaluate(&self, shapes: &[&[usize]]) -> Result<Tensor> {
        let size = |symbol: Symbol| {
            let ((_, axis), shape) =
                self.symbols.iter().zip(shapes).find(|((known, _), _)| *known == symbol)?;
            Some(*shape.get(*axis)? as i64)
        };
        let elements: Option<SmallVec<[i64; 8]>> =
            self.elements.iter().map(|element| element.evaluate(size)).collect();
        let elements =
            elements.ok_or_else(|| error!(InvalidArgument, "a size overflows, given {shapes:?}"))?;
        match self.dtype {
            DType::I32 => {
                Tensor::from_slice(&self.shape, &elements.iter().map(|&size| size as i32).collect::<Vec<_>>())
            }
            _ => Tensor::from_slice(&self.shape, &elements),
        }
    }
}
