//! Pooled blocks of a device's memory, and the only copies between them and the host.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hilt_core::prim::Program;
use hilt_core::schedule::{Operand, Scheduler};
use hilt_core::{
    Buffer, Cancel, Counter, DType, Device, DeviceMemory, ErrorKind, Layout, Prim, Result, Tensor, Traffic,
    ensure, error,
};

use super::{Prepared, Shared};
use crate::check_process;
use crate::driver::Driver;
use crate::target::Shaders;

pub(crate) struct Memory<D: Driver> {
    pub gpu: &'static Shared<D>,
    pub block: ManuallyDrop<D::Block>,
    bytes: usize,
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
        ensure!(bytes.len() == self.bytes, Internal, "{} bytes do not fill {}", bytes.len(), self.bytes);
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
        check_process()?;
        let (most, name) = (self.limits.block, || self.device.short_name());
        ensure!(
            bytes <= most,
            ResourceExhausted,
            "{bytes} bytes are above {}'s limit of {most} for one tensor",
            name()
        );
        let allocate = |size: usize| self.driver.allocate(size.next_multiple_of(8).min(most));
        let block = self.pool.take(bytes, |size| match allocate(size) {
            Err(error) if error.kind() == ErrorKind::ResourceExhausted => {
                self.pool.trim();
                self.driver.finish(&Cancel::default())?;
                allocate(size)
                    .map_err(|error| error.about(format_args!("cannot allocate {bytes} bytes on {}", name())))
            }
            other => other,
        })?;
        Ok(Memory { gpu: self, block: ManuallyDrop::new(block), bytes, exported: false.into() })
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
        let mut scheduler = Scheduler::new(&Shaders);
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
        let traffic = Traffic::default();
        let prepared = Prepared::new(self.gpu, &scheduler.finish([(&joined, 0)]), &traffic.to_device)?;
        let results = prepared.run(&[], &traffic, &Cancel::default()).map_err(|failure| failure.error)?;
        Ok(results[0].view(Layout::dense(shape)))
    }
}

impl<D: Driver> Drop for Memory<D> {
    fn drop(&mut self) {
        // A forked child leaves its parent's memory alone.
        if check_process().is_ok() {
            // SAFETY: the field is not used again.
            let block = unsafe { ManuallyDrop::take(&mut self.block) };
            if !self.exported.load(Relaxed) {
                self.gpu.pool.give_back(block, self.bytes);
            }
        }
    }
}
