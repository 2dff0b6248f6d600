//! Lowering what cannot be one straight line: a choice on data, a loop, and a node that needs a rank or an
//! axis that depends on data. Each becomes a call, which is planned when it is reached.

use std::sync::Arc;

use hilt_core::{Device, Error, ErrorKind, Fact, Result};
use hilt_graph::trace::{Def, ValueId};
use hilt_graph::{Branch, CondId, Function, Graph, Loop, Node, NodeId, Op, Target, TensorId};
use rustc_hash::FxHashSet;

use super::lower::{Decision, Lowerer};
use super::reachable::Edge;
use super::{Call, Callee, Input, PlanCache, Region, Request};

impl Lowerer<'_> {
    /// What the graph says of tensor `id`, as far as this run's feeds leave that true.
    fn assume(&self, id: TensorId) -> Fact {
        let fact = self.graph().fact(id);
        Fact::new(fact.dtype, fact.dims.filter(|_| !self.request.reshaped))
    }

    /// [`Lowerer::assume`] for each output of node `id`.
    pub fn assumed(&self, id: NodeId) -> Vec<Fact> {
        (0..self.graph().node(id).outputs.len()).map(|index| self.assume(id.output(index))).collect()
    }

    /// A request for a `region` of this one that is given `imports`, and the operands that feed it.
    fn part(&self, region: Region, imports: impl IntoIterator<Item = TensorId>) -> (Request, Vec<ValueId>) {
        let Request { graph, device, reshaped, replays, folds_saved, done, .. } = self.request;
        let whole = Request { folds_saved: *folds_saved, ..Request::new(graph.clone(), *device) };
        let mut part =
            Request { region, reshaped: *reshaped, replays: *replays, done: done.clone(), ..whole };
        let mut operands = Vec::new();
        for id in imports {
            let value = self.out.trace.unrounded(self.values[&id]).unwrap_or(self.values[&id]);
            match self.out.trace.constant_value(value) {
                Some(value) => part.known.push((id, value)),
                None => {
                    let (fact, device) =
                        self.out.trace.with(value, |entry| (entry.fact.without_symbols(), entry.device));
                    part.feeds.push(Input { id, fact, device, overrides: false });
                    operands.push(value);
                }
            }
        }
        (part, operands)
    }

    fn call(&mut self, callee: Callee, operands: &[ValueId], results: Vec<Fact>) -> Vec<ValueId> {
        let values = self.out.trace.invoke(Def::Call(self.out.calls.len()), operands, &results);
        self.out.calls.push(Arc::new(Call { callee, results }));
        values
    }

    /// A call of a part of this graph, which gives its halves unrounded.
    fn call_part(&mut self, callee: Callee, operands: &[ValueId], results: Vec<Fact>) -> Vec<ValueId> {
        let wide = |fact: &Fact| Fact::new(fact.dtype.widened(), fact.dims.clone());
        let values = self.call(callee, operands, results.iter().map(wide).collect());
        let declared = |(value, fact): (ValueId, Fact)| self.out.trace.value(value).cast(fact.dtype).id();
        values.into_iter().zip(results).map(declared).collect()
    }

    pub fn call_node(&mut self, id: NodeId, node: &Node) -> Vec<ValueId> {
        let (part, operands) = self.part(Region::Node(id), node.inputs.iter().flatten().copied());
        let fetches = (0..node.outputs.len()).map(|index| id.output(index)).collect();
        let body =
            PlanCache::new(Request { fetches, unrounded: 0..node.outputs.len(), targets: vec![id], ..part });
        self.call_part(Callee::Node(body), &operands, self.assumed(id))
    }

    /// A constant that stays the same in every iteration is one in the body too, so weights are packed once.
    pub fn call_loop(
        &mut self,
        id: NodeId,
        repeated: &Loop,
        operands: &[ValueId],
        device: Device,
    ) -> Vec<ValueId> {
        let fixed = repeated.body.results.len()..operands.len() - usize::from(repeated.condition.is_none());
        let unrounded =
            |(index, &id)| self.out.trace.unrounded(id).filter(|_| fixed.contains(&index)).unwrap_or(id);
        let operands: Vec<ValueId> = operands.iter().enumerate().map(unrounded).collect();
        let constant = |index: usize| {
            fixed.contains(&index).then(|| self.out.trace.constant_value(operands[index])).flatten()
        };
        let plans = |function: &Function, folds: bool| {
            let (reshaped, folds_saved) = (self.request.reshaped, folds && self.request.folds_saved);
            let mut request = Request { reshaped, folds_saved, ..Request::of(function, device) };
            for (index, mut input) in std::mem::take(&mut request.feeds).into_iter().enumerate() {
                input.fact.dims.take_if(|_| request.reshaped);
                if fixed.contains(&index) {
                    input.fact.dtype = self.out.trace.value(operands[index]).dtype();
                }
                match constant(index) {
                    Some(value) => request.known.push((input.id, value)),
                    None => request.feeds.push(input),
                }
            }
            PlanCache::new(request)
        };
        let callee = Callee::Loop {
            condition: repeated.condition.as_ref().map(|condition| plans(condition, true)),
            body: plans(&repeated.body, true),
            recorded: plans(&repeated.body, false),
            is_stateful: repeated.functions().any(|function| function.is_stateful),
        };
        let fed: Vec<ValueId> = (0..operands.len())
            .filter(|&index| constant(index).is_none())
            .map(|index| operands[index])
            .collect();
        self.call(callee, &fed, self.assumed(id))
    }

    pub fn decide(&mut self, id: CondId) -> Result<Decision> {
        if let Some(decision) = self.decisions.get(&id) {
            return Ok(decision.clone());
        }
        let predicate = self.graph().cond(id).predicate;
        let Some(&value) = self.values.get(&predicate) else {
            return Ok(Decision::Needs(vec![Target::Tensor(predicate)]));
        };
        let edge = self.reachable.edges.get(&id).cloned().unwrap_or_default();
        let owner = edge.nodes.first().copied().unwrap_or(predicate.node);
        let condition = self.out.trace.value(value);
        let decision = match Graph::check_predicate(&condition.fact()).and_then(|()| condition.demand_one()) {
            Ok(holds) => Decision::Taken(holds != 0),
            Err(error) if error.kind() == ErrorKind::NotStatic => self.call_choice(id, &edge, owner)?,
            Err(error) => return Err(self.blame(&self.graph().node(owner), error, &[value])),
        };
        if !matches!(decision, Decision::Needs(_)) {
            self.decisions.insert(id, decision.clone());
        }
        Ok(decision)
    }

    /// `owner` is the node that errors name.
    fn call_choice(&mut self, id: CondId, edge: &Edge, owner: NodeId) -> Result<Decision> {
        let choosers: Vec<Arc<Node>> = edge.nodes.iter().map(|&id| self.graph().node(id)).collect();
        let controls: Vec<Target> = choosers.iter().flat_map(|node| self.reachable.controls(node)).collect();
        let (mut needs, mut failures) = (self.undone(controls.iter().copied()), Vec::new());
        for import in self.undone(edge.imports.targets()) {
            match self.certain_failure(import) {
                Some(error) => failures.push((import, error)),
                None => needs.push(import),
            }
        }
        if !needs.is_empty() {
            return Ok(Decision::Needs(needs));
        }

        self.out.saved.has_ended |= edge.blocks || edge.writes;
        let predicate = self.graph().cond(id).predicate;
        let earlier = edge.imports.targets().chain(controls).map(Target::node).chain([predicate.node]);
        let (_, wait_set) = self.enter_after(owner, &self.graph().node(owner), earlier, edge.blocks)?;
        edge.exports
            .targets()
            .map(Target::node)
            .chain(edge.nodes.iter().copied())
            .for_each(|node| self.wait_sets.assign(node, wait_set));

        let imports = edge.imports.tensors.iter().copied().filter(|id| self.values.contains_key(id));
        let (part, mut operands) = self.part(Region::Whole, imports);
        operands.insert(0, self.values[&predicate]);
        let body = |when: bool| {
            let chosen = choosers.iter().flat_map(|node| match &node.op {
                Op::If(_, results) => &results[usize::from(when)][..],
                _ => &[],
            });
            let fetches: Vec<TensorId> = chosen.chain(&edge.exports.tensors).copied().collect();
            PlanCache::new(Request {
                region: Region::Branch(Branch { cond: id, when }),
                failures: failures.clone(),
                unrounded: 0..fetches.len(),
                fetches,
                targets: edge.exports.nodes.iter().copied().collect(),
                ..part.clone()
            })
        };
        let exported = edge.exports.tensors.iter().map(|&id| self.assume(id));
        let facts = edge.nodes.iter().flat_map(|&id| self.assumed(id)).chain(exported).collect();
        let mut values =
            self.call_part(Callee::Choice([body(false), body(true)]), &operands, facts).into_iter();
        for (&id, node) in edge.nodes.iter().zip(&choosers) {
            self.define(id, values.by_ref().take(node.outputs.len()).collect());
        }
        self.values.extend(edge.exports.tensors.iter().copied().zip(values));
        self.ran.extend(&edge.exports.nodes);
        Ok(Decision::Called)
    }

    /// The missing feed or op that `target` depends on, if any. It must not fail a branch that does not use
    /// it.
    fn certain_failure(&mut self, target: Target) -> Option<Error> {
        let (mut stack, mut seen) = (vec![target], FxHashSet::default());
        while let Some(target) = stack.pop() {
            if self.is_done(target) || self.sound.contains(&target) || !seen.insert(target) {
                continue;
            }
            let node = self.graph().node(target.node());
            if let Some(error) = self.failure_of(target, &node) {
                return Some(error);
            }
            stack.extend(self.reachable.needs(&node));
        }
        self.sound.extend(seen);
        None
    }
}
