//! A trace's entries, with who reads each.
//!
//! An entry keeps its number and its value for good: a rewrite only changes how that value is computed, and new
//! entries come after the trace's. So every name still has its value, and errors can be traced back. An entry is live
//! while something reads it, and a constant's memory goes as soon as it dies.

use std::ops::Index;

use hilt_core::{Cancel, Fact, Prim, Result, Tensor};
use hilt_cpu::Cpu;
use hilt_graph::NodeId;
use hilt_graph::trace::{Def, Entry, ValueId};
use smallvec::{SmallVec, smallvec};

use crate::Refusal;

/// What the compiler knows of an entry beyond what the trace did.
#[derive(Clone)]
pub(crate) struct Notes {
    /// The operands of live entries that it is, and one more if it is pinned.
    reads: usize,
    /// Every entry that reads it, among others that once did.
    readers: SmallVec<[ValueId; 2]>,
    /// It is fetched, or must be computed for another reason.
    is_pinned: bool,
    /// The entry of the trace that is to blame if it fails.
    pub origin: ValueId,
    /// The nodes whose work it does.
    pub nodes: SmallVec<[NodeId; 2]>,
    /// For a map, the operand whose product may compute it.
    pub epilogue_of: Option<usize>,
}

/// The compiler's form of a plan.
pub struct Ir {
    entries: Vec<Entry>,
    pub(crate) notes: Vec<Notes>,
    /// The number of the trace's entries.
    traced: usize,
    pub(crate) refusals: Vec<Refusal>,
}

impl Index<ValueId> for Ir {
    type Output = Entry;

    fn index(&self, id: ValueId) -> &Entry {
        &self.entries[id]
    }
}

/// Whether it reads or changes what other runs can see, and so keeps its place in the order.
pub(crate) fn is_ordered(entry: &Entry) -> bool {
    match &entry.def {
        Def::Effect(effect) => effect.is_ordered(),
        def => matches!(def, Def::Call(_)),
    }
}

/// `prim` on constant `values`.
pub(crate) fn evaluate(prim: &Prim, values: &[Tensor]) -> Result<Tensor> {
    Cpu::plain().evaluate(prim, values, &Cancel::default())
}

impl Ir {
    /// A trace's `entries`, of which the `roots` and the ordered effects are wanted.
    pub fn new(entries: Vec<Entry>, roots: impl IntoIterator<Item = ValueId>) -> Ir {
        let notes =
            entries.iter().enumerate().map(|(id, entry)| Notes::new(id, smallvec![entry.node])).collect();
        let ordered: Vec<ValueId> = (0..entries.len()).filter(|&id| is_ordered(&entries[id])).collect();
        let mut ir = Ir { traced: entries.len(), entries, notes, refusals: Vec::new() };
        for id in roots.into_iter().chain(ordered) {
            if !std::mem::replace(&mut ir.notes[id].is_pinned, true) {
                ir.acquire(id);
            }
        }
        for (entry, _) in ir.entries.iter_mut().zip(&ir.notes).filter(|(_, notes)| notes.reads == 0) {
            entry.fact.value = None;
        }
        ir
    }

    /// Whether each of the trace's entries is needed.
    pub fn liveness(&self) -> Vec<bool> {
        (0..self.traced).map(|id| self.is_live(id)).collect()
    }

    /// The entry of the trace that `id` is, or was made for.
    pub fn origin(&self, id: ValueId) -> ValueId {
        self.notes[id].origin
    }

    /// The live entries, each after its operands, and otherwise in the order of the trace.
    pub(crate) fn order(&self) -> Vec<ValueId> {
        let (mut order, mut is_seen) = (Vec::new(), vec![false; self.entries.len()]);
        let mut stack: Vec<(ValueId, usize)> = Vec::new();
        for first in (0..self.traced).filter(|&id| self.is_live(id)) {
            stack.extend((!std::mem::replace(&mut is_seen[first], true)).then_some((first, 0)));
            while let Some((id, next)) = stack.pop() {
                let Some(&operand) = self[id].operands.get(next) else {
                    order.push(id);
                    continue;
                };
                stack.push((id, next + 1));
                stack.extend((!std::mem::replace(&mut is_seen[operand], true)).then_some((operand, 0)));
            }
        }
        order
    }

