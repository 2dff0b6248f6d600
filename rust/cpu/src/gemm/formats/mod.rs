//! Weights that are held in less than `float32`, and decoded in registers.
//!
//! A panel is two vectors wide, as for `float32`, and is read from start to end. `floats` and `codes` each say how
//! their panels are packed and decoded. `tile` multiplies by any of them exactly, and `rounded` multiplies inputs
//! that it has rounded to `int8` by codes. All of it is written over the few operations in `vector`.

mod codes;
mod floats;
mod rounded;
#[cfg(test)]
mod tests;
mod tile;
mod vector;

use std::fmt;

pub(crate) use codes::Codes;
pub(crate) use floats::Float;
pub(super) use rounded::Rounded;
pub(super) use tile::{Ahead, KEEPING, Tile, Tiles, Unpacking};
use vector::Vectors;

use crate::simd::InstructionSet;

/// How the weights are held in a panel.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Encoding {
    Floats(Float),
    Codes(Codes),
}

/// The loops for one encoding on this machine.
pub(super) struct Loops {
    pub tiles: Tiles,
    pub unpack: unsafe fn(&Unpacking),
    /// If the inputs may be rounded.
    pub rounded: Option<Rounded>,
}

impl Encoding {
    pub const WIDE: Encoding = Encoding::Floats(Float::F32);

    /// The bytes in a panel of `width` columns before row `depth`, which is a multiple of 16 or its end.
    pub fn bytes(&self, depth: usize, width: usize) -> usize {
        match self {
            Encoding::Floats(float) => depth * width * float.size(),
            Encoding::Codes(codes) => depth.div_ceil(codes.block) * codes.block_bytes(width),
        }
    }

    /// Decodes one `column` of `panel`.
    pub fn read(&self, panel: &[u8], width: usize, column: usize, target: &mut [f32]) {
        match self {
            Encoding::Floats(float) => {
                let rows = panel.chunks_exact(width * float.size());
                target.iter_mut().zip(rows).for_each(|(weight, row)| *weight = float.read(row, column));
            }
            Encoding::Codes(codes) => codes.read(panel, width, column, target),
        }
    }

    pub(super) fn loops(&self, isa: InstructionSet) -> Loops {
        self.loops_on(Vectors::best(isa))
    }

    fn loops_on(&self, vectors: Vectors) -> Loops {
        match self {
            Encoding::Floats(float) => float.loops(vectors),
            Encoding::Codes(codes) => codes.loops(vectors),
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Encoding::Floats(float) => write!(f, "{}", float.dtype()),
            Encoding::Codes(Codes { bits, levels: Some(_), .. }) => write!(f, "float{bits}"),
            Encoding::Codes(Codes { bits, rounds_inputs: true, .. }) => write!(f, "int{bits} by int8"),
            Encoding::Codes(Codes { bits, .. }) => write!(f, "int{bits}"),
        }
    }
}
