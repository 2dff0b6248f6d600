//! Sums, products, extremes and running sums. Floats are summed in `f64`, so that error does not grow with
//! length.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use hilt_core::prim::Reduction;
use hilt_core::schedule::Launch;
use hilt_core::{DType, Layout, Result};
use rten_simd::ops::{BitOps, MaskOps, NumOps};
use rten_simd::{Isa, Simd};

use crate::call::{Kernel, kernel};
use crate::number::{AsPrimitive, Number, with_number};
use crate::simd::{InstructionSet, SimdFn, one_turn_at_a_time, portable};
use crate::strided::runs;

/// How elements of `T` are combined.
trait Fold<T: Number>: 'static {
    type State: Number;
    const START: Self::State;
    const KIND: Reduction;
    fn enter(x: T) -> Self::State;
    fn join(a: Self::State, b: Self::State) -> Self::State;
    fn leave(state: Self::State) -> T;
}

macro_rules! folds {
    ($($name:ident: $state:ty, $start:ident, $join:ident, $convert:expr;)+) => {$(
        struct $name;
        impl<T: Number> Fold<T> for $name {
            type State = $state;
            const START: $state = <$state>::$start;
            const KIND: Reduction = Reduction::$name;
            #[inline(always)] fn enter(x: T) -> $state { $convert(x) }
            #[inline(always)] fn join(a: $state, b: $state) -> $state { a.$join(b) }
            #[inline(always)] fn leave(state: $state) -> T { $convert(state) }
        }
    )+};
}

folds! {
    Sum: T::Total, ZERO, add, AsPrimitive::as_;
    Prod: T::Total, ONE, mul, AsPrimitive::as_;
    Max: T, LOWEST, larger, std::convert::identity;
    Min: T, HIGHEST, smaller, std::convert::identity;
}

/// The kept and the reduced axes of the input, each merged.
struct Views {
    kept: Layout,
    reduced: Layout,
}

/// Combines the elements `span` of the reduced view into one state for each of the `outputs`.
struct Part {
    views: *const Views,
    input: *const u8,
    outputs: Range<usize>,
    span: Range<usize>,
    /// At most [`COLUMNS`], which hold the results so far.
    states: *mut u8,
}

const COLUMNS: usize = 1024;
/// Runs of fewer elements fill no vector, so neighbouring outputs advance together instead.
pub(super) const SHORT: usize = 16;
/// A reduction of more elements than this into few outputs is split, for threads and so that it can be
/// stopped.
const SPAN: usize = 1 << 17;

#[inline(always)]
fn filled<T: Copy>(room: &mut [MaybeUninit<T>], value: T) -> &mut [T] {
    room.fill(MaybeUninit::new(value));
    // SAFETY: each has just been written.
    unsafe { std::slice::from_raw_parts_mut(room.as_mut_ptr().cast(), room.len()) }
}

/// The `largest` or the smallest of a `run` that fills a vector, or NaN if it has one.
#[inline(always)]
fn extreme<I: Isa>(isa: I, run: &[f32], largest: bool) -> f32 {
    let (ops, masks) = (isa.f32(), isa.m32());
    let lanes = ops.len();
    let (mut even, mut odd) = (ops.load(run), ops.load(&run[run.len() - lanes..]));
    let mut are_numbers = masks.and(ops.eq(even, even), ops.eq(odd, odd));
    for chunk in run[lanes..].chunks_exact(lanes) {
        let x = ops.load(chunk);
        are_numbers = masks.and(are_numbers, ops.eq(x, x));
        (even, odd) = (odd, if largest { ops.max(even, x) } else { ops.min(even, x) });
    }
    let (mut all, mut width) =
        (if largest { ops.max(even, odd) } else { ops.min(even, odd) }.to_array(), lanes / 2);
    while width > 0 {
        for lane in 0..width {
            let (a, b) = (all[lane], all[lane + width]);
            all[lane] = if (largest && a > b) || (!largest && a < b) { a } else { b };
        }
        width /= 2;
    }
    if masks.all(are_numbers) { all[0] } else { f32::NAN }
}

/// The sum of a `run`, all in registers. Going through memory, a load of half a vector would wait for the store of the whole.
///
/// # Safety
/// The processor must have AVX-512.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx512f,avx512vl")]
fn sum_avx512(run: &[f32]) -> f64 {
    use std::arch::x86_64::*;
    let (mut totals, (chunks, rest)) = ([_mm512_setzero_pd(); 4], run.as_chunks::<32>());
    // SAFETY: whole vectors lie within a chunk, and the masks keep the others within the rest.
    unsafe {
        for chunk in chunks {
            for (at, total) in totals.iter_mut().enumerate() {
                *total = _mm512_add_pd(*total, _mm512_cvtps_pd(_mm256_loadu_ps(chunk.as_ptr().add(8 * at))));
            }
        }
        let mask = (1u32 << rest.len()) - 1;
        for (at, total) in totals.iter_mut().enumerate() {
            let x = _mm256_maskz_loadu_ps((mask >> (8 * at)) as u8, rest.as_ptr().wrapping_add(8 * at));
            *total = _mm512_add_pd(*total, _mm512_cvtps_pd(x));
        }
    }
    let [a, b, c, d] = totals;
    _mm512_reduce_add_pd(_mm512_add_pd(_mm512_add_pd(a, b), _mm512_add_pd(c, d)))
}

