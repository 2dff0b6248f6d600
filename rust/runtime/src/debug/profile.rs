//! A run's kernels, each with the user's nodes that were fused into it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hilt_core::{Device, Prim};
use hilt_graph::Node;
use hilt_graph::trace::{Def, ValueId};
use rustc_hash::FxHashMap;

use crate::execute::Lap;
use crate::plan::Plan;

/// Work that runs as one piece.
pub struct Kernel {
    /// The nodes that it does the work of, or a part of it, in the graph's order.
    pub nodes: Vec<Arc<Node>>,
    /// Where it runs.
    pub device: Device,
}

/// Where one run's time went.
pub struct Profile {
    /// In the order in which each first ran.
    pub kernels: Vec<Kernel>,
    /// Each run of a kernel: its position in `kernels`, when it ended, and the bytes that it wrote. It began
    /// when the one before it ended.
    pub events: Vec<(usize, Duration, usize)>,
}

impl Profile {
    pub(super) fn new(laps: &[Lap]) -> Profile {
        let (mut firsts, mut numbers, mut events) = (Vec::new(), FxHashMap::default(), Vec::new());
        for lap in laps {
            let number = numbers.entry((Arc::as_ptr(&lap.plan), lap.value)).or_insert_with(|| {
                firsts.push(lap);
                firsts.len() - 1
            });
            events.push((*number, lap.end, lap.bytes));
        }
        let kernel = |Lap { plan, value, .. }: &Lap| Kernel {
            nodes: members(plan, *value, |other| numbers.contains_key(&(Arc::as_ptr(plan), other))),
            device: plan.outline.entry(*value).device,
        };
        Profile { kernels: firsts.into_iter().map(kernel).collect(), events }
    }
}

/// What `root` reads and no other kernel computes was fused into it, or is a view. Sizes come earlier.
fn members(plan: &Plan, root: ValueId, is_kernel: impl Fn(ValueId) -> bool) -> Vec<Arc<Node>> {
    let (mut stack, mut seen) = (vec![root], BTreeSet::from([root]));
    while let Some(id) = stack.pop() {
        let entry = plan.outline.entry(id);
        let Def::Prim(prim) = &entry.def else { continue };
        for (index, &operand) in entry.operands.iter().enumerate() {
            let is_work = matches!(&plan.outline.entry(operand).def, Def::Prim(own) if *own != Prim::Shape);
            if is_work
                && !prim.host_operands().contains(&index)
                && !is_kernel(operand)
                && seen.insert(operand)
            {
                stack.push(operand);
            }
        }
    }
    let nodes: BTreeSet<_> = seen.into_iter().map(|id| plan.outline.entry(id).node).collect();
    nodes.into_iter().map(|id| plan.graph.node(id)).collect()
}
