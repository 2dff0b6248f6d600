//! `hilt.Stream` and `hilt.Snapshot`.

use std::sync::{Arc, Mutex};

use hilt_core::lock;
use hilt_graph::TensorId;
use hilt_runtime::{Session, Snapshot, Stream};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyType};

use crate::call_lock::CallLock;
use crate::errors::{Outcome, guarded};
use crate::feeds::{self, FeedDict};
use crate::fetches;
use crate::graph::GraphBase;
use crate::nests::Nesting;
use crate::running;
use crate::tensors::PyHandle;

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
    /// Held only for moments, and never while Python code runs.
    stream: Mutex<Stream>,
    /// Held for the whole of a call that changes the state.
    call_lock: CallLock,
}

impl PyStream {
    pub fn new(
        session: &Session,
        fetches: &Bound<'_, PyAny>,
        state: Option<&Bound<'_, PyAny>>,
        initial: Option<&Bound<'_, PyAny>>,
    ) -> Outcome<Self> {
        let graph = GraphBase(session.graph().clone());
        let (nesting, flat) = fetches::read(&graph, fetches)?;
        let (state, initial) = (FeedDict::new(&graph, state)?, FeedDict::new(&graph, initial)?);
        let outputs =
            state.values.iter().map(|output| graph.tensor_id(output)).collect::<Outcome<Vec<_>>>()?;
        let pairs: Vec<(TensorId, TensorId)> = state.ids.into_iter().zip(outputs).collect();
        let values = feeds::convert_all(&session.feeder(&initial.ids)?, &initial.values)?;
        let stream = Stream::new(session, &flat, &pairs, initial.ids.into_iter().zip(values).collect())?;
        Ok(PyStream::wrap(Arc::new(Shared { session: session.clone(), graph, nesting }), stream))
    }

    fn wrap(shared: Arc<Shared>, stream: Stream) -> Self {
        PyStream { shared, stream: Mutex::new(stream), call_lock: CallLock::default() }
    }

    /// Changes a fork of the stream, and keeps it if that succeeds. Meanwhile the old state can be read, by a
    /// signal handler too.
    fn change<T>(&self, py: Python<'_>, change: impl FnOnce(&mut Stream) -> Outcome<T>) -> Outcome<T> {
        let _held = self.call_lock.acquire(py)?;
        let mut next = lock(&self.stream).fork()?;
        let result = guarded(|| change(&mut next))?;
        std::mem::swap(&mut *lock(&self.stream), &mut next);
        Ok(result)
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
        let Shared { session, graph, nesting } = &*self.shared;
        let given = FeedDict::new(graph, feed_dict)?;
        self.change(py, |stream| {
            let callable = stream.callable(&given.ids)?;
            let feeds = feeds::convert_all(&callable, &given.values)?;
            let step = running::upload(py, session.context(), || stream.step(&callable, feeds.into_iter()))?;
            nesting.fill(
                py,
                running::run(py, session.context(), step.is_quick(), None, |cancel| step.finish(cancel))?,
            )
        })
    }

    /// Runs one step for each entry along the first axis of the feeds, and returns the fetches stacked.
    fn scan<'py>(&self, py: Python<'py>, feed_dict: &Bound<'py, PyAny>) -> Outcome<Bound<'py, PyAny>> {
        let Shared { session, graph, nesting } = &*self.shared;
        let given = FeedDict::new(graph, Some(feed_dict))?;
        self.change(py, |stream| {
            let callable = stream.callable(&given.ids)?;
            let values = feeds::convert_all(&callable, &given.values)?.into_iter();
            nesting.fill(
                py,
                running::run(py, session.context(), false, None, |cancel| {
                    stream.scan(&callable, values, cancel)
                })?,
            )
        })
    }

    /// Each state's input name, with a new `TensorHandle` to its value.
    #[getter]
    fn state<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyDict>> {
        let state = lock(&self.stream).state()?;
        let dict = PyDict::new(py);
        for (id, handle) in state {
            dict.set_item(&*self.shared.graph.0.name(id), PyHandle(handle))?;
        }
        Ok(dict)
    }

    /// Returns to the initial state.
    fn reset(&self, py: Python<'_>) -> Outcome<()> {
        self.change(py, |stream| Ok(stream.reset()?))
    }

    /// Returns the present state as a `Snapshot`. Nothing is copied.
    fn snapshot(&self) -> Outcome<PySnapshot> {
        Ok(PySnapshot(lock(&self.stream).snapshot()?))
    }

    /// Takes the state from a snapshot of a stream whose states have the same names, in any session.
    fn restore(&self, py: Python<'_>, snapshot: &PySnapshot) -> Outcome<()> {
        self.change(py, |stream| Ok(stream.restore(&snapshot.0)?))
    }

    /// Returns an independent stream that starts from the present state. Nothing is copied.
    fn fork(&self) -> Outcome<PyStream> {
        Ok(PyStream::wrap(self.shared.clone(), lock(&self.stream).fork()?))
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
