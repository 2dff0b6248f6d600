//! Passing tensors to and from other CUDA libraries. Streams are numbered as in DLPack.

use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::result;
use hilt_core::{Cancel, DType, Device, Layout, Result, Tensor};

use super::Cuda;
use super::context::Event;
use crate::device::Memory;
use crate::driver::Driver;
use crate::{check_process, registry};

/// The stream that must wait for a producer's work before [`import`].
pub fn stream(device: Device) -> Result<usize> {
    Ok(registry::cuda(device)?.driver.context.stream as usize)
}

/// A dense copy, on `device`, of the view `layout` whose first element is at `address`. The producer may
/// reuse its memory once this returns.
///
/// # Safety
/// The view is not empty, and lies within memory of `device` that is ready in [`stream`].
pub unsafe fn import(device: Device, address: u64, dtype: DType, layout: &Layout) -> Result<Tensor> {
    let (gpu, span) = (registry::cuda(device)?, layout.span());
    let (context, bytes) = (gpu.driver.context, span.len() * dtype.size());
    let (memory, source) =
        (gpu.allocate(bytes)?, address.wrapping_sub(((layout.offset - span.start) * dtype.size()) as u64));
    // SAFETY: the caller's contract, and the new block is as large.
    let copy = || unsafe { result::memcpy_dtod_async(memory.block.address, source, bytes, context.stream) };
    context.with(copy)?;
    gpu.driver.finish(&Cancel::default())?;
    memory.into_tensor(dtype, layout.within_span(), None)?.into_owned()
}

/// The address of a tensor's first element, for a consumer that will read it in `stream`, or with `None` will
/// do its own waiting. The address is good while the tensor lives.
///
/// # Safety
/// `stream` is 1, 2 or the address of a live stream.
pub unsafe fn export(tensor: &Tensor, stream: Option<usize>) -> Result<u64> {
    check_process()?;
    let memory = Memory::<Cuda>::of(tensor.buffer())?;
    memory.exported.store(true, Relaxed);
    if let Some(stream) = stream {
        // SAFETY: the caller's contract. DLPack's numbers for the default streams are the driver's own.
        unsafe { Event::new(memory.gpu.driver.context)?.record()?.precede(stream as _)? };
    }
    Ok(memory.block.address + (tensor.layout().offset * tensor.dtype().size()) as u64)
}
