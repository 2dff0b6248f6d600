//! ONNX's types, tensors and attributes as Hilt's.

use std::borrow::Cow;
use std::sync::Arc;

use hilt_core::{
    DType, Dim, Element, Fact, MAX_RANK, Result, Shape, Tensor, UNKNOWN, checked_len, ensure, error,
};
use hilt_graph::trace::AxisNames;
use hilt_graph::{Attr, Attrs, Op, ops};
use prost::bytes::Bytes;

use super::ops::Holder;
use super::proto::{self, kind};
use crate::bits::{packed_len, unpacked};
use crate::file::shared;
use crate::source::Source;

pub fn dtype(code: i64) -> Result<DType> {
    use DType::*;
    Ok(match code {
        1..=13 => [F32, U8, I8, U16, I16, I32, I64, String, Bool, F16, F64, U32, U64][code as usize - 1],
        16 => BF16,
        17..=20 => [F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ][code as usize - 17],
        21..=28 => [U4, I4, F4E2M1, F8E8M0, U2, I2, F6E2M3, F6E3M2][code as usize - 21],
        _ => {
            let kind = if matches!(code, 14 | 15) { "complex numbers" } else { "unknown types" };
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
            inner(optional).map(|(item, holder)| Holder::Optional(item, holder.map(Box::new)))?
        }
        _ => {
            let map = kind
                .map_type
                .as_ref()
                .and_then(|map| Some((map.key_type, map.value_type.as_ref()?.tensor_type.as_ref()?)));
            let (keys, values) = map.ok_or_else(|| {
                error!(Unimplemented, "only tensors, sequences, optionals and maps of scalars are supported")
            })?;
            Holder::Map(dtype(keys.into())?, dtype(values.elem_type.into())?)
        }
    };
    Ok((Fact::shaped(DType::Resource, &[]), Some(holder.loosened())))
}

/// The same for what `info` declares.
pub fn declared(info: &proto::ValueInfo) -> Result<(Fact, Option<Holder>)> {
    typed(info.kind.as_ref().unwrap_or(&Default::default()))
}

/// What `info` calls its axes. A name that it uses twice, such as `None`, is taken for no name.
pub fn axis_names(info: &proto::ValueInfo) -> AxisNames {
    let shape = info.kind.as_ref().and_then(|kind| kind.tensor_type.as_ref()?.shape.as_ref());
    let dims = shape.map_or(&[][..], |shape| &shape.dim);
    let name = |dim: &proto::Dim| {
        let is_unique =
            dims.iter().take(MAX_RANK).filter(|other| other.dim_param == dim.dim_param).count() == 1;
        (is_unique && dim.dim_param.iter().any(u8::is_ascii_alphabetic))
            .then(|| String::from_utf8_lossy(&dim.dim_param).into())
    };
    dims.iter().take(MAX_RANK).map(name).collect()
}

/// Exporters also write -1 for a size that they do not know.
fn tensor_fact(tensor: &proto::TensorType) -> Result<Fact> {
    let size = |dim: &proto::Dim| dim.dim_value.map_or(UNKNOWN, Dim::declared);
    Fact::declared(
        dtype(tensor.elem_type.into())?,
        tensor.shape.as_ref().map(|shape| shape.dim.iter().map(size).collect()),
    )
}

fn shape(dims: &[i64]) -> Result<Shape> {
    let shape: Option<Shape> = dims.iter().map(|&dim| usize::try_from(dim).ok()).collect();
    shape.ok_or_else(|| error!(InvalidArgument, "{dims:?} is not a shape"))
}

fn header(proto: &proto::Tensor) -> Result<(DType, Shape)> {
    Ok((dtype(proto.data_type.into())?, shape(&proto.dims)?))
}

pub fn byte_count(proto: &proto::Tensor) -> Result<usize> {
    header(proto).and_then(|(dtype, shape)| packed_len(dtype, &shape))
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
    // Narrow types, and the bits of halves, are stored in wider fields.
    let narrow = |wide: &mut dyn Iterator<Item = u64>| {
        unpacked(
            dtype,
            &shape,
            &wide.flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size())).collect::<Vec<_>>(),
        )
    };
    match (dtype, &proto.raw_data) {
        (DType::String, _) => strings(&shape, &proto.string_data),
        (_, Some(raw)) => unpacked(dtype, &shape, raw),
        (DType::F32, _) => Tensor::from_slice(&shape, &proto.float_data),
        (DType::F64, _) => Tensor::from_slice(&shape, &proto.double_data),
        (DType::I64, _) => Tensor::from_slice(&shape, &proto.int64_data),
        (DType::Bool, _) => narrow(&mut proto.int32_data.iter().map(|&value| (value != 0).into())),
        // Unlike the narrower types, these are not packed there.
        (DType::F6E2M3 | DType::F6E3M2, _) => Tensor::from_bytes(
            dtype,
            &shape,
            &Vec::from_iter(proto.int32_data.iter().map(|&code| code as u8 & 63)),
        ),
        (DType::U32 | DType::U64, _) => narrow(&mut proto.uint64_data.iter().copied()),
        _ => narrow(&mut proto.int32_data.iter().map(|&value| value as u64)),
    }
}

/// The file and the offset of a tensor in external data.
fn place(proto: &proto::Tensor) -> Result<(&str, usize)> {
    let entry = |key| proto.external_data.iter().rfind(|entry| entry.key == key).map(|entry| &*entry.value);
    let number = |key| entry(key).map_or(Ok(0), str::parse::<usize>);
    let [Ok(offset), Ok(length)] = ["offset", "length"].map(number) else {
        return Err(error!(InvalidArgument, "the offset or the length of its data is not a number"));
    };
    let bytes = byte_count(proto)?;
    ensure!(length == 0 || length == bytes, "it takes {bytes} bytes, but has {length}");
    Ok((entry("location").unwrap_or_default(), offset))
}

