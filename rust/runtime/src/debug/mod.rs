//! Running a graph one node at a time.
//!
//! Each node is planned alone and fed the handles of its inputs, so the session's own plans are never
//! touched. `route` knows what needs what, `history` what has happened to state, and `profile` times a run.

mod history;
mod profile;
mod route;

use std::collections::BTreeMap;
use std::sync::Arc;

use hilt_core::{Fact, Result, Tensor, Tensors, Watch, ensure, error};
use hilt_graph::effect::{Action, VariableOp};
use hilt_graph::{Effect, Graph, Node, NodeId, Op, Target, TensorId};
use history::History;
pub use profile::{Kernel, Profile};
use route::Route;
use rustc_hash::FxHashMap;

use crate::execute::{Executor, Journaling, Laps, Observer};
use crate::feed::Given;
use crate::plan::{Input, Region, Request, Signature};
use crate::{Callable, Feed, Fetch, Fetched, Results, Session, TensorHandle};

/// Where a step found a tensor that it did not compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedKind {
    /// Among the run's feeds.
    Client,
    /// Behind a handle from an earlier step.
    Handle,
    /// Among the overrides.
    Override,
}

#[derive(Clone)]
struct Held {
    handle: TensorHandle,
    /// Its value, if it is a small constant or a size. A plan folds those, rather than send them to a GPU.
    known: Option<Tensor>,
    /// It is an override, or depends on one.
    tainted: bool,
}

impl From<TensorHandle> for Held {
    fn from(handle: TensorHandle) -> Held {
        Held { handle, known: None, tainted: false }
    }
}

/// One run of a session, taken a node at a time. Dropping it frees every handle that it has made.
pub struct Stepper {
    session: Session,
    whole: Callable,
    route: Route,
    feeds: BTreeMap<TensorId, Held>,
    overrides: BTreeMap<TensorId, Held>,
    computed: FxHashMap<TensorId, Held>,
    /// Each node that has run, with the number of the call that ran it.
    ran: FxHashMap<NodeId, u64>,
    calls: u64,
    /// What [`Stepper::step`] has yet to reach, last first.
    pending: Vec<Target>,
    history: History,
    found: BTreeMap<TensorId, FeedKind>,
    /// The handles that the caller has been given.
    lent: FxHashMap<u128, TensorHandle>,
}

impl Drop for Stepper {
    fn drop(&mut self) {
        self.lent.values().for_each(TensorHandle::delete);
    }
}

impl Stepper {
    /// Prepares the run of `fetches`, given `feeds`. Nothing runs yet.
    pub fn new(session: &Session, fetches: &[Fetch], feeds: Vec<(TensorId, Feed)>) -> Result<Stepper> {
        session.context.check_open()?;
        let given: Vec<Given> = feeds.iter().map(|(id, _)| Given::Fed(*id)).collect();
        let whole = Callable::new(session, fetches, &given)?;
        let held = feeds.into_iter().zip(&whole.signature.request.feeds);
        let feeds: BTreeMap<TensorId, Held> = held
            .map(|((id, feed), input)| Ok((id, session.hold_feed(input, feed)?.into())))
            .collect::<Result<_>>()?;
        let route = Route::new(session.graph(), fetches, |id| feeds.contains_key(&id));
        Ok(Stepper {
            session: session.clone(),
            pending: route.wanted.clone(),
            whole,
            route,
            feeds,
            overrides: BTreeMap::new(),
            computed: FxHashMap::default(),
            ran: FxHashMap::default(),
            calls: 0,
            history: History::default(),
            found: BTreeMap::new(),
            lent: FxHashMap::default(),
        })
    }

    fn graph(&self) -> &Arc<Graph> {
        self.session.graph()
    }

    /// Every node that the fetches may need, whichever branches are taken, each after its inputs.
    pub fn nodes(&self) -> &[NodeId] {
        &self.route.order
    }

