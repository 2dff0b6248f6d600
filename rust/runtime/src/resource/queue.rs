//! First-in, first-out queues.
//!
//! An op that cannot finish at once joins a line, and only the first in each line may go on. It moves its
//! elements itself, and a dequeue moves all of them in one step, so one that gives up has taken nothing.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{self, Poll, Waker};

use hilt_core::{Fact, Result, Tensor, Tensors, ensure, error, process};
use hilt_graph::effect::QueueOp;
use hilt_handle::ResourceType;
use smallvec::SmallVec;

use super::{Ref, Resource};
use crate::lock;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    #[default]
    Open,
    /// Enqueues that were already waiting may finish.
    Closed,
    /// They may not.
    Cancelled,
    /// The session is closed.
    Ended,
}

struct Waiter {
    ticket: u64,
    /// The elements that it has yet to add, or wants to take.
    count: usize,
    /// From a closed queue it takes fewer, rather than fail.
    settles: bool,
    waker: Waker,
}

/// Its components, after its number among all that the queue has been given.
type Element = (u64, Tensors);

/// What a dequeue has taken.
pub(crate) struct Taken {
    queue: Ref<Queue>,
    elements: SmallVec<[Element; 1]>,
}

impl Taken {
    pub fn count(&self) -> usize {
        self.elements.len()
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        const RECORDS: usize = 512;
        self.elements
            .iter()
            .flat_map(|(_, components)| components)
            .map(|component| component.nbytes() + RECORDS)
            .sum()
    }

    /// Gives each element the place that it had, even in a queue that is full or closed by now.
    pub fn put_back(self) {
        let contents = &mut *self.queue.contents();
        for element in self.elements.into_iter().rev().filter(|_| contents.status != Status::Ended) {
            contents.elements.insert(contents.elements.partition_point(|other| other.0 < element.0), element);
        }
        contents.changed();
    }
}

#[derive(Default)]
struct Contents {
    elements: VecDeque<Element>,
    added: u64,
    status: Status,
    enqueuers: VecDeque<Waiter>,
    dequeuers: VecDeque<Waiter>,
    tickets: u64,
    /// The process that the waiters are threads of.
    generation: u64,
}

impl Contents {
    fn add(&mut self, elements: impl ExactSizeIterator<Item = Tensors>) {
        let first = self.added;
        self.added += elements.len() as u64;
        self.elements.extend((first..).zip(elements));
    }

    /// Lets the first of each line look again. Each that leaves does so in turn.
    fn changed(&self) {
        self.enqueuers
            .front()
            .into_iter()
            .chain(self.dequeuers.front())
            .for_each(|first| first.waker.wake_by_ref());
    }
}

pub(crate) struct Queue {
    capacity: usize,
    components: Vec<Fact>,
    contents: Mutex<Contents>,
}

impl Queue {
    pub fn new(capacity: usize, components: Vec<Fact>) -> Queue {
        Queue { capacity, components, contents: Mutex::default() }
    }

    /// The size once the waiters have moved what they can, so that it does not depend on when they wake.
    pub fn size(&self) -> usize {
        let Contents { elements, status, enqueuers, dequeuers, .. } = &*self.contents();
        let served = |available: usize| {
            dequeuers.iter().fold(available, |left, waiter| {
                let fails = *status != Status::Open && !waiter.settles && left < waiter.count;
                if fails { left } else { left.saturating_sub(waiter.count) }
            })
        };
        let coming = enqueuers.iter().filter(|_| *status < Status::Cancelled).map(|waiter| waiter.count);
        let all = coming.fold(elements.len(), usize::saturating_add);
        served(all).min(self.capacity.max(served(elements.len())))
    }

    /// A forked child has none of its parent's threads, so none of them stays in its lines.
    fn contents(&self) -> MutexGuard<'_, Contents> {
        let (mut contents, generation) = (lock(&self.contents), process::generation());
        if std::mem::replace(&mut contents.generation, generation) != generation {
            contents.enqueuers.clear();
            contents.dequeuers.clear();
        }
        contents
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.contents).status != Status::Open
    }

    fn raise_status(&self, status: Status) -> Status {
        let contents = &mut *lock(&self.contents);
        let before = contents.status;
        contents.status = before.max(status);
        contents.enqueuers.iter().chain(&contents.dequeuers).for_each(|waiter| waiter.waker.wake_by_ref());
        before
    }
}

impl Resource for Queue {
    fn resource_type() -> ResourceType {
        const { ResourceType::named("FIFOQueue") }
    }

    fn holds(&self) -> &[Fact] {
        &self.components
    }

    fn settings(&self) -> String {
        let components: Vec<String> = self.components.iter().map(Fact::to_string).collect();
        format!("capacity {} and elements of {}", self.capacity as isize, components.join(", "))
    }

