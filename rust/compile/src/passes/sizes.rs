//! Computing each size once. An exported model asks every layer for its shape, and gets the same answers. What is
//! then seen to be computed twice from them, such as each layer's mask, is shared too.

use std::sync::Arc;

use hilt_core::{Cancel, DType, Dim, Prim, Result, Shape, UNKNOWN};
use hilt_graph::trace::ValueId;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Ir;

/// What makes two entries the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Sizes(DType, Option<Shape>, Arc<[Dim]>),
    Computed(Prim, SmallVec<[ValueId; 3]>),
}

pub(super) fn share(ir: &mut Ir, _: &Cancel) -> Result<()> {
    let (mut firsts, mut same) = (FxHashMap::default(), FxHashMap::<ValueId, ValueId>::default());
    for id in ir.order() {
        if ir[id].operands.iter().any(|operand| same.contains_key(operand)) {
            let shared =
                |operand: &ValueId| *same.get(operand).filter(|&&first| ir.is_live(first)).unwrap_or(operand);
            ir.set_operands(id, &ir[id].operands.iter().map(shared).collect::<Vec<_>>());
        }
        let (Some(prim), entry) = (ir.prim(id), &ir[id]) else { continue };
        let identity = match entry.fact.elements.clone().filter(|all| !all.contains(&UNKNOWN)) {
            Some(elements) => Identity::Sizes(entry.fact.dtype, entry.fact.shape(), elements),
            None => Identity::Computed(prim.clone(), entry.operands.clone()),
        };
        let first = *firsts
            .entry((identity, entry.device, entry.wait_set))
            .and_modify(|first| {
                // The first has died if it served only to work out sizes that were known already.
                *first = if ir.is_live(*first) { *first } else { id };
            })
            .or_insert(id);
        if first != id {
            same.insert(id, first);
        }
    }
    Ok(())
}
