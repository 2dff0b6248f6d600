//! The interleavings of two threads that lend jobs and one that helps, by loom.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use loom::thread;

#[path = "../src/threads/job_slot.rs"]
mod job_slot;

/// Loom fails if the lender's last write is not ordered after every read.
struct Job(UnsafeCell<bool>);

// SAFETY: loom checks each access.
unsafe impl Sync for Job {}

#[test]
fn no_helper_reads_a_job_that_has_ended() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let slot = Arc::new(job_slot::JobSlot::<Job>::new());
        let lend = |slot: Arc<job_slot::JobSlot<Job>>| {
            // It is kept until the end, so that a late read is a reported race rather than a wild one.
            let job = Box::new(Job(UnsafeCell::new(true)));
            slot.lend(&job, || (), thread::yield_now);
            // SAFETY: loom checks it.
            job.0.with_mut(|is_live| unsafe { *is_live = false });
            job
        };
        let (second, third) = (slot.clone(), slot.clone());
        // SAFETY: loom checks it.
        let help =
            move || second.visit(|job| assert!(job.is_none_or(|job| job.0.with(|live| unsafe { *live }))));
        let (helper, other) = (thread::spawn(help), thread::spawn(move || lend(third)));
        let _jobs = (lend(slot), other.join().unwrap());
        helper.join().unwrap();
    });
}
