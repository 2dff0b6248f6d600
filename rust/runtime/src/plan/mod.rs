//! From a graph and a set of feeds and fetches to an immutable plan.
//!
//! `reachable` finds the nodes that may be needed, `lower` traces them into primitives, `calls` leaves branches and
//! loops to plans of their own, `wait_sets` keeps apart what a queue could hold up, and `saved` makes constants of
//! unchanged weights. `assemble` has the trace compiled, and lays the result out. A plan depends on dtypes, ranks
//! and its guards; `kernels` binds it to sizes, and `batching` has it serve many runs at once.

mod assemble;
mod batching;
mod cache;
mod calls;
mod kernels;
mod lower;
mod memo;
mod reachable;
mod saved;
mod wait_sets;

use std::sync::Arc;

pub(crate) use batching::Batched;
pub(crate) use cache::{PlanCache, stand_in};
use hilt_compile::Listing;
use hilt_core::{Device, Dim, Error, Fact, Prim, Shape, Tensor};
use hilt_graph::trace::{Outline, ValueId};
use hilt_graph::{Branch, Effect, Function, Graph, Node, NodeId, Target, TensorId};
pub(crate) use kernels::Kernels;
pub(crate) use lower::Assume;
pub(crate) use memo::Memo;
use rustc_hash::{FxHashMap, FxHashSet};
pub(crate) use wait_sets::WaitSet;

use crate::resource::Unchanged;

/// A tensor that a run is given.
#[derive(Clone)]
pub(crate) struct Input {
    pub id: TensorId,
    /// What every value given for it satisfies. A `float32` for a half is its unrounded value.
    pub fact: Fact,
    pub device: Device,
    /// It stands for a variable, all of whose reads it overrides.
    pub overrides: bool,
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
#[derive(Clone)]
pub(crate) struct Request {
    pub graph: Arc<Graph>,
    /// Where nodes run unless they name a device.
    pub device: Device,
    pub region: Region,
    pub feeds: Vec<Input>,
    /// Tensors that the enclosing plan has folded.
    pub known: Vec<(TensorId, Tensor)>,
    /// What the enclosing plan could not compute, which is an error only if this one needs it.
    pub failures: Vec<(Target, Error)>,
    /// A constant that sizes may have been inferred from is fed, so the graph's shapes may not hold.
    pub reshaped: bool,
    /// See [`Function::replays`].
    pub replays: bool,
    /// Variables that still have their saved values may be constants. A run that is differentiated or
    /// stepped needs their reads.
    pub folds_saved: bool,
    /// Nodes that an earlier part of a partial run has run.
    pub done: FxHashSet<NodeId>,
    pub fetches: Vec<TensorId>,
    /// The positions of the fetches that, if they are halves, are given unrounded, as `float32`.
    pub unrounded: std::ops::Range<usize>,
    pub targets: Vec<NodeId>,
    /// Feeds and fetches, by position, that have this axis first. See [`crate::Fetch::Grow`].
    pub moved: [Vec<(usize, usize)>; 2],
}

impl Request {
    /// A request for nothing.
    pub fn new(graph: Arc<Graph>, device: Device) -> Request {
        Request {
            graph,
            device,
            region: Region::Whole,
            feeds: Vec::new(),
            known: Vec::new(),
            failures: Vec::new(),
            reshaped: false,
            replays: false,
            folds_saved: false,
            done: FxHashSet::default(),
            fetches: Vec::new(),
            unrounded: 0..0,
            targets: Vec::new(),
            moved: Default::default(),
        }
    }

