//! A graph that only grows, shared between threads and sessions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use hilt_core::{DType, Device, Dims, Error, Fact, Quantization, Result, ensure, error};

use crate::names::Names;
use crate::trace::AxisNames;
use crate::{Attrs, Branch, Cond, CondId, Node, NodeId, Op, Output, Target, TensorId};

/// Planning and running recurse once for each level of branches.
const MAX_NESTING: usize = 64;

/// Where a [`Node`] is added. A name that is taken gets a suffix.
#[derive(Clone, Default)]
#[allow(missing_docs, reason = "the fields are those of `Node`")]
pub struct Site {
    pub name: String,
    pub controls: Vec<NodeId>,
    pub device: Option<Device>,
    pub branch: Option<Branch>,
    pub source: Option<String>,
    pub origin: Box<[u32]>,
}

/// A [`Node`] to be added.
#[allow(missing_docs, reason = "the fields without documentation are those of `Node`")]
pub struct NewNode {
    pub op_type: String,
    pub op: Op,
    pub attrs: Option<Arc<Attrs>>,
    pub inputs: Vec<Option<TensorId>>,
    /// What is known of the outputs, in place of what would be inferred. An op without operands may need it.
    pub facts: Option<Vec<Fact>>,
    /// The names of the first outputs. Any other is called `name:index`.
    pub output_names: Vec<String>,
    /// Where it goes.
    pub site: Site,
}

impl NewNode {
    /// A node named after its op, outside any branch.
    pub fn new(op_type: &str, op: Op, inputs: &[TensorId]) -> NewNode {
        NewNode {
            op_type: op_type.into(),
            op,
            attrs: None,
            inputs: inputs.iter().copied().map(Some).collect(),
            facts: None,
            output_names: Vec::new(),
            site: Site { name: op_type.into(), ..Site::default() },
        }
    }

    /// A tensor that must be fed.
    pub fn placeholder(fact: Fact) -> NewNode {
        NewNode { facts: Some(vec![fact]), ..NewNode::new("Placeholder", Op::Placeholder, &[]) }
    }
}

#[derive(Default)]
struct Contents {
    nodes: Vec<Arc<Node>>,
    conds: Vec<Cond>,
    names: Names,
    any_rank: BTreeSet<TensorId>,
    axis_names: BTreeMap<TensorId, AxisNames>,
}

/// Named nodes, each after its inputs. An id from another graph is a programming error, and may panic.
#[derive(Default)]
pub struct Graph {
    contents: RwLock<Contents>,
    /// What its sessions round large constant matrices to, if anything.
    pub quantization: Option<Quantization>,
}

