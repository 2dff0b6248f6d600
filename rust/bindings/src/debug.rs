//! The native half of `hilt.debug`.

use std::sync::Mutex;
use std::time::Duration;

use hilt_core::{Cancel, Result, error};
use hilt_graph::{NodeId, Target, TensorId};
use hilt_runtime::{Callable, Feed, FeedKind, Fetch, Kernel, Session, Stepper};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use smallvec::smallvec;

use crate::errors::{Outcome, guarded};
use crate::feeds::{self, FeedDict};
use crate::fetches;
use crate::graph::{NodeBase, Position, position};
use crate::nests::Nesting;
use crate::running;
use crate::session::SessionBase;
use crate::tensors::PyHandle;

/// Each kernel's nodes, by name and type, and its device; and each event's kernel, end in seconds and bytes.
pub(crate) type Timings = (Vec<(Vec<(String, String)>, String)>, Vec<(usize, f64, usize)>);

pub(crate) fn timings(profile: &hilt_runtime::Profile) -> Timings {
    let describe = |Kernel { nodes, device }: &Kernel| {
        (
            nodes.iter().map(|node| (node.name.to_string(), node.op_type.to_string())).collect(),
            device.short_name(),
        )
    };
    let events = profile.events.iter().map(|&(kernel, end, bytes)| (kernel, end.as_secs_f64(), bytes));
    (profile.kernels.iter().map(describe).collect(), events.collect())
}

#[pyclass(frozen, name = "Stepper", module = "hilt._native")]
pub(crate) struct PyStepper {
    session: Py<SessionBase>,
    nesting: Nesting,
    fetches: Vec<Fetch>,
    fed: Vec<TensorId>,
    /// `None` once it is closed.
    stepper: Mutex<Option<Stepper>>,
}

fn convert(session: &SessionBase, feed_dict: Option<&Bound<'_, PyAny>>) -> Outcome<Vec<(TensorId, Feed)>> {
    convert_for(Session::feeder, session, feed_dict)
}

fn convert_for(
    feeder: fn(&Session, &[TensorId]) -> Result<Callable>,
    session: &SessionBase,
    feed_dict: Option<&Bound<'_, PyAny>>,
) -> Outcome<Vec<(TensorId, Feed)>> {
    let given = FeedDict::new(&session.graph, feed_dict)?;
    let values = feeds::convert_all(&feeder(&session.session, &given.ids)?, &given.values)?;
    Ok(given.ids.into_iter().zip(values).collect())
}

fn open(stepper: &mut Option<Stepper>) -> Result<&mut Stepper> {
    stepper.as_mut().ok_or_else(|| error!(Closed, "the stepper is closed"))
}

impl PyStepper {
    fn locked<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        work: impl FnOnce(&mut Option<Stepper>, &Cancel) -> Result<T> + Send,
    ) -> Outcome<T> {
        let busy = |_| error!(FailedPrecondition, "the stepper is in use by another thread");
        let locked = |cancel: &Cancel| work(&mut *self.stepper.try_lock().map_err(busy)?, cancel);
        guarded(|| running::run(py, self.session.get().session.context(), false, timeout, locked))
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Stepper, &Cancel) -> Result<T> + Send,
    ) -> Outcome<T> {
        self.locked(py, None, |stepper, cancel| work(open(stepper)?, cancel))
    }

    fn tensor_id(&self, tensor: &Bound<'_, PyAny>) -> Outcome<TensorId> {
        self.session.get().graph.tensor_id(tensor)
    }
}

#[pymethods]
impl PyStepper {
    #[new]
    fn new(
        session: Py<SessionBase>,
        fetches: &Bound<'_, PyAny>,
        feed_dict: Option<&Bound<'_, PyAny>>,
        private: bool,
    ) -> Outcome<Self> {
        guarded(|| {
            let (py, runtime) = (fetches.py(), &session.get().session);
            let ((nesting, flat), feeds) =
                (fetches::read(&session.get().graph, fetches)?, convert(session.get(), feed_dict)?);
            let fed = feeds.iter().map(|(id, _)| *id).collect();
            let stepper =
                running::upload(py, runtime.context(), || Stepper::new(runtime, &flat, feeds, private))?;
            Ok(PyStepper {
                session,
                nesting,
                fetches: flat.to_vec(),
                fed,
                stepper: Mutex::new(Some(stepper)),
            })
        })
    }

    /// The fetches that are tensors, the fetches that are nodes, and the tensors that are fed.
    fn ends(&self) -> (Vec<Position>, Vec<u32>, Vec<Position>) {
        let (mut tensors, mut nodes) = (Vec::new(), Vec::new());
        for fetch in &self.fetches {
            match fetch.target() {
                Target::Tensor(id) => tensors.push(position(id)),
                Target::Node(id) => nodes.push(id.0),
            }
        }
        (tensors, nodes, self.fed.iter().copied().map(position).collect())
    }

    fn nodes(&self, py: Python<'_>) -> Outcome<Vec<u32>> {
        self.with(py, |stepper, _| Ok(stepper.nodes().iter().map(|id| id.0).collect()))
    }

