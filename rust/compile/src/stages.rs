//! Deciding when each value is computed.
//!
//! Kernels at one odd level form a segment, which is scheduled as a whole once its inputs' shapes are known.
//! Whatever a schedule cannot hold runs on the host at an even level. Most plans are one segment.

use hilt_core::{Device, Prim};
use hilt_graph::trace::{Def, ValueId, is_small};

use crate::Ir;
use crate::ir::is_ordered;

/// When and where a value is computed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Placement {
    level: usize,
    device: Device,
    wait_set: usize,
}

impl Placement {
    fn is_kernel(self) -> bool {
        self.level % 2 == 1
    }
}

/// What runs as one stage.
pub enum Group {
    /// These entries, in this order, of which the second list is read elsewhere.
    Kernels(Vec<ValueId>, Vec<ValueId>),
    /// An entry that is no kernel.
    Host(ValueId),
}

/// Places each entry of `order` as early as it can be.
fn place(ir: &Ir, order: &[ValueId], forced: &[ValueId]) -> Vec<Placement> {
    let mut is_forced = vec![false; ir.count()];
    forced.iter().for_each(|&id| is_forced[id] = true);
    let mut placements = vec![Placement { level: 0, device: Device::CPU, wait_set: 0 }; ir.count()];
    // Whether a value can be worked out while its segment is bound, from shapes and small inputs.
    let mut bindable = vec![false; ir.count()];
    let mut barrier = 0;
    for &id in order {
        let entry = &ir[id];
        let ready = entry.operands.iter().map(|&operand| placements[operand].level).max().unwrap_or(0);
        let at = |level| Placement { level, device: entry.device, wait_set: entry.wait_set };
        let level = match &entry.def {
            Def::Prim(prim) if !ir.has_objects(id) && !matches!(prim, Prim::NonZero) => {
                let is_late = |&id: &ValueId| placements[id] == at(ready | 1) && !bindable[id];
                let level = (ready | 1)
                    + if entry.operands[prim.host_operands()].iter().any(is_late) { 2 } else { 0 };
                let known = |&id: &ValueId| match placements[id] == at(level) {
                    true => bindable[id],
                    // Only a kernel can read packed weights.
                    false if matches!(ir[id].def, Def::Packed(_)) => false,
                    false => ir[id].fact.value.is_some() || is_small(&ir[id].fact),
                };
                bindable[id] = prim.measures() || (is_small(&entry.fact) && entry.operands.iter().all(known));
                level
            }
            _ if is_ordered(entry) => ready.max(barrier).next_multiple_of(2),
            _ => ready.next_multiple_of(2),
        };
        if is_ordered(entry) || is_forced[id] {
            barrier = barrier.max(level);
        }
        placements[id] = at(level);
    }
    // A stream's state is a transposed feed, which would be copied on leaving a segment before its readers'.
    for &id in order.iter().filter(|&&id| matches!(ir.prim(id), Some(Prim::Transpose(_)))) {
        if matches!(ir[ir[id].operands[0]].def, Def::Feed(_))
            && let Some(first) = ir.readers(id).min_by_key(|&reader| placements[reader])
            && placements[first].is_kernel()
            && ir.are_together(id, first)
        {
            placements[id] = placements[first];
        }
    }
    placements
}

/// The stages, in order. Effects come after the `forced` entries that were traced before them. `waits` gives the
/// number of blocking ops in a wait set.
pub fn stages(ir: &Ir, forced: &[ValueId], waits: impl Fn(usize) -> usize) -> Vec<Group> {
    let mut order = ir.order();
    let placements = place(ir, &order, forced);
    order.retain(|&id| {
        !matches!(ir[id].def, Def::Feed(_) | Def::Constant | Def::Packed(_) | Def::Returned(_))
    });
    order.sort_by_key(|&id| {
        let placement = placements[id];
        // A wait set comes after those that it includes.
        (placement.level, placement.is_kernel().then(|| (waits(placement.wait_set), placement)))
    });
    let mut escapes: Vec<bool> = (0..ir.count()).map(|id| ir.is_pinned(id)).collect();
    for &id in &order {
        ir[id].operands.iter().for_each(|&operand| escapes[operand] |= placements[operand] != placements[id]);
    }
    let group = |ids: &[ValueId]| match placements[ids[0]].is_kernel() {
        true => Group::Kernels(ids.to_vec(), ids.iter().copied().filter(|&id| escapes[id]).collect()),
        false => Group::Host(ids[0]),
    };
    order.chunk_by(|&a, &b| placements[a] == placements[b] && placements[a].is_kernel()).map(group).collect()
}
