//! From primitives on tensors of known shapes to a list of kernel launches. Views become layouts and cost
//! nothing at run time; dead launches are dropped; temporaries share memory. No back end repeats this work.

mod epilogue;
mod memory;
mod revise;
mod tile;
mod view;

use std::sync::{Arc, LazyLock};

pub use epilogue::Epilogue;
use smallvec::SmallVec;

use crate::prim::{Composite, Program, Reduction};
use crate::{DType, Fact, Layout, Packed, Prim, Result, Shape, Target, Tensor, Wanted, ensure, error};

/// The storage that an [`Operand`] views.
#[derive(Clone)]
pub enum Place {
    /// This input of the run, counted from its first element.
    Input(usize),
    /// The buffer of this tensor.
    Constant(Arc<Tensor>),
    /// Packed weights, which only a product reads, and whole.
    Packed(Packed),
    /// This one of [`Schedule::cells`].
    Cell(usize),
}

/// A strided view of a [`Place`]. Only a [`Scheduler`] makes one, so it always lies within its place.
#[derive(Clone)]
#[non_exhaustive]
pub struct Operand {
    /// The storage.
    pub place: Place,
    /// The type of the elements.
    pub dtype: DType,
    /// Where the elements sit in the storage.
    pub layout: Layout,
}

impl Operand {
    /// The whole of a constant.
    pub fn constant(tensor: Tensor) -> Operand {
        Operand {
            dtype: tensor.dtype(),
            layout: tensor.layout().clone(),
            place: Place::Constant(Arc::new(tensor)),
        }
    }

    /// Packed weights. Of the layout, only the shape counts.
    pub fn packed(weights: Packed) -> Operand {
        Operand {
            dtype: weights.0.dtype,
            layout: Layout::dense(&weights.0.shape),
            place: Place::Packed(weights),
        }
    }

    /// Its axes in this `order`, which has each once. It is not packed.
    pub fn transposed(&self, order: &[usize]) -> Operand {
        let is_complete =
            order.len() == self.layout.rank() && (0..order.len()).all(|axis| order.contains(&axis));
        assert!(is_complete && !self.is_packed(), "{order:?} does not transpose {}", self.fact());
        Operand {
            place: self.place.clone(),
            dtype: self.dtype,
            layout: self.layout.select(order.iter().copied()),
        }
    }

    /// Whether it is packed weights.
    pub fn is_packed(&self) -> bool {
        matches!(self.place, Place::Packed(_))
    }

    /// Whether it is seen to have the elements of `other`, of the same scheduler.
    pub fn is(&self, other: &Operand) -> bool {
        let is_same_place = match (&self.place, &other.place) {
            (Place::Input(a), Place::Input(b)) | (Place::Cell(a), Place::Cell(b)) => a == b,
            (Place::Constant(a), Place::Constant(b)) if Arc::ptr_eq(a.buffer(), b.buffer()) => true,
            (Place::Constant(a), Place::Constant(b)) => {
                let is_small = a.layout() == b.layout()
                    && a.layout().len() <= Tensor::SMALL
                    && *a.layout() == self.layout;
                is_small && a.as_bytes().is_some_and(|bytes| Some(bytes) == b.as_bytes())
            }
            _ => false,
        };
        is_same_place && self.layout == other.layout
    }

    /// The value, if it is a constant.
    pub fn value(&self) -> Option<Tensor> {
        match &self.place {
            Place::Constant(tensor) if *tensor.layout() == self.layout => Some(Tensor::clone(tensor)),
            Place::Constant(tensor) => Some(tensor.view(self.layout.clone())),
            _ => None,
        }
    }

    /// Whether it is a constant that the host can read.
    pub fn is_readable(&self) -> bool {
        matches!(&self.place, Place::Constant(tensor) if tensor.is_readable())
    }

    fn cell(&self) -> Option<usize> {
        if let Place::Cell(cell) = self.place { Some(cell) } else { None }
    }

