//! Taking many runs through their plans side by side.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{self, Poll};

use hilt_core::{Cancel, Result, Tensor, Tensors};

use super::regions::Allowance;
use super::{Finished, Job, Member, Receipt, stack};
use crate::Context;
use crate::execute::{Dequeued, Executor, Frame, Meeting, Seat, Sleeper};

/// The rounds for which a run waits for others to come out of their branches and loops.
const PATIENCE: usize = 256;
/// The bytes that the runs may hold between them while they wait for each other, and the least that each may.
const HELD_BYTES: usize = 256 << 20;
const LEAST_ALLOWANCE: usize = 1 << 20;

/// A run that has not ended.
struct Active<'a> {
    index: usize,
    job: &'a Job,
    executor: &'a Executor<'a>,
    seat: &'a Seat,
    dequeued: &'a Dequeued,
    frame: Option<Frame<'a>>,
    /// The kernels that it waits at, and for how many rounds it has.
    meeting: Option<(Meeting, usize)>,
    /// Nothing that is left of it touches the session's state.
    is_past_effects: bool,
}

/// Does the jobs of `members`, which are of `context`, as if one after the other. Each is given to `finished` with its
/// position as soon as it ends, until that breaks. `cancel` stops them all, and then that is the error.
///
/// A run with effects has them only once the runs before it have had all theirs.
pub fn run_together(
    context: &Context,
    members: &[Member],
    cancel: &Cancel,
    mut finished: impl FnMut(usize, Finished) -> ControlFlow<()>,
) -> Result<()> {
    let is_ordered = members.iter().any(|(job, _)| job.callable.conduct().changes);
    // Each round looks at every run, and runs that take turns may need a round each.
    let wave = if is_ordered { context.full_batch()? } else { members.len().max(1) };
    for (number, members) in members.chunks(wave).enumerate() {
        let mut finished = |index, outcome| finished(number * wave + index, outcome);
        if run_wave(context, members, is_ordered, cancel, &mut finished)?.is_break() {
            break;
        }
    }
    Ok(())
}

fn run_wave(
    context: &Context,
    members: &[Member],
    is_ordered: bool,
    cancel: &Cancel,
    finished: &mut impl FnMut(usize, Finished) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let allowance = (HELD_BYTES / members.len()).max(LEAST_ALLOWANCE);
    let places: Vec<(Seat, Dequeued)> =
        members.iter().map(|_| (Seat::new(allowance, is_ordered), Dequeued::default())).collect();
    let executors: Vec<Executor> = (members.iter().zip(&places))
        .map(|((_, cancel), (seat, dequeued))| {
            Executor::seated(context, cancel, dequeued, (members.len() > 1).then_some(seat))
        })
        .collect();
    let active = |(index, executor): (usize, _)| {
        let (job, (seat, dequeued)) = (members[index].0, &places[index]);
        Active { index, job, executor, seat, dequeued, frame: None, meeting: None, is_past_effects: false }
    };
    let outcome =
        go_on(context, executors.iter().enumerate().map(active).collect(), is_ordered, cancel, finished);
    places.iter().for_each(|(_, dequeued)| dequeued.put_back());
    outcome
}

fn go_on(
    context: &Context,
    mut runs: Vec<Active>,
    is_ordered: bool,
    cancel: &Cancel,
    finished: &mut impl FnMut(usize, Finished) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let sleeper = Sleeper::new();
    loop {
        let (mut has_turn, mut flow) = (true, ControlFlow::Continue(()));
        runs.retain_mut(|run| {
            if flow.is_break() {
                return true;
            }
            run.seat.give_turn(has_turn);
            let Poll::Ready(results) = run.poll(&mut task::Context::from_waker(&sleeper.waker)) else {
                has_turn = !is_ordered || (has_turn && run.is_past_effects());
                return true;
            };
            flow = finished(run.index, run.finish(results));
            false
        });
        if runs.is_empty() || flow.is_break() {
            return Ok(flow);
        }
        if !compute_kernels(context, &mut runs, cancel)? && !sleeper.take_wake() {
            match &runs[0].frame {
                Some(frame) if context.runs_alone.load(Relaxed) => return Err(frame.deadlock()),
                _ => cancel.wait()?,
            }
        }
    }
}

