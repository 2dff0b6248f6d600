//! Tracing the nodes that a request needs. Nodes are visited on demand, so a branch whose condition is known
//! or guessed is inlined, and the other is never looked at.

use std::sync::Arc;

use hilt_core::{DType, Device, Error, ErrorKind, Fact, Result, Tensor, UNKNOWN, Watch, ensure, error};
use hilt_graph::trace::{Def, ValueId};
use hilt_graph::{Branch, CondId, Graph, Node, NodeId, Op, Output, Target, TensorId, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use super::survey::Survey;
use super::{Call, Input, Region, Request, Signature};
use crate::session::Context;

pub(super) struct Lowered {
    pub trace: Trace,
    pub results: Vec<ValueId>,
    /// Values that must be computed even if nothing reads them.
    pub forced: Vec<ValueId>,
    pub calls: Vec<Call>,
    pub node_inputs: FxHashMap<NodeId, Vec<ValueId>>,
}

#[derive(Clone)]
enum Decision {
    Taken(bool),
    /// Left to a call, which has given values to all that is wanted of the choice.
    Called,
    /// Not before these are lowered.
    Needs(Vec<Target>),
}

struct Lowerer<'a> {
    context: &'a Context,
    request: &'a Request,
    survey: Survey<'a>,
    out: Lowered,
    values: FxHashMap<TensorId, ValueId>,
    outputs: FxHashMap<NodeId, Vec<ValueId>>,
    ran: FxHashSet<NodeId>,
    /// Known to depend on no missing feed or op.
    sound: FxHashSet<Target>,
    decisions: FxHashMap<CondId, Decision>,
    transfers: FxHashMap<(ValueId, Device), ValueId>,
}

/// With `guess`, conditions and axes may be taken from the shapes and small values of these `feeds`.
pub(super) fn lower(
    context: &Context,
    request: &Request,
    feeds: &[Tensor],
    guess: bool,
    watch: &Watch,
) -> Result<Lowered> {
    let survey = Survey::new(&context.graph, request);
    let trace = Trace::new(context.cpu.unpooled());
    trace.guess_from(guess.then_some(feeds));
    let mut values = FxHashMap::default();
    for (index, (input, feed)) in request.feeds.iter().zip(feeds).enumerate() {
        let dims = input.fact.dims.clone().unwrap_or_else(|| feed.shape().iter().map(|_| UNKNOWN).collect());
        trace.enter(input.id.node, input.device);
        values.insert(input.id, trace.push(Def::Feed(index), &[], Fact::new(input.fact.dtype, Some(dims))));
    }
    values.extend(request.known.iter().map(|(id, value)| (*id, trace.constant(value.clone()).id())));
    let mut lowerer = Lowerer {
        context,
        request,
        decisions: survey.taken.iter().map(|branch| (branch.cond, Decision::Taken(branch.when))).collect(),
        survey,
        out: Lowered {
            trace,
            results: Vec::new(),
            forced: Vec::new(),
            calls: Vec::new(),
            node_inputs: Default::default(),
        },
        values,
        outputs: Default::default(),
        ran: Default::default(),
        sound: Default::default(),
        transfers: Default::default(),
    };

    // An explicit stack, as a graph may be a very long chain.
    let mut stack: Vec<Target> = request.wanted().rev().collect();
    let mut waiting = FxHashSet::default();
    while let Some(&target) = stack.last() {
        watch.check()?;
        let needs = lowerer.advance(target)?;
        if needs.is_empty() {
            waiting.remove(&target);
            stack.pop();
        } else {
            waiting.insert(target);
            ensure!(!needs.iter().any(|need| waiting.contains(need)), "a branch depends on its own result");
            stack.extend(needs.into_iter().rev());
        }
    }
    let results = request.fetches.iter().map(|id| lowerer.values[id]).collect();
    Ok(Lowered { results, ..lowerer.out })
}

