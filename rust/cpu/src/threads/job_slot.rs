//! Lending a job that lives on one thread's stack to others. `tests/job_slot.rs` checks this file with loom, so
//! it takes its atomics from the module around it.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use super::{AtomicBool, AtomicPtr, AtomicUsize};

pub struct JobSlot<T> {
    taken: AtomicBool,
    job: AtomicPtr<T>,
    /// Threads that may be reading `job`. Each is counted before it loads the pointer, and the lender clears
    /// the pointer before it waits for zero, so none sees a job that has ended.
    readers: AtomicUsize,
}

impl<T: Sync> JobSlot<T> {
    pub fn new() -> Self {
        JobSlot {
            taken: AtomicBool::new(false),
            job: AtomicPtr::new(null_mut()),
            readers: AtomicUsize::new(0),
        }
    }

    /// Shows `job` while `work` runs, and then calls `wait` until no thread reads it. Returns false, and does
    /// nothing, if another job is shown. `work` must not unwind.
    pub fn lend(&self, job: &T, work: impl FnOnce(), mut wait: impl FnMut()) -> bool {
        if self.taken.swap(true, SeqCst) {
            return false;
        }
        self.job.store(std::ptr::from_ref(job).cast_mut(), SeqCst);
        work();
        self.job.store(null_mut(), SeqCst);
        // As a write, it makes a reader that is counted later see the cleared pointer.
        if self.readers.fetch_add(0, SeqCst) != 0 {
            while self.readers.load(SeqCst) != 0 {
                wait();
            }
        }
        self.taken.store(false, SeqCst);
        true
    }

    /// Calls `read` with the job that is shown, if there is one.
    pub fn visit<R>(&self, read: impl FnOnce(Option<&T>) -> R) -> R {
        self.readers.fetch_add(1, SeqCst);
        // SAFETY: see `readers`.
        let result = read(unsafe { self.job.load(SeqCst).as_ref() });
        self.readers.fetch_sub(1, SeqCst);
        result
    }
}
