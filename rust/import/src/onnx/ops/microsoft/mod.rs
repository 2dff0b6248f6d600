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
use hilt_graph::{Args, Rule, Val};

use super::{Site, Table, UNKNOWN_OP};

pub(super) const TABLES: &[Table] = &[
    attention::rule,
    blocks::rule,
    grouped::rule,
    norms::rule,
    fused::rule,
    byte_products::rule,
    qlinear::rule,
    experts::rule,
];

/// ONNX's own `op_type` as `opset` has it, with those of the site's attributes that it takes.
fn standard(op_type: &str, opset: i64, site: &mut Site) -> Result<Rule> {
    let own = std::mem::replace(&mut site.opset, opset);
    let rule = super::TABLES.iter().find_map(|table| table(op_type, site).transpose());
    site.opset = own;
    rule.ok_or_else(|| error!(Unimplemented, "{UNKNOWN_OP}"))?
}

/// An operand that comes after an optional one, so that the rule's arity cannot ask for it.
fn required<'a>(args: &Args<'a>, index: usize) -> Result<Val<'a>> {
    args.get(index).ok_or_else(|| error!(InvalidArgument, "input {index} is missing"))
}
