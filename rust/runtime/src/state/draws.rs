//! Random keys.

use std::sync::Mutex;

use hilt_core::{Result, error};
use hilt_graph::effect::Sequence;
use rustc_hash::FxHashMap;

use crate::lock;

pub(crate) fn entropy() -> Result<u64> {
    getrandom::u64().map_err(|cause| error!(Unavailable, "the system gives no random numbers: {cause}"))
}

/// The finaliser of SplitMix64: a bijection under which neighbours end up unrelated.
fn scramble(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// Where each random sequence stands.
#[derive(Default)]
pub(crate) struct Draws(Mutex<Counts>);

#[derive(Clone, Default)]
struct Counts {
    /// How many keys have been drawn from each seeded sequence, and under `None` by the ops without a seed.
    drawn: FxHashMap<Option<Sequence>, u64>,
    /// The seed of the ops that have none.
    fallback: Option<u64>,
}

impl Draws {
    /// The next key of `sequence`. Without one it is unrepeatable, unless there is a [fallback](Draws::fall_back_on).
    pub fn next_key(&self, sequence: Option<Sequence>) -> Result<u64> {
        let mut counts = lock(&self.0);
        let Some(seed) = sequence.map(|sequence| sequence.seed).or(counts.fallback) else { return entropy() };
        let count = counts.drawn.entry(sequence).or_default();
        *count += 1;
        Ok(scramble(scramble(seed).wrapping_add(*count)))
    }

    pub fn fall_back_on(&self, seed: u64) {
        // An op with the same seed of its own must not draw the same keys.
        lock(&self.0).fallback = Some(!scramble(seed));
    }

    /// Sequences that go on from here on their own.
    pub fn copy(&self) -> Draws {
        Draws(Mutex::new(lock(&self.0).clone()))
    }

    pub fn restart(&self) {
        lock(&self.0).drawn.clear();
    }
}
