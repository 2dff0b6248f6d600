//! Adding one of the file's nodes. What Hilt lacks, and a fault in a branch that may never be taken, fail
//! only when they run.

use hilt_core::{DType, Error, ErrorKind, Fact, Result, ensure, error};
use hilt_graph::{Attr, Attrs, NewNode, Op, Rule, Site, TensorId};

use super::ops::{self, Holder};
use super::{Importer, domain, proto, values};

/// An op, with what is known of its outputs if that is not to be inferred.
pub(super) struct Described {
    pub op: Op,
    pub facts: Option<Vec<Fact>>,
    pub holders: Vec<Option<Holder>>,
}

impl Described {
    pub fn single(op: Op, fact: Option<Fact>, holder: Option<Holder>) -> Described {
        Described { op, facts: fact.map(|fact| vec![fact]), holders: vec![holder] }
    }
}

type Inputs = Vec<Option<TensorId>>;

impl Importer<'_> {
    pub(super) fn node(&mut self, node: &proto::Node) -> Result<()> {
        let node = &*self.bound(node);
        let mut inputs =
            node.input.iter().map(|name| self.find_optional(name)).collect::<Result<Inputs>>()?;
        let operators = ops::Domain::find(domain(&node.domain), self.opset(&node.domain));
        let described = match (self.function(node), operators) {
            (Some(function), _) => {
                self.expanded(node, &mut inputs, |reader, given| reader.call(function, node, given))
            }
            (_, Err(lacking)) => Err(lacking),
            (_, Ok(operators)) => match (domain(&node.domain) == domain(""), &*node.op_type) {
                (true, "Constant") if inputs.is_empty() => {
                    values::constant_node(&node.attribute, self.file.source)
                        .map(|(op, fact)| Described::single(op, fact, None))
                }
                (true, "If") => self.choice(node, &inputs),
                (true, "Loop" | "Scan" | "SequenceMap") => {
                    self.expanded(node, &mut inputs, |reader, given| reader.repetition(node, given))
                }
                _ => self.operator(operators, node, &mut inputs),
            },
        };
        self.add(node, described, inputs)
    }

    fn operator(
        &mut self,
        operators: &ops::Domain,
        node: &proto::Node,
        inputs: &mut Inputs,
    ) -> Result<Described> {
        let known =
            |id: &Option<TensorId>| id.map(|id| (self.graph.fact(id), self.holders.get(&id).cloned()));
        let (opset, outputs) = (self.opset(&node.domain), node.output.len());
        let mut site =
            ops::Site { opset, outputs, inputs: inputs.iter().map(known).collect(), ..Default::default() };
        let rule = ops::rule(
            operators,
            &node.op_type,
            &values::inlined(&node.attribute, self.file.source)?,
            &mut site,
        )?;
        if let Some(seed) = site.draws {
            let attrs = [("seed", seed), ("reader", Some(self.graph.node_count() as i64))];
            let attrs = attrs.into_iter().filter_map(|(name, value)| Some((name.into(), Attr::Int(value?))));
            let key = hilt_graph::ops::op("RandomKey", Attrs(attrs.collect()))?;
            inputs.insert(0, Some(self.part(node, NewNode::new("RandomKey", key, &[]))?[0]));
        }
        Ok(Described::single(Op::Rule(rule), None, site.gives))
    }

    /// The last of several nodes that `expand` makes of one. It reads the node's own inputs, and all that its
    /// subgraphs do, so that a debugger sees them; and then the results, which it passes on.
    fn expanded(
        &mut self,
        node: &proto::Node,
        inputs: &mut Inputs,
        expand: impl FnOnce(&mut Self, &[Option<TensorId>]) -> Result<Vec<TensorId>>,
    ) -> Result<Described> {
        let (results, count) = (expand(self, inputs), node.output.len());
        let captured = super::order::captured_by(node).into_iter().map(|name| self.find_optional(name));
        inputs.extend(captured.collect::<Result<Inputs>>()?);
        inputs.retain(Option::is_some);
        let results = match results {
            Err(error) if error.kind() != ErrorKind::Unimplemented && self.is_tainted(inputs) => {
                let op = Op::Rule(Rule::many(0..=Rule::ANY, count, move |_| Err(error.clone())));
                return Ok(Described { op, facts: None, holders: Vec::new() });
            }
            results => results?,
        };
        let first = inputs.len();
        inputs.extend(results.iter().copied().map(Some));
        Ok(Described {
            op: Op::Rule(Rule::many(0..=Rule::ANY, results.len(), move |args| {
                Ok(args.all()[first..].to_vec())
            })),
            facts: None,
            holders: results.iter().map(|id| self.holders.get(id).cloned()).collect(),
        })
    }

    pub(super) fn name_of(&self, node: &proto::Node) -> String {
        self.prefixed(if node.name.is_empty() { &node.op_type } else { &node.name })
    }

    /// Adds a node that does a part of the work of `whole`, and returns its outputs.
    pub(super) fn part(&mut self, whole: &proto::Node, new: NewNode) -> Result<Vec<TensorId>> {
        let name = format!("{}/{}", self.name_of(whole), new.op_type);
        let id = self
            .graph
            .add(NewNode { site: Site { name, branch: self.setting.branch, ..new.site }, ..new })?;
        Ok((0..self.graph.node(id).outputs.len()).map(|index| id.output(index)).collect())
    }

    fn is_tainted(&self, inputs: &Inputs) -> bool {
        inputs.iter().flatten().any(|input| self.unsure.contains(input))
    }

    fn lacking(&self, node: &proto::Node, cause: &Error) -> Op {
        let [op_type, domain_name] = [&node.op_type, domain(&node.domain)].map(str::escape_debug);
        let cause = if cause.to_string() == ops::UNKNOWN_OP { String::new() } else { format!(": {cause}") };
        Op::Missing(
            format!("{op_type} (domain {domain_name}, version {}{cause})", self.opset(&node.domain)).into(),
        )
    }

    pub(super) fn add(
        &mut self,
        node: &proto::Node,
        described: Result<Described>,
        inputs: Inputs,
    ) -> Result<()> {
        let (name, outputs, branch) = (self.name_of(node), &node.output, self.setting.branch);
        let op_type = match domain(&node.domain) == domain("") {
            true => node.op_type.clone(),
            false => format!("{}.{}", node.domain, node.op_type),
        };
        let about = |error: Error| error.about(format_args!("node {name:?} ({})", op_type.escape_debug()));
        let (tainted, mut holders) = (self.is_tainted(&inputs), Vec::new());
        let given: Vec<Option<Fact>> =
            inputs.iter().map(|input| input.map(|id| self.graph.fact(id))).collect();
        let inferred = described.and_then(|Described { op, facts, holders: found }| {
            holders = found;
            match (facts.map_or_else(|| self.graph.infer(&op, &given), Ok), &op) {
                (Ok(facts), _) => Ok((op, facts, tainted)),
                (Err(error), Op::Rule(rule))
                    if tainted || (branch.is_some() && error.kind() != ErrorKind::Unimplemented) =>
                {
                    let facts = rule.guess(&given.iter().map(Option::as_ref).collect::<Vec<_>>());
                    Ok((op, facts, true))
                }
                (Err(error), _) => Err(error),
            }
        });
        let (op, mut facts, unsure) = match inferred {
            Err(error) if error.kind() == ErrorKind::Unimplemented => {
                (self.lacking(node, &error), vec![Fact::new(DType::F32, None); outputs.len()], true)
            }
            Err(error) if inputs.is_empty() => return Err(about(error)),
            other => other.map_err(|error| {
                let inputs: Vec<String> = given.iter().flatten().map(Fact::to_string).collect();
                about(error).note(format_args!("inputs: {}", inputs.join(", ")))
            })?,
        };
        let (has, named) =
            (facts.len(), outputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        if named > has {
            return Err(about(error!(InvalidArgument, "it has {has} outputs, but {named} are named")));
        }
        let (scope, mut guessed) = (self.scopes.len() - 1, vec![unsure; has]);
        for (index, output) in outputs[..named].iter().enumerate().filter(|_| unsure && branch.is_none()) {
            if let Some(fact) = self.scopes[scope].declared.get(output) {
                (facts[index], guessed[index]) = (fact.clone(), false);
            }
        }

        let is_inner = branch.is_some() || self.setting.call.is_some();
        let output_name = |name: &String| match self.prefixed(name) {
            _ if name.is_empty() => String::new(),
            name if is_inner && self.reserved.contains(&*name) => format!("{name}_in_branch"),
            name => name,
        };
        let origin =
            self.setting.origin.as_deref().filter(|path| path.len() % 2 == 1).unwrap_or_default().into();
        let id = self.graph.add(NewNode {
            inputs,
            facts: Some(facts),
            output_names: outputs.iter().map(output_name).collect(),
            site: Site { name, branch, origin, ..Site::default() },
            ..NewNode::new(&op_type, op, &[])
        })?;
        self.unsure.extend((0..has).filter(|&index| guessed[index]).map(|index| id.output(index)));
        self.holders.extend(
            holders.into_iter().enumerate().filter_map(|(index, holder)| Some((id.output(index), holder?))),
        );
        for (index, output) in outputs.iter().enumerate().filter(|(_, output)| !output.is_empty()) {
            let earlier = self.scopes[scope].tensors.insert(output.clone(), Some(id.output(index)));
            ensure!(earlier.is_none(), "tensor {output:?} is defined twice");
        }
        Ok(())
    }
}
