//! The operators that onnxruntime's tools write, as its schemas and its CPU kernels define them.

mod attention;
mod blocks;
mod byte_products;
mod cache;
mod experts;
mod fused;
mod grouped;
mod norms;
mod operands;
mod qlinear;

use hilt_core::{Result, error};
use hilt_graph::{Args, Val};

use super::{Table, standard};

pub(super) const TABLES: &[Table] = &[
    attention::rule,
    blocks::rule,
    grouped::rule,
    norms::rule,
    fused::rule,
    byte_products::rule,
    qlinear::rule,
    experts::rule,
    super::linear_attention::microsoft_rule,
    super::text::microsoft_rule,
];

/// An operand that comes after an optional one, so that the rule's arity cannot ask for it.
fn required<'a>(args: &Args<'a>, index: usize) -> Result<Val<'a>> {
    args.get(index).ok_or_else(|| error!(InvalidArgument, "input {index} is missing"))
}