    /// A request for all of `function`, with each parameter fed.
    pub fn of(function: &Function, device: Device) -> Request {
        let feed = |&id: &TensorId| Input {
            id,
            fact: function.graph.fact(id).without_value(),
            device,
            overrides: false,
        };
        Request {
            feeds: function.params.iter().map(feed).collect(),
            replays: function.replays,
            fetches: function.results.clone(),
            targets: function.targets.clone(),
            ..Request::new(function.graph.clone(), device)
        }
    }
}

/// Work that is planned only once its operands exist.
pub(crate) struct Call {
    pub callee: Callee,
    /// What the rest of the plan assumes of the results.
    pub results: Vec<Fact>,
}

#[allow(clippy::large_enum_variant, reason = "each is behind the pointer of its call")]
pub(crate) enum Callee {
    Node(PlanCache),
    /// Indexed by a predicate, which is the first operand.
    Choice([PlanCache; 2]),
    /// See [`hilt_graph::Loop`]. Constant operands are left out.
    Loop {
        condition: Option<PlanCache>,
        body: PlanCache,
        /// The body of a loop whose history is kept.
        recorded: PlanCache,
        is_stateful: bool,
    },
}

pub(crate) enum Source {
    Feed(usize),
    Register(usize),
    Constant(Tensor),
}

pub(crate) enum Work {
    Kernels(Kernels),
    Host(Prim),
    Effect(Effect),
    Transfer {
        from: Device,
    },
    /// With `wants_all`, its last result is used.
    Call {
        call: Arc<Call>,
        wants_all: bool,
    },
}

impl Work {
    /// Whether it is a node that [is stateful](hilt_graph::Op::is_stateful).
    #[inline]
    pub fn is_stateful(&self) -> bool {
        match self {
            Work::Effect(effect) => effect.is_stateful(),
            Work::Call { call, .. } => matches!(call.callee, Callee::Loop { is_stateful: true, .. }),
            _ => false,
        }
    }
}

pub(crate) struct Stage {
    pub work: Work,
    /// The entry of the outline that it computes, or the first of them.
    pub value: ValueId,
    pub inputs: Vec<Source>,
    /// Its results go to these.
    pub outputs: std::ops::Range<usize>,
    pub wait_set: Arc<WaitSet>,
    /// The registers that nothing reads afterwards.
    pub frees: Vec<usize>,
}

impl Stage {
    /// Whether nothing reads its results.
    pub fn is_unread(&self) -> bool {
        self.outputs.clone().all(|register| self.frees.contains(&register))
    }
}

pub(crate) struct Plan {
    pub graph: Arc<Graph>,
    pub stages: Vec<Stage>,
    /// The value in each register.
    pub registers: Vec<ValueId>,
    pub results: Vec<Source>,
    pub outline: Outline,
    pub listing: Listing,
    /// Which entries of the outline the plan computes, and each node's inputs among them.
    pub live: Vec<bool>,
    pub node_inputs: FxHashMap<NodeId, Vec<ValueId>>,
    /// The variables that it has as constants.
    folded: Vec<Unchanged>,
    ranks: Shape,
    guards_hold: Memo<bool>,
}

impl Plan {
    /// The feeds on whose values its guards rest.
    pub fn deciding_feeds(&self) -> &[usize] {
        &self.guards_hold.by_value
    }

    fn axis_names(&self, source: &Source) -> Vec<Option<String>> {
        let fact = match source {
            Source::Constant(_) => None,
            Source::Feed(index) => Some(&self.outline.entry(self.outline.feed(*index)).fact),
            Source::Register(index) => self.listing.fact(self.registers[*index]),
        };
        let name = |&dim: &Dim| {
            let (symbol, _) = dim.terms().next().filter(|term| dim == Dim::symbol(term.0))?;
            Some(self.outline.symbols.source(symbol)?.1?.to_owned())
        };
        fact.and_then(|fact| fact.dims.as_ref()).map_or_else(Vec::new, |dims| dims.iter().map(name).collect())
    }

    /// `error`, with the node of entry `id` and the `facts` of its inputs.
    pub fn blame(&self, id: ValueId, error: Error, facts: &[Fact]) -> Error {
        let node = self.outline.entry(id).node;
        let inputs = self.node_inputs.get(&node).into_iter().flatten().map(|&id| &facts[id]);
        self.graph.node(node).blame(error, inputs)
    }

    /// See [`Listing::nodes`].
    pub fn nodes(&self, root: ValueId, is_kernel: impl Fn(ValueId) -> bool) -> Vec<Arc<Node>> {
        self.listing.nodes(root, is_kernel).into_iter().map(|id| self.graph.node(id)).collect()
    }

    /// Whether it has the values of variables as constants.
    pub fn has_folded(&self) -> bool {
        !self.folded.is_empty()
    }

    #[inline]
    fn is_current(&self) -> bool {
        self.folded.iter().all(Unchanged::holds)
    }

    /// Whether it is known to be right for `feeds`. That is unknown while a feed that it rests on is on a
    /// GPU.
    fn suits(&self, feeds: &[Tensor]) -> bool {
        if !feeds.iter().map(|feed| feed.shape().len()).eq(self.ranks.iter().copied()) || !self.is_current() {
            return false;
        }
        if !self.outline.symbols.hold(feeds) {
            return false;
        }
        if !self.outline.has_guards() {
            return true;
        }
        let Some(key) = self.guards_hold.key(feeds.iter()) else { return false };
        self.guards_hold.get(&key).unwrap_or_else(|| self.guards_hold.insert(key, self.outline.holds(feeds)))
    }
}
