//! Carrying out effects.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{self, Poll, Waker};

use hilt_core::prim::Elementwise;
use hilt_core::{Device, LaunchError, Result, Tensor, Tensors, ensure, error};
use hilt_graph::Effect;
use hilt_graph::effect::{Action, HostFunction, Hosted, QueueOp, VariableOp};
use hilt_graph::trace::ValueId;
use smallvec::smallvec;

use super::frame::Started;
use super::{Executor, Journaling};
use crate::Context;
use crate::plan::Plan;
use crate::resource::{Queue, Variable};

fn checked(effect: &Effect, results: Tensors) -> Result<Tensors> {
    let expected = effect.results.len();
    ensure!(results.len() == expected, "expected {expected} tensors, but the handle gives {}", results.len());
    for (result, fact) in results.iter().zip(effect.results.iter()) {
        ensure!(
            result.dtype() == fact.dtype,
            InvalidType,
            "expected a handle to {}, but it holds {result:?}",
            fact.dtype
        );
        ensure!(fact.admits(result.shape()), "expected a handle to {fact}, but it holds {result:?}");
    }
    Ok(results)
}

impl<'a> Executor<'a> {
    /// Starts the effect that is entry `id` of `plan`, on dense `inputs`.
    pub(super) fn effect(
        &'a self,
        plan: &Plan,
        id: ValueId,
        effect: &Effect,
        mut inputs: Tensors,
        journal: Journaling,
    ) -> Result<Started<'a>> {
        let Context { state, resources, .. } = self.context;
        let entry = plan.outline.entry(id);
        let name = || plan.graph.node(entry.node).name.clone();
        let results = match &effect.action {
            Action::RandomKey(sequence) => smallvec![Tensor::scalar(state.random_key(*sequence)?)],
            Action::Open(spec) => smallvec![resources.open(spec, entry.device)?],
            Action::StoreHandle => {
                let handle = self.store.store(inputs.swap_remove(0), name(), entry.device)?;
                smallvec![handle.to_scalar(effect.results[0].dtype)?]
            }
            Action::StoreVariable => {
                let handle = self.store.store_variable(&resources.find(&inputs[0])?, name())?;
                smallvec![handle.to_scalar(effect.results[0].dtype)?]
            }
            Action::ReadHandle => smallvec![self.store.read(&inputs[0], entry.device)?],
            Action::DeleteHandle => self.store.delete(&inputs[0]).map(|()| Tensors::new())?,
            Action::Variable(op) => self.variable(*op, inputs, entry.device)?.into_iter().collect(),
            Action::Restore(value) => {
                resources.find::<Variable>(&inputs[0])?.load(value.clone()).map(|()| Tensors::new())?
            }
            Action::Queue(op) => return self.queue(*op, effect, id, inputs, entry.device),
            Action::Host(function) => return self.host(function, effect, &inputs).map(Started::Done),
            Action::Replay => {
                let recorded =
                    if let Journaling::Read(journal) = journal { journal.0.get(&entry.node) } else { None };
                recorded.ok_or_else(|| error!(Internal, "it did not run in the forward pass"))?.clone()
            }
        };
        checked(effect, results).map(Started::Done)
    }

    fn host(&self, function: &HostFunction, effect: &Effect, operands: &[Tensor]) -> Result<Tensors> {
        let (devices, counted) = (self.context.devices(), Cell::new(false));
        let read = |tensor: &Tensor| match tensor.gpu() {
            Some(gpu) if !tensor.may_decide() => {
                if !counted.replace(true) {
                    devices
                        .traffic
                        .fall_back(&format!("{} has no kernel for a sequential op", gpu.short_name()));
                }
                tensor.readable(&devices.traffic.between, self.watch)
            }
            _ => devices.inspect(tensor, self.watch),
        };
        let results = function.0(&Hosted { operands, read: &read, watch: self.watch })?;
        results.iter().zip(effect.results.iter()).try_for_each(|(result, fact)| fact.check(result))?;
        Ok(results)
    }

    fn variable(&self, op: VariableOp, mut inputs: Tensors, device: Device) -> Result<Option<Tensor>> {
        let (devices, resources) = (self.context.devices(), &self.context.resources);
        let variable = resources.find::<Variable>(&inputs[0])?;
        use VariableOp::{Add, Assign, Initialize, Override, Subtract};
        variable.settle(devices, matches!(op, Initialize | Assign | Add | Subtract | Override))?;
        if let Some(observer) = self.observer {
            observer.before(op, &variable);
        }
        let mut operand = || devices.transfer(inputs.swap_remove(1), device, variable.device());
        let fed =
            self.overrides.borrow().iter().find(|(own, _)| own.is(&variable)).map(|(_, value)| value.clone());
        let value = match op {
            VariableOp::Read | VariableOp::Value | VariableOp::Reference => {
                fed.map_or_else(|| variable.read(), Ok)?
            }
            VariableOp::Shape => {
                let shape = fed.map_or_else(|| variable.shape(), |fed| Ok(fed.shape().into()))?;
                let sizes: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
                return Tensor::from_slice(&[sizes.len()], &sizes).map(Some);
            }
            VariableOp::IsInitialized => return Ok(Some(Tensor::boolean(variable.is_initialized()))),
            VariableOp::Initialize | VariableOp::Assign => {
                variable.assign(operand()?, op == VariableOp::Assign)?
            }
            VariableOp::Add | VariableOp::Subtract => {
                let (op, operand) =
                    (if op == VariableOp::Add { Elementwise::Add } else { Elementwise::Sub }, operand()?);
                self.spend(2 * operand.layout().len());
                variable.update(devices, op, &operand)?
            }
            VariableOp::Override => {
                let (value, mut overrides) = (operand()?, self.overrides.borrow_mut());
                overrides.retain(|(own, _)| !own.is(&variable));
                overrides.push((variable, value));
                return Ok(None);
            }
        };
        devices.transfer(value, variable.device(), device).map(Some)
    }

    fn queue(
        &'a self,
        op: QueueOp,
        effect: &Effect,
        id: ValueId,
        inputs: Tensors,
        device: Device,
    ) -> Result<Started<'a>> {
        let devices = self.context.devices();
        let queue = self.context.resources.find::<Queue>(&inputs[0])?;
        let (home, done) = (queue.device(), |results| Ok(Started::Done(results)));
        let mut turn = match op {
            QueueOp::Size => {
                return done(smallvec![Tensor::scalar(queue.size().min(i32::MAX as usize) as i32)]);
            }
            QueueOp::IsClosed => return done(smallvec![Tensor::boolean(queue.is_closed())]),
            QueueOp::Close | QueueOp::Cancel => {
                return queue.shut(op == QueueOp::Cancel).and(done(Tensors::new()));
            }
            QueueOp::Enqueue | QueueOp::EnqueueMany => {
                let components =
                    inputs.into_iter().skip(1).map(|component| devices.transfer(component, device, home));
                queue.enqueue(components.collect::<Result<_>>()?, op == QueueOp::EnqueueMany)?
            }
            QueueOp::Dequeue => queue.dequeue(op, 1)?,
            QueueOp::DequeueMany | QueueOp::DequeueUpTo => {
                ensure!(
                    inputs[1].shape().is_empty(),
                    "the number of elements must be a scalar, not {:?}",
                    inputs[1]
                );
                queue.dequeue(op, devices.inspect(&inputs[1], self.watch)?.to_ints()?[0])?
            }
        };
        let finish = move |effect: &Effect, taken: Result<Tensors>| {
            self.unchecked.set(0);
            checked(
                effect,
                taken?
                    .into_iter()
                    .map(|component| devices.transfer(component, home, device))
                    .collect::<Result<_>>()?,
            )
        };
        // Most turns end at once, and need no allocation.
        if let Poll::Ready(taken) = Pin::new(&mut turn).poll(&mut task::Context::from_waker(Waker::noop())) {
            return finish(effect, taken).map(Started::Done);
        }
        let effect = effect.clone();
        let waiting =
            async move { finish(&effect, turn.await).map_err(|error| LaunchError { tag: Some(id), error }) };
        Ok(Started::Waiting(Box::pin(waiting)))
    }
}
