//! A plan as a list of kernels, at the sizes of some feeds. Nothing is run.

use std::sync::Arc;

use hilt_compile::{Binder, Reason, Refusal, Segment};
use hilt_core::schedule::{Operand, Place};
use hilt_core::{Cancel, Device, Dim, Fact, Result, Symbol, Tensor};
use hilt_graph::trace::ValueId;
use hilt_graph::{Node, NodeId, Op, Target, TensorId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::plan::{Assume, Call, Callee, Plan, PlanCache, Source, Stage, Work, stand_in};
use crate::{Context, Feed, Fetch, Session};

/// The most calls within calls that are looked into.
const MAX_DEPTH: usize = 8;

/// A kernel, or other work of a plan.
pub struct Item {
    /// The loops and branches that it is within.
    pub depth: usize,
    /// Such as `matmul, bias, tanh`.
    pub name: String,
    /// Where it runs.
    pub device: Device,
    /// The nodes that it does the work of, or a part of it.
    pub nodes: Vec<Arc<Node>>,
    /// The dtype and sizes of each operand, for these feeds.
    pub operands: Vec<String>,
    /// The same for its result, if it has one.
    pub result: String,
    /// The result's sizes in every run, by the names of the feeds' sizes.
    pub sizes: String,
    /// How often it is launched, which is more than once for a large op that is computed in slices.
    pub launches: usize,
}

/// What a run would do.
#[derive(Default)]
pub struct Explanation {
    /// The name and the value of each size of the feeds that may vary.
    pub sizes: Vec<(String, i64)>,
    /// In order.
    pub items: Vec<Item>,
    /// Each fusion that nearly matched: its name, its last node, and why it was refused.
    pub refusals: Vec<(&'static str, Arc<Node>, String)>,
}

impl Session {
    /// What a run would do. An input that it needs and is not given has the sizes that the graph declares.
    pub fn explain(
        &self,
        fetches: &[Fetch],
        feeds: &[(TensorId, Feed)],
        cancel: &Cancel,
    ) -> Result<Explanation> {
        let (context, graph, mut ids) =
            (&*self.context, self.graph(), Vec::from_iter(feeds.iter().map(|feed| feed.0)));
        let callable = self.callable(fetches, &ids)?;
        let tensors = callable.start(feeds.iter().map(|feed| feed.1.clone()))?.feeds;
        let is_given = |target| matches!(target, Target::Tensor(id) if ids.contains(&id));
        let needed = graph.ancestors(fetches.iter().map(|fetch| fetch.target()), is_given).into_iter();
        let unfed: Vec<TensorId> = needed
            .filter(|&id| matches!(graph.node(id).op, Op::Placeholder))
            .map(|id| id.output(0))
            .collect();
        let mut explanation = Explanation::default();
        match callable.plans.plan(context, &tensors, cancel) {
            Ok(plan) => {
                let (facts, errors) = plan.outline.explain(&tensors, |_| None);
                if let Some((id, error)) = errors.into_iter().find(|(id, _)| plan.live[*id]) {
                    return Err(plan.blame(id, error, &facts));
                }
                let reader = Reader { context, cancel, plans: &callable.plans, plan: &plan, facts, depth: 0 };
                let values = (0..).zip(plan.outline.symbols.values(&tensors));
                explanation.sizes =
                    values.map(|(symbol, value)| (reader.symbol(Symbol(symbol)), value)).collect();
                reader.read(&mut explanation)?;
            }
            Err(error) if unfed.is_empty() => return Err(error),
            Err(error) => {
                let given = tensors.iter().map(|tensor| Fact::shaped(tensor.dtype(), tensor.shape()));
                let facts: Vec<Fact> = given.chain(unfed.iter().map(|&id| graph.fact(id))).collect();
                ids.extend(unfed);
                let plans = &self.callable(fetches, &ids)?.plans;
                let plan = &plans.build(context, &of_ranks(&facts).ok_or(error)?, Assume::Names, cancel)?;
                Reader { context, cancel, plans, plan, facts: plan.outline.replay_on(&facts), depth: 0 }
                    .read(&mut explanation)?;
            }
        }
        Ok(explanation)
    }
}

struct Reader<'a> {
    context: &'a Context,
    cancel: &'a Cancel<'a>,
    plans: &'a PlanCache,
    plan: &'a Plan,
    /// What is known of each entry of the outline, given the feeds.
    facts: Vec<Fact>,
    depth: usize,
}

/// Feeds to plan with, of which only the ranks count.
fn of_ranks(facts: &[Fact]) -> Option<Vec<Tensor>> {
    facts.iter().map(|fact| stand_in(&Fact::shaped(fact.dtype, &vec![0; fact.rank()?]))).collect()
}

fn describe(operand: &Operand) -> String {
    match &operand.place {
        Place::Packed(weights) => format!("packed {weights:?}"),
        _ => operand.fact().to_string(),
    }
}

impl Reader<'_> {
    fn read(&self, explanation: &mut Explanation) -> Result<()> {
        for stage in &self.plan.stages {
            self.cancel.check()?;
            let inputs: Vec<Fact> = stage.inputs.iter().map(|source| self.fact(source)).collect();
            match &stage.work {
                Work::Kernels(kernels) => self.segment(&kernels.segment, &inputs, &mut explanation.items)?,
                Work::Call { call, .. } => self.call(stage, call, &inputs, explanation)?,
                Work::Host(prim) => explanation.items.push(self.on_host(stage, &prim.name(), &inputs)),
                Work::Transfer { .. } => explanation.items.push(self.on_host(stage, "transfer", &inputs)),
                Work::Effect(_) => explanation.items.push(self.on_host(stage, "host op", &inputs)),
            }
        }
        let refusal = |refusal: &Refusal| {
            (refusal.fusion, self.plan.graph.node(refusal.node), self.why(&refusal.reason))
        };
        explanation.refusals.extend(self.plan.listing.refusals.iter().map(refusal));
        Ok(())
    }

    fn fact(&self, source: &Source) -> Fact {
        let id = match source {
            Source::Constant(tensor) => return Fact::constant(tensor.clone()),
            Source::Feed(index) => self.plan.outline.feed(*index),
            Source::Register(index) => self.plan.registers[*index],
        };
        self.known(id)
    }

    fn known(&self, id: ValueId) -> Fact {
        let planned = || self.plan.listing.fact(id).expect("a new entry is listed").without_symbols();
        self.facts.get(id).map_or_else(planned, Fact::without_symbols)
    }

    fn symbol(&self, symbol: Symbol) -> String {
        match self.plan.outline.symbols.source(symbol) {
            Some((_, Some(name))) => name.into(),
            Some(((feed, axis), None)) => {
                format!("{}[{axis}]", self.plan.graph.name(self.plans.request.feeds[feed].id))
            }
            None => "?".into(),
        }
    }

    fn item(
        &self,
        id: ValueId,
        name: String,
        nodes: Vec<Arc<Node>>,
        operands: Vec<String>,
        result: String,
    ) -> Item {
        let size = |dim: &Dim| match dim
            .terms()
            .all(|(symbol, _)| self.plan.outline.symbols.source(symbol).is_some())
        {
            true => dim.show(|symbol| self.symbol(symbol)),
            false => "?".into(),
        };
        let dims = self.plan.listing.fact(id).and_then(|fact| fact.dims.as_ref());
        let sizes = dims.map(|dims| format!("[{}]", dims.iter().map(size).collect::<Vec<_>>().join(", ")));
        let device = self.plan.outline.entry(self.plan.listing.origin(id)).device;
        Item {
            depth: self.depth,
            name,
            device,
            nodes,
            operands,
            result,
            sizes: sizes.unwrap_or_default(),
            launches: 1,
        }
    }

    fn on_host(&self, stage: &Stage, name: &str, inputs: &[Fact]) -> Item {
        let result = self.plan.registers[stage.outputs.clone()].first().map(|&id| self.known(id).to_string());
        let node = self.plan.graph.node(self.plan.outline.entry(stage.value).node);
        self.item(
            stage.value,
            name.into(),
            vec![node],
            inputs.iter().map(Fact::to_string).collect(),
            result.unwrap_or_default(),
        )
    }

    fn segment(&self, segment: &Segment, inputs: &[Fact], items: &mut Vec<Item>) -> Result<()> {
        let is_bindable = segment.by_value.iter().all(|&input| inputs[input].value.is_some());
        let Some(tensors) = inputs.iter().map(stand_in).collect::<Option<Vec<_>>>().filter(|_| is_bindable)
        else {
            // Without its sizes, the copies that it may need are not known.
            let work = segment.work();
            let kernels: FxHashSet<ValueId> = work.iter().map(|(id, _)| *id).collect();
            for (id, name) in work {
                let nodes = self.plan.nodes(id, |other| kernels.contains(&other));
                let item = self.item(id, name, nodes, Vec::new(), String::new());
                items.push(Item { result: format!("{}{}", self.known(id).dtype, item.sizes), ..item });
            }
            return Ok(());
        };
        let devices = self.context.devices();
        let binder =
            Binder::new(segment, &tensors, devices.backend(segment.device)?, &devices.traffic, self.cancel);
        let binder = binder.map_err(|failure| match failure.tag {
            Some(tag) => self.plan.blame(self.plan.listing.origin(tag), failure.error, &self.facts),
            None => failure.error,
        })?;
        let kernels: FxHashSet<ValueId> = binder.binding.executable.tags().into_iter().collect();
        // A GPU may leave a launch to the kernel of its reader.
        let (mut inlined, mut positions) = (FxHashMap::default(), FxHashMap::<_, usize>::default());
        for launch in &binder.schedule.launches {
            let (tag, name) = (launch.tag, launch.name());
            if !kernels.contains(&tag) {
                inlined.insert(tag, name);
            } else if let Some(&position) = positions.get(&(tag, name.clone(), launch.output.layout.rank())) {
                items[position].launches += 1;
            } else {
                positions.insert((tag, name.clone(), launch.output.layout.rank()), items.len());
                let is_kernel = |other| kernels.contains(&other);
                let earlier = self
                    .plan
                    .listing
                    .members(tag, is_kernel)
                    .into_iter()
                    .filter_map(|member| inlined.get(&member).cloned());
                let (name, operands) = (
                    earlier.chain([name]).collect::<Vec<_>>().join(", "),
                    launch.inputs.iter().map(describe).collect(),
                );
                let mut item =
                    self.item(tag, name, self.plan.nodes(tag, is_kernel), operands, describe(&launch.output));
                // A copy that is made for a kernel has its tag, but not its sizes.
                if !self.known(tag).admits(&launch.output.layout.shape) {
                    item.sizes.clear();
                }
                items.push(item);
            }
        }
        Ok(())
    }

    fn call(&self, stage: &Stage, call: &Call, inputs: &[Fact], explanation: &mut Explanation) -> Result<()> {
        let bodies: Vec<(&str, &PlanCache, &[Fact])> = match &call.callee {
            Callee::Node(_) => Vec::new(),
            Callee::Choice([otherwise, then]) => {
                vec![("if true", then, &inputs[1..]), ("if false", otherwise, &inputs[1..])]
            }
            Callee::Loop { condition: Some(condition), body, .. } => {
                vec![("while", condition, inputs), ("loop", body, inputs)]
            }
            Callee::Loop { .. } => Vec::new(),
        };
        if bodies.is_empty() {
            explanation.items.push(self.on_host(stage, "planned when reached", inputs));
        }
        for (name, plans, inputs) in bodies {
            // What a loop carries may change its sizes, so only what the body declares of that holds.
            let carried =
                if let Callee::Loop { body, .. } = &call.callee { body.request.fetches.len() } else { 0 };
            let known = |(index, fact): (usize, &Fact)| match plans
                .request
                .feeds
                .get(index)
                .filter(|_| index < carried)
            {
                Some(declared) if declared.fact.dims.is_some() => declared.fact.without_value(),
                Some(_) => {
                    Fact::new(fact.dtype, fact.rank().map(|rank| vec![hilt_core::UNKNOWN; rank].into()))
                }
                None => fact.clone(),
            };
            let feeds: Vec<Fact> = inputs.iter().enumerate().map(known).collect();
            // A branch that cannot be planned fails only the runs that take it.
            let plan = of_ranks(&feeds)
                .filter(|_| self.depth < MAX_DEPTH)
                .and_then(|feeds| plans.build(self.context, &feeds, Assume::Nothing, self.cancel).ok());
            let name = if plan.is_some() { name.into() } else { format!("{name}, planned when reached") };
            explanation.items.push(Item {
                result: String::new(),
                sizes: String::new(),
                launches: 0,
                ..self.on_host(stage, &name, &[])
            });
            if let Some(plan) = &plan {
                let facts = plan.outline.replay_on(&feeds);
                Reader { plans, plan, facts, depth: self.depth + 1, ..*self }.read(explanation)?;
            }
        }
        Ok(())
    }

    fn why(&self, reason: &Reason) -> String {
        let name = |id: &NodeId| format!("\"{}\"", self.plan.graph.node(*id).name);
        match reason {
            Reason::Fetched(inner) => format!("the result of {} is fetched", name(inner)),
            Reason::Shared(inner, reader) => {
                format!("the result of {} is also read by {}", name(inner), name(reader))
            }
            Reason::Waits(inner) => {
                format!("{} need not wait for a queue that the rest waits for", name(inner))
            }
            Reason::DType(dtype) => format!("it is {dtype}, and the kernel is for float32"),
            Reason::Condition(condition) => (*condition).into(),
        }
    }
}
