//! What the CPU has beyond the primitives, and the layouts that its kernels want.

use hilt_core::prim::Composite;
use hilt_core::schedule::{Launch, Operand};
use hilt_core::{Coded, DType, Layout, Packed, Prim, Result, Shape, Target, Tensor, Wanted};

use crate::gemm;
use crate::kernels::{FEW_PLANES, bands};
use crate::simd::InstructionSet;

/// With fewer rows than this, a product's time goes on reading its weights.
const FEW_ROWS: usize = 24;

/// Whether a blend of these operands reads each row of a matrix so often that it repays making the rows dense.
fn rereads_rows(operands: &[&Operand], axis: usize, shape: &[usize]) -> bool {
    let (x, taps) =
        (&operands[0].layout, operands[1..].iter().step_by(2).map(|offsets| offsets.layout.shape[0]));
    let reads = taps.fold(shape.iter().product(), usize::saturating_mul);
    (axis, x.rank()) == (0, 2) && x.shape[1] >= 8 && reads / 2 >= x.len()
}

/// The axes of a blend's result in the order of its input's, with the points together in place of `axis`.
fn blend_order(operands: &[&Operand], axis: usize, shape: &[usize]) -> Shape {
    let (x, points) = (&operands[0].layout, operands[1].layout.rank() - 1);
    let order = if rereads_rows(operands, axis, shape) { (0..2).collect() } else { x.memory_order() };
    let becomes = |old: usize| match old {
        _ if old < axis => old..old + 1,
        _ if old == axis => old..old + points,
        _ => old + points - 1..old + points,
    };
    order.into_iter().flat_map(becomes).collect()
}

/// For a kernel on images, the order of its input in memory, unless that parts the axes which it works on.
fn image_order(prim: &Prim, x: &Layout) -> Option<Shape> {
    let axes: Shape = match prim {
        Prim::Composite(Composite::Pool { windows, .. }) => {
            windows.iter().map(|window| window.axis).collect()
        }
        &Prim::Composite(Composite::Grid { axis }) => [axis, axis + 1][..].into(),
        Prim::Composite(Composite::Bilinear { .. }) => {
            return Some(if x.strides[3] > x.strides[1] { [0, 3, 1, 2] } else { [0, 1, 2, 3] }[..].into());
        }
        _ => return None,
    };
    let order = x.memory_order();
    let are_together = order.windows(axes.len()).any(|neighbours| *neighbours == *axes);
    Some(if x.is_stored() && are_together { order } else { (0..x.rank()).collect() })
}

/// Whether a scatter's `updates` lie in long columns, each of which is then scattered by itself.
fn is_planar(updates: &Layout) -> bool {
    updates.strides[0] == 1 && updates.shape[0] >= 16 && updates.shape[1] > 1
}

impl Target for InstructionSet {
    fn runs(&self, _: &Composite) -> bool {
        true
    }

    fn multiplies_bytes(&self) -> bool {
        true
    }

    fn appends_in_place(&self) -> bool {
        true
    }

    fn takes_epilogue(&self, [x, product]: [DType; 2], result: DType, _: usize) -> bool {
        x != product || (product == DType::F32 && result.size() == product.size())
    }

    fn computes_in_bands(&self, stages: &[Launch], next: &Launch) -> bool {
        bands::suit(stages, next)
    }

