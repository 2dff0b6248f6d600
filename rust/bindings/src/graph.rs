//! The native halves of `hilt.Graph`, `hilt.Operation` and `hilt.Tensor`.

use std::sync::Arc;

use hilt_core::{DType, Device, ensure, error};
use hilt_graph::{Branch, CondId, Graph, NewNode, NodeId, Op, Site, Target, TensorId};
use hilt_runtime::Operator;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::errors::{Outcome, brief, guarded};
use crate::op::{self, Declared, PyOp};
use crate::process;

/// A node's number and an output's.
pub(crate) type Position = (u32, u32);
/// A choice's number, and one side of it.
type Side = (u32, bool);

#[pyclass(frozen, subclass, name = "Graph", module = "hilt")]
pub(crate) struct GraphBase(pub Arc<Graph>);

#[pyclass(frozen, subclass, name = "Operation", module = "hilt")]
pub(crate) struct NodeBase(Arc<Graph>, pub NodeId);

#[pyclass(frozen, subclass, name = "Tensor", module = "hilt")]
pub(crate) struct TensorBase(Arc<Graph>, TensorId);

pub(crate) fn position(id: TensorId) -> Position {
    (id.node.0, id.index)
}

fn side(branch: Branch) -> Side {
    (branch.cond.0, branch.when)
}

impl GraphBase {
    /// What a tensor, an op, a variable or a name stands for; `None` for any other object.
    #[inline]
    pub fn target(&self, value: &Bound<'_, PyAny>) -> Outcome<Option<Target>> {
        let (graph, target) = if let Ok(name) = value.cast::<PyString>() {
            return Ok(Some(self.0.find(name.to_str()?)?));
        } else if let Ok(tensor) = value.cast::<TensorBase>() {
            (&tensor.get().0, Target::Tensor(tensor.get().1))
        } else if let Ok(node) = value.cast::<NodeBase>() {
            (&node.get().0, Target::Node(node.get().1))
        } else {
            process::check_exit()?;
            let element = value.getattr_opt(pyo3::intern!(value.py(), "_graph_element"))?;
            return element.map_or(Ok(None), |element| self.target(&element));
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
                Err(PyTypeError::new_err(format!("expected a tensor or its name, but got {}", brief(value)))
                    .into())
            }
        }
    }

    pub fn tensor_ids(&self, values: &[Bound<'_, PyAny>]) -> Outcome<Vec<TensorId>> {
        values.iter().map(|value| self.tensor_id(value)).collect()
    }
}

/// Where a node is added: its name, control inputs, device, branch and line of source.
#[derive(FromPyObject)]
pub(crate) struct PySite<'py>(String, Vec<Bound<'py, PyAny>>, Option<String>, Option<Side>, Option<String>);

