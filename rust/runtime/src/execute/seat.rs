//! A run's place in a batch. Its frames stop at each run of kernels, so that those can be computed for many at once,
//! and at each effect until its turn has come.

use std::cell::Cell;
use std::sync::Arc;
use std::task::Poll;

use hilt_core::{Tensor, Tensors};

use crate::plan::{Kernels, Plan, Work};

/// A run's wish to have the kernels of one stage computed.
pub(crate) struct Meeting {
    plan: Arc<Plan>,
    stage: usize,
    pub inputs: Tensors,
}

impl Meeting {
    /// Whether these kernels are the last stage of `plan`.
    pub fn ends(&self, plan: &Arc<Plan>) -> bool {
        Arc::ptr_eq(&self.plan, plan) && self.stage + 1 == plan.stages.len()
    }

    pub fn kernels(&self) -> &Kernels {
        match &self.plan.stages[self.stage].work {
            Work::Kernels(kernels) => kernels,
            _ => unreachable!("runs meet only at kernels"),
        }
    }
}

/// The bytes that `tensors` alone keep alive.
pub(crate) fn own_bytes<'a>(tensors: impl Iterator<Item = &'a mut Tensor>) -> usize {
    tensors.map(|tensor| if tensor.is_sole_owner() { tensor.nbytes() } else { 0 }).sum()
}

#[derive(Default)]
pub(crate) struct Seat {
    /// The most bytes from one stage with which the run still waits for others.
    allowance: usize,
    /// Whether variables change during the batch, so that each run may hold a value of its own.
    has_writes: bool,
    /// It has passed its allowance, and goes on alone, so that not all the runs hold so much at once.
    is_heavy: Cell<bool>,
    has_turn: Cell<bool>,
    /// A frame has stopped for the batch, rather than for a queue, so the frames around it stop too.
    has_stopped: Cell<bool>,
    meeting: Cell<Option<Meeting>>,
    /// The address of some kernels, with their outputs unless the run is to compute those itself.
    answer: Cell<Option<(usize, Option<Tensors>)>>,
    was_stacked: Cell<bool>,
}

impl Seat {
    pub fn new(allowance: usize, has_writes: bool) -> Seat {
        Seat { allowance, has_writes, ..Seat::default() }
    }

    pub fn allowance(&self) -> usize {
        self.allowance
    }

    /// Notes what the run holds now that a stage has given these `outputs`.
    pub(super) fn weigh(&self, work: &Work, outputs: &mut Tensors) {
        let bytes = match work {
            Work::Effect(_) if self.has_writes => outputs.iter().map(Tensor::nbytes).sum(),
            _ => own_bytes(outputs.iter_mut()),
        };
        self.is_heavy.set(self.is_heavy.get() || bytes > self.allowance);
    }

    /// Says, before the run goes on, whether the runs before it have had all their effects.
    pub fn give_turn(&self, has_turn: bool) {
        self.has_turn.set(has_turn);
        self.has_stopped.set(false);
    }

    pub fn take_meeting(&self) -> Option<Meeting> {
        self.meeting.take()
    }

    pub fn answer(&self, meeting: &Meeting, outputs: Option<Tensors>) {
        self.was_stacked.set(self.was_stacked.get() || outputs.is_some());
        self.answer.set(Some((std::ptr::from_ref(meeting.kernels()).addr(), outputs)));
    }

    pub fn was_stacked(&self) -> bool {
        self.was_stacked.get()
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.has_stopped.get()
    }

    pub(super) fn wait_for_turn(&self) -> Poll<()> {
        self.has_stopped.set(!self.has_turn.get());
        if self.has_turn.get() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// The outputs of a stage, if the batch has computed them, once the run may go past it.
    #[inline]
    pub(super) fn reach(&self, plan: &Arc<Plan>, stage: usize, inputs: &[&Tensor]) -> Poll<Option<Tensors>> {
        let kernels = match &plan.stages[stage].work {
            Work::Kernels(kernels) => kernels,
            Work::Effect(effect) if effect.is_stateful() || effect.is_ordered() => {
                return self.wait_for_turn().map(|()| None);
            }
            _ => return Poll::Ready(None),
        };
        match self.answer.take() {
            Some((address, outputs)) if address == std::ptr::from_ref(kernels).addr() => Poll::Ready(outputs),
            // A queue has let an earlier stage go on meanwhile.
            Some(other) => {
                self.answer.set(Some(other));
                Poll::Ready(None)
            }
            None if self.is_heavy.get() || inputs.iter().any(|input| kernels.is_elsewhere(input)) => {
                Poll::Ready(None)
            }
            None => {
                let inputs = inputs.iter().copied().cloned().collect();
                self.meeting.set(Some(Meeting { plan: plan.clone(), stage, inputs }));
                self.has_stopped.set(true);
                Poll::Pending
            }
        }
    }
}
