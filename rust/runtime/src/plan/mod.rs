//! From a graph and a set of feeds and fetches to an immutable plan.
//!
//! `survey` finds the nodes that may be needed, `lower` traces them into primitives, `stages` decides what must
//! happen on the host in between, `fuse` merges and packs the rest, and `assemble` lays the result out. A plan
//! depends on dtypes, ranks and its guesses; `segment` binds it to sizes.

mod assemble;
mod fuse;
mod lower;
mod memo;
mod segment;
mod signature;
mod stages;
mod survey;

use hilt_core::{Device, Error, Fact, Prim, Shape, Tensor};
use hilt_graph::trace::{Effect, Outline, ValueId};
use hilt_graph::{Branch, NodeId, Target, TensorId};
use memo::Memo;
use rustc_hash::FxHashMap;
pub(crate) use segment::{Binding, Segment};
pub(crate) use signature::Signature;

/// A tensor that a run is given.
#[derive(Clone)]
pub(crate) struct Input {
    pub id: TensorId,
    /// What every value given for it satisfies.
    pub fact: Fact,
    pub device: Device,
}

/// The part of the graph that a plan covers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Region {
    #[default]
    Whole,
    /// A branch that was chosen by data.
    Branch(Branch),
    /// A node that needs a rank or an axis that depends on data.
    Node(NodeId),
}

/// What is to be planned.
#[derive(Clone, Default)]
pub(crate) struct Request {
    pub region: Region,
    pub feeds: Vec<Input>,
    /// Tensors that the enclosing plan has folded.
    pub known: Vec<(TensorId, Tensor)>,
    /// What the enclosing plan could not compute, which is an error only if this one needs it.
    pub failures: Vec<(Target, Error)>,
    /// A constant that sizes may have been inferred from is fed, so the graph's shapes may not hold.
    pub reshaped: bool,
    pub fetches: Vec<TensorId>,
    pub targets: Vec<NodeId>,
}

/// Work that is planned only once its operands exist.
pub(crate) struct Call {
    /// One, or for a choice two, indexed by a predicate that is the first operand.
    pub bodies: Vec<Signature>,
    /// What the rest of the plan assumes of the results.
    pub results: Vec<Fact>,
}

pub(crate) enum Source {
    Feed(usize),
    Register(usize),
    Constant(Tensor),
}

pub(crate) enum Work {
    Kernels(Segment),
    Host(Prim),
    Effect(Effect),
    Transfer { from: Device },
    Call(Call),
}

pub(crate) struct Stage {
    pub work: Work,
    /// The entry that it computes, or the first of them.
    pub value: ValueId,
    pub inputs: Vec<Source>,
    /// Its results go to consecutive registers from this one.
    pub first_output: usize,
    /// The registers that nothing reads afterwards.
    pub frees: Vec<usize>,
}

pub(crate) struct Plan {
    pub stages: Vec<Stage>,
    /// The value in each register.
    pub registers: Vec<ValueId>,
    pub results: Vec<Source>,
    pub outline: Outline,
    /// Which entries of the outline the plan computes, and each node's inputs among them.
    pub live: Vec<bool>,
    pub node_inputs: FxHashMap<NodeId, Vec<ValueId>>,
    ranks: Shape,
    guesses_hold: Memo<bool>,
}

impl Plan {
    fn suits(&self, feeds: &[Tensor]) -> bool {
        if !feeds.iter().map(|feed| feed.shape().len()).eq(self.ranks.iter().copied()) {
            return false;
        }
        if !self.outline.has_guesses() {
            return true;
        }
        let key = self.guesses_hold.key(feeds.iter());
        self.guesses_hold
            .get(&key)
            .unwrap_or_else(|| self.guesses_hold.insert(key, self.outline.holds(feeds)))
    }
}
