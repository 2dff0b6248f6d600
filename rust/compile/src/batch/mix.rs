//! How the inputs of a batch's runs compare.

use std::collections::BTreeSet;

use hilt_core::{Symbol, Tensor};

use super::{Products, symbols, symbols_in};
use crate::Segment;

/// The bytes from which copying a tensor into a stack costs more than running its readers once for each run.
pub(super) const LARGE: usize = 32 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Shared,
    Stackable,
    Separate,
}

/// All that decides how a segment is [split](super::Split). It does not depend on the number of runs.
#[derive(PartialEq)]
pub struct Mix {
    pub(super) inputs: Vec<Kind>,
    /// The symbols of the axes that differ from run to run, grow, or make a tensor large.
    pub(super) ragged: BTreeSet<Symbol>,
}

/// Whether two tensors are one, or are a few equal elements.
#[inline]
pub fn are_equal(a: &Tensor, b: &Tensor) -> bool {
    let is_small = || a.shape() == b.shape() && a.layout().len() <= Tensor::SMALL;
    a.is(b) || (is_small() && a.as_bytes().is_some_and(|bytes| Some(bytes) == b.as_bytes()))
}

impl Mix {
    /// That of some `runs` of `segment`, which has these `products`.
    pub fn of(segment: &Segment, products: &Products, runs: &[&[Tensor]]) -> Mix {
        let mut ragged: BTreeSet<Symbol> = products.growing.iter().copied().collect();
        let mut kind = |(input, &slot): (usize, &usize)| {
            let (first, all) = (&runs[0][input], runs.iter().map(|run| &run[input]));
            let same = if segment.by_value.contains(&input) { are_equal } else { Tensor::is };
            if all.clone().all(|other| same(first, other)) {
                return Kind::Shared;
            }
            let (dims, mut kind) = (segment.facts[slot].dims.as_deref().unwrap_or_default(), Kind::Stackable);
            let mut keep_apart = |axis: usize| {
                let symbols = symbols_in(dims.get(axis..=axis).unwrap_or_default());
                ragged.extend(symbols.filter(|symbol| !products.agreed.contains(symbol)));
                kind = Kind::Separate;
            };
            let shape = first.shape();
            if all.clone().any(|other| other.shape() != shape) {
                let differs =
                    |&axis: &usize| all.clone().any(|other| other.shape().get(axis) != shape.get(axis));
                (0..=shape.len()).filter(differs).for_each(&mut keep_apart);
            } else if first.nbytes() >= LARGE {
                keep_apart((0..shape.len()).max_by_key(|&axis| shape[axis]).unwrap_or(0));
            }
            kind
        };
        let mut inputs: Vec<Kind> = segment.input_slots.iter().enumerate().map(&mut kind).collect();
        for (kind, &slot) in inputs.iter_mut().zip(&segment.input_slots) {
            if *kind == Kind::Stackable
                && symbols(&segment.facts[slot]).any(|symbol| ragged.contains(&symbol))
            {
                *kind = Kind::Separate;
            }
        }
        Mix { inputs, ragged }
    }
}
