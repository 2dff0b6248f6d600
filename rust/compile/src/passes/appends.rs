//! A concatenation that starts with all of a tensor from outside the kernels, such as a cache, is an append.

use hilt_core::{Cancel, Prim, Result};
use hilt_graph::trace::ValueId;

use crate::Ir;

pub(super) fn mark(ir: &mut Ir, _: &Cancel) -> Result<()> {
    for id in ir.order() {
        if let Some(&Prim::Concat { axis }) = ir.prim(id)
            && ir[id].target.appends_in_place()
            && !ir[id].fact.dtype.is_object()
            && is_carried(ir, ir[id].operands[0])
        {
            ir.set(id, Prim::Append { axis }, &ir[id].operands.clone());
        }
    }
    Ok(())
}

/// Whether `id` is a feed, a variable's value or a call's result, at most rearranged.
fn is_carried(ir: &Ir, id: ValueId) -> bool {
    let rearranges = |prim: &Prim| {
        matches!(
            prim,
            Prim::Transpose(_) | Prim::Reshape | Prim::Squeeze(_) | Prim::Unsqueeze(_) | Prim::Check(_)
        )
    };
    let views = std::iter::successors(Some(id), |&id| {
        ir.prim(id).is_some_and(rearranges).then(|| ir[id].operands[0])
    });
    views.take(8).any(|source| ir.prim(source).is_none() && ir[source].fact.value.is_none())
}
