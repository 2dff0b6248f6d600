//! Replacing what a pattern matches with one primitive.
//!
//! The last entry of a match is made to compute all of it, and the others die. Whatever every fusion must check is
//! checked here alone, and each near miss is recorded.

use hilt_core::{DType, Prim};
use hilt_graph::trace::ValueId;

use crate::pattern::{Match, Pattern};
use crate::{Ir, Reason, Refusal};

/// What replaces a match.
pub(crate) struct Fused {
    prim: Prim,
    operands: Vec<ValueId>,
    /// Views that an operand, by its position, is first put through.
    views: Vec<(usize, Prim)>,
}

impl Fused {
    pub fn new(prim: Prim, operands: impl IntoIterator<Item = ValueId>) -> Fused {
        Fused { prim, operands: operands.into_iter().collect(), views: Vec::new() }
    }

    pub fn viewing(mut self, operand: usize, view: Prim) -> Fused {
        self.views.push((operand, view));
        self
    }
}

type Build = dyn Fn(&Match) -> Option<Fused> + Sync + Send;

/// A pattern, and the `float32` primitive that replaces it.
pub(crate) struct Fusion {
    name: &'static str,
    pattern: Pattern,
    build: Box<Build>,
    is_sharing: bool,
}

impl Fusion {
    /// If `build` gives nothing, the match was something else, and no near miss.
    pub fn new(
        name: &'static str,
        pattern: Pattern,
        build: impl Fn(&Match) -> Option<Fused> + Sync + Send + 'static,
    ) -> Fusion {
        Fusion { name, pattern, build: Box::new(build), is_sharing: false }
    }

    /// Applies even where an inner value has other readers, as taking that in costs the kernel nothing.
    pub fn sharing(self) -> Fusion {
        Fusion { is_sharing: true, ..self }
    }

    fn check(&self, found: &Match, root: ValueId, members: &[ValueId]) -> Result<(), Reason> {
        let ir = found.ir;
        if let Some(reason) = found.failed_condition() {
            return Err(Reason::Condition(reason));
        }
        if ir[root].fact.dtype != DType::F32 {
            return Err(Reason::DType(ir[root].fact.dtype));
        }
        for &inner in members.iter().filter(|&&id| id != root && !self.is_sharing) {
            if let Some(reason) = Reason::shared(ir, inner, |reader| members.contains(&reader)) {
                return Err(reason);
            } else if !ir.are_together(inner, root) {
                return Err(Reason::Waits(ir[inner].node));
            }
        }
        Ok(())
    }

    /// Whether it has rewritten `root`. Otherwise, any near miss is left in `missed`.
    fn apply(&self, ir: &mut Ir, root: ValueId, missed: &mut Option<Refusal>) -> bool {
        let mut taken = None;
        self.pattern.search(ir, root, &mut |found| {
            let has_kernel = |fused: &Fused| match &fused.prim {
                Prim::Composite(composite) => ir[root].target.runs(composite),
                _ => true,
            };
            let Some(fused) = (self.build)(found).filter(has_kernel) else { return false };
            let members = found.members();
            match self.check(found, root, &members) {
                Ok(()) => taken = Some((fused, members)),
                Err(reason) => {
                    _ = missed.get_or_insert(Refusal {
                        fusion: self.name,
                        value: root,
                        node: ir[root].node,
                        reason,
                    })
                }
            }
            taken.is_some()
        });
        let Some((Fused { prim, mut operands, views }, members)) = taken else { return false };
        for (operand, view) in views {
            let Ok(viewed) = ir.add(root, view, &[operands[operand]]) else { return false };
            operands[operand] = viewed;
        }
        // A constant of one element may have raised the rank, or a cast have changed the dtype on the way.
        if !ir.infer(&prim, &operands).is_ok_and(|fact| fact.rank() == ir[root].fact.rank()) {
            let reason = Reason::Condition("its kernel does not take operands of these dtypes and ranks");
            missed.get_or_insert(Refusal { fusion: self.name, value: root, node: ir[root].node, reason });
            return false;
        }
        ir.set(root, prim, &operands);
        ir.credit(root, members.into_iter().filter(|&id| !ir.is_live(id)).collect::<Vec<_>>());
        true
    }
}

/// Applies `fusions` to each entry in turn, for as long as one fits it.
pub(crate) fn rewrite(ir: &mut Ir, fusions: &[Fusion]) {
    for id in ir.order() {
        while ir.is_live(id) && ir[id].fact.dtype.is_float() {
            let mut missed = None;
            if !fusions.iter().any(|fusion| fusion.apply(ir, id, &mut missed)) {
                ir.refusals.extend(missed);
                break;
            }
        }
    }
}
