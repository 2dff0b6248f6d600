//! Ragged tensors as dense ones, and as sparse ones.

use std::ops::Range;

use hilt_core::{Dim, Fact, Result, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::Rule;

use super::splits::Splits;
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{computed, dense, dim, hosted, integers, size, stated, vector};
use crate::tensorflow::ops::sparse::moving::{Run, flat, placed};
use crate::tensorflow::ops::sparse::tensor::{dense_shape, parts, per_axis, strides, unravel};

/// One ragged axis.
struct Partition {
    /// In order, each row that may have entries, and those.
    rows: Vec<(usize, Range<usize>)>,
}

impl Partition {
    fn of_splits(splits: &Tensor) -> Result<Partition> {
        Ok(Partition { rows: Splits::new(splits)?.spans().enumerate().collect() })
    }

    fn of_row_ids(ids: &Tensor) -> Result<Partition> {
        ensure!(ids.shape().len() == 1, "row ids must be a vector, but are {ids:?}");
        let (ids, mut end) = (integers(ids)?, 0);
        ensure!(
            ids.is_sorted() && ids.first().is_none_or(|&id| id >= 0),
            "row ids must be sorted, and not negative"
        );
        let rows = ids.chunk_by(PartialEq::eq).map(|same| {
            end += same.len();
            (same[0] as usize, end - same.len()..end)
        });
        Ok(Partition { rows: rows.collect() })
    }

    fn entries(&self) -> usize {
        self.rows.last().map_or(0, |row| row.1.end)
    }

    fn width(&self) -> usize {
        self.rows.iter().map(|row| row.1.len()).max().unwrap_or(0)
    }

    /// Where the entries go in an axis of `width`, given where the rows go.
    fn runs(&self, outer: &[Run], width: usize) -> Vec<Run> {
        let mut outer = outer.iter().peekable();
        let run = |(row, span): &(usize, Range<usize>)| {
            while outer.next_if(|run| run.from + run.len <= *row).is_some() {}
            let run = outer.peek().filter(|run| run.from <= *row)?;
            Some(Run { from: span.start, to: (run.to + row - run.from) * width, len: span.len().min(width) })
        };
        self.rows.iter().filter_map(run).collect()
    }
}

type Reader = fn(&Tensor) -> Result<Partition>;

/// `(shape, values, default, rows?, partitions...)`. Each row is cut or padded to the size that `shape` has for its
/// axis, or for -1 to the longest.
fn densified(operands: &[Tensor], readers: &[Reader]) -> Result<Tensor> {
    let (values, default) = (&operands[1], &operands[2]);
    let (counted, partitions) = operands[3..].split_at(operands.len() - 3 - readers.len());
    let partitions =
        readers.iter().zip(partitions).map(|(read, each)| read(each)).collect::<Result<Vec<_>>>()?;
    let rows = match counted {
        [rows] => size(rows, "the number of rows")? as usize,
        _ => partitions[0].rows.len(),
    };
    let [len, inner @ ..] = values.shape() else {
        return Err(error!(InvalidArgument, "ragged values cannot be a scalar"));
    };
    let entries = partitions.iter().try_fold(rows, |rows, partition| {
        ensure!(
            partition.rows.last().is_none_or(|last| last.0 < rows),
            "a partition has more than {rows} rows"
        );
        Ok::<_, hilt_core::Error>(partition.entries())
    })?;
    ensure!(entries <= *len, "the rows have {entries} entries, but there are {len} values");

    let natural =
        [rows].into_iter().chain(partitions.iter().map(Partition::width)).chain(inner.iter().copied());
    let mut sizes: Vec<i64> = natural.map(|size| size as i64).collect();
    if !operands[0].shape().is_empty() || integers(&operands[0])? != [-1] {
        let asked = per_axis(&operands[0])?;
        let suits = |axis: usize| {
            asked[axis] == -1 || asked[axis] == sizes[axis] || (asked[axis] >= 0 && axis <= readers.len())
        };
        ensure!(
            asked.len() == sizes.len() && (0..asked.len()).all(suits),
            "cannot give {sizes:?} the shape {asked:?}"
        );
        sizes.iter_mut().zip(asked).filter(|(_, asked)| *asked >= 0).for_each(|(size, asked)| *size = asked);
    }
    let (shape, own) = (dense_shape(&sizes)?, default.shape());
    let stretches =
        own.len() <= inner.len() && own.iter().rev().zip(inner.iter().rev()).all(|(a, b)| a == b || *a == 1);
    ensure!(stretches, "the default {default:?} does not broadcast to {inner:?}");
    if shape.contains(&0) {
        return Tensor::empty(values.dtype(), &shape);
    }
    let fill = if default.layout().len() == 1 {
        default.clone()
    } else {
        default.view(default.layout().broadcast(inner)).copy()?
    };
    let first = vec![Run { from: 0, to: 0, len: rows.min(shape[0]) }];
    let runs = partitions
        .iter()
        .zip(&shape[1..])
        .fold(first, |outer, (partition, &width)| partition.runs(&outer, width));
    let width: usize = inner.iter().product();
    let mut runs =
        runs.iter().map(|run| Run { from: run.from * width, to: run.to * width, len: run.len * width });
    placed(&shape, values, Some(&fill), &mut runs)
}

pub(super) fn to_dense(site: &mut Use) -> Result<Rule> {
    let kinds: Vec<String> = site.attrs.required("row_partition_types")?;
    site.attrs.optional::<usize>("num_row_partition_tensors")?;
    let is_counted = kinds.len() > 1 && kinds[0] == "FIRST_DIM_SIZE";
    let reader = |(at, kind): (usize, &String)| match &**kind {
        "ROW_SPLITS" => Ok(Partition::of_splits as Reader),
        "VALUE_ROWIDS" if at > 0 => Ok(Partition::of_row_ids as Reader),
        _ => Err(error!(InvalidArgument, "partition {at} cannot be of type {kind:?}")),
    };
    let readers = kinds.iter().enumerate().skip(is_counted.into()).map(reader).collect::<Result<Vec<_>>>()?;
    let count = 3 + kinds.len();
    Ok(Rule::new(count..=count, move |args| {
        let (values, readers) = (args[1].fact(), readers.clone());
        let natural = values.rank().map(|rank| {
            let inner = (1..rank).map(|axis| dim(&values, axis));
            vec![UNKNOWN; readers.len() + 1].into_iter().chain(inner).collect::<Vec<_>>()
        });
        let dims = match (stated(&args[0].fact()), natural) {
            (Some(asked), Some(natural)) => {
                Some(asked.into_iter().zip(natural).map(|(a, b)| if a == UNKNOWN { b } else { a }).collect())
            }
            (asked, natural) => asked.or(natural),
        };
        Ok(computed(args.trace, &args.all(), &[dense(values.dtype, dims)], move |operands, _| {
            Ok(Tensors::from_iter([densified(operands, &readers)?]))
        })[0])
    }))
}

fn sparsified(splits: &[Tensor], values: &Tensor) -> Result<Tensors> {
    let levels = Splits::nested(splits, values)?;
    let inner: Vec<i64> = values.shape()[1..].iter().map(|&size| size as i64).collect();
    let widths = levels.iter().map(|level| level.spans().map(|span| span.len() as i64).max().unwrap_or(0));
    let shape: Vec<i64> =
        [levels[0].rows() as i64].into_iter().chain(widths).chain(inner.iter().copied()).collect();
    let (rank, (strides, width)) = (shape.len(), strides(&inner)?);
    let indices = Tensor::build_as::<i64>(&[values.layout().len(), rank], |indices| {
        // The entry of each ragged axis that the next value is in, counted over all the rows.
        let mut path = vec![0; levels.len() + 1];
        for (value, block) in indices.chunks_mut((rank * width as usize).max(1)).enumerate() {
            path[levels.len()] = value;
            for (axis, level) in levels.iter().enumerate().rev() {
                while level.at(path[axis] + 1) <= path[axis + 1] {
                    path[axis] += 1;
                }
            }
            for (place, index) in (0..).zip(block.chunks_mut(rank)) {
                index[0] = path[0] as i64;
                for (axis, level) in levels.iter().enumerate() {
                    index[axis + 1] = (path[axis + 1] - level.at(path[axis])) as i64;
                }
                unravel(place, &strides, &mut index[path.len()..]);
            }
        }
        Ok(())
    })?;
    Ok(Tensors::from_iter([indices, flat(values), vector(&shape)?]))
}

/// The rule for so many `ragged` axes.
pub(super) fn to_sparse(ragged: usize) -> Rule {
    let results = move |facts: &[Fact]| {
        let rank = facts[ragged].rank().map_or(UNKNOWN, |rank| Dim::from((rank + ragged) as i64));
        Ok(parts(facts[ragged].dtype, rank))
    };
    hosted(ragged + 1..=ragged + 1, 3, results, move |operands, _| {
        sparsified(&operands[..ragged], &operands[ragged])
    })
}
