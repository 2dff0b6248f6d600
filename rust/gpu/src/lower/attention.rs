//! Attention: one kernel where that fits the device, and otherwise its two products and its softmax in turn.

use std::sync::Arc;

use hilt_core::prim::{Axes, Elementwise, Program, Reduction};
use hilt_core::{DType, Layout, Result, Shape};
use smallvec::{SmallVec, smallvec};

use super::build::{Builder, MAX_NODES};
use super::dispatch::Job;
use super::expr::{Expr, Input, may_loop};
use super::view::View;
use crate::kernel::{Form, MAX_KEYS, Node, TILE};
use crate::target::SPARE_BYTES;

/// Up to so many queries have a workgroup each.
const FEW_QUERIES: usize = 16;
/// The most keys that a workgroup goes through while most of a large GPU would be idle.
const FEW_KEYS: usize = 4096;
/// The workgroups that keep it busy.
const BUSY: usize = 128;
const MAX_DEPTH: usize = 1024;

/// The operands are over the batch, and then these axes: the queries, the keys, a key's elements and a value's.
struct Attention<'a> {
    queries: Expr,
    keys: Expr,
    values: Expr,
    factor: Option<Expr>,
    /// Before the softmax and after it, each with its other operands.
    programs: [Option<(&'a Program, Vec<Expr>)>; 2],
    target: View,
}

impl Attention<'_> {
    fn operands(&self) -> impl Iterator<Item = &Expr> {
        let others = self.programs.iter().flatten().flat_map(|(_, others)| others);
        [&self.queries, &self.keys, &self.values].into_iter().chain(&self.factor).chain(others)
    }

    /// The axes of the batch, and the sizes of the other four.
    fn sizes(&self) -> (usize, [usize; 4]) {
        let (batch, sizes) = self.target.shape().split_last_chunk().expect("it has four axes");
        (batch.len(), *sizes)
    }
}

impl Builder {
    /// [`Composite::Attention`](hilt_core::prim::Composite::Attention) of `operands`.
    pub fn attention(
        &self,
        programs: &[Option<Arc<Program>>; 2],
        grouped: bool,
        mut operands: Vec<Expr>,
        output: &Layout,
    ) -> Result<View> {
        let result = self.temporary(DType::F32, &output.shape, &output.memory_order())?;
        let from_end = |index: usize, back: usize| operands[index].shape[operands[index].shape.len() - back];
        let (batch, &[queries, width]) = output.shape.split_last_chunk().expect("it gives matrices");
        let (sizes, rank) = ([queries, from_end(2, 2), from_end(0, 1), width], batch.len());
        if sizes[1] == 0 {
            return Ok(View::scalar(DType::F32, 0, &output.shape));
        }
        let mut heads = [1, 2].map(|index| if grouped { from_end(index, 3) } else { 0 });
        // Grouped heads are two axes: the head of the keys, and the place among those that share it.
        let groups = heads[0];
        if heads[1] != groups && heads[1] != 1 {
            (operands[2], heads[1]) = (self.repeat_heads(&operands[2], batch[rank - 1])?.into(), 0);
        }
        let mut shape: Shape = [batch, &sizes].concat().into();
        if grouped {
            shape[rank - 1] /= groups;
            shape.insert(rank - 1, groups);
        }
        let place = |layout: &Layout, [row, column]: [usize; 2], own_heads: usize| {
            let mut given: Shape = [batch, &[sizes[row], sizes[column]]].concat().into();
            if own_heads > 0 {
                given[rank - 1] = own_heads;
            }
            let Layout { mut strides, offset, .. } = layout.broadcast(&given);
            let matrix = [strides[rank], strides[rank + 1]];
            strides.truncate(rank);
            if grouped {
                let head = strides[rank - 1];
                strides[rank - 1] = if own_heads > 0 { head } else { head * shape[rank] as isize };
                strides.push(if own_heads > 0 { 0 } else { head });
            }
            strides
                .extend((0..4).map(|axis| {
                    [row, column].iter().position(|&own| own == axis).map_or(0, |at| matrix[at])
                }));
            Layout { shape: shape.clone(), strides, offset }
        };
        let spread = |(index, x): (usize, Expr)| {
            // Keys and values are read once for each block of queries.
            let is_cheap = x.row.is_none() && x.loops() == 0 && x.fault.is_none();
            let x = if is_cheap { x } else { self.store(&x)?.into() };
            let (axes, own_heads) = match index {
                0 => ([0, 2], 0),
                1 => ([2, 1], heads[0]),
                2 => ([1, 3], heads[1]),
                _ => ([0, 1], 0),
            };
            Ok(x.restrided(&shape, |layout| place(layout, axes, own_heads)))
        };
        let mut given = operands.into_iter().enumerate().map(spread).collect::<Result<Vec<_>>>()?.into_iter();
        let [queries, keys, values] = [(); 3].map(|()| given.next().expect("it has three factors"));
        let programs = programs.each_ref().map(|program| {
            program.as_deref().map(|program| (program, given.by_ref().take(program.inputs - 1).collect()))
        });
        let target = result.with(place(&result.layout, [0, 3], 0));
        let attention = Attention { queries, keys, values, factor: given.next(), programs, target };
        if self.fuses(&attention) { self.fused(attention) } else { self.in_turn(attention) }.and(Ok(result))
    }

