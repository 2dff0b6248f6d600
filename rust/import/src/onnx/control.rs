//! `If`, and the operators that repeat a body. `Scan` and `SequenceMap` are loops that are handed one item of
//! each of some inputs at every step.

use std::sync::Arc;

use hilt_core::{DType, Fact, Result, Tensor, UNKNOWN, ensure, error};
use hilt_graph::library::axis;
use hilt_graph::{Attrs, Branch, Function, Graph, Loop, NewNode, NodeId, Op, Rule, TensorId};

use super::functions::MAX_DEPTH;
use super::nodes::Described;
use super::ops::{self, Holder};
use super::{Importer, Scope, Setting, order, parameters, proto, values};

/// What each level of loops counts towards [`MAX_DEPTH`]. A body may be read twice.
const LOOP_DEPTH: usize = 4;

/// What one loop is given.
#[derive(Default)]
struct Repetition {
    /// An `int64` scalar: the most steps.
    trips: Option<TensorId>,
    /// Only a `Loop` has one. Its body is also given the step and the condition, and gives the next
    /// condition.
    condition: Option<TensorId>,
    carried: Vec<TensorId>,
    /// What each step is handed an item of, with the rule that picks it from that and the step.
    scanned: Vec<(TensorId, Rule)>,
}

/// Lists, with what is known of their items.
type Lists = Vec<(TensorId, Fact)>;

/// A loop, and what is known of the results of its body: those that it carries, and the others.
type Body = (Loop, [Vec<(Fact, Option<Holder>)>; 2]);

fn subgraph_of<'n>(node: &'n proto::Node, name: &str) -> Result<(usize, &'n proto::Graph)> {
    let found = node.attribute.iter().enumerate().find(|(_, attribute)| attribute.name == name);
    let found = found.and_then(|(position, attribute)| Some((position, attribute.g.as_deref()?)));
    found.ok_or_else(|| error!(InvalidArgument, "attribute {name:?} is missing"))
}

/// The attributes apart from the subgraphs.
fn attrs_of(node: &proto::Node, subgraphs: &[&str]) -> Result<Attrs> {
    let others = node.attribute.iter().filter(|attribute| !subgraphs.contains(&&*attribute.name));
    values::attrs(&others.cloned().collect::<Vec<_>>())
}

