//! Computing each size once. An exported model asks every layer for its shape, and gets the same answers.

use hilt_core::{Cancel, Result, UNKNOWN};
use hilt_graph::trace::ValueId;
use rustc_hash::FxHashMap;

use crate::Ir;

pub(super) fn share(ir: &mut Ir, _: &Cancel) -> Result<()> {
    let (mut firsts, mut same) = (FxHashMap::default(), FxHashMap::<ValueId, ValueId>::default());
    for id in ir.order() {
        if !ir.is_live(id) {
            continue;
        }
        let entry = &ir[id];
        let elements =
            entry.fact.elements.clone().filter(|all| !all.contains(&UNKNOWN) && ir.prim(id).is_some());
        if let Some(elements) = elements {
            let key = (entry.fact.dtype, entry.fact.shape(), elements, entry.device, entry.wait_set);
            let first = firsts.entry(key).or_insert(id);
            // The first has died if it served only to work out sizes that were known already.
            *first = if ir.is_live(*first) { *first } else { id };
            same.extend((*first != id).then_some((id, *first)));
        }
        if entry.operands.iter().any(|operand| same.contains_key(operand)) {
            let shared =
                |operand: &ValueId| *same.get(operand).filter(|&&first| ir.is_live(first)).unwrap_or(operand);
            ir.set_operands(id, &entry.operands.iter().map(shared).collect::<Vec<_>>());
        }
    }
    Ok(())
}
