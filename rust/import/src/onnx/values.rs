//! ONNX's types, tensors and attributes as Hilt's.

use std::sync::Arc;

use hilt_core::{DType, Element, Fact, Result, Shape, Tensor, UNKNOWN, checked_len, ensure, error};
use hilt_graph::{Attr, Attrs, Op, ops};

use super::ops::Holder;
use super::proto::{self, kind};
use crate::source::Source;

pub fn dtype(code: i64) -> Result<DType> {
    use DType::*;
    Ok(match code {
        1..=13 => [F32, U8, I8, U16, I16, I32, I64, String, Bool, F16, F64, U32, U64][code as usize - 1],
        16 => BF16,
        _ => {
            let kind = match code {
                14 | 15 => "complex numbers",
                17..=20 | 24 => "8-bit floats",
                21..=23 | 25 | 26 => "types of under 8 bits",
                _ => "unknown types",
            };
            return Err(error!(Unimplemented, "{kind} (data type {code}) are not supported"));
        }
    })
}

/// What `kind` declares, and what it holds if it is a sequence or an optional.
pub fn typed(kind: &proto::Type) -> Result<(Fact, Option<Holder>)> {
    let inner =
        |container: &proto::Container| typed(container.elem_type.as_ref().unwrap_or(&Default::default()));
    let holder = match (&kind.tensor_type, &kind.sequence_type, &kind.optional_type) {
        (Some(tensor), ..) => return Ok((tensor_fact(tensor)?, None)),
        (_, Some(sequence), _) => Holder::Sequence(inner(sequence)?.0),
        (.., Some(optional)) => {
            inner(optional).map(|(item, own)| Holder::Optional(item, own.map(Box::new)))?
        }
        _ => return Err(error!(Unimplemented, "only tensors, sequences and optionals are supported")),
    };
    Ok((Fact::shaped(DType::Resource, &[]), Some(holder.loosened())))
}

/// The same for what `info` declares.
pub fn declared(info: &proto::ValueInfo) -> Result<(Fact, Option<Holder>)> {
    typed(info.kind.as_ref().unwrap_or(&Default::default()))
}

/// Exporters also write -1 for a size that they do not know.
fn tensor_fact(tensor: &proto::TensorType) -> Result<Fact> {
    let size = |dim: &proto::Dim| dim.dim_value.unwrap_or(UNKNOWN).max(UNKNOWN);
    Fact::declared(
        dtype(tensor.elem_type.into())?,
        tensor.shape.as_ref().map(|shape| shape.dim.iter().map(size).collect()),
    )
}

fn header(proto: &proto::Tensor) -> Result<(DType, Shape)> {
    let shape: Option<Shape> = proto.dims.iter().map(|&dim| usize::try_from(dim).ok()).collect();
    Ok((
        dtype(proto.data_type.into())?,
        shape.ok_or_else(|| error!(InvalidArgument, "{:?} is not a shape", proto.dims))?,
    ))
}

pub fn strings(shape: &[usize], strings: &[Vec<u8>]) -> Result<Tensor> {
    Tensor::from_objects(
        DType::String,
        shape,
        strings.iter().map(|string| Arc::new(string.clone()) as Element).collect(),
    )
}

fn tensor(proto: &proto::Tensor) -> Result<Tensor> {
    let (dtype, shape) = header(proto)?;
    ensure!(proto.data_location == 0, Unimplemented, "an attribute in external data is not supported");
    // Narrow types, and the bits of halves, are stored in wider fields.
    let narrow = |wide: &mut dyn Iterator<Item = u64>| {
        Tensor::from_bytes(
            dtype,
            &shape,
            &wide.flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size())).collect::<Vec<_>>(),
        )
    };
    match (dtype, &proto.raw_data) {
        (DType::String, _) => strings(&shape, &proto.string_data),
        (_, Some(raw)) => Tensor::from_bytes(dtype, &shape, raw),
        (DType::F32, _) => Tensor::from_slice(&shape, &proto.float_data),
        (DType::F64, _) => Tensor::from_slice(&shape, &proto.double_data),
        (DType::I64, _) => Tensor::from_slice(&shape, &proto.int64_data),
        (DType::U32 | DType::U64, _) => narrow(&mut proto.uint64_data.iter().copied()),
        _ => narrow(&mut proto.int32_data.iter().map(|&value| value as u64)),
    }
}

