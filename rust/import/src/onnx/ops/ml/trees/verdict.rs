//! From the votes for a row to its scores and its class, as onnxruntime has it.

use hilt_core::{DType, Result, Tensor, ensure, error};

use super::super::scores::Transform;
use super::described::Vote;
use super::forest::Forest;
use super::nodes::Real;

/// How a classifier with one or two classes chooses.
#[derive(Clone, Copy)]
pub struct Binary {
    /// The second class wins above this score.
    threshold: f64,
    /// Whether the opposite of a lone score is its negation, rather than what it lacks of 1.
    is_signed: bool,
    /// Whether onnxruntime would transform the scores that are made from a lone one as it does the others.
    allows_lone: bool,
}

/// What is made of an ensemble's votes.
pub struct Verdict {
    /// What is added to each target's score. A classifier of two classes may have just one.
    pub base: Vec<f64>,
    /// The label of each class, for a classifier.
    pub labels: Option<Tensor>,
    binary: Option<Binary>,
    /// What is left to do with the scores.
    pub transform: Transform,
}

impl Verdict {
    pub fn of_regressor(targets: usize, base: Vec<f64>, transform: Transform) -> Result<Verdict> {
        ensure!(base.is_empty() || base.len() == targets, "base_values must have none or {targets} entries");
        Ok(Verdict { base, labels: None, binary: None, transform: transform.over(targets) })
    }

    pub fn of_classifier(
        labels: Tensor,
        votes: &[Vote],
        base: Vec<f64>,
        given: Transform,
    ) -> Result<Verdict> {
        let classes = labels.shape()[0];
        if classes > 2 {
            return Ok(Verdict { labels: Some(labels), ..Verdict::of_regressor(classes, base, given)? });
        }
        ensure!(base.len() <= classes, "base_values must have at most {classes} entries");
        let [for_first, for_second] = [0, 1].map(|class| votes.iter().any(|vote| vote.target == class));
        let is_one_sided = classes == 2 && for_first != for_second;
        let are_chances = is_one_sided && votes.iter().all(|vote| vote.weight >= 0.0);
        let is_always_lone = classes == 2 && !for_second && base.len() < 2;
        let transform = if is_always_lone { given.over_opposites()? } else { given.over(classes) };
        let binary = Binary {
            threshold: if are_chances { 0.5 } else { 0.0 },
            is_signed: !are_chances || transform == Transform::Logistic,
            allows_lone: matches!(transform, Transform::None | Transform::Logistic),
        };
        // Unless all votes are for one of two classes, integer labels give way to 0 and 1.
        let is_numbered = !is_one_sided && labels.dtype() == DType::I64;
        ensure!(
            classes == 2 || is_numbered,
            Unimplemented,
            "a single class with a string label is not supported"
        );
        let labels = if is_numbered { Tensor::from_slice(&[2], &[0i64, 1])? } else { labels };
        Ok(Verdict { base, labels: Some(labels), binary: Some(binary), transform })
    }

    /// Turns a row's combined votes into its scores, and gives its class, or 0 for a regressor.
    #[inline]
    pub fn finish<T: Real>(&self, forest: &Forest<T>, row: &mut [T]) -> Result<usize> {
        let (zero, base) = (T::of(0.0), |target: usize| self.base.get(target).map(|&base| T::of(base)));
        match (self.binary, row) {
            (_, [score]) => {
                *score = forest.voted(*score).unwrap_or(zero) + base(0).unwrap_or(zero);
                Ok(usize::from(*score > zero))
            }
            (Some(binary), [first, second]) => {
                let (own, other) = (forest.voted(*first), forest.voted(*second));
                let based = |target: usize| own.unwrap_or(zero) + base(target).unwrap_or(zero);
                let kept = |score: T| own.map_or(zero, |_| score);
                let (deciding, scores) = match (other, self.base.len()) {
                    (Some(_), 2) => (based(1), [kept(-based(1)), based(1)]),
                    (Some(other), _) => (other, [kept(based(0)), other]),
                    (None, 2) => (kept(based(0)), [kept(based(0)), zero]),
                    (None, _) => {
                        ensure!(binary.allows_lone, Unimplemented, "a row has no vote for the second class");
                        let lone = kept(based(0));
                        (lone, [if binary.is_signed { -lone } else { T::of(1.0) + -lone }, lone])
                    }
                };
                [*first, *second] = scores;
                Ok(usize::from(deciding > T::of(binary.threshold)))
            }
            (_, row) => {
                let mut best: Option<(usize, T)> = None;
                for (target, score) in row.iter_mut().enumerate() {
                    let found = match (forest.voted(*score), base(target)) {
                        (Some(voted), base) => Some(voted + base.unwrap_or(zero)),
                        (None, base) => base.filter(|_| self.labels.is_some()),
                    };
                    *score = found.unwrap_or(zero);
                    if found.is_some() && best.is_none_or(|(_, largest)| *score > largest) {
                        best = Some((target, *score));
                    }
                }
                let class = best.map(|(class, _)| class).or(self.labels.is_none().then_some(0));
                class.ok_or_else(|| error!(InvalidArgument, "a row has no vote for any class"))
            }
        }
    }
}