    /// The tensors that have been computed and still hold, in the graph's order.
    pub fn computed(&self) -> Vec<TensorId> {
        let mut all: Vec<TensorId> = self.computed.keys().copied().collect();
        all.sort_unstable();
        all
    }

    /// What the last step read without computing it.
    pub fn found(&self) -> &BTreeMap<TensorId, FeedKind> {
        &self.found
    }

    /// The names of the variables that steps have changed.
    pub fn dirty_variables(&self) -> Vec<String> {
        self.history.dirty()
    }

    fn held(&self, id: TensorId) -> Option<&Held> {
        self.overrides.get(&id).or_else(|| self.feeds.get(&id)).or_else(|| self.computed.get(&id))
    }

    /// The handle of tensor `id`, if it has a value by now.
    pub fn peek(&self, id: TensorId) -> Option<TensorHandle> {
        self.held(id).map(|held| held.handle.clone())
    }

    /// Runs the next node that the fetches need. `None` once there is none.
    pub fn step(&mut self, watch: &Watch) -> Result<Option<NodeId>> {
        self.begin()?;
        let mut pending = std::mem::take(&mut self.pending);
        let stepped = self.run_next(&mut pending, watch);
        self.pending = pending;
        stepped
    }

    /// Runs what `target` still needs, and returns its handle if it is a tensor.
    pub fn advance(&mut self, target: Target, watch: &Watch) -> Result<Option<TensorHandle>> {
        let handle = self.reach(target, watch)?;
        self.lent.extend(handle.clone().map(|handle| (handle.about().id, handle)));
        Ok(handle)
    }

    /// The same, but returns what fetching `target` would.
    pub fn fetch(&mut self, target: Target, watch: &Watch) -> Result<Fetched> {
        let Some(handle) = self.reach(target, watch)? else { return Ok(Fetched::Nothing) };
        self.session.context.hand_over(handle.tensor()?, watch)
    }

    fn reach(&mut self, target: Target, watch: &Watch) -> Result<Option<TensorHandle>> {
        self.check_on_route(target)?;
        self.begin()?;
        // A variable that is only looked at is read anew each time.
        if !self.route.has(target) {
            self.ran.remove(&target.node());
        }
        let mut pending = vec![target];
        while self.run_next(&mut pending, watch)?.is_some() {}
        let Target::Tensor(id) = target else { return Ok(None) };
        self.note_found(id);
        Ok(self.peek(id))
    }

    fn begin(&mut self) -> Result<()> {
        self.calls += 1;
        self.found.clear();
        self.session.context.check_open()
    }

    fn check_on_route(&self, target: Target) -> Result<()> {
        let fed = matches!(target, Target::Tensor(id) if self.feeds.contains_key(&id));
        let node = self.graph().node(target.node());
        let is_used = |&handle: &TensorId| self.route.has(Target::Tensor(handle));
        let variable = node.op.is(VariableOp::Value) && node.inputs.iter().flatten().all(is_used);
        ensure!(
            fed || variable || self.route.has(target),
            "the fetches do not need {:?}",
            self.graph().name_of(target)
        );
        Ok(())
    }

    fn note_found(&mut self, id: TensorId) {
        let kind = match self.ran.get(&id.node) {
            _ if self.overrides.contains_key(&id) => FeedKind::Override,
            _ if self.feeds.contains_key(&id) => FeedKind::Client,
            Some(&call) if call < self.calls => FeedKind::Handle,
            _ => return,
        };
        self.found.insert(id, kind);
    }

    fn is_done(&self, target: Target) -> bool {
        let given = |id| self.overrides.contains_key(&id) || self.feeds.contains_key(&id);
        match target {
            Target::Tensor(id) => given(id) || self.ran.contains_key(&id.node),
            Target::Node(id) => {
                let outputs = self.graph().node(id).outputs.len();
                self.ran.contains_key(&id)
                    || (outputs > 0 && (0..outputs).all(|index| given(id.output(index))))
            }
        }
    }

