//! A schedule with its kernels chosen and its addresses worked out.

use std::mem::MaybeUninit;
use std::sync::Arc;

use hilt_core::schedule::{Operand, Place, Schedule};
use hilt_core::{
    Buffer, Cancel, DType, Executable, LaunchError, Layout, Result, Shape, Tensor, Tensors, ensure,
};
use smallvec::SmallVec;

use crate::Cpu;
use crate::call::{Call, Kernel};
use crate::kernels;

/// Scratch of up to this size is on the stack.
#[repr(align(64))]
struct StackArena(MaybeUninit<[u8; 32 << 10]>);

/// The bytes below which a tensor that grows is simply copied.
const LEAST_GROWING: usize = 4 << 10;

/// A position in one of a run's bases: its inputs, then its outputs' buffers, then the arena.
enum Address {
    Based(usize, usize),
    Constant(Tensor),
}

struct Step {
    kernel: Kernel,
    inputs: Vec<Address>,
    output: Address,
    tag: usize,
    bytes: usize,
    check_after: bool,
}

enum Output {
    Input(usize, Layout),
    Constant(Tensor),
    Buffer(usize, DType, Layout),
}

pub(crate) struct Prepared {
    cpu: Cpu,
    inputs: Vec<(DType, Shape)>,
    /// The bytes of each output's buffer, and the input that it starts with if it is a growing copy of one.
    buffers: Vec<(usize, Option<usize>)>,
    arena: usize,
    steps: Vec<Step>,
    outputs: Vec<Output>,
}

impl Prepared {
    pub fn new(cpu: &Cpu, schedule: &Schedule) -> Result<Prepared> {
        let first_buffer = schedule.inputs.len();
        let arena_base = first_buffer + schedule.cells.iter().filter(|cell| cell.escapes).count();
        let (mut buffers, mut arena, mut cells) = (Vec::new(), 0usize, Vec::new());
        for cell in &schedule.cells {
            if cell.escapes {
                cells.push((first_buffer + buffers.len(), 0));
                buffers.push((cell.bytes, None));
            } else {
                cells.push((arena_base, arena));
                arena = arena.saturating_add(cell.bytes.next_multiple_of(64));
            }
        }
        for launch in &schedule.launches {
            if let (Some(input), &Place::Cell(cell)) =
                (launch.extends(&schedule.inputs), &launch.output.place)
                && schedule.cells[cell].escapes
                && 2 * launch.inputs[0].layout.len() > launch.output.layout.len()
                && schedule.cells[cell].bytes >= LEAST_GROWING
            {
                buffers[cells[cell].0 - first_buffer].1 = Some(input);
            }
        }
        let address = |operand: &Operand| {
            let offset = operand.layout.offset * operand.dtype.size();
            match &operand.place {
                Place::Input(input) => Address::Based(*input, offset),
                Place::Cell(cell) => Address::Based(cells[*cell].0, cells[*cell].1.wrapping_add(offset)),
                Place::Constant(tensor) => Address::Constant(tensor.view(operand.layout.clone())),
            }
        };
        let (mut steps, mut unchecked) = (Vec::new(), 0usize);
        for launch in &schedule.launches {
            launch.inputs.iter().filter_map(Operand::value).try_for_each(|value| value.check_readable())?;
            unchecked = unchecked.saturating_add(launch.cost());
            let check_after = unchecked >= Cancel::CHECK_EVERY;
            unchecked = if check_after { 0 } else { unchecked };
            let (kernel, inputs) =
                (kernels::prepare(cpu.isa, launch)?, launch.inputs.iter().map(address).collect());
            steps.push(Step {
                kernel,
                inputs,
                output: address(&launch.output),
                tag: launch.tag,
                bytes: launch.output.layout.len() * launch.output.dtype.size(),
                check_after,
            });
        }
        let output = |operand: &Operand| match &operand.place {
            Place::Input(input) => Output::Input(*input, operand.layout.clone()),
            Place::Constant(tensor) => Output::Constant(tensor.view(operand.layout.clone())),
            Place::Cell(cell) => {
                Output::Buffer(cells[*cell].0 - first_buffer, operand.dtype, operand.layout.clone())
            }
        };
        let outputs = schedule.outputs.iter().map(output).collect();
        Ok(Prepared { cpu: cpu.clone(), inputs: schedule.inputs.clone(), buffers, arena, steps, outputs })
    }
}

