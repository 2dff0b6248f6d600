//! What the GPUs tell the compiler. They fuse most layers by structure, in `lower`, and so ask for few composites.

use hilt_core::prim::Composite;
use hilt_core::schedule::Operand;
use hilt_core::{Coded, DType, Packed, Prim, Result, Shape, StackSize, Target, Tensor};

use crate::weights;

pub(crate) struct Shaders {
    /// The device has a library that multiplies halves.
    pub half_products: bool,
}

/// For work that has no products.
pub(crate) const SHADERS: &Shaders = &Shaders { half_products: false };

impl Target for Shaders {
    fn runs(&self, composite: &Composite) -> bool {
        matches!(composite, Composite::Softmax | Composite::Rotary | Composite::Attention { .. })
    }

    fn multiplies_halves(&self) -> bool {
        self.half_products
    }

    fn appends_in_place(&self) -> bool {
        true
    }

    fn takes_epilogue(&self, [_, product]: [DType; 2], result: DType, others: usize) -> bool {
        (product, result, others) == (DType::F32, DType::F32, 0)
    }

    /// A GPU needs many times more work in a launch than a CPU to be busy.
    fn spare_bytes(&self) -> usize {
        SPARE_BYTES
    }

    fn max_stack(&self) -> StackSize {
        StackSize { runs: 1024, elements: 4 << 20 }
    }

    fn result_order(&self, prim: &Prim, operands: &[&Operand], shape: &[usize]) -> Option<Shape> {
        match prim {
            Prim::Gather { .. } if operands[0].is_packed() => Some((1..shape.len()).chain([0]).collect()),
            // The heads are then joined again by a view.
            Prim::Composite(Composite::Attention { .. } | Composite::Rotary) => {
                operands[0].layout.order_by_rows(shape.len())
            }
            _ => None,
        }
    }

    fn pack(&self, prim: &Prim, x: DType, parts: &[Tensor]) -> Result<Option<Operand>> {
        if (prim, x) != (&Prim::MatMul, DType::F32) || !parts.iter().all(Tensor::is_readable) {
            return Ok(None);
        }
        Ok(weights::pack_floats(parts)?.map(Operand::packed))
    }

    fn packs_small_weights(&self) -> bool {
        true
    }

    fn pack_codes(&self, parts: &[Coded]) -> Result<Option<Packed>> {
        weights::pack_codes(parts)
    }

    fn narrowed(&self, table: &Tensor) -> Result<Option<Tensor>> {
        if table.is_readable() { weights::narrowed(table) } else { Ok(None) }
    }
}

/// The bytes of temporaries that any op may have.
pub(crate) const SPARE_BYTES: usize = 256 << 20;
