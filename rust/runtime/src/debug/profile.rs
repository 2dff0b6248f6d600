//! A run's kernels, each with the user's nodes that were fused into it.

use std::sync::Arc;
use std::time::Duration;

use hilt_core::{Cancel, Device, Result};
use hilt_graph::Node;
use rustc_hash::FxHashMap;

use crate::execute::{Executor, Lap, Laps, Observer, Shared};
use crate::{Results, Run};

/// Work that runs as one piece.
pub struct Kernel {
    /// The nodes that it does the work of, or a part of it, in the graph's order.
    pub nodes: Vec<Arc<Node>>,
    /// Where it runs.
    pub device: Device,
}

/// Where one run's time went.
pub struct Profile {
    /// In the order in which each first ran.
    pub kernels: Vec<Kernel>,
    /// Each run of a kernel: its position in `kernels`, when it ended, and the bytes that it wrote. It began
    /// when the one before it ended.
    pub events: Vec<(usize, Duration, usize)>,
}

impl Profile {
    pub(super) fn new(laps: &[Lap]) -> Profile {
        let (mut firsts, mut numbers, mut events) = (Vec::new(), FxHashMap::default(), Vec::new());
        for lap in laps {
            let number = numbers.entry((Arc::as_ptr(&lap.plan), lap.value)).or_insert_with(|| {
                firsts.push(lap);
                firsts.len() - 1
            });
            events.push((*number, lap.end, lap.bytes));
        }
        let kernel = |Lap { plan, value, .. }: &Lap| Kernel {
            nodes: plan.nodes(*value, |other| numbers.contains_key(&(Arc::as_ptr(plan), other))),
            device: plan.outline.entry(plan.listing.origin(*value)).device,
        };
        Profile { kernels: firsts.into_iter().map(kernel).collect(), events }
    }
}

impl Run<'_> {
    /// [`Run::finish`], with the time of each kernel.
    pub fn finish_timed(self, cancel: &Cancel) -> Result<(Results, Profile)> {
        let shared = Shared::default();
        let mut observer = Observer::new(std::iter::empty(), &shared, None, false);
        observer.laps = Some(Laps::start());
        let results = Executor::run_observed(
            &self.callable.context,
            &self.callable.plans,
            &self.feeds,
            &observer,
            cancel,
        )
        .and_then(|tensors| self.callable.deliver(tensors, cancel));
        let laps = observer.laps.map(|laps| laps.all.into_inner()).unwrap_or_default();
        Ok((results.map_err(|error| shared.dequeued.put_back_after(error))?, Profile::new(&laps)))
    }
}
