//! What a schedule does for the CPU alone: the layouts that its kernels want, and the work that they take on.

use std::sync::Arc;

use super::{COPY, Launch, Operand, Place, Scheduler};
use crate::prim::{Composite, Program};
use crate::{Layout, Prim, Shape};

/// A map that a product applies to its own result, while that is in cache.
pub struct Tail {
    /// It cannot fail, and its result has the size of the product's.
    pub program: Arc<Program>,
    /// Its operands, with `None` for the product. The others are also the last inputs of the launch.
    pub operands: Vec<Option<usize>>,
    /// The product, as the map sees it.
    pub layout: Layout,
}

impl Launch {
    /// The operands of its primitive, without those of its tail.
    pub fn own_inputs(&self) -> &[Operand] {
        let first = self.tail.as_ref().and_then(|tail| tail.operands.iter().flatten().next());
        &self.inputs[..first.copied().unwrap_or(self.inputs.len())]
    }

    /// The input of the run that this launch only adds to the end of, if there is one.
    pub fn extends(&self, inputs: &[(crate::DType, Shape)]) -> Option<usize> {
        let (Prim::Concat { .. }, Place::Input(input)) = (&self.prim, &self.inputs[0].place) else {
            return None;
        };
        let (first, whole) = (&self.inputs[0].layout, &self.output.layout);
        (agree(first, whole) && first.len() == inputs[*input].1.iter().product::<usize>()).then_some(*input)
    }
}

/// Whether each element of `part` is where `whole`, which has its rank, has the same one.
fn agree(part: &Layout, whole: &Layout) -> bool {
    let same = |axis: usize| part.shape[axis] == 1 || part.strides[axis] == whole.strides[axis];
    part.offset == whole.offset && part.rank() == whole.rank() && (0..part.rank()).all(same)
}

/// Whether it is in memory once, with nothing repeated.
fn is_stored(layout: &Layout) -> bool {
    layout.strides.iter().zip(&layout.shape).all(|(&stride, &size)| stride != 0 || size == 1)
}

/// Whether a blend of these operands reads each row of a matrix so often that it repays making the rows dense.
fn rereads_rows(operands: &[&Operand], axis: usize, shape: &[usize]) -> bool {
    let (x, taps) = (&operands[0].layout, operands[1..].iter().step_by(2).map(|own| own.layout.shape[0]));
    let reads = taps.fold(shape.iter().product(), usize::saturating_mul);
    (axis, x.rank()) == (0, 2) && x.shape[1] >= 8 && reads / 8 >= x.len()
}

/// The axes of a blend's result in the order of its input's, with the points together in place of `axis`.
fn blend_order(operands: &[&Operand], axis: usize, shape: &[usize]) -> Shape {
    let (x, points) = (&operands[0].layout, operands[1].layout.rank() - 1);
    let order = if rereads_rows(operands, axis, shape) { (0..2).collect() } else { x.memory_order() };
    let becomes = |own: usize| match own {
        _ if own < axis => own..own + 1,
        _ if own == axis => own..own + points,
        _ => own + points - 1..own + points,
    };
    order.into_iter().flat_map(becomes).collect()
}

impl Scheduler {
    /// `operand`, or a copy of it with its axes in `order`, unless the last of those is dense already.
    fn with_innermost(&mut self, operand: &Operand, order: Shape, tag: usize) -> Operand {
        let (layout, last) = (&operand.layout, order[order.len() - 1]);
        if layout.strides[last] == 1 || layout.shape[last] == 1 {
            return operand.clone();
        }
        let layout = Layout::dense_in_order(&layout.shape, order.into_iter());
        self.launch(&COPY, vec![operand.clone()], operand.dtype, layout, tag)
    }

    /// Operand `index` of `prim`, whose result has `shape`, as the CPU's kernel wants it; `None` for as
    /// usual.
    pub(super) fn for_host(
        &mut self,
        prim: &Prim,
        operands: &[&Operand],
        index: usize,
        shape: &[usize],
        tag: usize,
    ) -> Option<Operand> {
        let (operand, rank) = (operands[index], operands[index].layout.rank());
        Some(match prim {
            Prim::Conv(conv, _) if index < 2 && conv.is_depthwise(&operands[1].layout.shape) => {
                let order = if index == 0 { conv.axes() } else { (1..rank).chain([0]).collect() };
                self.with_innermost(operand, order, tag)
            }
            // Each element is gathered into several windows, and a run of channels is much faster to gather.
            Prim::Conv(conv, _)
                if index == 0 && operands[1].layout.shape[1..].iter().all(|&size| size > 1) =>
            {
                self.with_innermost(operand, conv.axes(), tag)
            }
            Prim::Composite(Composite::Attention(_)) if index == 1 || index == 2 => {
                let own = operand.layout.shape[..rank - 2] == shape[..shape.len() - 2];
                self.before_repeating(operand).filter(|_| own).unwrap_or_else(|| operand.clone())
            }
            Prim::Composite(Composite::Attention(_)) => operand.clone(),
            &Prim::Composite(Composite::Blend { axis, .. })
                if index > 0 || !rereads_rows(operands, axis, shape) =>
            {
                operand.clone()
            }
            Prim::Composite(_) => self.with_innermost(operand, (0..rank).collect(), tag),
            _ => return None,
        })
    }

