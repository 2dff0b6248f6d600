//! Pruning: the nodes that a request may need, whichever branches are taken, and what crosses the edge of
//! each choice.

use std::collections::BTreeSet;
use std::sync::Arc;

use hilt_graph::{Branch, CondId, Graph, Node, NodeId, Op, Target, TensorId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Region, Request};

/// Tensors and nodes, in a repeatable order.
#[derive(Clone, Default)]
pub(super) struct Crossing {
    pub tensors: BTreeSet<TensorId>,
    pub nodes: BTreeSet<NodeId>,
}

impl Crossing {
    fn insert(&mut self, target: Target) {
        match target {
            Target::Tensor(id) => self.tensors.insert(id),
            Target::Node(id) => self.nodes.insert(id),
        };
    }

    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.tensors.iter().copied().map(Target::Tensor).chain(self.nodes.iter().copied().map(Target::Node))
    }
}

#[derive(Clone, Default)]
pub(super) struct Edge {
    /// What the branches use from outside.
    pub imports: Crossing,
    /// What is wanted of the branches' own nodes from outside.
    pub exports: Crossing,
    /// The `If` nodes whose results are wanted.
    pub nodes: BTreeSet<NodeId>,
    /// Whether a node in either branch may wait for another op.
    pub blocks: bool,
    /// Whether one may change a variable.
    pub writes: bool,
}

pub(super) struct Reachable<'a> {
    graph: &'a Graph,
    request: &'a Request,
    /// The branches that the whole request is within.
    pub taken: Vec<Branch>,
    given: FxHashSet<TensorId>,
    failed: Vec<Target>,
    pub nodes: FxHashMap<NodeId, Arc<Node>>,
    pub edges: FxHashMap<CondId, Edge>,
}

impl<'a> Reachable<'a> {
    pub fn new(request: &'a Request) -> Self {
        let graph = &*request.graph;
        let taken = graph.enclosing(match request.region {
            Region::Whole => None,
            Region::Branch(branch) => Some(branch),
            Region::Node(node) => graph.node(node).branch,
        });
        let given = request
            .feeds
            .iter()
            .map(|feed| feed.id)
            .chain(request.known.iter().map(|known| known.0))
            .collect();
        let mut reachable = Reachable {
            graph,
            request,
            taken,
            given,
            failed: request.failures.iter().map(|(target, _)| *target).collect(),
            nodes: Default::default(),
            edges: Default::default(),
        };
        let mut uses: Vec<(Target, Option<Branch>)> = request.wanted().map(|target| (target, None)).collect();
        while let Some((target, user)) = uses.pop() {
            reachable.visit(target, user, &mut uses);
        }
        reachable
    }

    /// The control inputs of `node` that this plan must run. An enclosing plan has run the others.
    pub fn controls(&self, node: &Node) -> Vec<Target> {
        let ours = |id: &&NodeId| match self.request.region {
            _ if self.request.replays => false,
            Region::Whole => true,
            Region::Branch(planned) => self
                .graph
                .enclosing(self.graph.node(**id).branch)
                .iter()
                .any(|branch| branch.cond == planned.cond),
            Region::Node(_) => false,
        };
        node.controls
            .iter()
            .filter(|id| ours(id) || self.failed.contains(&Target::Node(**id)))
            .copied()
            .map(Target::Node)
            .collect()
    }

    /// Whether `node` only gives what it gave in an earlier run.
    pub fn is_replayed(&self, node: &Node) -> bool {
        self.request.replays && node.op.is_stateful()
    }

    /// What must be lowered before `node`, apart from the results of a branch.
    pub fn needs(&self, node: &Node) -> Vec<Target> {
        let inputs = node.inputs.iter().flatten().filter(|_| !self.is_replayed(node));
        self.controls(node).into_iter().chain(inputs.copied().map(Target::Tensor)).collect()
    }

    /// The most blocking ops and calls that the plan may have.
    pub fn blockers(&self) -> usize {
        self.nodes.values().filter(|node| node.op.blocks()).count()
            + self.edges.values().filter(|edge| edge.blocks).count()
    }

    /// Whether feeds stand in for `target`.
    pub fn is_given(&self, target: Target) -> bool {
        match target {
            Target::Tensor(id) => self.given.contains(&id),
            Target::Node(id) if self.request.done.contains(&id) => true,
            Target::Node(id) => {
                let outputs = self.graph.node(id).outputs.len();
                outputs > 0 && (0..outputs).all(|index| self.given.contains(&id.output(index)))
            }
        }
    }

    /// The choices around `branch` that are still open, outermost first.
    fn open(&self, branch: Option<Branch>) -> Vec<CondId> {
        let conds = self.graph.enclosing(branch).into_iter().map(|branch| branch.cond);
        conds.filter(|cond| !self.taken.iter().any(|taken| taken.cond == *cond)).collect()
    }

    fn visit(&mut self, target: Target, user: Option<Branch>, uses: &mut Vec<(Target, Option<Branch>)>) {
        let id = target.node();
        let (node, given) = (self.graph.node(id), self.is_given(target));
        let (from, to) = (self.open(node.branch.filter(|_| !given)), self.open(user));
        let common = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
        // A branch's own plan reads stored weights itself, so that no unpacked copy is kept for it.
        let reads_itself = !given && matches!(node.op, Op::Stored(_)) && from.len() == common;
        for &cond in &to[common..] {
            if !reads_itself {
                self.edge(cond, uses).imports.insert(target);
            }
        }
        for &cond in &from[common..] {
            self.edge(cond, uses).exports.insert(target);
        }
        if given || self.nodes.insert(id, node.clone()).is_some() {
            return;
        }
        uses.extend(self.needs(&node).into_iter().map(|input| (input, node.branch)));
        if node.op.blocks() && !self.is_replayed(&node) {
            from.iter().for_each(|&cond| self.edge(cond, uses).blocks = true);
        }
        if node.op.writes() {
            from.iter().for_each(|&cond| self.edge(cond, uses).writes = true);
        }
        if let Op::If(cond, results) = &node.op {
            self.edge(*cond, uses).nodes.insert(id);
            for when in [false, true] {
                let branch = Some(Branch { cond: *cond, when });
                uses.extend(
                    results[usize::from(when)].iter().map(|&result| (Target::Tensor(result), branch)),
                );
            }
        }
    }

    fn edge(&mut self, id: CondId, uses: &mut Vec<(Target, Option<Branch>)>) -> &mut Edge {
        self.edges.entry(id).or_insert_with(|| {
            let cond = self.graph.cond(id);
            uses.push((Target::Tensor(cond.predicate), cond.parent));
            Edge::default()
        })
    }
}

impl Request {
    pub fn wanted(&self) -> impl DoubleEndedIterator<Item = Target> {
        self.fetches.iter().copied().map(Target::Tensor).chain(self.targets.iter().copied().map(Target::Node))
    }
}
