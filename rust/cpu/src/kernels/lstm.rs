//! The recurrence of an LSTM.

use std::ptr::null;

use hilt_core::prim::{Lstm, Product};
use hilt_core::schedule::Launch;
use hilt_core::{DType, Result, ensure};
use smallvec::SmallVec;

use super::{Kernel, kernel};
use crate::gemm::{Gemm, Matrix, Operands, Weights};
use crate::map::Code;
use crate::simd::Level;

pub(super) fn prepare(level: Level, launch: &Launch, lstm: &Lstm, product: &Product) -> Result<Kernel> {
    let shape = &launch.output.layout.shape;
    let (steps, batch, units, reverse) = (shape[0] - 2, shape[1], shape[2], lstm.reverse);
    let gemm = Gemm::new(level, batch, Weights::of(&launch.prim, &launch.inputs[1].layout), product)?;
    let next_cell = Code::new(level, &lstm.cell, &[DType::F32; 8])?;
    let next_hidden = Code::new(level, &lstm.hidden, &[DType::F32; 8])?;
    // SAFETY: the operands are dense with the shapes that `Lstm` lists, and the lengths are checked.
    kernel(move |call| unsafe {
        // A copy, as a borrowed operand could change after it is checked.
        let lengths = SmallVec::<[i64; 16]>::from_slice(std::slice::from_raw_parts(call.input(4), batch));
        for &length in &lengths {
            ensure!(
                (0..=steps as i64).contains(&length),
                "a sequence length of {length} is not in 0..={steps}"
            );
        }
        let state_len = batch * units;
        let state = |step: usize, row: usize| call.output::<f32>().add(step * state_len + row * units);
        call.output::<f32>().write_bytes(0, steps * state_len);
        call.input::<f32>(2).copy_to_nonoverlapping(state(steps, 0), state_len);
        call.input::<f32>(3).copy_to_nonoverlapping(state(steps + 1, 0), state_len);
        let scratch = call.scratch(4 * state_len * size_of::<f32>())?;
        for step in 0..steps {
            if step > 0 {
                call.watch.check()?;
            }
            gemm.run(call, 1, |_| Operands {
                a: Matrix(state(steps, 0), units as isize, 1),
                b: call.input(1),
                group: 0,
                c: scratch.as_ptr().cast(),
                bias: null(),
            })?;
            for (row, &length) in lengths.iter().enumerate().filter(|(_, length)| step < **length as usize) {
                let time = if reverse { length as usize - 1 - step } else { step };
                let gates = std::slice::from_raw_parts_mut(
                    scratch.as_ptr().cast::<f32>().add(row * 4 * units),
                    4 * units,
                );
                let projected = std::slice::from_raw_parts(
                    call.input::<f32>(0).add((time * batch + row) * 4 * units),
                    4 * units,
                );
                gates.iter_mut().zip(projected).for_each(|(gate, input)| *gate += input);
                let (hidden, cell) = (state(steps, row), state(steps + 1, row));
                let operands: [*const f32; 8] = std::array::from_fn(|index| match index {
                    0..4 => gates.as_ptr().add(index * units),
                    4 => cell.cast_const(),
                    _ => call.input::<f32>(5).add((index - 5) * units),
                });
                next_cell.run_f32(&operands, cell, units)?;
                next_hidden.run_f32(&operands, hidden, units)?;
                hidden.copy_to_nonoverlapping(state(time, row), units);
            }
        }
        Ok(())
    })
}