    fn computed(&self, py: Python<'_>) -> Outcome<Vec<Position>> {
        self.with(py, |stepper, _| Ok(stepper.computed().into_iter().map(position).collect()))
    }

    fn found(&self, py: Python<'_>) -> Outcome<Vec<(Position, &'static str)>> {
        let word = |kind| match kind {
            FeedKind::Client => "client",
            FeedKind::Handle => "handle",
            FeedKind::Override => "override",
        };
        self.with(py, |stepper, _| {
            Ok(stepper.found().iter().map(|(&id, &kind)| (position(id), word(kind))).collect())
        })
    }

    fn dirty_variables(&self, py: Python<'_>) -> Outcome<Vec<String>> {
        self.with(py, |stepper, _| Ok(stepper.dirty_variables()))
    }

    fn operands(&self, py: Python<'_>, node: &NodeBase) -> Outcome<Vec<Position>> {
        self.with(py, |stepper, cancel| {
            Ok(stepper.operands(node.1, cancel)?.into_iter().map(position).collect())
        })
    }

    fn peek(&self, tensor: &Bound<'_, PyAny>, unrounded: bool) -> Outcome<Option<PyHandle>> {
        let id = self.tensor_id(tensor)?;
        self.with(tensor.py(), |stepper, _| Ok(stepper.peek(id, unrounded).map(PyHandle)))
    }

    fn step(&self, py: Python<'_>) -> Outcome<Option<u32>> {
        Ok(self.with(py, Stepper::step)?.map(|NodeId(number)| number))
    }

    fn advance(&self, tensor: &Bound<'_, PyAny>) -> Outcome<Option<PyHandle>> {
        let target = Target::Tensor(self.tensor_id(tensor)?);
        Ok(self.with(tensor.py(), |stepper, cancel| stepper.advance(target, cancel))?.map(PyHandle))
    }

    fn fetch<'py>(&self, target: &Bound<'py, PyAny>) -> Outcome<Bound<'py, PyAny>> {
        let wrong =
            || PyTypeError::new_err(format!("expected a tensor, an op or a name, but got {target:?}"));
        let (py, target) = (target.py(), self.session.get().graph.target(target)?.ok_or_else(wrong)?);
        Nesting::Leaf.fill(py, smallvec![self.with(py, |stepper, cancel| stepper.fetch(target, cancel))?])
    }

    fn try_with(
        &self,
        node: &NodeBase,
        changed: &Bound<'_, PyAny>,
        unrounded: bool,
        timeout: Option<f64>,
    ) -> Outcome<Vec<PyHandle>> {
        let feeds = convert_for(Session::unrounded_feeder, self.session.get(), Some(changed))?;
        let outputs = self.locked(changed.py(), running::timeout(timeout)?, |stepper, cancel| {
            open(stepper)?.try_with(node.1, feeds, unrounded, cancel)
        })?;
        Ok(outputs.into_iter().map(PyHandle).collect())
    }

    fn replace(&self, values: &Bound<'_, PyAny>) -> Outcome<()> {
        let mut feeds = convert(self.session.get(), Some(values))?.into_iter();
        self.with(values.py(), |stepper, _| feeds.try_for_each(|(id, feed)| stepper.replace(id, feed)))
    }

    fn set_overrides(&self, values: &Bound<'_, PyAny>) -> Outcome<()> {
        let mut feeds = convert(self.session.get(), Some(values))?.into_iter();
        self.with(values.py(), |stepper, _| feeds.try_for_each(|(id, feed)| stepper.set_override(id, feed)))
    }

    fn remove_override(&self, tensor: &Bound<'_, PyAny>) -> Outcome<()> {
        let id = self.tensor_id(tensor)?;
        self.with(tensor.py(), |stepper, _| stepper.remove_override(id))
    }

    fn restore_variables(&self, py: Python<'_>) -> Outcome<()> {
        self.with(py, |stepper, _| stepper.restore_variables())
    }

    fn run_plainly(&self, py: Python<'_>, tensors: Vec<Bound<'_, PyAny>>) -> Outcome<Vec<PyHandle>> {
        let ids = tensors.iter().map(|tensor| self.tensor_id(tensor)).collect::<Outcome<Vec<_>>>()?;
        Ok(self
            .with(py, |stepper, cancel| stepper.run_plainly(&ids, cancel))?
            .into_iter()
            .map(PyHandle)
            .collect())
    }

    fn finalize<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyAny>> {
        self.nesting.fill(py, self.with(py, Stepper::finalize)?)
    }

    fn profile(&self, py: Python<'_>) -> Outcome<Timings> {
        Ok(timings(&self.with(py, Stepper::profile)?))
    }

    fn close(&self, py: Python<'_>, cancelled: bool) -> Outcome<()> {
        self.locked(py, None, |stepper, _| {
            stepper.take().filter(|_| cancelled).into_iter().for_each(Stepper::cancel);
            Ok(())
        })
    }
}
