//! Ops under TensorFlow's names. Each is one arm of a table: it reads its attributes and returns its rule.

mod arrays;
mod math;
mod nn;
mod state;

use hilt_core::{Result, Tensor, error};

use crate::{Attrs, Rule};

/// The rule of op `op_type` with these attributes.
pub fn rule(op_type: &str, mut attrs: Attrs) -> Result<Rule> {
    for table in [math::rule, arrays::rule, nn::rule, state::rule] {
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