    /// The dtype and shape.
    pub fn fact(&self) -> Fact {
        Fact::shaped(self.dtype, &self.layout.shape)
    }
}

/// One kernel call, whose operands satisfy [`Prim::infer`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Launch {
    /// What to compute.
    pub prim: Prim,
    /// Its operands. Those of kernels that cannot follow strides are dense.
    pub inputs: Vec<Operand>,
    /// A whole cell, not empty, with no gaps. Its axes are in row-major order except for a convolution
    /// (channels last), a map (as its operands) and wherever [the target says](Target::result_order); an append
    /// has its axis first, and a join of slices is as the whole would be. Only a map's may share memory with an operand, and then they have
    /// the same layout.
    pub output: Operand,
    /// For a product, what is then done to its result.
    pub epilogue: Option<Arc<Epilogue>>,
    /// The caller's label, reported with errors.
    pub tag: usize,
    /// For a map, the operand whose product it is offered to. For an append, the operand that it goes on from.
    follows: Option<usize>,
    /// What tells apart the ops that launches are a part of.
    op: usize,
}

impl Launch {
    /// What it computes, such as `matmul, bias, tanh`.
    pub fn name(&self) -> String {
        let name = if self.follows.is_some() && matches!(self.prim, Prim::Concat { .. }) {
            "append".into()
        } else {
            self.prim.name()
        };
        let has_bias = matches!(self.prim, Prim::MatMul | Prim::Conv(_)) && self.prim_inputs().len() > 2;
        let epilogue = self.epilogue.as_ref().map(|epilogue| Prim::Map(epilogue.program.clone()).name());
        [name]
            .into_iter()
            .chain(has_bias.then(|| "bias".into()))
            .chain(epilogue)
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Whether it computes the same as `other` on operands that are laid out alike, so that one kernel serves both.
    pub fn is_like(&self, other: &Launch) -> bool {
        let is_alike = |(a, b): (&Operand, &Operand)| {
            a.layout == b.layout && a.dtype == b.dtype && a.is_packed() == b.is_packed()
        };
        is_alike((&self.output, &other.output))
            && self.inputs.len() == other.inputs.len()
            && self.inputs.iter().zip(&other.inputs).all(is_alike)
            && (&self.prim, &self.epilogue) == (&other.prim, &other.epilogue)
    }

    /// The bytes of its result.
    pub fn bytes(&self) -> usize {
        self.output.layout.len() * self.output.dtype.size()
    }

    /// A rough count of arithmetic operations, for deciding what is worth threads and checks.
    pub fn cost(&self) -> usize {
        let written = self.output.layout.len();
        let read = || self.inputs.iter().map(|input| input.layout.len()).sum::<usize>();
        let weights = || &self.inputs[1].layout;
        // A product's multiply-adds run several times faster than other operations.
        match &self.prim {
            Prim::MatMul => written.saturating_mul(weights().shape[weights().rank() - 2] + 4) / 4,
            Prim::Conv(_) => written.saturating_mul(weights().len() / weights().shape[0] + 4) / 4,
            Prim::Lstm(_) => written.saturating_mul(weights().shape[1] + 4) / 4,
            Prim::Map(program) => written * (program.steps.len() + 1),
            Prim::Composite(Composite::Attention { .. }) => {
                written.saturating_mul(weights().shape[weights().rank() - 1] + 4)
            }
            Prim::Composite(Composite::Blend { .. }) => {
                let taps = self.inputs[1..].iter().step_by(2).map(|offsets| offsets.layout.shape[0]);
                taps.fold(written, usize::saturating_mul)
            }
            Prim::Gather { .. } => written,
            _ => 4 * (written + read()),
        }
    }
}

/// Memory that launches write.
#[derive(Clone, Copy)]
pub struct Cell {
    /// The size in bytes.
    pub bytes: usize,
    /// An output lives here, so it needs a buffer of its own. Any other cell is scratch.
    pub escapes: bool,
    /// For an output that is appended to all of an input: that input, and its bytes.
    pub extends: Option<(usize, usize)>,
}

impl Cell {
    /// Makes room for the result of `launch`, in a schedule with these `inputs`.
    fn hold(&mut self, launch: &Launch, inputs: &[(DType, Shape)]) {
        self.bytes = if self.escapes { launch.bytes() } else { self.bytes.max(launch.bytes()) };
        let first = &launch.inputs[0];
        let is_append =
            self.escapes && launch.follows.is_some() && matches!(launch.prim, Prim::Concat { .. });
        self.extends = match first.place {
            Place::Input(input) if is_append && first.layout.len() == inputs[input].1.iter().product() => {
                Some((input, first.layout.len() * first.dtype.size()))
            }
            _ => None,
        };
    }
}

/// Kernel launches for one set of input shapes, with their memory planned.
#[non_exhaustive]
pub struct Schedule {
    /// The dtype and shape of each input.
    pub inputs: Vec<(DType, Shape)>,
    /// The memory that the launches write.
    pub cells: Vec<Cell>,
    /// The launches, in order.
    pub launches: Vec<Launch>,
    /// The results, all dense.
    pub outputs: Vec<Operand>,
    /// The sum of the launches' [costs](Launch::cost).
    pub cost: usize,
}

/// Builds a [`Schedule`].
pub struct Scheduler {
    target: &'static dyn Target,
    inputs: Vec<(DType, Shape)>,
    /// Launch `i` writes cell `i`. The schedule has fewer of both.
    launches: Vec<Launch>,
    /// The number and the op of the next launch.
    next: usize,
    op: usize,
    /// One for each launch while the schedule can be revised.
    planned: Vec<revise::Planned>,
    replaced: Vec<usize>,
}

static COPY: LazyLock<Prim> = LazyLock::new(|| Prim::Map(Arc::new(Program::COPY)));

impl Scheduler {
    /// A scheduler for the kernels of `target`.
    pub fn new(target: &'static dyn Target) -> Scheduler {
        let (inputs, launches, planned, replaced) = Default::default();
        Scheduler { target, inputs, launches, next: 0, op: 0, planned, replaced }
    }

