//! Rounding the large matrices that products read, where the model's user has asked for that. Unlike the
//! passes, this changes values.

use std::collections::hash_map::Entry;

use half::bf16;
use hilt_core::prim::{Composite, Elementwise};
use hilt_core::{Cancel, Coded, DType, Format, Prim, Quantization, Result, Tensor};
use hilt_cpu::Cpu;
use hilt_graph::trace::ValueId;
use rustc_hash::FxHashMap;

use crate::Ir;
use crate::ir::evaluate;
use crate::stored::Stored;

/// A matrix with fewer weights than this, or a shorter side, saves too little for what it would lose.
const LEAST_WEIGHTS: usize = 64 << 10;
const LEAST_SIDE: usize = 64;
/// The columns that are made dense at a time.
const COLUMNS: usize = 64;

/// Makes each such product read codes. A table of which it has the transpose is gathered from the same codes.
pub fn quantize(ir: &mut Ir, quantization: Quantization, cancel: &Cancel) -> Result<()> {
    let is_gather =
        |ir: &Ir, id: ValueId| matches!(ir.prim(id), Some(Prim::Gather { axis: 0, batch: 0, .. }));
    let gathers: Vec<ValueId> = ir.order().into_iter().filter(|&id| is_gather(ir, id)).collect();
    let mut done = FxHashMap::default();
    for id in ir.order() {
        let Some(weights) = large_weights(ir, id) else { continue };
        let mut operands = ir[id].operands.clone();
        let key = (operands[1], ir[id].device);
        if let Entry::Vacant(entry) = done.entry(key) {
            cancel.check()?;
            let Some(coded) = encode(&weights, quantization.format(weights.shape()[0]))? else { continue };
            let (rows, table) = (decoded(ir, id, coded)?, Stored::Plain(weights).transposed());
            for &gather in &gathers {
                let is_tied = is_gather(ir, gather) && ir[gather].device == ir[id].device;
                if is_tied && ir.stored(ir[gather].operands[0]).is_some_and(|other| other.is(&table)) {
                    gather_from(ir, gather, rows)?;
                }
            }
            entry.insert(rows);
        }
        operands[1] = match ir[done[&key]].fact.value.clone() {
            Some(rows) => ir.fold(id, &transpose(), &[rows])?,
            None => ir.add(id, transpose(), &[done[&key]])?,
        };
        ir.set_operands(id, &operands);
    }
    Ok(())
}

fn transpose() -> Prim {
    Prim::Transpose([1, 0][..].into())
}

fn large_weights(ir: &Ir, id: ValueId) -> Option<Tensor> {
    (*ir.prim(id)? == Prim::MatMul && ir[id].fact.dtype == DType::F32).then_some(())?;
    let Stored::Plain(weights) = ir.stored(ir[id].operands[1])? else { return None };
    let is_large = matches!(*weights.shape(), [k, n] if k.min(n) >= LEAST_SIDE && k * n >= LEAST_WEIGHTS);
    (is_large && weights.layout().is_stored()).then_some(weights)
}

/// An entry with the rows of `coded`, for product `id`.
fn decoded(ir: &mut Ir, id: ValueId, Coded { format, codes, scales, zeros, .. }: Coded) -> Result<ValueId> {
    let (decode, operands) = (Prim::Composite(Composite::Decode(format.into())), [codes, scales, zeros]);
    if !ir[id].target.packs_small_weights() {
        return ir.fold(id, &decode, &operands);
    }
    let operands = operands.map(|operand| ir.constant(id, operand));
    ir.add(id, decode, &operands)
}

fn gather_from(ir: &mut Ir, gather: ValueId, table: ValueId) -> Result<()> {
    let (operands, dtype) = ([table, ir[gather].operands[1]], ir[gather].fact.dtype);
    match ir.prim(gather).cloned() {
        Some(prim) if dtype != DType::F32 => {
            let rows = ir.add(gather, prim, &operands)?;
            ir.set(gather, Prim::elementwise(Elementwise::Cast(dtype)), &[rows]);
        }
        _ => ir.set_operands(gather, &operands),
    }
    Ok(())
}

/// The columns of `weights` as rows of codes, or `None` if one is not finite.
fn encode(weights: &Tensor, format: Format) -> Result<Option<Coded>> {
    let (count, bytes) = (weights.shape()[1], format.block * format.bits / 8);
    let (mut scales, widen) = (Vec::new(), Prim::elementwise(Elementwise::Cast(DType::F32)));
    let codes = Tensor::build(DType::U8, &[count, format.blocks() * bytes], |codes| {
        let mut targets = codes.chunks_mut(bytes);
        for start in (0..count).step_by(COLUMNS) {
            let columns = weights.layout().slice(1, start, COLUMNS.min(count - start), 1).select([1, 0]);
            let rows = evaluate(&widen, &[Cpu::plain().dense(weights.view(columns))?])?;
            let rows: &[f32] = bytemuck::cast_slice(rows.as_bytes().unwrap_or_default());
            let blocks = rows.chunks(format.depth).flat_map(|row| row.chunks(format.block));
            scales.extend(
                blocks.zip(&mut targets).map(|(block, target)| encode_block(block, format.bits, target)),
            );
        }
        Ok(())
    })?;
    if !scales.iter().all(|scale| scale.is_finite()) {
        return Ok(None);
    }
    let (shape, centre) = ([count, format.blocks()], Tensor::scalar((1 << (format.bits - 1)) as f32));
    let zeros = centre.view(centre.layout().broadcast(&shape));
    Coded::new(format, &[codes, Tensor::from_slice(&shape, &scales)?, zeros]).map(Some)
}

/// Gives the scale. There is one more code below zero than above it, so the largest weight gets that one, whatever
/// its sign.
fn encode_block(weights: &[f32], bits: usize, target: &mut [u8]) -> f32 {
    /// Adding this leaves a number's nearest integer in the low bits of the sum.
    const ROUNDER: f32 = (3 << 22) as f32;
    let largest = f32::from_bits(
        weights.iter().fold(0, |most, x| most.max(x.to_bits().rotate_left(1))).rotate_right(1),
    );
    // As a `bfloat16` it takes half the room.
    let centre = (1 << (bits - 1)) as f32;
    let scale = bf16::from_f32(largest / -centre).to_f32();
    let (divisor, mut codes) = (if scale == 0.0 { 1.0 } else { scale }, [0; 32]);
    for (code, x) in codes.iter_mut().zip(weights) {
        *code = ((x / divisor).clamp(-centre, centre - 1.0) + (ROUNDER + centre)).to_bits() as u8;
    }
    match bits {
        8 => target.copy_from_slice(&codes),
        _ => target
            .iter_mut()
            .zip(codes.as_chunks().0)
            .for_each(|(byte, &[low, high])| *byte = low | high << 4),
    }
    scale
}
