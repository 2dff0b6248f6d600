//! Binding a segment to sizes: shape arithmetic is evaluated, views become strides, and kernels are chosen.
//!
//! When sizes change, only the slots that read something changed are applied again, and only their launches are
//! prepared again. A decoder's next token so costs its appends and its attention, and none of its products.

use std::borrow::Cow;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use hilt_core::schedule::{Operand, Schedule, Scheduler};
use hilt_core::{Backend, Cancel, Executable, LaunchError, Prim, Result, Tensor, Tensors, Traffic};
use hilt_cpu::Cpu;
use smallvec::SmallVec;

use crate::segment::{Edge, Slot, Source};
use crate::{Segment, batch};

/// A segment's kernels for one set of sizes.
pub struct Binding {
    /// The kernels.
    pub executable: Box<dyn Executable>,
    /// The schedule's [cost](Schedule::cost).
    pub cost: usize,
    /// How many launches were prepared for it, rather than taken over.
    pub prepared: usize,
    /// The memory that its temporaries and results take.
    pub bytes: usize,
}

impl Binding {
    fn new(executable: Box<dyn Executable>, schedule: &Schedule, prepared: usize) -> Arc<Binding> {
        Arc::new(Binding {
            executable,
            cost: schedule.cost,
            prepared,
            bytes: schedule.cells.iter().map(|cell| cell.bytes).fold(0, usize::saturating_add),
        })
    }
}

/// A binding, with all that was worked out on the way to it.
pub struct Binder {
    scheduler: Scheduler,
    values: Vec<Operand>,
    /// Each slot's first launch, and then the end of the last one's.
    starts: Vec<usize>,
    /// Its launches.
    pub schedule: Schedule,
    /// The result.
    pub binding: Arc<Binding>,
}

/// The value of `slot`. An error's tag is its entry.
fn apply(
    scheduler: &mut Scheduler,
    segment: &Segment,
    slot: &Slot,
    values: &[Operand],
    inputs: &[Operand],
    cancel: &Cancel,
) -> Result<Operand, LaunchError> {
    let operand = |Edge { slot, order }: &Edge| match order {
        Some(order) => Cow::Owned(values[*slot].transposed(order)),
        None => Cow::Borrowed(&values[*slot]),
    };
    let operands: SmallVec<[Cow<Operand>; 6]> = slot.operands.iter().map(operand).collect();
    let operands: SmallVec<[&Operand; 6]> = operands.iter().map(Cow::as_ref).collect();
    let is_stacked = |edge: &Edge| segment.slots[edge.slot].is_stacked;
    let measures_stack = |prim: &Prim| prim.measures() && slot.operands.iter().any(is_stacked);
    let value = match &slot.source {
        Source::Input(input) => Ok(inputs[*input].clone()),
        Source::Constant(operand) => Ok(operand.clone()),
        Source::Output(_) => Ok(scheduler.output(operands[0], slot.value)),
        Source::Computed { prim, node, epilogue_of, .. } if slot.is_stacked || measures_stack(prim) => {
            scheduler.enter(node.0 as usize);
            let stacked: SmallVec<[bool; 6]> = slot.operands.iter().map(is_stacked).collect();
            batch::apply(scheduler, prim, &operands, &stacked, *epilogue_of, slot.value)
        }
        Source::Computed { prim, is_small: true, .. }
            if !prim.measures() && operands.iter().all(|operand| operand.is_readable()) =>
        {
            let known: Tensors = operands.iter().filter_map(|operand| operand.value()).collect();
            Cpu::plain().evaluate(prim, &known, cancel).map(Operand::constant)
        }
        Source::Computed { prim, node, epilogue_of, .. } => {
            scheduler.enter(node.0 as usize);
            match *epilogue_of {
                Some(product) => scheduler.apply_epilogue(prim, &operands, product, slot.value),
                None => scheduler.apply(prim, &operands, slot.value),
            }
        }
    };
    value.map_err(|error| LaunchError { tag: Some(slot.value), error })
}

