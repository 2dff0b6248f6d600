//! Forks and exits of a process in which other threads are at work.

use std::sync::OnceLock;
use std::thread::{self, ThreadId};

use hilt_core::process::{Working, set_working};
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

/// Does `work` without the GIL. A fork waits until it ends or calls [`attach`].
#[inline]
pub(crate) fn detach<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    // Starting under the GIL, which a forking thread holds, lets that thread see the count fall to zero.
    let working = Working::start();
    py.detach(|| {
        let _working = working;
        work()
    })
}

/// Does `work` with the GIL, from within work that may be [detached](detach).
pub(crate) fn attach<T>(work: impl FnOnce(Python<'_>) -> T) -> T {
    let was_working = set_working(false);
    Python::attach(|py| {
        let result = work(py);
        set_working(was_working);
        result
    })
}

/// The thread that is ending the interpreter.
static EXITING: OnceLock<ThreadId> = OnceLock::new();

/// From now on, a call from any other thread raises `SystemExit`.
#[pyfunction]
pub(crate) fn begin_exit() {
    EXITING.get_or_init(|| thread::current().id());
}

/// `SystemExit`, if another thread is ending the interpreter. It would kill this one by unwinding it, which
/// aborts the process if that happens in Python code that native code has called.
#[inline]
pub(crate) fn check_exit() -> PyResult<()> {
    match EXITING.get() {
        Some(&exiting) if exiting != thread::current().id() => Err(PySystemExit::new_err(())),
        _ => Ok(()),
    }
}

/// A module whose functions are about to be called.
pub(crate) fn module<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyModule>> {
    check_exit()?;
    py.import(name)
}
