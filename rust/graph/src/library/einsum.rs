//! Einstein summation, as transposes and matrix products of two operands at a time.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Result, ensure, error};

use crate::Val;

/// A letter, or a negative number for an axis of the ellipsis, counted from its end.
type Label = i32;

/// The multiply-adds that take as long as writing one element.
const PER_ELEMENT: f64 = 16.0;
/// The operands among which a pair is chosen. The work of choosing grows with the square of this.
const CANDIDATES: usize = 12;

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
        self.1.iter().position(|&known| known == label).unwrap_or_default()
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

    /// With each of `labels` that has size 1 repeated to the size that it has in `other`.
    fn stretched(self, other: &Term<'a>, labels: &[Label]) -> Self {
        let size = |(axis, label): (usize, &Label)| {
            let size = self.0.dim(axis as i64);
            let may_be_one = size.constant().is_none() || size.is_literally(1.0);
            let theirs = || size.equal(1.0).select(other.0.dim(other.axis(*label) as i64), size);
            if may_be_one && labels.contains(label) { theirs() } else { size }
        };
        let sizes: Vec<Val> = self.1.iter().enumerate().map(size).collect();
        Term(self.0.broadcast(self.0.trace.vector(&sizes)), self.1)
    }

    /// What contracting with `other` takes in time, less the elements that it does away with.
    fn cost(&self, other: &Term<'a>, later: &[Label]) -> Val<'a> {
        let one = self.0.trace.number(1.0, DType::F64);
        let size = |term: &Term<'a>, label: Label| match term.1.contains(&label) {
            true => term.0.dim(term.axis(label) as i64).cast(DType::F64),
            false => one,
        };
        let (mut work, mut result, mut operands) = (one, one, [one; 2]);
        for &label in self.1.iter().chain(other.1.iter().filter(|label| !self.1.contains(label))) {
            let sizes = [size(self, label), size(other, label)];
            operands = [0, 1].map(|side| operands[side] * sizes[side]);
            work = work * sizes[0].max(sizes[1]);
            result = if later.contains(&label) { result * sizes[0].max(sizes[1]) } else { result };
        }
        work / PER_ELEMENT + result - operands[0] - operands[1]
    }

    /// The product with `right`, summed over the shared labels that are not needed `later`.
    fn contract(self, right: Term<'a>, later: &[Label], stretches: bool) -> Self {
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
        let left = if stretches { left.stretched(&right, &summed) } else { left };
        let right = if stretches { right.stretched(&left, &summed) } else { right };
        let named: Vec<Label> = shared
            .iter()
            .copied()
            .filter(|label| *label > 0 && !stretches || summed.contains(label))
            .collect();
        let agree = left.sizes(&named).equal(right.sizes(&named)).all();
        let a = matrices(&left, &rows, &summed).check(agree, "axes with one label must have one size");
        let product = a.matmul(matrices(&right, &summed, &columns));
        let sizes = trace.concat(&[product.shape().part(0, -2), left.sizes(&rows), right.sizes(&columns)], 0);
        Term(product.reshape(sizes), [batch, rows, columns].concat())
    }
}

/// The labels that are still needed once the terms of `pair` are contracted.
fn needed(terms: &[Term], pair: [usize; 2], output: &[Label]) -> Vec<Label> {
    let others = terms.iter().enumerate().filter(|(index, _)| !pair.contains(index));
    others.flat_map(|(_, term)| &term.1).chain(output).copied().collect()
}

/// The two terms that are cheapest to contract. A plan holds for all the sizes that make the same choice.
fn cheapest(terms: &[Term], output: &[Label]) -> Result<[usize; 2]> {
    let pairs: Vec<[usize; 2]> = (1..terms.len().min(CANDIDATES))
        .flat_map(|right| (0..right).map(move |left| [left, right]))
        .collect();
    let trace = terms[0].0.trace;
    if pairs.len() == 1 || trace.is_inferring() {
        return Ok(pairs[0]);
    }
    let cost = |&pair: &[usize; 2]| terms[pair[0]].cost(&terms[pair[1]], &needed(terms, pair, output));
    let costs = (0..).zip(&pairs).map(|(number, pair)| (trace.int(number), cost(pair)));
    let best = costs.reduce(|a, b| (b.1.less(a.1).select(b.0, a.0), a.1.min(b.1)));
    Ok(pairs[best.map_or(Ok(0), |(number, _)| number.demand_one())? as usize])
}

/// The sum that `equation` describes, over at least one operand. If it `stretches`, an axis of size 1 is
/// broadcast to the others of its label, as in numpy; in TensorFlow only those of an ellipsis are.
pub fn einsum<'a>(equation: &str, operands: &[Val<'a>], stretches: bool) -> Result<Val<'a>> {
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

    let is_shared =
        |label: &Label| output.contains(label) || all.iter().filter(|other| *other == label).count() > 1;
    let mut terms: Vec<Term> = terms.into_iter().map(|term| term.diagonals().keep(is_shared)).collect();
    while terms.len() > 1 {
        let pair = cheapest(&terms, &output)?;
        let (later, right) = (needed(&terms, pair, &output), terms.remove(pair[1]));
        let product = terms.remove(pair[0]).contract(right, &later, stretches);
        terms.insert(pair[0], product);
    }
    let result = terms.pop().ok_or_else(|| error!(InvalidArgument, "there are no operands"))?;
    // A label that the result repeats stands for a diagonal, with zeros around it.
    let first = |at: usize| output.iter().position(|&other| other == output[at]).unwrap_or(at);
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