/// What the slots of `inputs` hold, once the scheduler knows their shapes.
fn declare(
    segment: &Segment,
    inputs: &[Tensor],
    mut input: impl FnMut(usize, &Tensor) -> Operand,
) -> Vec<Operand> {
    let mut operands: Vec<Operand> =
        inputs.iter().enumerate().map(|(index, tensor)| input(index, tensor)).collect();
    segment.by_value.iter().for_each(|&index| operands[index] = Operand::constant(inputs[index].clone()));
    operands
}

impl Binder {
    /// Binds `segment` to the shapes of `inputs`, of which those that [count by value](Segment::by_value) are on the
    /// host and never change.
    pub fn new(
        segment: &Segment,
        inputs: &[Tensor],
        backend: &dyn Backend,
        traffic: &Arc<Traffic>,
        cancel: &Cancel,
    ) -> Result<Binder, LaunchError> {
        let mut scheduler = Scheduler::new(backend.target());
        let inputs = declare(segment, inputs, |_, input| scheduler.input(input.dtype(), input.shape()));
        let (mut values, mut starts) = (Vec::with_capacity(segment.slots.len()), vec![0]);
        for slot in &segment.slots {
            values.push(apply(&mut scheduler, segment, slot, &values, &inputs, cancel)?);
            starts.push(scheduler.position());
        }
        let outputs =
            segment.slots.iter().zip(&values).filter(|(slot, _)| matches!(slot.source, Source::Output(_)));
        let schedule = scheduler.finish(outputs.map(|(slot, value)| (value, slot.value)));
        let (executable, prepared) = (backend.prepare(&schedule, traffic)?, schedule.launches.len());
        let binding = Binding::new(executable, &schedule, prepared);
        Ok(Binder { scheduler, values, starts, schedule, binding })
    }

    /// The same for the segment that it has bound, keeping all that the change of `inputs` leaves as it was.
    pub fn again(
        mut self,
        segment: &Segment,
        inputs: &[Tensor],
        backend: &dyn Backend,
        traffic: &Arc<Traffic>,
        cancel: &Cancel,
    ) -> Result<Binder, LaunchError> {
        let Some(changed) = self.revise(segment, inputs, cancel)? else {
            drop(self);
            return Binder::new(segment, inputs, backend, traffic, cancel);
        };
        let (executable, prepared) = match self.binding.executable.revised(&self.schedule, &changed) {
            Some(revised) => (revised?, changed.len()),
            None => (backend.prepare(&self.schedule, traffic)?, self.schedule.launches.len()),
        };
        self.binding = Binding::new(executable, &self.schedule, prepared);
        Ok(self)
    }

    /// The launches that have changed, unless the whole schedule must.
    fn revise(
        &mut self,
        segment: &Segment,
        inputs: &[Tensor],
        cancel: &Cancel,
    ) -> Result<Option<Vec<usize>>, LaunchError> {
        let Binder { scheduler, values, starts, schedule, .. } = self;
        if !scheduler.can_revise() {
            return Ok(None);
        }
        let inputs = declare(segment, inputs, |index, input| scheduler.resize_input(index, input.shape()));
        let (mut stale, mut outputs) = (FixedBitSet::with_capacity(values.len()), Vec::new());
        segment.input_slots.iter().for_each(|&slot| stale.insert(slot));
        for index in 0..values.len() {
            if !stale.contains(index) {
                continue;
            }
            let slot = &segment.slots[index];
            scheduler.seek(starts[index]);
            let value = apply(scheduler, segment, slot, values, &inputs, cancel)?;
            if scheduler.position() != starts[index + 1] {
                return Ok(None);
            }
            if !value.is(&values[index]) {
                slot.readers.iter().for_each(|&reader| stale.insert(reader));
                values[index] = value;
                outputs.extend(if let Source::Output(output) = slot.source {
                    Some((output, index))
                } else {
                    None
                });
            }
        }
        let outputs: Vec<_> = outputs.into_iter().map(|(output, slot)| (output, &values[slot])).collect();
        Ok(scheduler.revise(schedule, &outputs))
    }
}