impl Executable for Prepared {
    fn run(&self, inputs: &[&Tensor], cancel: &Cancel) -> Result<Tensors, LaunchError> {
        let suits = |(input, (dtype, shape)): (&&Tensor, &(DType, Shape))| {
            input.dtype() == *dtype
                && input.shape().iter().eq(shape)
                && input.layout().is_dense()
                && input.is_readable()
        };
        let suit = inputs.len() == self.inputs.len() && inputs.iter().zip(&self.inputs).all(suits);
        ensure!(suit, Internal, "kernels for {:?} were given {inputs:?}", self.inputs);

        let mut bases: SmallVec<[*mut u8; 16]> =
            inputs.iter().map(|input| input.as_ptr().cast_mut()).collect();
        let mut buffers = SmallVec::<[Arc<Buffer>; 4]>::new();
        for &(bytes, extends) in &self.buffers {
            // The system allocator is faster than the pool's lock for the very smallest.
            let pool = self.cpu.pool.as_ref().filter(|_| bytes >= 64);
            let buffer = match extends.map(|input| inputs[input]) {
                Some(old) if old.layout().offset == 0 && old.buffer().claim(old.nbytes()..bytes) => {
                    old.buffer().clone()
                }
                Some(old) if !old.buffer().is_borrowed() => Arc::new(Buffer::with_room(bytes, pool)?),
                _ => Arc::new(Buffer::allocate(bytes, pool)?),
            };
            bases.push(buffer.as_ptr());
            buffers.push(buffer);
        }
        let mut stack = StackArena(MaybeUninit::uninit());
        let large = self.arena > size_of::<StackArena>();
        let heap = large.then(|| Buffer::allocate(self.arena, self.cpu.pool.as_ref())).transpose()?;
        bases.push(heap.as_ref().map_or(stack.0.as_mut_ptr().cast(), Buffer::as_ptr));

        let resolve = |address: &Address| match address {
            Address::Based(base, offset) => bases[*base].wrapping_add(*offset),
            Address::Constant(tensor) => tensor.as_ptr().cast_mut(),
        };
        let mut operands = SmallVec::<[*const u8; 16]>::new();
        for step in &self.steps {
            operands.clear();
            operands.extend(step.inputs.iter().map(|input| resolve(input).cast_const()));
            let call = Call {
                inputs: &operands,
                output: resolve(&step.output),
                threads: self.cpu.threads,
                pool: self.cpu.pool.as_ref(),
                cancel,
            };
            (step.kernel)(&call).map_err(|error| LaunchError { tag: Some(step.tag), error })?;
            if let Some(lap) = cancel.lap() {
                lap(step.tag, step.bytes);
            }
            if step.check_after {
                cancel.check()?;
            }
        }

        let mut results = Tensors::new();
        for output in &self.outputs {
            results.push(match output {
                Output::Constant(tensor) => tensor.clone(),
                Output::Input(input, layout) => {
                    let offset = inputs[*input].layout().offset + layout.offset;
                    inputs[*input].view(Layout { offset, ..layout.clone() })
                }
                // SAFETY: the launch that owns this buffer has filled it, and the layout is a view of its
                // result.
                Output::Buffer(buffer, dtype, layout) => unsafe {
                    Tensor::from_buffer(*dtype, layout.clone(), buffers[*buffer].clone())
                },
            });
        }
        Ok(results)
    }
}
