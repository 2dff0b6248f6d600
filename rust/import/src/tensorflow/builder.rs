//! Adding nodes to a graph. Whatever is wrong with one of the file's nodes fails only the runs that need it,
//! as most of a saved graph is there for training.

use std::collections::HashMap;

use hilt_core::{DType, Error, ErrorKind, Fact, Result, ensure};
use hilt_graph::effect::Saved;
use hilt_graph::{Branch, Graph, NewNode, NodeId, Op, Rule, Site, TensorId};

use super::assets::Assets;
use super::bundle::Key;
use super::flow::MAX_DEPTH;
use super::known::{Kind, Known, Made};
use super::library::Library;
use super::order::{Flows, Writes};
use crate::source::Source;

/// What all the graphs of one file share.
pub struct File<'a> {
    pub source: &'a Source,
    pub assets: Assets,
    pub library: Library,
    /// The version of the format that it was written in.
    pub producer: i32,
    /// Where the caller wants it: the start of each name, a device and so on.
    pub site: Site,
    /// The outermost graph's nodes, whose names no other may take.
    pub reserved: &'a HashMap<String, usize>,
}

/// Where a node of the file goes.
#[derive(Clone)]
pub struct Place {
    pub name: String,
    pub branch: Option<Branch>,
    pub controls: Vec<NodeId>,
    /// The calls and loops around it.
    pub depth: usize,
    /// Whether `name` is one of the outermost graph's.
    pub is_outermost: bool,
}

impl Place {
    /// The place of a node that does a part of this one's work.
    pub fn part(&self, what: &str) -> Place {
        Place { name: format!("{}/{what}", self.name), is_outermost: false, ..self.clone() }
    }

    /// An error unless a loop or a call may be here.
    pub fn check_depth(&self) -> Result<()> {
        ensure!(
            self.depth < MAX_DEPTH,
            Unimplemented,
            "loops and calls are nested more than {MAX_DEPTH} deep"
        );
        Ok(())
    }

    pub fn after(mut self, nodes: &[NodeId]) -> Place {
        self.controls.extend(nodes);
        self
    }
}

/// What tells what a checkpoint has, under which names, and what is set on loading.
#[derive(Default)]
pub struct Ledger {
    /// Each variable's handle, the node that has its name, what it holds and what it starts with.
    pub variables: Vec<(TensorId, NodeId, Fact, Saved)>,
    /// Each assignment, with the origins of its handle and its value.
    pub assignments: Vec<(NodeId, TensorId, TensorId)>,
    /// The same for what gives a table all its keys and values.
    pub imports: Vec<(NodeId, TensorId, [TensorId; 2])>,
    /// The outputs of each `RestoreV2`.
    pub restored: HashMap<TensorId, Key>,
}

/// Builds one [`Graph`]: the model's, or a loop's.
pub struct Builder<'a> {
    pub file: &'a File<'a>,
    pub graph: &'a Graph,
    pub ledger: Ledger,
    pub writes: Writes,
    pub flows: Flows,
}

/// The rule that gives its operands.
pub fn passing(count: usize) -> Op {
    Op::Rule(Rule::many(0..=Rule::ANY, count, move |args| Ok(args.all()[..count].to_vec())))
}

pub fn ids(tensors: &[Known]) -> Vec<TensorId> {
    tensors.iter().map(|tensor| tensor.id).collect()
}

impl<'a> Builder<'a> {
    pub fn new(file: &'a File<'a>, graph: &'a Graph) -> Self {
        Builder { file, graph, ledger: Ledger::default(), writes: Writes::default(), flows: Flows::default() }
    }

    pub fn add(&self, place: &Place, new: NewNode) -> Result<NodeId> {
        let (File { site, reserved, .. }, mut name) = (self.file, place.name.clone());
        while !place.is_outermost && reserved.contains_key(&name) {
            name.push('_');
        }
        let mut controls = place.controls.clone();
        controls.sort_unstable();
        controls.dedup();
        let given: Vec<Option<Fact>> =
            new.inputs.iter().map(|input| input.map(|id| self.graph.fact(id))).collect();
        let facts = match (&new.facts, &new.op) {
            (None, Op::Rule(rule)) => {
                let given: Vec<_> = given.iter().map(Option::as_ref).collect();
                match rule.infer(&given) {
                    Err(error) if error.kind() == ErrorKind::Unimplemented => return Err(error),
                    inferred => Some(inferred.unwrap_or_else(|_| rule.guess(&given))),
                }
            }
            // The graph would name the node in an error, as will the run that meets it.
            (None, op) => Some(self.graph.infer(op, &given)?),
            _ => new.facts,
        };
        let name = format!("{}{name}", site.name);
        let site = Site { name, controls, branch: place.branch, device: site.device, ..Site::default() };
        self.graph.add(NewNode { facts, site, ..new }).inspect(|&id| self.writes.note(self.graph, id))
    }