    pub(crate) fn count(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn is_live(&self, id: ValueId) -> bool {
        self.notes[id].reads > 0
    }

    pub(crate) fn is_pinned(&self, id: ValueId) -> bool {
        self.notes[id].is_pinned
    }

    /// How many operands it is. Being pinned counts as one more.
    pub(crate) fn reads(&self, id: ValueId) -> usize {
        self.notes[id].reads
    }

    /// The live entries that read it, some perhaps more than once. There may be thousands, so stop early.
    pub(crate) fn readers(&self, id: ValueId) -> impl Iterator<Item = ValueId> {
        let reads = move |&reader: &ValueId| self.is_live(reader) && self[reader].operands.contains(&id);
        self.notes[id].readers.iter().copied().filter(reads)
    }

    pub(crate) fn prim(&self, id: ValueId) -> Option<&Prim> {
        if let Def::Prim(prim) = &self[id].def { Some(prim) } else { None }
    }

    /// Whether one kernel could compute both: they are on one device, and wait for the same queues.
    pub(crate) fn are_together(&self, a: ValueId, b: ValueId) -> bool {
        (self[a].device, self[a].wait_set) == (self[b].device, self[b].wait_set)
    }

    /// A new entry that does a part of the work of `like`. It comes to life when something reads it.
    pub(crate) fn push(&mut self, like: ValueId, def: Def, operands: &[ValueId], fact: Fact) -> ValueId {
        let Entry { node, device, target, wait_set, .. } = self[like];
        self.entries.push(Entry { def, operands: operands.into(), fact, node, device, target, wait_set });
        self.notes.push(Notes::new(self.origin(like), self.notes[like].nodes.clone()));
        self.entries.len() - 1
    }

    /// The same for a primitive.
    pub(crate) fn add(&mut self, like: ValueId, prim: Prim, operands: &[ValueId]) -> Result<ValueId> {
        if let (Prim::Squeeze(axes), Some(Prim::Unsqueeze(added))) = (&prim, self.prim(operands[0]))
            && axes == added
        {
            return Ok(self[operands[0]].operands[0]);
        }
        let fact = self.infer(&prim, operands)?;
        Ok(self.push(like, Def::Prim(prim), operands, fact))
    }

    pub(crate) fn constant(&mut self, like: ValueId, value: Tensor) -> ValueId {
        self.push(like, Def::Constant, &[], Fact::constant(value))
    }

    pub(crate) fn infer(&self, prim: &Prim, operands: &[ValueId]) -> Result<Fact> {
        prim.infer(&operands.iter().map(|&id| &self[id].fact).collect::<SmallVec<[_; 4]>>())
    }

    /// The values of `ids`, if all are constants.
    pub(crate) fn values(&self, ids: &[ValueId]) -> Option<Vec<Tensor>> {
        ids.iter().map(|&id| self[id].fact.value.clone()).collect()
    }

    /// The constant that `prim` gives of `values`.
    pub(crate) fn fold(&mut self, like: ValueId, prim: &Prim, values: &[Tensor]) -> Result<ValueId> {
        Ok(self.constant(like, evaluate(prim, values)?))
    }

    /// Makes the live entry `id` that constant.
    pub(crate) fn become_constant(&mut self, id: ValueId, prim: &Prim, values: &[Tensor]) -> Result<()> {
        self.entries[id].fact = Fact::constant(evaluate(prim, values)?);
        self.entries[id].def = Def::Constant;
        self.set_operands(id, &[]);
        Ok(())
    }

    /// Makes the live entry `id` get its value from `prim` on `operands`.
    pub(crate) fn set(&mut self, id: ValueId, prim: Prim, operands: &[ValueId]) {
        self.entries[id].def = Def::Prim(prim);
        self.set_operands(id, operands);
    }

    pub(crate) fn set_operands(&mut self, id: ValueId, operands: &[ValueId]) {
        for &operand in operands {
            self.notes[operand].readers.push(id);
            self.acquire(operand);
        }
        let old = std::mem::replace(&mut self.entries[id].operands, operands.into());
        old.into_iter().for_each(|operand| self.release(operand));
    }

    /// Frees a constant that nothing has read.
    pub(crate) fn forget(&mut self, id: ValueId) {
        self.entries[id].fact.value = None;
    }

    /// Notes that `id` does the work of `others` too.
    pub(crate) fn credit(&mut self, id: ValueId, others: impl IntoIterator<Item = ValueId>) {
        let nodes: Vec<NodeId> =
            others.into_iter().flat_map(|other| self.notes[other].nodes.clone()).collect();
        let all = &mut self.notes[id].nodes;
        all.extend(nodes);
        all.sort_unstable();
        all.dedup();
    }

    fn acquire(&mut self, id: ValueId) {
        let mut stack: SmallVec<[ValueId; 8]> = smallvec![id];
        while let Some(id) = stack.pop() {
            self.notes[id].reads += 1;
            if self.notes[id].reads == 1 {
                self.entries[id].operands.iter().for_each(|&operand| self.notes[operand].readers.push(id));
                stack.extend_from_slice(&self.entries[id].operands);
            }
        }
    }

    fn release(&mut self, id: ValueId) {
        let mut stack: SmallVec<[ValueId; 8]> = smallvec![id];
        while let Some(id) = stack.pop() {
            self.notes[id].reads -= 1;
            if self.notes[id].reads == 0 {
                self.entries[id].fact.value = None;
                stack.extend_from_slice(&self.entries[id].operands);
            }
        }
    }
}

impl Notes {
    fn new(origin: ValueId, nodes: SmallVec<[NodeId; 2]>) -> Notes {
        Notes { reads: 0, readers: SmallVec::new(), is_pinned: false, origin, nodes, epilogue_of: None }
    }
}
