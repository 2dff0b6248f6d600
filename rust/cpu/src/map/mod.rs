//! Fused elementwise programs. Each input is read from memory once, and only the result is written.

mod chain;
mod code;
mod links;
mod math;
mod steps;

use std::ops::Range;

pub(crate) use code::{Code, Registers};
use hilt_core::prim::Program;
use hilt_core::schedule::Launch;
use hilt_core::{DType, Layout, Result};
pub(crate) use links::number;
pub(crate) use math::{exp_of_negative, rough_exp_of_negative};
use smallvec::SmallVec;

use crate::call::{Call, Kernel, kernel};
use crate::simd::InstructionSet;
use crate::strided;

/// The shortest row at which blocks end, so that an input that is dense along it needs no gathering.
const LONG_ROW: usize = 48;

enum Access {
    Unread,
    Dense,
    Scalar,
    /// One short row, repeated, such as a value for each channel.
    Cycle(Layout),
    Rows(Layout),
    /// One value for each long row, such as for each plane of an image.
    Steps(Layout),
    Gathered(Layout),
}

/// A program with its operands' layouts, which computes any part of a result in the order of its memory.
pub(crate) struct Mapper {
    code: Code,
    /// With the size of an element.
    inputs: Vec<(usize, Access)>,
    out_size: usize,
    /// Where blocks must end, if they must.
    row: Option<usize>,
    /// The width of the cycles. Blocks are multiples of it, so that their registers are seldom refilled.
    period: Option<usize>,
}

/// `layout` as a map with this `output` goes through it.
pub(crate) fn in_step(layout: &Layout, output: &Layout) -> Layout {
    layout.broadcast(&output.shape).select(output.memory_order()).merged()
}

impl Mapper {
    pub fn new<'a>(
        isa: InstructionSet,
        program: &Program,
        operands: impl Iterator<Item = (DType, &'a Layout)> + Clone,
        output: &Layout,
    ) -> Result<Mapper> {
        let dtypes: SmallVec<[DType; 8]> = operands.clone().map(|(dtype, _)| dtype).collect();
        let (code, mut row) = (Code::new(isa, program, &dtypes)?, None::<usize>);
        let mut period = None;
        let access = |(input, (dtype, layout)): (usize, (DType, &Layout))| {
            let layout = in_step(layout, output);
            let access = match (&layout.shape[..], &layout.strides[..]) {
                _ if program.steps.iter().all(|step| !step.args.contains(&input)) => Access::Unread,
                (_, [1]) => Access::Dense,
                (_, [0]) => Access::Scalar,
                (&[_, width], [0, _]) if 2 * width <= code.block && *period.get_or_insert(width) == width => {
                    // Any block of it may be read.
                    Access::Cycle(Layout { shape: [code.block, width][..].into(), ..layout })
                }
                // Every such width is a product of the output's last sizes, so the least divides the others.
                (&[.., width], [.., 1]) if width >= LONG_ROW => {
                    row = Some(row.map_or(width, |row| row.min(width)));
                    Access::Rows(layout)
                }
                (&[.., width], [.., 0]) if width >= 2 * code.block => Access::Steps(layout),
                _ => Access::Gathered(layout),
            };
            (dtype.size(), access)
        };
        let inputs = operands.enumerate().map(access).collect();
        Ok(Mapper { out_size: code.dtype.size(), code, inputs, row, period })
    }

