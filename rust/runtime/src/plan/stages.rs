//! Deciding when each value is computed.
//!
//! Kernels at one odd level form a segment, which is scheduled as a whole once its inputs' shapes are known.
//! Whatever a schedule cannot hold runs on the host at an even level. Most plans are one segment.

use hilt_core::{Device, Prim};
use hilt_graph::trace::{Def, Entry, ValueId, is_small};

/// When and where a value is computed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Placement {
    pub level: usize,
    pub device: Device,
    pub wait_set: usize,
}

impl Placement {
    pub fn is_kernel(self) -> bool {
        self.level % 2 == 1
    }
}

/// Whether it reads or changes what other runs can see, and so keeps its place in the order.
fn is_ordered(entry: &Entry) -> bool {
    match &entry.def {
        Def::Effect(effect) => effect.is_ordered(),
        def => matches!(def, Def::Call(_)),
    }
}

/// Which entries the `roots` and the ordered effects need.
pub(super) fn liveness(entries: &[Entry], roots: &[bool]) -> Vec<bool> {
    let mut live = roots.to_vec();
    for (id, entry) in entries.iter().enumerate().rev() {
        live[id] |= is_ordered(entry);
        entry.operands.iter().for_each(|&operand| live[operand] |= live[id]);
    }
    live
}

/// Places each entry as early as it can be.
pub(super) fn place(entries: &[Entry], forced: &[ValueId]) -> Vec<Placement> {
    let mut is_forced = vec![false; entries.len()];
    forced.iter().for_each(|&id| is_forced[id] = true);
    let mut placements: Vec<Placement> = Vec::with_capacity(entries.len());
    // Whether a value can be worked out while its segment is bound, from shapes and small inputs.
    let mut bindable = vec![false; entries.len()];
    let mut barrier = 0;
    for (id, entry) in entries.iter().enumerate() {
        let ready = entry.operands.iter().map(|&operand| placements[operand].level).max().unwrap_or(0);
        let objects = entry.operands.iter().chain([&id]).any(|&id| entries[id].fact.dtype.is_object());
        let at = |level| Placement { level, device: entry.device, wait_set: entry.wait_set };
        let level = match &entry.def {
            Def::Prim(prim) if !objects && !matches!(prim, Prim::NonZero) => {
                let mut level = ready | 1;
                if entry.operands[prim.host_operands()]
                    .iter()
                    .any(|&id| placements[id] == at(level) && !bindable[id])
                {
                    level += 2;
                }
                let known = |&id: &ValueId| match placements[id] == at(level) {
                    true => bindable[id],
                    false => entries[id].fact.value.is_some() || is_small(&entries[id].fact),
                };
                bindable[id] = matches!(prim, Prim::Shape)
                    || (is_small(&entry.fact) && entry.operands.iter().all(known));
                level
            }
            _ if is_ordered(entry) => ready.max(barrier).next_multiple_of(2),
            _ => ready.next_multiple_of(2),
        };
        if is_ordered(entry) || is_forced[id] {
            barrier = barrier.max(level);
        }
        placements.push(at(level));
    }
    placements
}
