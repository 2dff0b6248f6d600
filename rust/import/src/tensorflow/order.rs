//! Which writes a read must follow.
//!
//! An op of TensorFlow's reads a variable when it runs, after all its inputs. Here the read is a node of its
//! own, which must wait for each of those inputs that comes after a write. Control edges do not tell, as
//! TensorFlow leaves out any that an input already has.

use std::cell::{LazyCell, RefCell};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use hilt_core::{Result, ensure};
use hilt_graph::effect::Action;
use hilt_graph::{Effect, Graph, NodeId, Op, Target, TensorId};

use super::known::Known;

/// A set of variables, in which each is one bit and some share theirs.
pub type Variables = u64;
pub const ANY: Variables = !0;

/// The variables that `handle` may stand for.
pub fn variables_of(graph: &Graph, handle: TensorId) -> Variables {
    let Op::Effect(Effect { action: Action::Open(spec), .. }) = &graph.node(handle.node).op else {
        return ANY;
    };
    let mut hasher = DefaultHasher::new();
    spec.name.hash(&mut hasher);
    1 << (hasher.finish() % 64)
}

/// For each node, the variables that it or any node before it writes.
#[derive(Default)]
pub struct Writes(RefCell<HashMap<NodeId, Variables>>);

impl Writes {
    fn of(&self, id: NodeId) -> Variables {
        self.0.borrow().get(&id).copied().unwrap_or(0)
    }

    /// Takes in a node that has just been added.
    pub fn note(&self, graph: &Graph, id: NodeId) {
        let node = graph.node(id);
        let direct = match (&node.op, node.inputs.first()) {
            (op, _) if !op.writes() => 0,
            (Op::Effect(_), Some(&Some(handle))) => variables_of(graph, handle),
            _ => ANY,
        };
        let all = graph.needs(&node).iter().fold(direct, |all, need| all | self.of(need.node()));
        self.0.borrow_mut().extend((all != 0).then_some((id, all)));
    }

    /// Those of `nodes` that come after a write to one of `variables`.
    pub fn among(&self, nodes: impl IntoIterator<Item = NodeId>, variables: Variables) -> Vec<NodeId> {
        nodes.into_iter().filter(|&id| self.of(id) & variables != 0).collect()
    }
}

/// The writes to tensor arrays. An array's op sees each that has run, even one whose flow it is not given.
#[derive(Default)]
pub struct Flows {
    /// The flow that a write gave, by the origin of the flow that it took.
    next: HashMap<TensorId, Known>,
    /// Writes that took one flow, so that neither has the other's item.
    forks: Vec<[NodeId; 2]>,
}

impl Flows {
    pub fn note(&mut self, graph: &Graph, taken: &Known, given: &Known) {
        let other = self.next.insert(taken.origin, given.clone()).map(|other| other.id.node);
        let is_beside = |&other: &NodeId| graph.node(other).branch == graph.node(given.id.node).branch;
        self.forks.extend(other.filter(is_beside).map(|other| [other, given.id.node]));
    }

    /// What `flow` has become, for an op that comes after the `earlier` nodes.
    pub fn latest<'a>(&'a self, graph: &Graph, mut flow: &'a Known, earlier: Vec<NodeId>) -> Result<Known> {
        let before = LazyCell::new(|| graph.ancestors(earlier.into_iter().map(Target::Node), |_| false));
        let is_forked = self.forks.iter().any(|fork| fork.iter().all(|write| before.contains(write)));
        ensure!(!is_forked, Unimplemented, "it follows two writes to one flow");
        while let Some(next) = self.next.get(&flow.origin).filter(|next| before.contains(&next.id.node)) {
            flow = next;
        }
        Ok(flow.clone())
    }
}
