//! The interleavings of two threads that lend jobs and one that helps, by loom.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use loom::thread;

#[path = "../src/threads/board.rs"]
mod board;

/// Loom fails if the lender's last write is not ordered after every read.
struct Job(UnsafeCell<bool>);

// SAFETY: loom checks each access.
unsafe impl Sync for Job {}

#[test]
fn no_helper_reads_a_job_that_has_ended() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let board = Arc::new(board::Board::<Job>::new());
        let lend = |board: Arc<board::Board<Job>>| {
            // It is kept until the end, so that a late read is a reported race rather than a wild one.
            let job = Box::new(Job(UnsafeCell::new(true)));
            board.lend(&job, || (), thread::yield_now);
            // SAFETY: loom checks it.
            job.0.with_mut(|is_live| unsafe { *is_live = false });
            job
        };
        let (second, third) = (board.clone(), board.clone());
        // SAFETY: loom checks it.
        let help =
            move || second.visit(|job| assert!(job.is_none_or(|job| job.0.with(|own| unsafe { *own }))));
        let (helper, other) = (thread::spawn(help), thread::spawn(move || lend(third)));
        let _jobs = (lend(board), other.join().unwrap());
        helper.join().unwrap();
    });
}