/// The op that gives this tensor, and what is known of it if that cannot be inferred.
pub fn constant(proto: &proto::Tensor, source: &Source) -> Result<(Op, Option<Fact>)> {
    let (dtype, shape) = header(proto)?;
    let bytes = checked_len(&shape)? * dtype.size();
    let fact = Fact::shaped(dtype, &shape);
    let op = match &proto.raw_data {
        _ if proto.data_location != 0 => {
            let entry =
                |key| proto.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
            let number = |key| entry(key).map(str::parse::<usize>).transpose();
            let [Ok(offset), Ok(length)] = ["offset", "length"].map(number) else {
                return Err(error!(InvalidArgument, "the offset or the length of its data is not a number"));
            };
            ensure!(
                length.is_none_or(|length| length == bytes),
                "{fact} takes {bytes} bytes, but has {length:?}"
            );
            source.external(entry("location").unwrap_or_default(), offset.unwrap_or(0), dtype, shape)?
        }
        Some(raw) if raw.len() == bytes && !dtype.is_object() => source.constant(dtype, shape, raw)?,
        _ => Op::Rule(ops::constant(tensor(proto)?)),
    };
    let stored = matches!(op, Op::Stored(_));
    Ok((op, stored.then_some(fact)))
}

pub fn attrs(attributes: &[proto::Attribute]) -> Result<Attrs> {
    let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
    let convert = |attribute: &proto::Attribute| {
        let value = match (attribute.kind, &attribute.t) {
            (kind::FLOAT, _) => Attr::Float(attribute.f.into()),
            (kind::INT, _) => Attr::Int(attribute.i),
            (kind::STRING, _) => Attr::Text(text(&attribute.s)),
            (kind::TENSOR, Some(value)) => Attr::Tensor(tensor(value)?),
            (kind::FLOATS, _) => Attr::Floats(attribute.floats.iter().copied().map(f64::from).collect()),
            (kind::INTS, _) => Attr::Ints(attribute.ints.clone()),
            (kind::STRINGS, _) => Attr::Texts(attribute.strings.iter().map(text).collect()),
            _ => return Err(error!(Unimplemented, "attribute {:?} is not supported", attribute.name)),
        };
        Ok((attribute.name.clone(), value))
    };
    attributes
        .iter()
        .filter(|attribute| attribute.tp.is_none())
        .map(convert)
        .collect::<Result<_>>()
        .map(Attrs)
}

/// The op of a `Constant` node, whose one attribute is its value.
pub fn constant_node(attributes: &[proto::Attribute], source: &Source) -> Result<(Op, Option<Fact>)> {
    let [value] = attributes else {
        return Err(error!(InvalidArgument, "expected one attribute, but got {}", attributes.len()));
    };
    let tensor = match (value.name.as_str(), value.kind, &value.t) {
        ("value", _, Some(tensor)) => return constant(tensor, source),
        ("value_float", kind::FLOAT, _) => Tensor::scalar(value.f),
        ("value_int", kind::INT, _) => Tensor::scalar(value.i),
        ("value_string", kind::STRING, _) => strings(&[], std::slice::from_ref(&value.s))?,
        ("value_floats", kind::FLOATS, _) => Tensor::from_slice(&[value.floats.len()], &value.floats)?,
        ("value_ints", kind::INTS, _) => Tensor::from_slice(&[value.ints.len()], &value.ints)?,
        ("value_strings", kind::STRINGS, _) => strings(&[value.strings.len()], &value.strings)?,
        (name, ..) => return Err(error!(Unimplemented, "attribute {name:?} is not supported")),
    };
    Ok((Op::Rule(ops::constant(tensor)), None))
}
