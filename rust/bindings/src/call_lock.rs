//! A lock for whole calls. Ctrl-C ends a wait for it, and a forked child does not inherit it.

use std::sync::{Condvar, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use hilt_core::process::generation;
use hilt_core::{ensure, lock};
use pyo3::prelude::*;

use crate::errors::Outcome;
use crate::process;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
struct State {
    /// With the [`generation`] of its process.
    holder: Option<(ThreadId, u64)>,
    /// Waking a thread is a system call, even if there is none.
    is_awaited: bool,
}

#[derive(Default)]
pub(crate) struct CallLock {
    state: Mutex<State>,
    ended: Condvar,
}

/// Holds the lock until it is dropped.
pub(crate) struct CallGuard<'a>(&'a CallLock);

impl CallLock {
    #[inline]
    pub fn acquire(&self, py: Python<'_>) -> Outcome<CallGuard<'_>> {
        let caller = (thread::current().id(), generation());
        loop {
            let mut state = lock(&self.state);
            let Some(holder) = state.holder.filter(|holder| holder.1 == caller.1) else {
                state.holder = Some(caller);
                return Ok(CallGuard(self));
            };
            drop(state);
            ensure!(
                holder != caller,
                FailedPrecondition,
                "a stream cannot be changed from within one of its own calls"
            );
            process::detach(py, || {
                let mut state = lock(&self.state);
                if state.holder.is_some() {
                    state.is_awaited = true;
                    drop(self.ended.wait_timeout(state, SIGNAL_INTERVAL));
                }
            });
            py.check_signals()?;
        }
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        if std::mem::take(&mut *lock(&self.0.state)).is_awaited {
            self.0.ended.notify_all();
        }
    }
}
