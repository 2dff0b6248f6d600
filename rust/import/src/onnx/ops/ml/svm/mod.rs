//! Support vector machines, as libsvm has them. One without support vectors is a linear model.

mod coupling;
mod kernel;

use hilt_core::prim::Reduction;
use hilt_core::{DType, Result, Tensor, ensure, error};
use hilt_graph::{Rule, Val};
use kernel::Kernel;

use super::linear::products;
use super::scores::{Transform, best, labelled, opposites};
use super::{Site, floats, for_each_row, matrix, rows, tables, vector};

/// The first entry of the attribute `rho`, which is all that a model of one score reads.
fn intercept(site: &mut Site) -> Result<f64> {
    floats(site, "rho")?.first().map(|&rho| rho.into()).ok_or_else(|| error!(InvalidArgument, "rho is empty"))
}

fn regressor(site: &mut Site) -> Result<Rule> {
    let count = site.attrs.or("n_supports", 0)?;
    let (kernel, coefficients) = (Kernel::of(site, count)?, floats(site, "coefficients")?);
    ensure!(
        count == 0 || count == coefficients.len(),
        "each of the {count} support vectors needs a coefficient"
    );
    let (coefficients, rho) = (matrix(&coefficients, 1, "coefficients")?, intercept(site)?);
    let is_one_class = site.attrs.or("one_class", false)?;
    ensure!(Transform::of(site)?.over(1) == Transform::None, Unimplemented, "PROBIT is not supported");
    let rule = Rule::new(1..=1, move |args| {
        let x = rows(args[0])?;
        let score = products(kernel.as_ref().map_or(x, |kernel| kernel.apply(x)), &coefficients) + rho;
        Ok(if is_one_class {
            score.greater(0.0).select(x.trace.number(1.0, DType::F32), -1.0)
        } else {
            score
        })
    });
    Ok(rule.giving(DType::F32))
}

fn linear_classifier(site: &mut Site, labels: Tensor, has_probabilities: bool) -> Result<Rule> {
    let (classes, coefficients) = (labels.shape()[0], floats(site, "coefficients")?);
    let (weights, rho) = (matrix(&coefficients, classes, "coefficients")?, intercept(site)?);
    let (transform, is_positive) =
        (Transform::of(site)?.over(classes), coefficients.iter().all(|&x| x >= 0.0));
    Ok(Rule::many(1..=1, 2, move |args| {
        let scores = products(rows(args[0])?, &weights) + rho;
        let mut class = best(scores);
        if classes == 2 && !has_probabilities {
            let largest = scores.reduce(Reduction::Max, &[1]);
            let is_second = if is_positive { largest.greater_equal(0.5) } else { largest.greater(0.0) };
            class = is_second.select(args.trace.int(1), class);
        }
        Ok(vec![labelled(class, &labels), transform.apply(scores)])
    }))
}

/// A contest between each two classes. A class's rivals are all the others, in order.
struct Contests {
    kernel: Kernel,
    /// How many of the vectors are each class's.
    counts: Vec<usize>,
    /// For each vector, a column with its weight against each rival.
    coefficients: Tensor,
    rho: Tensor,
    /// For each contest, the places of its first and of its second class among all classes' rivals.
    places: [Vec<i64>; 2],
}

impl Contests {
    fn new(site: &mut Site, kernel: Kernel, counts: Vec<usize>) -> Result<Contests> {
        let (classes, total, rho) = (counts.len(), counts.iter().sum::<usize>(), floats(site, "rho")?);
        let coefficients = matrix(&floats(site, "coefficients")?, classes - 1, "coefficients")?;
        ensure!(coefficients.shape()[1] == total, "each support vector needs {} coefficients", classes - 1);
        ensure!(rho.len() == classes * (classes - 1) / 2, "rho must have a value for each two classes");
        let place = |class: usize, rival: usize| (class * (classes - 1) + rival) as i64;
        let places = coupling::pairs(classes).map(|(a, b)| (place(a, b - 1), place(b, a))).unzip();
        Ok(Contests { kernel, counts, coefficients, rho: vector(&rho)?, places: <[_; 2]>::from(places) })
    }

