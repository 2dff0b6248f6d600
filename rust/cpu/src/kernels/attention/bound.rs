//! How large a score can be, from the lengths of the queries and the keys.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use hilt_core::Result;
use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

use super::Attention;
use crate::call::Call;
use crate::gemm::Matrix;
use crate::kernels::rows::vectors;
use crate::simd::{InstructionSet, SimdFn};

/// The largest sum of squares of the rows of a matrix of this shape, as bits, in whose order NaN is largest.
struct Longest;

impl SimdFn for Longest {
    type Args = (Matrix, [usize; 2]);
    type Output = u32;

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, &(Matrix(first, down, across), [rows, len]): &Self::Args) -> u32 {
        let (ops, mut longest) = (isa.f32(), 0);
        for row in (0..rows).map(|row| first.wrapping_offset(row as isize * down)) {
            let squares = if across == 1 {
                let mut sum = ops.zero();
                // SAFETY: the row has `len` dense elements.
                unsafe {
                    vectors!(ops, len, |load, store, keep| { sum = ops.mul_add(load(row), load(row), sum) })
                };
                ops.sum(sum)
            } else {
                // SAFETY: the row has `len` elements that are `across` apart.
                (0..len).map(|at| unsafe { row.offset(at as isize * across).read() }).map(|x| x * x).sum()
            };
            longest = squares.abs().to_bits().max(longest);
        }
        longest
    }
}

impl Attention {
    /// A number that no score exceeds in size, if there is one and all the values are finite. Each `repeats`
    /// heads have the same keys and values.
    pub(super) fn bound(&self, isa: InstructionSet, call: &Call, repeats: usize) -> Result<Option<f32>> {
        let ([queries, keys, size, value_size], measure) = (self.sizes, isa.compile::<Longest>());
        let (shapes, longest) =
            ([[queries, size], [keys, size], [keys, value_size]], [0; 3].map(AtomicU32::new));
        call.split(self.heads, queries * size + keys * (size + value_size) / repeats, |heads| {
            for head in heads {
                for (index, operand) in
                    self.operands[..if head % repeats == 0 { 3 } else { 1 }].iter().enumerate()
                {
                    let (down, across) = if index == 1 {
                        (operand.column, operand.row)
                    } else {
                        (operand.row, operand.column)
                    };
                    let matrix = Matrix(self.start(call, index, head), down, across);
                    // SAFETY: that is one head of the operand, with the keys transposed.
                    longest[index].fetch_max(unsafe { measure(&(matrix, shapes[index])) }, Relaxed);
                }
            }
            Ok(())
        })?;
        // Whatever underflows is less than `tiny`, and each sum's rounding is within `slack`.
        let tiny = size as f64 * f64::from(f32::MIN_POSITIVE);
        let slack = (4.0 * (size + 4) as f64 * f64::from(f32::EPSILON)).exp();
        let [query, key, value] =
            longest.map(|bits| (f64::from(f32::from_bits(bits.into_inner())) + tiny).sqrt());
        let [before, after] = self.factors(call).map(|factor| f64::from(factor.abs()));
        let bound = (((query * before + tiny) * key + tiny) * after * slack) as f32;
        Ok((bound.is_finite() && value.is_finite()).then_some(bound))
    }
}
