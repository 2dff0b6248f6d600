//! A pool of memory for each thread. Between cores that share no cache, a lock or a buffer that changes hands costs as
//! much as a small kernel.

use std::sync::Arc;

use hilt_core::Pool;

use crate::threads;

/// What the workers' pools keep between them, and the least for one.
const WORKERS_LIMIT: usize = 64 << 20;
const LEAST_LIMIT: usize = 2 << 20;

/// One for the threads that start runs, and then one for each worker. There are none if memory is not to be kept.
#[derive(Clone, Default)]
pub(crate) struct Pools(Arc<[Arc<Pool>]>);

impl Pools {
    pub fn new(threads: usize) -> Pools {
        let worker = |_| Pool::with_limit((WORKERS_LIMIT / (threads - 1)).max(LEAST_LIMIT));
        Pools([Pool::default()].into_iter().chain((1..threads).map(worker)).map(Arc::new).collect())
    }

    /// This thread's.
    #[inline]
    pub fn own(&self) -> Option<&Arc<Pool>> {
        self.0.get(threads::number())
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.0.iter()
    }
}
