//! ONNX models. Subgraphs become branches of the one graph, so their tensors keep their names too.
//!
//! A node's origin is its position in its graph, after those of each enclosing node and attribute.

mod ops;
mod order;
mod proto;
mod values;

use std::collections::{HashMap, HashSet};

use hilt_core::{DType, ErrorKind, Fact, Result, ensure, error};
use hilt_graph::{Branch, Graph, NewNode, Op, Site, TensorId};
use prost::Message;

use crate::Model;
use crate::source::Source;

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

pub(crate) fn load(source: &Source) -> Result<Model> {
    let damaged = |cause: &dyn std::fmt::Display| {
        error!(InvalidArgument, "not an ONNX model, or a damaged one: {cause}")
    };
    let model = proto::Model::decode(source.bytes.clone()).map_err(|cause| damaged(&cause))?;
    let top = model.graph.as_ref().ok_or_else(|| damaged(&"it has no graph"))?;
    ensure!(!model.opset_import.is_empty(), "{}", damaged(&"it names no opset"));
    let opset =
        model.opset_import.iter().find(|opset| is_standard(&opset.domain)).map_or(0, |opset| opset.version);
    let reserved = top.node.iter().flat_map(|node| &node.output).map(String::as_str).collect();
    let mut importer = Importer {
        source,
        opset,
        graph: Graph::default(),
        scopes: Vec::new(),
        reserved,
        unsure: HashSet::new(),
        path: Vec::new(),
    };
    let (inputs, outputs) = importer.subgraph(top, None)?;
    Ok(Model { graph: importer.graph, inputs, outputs })
}

/// One of the file's graphs, as far as it has been read.
struct Scope<'a> {
    branch: Option<Branch>,
    tensors: HashMap<&'a str, TensorId>,
    declared: HashMap<&'a str, &'a proto::ValueInfo>,
}

struct Importer<'a> {
    source: &'a Source,
    opset: i64,
    graph: Graph,
    scopes: Vec<Scope<'a>>,
    /// The outermost graph's names, which it keeps even if a branch uses one first.
    reserved: HashSet<&'a str>,
    /// Tensors whose dtypes are guesses, as they come from a node that cannot run.
    unsure: HashSet<TensorId>,
    /// The origin of what is being read.
    path: Vec<u32>,
}

/// An op, with what is known of its outputs if that is not to be inferred.
type Imported = Result<(Op, Option<Vec<Fact>>)>;

fn single((op, fact): (Op, Option<Fact>)) -> (Op, Option<Vec<Fact>>) {
    (op, fact.map(|fact| vec![fact]))
}

impl<'a> Importer<'a> {
    /// Adds the nodes of `proto`, and returns its inputs and outputs.
    fn subgraph(
        &mut self,
        proto: &'a proto::Graph,
        branch: Option<Branch>,
    ) -> Result<(Vec<TensorId>, Vec<TensorId>)> {
        ensure!(proto.sparse_initializer.is_empty(), Unimplemented, "sparse initializers are not supported");
        let declared =
            proto.value_info.iter().chain(&proto.output).map(|info| (info.name.as_str(), info)).collect();
        self.scopes.push(Scope { branch, tensors: HashMap::new(), declared });
        let result = self.contents(proto, branch);
        self.scopes.pop();
        result
    }

