//! ONNX's operators as rules. Each is one arm of a table. An attribute that it does not read is refused.

mod arrays;
mod attention;
mod conv;
mod early;
mod elementwise;
mod gguf;
mod heads;
mod indexing;
mod linear_attention;
mod losses;
mod microsoft;
mod ml;
mod norms;
mod packing;
mod pools;
mod products;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod resize;
mod sampling;
mod sequences;
mod sequential;
mod signal;
mod small;
mod text;

use std::ops::RangeInclusive;

use hilt_core::{DType, Error, Fact, Result, Tensor, error};
use hilt_graph::{Attr, Attrs, Rule};
pub use sequences::{Holder, append, list_of, stack};

use super::{proto, values};

pub const UNKNOWN_OP: &str = "there is no such operator";

/// One use of an operator.
#[derive(Default)]
pub struct Site {
    pub opset: i64,
    pub outputs: usize,
    pub attrs: Attrs,
    /// What is known of each input, and what it holds if it is a sequence or an optional.
    pub inputs: Vec<Option<(Fact, Option<Holder>)>>,
    /// The attribute `type`.
    pub declared: Option<(Fact, Option<Holder>)>,
    /// Set by an operator whose output is a sequence or an optional.
    pub gives: Option<Holder>,
    /// Set by an operator whose rule takes a random key before its inputs, to its seed if it has one.
    pub draws: Option<Option<i64>>,
}

impl Site {
    /// The dtype of input `index`, if it is given.
    fn dtype(&self, index: usize) -> Option<DType> {
        Some(self.inputs.get(index)?.as_ref()?.0.dtype)
    }

    /// The dtype that attribute `name` gives, in which 0 is none.
    fn dtype_attr(&mut self, name: &str) -> Result<Option<DType>> {
        self.attrs.optional(name)?.filter(|&code| code != 0).map(values::dtype).transpose()
    }

    /// The value of the first of `choices` that attribute `name` has; by default, of the first of all.
    fn choice<T: Clone>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.attrs.or(name, choices[0].0.to_owned())?;
        let found = choices.iter().find(|(choice, _)| *choice == given);
        found.map(|(_, value)| value.clone()).ok_or_else(|| unsupported(name, given))
    }

    /// `rule`, whose operands after the first were attributes called `names` before opset `since`.
    fn upgraded(&mut self, since: i64, names: &[&str], rule: Rule) -> Result<Rule> {
        if self.opset >= since {
            return Ok(rule);
        }
        let operand = |name: &&str| {
            let tensor = self.attrs.optional(name)?.map(|attr| match attr {
                Attr::Int(value) => Ok(Tensor::scalar(value)),
                Attr::Float(value) => Ok(Tensor::scalar(value as f32)),
                Attr::Ints(values) => Tensor::from_slice(&[values.len()], &values),
                Attr::Floats(values) => {
                    Tensor::from_slice(&[values.len()], &Vec::from_iter(values.iter().map(|&x| x as f32)))
                }
                other => Err(error!(InvalidArgument, "attribute {name:?} cannot be {other:?}")),
            });
            tensor.transpose()
        };
        Ok(rule.with_constants(names.iter().map(operand).collect::<Result<_>>()?))
    }
}

fn unsupported(attribute: &str, value: impl std::fmt::Debug) -> Error {
    error!(Unimplemented, "{attribute} = {value:?} is not supported")
}

type Table = fn(&str, &mut Site) -> Result<Option<Rule>>;

const TABLES: &[Table] = &[
    early::rule,
    elementwise::rule,
    arrays::rule,
    products::rule,
    reductions::rule,
    indexing::rule,
    conv::rule,
    norms::rule,
    pools::rule,
    quantized::rule,
    packing::rule,
    gguf::rule,
    attention::rule,
    linear_attention::rule,
    recurrent::rule,
    resize::rule,
    sampling::rule,
    signal::rule,
    losses::rule,
    random::rule,
    sequences::rule,
    sequential::rule,
    text::rule,
];

/// ONNX's own `op_type` as `opset` has it, with those of the site's attributes that it takes.
fn standard(op_type: &str, opset: i64, site: &mut Site) -> Result<Rule> {
    let own = std::mem::replace(&mut site.opset, opset);
    let rule = TABLES.iter().find_map(|table| table(op_type, site).transpose());
    site.opset = own;
    rule.ok_or_else(|| error!(Unimplemented, "{UNKNOWN_OP}"))?
}

/// A set of operators.
pub struct Domain {
    name: &'static str,
    pub opsets: RangeInclusive<i64>,
    tables: &'static [Table],
}

pub static STANDARD: Domain = Domain { name: "ai.onnx", opsets: 1..=29, tables: TABLES };
/// onnxruntime takes a file that does not import this domain, and its optimiser may leave the import out.
static MICROSOFT: Domain = Domain { name: "com.microsoft", opsets: 0..=1, tables: microsoft::TABLES };
static ML: Domain = Domain { name: "ai.onnx.ml", opsets: 1..=5, tables: ml::TABLES };

impl Domain {
    /// The domain called `name`, if Hilt has that `opset` of it.
    pub fn find(name: &str, opset: i64) -> Result<&'static Domain> {
        let found = [&STANDARD, &MICROSOFT, &ML].into_iter().find(|domain| domain.name == name);
        let domain = found.ok_or_else(|| error!(Unimplemented, "{UNKNOWN_OP}"))?;
        match domain.opsets.contains(&opset) {
            true => Ok(domain),
            false => Err(error!(Unimplemented, "the opset is not in {:?}", domain.opsets)),
        }
    }
}

pub fn rule(
    domain: &Domain,
    op_type: &str,
    attributes: &[proto::Attribute],
    site: &mut Site,
) -> Result<Rule> {
    // An operator that is missing altogether is reported as that, whatever its attributes.
    let unreadable = values::attrs(attributes).map(|attrs| site.attrs = attrs);
    let declared = attributes.iter().find_map(|attribute| attribute.tp.as_ref());
    site.declared = declared.map(values::typed).transpose()?;
    let rule = domain.tables.iter().find_map(|table| table(op_type, site).transpose());
    let rule = rule.ok_or_else(|| error!(Unimplemented, "{UNKNOWN_OP}"))?;
    let rule = unreadable.and(rule)?;
    if domain.name == "ai.onnx" {
        small::check(op_type, site)?;
    }
    std::mem::take(&mut site.attrs).finish().and(Ok(rule))
}
