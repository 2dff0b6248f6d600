//! The probability of each class from the chances in each contest of two, by the second method of Wu, Lin and
//! Weng. It stops when libsvm does, well before it has converged, so that decides the results.

use hilt_core::{Cancel, Result, Tensor};
use hilt_graph::effect::Hosted;

const MOST_SWEEPS: usize = 100;

/// Each two of the classes, in the order of their contests.
pub fn pairs(classes: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..classes).flat_map(move |first| (first + 1..classes).map(move |second| (first, second)))
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Minimises the quadratic `form` over `shares` that add up to 1, a class at a time.
fn minimise(form: &[f32], shares: &mut [f32], slopes: &mut [f32], cancel: &Cancel) -> Result<()> {
    let classes = shares.len();
    for _ in 0..MOST_SWEEPS {
        cancel.check_flags()?;
        slopes.iter_mut().zip(form.chunks(classes)).for_each(|(slope, row)| *slope = dot(row, shares));
        let mut value = dot(shares, slopes);
        if !slopes.iter().any(|slope| (slope - value).abs() >= 0.005 / classes as f32) {
            break;
        }
        for (class, row) in form.chunks(classes).enumerate() {
            let step = (value - slopes[class]) / row[class];
            let total = 1.0 + step;
            shares[class] += step;
            value = (value + step * (step * row[class] + 2.0 * slopes[class])) / total / total;
            slopes.iter_mut().zip(row).for_each(|(slope, entry)| *slope = (*slope + step * entry) / total);
            shares.iter_mut().for_each(|share| *share /= total);
        }
    }
    Ok(())
}

/// The operand has a row for each sample, with the chance of each contest's first class.
pub fn couple(call: &Hosted, classes: usize) -> Result<Tensor> {
    let chances = (call.read)(&call.operands[0])?;
    let (rows, contests) = (chances.shape()[0], chances.shape()[1]);
    let mut all = vec![1.0 / classes as f32; rows * classes];
    let (mut form, mut slopes) = (vec![0.0; classes * classes], vec![0.0; classes]);
    for (chances, shares) in chances.as_slice::<f32>()?.chunks(contests).zip(all.chunks_mut(classes)) {
        call.cancel.check()?;
        form.fill(0.0);
        for ((first, second), &won) in pairs(classes).zip(chances) {
            let lost = 1.0 - won;
            form[first * classes + first] += lost * lost;
            form[second * classes + second] += won * won;
            form[first * classes + second] = -won * lost;
            form[second * classes + first] = -won * lost;
        }
        minimise(&form, shares, &mut slopes, call.cancel)?;
    }
    Tensor::from_slice(&[rows, classes], &all)
}
