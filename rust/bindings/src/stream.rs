//! `hilt.Stream` and `hilt.Snapshot`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hilt_graph::TensorId;
use hilt_runtime::{Session, Snapshot, Stream};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyBytes, PyDict, PyType};

use crate::errors::{Outcome, guarded};
use crate::feeds::{self, FeedDict};
use crate::fetches::Nesting;
use crate::graph::GraphBase;
use crate::handle::PyHandle;
use crate::running;

struct Shared {
    session: Session,
    graph: GraphBase,
    nesting: Nesting,
}

/// A loop over a session's graph whose state stays behind handles. Make one with `Session.stream`.
///
/// A call that fails leaves the state as it was. Calls from several threads take turns.
#[pyclass(frozen, name = "Stream", module = "hilt")]
pub(crate) struct PyStream {
    shared: Arc<Shared>,
    stream: Mutex<Stream>,
}

impl PyStream {
    pub fn new(
        session: &Session,
        fetches: &Bound<'_, PyAny>,
        state: Option<&Bound<'_, PyAny>>,
        initial: Option<&Bound<'_, PyAny>>,
    ) -> Outcome<Self> {
        let graph = GraphBase(session.graph().clone());
        let (nesting, flat) = Nesting::read(&graph, fetches)?;
        let (state, initial) = (FeedDict::new(&graph, state)?, FeedDict::new(&graph, initial)?);
        let outputs =
            state.values.iter().map(|output| graph.tensor_id(output)).collect::<Outcome<Vec<_>>>()?;
        let pairs: Vec<(TensorId, TensorId)> = state.ids.into_iter().zip(outputs).collect();
        let values = feeds::convert_all(&*session.callable(&[], &initial.ids)?, &initial.values)?;
        let stream = Stream::new(session, &flat, &pairs, initial.ids.into_iter().zip(values).collect())?;
        Ok(PyStream {
            shared: Arc::new(Shared { session: session.clone(), graph, nesting }),
            stream: Mutex::new(stream),
        })
    }

    fn lock(&self, py: Python<'_>) -> MutexGuard<'_, Stream> {
        self.stream.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl PyStream {
    /// Runs one step, and returns the fetches.
    #[pyo3(signature = (feed_dict=None))]
    fn step<'py>(
        &self,
        py: Python<'py>,
        feed_dict: Option<&Bound<'py, PyAny>>,
    ) -> Outcome<Bound<'py, PyAny>> {
        guarded(|| {
            let Shared { session, graph, nesting } = &*self.shared;
            let given = FeedDict::new(graph, feed_dict)?;
            let callable = self.lock(py).callable(&given.ids)?;
            // Converting may run the user's code, which may use this stream.
            let values = feeds::convert_all(&callable, &given.values)?;
            let mut stream = self.lock(py);
            let step = stream.step(&callable, values.into_iter())?;
            nesting.fill(py, running::run(py, session, step.is_quick(), None, |watch| step.finish(watch))?)
        })
    }

    /// Runs one step for each entry along the first axis of the feeds, and returns the fetches stacked.
    fn scan<'py>(&self, py: Python<'py>, feed_dict: &Bound<'py, PyAny>) -> Outcome<Bound<'py, PyAny>> {
        guarded(|| {
            let Shared { session, graph, nesting } = &*self.shared;
            let given = FeedDict::new(graph, Some(feed_dict))?;
            let callable = self.lock(py).callable(&given.ids)?;
            let values = feeds::convert_all(&callable, &given.values)?;
            let stream = &mut *self.lock(py);
            nesting.fill(
                py,
                running::run(py, session, false, None, |watch| {
                    stream.scan(&callable, values.into_iter(), watch)
                })?,
            )
        })
    }

    /// Each state's input name, with a new `TensorHandle` to its value.
    #[getter]
    fn state<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyDict>> {
        let (state, dict) = (self.lock(py).state()?, PyDict::new(py));
        for (id, handle) in state {
            dict.set_item(&*self.shared.graph.0.name(id), PyHandle(handle))?;
        }
        Ok(dict)
    }

    /// Returns to the initial state.
    fn reset(&self, py: Python<'_>) -> Outcome<()> {
        Ok(self.lock(py).reset()?)
    }

    /// Returns the present state as a `Snapshot`. Nothing is copied.
    fn snapshot(&self, py: Python<'_>) -> Outcome<PySnapshot> {
        Ok(PySnapshot(self.lock(py).snapshot()?))
    }

    /// Takes the state from a snapshot of a stream whose states have the same names, in any session.
    fn restore(&self, py: Python<'_>, snapshot: &PySnapshot) -> Outcome<()> {
        Ok(self.lock(py).restore(&snapshot.0)?)
    }

    /// Returns an independent stream that starts from the present state. Nothing is copied.
    fn fork(&self, py: Python<'_>) -> Outcome<PyStream> {
        Ok(PyStream { shared: self.shared.clone(), stream: Mutex::new(self.lock(py).fork()?) })
    }
}

/// A stream's state at one moment. It never changes; pickled, it carries its values.
#[pyclass(frozen, name = "Snapshot", module = "hilt")]
pub(crate) struct PySnapshot(Snapshot);

#[pymethods]
impl PySnapshot {
    /// For `pickle`. Stored snapshots name this constructor, so it must stay.
    #[new]
    #[pyo3(signature = (stored, /))]
    fn new(stored: &[u8]) -> Outcome<Self> {
        Ok(PySnapshot(Snapshot::from_bytes(stored)?))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Outcome<(Bound<'py, PyType>, (Bound<'py, PyBytes>,))> {
        Ok((py.get_type::<Self>(), (PyBytes::new(py, &self.0.to_bytes()?),)))
    }

    fn __repr__(&self) -> String {
        let states: Vec<String> =
            self.0.values().iter().map(|(name, value)| format!("{name:?}: {value:?}")).collect();
        format!("<hilt.Snapshot {}>", states.join(", "))
    }
}