    /// The score of each, which is positive if its first class wins.
    fn scores<'a>(&self, x: Val<'a>) -> Val<'a> {
        let (trace, kernels, mut end) = (x.trace, self.kernel.apply(x), 0);
        let coefficients = trace.constant(self.coefficients.clone());
        let share = |&count: &usize| {
            let [start, stop] = [end, end + count].map(|at| trace.int(at as i64));
            end += count;
            kernels.slice(1, start, stop, 1).matmul(coefficients.slice(1, start, stop, 1).transpose([1, 0]))
        };
        let shares = trace.concat(&Vec::from_iter(self.counts.iter().map(share)), 1);
        let [first, second] =
            self.places.each_ref().map(|places| shares.gather(trace.ints(places), 1, 0, false));
        first + second + trace.constant(self.rho.clone())
    }

    /// The first class that wins the most.
    fn winner<'a>(&self, scores: Val<'a>) -> Val<'a> {
        let (trace, classes, wins) =
            (scores.trace, self.counts.len() as i64, scores.greater(0.0).cast(DType::F32));
        let mut sources = vec![0; 2 * self.places[0].len()];
        self.places.iter().flatten().zip(0..).for_each(|(&place, source)| sources[place as usize] = source);
        let sources = trace.ints(&sources).reshape(trace.ints(&[classes, classes - 1]));
        let votes = trace.concat(&[wins, -wins + 1.0], 1).gather(sources, 1, 0, false);
        votes.reduce(Reduction::Sum, &[2]).reduce(Reduction::ArgMax, &[1])
    }
}

fn classifier(site: &mut Site, labels: Tensor) -> Result<Rule> {
    let classes = labels.shape()[0];
    let (slopes, offsets) = (vector(&floats(site, "prob_a")?)?, vector(&floats(site, "prob_b")?)?);
    let (counts, has_probabilities) =
        (site.attrs.or("vectors_per_class", Vec::new())?, slopes.shape() != [0]);
    ensure!(slopes.shape() == offsets.shape(), "prob_a and prob_b must have as many values");
    let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
    let Some(kernel) = Kernel::of(site, total)? else {
        return linear_classifier(site, labels, has_probabilities);
    };
    ensure!(
        classes > 1 && counts.len() == classes,
        "vectors_per_class must be for two or more labelled classes"
    );
    let (contests, given) = (Contests::new(site, kernel, counts)?, Transform::of(site)?);
    ensure!(
        !has_probabilities || slopes.shape() == contests.rho.shape(),
        "prob_a must have as many values as rho"
    );
    let transform = if classes == 2 && !has_probabilities { given.over_opposites()? } else { given };
    Ok(Rule::many(1..=1, 2, move |args| {
        let (trace, raw) = (args.trace, contests.scores(rows(args[0])?));
        let scores = if has_probabilities {
            let chances =
                (-(raw * trace.constant(slopes.clone()) + trace.constant(offsets.clone()))).sigmoid();
            let fact = for_each_row(raw, DType::F32, &[classes]);
            Val::hosted(&[chances.clamp(1e-7, 1.0 - 1e-7)], fact, move |call| coupling::couple(call, classes))
        } else if classes == 2 {
            opposites(raw, matches!(given, Transform::None | Transform::Logistic))
        } else {
            raw
        };
        Ok(vec![labelled(contests.winner(raw), &labels), transform.apply(scores)])
    }))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "SVMRegressor" => regressor(site)?,
        "SVMClassifier" => {
            let labels = tables::labels(site, "classlabels_ints", "classlabels_strings")?;
            let dtype = labels.dtype();
            classifier(site, labels)?.giving_at(0, dtype).giving(DType::F32)
        }
        _ => return Ok(None),
    }))
}
