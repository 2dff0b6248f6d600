//! A concatenation that starts with all of a tensor from outside the kernels, and leaves them again, as a cache does, is an append.

use hilt_core::{Cancel, Prim, Result};
use hilt_graph::trace::ValueId;

use crate::Ir;

/// The most views that are looked through.
const MAX_VIEWS: usize = 8;

pub(super) fn mark(ir: &mut Ir, _: &Cancel) -> Result<()> {
    for id in ir.order() {
        if let Some(&Prim::Concat { axis }) = ir.prim(id)
            && ir[id].target.appends_in_place()
            && !ir[id].fact.dtype.is_object()
            && is_carried(ir, ir[id].operands[0])
            && is_kept(ir, id, MAX_VIEWS)
        {
            ir.set(id, Prim::Append { axis }, &ir[id].operands.clone());
        }
    }
    Ok(())
}

fn rearranges(prim: &Prim) -> bool {
    matches!(
        prim,
        Prim::Transpose(_) | Prim::Reshape | Prim::Squeeze(_) | Prim::Unsqueeze(_) | Prim::Check(_)
    )
}

/// Whether `id` is a feed, a variable's value or a call's result, at most rearranged. A slice may turn out to be all.
fn is_carried(ir: &Ir, id: ValueId) -> bool {
    let may_be_whole = |prim: &Prim| rearranges(prim) || matches!(prim, Prim::Slice { step: 1, .. });
    let views = std::iter::successors(Some(id), |&id| {
        ir.prim(id).is_some_and(may_be_whole).then(|| ir[id].operands[0])
    });
    views.take(MAX_VIEWS).any(|source| ir.prim(source).is_none() && ir[source].fact.value.is_none())
}

/// Whether `id` is fetched, or given to an effect or a call, through at most so many `views`.
fn is_kept(ir: &Ir, id: ValueId, views: usize) -> bool {
    let keeps = |reader: ValueId| {
        ir.prim(reader).is_none_or(|prim| views > 0 && rearranges(prim) && is_kept(ir, reader, views - 1))
    };
    ir.is_pinned(id) || ir.readers(id).any(keeps)
}
