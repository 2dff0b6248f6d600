//! A tensor that has not been computed yet: a formula over views, which one kernel can evaluate.

use hilt_core::prim::{Axes, Elementwise, Reduction};
use hilt_core::{DType, Layout, Shape, Strides};

use super::view::{Source, View, other_axes, sizes, split};
use crate::commands::Fault;
use crate::kernel::{Form, Node};
use crate::weights::RUN;

/// The least rows and columns at which tiles beat a reduction.
const TILED: usize = 16;
/// The most rows of a product whose time goes on reading its packed weights.
pub(super) const FEW_ROWS: usize = 32;

#[derive(Clone, PartialEq)]
pub(super) struct Input {
    pub view: View,
    /// Its strides along [`Row::reduced`]; none if it has only zeros.
    pub reduced: Strides,
}

impl Input {
    /// Whether it is packed weights, which are summed in whole runs from their start.
    fn is_in_runs(&self) -> bool {
        let Layout { strides, offset, .. } = &self.view.layout;
        matches!(self.view.source, Source::Packed(..))
            && self.reduced[..] == [1]
            && strides.iter().map(|stride| stride.unsigned_abs()).chain([*offset]).all(|step| step % RUN == 0)
    }
}

/// What all the reductions of an expression share.
#[derive(Clone, PartialEq)]
pub(super) struct Row {
    /// The sizes of the axes that they run over, which are not among the expression's own.
    pub reduced: Shape,
    /// The expression's axes along which their results repeat.
    pub spread: Axes,
}

#[derive(Clone, PartialEq)]
pub(super) struct Expr {
    pub shape: Shape,
    pub inputs: Vec<Input>,
    /// No two are equal, and the last, which is the result, needs all the others.
    pub nodes: Vec<(Node, DType)>,
    pub row: Option<Row>,
    pub fault: Option<Fault>,
    /// It holds a product, which must not be computed twice.
    pub costly: bool,
}

/// Whether a step that gives `dtype` may run a loop of its own, of up to some hundred turns.
pub(super) fn may_loop(op: Elementwise, dtype: DType) -> bool {
    use Elementwise::*;
    match op {
        Sin | Cos | Pow => true,
        FloorMod => dtype.is_float(),
        Erf => dtype == DType::F64,
        _ => false,
    }
}

fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl From<View> for Expr {
    fn from(view: View) -> Expr {
        let input = Input { view: view.with(view.layout.clone()), reduced: Strides::new() };
        Expr { inputs: vec![input], nodes: vec![(Node::Operand(0), view.dtype)], ..Expr::over(view.shape()) }
    }
}

impl Expr {
    /// One with no nodes yet.
    pub fn over(shape: &[usize]) -> Expr {
        Expr {
            shape: shape.into(),
            inputs: Vec::new(),
            nodes: Vec::new(),
            row: None,
            fault: None,
            costly: false,
        }
    }

    pub fn dtype(&self) -> DType {
        self.nodes[self.nodes.len() - 1].1
    }

    /// The view that it is, if it computes nothing.
    pub fn as_view(&self) -> Option<&View> {
        (self.nodes.len() == 1).then(|| &self.inputs[0].view)
    }

    /// A scalar of its dtype and shape.
    pub fn filled(&self, bits: u64) -> Expr {
        View::scalar(self.dtype(), bits, &self.shape).into()
    }

    pub fn push(&mut self, node: Node, dtype: DType) -> usize {
        intern(&mut self.nodes, (node, dtype))
    }

    /// Adds the nodes of `other`, with its inputs changed, and returns the number of its result.
    pub fn adopt(&mut self, other: &Expr, change: impl Fn(&Input) -> Input) -> usize {
        let mut numbers = Vec::with_capacity(other.nodes.len());
        for (node, dtype) in &other.nodes {
            let mut node = match node {
                Node::Operand(input) => {
                    Node::Operand(intern(&mut self.inputs, change(&other.inputs[*input])))
                }
                node => node.clone(),
            };
            node.args_mut().iter_mut().for_each(|arg| *arg = numbers[*arg]);
            numbers.push(self.push(node, *dtype));
        }
        (self.fault, self.costly) = (self.fault.or(other.fault), self.costly | other.costly);
        numbers[numbers.len() - 1]
    }

    /// As [`split`].
    pub fn split(&self, axis: usize, size: usize) -> Expr {
        let shape = split(&self.inputs[0].view.layout, axis, size).shape;
        let mut row = self.row.clone();
        row.iter_mut()
            .filter(|row| row.spread.contains(&axis))
            .for_each(|row| row.spread.push(self.shape.len()));
        Expr { row, ..self.restrided(&shape, |layout| split(layout, axis, size)) }
    }

