//! Work without the GIL that Ctrl-C can stop.

use std::sync::OnceLock;
use std::time::Duration;

use hilt_core::{Result, Watch, ensure, error};
use hilt_runtime::Context;
use pyo3::prelude::*;

use crate::errors::Outcome;

pub(crate) fn timeout(seconds: Option<f64>) -> Result<Option<Duration>> {
    ensure!(
        seconds.is_none_or(|seconds| seconds >= 0.0),
        "a timeout must be a number of seconds, and not negative"
    );
    Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
}

/// Work that is `quick` keeps the GIL unless it has to wait: with another thread busy, getting it back would
/// take milliseconds.
#[inline]
pub(crate) fn run<T: Send>(
    py: Python<'_>,
    context: &Context,
    quick: bool,
    timeout: Option<Duration>,
    work: impl FnOnce(&Watch) -> Result<T> + Send,
) -> Outcome<T> {
    let raised = OnceLock::new();
    let poll = || {
        Python::attach(|py| py.check_signals()).map_err(|signal| {
            _ = raised.set(signal);
            error!(Cancelled, "interrupted")
        })
    };
    let result = match quick {
        true => work(
            &context
                .watch(timeout, Some(&poll))
                .parking(&|time| py.detach(|| std::thread::park_timeout(time))),
        ),
        false => py.detach(|| work(&context.watch(timeout, Some(&poll)))),
    };
    result.map_err(|error| raised.into_inner().map_or(error.into(), Into::into))
}
