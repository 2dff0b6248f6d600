//! Running commands. The host waits only for a fallback, or to learn whether a kernel that can fail has.

use std::sync::Arc;

use hilt_core::schedule::Schedule;
use hilt_core::{
    Buffer, Cancel, Counter, DType, DeviceMemory, Executable, LaunchError, Layout, Prim, Result, Shape,
    Tensor, Tensors, Traffic, ensure, error,
};
use hilt_cpu::Cpu;
use smallvec::SmallVec;

use super::memory::{self, Memory};
use super::{Pipeline, Shared};
use crate::check_process;
use crate::commands::{Command, CommandList, Dispatch, Fallback, Gemm, Matrix, Output, Slot};
use crate::driver::{Driver, Launch};
use crate::kernel::STATUS_WORDS;
use crate::lower::lower;

/// The commands after which a run looks whether it must stop.
const CHECK_EVERY: usize = 32;

/// What a run does around one command.
struct Around<D: Driver> {
    pipeline: Option<Pipeline<D>>,
    /// The slots that it is the first to use, and the last.
    takes: SmallVec<[usize; 2]>,
    frees: SmallVec<[usize; 2]>,
}

pub(super) struct Prepared<D: Driver> {
    gpu: &'static Shared<D>,
    list: CommandList,
    around: Vec<Around<D>>,
}

/// With the counters of the session that prepared it.
pub(super) struct Counted<D: Driver>(pub Prepared<D>, pub Arc<Traffic>);

impl<D: Driver> Executable for Counted<D> {
    fn tags(&self) -> Vec<usize> {
        self.0.list.commands.iter().map(|(_, tag)| *tag).collect()
    }

    fn run(&self, inputs: &[&Tensor], cancel: &Cancel) -> Result<Tensors, LaunchError> {
        self.0.run(inputs, &self.1, cancel)
    }
}

impl<D: Driver> Prepared<D> {
    pub fn new(gpu: &'static Shared<D>, schedule: &Schedule, moved: &Counter) -> Result<Self> {
        Prepared::of_list(gpu, lower(schedule, gpu.limits)?, moved)
    }

    pub fn of_list(gpu: &'static Shared<D>, mut list: CommandList, moved: &Counter) -> Result<Self> {
        check_process()?;
        let (mut around, mut last_use) = (Vec::new(), vec![None; list.slots.len()]);
        for (index, (command, _)) in list.commands.iter().enumerate() {
            let takes =
                command.slots().into_iter().filter(|&slot| last_use[slot].replace(index).is_none()).collect();
            let pipeline = if let Command::Dispatch(dispatch) = command {
                Some(gpu.pipeline(&dispatch.kernel))
            } else {
                None
            };
            around.push(Around { pipeline, takes, frees: SmallVec::new() });
        }
        for (slot, last) in list.slots.iter_mut().zip(&last_use) {
            if let (Slot::Constant(tensor), Some(_)) = (slot, last) {
                *tensor = gpu.constant(tensor, moved)?;
            }
        }
        list.outputs
            .iter()
            .filter_map(Output::slot)
            .chain(list.status)
            .for_each(|slot| last_use[slot] = None);
        for (slot, last) in last_use.into_iter().enumerate() {
            last.into_iter().for_each(|last| around[last].frees.push(slot));
        }
        Ok(Prepared { gpu, list, around })
    }

    pub fn run(
        &self,
        inputs: &[&Tensor],
        traffic: &Traffic,
        cancel: &Cancel,
    ) -> Result<Tensors, LaunchError> {
        check_process()?;
        let Prepared { gpu, list, around } = self;
        let suits = |(input, (dtype, shape)): (&&Tensor, &(DType, Shape))| {
            let here = input.gpu().is_none_or(|device| device == gpu.device);
            here && input.dtype() == *dtype && input.shape().iter().eq(shape) && input.layout().is_dense()
        };
        let suit = inputs.len() == list.inputs.len() && inputs.iter().zip(&list.inputs).all(suits);
        ensure!(suit, Internal, "kernels for {:?} were given {inputs:?}", list.inputs);

        let mut run = Run { gpu, list, inputs, traffic, cancel, held: vec![None; list.slots.len()] };
        for (index, ((command, tag), around)) in list.commands.iter().zip(around).enumerate() {
            if index % CHECK_EVERY == CHECK_EVERY - 1 {
                cancel.check()?;
            }
            if let Command::Fallback(_) = command {
                run.check_status()?;
            }
            run.issue(command, around).map_err(|error| LaunchError { tag: Some(*tag), error })?;
            if let Some(lap) = cancel.lap() {
                gpu.driver.finish(cancel)?;
                let bytes =
                    |&slot: &usize| if let Slot::Temporary(bytes) = list.slots[slot] { bytes } else { 0 };
                lap(*tag, around.takes.iter().map(bytes).sum());
            }
        }
        run.check_status()?;
        Ok(list.outputs.iter().map(|output| run.tensor(output)).collect::<Result<_>>()?)
    }
}

struct Run<'a, D: Driver> {
    gpu: &'static Shared<D>,
    list: &'a CommandList,
    inputs: &'a [&'a Tensor],
    traffic: &'a Traffic,
    cancel: &'a Cancel<'a>,
    /// Each slot's buffer while it is needed, and the byte at which the slot starts.
    held: Vec<Option<(Arc<Buffer>, usize)>>,
}