struct Reduce<T, F>(PhantomData<(T, F)>);

impl<T: Number, F: Fold<T>> Reduce<T, F> {
    #[inline(always)]
    fn absorb(states: &mut [F::State], row: &[T]) {
        for (state, &x) in states.iter_mut().zip(row) {
            *state = F::join(*state, F::enter(x));
        }
    }

    /// Adds a run of the reduced view to neighbouring outputs, whose inputs are neighbours too.
    ///
    /// # Safety
    /// Each of the `len` steps from `first` must have an element for each state.
    #[inline(always)]
    unsafe fn across(states: &mut [F::State], first: *const T, stride: isize, len: usize) {
        let (width, whole) = (states.len(), len - len % 4);
        // SAFETY: the caller's contract.
        let row =
            |step: usize| unsafe { std::slice::from_raw_parts(first.offset(step as isize * stride), width) };
        // Several rows at once share the loads and stores of the states.
        for step in (0..whole).step_by(4) {
            let rows = row(step).iter().zip(row(step + 1)).zip(row(step + 2).iter().zip(row(step + 3)));
            for (state, ((&a, &b), (&c, &d))) in states.iter_mut().zip(rows) {
                let half = F::join(F::join(*state, F::enter(a)), F::enter(b));
                *state = F::join(F::join(half, F::enter(c)), F::enter(d));
            }
        }
        for step in whole..len {
            Self::absorb(states, row(step));
        }
    }

    /// The same for outputs whose inputs are `apart`.
    ///
    /// # Safety
    /// As for [`Reduce::across`].
    #[inline(always)]
    unsafe fn spaced(states: &mut [F::State], first: *const T, apart: isize, stride: isize, len: usize) {
        for step in 0..len as isize {
            for (index, state) in states.iter_mut().enumerate() {
                // SAFETY: the caller's contract.
                let x = unsafe { first.offset(step * stride + index as isize * apart).read() };
                *state = F::join(*state, F::enter(x));
            }
        }
    }

    /// Adds a dense run to one output.
    #[inline(always)]
    fn along<I: Isa>(isa: I, state: &mut F::State, run: &[T]) {
        if T::DTYPE == DType::F32 && matches!(F::KIND, Reduction::Max | Reduction::Min) && run.len() >= SHORT
        {
            let found = extreme(isa, bytemuck::cast_slice(run), F::KIND == Reduction::Max);
            *state = F::join(*state, F::enter(bytemuck::cast_slice(&[found])[0]));
            return;
        }
        #[cfg(target_arch = "x86_64")]
        if T::DTYPE == DType::F32 && F::KIND == Reduction::Sum && isa.f32().len() == 16 {
            // SAFETY: `isa` is a token of AVX-512.
            let sum = unsafe { sum_avx512(bytemuck::cast_slice(run)) };
            *state = F::join(*state, bytemuck::cast_slice(&[sum])[0]);
            return;
        }
        // Several vectors at once overlap their chains of dependent steps.
        let rest = if run.len() >= 128 { Self::in_lanes::<32>(state, run) } else { run };
        let rest = Self::in_lanes::<16>(state, rest);
        *state = rest.iter().fold(*state, |state, &x| F::join(state, F::enter(x)));
    }

    /// Adds the whole chunks of a dense run, and returns what is left.
    #[inline(always)]
    fn in_lanes<'a, const LANES: usize>(state: &mut F::State, run: &'a [T]) -> &'a [T] {
        let (chunks, rest) = run.as_chunks::<LANES>();
        if !chunks.is_empty() {
            let mut totals = [F::START; LANES];
            for chunk in chunks {
                one_turn_at_a_time();
                Self::absorb(&mut totals, chunk);
            }
            let mut lanes = totals;
            // By halves, as a chain through every lane would take longer than a short run does. The compiler
            // would narrow the vectors above to suit the last halves, if it saw through these.
            let mut width = LANES;
            while width > 4 {
                width /= 2;
                std::hint::black_box(&mut lanes);
                let (low, high) = lanes.split_at_mut(width);
                low.iter_mut().zip(&*high).for_each(|(low, &high)| *low = F::join(*low, high));
            }
            std::hint::black_box(&mut lanes);
            *state = F::join(*state, F::join(F::join(lanes[0], lanes[2]), F::join(lanes[1], lanes[3])));
        }
        rest
    }
}

