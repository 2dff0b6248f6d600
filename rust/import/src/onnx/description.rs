//! What a file says of its model. None of it has any say in a result.

use std::collections::{HashMap, HashSet};

use super::proto;

/// ONNX's names of its data types, by number.
#[rustfmt::skip]
const TYPE_NAMES: [&str; 29] = [
    "undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "double",
    "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
    "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2",
];
/// Before this version of the format every initializer had to be listed as an input.
const FIRST_WITH_OVERRIDES: i64 = 4;

/// An ONNX model's notes, and its inputs and outputs as they are declared.
pub struct Description {
    /// The pairs of `metadata_props`.
    pub metadata: Vec<(String, String)>,
    /// The tool that wrote it.
    pub producer_name: String,
    /// Its owner's namespace.
    pub domain: String,
    /// Its own version, rather than the format's.
    pub version: Option<i64>,
    /// What it says of itself.
    pub doc_string: String,
    /// The name of its outermost graph.
    pub graph_name: String,
    /// What that says of itself.
    pub graph_doc_string: String,
    /// The inputs that have no default.
    pub inputs: Vec<Declaration>,
    /// The inputs that have one.
    pub overridable: Vec<Declaration>,
    /// In order, with any that is listed twice.
    pub outputs: Vec<Declaration>,
}

/// An input or an output.
pub struct Declaration {
    /// That of its tensor.
    pub name: String,
    /// In ONNX's notation, such as `seq(tensor(float))`. It is empty if the file gives none.
    pub kind: String,
    /// `None` without a rank.
    pub shape: Option<Vec<Size>>,
}

/// One axis of a [`Declaration`].
pub struct Size {
    /// Its length, if that is fixed.
    pub value: Option<i64>,
    /// Otherwise its name, which may be empty.
    pub name: String,
    /// Its role, such as `DATA_BATCH`, which may be empty.
    pub denotation: String,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn type_name(code: i32) -> &'static str {
    usize::try_from(code).ok().and_then(|code| TYPE_NAMES.get(code)).unwrap_or(&TYPE_NAMES[0])
}

fn notation(kind: &proto::Type) -> Option<String> {
    let within = |container: &proto::Container| notation(container.elem_type.as_ref()?);
    Some(match kind {
        proto::Type { tensor_type: Some(tensor), .. } => format!("tensor({})", type_name(tensor.elem_type)),
        proto::Type { sequence_type: Some(sequence), .. } => format!("seq({})", within(sequence)?),
        proto::Type { optional_type: Some(optional), .. } => format!("optional({})", within(optional)?),
        _ => return None,
    })
}

fn shape(kind: &proto::Type) -> Option<&proto::Shape> {
    match &kind.optional_type {
        Some(optional) => shape(optional.elem_type.as_ref()?),
        None => kind.tensor_type.as_ref()?.shape.as_ref(),
    }
}

fn declaration(info: &proto::ValueInfo) -> Declaration {
    let size = |dim: &proto::Dim| Size {
        value: dim.dim_value.filter(|&value| value >= 0),
        name: text(&dim.dim_param),
        denotation: text(&dim.denotation),
    };
    Declaration {
        name: info.name.clone(),
        kind: info.kind.as_ref().and_then(notation).unwrap_or_default(),
        shape: info.kind.as_ref().and_then(shape).map(|shape| shape.dim.iter().map(size).collect()),
    }
}

/// The outputs of `graph`. An axis that it leaves unnamed has the name that both branches of an `If` give it.
fn outputs(graph: &proto::Graph) -> Vec<Declaration> {
    let mut producers: HashMap<&str, (&proto::Node, usize)> = HashMap::new();
    for node in &graph.node {
        let copied = node
            .input
            .first()
            .filter(|_| node.op_type == "Identity")
            .and_then(|name| producers.get(&**name))
            .copied();
        producers.extend(
            node.output.iter().enumerate().map(|(index, name)| (&**name, copied.unwrap_or((node, index)))),
        );
    }
    let in_branches = |name: &str| {
        let (node, index) = producers.get(name).filter(|(node, _)| node.op_type == "If")?;
        let [a, b] = &node.attribute[..] else { return None };
        let [a, b] = [a, b].map(|branch| shape(branch.g.as_ref()?.output.get(*index)?.kind.as_ref()?));
        a.zip(b)
    };
    let output = |info: &proto::ValueInfo| {
        let mut declared = declaration(info);
        if let (Some(sizes), Some((a, b))) = (&mut declared.shape, in_branches(&info.name)) {
            let has_rank = a.dim.len() == sizes.len() && b.dim.len() == sizes.len();
            for (size, (a, b)) in sizes.iter_mut().zip(a.dim.iter().zip(&b.dim)) {
                if has_rank && size.name.is_empty() && a.dim_param == b.dim_param {
                    size.name = text(&a.dim_param);
                }
            }
        }
        declared
    };
    graph.output.iter().map(output).collect()
}

impl Description {
    pub(super) fn of(model: &proto::Model, graph: &proto::Graph) -> Description {
        let dense = graph.initializer.iter().map(|tensor| &*tensor.name);
        let defaults: HashSet<&str> =
            dense.chain(graph.sparse_initializer.iter().map(proto::Sparse::name)).collect();
        let (mut overridable, inputs): (Vec<_>, Vec<_>) =
            graph.input.iter().map(declaration).partition(|input| defaults.contains(&*input.name));
        overridable.retain(|_| model.ir_version >= FIRST_WITH_OVERRIDES);
        Description {
            metadata: model
                .metadata_props
                .iter()
                .map(|entry| (text(&entry.key), text(&entry.value)))
                .collect(),
            producer_name: text(&model.producer_name),
            domain: text(&model.domain),
            version: model.model_version,
            doc_string: text(&model.doc_string),
            graph_name: text(&graph.name),
            graph_doc_string: text(&graph.doc_string),
            inputs,
            overridable,
            outputs: outputs(graph),
        }
    }
}
