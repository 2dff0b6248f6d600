//! Steps and runs that a coroutine waits for. `hilt._runtime.awaiting` decides which of them run together, and on what
//! thread.

use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hilt_core::{Cancel, Result, ensure, error, lock};
use hilt_runtime::{Context, Finished, Job, Member, Results, run_together};
use pyo3::prelude::*;

use crate::errors::{Outcome, guarded};
use crate::nests::Nesting;
use crate::{process, running};

/// The cost of about as long as it takes to hand work to a thread and be told of its end.
const HANDING_OVER: usize = 1 << 20;
/// The least time between two reports of progress.
const REPORT_INTERVAL: Duration = Duration::from_millis(40);

/// What a ticket's work is done for.
pub(crate) trait Owner: Send + Sync {
    /// The answer to its caller. A stream moves too.
    fn answer<'py>(&self, py: Python<'py>, results: Results) -> Outcome<Bound<'py, PyAny>>;

    /// Gives up any lock that it holds. It is called once.
    fn release(&self) {}
}

impl Owner for Nesting {
    fn answer<'py>(&self, py: Python<'py>, results: Results) -> Outcome<Bound<'py, PyAny>> {
        self.fill(py, results)
    }
}

enum State {
    Waiting,
    Running,
    Finished(Finished),
    /// Its results have been taken, or are not wanted.
    Over,
}

#[pyclass(frozen, module = "hilt._native")]
pub(crate) struct Ticket {
    context: Arc<Context>,
    job: Job,
    owner: Box<dyn Owner>,
    state: Mutex<State>,
    is_abandoned: AtomicBool,
    is_released: AtomicBool,
}

impl Ticket {
    pub fn new(context: Arc<Context>, job: Job, owner: impl Owner + 'static) -> Ticket {
        let (owner, state) = (Box::new(owner), Mutex::new(State::Waiting));
        Ticket { context, job, owner, state, is_abandoned: false.into(), is_released: false.into() }
    }

    /// Whether it is still wanted, and not yet begun.
    fn start(&self) -> bool {
        let state = &mut *lock(&self.state);
        let is_wanted = matches!(state, State::Waiting);
        if is_wanted {
            *state = State::Running;
        }
        is_wanted
    }

    /// Takes `finished` if it is running, and still wanted.
    fn end(&self, finished: impl FnOnce() -> Finished) {
        let state = &mut *lock(&self.state);
        if let State::Running = state {
            let finished = Some(finished()).filter(|_| !self.is_abandoned.load(Relaxed));
            *state = finished.map_or(State::Over, State::Finished);
        }
    }
}

#[pymethods]
impl Ticket {
    /// What is the same for all that can be batched with it. One that waits for a queue is of a kind of its own, as
    /// it may wait for what another is yet to put there. So is a loop with effects, which later ones would wait for.
    #[getter]
    fn kind(&self) -> usize {
        let callable = self.job.callable();
        let conduct = callable.conduct();
        match conduct.blocks || (conduct.changes && conduct.loops) {
            true => std::ptr::from_ref(self).addr(),
            false => Arc::as_ptr(callable).addr(),
        }
    }

    /// Whether it may change what other runs see, wait for a queue, and loop.
    #[getter]
    fn conduct(&self) -> (bool, bool, bool) {
        let conduct = self.job.callable().conduct();
        (conduct.changes, conduct.blocks, conduct.loops)
    }

    /// How many make a batch that gains nothing by more.
    #[getter]
    fn full_size(&self) -> Outcome<usize> {
        Ok(self.context.full_batch()?)
    }

    /// Whether no more work will be done for it.
    fn has_ended(&self) -> bool {
        matches!(*lock(&self.state), State::Finished(_) | State::Over)
    }

    /// Returns the fetches once it has ended, and moves its stream.
    fn result<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyAny>> {
        let State::Finished(finished) = std::mem::replace(&mut *lock(&self.state), State::Over) else {
            return Err(error!(Internal, "a run has ended without a result").into());
        };
        guarded(|| {
            let (results, receipt) = finished?;
            running::warn_of_fallbacks(py, &self.context)?;
            let answer = self.owner.answer(py, results)?;
            receipt.accept();
            Ok(answer)
        })
    }

    /// Stops its work, and drops any results.
    fn abandon(&self) {
        let state = &mut *lock(&self.state);
        self.is_abandoned.store(true, Relaxed);
        if !matches!(state, State::Running) {
            *state = State::Over;
        }
    }

    /// The same, and lets other calls change its stream.
    fn release(&self) {
        self.abandon();
        if !self.is_released.swap(true, Relaxed) {
            self.owner.release();
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.release();
    }
}

/// Does `tickets`, which are of one kind, as a batch.
fn run(tickets: &[&Ticket], report: &(dyn Fn() -> Result<()> + Sync)) {
    let tickets: Vec<&Ticket> = tickets.iter().copied().filter(|ticket| ticket.start()).collect();
    let Some(context) = tickets.first().map(|ticket| &ticket.context) else { return };
    let is_wanted = || {
        ensure!(
            !tickets.iter().all(|ticket| ticket.is_abandoned.load(Relaxed)),
            Cancelled,
            "the runs were abandoned"
        );
        report()
    };
    let own: Vec<Cancel> =
        tickets.iter().map(|ticket| context.cancel(None, Some(report)).until(&ticket.is_abandoned)).collect();
    let members: Vec<Member> = tickets.iter().map(|ticket| &ticket.job).zip(&own).collect();
    let outcome =
        run_together(context, &members, &context.cancel(None, Some(&is_wanted)), |index, finished| {
            tickets[index].end(|| finished);
            ControlFlow::Continue(())
        });
    if let Err(error) = outcome {
        tickets.iter().for_each(|ticket| ticket.end(|| Err(error.clone())));
    }
}

/// Does `tickets` now, and returns true, if that is known to be quicker than handing them to a thread.
#[pyfunction]
pub(crate) fn run_if_quick(tickets: Vec<Bound<'_, Ticket>>) -> Outcome<bool> {
    let tickets: Vec<&Ticket> = tickets.iter().map(Bound::get).collect();
    let spend = |left: usize, ticket: &&Ticket| left.checked_sub(ticket.job.cost()?.max(HANDING_OVER / 64));
    let is_quick = tickets.iter().all(|ticket| !ticket.context.has_gpu())
        && tickets.iter().try_fold(HANDING_OVER, spend).is_some();
    guarded(|| Ok(is_quick.then(|| run(&tickets, &|| Ok(()))).is_some()))
}

/// Does `tickets` without the GIL. While that takes long, it calls `report` now and then.
#[pyfunction]
pub(crate) fn run_tickets(py: Python<'_>, tickets: Vec<Bound<'_, Ticket>>, report: Py<PyAny>) -> Outcome<()> {
    let (tickets, last) = (Vec::from_iter(tickets.iter().map(Bound::get)), Mutex::new(Instant::now()));
    let report = || {
        if lock(&last).elapsed() < REPORT_INTERVAL {
            return Ok(());
        }
        *lock(&last) = Instant::now();
        let called = process::check_exit().and_then(|()| process::attach(|py| report.call0(py).map(drop)));
        called.map_err(|_| error!(Cancelled, "nothing waits for the run any more"))
    };
    guarded(|| {
        process::detach(py, || run(&tickets, &report));
        Ok(())
    })
}
