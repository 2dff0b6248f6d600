//! Linear models.

use hilt_core::{DType, Result, Tensor, ensure};
use hilt_graph::{Rule, Val};

use super::scores::{Transform, best, labelled, opposites};
use super::{Site, floats, having, matrix, rows, tables, vector};

/// The products of each row of `x` with each row of `weights`.
pub fn products<'a>(x: Val<'a>, weights: &Tensor) -> Val<'a> {
    having(x, weights.shape()[1]).matmul(x.trace.constant(weights.clone()).transpose([1, 0]))
}

struct Linear {
    weights: Tensor,
    intercepts: Option<Tensor>,
}

impl Linear {
    fn new(site: &mut Site, count: usize, intercepts: &[f32]) -> Result<Linear> {
        let given = intercepts.len();
        ensure!(given == 0 || given == count, "expected {count} intercepts, but got {given}");
        let weights = matrix(&floats(site, "coefficients")?, count, "coefficients")?;
        Ok(Linear { weights, intercepts: (given > 0).then(|| vector(intercepts)).transpose()? })
    }

    fn scores<'a>(&self, x: Val<'a>) -> Result<Val<'a>> {
        let scores = products(rows(x)?, &self.weights);
        Ok(self.intercepts.clone().map_or(scores, |intercepts| scores + x.trace.constant(intercepts)))
    }
}

fn classifier(site: &mut Site) -> Result<Rule> {
    let labels = tables::labels(site, "classlabels_ints", "classlabels_strings")?;
    let (classes, dtype, intercepts) = (labels.shape()[0], labels.dtype(), floats(site, "intercepts")?);
    ensure!(classes > 1, "there must be at least two classes");
    let has_one_score = classes == 2 && intercepts.len() == 1;
    let model = Linear::new(site, if has_one_score { 1 } else { classes }, &intercepts)?;
    let transform = Transform::of(site)?;
    let transform = if has_one_score { transform.over_opposites()? } else { transform };
    // It only says how the model was trained.
    site.attrs.or("multi_class", false)?;
    let rule = Rule::many(1..=1, 2, move |args| {
        let scores = model.scores(args[0])?;
        let (class, scores) = match has_one_score {
            true => (scores.squeeze(&[1]).greater(0.0), opposites(scores, transform == Transform::Logistic)),
            false => (best(scores), scores),
        };
        Ok(vec![labelled(class.cast(DType::I64), &labels), transform.apply(scores)])
    });
    Ok(rule.giving_at(0, dtype).giving(DType::F32))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "LinearClassifier" => classifier(site)?,
        "LinearRegressor" => {
            let (targets, intercepts) = (site.attrs.or("targets", 1)?, floats(site, "intercepts")?);
            let (model, transform) =
                (Linear::new(site, targets, &intercepts)?, Transform::of(site)?.over(targets));
            Rule::new(1..=1, move |args| Ok(transform.apply(model.scores(args[0])?))).giving(DType::F32)
        }
        _ => return Ok(None),
    }))
}