    /// The outputs of node `id`, of which the first are of these `kinds`.
    pub fn made(&self, id: NodeId, kinds: &[Kind]) -> Made {
        let output = |index| Known::new(id.output(index), kinds.get(index).cloned().unwrap_or_default());
        Made {
            outputs: (0..self.graph.node(id).outputs.len()).map(output).collect(),
            node: Some(id),
            effects: vec![id],
        }
    }

    /// The first output of `rule`, as a part of the node at `place`.
    pub fn step(&self, place: &Place, what: &str, rule: Rule, inputs: &[TensorId]) -> Result<TensorId> {
        Ok(self.add(&place.part(what), NewNode::new(what, Op::Rule(rule), inputs))?.output(0))
    }

    /// A node that gives `tensors` again.
    pub fn pass(&self, place: &Place, op_type: &str, tensors: &[Known]) -> Result<Made> {
        self.pass_as(place, op_type, tensors, Vec::new())
    }

    /// The same, under these names.
    pub fn pass_as(
        &self,
        place: &Place,
        op_type: &str,
        tensors: &[Known],
        output_names: Vec<String>,
    ) -> Result<Made> {
        let facts = Some(tensors.iter().map(|tensor| self.graph.fact(tensor.id)).collect());
        let id = self.add(
            place,
            NewNode { facts, output_names, ..NewNode::new(op_type, passing(tensors.len()), &ids(tensors)) },
        )?;
        let outputs = tensors
            .iter()
            .enumerate()
            .map(|(index, tensor)| Known { id: id.output(index), ..tensor.clone() });
        Ok(Made { outputs: outputs.collect(), node: Some(id), effects: vec![id] })
    }

    /// The name of output `index` of the node that `first` stands for.
    pub fn sibling(&self, first: &Made, index: usize) -> Vec<String> {
        first.node.iter().map(|&node| format!("{}:{index}", self.graph.node(node).name)).collect()
    }

    /// One of the file's nodes, which `part` makes from the outputs at some positions. It is several if an
    /// output needs an op that Hilt lacks, so that the others can still be fetched.
    pub fn divided(
        &self,
        place: &Place,
        is_lacking: &[bool],
        part: impl Fn(&Place, std::ops::Range<usize>, Vec<String>) -> Result<Made>,
    ) -> Result<Made> {
        if !is_lacking.contains(&true) {
            return part(place, 0..is_lacking.len(), Vec::new());
        }
        let mut made = part(place, 0..1, Vec::new())?;
        for index in 1..is_lacking.len() {
            let names = self.sibling(&made, index);
            made.outputs
                .extend(part(&place.part(&format!("output_{index}")), index..index + 1, names)?.outputs);
        }
        Ok(made)
    }

    /// For each node from the `first` on, whether it needs a missing op or one of the `tainted` among them.
    pub fn lacking(&self, first: usize, tainted: &[NodeId]) -> impl Fn(NodeId) -> bool + use<> {
        let mut lacks = vec![false; self.graph.node_count() - first];
        tainted.iter().for_each(|id| lacks[id.0 as usize - first] = true);
        let at = move |id: NodeId| (id.0 as usize).checked_sub(first);
        for index in 0..lacks.len() {
            let node = self.graph.node(NodeId((first + index) as u32));
            let inherits =
                self.graph.needs(&node).iter().any(|need| at(need.node()).is_some_and(|index| lacks[index]));
            lacks[index] |= inherits || matches!(node.op, Op::Missing(_));
        }
        move |id| at(id).is_some_and(|index| lacks[index])
    }

    /// A node with outputs of these `dtypes` that fails when it is needed, because of `error`.
    pub fn failing(
        &self,
        place: &Place,
        op_type: &str,
        inputs: &[TensorId],
        dtypes: &[DType],
        error: Error,
    ) -> Result<Made> {
        let op = match (error.kind(), error.to_string()) {
            (ErrorKind::ResourceExhausted, _) => return Err(error),
            (ErrorKind::Unimplemented, cause) if cause.is_empty() => {
                Op::Missing(op_type.escape_debug().to_string().into())
            }
            (ErrorKind::Unimplemented, cause) => {
                Op::Missing(format!("{} ({cause})", op_type.escape_debug()).into())
            }
            _ => Op::Rule(Rule::many(0..=Rule::ANY, dtypes.len(), move |_| Err(error.clone()))),
        };
        let facts = Some(dtypes.iter().map(|&dtype| Fact::new(dtype, None)).collect());
        Ok(self.made(self.add(place, NewNode { facts, ..NewNode::new(op_type, op, inputs) })?, &[]))
    }
}
