//! Running a graph one node at a time.
//!
//! Each node is planned alone and fed the handles of its inputs, so the session's own plans are never
//! touched. `route` knows what needs what, `history` what has happened to state, and `whole` runs many nodes
//! at once. `explain` lists a plan without running it.

mod explain;
mod history;
mod profile;
mod route;
mod whole;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use explain::{Explanation, Item};
use hilt_core::{Cancel, Fact, Result, Tensor, Tensors, ensure, error};
use hilt_graph::effect::{Action, VariableOp};
use hilt_graph::{Effect, Graph, Node, NodeId, Op, Target, TensorId};
use history::{Cause, History};
pub use profile::{Kernel, Profile};
use route::Route;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::execute::{Executor, Observer, Sandbox, Shared};
use crate::plan::{Input, PlanCache, Region, Request};
use crate::{Callable, Feed, Fetch, Fetched, Session, TensorHandle};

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
    /// For a half that was computed: the `float32` that later ops read, as in a plain run.
    unrounded: Option<TensorHandle>,
    /// Its value, if it is a constant or a size. A plan folds the small ones rather than send them to a GPU, and on the
    /// CPU it packs weights, and so rounds as a plain run does.
    known: Option<Tensor>,
    /// It is an override, or depends on one.
    tainted: bool,
}

impl Held {
    fn get(&self, unrounded: bool) -> &TensorHandle {
        self.unrounded.as_ref().filter(|_| unrounded).unwrap_or(&self.handle)
    }
}

impl From<TensorHandle> for Held {
    fn from(handle: TensorHandle) -> Held {
        Held { handle, unrounded: None, known: None, tainted: false }
    }
}

