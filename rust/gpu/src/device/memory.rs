//! Pooled blocks of a device's memory, and the only copies between them and the host.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hilt_core::prim::Program;
use hilt_core::schedule::{Operand, Scheduler};
use hilt_core::{
    Buffer, Cancel, Counter, DType, Device, DeviceMemory, ErrorKind, Executable, Layout, Prim, Recycler,
    Result, Tensor, ensure, error,
};

use super::{Revisable, Shared};
use crate::check_process;
use crate::driver::Driver;
use crate::target::SHADERS;

/// The most bytes of a temporary whose kernels are so short that their addresses matter.
const SMALL_SCRATCH: usize = 4 << 20;

pub(crate) struct Memory<D: Driver> {
    pub gpu: &'static Shared<D>,
    pub block: ManuallyDrop<D::Block>,
    bytes: usize,
    pool: &'static Recycler<D::Block>,
    /// Another library has seen it, and may still be using it in a queue of its own when it is dropped.
    pub exported: AtomicBool,
}

impl<D: Driver> Memory<D> {
    pub fn of(buffer: &Buffer) -> Result<&Memory<D>> {
        let memory = buffer.memory().and_then(|memory| (memory as &dyn Any).downcast_ref());
        memory.ok_or_else(|| error!(Internal, "a tensor is not on the device that was to read it"))
    }

    pub fn into_buffer(self, mirror: Option<&[u8]>) -> Result<Arc<Buffer>> {
        let bytes = self.bytes;
        Ok(Arc::new(Buffer::on_device(Box::new(self), bytes, mirror)?))
    }

    /// `layout` is within what has been written.
    pub fn into_tensor(self, dtype: DType, layout: Layout, mirror: Option<&[u8]>) -> Result<Tensor> {
        view(self.into_buffer(mirror)?, dtype, layout)
    }

    pub fn write(&self, bytes: &[u8], moved: &Counter) -> Result<()> {
        ensure!(bytes.len() <= self.bytes, Internal, "{} bytes do not fit in {}", bytes.len(), self.bytes);
        self.gpu.driver.write(&self.block, bytes).map(|()| moved.add(bytes.len()))
    }
}

/// A tensor over a `buffer` that is on a device.
pub(super) fn view(buffer: Arc<Buffer>, dtype: DType, layout: Layout) -> Result<Tensor> {
    let fits = buffer.memory().is_some() && !dtype.is_object() && layout.fits(buffer.bytes() / dtype.size());
    ensure!(fits, Internal, "a view left its buffer");
    // SAFETY: it fits, and the host reads only a mirror, which is filled when it is made.
    Ok(unsafe { Tensor::from_buffer(dtype, layout, buffer) })
}

pub(super) fn bytes_of(tensor: &Tensor) -> Result<&[u8]> {
    tensor.as_bytes().ok_or_else(|| error!(Internal, "{tensor:?} is not dense and on the host"))
}

impl<D: Driver> Shared<D> {
    pub fn allocate(&'static self, bytes: usize) -> Result<Memory<D>> {
        self.take(&self.pool, bytes)
    }

    /// Memory that does not outlive a run.
    pub(super) fn scratch(&'static self, bytes: usize) -> Result<Memory<D>> {
        self.take(if bytes <= SMALL_SCRATCH { &self.scratch } else { &self.pool }, bytes)
    }

    /// A buffer that is to be filled to `bytes`, with room to spare if the device has that.
    pub(super) fn with_room(&'static self, bytes: usize) -> Result<Arc<Buffer>> {
        let memory = self.allocate(Buffer::bytes_with_room(bytes)).or_else(|_| self.allocate(bytes))?;
        let size = memory.bytes;
        Ok(Arc::new(Buffer::on_device(Box::new(memory), size, None)?.filled_to(bytes)))
    }

    pub(super) fn trim(&self) -> Result<()> {
        self.pool.trim();
        self.scratch.trim();
        self.driver.release()
    }

    fn take(&'static self, pool: &'static Recycler<D::Block>, bytes: usize) -> Result<Memory<D>> {
        check_process()?;
        let (most, name) = (self.limits.block, || self.device.short_name());
        ensure!(
            bytes <= most,
            ResourceExhausted,
            "{bytes} bytes are above {}'s limit of {most} for one tensor",
            name()
        );
        let allocate = |size: usize| self.driver.allocate(size.next_multiple_of(8).min(most));
        let block = pool.take(bytes, |size| match allocate(size) {
            Err(error) if error.kind() == ErrorKind::ResourceExhausted => {
                self.trim()?;
                allocate(size)
                    .map_err(|error| error.about(format_args!("cannot allocate {bytes} bytes on {}", name())))
            }
            other => other,
        })?;
        Ok(Memory { gpu: self, block: ManuallyDrop::new(block), bytes, pool, exported: false.into() })
    }

    /// A dense tensor from the host, which keeps a copy if it is `mirrored`.
    pub(super) fn upload(&'static self, tensor: &Tensor, mirrored: bool, moved: &Counter) -> Result<Tensor> {
        // A borrowed array may change meanwhile, and a mirror must not differ from the device.
        let stable = if mirrored { &tensor.copy()? } else { tensor };
        let bytes = bytes_of(stable)?;
        let memory = self.allocate(bytes.len())?;
        memory.write(bytes, moved)?;
        memory.into_tensor(tensor.dtype(), Layout::dense(tensor.shape()), mirrored.then_some(bytes))
    }
}

impl<D: Driver> DeviceMemory for Memory<D> {
    fn device(&self) -> Device {
        self.gpu.device
    }

    fn read(&self, offset: usize, target: &mut [u8], moved: &Counter, cancel: &Cancel) -> Result<()> {
        check_process()?;
        self.gpu.driver.read(&self.block, offset, target, cancel).map(|()| moved.add(target.len()))
    }

    fn join(&self, parts: &[Tensor], shape: &[usize]) -> Result<Tensor> {
        let mut scheduler = Scheduler::new(SHADERS);
        let row = |part: &Tensor| {
            Operand::constant(part.view(part.layout().broadcast(&[&[1], part.shape()].concat())))
        };
        let rows: Vec<Operand> = match parts {
            [only] => vec![Operand::constant(only.view(only.layout().merged()))],
            _ => parts.iter().map(row).collect(),
        };
        let mut joined = scheduler.apply(&Prim::Concat { axis: 0 }, &rows.iter().collect::<Vec<_>>(), 0)?;
        // One part is joined by a view, which is no new tensor.
        if joined.value().is_some() {
            joined = scheduler.apply(&Prim::Map(Arc::new(Program::COPY)), &[&joined], 0)?;
        }
        let prepared = Revisable::new(self.gpu, &scheduler.finish([(&joined, 0)]), &Arc::default())?;
        let results = prepared.run(&[], &Cancel::default()).map_err(|failure| failure.error)?;
        Ok(results[0].view(Layout::dense(shape)))
    }
}

impl<D: Driver> Drop for Memory<D> {
    fn drop(&mut self) {
        // A forked child leaves its parent's memory alone.
        if check_process().is_ok() {
            // SAFETY: the field is not used again.
            let block = unsafe { ManuallyDrop::take(&mut self.block) };
            if !self.exported.load(Relaxed) || self.gpu.driver.finish_all().is_ok() {
                self.pool.give_back(block, self.bytes);
            }
        }
    }
}