    /// If `matrices` are a copy that only merges batch axes, as when heads are repeated: what it copies. That
    /// has more batch axes, but the same matrices in the same order.
    fn before_repeating(&self, matrices: &Operand) -> Option<Operand> {
        let Place::Cell(cell) = matrices.place else { return None };
        let (copy, layout) = (&self.launches[cell], &matrices.layout);
        let (source, rank) = (&copy.inputs[0], layout.rank());
        let swapped = |layout: &Layout| {
            layout.select((0..layout.rank() - 2).chain([layout.rank() - 1, layout.rank() - 2]))
        };
        let is_copy = copy.prim == *COPY && copy.output.layout.is_dense() && source.layout.rank() > rank;
        let is_same = |own: &Layout| {
            own.is_dense()
                && own.len() == source.layout.len()
                && source.layout.shape.ends_with(&own.shape[rank - 2..])
        };
        match is_copy {
            true if is_same(layout) => Some(source.clone()),
            true if is_same(&swapped(layout)) => {
                Some(Operand { layout: swapped(&source.layout), ..source.clone() })
            }
            _ => None,
        }
    }

    /// The order of the result's axes in memory, where the CPU's is not the usual one.
    pub(super) fn host_order(prim: &Prim, operands: &[&Operand], shape: &[usize]) -> Option<Shape> {
        let leader = match prim {
            Prim::Composite(Composite::Blend { axis, .. }) => {
                return Some(blend_order(operands, *axis, shape));
            }
            Prim::Reduce { axes, .. } => {
                let x = &operands[0].layout;
                let kept = x.select((0..x.rank()).filter(|axis| !axes.contains(axis)));
                return is_stored(&kept).then(|| kept.memory_order());
            }
            Prim::Concat { .. } => operands.iter().rev().max_by_key(|part| part.layout.len())?,
            Prim::Composite(Composite::Attention(_) | Composite::Rotary) => operands[0],
            _ => return None,
        };
        let order = leader.layout.memory_order();
        let keeps_rows = matches!(prim, Prim::Concat { .. }) || order.last() == Some(&(shape.len() - 1));
        (is_stored(&leader.layout) && order.len() == shape.len() && keeps_rows).then_some(order)
    }

    /// Makes each map that alone reads all of a product, in step, the tail of that product.
    pub(super) fn attach_tails(&mut self, outputs: &[Operand]) {
        const SEVERAL: usize = usize::MAX;
        let mut read_by = vec![None; self.launches.len()];
        let readers =
            self.launches.iter().map(|launch| &launch.inputs[..]).enumerate().chain([(SEVERAL, outputs)]);
        for (reader, operand) in readers.flat_map(|(reader, all)| all.iter().map(move |own| (reader, own))) {
            if let Place::Cell(cell) = operand.place {
                read_by[cell] =
                    Some(read_by[cell].filter(|&other| other != reader).map_or(reader, |_| SEVERAL));
            }
        }
        // Of two products that one map reads, the later takes it.
        for (cell, reader) in read_by.into_iter().enumerate().rev() {
            let Some(index) = reader.filter(|&index| index != SEVERAL) else { continue };
            let (product, map) = (&self.launches[cell], &self.launches[index]);
            let Prim::Map(program) = &map.prim else { continue };
            let is_product = |operand: &Operand| matches!(operand.place, Place::Cell(own) if own == cell);
            let has_kernel = matches!(product.prim, Prim::MatMul(_) | Prim::Conv(..))
                && (product.output.dtype == crate::DType::F32
                    || product.inputs[0].dtype != product.output.dtype);
            let in_step = map.inputs.iter().all(|own| {
                !is_product(own)
                    || agree(&own.layout, &map.output.layout) && own.layout.shape == map.output.layout.shape
            }) && map.output.layout.len() == product.output.layout.len();
            let is_safe = program.steps.last().is_some_and(|step| !step.op.can_fail(map.output.dtype));
            if !(has_kernel && in_step && is_safe && product.tail.is_none() && map.output.dtype.size() == 4) {
                continue;
            }
            let mut inputs = product.inputs.clone();
            let place = |operand: &Operand| {
                inputs.extend((!is_product(operand)).then(|| operand.clone()));
                (!is_product(operand)).then_some(inputs.len() - 1)
            };
            let operands = map.inputs.iter().map(place).collect();
            let tail = Some(Tail { program: program.clone(), operands, layout: map.output.layout.clone() });
            let output = Operand { place: map.output.place.clone(), ..product.output.clone() };
            let (prim, [own, tag]) = (product.prim.clone(), [product.tag, map.tag]);
            self.launches[index] = Launch { prim, inputs, output, tail, tag };
            // The copies that were made for the product are a part of it.
            self.launches[..cell]
                .iter_mut()
                .rev()
                .take_while(|copy| copy.tag == own)
                .for_each(|copy| copy.tag = tag);
        }
    }
}
