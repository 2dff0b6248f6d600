//! A run of kernels, and its bindings to the sizes that it has met.

use std::sync::{Arc, OnceLock};

use fixedbitset::FixedBitSet;
use hilt_core::schedule::{Operand, Scheduler};
use hilt_core::{Cancel, Device, Executable, LaunchError, Prim, Result, Tensor, Tensors, error};
use hilt_graph::NodeId;
use hilt_graph::trace::{Def, Entry, ValueId, is_small};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Memo;
use crate::devices::Devices;

enum Slot {
    Input(usize),
    Constant(Tensor),
    Computed {
        prim: Prim,
        operands: SmallVec<[usize; 3]>,
        /// If its operands are known while binding, so is its value.
        small: bool,
        node: NodeId,
    },
}

/// A segment's kernels for one set of sizes.
pub(crate) struct Binding {
    pub executable: Box<dyn Executable>,
    pub cost: usize,
}

pub(crate) struct Segment {
    pub device: Device,
    slots: Vec<(Slot, ValueId)>,
    outputs: Vec<usize>,
    bindings: Memo<Arc<Binding>>,
    reads: OnceLock<Vec<FixedBitSet>>,
}

impl Segment {
    /// The segment that computes the entries `ids`, and the values that it takes as inputs.
    pub(super) fn new(
        devices: &Devices,
        entries: &[Entry],
        ids: &[ValueId],
        outputs: &[ValueId],
        cancel: &Cancel,
    ) -> Result<(Segment, Vec<ValueId>)> {
        let (mut slots, mut inputs, mut slot_of) = (Vec::new(), Vec::new(), FxHashMap::default());
        for &id in ids {
            let Entry { def: Def::Prim(prim), operands, fact, node, .. } = &entries[id] else { continue };
            let operands = operands.iter().map(|&operand| {
                *slot_of.entry(operand).or_insert_with(|| {
                    let slot = entries[operand].fact.value.clone().map(Slot::Constant).unwrap_or_else(|| {
                        inputs.push(operand);
                        Slot::Input(inputs.len() - 1)
                    });
                    slots.push((slot, operand));
                    slots.len() - 1
                })
            });
            let slot = Slot::Computed {
                operands: operands.collect(),
                prim: prim.clone(),
                small: is_small(fact),
                node: *node,
            };
            slot_of.insert(id, slots.len());
            slots.push((slot, id));
        }

        // The inputs that sizes are computed from are part of a binding's key.
        let mut decides = vec![false; slots.len()];
        let mut by_value = Vec::new();
        for (index, (slot, _)) in slots.iter().enumerate().rev() {
            match slot {
                Slot::Input(input) if decides[index] => by_value.insert(0, *input),
                Slot::Computed { prim, operands, .. } if !matches!(prim, Prim::Shape) => {
                    let needed = if decides[index] { &operands[..] } else { &operands[prim.host_operands()] };
                    needed.iter().for_each(|&operand| decides[operand] = true);
                }
                _ => {}
            }
        }
        // Weights go to the device now, so that the host need not keep them.
        let device = entries[ids[0]].device;
        for ((slot, _), decides) in slots.iter_mut().zip(decides) {
            if let (Slot::Constant(value), false) = (slot, decides)
                && device.is_gpu()
                && value.layout().span().len() > Tensor::SMALL
            {
                cancel.check()?;
                *value = devices.backend(device)?.constant(value, &devices.traffic.to_device)?;
            }
        }
        let outputs = outputs.iter().map(|id| slot_of[id]).collect();
        Ok((
            Segment { device, slots, outputs, bindings: Memo::new(by_value), reads: OnceLock::new() },
            inputs,
        ))
    }