impl<D: Driver> Run<'_, D> {
    fn issue(&mut self, command: &Command, around: &Around<D>) -> Result<()> {
        let start_of =
            |tensor: &Tensor| (tensor.buffer().clone(), tensor.layout().offset * tensor.dtype().size());
        for &slot in &around.takes {
            self.held[slot] = Some(match &self.list.slots[slot] {
                Slot::Temporary(bytes) => (self.gpu.allocate(*bytes)?.into_buffer(None)?, 0),
                Slot::Constant(tensor) => start_of(tensor),
                Slot::Input if self.inputs[slot].gpu().is_some() => start_of(self.inputs[slot]),
                Slot::Input => {
                    start_of(&self.gpu.upload(self.inputs[slot], false, &self.traffic.to_device)?)
                }
            });
        }
        match (command, &around.pipeline) {
            (Command::Dispatch(dispatch), Some(pipeline)) => self.dispatch(dispatch, pipeline)?,
            (Command::Gemm(gemm), _) => self.gemm(gemm)?,
            (Command::Fallback(fallback), _) => self.fall_back(fallback)?,
            (Command::Dispatch(_), None) => return Err(error!(Internal, "a dispatch has no pipeline")),
        }
        around.frees.iter().for_each(|&slot| self.held[slot] = None);
        Ok(())
    }

    fn buffer(&self, slot: usize) -> Result<&(Arc<Buffer>, usize)> {
        self.held[slot].as_ref().ok_or_else(|| error!(Internal, "a buffer was freed before its last use"))
    }

    fn memory(&self, slot: usize) -> Result<(&Memory<D>, usize)> {
        let (buffer, start) = self.buffer(slot)?;
        Ok((Memory::of(buffer)?, *start))
    }

    fn dispatch(&self, dispatch: &Dispatch, pipeline: &Pipeline<D>) -> Result<()> {
        let pipeline = match pipeline.get() {
            Some(compiled) => compiled,
            None => {
                self.cancel.check()?;
                let compiled = self.gpu.driver.compile(&dispatch.kernel)?;
                pipeline.get_or_init(|| compiled)
            }
        };
        let mut parameters = SmallVec::<[i32; 64]>::from_slice(&dispatch.parameters);
        let mut bindings = SmallVec::<[_; 8]>::new();
        for binding in &dispatch.bindings {
            let (memory, base) = self.memory(binding.slot)?;
            let (start, end) = (base + binding.bytes.start, base + binding.bytes.end);
            let early = start % self.gpu.limits.alignment;
            if let Some((offset, size)) = binding.offset {
                parameters[offset] += (early / size) as i32;
            }
            bindings.push((&*memory.block, start - early..end.next_multiple_of(8)));
        }
        let Dispatch { grid, work, .. } = *dispatch;
        self.gpu.driver.launch(
            Launch { pipeline, bindings: &bindings, parameters: &parameters, grid, work },
            self.cancel,
        )
    }

    fn gemm(&self, Gemm { dtype, sizes, matrices }: &Gemm<usize>) -> Result<()> {
        let [a, b, c] =
            matrices.each_ref().map(|&Matrix { memory, start, transposed, leading, batch_stride }| {
                let (memory, base) = self.memory(memory)?;
                Ok::<_, hilt_core::Error>(Matrix {
                    memory: &*memory.block,
                    start: base + start,
                    transposed,
                    leading,
                    batch_stride,
                })
            });
        self.gpu.driver.gemm(Gemm { dtype: *dtype, sizes: *sizes, matrices: [a?, b?, c?] })
    }

    fn fall_back(
        &self,
        Fallback { prim, epilogue, operands, output, order, cause }: &Fallback,
    ) -> Result<()> {
        self.traffic.fall_back(&format!("{} {cause}", self.gpu.device.short_name()));
        let moved = &self.traffic.between;
        let operands = operands.iter().map(|operand| self.tensor(operand)?.readable(moved, self.cancel));
        let result = Cpu::plain().evaluate(prim, &operands.collect::<Result<Tensors>>()?, self.cancel)?;
        let mapped =
            |program| Cpu::plain().evaluate(&Prim::Map(program), std::slice::from_ref(&result), self.cancel);
        let result = epilogue.clone().map(mapped).transpose()?.unwrap_or(result);
        let result = Cpu::plain().dense(result.view(result.layout().select(order.iter().copied())))?;
        self.memory(*output)?.0.write(memory::bytes_of(&result)?, moved)
    }

    fn tensor(&self, output: &Output) -> Result<Tensor> {
        match output {
            Output::Constant(tensor) => Ok(tensor.clone()),
            Output::Input(input, layout) => {
                let offset = self.inputs[*input].layout().offset + layout.offset;
                Ok(self.inputs[*input].view(Layout { offset, ..layout.clone() }))
            }
            Output::Slot(slot, dtype, layout) => {
                memory::view(self.buffer(*slot)?.0.clone(), *dtype, layout.clone())
            }
        }
    }

    fn check_status(&self) -> Result<(), LaunchError> {
        let Some(slot) = self.list.status.filter(|&slot| self.held[slot].is_some()) else { return Ok(()) };
        let mut status = [0u32; STATUS_WORDS];
        // These words are no tensor's, so they are not counted.
        self.memory(slot)?.0.read(
            0,
            bytemuck::cast_slice_mut(&mut status),
            &Counter::default(),
            self.cancel,
        )?;
        match self.list.sites.get(status[1] as usize).filter(|_| status[0] != 0) {
            Some((fault, tag)) => Err(LaunchError { tag: Some(*tag), error: fault.explain(status) }),
            None => Ok(()),
        }
    }
}
