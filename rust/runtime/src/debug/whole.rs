//! The stepper's runs of many nodes at once, planned and fused as a plain run is.

use hilt_core::{Cancel, Result, Tensor, Tensors};
use hilt_graph::{Node, NodeId, Op, Target, TensorId};

use super::{Held, Profile, Stepper};
use crate::execute::{Executor, Laps, Observer, Patience, Place, Sandbox};
use crate::feed::Given;
use crate::{Callable, Fetch, Results, TensorHandle};

/// A callable, with a value for each of its feeds.
type Prepared = (Callable, Tensors);

impl Stepper {
    /// The run of `fetches`. If it `resumes`, overrides count, and what steps have done to state stands.
    fn prepare(&self, fetches: &[Fetch], resumes: bool) -> Result<Prepared> {
        let mut fed: Vec<(&TensorId, &Held)> = self.overrides.iter().filter(|_| resumes).collect();
        fed.extend(self.feeds.iter().filter(|(id, _)| !(resumes && self.overrides.contains_key(id))));
        let mut given: Vec<Given> = fed.iter().map(|(id, _)| Given::Fed(**id)).collect();
        let mut feeds: Tensors = fed.iter().map(|(_, held)| held.handle.tensor()).collect::<Result<_>>()?;
        for &id in self.route.order.iter().filter(|id| resumes && self.ran.contains_key(id)) {
            let node = self.graph().node(id);
            if node.op.is_stateful() {
                given.push(Given::Ran(id));
                for output in self.route.outputs(id, &node).filter(|&output| !self.is_given(output)) {
                    let handle = &self.computed[&output].handle;
                    given.push(Given::Computed(output, handle.about().dtype));
                    feeds.push(handle.tensor()?);
                }
            }
        }
        Ok((Callable::new(&self.session, fetches, &given)?, feeds))
    }

    fn run_observed(
        &self,
        (callable, feeds): &Prepared,
        observer: &Observer,
        cancel: &Cancel,
    ) -> Result<Tensors> {
        Executor::run_observed(&self.session.context, &callable.plans, feeds, observer, cancel)
    }

    /// What cannot be taken back gives what it gave.
    fn run_whole(&mut self, run: &Prepared, timed: bool, cancel: &Cancel) -> Result<(Tensors, Option<Laps>)> {
        let mut observer = self.history.observer_of(|id| !run.0.has_run(id), self.sandbox.as_ref(), false);
        observer.laps = timed.then(Laps::start);
        let results = self.run_observed(run, &observer, cancel);
        let Observer { laps, observed, .. } = observer;
        self.history.record(None, observed.into_inner(), false, results.is_ok());
        let results = results?;
        self.history.shared.dequeued = Default::default();
        Ok((results, laps))
    }

    /// Drops the overrides, and returns what a plain run would have. The stepper then starts afresh.
    pub fn finalize(&mut self, cancel: &Cancel) -> Result<Results> {
        self.history.check_untainted()?;
        // Steps that another run has built on stand, and the run goes on from them.
        let resumes = self.history.check_undo(|_| true).is_err();
        match resumes {
            true => self.remove_overrides()?,
            false => self.restore_variables()?,
        }
        let run = self.prepare(&self.fetches, resumes)?;
        let (results, _) = self.run_whole(&run, false, cancel)?;
        (self.overrides, self.computed, self.ran, self.found, self.history) = Default::default();
        self.pending = self.route.wanted.clone();
        run.0.deliver(results, cancel)
    }

    /// What a plain run gives for `tensors`, if it fetches those too. Its writes are then taken back, and steps
    /// find its other effects done.
    pub fn run_plainly(&mut self, tensors: &[TensorId], cancel: &Cancel) -> Result<Vec<TensorHandle>> {
        let before = self.sandbox.as_ref().map(Sandbox::pristine);
        let fetches: Vec<Fetch> =
            self.fetches.iter().copied().chain(tensors.iter().copied().map(Fetch::Hold)).collect();
        let run = self.prepare(&fetches, false)?;
        let observer = self.history.observer_of(|_| true, before.as_ref(), false);
        let results = self.run_observed(&run, &observer, cancel);
        let spent = observer.observed.into_inner().spent;
        self.history.record_ahead(spent);
        let mut results = results?;
        self.history.shared.dequeued = Default::default();
        let hold = |(result, &id): (Tensor, &TensorId)| {
            let (node, context) = (self.graph().node(id.node), &self.session.context);
            context.state.store(result, node.name.clone(), context.device_or_own(node.device)?)
        };
        results.drain(results.len() - tensors.len()..).zip(tensors).map(hold).collect()
    }

    /// Times one plain run, kernel by kernel. The next call takes it back first.
    pub fn profile(&mut self, cancel: &Cancel) -> Result<Profile> {
        self.restore_variables()?;
        let run = self.profiled.take().map_or_else(|| self.prepare(&self.fetches, false), Ok)?;
        let laps = self.run_whole(&run, true, cancel)?.1;
        self.profiled = Some(run);
        Ok(Profile::new(&laps.map(|laps| laps.all.into_inner()).unwrap_or_default()))
    }

    /// Node `id` may wait for a queue that only a later node serves. If so, this runs both together, as a plain
    /// run would, until `id` is done. Only their effects on queues stay, for their steps to find.
    pub(super) fn serve(
        &mut self,
        id: NodeId,
        node: &Node,
        operands: &[(TensorId, Held)],
        tainted: bool,
        cancel: &Cancel,
    ) -> Result<()> {
        if self.route.queue_users.iter().all(|user| *user == id || self.ran.contains_key(user)) {
            return Ok(());
        }
        let nested = || self.sandbox.as_ref().map(Sandbox::nested).unwrap_or_default();
        let (alone, together) = (nested(), nested());
        let observer = self.history.observer(id, Some(&alone), tainted);
        observer.patience.set(Patience::None);
        let tried = self.execute(id, node, operands, tainted, &observer, cancel);
        let observed = observer.observed.into_inner();
        self.history.record_ahead(observed.spent);
        if !observed.gave_up {
            return tried.map(drop);
        }

        let (graph, later) = (self.graph().clone(), self.route.descendants(self.graph(), id));
        let mut fetches = vec![Fetch::Run(id)];
        for &other in &self.route.order {
            let node = graph.node(other);
            let may_serve = self.route.queue_users.contains(&other) || matches!(node.op, Op::If(..));
            let mut is_due = may_serve && !later.contains(&other) && !self.is_done(Target::Node(other));
            for branch in graph.enclosing(node.branch) {
                is_due =
                    is_due && self.decision(graph.cond(branch.cond).predicate, cancel)? == Some(branch.when);
            }
            fetches.extend(is_due.then_some(Fetch::Run(other)));
        }
        let run = self.prepare(&fetches, true)?;
        let tainted = !self.overrides.is_empty();
        let observer = self.history.observer_of(|id| !run.0.has_run(id), Some(&together), tainted);
        observer.patience.set(Patience::Until(Place::new(&graph, id)));
        let results = self.run_observed(&run, &observer, cancel);
        let observed = observer.observed.into_inner();
        self.history.record_ahead(observed.spent);
        if observed.gave_up { Ok(()) } else { results.map(drop) }
    }
}
