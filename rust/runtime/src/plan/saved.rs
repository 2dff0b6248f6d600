//! Variables that still have their saved values are constants to a plan, which lasts until one changes.

use hilt_core::{Result, Tensor};
use hilt_graph::Op;
use hilt_graph::effect::VariableOp;
use rustc_hash::FxHashSet;

use crate::Context;
use crate::resource::{Unchanged, Variable, identity};

/// Follows the nodes of a plan in the order in which they run.
#[derive(Default)]
pub(super) struct Folding {
    /// Any variable may have changed by now: there was a wait, or a write that the plan cannot see.
    pub has_ended: bool,
    written: FxHashSet<usize>,
    pub folded: Vec<Unchanged>,
}

impl Folding {
    pub fn new(is_allowed: bool) -> Folding {
        Folding { has_ended: !is_allowed, ..Folding::default() }
    }

    /// The constant that `op` gives, if it reads a saved value. `handle` is its first operand, if that is
    /// known.
    pub fn visit(&mut self, context: &Context, op: &Op, handle: Option<Tensor>) -> Result<Option<Tensor>> {
        let known = handle.as_ref().and_then(identity).filter(|_| matches!(op, Op::Effect(_)));
        self.has_ended |= op.blocks() || (op.writes() && known.is_none());
        self.written.extend(known.filter(|_| op.writes()));
        let reads = op.is(VariableOp::Read) || op.is(VariableOp::Value);
        let may_fold =
            reads && !self.has_ended && known.is_some_and(|identity| !self.written.contains(&identity));
        let variable =
            handle.filter(|_| may_fold).and_then(|handle| context.resources.find::<Variable>(&handle).ok());
        let (Some((fetch, unchanged)), Op::Effect(read)) =
            (variable.and_then(|variable| variable.saved()), op)
        else {
            return Ok(None);
        };
        // A read that asks for something else is left to fail.
        let value = Some(fetch()?).filter(|value| read.results[0].check(value).is_ok());
        self.folded.extend(value.is_some().then_some(unchanged));
        Ok(value)
    }
}
