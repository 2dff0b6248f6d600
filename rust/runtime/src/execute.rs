//! Running a plan: its stages in order, on the calling thread.

use std::sync::Arc;

use hilt_core::{Error, ErrorKind, Fact, LaunchError, Result, Tensor, Tensors, Watch, ensure};
use hilt_graph::Graph;
use hilt_graph::trace::{Effect, ValueId};
use smallvec::{SmallVec, smallvec};

use crate::plan::{Binding, Call, Plan, Signature, Source, Stage, Work};
use crate::session::Context;
use crate::state::RunStore;

type Registers = SmallVec<[Option<Tensor>; 4]>;
type Operands<'a> = SmallVec<[&'a Tensor; 8]>;

#[inline]
fn read<'a>(source: &'a Source, feeds: &'a [Tensor], registers: &'a [Option<Tensor>]) -> &'a Tensor {
    match source {
        Source::Feed(index) => &feeds[*index],
        Source::Constant(tensor) => tensor,
        Source::Register(index) => {
            registers[*index].as_ref().expect("a register is freed after its last use")
        }
    }
}

/// What is already worked out for one set of feeds.
pub(crate) struct Warm {
    plan: Arc<Plan>,
    /// The binding of the plan's segment, if it has just one.
    binding: Option<Arc<Binding>>,
}

impl Warm {
    #[inline]
    pub fn find(signature: &Signature, feeds: &[Tensor]) -> Option<Warm> {
        let plan = signature.cached(feeds)?;
        let binding = match &plan.stages[..] {
            [Stage { work: Work::Kernels(segment), inputs, .. }, rest @ ..]
                if rest.iter().all(is_trivial) =>
            {
                segment.cached(&inputs.iter().map(|input| read(input, feeds, &[])).collect::<Operands>())
            }
            _ => None,
        };
        Some(Warm { plan, binding })
    }

    /// The cost of the run, if it is known beforehand.
    pub fn cost(&self) -> Option<usize> {
        self.binding.as_ref().map(|binding| binding.cost).or(self
            .plan
            .stages
            .iter()
            .all(is_trivial)
            .then_some(0))
    }
}

fn is_trivial(stage: &Stage) -> bool {
    matches!(stage.work, Work::Effect(_))
}

/// One run, with any plans that it calls.
pub(crate) struct Executor<'a> {
    context: &'a Context,
    watch: &'a Watch<'a>,
    pub store: RunStore<'a>,
}

impl<'a> Executor<'a> {
    pub fn new(context: &'a Context, watch: &'a Watch<'a>) -> Self {
        Executor { context, watch, store: RunStore::new(&context.state) }
    }

    /// The feeds are dense and satisfy the request. So are the results.
    pub fn run(&mut self, signature: &Signature, feeds: &[Tensor], warm: Option<Warm>) -> Result<Tensors> {
        let Warm { plan, mut binding } = match warm {
            Some(warm) => warm,
            None => Warm { plan: signature.plan(self.context, feeds, self.watch)?, binding: None },
        };
        let mut registers: Registers = smallvec![None; plan.registers.len()];
        for (index, stage) in plan.stages.iter().enumerate() {
            if index > 0 && !is_trivial(stage) {
                self.watch.check()?;
            }
            let inputs: Operands = stage.inputs.iter().map(|input| read(input, feeds, &registers)).collect();
            let outputs = self.stage(&plan, stage, &inputs, binding.take());
            drop(inputs);
            let outputs = outputs.map_err(|failure| self.explain(&plan, failure, feeds, &registers))?;
            for (register, output) in registers[stage.first_output..].iter_mut().zip(outputs) {
                *register = Some(output);
            }
            stage.frees.iter().for_each(|&register| registers[register] = None);
        }
        let mut results = Tensors::new();
        for source in &plan.results {
            let result = read(source, feeds, &registers).clone();
            results.push(if let Source::Constant(_) = source {
                self.context.cpu.dense(result)?
            } else {
                result
            });
        }
        Ok(results)
    }

