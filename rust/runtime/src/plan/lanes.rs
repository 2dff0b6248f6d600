//! Which blocking ops each node must wait for.
//!
//! Work in different lanes is never fused or scheduled together. So while a dequeue waits, the executor can
//! run all that does not depend on it, such as the enqueue that it waits for.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use hilt_graph::NodeId;
use rustc_hash::FxHashMap;

/// A set of blocking ops. That of a blocking op includes itself.
pub(crate) type Lane = FixedBitSet;

pub(super) struct Lanes {
    /// The first is empty.
    pub all: Vec<Arc<Lane>>,
    numbers: FxHashMap<Arc<Lane>, usize>,
    of: FxHashMap<NodeId, usize>,
    blockers: usize,
}

impl Lanes {
    /// For a plan with at most this many blocking ops.
    pub fn new(most: usize) -> Lanes {
        let all = vec![Arc::new(Lane::with_capacity(most))];
        Lanes { all, numbers: FxHashMap::default(), of: FxHashMap::default(), blockers: 0 }
    }

    /// The lane of work that comes after `earlier`, and that itself `blocks` or not.
    pub fn after(&mut self, earlier: impl IntoIterator<Item = NodeId>, blocks: bool) -> usize {
        if self.blockers == 0 && !blocks {
            return 0;
        }
        let mut lane = Lane::clone(&self.all[0]);
        earlier
            .into_iter()
            .filter_map(|node| self.of.get(&node))
            .for_each(|&own| lane.union_with(&self.all[own]));
        if blocks {
            lane.insert(self.blockers);
            self.blockers += 1;
        }
        if lane.is_clear() {
            return 0;
        }
        *self.numbers.entry(Arc::new(lane)).or_insert_with_key(|lane| {
            self.all.push(lane.clone());
            self.all.len() - 1
        })
    }

    pub fn assign(&mut self, node: NodeId, lane: usize) {
        if lane > 0 {
            self.of.insert(node, lane);
        }
    }
}
