//! Laying a lowered trace out as stages over numbered registers.

use std::ops::Range;
use std::sync::Arc;

use hilt_compile::{Group, Ir, Listing, PASSES, Segment};
use hilt_core::{Cancel, Result, Tensor, error, process};
use hilt_graph::Graph;
use hilt_graph::trace::{Def, ValueId};
use rustc_hash::FxHashMap;

use super::lower::{CHECK_EVERY, Lowered};
use super::{Call, Kernels, Memo, Plan, Source, Stage, Work};
use crate::Context;

/// With so many bytes of constants, packing has freed enough to be worth giving back.
const LEAST_RELEASED: usize = 16 << 20;

#[derive(Default)]
struct Registers {
    values: Vec<ValueId>,
    of: FxHashMap<ValueId, usize>,
}

impl Registers {
    fn assign(&mut self, values: impl IntoIterator<Item = ValueId>) -> Range<usize> {
        let first = self.values.len();
        for value in values {
            self.of.insert(value, self.values.len());
            self.values.push(value);
        }
        first..self.values.len()
    }

    fn sources(&self, ir: &Ir, ids: &[ValueId]) -> Vec<Source> {
        let source = |&id: &ValueId| match (&ir[id].def, &ir[id].fact.value) {
            (Def::Feed(index), _) => Source::Feed(*index),
            (_, Some(value)) => Source::Constant(value.clone()),
            _ => Source::Register(self.of[&id]),
        };
        ids.iter().map(source).collect()
    }
}

pub(super) fn assemble(
    context: &Context,
    graph: &Arc<Graph>,
    lowered: Lowered,
    feeds: &[Tensor],
    cancel: &Cancel,
) -> Result<Plan> {
    let Lowered { trace, results, forced, calls, node_inputs, wait_sets, saved } = lowered;
    let (entries, outline) = trace.finish();
    let is_large = entries.len() > CHECK_EVERY * 16;
    let constants: usize = entries
        .iter()
        .filter_map(|entry| entry.fact.value.as_ref())
        .map(|value| value.buffer().bytes())
        .sum();
    let mut ir = Ir::new(entries, results.iter().chain(&forced).copied());
    let live = ir.liveness();
    if let Some(quantization) = context.quantization {
        hilt_compile::quantize(&mut ir, quantization, cancel)?;
    }
    PASSES.iter().try_for_each(|(_, pass)| {
        pass(&mut ir, cancel).and_then(|()| if is_large { cancel.check() } else { Ok(()) })
    })?;

    let (devices, mut registers, mut stages) = (context.devices(), Registers::default(), Vec::new());
    for group in hilt_compile::stages(&ir, &forced, |wait_set| wait_sets[wait_set].count_ones(..)) {
        let (value, work, inputs, outputs) = match group {
            Group::Kernels(ids, outputs) => {
                let backend = devices.backend(ir[ids[0]].device)?;
                let segment = Segment::new(&ir, &ids, &outputs, backend, &devices.traffic.to_device, cancel)?;
                let inputs = registers.sources(&ir, &segment.inputs);
                (ids[0], Work::Kernels(Kernels::new(segment)), inputs, outputs)
            }
            Group::Host(id) => {
                let (work, outputs) = on_host(&ir, id, &calls, &live)?;
                (id, work, registers.sources(&ir, &ir[id].operands), outputs.collect())
            }
        };
        let (outputs, wait_set) = (registers.assign(outputs), wait_sets[ir[value].wait_set].clone());
        stages.push(Stage { work, value: ir.origin(value), inputs, outputs, wait_set, frees: Vec::new() });
    }

    if constants >= LEAST_RELEASED {
        process::release_freed_memory();
    }
    let results = registers.sources(&ir, &results);
    free_after_last_use(&mut stages, &results, registers.values.len());
    let ranks = feeds.iter().map(|feed| feed.shape().len()).collect();
    let guards_hold = Memo::new(outline.deciding_feeds());
    Ok(Plan {
        graph: graph.clone(),
        stages,
        registers: registers.values,
        results,
        outline,
        listing: Listing::new(&ir),
        live,
        node_inputs,
        folded: saved.folded,
        ranks,
        guards_hold,
    })
}

/// The work of an entry that is no kernel, and the entries that it gives.
fn on_host(ir: &Ir, id: ValueId, calls: &[Arc<Call>], live: &[bool]) -> Result<(Work, Range<ValueId>)> {
    let returned = |count: usize| id + 1..id + 1 + count;
    Ok(match &ir[id].def {
        Def::Prim(prim) => (Work::Host(prim.clone()), id..id + 1),
        Def::Transfer => (Work::Transfer { from: ir[ir[id].operands[0]].device }, id..id + 1),
        Def::Effect(effect) => (Work::Effect(effect.clone()), returned(effect.results.len())),
        Def::Call(index) => {
            let (call, outputs) = (calls[*index].clone(), returned(calls[*index].results.len()));
            (Work::Call { wants_all: !outputs.is_empty() && live[outputs.end - 1], call }, outputs)
        }
        other => return Err(error!(Internal, "{other:?} is not a stage")),
    })
}

/// A result that nothing reads is freed at once, so that it does not keep a variable from being updated in
/// place.
fn free_after_last_use(stages: &mut [Stage], results: &[Source], count: usize) {
    fn registers(sources: &[Source]) -> impl Iterator<Item = usize> {
        sources
            .iter()
            .filter_map(|source| if let Source::Register(index) = source { Some(*index) } else { None })
    }
    let mut used_later = vec![false; count];
    registers(results).for_each(|index| used_later[index] = true);
    for stage in stages.iter_mut().rev() {
        let used = registers(&stage.inputs).chain(stage.outputs.clone());
        stage.frees = used.filter(|&index| !std::mem::replace(&mut used_later[index], true)).collect();
    }
}
