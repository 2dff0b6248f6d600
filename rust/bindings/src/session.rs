//! The native half of `hilt.Session`.

use hilt_core::{Device, ensure};
use hilt_runtime::{Job, Options, Session};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::callable::{PyCallable, call};
use crate::context::PyContext;
use crate::errors::{Outcome, guarded};
use crate::feeds::{self, FeedDict};
use crate::fetches;
use crate::graph::GraphBase;
use crate::running;
use crate::step_many::step_many;
use crate::stream::PyStream;
use crate::tensors::PyHandle;
use crate::ticket::Ticket;

#[pyclass(frozen, subclass, name = "Session", module = "hilt")]
pub(crate) struct SessionBase {
    pub session: Session,
    pub graph: GraphBase,
}

#[pymethods]
impl SessionBase {
    #[new]
    fn new(graph: &GraphBase, device: &str, threads: Option<i64>) -> Outcome<Self> {
        let threads = threads.map(|threads| usize::try_from(threads).unwrap_or(0));
        let session = Session::new(
            graph.0.clone(),
            Options { device: device.parse()?, threads, ..Options::default() },
        )?;
        Ok(SessionBase { session, graph: GraphBase(graph.0.clone()) })
    }

    #[doc = stub_doc!("Session.run")]
    #[pyo3(signature = (fetches, feed_dict=None, *, timeout=None))]
    fn run<'py>(
        &self,
        fetches: &Bound<'py, PyAny>,
        feed_dict: Option<&Bound<'py, PyAny>>,
        timeout: Option<f64>,
    ) -> Outcome<Bound<'py, PyAny>> {
        guarded(|| {
            let (nesting, flat) = fetches::read(&self.graph, fetches)?;
            let given = FeedDict::new(&self.graph, feed_dict)?;
            let callable = self.session.callable(&flat, &given.ids)?;
            call(fetches.py(), &self.session, &callable, &nesting, &given.values, running::timeout(timeout)?)
        })
    }

    /// A run that is ready for another thread.
    fn _begin(&self, fetches: &Bound<'_, PyAny>, feed_dict: Option<&Bound<'_, PyAny>>) -> Outcome<Ticket> {
        guarded(|| {
            let (nesting, flat) = fetches::read(&self.graph, fetches)?;
            let given = FeedDict::new(&self.graph, feed_dict)?.sorted();
            let (callable, context) = (self.session.callable(&flat, &given.ids)?, self.session.context());
            let feeds = feeds::convert_all(&callable, &given.values)?.into_iter();
            let job = running::upload(fetches.py(), context, || Job::new(callable, feeds))?;
            Ok(Ticket::new(context.clone(), job, nesting))
        })
    }

    #[doc = stub_doc!("Session.step_many")]
    #[pyo3(signature = (steps, timeout=None))]
    fn step_many<'py>(&self, steps: &Bound<'py, PyAny>, timeout: Option<f64>) -> Outcome<Bound<'py, PyDict>> {
        guarded(|| step_many(&self.session, steps, running::timeout(timeout)?))
    }

    /// `run`, with TensorFlow 1's arguments. Of `options`, `timeout_in_ms` is supported.
    #[pyo3(signature = (fetches, feed_dict=None, options=None, run_metadata=None))]
    fn _run_v1<'py>(
        slf: &Bound<'py, Self>,
        fetches: &Bound<'py, PyAny>,
        feed_dict: Option<&Bound<'py, PyAny>>,
        options: Option<&Bound<'py, PyAny>>,
        run_metadata: Option<&Bound<'py, PyAny>>,
    ) -> Outcome<Bound<'py, PyAny>> {
        ensure!(run_metadata.is_none(), Unimplemented, "run_metadata is not supported");
        let py = slf.py();
        let read = |options: &Bound<'py, PyAny>| {
            let timeout = options.getattr("timeout_in_ms").and_then(|timeout| timeout.extract());
            timeout.map_err(|_| hilt_core::error!(InvalidType, "expected RunOptions, but got {options:?}"))
        };
        let mut milliseconds: f64 = options.map_or(Ok(0.0), read)?;
        if milliseconds == 0.0 {
            milliseconds = slf.getattr(pyo3::intern!(py, "_timeout_in_ms"))?.extract()?;
        }
        slf.get().run(fetches, feed_dict, (milliseconds > 0.0).then_some(milliseconds / 1000.0))
    }

    #[doc = stub_doc!("Session.make_callable")]
    #[pyo3(signature = (fetches, feed_list=None))]
    fn make_callable(
        &self,
        fetches: &Bound<'_, PyAny>,
        feed_list: Option<&Bound<'_, PyAny>>,
    ) -> Outcome<PyCallable> {
        let (nesting, flat) = fetches::read(&self.graph, fetches)?;
        let ids = feed_list.map_or(Ok(Vec::new()), |feeds| feeds::listed(&self.graph, feeds))?;
        Ok(PyCallable {
            session: self.session.clone(),
            callable: self.session.callable(&flat, &ids)?,
            nesting,
        })
    }

    #[doc = stub_doc!("Session.put")]
    #[pyo3(signature = (value, device=None))]
    fn put(&self, value: &Bound<'_, PyAny>, device: Option<&str>) -> Outcome<PyHandle> {
        guarded(|| {
            let (feed, device) = (feeds::convert(value, None)?, device.map(str::parse).transpose()?);
            Ok(PyHandle(running::upload(value.py(), self.session.context(), || {
                self.session.put(feed, device)
            })?))
        })
    }

    #[doc = stub_doc!("Session.stream")]
    #[pyo3(signature = (fetches, state=None, initial=None))]
    fn stream(
        &self,
        fetches: &Bound<'_, PyAny>,
        state: Option<&Bound<'_, PyAny>>,
        initial: Option<&Bound<'_, PyAny>>,
    ) -> Outcome<PyStream> {
        guarded(|| PyStream::new(&self.session, fetches, state, initial))
    }

    #[doc = stub_doc!("Session.trim")]
    fn trim(&self) {
        self.session.trim();
    }

    #[doc = stub_doc!("Session.close")]
    fn close(&self) {
        self.session.close();
    }

    fn _run_alone(&self) {
        self.session.context().run_alone();
    }

    fn _place_softly(&self) {
        self.session.context().place_softly();
    }

    fn _context(&self) -> PyContext {
        PyContext(self.session.context().clone())
    }

    #[allow(clippy::type_complexity, reason = "the fields of `Explanation`")]
    fn _explain<'py>(
        &self,
        fetches: &Bound<'py, PyAny>,
        feed_dict: Option<&Bound<'py, PyAny>>,
    ) -> Outcome<(
        Vec<(String, i64)>,
        Vec<(String, Vec<String>, String, Vec<String>, (String, String, usize, usize))>,
        Vec<(&'static str, String, String)>,
    )> {
        guarded(|| {
            let (flat, given) =
                (fetches::read(&self.graph, fetches)?.1, FeedDict::new(&self.graph, feed_dict)?);
            let feeds = feeds::convert_all(&*self.session.callable(&flat, &given.ids)?, &given.values)?;
            let feeds: Vec<_> = given.ids.iter().copied().zip(feeds).collect();
            let explain = |cancel: &hilt_core::Cancel| self.session.explain(&flat, &feeds, cancel);
            let plan = running::run(fetches.py(), self.session.context(), false, None, explain)?;
            let item = |item: hilt_runtime::Item| {
                let nodes = item.nodes.iter().map(|node| node.name.to_string()).collect();
                (
                    item.name,
                    nodes,
                    item.device.to_string(),
                    item.operands,
                    (item.result, item.sizes, item.launches, item.depth),
                )
            };
            let refusals =
                plan.refusals.into_iter().map(|(fusion, node, why)| (fusion, node.name.to_string(), why));
            Ok((plan.sizes, plan.items.into_iter().map(item).collect(), refusals.collect()))
        })
    }

    fn _stats(&self) -> [u64; 10] {
        let all = self.session.stats();
        [
            all.live_handles,
            all.live_handle_bytes,
            all.bytes_to_device,
            all.bytes_to_host,
            all.bytes_between_devices,
            all.host_fallbacks,
            all.plans_built,
            all.kernels_prepared,
            all.binding_nanoseconds,
            all.batched_steps,
        ]
    }

    #[allow(clippy::type_complexity, reason = "the fields of `HandleInfo`")]
    fn _live_handles(&self) -> Vec<(String, String, i32, Vec<usize>, String, usize)> {
        let all = self.session.live_handles().into_iter();
        all.map(|it| {
            (
                it.name().to_string(),
                it.op.to_string(),
                it.dtype.code(),
                it.shape.to_vec(),
                it.device.to_string(),
                it.nbytes,
            )
        })
        .collect()
    }

    fn _devices(&self) -> Vec<String> {
        self.session.list_devices().iter().map(Device::to_string).collect()
    }
}

#[pyfunction]
pub(crate) fn list_devices() -> Vec<String> {
    hilt_runtime::list_devices().iter().map(Device::to_string).collect()
}

/// The most threads that a run can use.
#[pyfunction]
pub(crate) fn cores() -> usize {
    hilt_core::process::cores()
}

/// Each device's short name, and what it is.
#[pyfunction]
pub(crate) fn describe_devices() -> Outcome<Vec<(String, String)>> {
    let describe = |device: Device| Ok((device.short_name(), hilt_runtime::describe_device(device)?));
    hilt_runtime::list_devices().into_iter().map(describe).collect()
}
