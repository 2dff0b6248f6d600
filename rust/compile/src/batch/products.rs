//! What a segment's products by weights ask of a batch.

use hilt_core::{Dim, Dims, Prim, StackSize, Symbol, Target, Tensor};
use rustc_hash::FxHashSet;

use super::{symbols, symbols_in};
use crate::Segment;
use crate::segment::Source;

/// The sizes of a segment's products by weights.
#[derive(Default)]
pub struct Products {
    /// The symbols in their rows, in which the runs of a batch must agree.
    pub(super) agreed: FxHashSet<Symbol>,
    /// The symbols of the axes that are appended to.
    pub(super) growing: FxHashSet<Symbol>,
    /// Each size of an input that has only agreed symbols, with that input and its axis.
    axes: Vec<(Dim, usize, usize)>,
    /// The sizes of their other operands.
    rows: FxHashSet<Dims>,
    /// The elements in all their weights.
    pub weights: usize,
}

impl Products {
    /// Those of `segment`.
    pub fn of(segment: &Segment) -> Products {
        let (mut all, facts) = (Products::default(), &segment.facts);
        let computed = segment.slots.iter().zip(facts).filter_map(|(slot, fact)| match &slot.source {
            Source::Computed { prim, .. } => Some((prim, &slot.operands, fact)),
            _ => None,
        });
        for (prim, operands, _) in computed.clone() {
            if let (&Prim::Append { axis }, Some(dims)) = (prim, &facts[operands[0].slot].dims) {
                let axis = operands[0].order.as_ref().map_or(axis, |order| order[axis]);
                all.growing.extend(symbols_in(&dims[axis..=axis]));
            }
        }
        for (prim, operands, result) in computed.filter(|(prim, ..)| prim.is_product()) {
            let is_constant =
                |index: usize| matches!(segment.slots[operands[index].slot].source, Source::Constant(_));
            let order =
                if *prim == Prim::MatMul && is_constant(0) && !is_constant(1) { [1, 0] } else { [0, 1] };
            let [x, weights] = order.map(|index| &facts[operands[index].slot]);
            let count = weights.count().filter(|_| *prim != Prim::MatMul || weights.rank() == Some(2));
            if let Some(count) = count.filter(|_| !symbols(x).any(|symbol| all.growing.contains(&symbol))) {
                all.agreed.extend(symbols(x).chain(symbols(result)));
                all.rows.extend(x.dims.clone());
                all.weights = all.weights.saturating_add(count);
            }
        }
        let mut seen = FxHashSet::default();
        for (input, &slot) in segment.input_slots.iter().enumerate() {
            for (axis, &dim) in facts[slot].dims.iter().flatten().enumerate() {
                let is_agreed = dim.get().is_none() && dim.terms().all(|term| all.agreed.contains(&term.0));
                all.axes.extend((is_agreed && seen.insert(dim)).then_some((dim, input, axis)));
            }
        }
        all
    }

    /// What must be equal in the runs of one batch, for a run with these `inputs`.
    pub fn sizes<'a>(&'a self, inputs: &'a [Tensor]) -> impl Iterator<Item = usize> + 'a {
        self.axes.iter().map(|&(_, input, axis)| inputs[input].shape().get(axis).copied().unwrap_or(0))
    }

    /// How many runs with such `inputs` are worth stacking. A run that has many rows of its own gains nothing.
    pub fn most_runs(&self, inputs: &[Tensor], target: &dyn Target) -> usize {
        let size = |symbol: Symbol| {
            let mut known = self.axes.iter().zip(self.sizes(inputs));
            Some(known.find(|(axis, _)| axis.0 == Dim::symbol(symbol))?.1 as i64)
        };
        let len = |dims: &Dims| {
            dims.iter()
                .map(|dim| dim.evaluate(size).unwrap_or(1).max(1) as usize)
                .fold(1, usize::saturating_mul)
        };
        let StackSize { runs, elements } = target.max_stack();
        (elements / self.rows.iter().map(len).max().unwrap_or(1)).clamp(1, runs)
    }
}
