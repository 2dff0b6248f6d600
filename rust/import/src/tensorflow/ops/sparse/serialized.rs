//! A sparse tensor as three strings or variants, which is how a loop keeps its rows in a tensor list.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use hilt_core::{
    Cancel, DType, Dim, Element, Fact, MAX_RANK, Object, Result, Tensor, Tensors, UNKNOWN, ensure, error,
};
use hilt_graph::Rule;

use super::moving::picked;
use super::tensor::{Sparse, parts, strides, unravel};
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{build_objects, hosted, room, sized, vector};
use crate::tensorflow::ops::records::tensor::{Strings, parsed, parsed_dtype, serialized};

struct Variant(Tensor);

impl Object for Variant {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&[])
    }
}

/// A part as an element of a tensor of `form`.
fn encoded(part: Tensor, form: DType) -> Result<Element> {
    match form {
        DType::String => serialized(&part, Strings::Packed),
        _ => Ok(Arc::new(Variant(part.into_owned()?))),
    }
}

fn decoded(element: &Element, form: DType, dtype: DType) -> Result<Tensor> {
    if form == DType::String {
        return parsed(&element.bytes(), dtype);
    }
    let part = (&**element as &dyn Any).downcast_ref::<Variant>().filter(|part| part.0.dtype() == dtype);
    part.map(|part| part.0.clone())
        .ok_or_else(|| error!(InvalidArgument, "a variant is no tensor of {dtype}"))
}

fn whole(operands: &[Tensor], form: DType) -> Result<Tensor> {
    Sparse::of(operands)?;
    let parts = operands.iter().map(|part| encoded(part.clone(), form));
    Tensor::from_objects(form, &[3], parts.collect::<Result<_>>()?)
}

fn rows(operands: &[Tensor], form: DType, cancel: &Cancel) -> Result<Tensor> {
    let sparse = Sparse::of(operands)?.in_bounds()?;
    ensure!(sparse.rank() > 1, "the rank must be 2 at least, but is {}", sparse.rank());
    sparse.check_order()?;
    let (rank, shape) = (sparse.rank() - 1, encoded(vector(&sparse.shape[1..])?, form)?);
    let row_of = |entries: &[usize]| -> Result<[Element; 3]> {
        let indices = Tensor::build_as::<i64>(&[entries.len(), rank], |indices| {
            indices
                .chunks_mut(rank)
                .zip(entries)
                .for_each(|(index, &entry)| index.copy_from_slice(&sparse.at(entry)[1..]));
            Ok(())
        })?;
        Ok([encoded(indices, form)?, encoded(picked(&operands[1], entries)?, form)?, shape.clone()])
    };
    build_objects(form, &[sparse.shape[0] as usize, 3], |rows| {
        let rows = rows.as_chunks_mut().0;
        rows.fill(row_of(&[])?);
        for entries in Vec::from_iter(0..sparse.count).chunk_by(|&a, &b| sparse.at(a)[0] == sparse.at(b)[0]) {
            cancel.check()?;
            rows[sparse.at(entries[0])[0] as usize] = row_of(entries)?;
        }
        Ok(())
    })
}

/// The sparse tensors along the last axis of `given`, joined along its others. Each size is the largest of theirs.
fn stacked(given: &Tensor, dtype: DType, cancel: &Cancel) -> Result<Tensors> {
    let form = given.dtype();
    ensure!(form.is_object(), InvalidType, "expected strings or variants, but got {given:?}");
    let Some((3, outer)) = given.shape().split_last() else {
        return Err(error!(InvalidArgument, "the last size must be 3, but got {given:?}"));
    };
    let mut shape: Vec<i64> = outer.iter().map(|&size| size as i64).collect();
    let (strides, count) = strides(&shape)?;
    ensure!(count > 0, "there is no sparse tensor in {given:?}");
    let (mut items, mut values) = (room(count as usize)?, room(count as usize)?);
    let mut elements = given.objects();
    for position in 0..count {
        cancel.check()?;
        let parts = [DType::I64, dtype, DType::I64].into_iter().zip(&mut elements);
        let parts =
            parts.map(|(dtype, element)| decoded(element, form, dtype)).collect::<Result<Tensors>>()?;
        let item = Sparse::of(&parts)?;
        if outer.is_empty() {
            return Ok(parts);
        } else if position == 0 {
            shape.extend(&item.shape);
            ensure!(shape.len() <= MAX_RANK, "the rank is above the limit of {MAX_RANK}");
        }
        let inner = &mut shape[outer.len()..];
        ensure!(item.rank() == inner.len(), "the ranks {} and {} differ", inner.len(), item.rank());
        inner.iter_mut().zip(&item.shape).for_each(|(size, &own)| *size = own.max(*size));
        items.push(parts[0].clone());
        values.push(parts[1].clone());
    }
    let values = Tensor::concat(&values)?;
    let indices = Tensor::build_as::<i64>(&[values.shape()[0], shape.len()], |indices| {
        let (mut indices, rank) = (indices.chunks_mut(shape.len()), shape.len() - outer.len());
        for (position, item) in (0..).zip(&items) {
            let own = item.as_slice::<i64>()?;
            for (entry, index) in (0..item.shape()[0]).zip(&mut indices) {
                unravel(position, &strides, index);
                index[outer.len()..].copy_from_slice(&own[entry * rank..][..rank]);
            }
        }
        Ok(())
    })?;
    Ok(Tensors::from_iter([indices, values, vector(&shape)?]))
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "SerializeSparse" | "SerializeManySparse" => {
            let (form, is_batch) = (site.attrs.or("out_type", DType::String)?, op_type != "SerializeSparse");
            ensure!(form.is_object(), InvalidType, "out_type must be string or variant, but is {form}");
            let result = sized(form, &[UNKNOWN, Dim::from(3)][usize::from(!is_batch)..]);
            hosted(
                3..=3,
                1,
                move |_| Ok(vec![result.clone()]),
                move |operands, call| {
                    let result =
                        if is_batch { rows(operands, form, call.cancel) } else { whole(operands, form) };
                    Ok(Tensors::from_iter([result?]))
                },
            )
        }
        "DeserializeSparse" | "DeserializeManySparse" => {
            let dtype = parsed_dtype(site, "dtype")?;
            site.attrs.optional::<DType>("Tserialized")?;
            let results = move |_: &[Fact]| Ok(parts(dtype, UNKNOWN));
            hosted(1..=1, 3, results, move |operands, call| stacked(&operands[0], dtype, call.cancel))
        }
        _ => return Ok(None),
    }))
}
