//! Attention. A task's scores stay in cache from the first product to the second.

use std::ops::Range;
use std::ptr::null;
use std::sync::Arc;

use hilt_core::prim::Program;
use hilt_core::schedule::Launch;
use hilt_core::{DType, Layout, Result};
use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};
use smallvec::SmallVec;

use super::rows::{Softmax, vectors};
use crate::call::{Batch, Call, Kernel, kernel};
use crate::gemm::{Gemm, Matrix, Operands, Weights};
use crate::map::Mapper;
use crate::simd::{Compiled, InstructionSet, SimdFn};

/// The most scores of one task, unless they are few rows.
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
        for (head, &(own, first)) in heads.iter().enumerate() {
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
                        let mut sum = load(own);
                        for index in 0..COUNT {
                            sum = ops.mul_add(load(row(index)), sums[index], sum);
                        }
                        store(sum, own)
                    });
                } else {
                    vectors!(ops, size, |load, store, keep| {
                        for index in 0..COUNT {
                            sums[index] = ops.mul_add(load(row(index)), load(own), sums[index]);
                        }
                    });
                    for index in 0..COUNT {
                        let sum = ops.sum(sums[index]);
                        score(index).write(if sum.is_finite() {
                            sum
                        } else {
                            wide_dot(own, row(index), size)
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

struct Attention {
    /// The queries, the keys, the values and the result.
    operands: [Batch; 4],
    /// The queries and the keys of one head, and the sizes of a key and of a value.
    sizes: [usize; 4],
    /// Each with the inputs of the launch that it takes.
    maps: [Option<(Mapper, Range<usize>)>; 2],
    /// The input of the launch that is the keys' factor.
    factor: Option<usize>,
    softmax: Compiled<Softmax>,
}

impl Attention {
    fn start(&self, call: &Call, operand: usize, head: usize) -> *mut f32 {
        let first = if operand < 3 { call.input::<f32>(operand).cast_mut() } else { call.output() };
        first.wrapping_offset(self.operands[operand].starts.position(head))
    }

    /// The keys' factor in two parts. One that shrinks goes to the queries and one that grows to the scores, so
    /// nothing overflows that would not with the keys scaled.
    fn factors(&self, call: &Call) -> [f32; 2] {
        // SAFETY: it has one element.
        let factor = self.factor.map_or(1.0, |input| unsafe { call.input::<f32>(input).read() });
        if factor.abs() > 1.0 { [1.0, factor] } else { [factor, 1.0] }
    }

    /// These `rows` of the queries of `head`. If they must be scaled, that is done into `spare`.
    ///
    /// # Safety
    /// `spare` must be valid for as many dense queries, and `call` must be this kernel's.
    unsafe fn queries(&self, call: &Call, head: usize, rows: Range<usize>, spare: *mut f32) -> Matrix {
        let (&Batch { row, column, .. }, size, [factor, _]) =
            (&self.operands[0], self.sizes[2], self.factors(call));
        let first = self.start(call, 0, head).wrapping_offset(rows.start as isize * row);
        if factor == 1.0 {
            return Matrix(first, row, column);
        }
        // A query that underflowed to zero would make a NaN of an infinite key.
        let least = if factor == 0.0 { 0.0 } else { f32::from_bits(1) };
        let scale =
            |x: f32| if x * factor == 0.0 && x != 0.0 { least.copysign(x * factor) } else { x * factor };
        for index in 0..rows.len() {
            let (query, scaled) =
                (first.wrapping_offset(index as isize * row), spare.wrapping_add(index * size));
            // SAFETY: the caller's contract.
            (0..size).for_each(|at| unsafe {
                scaled.add(at).write(scale(query.offset(at as isize * column).read()))
            });
        }
        Matrix(spare, size as isize, 1)
    }

    /// Makes weights of `scores`, which are these `rows` of all the heads'.
    ///
    /// # Safety
    /// `scores` must be valid for those rows, and `call` must be this kernel's.
    unsafe fn weigh(&self, call: &Call, scores: *mut f32, rows: Range<usize>) -> Result<()> {
        let keys = self.sizes[1];
        let whole = scores.wrapping_sub(rows.start * keys).cast::<u8>();
        let map = |index: usize| {
            let Some((mapper, others)) = &self.maps[index] else { return Ok(()) };
            let inputs: SmallVec<[_; 8]> =
                [whole.cast_const()].iter().chain(&call.inputs[others.clone()]).copied().collect();
            // SAFETY: the run is exactly the part of the whole that is in memory.
            unsafe { mapper.run(&inputs, whole, [rows.start * keys, rows.len() * keys, 1, 0]) }
        };
        let [_, factor] = self.factors(call);
        if factor != 1.0 {
            // SAFETY: the caller's contract.
            (0..rows.len() * keys).for_each(|at| unsafe { *scores.add(at) *= factor });
        }
        map(0)?;
        for row in (0..rows.len()).map(|row| scores.wrapping_add(row * keys)) {
            // SAFETY: the caller's contract.
            unsafe { (self.softmax)(&(row, row, keys)) };
        }
        map(1)
    }

    fn by_sweeps(self, isa: InstructionSet, count: usize) -> Result<Kernel> {
        let ([_, steps, size, value_size], [_, keys, values, _]) = (self.sizes, &self.operands);
        let (score, mix) = (isa.compile::<Sweeper<false>>(), isa.compile::<Sweeper<true>>());
        let strides = [keys.column, values.row];
        kernel(move |call| {
            let threads = if count * steps * (size + value_size) < SHARED { 1 } else { call.threads() };
            let together = count.div_ceil(threads).min(SCORES / steps.max(1)).max(1);
            call.tasks(count.div_ceil(together), &|task| {
                let own = task * together..count.min((task + 1) * together);
                let scratch = call.scratch(own.len() * (steps + size) * size_of::<f32>())?;
                let scores = scratch.as_ptr().cast::<f32>();
                let heads = |near: &dyn Fn(usize) -> *mut f32, far: usize| -> SmallVec<[_; 32]> {
                    own.clone().map(|head| (near(head), self.start(call, far, head).cast_const())).collect()
                };
                let spare = |head: usize| scores.wrapping_add(own.len() * steps + (head - own.start) * size);
                // SAFETY: the rows are dense, and each head has its own scores and result.
                unsafe {
                    let query = |head| self.queries(call, head, 0..1, spare(head)).0.cast_mut();
                    let sweep = Sweep { heads: &heads(&query, 1), stride: strides[0], size, scores, steps };
                    score(&(&raw const sweep).cast());
                    self.weigh(call, scores, own.clone())?;
                    let heads = &heads(&|head| self.start(call, 3, head), 2);
                    let sweep = Sweep { heads, stride: strides[1], size: value_size, scores, steps };
                    mix(&(&raw const sweep).cast());
                }
                Ok(())
            })
        })
    }

    fn by_products(self, isa: InstructionSet, count: usize) -> Result<Kernel> {
        let [queries, keys, size, value_size] = self.sizes;
        let gemm = |Batch { row, column, .. }: &Batch, depth: usize, columns: usize| {
            let rows = Layout { strides: [*row][..].into(), ..Layout::dense(&[depth]) }.merged();
            Gemm::new(isa, queries, Weights { rows, columns, column_stride: *column, groups: 1 })
        };
        let (score, mut mix) =
            (gemm(&self.operands[1], size, keys), gemm(&self.operands[2], keys, value_size));
        mix.result_stride = self.operands[3].row as usize;
        let height = queries.div_ceil(queries.div_ceil((SCORES / keys.max(1)).max(48))).next_multiple_of(12);
        let down = queries.div_ceil(height);
        kernel(move |call| {
            call.split(
                count * down,
                (height.min(queries) * keys + 1) * (size + value_size + 16) / 4,
                |mut range| {
                    let scratch = call.scratch(height.min(queries) * (keys + size) * size_of::<f32>())?;
                    let scores = scratch.as_ptr().cast::<f32>();
                    let spare = scores.wrapping_add(height.min(queries) * keys);
                    range.try_for_each(|index| {
                        let (head, top) = (index / down, index % down * height);
                        let rows = height.min(queries - top);
                        let operands = |a, b: usize, c| Operands {
                            a,
                            b: self.start(call, b, head),
                            group: 0,
                            c,
                            bias: null(),
                        };
                        let result = self.start(call, 3, head).wrapping_add(top * mix.result_stride);
                        // SAFETY: each block is its own rows of one head.
                        unsafe {
                            let a = self.queries(call, head, top..top + rows, spare);
                            score.block(call, &operands(a, 1, scores), 0..rows, 0..keys)?;
                            self.weigh(call, scores, head * queries + top..head * queries + top + rows)?;
                            mix.block(
                                call,
                                &operands(Matrix(scores, keys as isize, 1), 2, result),
                                0..rows,
                                0..value_size,
                            )
                        }
                    })
                },
            )
        })
    }
}

pub(super) fn prepare(
    isa: InstructionSet,
    launch: &Launch,
    programs: &[Option<Arc<Program>>; 2],
) -> Result<Kernel> {
    let (inputs, output) = (&launch.inputs, &launch.output.layout);
    let (batch, &[queries, value_size]) = output.shape.split_last_chunk().unwrap_or((&[], &[1; 2]));
    let from_end = |index: usize, back: usize| inputs[index].layout.shape[inputs[index].layout.rank() - back];
    let (keys, size, count) = (from_end(2, 2), from_end(0, 1), batch.iter().product());
    // A mask may stretch the queries or the keys. Repeated heads may have batch axes of their own.
    let matrices = |layout: &Layout, matrix: [usize; 2]| {
        let own = if layout.rank() > output.rank() { &layout.shape[..layout.rank() - 2] } else { batch };
        Batch::new(&layout.broadcast(&[own, &matrix].concat()), own)
    };
    let layouts = [&inputs[0].layout, &inputs[1].layout, &inputs[2].layout, output];
    let shapes = [[queries, size], [size, keys], [keys, value_size], [queries, value_size]];
    let operands: [Batch; 4] = std::array::from_fn(|index| matrices(layouts[index], shapes[index]));

    let (scores, mut next) = (Layout::dense(&[batch, &[queries, keys]].concat()), 3);
    let [before, after] = programs.each_ref().map(|program| {
        program.as_ref().map(|program| {
            let others = next..next + program.inputs - 1;
            next = others.end;
            let given = inputs[others.clone()].iter().map(|input| (input.dtype, &input.layout));
            Mapper::new(isa, program, [(DType::F32, &scores)].into_iter().chain(given), &scores)
                .map(|own| (own, others))
        })
    });
    let is_dense = [operands[0].column, operands[1].row, operands[2].column] == [1; 3];
    let (sizes, maps) = ([queries, keys, size, value_size], [before.transpose()?, after.transpose()?]);
    let factor = (next < inputs.len()).then_some(next);
    let attention = Attention { operands, sizes, maps, factor, softmax: isa.compile::<Softmax>() };
    if queries == 1 && is_dense { attention.by_sweeps(isa, count) } else { attention.by_products(isa, count) }
}
