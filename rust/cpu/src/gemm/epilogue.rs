//! What is done to a product's result while it is in cache.

use hilt_core::Result;
use hilt_core::schedule::Launch;
use smallvec::SmallVec;

use crate::call::Call;
use crate::map::Mapper;
use crate::simd::InstructionSet;

/// A map if there is one, with the input of the launch that each of its operands is, or `None` for the result.
#[derive(Default)]
pub(crate) struct Epilogue(Option<(Mapper, Vec<Option<usize>>)>);

impl Epilogue {
    pub fn new(isa: InstructionSet, launch: &Launch) -> Result<Epilogue> {
        let Some(map) = &launch.epilogue else { return Ok(Epilogue(None)) };
        let operand = |index: &Option<usize>| match index.map(|index| &launch.inputs[index]) {
            Some(input) => (input.dtype, &input.layout),
            None => (launch.output.dtype, &map.layout),
        };
        let mapper = Mapper::new(isa, &map.program, map.operands.iter().map(operand), &map.layout)?;
        Ok(Epilogue(Some((mapper, map.operands.clone()))))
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
