//! The symbols of one plan, and what it assumes of them.
//!
//! Each size of a feed that is no number gets a symbol. Axes that a file gives one name share theirs, if they are
//! equal in the run that is being planned. As files also reuse names for sizes that differ, that is a guard.

use std::sync::Arc;

use hilt_core::{Dim, Dims, Fact, Symbol, Tensor, UNKNOWN};
use smallvec::SmallVec;

/// What a file calls each axis of a tensor: a name, a sum of names and numbers, or nothing.
pub type AxisNames = Vec<Option<Arc<str>>>;

/// An axis of a feed.
type Axis = (usize, usize);

/// The sizes that a plan's facts are written in.
#[derive(Default)]
pub struct Symbols {
    /// Where each of the first symbols is read, with its name. The later ones stand for computed sizes.
    sources: Vec<(Axis, Option<Arc<str>>)>,
    /// Their values in the run that was planned.
    observed: Vec<i64>,
    count: u32,
    /// What a name says of each axis, and whether that is so. A plan for which it is not serves no other runs, as they
    /// have a better one.
    named: Vec<(Axis, Dim, bool)>,
    nonzero: Vec<Dim>,
    zero: Vec<Dim>,
    /// There are no feeds yet, so what a rule hopes for is taken to be so, with a guard.
    pub(super) is_hopeful: bool,
}

fn evaluate(dim: Dim, values: &[i64]) -> Option<i64> {
    dim.evaluate(|symbol| values.get(symbol.0 as usize).copied())
}

impl Symbols {
    /// Gives symbols to the unknown ones of `dims`, which are those of `feeds`, given their `names`. Without feeds,
    /// the names are believed.
    pub fn new(dims: &mut [Dims], feeds: Option<&[Tensor]>, names: &[AxisNames]) -> Symbols {
        let unknown = |(feed, dims): (usize, &Dims)| {
            (0..dims.len()).filter(|&axis| dims[axis] == UNKNOWN).map(|axis| (feed, axis)).collect::<Vec<_>>()
        };
        let name = |(feed, axis): Axis| names.get(feed)?.get(axis)?.clone();
        let mut axes: Vec<Axis> = dims.iter().enumerate().flat_map(unknown).collect();
        axes.sort_by_key(|&axis| name(axis).is_some_and(|name| name.contains('+')));
        let (mut symbols, mut named) = (
            Symbols { is_hopeful: feeds.is_none(), ..Symbols::default() },
            rustc_hash::FxHashMap::<Arc<str>, Dim>::default(),
        );
        for (feed, axis) in axes {
            let (size, name) = (feeds.map(|feeds| feeds[feed].shape()[axis] as i64), name((feed, axis)));
            let term = |term: &str| term.parse::<i64>().map(Dim::from).ok().or(named.get(term).copied());
            let sum = |name: &str| {
                name.split('+').try_fold(Dim::from(0), |sum, each| Some(sum + term(each.trim())?))
            };
            let meant = name.as_deref().and_then(|name| named.get(name).copied().or_else(|| sum(name)));
            // A name that is only a number says nothing of other runs.
            let meant = meant.filter(|dim| dim.get().is_none());
            let meant = meant.map(|dim| (dim, size.is_none() || evaluate(dim, &symbols.observed) == size));
            symbols.named.extend(meant.map(|(dim, holds)| ((feed, axis), dim, holds)));
            dims[feed][axis] = match meant {
                Some((dim, true)) => dim,
                _ => {
                    let (symbol, name) = (symbols.fresh(), name.filter(|name| !named.contains_key(name)));
                    named.extend(name.clone().map(|name| (name, symbol)));
                    symbols.sources.push(((feed, axis), name));
                    symbols.observed.push(size.unwrap_or(1));
                    symbol
                }
            };
        }
        symbols
    }

    /// These symbols for a plan that is to assume nothing more.
    pub fn unguarded(self) -> Symbols {
        Symbols { observed: Vec::new(), is_hopeful: false, ..self }
    }

    fn fresh(&mut self) -> Dim {
        self.count += 1;
        Dim::symbol(Symbol(self.count - 1))
    }

    /// Gives each unknown size in `fact` a symbol, so that it is seen to be the same wherever it goes.
    pub(super) fn name_unknowns(&mut self, fact: &mut Fact) {
        fact.dims.iter_mut().flatten().filter(|dim| **dim == UNKNOWN).for_each(|dim| *dim = self.fresh());
    }

    /// Adds a guard that `size` is not zero, if it follows from the feeds' sizes and is not zero now.
    pub(super) fn assume_nonzero(&mut self, size: Dim) -> bool {
        let is_hoped = self.is_hopeful && size.get().is_none();
        let holds = evaluate(size, &self.observed).is_some_and(|now| now != 0 || is_hoped);
        if holds && !self.nonzero.contains(&size) {
            self.nonzero.push(size);
        }
        holds
    }

    /// Adds a guard that `size` is zero, if it follows from the feeds' sizes and is zero now.
    pub(super) fn assume_zero(&mut self, size: Dim) -> bool {
        let is_open = size.get().is_none();
        let holds =
            evaluate(size, &self.observed).is_some_and(|now| now == 0 || (is_open && self.is_hopeful));
        if holds && is_open && !self.zero.contains(&size) {
            self.zero.push(size);
        }
        holds
    }

    /// Whether anything is assumed.
    pub fn has_guards(&self) -> bool {
        !(self.named.is_empty() && self.nonzero.is_empty() && self.zero.is_empty())
    }

    /// The value of each symbol that is read from `feeds`.
    pub fn values(&self, feeds: &[Tensor]) -> SmallVec<[i64; 8]> {
        self.sources.iter().map(|&((feed, axis), _)| feeds[feed].shape()[axis] as i64).collect()
    }

    /// Whether all that is assumed is true of `feeds`, which have the planned ranks.
    #[inline]
    pub fn hold(&self, feeds: &[Tensor]) -> bool {
        if !self.has_guards() {
            return true;
        }
        let values = self.values(feeds);
        let is_as_planned = |&((feed, axis), dim, holds): &(Axis, Dim, bool)| {
            (evaluate(dim, &values) == Some(feeds[feed].shape()[axis] as i64)) == holds
        };
        self.named.iter().all(is_as_planned)
            && self.nonzero.iter().all(|size| evaluate(*size, &values) != Some(0))
            && self.zero.iter().all(|size| evaluate(*size, &values) == Some(0))
    }

    /// The feed and the axis that `symbol` is read from, and what the file calls it.
    pub fn source(&self, symbol: Symbol) -> Option<(Axis, Option<&str>)> {
        self.sources.get(symbol.0 as usize).map(|(axis, name)| (*axis, name.as_deref()))
    }
}