impl Lowerer<'_> {
    fn graph(&self) -> &Graph {
        &self.context.graph
    }

    fn is_done(&self, target: Target) -> bool {
        match target {
            Target::Tensor(id) => self.values.contains_key(&id),
            Target::Node(id) => self.ran.contains(&id) || self.survey.is_given(target),
        }
    }

    fn undone(&self, targets: impl IntoIterator<Item = Target>) -> Vec<Target> {
        targets.into_iter().filter(|&target| !self.is_done(target)).collect()
    }

    /// Lowers `target`, or returns what must be lowered first.
    fn advance(&mut self, target: Target) -> Result<Vec<Target>> {
        if self.is_done(target) {
            return Ok(Vec::new());
        }
        let id = target.node();
        let node = self.graph().node(id);
        for branch in self.graph().enclosing(node.branch) {
            match self.decide(branch.cond)? {
                Decision::Needs(needs) => return Ok(needs),
                Decision::Taken(when) if when == branch.when => {}
                Decision::Called if self.is_done(target) => return Ok(Vec::new()),
                _ => {
                    let name = if let Target::Tensor(id) = target {
                        self.graph().name(id)
                    } else {
                        node.name.clone()
                    };
                    return Err(self.blame(
                        &node,
                        error!(InvalidArgument, "{name:?} is in a branch that was not taken"),
                        &[],
                    ));
                }
            }
        }
        self.failure_of(target, &node).map_or(Ok(()), Err)?;
        let inputs = node.inputs.iter().flatten().copied().map(Target::Tensor);
        let needs = self.undone(self.survey.controls(&node).into_iter().chain(inputs));
        if !needs.is_empty() {
            return Ok(needs);
        }
        if let Op::If(cond, results) = &node.op {
            match self.decide(*cond)? {
                Decision::Needs(needs) => return Ok(needs),
                Decision::Called => {}
                Decision::Taken(when) => {
                    let results = &results[usize::from(when)];
                    let needs = self.undone(results.iter().copied().map(Target::Tensor));
                    if !needs.is_empty() {
                        return Ok(needs);
                    }
                    let device = self.enter(id, &node)?;
                    let values = results.iter().map(|&result| self.value_on(result, device)).collect();
                    self.define(id, values);
                }
            }
        }
        if !self.outputs.contains_key(&id) {
            self.lower_node(id, &node)?;
        }
        if let Target::Node(_) = target {
            self.ran.insert(id);
            self.out.forced.extend(&self.outputs[&id]);
        }
        Ok(Vec::new())
    }

    /// Why `target`, of `node`, cannot be computed whatever its inputs are.
    fn failure_of(&self, target: Target, node: &Node) -> Option<Error> {
        let inherited = self.request.failures.iter().find(|(failed, _)| *failed == target);
        match node.op {
            _ if inherited.is_some() => inherited.map(|(_, error)| error.clone()),
            Op::Missing(_) => {
                let missing = self.graph().missing_ops(self.survey.nodes.keys().copied());
                Some(error!(
                    Unimplemented,
                    "this run needs what Hilt does not support: {}",
                    missing.join("; ")
                ))
            }
            Op::Placeholder => {
                let Output { name, fact } = &node.outputs[0];
                Some(self.blame(
                    node,
                    error!(InvalidArgument, "a value must be fed for {name:?}, which is {fact}"),
                    &[],
                ))
            }
            _ => None,
        }
    }

    /// The missing feed or op that `target` depends on, if any. It must not fail a branch that does not use it.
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
            stack.extend(
                node.inputs.iter().flatten().copied().map(Target::Tensor).chain(self.survey.controls(&node)),
            );
        }
        self.sound.extend(seen);
        None
    }

    fn blame(&self, node: &Node, error: Error, inputs: &[ValueId]) -> Error {
        node.blame(error, inputs.iter().map(|&id| self.out.trace.value(id).fact()))
    }

    fn enter(&self, id: NodeId, node: &Node) -> Result<Device> {
        let device = self.context.device_of(node).map_err(|error| self.blame(node, error, &[]))?;
        self.out.trace.enter(id, device);
        Ok(device)
    }

    /// A fed output keeps its fed value.
    fn define(&mut self, id: NodeId, values: Vec<ValueId>) {
        for (index, &value) in values.iter().enumerate() {
            self.values.entry(id.output(index)).or_insert(value);
        }
        self.outputs.insert(id, values);
    }

    /// Constants are wherever they are needed, and strings and handles stay on the host.
    fn value_on(&mut self, id: TensorId, device: Device) -> ValueId {
        let (trace, value) = (&self.out.trace, self.values[&id]);
        if trace.with(value, |entry| {
            entry.device == device || entry.fact.value.is_some() || entry.fact.dtype.is_object()
        }) {
            return value;
        }
        *self
            .transfers
            .entry((value, device))
            .or_insert_with(|| trace.push(Def::Transfer, &[value], trace.value(value).fact()))
    }

    fn lower_node(&mut self, id: NodeId, node: &Arc<Node>) -> Result<()> {
        let device = self.enter(id, node)?;
        let inputs: Vec<_> =
            node.inputs.iter().map(|input| input.map(|input| self.value_on(input, device))).collect();
        let present: Vec<ValueId> = inputs.iter().flatten().copied().collect();
        let outputs = match &node.op {
            Op::Rule(rule) => rule.lower(&self.out.trace, &inputs),
            Op::Stored(read) => read().map(|value| vec![self.out.trace.constant(value).id()]),
            _ => Err(error!(Internal, "it has no rule")),
        };
        let outputs = match outputs {
            Err(error) if error.kind() == ErrorKind::NotStatic && self.request.region != Region::Node(id) => {
                let inputs = node.inputs.iter().flatten().copied();
                let fetches: Vec<TensorId> = (0..node.outputs.len()).map(|index| id.output(index)).collect();
                let facts = fetches.iter().map(|&output| self.graph().fact(output)).collect();
                let body =
                    Request { region: Region::Node(id), fetches, targets: vec![id], ..Request::default() };
                self.call(None, inputs, vec![body], facts)
            }
            outputs => outputs.map_err(|error| self.blame(node, error, &present))?,
        };
        self.out.node_inputs.insert(id, present);
        self.define(id, outputs);
        Ok(())
    }

    fn decide(&mut self, id: CondId) -> Result<Decision> {
        if let Some(decision) = self.decisions.get(&id) {
            return Ok(decision.clone());
        }
        let predicate = self.graph().cond(id).predicate;
        let Some(&value) = self.values.get(&predicate) else {
            return Ok(Decision::Needs(vec![Target::Tensor(predicate)]));
        };
        let edge = self.survey.edges.get(&id).cloned().unwrap_or_default();
        let owner = edge.node.unwrap_or(predicate.node);
        let node = self.graph().node(owner);
        self.enter(owner, &node)?;
        let condition = self.out.trace.value(value);
        let decision = match Graph::check_predicate(&condition.fact()).and_then(|()| condition.demand_one()) {
            Ok(holds) => Decision::Taken(holds != 0),
            Err(error) if error.kind() != ErrorKind::NotStatic => {
                return Err(self.blame(&node, error, &[value]));
            }
            Err(_) => {
                let controls = edge.node.map(|_| self.survey.controls(&node)).unwrap_or_default();
                let (mut needs, mut failures) = (self.undone(controls), Vec::new());
                for import in self.undone(edge.imports.targets()) {
                    match self.certain_failure(import) {
                        Some(error) => failures.push((import, error)),
                        None => needs.push(import),
                    }
                }
                if !needs.is_empty() {
                    return Ok(Decision::Needs(needs));
                }
                let results = match &node.op {
                    Op::If(_, results) if edge.node.is_some() => results.clone(),
                    _ => Default::default(),
                };
                let body = |when: bool| Request {
                    region: Region::Branch(Branch { cond: id, when }),
                    failures: failures.clone(),
                    fetches: results[usize::from(when)]
                        .iter()
                        .chain(&edge.exports.tensors)
                        .copied()
                        .collect(),
                    targets: edge.exports.nodes.iter().copied().collect(),
                    ..Request::default()
                };
                let outputs = (0..results[0].len()).map(|index| owner.output(index));
                let facts = outputs
                    .chain(edge.exports.tensors.iter().copied())
                    .map(|id| self.graph().fact(id))
                    .collect();
                let imports: Vec<TensorId> =
                    edge.imports.tensors.iter().copied().filter(|id| self.values.contains_key(id)).collect();
                let mut values =
                    self.call(Some(value), imports.into_iter(), vec![body(false), body(true)], facts);
                self.values
                    .extend(edge.exports.tensors.iter().copied().zip(values.split_off(results[0].len())));
                self.ran.extend(&edge.exports.nodes);
                if edge.node.is_some() {
                    self.define(owner, values);
                }
                Decision::Called
            }
        };
        self.decisions.insert(id, decision.clone());
        Ok(decision)
    }

    /// Records a call of one of `bodies`, which are given `imports`, and returns its results.
    fn call(
        &mut self,
        predicate: Option<ValueId>,
        imports: impl Iterator<Item = TensorId>,
        bodies: Vec<Request>,
        facts: Vec<Fact>,
    ) -> Vec<ValueId> {
        let trace = &self.out.trace;
        let (mut operands, mut feeds, mut known) = (Vec::from_iter(predicate), Vec::new(), Vec::new());
        for id in imports {
            match trace.with(self.values[&id], |entry| (entry.fact.clone(), entry.device)) {
                (Fact { value: Some(value), .. }, _) => known.push((id, value)),
                (fact, device) => {
                    feeds.push(Input { id, fact, device });
                    operands.push(self.values[&id]);
                }
            }
        }
        let reshaped = self.request.reshaped;
        let results: Vec<Fact> =
            facts.into_iter().map(|fact| Fact::new(fact.dtype, fact.dims.filter(|_| !reshaped))).collect();
        let call = trace.push(Def::Call(self.out.calls.len()), &operands, Fact::new(DType::Bool, None));
        let values = results
            .iter()
            .enumerate()
            .map(|(index, fact)| trace.push(Def::Returned(index), &[call], fact.clone()))
            .collect();
        let bodies = bodies.into_iter().map(|body| {
            Signature::new(Request { feeds: feeds.clone(), known: known.clone(), reshaped, ..body })
        });
        self.out.calls.push(Call { bodies: bodies.collect(), results });
        values
    }
}