    /// The inputs that each output is computed from.
    pub fn reads(&self) -> &[FixedBitSet] {
        self.reads.get_or_init(|| {
            let mut reads: Vec<FixedBitSet> = Vec::with_capacity(self.slots.len());
            for (slot, _) in &self.slots {
                let mut own = FixedBitSet::new();
                match slot {
                    Slot::Input(input) => own.grow_and_insert(*input),
                    Slot::Constant(_) => {}
                    Slot::Computed { operands, .. } => {
                        operands.iter().for_each(|&slot| own.union_with(&reads[slot]))
                    }
                }
                reads.push(own);
            }
            self.outputs.iter().map(|&slot| reads[slot].clone()).collect()
        })
    }

    #[inline]
    pub fn cached(&self, inputs: &[&Tensor]) -> Option<Arc<Binding>> {
        self.bindings.get(&self.bindings.key(inputs.iter().copied())?)
    }

    /// Works out sizes, views, memory and kernels for `inputs`. An error's tag is the entry to blame.
    pub fn bind(
        &self,
        devices: &Devices,
        inputs: &[&Tensor],
        cancel: &Cancel,
    ) -> Result<Arc<Binding>, LaunchError> {
        // A borrowed input may change meanwhile, so the binding and its key are both made from one copy.
        let fix = |(index, &input): (usize, &&Tensor)| match self.bindings.by_value.contains(&index) {
            true if input.gpu().is_some() => devices.to_host(input, cancel),
            true => input.copy(),
            false => Ok(input.clone()),
        };
        let inputs: Vec<Tensor> = inputs.iter().enumerate().map(fix).collect::<Result<_>>()?;
        let key =
            self.bindings.key(inputs.iter()).ok_or_else(|| error!(Internal, "a size is not on the host"))?;
        if let Some(binding) = self.bindings.get(&key) {
            return Ok(binding);
        }
        let mut scheduler = if self.device.is_gpu() { Scheduler::default() } else { Scheduler::for_cpu() };
        let declared: Vec<Operand> =
            inputs.iter().map(|input| scheduler.input(input.dtype(), input.shape())).collect();
        let mut values: Vec<Operand> = Vec::with_capacity(self.slots.len());
        // A model's layers work out the same sizes, so each value is numbered by the first slot that has it.
        let (mut numbers, mut firsts) = (Vec::with_capacity(self.slots.len()), FxHashMap::default());
        for (index, (slot, id)) in self.slots.iter().enumerate() {
            let mut number = index;
            let value = match slot {
                Slot::Input(input) if self.bindings.by_value.contains(input) => {
                    Ok(Operand::constant(inputs[*input].clone()))
                }
                Slot::Input(input) => Ok(declared[*input].clone()),
                Slot::Constant(tensor) => Ok(Operand::constant(tensor.clone())),
                Slot::Computed { prim, operands: slots, small, node } => {
                    let operands: SmallVec<[&Operand; 3]> = slots.iter().map(|&slot| &values[slot]).collect();
                    let is_known = *small && operands.iter().all(|operand| operand.is_readable());
                    let key = match prim {
                        Prim::Shape => Some(operands[0].layout.shape.clone()),
                        _ => is_known.then(|| slots.iter().map(|&slot| numbers[slot]).collect()),
                    };
                    number = key.map_or(index, |key| *firsts.entry((prim, key)).or_insert(index));
                    if number < index {
                        Ok(values[number].clone())
                    } else if is_known {
                        let known: Tensors = operands.iter().filter_map(|operand| operand.value()).collect();
                        devices.cpu.evaluate(prim, &known, cancel).map(Operand::constant)
                    } else {
                        scheduler.enter(node.0 as usize);
                        scheduler.apply(prim, &operands, *id)
                    }
                }
            };
            numbers.push(number);
            values.push(value.map_err(|error| LaunchError { tag: Some(*id), error })?);
        }
        let schedule = scheduler.finish(self.outputs.iter().map(|&slot| (&values[slot], self.slots[slot].1)));
        let executable = devices.backend(self.device)?.prepare(&schedule, &devices.traffic)?;
        Ok(self.bindings.insert(key, Arc::new(Binding { executable, cost: schedule.cost() })))
    }
}
