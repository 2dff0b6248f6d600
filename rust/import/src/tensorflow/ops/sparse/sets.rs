//! Sets of integers or strings, which lie along the last axis of a dense or a sparse tensor.

use std::borrow::Cow;
use std::iter::repeat_n;

use hilt_core::{DType, Dim, Result, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::{Rule, Val};

use super::moving::{flat, picked};
use super::tensor::{Sparse, dense_shape, parts, position, rank, strides, unravel};
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{computed, dense, vector};

struct Sets {
    /// The sizes of all axes but the last.
    shape: Vec<i64>,
    /// The row-major position of each value's set.
    owners: Vec<i64>,
    /// A vector.
    values: Tensor,
}

impl Sets {
    /// Those of one dense operand, or of the three parts of a sparse one.
    fn of(parts: &[Tensor], is_ordered: bool) -> Result<Sets> {
        let outer = |shape: &[i64]| match shape {
            [outer @ .., _] if !outer.is_empty() => Ok(outer.to_vec()),
            _ => Err(error!(InvalidArgument, "sets need rank 2 or more, but have shape {shape:?}")),
        };
        if let [dense] = parts {
            let shape = outer(&dense.shape().iter().map(|&size| size as i64).collect::<Vec<_>>())?;
            let (len, width) = (dense.layout().len(), dense.shape()[shape.len()]);
            let owners = (0..(len / width.max(1)) as i64).flat_map(|set| repeat_n(set, width)).collect();
            return Ok(Sets { shape, owners, values: flat(dense) });
        }
        let sparse = Sparse::of(parts)?.in_bounds()?;
        if is_ordered {
            sparse.check_order()?;
        }
        let shape = outer(&sparse.shape)?;
        let strides = strides(&shape)?.0;
        let owners = sparse.entries().map(|index| position(index, &strides)).collect();
        Ok(Sets { shape, owners, values: parts[1].clone() })
    }

    /// Each distinct value of each set, in order: the set, and the first and the last position of the value.
    fn members(&self) -> Result<Vec<(i64, usize, usize)>> {
        fn sorted<K: Ord>(owners: &[i64], keys: impl Iterator<Item = K>) -> Vec<(i64, usize, usize)> {
            let mut all: Vec<_> = owners.iter().copied().zip(keys).zip(0..).collect();
            all.sort_unstable();
            all.chunk_by(|a, b| a.0 == b.0)
                .map(|same| (same[0].0.0, same[0].1, same[same.len() - 1].1))
                .collect()
        }
        Ok(match self.values.dtype() {
            DType::String => {
                sorted::<Cow<[u8]>>(&self.owners, self.values.objects().map(|text| text.bytes()))
            }
            _ => sorted(&self.owners, self.values.as_slice::<i64>()?.iter().copied()),
        })
    }
}

/// Whether a value is in the result, given whether it is in each operand.
type Operation = fn(bool, bool) -> bool;

fn combined(a: Sets, b: Sets, operation: Operation) -> Result<Tensors> {
    ensure!(a.shape == b.shape, "the shapes {:?} and {:?} of the sets must be the same", a.shape, b.shape);
    let (border, values) = (a.owners.len(), Tensor::concat(&[a.values, b.values])?);
    let both = Sets { shape: a.shape, owners: [a.owners, b.owners].concat(), values };
    let mut members = both.members()?;
    members.retain(|&(_, first, last)| operation(first < border, last >= border));
    let (strides, rank, mut largest) = (strides(&both.shape)?.0, both.shape.len() + 1, 0);
    let indices = Tensor::build_as::<i64>(&[members.len(), rank], |indices| {
        let places = members.chunk_by(|a, b| a.0 == b.0).flat_map(|set| set.iter().zip(0..));
        for (index, (member, place)) in indices.chunks_mut(rank).zip(places) {
            unravel(member.0, &strides, index);
            (index[rank - 1], largest) = (place, largest.max(place + 1));
        }
        Ok(())
    })?;
    let values = picked(&both.values, &members.iter().map(|member| member.1).collect::<Vec<_>>())?;
    Ok(Tensors::from_iter([indices, values, vector(&[&both.shape[..], &[largest]].concat())?]))
}

/// Strings as they are, and integers as `int64`.
fn keys(values: Val) -> Val {
    if values.dtype() == DType::String { values } else { values.index() }
}

/// An operation on two operands of so many parts each.
fn operation(site: &mut Use, [first, second]: [usize; 2]) -> Result<Rule> {
    let operation: Operation = match &*site.attrs.required::<String>("set_operation")?.to_lowercase() {
        "a-b" => |a, b| a && !b,
        "b-a" => |a, b| b && !a,
        "intersection" => |a, b| a && b,
        "union" => |a, b| a || b,
        other => return Err(error!(InvalidArgument, "{other:?} is no operation on sets")),
    };
    let is_ordered = site.attrs.or("validate_indices", true)?;
    Ok(Rule::many(first + second..=first + second, 3, move |args| {
        let (mut operands, dtype) = (args.all(), args[first / 2].dtype());
        [first / 2, first + second / 2].into_iter().for_each(|values| operands[values] = keys(args[values]));
        let rank = match first {
            1 => args[0].fact().rank().map_or(UNKNOWN, |rank| Dim::from(rank as i64)),
            _ => rank(&args[0].fact(), &args[2].fact()),
        };
        let found =
            computed(args.trace, &operands, &parts(operands[first / 2].dtype(), rank), move |operands, _| {
                let (a, b) = operands.split_at(first);
                combined(Sets::of(a, is_ordered)?, Sets::of(b, is_ordered)?, operation)
            });
        Ok(vec![found[0], found[1].cast(dtype), found[2]])
    }))
}

fn set_sizes(sets: &Sets) -> Result<Tensor> {
    Tensor::build_as::<i32>(&dense_shape(&sets.shape)?, |sizes| {
        sets.members()?.iter().for_each(|member| sizes[member.0 as usize] += 1);
        Ok(())
    })
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "DenseToDenseSetOperation" => operation(site, [1, 1])?,
        "DenseToSparseSetOperation" => operation(site, [1, 3])?,
        "SparseToSparseSetOperation" => operation(site, [3, 3])?,
        "SetSize" => {
            let is_ordered = site.attrs.or("validate_indices", true)?;
            Rule::new(3..=3, move |args| {
                let rank =
                    rank(&args[0].fact(), &args[2].fact()).size().filter(|rank| (1..64).contains(rank));
                let result = dense(DType::I32, rank.map(|rank| vec![UNKNOWN; rank - 1]));
                Ok(computed(args.trace, &[args[0], keys(args[1]), args[2]], &[result], move |operands, _| {
                    Ok(Tensors::from_iter([set_sizes(&Sets::of(operands, is_ordered)?)?]))
                })[0])
            })
        }
        _ => return Ok(None),
    }))
}