    fn contents(
        &mut self,
        proto: &'a proto::Graph,
        branch: Option<Branch>,
    ) -> Result<(Vec<TensorId>, Vec<TensorId>)> {
        let declared: HashMap<&str, _> =
            proto.input.iter().map(|input| (input.name.as_str(), input)).collect();
        for tensor in &proto.initializer {
            // One that is also an input is a default, for which any value of the declared shape can be fed.
            let wider = declared.get(tensor.name.as_str()).and_then(|input| values::fact(input).ok());
            let op = values::constant(tensor, self.source).map(|(op, fact)| {
                let own = fact.clone().or_else(|| self.graph.infer(&op, &[]).ok()?.pop());
                let widens = |wider: &Fact| {
                    own.as_ref().is_some_and(|own| {
                        own.dtype == wider.dtype
                            && own.dims != wider.dims
                            && own.either(wider).dims == wider.dims
                    })
                };
                single((op, wider.filter(widens).or(fact)))
            });
            self.add(&tensor.name, "Constant", op, Vec::new(), std::slice::from_ref(&tensor.name))?;
        }
        let mut inputs = Vec::new();
        let defaults: HashSet<&str> = proto.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
        for input in proto.input.iter().filter(|input| !defaults.contains(input.name.as_str())) {
            ensure!(branch.is_none(), "a branch cannot have inputs, but has {:?}", input.name);
            let op = values::fact(input).map(|fact| (Op::Placeholder, Some(vec![fact])));
            self.add(&input.name, "Placeholder", op, Vec::new(), std::slice::from_ref(&input.name))?;
            inputs.push(self.find(&input.name)?);
        }
        for position in order::sorted(&proto.node) {
            self.within(position as u32, |importer| importer.node(&proto.node[position], branch))?;
        }
        Ok((inputs, proto.output.iter().map(|output| self.find(&output.name)).collect::<Result<_>>()?))
    }

    fn within<T>(&mut self, position: u32, read: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(position);
        let result = read(self);
        self.path.pop();
        result
    }

    fn find(&self, name: &str) -> Result<TensorId> {
        let found = self.scopes.iter().rev().find_map(|scope| scope.tensors.get(name).copied());
        found.ok_or_else(|| error!(InvalidArgument, "tensor {name:?} is used before anything defines it"))
    }

    fn node(&mut self, node: &'a proto::Node, branch: Option<Branch>) -> Result<()> {
        let inputs = node.input.iter().map(|name| (!name.is_empty()).then(|| self.find(name)).transpose());
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let op_type = if is_standard(&node.domain) {
            node.op_type.clone()
        } else {
            format!("{}.{}", node.domain, node.op_type)
        };
        let op = match op_type.as_str() {
            _ if is_standard(&node.domain) && !ops::OPSETS.contains(&self.opset) => {
                Err(error!(Unimplemented, "opset {} is not in {:?}", self.opset, ops::OPSETS))
            }
            "Constant" if inputs.is_empty() => {
                values::constant_node(&node.attribute, self.source).map(single)
            }
            "If" => self.choice(node, &inputs, branch),
            _ => ops::rule(&op_type, self.opset, node).map(|rule| (Op::Rule(rule), None)),
        };
        self.add(if node.name.is_empty() { &op_type } else { &node.name }, &op_type, op, inputs, &node.output)
    }

    fn choice(
        &mut self,
        node: &'a proto::Node,
        inputs: &[Option<TensorId>],
        parent: Option<Branch>,
    ) -> Imported {
        let &[Some(predicate)] = inputs else { return Err(error!(InvalidArgument, "expected one input")) };
        const BRANCHES: [&str; 2] = ["else_branch", "then_branch"];
        if let Some(other) =
            node.attribute.iter().find(|attribute| !BRANCHES.contains(&attribute.name.as_str()))
        {
            return Err(error!(Unimplemented, "attribute {:?} is not supported", other.name));
        }
        let cond = self.graph.add_cond(predicate, parent)?;
        let mut results = [Vec::new(), Vec::new()];
        for when in [true, false] {
            let name = BRANCHES[usize::from(when)];
            let found = (0..).zip(&node.attribute).find(|(_, attribute)| attribute.name == name);
            let body = found.and_then(|(position, attribute)| Some((position, attribute.g.as_ref()?)));
            let (position, body) =
                body.ok_or_else(|| error!(InvalidArgument, "attribute {name:?} is missing"))?;
            results[usize::from(when)] =
                self.within(position, |importer| importer.subgraph(body, Some(Branch { cond, when })))?.1;
        }
        // A result that cannot be computed says nothing of what the other branch gives.
        let sure = |side: usize| {
            let pairs = results[side].iter().enumerate();
            pairs
                .map(|(index, own)| {
                    *results[1 - side].get(index).filter(|_| self.unsure.contains(own)).unwrap_or(own)
                })
                .collect()
        };
        let facts = self.graph.infer(&Op::If(cond, [sure(0), sure(1)]), &[])?;
        let facts = facts.into_iter().zip(results[0].iter().zip(&results[1]));
        let facts = facts.map(|(fact, (a, b))| {
            if self.unsure.contains(a) || self.unsure.contains(b) {
                Fact::new(fact.dtype, None)
            } else {
                fact
            }
        });
        Ok((Op::If(cond, results.clone()), Some(facts.collect())))
    }

