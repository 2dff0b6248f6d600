//! Counting the values in each row of a dense, sparse or ragged tensor, and histograms.

use std::iter::{empty, repeat_n};

use hilt_core::prim::Reduction::Sum;
use hilt_core::{DType, Dim, Result, Tensor, Tensors, ensure, error};
use hilt_graph::{Args, Rule, Val};

use super::math::by_groups;
use super::moving::{flat, picked, placed};
use super::tensor::{Sparse, dense_shape, parts};
use crate::tensorflow::ops::Use;
use crate::tensorflow::ops::host::{computed, integers, size, sized, some, vector};
use crate::tensorflow::ops::ragged::splits::Splits;

/// How the first operands make a tensor.
#[derive(Clone, Copy)]
enum Form {
    /// `(values)`
    Dense,
    /// `(splits, values)`
    Ragged,
    /// `(indices, values, shape)`
    Sparse,
}

/// Values to count.
struct Counted {
    /// The number of rows, unless it is all one vector.
    rows: Option<i64>,
    /// The row of each value, and the value.
    entries: Vec<(i64, i64)>,
    /// A vector with one for each value.
    weights: Tensor,
}

impl Form {
    fn operands(self) -> usize {
        self as usize + 1
    }

    /// The rank of the counts.
    fn rank(self, args: &Args) -> Result<i64> {
        Ok(match self {
            Form::Dense => args[0].rank()? as i64,
            Form::Ragged => 2,
            Form::Sparse => args[2].size().demand_one()?,
        }
        .clamp(1, 2))
    }

    /// The last two operands are the weights, and the one that each value has if those are empty.
    fn read(self, operands: &[Tensor]) -> Result<Counted> {
        let values = &operands[usize::from(!matches!(self, Form::Dense))];
        let len = values.layout().len();
        let (rows, ids): (_, Vec<i64>) = match (self, values.shape()) {
            (Form::Dense, [_]) => (None, vec![0; len]),
            (Form::Dense, &[rows, width]) => {
                (Some(rows as i64), (0..rows.min(len) as i64).flat_map(|row| repeat_n(row, width)).collect())
            }
            (Form::Dense, _) => {
                return Err(error!(InvalidArgument, "expected a vector or a matrix, but got {values:?}"));
            }
            (Form::Ragged, _) => {
                let splits = Splits::of(&operands[0], len)?;
                (Some(splits.rows() as i64), splits.row_ids())
            }
            (Form::Sparse, _) => match Sparse::of(operands)?.in_bounds()? {
                sparse if sparse.rank() < 2 => (None, vec![0; len]),
                sparse => (Some(sparse.shape[0]), sparse.entries().map(|index| index[0]).collect()),
            },
        };
        let entries: Vec<(i64, i64)> = ids.into_iter().zip(integers(values)?).collect();
        ensure!(entries.iter().all(|entry| entry.1 >= 0), "the values cannot be negative");
        let (weights, one) = (&operands[operands.len() - 2], &operands[operands.len() - 1]);
        let weights = match weights.layout().is_empty() {
            true => placed(&[len], weights, Some(one), &mut empty())?,
            false => {
                ensure!(weights.shape() == values.shape(), "the weights {weights:?} do not suit {values:?}");
                flat(weights)
            }
        };
        Ok(Counted { rows, entries, weights })
    }
}

/// The operands for [`Form::read`].
fn with_one<'a>(args: &Args<'a>) -> Vec<Val<'a>> {
    let mut all = args.all();
    all.push(args.trace.number(1.0, all[all.len() - 1].dtype()));
    all
}

/// The sums of `weights` in `count` bins, or whether each bin has any.
fn totals<'a>(weights: Val<'a>, bins: Val<'a>, count: Val<'a>, is_binary: bool) -> Val<'a> {
    if !is_binary {
        return by_groups(weights, Sum, bins, count);
    }
    let column = |value, len| {
        let trace = bins.trace;
        trace.number(value, weights.dtype()).broadcast(trace.vector(&[len, trace.int(1)]))
    };
    column(0.0, count).scatter_rows(bins, column(1.0, bins.size()), None).squeeze(&[1])
}

