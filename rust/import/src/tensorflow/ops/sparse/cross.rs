//! Feature crosses: in each row, every way to take one value from each column, joined as text or hashed.

use std::borrow::Cow;
use std::iter::repeat_n;
use std::ops::Range;

use hilt_core::{Cancel, DType, Fact, Result, Tensor, Tensors, ensure, error};
use hilt_graph::Rule;
use hilt_graph::library::text::element;
use hilt_graph::library::text::hash::{concatenated, fingerprint, keyed};

use super::tensor::{Sparse, parts};
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{from_integers, hosted, integers, room, size, some, vector};
use crate::tensorflow::ops::ragged::splits::Splits;

const SEPARATOR: &[u8] = b"_X_";

/// One feature of a batch.
struct Column<'a> {
    batch: i64,
    /// The row of each value, in order.
    rows: Vec<i64>,
    values: &'a Tensor,
}

impl<'a> Column<'a> {
    fn dense(values: &'a Tensor) -> Result<Self> {
        let &[batch, width] = values.shape() else {
            return Err(error!(InvalidArgument, "a dense feature must be a matrix, but is {values:?}"));
        };
        let rows = (0..batch.min(batch * width) as i64).flat_map(|row| repeat_n(row, width)).collect();
        Ok(Column { batch: batch as i64, rows, values })
    }

    fn sparse(indices: &Tensor, values: &'a Tensor, shape: &Tensor) -> Result<Self> {
        let sparse = Sparse::new(indices, shape)?.holding(values)?;
        ensure!(sparse.rank() == 2, "a sparse feature must be a matrix, but has shape {:?}", sparse.shape);
        let (batch, rows) = (sparse.shape[0], Vec::from_iter(sparse.entries().map(|index| index[0])));
        ensure!(rows.is_sorted(), "the entries of a sparse feature must be in the order of their rows");
        ensure!(rows.iter().all(|row| (0..batch).contains(row)), "an entry is outside the batch of {batch}");
        Ok(Column { batch, rows, values })
    }

    fn ragged(values: &'a Tensor, splits: &Tensor) -> Result<Self> {
        ensure!(values.shape().len() == 1, "a ragged feature's values must be a vector, but are {values:?}");
        let splits = Splits::of(splits, values.shape()[0])?;
        Ok(Column { batch: splits.rows() as i64, rows: splits.row_ids(), values })
    }

    /// Each value, by what becomes of a string and of an integer.
    fn each<T>(&self, text: impl Fn(Cow<'a, [u8]>) -> T, number: impl Fn(i64) -> T) -> Result<Vec<T>> {
        Ok(match self.values.dtype() {
            DType::String => self.values.objects().map(|value| text(value.bytes())).collect(),
            _ => self.values.as_slice()?.iter().copied().map(number).collect(),
        })
    }
}

/// The columns in `operands`: the indices of `count` sparse ones, their values, their shapes, and dense ones.
fn columns(operands: &[Tensor], count: usize) -> Result<Vec<Column<'_>>> {
    let sparse =
        (0..count).map(|at| Column::sparse(&operands[at], &operands[count + at], &operands[2 * count + at]));
    sparse.chain(operands[3 * count..].iter().map(Column::dense)).collect()
}

struct Crosses<'a> {
    columns: Vec<Column<'a>>,
    batch: i64,
    /// The rows that have any crosses, and how many.
    rows: Vec<(i64, usize)>,
    /// For each of those in turn, its values in each column.
    spans: Vec<Range<usize>>,
    count: usize,
    cancel: &'a Cancel<'a>,
}

impl<'a> Crosses<'a> {
    fn new(columns: Vec<Column<'a>>, cancel: &'a Cancel<'a>) -> Result<Self> {
        let first = columns.first().ok_or_else(|| error!(InvalidArgument, "there is nothing to cross"))?;
        let batch = first.batch;
        for column in &columns {
            ensure!(column.batch == batch, "the features have {batch} and {} rows", column.batch);
        }
        let (mut rows, mut spans, mut count) = (Vec::new(), Vec::new(), 0usize);
        let mut own = vec![0..0; columns.len()];
        for row in first.rows.chunk_by(PartialEq::eq).map(|same| same[0]) {
            for (span, column) in own.iter_mut().zip(&columns) {
                let start = span.end + column.rows[span.end..].iter().take_while(|&&at| at < row).count();
                *span = start..start + column.rows[start..].iter().take_while(|&&at| at == row).count();
            }
            let ways = own.iter().fold(1usize, |ways, span| ways.saturating_mul(span.len()));
            if ways > 0 {
                rows.push((row, ways));
                spans.extend_from_slice(&own);
                count = count.saturating_add(ways);
            }
        }
        ensure!(count < 1 << 40, ResourceExhausted, "the features have too many crosses");
        Ok(Crosses { columns, batch, rows, spans, count, cancel })
    }