    fn operand_layout(&self, prim: &Prim, operands: &[&Operand], index: usize, shape: &[usize]) -> Wanted {
        let layout = &operands[index].layout;
        let (rank, weights) = (layout.rank(), || &operands[1].layout.shape);
        match prim {
            Prim::Conv(conv) if index == 1 && conv.is_depthwise(weights()) => {
                Wanted::Innermost((1..rank).chain([0]).collect())
            }
            Prim::Conv(conv) if index == 0 && operands[1].dtype == DType::I8 => {
                Wanted::Innermost(conv.axes())
            }
            // Each element is gathered into several windows, and a run of channels is much faster to gather.
            Prim::Conv(conv)
                if index == 0
                    && (conv.is_depthwise(weights())
                        || (weights()[1] > FEW_PLANES && weights()[2..].iter().all(|&size| size > 1))) =>
            {
                Wanted::Innermost(conv.axes())
            }
            // Only evenly spaced rows are one product, which reads the weights once.
            Prim::MatMul if index == 0 && operands[1].is_packed() => {
                if layout.shape[rank - 2] < FEW_ROWS && layout.select(0..rank - 1).merged().rank() > 1 {
                    Wanted::Dense
                } else if gemm::rounds_inputs(operands[1]) {
                    Wanted::Innermost((0..rank).collect())
                } else {
                    Wanted::Any
                }
            }
            Prim::Scatter(_) if index == 0 && is_planar(layout) => Wanted::Any,
            Prim::Composite(Composite::Pool { .. } | Composite::Grid { .. } | Composite::Bilinear { .. }) => {
                (index == 0)
                    .then(|| image_order(prim, layout))
                    .flatten()
                    .map_or(Wanted::Dense, Wanted::Ordered)
            }
            Prim::Composite(Composite::Moments | Composite::Put) if index == 0 => Wanted::Any,
            Prim::Composite(Composite::Put) => Wanted::Dense,
            Prim::Composite(Composite::Attention { .. } | Composite::Decode(_)) => Wanted::Any,
            Prim::Composite(Composite::Extremes { .. }) => Wanted::Any,
            &Prim::Composite(Composite::Blend { axis, .. })
                if index > 0 || !rereads_rows(operands, axis, shape) =>
            {
                Wanted::Any
            }
            Prim::Composite(_) => Wanted::Innermost((0..rank).collect()),
            _ => Wanted::usually(prim, index),
        }
    }

    fn result_order(&self, prim: &Prim, operands: &[&Operand], shape: &[usize]) -> Option<Shape> {
        match prim {
            Prim::Composite(Composite::Blend { axis, .. }) => Some(blend_order(operands, *axis, shape)),
            Prim::Gather { .. } if operands[0].is_packed() => Some((1..shape.len()).chain([0]).collect()),
            // An image keeps its layout. A table's does not bear on what is looked up in it.
            Prim::Gather { batch: 0, .. } if operands[1].layout.rank() == 1 && shape.len() > 2 => {
                let x = &operands[0].layout;
                x.is_stored().then(|| x.memory_order())
            }
            Prim::Scatter(_) => is_planar(&operands[0].layout).then(|| [1, 0][..].into()),
            Prim::Composite(Composite::Pool { .. } | Composite::Grid { .. } | Composite::Bilinear { .. }) => {
                image_order(prim, &operands[0].layout)
            }
            Prim::Reduce { axes, .. } => {
                let x = &operands[0].layout;
                let kept = x.select((0..x.rank()).filter(|axis| !axes.contains(axis)));
                kept.is_stored().then(|| kept.memory_order())
            }
            Prim::Concat { .. } => {
                let leader = &operands.iter().rev().max_by_key(|part| part.layout.len())?.layout;
                (leader.is_stored() && leader.rank() == shape.len()).then(|| leader.memory_order())
            }
            Prim::Composite(Composite::Attention { .. } | Composite::Rotary) => {
                operands[0].layout.order_by_rows(shape.len())
            }
            _ => None,
        }
    }

    fn pack(&self, prim: &Prim, x: DType, parts: &[Tensor]) -> Result<Option<Operand>> {
        parts.iter().try_for_each(Tensor::check_readable)?;
        gemm::pack(*self, prim, x, parts)
    }

    fn packs_small_weights(&self) -> bool {
        true
    }

    fn pack_codes(&self, parts: &[Coded]) -> Result<Option<Packed>> {
        gemm::pack_codes(*self, parts)
    }

    fn narrowed(&self, table: &Tensor) -> Result<Option<Tensor>> {
        table.check_readable().and_then(|()| gemm::narrowed(table))
    }
}
