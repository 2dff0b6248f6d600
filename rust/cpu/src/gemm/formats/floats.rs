//! Rows of floats, each as wide as a panel. They are the weights themselves, or the scales and zero points of codes.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use hilt_core::DType;

use super::tile::{Ahead, Decoder, light_loops};
use super::vector::{Vector, Vectors};
use super::{Encoding, Loops};

/// The type of a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Float {
    F32,
    /// Each lane has a column of the first vector in its low half, and one of the second in its high half.
    BF16,
    F16,
}

impl Float {
    /// The one for `dtype`, which is `float32` unless it is a half.
    pub fn of(dtype: DType) -> Float {
        match dtype {
            DType::BF16 => Float::BF16,
            DType::F16 => Float::F16,
            _ => Float::F32,
        }
    }

    /// The smallest that holds each value in these `runs` exactly.
    pub fn narrowest<'a>(runs: impl Iterator<Item = &'a [f32]> + Clone) -> Float {
        let chunks = || runs.clone().flat_map(|run| run.chunks(256));
        let is_bf16 = |chunk: &[f32]| chunk.iter().fold(0, |low, x| low | x.to_bits()) as u16 == 0;
        let is_f16 = |chunk: &[f32]| {
            let (mut halves, mut back) = ([f16::ZERO; 256], [0.0; 256]);
            halves[..chunk.len()].convert_from_f32_slice(chunk);
            halves[..chunk.len()].convert_to_f32_slice(&mut back[..chunk.len()]);
            bytemuck::cast_slice::<f32, u8>(chunk) == bytemuck::cast_slice(&back[..chunk.len()])
        };
        if chunks().all(is_bf16) {
            Float::BF16
        } else if chunks().all(is_f16) {
            Float::F16
        } else {
            Float::F32
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Float::F32 => DType::F32,
            Float::BF16 => DType::BF16,
            Float::F16 => DType::F16,
        }
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        if self == Float::F32 { 4 } else { 2 }
    }

    /// Encodes `values`, which are rows of `width` that this type holds exactly.
    pub fn write(self, values: &[f32], width: usize, target: &mut [u8]) {
        match self {
            Float::F32 => target.copy_from_slice(bytemuck::cast_slice(values)),
            Float::F16 => bytemuck::cast_slice_mut::<u8, f16>(target).convert_from_f32_slice(values),
            Float::BF16 => {
                for (row, lanes) in values.chunks_exact(width).zip(target.chunks_exact_mut(2 * width)) {
                    let pairs = row[..width / 2].iter().zip(&row[width / 2..]);
                    for (lane, (low, high)) in lanes.as_chunks_mut().0.iter_mut().zip(pairs) {
                        *lane = (low.to_bits() >> 16 | high.to_bits()).to_le_bytes();
                    }
                }
            }
        }
    }

    /// The value in `column` of one `row`.
    #[inline]
    pub fn read(self, row: &[u8], column: usize) -> f32 {
        let lanes = row.len() / 4;
        match self {
            Float::F32 => f32::from_le_bytes(row.as_chunks().0[column]),
            Float::F16 => f16::from_le_bytes(row.as_chunks().0[column]).into(),
            Float::BF16 => {
                let at = if column < lanes { 2 * column } else { 2 * (column - lanes) + 1 };
                bf16::from_le_bytes(row.as_chunks().0[at]).into()
            }
        }
    }

    /// # Safety
    /// `row` must be a whole row, and the machine must have `V`.
    #[inline(always)]
    pub(super) unsafe fn load<V: Vector>(self, row: *const u8) -> [V; 2] {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Float::F32 => [V::load(row), V::load(row.add(4 * V::LANES))],
                Float::F16 => [V::load_halves(row), V::load_halves(row.add(2 * V::LANES))],
                Float::BF16 => [V::load(row).shift_up_16(), V::load(row).and(V::splat(0xffff_0000))],
            }
        }
    }

    pub(super) fn loops(self, vectors: Vectors) -> Loops {
        match self {
            Float::F32 => light_loops::<Rows<0>, false>(vectors),
            Float::BF16 => light_loops::<Rows<1>, true>(vectors),
            Float::F16 => light_loops::<Rows<2>, true>(vectors),
        }
    }
}

/// A panel of the `Float` in this position.
struct Rows<const FLOAT: usize>;

impl<const FLOAT: usize> Decoder for Rows<FLOAT> {
    #[inline(always)]
    unsafe fn decode<V: Vector>(
        _: &Encoding,
        panel: *const u8,
        depth: Range<usize>,
        mut ahead: Ahead,
        mut visit: impl FnMut([V; 2]),
    ) {
        let float = [Float::F32, Float::BF16, Float::F16][FLOAT];
        let bytes = 2 * V::LANES * float.size();
        for row in depth {
            ahead.pass(bytes);
            // SAFETY: the caller's contract.
            visit(unsafe { float.load(panel.add(row * bytes)) });
        }
    }
}