/// `(tensor..., size, weights)`: so many bins for each row. Larger values are left out.
fn bincount(form: Form, is_binary: bool) -> Rule {
    let first = form.operands();
    let rule = Rule::new(first + 2..=first + 2, move |args| {
        let outer = sized(DType::I64, &[Dim::from(form.rank(args)? - 1)]);
        let results = [some(args[first + 1].dtype()), some(DType::I64), outer];
        let found = computed(args.trace, &with_one(args), &results, move |operands, _| {
            let (counted, size) = (form.read(operands)?, size(&operands[first], "the size")?);
            dense_shape(&[counted.rows.unwrap_or(1), size])?;
            let kept = counted.entries.iter().enumerate().filter(|(_, entry)| entry.1 < size);
            let (kept, bins): (Vec<_>, Vec<_>) =
                kept.map(|(at, (row, value))| (at, row * size + value)).unzip();
            Ok(Tensors::from_iter([
                picked(&counted.weights, &kept)?,
                vector(&bins)?,
                vector(counted.rows.as_slice())?,
            ]))
        });
        let shape = args.trace.concat(&[found[2], args[first].index().flat()], 0);
        Ok(totals(found[0], found[1], shape.product(), is_binary).reshape(shape))
    });
    rule.like(first + 1)
}

/// The indices of the counts that are not zero, the weights, the dense shape, and the count that each weight is for.
fn distinct(counted: Counted, least: i64, most: i64) -> Result<Tensors> {
    let Counted { rows, entries, weights } = counted;
    let mut order: Vec<usize> = (0..entries.len()).filter(|&at| most < 0 || entries[at].1 < most).collect();
    order.sort_by_key(|&at| entries[at]);
    let (mut indices, mut ids, mut count, mut largest) = (Vec::new(), Vec::new(), 0, 0);
    for group in order.chunk_by(|&a, &b| entries[a] == entries[b]) {
        let (row, value) = entries[group[0]];
        indices.extend(rows.map(|_| row).into_iter().chain([value]));
        ids.resize(ids.len() + group.len(), count as i64);
        (count, largest) = (count + 1, value.max(largest));
    }
    ensure!(largest < i64::MAX, "the value {largest} is too large");
    let shape =
        Vec::from_iter(rows.into_iter().chain([if most < 0 { least.max(largest + 1) } else { most }]));
    let indices = Tensor::from_slice(&[count, shape.len()], &indices)?;
    Ok(Tensors::from_iter([indices, picked(&weights, &order)?, vector(&shape)?, vector(&ids)?]))
}

/// `(tensor..., weights)`
fn sparse_counts(form: Form, site: &mut Use) -> Result<Rule> {
    let (least, most) = (site.attrs.or("minlength", -1)?, site.attrs.or("maxlength", -1)?);
    let (is_binary, last) = (site.attrs.required("binary_output")?, form.operands());
    site.attrs.optional::<DType>("output_type")?;
    let rule = Rule::many(last + 1..=last + 1, 3, move |args| {
        let results = [parts(args[last].dtype(), form.rank(args)?.into()), vec![some(DType::I64)]].concat();
        let found = computed(args.trace, &with_one(args), &results, move |operands, _| {
            distinct(form.read(operands)?, least, most)
        });
        Ok(vec![found[0], totals(found[1], found[3], found[0].dim(0), is_binary), found[2]])
    });
    Ok(rule.like(last).giving_at(0, DType::I64).giving(DType::I64))
}

/// `(values, range, bins)`. Values outside the range are in the first bin or the last.
fn histogram<'a>(args: &Args<'a>, dtype: DType) -> Val<'a> {
    let (trace, count) =
        (args.trace, args[2].index().of_rank(0, "the number of bins must be a scalar").only());
    let range =
        args[1].check(args[1].shape().same_sizes(trace.ints(&[2])), "the range must be a pair").flat();
    let [low, high] = [0, 1].map(|end| range.at(end).cast(DType::F64));
    let count =
        count.check(count.greater(0.0), "there must be a bin").check(low.less(high), "the range must ascend");
    let (values, bins) = (args[0].flat().cast(DType::F64), count.cast(DType::F64));
    let values = values.check(values.equal(values).all(), "the values cannot be NaN");
    let places =
        ((values.clamp(low, high) - low) / (high / bins - low / bins)).min(bins - 1.0).cast(DType::I64);
    by_groups(trace.number(1.0, dtype).broadcast(places.shape()), Sum, places, count)
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "SparseBincount" => bincount(Form::Sparse, site.attrs.or("binary_output", false)?),
        "RaggedBincount" => bincount(Form::Ragged, site.attrs.or("binary_output", false)?),
        "DenseCountSparseOutput" => sparse_counts(Form::Dense, site)?,
        "SparseCountSparseOutput" => sparse_counts(Form::Sparse, site)?,
        "RaggedCountSparseOutput" => sparse_counts(Form::Ragged, site)?,
        "HistogramFixedWidth" => {
            let dtype = site.attrs.or("dtype", DType::I32)?;
            Rule::new(3..=3, move |args| Ok(histogram(args, dtype))).giving(dtype)
        }
        _ => return Ok(None),
    }))
}
