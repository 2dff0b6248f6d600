//! A range in each row.

use hilt_core::{DType, Fact, Result, Scalar, Tensor, Tensors, ensure, error};
use hilt_graph::Rule;

use super::splits::Splits;
use crate::tensorflow::ops::host::{hosted, some};

trait Step: Scalar + Default {
    /// The length of a range that is not empty, unless it is no number.
    fn count(self, limit: Self, delta: Self) -> Option<usize>;
    fn next(self, delta: Self) -> Self;
}

macro_rules! steps {
    ($int:ty, $float:ty) => {
        impl Step for $int {
            fn count(self, limit: Self, delta: Self) -> Option<usize> {
                Some(limit.abs_diff(self).div_ceil(delta.unsigned_abs()) as usize)
            }

            fn next(self, delta: Self) -> Self {
                self.wrapping_add(delta)
            }
        }

        impl Step for $float {
            fn count(self, limit: Self, delta: Self) -> Option<usize> {
                Some(((limit - self) / delta).abs().ceil())
                    .filter(|count| count.is_finite())
                    .map(|count| count as usize)
            }

            // TensorFlow too lets the rounding errors add up.
            fn next(self, delta: Self) -> Self {
                self + delta
            }
        }
    };
}

steps!(i32, f32);
steps!(i64, f64);

/// `(starts, limits, deltas)`, of which a scalar stands for all rows.
fn ranges<T: Step>(operands: &[Tensor], dtype: DType) -> Result<Tensors> {
    let rows = operands.iter().find_map(|each| each.shape().first().copied()).unwrap_or(1);
    let suits = operands.iter().all(|each| each.shape().is_empty() || each.shape() == [rows]);
    ensure!(suits, "expected scalars or vectors of one length, but got {operands:?}");
    let all: [&[T]; 3] = [operands[0].as_slice()?, operands[1].as_slice()?, operands[2].as_slice()?];
    let at = |row: usize| all.map(|each| each[row.min(each.len() - 1)]);
    let length = |row| {
        let ([start, limit, delta], zero) = (at(row), T::default());
        ensure!(delta != zero, "a range's delta cannot be zero");
        if (delta > zero && limit < start) || (delta < zero && limit > start) {
            return Ok(0);
        }
        start
            .count(limit, delta)
            .ok_or_else(|| error!(InvalidArgument, "the range {:?} has no length", at(row)))
    };
    let splits = Splits::of_lengths(rows, (0..rows).map(length).collect::<Result<Vec<_>>>()?.into_iter())?;
    let ends = splits.tensor(dtype)?;
    let values = Tensor::build_as::<T>(&[splits.end()], |values| {
        for (row, span) in splits.spans().enumerate() {
            let [mut value, _, delta] = at(row);
            values[span].iter_mut().for_each(|slot| (*slot, value) = (value, value.next(delta)));
        }
        Ok(())
    })?;
    Ok(Tensors::from_iter([ends, values]))
}

/// The rule whose splits are of `dtype`.
pub(super) fn rule(dtype: DType) -> Rule {
    let results = move |facts: &[Fact]| Ok(vec![some(dtype), some(facts[0].dtype)]);
    hosted(3..=3, 2, results, move |operands, _| match operands[0].dtype() {
        DType::I32 => ranges::<i32>(operands, dtype),
        DType::I64 => ranges::<i64>(operands, dtype),
        DType::F32 => ranges::<f32>(operands, dtype),
        DType::F64 => ranges::<f64>(operands, dtype),
        other => Err(error!(InvalidType, "a range cannot be of {other}")),
    })
}
