//! The batching pass: one segment for many runs at once.
//!
//! A value is *shared* by all the runs, *stacked* along a new first axis, or *separate*. [`Products`] says which runs
//! belong in one batch, and a [`Mix`] how their inputs compare. From that, `roles` decides what is computed for all at
//! once and what for each run, and `regions` cuts the segment where one follows the other. A stacked region is bound
//! through `rules`, which has one for each primitive.
//!
//! Only the rules bear on results. The rest is a guess at what is fastest, and whoever runs a region checks that the
//! runs agree in its inputs.

mod mix;
mod products;
mod regions;
mod roles;
mod rules;

use hilt_core::{Dim, Fact, Symbol, UNKNOWN};
pub use mix::{Mix, are_equal};
pub use products::Products;
pub use regions::{Region, Split, Taken};
pub(crate) use rules::apply;

fn symbols_in(dims: &[Dim]) -> impl Iterator<Item = Symbol> {
    dims.iter().filter(|&&dim| dim != UNKNOWN).flat_map(|dim| dim.terms()).map(|(symbol, _)| symbol)
}

/// The symbols in the sizes of `fact`.
fn symbols(fact: &Fact) -> impl Iterator<Item = Symbol> {
    symbols_in(fact.dims.as_deref().unwrap_or_default())
}
