//! Tree ensembles. `described` reads one, `nodes` lays it out, `forest` gathers its votes, and `verdict` makes
//! scores and classes of them. All that is on the host; only the last transform is in primitives.

mod described;
mod forest;
mod nodes;
mod verdict;

use std::sync::Arc;

use described::{Reader, Trees};
use forest::{Aggregate, Forest};
use hilt_core::{DType, Result, Tensor, Tensors, ensure, error};
use hilt_graph::Rule;
use hilt_graph::effect::Hosted;
use nodes::Real;
use verdict::Verdict;

use super::super::unsupported;
use super::scores::Transform;
use super::{Site, for_each_row, numbers, tables};

/// Nothing else in a file bounds the number of targets.
const MAX_TARGETS: usize = 1 << 24;

/// The scores, and for a classifier then the labels.
fn predict<T: Real>(call: &Hosted, forest: &Forest<T>, verdict: &Verdict) -> Result<Tensors> {
    let x = (call.read)(&call.operands[0])?;
    let (rows, features) = match *x.shape() {
        [features] => (1, features),
        [rows, features] => (rows, features),
        _ => return Err(error!(InvalidArgument, "the input must be a vector or a matrix, not {x:?}")),
    };
    let needed = forest.nodes.features;
    ensure!(features >= needed, "the trees read {needed} features, but the input has {features}");
    let mut classes = Vec::new();
    let scores = Tensor::build_as(&[rows, forest.targets], |scores: &mut [T]| {
        forest.score(x.as_slice()?, scores, call.threads, call.cancel)?;
        classes.reserve_exact(rows);
        scores
            .chunks_exact_mut(forest.targets)
            .try_for_each(|row| verdict.finish(forest, row).map(|class| classes.push(class)))
    });
    let labels = |labels| tables::pick(labels, &classes, &[rows]);
    [Ok(scores?)].into_iter().chain(verdict.labels.as_ref().map(labels)).collect()
}

struct Ensemble {
    trees: Trees,
    targets: usize,
    aggregate: Aggregate,
    verdict: Verdict,
    /// The dtype of the scores, unless that is the input's.
    dtype: Option<DType>,
}

impl Ensemble {
    fn computed_in<T: Real>(self) -> Result<Rule> {
        let Ensemble { trees, targets, aggregate, verdict, dtype } = self;
        let (labels, transform) = (verdict.labels.as_ref().map(Tensor::dtype), verdict.transform);
        let model = Arc::new((Forest::<T>::new(trees, targets, aggregate)?, verdict));
        Ok(Rule::many(1..=1, 1 + usize::from(labels.is_some()), move |args| {
            let (x, model) = (numbers(args[0]).cast(T::DTYPE), model.clone());
            let mut facts = vec![for_each_row(x, T::DTYPE, &[targets])];
            facts.extend(labels.map(|dtype| for_each_row(x, dtype, &[])));
            let mut results = args.trace.on_host(&[x], &facts, move |call| predict(call, &model.0, &model.1));
            results[0] = transform.apply(results[0]).cast(dtype.unwrap_or(args[0].dtype()));
            results.reverse();
            Ok(results)
        }))
    }
}

fn targets(site: &mut Site) -> Result<usize> {
    let targets = site.attrs.required("n_targets")?;
    ensure!((1..=MAX_TARGETS).contains(&targets), "n_targets must be from 1 to {MAX_TARGETS}");
    Ok(targets)
}

/// The one of `choices` that attribute `name` gives by its number.
fn numbered<T: Copy>(site: &mut Site, name: &str, choices: &[(&str, T)], default: usize) -> Result<T> {
    let number = site.attrs.or(name, default)?;
    choices.get(number).map(|(_, choice)| *choice).ok_or_else(|| unsupported(name, number))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    let mut reader = Reader { has_doubles: site.dtype(0) == Some(DType::F64), site };
    let ensemble = match op_type {
        "TreeEnsembleClassifier" => {
            let labels = tables::labels(reader.site, "classlabels_int64s", "classlabels_strings")?;
            let (targets, transform) = (labels.shape()[0], Transform::of(reader.site)?);
            let trees = reader.by_ids("class", targets)?;
            let verdict =
                Verdict::of_classifier(labels, &trees.votes, reader.reals("base_values")?, transform)?;
            Ensemble { trees, targets, aggregate: Aggregate::Sum, verdict, dtype: Some(DType::F32) }
        }
        "TreeEnsembleRegressor" => {
            let [average, sum, min, max] = Aggregate::NAMED;
            let aggregate = reader.site.choice("aggregate_function", &[sum, average, min, max])?;
            let (targets, transform) = (targets(reader.site)?, Transform::of(reader.site)?);
            let verdict = Verdict::of_regressor(targets, reader.reals("base_values")?, transform)?;
            Ensemble {
                trees: reader.by_ids("target", targets)?,
                targets,
                aggregate,
                verdict,
                dtype: Some(DType::F32),
            }
        }
        "TreeEnsemble" if reader.site.opset >= 5 => {
            let aggregate = numbered(reader.site, "aggregate_function", &Aggregate::NAMED, 1)?;
            let transform = numbered(reader.site, "post_transform", &Transform::NAMED, 0)?;
            let targets = targets(reader.site)?;
            let verdict = Verdict::of_regressor(targets, Vec::new(), transform)?;
            Ensemble { trees: reader.by_positions(targets)?, targets, aggregate, verdict, dtype: None }
        }
        _ => return Ok(None),
    };
    if reader.has_doubles { ensemble.computed_in::<f64>() } else { ensemble.computed_in::<f32>() }.map(Some)
}