impl Graph {
    fn read(&self) -> RwLockReadGuard<'_, Contents> {
        self.contents.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Contents> {
        self.contents.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a node, or fails if its inputs cannot suit it.
    pub fn add(&self, new: NewNode) -> Result<NodeId> {
        let NewNode { op_type, op, attrs, inputs, facts, output_names, site } = new;
        let Site { name, controls, device, branch, source, origin } = site;
        let (op_type, source) = (op_type.into(), source.map(Into::into));
        let mut node = Node {
            name: name.into(),
            op_type,
            op,
            attrs,
            inputs,
            controls,
            outputs: Vec::new(),
            device,
            branch,
            source,
            origin,
        };
        let given: Vec<Option<Fact>> =
            node.inputs.iter().map(|input| input.map(|id| self.fact(id))).collect();
        let facts = facts.map_or_else(|| self.infer(&node.op, &given), Ok);
        let facts = facts.map_err(|error| node.blame(error, given.iter().flatten()))?;

        let Contents { nodes, names, .. } = &mut *self.write();
        let id =
            NodeId(u32::try_from(nodes.len()).map_err(|_| error!(ResourceExhausted, "the graph is full"))?);
        node.name = names.unique(&node.name, |names, name| names.nodes.contains_key(name));
        names.nodes.insert(node.name.clone(), id);
        for (index, fact) in facts.into_iter().enumerate() {
            let wanted = output_names.get(index).filter(|name| !name.is_empty()).cloned();
            let wanted = wanted.unwrap_or_else(|| format!("{}:{index}", node.name));
            let name = names.unique(&wanted, |names, name| names.tensors.contains_key(name));
            names.tensors.insert(name.clone(), id.output(index));
            node.outputs.push(Output { name, fact, is_narrowed: false });
        }
        nodes.push(Arc::new(node));
        Ok(id)
    }

    /// What is known of the outputs of `op` on `inputs`.
    pub fn infer(&self, op: &Op, inputs: &[Option<Fact>]) -> Result<Vec<Fact>> {
        let present = || inputs.iter().flatten().cloned().collect::<Vec<_>>();
        match op {
            Op::Rule(rule) => rule.infer(&inputs.iter().map(Option::as_ref).collect::<Vec<_>>()),
            Op::Effect(effect) => effect.check(&present()).map(|()| effect.results.to_vec()),
            Op::Loop(repeated) => repeated.infer(&present()),
            Op::If(_, [otherwise, then]) => {
                ensure!(
                    then.len() == otherwise.len(),
                    "the branches give {} and {} results",
                    then.len(),
                    otherwise.len()
                );
                let either = |(&a, &b)| {
                    let (a, b) = (self.fact(a), self.fact(b));
                    ensure!(a.dtype == b.dtype, InvalidType, "one branch gives {a}, and the other {b}");
                    Ok(a.either(&b))
                };
                then.iter().zip(otherwise).map(either).collect()
            }
            _ => Err(error!(InvalidArgument, "the types of its outputs must be given")),
        }
    }

    /// Declares these sizes of tensor `id`, which say all that its fact does. Later nodes are inferred from them.
    pub fn narrow(&self, id: TensorId, dims: Dims) {
        let nodes = &mut self.write().nodes;
        let output = &mut Arc::make_mut(&mut nodes[id.node.0 as usize]).outputs[id.index as usize];
        (output.fact.dims, output.is_narrowed) = (Some(dims), true);
    }

    /// The nodes that read tensor `id`.
    pub fn consumers(&self, id: TensorId) -> Vec<NodeId> {
        let reads = |node: &Node| {
            node.inputs.contains(&Some(id))
                || matches!(&node.op, Op::If(_, branches) if branches.iter().any(|results| results.contains(&id)))
        };
        let nodes = &self.read().nodes;
        (id.node.0..nodes.len() as u32).filter(|&at| reads(&nodes[at as usize])).map(NodeId).collect()
    }

    /// Notes what a file calls the axes of input `id`. Plans check a name before they rely on it.
    pub fn name_axes(&self, id: TensorId, names: AxisNames) {
        self.write().axis_names.insert(id, names);
    }

    /// What [`Graph::name_axes`] was given for `id`, or nothing.
    pub fn axis_names(&self, id: TensorId) -> AxisNames {
        self.read().axis_names.get(&id).cloned().unwrap_or_default()
    }

    /// Starts a choice on `predicate`, within `parent`. Add the nodes of its branches, then an [`Op::If`].
    pub fn add_cond(&self, predicate: TensorId, parent: Option<Branch>) -> Result<CondId> {
        ensure!(
            self.enclosing(parent).len() < MAX_NESTING,
            "branches are nested more than {MAX_NESTING} deep"
        );
        let conds = &mut self.write().conds;
        conds.push(Cond { predicate, parent });
        Ok(CondId(conds.len() as u32 - 1))
    }

    /// An error unless a tensor like this can be a predicate.
    pub fn check_predicate(fact: &Fact) -> Result<()> {
        ensure!(fact.dtype == DType::Bool, InvalidType, "a condition must be bool, but got {fact}");
        ensure!(
            fact.count().is_none_or(|count| count == 1),
            "a condition must have one element, but got {fact}"
        );
        Ok(())
    }

    /// The choice `id`.
    pub fn cond(&self, id: CondId) -> Cond {
        self.read().conds[id.0 as usize]
    }

    /// `branch` and those around it, outermost first.
    pub fn enclosing(&self, branch: Option<Branch>) -> Vec<Branch> {
        let mut chain: Vec<Branch> =
            std::iter::successors(branch, |branch| self.cond(branch.cond).parent).collect();
        chain.reverse();
        chain
    }

    /// The nodes that `wanted` may need, whichever branches are taken, short of what `is_given`.
    pub fn ancestors(
        &self,
        wanted: impl IntoIterator<Item = Target>,
        mut is_given: impl FnMut(Target) -> bool,
    ) -> BTreeSet<NodeId> {
        let (mut nodes, mut stack) = (BTreeSet::new(), Vec::from_iter(wanted));
        while let Some(target) = stack.pop() {
            if is_given(target) || !nodes.insert(target.node()) {
                continue;
            }
            stack.extend(self.needs(&self.node(target.node())));
        }
        nodes
    }

    /// What `node` may need, in the order of a run: its branch's predicate, its controls, its inputs, and for
    /// an `If` the results of both branches.
    pub fn needs(&self, node: &Node) -> Vec<Target> {
        let predicate = node.branch.map(|branch| Target::Tensor(self.cond(branch.cond).predicate));
        let results = if let Op::If(_, branches) = &node.op { &branches[..] } else { &[] };
        let tensors = node.inputs.iter().flatten().chain(results.iter().rev().flatten()).copied();
        let controls = node.controls.iter().copied().map(Target::Node);
        predicate.into_iter().chain(controls).chain(tensors.map(Target::Tensor)).collect()
    }

    /// If `id` is a scalar, lets one element of any rank be fed for it.
    pub fn allow_any_rank(&self, id: TensorId) {
        if self.fact(id).rank() == Some(0) {
            self.write().any_rank.insert(id);
        }
    }

    /// Whether `id` is a scalar for which that [is allowed](Graph::allow_any_rank).
    pub fn allows_any_rank(&self, id: TensorId) -> bool {
        self.read().any_rank.contains(&id)
    }

    /// The number of choices.
    pub fn cond_count(&self) -> usize {
        self.read().conds.len()
    }

    /// The number of nodes.
    pub fn node_count(&self) -> usize {
        self.read().nodes.len()
    }

    /// The node `id`.
    pub fn node(&self, id: NodeId) -> Arc<Node> {
        self.read().nodes[id.0 as usize].clone()
    }

    /// What is known of tensor `id`.
    pub fn fact(&self, id: TensorId) -> Fact {
        self.node(id.node).outputs[id.index as usize].fact.clone()
    }

    /// The name of tensor `id`.
    pub fn name(&self, id: TensorId) -> Arc<str> {
        self.node(id.node).outputs[id.index as usize].name.clone()
    }

    /// The name of a tensor or a node.
    pub fn name_of(&self, target: Target) -> Arc<str> {
        match target {
            Target::Tensor(id) => self.name(id),
            Target::Node(id) => self.node(id).name.clone(),
        }
    }

    /// The tensor, or failing that the node, called `name`.
    pub fn find(&self, name: &str) -> Result<Target> {
        let found = self.read().names.find(name);
        found.ok_or_else(|| self.not_found(name))
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Result<TensorId> {
        let found = self.read().names.tensors.get(name).copied();
        found.ok_or_else(|| self.not_found(name))
    }

    /// A file does not say how many outputs an op has, so one that Hilt lacks has only those that are read.
    fn not_found(&self, name: &str) -> Error {
        let output = name.rsplit_once(':').filter(|(_, index)| index.parse::<u16>().is_ok());
        match self.missing_ops(output.and_then(|(node, _)| self.node_named(node))).first() {
            Some(op) => error!(Unimplemented, "{name:?} comes from what Hilt does not support: {op}"),
            None => self.read().names.not_found(name),
        }
    }

    /// Has the error for a `name` that is not there end with `hint`.
    pub fn hint_at(&self, name: String, hint: String) {
        self.write().names.hints.insert(name, hint);
    }

    /// The node called `name`.
    pub fn node_named(&self, name: &str) -> Option<NodeId> {
        self.read().names.nodes.get(name).copied()
    }

    /// What Hilt lacks to run `nodes`, in order and each once.
    pub fn missing_ops(&self, nodes: impl IntoIterator<Item = NodeId>) -> Vec<String> {
        let describe = |id| match &self.node(id).op {
            Op::Missing(what) => vec![what.to_string()],
            _ => self.named_resource(id).and_then(|spec| spec.lacks.get().cloned()).unwrap_or_default(),
        };
        nodes.into_iter().flat_map(describe).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The error of a run of `nodes` that has come to one that Hilt lacks.
    pub fn missing_error(&self, nodes: impl IntoIterator<Item = NodeId>) -> Error {
        error!(
            Unimplemented,
            "this run needs what Hilt does not support: {}",
            self.missing_ops(nodes).join("; ")
        )
    }
}
