//! Matrices of quantised weights.

use std::str::FromStr;
use std::sync::Arc;

use crate::{DType, Dims, Error, Fact, Result, Tensor, ensure, error};

/// How [`Composite::Decode`](crate::prim::Composite::Decode) reads a matrix. Each row is in blocks, and each weight is
/// `(code - zero) * scale` with the zero point and the scale of its block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// The size of a code: 8, or for `uint8` also 4 or 2, with the first of a byte in its lowest bits.
    pub bits: usize,
    /// The weights in a row. Any codes after them are padding.
    pub depth: usize,
    /// The weights in a block.
    pub block: usize,
    /// For codes of 4 bits that are no integers, the bits of the `float32` that each stands for.
    pub levels: Option<Arc<[u32; 16]>>,
    /// A product may round what it multiplies by these weights to `int8`, in blocks.
    pub rounds_inputs: bool,
}

impl Format {
    /// Integer codes, which products take exactly.
    pub fn new(bits: usize, depth: usize, block: usize) -> Format {
        Format { bits, depth, block, levels: None, rounds_inputs: false }
    }

    /// The blocks in a row.
    pub fn blocks(&self) -> usize {
        self.depth.div_ceil(self.block)
    }

    /// The sizes of the matrix, or an error unless these codes, scales and zero points hold one.
    pub fn dims(&self, operands: &[&Fact]) -> Result<Option<Dims>> {
        let is_known = matches!(self.bits, 2 | 4 | 8) && self.block > 0;
        ensure!(is_known && (self.levels.is_none() || self.bits == 4), Internal, "{self:?} is no format");
        let &[codes, scales, zeros] = operands else {
            return Err(error!(Internal, "a decoding has three operands"));
        };
        let is_byte = codes.dtype == DType::U8 || (codes.dtype, self.bits) == (DType::I8, 8);
        let suits = is_byte && [scales.dtype, zeros.dtype] == [DType::F32; 2];
        ensure!(suits, InvalidType, "cannot decode {codes} with {scales} and {zeros}");
        let Some(dims) = &codes.dims else { return Ok(None) };
        let bytes = self.depth.div_ceil(8 / self.bits);
        ensure!(
            dims.len() == 2 && dims[1].size().is_none_or(|size| size >= bytes),
            "{codes} does not have rows of {} codes of {} bits",
            self.depth,
            self.bits
        );
        for each in [scales, zeros] {
            let fits = each
                .shape()
                .zip(dims[0].size())
                .is_none_or(|(shape, rows)| shape[..] == [rows, self.blocks()]);
            ensure!(fits, "{each} does not have an entry for each block of {} in {codes}", self.block);
        }
        Ok(Some([dims[0], (self.depth as i64).into()][..].into()))
    }
}

/// The constant operands of a decoding, which are known to suit each other.
#[derive(Clone)]
#[non_exhaustive]
pub struct Coded {
    /// How they are read.
    pub format: Format,
    /// A row of bytes for each row of the matrix.
    pub codes: Tensor,
    /// One for each block of each row.
    pub scales: Tensor,
    /// The same.
    pub zeros: Tensor,
}

impl Coded {
    /// An error unless the `operands` hold a matrix in `format`.
    pub fn new(format: Format, operands: &[Tensor]) -> Result<Coded> {
        operands.iter().try_for_each(Tensor::check_readable)?;
        let facts: Vec<Fact> = operands.iter().cloned().map(Fact::constant).collect();
        format.dims(&facts.iter().collect::<Vec<_>>())?;
        let [codes, scales, zeros] = [0, 1, 2].map(|index| operands[index].clone());
        Ok(Coded { format, codes, scales, zeros })
    }

    /// The rows of the matrix.
    pub fn rows(&self) -> usize {
        self.codes.shape()[0]
    }

    /// The transposed matrix, if one scale and one zero point serve all of this one.
    pub fn transposed(&self) -> Option<Coded> {
        let Format { bits, depth, .. } = self.format;
        let single = |each: &Tensor| {
            let layout = each.layout();
            (layout.span().len() == 1)
                .then(|| each.view(layout.slice(0, 0, 1, 1).slice(1, 0, 1, 1).broadcast(&[depth, 1])))
        };
        let (scales, zeros) = (single(&self.scales).filter(|_| bits == 8)?, single(&self.zeros)?);
        let codes = self.codes.view(self.codes.layout().slice(1, 0, depth, 1).select([1, 0]));
        Some(Coded {
            format: Format { depth: self.rows(), block: self.rows(), ..self.format.clone() },
            codes,
            scales,
            zeros,
        })
    }
}

/// What a model's large matrices are rounded to, at its user's wish. Products round their inputs to `int8` too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// Codes of 8 bits.
    Int8,
    /// Codes of 4 bits.
    Int4,
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(name: &str) -> Result<Quantization> {
        match name {
            "int8" => Ok(Quantization::Int8),
            "int4" => Ok(Quantization::Int4),
            _ => Err(error!(InvalidArgument, "weights must be \"int8\" or \"int4\", not {name:?}")),
        }
    }
}

impl Quantization {
    /// The format of a matrix with rows of `depth`.
    pub fn format(self, depth: usize) -> Format {
        let bits = if self == Quantization::Int8 { 8 } else { 4 };
        Format { rounds_inputs: true, ..Format::new(bits, depth, 32) }
    }
}