    /// A copy of `x` with each of its heads repeated, so that they are `count` in all.
    fn repeat_heads(&self, x: &Expr, count: usize) -> Result<View> {
        let (axis, mut whole) = (x.shape.len() - 3, x.shape.clone());
        let (mut shape, mut axes) = (x.shape.clone(), (0..x.shape.len()).map(Some).collect::<Vec<_>>());
        shape.insert(axis + 1, count / x.shape[axis]);
        axes.insert(axis + 1, None);
        whole[axis] = count;
        Ok(self.dense(&self.repeated(x, &shape, &axes)?)?.reshaped(&whole))
    }

    fn fuses(&self, attention: &Attention) -> bool {
        let (rank, [queries, keys, depth, width]) = attention.sizes();
        let steps = || attention.programs.iter().flatten().flat_map(|(program, _)| &program.steps);
        let is_simple = |(program, others): &(&Program, Vec<Expr>)| {
            let dtypes = program.dtypes([DType::F32].into_iter().chain(others.iter().map(Expr::dtype)));
            dtypes.is_ok_and(|all| {
                let mut steps = program.steps.iter().zip(&all[program.inputs..]);
                steps.all(|(step, &dtype)| !step.op.can_fail(dtype) && !may_loop(step.op, dtype))
            })
        };
        let is_one_formula = attention.programs.iter().flatten().all(is_simple)
            && attention.programs[1].as_ref().is_none_or(|(program, _)| program.only_mends())
            && attention.operands().map(|x| x.nodes.len()).sum::<usize>() + steps().count() + 4 <= MAX_NODES
            && attention.operands().map(Expr::buffers).sum::<usize>() <= self.max_buffers();
        let fits = |Input { view, .. }: &Input| {
            view.slot().is_none()
                || view.layout.select(rank + 1..rank + 3).span().len() <= self.reach(view.dtype)
        };
        let rows = attention.target.shape()[..=rank].iter().product::<usize>();
        is_one_formula
            && (1..=MAX_DEPTH).contains(&depth)
            && keys <= if queries <= FEW_QUERIES && rows < BUSY { FEW_KEYS } else { MAX_KEYS }
            && width <= MAX_DEPTH
            && keys.div_ceil(TILE) * (2 * depth + 8 * TILE) <= self.limits.turns
            && attention.operands().flat_map(|x| &x.inputs).all(fits)
    }

    fn scaled_keys(&self, attention: &Attention) -> Result<Expr> {
        match &attention.factor {
            Some(factor) => self.apply(Elementwise::Mul, &[&attention.keys, factor]),
            None => Ok(attention.keys.clone()),
        }
    }

