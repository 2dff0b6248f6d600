//! Where this thread's eager ops run. The Python layer owns the scopes, and mirrors the innermost here.

use std::cell::RefCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use hilt_core::{Device, Result};
use hilt_runtime::{Context, Invocation, Options, Value};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::errors::Outcome;
use crate::running;

/// A session's devices and resources.
#[pyclass(frozen, name = "Context", module = "hilt._native")]
pub(crate) struct PyContext(pub Arc<Context>);

#[pymethods]
impl PyContext {
    /// This thread's.
    #[staticmethod]
    fn current() -> Outcome<PyContext> {
        Ok(PyContext(Scope::current().context()?.clone()))
    }

    fn check_open(&self) -> Outcome<()> {
        Ok(self.0.check_open()?)
    }

    fn seed_unseeded(&self, seed: u64) {
        self.0.seed_unseeded(seed);
    }

    fn restart_random(&self) {
        self.0.restart_random();
    }
}

#[derive(Clone, Default)]
pub(crate) struct Scope {
    context: Option<Arc<Context>>,
    pub device: Option<Device>,
    /// A graph or a tape must see each op.
    observed: bool,
}

thread_local! {
    static SCOPE: RefCell<Scope> = RefCell::default();
}

static GRAPHS_BY_DEFAULT: AtomicBool = AtomicBool::new(false);

impl Scope {
    #[inline]
    pub fn current() -> Scope {
        SCOPE.with_borrow(Scope::clone)
    }

    /// Whether an operator may run without the Python layer.
    #[inline]
    pub fn is_direct(&self) -> bool {
        !self.observed && (self.context.is_some() || !GRAPHS_BY_DEFAULT.load(Relaxed))
    }

    #[inline]
    pub fn context(&self) -> Result<&Arc<Context>> {
        static DEFAULT: OnceLock<Result<Arc<Context>>> = OnceLock::new();
        match &self.context {
            Some(context) => Ok(context),
            None => DEFAULT.get_or_init(|| Context::new(Options::default())).as_ref().map_err(Clone::clone),
        }
    }

    /// Does the work of `call`, which was started in this scope.
    #[inline]
    pub fn finish(&self, py: Python<'_>, call: Invocation) -> Outcome<SmallVec<[Value; 1]>> {
        running::run(py, self.context()?, call.is_quick(), None, |cancel| call.finish(cancel))
    }
}

#[pyfunction]
pub(crate) fn set_scope(context: Option<&PyContext>, device: Option<&str>, observed: bool) -> Outcome<()> {
    let device = device.map(str::parse).transpose()?;
    drop(SCOPE.replace(Scope { context: context.map(|context| context.0.clone()), device, observed }));
    Ok(())
}

#[pyfunction]
pub(crate) fn build_graphs_by_default(enabled: bool) {
    GRAPHS_BY_DEFAULT.store(enabled, Relaxed);
}