    /// Declares the next input.
    pub fn input(&mut self, dtype: DType, shape: &[usize]) -> Operand {
        self.inputs.push((dtype, Shape::new()));
        self.resize_input(self.inputs.len() - 1, shape)
    }

    /// Says which op the primitives that follow are a part of, by any number that tells ops apart.
    pub fn enter(&mut self, op: usize) {
        self.op = op;
    }

    /// Applies `map`, which cannot fail, and offers it as an epilogue to the product that operand `product` views.
    /// Nothing else should read that product, or it is computed twice.
    pub fn apply_epilogue(
        &mut self,
        map: &Prim,
        operands: &[&Operand],
        product: usize,
        tag: usize,
    ) -> Result<Operand> {
        ensure!(matches!(map, Prim::Map(_)) && product < operands.len(), Internal, "{map:?} is no epilogue");
        let result = self.apply(map, operands, tag)?;
        self.launches[self.next - 1].follows = Some(product);
        Ok(result)
    }

    /// Applies `prim`. Its [host operands](Prim::host_operands) must be constants.
    pub fn apply(&mut self, prim: &Prim, operands: &[&Operand], tag: usize) -> Result<Operand> {
        let is_misplaced =
            |(index, operand): (usize, &&Operand)| operand.is_packed() && !(index == 1 && prim.is_product());
        ensure!(
            !operands.iter().enumerate().any(is_misplaced),
            Internal,
            "{prim:?} cannot read packed weights"
        );
        let x = operands[0];
        if let Prim::Shape = prim {
            let sizes: SmallVec<[i64; 4]> = x.layout.shape.iter().map(|&size| size as i64).collect();
            return Ok(Operand::constant(Tensor::from_slice(&[sizes.len()], &sizes)?));
        }
        if let Prim::Sizes(formula) = prim {
            let shapes: SmallVec<[&[usize]; 4]> =
                operands.iter().map(|operand| &operand.layout.shape[..]).collect();
            return formula.evaluate(&shapes).map(Operand::constant);
        }
        let mut facts: SmallVec<[Fact; 6]> = operands.iter().map(|operand| operand.fact()).collect();
        for index in prim.host_operands() {
            facts[index].value = operands[index].value();
            ensure!(facts[index].value.is_some(), Internal, "operand {index} of {prim:?} is not on the host");
        }
        let result = prim.infer(&facts.iter().collect::<SmallVec<[_; 6]>>())?;
        let plain = !facts.iter().any(|fact| fact.dtype.is_object());
        let shape =
            result.shape().filter(|_| plain).ok_or_else(|| error!(Internal, "cannot schedule {prim:?}"))?;
        if let Prim::SumTo = prim {
            let kept = Layout::dense(&shape).broadcast(&x.layout.shape);
            let stretched = |&axis: &usize| kept.strides[axis] == 0 && x.layout.shape[axis] != 1;
            let axes: Shape = (0..x.layout.rank()).filter(stretched).collect();
            let sum = match axes.is_empty() {
                true => x.clone(),
                false => self.apply(&Prim::Reduce { kind: Reduction::Sum, axes }, &[x], tag)?,
            };
            return self.apply(&Prim::Reshape, &[&sum, operands[1]], tag);
        }
        // Padding whose widths turn out to be zero costs nothing.
        if let Prim::Concat { axis } | Prim::Append { axis } = prim {
            let mut parts = operands.iter().filter(|part| part.layout.shape[*axis] > 0);
            if let (Some(&only), None) = (parts.next(), parts.next()) {
                return Ok(only.clone());
            }
        }
        if prim.is_view() {
            if let Some(layout) = view::apply(prim, &x.layout, &facts, &shape)? {
                return Ok(Operand { layout, ..x.clone() });
            }
            return Ok(Operand { layout: Layout::dense(&shape), ..self.copy(x, tag) });
        }
        if let &Prim::Append { axis } = prim {
            return Ok(self.append(axis, operands, &shape, tag));
        }
        let layout = match self.target.result_order(prim, operands, &shape) {
            Some(order) => Layout::dense_in_order(&shape, order.into_iter()),
            None => output_layout(prim, operands, &shape),
        };
        let input = |(index, operand): (usize, &&Operand)| {
            self.arranged(operand, self.target.operand_layout(prim, operands, index, &shape), tag)
        };
        let inputs = operands.iter().enumerate().map(input).collect();
        Ok(self.launch(prim, inputs, result.dtype, layout, tag))
    }