    /// Computes `count` runs of `len` elements, which start at `first` and are `step` apart.
    ///
    /// # Safety
    /// The pointers must be those of whole operands of the prepared layouts, as far as the runs reach.
    #[inline]
    pub unsafe fn run(
        &self,
        inputs: &[*const u8],
        output: *mut u8,
        [first, len, count, step]: [usize; 4],
    ) -> Result<()> {
        let (code, mut registers) = (&self.code, Registers::new());
        let mut frame = code.frame(&mut registers, len);
        let mut ahead = SmallVec::<[*const f32; 8]>::new();
        if (len > code.block && count == 1) || (count > 1 && len <= code.block && code.chain_prefetches) {
            let dense =
                self.inputs.iter().zip(inputs).filter(|(input, _)| matches!(input, (4, Access::Dense)));
            let is_apart = self.out_size == 4 && !inputs.contains(&output.cast_const());
            let streams = dense.map(|(_, input)| *input).chain(is_apart.then_some(output.cast_const()));
            ahead.extend(streams.map(|stream| stream.cast::<f32>().wrapping_add(first)));
        }
        let (period, mut phase) = (self.period.unwrap_or(1), usize::MAX);
        let block = code.block - self.period.map_or(0, |period| code.block % period);
        // For each input that goes in steps, the elements that have the value that fills its register.
        let mut filled = SmallVec::<[Range<usize>; 8]>::new();
        for run in 0..count {
            let (mut start, end) = (first + run * step, first + run * step + len);
            while start < end {
                let count = block.min(end - start).min(self.row.map_or(len, |row| row - start % row));
                let to_next = count + if start + count == end { step.saturating_sub(len) } else { 0 };
                let is_out_of_step = self.period.is_some() && phase != start % period;
                phase = if is_out_of_step { start % period } else { phase };
                // SAFETY: each input is read at the same positions of its broadcast view, and a register
                // holds one block.
                unsafe {
                    for (index, ((size, access), &source)) in self.inputs.iter().zip(inputs).enumerate() {
                        match access {
                            Access::Dense => frame.bind(index, source.wrapping_add(start * size)),
                            Access::Rows(view) => {
                                frame.bind(index, source.offset(view.position(start) * *size as isize))
                            }
                            Access::Gathered(view) => {
                                strided::read(*size, source, view, start, count, frame.register(index))
                            }
                            Access::Steps(view) => {
                                filled.resize(filled.len().max(index + 1), 0..0);
                                if start < filled[index].start || start + count > filled[index].end {
                                    let width = view.shape[view.rank() - 1];
                                    let row = start - start % width..start - start % width + width;
                                    // A block that is cut short would leave stale values for a longer one.
                                    let is_whole = count == block.min(len) && start + count <= row.end;
                                    filled[index] = if is_whole { row } else { 0..0 };
                                    strided::read(*size, source, view, start, count, frame.register(index))
                                }
                            }
                            Access::Scalar if start == first => crate::number::with_size!(*size, T => {
                                let register = frame.register(index).cast();
                                strided::copy_run(source.cast::<T>(), 0, code.block.min(len), register);
                            }),
                            Access::Cycle(view) if is_out_of_step => strided::read(
                                *size,
                                source,
                                view,
                                phase,
                                block.min(len),
                                frame.register(index),
                            ),
                            Access::Unread | Access::Scalar | Access::Cycle(_) => {}
                        }
                    }
                    ahead.iter_mut().for_each(|stream| *stream = stream.wrapping_add(to_next));
                    frame.run(output.wrapping_add(start * self.out_size), count, &ahead)?;
                }
                start += count;
            }
        }
        Ok(())
    }
}

pub(crate) fn prepare(isa: InstructionSet, program: &Program, launch: &Launch) -> Result<Kernel> {
    let (output, size) = (&launch.output.layout, launch.output.dtype.size());
    let (len, cost) = (output.len(), program.steps.len() + 1);
    if program.steps.is_empty() {
        let source = in_step(&launch.inputs[0].layout, output);
        return kernel(move |call| {
            // SAFETY: the ranges partition the output, which has the shape of `source`.
            call.split(len, 2, |range| unsafe {
                let target = call.output::<u8>().add(range.start * size);
                if !std::ptr::eq(call.input::<u8>(0), call.output()) {
                    strided::read(size, call.input(0), &source, range.start, range.len(), target);
                }
                Ok(())
            })
        });
    }
    let mapper =
        Mapper::new(isa, program, launch.inputs.iter().map(|input| (input.dtype, &input.layout)), output)?;
    kernel(move |call: &Call| {
        // SAFETY: the ranges partition the output.
        call.split(len, cost, |range| unsafe {
            mapper.run(call.inputs, call.output, [range.start, range.len(), 1, 0])
        })
    })
}
