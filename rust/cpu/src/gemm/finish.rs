//! What is done to a product's result while it is in cache: its epilogue, and then its tail.

use hilt_core::prim::Program;
use hilt_core::schedule::Launch;
use hilt_core::{DType, Result};
use smallvec::SmallVec;

use crate::call::Call;
use crate::map::Mapper;
use crate::simd::InstructionSet;

/// Each map, with the input of the launch that each of its operands is, or `None` for the result.
#[derive(Default)]
pub(crate) struct Finish(Vec<(Mapper, Vec<Option<usize>>)>);

impl Finish {
    pub fn new(isa: InstructionSet, epilogue: Option<&Program>, launch: &Launch) -> Result<Finish> {
        let (mut maps, output) = (Vec::new(), &launch.output.layout);
        if let Some(program) = epilogue {
            maps.push((Mapper::new(isa, program, [(DType::F32, output)].into_iter(), output)?, vec![None]));
        }
        if let Some(tail) = &launch.tail {
            let operand = |index: &Option<usize>| match index.map(|index| &launch.inputs[index]) {
                Some(input) => (input.dtype, &input.layout),
                None => (launch.output.dtype, &tail.layout),
            };
            let mapper = Mapper::new(isa, &tail.program, tail.operands.iter().map(operand), &tail.layout)?;
            maps.push((mapper, tail.operands.clone()));
        }
        Ok(Finish(maps))
    }

    /// Finishes `rows` of `columns` elements, which start at `first` and are `stride` apart.
    ///
    /// # Safety
    /// They must be complete, within the output of `call`, and this thread's alone.
    #[inline]
    pub unsafe fn run(
        &self,
        call: &Call,
        first: *mut f32,
        stride: usize,
        rows: usize,
        columns: usize,
    ) -> Result<()> {
        let (rows, len) = if columns == stride { (1, rows * columns) } else { (rows, columns) };
        self.0.iter().try_for_each(|(mapper, operands)| {
            let address =
                |index: &Option<usize>| index.map_or(call.output.cast_const(), |index| call.inputs[index]);
            let inputs: SmallVec<[*const u8; 8]> = operands.iter().map(address).collect();
            // SAFETY: the caller's contract.
            unsafe {
                mapper.run(
                    &inputs,
                    call.output,
                    [first.offset_from_unsigned(call.output()), len, rows, stride],
                )
            }
        })
    }
}