impl Importer<'_> {
    pub(super) fn choice(&mut self, node: &proto::Node, inputs: &[Option<TensorId>]) -> Result<Described> {
        let &[Some(predicate)] = inputs else { return Err(error!(InvalidArgument, "expected one input")) };
        const BRANCHES: [&str; 2] = ["else_branch", "then_branch"];
        attrs_of(node, &BRANCHES)?.finish()?;
        let (parent, mut results) = (self.setting.branch, [Vec::new(), Vec::new()]);
        let cond = self.graph.add_cond(predicate, parent)?;
        for when in [true, false] {
            let (position, body) = subgraph_of(node, BRANCHES[usize::from(when)])?;
            self.setting.branch = Some(Branch { cond, when });
            let read = self.within(position, |importer| importer.subgraph(body, &[]));
            self.setting.branch = parent;
            results[usize::from(when)] = read?.1;
        }
        // A result that cannot be computed says nothing of what the other branch gives.
        let sure = |side: usize| {
            let other = |(index, id)| {
                *results[1 - side].get(index).filter(|_| self.unsure.contains(id)).unwrap_or(id)
            };
            results[side].iter().enumerate().map(other).collect()
        };
        let mut facts = self.graph.infer(&Op::If(cond, [sure(0), sure(1)]), &[])?;
        for (fact, (a, b)) in facts.iter_mut().zip(results[0].iter().zip(&results[1])) {
            fact.dims.take_if(|_| self.unsure.contains(a) || self.unsure.contains(b));
        }
        let holders = results[1].iter().map(|id| self.holders.get(id).map(Holder::loosened)).collect();
        Ok(Described { op: Op::If(cond, results), facts: Some(facts), holders })
    }

    fn step(&mut self, node: &proto::Node, what: &str, rule: Rule, inputs: &[TensorId]) -> Result<TensorId> {
        Ok(self.part(node, NewNode::new(what, Op::Rule(rule), inputs))?[0])
    }

    fn constant(&mut self, node: &proto::Node, value: Tensor) -> Result<TensorId> {
        self.step(node, "Constant", hilt_graph::ops::constant(value), &[])
    }

    /// The rule of a standard operator without attributes, on these `inputs`.
    fn standard(&self, op_type: &str, inputs: &[TensorId]) -> Result<Rule> {
        let inputs =
            inputs.iter().map(|id| Some((self.graph.fact(*id), self.holders.get(id).cloned()))).collect();
        ops::rule(
            &ops::STANDARD,
            op_type,
            &[],
            &mut ops::Site { opset: *ops::STANDARD.opsets.end(), inputs, ..Default::default() },
        )
    }

    pub(super) fn repetition(
        &mut self,
        node: &proto::Node,
        inputs: &[Option<TensorId>],
    ) -> Result<Vec<TensorId>> {
        let (mut attrs, first) = (attrs_of(node, &["body"])?, if node.op_type == "Loop" { 2 } else { 0 });
        ensure!(
            node.op_type != "Scan" || self.opset("") >= 9,
            Unimplemented,
            "its batched form is not supported"
        );
        let rest: Option<Vec<TensorId>> = inputs.iter().skip(first).copied().collect();
        let rest = rest.ok_or_else(|| error!(InvalidArgument, "an input is left out"))?;
        let results = match &*node.op_type {
            "Loop" => self.plain_loop(node, [0, 1].map(|index| inputs.get(index).copied().flatten()), rest),
            "Scan" => self.scan(node, &rest, &mut attrs),
            _ => self.sequence_map(node, &rest),
        };
        results.and_then(|results| attrs.finish().and(Ok(results)))
    }

    fn plain_loop(
        &mut self,
        node: &proto::Node,
        limits: [Option<TensorId>; 2],
        carried: Vec<TensorId>,
    ) -> Result<Vec<TensorId>> {
        let mut scalar = |given: Option<TensorId>| {
            given.map(|id| self.step(node, "Reshape", Rule::unary(|x| x.only()), &[id]))
        };
        let (trips, condition) = (scalar(limits[0]).transpose()?, scalar(limits[1]));
        let condition = Some(condition.unwrap_or_else(|| self.constant(node, Tensor::boolean(true)))?);
        let (mut results, lists) =
            self.repeat(node, Repetition { trips, condition, carried, ..Default::default() })?;
        results.extend(self.stacks(node, lists)?);
        Ok(results)
    }

    fn stacks(&mut self, node: &proto::Node, lists: Lists) -> Result<Vec<TensorId>> {
        let outputs = &subgraph_of(node, "body")?.1.output;
        let declared = outputs[outputs.len() - lists.len()..].iter().map(values::declared);
        let stack = |((list, item), declared): (_, Result<(Fact, _)>)| {
            self.step(node, "Stack", ops::stack(item, declared.ok().map(|declared| declared.0)), &[list])
        };
        lists.into_iter().zip(declared).map(stack).collect()
    }

    fn scan(&mut self, node: &proto::Node, inputs: &[TensorId], attrs: &mut Attrs) -> Result<Vec<TensorId>> {
        let count: usize = attrs.required("num_scan_inputs")?;
        ensure!((1..=inputs.len()).contains(&count), "num_scan_inputs does not suit the inputs");
        // Each input's or output's axis, and whether it runs backward.
        let mut ways = |kind: &str, count: usize| {
            let [axes, directions] = ["axes", "directions"]
                .map(|what| attrs.or(&format!("scan_{kind}_{what}"), vec![0i64; count]));
            let (axes, directions) = (axes?, directions?);
            ensure!(
                axes.len() == count && directions.len() == count,
                "each scan {kind} needs an axis and a direction"
            );
            Ok::<Vec<_>, hilt_core::Error>(
                axes.into_iter().zip(directions.into_iter().map(|way| way != 0)).collect(),
            )
        };
        let (carried, scanned) = inputs.split_at(inputs.len() - count);
        let forward = ways("input", count)?;
        let pick = |&(along, backward): &(i64, bool)| {
            Rule::new(2..=2, move |args| {
                let step = if backward { -args[1] - 1.0 } else { args[1] };
                Ok(args[0].gather(step, axis(along, args[0].rank()?)?, 0, true))
            })
        };
        let axes: Vec<i64> = forward.iter().map(|way| way.0).collect();
        let length = Rule::new(1..=Rule::ANY, move |args| {
            let sizes = args
                .trace
                .vector(&args.all().iter().zip(&axes).map(|(x, &axis)| x.dim(axis)).collect::<Vec<_>>());
            Ok(sizes.at(0).check(sizes.equal(sizes.at(0)).all(), "the scan inputs must have one length"))
        });
        let trips = Some(self.step(node, "Size", length, scanned)?);
        let scanned = scanned.iter().copied().zip(forward.iter().map(pick)).collect();
        let (mut results, lists) =
            self.repeat(node, Repetition { trips, condition: None, carried: carried.into(), scanned })?;
        let stacks = self.stacks(node, lists)?;
        for ((along, backward), stacked) in ways("output", stacks.len())?.into_iter().zip(stacks) {
            let arrange = Rule::new(1..=1, move |args| {
                if backward { args[0].reverse(0) } else { args[0] }
                    .move_axis(0, axis(along, args[0].rank()?)?)
            });
            results.push(self.step(node, "Transpose", arrange, &[stacked])?);
        }
        Ok(results)
    }

    fn sequence_map(&mut self, node: &proto::Node, inputs: &[TensorId]) -> Result<Vec<TensorId>> {
        ensure!(inputs.first().is_some_and(|first| self.holders.contains_key(first)), "expected a sequence");
        let pick = |&id: &TensorId| match self.holders.contains_key(&id) {
            true => Ok((id, self.standard("SequenceAt", &[id])?)),
            false => Ok((id, Rule::binary(|whole, _| whole))),
        };
        let scanned = inputs.iter().map(pick).collect::<Result<_>>()?;
        let trips =
            Some(self.step(node, "SequenceLength", self.standard("SequenceLength", &[])?, &inputs[..1])?);
        let lists = self.repeat(node, Repetition { trips, scanned, ..Default::default() })?.1;
        self.holders.extend(lists.iter().map(|(list, item)| (*list, Holder::Sequence(item.clone()))));
        Ok(lists.into_iter().map(|(list, _)| list).collect())
    }

    /// Returns the last values of what is carried; and for each further result of the body, a list of them
    /// all and what is known of each.
    ///
    /// The loop carries the step, the condition, the body's own values and the lists. What stays the same is
    /// the number of steps, the scanned inputs, and what the body reads from around it.
    fn repeat(&mut self, node: &proto::Node, given: Repetition) -> Result<(Vec<TensorId>, Lists)> {
        let (body, carried_count) = (subgraph_of(node, "body")?.1, given.carried.len());
        let lists = body.output.len().checked_sub(carried_count + usize::from(given.condition.is_some()));
        let lists =
            lists.ok_or_else(|| error!(InvalidArgument, "the body gives less than the loop carries"))?;
        ensure!(self.setting.depth + LOOP_DEPTH <= MAX_DEPTH, "loops and calls are nested too deep");
        let mut operands = vec![self.constant(node, Tensor::scalar(0i64))?];
        operands.push(given.condition.map_or_else(|| self.constant(node, Tensor::boolean(true)), Ok)?);
        operands.extend(&given.carried);
        operands.extend(vec![self.step(node, "SequenceEmpty", ops::list_of(), &[])?; lists]);
        operands.push(given.trips.map_or_else(|| self.constant(node, Tensor::scalar(i64::MAX)), Ok)?);
        operands.extend(given.scanned.iter().map(|(id, _)| *id));
        let mut captured = Vec::new();
        for name in order::captured_by(node) {
            let found = self.find_optional(name)?;
            captured.push((name, found.map(|_| operands.len())));
            operands.extend(found);
        }

        // The sizes of what is carried may change. Its ranks rarely do, and the rest of the plan needs them.
        let read = |ranked| self.body(node, &given, &operands, &captured, ranked);
        let (repeated, [carried, items]) = read(true)
            .transpose()
            .or_else(|| read(false).transpose())
            .ok_or_else(|| error!(Internal, "a loop has no body"))??;
        let results = self.part(node, NewNode::new("While", Op::Loop(Arc::new(repeated)), &operands))?;
        let mut last = results[2..2 + carried_count].to_vec();
        for ((id, first), (_, holder)) in last.iter_mut().zip(&given.carried).zip(carried) {
            if let (Some(outer @ Holder::Optional(..)), false) =
                (self.holders.get(first), matches!(holder, Some(Holder::Optional(..))))
            {
                self.holders.insert(*id, outer.loosened());
                *id = self.step(
                    node,
                    "OptionalGetElement",
                    self.standard("OptionalGetElement", &[*id])?,
                    &[*id],
                )?;
            }
            self.holders.extend(holder.map(|holder| (*id, holder.loosened())));
        }
        Ok((
            last,
            results[2 + carried_count..]
                .iter()
                .copied()
                .zip(items.into_iter().map(|(item, _)| item))
                .collect(),
        ))
    }

    /// `None` if it is `ranked`, and the body may change a rank.
    fn body(
        &self,
        node: &proto::Node,
        given: &Repetition,
        operands: &[TensorId],
        captured: &[(&str, Option<usize>)],
        ranked: bool,
    ) -> Result<Option<Body>> {
        let (body, carried_count) = (subgraph_of(node, "body")?.1, given.carried.len());
        let trips = 2 + body.output.len() - usize::from(given.condition.is_some());
        let setting = Setting {
            call: self.setting.call.clone(),
            depth: self.setting.depth + LOOP_DEPTH,
            ..Default::default()
        };
        let (mut inner, mut params) = (Importer::new(self.file, setting), Vec::new());
        for (index, id) in operands.iter().enumerate() {
            let (mut fact, holder) = (self.graph.fact(*id), self.holders.get(id));
            if index < trips {
                let dims = fact.dims.filter(|_| ranked || !(2..2 + carried_count).contains(&index));
                fact = Fact::new(fact.dtype, dims.map(|dims| dims.iter().map(|_| UNKNOWN).collect()));
            }
            params.push(inner.part(node, NewNode::placeholder(fact))?[0]);
            inner.holders.extend(holder.map(|holder| {
                (params[index], if index < trips { holder.loosened() } else { holder.clone() })
            }));
            inner.unsure.extend(self.unsure.contains(id).then_some(params[index]));
        }
        let tensors = captured.iter().map(|(name, at)| (name.to_string(), at.map(|at| params[at])));
        inner.scopes.push(Scope { tensors: tensors.collect(), ..Scope::default() });

        let count = 2 * usize::from(given.condition.is_some()) + carried_count + given.scanned.len();
        let (inputs, mut args) = (parameters(body, count), Vec::new());
        for (&param, input) in params[..2].iter().zip(&inputs).filter(|_| given.condition.is_some()) {
            let is_vector = values::declared(input).is_ok_and(|(fact, _)| fact.rank() == Some(1));
            args.push(if is_vector {
                inner.step(node, "Reshape", Rule::unary(|x| x.flat()), &[param])?
            } else {
                param
            });
        }
        args.extend(&params[2..2 + carried_count]);
        for ((_, pick), &whole) in given.scanned.iter().zip(&params[trips + 1..]) {
            args.push(inner.step(node, "Gather", pick.clone(), &[whole, params[0]])?);
        }
        ensure!(count <= inputs.len(), "the body has {} inputs, not {count}", inputs.len());
        let mut outputs = inner.subgraph(body, &args)?.1;
        let missing = inner.graph.missing_ops((0..inner.graph.node_count() as u32).map(NodeId));
        ensure!(missing.is_empty(), Unimplemented, "its body needs {}", missing.join(", "));

        let mut results =
            vec![inner.step(node, "Add", Rule::unary(|step| step + 1.0), &params[..1])?, params[1]];
        if given.condition.is_some() {
            results[1] = inner.step(node, "Reshape", Rule::unary(|x| x.only()), &[outputs.remove(0)])?;
        }
        let known = |id: &TensorId| (inner.graph.fact(*id).without_value(), inner.holders.get(id).cloned());
        let facts: [Vec<_>; 2] =
            [&outputs[..carried_count], &outputs[carried_count..]].map(|ids| ids.iter().map(known).collect());
        for (index, (&param, &output)) in params[2..trips].iter().zip(&outputs).enumerate() {
            let is_optional = |id| matches!(inner.holders.get(&id), Some(Holder::Optional(..)));
            let rank = inner.graph.fact(param).rank();
            results.push(match index < carried_count {
                false => inner.step(node, "SequenceInsert", ops::append(), &[param, output])?,
                true if is_optional(param) && !is_optional(output) => {
                    inner.step(node, "Optional", ops::list_of(), &[output])?
                }
                true if rank.is_some() && rank != inner.graph.fact(output).rank() => return Ok(None),
                true => output,
            });
        }
        let goes_on = Rule::new(3..=3, |args| {
            Ok(args[0].typed("int64", |dtype| dtype == DType::I64).less(args[1]) & args[2])
        });
        let goes_on = inner.step(node, "And", goes_on, &[params[0], params[trips], params[1]])?;
        let graph: Arc<Graph> = Arc::new(inner.graph);
        let function = |results| Function::new(graph.clone(), params.clone(), results, Vec::new(), false);
        Ok(Some((Loop { condition: Some(function(vec![goes_on])), body: function(results) }, facts)))
    }
}
