//! What a plan keeps of the compiler's work, to tell users which ops are in which kernel, and why others are not.

use std::collections::BTreeSet;

use hilt_core::{DType, Fact};
use hilt_graph::NodeId;
use hilt_graph::trace::{Def, ValueId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Ir;

/// A fusion that nearly matched.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    /// Its name, such as `softmax`.
    pub fusion: &'static str,
    /// The entry that would have computed it.
    pub value: ValueId,
    /// That entry's node.
    pub node: NodeId,
    /// What stood in the way.
    pub reason: Reason,
}

/// Why a fusion was refused.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    /// A value within it, of this node, is fetched.
    Fetched(NodeId),
    /// A value within it, of the first node, is also read by the second.
    Shared(NodeId, NodeId),
    /// This node in it need not wait for a queue that the rest must wait for.
    Waits(NodeId),
    /// It has this dtype, and the kernel is for `float32`.
    DType(DType),
    /// One of its own conditions, in words.
    Condition(&'static str),
}

impl Reason {
    /// What needs `inner` apart from the readers that are `allowed`, if anything does.
    pub(crate) fn shared(ir: &Ir, inner: ValueId, allowed: impl Fn(ValueId) -> bool) -> Option<Reason> {
        match ir.readers(inner).find(|&reader| !allowed(reader)) {
            Some(other) => Some(Reason::Shared(ir[inner].node, ir[other].node)),
            None => ir.is_pinned(inner).then_some(Reason::Fetched(ir[inner].node)),
        }
    }
}

struct Line {
    origin: ValueId,
    nodes: SmallVec<[NodeId; 2]>,
    /// The primitives whose elements it reads. Sizes are worked out earlier.
    sources: SmallVec<[ValueId; 2]>,
    fact: Fact,
}

/// The compiled entries of a plan, less their weights.
pub struct Listing {
    lines: FxHashMap<ValueId, Line>,
    /// In the order in which the passes met them.
    pub refusals: Vec<Refusal>,
}

impl Listing {
    /// Of the final `ir`.
    pub fn new(ir: &Ir) -> Listing {
        let line = |id: ValueId| {
            let is_work = |&(index, &operand): &(usize, &ValueId)| {
                let reads = ir.prim(id).is_some_and(|prim| !prim.host_operands().contains(&index));
                reads && ir.prim(operand).is_some_and(|prim| !prim.measures())
            };
            let sources =
                ir[id].operands.iter().enumerate().filter(is_work).map(|(_, &operand)| operand).collect();
            (
                id,
                Line {
                    origin: ir.origin(id),
                    nodes: ir.notes[id].nodes.clone(),
                    sources,
                    fact: ir[id].fact.without_value(),
                },
            )
        };
        let is_listed =
            |&id: &ValueId| ir.is_live(id) && !matches!(ir[id].def, Def::Constant | Def::Packed(_));
        let refusals = ir.refusals.clone();
        Listing { lines: (0..ir.count()).filter(is_listed).map(line).collect(), refusals }
    }

    /// The entry of the trace that `id` is, or was made for.
    pub fn origin(&self, id: ValueId) -> ValueId {
        self.lines.get(&id).map_or(id, |line| line.origin)
    }

    /// The dtype and the sizes of a computed entry.
    pub fn fact(&self, id: ValueId) -> Option<&Fact> {
        self.lines.get(&id).map(|line| &line.fact)
    }

    /// The entries that the kernel of `root` computes. What it reads and no other kernel computes was fused into it,
    /// or is a view.
    pub fn members(&self, root: ValueId, is_kernel: impl Fn(ValueId) -> bool) -> BTreeSet<ValueId> {
        let (mut stack, mut seen) = (vec![root], BTreeSet::from([root]));
        while let Some(line) = stack.pop().and_then(|id| self.lines.get(&id)) {
            stack.extend(line.sources.iter().filter(|&&source| !is_kernel(source) && seen.insert(source)));
        }
        seen
    }

    /// The nodes whose work those entries do.
    pub fn nodes(&self, root: ValueId, is_kernel: impl Fn(ValueId) -> bool) -> BTreeSet<NodeId> {
        let lines = self.members(root, is_kernel).into_iter().filter_map(|id| self.lines.get(&id));
        lines.flat_map(|line| line.nodes.iter().copied()).collect()
    }
}
