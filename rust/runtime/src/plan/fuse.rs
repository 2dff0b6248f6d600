//! Fewer, larger kernels: biases and activations go into products, elementwise steps into programs, and
//! constant weights into the CPU's own layout. A value that is fetched, or read by another stage, is
//! never fused away.

use std::collections::hash_map;
use std::sync::Arc;

use hilt_core::prim::{Elementwise, Program};
use hilt_core::{Cancel, DType, Fact, Prim, Result};
use hilt_cpu::Cpu;
use hilt_graph::trace::{Def, Entry, ValueId};
use rustc_hash::FxHashMap;

use super::stages::Placement;

/// The most steps in one program, which keeps its registers in the first-level cache.
const MAX_STEPS: usize = 24;

pub(super) struct Fuser<'a> {
    pub entries: &'a mut Vec<Entry>,
    pub live: &'a mut Vec<bool>,
    pub placements: &'a mut Vec<Placement>,
    pub roots: &'a [bool],
}

impl Fuser<'_> {
    pub fn run(mut self, cpu: &Cpu, cancel: &Cancel) -> Result<()> {
        self.biases();
        self.programs();
        self.epilogues();
        self.pack(cpu, cancel)
    }

    fn ids(&self) -> Vec<ValueId> {
        (0..self.entries.len()).filter(|&id| self.live[id]).collect()
    }

    /// How often each value is read. A root counts as read once more.
    fn readers(&self) -> Vec<usize> {
        let mut readers: Vec<usize> = self.roots.iter().map(|&root| usize::from(root)).collect();
        self.ids()
            .into_iter()
            .flat_map(|id| &self.entries[id].operands)
            .for_each(|&operand| readers[operand] += 1);
        readers
    }

    fn program(&self, id: ValueId) -> Option<&Arc<Program>> {
        match &self.entries[id].def {
            Def::Prim(Prim::Map(program)) if self.placements[id].is_kernel() => Some(program),
            _ => None,
        }
    }

    /// `id`, if it is a `float32` product that only `reader` reads, in the same segment.
    fn sole_product(&self, id: ValueId, reader: ValueId, readers: &[usize]) -> Option<&Prim> {
        let Entry { def: Def::Prim(prim @ (Prim::MatMul(_) | Prim::Conv(..))), fact, .. } = &self.entries[id]
        else {
            return None;
        };
        let plain = prim.product().is_some_and(|product| product.epilogue.is_none());
        let private = readers[id] == 1 && self.placements[id] == self.placements[reader];
        (plain && private && fact.dtype == DType::F32 && self.entries[reader].fact.dtype == DType::F32)
            .then_some(prim)
    }

    /// Makes entry `id` compute `prim`, in place of `product` and itself.
    fn absorb(&mut self, id: ValueId, product: ValueId, prim: Prim, extra: Option<ValueId>) {
        let mut operands = self.entries[product].operands.clone();
        operands.extend(extra);
        self.entries[id] = Entry { def: Def::Prim(prim), operands, ..self.entries[id].clone() };
        self.live[product] = false;
    }

    fn biases(&mut self) {
        let readers = self.readers();
        for id in self.ids() {
            let (Some(program), &[a, b]) = (self.program(id), &self.entries[id].operands[..]) else {
                continue;
            };
            let as_bias = |(product, bias): (ValueId, ValueId)| {
                let prim = self
                    .sole_product(product, id, &readers)
                    .filter(|_| self.entries[product].operands.len() == 2)?;
                let dims = self.entries[product].fact.dims.as_ref()?;
                let channel = if matches!(prim, Prim::Conv(conv, _) if !conv.channels_last) {
                    1
                } else {
                    dims.len() - 1
                };
                let sizes = self.entries[bias].fact.shape()?;
                let own =
                    (channel + sizes.len()).checked_sub(dims.len()).filter(|_| sizes.len() <= dims.len())?;
                let per_channel =
                    dims[channel] == sizes[own] as i64 && sizes.iter().product::<usize>() == sizes[own];
                per_channel.then(|| (product, prim.clone(), bias))
            };
            if program.steps[0].op == Elementwise::Add
                && let Some((product, prim, bias)) = [(a, b), (b, a)].into_iter().find_map(as_bias)
            {
                self.absorb(id, product, prim, Some(bias));
            }
        }
    }

    /// A step joins a program if all its readers are in that program. One that can fail stays alone, so that
    /// the error names its node; so does one that is broadcast, which would be computed many times over.
    fn programs(&mut self) {
        const SEVERAL: ValueId = ValueId::MAX;
        let mut read_by: Vec<Option<ValueId>> =
            self.roots.iter().map(|&root| root.then_some(SEVERAL)).collect();
        let mut members = FxHashMap::<ValueId, Vec<ValueId>>::default();
        for id in self.ids().into_iter().rev() {
            let entry = &self.entries[id];
            let fusable =
                self.program(id).is_some_and(|program| !program.steps[0].op.can_fail(entry.fact.dtype));
            let joins = |root: &ValueId| {
                members.get(root).is_some_and(|members| members.len() < MAX_STEPS)
                    && self.placements[*root] == self.placements[id]
                    && self.entries[*root].fact.declared_dims() == entry.fact.declared_dims()
            };
            let group = if fusable { read_by[id].filter(joins).unwrap_or(id) } else { SEVERAL };
            if fusable {
                members.entry(group).or_default().push(id);
            }
            for &operand in &entry.operands {
                read_by[operand] =
                    Some(if read_by[operand].is_none_or(|other| other == group) { group } else { SEVERAL });
            }
        }
        for (root, mut members) in members {
            members.reverse();
            self.merge(root, &members);
        }
    }

    fn merge(&mut self, root: ValueId, members: &[ValueId]) {
        let mut outside: Vec<ValueId> = Vec::new();
        for &operand in members.iter().flat_map(|&id| &self.entries[id].operands) {
            if !members.contains(&operand) && !outside.contains(&operand) {
                outside.push(operand);
            }
        }
        // A constant of one element becomes part of the program, unless the result takes its rank from it.
        let fact = |id: &ValueId| &self.entries[*id].fact;
        let rank = outside
            .iter()
            .map(fact)
            .filter(|fact| fact.value.is_none())
            .map(|fact| fact.rank().unwrap_or(0))
            .max();
        let literal = |id: &ValueId| {
            fact(id).value.as_ref().filter(|_| fact(id).rank() <= rank).and_then(Elementwise::literal)
        };
        let (literals, inputs): (Vec<ValueId>, Vec<ValueId>) =
            outside.iter().partition(|id| literal(id).is_some());

        let mut program = Program { inputs: inputs.len(), steps: Vec::new() };
        literals.iter().filter_map(literal).for_each(|op| _ = program.push(op, &[]));
        let order = [&inputs, &literals, members].concat();
        for &id in members {
            let args = self.entries[id]
                .operands
                .iter()
                .filter_map(|operand| order.iter().position(|own| own == operand));
            if let Some(single) = self.program(id) {
                program.push(single.steps[0].op, &args.collect::<Vec<_>>());
            }
        }
        members.iter().for_each(|&id| self.live[id] = id == root);
        self.entries[root].def = Def::Prim(Prim::Map(Arc::new(program)));
        self.entries[root].operands = inputs.into();
    }

    fn epilogues(&mut self) {
        let readers = self.readers();
        for id in self.ids() {
            let (Some(program), &[input]) = (self.program(id), &self.entries[id].operands[..]) else {
                continue;
            };
            if let Some(mut prim) = self.sole_product(input, id, &readers).cloned() {
                prim.product_mut().into_iter().for_each(|product| product.epilogue = Some(program.clone()));
                self.absorb(id, input, prim, None);
            }
        }
    }

    /// Each original is dropped as soon as nothing reads it, so that a model's weights are never all held
    /// twice.
    fn pack(&mut self, cpu: &Cpu, cancel: &Cancel) -> Result<()> {
        let mut readers = self.readers();
        for (entry, _) in self.entries.iter_mut().zip(&readers).filter(|(_, readers)| **readers == 0) {
            entry.fact = entry.fact.without_value();
        }
        let mut packed = FxHashMap::<(ValueId, Option<usize>), Option<ValueId>>::default();
        for id in self.ids() {
            let Def::Prim(mut prim) = self.entries[id].def.clone() else { continue };
            let Entry { fact, operands, device, .. } = &self.entries[id];
            let has_layout =
                |x: &ValueId| fact.dtype == DType::F32 || fact.dtype != self.entries[*x].fact.dtype;
            if prim.product().is_none() || device.is_gpu() || !has_layout(&operands[0]) {
                continue;
            }
            let weights = self.entries[id].operands[1];
            let key = (weights, if let Prim::Conv(conv, _) = &prim { Some(conv.groups) } else { None });
            if let hash_map::Entry::Vacant(unpacked) = packed.entry(key) {
                cancel.check()?;
                let value = self.entries[weights]
                    .fact
                    .value
                    .as_ref()
                    .map(|value| cpu.pack(&prim, value))
                    .transpose()?;
                let constant = value.flatten().map(|value| {
                    self.entries.push(Entry { fact: Fact::constant(value), ..self.entries[weights].clone() });
                    self.live.push(true);
                    self.placements.push(self.placements[weights]);
                    self.entries.len() - 1
                });
                unpacked.insert(constant);
            }
            let Some(constant) = packed[&key] else { continue };
            prim.product_mut().into_iter().for_each(|product| product.packed = true);
            self.entries[id].def = Def::Prim(prim);
            self.entries[id].operands[1] = constant;
            readers[weights] -= 1;
            if readers[weights] == 0 {
                self.entries[weights].fact.value = None;
            }
        }
        Ok(())
    }
}
