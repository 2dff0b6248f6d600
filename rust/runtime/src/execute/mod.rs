//! Running plans on the calling thread.
//!
//! A `frame` is one plan's stages, in order. A stage that must wait for a queue, and a call that holds one,
//! is a future; the frame goes on with what does not depend on it. Only when nothing can go on does the
//! thread sleep.

mod blocked;
mod calls;
mod dequeued;
mod effects;
mod frame;
mod laps;
mod observer;
mod sandbox;
mod seat;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, Thread};

pub(crate) use dequeued::Dequeued;
pub(crate) use frame::{Frame, Warm};
use hilt_core::{Cancel, Result, Tensor, Tensors, ensure};
use hilt_graph::NodeId;
pub(crate) use laps::{Lap, Laps};
pub(crate) use observer::{Access, Observed, Observer, Patience, Place, Shared, Spent};
use rustc_hash::FxHashMap;
pub(crate) use sandbox::Sandbox;
pub(crate) use seat::{Meeting, Seat, own_bytes};

use crate::Context;
use crate::plan::PlanCache;
use crate::resource::{Ref, Variable};
use crate::state::RunStore;

/// What the stateful nodes of one run gave. A gradient computes the rest again, and takes these as they were.
#[derive(Default)]
pub struct Journal(FxHashMap<NodeId, Tensors>);

/// What a frame does with the results of its stateful nodes.
#[derive(Clone, Copy)]
pub(crate) enum Journaling<'a> {
    Off,
    Write(&'a RefCell<Journal>),
    Read(&'a Journal),
}

struct Unpark {
    thread: Thread,
    woken: AtomicBool,
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Relaxed);
        self.thread.unpark();
    }
}

/// What wakes this thread when a queue lets one of its runs go on.
pub(crate) struct Sleeper {
    unpark: Arc<Unpark>,
    pub waker: Waker,
}

impl Sleeper {
    pub fn new() -> Sleeper {
        let unpark = Arc::new(Unpark { thread: thread::current(), woken: true.into() });
        Sleeper { waker: Waker::from(unpark.clone()), unpark }
    }

    /// Whether it has been woken since it was last asked.
    pub fn take_wake(&self) -> bool {
        self.unpark.woken.swap(false, Relaxed)
    }
}

/// One run, with any plans that it calls.
pub(crate) struct Executor<'a> {
    pub context: &'a Context,
    pub cancel: &'a Cancel<'a>,
    store: RunStore<'a>,
    /// The values that were fed for variables.
    overrides: RefCell<Vec<(Ref<Variable>, Tensor)>>,
    dequeued: &'a Dequeued,
    /// The address of the stage after which nothing more is computed, if that is known.
    final_stage: Cell<usize>,
    /// How many loops it is running.
    loops: Cell<usize>,
    /// The cost since the last check, or the last move through a queue, after which it is better to finish.
    unchecked: Cell<usize>,
    observer: Option<&'a Observer<'a>>,
    seat: Option<&'a Seat>,
}

impl<'a> Executor<'a> {
    #[inline]
    fn new(context: &'a Context, cancel: &'a Cancel<'a>, dequeued: &'a Dequeued) -> Self {
        let (store, overrides) = (RunStore::new(&context.state), RefCell::default());
        Executor {
            context,
            cancel,
            store,
            overrides,
            dequeued,
            final_stage: Cell::new(0),
            loops: Cell::new(0),
            unchecked: Cell::new(0),
            observer: None,
            seat: None,
        }
    }

    /// Does `work` as one run. If that fails, what it has dequeued and not used is put back.
    #[inline]
    pub fn with<T>(
        context: &Context,
        cancel: &Cancel,
        work: impl FnOnce(&Executor) -> Result<T>,
    ) -> Result<T> {
        let dequeued = Dequeued::default();
        work(&Executor::new(context, cancel, &dequeued)).map_err(|error| dequeued.put_back_after(error))
    }

    /// What it dequeues is the observer's to put back.
    pub fn observed(context: &'a Context, cancel: &'a Cancel<'a>, observer: &'a Observer<'a>) -> Self {
        Executor { observer: Some(observer), ..Executor::new(context, cancel, &observer.shared.dequeued) }
    }