    fn fused(&self, attention: Attention) -> Result<()> {
        let (keys, (rank, [queries, _, _, width])) = (self.scaled_keys(&attention)?, attention.sizes());
        let Attention { programs: [before, after], target, values, .. } = attention;
        let run = |first: Expr, (program, others): (&Program, Vec<Expr>)| {
            self.run(program, [first].into_iter().chain(others).collect())
        };
        let score =
            self.combine(&[&attention.queries, &keys], DType::F32, |args| Node::Score([args[0], args[1]]))?;
        let mended = after.map(|after| run(score.filled(f32::NAN.to_bits().into()), after)).transpose()?;
        let score = match before {
            Some(before) => run(score, before)?,
            None => score,
        };
        let parts: SmallVec<[&Expr; 3]> = [&score, &values].into_iter().chain(&mended).collect();
        let whole = self.combine(&parts, DType::F32, |args| Node::Attend(args.into()))?;
        let mut groups: SmallVec<[Axes; 4]> = smallvec![(0..rank).collect()];
        groups.extend((rank..rank + 4).map(|axis| smallvec![axis]));
        self.dispatch(Job {
            form: Form::Attention { few_queries: queries <= FEW_QUERIES, wide: width > TILE },
            groups,
            operands: whole.inputs.iter().map(|input| input.view.clone()).chain([target]).collect(),
            nodes: &whole.nodes,
            fault: None,
            settings: [0; 3],
        })
    }

    /// Some of the queries at a time, so that the scores stay small.
    fn in_turn(&self, attention: Attention) -> Result<()> {
        let (rank, [count, keys, depth, _]) = attention.sizes();
        let only = |x: &Expr, axes: &[usize]| {
            x.select(&(0..rank).chain(axes.iter().map(|axis| rank + axis)).collect::<Axes>())
        };
        // For few queries, storing the keys or the values would cost more than using them.
        // Nor can they be stored over axes of which one is empty.
        let is_few = count <= FEW_QUERIES || depth == 0;
        let ready = |x: Expr| Ok::<_, hilt_core::Error>(if is_few { x } else { self.store(&x)?.into() });
        let (turned, values) = (ready(self.scaled_keys(&attention)?)?, ready(attention.values.clone())?);
        // The axes are those of the rows, the columns and the depth.
        let product = |a: &Expr, b: &Expr, axes @ [rows, columns, depth]: [usize; 3]| {
            if is_few {
                let terms = self.apply(Elementwise::Mul, &[&only(a, &axes), &only(b, &axes)])?;
                return Ok(Expr { costly: true, ..self.reduce(Reduction::Sum, &terms, &[rank + 2])? });
            }
            let (left, right) =
                (self.store(&only(a, &[rows, depth]))?, self.store(&only(b, &[depth, columns]))?);
            self.matmul(&left, &right, &only(a, &[rows, columns]).shape)
        };
        let mut shape = Shape::from_slice(attention.target.shape());
        let most =
            (SPARE_BYTES.min(self.limits.block) / 4 / keys / shape[..rank].iter().product::<usize>()).max(1);
        for start in (0..count).step_by(most) {
            shape[rank] = most.min(count - start);
            let part = |x: &Expr| x.restrided(&shape, |layout| layout.slice(rank, start, shape[rank], 1));
            let run = |index: usize, first: Expr| {
                let Some((program, others)) = &attention.programs[index] else { return Ok(first) };
                self.run(
                    program,
                    [first].into_iter().chain(others.iter().map(|x| only(&part(x), &[0, 1]))).collect(),
                )
            };
            let scores = run(0, product(&part(&attention.queries), &part(&turned), [0, 1, 2])?)?;
            let weights = self.store(&run(1, self.softmax(scores)?)?)?;
            let weights = weights.arranged(&shape, (0..rank + 2).map(Some).chain([None; 2]));
            let target = self.store(&only(&part(&attention.target.clone().into()), &[0, 3]))?;
            self.write(&product(&weights.into(), &part(&values), [0, 3, 1])?, &target)?;
        }
        Ok(())
    }
}
