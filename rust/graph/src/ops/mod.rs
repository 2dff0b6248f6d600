//! Ops under TensorFlow's names. Each is one arm of a table: it reads its attributes and returns its rule.

mod arrays;
mod math;
mod nn;
mod random;
mod state;

use hilt_core::{Result, Tensor, error};

use crate::{Attrs, Op, Rule};

/// Op `op_type` with these attributes.
pub fn op(op_type: &str, mut attrs: Attrs) -> Result<Op> {
    match state::effect(op_type, &mut attrs)? {
        Some(effect) => attrs.finish().and(Ok(Op::Effect(effect))),
        None if op_type == "Placeholder" => attrs.finish().and(Ok(Op::Placeholder)),
        None => rule(op_type, attrs).map(Op::Rule),
    }
}

/// The same for an op that only computes.
pub fn rule(op_type: &str, mut attrs: Attrs) -> Result<Rule> {
    for table in [math::rule, arrays::rule, nn::rule, random::rule] {
        if let Some(rule) = table(op_type, &mut attrs)? {
            return attrs.finish().and(Ok(rule));
        }
    }
    Err(error!(Unimplemented, "there is no op {op_type:?}"))
}

/// The rule that gives `value`.
pub fn constant(value: Tensor) -> Rule {
    Rule::new(0..=0, move |args| Ok(args.trace.constant(value.clone())))
}
