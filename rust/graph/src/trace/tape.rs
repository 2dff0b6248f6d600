//! Reverse-mode differentiation within one rule.
//!
//! The tape is apart from the trace's entries, which are folded and shared. The backward pass is taped like
//! any other, so gradients have gradients.

use hilt_core::{Prim, Result};
use smallvec::SmallVec;

use super::{Trace, Val, ValueId};

/// One application of a primitive to a watched value, or with `None` a new name for its operand.
#[derive(Clone)]
pub(super) struct TapeRecord {
    prim: Option<Prim>,
    operands: SmallVec<[(ValueId, Option<usize>); 3]>,
    result: ValueId,
}

/// The part of the gradient of `y = prim(x...)` that goes to operand `index`: `(prim, index, x, y, dy)`.
pub(crate) type Table = for<'a> fn(&Prim, usize, &[Val<'a>], Val<'a>, Val<'a>) -> Result<Option<Val<'a>>>;

impl Trace {
    fn tape<'a>(&'a self, prim: Option<Prim>, operands: &[Val<'a>], result: ValueId) -> Val<'a> {
        let mut tape = self.tape.borrow_mut();
        tape.push(TapeRecord { prim, operands: operands.iter().map(|x| (x.id(), x.step)).collect(), result });
        Val { step: Some(tape.len() - 1), ..self.value(result) }
    }

    /// The value `result`, taped if it is a float that depends on a watched value.
    pub(super) fn track<'a>(&'a self, prim: Option<Prim>, operands: &[Val<'a>], result: ValueId) -> Val<'a> {
        match operands.iter().any(|x| x.step.is_some()) && self.value(result).dtype().is_float() {
            true => self.tape(prim, operands, result),
            false => self.value(result),
        }
    }

    /// The gradient of each of the `watched`, given that of some results; `None` where none reaches it.
    pub(crate) fn backward<'a>(
        &'a self,
        watched: &[Val<'a>],
        seeds: impl Iterator<Item = (Val<'a>, Val<'a>)>,
        table: Table,
    ) -> Result<Vec<Option<Val<'a>>>> {
        let sources: Vec<usize> = watched.iter().filter_map(|x| x.step).collect();
        let end = self.tape.borrow().len();
        let start = sources.iter().copied().min().unwrap_or(end);
        let mut sums: Vec<Option<Val>> = vec![None; end - start];
        let position = |x: &Val| x.step?.checked_sub(start);
        let add = |sum: &mut Option<Val<'a>>, part: Val<'a>| *sum = Some(sum.map_or(part, |sum| sum + part));
        for (y, dy) in seeds {
            position(&y).into_iter().for_each(|at| add(&mut sums[at], dy));
        }
        for step in (start..end).rev().filter(|step| !sources.contains(step)) {
            let Some(dy) = sums[step - start] else { continue };
            let TapeRecord { prim, operands, result } = self.tape.borrow()[step].clone();
            let x: Vec<Val> = operands.iter().map(|&(id, step)| Val { step, ..self.value(id) }).collect();
            let y = Val { step: Some(step), ..self.value(result) };
            for (index, at) in x.iter().enumerate().filter_map(|(index, x)| Some((index, position(x)?))) {
                let part = prim.as_ref().map_or(Ok(Some(dy)), |prim| table(prim, index, &x, y, dy))?;
                part.into_iter().for_each(|part| add(&mut sums[at], part));
            }
        }
        Ok(sources.iter().map(|step| sums[step - start]).collect())
    }
}

impl<'a> Val<'a> {
    /// Itself, as something to differentiate by.
    pub(crate) fn watched(self) -> Self {
        self.trace.tape(None, &[self], self.id())
    }

    /// Whether it depends on something that is being differentiated by.
    pub(crate) fn is_watched(self) -> bool {
        self.step.is_some()
    }

    /// Itself, as a constant for differentiation.
    pub fn detached(self) -> Self {
        Val { step: None, ..self }
    }

    /// Itself, with the gradient of `formula`, which has the same value and is traced only when that is
    /// needed.
    pub(crate) fn differentiated_as(self, formula: impl FnOnce() -> Self) -> Self {
        if self.step.is_none() { self } else { self.trace.track(None, &[formula()], self.id()) }
    }
}