    fn stage(
        &mut self,
        plan: &Plan,
        stage: &Stage,
        inputs: &[&Tensor],
        binding: Option<Arc<Binding>>,
    ) -> Result<Tensors, LaunchError> {
        let Context { cpu, state, graph, .. } = self.context;
        let entry = plan.outline.entry(stage.value);
        let blame = |error| LaunchError { tag: Some(stage.value), error };
        let owned = || inputs.iter().copied().cloned().collect::<Tensors>();
        let result = match &stage.work {
            Work::Kernels(segment) => {
                let binding = binding
                    .or_else(|| segment.cached(inputs))
                    .map_or_else(|| segment.bind(cpu, inputs, self.watch), Ok)?;
                return binding.executable.run(inputs, self.watch);
            }
            Work::Call(call) => return self.call(call, &owned(), blame),
            Work::Host(prim) => cpu.evaluate(prim, &owned(), self.watch).and_then(|result| cpu.dense(result)),
            Work::Transfer { from } => Ok(state.transfer(inputs[0].clone(), *from, entry.device)),
            Work::Effect(Effect::RandomKey(seed)) => state.random_key(entry.node, *seed).map(Tensor::scalar),
            Work::Effect(Effect::StoreHandle(dtype)) => {
                let op = graph.node(entry.node).name.clone();
                cpu.dense(inputs[0].clone())
                    .and_then(|value| self.store.store(value, op, entry.device)?.to_scalar(*dtype))
            }
            Work::Effect(Effect::ReadHandle(dtype)) => {
                self.store.read(inputs[0], entry.device).and_then(|tensor| {
                    ensure!(
                        tensor.dtype() == *dtype,
                        InvalidType,
                        "expected a handle to {dtype}, but it holds {tensor:?}"
                    );
                    Ok(tensor)
                })
            }
            Work::Effect(Effect::DeleteHandle) => {
                return self.store.delete(inputs[0]).map(|()| Tensors::new()).map_err(blame);
            }
        };
        Ok(smallvec![result.map_err(blame)?])
    }

    /// An error from within the body already names its node.
    fn call(
        &mut self,
        call: &Call,
        inputs: &[Tensor],
        blame: impl Fn(Error) -> LaunchError,
    ) -> Result<Tensors, LaunchError> {
        let (body, feeds) = match &call.bodies[..] {
            [otherwise, then] => {
                Graph::check_predicate(&Fact::shaped(inputs[0].dtype(), inputs[0].shape()))
                    .map_err(&blame)?;
                (if inputs[0].to_ints()?[0] != 0 { then } else { otherwise }, &inputs[1..])
            }
            bodies => (&bodies[0], inputs),
        };
        let results = self.run(body, feeds, None)?;
        let as_assumed = |(result, fact): (&Tensor, &Fact)| {
            ensure!(
                result.dtype() == fact.dtype && fact.admits(result.shape()),
                "a result is {result:?}, but the graph says {fact}"
            );
            Ok(())
        };
        results.iter().zip(&call.results).try_for_each(as_assumed).map_err(blame)?;
        Ok(results)
    }

    /// Names the node that failed, which fusion may have hidden, and the shapes that it was given.
    #[cold]
    fn explain(
        &self,
        plan: &Plan,
        failure: LaunchError,
        feeds: &[Tensor],
        registers: &[Option<Tensor>],
    ) -> Error {
        let stopped = matches!(
            failure.error.kind(),
            ErrorKind::Cancelled | ErrorKind::DeadlineExceeded | ErrorKind::Closed
        );
        let Some(tag) = failure.tag.filter(|_| !stopped) else { return failure.error };
        let computed = |id: ValueId| registers[plan.registers.iter().position(|&own| own == id)?].as_ref();
        let (facts, errors) = plan.outline.explain(feeds, computed);
        let (culprit, error) =
            errors.into_iter().find(|(id, _)| *id <= tag && plan.live[*id]).unwrap_or((tag, failure.error));
        let node = plan.outline.entry(culprit).node;
        let inputs = plan.node_inputs.get(&node).into_iter().flatten().map(|&id| &facts[id]);
        self.context.graph.node(node).blame(error, inputs)
    }
}