    /// One whole run for an `observer`, which may time it.
    pub fn run_observed(
        context: &Context,
        plans: &PlanCache,
        feeds: &[Tensor],
        observer: &Observer,
        cancel: &Cancel,
    ) -> Result<Tensors> {
        let lap = |value, bytes| observer.laps.iter().for_each(|laps| laps.end_kernel(value, bytes));
        let timing = cancel.timing(&lap);
        let executor =
            Executor::observed(context, if observer.laps.is_some() { &timing } else { cancel }, observer);
        let results = executor.run(plans, feeds)?;
        executor.commit().and(Ok(results))
    }

    /// A run in a batch, which has a `seat` unless it is the only one.
    pub fn seated(
        context: &'a Context,
        cancel: &'a Cancel<'a>,
        dequeued: &'a Dequeued,
        seat: Option<&'a Seat>,
    ) -> Self {
        Executor { seat, ..Executor::new(context, cancel, dequeued) }
    }

    /// The frame of such a run, unless it must first wait for its turn.
    pub fn open(&'a self, plans: &PlanCache, feeds: &'a [Tensor]) -> Result<Option<Frame<'a>>> {
        let frame = Frame::new(self, plans, feeds, None, Journaling::Off, None)?;
        Ok((!self.is_too_early(&frame)).then_some(frame))
    }

    /// Whether an earlier run of its batch may yet change a variable that `frame` has as a constant.
    fn is_too_early(&self, frame: &Frame) -> bool {
        frame.plan.has_folded() && self.seat.is_some_and(|seat| seat.wait_for_turn().is_pending())
    }

    fn sandbox(&self) -> Option<&Sandbox> {
        self.observer?.sandbox
    }

    /// The feeds are dense and satisfy the request. So are the results.
    pub fn run(&self, plans: &PlanCache, feeds: &[Tensor]) -> Result<Tensors> {
        self.complete(&mut Frame::new(self, plans, feeds, None, Journaling::Off, None)?)
    }

    /// The same for its only plan, which it then [commits](Executor::commit).
    #[inline]
    pub fn run_once(
        &self,
        plans: &PlanCache,
        feeds: &[Tensor],
        warm: Option<Warm>,
        journal: Journaling,
    ) -> Result<Tensors> {
        let mut frame = Frame::new(self, plans, feeds, warm, journal, None)?;
        self.final_stage.set(frame.plan.stages.last().map_or(0, |stage| std::ptr::from_ref(stage).addr()));
        let results = self.complete(&mut frame)?;
        drop(frame);
        self.commit().and(Ok(results))
    }

    #[inline]
    fn complete(&self, frame: &mut Frame) -> Result<Tensors> {
        match frame.poll(&mut task::Context::from_waker(Waker::noop())) {
            Poll::Ready(results) => results,
            Poll::Pending => self.wait_for(frame),
        }
    }

    fn wait_for(&self, frame: &mut Frame) -> Result<Tensors> {
        let sleeper = Sleeper::new();
        loop {
            if !sleeper.take_wake() && self.context.runs_alone.load(Relaxed) {
                return Err(frame.deadlock());
            }
            if let Poll::Ready(results) = frame.poll(&mut task::Context::from_waker(&sleeper.waker)) {
                return results;
            }
            ensure!(!self.observer.is_some_and(Observer::gives_up), Cancelled, "the run would have to wait");
            self.cancel.wait()?;
        }
    }

    /// Makes the handles that the run has made join the session.
    #[inline]
    pub fn commit(&self) -> Result<()> {
        self.store.commit()
    }

    #[inline]
    fn spend(&self, cost: usize) {
        self.unchecked.set(self.unchecked.get().saturating_add(cost));
    }

    #[inline]
    fn check_if_due(&self) -> Result<()> {
        if self.unchecked.get() < Cancel::CHECK_EVERY {
            return Ok(());
        }
        self.unchecked.set(0);
        self.cancel.check()
    }
}