/// The op that gives this tensor, and what is known of it if that cannot be inferred.
pub fn constant(proto: &proto::Tensor, source: &Source) -> Result<(Op, Option<Fact>)> {
    let (dtype, shape) = header(proto)?;
    let bytes = packed_len(dtype, &shape)?;
    let fact = Fact::shaped(dtype, &shape);
    let op = match &proto.raw_data {
        _ if proto.data_location != 0 => {
            place(proto).and_then(|(location, offset)| source.external(location, offset, dtype, shape))?
        }
        Some(raw) if raw.len() == bytes && !dtype.is_object() => source.constant(dtype, shape, raw)?,
        _ => Op::Rule(ops::constant(tensor(proto)?)),
    };
    let stored = matches!(op, Op::Stored(_));
    Ok((op, stored.then_some(fact)))
}

fn external_bytes(proto: &proto::Tensor, source: &Source) -> Result<Bytes> {
    let ((dtype, shape), (location, offset)) = (header(proto)?, place(proto)?);
    source.read_external(location, offset, dtype, &shape)
}

/// The value of this tensor, wherever it is.
fn read(proto: &proto::Tensor, source: &Source) -> Result<Tensor> {
    if proto.data_location == 0 {
        return tensor(proto);
    }
    let (dtype, shape) = header(proto)?;
    unpacked(dtype, &shape, &external_bytes(proto, source)?)
}

/// As [`constant`], for a tensor that is zero, or empty, wherever it is not given.
pub fn sparse(proto: &proto::Sparse, source: &Source) -> Result<(Op, Option<Fact>)> {
    let values =
        proto.values.as_ref().ok_or_else(|| error!(InvalidArgument, "a sparse tensor needs values"))?;
    let (values, shape) = (read(values, source)?, shape(&proto.dims)?);
    // One that is all zeros need have no indices.
    let indices =
        proto.indices.as_ref().map_or_else(|| Tensor::empty(DType::I64, &[0]), |own| read(own, source))?;
    let (dtype, count, given) = (values.dtype(), checked_len(&shape)?, values.layout().len());
    let sizes = match *indices.shape() {
        [len] if len == given => &[count][..],
        [len, rank] if len == given && rank == shape.len() && rank > 0 => &shape[..],
        _ => return Err(error!(InvalidArgument, "{indices:?} cannot be the indices of {values:?}")),
    };
    let position = |index: &[i64]| {
        index.iter().zip(sizes).try_fold(0, |position, (&at, &size)| {
            Some(position * size + usize::try_from(at).ok().filter(|&at| at < size)?)
        })
    };
    let indices = match indices.dtype() {
        DType::I64 => indices.to_vec()?,
        DType::I32 => indices.to_vec::<i32>()?.into_iter().map(i64::from).collect(),
        _ => indices.to_ints()?,
    };
    let positions: Option<Vec<usize>> = indices.chunks(sizes.len()).map(position).collect();
    let positions = positions.ok_or_else(|| error!(InvalidArgument, "an index is outside {shape:?}"))?;
    let (fact, size) = (Fact::shaped(dtype, &shape), dtype.size());
    let dense = move || {
        if dtype.is_object() {
            Tensor::check_object_shape(&shape)?;
            let mut strings = vec![Arc::new(Vec::new()) as Element; count];
            values.objects().zip(&positions).for_each(|(value, &position)| strings[position] = value.clone());
            return Tensor::from_objects(dtype, &shape, strings);
        }
        Tensor::build(dtype, &shape, |bytes| {
            let values = values.as_bytes().unwrap_or_default().chunks(size).zip(&positions);
            values.for_each(|(value, position)| bytes[position * size..][..size].copy_from_slice(value));
            Ok(())
        })
    };
    // Shapes may be inferred from a small one.
    Ok(match count <= Tensor::SMALL {
        true => (Op::Rule(ops::constant(dense()?)), None),
        false => (Op::Stored(shared(dense)), Some(fact)),
    })
}

/// `attributes`, with the bytes of any tensor that is in external data.
pub fn inlined<'a>(
    attributes: &'a [proto::Attribute],
    source: &Source,
) -> Result<Cow<'a, [proto::Attribute]>> {
    let mut inlined = Cow::Borrowed(attributes);
    for (index, attribute) in attributes.iter().enumerate() {
        if let Some(external) = attribute.t.as_deref().filter(|tensor| tensor.data_location != 0) {
            let raw_data = Some(external_bytes(external, source)?);
            inlined.to_mut()[index].t = Some(Box::new(proto::Tensor { raw_data, ..external.clone() }));
        }
    }
    Ok(inlined)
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
    // The format leaves names that start with `__` to the tools.
    attributes
        .iter()
        .filter(|attribute| attribute.tp.is_none() && !attribute.name.starts_with("__"))
        .map(convert)
        .collect::<Result<_>>()
        .map(Attrs)
}

/// The op of a `Constant` node, whose one attribute is its value.
pub fn constant_node(attributes: &[proto::Attribute], source: &Source) -> Result<(Op, Option<Fact>)> {
    let [value] = attributes else {
        return Err(error!(InvalidArgument, "expected one attribute, but got {}", attributes.len()));
    };
    if let ("sparse_value", Some(tensor)) = (&*value.name, &value.sparse_tensor) {
        return sparse(tensor, source);
    }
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