    fn close(&self) {
        self.raise_status(Status::Ended);
        let _freed_outside_the_lock = std::mem::take(&mut lock(&self.contents).elements);
    }
}

impl Ref<Queue> {
    /// Refuses new elements, and with `cancel` those that are waiting too.
    pub fn shut(&self, cancel: bool) -> Result<()> {
        let before = self.raise_status(if cancel { Status::Cancelled } else { Status::Closed });
        ensure!(cancel || before == Status::Open, Cancelled, "{} is already closed", self.label());
        Ok(())
    }

    /// Adds one element, or with `many` one for each entry along the first axis.
    pub fn enqueue(self, components: Tensors, many: bool) -> Result<Turn> {
        let (expected, given) = (self.components.len(), components.len());
        ensure!(expected == given, "{} has {expected} components, but got {given}", self.label());
        let components: Tensors = components.into_iter().map(Tensor::into_owned).collect::<Result<_>>()?;
        let count = if many { components[0].shape().first().copied() } else { Some(1) };
        for (index, (tensor, fact)) in components.iter().zip(&self.components).enumerate() {
            let blame =
                |error: hilt_core::Error| error.about(format_args!("component {index} of {}", self.label()));
            if !many {
                fact.check(tensor).map_err(blame)?;
            } else if count.is_none() || tensor.shape().first().copied() != count {
                return Err(blame(error!(
                    InvalidArgument,
                    "the components need first axes of one size, but got {components:?}"
                )));
            } else if tensor.dtype() != fact.dtype || !fact.admits(&tensor.shape()[1..]) {
                return Err(blame(error!(InvalidArgument, "expected a batch of {fact}, but got {tensor:?}")));
            }
        }
        let work = Work::Enqueue { components, many, next: 0, numbers: 0..0, progress: None };
        Ok(Turn { queue: self, work, count: count.unwrap_or(0), ticket: None, on_completion: None })
    }

    /// Takes `count` elements, as `op` says.
    pub fn dequeue(self, op: QueueOp, count: i64) -> Result<Turn> {
        let shaped = op == QueueOp::Dequeue || self.components.iter().all(|fact| fact.shape().is_some());
        ensure!(shaped, "{} has no shapes, so its elements can be dequeued only one at a time", self.label());
        let count =
            usize::try_from(count).map_err(|_| error!(InvalidArgument, "cannot dequeue {count} elements"))?;
        Ok(Turn { queue: self, work: Work::Dequeue(op), count, ticket: None, on_completion: None })
    }
}

enum Work {
    Enqueue {
        components: Tensors,
        many: bool,
        /// The first row that it has yet to add.
        next: usize,
        /// Those of the elements that it has added.
        numbers: Range<u64>,
        progress: Option<Arc<AtomicUsize>>,
    },
    Dequeue(QueueOp),
}

/// An enqueue or a dequeue. Dropping it gives up its place in the line.
pub(crate) struct Turn {
    queue: Ref<Queue>,
    work: Work,
    count: usize,
    ticket: Option<u64>,
    /// See [`Turn::all_or_none`].
    on_completion: Option<Box<dyn FnOnce()>>,
}

impl Work {
    fn line<'a>(&self, contents: &'a mut Contents) -> &'a mut VecDeque<Waiter> {
        if let Work::Enqueue { .. } = self { &mut contents.enqueuers } else { &mut contents.dequeuers }
    }
}

impl Turn {
    /// Makes an enqueue go on from where the last with this counter gave up, and keep count there itself.
    pub fn resuming(mut self, counter: Arc<AtomicUsize>) -> Turn {
        if let Work::Enqueue { next, progress, .. } = &mut self.work {
            *next = counter.load(Relaxed).min(self.count);
            (self.count, *progress) = (self.count - *next, Some(counter));
        }
        self
    }

    /// Makes an enqueue of many leave no part of them if it is given up. It takes back those that it has added.
    /// If any is gone, it adds the others whatever the capacity, and calls `on_completion`.
    pub fn all_or_none(mut self, on_completion: impl FnOnce() + 'static) -> Turn {
        self.on_completion = Some(Box::new(on_completion));
        self
    }

    fn give_up_whole(&mut self, on_completion: Box<dyn FnOnce()>) {
        let Work::Enqueue { components, next, numbers, progress, .. } = &mut self.work else { return };
        let mut contents = lock(&self.queue.contents);
        if *next == 0 || self.count == 0 || contents.status == Status::Ended {
            return;
        }
        let is_own = |(number, _): &Element| numbers.contains(number);
        let is_intact = contents
            .elements
            .iter()
            .rev()
            .take_while(|element| element.0 >= numbers.start)
            .filter(|element| is_own(element))
            .count()
            == *next;
        if is_intact {
            contents.elements.retain(|element| !is_own(element));
        } else {
            contents.add(
                (*next..*next + self.count)
                    .map(|index| components.iter().map(|batch| batch.row(index)).collect()),
            );
        }
        progress
            .iter()
            .for_each(|added| added.store(if is_intact { 0 } else { *next + self.count }, Relaxed));
        contents.changed();
        drop(contents);
        if !is_intact {
            on_completion();
        }
    }