    /// Runs one node on the way to the last of `pending`, and leaves there what is still to be reached.
    fn run_next(&mut self, pending: &mut Vec<Target>, watch: &Watch) -> Result<Option<NodeId>> {
        while let Some(&target) = pending.last() {
            if self.is_done(target) {
                pending.pop();
                continue;
            }
            let needs = self.needs(target, watch)?;
            if needs.is_empty() {
                watch.check()?;
                self.run(target.node(), watch)?;
                return Ok(Some(target.node()));
            }
            pending.extend(needs.into_iter().rev());
        }
        Ok(None)
    }

    /// The value of a predicate, if it has one yet.
    fn decision(&self, predicate: TensorId, watch: &Watch) -> Result<Option<bool>> {
        let Some(held) = self.held(predicate) else { return Ok(None) };
        let value = self.session.context.devices().inspect(&held.handle.tensor()?, watch)?;
        Graph::check_predicate(&Fact::shaped(value.dtype(), value.shape()))?;
        Ok(Some(value.as_bytes() != Some(&[0])))
    }

    /// What must be reached before `target`, as far as that is known yet.
    fn needs(&self, target: Target, watch: &Watch) -> Result<Vec<Target>> {
        let (graph, node) = (self.graph(), self.graph().node(target.node()));
        for branch in graph.enclosing(node.branch) {
            let predicate = graph.cond(branch.cond).predicate;
            let Some(taken) = self.decision(predicate, watch)? else {
                return Ok(vec![Target::Tensor(predicate)]);
            };
            ensure!(taken == branch.when, "{:?} is in a branch that was not taken", graph.name_of(target));
        }
        let controls = node.controls.iter().copied().map(Target::Node);
        let inputs = self.operands(target.node(), watch)?.into_iter().map(Target::Tensor);
        Ok(controls.chain(inputs).filter(|&need| !self.is_done(need)).collect())
    }

    /// What node `id` reads. An `If` reads its predicate, and then the results of the branch that is taken.
    pub fn operands(&self, id: NodeId, watch: &Watch) -> Result<Vec<TensorId>> {
        let node = self.graph().node(id);
        let mut operands: Vec<TensorId> = node.inputs.iter().flatten().copied().collect();
        if let Op::If(_, results) = &node.op
            && let Some(taken) = self.decision(operands[0], watch)?
        {
            operands.extend(&results[usize::from(taken)]);
        }
        Ok(operands)
    }

    fn held_operands(&self, id: NodeId, watch: &Watch) -> Result<Vec<(TensorId, Held)>> {
        let absent = |id| error!(FailedPrecondition, "{:?} has not been reached", self.graph().name(id));
        let held = |id| Ok((id, self.held(id).ok_or_else(|| absent(id))?.clone()));
        self.operands(id, watch)?.into_iter().map(held).collect()
    }

    fn run(&mut self, id: NodeId, watch: &Watch) -> Result<()> {
        let (node, operands) = (self.graph().node(id), self.held_operands(id, watch)?);
        operands.iter().for_each(|(operand, _)| self.note_found(*operand));
        let is_overridden = |&id: &TensorId| self.graph().node(id.node).op.is(VariableOp::Value);
        let predicates = self.graph().enclosing(node.branch).into_iter();
        let mut predicates =
            predicates.filter_map(|branch| self.held(self.graph().cond(branch.cond).predicate));
        let uses_variables =
            matches!(node.op, Op::Loop(_) | Op::Effect(Effect { action: Action::Variable(_), .. }));
        let tainted = operands.iter().any(|(_, held)| held.tainted)
            || predicates.any(|held| held.tainted)
            || (uses_variables && (self.history.is_tainted() || self.overrides.keys().any(is_overridden)));
        let outputs = match &node.op {
            Op::If(..) => operands[1..].iter().map(|(_, held)| Held { tainted, ..held.clone() }).collect(),
            Op::Missing(_) => return Err(self.graph().missing_error(self.route.order.iter().copied())),
            _ => {
                let observer = self.history.observer(Some(id), tainted);
                let outputs = self.execute(id, &node, &operands, tainted, &observer, watch);
                self.history.record(Some(id), observer, tainted, outputs.is_ok());
                outputs?
            }
        };
        self.computed.extend(outputs.into_iter().enumerate().map(|(index, held)| (id.output(index), held)));
        self.ran.insert(id, self.calls);
        Ok(())
    }

