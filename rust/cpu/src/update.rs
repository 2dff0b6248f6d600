//! Updating a tensor in its own memory.

use std::sync::Arc;

use hilt_core::prim::{Elementwise, Program};
use hilt_core::{Buffer, Layout, Result, Tensor, Watch, ensure};

use crate::Cpu;
use crate::kernels::Call;
use crate::map::Code;

/// It cannot be interrupted, so `target` is never left half-changed.
pub(crate) fn update(cpu: &Cpu, op: Elementwise, target: &mut Tensor, operand: &Tensor) -> Result<()> {
    let (dtype, len) = (target.dtype(), target.layout().len());
    ensure!(dtype.is_number() && !op.can_fail(dtype), InvalidType, "cannot update a tensor of {dtype}");
    ensure!(op.dtype(&[dtype, operand.dtype()])? == dtype, Internal, "{op:?} changes the dtype");
    ensure!(target.shape() == operand.shape(), "cannot update {target:?} with {operand:?}");
    let suits = |tensor: &Tensor| tensor.layout().is_dense() && tensor.gpu().is_none();
    ensure!(suits(target) && suits(operand), Internal, "an update is not dense and on the host");
    let code = Code::new(cpu.level, &Program::single(op), &[dtype; 2])?;
    let copy = match target.is_sole_owner() {
        true => None,
        false => Some(Buffer::allocate(len * dtype.size(), cpu.pool.as_ref())?),
    };
    let call = Call {
        inputs: &[target.as_ptr(), operand.as_ptr()],
        output: copy.as_ref().map_or(target.as_ptr().cast_mut(), Buffer::as_ptr),
        cpu,
        watch: &Watch::default(),
    };
    // SAFETY: the ranges partition three dense tensors of one size, and the output has no other owner.
    call.split(len, 2, |range| unsafe {
        let start = range.start * dtype.size();
        let inputs = [0, 1].map(|index| call.input::<u8>(index).add(start));
        code.run_dense(dtype.size(), &inputs, call.output::<u8>().add(start), range.len())
    })?;
    if let Some(buffer) = copy {
        // SAFETY: the buffer has just been filled.
        *target = unsafe { Tensor::from_buffer(dtype, Layout::dense(target.shape()), Arc::new(buffer)) };
    }
    Ok(())
}
