//! What no schedule can hold: strings and resources, and results whose size depends on data.

use std::sync::Arc;

use hilt_core::prim::Elementwise;
use hilt_core::{DType, Element, Fact, Prim, Result, Tensor};
use rustc_hash::FxHashMap;

/// Applies a primitive to plain operands, and gives a dense result.
type Kernels<'a> = &'a dyn Fn(&Prim, &[Tensor]) -> Result<Tensor>;

/// The result, if `prim` on these operands is such a case.
pub(crate) fn evaluate(prim: &Prim, operands: &[Tensor], kernels: Kernels) -> Result<Option<Tensor>> {
    let searches = matches!(prim, Prim::NonZero);
    if !searches && !operands.iter().any(|operand| operand.dtype().is_object()) {
        return Ok(None);
    }
    let facts: Vec<Fact> = operands.iter().cloned().map(Fact::constant).collect();
    let result = prim.infer(&facts.iter().collect::<Vec<_>>())?;
    if searches {
        return nonzero(&kernels(&Prim::Squeeze(Default::default()), operands)?).map(Some);
    }
    if let Prim::Shape = prim {
        let sizes: Vec<i64> = operands[0].shape().iter().map(|&size| size as i64).collect();
        return Tensor::from_slice(&[sizes.len()], &sizes).map(Some);
    }
    if let Some(shape) = result.shape().filter(|_| result.dtype.is_object()) {
        Tensor::check_object_shape(&shape)?;
    }
    let op = match prim {
        Prim::Map(program) => program.steps.first().map(|step| step.op),
        _ => None,
    };
    if let (Some(Elementwise::Add), Some(shape)) = (op, result.shape()) {
        let [a, b] = [0, 1].map(|index| operands[index].view(operands[index].layout().broadcast(&shape)));
        let join = |(a, b): (&Element, &Element)| Arc::new([a.bytes(), b.bytes()].concat()) as Element;
        return Tensor::from_objects(DType::String, &shape, a.objects().zip(b.objects()).map(join).collect())
            .map(Some);
    }

    // Objects are only moved and compared, so the kernel can work on their positions in the operands'
    // buffers.
    let tables: Vec<&[Element]> = operands.iter().map(|operand| operand.buffer().objects()).collect();
    let mut first_with = FxHashMap::default();
    let mut numbered = operands.to_vec();
    for (table, operand) in numbered.iter_mut().enumerate().filter(|(_, operand)| operand.dtype().is_object())
    {
        let number = |(index, object): (usize, &Element)| {
            let position = (table as u64) << 32 | index as u64;
            match op {
                Some(Elementwise::Equal) => {
                    *first_with.entry(object.bytes().into_owned()).or_insert(position)
                }
                _ => position,
            }
        };
        let positions: Vec<u64> = tables[table].iter().enumerate().map(number).collect();
        *operand = Tensor::from_slice(&[positions.len()], &positions)?.view(operand.layout().clone());
    }
    let numbers = kernels(prim, &numbered)?;
    if !result.dtype.is_object() {
        return Ok(Some(numbers));
    }
    let objects = numbers
        .to_vec::<u64>()?
        .into_iter()
        .map(|position| tables[(position >> 32) as usize][position as u32 as usize].clone());
    Tensor::from_objects(result.dtype, numbers.shape(), objects.collect()).map(Some)
}

fn nonzero(mask: &Tensor) -> Result<Tensor> {
    let shape = mask.shape();
    let hits = mask.as_bytes().unwrap_or_default().iter().enumerate().filter(|(_, set)| **set != 0);
    Tensor::build(DType::I64, &[hits.clone().count(), shape.len()], |bytes| {
        for (row, (mut index, _)) in
            bytemuck::cast_slice_mut::<u8, i64>(bytes).chunks_mut(shape.len().max(1)).zip(hits)
        {
            for (coordinate, size) in row.iter_mut().zip(shape).rev() {
                (*coordinate, index) = ((index % size) as i64, index / size);
            }
        }
        Ok(())
    })
}