    fn execute(
        &self,
        id: NodeId,
        node: &Node,
        operands: &[(TensorId, Held)],
        tainted: bool,
        observer: &Observer,
        watch: &Watch,
    ) -> Result<Vec<Held>> {
        let (graph, context) = (self.graph(), &self.session.context);
        let device = context.device_or_own(node.device)?;
        let mut request = Request {
            region: Region::Node(id),
            reshaped: true,
            fetches: self.route.outputs(id, node).collect(),
            targets: vec![id],
            ..Request::new(graph.clone(), context.device)
        };
        // What is fed for a variable stands for it in every read.
        let stands_in = |(id, _): &(&TensorId, &Held)| graph.node(id.node).op.is(VariableOp::Value);
        let given = (!matches!(node.op, Op::Rule(_)))
            .then(|| self.feeds.iter().chain(&self.overrides).filter(stands_in));
        let variables: BTreeMap<&TensorId, &Held> = given.into_iter().flatten().collect();
        let all: BTreeMap<&TensorId, &Held> =
            operands.iter().map(|(id, held)| (id, held)).chain(variables.clone()).collect();
        let mut feeds = Tensors::new();
        for (&id, held) in all {
            if let Some(value) = &held.known {
                request.known.push((id, value.clone()));
                continue;
            }
            let about = held.handle.about();
            let fact = Fact::shaped(about.dtype, &about.shape);
            request.feeds.push(Input {
                id,
                fact,
                device: about.device,
                overrides: variables.contains_key(&id),
            });
            feeds.push(held.handle.tensor()?);
        }
        let is_folded = feeds.is_empty() && matches!(node.op, Op::Rule(_));
        let executor = Executor::new(context, watch).observed(observer);
        let results = executor.run(&Signature::new(request), &feeds, None, Journaling::Off)?;
        executor.commit()?;
        let hold = |result: Tensor| {
            let is_size = device.is_gpu() && result.gpu().is_none();
            let is_small = result.layout().len() <= Tensor::SMALL && !result.dtype().is_object();
            let known = (is_small && (is_folded || is_size)).then(|| result.clone());
            Ok(Held { handle: context.state.store(result, node.name.clone(), device)?, known, tainted })
        };
        results.into_iter().map(hold).collect()
    }

    fn hold(&self, id: TensorId, value: Feed) -> Result<Held> {
        let checked = self.session.feeder(&[id])?;
        Ok(self.session.hold_feed(&checked.signature.request.feeds[0], value)?.into())
    }

    /// What node `id`, which has run and is not stateful, would give with some operands `changed`.
    pub fn try_with(
        &self,
        id: NodeId,
        changed: Vec<(TensorId, Feed)>,
        watch: &Watch,
    ) -> Result<Vec<TensorHandle>> {
        let (node, mut operands) = (self.graph().node(id), self.held_operands(id, watch)?);
        ensure!(!node.op.is_stateful() && !matches!(node.op, Op::If(..)), "{:?} cannot run again", node.name);
        for (id, value) in changed {
            operands.push((id, self.hold(id, value)?));
        }
        let outputs = self.execute(id, &node, &operands, false, &Observer::default(), watch)?;
        Ok(outputs.into_iter().map(|held| held.handle).collect())
    }

    /// Makes later steps read `value` for tensor `id`, which has just been computed. Nothing is invalidated.
    pub fn replace(&mut self, id: TensorId, value: Feed) -> Result<()> {
        self.computed.insert(id, self.hold(id, value)?);
        Ok(())
    }

