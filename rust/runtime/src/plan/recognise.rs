//! Finding softmax, normalisation, rotary embedding and attention by their structure, for the CPU.
//!
//! The last entry of a pattern is rewritten to compute all of it, and the others die. So a pattern whose
//! inner value is fetched, fed or read elsewhere stays as it is, and every name still has its value.

use std::sync::Arc;

use hilt_core::prim::{Composite, Elementwise, Program, Reduction};
use hilt_core::{DType, Prim};
use hilt_graph::trace::{Def, Entry, ValueId};

/// The most elementwise steps before or after the softmax of an attention.
const MAX_STEPS: usize = 12;

type Found = Option<(Composite, Vec<ValueId>)>;

struct Patterns<'a> {
    entries: &'a [Entry],
    readers: &'a [usize],
}

/// Elementwise steps from a `source`, which also read `others`.
struct Chain {
    source: ValueId,
    steps: Vec<ValueId>,
    others: Vec<ValueId>,
}

pub(super) fn recognise(entries: &mut [Entry], live: &[bool], roots: &[bool]) {
    let mut readers: Vec<usize> = roots.iter().map(|&root| usize::from(root)).collect();
    let ids = || (0..live.len()).filter(|&id| live[id]);
    ids().flat_map(|id| &entries[id].operands).for_each(|&operand| readers[operand] += 1);
    for id in ids() {
        if entries[id].fact.dtype != DType::F32 || entries[id].device.is_gpu() {
            continue;
        }
        let patterns = Patterns { entries, readers: &readers };
        let all =
            [Patterns::softmax, Patterns::normalize, Patterns::affine, Patterns::rotary, Patterns::attention];
        if let Some((fused, operands)) = all.iter().find_map(|pattern| pattern(&patterns, id)) {
            // The maximum and the difference were two reads of what the softmax now reads once.
            readers[operands[0]] -= usize::from(fused == Composite::Softmax);
            (entries[id].def, entries[id].operands) = (Def::Prim(Prim::Composite(fused)), operands.into());
        }
    }
}