/// One run of a session, taken a node at a time. Dropping it frees every handle that it has made.
pub struct Stepper {
    session: Session,
    fetches: Vec<Fetch>,
    /// With this, no step changes the session's variables or seeded random ops.
    sandbox: Option<Sandbox>,
    /// The run that has been timed, with its plans.
    profiled: Option<(Callable, Tensors)>,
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
    /// Prepares the run of `fetches`, given `feeds`. Nothing runs yet. If it is `private`, it keeps its writes to
    /// variables and its seeded draws to itself.
    pub fn new(
        session: &Session,
        fetches: &[Fetch],
        feeds: Vec<(TensorId, Feed)>,
        private: bool,
    ) -> Result<Stepper> {
        let feeder = session.feeder(&feeds.iter().map(|(id, _)| *id).collect::<Vec<_>>())?;
        let held = feeds.into_iter().zip(&feeder.plans.request.feeds);
        let feeds: BTreeMap<TensorId, Held> = held
            .map(|((id, feed), input)| Ok((id, session.hold_feed(input, feed)?.into())))
            .collect::<Result<_>>()?;
        let route = Route::new(session.graph(), fetches, |id| feeds.contains_key(&id));
        Ok(Stepper {
            session: session.clone(),
            pending: route.wanted.clone(),
            fetches: fetches.to_vec(),
            sandbox: private.then(|| Sandbox::new(&session.context.state.draws)),
            profiled: None,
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

    fn is_given(&self, id: TensorId) -> bool {
        self.overrides.contains_key(&id) || self.feeds.contains_key(&id)
    }

    /// The handle of tensor `id`, if it has a value by now. An `unrounded` half may be a `float32`.
    pub fn peek(&self, id: TensorId, unrounded: bool) -> Option<TensorHandle> {
        self.held(id).map(|held| held.get(unrounded).clone())
    }

    /// Runs the next node that the fetches need. `None` once there is none.
    pub fn step(&mut self, cancel: &Cancel) -> Result<Option<NodeId>> {
        self.begin()?;
        let mut pending = std::mem::take(&mut self.pending);
        let stepped = self.run_next(&mut pending, cancel);
        self.pending = pending;
        stepped
    }

    /// Runs what `target` still needs, and returns its handle if it is a tensor.
    pub fn advance(&mut self, target: Target, cancel: &Cancel) -> Result<Option<TensorHandle>> {
        let handle = self.reach(target, cancel)?;
        self.lent.extend(handle.clone().map(|handle| (handle.about().id, handle)));
        Ok(handle)
    }

    /// The same, but returns what fetching `target` would.
    pub fn fetch(&mut self, target: Target, cancel: &Cancel) -> Result<Fetched> {
        let Some(handle) = self.reach(target, cancel)? else { return Ok(Fetched::Nothing) };
        self.session.context.hand_over(handle.tensor()?, cancel)
    }

    fn reach(&mut self, target: Target, cancel: &Cancel) -> Result<Option<TensorHandle>> {
        self.check_on_route(target)?;
        self.begin()?;
        // A variable that is only looked at is read anew each time.
        if !self.route.has(target) {
            self.ran.remove(&target.node());
        }
        let mut pending = vec![target];
        while self.run_next(&mut pending, cancel)?.is_some() {}
        let Target::Tensor(id) = target else { return Ok(None) };
        self.note_found(id);
        Ok(self.peek(id, false))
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
        let given = |id| self.is_given(id);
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
    fn run_next(&mut self, pending: &mut Vec<Target>, cancel: &Cancel) -> Result<Option<NodeId>> {
        while let Some(&target) = pending.last() {
            if self.is_done(target) {
                pending.pop();
                continue;
            }
            let needs = self.needs(target, cancel)?;
            if needs.is_empty() {
                cancel.check()?;
                self.run(target.node(), cancel)?;
                return Ok(Some(target.node()));
            }
            pending.extend(needs.into_iter().rev());
        }
        Ok(None)
    }

    /// The value of a predicate, if it has one yet.
    fn decision(&self, predicate: TensorId, cancel: &Cancel) -> Result<Option<bool>> {
        let Some(held) = self.held(predicate) else { return Ok(None) };
        let value = self.session.context.devices().to_host(&held.handle.tensor()?, cancel)?;
        Graph::check_predicate(&Fact::shaped(value.dtype(), value.shape()))?;
        Ok(Some(value.as_bytes() != Some(&[0])))
    }

    /// What must be reached before `target`, as far as that is known yet.
    fn needs(&self, target: Target, cancel: &Cancel) -> Result<Vec<Target>> {
        let (graph, node) = (self.graph(), self.graph().node(target.node()));
        for branch in graph.enclosing(node.branch) {
            let predicate = graph.cond(branch.cond).predicate;
            let Some(taken) = self.decision(predicate, cancel)? else {
                return Ok(vec![Target::Tensor(predicate)]);
            };
            ensure!(taken == branch.when, "{:?} is in a branch that was not taken", graph.name_of(target));
        }
        let controls = node.controls.iter().copied().map(Target::Node);
        let inputs = self.operands(target.node(), cancel)?.into_iter().map(Target::Tensor);
        Ok(controls.chain(inputs).filter(|&need| !self.is_done(need)).collect())
    }

    /// What node `id` reads. An `If` reads its predicate, and then the results of the branch that is taken.
    pub fn operands(&self, id: NodeId, cancel: &Cancel) -> Result<Vec<TensorId>> {
        let node = self.graph().node(id);
        let mut operands: Vec<TensorId> = node.inputs.iter().flatten().copied().collect();
        if let Op::If(_, results) = &node.op
            && let Some(taken) = self.decision(operands[0], cancel)?
        {
            operands.extend(&results[usize::from(taken)]);
        }
        Ok(operands)
    }

    fn held_operands(&self, id: NodeId, cancel: &Cancel) -> Result<Vec<(TensorId, Held)>> {
        let absent = |id| error!(FailedPrecondition, "{:?} has not been reached", self.graph().name(id));
        let held = |id| Ok((id, self.held(id).ok_or_else(|| absent(id))?.clone()));
        self.operands(id, cancel)?.into_iter().map(held).collect()
    }

    fn run(&mut self, id: NodeId, cancel: &Cancel) -> Result<()> {
        let (node, operands) = (self.graph().node(id), self.held_operands(id, cancel)?);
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
                if node.op.blocks() {
                    self.serve(id, &node, &operands, tainted, cancel)?;
                }
                let observer = self.history.observer(id, self.sandbox.as_ref(), tainted);
                let outputs = self.execute(id, &node, &operands, tainted, &observer, cancel);
                let observed = observer.observed.into_inner();
                self.history.record(Some(id), observed, tainted, outputs.is_ok());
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
        cancel: &Cancel,
    ) -> Result<Vec<Held>> {
        let (graph, context) = (self.graph(), &self.session.context);
        let device = context.device_or_own(node.device)?;
        let outputs: Vec<TensorId> = self.route.outputs(id, node).collect();
        let computes = matches!(node.op, Op::Rule(_)) && !operands.is_empty();
        let has_twin = |id: &TensorId| computes && graph.fact(*id).dtype.is_half();
        let fetches: Vec<TensorId> =
            outputs.iter().copied().chain(outputs.iter().copied().filter(has_twin)).collect();
        let mut request = Request {
            region: Region::Node(id),
            reshaped: true,
            unrounded: outputs.len()..fetches.len(),
            fetches,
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
            let about = held.get(true).about();
            let fact = Fact::shaped(about.dtype, &about.shape);
            request.feeds.push(Input {
                id,
                fact,
                device: about.device,
                overrides: variables.contains_key(&id),
            });
            feeds.push(held.get(true).tensor()?);
        }
        let is_folded = feeds.is_empty() && matches!(node.op, Op::Rule(_) | Op::Stored(_));
        let executor = Executor::observed(context, cancel, observer);
        let mut results = executor.run(&PlanCache::new(request), &feeds)?;
        executor.commit()?;
        let dequeued = &observer.shared.dequeued;
        let store = |result: Tensor| {
            let origin = dequeued.origin(&result);
            let handle = context.state.store(result, node.name.clone(), device)?;
            dequeued.mark_as_it_is(&handle.tensor()?, origin);
            Ok::<_, hilt_core::Error>(handle)
        };
        let mut twins = results.drain(outputs.len()..).collect::<Tensors>().into_iter();
        let hold = |(result, id): (Tensor, &TensorId)| {
            let twin = if has_twin(id) { twins.next() } else { None };
            let is_size = device.is_gpu() && result.gpu().is_none();
            let is_small = result.layout().len() <= Tensor::SMALL && !result.dtype().is_object();
            let is_weights = is_folded && !device.is_gpu() && !result.dtype().is_object();
            let known = (is_weights || is_small && (is_folded || is_size))
                .then(|| twin.as_ref().unwrap_or(&result).clone());
            Ok(Held { handle: store(result)?, unrounded: twin.map(store).transpose()?, known, tainted })
        };
        results.into_iter().zip(&outputs).map(hold).collect()
    }

    fn hold(&self, id: TensorId, value: Feed) -> Result<Held> {
        let checked = self.session.feeder(&[id])?;
        Ok(self.session.hold_feed(&checked.plans.request.feeds[0], value)?.into())
    }

    /// What node `id`, which has run and is not stateful, would give with some operands `changed`, as
    /// [`Session::unrounded_feeder`] takes them. See [`Stepper::peek`] for `unrounded`.
    pub fn try_with(
        &self,
        id: NodeId,
        changed: Vec<(TensorId, Feed)>,
        unrounded: bool,
        cancel: &Cancel,
    ) -> Result<Vec<TensorHandle>> {
        let (node, mut operands) = (self.graph().node(id), self.held_operands(id, cancel)?);
        ensure!(!node.op.is_stateful() && !matches!(node.op, Op::If(..)), "{:?} cannot run again", node.name);
        for (id, value) in changed {
            let checked = self.session.unrounded_feeder(&[id])?;
            let mut held = Held::from(self.session.hold_feed(&checked.plans.request.feeds[0], value)?);
            // Other weights must be packed, and so rounded, as the node's own were.
            let is_weights = |(other, old): &(TensorId, Held)| {
                *other == id && old.known.as_ref().is_some_and(|value| value.layout().len() > Tensor::SMALL)
            };
            held.known = operands.iter().any(is_weights).then(|| held.handle.tensor()).transpose()?;
            operands.push((id, held));
        }
        let shared = Shared::default();
        let observer = Observer::new(std::iter::empty(), &shared, None, false);
        let outputs = self.execute(id, &node, &operands, false, &observer, cancel)?;
        Ok(outputs.iter().map(|held| held.get(unrounded).clone()).collect())
    }

    /// Makes later steps read `value` for tensor `id`, which has just been computed. Nothing is invalidated.
    pub fn replace(&mut self, id: TensorId, value: Feed) -> Result<()> {
        self.computed.insert(id, self.hold(id, value)?);
        Ok(())
    }

    /// Makes `value` stand for tensor `id`. What depends on that runs again when it is next needed.
    pub fn set_override(&mut self, id: TensorId, value: Feed) -> Result<()> {
        self.check_on_route(Target::Tensor(id))?;
        let held = Held { tainted: true, ..self.hold(id, value)? };
        self.invalidate(self.route.readers(self.graph(), id), false)?;
        self.overrides.insert(id, held);
        Ok(())
    }

    /// Undoes [`Stepper::set_override`].
    pub fn remove_override(&mut self, id: TensorId) -> Result<()> {
        ensure!(self.overrides.contains_key(&id), "{:?} is not overridden", self.graph().name(id));
        self.invalidate(self.route.readers(self.graph(), id), false)?;
        self.overrides.remove(&id);
        Ok(())
    }

    fn remove_overrides(&mut self) -> Result<()> {
        let readers = self.overrides.keys().flat_map(|&id| self.route.readers(self.graph(), id));
        self.invalidate(readers.collect(), false).map(|()| self.overrides.clear())
    }

    /// Gives each variable the value that it had before the first step, and forgets what saw another.
    pub fn restore_variables(&mut self) -> Result<()> {
        self.invalidate(Vec::new(), true)
    }

    /// Forgets that `nodes` have run, with `all_writes` every write too, and all that depends on them, also
    /// through a variable. If that would erase what another run has written, it is an error and nothing changes.
    fn invalidate(&mut self, mut nodes: Vec<NodeId>, all_writes: bool) -> Result<()> {
        let mut void = FxHashSet::default();
        let is_void =
            |void: &FxHashSet<NodeId>, cause: Cause| all_writes || cause.is_some_and(|id| void.contains(&id));
        loop {
            while let Some(id) = nodes.pop() {
                if self.ran.contains_key(&id) && void.insert(id) {
                    let outputs = (0..self.graph().node(id).outputs.len()).map(|index| id.output(index));
                    let readers =
                        outputs.filter(|&id| !self.is_given(id)).flat_map(|id| self.route.readers_alone(id));
                    nodes.extend(readers.chain(self.route.followers(id)));
                }
            }
            let affected = self.history.affected(|cause| is_void(&void, cause));
            nodes.extend(affected.filter(|id| self.ran.contains_key(id) && !void.contains(id)));
            if nodes.is_empty() {
                break;
            }
        }
        self.history.undo(|cause| is_void(&void, cause))?;
        for id in void {
            self.ran.remove(&id);
            (0..self.graph().node(id).outputs.len())
                .for_each(|index| _ = self.computed.remove(&id.output(index)));
        }
        self.pending = self.route.wanted.clone();
        Ok(())
    }

    /// Puts back each element that steps have dequeued and no effect has used, as a cancelled run does.
    pub fn cancel(self) {
        self.history.shared.dequeued.put_back();
    }
}
