//! Picking rows of a ragged tensor. It may be a large table, so only those rows are read or checked.

use std::ops::Range;

use hilt_core::{DType, Result, Tensor, Tensors, ensure};
use hilt_graph::Rule;

use super::splits::Splits;
use crate::tensorflow::ops::host::{computed, integers, some};

fn total(spans: &[Range<usize>]) -> usize {
    spans.iter().fold(0, |total, span| total.saturating_add(span.len()))
}

/// `(splits..., indices)`: the result's splits, as `dtype`, and the positions of its values.
fn picks(operands: &[Tensor], ragged: usize, dtype: DType) -> Result<Tensors> {
    let (levels, indices) = (&operands[..operands.len() - 1], &operands[operands.len() - 1]);
    let rank = indices.shape().len() + levels.len() - 1;
    ensure!(rank == ragged, "the indices {indices:?} give {rank} ragged axes, not {ragged}");
    let (mut results, rows) = (Splits::uniform(indices.shape())?, levels[0].layout().len() as i64 - 1);
    let span = |index: i64| {
        ensure!((0..rows).contains(&index), "index {index} is out of range for {rows} rows");
        Ok(index as usize..index as usize + 1)
    };
    let mut spans = integers(indices)?.into_iter().map(span).collect::<Result<Vec<_>>>()?;
    for level in levels {
        ensure!(
            matches!(level.shape(), [(1..)]),
            "row splits must be a vector with a start, but are {level:?}"
        );
        let splits = level.as_slice::<i64>()?;
        let rows = splits.len() - 1;
        ensure!(spans.iter().all(|span| span.end <= rows), "row splits point past the {rows} rows inside");
        let mut is_valid = spans.iter().all(|span| splits[span.start] >= 0);
        let lengths = spans.iter().flat_map(|span| splits[span.start..=span.end].windows(2)).map(|ends| {
            is_valid &= ends[0] <= ends[1];
            if is_valid { (ends[1] - ends[0]) as usize } else { 0 }
        });
        results.push(Splits::of_lengths(total(&spans), lengths)?);
        ensure!(is_valid, "row splits must be sorted, and not negative");
        spans.iter_mut().for_each(|span| *span = splits[span.start] as usize..splits[span.end] as usize);
    }
    let positions = Tensor::build_as::<i64>(&[total(&spans)], |positions| {
        positions.iter_mut().zip(spans.into_iter().flatten()).for_each(|(slot, at)| *slot = at as i64);
        Ok(())
    });
    // One index takes the first axis away.
    results[results.len() - ragged..].iter().map(|splits| splits.tensor(dtype)).chain([positions]).collect()
}

/// `(splits..., values, indices)`, with so many ragged axes that are `given`, and so many in the result.
pub(super) fn rule(given: usize, ragged: usize, dtype: DType) -> Rule {
    Rule::many(given + 2..=given + 2, ragged + 1, move |args| {
        let splits = (0..given).map(|level| args[level].index());
        let results = [vec![some(dtype); ragged], vec![some(DType::I64)]].concat();
        let operands: Vec<_> = splits.chain([args[given + 1]]).collect();
        let mut found =
            computed(args.trace, &operands, &results, move |operands, _| picks(operands, ragged, dtype));
        found[ragged] = args[given].gather(found[ragged], 0, 0, false);
        Ok(found)
    })
}
