//! Ops that rearrange the entries of sparse tensors.

use hilt_core::{DType, Fact, Result, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::Rule;
use hilt_graph::library::axis;

use super::moving::{Run, picked, placed};
use super::tensor::{Sparse, parts, per_axis, position, rank, sizes, strides, unravel};
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{dim, hosted, integers, room, size, sized, some, vector};

/// `(indices, shape, new_shape)`, of which one size may be -1.
fn reshape(operands: &[Tensor]) -> Result<Tensors> {
    let (sparse, mut shape) = (Sparse::new(&operands[0], &operands[1])?, per_axis(&operands[2])?);
    let (before, len) = strides(&sparse.shape)?;
    let refusal = |shape: &[i64]| error!(InvalidArgument, "cannot reshape {:?} to {shape:?}", sparse.shape);
    let (stated, free): (Vec<i64>, Vec<i64>) = shape.iter().partition(|&&size| size >= 0);
    match (&free[..], strides(&stated)?.1) {
        ([], rest) if rest == len => {}
        ([-1], rest) if rest > 0 && len % rest == 0 => {
            shape.iter_mut().filter(|size| **size < 0).for_each(|size| *size = len / rest);
        }
        _ => return Err(refusal(&shape)),
    }
    if shape == sparse.shape {
        return Ok(Tensors::from_iter([operands[0].clone(), vector(&shape)?]));
    }
    ensure!(len > 0 || sparse.count == 0, "the dense shape {:?} has no room for entries", sparse.shape);
    let after = strides(&shape)?.0;
    let indices = Tensor::build_as(&[sparse.count, shape.len()], |indices| {
        for (new, old) in indices.chunks_mut(shape.len().max(1)).zip(sparse.entries()) {
            unravel(position(old, &before), &after, new);
        }
        Ok(())
    })?;
    Ok(Tensors::from_iter([indices, vector(&shape)?]))
}

/// The indices and the values, in row-major order.
fn reordered(sparse: &Sparse, values: &Tensor) -> Result<Tensors> {
    let order = sparse.order();
    Ok(Tensors::from_iter([sparse.indices_of(&order, &[])?, picked(values, &order)?]))
}

/// Puts the entries in the order of their rows, with `default` at the start of each row that has none. Also gives
/// which rows those are, and where each entry has gone. An index has the axes `inner`.
fn fill_empty_rows(sparse: &Sparse, values: &Tensor, default: &Tensor, inner: &[usize]) -> Result<Tensors> {
    ensure!(default.shape().is_empty(), "the default must be a scalar, but is {default:?}");
    ensure!(sparse.rank() > 0, "the dense shape must have an axis");
    let (rows, rank) = (sparse.shape[0] as usize, sparse.rank());
    let mut next = room(rows)?;
    next.resize(rows, 0usize);
    for index in sparse.entries() {
        let count = next.get_mut(index[0] as usize);
        *count.ok_or_else(|| error!(InvalidArgument, "row {} is not among {rows} rows", index[0]))? += 1;
    }
    let are_empty = Tensor::build(DType::Bool, &[rows], |flags| {
        flags.iter_mut().zip(&next).for_each(|(flag, &count)| *flag = u8::from(count == 0));
        Ok(())
    })?;
    let len = next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start).max(1));
    let mut places = Vec::with_capacity(sparse.count);
    let indices = Tensor::build_as::<i64>(&[&[len], inner].concat(), |indices| {
        (0..).zip(&next).for_each(|(row, start)| indices[start * rank] = row);
        for index in sparse.entries() {
            let place = &mut next[index[0] as usize];
            indices[*place * rank..][..rank].copy_from_slice(index);
            places.push(*place as i64);
            *place += 1;
        }
        Ok(())
    })?;
    let mut runs = places.iter().enumerate().map(|(from, &to)| Run::one(from, to as usize));
    let values = placed(&[len], values, Some(default), &mut runs)?;
    Ok(Tensors::from_iter([indices, values, are_empty, vector(&places)?]))
}

fn filled(indices: Fact, operands: &[Fact]) -> Result<Vec<Fact>> {
    let places = sized(DType::I64, &[dim(&operands[1], 0)]);
    Ok(vec![indices, some(operands[1].dtype), some(DType::Bool), places])
}

/// `(indices, values, shape, start, size)`
fn slice(operands: &[Tensor]) -> Result<Tensors> {
    let (sparse, starts, lens) = (Sparse::of(operands)?, per_axis(&operands[3])?, sizes(&operands[4])?);
    let rank = sparse.rank();
    ensure!(starts.len() == rank && lens.len() == rank, "each of {rank} axes needs a start and a size");
    let bounds = || starts.iter().zip(&lens);
    let is_inside = |&entry: &usize| {
        let within =
            |(at, (&start, &len)): (&i64, (&i64, &i64))| (start..start.saturating_add(len)).contains(at);
        sparse.at(entry).iter().zip(bounds()).all(within)
    };
    let kept: Vec<usize> = (0..sparse.count).filter(is_inside).collect();
    let shape = sparse
        .shape
        .iter()
        .zip(bounds())
        .map(|(size, (&start, &len))| size.saturating_sub(start).clamp(0, len));
    let shape = vector(&shape.collect::<Vec<_>>())?;
    Ok(Tensors::from_iter([sparse.indices_of(&kept, &starts)?, picked(&operands[1], &kept)?, shape]))
}