impl Patterns<'_> {
    fn prim(&self, id: ValueId) -> Option<(&Prim, &[ValueId])> {
        let Entry { def: Def::Prim(prim), operands, .. } = &self.entries[id] else { return None };
        Some((prim, operands))
    }

    fn step(&self, id: ValueId) -> Option<(Elementwise, &[ValueId])> {
        let (Prim::Map(program), operands) = self.prim(id)? else { return None };
        Some((program.steps[0].op, operands))
    }

    /// The operands of `id`, if it is `op`.
    fn of<const N: usize>(&self, op: Elementwise, id: ValueId) -> Option<[ValueId; N]> {
        self.step(id).filter(|(own, _)| *own == op)?.1.try_into().ok()
    }

    /// The same, in both orders.
    fn either(&self, op: Elementwise, id: ValueId) -> impl Iterator<Item = [ValueId; 2]> {
        self.of(op, id).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
    }

    fn last_axis(&self, id: ValueId) -> Option<usize> {
        self.entries[id].fact.rank()?.checked_sub(1)
    }

    /// The size of the last axis, if it is known.
    fn width(&self, id: ValueId) -> Option<i64> {
        self.entries[id].fact.dims.as_ref()?.last()?.get()
    }

    /// The value of a constant of one element, whose rank is at most that of `beside`.
    fn number(&self, id: ValueId, beside: ValueId) -> Option<f32> {
        let fact = &self.entries[id].fact;
        let single = fact.count() == Some(1) && fact.rank() <= self.entries[beside].fact.rank();
        fact.value.as_ref().filter(|_| single)?.to_vec().ok()?.pop()
    }

    /// What `id` gives a last axis of size 1.
    fn kept(&self, id: ValueId) -> Option<ValueId> {
        let (Prim::Unsqueeze(axes), &[x]) = self.prim(id)? else { return None };
        (axes[..] == [self.last_axis(id)?]).then_some(x)
    }

    /// What `id` reduces along the last axis.
    fn reduced(&self, wanted: Reduction, id: ValueId) -> Option<ValueId> {
        let (Prim::Reduce { kind, axes }, &[x]) = self.prim(id)? else { return None };
        (*kind == wanted && axes[..] == [self.last_axis(x)?]).then_some(x)
    }

    fn mean(&self, id: ValueId) -> Option<ValueId> {
        let [sum, count] = self.of(Elementwise::Div, self.kept(id)?)?;
        let x = self.reduced(Reduction::Sum, sum)?;
        (self.number(count, sum)? == self.width(x)? as f32).then_some(x)
    }

    fn softmax(&self, id: ValueId) -> Found {
        let [powers, total] = self.of(Elementwise::Div, id)?;
        let [shifted] = self.of(Elementwise::Exp, powers)?;
        let [x, largest] = self.of(Elementwise::Sub, shifted)?;
        let fits = self.reduced(Reduction::Sum, self.kept(total)?)? == powers
            && self.reduced(Reduction::Max, self.kept(largest)?)? == x;
        (fits && [self.readers[powers], self.readers[shifted]] == [2, 1])
            .then(|| (Composite::Softmax, vec![x]))
    }

    fn normalize(&self, id: ValueId) -> Found {
        let by_inverse = |[x, inverse]: [ValueId; 2]| {
            let [one, root] = self.of(Elementwise::Div, inverse)?;
            (self.number(one, root)? == 1.0).then_some([x, root])
        };
        let [x, root] = self
            .of(Elementwise::Div, id)
            .or_else(|| self.either(Elementwise::Mul, id).find_map(by_inverse))?;
        let [sum] = self.of(Elementwise::Sqrt, root).filter(|_| self.readers[root] == 1)?;
        let epsilon = self.either(Elementwise::Add, sum).find_map(|[squares, epsilon]| {
            self.number(epsilon, x)
                .filter(|_| self.mean(squares).and_then(|id| self.of(Elementwise::Mul, id)) == Some([x, x]))
        })?;
        let uncentred = self
            .of(Elementwise::Sub, x)
            .filter(|&[own, mean]| self.mean(mean) == Some(own) && self.readers[x] == 3);
        let fused = Composite::Normalize { centred: uncentred.is_some(), epsilon: epsilon.to_bits() };
        Some((fused, vec![uncentred.map_or(x, |[own, _]| own)]))
    }

    /// A normalisation's scale, and then its bias.
    fn affine(&self, id: ValueId) -> Found {
        let with = |op, count: usize| {
            self.either(op, id).find_map(|[x, vector]| {
                let (Prim::Composite(fused @ Composite::Normalize { .. }), operands) = self.prim(x)? else {
                    return None;
                };
                let fits =
                    self.entries[vector].fact.dims.as_deref()? == [hilt_core::Dim::from(self.width(x)?)];
                (fits && operands.len() == count && self.readers[x] == 1)
                    .then(|| (fused.clone(), [operands, &[vector]].concat()))
            })
        };
        with(Elementwise::Mul, 1).or_else(|| with(Elementwise::Add, 2))
    }

    fn rotary(&self, id: ValueId) -> Found {
        self.either(Elementwise::Add, id).find_map(|[straight, crossed]| {
            let [x, cos] = self.of(Elementwise::Mul, straight)?;
            self.either(Elementwise::Mul, crossed).find_map(|[turned, sin]| {
                let (Prim::Concat { axis }, &[negated, b]) = self.prim(turned)? else { return None };
                let [a] =
                    self.of(Elementwise::Neg, negated).filter(|_| Some(*axis) == self.last_axis(turned))?;
                let width = Some(self.width(turned)?);
                let fits = [x, cos, sin].iter().all(|&own| self.width(own) == width);
                let private = [straight, crossed, turned].iter().all(|&own| self.readers[own] == 1);
                (fits && private).then(|| (Composite::Rotary, vec![x, cos, sin, a, b]))
            })
        })
    }

    /// The steps that lead to `end` from the nearest entry that `is_source`, if nothing else reads any of
    /// them.
    fn chain(&self, end: ValueId, is_source: impl Fn(&Prim) -> bool) -> Option<Chain> {
        let (mut seen, mut next) = (vec![end], 0);
        while let (Some(&id), true) = (seen.get(next), next < 4 * MAX_STEPS) {
            let operands = self.step(id).map_or(&[][..], |(_, operands)| operands);
            seen.extend(operands.iter().filter(|own| !seen.contains(own)).collect::<Vec<_>>());
            next += 1;
        }
        let source = *seen.iter().find(|&&id| self.prim(id).is_some_and(|(prim, _)| is_source(prim)))?;
        seen.sort_unstable();
        let (mut inside, mut reads) = (vec![source], Vec::<ValueId>::new());
        for (id, (op, operands)) in seen.iter().filter_map(|&id| Some((id, self.step(id)?))) {
            if operands.iter().any(|own| inside.contains(own)) && !op.can_fail(self.entries[id].fact.dtype) {
                inside.push(id);
                reads.extend(operands);
            }
        }
        let count = |id: ValueId| reads.iter().filter(|&&read| read == id).count() + usize::from(id == end);
        let private = inside.iter().all(|&id| count(id) == self.readers[id]);
        let plain = inside.iter().chain(&reads).all(|&id| !self.entries[id].fact.dtype.is_object());
        let fits = inside.last() == Some(&end)
            && inside.len() <= MAX_STEPS
            && self.entries[source].fact.dtype == DType::F32;
        reads.retain(|read| !inside.contains(read));
        reads.sort_unstable();
        reads.dedup();
        (private && plain && fits).then(|| Chain { source, steps: inside.split_off(1), others: reads })
    }

    fn program(&self, chain: &Chain) -> Option<Arc<Program>> {
        let mut program = Program { inputs: 1 + chain.others.len(), steps: Vec::new() };
        let mut numbers: Vec<(ValueId, usize)> =
            chain.others.iter().copied().zip(1..).chain([(chain.source, 0)]).collect();
        for &id in &chain.steps {
            let (op, operands) = self.step(id)?;
            let number = |own: &ValueId| numbers.iter().find(|(id, _)| id == own).map(|(_, number)| *number);
            numbers.push((id, program.push(op, &operands.iter().filter_map(number).collect::<Vec<_>>())));
        }
        (!program.steps.is_empty()).then(|| Arc::new(program))
    }

    fn attention(&self, id: ValueId) -> Found {
        let (Prim::MatMul(_), &[weights, values]) = self.prim(id)? else { return None };
        let after = self.chain(weights, |prim| *prim == Prim::Composite(Composite::Softmax))?;
        let before = self.chain(self.prim(after.source)?.1[0], |prim| matches!(prim, Prim::MatMul(_)))?;
        let &[queries, keys] = self.prim(before.source)?.1 else { return None };
        // Constant weights are better packed, and a row must not be stretched once it sums to 1.
        let is_layer = [keys, values].iter().any(|&own| self.entries[own].fact.value.is_some());
        if is_layer
            || after
                .others
                .iter()
                .any(|&other| self.last_axis(other).is_some() && self.width(other) != Some(1))
        {
            return None;
        }
        // Leaving the keys' factor to the kernel saves a copy of a cache.
        let is_factor = |&[_, factor]: &[ValueId; 2]| {
            let fact = &self.entries[factor].fact;
            fact.count() == Some(1) && fact.rank() <= Some(1)
        };
        let scaled = self.either(Elementwise::Mul, keys).find(is_factor);
        let programs = [self.program(&before), self.program(&after)];
        let (keys, factor) = scaled.map_or((keys, None), |[keys, factor]| (keys, Some(factor)));
        Some((
            Composite::Attention(programs),
            [queries, keys, values]
                .into_iter()
                .chain(before.others)
                .chain(after.others)
                .chain(factor)
                .collect(),
        ))
    }
}
