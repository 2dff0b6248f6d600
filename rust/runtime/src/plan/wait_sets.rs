//! Which blocking ops each node must wait for.
//!
//! Work in different wait sets is never fused or scheduled together. So while a dequeue waits, the executor can
//! run all that does not depend on it, such as the enqueue that it waits for.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use hilt_graph::NodeId;
use rustc_hash::FxHashMap;

/// A set of blocking ops. That of a blocking op includes itself.
pub(crate) type WaitSet = FixedBitSet;

pub(super) struct WaitSets {
    /// The first is empty.
    pub all: Vec<Arc<WaitSet>>,
    numbers: FxHashMap<Arc<WaitSet>, usize>,
    of: FxHashMap<NodeId, usize>,
    blockers: usize,
}

impl WaitSets {
    /// For a plan with at most this many blocking ops.
    pub fn new(most: usize) -> WaitSets {
        let all = vec![Arc::new(WaitSet::with_capacity(most))];
        WaitSets { all, numbers: FxHashMap::default(), of: FxHashMap::default(), blockers: 0 }
    }

    /// The wait set of work that comes after `earlier`, and that itself `blocks` or not.
    pub fn after(&mut self, earlier: impl IntoIterator<Item = NodeId>, blocks: bool) -> usize {
        if self.blockers == 0 && !blocks {
            return 0;
        }
        let mut wait_set = WaitSet::clone(&self.all[0]);
        earlier
            .into_iter()
            .filter_map(|node| self.of.get(&node))
            .for_each(|&earlier| wait_set.union_with(&self.all[earlier]));
        if blocks {
            wait_set.insert(self.blockers);
            self.blockers += 1;
        }
        if wait_set.is_clear() {
            return 0;
        }
        *self.numbers.entry(Arc::new(wait_set)).or_insert_with_key(|wait_set| {
            self.all.push(wait_set.clone());
            self.all.len() - 1
        })
    }

    pub fn assign(&mut self, node: NodeId, wait_set: usize) {
        if wait_set > 0 {
            self.of.insert(node, wait_set);
        }
    }
}
