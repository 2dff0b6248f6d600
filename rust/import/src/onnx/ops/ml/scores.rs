//! What models do with their raw scores: transforms, and the choice of a class.

use std::f64::consts::{PI, SQRT_2};

use hilt_core::prim::Reduction;
use hilt_core::{Result, Tensor, ensure};
use hilt_graph::Val;

use super::Site;

/// The attribute `post_transform`.
#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    None,
    Softmax,
    Logistic,
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// In the order of onnxruntime's numbers. The specification has 1 and 2 the other way round.
    pub const NAMED: [(&str, Transform); 5] = [
        ("NONE", Transform::None),
        ("LOGISTIC", Transform::Logistic),
        ("SOFTMAX", Transform::Softmax),
        ("SOFTMAX_ZERO", Transform::SoftmaxZero),
        ("PROBIT", Transform::Probit),
    ];

    pub fn of(site: &mut Site) -> Result<Transform> {
        site.choice("post_transform", &Transform::NAMED)
    }

    /// What is left of it for rows of `count` scores. Only the probit applies to a single one.
    pub fn over(self, count: usize) -> Transform {
        if count > 1 || self == Transform::Probit { self } else { Transform::None }
    }

    /// What is left of it for two classes whose scores are made from one.
    pub fn over_opposites(self) -> Result<Transform> {
        ensure!(
            self != Transform::Probit,
            Unimplemented,
            "PROBIT of one score for two classes is not supported"
        );
        Ok(if self == Transform::Logistic { self } else { Transform::None })
    }

    /// Transforms each row of a matrix.
    pub fn apply(self, scores: Val) -> Val {
        match self {
            Transform::None => scores,
            Transform::Softmax => scores.softmax(1, false),
            Transform::Logistic => scores.sigmoid(),
            Transform::SoftmaxZero => {
                let (largest, counts) =
                    (scores.reduce_keeping(Reduction::Max, &[1]), scores.abs().greater(1e-7));
                let powers = counts.select((scores - largest).exp(), 0.0);
                counts.select(powers, scores * (-largest).exp()) / powers.reduce_keeping(Reduction::Sum, &[1])
            }
            Transform::Probit => inverse_erf(scores * 2.0 - 1.0) * SQRT_2,
        }
    }
}

/// Winitzki's approximation, as in onnxruntime. It is good to 0.2%.
fn inverse_erf(x: Val) -> Val {
    const A: f64 = 0.147;
    let log = ((-x + 1.0) * (x + 1.0)).log();
    let middle = log * 0.5 + 2.0 / (PI * A);
    ((middle * middle - log * (1.0 / A)).sqrt() - middle).sqrt() * x.sign()
}

/// The scores of two classes from a column for the second: the first's is its negation, or else what it lacks
/// of 1.
pub fn opposites(score: Val, is_signed: bool) -> Val {
    score.trace.concat(&[if is_signed { -score } else { -score + 1.0 }, score], 1)
}

/// The first position of each row's largest score. No NaN wins, unless it comes first.
pub fn best(scores: Val) -> Val {
    let infinity = scores.trace.number(f64::INFINITY, scores.dtype());
    let instead = scores.dim(1).iota().equal(0.0).select(infinity, -infinity);
    scores.equal(scores).select(scores, instead).reduce(Reduction::ArgMax, &[1])
}

/// The `labels` at these positions.
pub fn labelled<'a>(classes: Val<'a>, labels: &Tensor) -> Val<'a> {
    classes.trace.constant(labels.clone()).gather(classes, 0, 0, false)
}