    /// Adds a node. What Hilt lacks, and a fault in a branch that may never be taken, fail only when it runs.
    fn add(
        &mut self,
        name: &str,
        op_type: &str,
        op: Imported,
        inputs: Vec<Option<TensorId>>,
        outputs: &'a [String],
    ) -> Result<()> {
        let about =
            |error: hilt_core::Error| error.about(format_args!("node {name:?} ({})", op_type.escape_debug()));
        let scope = self.scopes.len() - 1;
        let branch = self.scopes[scope].branch;
        let tainted = inputs.iter().flatten().any(|input| self.unsure.contains(input));
        let given: Vec<Option<Fact>> =
            inputs.iter().map(|input| input.map(|id| self.graph.fact(id))).collect();
        let inferred =
            op.and_then(|(op, facts)| match (facts.map_or_else(|| self.graph.infer(&op, &given), Ok), &op) {
                (Ok(facts), _) => Ok((op, facts, tainted)),
                (Err(error), Op::Rule(rule))
                    if tainted || (branch.is_some() && error.kind() != ErrorKind::Unimplemented) =>
                {
                    let facts = rule.guess(&given.iter().map(Option::as_ref).collect::<Vec<_>>());
                    Ok((op, facts, true))
                }
                (Err(error), _) => Err(error),
            });
        let (op, mut facts, unsure) = match inferred {
            Err(error) if error.kind() == ErrorKind::Unimplemented => {
                let op_type = op_type.escape_debug();
                let what = if error.to_string() == ops::UNKNOWN_OP {
                    op_type.to_string()
                } else {
                    format!("{op_type} ({error})")
                };
                (Op::Missing(what.into()), vec![Fact::new(DType::F32, None); outputs.len()], true)
            }
            Err(error) if inputs.is_empty() => return Err(about(error)),
            other => other.map_err(|error| {
                about(error).note(format_args!(
                    "inputs: {}",
                    given.iter().flatten().map(Fact::to_string).collect::<Vec<_>>().join(", ")
                ))
            })?,
        };
        if outputs.len() > facts.len() {
            return Err(about(error!(
                InvalidArgument,
                "it has {} outputs, but {} are named",
                facts.len(),
                outputs.len()
            )));
        }
        let mut guessed = vec![unsure; facts.len()];
        for (index, output) in outputs.iter().enumerate().filter(|_| unsure && branch.is_none()) {
            if let Some(fact) =
                self.scopes[scope].declared.get(output.as_str()).and_then(|info| values::fact(info).ok())
            {
                (facts[index], guessed[index]) = (fact, false);
            }
        }

        let yields =
            |name: &String| branch.is_some() && !name.is_empty() && self.reserved.contains(name.as_str());
        let output_names = outputs
            .iter()
            .map(|name| if yields(name) { format!("{name}_in_branch") } else { name.clone() })
            .collect();
        let origin = if self.path.len() % 2 == 1 { self.path[..].into() } else { Box::default() };
        let new = NewNode {
            inputs,
            facts: Some(facts),
            output_names,
            site: Site { name: name.into(), branch, origin, ..Site::default() },
            ..NewNode::new(op_type, op, &[])
        };
        let id = self.graph.add(new)?;
        self.unsure.extend((0..guessed.len()).filter(|&index| guessed[index]).map(|index| id.output(index)));
        for (index, output) in outputs.iter().enumerate().filter(|(_, output)| !output.is_empty()) {
            let earlier = self.scopes[scope].tensors.insert(output, id.output(index));
            ensure!(earlier.is_none(), "tensor {output:?} is defined twice");
        }
        Ok(())
    }
}
