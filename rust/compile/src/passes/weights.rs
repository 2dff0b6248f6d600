//! Giving constant weights the form that their target's kernels read. Each original dies as soon as nothing reads
//! it, so a model's weights are never all held twice.

use hilt_core::schedule::Place;
use hilt_core::{Cancel, Prim, Result};
use hilt_graph::trace::{Def, ValueId};
use rustc_hash::FxHashMap;

use crate::Ir;

pub(super) fn pack(ir: &mut Ir, cancel: &Cancel) -> Result<()> {
    let mut packed = FxHashMap::default();
    for id in ir.order() {
        let Some(prim) = ir.prim(id).filter(|prim| prim.is_product()).cloned() else { continue };
        let mut operands = ir[id].operands.clone();
        let groups = if let Prim::Conv(conv) = &prim { Some(conv.groups) } else { None };
        let key = (operands[1], groups, ir[operands[0]].fact.dtype, ir[id].device);
        operands[1] = match packed.get(&key) {
            Some(&known) => known,
            None => cancel.check().and_then(|()| packed_weights(ir, id, &prim, operands[1]))?,
        };
        packed.insert(key, operands[1]);
        ir.set_operands(id, &operands);
    }
    Ok(())
}

/// What product `id` is to read in place of `weights`, which may be constants side by side.
fn packed_weights(ir: &mut Ir, id: ValueId, prim: &Prim, weights: ValueId) -> Result<ValueId> {
    let join = Prim::Concat { axis: 1 };
    let is_joined = ir.prim(weights) == Some(&join) && *prim == Prim::MatMul;
    let Some(parts) =
        ir.values(if is_joined { &ir[weights].operands } else { std::slice::from_ref(&weights) })
    else {
        return Ok(weights);
    };
    let Some(operand) = ir[id].target.pack(prim, ir[ir[id].operands[0]].fact.dtype, &parts)? else {
        // A join of broadcast constants may be far larger than what is stored.
        if !is_joined || !parts.iter().all(|part| part.layout().is_stored()) {
            return Ok(weights);
        }
        let whole = ir.fold(id, &join, &parts)?;
        let packed = packed_weights(ir, id, prim, whole)?;
        if packed != whole {
            ir.forget(whole);
        }
        return Ok(packed);
    };
    Ok(match (operand.value(), operand.fact(), operand.place) {
        (_, fact, Place::Packed(weights)) => ir.push(id, Def::Packed(weights), &[], fact),
        (value, ..) => value.map_or(weights, |value| ir.constant(id, value)),
    })
}
