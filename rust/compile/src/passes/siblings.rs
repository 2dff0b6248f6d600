//! Products of one input by different constant weights, such as a layer's queries, keys and values, become one
//! product by the weights side by side. Each is then a slice of that.

use std::collections::BTreeMap;

use hilt_core::{Cancel, DType, Prim, Result, Tensor};
use hilt_graph::trace::ValueId;
use rustc_hash::FxHashMap;

use crate::Ir;

/// All the results are alive until the last is read, so only a few are merged.
const MAX_SIBLINGS: usize = 4;

pub(super) fn merge(ir: &mut Ir, _: &Cancel) -> Result<()> {
    let (mut families, mut formats) = (BTreeMap::<_, Vec<ValueId>>::new(), FxHashMap::default());
    for id in ir.order() {
        if let Some([depth, _]) = weights_shape(ir, id) {
            let (entry, count) = (&ir[id], formats.len());
            let format =
                *formats.entry(ir.stored(entry.operands[1]).map(|weights| weights.kind())).or_insert(count);
            families
                .entry((entry.operands[0], entry.operands.len(), depth, format, entry.device, entry.wait_set))
                .or_default()
                .push(id);
        }
    }
    let groups = families.values().flat_map(|family| family.chunks(MAX_SIBLINGS));
    groups.filter(|siblings| siblings.len() > 1).try_for_each(|siblings| join(ir, siblings))
}

/// The shape of the weights, if `id` is a product that may be merged. A fetched one would have to be copied out,
/// and weights that have another use would be held twice.
fn weights_shape(ir: &Ir, id: ValueId) -> Option<[usize; 2]> {
    let operands = &ir[id].operands;
    let suits = *ir.prim(id)? == Prim::MatMul && ir[id].fact.dtype == DType::F32 && !ir.is_pinned(id);
    ir.values(operands.get(2..).filter(|_| suits && ir.reads(operands[1]) == 1)?)?;
    ir.stored(operands[1])?;
    ir[operands[1]].fact.shape()?[..].try_into().ok().filter(|_| ir[id].fact.rank().is_some())
}

fn join(ir: &mut Ir, siblings: &[ValueId]) -> Result<()> {
    let (first, axis) = (siblings[0], ir[siblings[0]].fact.rank().unwrap_or(1) - 1);
    let column = |index: usize| {
        siblings.iter().filter_map(|&id| ir[id].operands.get(index).copied()).collect::<Vec<_>>()
    };
    let (weights, biases) = (column(1), ir.values(&column(2)).unwrap_or_default());
    let widths: Vec<usize> = siblings.iter().filter_map(|&id| Some(weights_shape(ir, id)?[1])).collect();
    // The weights are left apart for now, so that they can be packed without being copied first.
    let mut operands = vec![ir[first].operands[0], ir.add(first, Prim::Concat { axis: 1 }, &weights)?];
    if !biases.is_empty() {
        let flat: Vec<Tensor> = biases.iter().map(|bias| bias.view(bias.layout().merged())).collect();
        operands.push(ir.fold(first, &Prim::Concat { axis: 0 }, &flat)?);
    }
    let merged = ir.add(first, Prim::MatMul, &operands)?;
    ir.credit(merged, siblings.iter().copied());
    let mut start = 0;
    for (&id, width) in siblings.iter().zip(widths) {
        let bounds = [start, start + width].map(|bound| ir.constant(id, Tensor::scalar(bound as i64)));
        ir.set(id, Prim::Slice { axis, step: 1 }, &[merged, bounds[0], bounds[1]]);
        ir.notes[id].nodes.clear();
        start += width;
    }
    Ok(())
}
