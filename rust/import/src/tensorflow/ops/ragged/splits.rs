//! Row splits: where each row starts, and then where the last one ends.

use std::iter::repeat_n;
use std::ops::Range;

use hilt_core::{DType, Result, Tensor, ensure};

use crate::tensorflow::ops::host::{from_integers, integers, room};

/// They start at zero, and never descend.
#[derive(Clone)]
pub struct Splits(Vec<i64>);

impl Splits {
    pub fn new(splits: &Tensor) -> Result<Splits> {
        ensure!(
            matches!(splits.shape(), [(1..)]),
            "row splits must be a vector with a start, but are {splits:?}"
        );
        let splits = integers(splits)?;
        ensure!(splits[0] == 0, "row splits must start at 0, not {}", splits[0]);
        ensure!(splits.is_sorted(), "row splits must be sorted");
        Ok(Splits(splits))
    }

    /// Those of exactly `len` entries.
    pub fn of(splits: &Tensor, len: usize) -> Result<Splits> {
        let splits = Splits::new(splits)?;
        ensure!(splits.end() == len, "the row splits end at {}, but there are {len} entries", splits.end());
        Ok(splits)
    }

    /// Those of all the ragged axes of a tensor whose parts are `splits` and `values`.
    pub fn nested(splits: &[Tensor], values: &Tensor) -> Result<Vec<Splits>> {
        ensure!(splits.is_empty() || !values.shape().is_empty(), "ragged values cannot be a scalar");
        let len = |inner: &Tensor| inner.layout().len().saturating_sub(1);
        let level =
            |at: usize| Splits::of(&splits[at], splits.get(at + 1).map_or_else(|| values.shape()[0], len));
        (0..splits.len()).map(level).collect()
    }

    /// Those of so many `rows`, of these `lengths`.
    pub fn of_lengths(rows: usize, lengths: impl Iterator<Item = usize>) -> Result<Splits> {
        let (mut splits, mut end) = (room(rows.saturating_add(1))?, 0usize);
        splits.push(0);
        for len in lengths {
            end = end.saturating_add(len);
            splits.push(end as i64);
        }
        ensure!(end < 1 << 62, "the rows are too long");
        Ok(Splits(splits))
    }

    /// Those that stand for all but the first of these uniform axes.
    pub fn uniform(shape: &[usize]) -> Result<Vec<Splits>> {
        let level = |axis: usize| {
            let rows = shape[..axis].iter().product();
            Splits::of_lengths(rows, repeat_n(shape[axis], rows))
        };
        (1..shape.len()).map(level).collect()
    }

    pub fn rows(&self) -> usize {
        self.0.len() - 1
    }

    /// Where `row` starts.
    pub fn at(&self, row: usize) -> usize {
        self.0[row] as usize
    }

    pub fn end(&self) -> usize {
        self.at(self.rows())
    }

    /// The entries of each row.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.0.windows(2).map(|ends| ends[0] as usize..ends[1] as usize)
    }

    /// Those of some `rows` alone.
    pub fn part(&self, rows: Range<usize>) -> Splits {
        Splits(self.0[rows.start..=rows.end].iter().map(|split| split - self.0[rows.start]).collect())
    }

    /// The row of each entry.
    pub fn row_ids(&self) -> Vec<i64> {
        (0..).zip(self.spans()).flat_map(|(row, span)| repeat_n(row, span.len())).collect()
    }

    pub fn tensor(&self, dtype: DType) -> Result<Tensor> {
        from_integers(dtype, &[self.0.len()], &self.0)
    }
}