    /// Gives `visit` the number of each cross, and the position of its value in each column.
    fn for_each(&self, mut visit: impl FnMut(usize, &[usize])) -> Result<()> {
        let (mut number, mut chosen) = (0, Vec::new());
        for (&(_, ways), spans) in self.rows.iter().zip(self.spans.chunks(self.columns.len())) {
            chosen.clear();
            chosen.extend(spans.iter().map(|span| span.start));
            for _ in 0..ways {
                if number % 4096 == 0 {
                    self.cancel.check()?;
                }
                visit(number, &chosen);
                number += 1;
                for (at, span) in chosen.iter_mut().zip(spans).rev() {
                    *at = if *at + 1 < span.end { *at + 1 } else { span.start };
                    if *at > span.start {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn joined(&self, separator: &[u8]) -> Result<Tensor> {
        Tensor::check_object_shape(&[self.count])?;
        let text =
            |column: &Column<'a>| column.each(|text| text, |number| number.to_string().into_bytes().into());
        let texts = self.columns.iter().map(text).collect::<Result<Vec<_>>>()?;
        let len = |chosen: &[usize]| {
            texts.iter().zip(chosen).map(|(all, &at)| all[at].len() + separator.len()).sum::<usize>()
                - separator.len()
        };
        let (mut total, mut crosses) = (0usize, room(self.count)?);
        self.for_each(|_, chosen| total = total.saturating_add(len(chosen)))?;
        Tensor::check_string_bytes(total)?;
        self.for_each(|_, chosen| {
            let mut cross = Vec::with_capacity(len(chosen));
            for (column, &at) in chosen.iter().enumerate() {
                cross.extend_from_slice(if column > 0 { separator } else { &[] });
                cross.extend_from_slice(&texts[column][at]);
            }
            crosses.push(element(cross));
        })?;
        Tensor::from_objects(DType::String, &[self.count], crosses)
    }

    /// The `hashes` of each column's values, chained after any `key`. Without `buckets`, the result only fits
    /// an `int64`.
    fn hashed(&self, hashes: &[Vec<u64>], key: Option<u64>, buckets: i64) -> Result<Tensor> {
        let buckets = if buckets > 0 { buckets } else { i64::MAX } as u64;
        Tensor::build_as::<i64>(&[self.count], |crosses| {
            self.for_each(|number, chosen| {
                let parts = key.into_iter().chain(hashes.iter().zip(chosen).map(|(all, &at)| all[at]));
                crosses[number] = (parts.reduce(concatenated).unwrap_or_default() % buckets) as i64;
            })
        })
    }

    /// The sparse tensor that has these `values`.
    fn sparse(&self, values: Tensor) -> Result<Tensors> {
        let indices = Tensor::build_as::<i64>(&[self.count, 2], |indices| {
            let each = self.rows.iter().flat_map(|&(row, ways)| (0..ways as i64).map(move |way| [row, way]));
            indices.as_chunks_mut().0.iter_mut().zip(each).for_each(|(slot, index)| *slot = index);
            Ok(())
        })?;
        let width = self.rows.iter().map(|row| row.1).max().unwrap_or(0);
        Ok(Tensors::from_iter([indices, values, vector(&[self.batch, width as i64])?]))
    }

    fn splits(&self, dtype: DType) -> Result<Tensor> {
        let (mut splits, mut end) = (room(self.batch as usize + 1)?, 0);
        for &(row, ways) in self.rows.iter().chain(&[(self.batch, 0)]) {
            splits.resize(row as usize + 1, end);
            end += ways as i64;
        }
        from_integers(dtype, &[splits.len()], &splits)
    }
}

/// How an op's attributes say to combine values: by a key and a number of buckets, or else as text.
#[derive(Clone, Copy)]
struct Combiner(Option<(u64, i64)>);

impl Combiner {
    /// The attribute `declared` has the dtype of the crosses.
    fn new(site: &mut Use, declared: &str) -> Result<Combiner> {
        let (key, buckets): (i64, _) =
            (site.attrs.required("hash_key")?, site.attrs.required("num_buckets")?);
        site.attrs.required::<bool>("hashed_output")?;
        // TensorFlow picks its kernel by the dtype alone.
        Ok(Combiner(
            (site.attrs.required::<DType>(declared)? != DType::String).then_some((key as u64, buckets)),
        ))
    }

    fn dtype(self) -> DType {
        self.0.map_or(DType::String, |_| DType::I64)
    }

    fn values(self, crosses: &Crosses) -> Result<Tensor> {
        let Some((key, buckets)) = self.0 else { return crosses.joined(SEPARATOR) };
        let hashes = crosses
            .columns
            .iter()
            .map(|column| column.each(|text| fingerprint(&text), |number| number as u64));
        crosses.hashed(&hashes.collect::<Result<Vec<_>>>()?, Some(key), buckets)
    }
}

/// The crosses of `count` sparse columns and then dense ones, by the operands `(num_buckets, strong_hash, salt)`.
fn salted(crosses: &Crosses, count: usize, operands: &[Tensor]) -> Result<Tensor> {
    let (buckets, strong) = (size(&operands[0], "num_buckets")?, &operands[1]);
    ensure!(strong.dtype() == DType::Bool && strong.shape().is_empty(), "strong_hash cannot be {strong:?}");
    let (is_strong, salt) = (strong.to_ints()? == [1], integers(&operands[2])?);
    ensure!(salt.len() == 2, "the salt must be two integers, but is {:?}", operands[2]);
    let hash = |bytes: &[u8]| {
        if is_strong { keyed([salt[0] as u64, salt[1] as u64], bytes) } else { fingerprint(bytes) }
    };
    let hashes = crosses.columns.iter().enumerate().map(|(at, column)| {
        // TensorFlow hashes only the low half of a sparse integer. It leaves a dense one as it is, or crashes.
        let is_defined = at < count || !is_strong || column.values.dtype() == DType::String;
        ensure!(is_defined, Unimplemented, "a strong hash of dense integers is not supported");
        column.each(
            |text| hash(&text),
            |number| if at < count { hash(&number.to_le_bytes()[..4]) } else { number as u64 },
        )
    });
    crosses.hashed(&hashes.collect::<Result<Vec<_>>>()?, None, buckets)
}

/// An op that gives a sparse tensor, and has so many `settings` as operands after its columns.
fn sparse_cross(
    site: &mut Use,
    dtype: DType,
    settings: usize,
    values: impl Fn(&Crosses, usize, &[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Rule> {
    let count = site.attrs.required::<usize>("N")?.min(site.inputs.len());
    site.attrs.0.retain(|(name, _)| !matches!(&**name, "sparse_types" | "dense_types" | "internal_type"));
    let results = move |_: &[Fact]| Ok(parts(dtype, 2.into()));
    Ok(hosted((3 * count + settings).max(1)..=Rule::ANY, 3, results, move |operands, call| {
        let (features, settings) = operands.split_at(operands.len() - settings);
        let crosses = Crosses::new(columns(features, count)?, call.cancel)?;
        crosses.sparse(values(&crosses, count, settings)?)
    }))
}

/// The operands are the ragged columns' values, their splits, and then the other [`columns`].
fn ragged_cross(site: &mut Use) -> Result<Rule> {
    let (combiner, dtype) =
        (Combiner::new(site, "out_values_type")?, site.attrs.required("out_row_splits_type")?);
    let order: String = site.attrs.required("input_order")?;
    let [ragged, sparse, dense] = ['R', 'S', 'D'].map(|kind| order.matches(kind).count());
    let suits = ragged + sparse + dense == order.len() && site.attrs.required::<usize>("Nsparse")? == sparse;
    ensure!(suits && !order.is_empty(), "input_order cannot be {order:?}");
    site.attrs.0.retain(|(name, _)| {
        !matches!(
            &**name,
            "ragged_values_types" | "ragged_splits_types" | "sparse_values_types" | "dense_types"
        )
    });
    let count = 2 * ragged + 3 * sparse + dense;
    let results = move |_: &[Fact]| Ok(vec![some(combiner.dtype()), some(dtype)]);
    Ok(hosted(count..=count, 2, results, move |operands, call| {
        let mut sparse_ones = columns(&operands[2 * ragged..], sparse)?;
        let dense_ones = sparse_ones.split_off(sparse);
        let ragged_ones = (0..ragged).map(|at| Column::ragged(&operands[at], &operands[ragged + at]));
        let mut kinds = [ragged_ones.collect::<Result<_>>()?, sparse_ones, dense_ones].map(Vec::into_iter);
        let columns = order.chars().filter_map(|kind| kinds["RSD".find(kind)?].next()).collect();
        let crosses = Crosses::new(columns, call.cancel)?;
        Ok(Tensors::from_iter([combiner.values(&crosses)?, crosses.splits(dtype)?]))
    }))
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "SparseCross" => {
            let combiner = Combiner::new(site, "out_type")?;
            sparse_cross(site, combiner.dtype(), 0, move |crosses, _, _| combiner.values(crosses))?
        }
        "SparseCrossV2" => sparse_cross(site, DType::String, 1, |crosses, _, settings| {
            let separator = settings[0].objects().next().filter(|_| settings[0].shape().is_empty());
            let refusal =
                || error!(InvalidArgument, "the separator must be one string, but is {:?}", settings[0]);
            crosses.joined(&separator.ok_or_else(refusal)?.bytes())
        })?,
        "SparseCrossHashed" => sparse_cross(site, DType::I64, 3, salted)?,
        "RaggedCross" => ragged_cross(site)?,
        _ => return Ok(None),
    }))
}
