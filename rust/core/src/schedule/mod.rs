//! From primitives on tensors of known shapes to a list of kernel launches. Views become layouts and cost
//! nothing at run time; dead launches are dropped; temporaries share memory. No back end repeats this work.

mod host;
mod memory;
mod tile;
mod view;

use std::sync::{Arc, LazyLock};

pub use host::Tail;
use smallvec::SmallVec;

use crate::prim::{Composite, Program, Reduction};
use crate::{DType, Fact, Layout, Prim, Result, Shape, Tensor, ensure, error};

/// The storage that an [`Operand`] views.
#[derive(Clone)]
pub enum Place {
    /// This input of the run, counted from its first element.
    Input(usize),
    /// The buffer of this tensor.
    Constant(Tensor),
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
        Operand { dtype: tensor.dtype(), layout: tensor.layout().clone(), place: Place::Constant(tensor) }
    }

    /// The value, if it is a constant.
    pub fn value(&self) -> Option<Tensor> {
        match &self.place {
            Place::Constant(tensor) if *tensor.layout() == self.layout => Some(tensor.clone()),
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
#[non_exhaustive]
pub struct Launch {
    /// What to compute.
    pub prim: Prim,
    /// Its operands. Those of kernels that cannot follow strides are dense.
    pub inputs: Vec<Operand>,
    /// A whole cell, not empty, with no gaps. Its axes are in row-major order except for a convolution
    /// (channels last), a map (as its operands) and, on the CPU, a reduction, a join or a fused kernel; and
    /// a join of slices is as the whole would be. Only a map's may share memory with an operand, and then they have
    /// the same layout.
    pub output: Operand,
    /// For a product on the CPU, what is then done to its result.
    pub tail: Option<Tail>,
    /// The caller's label, reported with errors.
    pub tag: usize,
}

impl Launch {
    /// A rough count of arithmetic operations, for deciding what is worth threads and checks.
    pub fn cost(&self) -> usize {
        let written = self.output.layout.len();
        let read = || self.inputs.iter().map(|input| input.layout.len()).sum::<usize>();
        let weights = || &self.inputs[1].layout;
        // A product's multiply-adds run several times faster than other operations.
        match &self.prim {
            Prim::MatMul(_) => written.saturating_mul(weights().shape[weights().rank() - 2] + 4) / 4,
            Prim::Conv(..) => written.saturating_mul(weights().len() / weights().shape[0] + 4) / 4,
            Prim::Lstm(..) => written.saturating_mul(weights().shape[1] + 4) / 4,
            Prim::Map(program) => written * (program.steps.len() + 1),
            Prim::Composite(Composite::Attention(_)) => {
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
}

impl Schedule {
    /// The sum of the launches' [costs](Launch::cost).
    pub fn cost(&self) -> usize {
        self.launches.iter().fold(0, |cost, launch| cost.saturating_add(launch.cost()))
    }
}

/// Builds a [`Schedule`].
#[derive(Default)]
pub struct Scheduler {
    inputs: Vec<(DType, Shape)>,
    /// Until memory is planned, launch `i` writes cell `i`.
    launches: Vec<Launch>,
    /// The op of each launch, and that of the next.
    ops: Vec<usize>,
    op: usize,
    on_host: bool,
}

static COPY: LazyLock<Prim> = LazyLock::new(|| Prim::Map(Arc::new(Program::COPY)));

impl Scheduler {
    /// A scheduler for the CPU, whose kernels do more than the primitives ask.
    pub fn for_cpu() -> Scheduler {
        Scheduler { on_host: true, ..Scheduler::default() }
    }

    /// Declares the next input.
    pub fn input(&mut self, dtype: DType, shape: &[usize]) -> Operand {
        self.inputs.push((dtype, shape.into()));
        Operand { place: Place::Input(self.inputs.len() - 1), dtype, layout: Layout::dense(shape) }
    }

    /// Says which op the primitives that follow are a part of, by any number that tells ops apart.
    pub fn enter(&mut self, op: usize) {
        self.op = op;
    }

    /// Applies `prim`. Its [host operands](Prim::host_operands) must be constants.
    pub fn apply(&mut self, prim: &Prim, operands: &[&Operand], tag: usize) -> Result<Operand> {
        let x = operands[0];
        if let Prim::Shape = prim {
            let sizes: SmallVec<[i64; 4]> = x.layout.shape.iter().map(|&size| size as i64).collect();
            return Ok(Operand::constant(Tensor::from_slice(&[sizes.len()], &sizes)?));
        }
        let mut facts: SmallVec<[Fact; 3]> = operands.iter().map(|operand| operand.fact()).collect();
        for index in prim.host_operands() {
            facts[index].value = operands[index].value();
            ensure!(facts[index].value.is_some(), Internal, "operand {index} of {prim:?} is not on the host");
        }
        let result = prim.infer(&facts.iter().collect::<SmallVec<[_; 4]>>())?;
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
        if let Prim::Concat { axis } = prim {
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
        let layout = match self.on_host.then(|| Scheduler::host_order(prim, operands, &shape)).flatten() {
            Some(order) => Layout::dense_in_order(&shape, order.into_iter()),
            None => output_layout(prim, operands, &shape),
        };
        let inputs = operands.iter().enumerate().map(|(index, &operand)| {
            if let Some(own) =
                self.on_host.then(|| self.for_host(prim, operands, index, &shape, tag)).flatten()
            {
                own
            } else if needs_dense(prim, index) && !operand.layout.is_dense() {
                self.copy(operand, tag)
            } else {
                operand.clone()
            }
        });
        let inputs = inputs.collect();
        Ok(self.launch(prim, inputs, result.dtype, layout, tag))
    }

    fn launch(
        &mut self,
        prim: &Prim,
        inputs: Vec<Operand>,
        dtype: DType,
        layout: Layout,
        tag: usize,
    ) -> Operand {
        let output = Operand { place: Place::Cell(self.launches.len()), dtype, layout };
        self.ops.push(self.op);
        self.launches.push(Launch { prim: prim.clone(), inputs, output: output.clone(), tail: None, tag });
        output
    }

    fn copy(&mut self, x: &Operand, tag: usize) -> Operand {
        self.launch(&COPY, vec![x.clone()], x.dtype, Layout::dense(&x.layout.shape), tag)
    }

    /// Ends the schedule with these results, each with its tag.
    pub fn finish<'a>(mut self, results: impl IntoIterator<Item = (&'a Operand, usize)>) -> Schedule {
        let mut outputs = Vec::new();
        for (result, tag) in results {
            // A small part of a large temporary is copied out, so that it does not keep the whole alive.
            let pins = matches!(result.place, Place::Cell(cell) if self.launches[cell].output.layout.len() > 2 * result.layout.len());
            outputs.push(if pins || !result.layout.is_dense() {
                self.copy(result, tag)
            } else {
                result.clone()
            });
        }
        self.tile(&mut outputs);
        if self.on_host {
            self.attach_tails(&outputs);
        }
        let mut schedule =
            Schedule { inputs: self.inputs, cells: Vec::new(), launches: self.launches, outputs };
        memory::plan(&mut schedule);
        schedule
    }
}

fn needs_dense(prim: &Prim, operand: usize) -> bool {
    match prim {
        Prim::Map(_)
        | Prim::Reduce { .. }
        | Prim::Concat { .. }
        | Prim::Composite(Composite::Blend { .. }) => false,
        Prim::MatMul(_) | Prim::Conv(..) => operand == 2,
        Prim::Gather { .. } => operand == 1,
        Prim::Lstm(..) => operand != 1,
        _ => true,
    }
}

fn output_layout(prim: &Prim, operands: &[&Operand], shape: &[usize]) -> Layout {
    let order = match prim {
        Prim::Conv(conv, _) => Some(conv.axes()),
        // Following an operand's order keeps both in step in memory, whatever transposes came before.
        Prim::Map(_) => operands
            .iter()
            .map(|operand| &operand.layout)
            .find(|layout| {
                layout.shape[..] == *shape
                    && layout.strides.iter().zip(shape).all(|(&stride, &size)| stride != 0 || size == 1)
            })
            .map(Layout::memory_order),
        _ => None,
    };
    order.map_or_else(|| Layout::dense(shape), |order| Layout::dense_in_order(shape, order.into_iter()))
}