    /// With each input's layout changed to one of `shape`. It must have no reductions.
    pub fn restrided(&self, shape: &[usize], change: impl Fn(&Layout) -> Layout) -> Expr {
        let mut result = Expr::over(shape);
        result.adopt(self, |input| Input {
            view: input.view.with(change(&input.view.layout)),
            ..input.clone()
        });
        result
    }

    /// As [`View::arranged`]. Any axis that is left out stays at its first position.
    pub fn arranged(&self, shape: &[usize], axes: &[Option<usize>]) -> Expr {
        let mut result = Expr::over(shape);
        result.adopt(self, |input| Input {
            view: input.view.arranged(shape, axes.iter().copied()),
            ..input.clone()
        });
        result.row = self.row.as_ref().map(|row| {
            let repeats = |&axis: &usize| {
                shape[axis] > 1 && axes[axis].is_none_or(|source| row.spread.contains(&source))
            };
            Row { reduced: row.reduced.clone(), spread: (0..shape.len()).filter(repeats).collect() }
        });
        result
    }

    /// With only `axes`.
    pub fn select(&self, axes: &[usize]) -> Expr {
        self.arranged(&sizes(&self.shape, axes), &axes.iter().copied().map(Some).collect::<Vec<_>>())
    }

    /// Reduced over `axes`. If it has reductions already, these are the axes that they are spread over.
    pub fn reduced(&self, kind: Reduction, axes: &[usize], start: u64) -> Expr {
        let kept = other_axes(self.shape.len(), axes);
        let mut result = Expr::over(&sizes(&self.shape, &kept));
        let value = result.adopt(self, |Input { view, reduced }| {
            let strides = view.layout.select(axes.iter().copied()).strides;
            let reduced = if strides.iter().all(|&stride| stride == 0) { reduced.clone() } else { strides };
            Input { view: view.with(view.layout.select(kept.iter().copied())), reduced }
        });
        let start = result.adopt(&View::scalar(self.dtype(), start, &result.shape).into(), Input::clone);
        result.push(Node::Reduce(kind, [value, start]), self.dtype());
        Expr { row: Some(Row { reduced: sizes(&self.shape, axes), spread: Axes::new() }), ..result }
    }

    pub fn buffers(&self) -> usize {
        self.inputs.iter().filter(|input| input.view.slot().is_some()).count()
    }

    pub fn reductions(&self) -> usize {
        self.nodes.iter().filter(|(node, _)| matches!(node, Node::Reduce(..))).count()
    }

    /// How many of its steps [may loop](may_loop).
    pub fn loops(&self) -> usize {
        let loops = |(node, dtype): &&(Node, DType)| match node {
            Node::Apply(op, _) => may_loop(*op, *dtype),
            Node::Random(..) => true,
            _ => false,
        };
        self.nodes.iter().filter(loops).count()
    }

    /// If its only reduction is a product of matrices that has a form of its own: that, and the batch, rows and columns.
    pub fn tiled(&self) -> Option<(Form, [Axes; 3])> {
        self.row.as_ref().filter(|row| row.spread.is_empty() && self.reductions() == 1)?;
        let summed = self.nodes.iter().find_map(|(node, _)| match node {
            Node::Reduce(Reduction::Sum, [value, _]) => Some(&self.nodes[*value].0),
            _ => None,
        });
        let Node::Apply(Elementwise::Mul, factors) = summed? else { return None };
        let [Node::Operand(a), Node::Operand(b)] = [0, 1].map(|side| &self.nodes[factors[side]].0) else {
            return None;
        };
        let mut groups: [Axes; 3] = Default::default();
        for axis in 0..self.shape.len() {
            let group = match [a, b].map(|&factor| self.inputs[factor].view.layout.strides[axis] != 0) {
                [true, false] => 1,
                [false, true] => 2,
                _ => 0,
            };
            groups[group].push(axis);
        }
        let [rows, columns] =
            [1, 2].map(|group| groups[group].iter().map(|&axis| self.shape[axis]).product::<usize>());
        if rows <= FEW_ROWS && self.inputs[*b].is_in_runs() {
            return Some((Form::FewRows { rows: rows.next_power_of_two().min(8) as u8 }, groups));
        }
        (rows >= TILED && columns >= TILED).then_some((Form::Tiles, groups))
    }
}
