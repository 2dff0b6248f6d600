//! The native halves of `hilt.Graph`, `hilt.Operation` and `hilt.Tensor`.

use std::path::PathBuf;
use std::sync::Arc;

use hilt_core::{Device, Fact, ensure, error};
use hilt_graph::{Attr, Attrs, Branch, CondId, Graph, NewNode, NodeId, Op, Target, TensorId, ops};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyList, PyString, PyTuple};

use crate::arrays;
use crate::errors::{Outcome, guarded};

/// A node's number and an output's.
type Position = (u32, u32);
/// A dtype number, and the sizes if the rank is known.
type Declared = (i32, Option<Vec<i64>>);

#[pyclass(frozen, subclass, module = "hilt._native")]
pub(crate) struct GraphBase(pub Arc<Graph>);

#[pyclass(frozen, subclass, module = "hilt._native")]
pub(crate) struct NodeBase(Arc<Graph>, NodeId);

#[pyclass(frozen, subclass, module = "hilt._native")]
pub(crate) struct TensorBase(Arc<Graph>, TensorId);

/// A choice whose branches are being built.
#[pyclass(frozen, module = "hilt._native")]
pub(crate) struct Choice(CondId);

fn position(id: TensorId) -> Position {
    (id.node.0, id.index)
}

fn branch(branch: Option<(PyRef<'_, Choice>, bool)>) -> Option<Branch> {
    branch.map(|(choice, when)| Branch { cond: choice.0, when })
}

/// A tuple is a constant, as a prepared array and its dtype number. Any object but the built-in ones is a dtype.
fn attr(value: &Bound<'_, PyAny>) -> Outcome<Attr> {
    Ok(if let Ok(text) = value.cast::<PyString>() {
        Attr::Text(text.to_str()?.into())
    } else if let Ok(number) = value.cast::<PyFloat>() {
        Attr::Float(number.value())
    } else if value.is_instance_of::<PyList>() {
        Attr::Ints(value.extract()?)
    } else if value.is_instance_of::<PyTuple>() {
        let (array, code): (Bound<'_, PyAny>, i32) = value.extract()?;
        Attr::Tensor(arrays::from_prepared(&array, arrays::dtype_of(code)?)?.into_owned()?)
    } else if let Some(code) = value.getattr_opt("as_datatype_enum")? {
        Attr::DType(arrays::dtype_of(code.extract()?)?)
    } else {
        Attr::Int(value.extract()?)
    })
}

impl GraphBase {
    /// What a tensor, an op or a name stands for; `None` for any other object.
    #[inline]
    pub fn target(&self, value: &Bound<'_, PyAny>) -> Outcome<Option<Target>> {
        let (graph, target) = if let Ok(name) = value.cast::<PyString>() {
            return Ok(Some(self.0.find(name.to_str()?)?));
        } else if let Ok(tensor) = value.cast::<TensorBase>() {
            (&tensor.get().0, Target::Tensor(tensor.get().1))
        } else if let Ok(node) = value.cast::<NodeBase>() {
            (&node.get().0, Target::Node(node.get().1))
        } else {
            return Ok(None);
        };
        ensure!(Arc::ptr_eq(graph, &self.0), "{value:?} is from another graph");
        Ok(Some(target))
    }

    #[inline]
    pub fn tensor_id(&self, value: &Bound<'_, PyAny>) -> Outcome<TensorId> {
        match (self.target(value)?, value.cast::<PyString>()) {
            (Some(Target::Tensor(id)), _) => Ok(id),
            (_, Ok(name)) => Ok(self.0.tensor(name.to_str()?)?),
            _ => {
                Err(PyTypeError::new_err(format!("expected a tensor or its name, but got {value:?}")).into())
            }
        }
    }

    fn tensor_ids(&self, values: &[Bound<'_, PyAny>]) -> Outcome<Vec<TensorId>> {
        values.iter().map(|value| self.tensor_id(value)).collect()
    }
}

/// Where a node is added: its name, control inputs, device, branch and line of source.
#[derive(FromPyObject)]
struct Site<'py>(
    String,
    Vec<Bound<'py, PyAny>>,
    Option<String>,
    Option<(PyRef<'py, Choice>, bool)>,
    Option<String>,
);

impl GraphBase {
    fn add(&self, new: NewNode, Site(name, controls, device, within, source): Site<'_>) -> Outcome<u32> {
        let control = |value| match self.target(value)? {
            Some(target) => Ok(target.node()),
            None => {
                Err(PyTypeError::new_err(format!("a control input must be an op or a tensor, not {value:?}"))
                    .into())
            }
        };
        let controls = controls.iter().map(control).collect::<Outcome<_>>()?;
        let device = device.map(|name| name.parse()).transpose()?;
        Ok(self.0.add(NewNode { name, controls, device, branch: branch(within), source, ..new })?.0)
    }
}

#[pymethods]
impl GraphBase {
    /// A new graph, or another reference to `other`.
    #[new]
    #[pyo3(signature = (other=None))]
    fn new(other: Option<&GraphBase>) -> Self {
        GraphBase(other.map_or_else(Arc::default, |other| other.0.clone()))
    }

    /// The graph in a file or in bytes, with its inputs and outputs.
    #[staticmethod]
    fn _load(source: &Bound<'_, PyAny>) -> Outcome<(GraphBase, Vec<Position>, Vec<Position>)> {
        guarded(|| {
            let model = if let Ok(bytes) = source.cast::<PyBytes>() {
                let bytes = bytes.as_bytes();
                source.py().detach(|| hilt_import::load_bytes(bytes.to_vec()))?
            } else {
                let path: PathBuf = source.extract()?;
                source.py().detach(|| hilt_import::load_file(&path))?
            };
            let [inputs, outputs] =
                [model.inputs, model.outputs].map(|ids| ids.into_iter().map(position).collect());
            Ok((GraphBase(Arc::new(model.graph)), inputs, outputs))
        })
    }

    fn _add_op(
        &self,
        op_type: &str,
        inputs: Vec<Bound<'_, PyAny>>,
        attrs: &Bound<'_, PyDict>,
        declared: Option<Declared>,
        site: Site<'_>,
    ) -> Outcome<u32> {
        guarded(|| {
            let attrs = attrs
                .iter()
                .map(|(name, value)| Ok((name.extract()?, attr(&value)?)))
                .collect::<Outcome<_>>()?;
            let op = match op_type {
                "Placeholder" => Op::Placeholder,
                _ => Op::Rule(ops::rule(op_type, Attrs(attrs)).map_err(|error| error.about(op_type))?),
            };
            let declare = |(code, dims): Declared| {
                Outcome::Ok(vec![Fact::declared(arrays::dtype_of(code)?, dims.map(Into::into))?])
            };
            self.add(
                NewNode {
                    facts: declared.map(declare).transpose()?,
                    ..NewNode::new(op_type, op, &self.tensor_ids(&inputs)?)
                },
                site,
            )
        })
    }

    fn _add_choice(
        &self,
        predicate: &Bound<'_, PyAny>,
        within: Option<(PyRef<'_, Choice>, bool)>,
    ) -> Outcome<Choice> {
        let predicate = self.tensor_id(predicate)?;
        Graph::check_predicate(&self.0.fact(predicate))?;
        Ok(Choice(self.0.add_cond(predicate, branch(within))?))
    }

    fn _add_if(
        &self,
        choice: &Choice,
        then: Vec<Bound<'_, PyAny>>,
        otherwise: Vec<Bound<'_, PyAny>>,
        site: Site<'_>,
    ) -> Outcome<u32> {
        guarded(|| {
            let op = Op::If(choice.0, [self.tensor_ids(&otherwise)?, self.tensor_ids(&then)?]);
            self.add(NewNode::new("If", op, &[self.0.cond(choice.0).predicate]), site)
        })
    }

    fn _node_count(&self) -> usize {
        self.0.node_count()
    }

    fn _find_tensor(&self, name: &str) -> Outcome<Position> {
        Ok(position(self.0.tensor(name)?))
    }

    fn _find_node(&self, name: &str) -> Option<u32> {
        self.0.node_named(name).map(|id| id.0)
    }

    /// Returns what Hilt lacks to run this graph, in order. Only a run that needs one of them fails.
    fn unsupported_ops(&self) -> Vec<String> {
        self.0.missing_ops((0..self.0.node_count() as u32).map(NodeId))
    }
}

#[pymethods]
impl NodeBase {
    #[new]
    fn new(graph: &GraphBase, node: u32) -> Outcome<Self> {
        ensure!((node as usize) < graph.0.node_count(), "there is no node {node}");
        Ok(NodeBase(graph.0.clone(), NodeId(node)))
    }

    /// The op's name, unique in its graph.
    #[getter]
    fn name(&self) -> String {
        self.0.node(self.1).name.to_string()
    }

    /// What kind of op it is, such as `"MatMul"`.
    #[getter(r#type)]
    fn op_type(&self) -> String {
        self.0.node(self.1).op_type.to_string()
    }

    /// The device that it was placed on, or `""` if it runs on the session's own.
    #[getter]
    fn device(&self) -> String {
        self.0.node(self.1).device.map(Device::short_name).unwrap_or_default()
    }

    /// Its inputs, its control inputs and the number of its outputs.
    fn _edges(&self) -> (Vec<Position>, Vec<u32>, usize) {
        let node = self.0.node(self.1);
        (
            node.inputs.iter().flatten().copied().map(position).collect(),
            node.controls.iter().map(|id| id.0).collect(),
            node.outputs.len(),
        )
    }
}

#[pymethods]
impl TensorBase {
    #[new]
    fn new(node: &NodeBase, index: usize) -> Outcome<Self> {
        node.0
            .node(node.1)
            .outputs
            .get(index)
            .ok_or_else(|| error!(InvalidArgument, "there is no output {index}"))?;
        Ok(TensorBase(node.0.clone(), node.1.output(index)))
    }

    /// The tensor's name, unique in its graph.
    #[getter]
    fn name(&self) -> String {
        self.0.name(self.1).to_string()
    }

    fn _declared(&self) -> Declared {
        let fact = self.0.fact(self.1);
        (fact.dtype.code(), fact.dims.map(|dims| dims.to_vec()))
    }
}

/// The full form of a device's name.
#[pyfunction]
pub(crate) fn device_name(name: &str) -> Outcome<String> {
    Ok(name.parse::<Device>()?.to_string())
}
