//! A tensor as a string, which holds a `TensorProto`.

use hilt_core::{DType, Element, Fact, Result, Tensor, Tensors, checked_len, ensure, error};
use hilt_graph::Rule;
use hilt_graph::library::text::element;
use prost::Message;
use prost::encoding::{WireType, decode_varint, encode_key, encode_varint, encoded_len_varint};

use crate::budget::{self, Part};
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{build_objects, hosted, room, sized};
use crate::tensorflow::{proto, values};

/// The last value that is listed stands for all the rest, so a few bytes may declare any size.
const MOST_IMPLIED: usize = 1 << 20;
/// The numbers of the fields `tensor_content` and `string_val`.
const CONTENT: u32 = 4;
const STRING: u32 = 8;

/// How the elements of a tensor of strings are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Strings {
    /// Each in a field of its own.
    Listed,
    /// In one field: all their lengths, and then all their bytes.
    Packed,
}

fn start_field(number: u32, length: usize, bytes: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, bytes);
    encode_varint(length as u64, bytes);
}

/// The bytes that TensorFlow makes of a dense `tensor`.
pub fn serialized(tensor: &Tensor, strings: Strings) -> Result<Element> {
    let dtype = tensor.dtype();
    ensure!(dtype != DType::Resource, Unimplemented, "a handle or a variant cannot be serialised");
    let dim = tensor.shape().iter().map(|&size| proto::Dim { size: size as i64 }).collect();
    let shape = proto::Shape { dim, unknown_rank: false };
    let header = proto::Tensor { dtype: dtype.code(), tensor_shape: Some(shape), ..Default::default() };
    let texts = || dtype.is_object().then(|| tensor.objects()).into_iter().flatten().map(|text| text.bytes());
    let numbers = if dtype.is_object() { &[] } else { tensor.as_bytes().unwrap_or_default() };
    let length =
        numbers.len() + texts().map(|text| encoded_len_varint(text.len() as u64) + text.len()).sum::<usize>();
    let most = header.encoded_len() + length + texts().count() + 11;
    Tensor::check_string_bytes(most)?;
    let mut bytes = room(most)?;
    bytes.extend(header.encode_to_vec());
    if dtype.is_object() && strings == Strings::Listed {
        for text in texts() {
            start_field(STRING, text.len(), &mut bytes);
            bytes.extend_from_slice(&text);
        }
    } else if length > 0 {
        start_field(CONTENT, length, &mut bytes);
        bytes.extend_from_slice(numbers);
        texts().for_each(|text| encode_varint(text.len() as u64, &mut bytes));
        texts().for_each(|text| bytes.extend_from_slice(&text));
    }
    Ok(element(bytes))
}

fn unpacked(packed: &[u8], shape: &[usize]) -> Result<Tensor> {
    let damaged = || error!(InvalidArgument, "its packed strings do not fill {shape:?}");
    let (mut lengths, mut texts) = (packed, packed);
    for _ in 0..checked_len(shape)? {
        decode_varint(&mut texts).map_err(|_| damaged())?;
    }
    build_objects(DType::String, shape, |strings| {
        for string in strings {
            let length = decode_varint(&mut lengths).map_err(|_| damaged())?;
            *string = element(texts.split_off(..length as usize).ok_or_else(damaged)?);
        }
        texts.is_empty().then_some(()).ok_or_else(damaged)
    })
}

/// The inverse of [`serialized`]. An error unless the tensor has this `dtype`.
pub fn parsed(bytes: &[u8], dtype: DType) -> Result<Tensor> {
    budget::check(bytes, Part::Shaped)?;
    let proto = proto::Tensor::decode(bytes)
        .map_err(|cause| error!(InvalidArgument, "it is not a serialised tensor: {cause}"))?;
    ensure!(proto.dtype == dtype.code(), "expected a tensor of {dtype}, but it has dtype {}", proto.dtype);
    let shape = values::header(proto.dtype, proto.tensor_shape.as_ref())?.1;
    ensure!(
        checked_len(&shape)? <= MOST_IMPLIED.max(bytes.len()),
        "it implies more than the limit of {MOST_IMPLIED} values"
    );
    if dtype == DType::String && !proto.tensor_content.is_empty() {
        return unpacked(&proto.tensor_content, &shape);
    }
    values::tensor(&proto)?.into_owned()
}

/// The attribute `name`, which is the dtype of a tensor that is to be parsed.
pub fn parsed_dtype(site: &mut Use, name: &str) -> Result<DType> {
    let code = site.node.attr.get(name).and_then(|attr| attr.dtype).unwrap_or_default();
    ensure!(!values::is_complex(code), Unimplemented, "complex tensors are not parsed");
    site.attrs.required(name)
}

pub fn parse(site: &mut Use) -> Result<Rule> {
    let dtype = parsed_dtype(site, "out_type")?;
    Ok(hosted(
        1..=1,
        1,
        move |_| Ok(vec![Fact::new(dtype, None)]),
        move |operands, _| {
            let given = &operands[0];
            let bytes =
                given.objects().next().filter(|_| given.shape().is_empty()).map(|string| string.bytes());
            let bytes =
                bytes.ok_or_else(|| error!(InvalidArgument, "expected one string, but got {given:?}"))?;
            Ok(Tensors::from_iter([parsed(&bytes, dtype)?]))
        },
    ))
}

pub fn serialize() -> Rule {
    hosted(
        1..=1,
        1,
        |_| Ok(vec![sized(DType::String, &[])]),
        |operands, _| {
            let string = serialized(&operands[0], Strings::Listed)?;
            Ok(Tensors::from_iter([Tensor::from_objects(DType::String, &[], vec![string])?]))
        },
    )
}
