//! What the GPUs tell the compiler. They fuse by structure, in `lower`, and so ask for little.

use hilt_core::{DType, Target};

pub(crate) struct Shaders;

impl Target for Shaders {
    fn takes_epilogue(&self, [_, product]: [DType; 2], result: DType, others: usize) -> bool {
        (product, result, others) == (DType::F32, DType::F32, 0)
    }

    /// A GPU needs many times more work in a launch than a CPU to be busy.
    fn spare_bytes(&self) -> usize {
        256 << 20
    }

    fn max_stack(&self) -> hilt_core::StackSize {
        hilt_core::StackSize { runs: 1024, elements: 4 << 20 }
    }
}