/// Computes the kernels at which runs have met. Returns whether any run was waiting for that.
fn compute_kernels(context: &Context, runs: &mut [Active], cancel: &Cancel) -> Result<bool> {
    // Those that are ahead in a plan wait for the others, so that all meet again after a branch or a loop.
    let mut due: Vec<&mut Active> = runs.iter_mut().filter(|run| run.meeting.is_some()).collect();
    due.sort_by_key(|run| run.frame.as_ref().map(Frame::position));
    let mut hindmost = None;
    due.retain_mut(|run| {
        let (position, Some((_, rounds))) = (run.frame.as_ref().map(Frame::position), &mut run.meeting)
        else {
            return false;
        };
        let plan = |position: Option<(usize, usize)>| position.map(|(plan, _)| plan);
        hindmost = if plan(hindmost) == plan(position) { hindmost } else { position };
        *rounds += 1;
        position == hindmost || *rounds > PATIENCE
    });
    let mut meetings: Vec<(&Active, Meeting)> =
        due.into_iter().filter_map(|run| run.meeting.take().map(|(meeting, _)| (&*run, meeting))).collect();
    meetings.sort_by_key(|(_, meeting)| std::ptr::from_ref(meeting.kernels()));
    for met in meetings.chunk_by(|a, b| std::ptr::eq(a.1.kernels(), b.1.kernels())) {
        let inputs: Vec<&[Tensor]> = met.iter().map(|(_, meeting)| &meeting.inputs[..]).collect();
        let (first, meeting) = &met[0];
        let gives_results = first.frame.as_ref().is_some_and(|frame| meeting.ends(&frame.plan));
        let allowance = Allowance { bytes: first.seat.allowance(), gives_results };
        let outputs = stack::compute(context, meeting.kernels(), &inputs, allowance, cancel)?;
        met.iter().zip(outputs).for_each(|((run, meeting), outputs)| run.seat.answer(meeting, outputs));
    }
    Ok(!meetings.is_empty())
}

impl Active<'_> {
    fn poll(&mut self, waker: &mut task::Context) -> Poll<Result<Tensors>> {
        self.executor.cancel.check_flags()?;
        if self.meeting.is_some() {
            return Poll::Pending;
        }
        let frame = match &mut self.frame {
            Some(frame) => frame,
            None => match self.executor.open(&self.job.callable.plans, &self.job.feeds)? {
                Some(frame) => self.frame.insert(frame),
                None => return Poll::Pending,
            },
        };
        let polled = frame.poll(waker);
        self.meeting = self.seat.take_meeting().map(|meeting| (meeting, 0));
        polled
    }

    fn is_past_effects(&mut self) -> bool {
        self.is_past_effects =
            self.is_past_effects || self.frame.as_ref().is_some_and(Frame::is_past_effects);
        self.is_past_effects
    }

    fn finish(&mut self, results: Result<Tensors>) -> Finished {
        self.frame = None;
        let (executor, callable) = (self.executor, &self.job.callable);
        let results = results
            .and_then(|tensors| executor.commit().and_then(|()| callable.deliver(tensors, executor.cancel)));
        let dequeued = self.dequeued.take();
        if self.seat.was_stacked() {
            executor.context.state.batched_steps.fetch_add(1, Relaxed);
        }
        match (results, dequeued) {
            (Ok(results), dequeued) => Ok((results, Receipt(dequeued))),
            (Err(error), Some(dequeued)) => Err(dequeued.put_back_after(error)),
            (Err(error), None) => Err(error),
        }
    }
}
