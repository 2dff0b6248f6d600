//! Fused elementwise programs. Each input is read from memory once, and only the result is written.

mod code;
mod math;
mod steps;

pub(crate) use code::Code;
use code::Registers;
use hilt_core::prim::Program;
use hilt_core::schedule::Launch;
use hilt_core::{Layout, Result};
use smallvec::SmallVec;

use crate::kernels::{Call, Kernel, kernel};
use crate::simd::Level;
use crate::strided;

/// The shortest row at which blocks end, so that an input that is dense along it needs no gathering.
const LONG_ROW: usize = 48;

enum Access {
    Dense,
    Scalar,
    Rows(Layout),
    Gathered(Layout),
}

pub(crate) fn prepare(level: Level, program: &Program, launch: &Launch) -> Result<Kernel> {
    let (output, out_size) = (&launch.output.layout, launch.output.dtype.size());
    let (len, order) = (output.len(), output.memory_order());
    let in_step = |layout: &Layout| layout.broadcast(&output.shape).select(order.iter().copied()).merged();
    if program.steps.is_empty() {
        let source = in_step(&launch.inputs[0].layout);
        return kernel(move |call| {
            // SAFETY: the ranges partition the output, which has the shape of `source`.
            call.split(len, 2, |range| unsafe {
                let target = call.output::<u8>().add(range.start * out_size);
                if !std::ptr::eq(call.input::<u8>(0), call.output()) {
                    strided::read(out_size, call.input(0), &source, range.start, range.len(), target);
                }
                Ok(())
            })
        });
    }

    let dtypes: Vec<_> = launch.inputs.iter().map(|input| input.dtype).collect();
    let code = Code::new(level, program, &dtypes)?;
    let mut row = len;
    let mut inputs = Vec::new();
    for input in &launch.inputs {
        let layout = in_step(&input.layout);
        let access = match (&layout.shape[..], &layout.strides[..]) {
            (_, [1]) => Access::Dense,
            (_, [0]) => Access::Scalar,
            // Every such width is a product of the output's last sizes, so the least divides the others.
            (&[.., width], [.., 1]) if width >= LONG_ROW => {
                row = row.min(width);
                Access::Rows(layout)
            }
            _ => Access::Gathered(layout),
        };
        inputs.push((input.dtype.size(), access));
    }
    let cost = program.steps.len() + 1;
    kernel(move |call: &Call| {
        // SAFETY: the ranges partition the output, each input is read at the same positions of its broadcast
        // view, and a register holds one block.
        call.split(len, cost, |range| unsafe {
            let mut registers = Registers::new();
            let mut frame = code.frame(&mut registers, range.len());
            let mut start = range.start;
            let mut ahead = SmallVec::<[*const f32; 8]>::new();
            if range.len() > code.block {
                let dense =
                    inputs.iter().enumerate().filter(|(_, input)| matches!(input, (4, Access::Dense)));
                let output = (out_size == 4).then_some(call.output::<f32>().cast_const());
                ahead.extend(
                    dense
                        .map(|(index, _)| call.input(index))
                        .chain(output)
                        .map(|first: *const f32| first.add(start)),
                );
            }
            while start < range.end {
                let count =
                    code.block.min(range.end - start).min(if row < len { row - start % row } else { len });
                for (index, (size, access)) in inputs.iter().enumerate() {
                    let source = call.input::<u8>(index);
                    match access {
                        Access::Dense => frame.bind(index, source.add(start * size)),
                        Access::Rows(view) => {
                            frame.bind(index, source.offset(view.position(start) * *size as isize))
                        }
                        Access::Gathered(view) => {
                            strided::read(*size, source, view, start, count, frame.register(index))
                        }
                        Access::Scalar if start == range.start => crate::number::with_size!(*size, T => {
                            let len = code.block.min(range.len());
                            strided::copy_run(source.cast::<T>(), 0, len, frame.register(index).cast());
                        }),
                        Access::Scalar => {}
                    }
                }
                let out = call.output::<u8>().add(start * out_size);
                ahead.iter_mut().for_each(|stream| *stream = stream.wrapping_add(count));
                frame.run(out, count, &ahead)?;
                start += count;
            }
            Ok(())
        })
    })
}