    /// The result has `axis` first in memory, if the state is then already as it would be there. Otherwise it is in
    /// the state's order, as the next run will take it.
    fn append(&mut self, axis: usize, parts: &[&Operand], shape: &[usize], tag: usize) -> Operand {
        let (state, order) = (&parts[0].layout, parts[0].layout.memory_order());
        let growing = Layout::dense_in_order(
            shape,
            [axis].into_iter().chain(order.iter().copied().filter(|&other| other != axis)),
        );
        let grows = !state.is_empty() && state.is_start_of(&growing);
        let layout = if grows { growing } else { Layout::dense_in_order(shape, order.into_iter()) };
        let result = self.launch(
            &Prim::Concat { axis },
            parts.iter().copied().cloned().collect(),
            parts[0].dtype,
            layout,
            tag,
        );
        self.launches[self.next - 1].follows = grows.then_some(0);
        result
    }

    /// `x`, or a copy of it that is as `wanted`.
    fn arranged(&mut self, x: &Operand, wanted: Wanted, tag: usize) -> Operand {
        let layout = &x.layout;
        let is_apart = |&axis: &usize| layout.strides[axis] != 1 && layout.shape[axis] != 1;
        match wanted {
            Wanted::Dense if !layout.is_dense() => self.copy(x, tag),
            Wanted::Innermost(order) if order.last().is_some_and(is_apart) && !x.is_packed() => {
                let layout = Layout::dense_in_order(&layout.shape, order.into_iter());
                self.launch(&COPY, vec![x.clone()], x.dtype, layout, tag)
            }
            _ => x.clone(),
        }
    }

