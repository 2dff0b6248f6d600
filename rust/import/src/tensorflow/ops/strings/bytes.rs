//! Strings as raw bytes: numbers in them, Base64, and fingerprints.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hilt_core::{DType, Fact, Result, Tensor, UNKNOWN, ensure, error};
use hilt_graph::Rule;
use hilt_graph::library::text::hash::fingerprint;

use super::super::host::{dim, integers, sized};
use super::super::values::is_complex;
use super::{Use, changing, elements, hosted, one, scalar};

/// With `is_padded`, a second operand says how many bytes each string is cut or filled to.
fn decode_raw(site: &mut Use, is_padded: bool) -> Result<Rule> {
    let (dtype, is_little) =
        (site.attrs.required::<DType>("out_type")?, site.attrs.or("little_endian", true)?);
    let code = site.node.attr.get("out_type").and_then(|attr| attr.dtype);
    ensure!(!code.is_some_and(is_complex), Unimplemented, "complex numbers are not supported");
    let result = move |operands: &[Fact]| {
        let dims = operands[0].dims.as_ref().map(|dims| dims.iter().copied().chain([UNKNOWN]).collect());
        Ok(vec![Fact::declared(dtype, dims)?])
    };
    let arity = 1 + usize::from(is_padded);
    Ok(hosted(arity..=arity, 1, result, move |operands, _| {
        let (strings, size) = (elements(&operands[0])?, dtype.size());
        let len = match operands.get(1).map(integers).transpose()?.as_deref() {
            Some(&[len @ (1..)]) => len as usize,
            Some(_) => return Err(error!(InvalidArgument, "the length must be one positive number")),
            None => strings.first().map_or(0, |string| string.bytes().len()),
        };
        let odd = strings.iter().position(|string| !is_padded && string.bytes().len() != len);
        ensure!(odd.is_none(), "string {} is not as long as the first, {len} bytes", odd.unwrap_or(0));
        ensure!(len % size == 0, "{len} bytes are no whole number of {dtype}s");
        let numbers = Tensor::build(dtype, &[operands[0].shape(), &[len / size]].concat(), |bytes| {
            for (row, string) in bytes.chunks_mut(len.max(1)).zip(strings) {
                let string = string.bytes();
                row[..len.min(string.len())].copy_from_slice(&string[..len.min(string.len())]);
            }
            bytes.chunks_mut(size).take_while(|_| !is_little).for_each(<[u8]>::reverse);
            Ok(())
        });
        numbers.map(one)
    }))
}

fn fingerprints() -> Rule {
    let result = |operands: &[Fact]| Ok(vec![sized(DType::U8, &[dim(&operands[0], 0), 8.into()])]);
    hosted(2..=2, 1, result, |operands, _| {
        let data = &operands[0];
        ensure!(*scalar(&operands[1], "method")? == *b"farmhash64", "the method must be \"farmhash64\"");
        let &rows = data.shape().first().ok_or_else(|| error!(InvalidArgument, "the data is a scalar"))?;
        let print = |row: Tensor| match (row.as_bytes(), row.layout().len()) {
            (Some(bytes), _) => Ok(fingerprint(bytes)),
            (None, 1) => Ok(fingerprint(&elements(&row)?[0].bytes())),
            (None, _) => {
                let each =
                    elements(&row)?.iter().flat_map(|string| fingerprint(&string.bytes()).to_le_bytes());
                Ok(fingerprint(&each.collect::<Vec<_>>()))
            }
        };
        let prints = Tensor::build(DType::U8, &[rows, 8], |bytes| {
            let mut targets = bytes.as_chunks_mut().0.iter_mut().enumerate();
            targets.try_for_each(|(row, target)| print(data.row(row)).map(|it| *target = it.to_le_bytes()))
        });
        prints.map(one)
    })
}

fn base64(pads: bool) -> GeneralPurpose {
    let config = GeneralPurposeConfig::new().with_encode_padding(pads).with_decode_allow_trailing_bits(true);
    GeneralPurpose::new(
        &base64::alphabet::URL_SAFE,
        config.with_decode_padding_mode(DecodePaddingMode::Indifferent),
    )
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "DecodeRaw" | "DecodePaddedRaw" => decode_raw(site, op_type != "DecodeRaw")?,
        "Fingerprint" => fingerprints(),
        "EncodeBase64" => {
            let engine = base64(site.attrs.or("pad", false)?);
            changing(move |bytes| Ok(engine.encode(bytes).into_bytes().into()))
        }
        "DecodeBase64" => {
            let engine = base64(false);
            changing(move |text| match engine.decode(text) {
                Ok(bytes) => Ok(bytes.into()),
                Err(cause) => Err(error!(InvalidArgument, "a string is not web-safe Base64: {cause}")),
            })
        }
        _ => return Ok(None),
    }))
}
