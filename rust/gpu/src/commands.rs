//! What a schedule becomes on a GPU: dispatches over numbered buffers. It is the same for every driver.

use std::ops::Range;

use hilt_core::{DType, Error, Layout, Prim, Shape, Tensor, error};

use crate::kernel::{Kernel, STATUS_WORDS};

#[derive(Default)]
pub(crate) struct CommandList {
    pub inputs: Vec<(DType, Shape)>,
    /// The first are the inputs.
    pub slots: Vec<Slot>,
    /// Each with the tag of its launch.
    pub commands: Vec<(Command, usize)>,
    pub outputs: Vec<Output>,
    /// The slot that kernels report to, if any can fail.
    pub status: Option<usize>,
    /// What each site means, and the tag of its launch.
    pub sites: Vec<(Fault, usize)>,
}

pub(crate) enum Slot {
    Input,
    /// Dense, and on the host or the device.
    Constant(Tensor),
    /// Of so many bytes. No two launches write the same one, so a formula may read it at any later time.
    Temporary(usize),
}

pub(crate) enum Command {
    Dispatch(Dispatch),
    Gemm(Gemm<usize>),
    Fallback(Fallback),
}

impl Command {
    /// The slots that it reads or writes.
    pub fn slots(&self) -> Vec<usize> {
        match self {
            Command::Dispatch(dispatch) => dispatch.bindings.iter().map(|binding| binding.slot).collect(),
            Command::Gemm(gemm) => gemm.matrices.iter().map(|matrix| matrix.memory).collect(),
            Command::Fallback(Fallback { operands, output, .. }) => {
                operands.iter().filter_map(Output::slot).chain([*output]).collect()
            }
        }
    }
}

pub(crate) struct Dispatch {
    pub kernel: Kernel,
    /// Offsets are counted from the start of their binding's `bytes`.
    pub parameters: Vec<i32>,
    pub bindings: Vec<Binding>,
    pub grid: [u32; 2],
    /// A rough count of its operations.
    pub work: usize,
}

pub(crate) struct Binding {
    pub slot: usize,
    pub bytes: Range<usize>,
    /// The parameter to raise if the binding must start earlier, and the size of an element.
    pub offset: Option<(usize, usize)>,
}

/// A batch of products for a vendor's library: the third matrix is the first times the second.
pub(crate) struct Gemm<M> {
    pub dtype: DType,
    /// The batch, rows, columns and depth.
    pub sizes: [i32; 4],
    pub matrices: [Matrix<M>; 3],
}

pub(crate) struct Matrix<M> {
    pub memory: M,
    /// In bytes.
    pub start: usize,
    /// Its columns are dense, rather than its rows.
    pub transposed: bool,
    pub leading: i32,
    pub batch_stride: i64,
}

/// A launch that runs on the CPU.
pub(crate) struct Fallback {
    pub prim: Prim,
    pub epilogue: Option<std::sync::Arc<hilt_core::prim::Program>>,
    pub operands: Vec<Output>,
    pub output: usize,
    /// The result's axes, as they are nested in memory.
    pub order: Shape,
    pub cause: String,
}

/// A tensor that a run hands to the host's code.
pub(crate) enum Output {
    Constant(Tensor),
    /// A view of an input, wherever that is.
    Input(usize, Layout),
    Slot(usize, DType, Layout),
}

impl Output {
    pub fn slot(&self) -> Option<usize> {
        if let Output::Slot(slot, ..) = self { Some(*slot) } else { None }
    }
}

/// Why a kernel can fail.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fault {
    DivisionByZero,
    NegativePower,
    Index,
    Gather { axis: usize, size: usize },
    SequenceLength,
}

impl Fault {
    /// The CPU's message, from the words of the status buffer.
    pub fn explain(self, status: [u32; STATUS_WORDS]) -> Error {
        let [x, y] = [2, 4].map(|at| i64::from(status[at]) | i64::from(status[at + 1]) << 32);
        match self {
            Fault::DivisionByZero => error!(InvalidArgument, "integer division by zero"),
            Fault::NegativePower => {
                error!(InvalidArgument, "an integer cannot be raised to the negative power {x}")
            }
            Fault::Index => error!(InvalidArgument, "index {x} is out of range for an axis of size {y}"),
            Fault::Gather { axis, size } => {
                error!(InvalidArgument, "index {x} is out of range for axis {axis} of size {size}")
            }
            Fault::SequenceLength => {
                error!(InvalidArgument, "a sequence length of {x} is not in 0..={}", y - 1)
            }
        }
    }
}