/// `(axis, indices, values, shape)`. The first parts are one longer, if they cannot all be equal.
fn split(operands: &[Tensor], count: usize) -> Result<Tensors> {
    ensure!(operands[0].shape().is_empty(), "the axis must be a scalar, but is {:?}", operands[0]);
    let sparse = Sparse::of(&operands[1..])?.in_bounds()?;
    let axis = axis(integers(&operands[0])?[0], sparse.rank())?;
    let (len, parts) = (sparse.shape[axis], count as i64);
    ensure!(parts <= len, "an axis of size {len} cannot be split into {count} parts");
    let starts: Vec<i64> = (0..=parts).map(|part| part * (len / parts) + part.min(len % parts)).collect();
    let mut members = vec![Vec::new(); count];
    for (entry, index) in sparse.entries().enumerate() {
        members[starts.partition_point(|&start| start <= index[axis]) - 1].push(entry);
    }
    let (mut origin, mut shape) = (vec![0; sparse.rank()], sparse.shape.clone());
    let mut results = [(); 3].map(|()| Vec::new());
    for (entries, ends) in members.iter().zip(starts.windows(2)) {
        (origin[axis], shape[axis]) = (ends[0], ends[1] - ends[0]);
        results[0].push(sparse.indices_of(entries, &origin)?);
        results[1].push(picked(&operands[2], entries)?);
        results[2].push(vector(&shape)?);
    }
    Ok(results.into_iter().flatten().collect())
}

/// All the indices, then all the values, and then all the shapes.
fn concat(operands: &[Tensor], along: i64) -> Result<Tensors> {
    let count = operands.len() / 3;
    let part =
        |part| Sparse::new(&operands[part], &operands[2 * count + part])?.holding(&operands[count + part]);
    let mut whole = part(0)?;
    let axis = axis(along, whole.rank())?;
    for part in (1..count).map(part) {
        let (mut part, offset) = (part?, whole.shape[axis]);
        let agrees = |other: usize| other == axis || part.shape[other] == whole.shape[other];
        let suits = part.rank() == whole.rank() && (0..part.rank()).all(agrees);
        let len = suits.then(|| offset.checked_add(part.shape[axis])).flatten();
        whole.shape[axis] = len.ok_or_else(|| {
            error!(InvalidArgument, "cannot join {:?} and {:?} along axis {axis}", whole.shape, part.shape)
        })?;
        part.indices
            .chunks_mut(whole.rank())
            .for_each(|index| index[axis] = index[axis].wrapping_add(offset));
        whole.indices.append(&mut part.indices);
        whole.count += part.count;
    }
    let mut results = reordered(&whole, &Tensor::concat(&operands[count..2 * count])?)?;
    results.push(vector(&whole.shape)?);
    Ok(results)
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let like_first = |facts: &[Fact]| parts(facts[1].dtype, rank(&facts[0], &facts[2]));
    Ok(Some(match op_type {
        "SparseReshape" => {
            let results = |facts: &[Fact]| {
                let rank = dim(&facts[2], 0);
                Ok(vec![sized(DType::I64, &[dim(&facts[0], 0), rank]), sized(DType::I64, &[rank])])
            };
            hosted(3..=3, 2, results, |operands, _| reshape(operands))
        }
        "SparseReorder" => hosted(
            3..=3,
            2,
            move |facts| Ok(like_first(facts)[..2].into()),
            |operands, _| reordered(&Sparse::of(operands)?, &operands[1]),
        ),
        "SparseFillEmptyRows" => hosted(
            4..=4,
            4,
            |facts| filled(sized(DType::I64, &[UNKNOWN, rank(&facts[0], &facts[2])]), facts),
            |operands, _| {
                let sparse = Sparse::of(operands)?;
                fill_empty_rows(&sparse, &operands[1], &operands[3], &[sparse.rank()])
            },
        ),
        // `(value_rowids, values, nrows, default)`
        "RaggedFillEmptyRows" => hosted(
            4..=4,
            4,
            |facts| filled(some(DType::I64), facts),
            |operands, _| {
                let (rows, shape) = (&operands[0], vec![size(&operands[2], "the number of rows")?]);
                ensure!(rows.shape().len() == 1, "the row ids must be a vector, but are {rows:?}");
                let sparse = Sparse { count: rows.shape()[0], indices: integers(rows)?, shape };
                fill_empty_rows(&sparse.holding(&operands[1])?, &operands[1], &operands[3], &[])
            },
        ),
        "SparseSlice" => hosted(5..=5, 3, move |facts| Ok(like_first(facts)), |operands, _| slice(operands)),
        "SparseSplit" => {
            let count = site.count("num_split")?;
            let results = move |facts: &[Fact]| {
                Ok(like_first(&facts[1..]).into_iter().flat_map(|fact| vec![fact; count]).collect())
            };
            hosted(4..=4, 3 * count, results, move |operands, _| split(operands, count))
        }
        "SparseConcat" => {
            let (count, along) = (site.count("N")?, site.attrs.required("concat_dim")?);
            hosted(
                3 * count..=3 * count,
                3,
                move |facts| Ok(parts(facts[count].dtype, rank(&facts[0], &facts[2 * count]))),
                move |operands, _| concat(operands, along),
            )
        }
        _ => return Ok(None),
    }))
}
