//! Attention of one query for each head, as in decoding.

use hilt_core::Result;
use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};
use smallvec::SmallVec;

use super::Attention;
use crate::call::{Kernel, kernel};
use crate::kernels::rows::vectors;
use crate::simd::{InstructionSet, SimdFn};

/// The most scores of one task, unless they are one head's.
const SCORES: usize = 64 << 10;
/// The multiply-adds that are worth a second thread.
const SHARED: usize = 1 << 16;

/// One query for each of several heads. The keys or values of all are read step by step, which is the order
/// of a stream's cache.
struct Sweep<'a> {
    /// Each head's query or result, and its first key or value.
    heads: &'a [(*mut f32, *const f32)],
    stride: isize,
    size: usize,
    /// A row of `steps` for each head.
    scores: *mut f32,
    steps: usize,
}

/// A dot product whose lanes have overflowed, which its whole need not.
///
/// # Safety
/// Each must have `len` elements.
#[cold]
unsafe fn wide_dot(a: *const f32, b: *const f32, len: usize) -> f32 {
    // SAFETY: the caller's contract.
    (0..len).map(|at| unsafe { f64::from(a.add(at).read()) * f64::from(b.add(at).read()) }).sum::<f64>()
        as f32
}

/// With `MIXES`, the results from the scores; otherwise, the scores from the queries.
struct Sweeper<const MIXES: bool>;

impl<const MIXES: bool> Sweeper<MIXES> {
    /// Takes `COUNT` steps from `step` on. Several at once overlap their chains of dependent sums.
    ///
    /// # Safety
    /// They must be among those of the sweep, whose pointers must be valid.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "all is unrolled into registers")]
    unsafe fn take<I: Isa, const COUNT: usize>(isa: I, sweep: &Sweep, step: usize) {
        let (ops, &Sweep { heads, stride, size, scores, steps }) = (isa.f32(), sweep);
        for (head, &(near, first)) in heads.iter().enumerate() {
            let row = |index: usize| first.wrapping_offset((step + index) as isize * stride);
            let score = |index: usize| scores.wrapping_add(head * steps + step + index);
            let mut sums = [ops.zero(); COUNT];
            // SAFETY: the caller's contract.
            unsafe {
                for index in 0..COUNT {
                    let later = row(index).wrapping_offset(4 * stride);
                    (0..size).step_by(16).for_each(|line| ops.prefetch(later.wrapping_add(line)));
                }
                if MIXES {
                    for index in 0..COUNT {
                        sums[index] = ops.splat(score(index).read());
                    }
                    vectors!(ops, size, |load, store, keep| {
                        let mut sum = load(near);
                        for index in 0..COUNT {
                            sum = ops.mul_add(load(row(index)), sums[index], sum);
                        }
                        store(sum, near)
                    });
                } else {
                    vectors!(ops, size, |load, store, keep| {
                        for index in 0..COUNT {
                            sums[index] = ops.mul_add(load(row(index)), load(near), sums[index]);
                        }
                    });
                    for index in 0..COUNT {
                        let sum = ops.sum(sums[index]);
                        score(index).write(if sum.is_finite() {
                            sum
                        } else {
                            wide_dot(near, row(index), size)
                        });
                    }
                }
            }
        }
    }
}

impl<const MIXES: bool> SimdFn for Sweeper<MIXES> {
    type Args = *const Sweep<'static>;
    type Output = ();

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, sweep: &Self::Args) {
        // SAFETY: `Sweep` describes what is read and written.
        unsafe {
            let sweep = &**sweep;
            sweep.heads.iter().filter(|_| MIXES).for_each(|head| head.0.write_bytes(0, sweep.size));
            let whole = sweep.steps - sweep.steps % 4;
            for step in (0..whole).step_by(4) {
                Self::take::<I, 4>(isa, sweep, step);
            }
            for step in whole..sweep.steps {
                Self::take::<I, 1>(isa, sweep, step);
            }
        }
    }
}

impl Attention {
    pub(super) fn by_sweeps(self, isa: InstructionSet) -> Result<Kernel> {
        let ([_, steps, size, value_size], [_, keys, values, _]) = (self.sizes, &self.operands);
        let (score, mix) = (isa.compile::<Sweeper<false>>(), isa.compile::<Sweeper<true>>());
        let (count, strides) = (self.heads, [keys.column, values.row]);
        kernel(move |call| {
            let threads = if count * steps * (size + value_size) < SHARED { 1 } else { call.threads() };
            let together = count.div_ceil(threads).min(SCORES / steps.max(1)).max(1);
            call.tasks(count.div_ceil(together), &|task| {
                let taken = task * together..count.min((task + 1) * together);
                let scratch = call.scratch(taken.len() * (steps + size) * size_of::<f32>())?;
                let scores = scratch.as_ptr().cast::<f32>();
                let heads = |near: &dyn Fn(usize) -> *mut f32, far: usize| -> SmallVec<[_; 32]> {
                    taken.clone().map(|head| (near(head), self.start(call, far, head).cast_const())).collect()
                };
                let spare =
                    |head: usize| scores.wrapping_add(taken.len() * steps + (head - taken.start) * size);
                // SAFETY: the rows are dense, and each head has its taken scores and result.
                unsafe {
                    let query = |head| self.queries(call, head, 0..1, spare(head)).0.cast_mut();
                    let sweep = Sweep { heads: &heads(&query, 1), stride: strides[0], size, scores, steps };
                    score(&(&raw const sweep).cast());
                    self.weigh(call, scores, taken.clone(), 0..steps)?;
                    let heads = &heads(&|head| self.start(call, 3, head), 2);
                    let sweep = Sweep { heads, stride: strides[1], size: value_size, scores, steps };
                    mix(&(&raw const sweep).cast());
                }
                Ok(())
            })
        })
    }
}