impl<T: Number, F: Fold<T>> SimdFn for Reduce<T, F> {
    type Args = Part;
    type Output = ();

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, Part { views, input, outputs, span, states }: &Part) {
        // SAFETY: the two views together span the input, and there is a state for each output.
        unsafe {
            let Views { kept, reduced } = &**views;
            let (width, stride) = (kept.shape[kept.rank() - 1], reduced.strides[reduced.rank() - 1]);
            let apart = kept.strides[kept.rank() - 1];
            let together = apart == 1 || reduced.shape[reduced.rank() - 1] < SHORT;
            let mut index = outputs.start;
            while index < outputs.end {
                let first = input.cast::<T>().wrapping_offset(kept.position(index));
                let are_runs = !together && reduced.rank() == 1 && stride == 1;
                let count =
                    if together || are_runs { (outputs.end - index).min(width - index % width) } else { 1 };
                let states = std::slice::from_raw_parts_mut(
                    states.cast::<F::State>().add(index - outputs.start),
                    count,
                );
                runs(
                    reduced,
                    span.start,
                    span.len(),
                    #[inline(always)]
                    |position, len| match (count, stride) {
                        _ if len == 0 => {}
                        (_, 1) if count == 1 || are_runs => {
                            for (output, state) in (0..).zip(&mut *states) {
                                let first = first.offset(position + output * apart);
                                Self::along(isa, state, std::slice::from_raw_parts(first, len));
                            }
                        }
                        _ if apart == 1 => Self::across(states, first.offset(position), stride, len),
                        _ if apart == 2 => Self::spaced(states, first.offset(position), 2, stride, len),
                        _ => Self::spaced(states, first.offset(position), apart, stride, len),
                    },
                );
                index += count;
            }
        }
    }
}

fn prepare<T: Number, F: Fold<T>>(views: Views, run: unsafe fn(&Part)) -> Result<Kernel> {
    let (len, count) = (views.kept.len(), views.reduced.len());
    if len <= COLUMNS && len * count > 2 * SPAN {
        let span = (SPAN / len).max(count / 4096).next_multiple_of(64);
        let parts = count.div_ceil(span);
        // SAFETY: each part fills its own row of the scratch, and the rows are joined once all are done.
        return kernel(move |call| unsafe {
            let scratch = call.scratch(parts * len * size_of::<F::State>())?;
            let row = |part: usize| scratch.as_ptr().cast::<F::State>().add(part * len);
            call.tasks(parts, &|part| {
                let span = part * span..count.min((part + 1) * span);
                let mut room = [const { MaybeUninit::uninit() }; COLUMNS];
                let states = filled(&mut room[..len], F::START).as_mut_ptr();
                run(&Part {
                    views: &views,
                    input: call.input(0),
                    outputs: 0..len,
                    span,
                    states: states.cast(),
                });
                states.copy_to_nonoverlapping(row(part), len);
                Ok(())
            })?;
            for index in 0..len {
                let total = (0..parts).map(|part| row(part).add(index).read()).fold(F::START, F::join);
                call.output::<T>().add(index).write(F::leave(total));
            }
            Ok(())
        });
    }
    // Outputs that advance together are split no finer than into long runs, and where they can be, by whole rows.
    let width = views.kept.shape[views.kept.rank() - 1];
    let bundle = match views.kept.strides.last() {
        Some(1) if width <= COLUMNS => width,
        Some(1) => COLUMNS / 2,
        _ => 1,
    };
    let most = COLUMNS - COLUMNS % bundle;
    kernel(move |call| {
        // SAFETY: the ranges partition the output.
        call.split(len.div_ceil(bundle), (count + 4) * bundle, |range| unsafe {
            let (end, mut room) = (len.min(range.end * bundle), [const { MaybeUninit::uninit() }; COLUMNS]);
            for start in (range.start * bundle..end).step_by(most) {
                let outputs = start..end.min(start + most);
                let states = filled(&mut room[..outputs.len()], F::START);
                run(&Part {
                    views: &views,
                    input: call.input(0),
                    outputs: outputs.clone(),
                    span: 0..count,
                    states: states.as_mut_ptr().cast(),
                });
                outputs
                    .zip(&*states)
                    .for_each(|(index, &state)| call.output::<T>().add(index).write(F::leave(state)));
            }
            Ok(())
        })
    })
}

/// The axes of the input that a reduction keeps, in the order of its result's memory.
pub(super) fn kept(launch: &Launch, axes: &[usize]) -> Layout {
    let x = &launch.inputs[0].layout;
    x.select((0..x.rank()).filter(|axis| !axes.contains(axis)))
        .select(launch.output.layout.memory_order())
        .merged()
}

