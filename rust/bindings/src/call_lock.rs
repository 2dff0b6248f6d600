//! A lock for whole calls. Ctrl-C ends a wait for it, and a forked child does not inherit it.

use std::sync::{Condvar, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use hilt_core::process::generation;
use hilt_core::{ensure, lock};
use pyo3::prelude::*;

use crate::errors::Outcome;
use crate::process;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    static THREAD: ThreadId = thread::current().id();
}

#[derive(Default)]
struct State {
    /// With the [`generation`] of its process.
    holder: Option<(ThreadId, u64)>,
    /// Waking a thread is a system call, even if there is none.
    is_awaited: bool,
    /// What tells the coroutines that wait for it.
    wakers: Vec<Py<PyAny>>,
}

#[derive(Default)]
pub(crate) struct CallLock {
    state: Mutex<State>,
    ended: Condvar,
}

/// Holds the lock until it is dropped.
pub(crate) struct CallGuard<'a>(&'a CallLock);

impl CallLock {
    /// Takes the lock for this thread, or gives its holder, whose release then calls `waker`.
    #[inline]
    fn take(&self, waker: Option<Py<PyAny>>) -> Result<(), ThreadId> {
        let (mut state, generation) = (lock(&self.state), generation());
        if let Some((holder, _)) = state.holder.filter(|holder| holder.1 == generation) {
            state.wakers.extend(waker);
            return Err(holder);
        }
        state.holder = Some((THREAD.with(|id| *id), generation));
        Ok(())
    }

    #[inline]
    pub fn try_acquire(&self, waker: Option<Py<PyAny>>) -> Option<CallGuard<'_>> {
        self.take(waker).ok().map(|()| CallGuard(self))
    }

    /// Takes the time that it waits off `timeout`.
    #[inline]
    pub fn acquire(&self, py: Python<'_>, timeout: &mut Option<Duration>) -> Outcome<CallGuard<'_>> {
        loop {
            let Err(holder) = self.take(None) else { return Ok(CallGuard(self)) };
            ensure!(
                holder != THREAD.with(|id| *id),
                FailedPrecondition,
                "a stream cannot be changed from within one of its own calls, or while this thread awaits its step"
            );
            ensure!(
                *timeout != Some(Duration::ZERO),
                DeadlineExceeded,
                "the call timed out behind another on its stream"
            );
            let (start, longest) =
                (Instant::now(), timeout.map_or(SIGNAL_INTERVAL, |left| left.min(SIGNAL_INTERVAL)));
            process::detach(py, || {
                let mut state = lock(&self.state);
                if state.holder.is_some() {
                    state.is_awaited = true;
                    drop(self.ended.wait_timeout(state, longest));
                }
            });
            *timeout = timeout.map(|left| left.saturating_sub(start.elapsed()));
            py.check_signals()?;
        }
    }

    /// Ends the call of a guard that was [kept](CallGuard::keep).
    #[inline]
    pub fn release(&self) {
        let State { is_awaited, wakers, .. } = std::mem::take(&mut *lock(&self.state));
        if is_awaited {
            self.ended.notify_all();
        }
        if !wakers.is_empty() && process::check_exit().is_ok() {
            Python::attach(|py| {
                wakers
                    .iter()
                    .filter_map(|waker| waker.call0(py).err())
                    .for_each(|error| error.write_unraisable(py, None))
            });
        }
    }
}

impl CallGuard<'_> {
    /// Leaves the lock held, for a call that outlives this one.
    pub fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for CallGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.release();
    }
}
