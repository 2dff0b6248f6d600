//! Laying a lowered trace out as stages over numbered registers.

use std::ops::Range;
use std::sync::Arc;

use hilt_core::{Cancel, Result, Tensor, error};
use hilt_graph::Graph;
use hilt_graph::trace::{Def, Entry, ValueId};
use rustc_hash::FxHashMap;

use super::fuse::Fuser;
use super::lower::Lowered;
use super::recognise::recognise;
use super::{Memo, Plan, Segment, Source, Stage, Work, stages};
use crate::Context;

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

    fn sources(&self, entries: &[Entry], ids: &[ValueId]) -> Vec<Source> {
        let source = |&id: &ValueId| match (&entries[id].def, &entries[id].fact.value) {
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
    let (mut entries, outline) = trace.finish();
    let mut roots = vec![false; entries.len()];
    results.iter().chain(&forced).for_each(|&id| roots[id] = true);
    let live = stages::liveness(&entries, &roots);
    recognise(&mut entries, &live, &roots);
    let (mut kept, mut placements) = (stages::liveness(&entries, &roots), stages::place(&entries, &forced));
    Fuser { entries: &mut entries, live: &mut kept, placements: &mut placements, roots: &roots }
        .run(&context.devices().cpu, cancel)?;

    let computed = |&id: &ValueId| {
        kept[id] && !matches!(entries[id].def, Def::Feed(_) | Def::Constant | Def::Returned(_))
    };
    let mut order: Vec<ValueId> = (0..entries.len()).filter(computed).collect();
    order.sort_by_key(|&id| {
        let placement = placements[id];
        // A wait set comes after those that it includes.
        (
            placement.level,
            placement.is_kernel().then(|| (wait_sets[placement.wait_set].count_ones(..), placement)),
        )
    });
    let mut escapes = roots;
    escapes.resize(entries.len(), false);
    for &id in &order {
        entries[id]
            .operands
            .iter()
            .for_each(|&operand| escapes[operand] |= placements[operand] != placements[id]);
    }

    let (mut registers, mut stages) = (Registers::default(), Vec::new());
    for ids in order.chunk_by(|&a, &b| placements[a] == placements[b] && placements[a].is_kernel()) {
        let (value, entry) = (ids[0], &entries[ids[0]]);
        let (mut inputs, mut outputs) = (entry.operands.to_vec(), vec![value]);
        let work = match &entry.def {
            _ if placements[value].is_kernel() => {
                outputs = ids.iter().copied().filter(|&id| escapes[id]).collect();
                let segment;
                (segment, inputs) = Segment::new(context.devices(), &entries, ids, &outputs, cancel)?;
                Work::Kernels(segment)
            }
            Def::Prim(prim) => Work::Host(prim.clone()),
            Def::Effect(effect) => {
                outputs = (value + 1..).take(effect.results.len()).collect();
                Work::Effect(effect.clone())
            }
            Def::Transfer => Work::Transfer { from: entries[entry.operands[0]].device },
            Def::Call(index) => {
                let call = calls[*index].clone();
                outputs = (value + 1..).take(call.results.len()).collect();
                Work::Call { wants_all: outputs.last().is_some_and(|&last| live[last]), call }
            }
            other => return Err(error!(Internal, "{other:?} is not a stage")),
        };
        let inputs = registers.sources(&entries, &inputs);
        stages.push(Stage {
            work,
            value,
            inputs,
            outputs: registers.assign(outputs),
            wait_set: wait_sets[entry.wait_set].clone(),
            frees: Vec::new(),
        });
    }

    let results = registers.sources(&entries, &results);
    free_after_last_use(&mut stages, &results, registers.values.len());
    let ranks = feeds.iter().map(|feed| feed.shape().len()).collect();
    let guards_hold = Memo::new(outline.deciding_feeds());
    Ok(Plan {
        graph: graph.clone(),
        stages,
        registers: registers.values,
        results,
        outline,
        live,
        node_inputs,
        folded: saved.folded,
        ranks,
        guards_hold,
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