pub(super) fn reduce(
    isa: InstructionSet,
    launch: &Launch,
    kind: Reduction,
    axes: &[usize],
) -> Result<Kernel> {
    let (x, dtype) = (&launch.inputs[0].layout, launch.output.dtype);
    let reduced = x.select(axes.iter().copied());
    let views = Views { kept: kept(launch, axes), reduced: reduced.select(reduced.memory_order()).merged() };
    if dtype == DType::Bool && reduced.is_empty() {
        let len = views.kept.len();
        return kernel(move |call| {
            // SAFETY: the output has `len` bytes.
            unsafe { call.output::<u8>().write_bytes(u8::from(kind == Reduction::Min), len) };
            Ok(())
        });
    }
    match (kind, dtype) {
        (Reduction::Sum, DType::F32) => prepare::<f32, Sum>(views, isa.compile::<Reduce<f32, Sum>>()),
        (Reduction::Max, DType::F32) => prepare::<f32, Max>(views, isa.compile::<Reduce<f32, Max>>()),
        (Reduction::Min, DType::F32) => prepare::<f32, Min>(views, isa.compile::<Reduce<f32, Min>>()),
        _ => with_number!(dtype, T => match kind {
            Reduction::Sum => prepare::<T, Sum>(views, portable::<Reduce<T, Sum>>),
            Reduction::Prod => prepare::<T, Prod>(views, portable::<Reduce<T, Prod>>),
            Reduction::Max => prepare::<T, Max>(views, portable::<Reduce<T, Max>>),
            _ => prepare::<T, Min>(views, portable::<Reduce<T, Min>>),
        }),
    }
}

/// Neighbouring lines of a scan, which advance together.
struct Lines {
    input: *const u8,
    output: *mut u8,
    /// At most [`COLUMNS`].
    count: usize,
    len: usize,
    stride: usize,
    exclusive: bool,
}

struct Scan<T, F>(PhantomData<(T, F)>);

impl<T: Number, F: Fold<T>> SimdFn for Scan<T, F> {
    type Args = Lines;
    type Output = ();

    #[inline(always)]
    unsafe fn call<I: Isa>(_: I, &Lines { input, output, count, len, stride, exclusive }: &Lines) {
        let (input, output) = (input.cast::<T>(), output.cast::<T>());
        let advance = |total: &mut F::State, x: T| {
            let before = std::mem::replace(total, F::join(*total, F::enter(x)));
            F::leave(if exclusive { before } else { *total })
        };
        // SAFETY: both have `len` rows of `count` elements, which are `stride` apart.
        unsafe {
            if count == 1 {
                let mut total = F::START;
                for at in (0..len).map(|step| step * stride) {
                    output.add(at).write(advance(&mut total, input.add(at).read()));
                }
                return;
            }
            let mut room = [const { MaybeUninit::uninit() }; COLUMNS];
            let totals = filled(&mut room[..count], F::START);
            for first in (0..len).map(|step| step * stride) {
                for (at, total) in (first..).zip(&mut *totals) {
                    output.add(at).write(advance(total, input.add(at).read()));
                }
            }
        }
    }
}

pub(super) fn scan(
    isa: InstructionSet,
    launch: &Launch,
    axis: usize,
    exclusive: bool,
    product: bool,
) -> Result<Kernel> {
    let (layout, dtype) = (&launch.output.layout, launch.output.dtype);
    let run = match (product, dtype) {
        (false, DType::F32) => isa.compile::<Scan<f32, Sum>>(),
        (false, _) => with_number!(dtype, T => portable::<Scan<T, Sum>> as unsafe fn(&Lines)),
        (true, _) => with_number!(dtype, T => portable::<Scan<T, Prod>> as unsafe fn(&Lines)),
    };
    let (len, stride) = (layout.shape[axis], layout.shape[axis + 1..].iter().product::<usize>());
    let (blocks, bundles) = (layout.len() / (len * stride), stride.div_ceil(COLUMNS));
    kernel(move |call| {
        call.split(blocks * bundles, 4 * len * stride.min(COLUMNS), |range| {
            for piece in range {
                let column = piece % bundles * COLUMNS;
                let start = (piece / bundles * len * stride + column) * dtype.size();
                // SAFETY: input and output are dense and of one shape, and each line has one task.
                unsafe {
                    let (input, output) = (call.input::<u8>(0).add(start), call.output::<u8>().add(start));
                    run(&Lines {
                        input,
                        output,
                        count: COLUMNS.min(stride - column),
                        len,
                        stride,
                        exclusive,
                    });
                }
            }
            Ok(())
        })
    })
}
