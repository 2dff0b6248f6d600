//! Weights as `float32`: a whole matrix of codes, or some columns of packed weights.

use hilt_core::schedule::Launch;
use hilt_core::{DType, Format, Result, ensure};

use crate::call::{Kernel, kernel};
use crate::gemm::Encoding;
use crate::simd::InstructionSet;
use crate::strided::copy_run;

pub(super) fn matrix(launch: &Launch, format: &Format) -> Result<Kernel> {
    let (&Format { bits, depth, block, .. }, rows) = (format, launch.output.layout.shape[0]);
    let [codes, scales, zeros] =
        [0, 1, 2].map(|index| [0, 1].map(|axis| launch.inputs[index].layout.strides[axis]));
    let value = |code: usize| match &format.levels {
        Some(levels) => f32::from_bits(levels[code % 16]),
        None if launch.inputs[0].dtype == DType::I8 => f32::from(code as i8),
        None => (code % (1 << bits)) as f32,
    };
    let values: [f32; 256] = std::array::from_fn(value);
    kernel(move |call| {
        call.split(rows, 4 * depth, |rows| {
            let mut bytes = vec![0u8; depth.div_ceil(8 / bits)];
            for row in rows {
                let at = |strides: [isize; 2], index: usize| {
                    row as isize * strides[0] + index as isize * strides[1]
                };
                // SAFETY: each operand has this row, with an entry for each block, and the output is dense.
                unsafe {
                    copy_run(
                        call.input::<u8>(0).offset(at(codes, 0)),
                        codes[1],
                        bytes.len(),
                        bytes.as_mut_ptr(),
                    );
                    for (index, start) in (0..depth).step_by(block).enumerate() {
                        let scale = call.input::<f32>(1).offset(at(scales, index)).read();
                        let zero = call.input::<f32>(2).offset(at(zeros, index)).read();
                        for column in start..depth.min(start.saturating_add(block)) {
                            let code = bytes[column * bits / 8] >> (column * bits % 8);
                            call.output::<f32>()
                                .add(row * depth + column)
                                .write((values[usize::from(code)] - zero) * scale);
                        }
                    }
                }
            }
            Ok(())
        })
    })
}

/// A gather from packed weights. Each column is dense in the result.
pub(super) fn columns(
    isa: InstructionSet,
    launch: &Launch,
    encoding: Encoding,
    wrap: bool,
) -> Result<Kernel> {
    let (shape, picks, width) =
        (&launch.inputs[0].layout.shape, launch.inputs[1].layout.len(), 2 * isa.registers().0);
    let (depth, extent, bytes) = (shape[0], shape[1] as i64, encoding.bytes(shape[0], width));
    kernel(move |call| {
        call.split(picks, 16 * depth, |picks| {
            for pick in picks {
                // SAFETY: the indices are dense.
                let given = unsafe { call.input::<i64>(1).add(pick).read() };
                let index = if wrap && given < 0 { given + extent } else { given };
                ensure!(
                    (0..extent).contains(&index),
                    "index {given} is out of range for axis 0 of size {extent}"
                );
                // SAFETY: the column is in this panel, and its part of the result is zeroed before it is viewed.
                unsafe {
                    let panel = std::slice::from_raw_parts(
                        call.input::<u8>(0).add(index as usize / width * bytes),
                        bytes,
                    );
                    let target = call.output::<f32>().add(pick * depth);
                    target.write_bytes(0, depth);
                    encoding.read(
                        panel,
                        width,
                        index as usize % width,
                        std::slice::from_raw_parts_mut(target, depth),
                    );
                }
            }
            Ok(())
        })
    })
}