impl GraphBase {
    /// The nodes that `values` are, or are outputs of.
    pub fn node_ids(&self, values: &[Bound<'_, PyAny>]) -> Outcome<Vec<NodeId>> {
        let node = |value| match self.target(value)? {
            Some(target) => Ok(target.node()),
            None => {
                Err(PyTypeError::new_err(format!("a control input must be an op or a tensor, not {value:?}"))
                    .into())
            }
        };
        values.iter().map(node).collect()
    }

    fn cond_id(&self, choice: u32) -> Outcome<CondId> {
        ensure!((choice as usize) < self.0.cond_count(), "there is no choice {choice}");
        Ok(CondId(choice))
    }

    fn branch(&self, side: Option<Side>) -> Outcome<Option<Branch>> {
        side.map(|(choice, when)| Ok(Branch { cond: self.cond_id(choice)?, when })).transpose()
    }

    pub fn site(&self, PySite(name, controls, device, within, source): PySite<'_>) -> Outcome<Site> {
        let device = device.map(|name| name.parse()).transpose()?;
        let (controls, branch) = (self.node_ids(&controls)?, self.branch(within)?);
        Ok(Site { name, controls, device, branch, source, ..Site::default() })
    }

    fn add(&self, new: NewNode, declared: Option<Vec<Declared>>, site: PySite<'_>) -> Outcome<u32> {
        Ok(self
            .0
            .add(NewNode { facts: declared.map(op::facts).transpose()?, site: self.site(site)?, ..new })?
            .0)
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

    fn _add_op(
        &self,
        op: &PyOp,
        inputs: Vec<Bound<'_, PyAny>>,
        declared: Option<Vec<Declared>>,
        site: PySite<'_>,
    ) -> Outcome<u32> {
        let PyOp { operator: Operator { op_type, op, .. }, attrs, .. } = op;
        guarded(|| {
            let new = NewNode::new(op_type, op.clone(), &self.tensor_ids(&inputs)?);
            self.add(NewNode { attrs: Some(attrs.clone()), ..new }, declared, site)
        })
    }

    fn _add_choice(&self, predicate: &Bound<'_, PyAny>, within: Option<Side>) -> Outcome<u32> {
        let predicate = self.tensor_id(predicate)?;
        Graph::check_predicate(&self.0.fact(predicate))?;
        Ok(self.0.add_cond(predicate, self.branch(within)?)?.0)
    }

    fn _add_if(
        &self,
        choice: u32,
        then: Vec<Bound<'_, PyAny>>,
        otherwise: Vec<Bound<'_, PyAny>>,
        declared: Option<Vec<Declared>>,
        site: PySite<'_>,
    ) -> Outcome<u32> {
        guarded(|| {
            let cond = self.cond_id(choice)?;
            let op = Op::If(cond, [self.tensor_ids(&otherwise)?, self.tensor_ids(&then)?]);
            let new = NewNode::new("If", op, &[self.0.cond(cond).predicate]);
            self.add(NewNode { attrs: Some(Arc::default()), ..new }, declared, site)
        })
    }

    /// The branch that a choice is in.
    fn _branch_around(&self, choice: u32) -> Outcome<Option<Side>> {
        Ok(self.0.cond(self.cond_id(choice)?).parent.map(side))
    }

    fn _predicate(&self, choice: u32) -> Outcome<Position> {
        Ok(position(self.0.cond(self.cond_id(choice)?).predicate))
    }

    fn _node_count(&self) -> usize {
        self.0.node_count()
    }

    fn _find_tensor(&self, name: &str) -> Outcome<Position> {
        Ok(position(self.0.tensor(name)?))
    }

    fn _hint_at(&self, name: String, hint: String) {
        self.0.hint_at(name, hint);
    }

    fn _find_node(&self, name: &str) -> Option<u32> {
        self.0.node_named(name).map(|id| id.0)
    }

    fn _missing_for(&self, tensors: Vec<Bound<'_, PyAny>>) -> Outcome<Vec<String>> {
        let wanted = self.tensor_ids(&tensors)?.into_iter().map(Target::Tensor);
        Ok(self.0.missing_ops(self.0.ancestors(wanted, |_| false)))
    }

    #[doc = stub_doc!("GraphBase.unsupported_ops")]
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

    #[doc = stub_doc!("NodeBase.name")]
    #[getter]
    fn name(&self) -> String {
        self.0.node(self.1).name.to_string()
    }

    #[doc = stub_doc!("NodeBase.type")]
    #[getter(r#type)]
    fn op_type(&self) -> String {
        self.0.node(self.1).op_type.to_string()
    }

    #[doc = stub_doc!("NodeBase.device")]
    #[getter]
    fn device(&self) -> String {
        self.0.node(self.1).device.map(Device::short_name).unwrap_or_default()
    }

    /// What it does.
    fn _kind(&self) -> PyOp {
        let node = self.0.node(self.1);
        PyOp::of(&node.op_type, node.op.clone(), node.inputs.iter().map(Option::is_some).collect())
    }

    /// Whether a file's reader made it.
    #[getter]
    fn _is_from_file(&self) -> bool {
        self.0.node(self.1).attrs.is_none()
    }

    /// The attributes that the API gave it.
    fn _attrs<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyDict>> {
        let (node, all) = (self.0.node(self.1), PyDict::new(py));
        for (name, attr) in node.attrs.iter().flat_map(|attrs| &attrs.0) {
            all.set_item(name, op::attr_to_python(py, attr)?)?;
        }
        Ok(all)
    }

    /// The innermost branch that it is in.
    #[getter]
    fn _branch(&self) -> Option<Side> {
        self.0.node(self.1).branch.map(side)
    }

    /// Where its model's file has it.
    #[getter]
    fn _origin(&self) -> Vec<u32> {
        self.0.node(self.1).origin.to_vec()
    }

    /// For an `If`, its choice and each branch's results, indexed by the predicate.
    fn _choice(&self) -> Option<(u32, [Vec<Position>; 2])> {
        let Op::If(cond, results) = &self.0.node(self.1).op else { return None };
        Some((cond.0, results.each_ref().map(|ids| ids.iter().copied().map(position).collect())))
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

    #[doc = stub_doc!("TensorBase.name")]
    #[getter]
    fn name(&self) -> String {
        self.0.name(self.1).to_string()
    }

    fn _declared(&self) -> Declared {
        op::declared(&self.0.fact(self.1))
    }

    /// `sizes` say all that is known already.
    fn _narrow(&self, sizes: Vec<i64>) -> Outcome<()> {
        let declared = op::facts(vec![(self.0.fact(self.1).dtype.code(), Some(sizes))])?;
        declared.into_iter().filter_map(|fact| fact.dims).for_each(|dims| self.0.narrow(self.1, dims));
        Ok(())
    }

    /// Its bytes, if it is a constant of one string.
    fn _text(&self) -> Option<Vec<u8>> {
        let value = self
            .0
            .fact(self.1)
            .value
            .filter(|value| value.dtype() == DType::String && value.shape().is_empty())?;
        value.objects().next().map(|text| text.bytes().to_vec())
    }

    fn _consumers(&self) -> Vec<u32> {
        self.0.consumers(self.1).into_iter().map(|id| id.0).collect()
    }
}

/// The full form of a device's name.
#[pyfunction]
pub(crate) fn device_name(name: &str) -> Outcome<String> {
    Ok(name.parse::<Device>()?.to_string())
}
