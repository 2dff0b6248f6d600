//! Many runs as one batch.
//!
//! Each run keeps its own frame, so that branches, loops and effects work as they do alone. `lockstep` takes the
//! frames on until each has reached a run of kernels, `stack` sorts those that have met at the same one into stacks,
//! and `regions` computes each stack.

mod lockstep;
mod regions;
mod stack;

use std::sync::Arc;

use hilt_core::{Cancel, Result, Tensors};
use hilt_graph::{Op, Target};
pub use lockstep::run_together;

use crate::execute::{Dequeued, Warm};
use crate::plan::Request;
use crate::{Callable, Feed, Results};

/// What the runs of a callable may do, whichever branches they take.
#[derive(Clone, Copy)]
pub struct Conduct {
    /// They change what other runs see.
    pub changes: bool,
    /// They wait for a queue.
    pub blocks: bool,
    /// They loop, perhaps for ever.
    pub loops: bool,
}

impl Conduct {
    pub(crate) fn of(request: &Request) -> Conduct {
        let is_fed = |target| request.feeds.iter().any(|input| Target::Tensor(input.id) == target);
        let nodes = request.graph.ancestors(request.wanted(), is_fed);
        let any = |has: fn(&Op) -> bool| nodes.iter().any(|&id| has(&request.graph.node(id).op));
        Conduct {
            changes: any(Op::changes),
            blocks: any(Op::blocks),
            loops: any(|op| matches!(op, Op::Loop(_))),
        }
    }
}

/// A run whose feeds have been checked, and that any thread may do.
pub struct Job {
    callable: Arc<Callable>,
    feeds: Tensors,
}

impl Job {
    /// Checks one value for each feed of `callable`, in order.
    #[inline]
    pub fn new(callable: Arc<Callable>, feeds: impl Iterator<Item = Feed>) -> Result<Job> {
        Ok(Job { feeds: callable.check_feeds(feeds)?, callable })
    }

    /// What it runs.
    pub fn callable(&self) -> &Arc<Callable> {
        &self.callable
    }

    /// See [`Run::is_quick`](crate::Run::is_quick).
    pub fn is_quick(&self) -> bool {
        Warm::find(&self.callable.plans, &self.feeds).is_some_and(|warm| warm.is_quick(&self.feeds))
    }

    /// Its [cost](hilt_core::schedule::Schedule::cost) alone, if it is one run of kernels that is bound already.
    pub fn cost(&self) -> Option<usize> {
        Warm::find(&self.callable.plans, &self.feeds)?.cost()
    }
}

/// A job in a batch, with what stops it alone.
pub type Member<'a> = (&'a Job, &'a Cancel<'a>);

/// The answers to a job's fetches, with what it has dequeued for them.
pub type Finished = Result<(Results, Receipt)>;

/// Unless this is [accepted](Receipt::accept), what a job has dequeued and not used goes back to its queues.
pub struct Receipt(Option<Box<Dequeued>>);

impl Receipt {
    /// Says that the job's results have been handed over.
    pub fn accept(mut self) {
        self.0 = None;
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0.iter().for_each(|dequeued| dequeued.put_back());
    }
}
