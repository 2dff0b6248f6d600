//! ONNX's operators as rules. Each is one arm of a table, and reads the attributes that its opset defines.

mod arrays;
mod conv;
mod lstm;
mod math;

use std::ops::RangeInclusive;

use hilt_core::{Error, Result, error};
use hilt_graph::{Attrs, Rule};

use super::{proto, values};

/// From 19 on these operators gain only dtypes, attributes and modes, which are refused by name.
pub const OPSETS: RangeInclusive<i64> = 13..=25;
pub const UNKNOWN_OP: &str = "there is no such operator";

/// One use of an operator.
struct Site {
    opset: i64,
    outputs: usize,
    attrs: Attrs,
}

fn unsupported(attribute: &str, value: impl std::fmt::Debug) -> Error {
    error!(Unimplemented, "{attribute} = {value:?} is not supported")
}

pub fn rule(op_type: &str, opset: i64, node: &proto::Node) -> Result<Rule> {
    // An operator that is missing altogether is reported as that, whatever its attributes.
    let (attrs, unreadable) = values::attrs(&node.attribute)
        .map_or_else(|error| (Attrs::default(), Some(error)), |attrs| (attrs, None));
    let mut site = Site { opset, outputs: node.output.len(), attrs };
    let rule = match op_type {
        "Conv" => conv::rule(&mut site).map(Some),
        "LSTM" => lstm::rule(&mut site).map(Some),
        _ => math::rule(op_type, &mut site)
            .and_then(|rule| rule.map_or_else(|| arrays::rule(op_type, &mut site), |rule| Ok(Some(rule)))),
    };
    let rule = rule.transpose().ok_or_else(|| error!(Unimplemented, "{UNKNOWN_OP}"))?;
    let rule = unreadable.map_or(rule, Err)?;
    site.attrs.finish().and(Ok(rule))
}
