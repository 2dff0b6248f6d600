//! The decoders of connectionist temporal classification, on the host.

mod beam;
mod best;

use std::ops::{Add, Sub};

use hilt_core::{Cancel, DType, Fact, Result, Scalar, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::Rule;
use hilt_graph::effect::Hosted;

use super::host::{dim, hosted, integers, sized, vector};
use super::{Use, parallel};

/// The type of the logits, in which scores are summed so that close paths are ranked as TensorFlow ranks them.
trait Real: Scalar + Add<Output = Self> + Sub<Output = Self> + From<f32> {
    fn narrow(self) -> f32;
    fn exp(self) -> Self;
    fn ln(self) -> Self;
}

macro_rules! real {
    ($($float:ident),+) => {$(
        impl Real for $float {
            fn narrow(self) -> f32 {
                self as f32
            }

            fn exp(self) -> Self {
                $float::exp(self)
            }

            fn ln(self) -> Self {
                $float::ln(self)
            }
        }
    )+};
}

real!(f32, f64);

#[derive(Clone)]
struct Path<T> {
    labels: Vec<i64>,
    score: T,
}

#[derive(Clone, Copy)]
enum Search {
    /// A negative `blank` counts from the end.
    Greedy {
        blank: i64,
    },
    Beam {
        width: usize,
    },
}

#[derive(Clone, Copy)]
struct Decoder {
    search: Search,
    paths: usize,
    merges: bool,
}

/// The position of the first of the largest logits.
fn likeliest<T: Real>(logits: &[T]) -> usize {
    let first = (0, logits[0]);
    logits
        .iter()
        .enumerate()
        .fold(first, |best, (at, &logit)| if logit > best.1 { (at, logit) } else { best })
        .0
}

/// Its score is the negated sum of its logits.
fn greedy<'a, T: Real>(
    steps: impl Iterator<Item = &'a [T]>,
    blank: usize,
    merges: bool,
    cancel: &Cancel,
) -> Result<Path<T>> {
    let (mut path, mut previous) = (Path { labels: Vec::new(), score: T::from(0.0) }, blank);
    for (time, logits) in steps.enumerate() {
        if time % 256 == 0 {
            cancel.check()?;
        }
        let label = likeliest(logits);
        path.score = path.score - logits[label];
        if label != blank && !(merges && label == previous) {
            path.labels.push(label as i64);
        }
        previous = label;
    }
    Ok(path)
}

/// The indices, the values and the shape of a sparse matrix with these `rows`.
fn sparse(rows: &[&[i64]]) -> Result<[Tensor; 3]> {
    let values = rows.concat();
    let places = (0..).zip(rows).flat_map(|(row, labels)| (0..labels.len() as i64).map(move |at| [row, at]));
    let longest = rows.iter().map(|labels| labels.len()).max().unwrap_or(0);
    Ok([
        Tensor::from_slice(&[values.len(), 2], places.collect::<Vec<[i64; 2]>>().as_flattened())?,
        vector(&values)?,
        vector(&[rows.len() as i64, longest as i64])?,
    ])
}

impl Decoder {
    /// `(logits[steps, batch, classes], lengths[batch])`
    fn decode<T: Real>(self, operands: &[Tensor], call: &Hosted) -> Result<Tensors> {
        let (logits, lengths) = (operands[0].as_slice::<T>()?, integers(&operands[1])?);
        let &[steps @ (1..), batch, classes @ (1..)] = operands[0].shape() else {
            let shape = operands[0].shape();
            return Err(error!(InvalidArgument, "expected logits with steps and classes, but got {shape:?}"));
        };
        ensure!(operands[1].shape().len() == 1, "sequence_length must be a vector");
        ensure!(
            lengths.len() == batch,
            FailedPrecondition,
            "{batch} sequences have {} lengths",
            lengths.len()
        );
        let longest = lengths.iter().copied().max().unwrap_or(0);
        ensure!(
            longest <= steps as i64,
            FailedPrecondition,
            "a length of {longest} is above the {steps} steps"
        );
        let (blank, width) = match self.search {
            Search::Greedy { blank } => (blank, 1),
            Search::Beam { width } => (-1, width),
        };
        let range = -(classes as i64)..classes as i64;
        ensure!(range.contains(&blank), "blank_index must be in {range:?}, but is {blank}");
        let blank = blank.rem_euclid(range.end) as usize;

        let mut found: Vec<Vec<Path<T>>> = vec![Vec::new(); batch];
        let work = logits.len().saturating_mul(width);
        parallel::for_each(call, found.iter_mut(), work, |row, paths, cancel| {
            let steps = logits.chunks(classes).skip(row).step_by(batch).take(lengths[row].max(0) as usize);
            **paths = match self.search {
                Search::Greedy { .. } => vec![greedy(steps, blank, self.merges, cancel)?],
                Search::Beam { width } => beam::search(steps, width, self.paths, self.merges, cancel)?,
            };
            Ok(())
        })?;
        let ranked = |rank: usize| sparse(&Vec::from_iter(found.iter().map(|paths| &paths[rank].labels[..])));
        let matrices = (0..self.paths).map(ranked).collect::<Result<Vec<_>>>()?;
        let scores: Vec<T> = found.iter().flatten().map(|path| path.score).collect();
        let parts = (0..3).flat_map(|part| matrices.iter().map(move |matrix| matrix[part].clone()));
        Ok(parts.chain([Tensor::from_slice(&[batch, self.paths], &scores)?]).collect())
    }
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let (search, paths) = match op_type {
        "CTCGreedyDecoder" => (Search::Greedy { blank: site.attrs.or("blank_index", -1)? }, 1),
        "CTCBeamSearchDecoder" => {
            (Search::Beam { width: site.count("beam_width")? }, site.count("top_paths")?)
        }
        _ => return Ok(None),
    };
    let merges = site.attrs.or("merge_repeated", matches!(search, Search::Beam { .. }))?;
    let decoder = Decoder { search, paths, merges };
    let results = move |facts: &[Fact]| {
        let batch = dim(&facts[0], 1);
        let parts = [&[UNKNOWN, 2.into()][..], &[UNKNOWN], &[2.into()]];
        let parts = parts.into_iter().flat_map(|dims| vec![sized(DType::I64, dims); paths]);
        Ok(parts.chain([sized(facts[0].dtype, &[batch, (paths as i64).into()])]).collect())
    };
    Ok(Some(hosted(2..=2, 3 * paths + 1, results, move |operands, call| match operands[0].dtype() {
        DType::F64 => decoder.decode::<f64>(operands, call),
        _ => decoder.decode::<f32>(operands, call),
    })))
}