    /// Makes `value` stand for tensor `id`. What depends on that runs again when it is next needed.
    pub fn set_override(&mut self, id: TensorId, value: Feed) -> Result<()> {
        self.check_on_route(Target::Tensor(id))?;
        self.overrides.insert(id, Held { tainted: true, ..self.hold(id, value)? });
        self.invalidate(self.route.readers(self.graph(), id));
        Ok(())
    }

    /// Undoes [`Stepper::set_override`].
    pub fn remove_override(&mut self, id: TensorId) -> Result<()> {
        ensure!(self.overrides.remove(&id).is_some(), "{:?} is not overridden", self.graph().name(id));
        self.invalidate(self.route.readers(self.graph(), id));
        Ok(())
    }

    /// Gives each variable the value that it had before the first step, and forgets what saw another.
    pub fn restore_variables(&mut self) {
        let writers = self.history.undo(|_| true);
        self.invalidate(writers);
    }

    /// Forgets that `nodes` have run, and all that depends on them, also through a variable.
    fn invalidate(&mut self, mut nodes: Vec<NodeId>) {
        while !nodes.is_empty() {
            while let Some(id) = nodes.pop() {
                if self.ran.remove(&id).is_none() {
                    continue;
                }
                nodes.extend(self.route.followers(id));
                for output in (0..self.graph().node(id).outputs.len()).map(|index| id.output(index)) {
                    self.computed.remove(&output);
                    if self.held(output).is_none() {
                        nodes.extend(self.route.readers_alone(output));
                    }
                }
            }
            nodes = self.history.undo(|node| node.is_some_and(|node| !self.ran.contains_key(&node)));
        }
        self.pending = self.route.wanted.clone();
    }

    /// Leaves variables and seeded random ops as they were before the first step, and starts afresh.
    pub fn rewind(&mut self) {
        self.restore_variables();
        self.history.sequences().for_each(|sequence| self.session.context.state.undraw(sequence));
        self.start_afresh();
    }

    fn start_afresh(&mut self) {
        (self.overrides, self.computed, self.ran, self.found, self.history) = Default::default();
        self.pending = self.route.wanted.clone();
    }

    /// Runs the fetches as a whole, from the state before the first step. What cannot be taken back gives
    /// what it gave.
    fn run_whole(&mut self, timed: bool, watch: &Watch) -> Result<(Tensors, Option<Laps>)> {
        self.history.check_untainted(self.graph())?;
        self.restore_variables();
        let fed = self.whole.feeds().map(|(id, _)| self.feeds[&id].handle.tensor());
        let (feeds, mut observer) = (fed.collect::<Result<Tensors>>()?, self.history.observer(None, false));
        observer.laps = timed.then(Laps::start);
        let results = {
            let lap = |value, bytes| observer.laps.iter().for_each(|laps| laps.end_kernel(value, bytes));
            let timing = watch.timing(&lap);
            let executor =
                Executor::new(&self.session.context, if timed { &timing } else { watch }).observed(&observer);
            let results = executor.run(&self.whole.signature, &feeds, None, Journaling::Off);
            results.and_then(|results| executor.commit().and(Ok(results)))
        };
        let laps = observer.laps.take();
        self.history.record(None, observer, false, results.is_ok());
        Ok((results?, laps))
    }

    /// Drops the overrides, and returns what a plain run would have. The stepper then starts afresh.
    pub fn finalize(&mut self, watch: &Watch) -> Result<Results> {
        let (results, _) = self.run_whole(false, watch)?;
        self.start_afresh();
        self.whole.deliver(results, watch)
    }

    /// Times one plain run, kernel by kernel. The next call takes it back first.
    pub fn profile(&mut self, watch: &Watch) -> Result<Profile> {
        let laps = self.run_whole(true, watch)?.1;
        Ok(Profile::new(&laps.map(|laps| laps.all.into_inner()).unwrap_or_default()))
    }
}
