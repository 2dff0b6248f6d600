//! Nested fetches, and results in the same nesting.

use hilt_core::ensure;
use hilt_graph::Target;
use hilt_runtime::{Fetch, Fetched, Results};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};
use smallvec::SmallVec;

use crate::arrays;
use crate::errors::Outcome;
use crate::graph::GraphBase;
use crate::handle::PyHandle;

/// A list that holds itself must not overflow the stack.
const MAX_DEPTH: usize = 100;

/// A fetch that comes back as a `TensorHandle`.
#[pyclass(frozen, module = "hilt._native")]
pub(crate) struct Keep(Py<PyAny>);

#[pymethods]
impl Keep {
    #[getter]
    fn _fetch(&self) -> &Py<PyAny> {
        &self.0
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("keep({})", self.0.bind(py).repr()?))
    }
}

/// Marks a fetch to come back as a `TensorHandle`, with its value left where it was computed.
///
/// It adds no node, so it works on a finalized graph.
#[pyfunction]
pub(crate) fn keep(fetch: Py<PyAny>) -> Keep {
    Keep(fetch)
}

pub(crate) type Fetches = SmallVec<[Fetch; 8]>;

/// The containers around the fetches.
pub(crate) enum Nesting {
    Leaf,
    List(Vec<Nesting>),
    /// With its class, if it is a named tuple.
    Tuple(Option<Py<PyType>>, Vec<Nesting>),
    /// With a copy of the dictionary, which keeps its class and order.
    Dict(Py<PyAny>, Vec<(Py<PyAny>, Nesting)>),
}

struct Reader<'a> {
    graph: &'a GraphBase,
    fetches: Fetches,
}

impl Reader<'_> {
    fn read(&mut self, fetch: &Bound<'_, PyAny>, kept: bool, depth: usize) -> Outcome<Nesting> {
        ensure!(depth < MAX_DEPTH, "fetches are nested more than {MAX_DEPTH} deep");
        if let Ok(marked) = fetch.cast_exact::<Keep>() {
            return self.read(marked.get().0.bind(fetch.py()), true, depth + 1);
        }
        if let Ok(list) = fetch.cast::<PyList>() {
            return Ok(Nesting::List(
                list.iter().map(|item| self.read(&item, kept, depth + 1)).collect::<Outcome<_>>()?,
            ));
        }
        if let Some(target) = self.graph.target(fetch)? {
            self.fetches.push(match target {
                Target::Tensor(id) if kept => Fetch::Keep(id),
                Target::Tensor(id) => Fetch::Value(id),
                Target::Node(_) if kept => {
                    return Err(
                        PyTypeError::new_err(format!("only a tensor can be kept, not {fetch:?}")).into()
                    );
                }
                Target::Node(id) => Fetch::Run(id),
            });
            return Ok(Nesting::Leaf);
        }
        if let Ok(tuple) = fetch.cast::<PyTuple>() {
            let named = !fetch.is_exact_instance_of::<PyTuple>() && fetch.hasattr("_make")?;
            let items = tuple.iter().map(|item| self.read(&item, kept, depth + 1)).collect::<Outcome<_>>()?;
            return Ok(Nesting::Tuple(named.then(|| fetch.get_type().unbind()), items));
        }
        if let Ok(dict) = fetch.cast::<PyDict>() {
            let entries = dict
                .iter()
                .map(|(key, item)| Ok((key.unbind(), self.read(&item, kept, depth + 1)?)))
                .collect::<Outcome<_>>()?;
            return Ok(Nesting::Dict(fetch.call_method0("copy")?.unbind(), entries));
        }
        let class = fetch.get_type().name()?;
        Err(PyTypeError::new_err(format!(
            "a fetch must be a tensor, an op, a name or a container of them, not {class}"
        ))
        .into())
    }
}

impl Nesting {
    #[inline]
    pub fn read(graph: &GraphBase, fetches: &Bound<'_, PyAny>) -> Outcome<(Nesting, Fetches)> {
        let mut reader = Reader { graph, fetches: Fetches::new() };
        Ok((reader.read(fetches, false, 0)?, reader.fetches))
    }

    #[inline]
    pub fn fill<'py>(&self, py: Python<'py>, results: Results) -> Outcome<Bound<'py, PyAny>> {
        self.build(py, &mut results.into_iter())
    }

    fn build<'py>(
        &self,
        py: Python<'py>,
        results: &mut impl Iterator<Item = Fetched>,
    ) -> Outcome<Bound<'py, PyAny>> {
        let mut all = |items: &[Nesting]| {
            items.iter().map(|item| item.build(py, results)).collect::<Outcome<SmallVec<[_; 8]>>>()
        };
        Ok(match self {
            Nesting::List(items) => PyList::new(py, all(items)?)?.into_any(),
            Nesting::Tuple(None, items) => PyTuple::new(py, all(items)?)?.into_any(),
            Nesting::Tuple(Some(class), items) => {
                class.bind(py).call_method1("_make", (PyTuple::new(py, all(items)?)?,))?
            }
            Nesting::Dict(model, entries) => {
                let dict = model.bind(py).call_method0("copy")?;
                for (key, item) in entries {
                    dict.set_item(key, item.build(py, results)?)?;
                }
                dict
            }
            Nesting::Leaf => match results.next() {
                Some(Fetched::Value(tensor)) => arrays::to_value(py, tensor)?,
                Some(Fetched::Handle(handle)) => Bound::new(py, PyHandle(handle))?.into_any(),
                Some(Fetched::List(items)) => {
                    let item = |item| Nesting::Leaf.fill(py, smallvec::smallvec![item]);
                    PyList::new(py, items.into_iter().map(item).collect::<Outcome<Vec<_>>>()?)?.into_any()
                }
                _ => py.None().into_bound(py),
            },
        })
    }
}
