//! The recurrence of an LSTM.

use std::ptr::null;

use hilt_core::prim::Lstm;
use hilt_core::schedule::Launch;
use hilt_core::{DType, Result, ensure};
use smallvec::SmallVec;

use crate::call::{Kernel, kernel};
use crate::gemm::{Gemm, Matrix, Operands};
use crate::map::Code;
use crate::simd::InstructionSet;

pub(super) fn prepare(isa: InstructionSet, launch: &Launch, lstm: &Lstm) -> Result<Kernel> {
    let shape = &launch.output.layout.shape;
    let (steps, batch, units, reverse) = (shape[0] - 2, shape[1], shape[2], lstm.reverse);
    let gemm = Gemm::of(isa, batch, launch)?;
    let next_cell = Code::new(isa, &lstm.cell, &[DType::F32; 8])?;
    let next_hidden = Code::new(isa, &lstm.hidden, &[DType::F32; 8])?;
    let reset = lstm.reset.as_ref().map(|reset| Code::new(isa, reset, &[DType::F32; 8])).transpose()?;
    kernel(move |call| {
        // SAFETY: there is a length for each row of the batch.
        let lengths = unsafe { std::slice::from_raw_parts(call.input(4), batch) };
        // A copy, as a borrowed operand could change after it is checked.
        let lengths = SmallVec::<[i64; 16]>::from_slice(lengths);
        for &length in &lengths {
            ensure!(
                (0..=steps as i64).contains(&length),
                "a sequence length of {length} is not in 0..={steps}"
            );
        }
        let state_len = batch * units;
        let state =
            |step: usize, row: usize| call.output::<f32>().wrapping_add(step * state_len + row * units);
        // SAFETY: the output is a state for each step and then two more, the size of the initial ones.
        unsafe {
            call.output::<f32>().write_bytes(0, steps * state_len);
            call.input::<f32>(2).copy_to_nonoverlapping(state(steps, 0), state_len);
            call.input::<f32>(3).copy_to_nonoverlapping(state(steps + 1, 0), state_len);
        }
        // The gates, and for a GRU its reset state and that state's product.
        let scratch = call.scratch(9 * state_len * size_of::<f32>())?;
        let [gates, again, reset_state] =
            [0, 4, 8].map(|at| scratch.as_ptr().cast::<f32>().wrapping_add(at * state_len));
        let multiply = |source: *mut f32, c: *mut f32| {
            let operands = Operands {
                a: Matrix(source, units as isize, 1),
                b: call.input(1),
                group: 0,
                c,
                bias: null(),
            };
            // SAFETY: each source is a state, and each result has room for its four gates.
            unsafe { gemm.run_one(call, operands) }
        };
        let operands = |row: usize| -> [*const f32; 8] {
            std::array::from_fn(|index| match index {
                0..4 => gates.wrapping_add((4 * row + index) * units).cast_const(),
                4 => state(steps + 1, row).cast_const(),
                _ => call.input::<f32>(5).wrapping_add((index - 5) * units),
            })
        };
        let apply = |code: &Code, row: usize, result: *mut f32| {
            // SAFETY: each operand and result is `units` long, and they overlap only where they are the same.
            unsafe { code.run_f32(&operands(row), result, units) }
        };
        for step in 0..steps {
            if step > 0 {
                call.cancel.check()?;
            }
            let running = lengths.iter().enumerate().filter(|(_, length)| step < **length as usize);
            let running =
                running.map(|(row, &length)| (row, if reverse { length as usize - 1 - step } else { step }));
            // Adds the input's share to a row of the gates, from gate `first` on.
            let project = |(row, time): (usize, usize), first: usize| {
                let (start, len) = ((4 * row + first) * units, (4 - first) * units);
                let inputs = call.input::<f32>(0).wrapping_add(4 * time * state_len + start);
                // SAFETY: the checked lengths keep `time` below `steps`, and each step has a row of gates.
                let inputs = unsafe { std::slice::from_raw_parts(inputs, len) };
                // SAFETY: the product has filled the gates, and nothing else refers to them.
                let sums = unsafe { std::slice::from_raw_parts_mut(gates.add(start), len) };
                sums.iter_mut().zip(inputs).for_each(|(gate, input)| *gate += input);
            };
            multiply(state(steps, 0), gates)?;
            running.clone().for_each(|at| project(at, 0));
            if let Some(reset) = &reset {
                (0..batch).try_for_each(|row| apply(reset, row, reset_state.wrapping_add(row * units)))?;
                multiply(reset_state, again)?;
                for (row, time) in running.clone() {
                    let last = (4 * row + 3) * units;
                    // SAFETY: it is the same gate of two parts of the scratch.
                    unsafe { again.add(last).copy_to_nonoverlapping(gates.add(last), units) };
                    project((row, time), 3);
                }
            }
            for (row, time) in running {
                apply(&next_cell, row, state(steps + 1, row))?;
                apply(&next_hidden, row, state(steps, row))?;
                // SAFETY: `time` is below `steps`, so they are two states of the output.
                unsafe { state(steps, row).copy_to_nonoverlapping(state(time, row), units) };
            }
        }
        Ok(())
    })
}
