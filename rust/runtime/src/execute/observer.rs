//! Watching a run for the debugger: what it does to state, and where its time goes.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hilt_core::{LaunchError, Tensor, Tensors, ensure};
use hilt_graph::effect::{Action, QueueOp, Sequence, VariableOp};
use hilt_graph::trace::ValueId;
use hilt_graph::{Effect, NodeId};
use rustc_hash::FxHashMap;

use super::frame::Started;
use crate::plan::{Plan, Stage, Work};
use crate::resource::{Ref, Variable};

/// A node, with the address of its graph, which may be a loop's.
type Place = (usize, NodeId);

/// An effect that has happened and cannot be taken back, such as a dequeue or a random draw.
#[derive(Clone)]
pub(crate) struct Spent {
    place: Place,
    results: Tensors,
    pub sequence: Option<Sequence>,
    /// An override decided what it was given, or that it ran.
    pub tainted: bool,
}

/// One run's use of a variable.
pub(crate) struct Access {
    pub variable: Ref<Variable>,
    /// If it was written, the value that it had before, if any.
    pub before: Option<Option<Tensor>>,
}

#[derive(Default)]
pub(crate) struct Observer {
    /// What these effects gave earlier. They give that again, and do nothing.
    replays: RefCell<FxHashMap<Place, VecDeque<Spent>>>,
    /// The run's operands may come from an override.
    tainted: bool,
    pub spent: RefCell<Vec<Spent>>,
    pub accesses: RefCell<Vec<Access>>,
    pub laps: Option<Laps>,
}

impl Observer {
    pub fn new<'a>(earlier: impl Iterator<Item = &'a Spent>, tainted: bool) -> Observer {
        let mut observer = Observer { tainted, ..Observer::default() };
        earlier.for_each(|spent| {
            observer.replays.get_mut().entry(spent.place).or_default().push_back(spent.clone())
        });
        observer
    }

    pub(super) fn before(&self, op: VariableOp, variable: &Ref<Variable>) {
        use VariableOp::*;
        let mut accesses = self.accesses.borrow_mut();
        let known = accesses.iter().position(|access| access.variable.is(variable));
        let index = known.unwrap_or_else(|| {
            accesses.push(Access { variable: variable.clone(), before: None });
            accesses.len() - 1
        });
        if matches!(op, Assign | Add | Subtract) || (op == Initialize && !variable.is_initialized()) {
            accesses[index].before.get_or_insert_with(|| variable.read().ok());
        }
    }

    /// Starts `effect`, which is entry `id` of `plan`, unless it cannot be taken back and has happened.
    pub(super) fn once<'a>(
        &'a self,
        plan: &Plan,
        id: ValueId,
        effect: &Effect,
        start: impl FnOnce() -> Result<Started<'a>, LaunchError>,
    ) -> Result<Started<'a>, LaunchError> {
        use QueueOp::*;
        let (sequence, takes_data) = match &effect.action {
            Action::RandomKey(sequence) => (*sequence, false),
            Action::Queue(op) => (None, !matches!(op, Size | IsClosed)),
            Action::Open(_) => (None, false),
            Action::DeleteHandle => (None, true),
            // The handle may be deleted later in the same run.
            Action::ReadHandle if !self.tainted => (None, true),
            _ => return start(),
        };
        let (node, tainted) = (plan.outline.entry(id).node, self.tainted && takes_data);
        let place = (Arc::as_ptr(&plan.graph).addr(), node);
        if let Some(spent) = self.replays.borrow_mut().get_mut(&place).and_then(VecDeque::pop_front) {
            ensure!(
                spent.results.is_empty() || !(spent.tainted || tainted),
                FailedPrecondition,
                "node {:?} has taken from its queue, and cannot do so again for an override",
                plan.graph.node(node).name
            );
            return Ok(Started::Done(spent.results));
        }
        let record = move |results: &Tensors| {
            self.spent.borrow_mut().push(Spent { place, results: results.clone(), sequence, tainted });
        };
        Ok(match start()? {
            Started::Done(results) => {
                record(&results);
                Started::Done(results)
            }
            Started::Waiting(waiting) => {
                Started::Waiting(Box::pin(async move { waiting.await.inspect(record) }))
            }
        })
    }
}

/// One kernel or stage. It began when the one before it ended.
pub(crate) struct Lap {
    pub plan: Arc<Plan>,
    pub value: ValueId,
    pub bytes: usize,
    pub end: Duration,
}

pub(crate) struct Laps {
    start: Instant,
    /// The kernels of the stage that is running.
    kernels: Cell<Vec<(ValueId, usize, Duration)>>,
    pub all: RefCell<Vec<Lap>>,
}

impl Laps {
    pub fn start() -> Laps {
        Laps { start: Instant::now(), kernels: Cell::default(), all: RefCell::default() }
    }

    pub fn end_kernel(&self, value: ValueId, bytes: usize) {
        let mut kernels = self.kernels.take();
        kernels.push((value, bytes, self.start.elapsed()));
        self.kernels.set(kernels);
    }

    pub(super) fn end_stage(&self, plan: &Arc<Plan>, stage: &Stage, outputs: &[Tensor]) {
        match stage.work {
            Work::Kernels(_) => {}
            Work::Host(_) | Work::Transfer { .. } => self.end_kernel(stage.value, outputs[0].nbytes()),
            _ => self.end_kernel(stage.value, 0),
        }
        let lap = |(value, bytes, end)| Lap { plan: plan.clone(), value, bytes, end };
        self.all.borrow_mut().extend(self.kernels.take().into_iter().map(lap));
    }
}
