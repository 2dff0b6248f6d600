//! Einstein summation, as transposes and matrix products from left to right.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Result, ensure, error};

use crate::Val;

/// A letter, or a negative number for an axis of the ellipsis, counted from its end.
type Label = i32;

/// A value with a label on each axis.
struct Term<'a>(Val<'a>, Vec<Label>);

fn parse(text: &str, ellipsis: impl FnOnce(usize) -> Result<usize>) -> Result<Vec<Label>> {
    let letters = |text: &str| {
        ensure!(text.bytes().all(|byte| byte.is_ascii_alphabetic()), "{text:?} is not a list of letters");
        Ok::<_, hilt_core::Error>(text.bytes().map(Label::from).collect::<Vec<_>>())
    };
    let Some((before, after)) = text.split_once("...") else { return letters(text) };
    let hidden = ellipsis(before.len() + after.len())? as Label;
    Ok([letters(before)?, (-hidden..0).collect(), letters(after)?].concat())
}

impl<'a> Term<'a> {
    fn axis(&self, label: Label) -> usize {
        self.1.iter().position(|&own| own == label).unwrap_or_default()
    }

    fn arranged(&self, labels: &[Label]) -> Val<'a> {
        self.0.transpose(labels.iter().map(|&label| self.axis(label)))
    }

    fn sizes(&self, labels: &[Label]) -> Val<'a> {
        self.0
            .trace
            .vector(&labels.iter().map(|&label| self.0.dim(self.axis(label) as i64)).collect::<Vec<_>>())
    }

    /// Takes the diagonal of each pair of axes with one label.
    fn diagonals(self) -> Self {
        let Term(x, labels) = &self;
        let Some(second) = (0..labels.len()).find(|&axis| self.axis(labels[axis]) < axis) else {
            return self;
        };
        let first = self.axis(labels[second]);
        let others: Vec<usize> = (0..labels.len()).filter(|&axis| axis != first && axis != second).collect();
        let size = x.dim(first as i64);
        let square = x.check(size.equal(x.dim(second as i64)), "axes with one label must have one size");
        let square = square.transpose(others.iter().copied().chain([first, second]));
        let flat =
            square.reshape(x.trace.concat(&[square.shape().part(0, -2), (size * size).unsqueeze(&[0])], 0));
        let diagonal = flat.gather(size.iota() * (size + 1.0), others.len(), 0, false);
        Term(diagonal, others.iter().chain([&first]).map(|&axis| labels[axis]).collect()).diagonals()
    }

    /// Sums over every label that is not `kept`.
    fn keep(self, kept: impl Fn(&Label) -> bool) -> Self {
        let axes: Vec<usize> = (0..self.1.len()).filter(|&axis| !kept(&self.1[axis])).collect();
        let value = if axes.is_empty() { self.0 } else { self.0.reduce(Reduction::Sum, &axes) };
        Term(value, self.1.into_iter().filter(kept).collect())
    }

    /// The product with `right`, summed over the shared labels that are not needed `later`.
    fn contract(self, right: Term<'a>, later: &[Label]) -> Self {
        let trace = self.0.trace;
        let left = self.keep(|label| later.contains(label) || right.1.contains(label));
        let right = right.keep(|label| later.contains(label) || left.1.contains(label));
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            left.1.iter().partition(|label| right.1.contains(label));
        let (batch, summed): (Vec<Label>, Vec<Label>) =
            shared.iter().partition(|label| later.contains(label));
        let columns: Vec<Label> = right.1.iter().copied().filter(|label| !shared.contains(label)).collect();
        let matrices = |term: &Term<'a>, rows: &[Label], columns: &[Label]| {
            let matrix = trace.vector(&[term.sizes(rows).product(), term.sizes(columns).product()]);
            term.arranged(&[&batch, rows, columns].concat())
                .reshape(trace.concat(&[term.sizes(&batch), matrix], 0))
        };
        let named: Vec<Label> =
            shared.iter().copied().filter(|label| *label > 0 || summed.contains(label)).collect();
        let agree = left.sizes(&named).equal(right.sizes(&named)).all();
        let a = matrices(&left, &rows, &summed).check(agree, "axes with one label must have one size");
        let product = a.matmul(matrices(&right, &summed, &columns));
        let sizes = trace.concat(&[product.shape().part(0, -2), left.sizes(&rows), right.sizes(&columns)], 0);
        Term(product.reshape(sizes), [batch, rows, columns].concat())
    }
}

/// The sum that `equation` describes, over at least one operand.
pub fn einsum<'a>(equation: &str, operands: &[Val<'a>]) -> Result<Val<'a>> {
    let equation = equation.replace(' ', "");
    let (inputs, output) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let count = inputs.split(',').count();
    ensure!(count == operands.len(), "{equation:?} has {count} operands, but {} were given", operands.len());
    let mut terms = Vec::new();
    for (text, &operand) in inputs.split(',').zip(operands) {
        let rank = operand.rank()?;
        let labels = parse(text, |named| Ok(rank.saturating_sub(named)))?;
        ensure!(labels.len() == rank, "{text:?} does not match {}", operand.fact());
        terms.push(Term(operand.typed("numbers", DType::is_number), labels));
    }

    let mut all: Vec<Label> = terms.iter().flat_map(|term| term.1.clone()).collect();
    all.sort_unstable();
    let hidden = all.first().map_or(0, |&least| (-least).max(0));
    let output = match output {
        Some(text) => parse(text, |_| Ok(hidden as usize))?,
        None => (-hidden..0)
            .chain(all.chunk_by(|a, b| a == b).filter(|run| run.len() == 1 && run[0] > 0).map(|run| run[0]))
            .collect(),
    };
    let is_sound = output.iter().all(|label| all.contains(label));
    ensure!(is_sound, "the result of {equation:?} has a label that no operand has");
    ensure!(hidden == 0 || output.contains(&-1), "the result of {equation:?} needs an ellipsis");

    let mut terms: Vec<Term> = terms.into_iter().rev().map(Term::diagonals).collect();
    let mut result = terms.pop().ok_or_else(|| error!(InvalidArgument, "there are no operands"))?;
    while let Some(next) = terms.pop() {
        let later: Vec<Label> = terms.iter().flat_map(|term| &term.1).chain(&output).copied().collect();
        result = result.contract(next, &later);
    }
    // A label that the result repeats stands for a diagonal, with zeros around it.
    let first = |at: usize| output.iter().position(|&own| own == output[at]).unwrap_or(at);
    let (distinct, repeats): (Vec<usize>, Vec<usize>) = (0..output.len()).partition(|&at| first(at) == at);
    let result = result
        .keep(|label| output.contains(label))
        .arranged(&Vec::from_iter(distinct.iter().map(|&at| output[at])));
    let spread = if repeats.is_empty() { result } else { result.unsqueeze(&repeats) };
    Ok(repeats.into_iter().fold(spread, |x, at| {
        let [a, b] =
            [first(at), at].map(|axis| spread.dim(first(at) as i64).iota().along(axis, output.len()));
        a.equal(b).select(x, 0.0)
    }))
}