    fn launch(
        &mut self,
        prim: &Prim,
        inputs: Vec<Operand>,
        dtype: DType,
        layout: Layout,
        tag: usize,
    ) -> Operand {
        let output = Operand { place: Place::Cell(self.next), dtype, layout };
        let (prim, op) = (prim.clone(), self.op);
        let launch = Launch { prim, inputs, output: output.clone(), epilogue: None, tag, follows: None, op };
        if self.next < self.launches.len() {
            self.replace(launch)
        } else {
            self.launches.push(launch)
        }
        self.next += 1;
        output
    }

    fn copy(&mut self, x: &Operand, tag: usize) -> Operand {
        self.launch(&COPY, vec![x.clone()], x.dtype, Layout::dense(&x.layout.shape), tag)
    }

    /// `result` as a run can return it: dense, and no small part of a large temporary that it would keep alive.
    pub fn output(&mut self, result: &Operand, tag: usize) -> Operand {
        let pins = result
            .cell()
            .is_some_and(|cell| self.launches[cell].output.layout.len() > 2 * result.layout.len());
        if pins || !result.layout.is_dense() { self.copy(result, tag) } else { result.clone() }
    }

    /// The schedule that gives these results, each with its tag.
    pub fn finish<'a>(&mut self, results: impl IntoIterator<Item = (&'a Operand, usize)>) -> Schedule {
        let mut outputs: Vec<Operand> =
            results.into_iter().map(|(result, tag)| self.output(result, tag)).collect();
        let is_tiled = self.tile(&mut outputs);
        let (mut launches, mut epilogues) = (Vec::<Launch>::with_capacity(self.launches.len()), Vec::new());
        for (index, launch) in self.launches.iter().enumerate() {
            let Some((product, fused)) = self.with_product(index) else {
                launches.push(launch.clone());
                continue;
            };
            // The copies that were made for the product are a part of it.
            let tag = launches[product].tag;
            launches[..product]
                .iter_mut()
                .rev()
                .take_while(|copy| copy.tag == tag)
                .for_each(|copy| copy.tag = fused.tag);
            launches.push(fused);
            epilogues.push((product, index));
        }
        let mut schedule =
            Schedule { inputs: self.inputs.clone(), cells: Vec::new(), launches, outputs, cost: 0 };
        self.planned = memory::plan(&mut schedule);
        epilogues.into_iter().for_each(|(product, map)| self.planned[product].epilogue = Some(map));
        if is_tiled || self.planned.iter().any(|product| product.epilogue.is_some() && product.cell.is_some())
        {
            self.planned.clear();
        }
        schedule.cost = schedule.launches.iter().fold(0, |cost, launch| cost.saturating_add(launch.cost()));
        schedule
    }
}

fn output_layout(prim: &Prim, operands: &[&Operand], shape: &[usize]) -> Layout {
    let order = match prim {
        Prim::Conv(conv) => Some(conv.axes()),
        // Following an operand's order keeps both in step in memory, whatever transposes came before.
        Prim::Map(_) => operands
            .iter()
            .map(|operand| &operand.layout)
            .find(|layout| layout.shape[..] == *shape && layout.is_stored())
            .map(Layout::memory_order),
        _ => None,
    };
    order.map_or_else(|| Layout::dense(shape), |order| Layout::dense_in_order(shape, order.into_iter()))
}
