//! Updating a tensor in its own memory. Nothing here can be interrupted, so none is left half-changed.

use std::sync::Arc;

use hilt_core::prim::{Elementwise, Program};
use hilt_core::{Buffer, Cancel, Layout, Result, Tensor, ensure};
use smallvec::SmallVec;

use crate::Cpu;
use crate::call::Call;
use crate::map::{Code, Registers};
use crate::number::with_size;
use crate::strided::copy_run;

fn is_dense_on_host(tensor: &Tensor) -> bool {
    tensor.layout().is_dense() && tensor.gpu().is_none()
}

pub(crate) fn update(cpu: &Cpu, program: &Program, target: &mut Tensor, operands: &[Tensor]) -> Result<()> {
    let (dtype, len, size) = (target.dtype(), target.layout().len(), target.dtype().size());
    let is_safe = !program.steps.iter().any(|step| step.op.can_fail(dtype));
    ensure!(dtype.is_number() && is_safe, InvalidType, "cannot update a tensor of {dtype}");
    for operand in operands {
        let fits = operand.shape() == target.shape() || operand.shape().is_empty();
        ensure!(fits && operand.dtype() == dtype, "cannot update {target:?} with {operand:?}");
    }
    let code = Code::new(cpu.isa, program, &SmallVec::<[_; 3]>::from_elem(dtype, 1 + operands.len()))?;
    let suits = is_dense_on_host(target) && operands.iter().all(is_dense_on_host) && code.dtype == dtype;
    ensure!(suits, Internal, "an update is not dense, on the host and of one dtype");
    let copy = match target.is_sole_owner() {
        true => None,
        false => Some(Buffer::allocate(len * size, cpu.pools.own())?),
    };
    let inputs: SmallVec<[_; 3]> = [&*target].into_iter().chain(operands).map(Tensor::as_ptr).collect();
    let output = copy.as_ref().map_or(target.as_ptr().cast_mut(), Buffer::as_ptr);
    let call =
        Call { inputs: &inputs, output, threads: cpu.threads, pools: &cpu.pools, cancel: &Cancel::default() };
    let is_repeated = |input: usize| input > 0 && operands[input - 1].layout().len() < len;
    call.split(len, 1 + program.steps.len(), |range| {
        let mut registers = Registers::new();
        let mut frame = code.frame(&mut registers, range.len());
        for input in (0..program.inputs).filter(|&input| is_repeated(input)) {
            // SAFETY: a register holds one block.
            with_size!(size, T => unsafe { copy_run(call.input::<T>(input), 0, code.block, frame.register(input).cast()) });
        }
        for start in range.clone().step_by(code.block) {
            for input in (0..program.inputs).filter(|&input| !is_repeated(input)) {
                frame.bind(input, call.input::<u8>(input).wrapping_add(start * size));
            }
            // SAFETY: the ranges partition dense tensors of one size, and the output has no other owner.
            unsafe { frame.run(call.output::<u8>().add(start * size), code.block.min(range.end - start), &[])? };
        }
        Ok(())
    })?;
    if let Some(buffer) = copy {
        // SAFETY: the buffer has just been filled.
        *target = unsafe { Tensor::from_buffer(dtype, Layout::dense(target.shape()), Arc::new(buffer)) };
    }
    Ok(())
}

pub(crate) fn scatter(
    cpu: &Cpu,
    op: Option<Elementwise>,
    target: &mut Tensor,
    rows: &[i64],
    updates: &Tensor,
) -> Result<()> {
    let (dtype, size, width) =
        (target.dtype(), target.dtype().size(), updates.layout().len() / rows.len().max(1));
    let count = target.layout().len() / width.max(1);
    let suits = is_dense_on_host(target) && is_dense_on_host(updates) && updates.dtype() == dtype;
    ensure!(suits && rows.iter().all(|&row| (row as usize) < count), Internal, "a scatter was not checked");
    let code = op.map(|op| Code::new(cpu.isa, &Program::single(op), &[dtype; 2])).transpose()?;
    ensure!(code.as_ref().is_none_or(|code| code.dtype == dtype), Internal, "{op:?} changes the dtype");
    if !target.is_sole_owner() {
        *target = target.copy()?;
    }
    if let Some(objects) = target.objects_mut() {
        let places = rows.iter().flat_map(|&row| row as usize * width..(row as usize + 1) * width);
        places.zip(updates.objects()).for_each(|(place, object)| objects[place] = object.clone());
        return Ok(());
    }
    for (index, &row) in rows.iter().enumerate() {
        // SAFETY: both rows are within their tensors, and the target has no other owner.
        unsafe {
            let (stored, update) = (
                target.as_ptr().add(row as usize * width * size),
                updates.as_ptr().add(index * width * size),
            );
            match &code {
                Some(code) => code.run_dense(size, &[stored, update], stored.cast_mut(), width)?,
                None => update.copy_to_nonoverlapping(stored.cast_mut(), width * size),
            }
        }
    }
    Ok(())
}
