//! Work without the GIL that Ctrl-C can stop.

use std::sync::OnceLock;
use std::time::Duration;

use hilt_core::{Result, Watch, ensure, error};
use hilt_runtime::Session;
use pyo3::prelude::*;

use crate::errors::Outcome;

pub(crate) fn timeout(seconds: Option<f64>) -> Result<Option<Duration>> {
    ensure!(
        seconds.is_none_or(|seconds| seconds >= 0.0),
        "a timeout must be a number of seconds, and not negative"
    );
    Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
}

/// Work that is `quick` keeps the GIL: with another thread busy, getting it back would take milliseconds.
#[inline]
pub(crate) fn run<T: Send>(
    py: Python<'_>,
    session: &Session,
    quick: bool,
    timeout: Option<Duration>,
    work: impl FnOnce(&Watch) -> Result<T> + Send,
) -> Outcome<T> {
    if quick {
        return Ok(work(&session.watch(timeout, None))?);
    }
    let raised = OnceLock::new();
    let poll = || {
        Python::attach(|py| py.check_signals()).map_err(|signal| {
            _ = raised.set(signal);
            error!(Cancelled, "interrupted")
        })
    };
    let result = py.detach(|| work(&session.watch(timeout, Some(&poll))));
    raised.into_inner().map_or_else(|| Ok(result?), |signal| Err(signal.into()))
}