    /// Does what can be done now. `None` if it must wait.
    fn advance(
        queue: &Ref<Queue>,
        work: &mut Work,
        count: &mut usize,
        ticket: Option<u64>,
        contents: &mut Contents,
    ) -> Result<Option<(Tensors, Option<Taken>)>> {
        ensure!(contents.status != Status::Ended, Cancelled, "the session was closed during the run");
        let is_first = work.line(contents).front().is_none_or(|first| Some(first.ticket) == ticket);
        match work {
            Work::Enqueue { components, many, next, numbers, progress } => {
                let open = contents.status == Status::Open
                    || (contents.status == Status::Closed && ticket.is_some());
                ensure!(open || *count == 0, Cancelled, "{} is closed", queue.label());
                // A batch may be larger than the capacity, and gathers in the queue.
                let limit = queue.capacity.max(contents.dequeuers.front().map_or(0, |first| first.count));
                let moved =
                    if is_first { limit.saturating_sub(contents.elements.len()).min(*count) } else { 0 };
                contents
                    .elements
                    .try_reserve(moved)
                    .map_err(|_| error!(ResourceExhausted, "cannot hold {moved} more elements"))?;
                let elements = (*next..*next + moved).map(|index| match many {
                    true => components.iter().map(|batch| batch.row(index)).collect(),
                    false => std::mem::take(components),
                });
                if moved > 0 {
                    let first = if numbers.is_empty() { contents.added } else { numbers.start };
                    contents.add(elements);
                    *numbers = first..contents.added;
                }
                (*next, *count) = (*next + moved, *count - moved);
                progress.iter().for_each(|added| added.store(if *count == 0 { 0 } else { *next }, Relaxed));
                Ok((*count == 0).then(Default::default))
            }
            Work::Dequeue(op) => {
                let (held, wanted) = (contents.elements.len(), *count);
                let coming = contents.status == Status::Open
                    || (contents.status == Status::Closed && !contents.enqueuers.is_empty());
                if wanted > 0 && (!is_first || (held < wanted && coming)) {
                    return Ok(None);
                }
                let enough = held >= wanted || (*op == QueueOp::DequeueUpTo && held > 0);
                ensure!(
                    enough,
                    OutOfRange,
                    "{} is closed and has too few elements: {held} of {wanted}",
                    queue.label()
                );
                let taken = held.min(wanted);
                let stack = |(index, fact): (usize, &Fact)| match taken {
                    0 => Tensor::empty(fact.dtype, &[&[0], &fact.shape().unwrap_or_default()[..]].concat()),
                    _ => Tensor::stack(
                        &contents
                            .elements
                            .range(..taken)
                            .map(|element| element.1[index].clone())
                            .collect::<Vec<_>>(),
                    ),
                };
                let results = match op {
                    QueueOp::Dequeue => contents.elements[0].1.clone(),
                    _ => queue.components.iter().enumerate().map(stack).collect::<Result<_>>()?,
                };
                let elements = contents.elements.drain(..taken).collect();
                Ok(Some((results, Some(Taken { queue: queue.clone(), elements }))))
            }
        }
    }
}

impl Future for Turn {
    type Output = Result<(Tensors, Option<Taken>)>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Turn { queue, work, count, ticket, .. } = self.get_mut();
        let contents = &mut *queue.contents();
        let settles = matches!(work, Work::Dequeue(QueueOp::DequeueUpTo));
        let before = (*count, *ticket);
        let outcome = Turn::advance(queue, work, count, *ticket, contents).transpose();
        let next_ticket = contents.tickets;
        let line = work.line(contents);
        let place = ticket.and_then(|ticket| line.iter().position(|waiter| waiter.ticket == ticket));
        match (&outcome, place) {
            (Some(_), _) => {
                place.into_iter().for_each(|place| _ = line.remove(place));
                *ticket = None;
            }
            (None, Some(place)) => {
                line[place].count = *count;
                line[place].waker.clone_from(context.waker());
            }
            (None, None) => {
                line.push_back(Waiter {
                    ticket: next_ticket,
                    count: *count,
                    settles,
                    waker: context.waker().clone(),
                });
                (*ticket, contents.tickets) = (Some(next_ticket), next_ticket + 1);
            }
        }
        if outcome.is_some() || before != (*count, *ticket) {
            contents.changed();
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.on_completion.take().into_iter().for_each(|then| self.give_up_whole(then));
        if let Some(ticket) = self.ticket {
            let contents = &mut *lock(&self.queue.contents);
            self.work.line(contents).retain(|waiter| waiter.ticket != ticket);
            contents.changed();
        }
    }
}
