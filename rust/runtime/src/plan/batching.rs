//! The forms of a run of kernels that serve many runs at once. None depends on their number.

use std::sync::{Arc, Mutex};

use hilt_compile::Segment;
use hilt_compile::batch::{Mix, Products, Region, Split};
use hilt_core::{Recent, Tensor};

use super::Kernels;
use crate::lock;

/// A stacked region is bound for each number of runs, and a separate one for each run's sizes.
const BINDINGS: usize = 128;

/// A [`Split`], with the bindings of its segments.
pub(crate) struct Batched {
    pub kernels: Vec<Kernels<BINDINGS>>,
    pub regions: Vec<Region>,
    pub registers: usize,
    pub results: Vec<usize>,
}

pub(crate) struct Batching {
    pub products: Products,
    known: Mutex<Recent<(Mix, Arc<Batched>), 8>>,
}

impl Batching {
    pub fn new(segment: &Segment) -> Batching {
        Batching { products: Products::of(segment), known: Mutex::default() }
    }

    /// The form of `segment`, for which this was made, that suits the inputs of these `runs`.
    pub fn for_runs(&self, segment: &Segment, runs: &[&[Tensor]]) -> Arc<Batched> {
        let mix = Mix::of(segment, &self.products, runs);
        if let Some((_, batched)) = lock(&self.known).find(|(known, _)| *known == mix) {
            return batched.clone();
        }
        let Split { segments, regions, registers, results } = Split::new(segment, &self.products, &mix);
        let kernels = segments.into_iter().map(Kernels::new).collect();
        let batched = Arc::new(Batched { kernels, regions, registers, results });
        lock(&self.known).insert((mix, batched.clone()));
        batched
    }
}
