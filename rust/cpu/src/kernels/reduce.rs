//! Sums, products, extremes and running sums. Floats are summed in `f64`, so that error does not grow with length.

use std::marker::PhantomData;
use std::ops::Range;

use hilt_core::prim::Reduction;
use hilt_core::schedule::Launch;
use hilt_core::{DType, Layout, Result};
use rten_simd::Isa;

use super::{Kernel, kernel};
use crate::number::{AsPrimitive, Number, with_number};
use crate::simd::{Compiled, Level, SimdFn, portable};
use crate::strided::runs;

/// How elements of `T` are combined.
trait Fold<T: Number>: 'static {
    type State: Number;
    const START: Self::State;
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

/// The views, the input, the output, and the outputs to compute.
type Part = (*const Views, *const u8, *mut u8, Range<usize>);

struct Reduce<T, F>(PhantomData<(T, F)>);

impl<T: Number, F: Fold<T>> SimdFn for Reduce<T, F> {
    type Args = Part;
    type Output = ();

    #[inline(always)]
    unsafe fn call<I: Isa>(_: I, (views, input, output, range): &Part) {
        const LANES: usize = 16;
        const COLUMNS: usize = 256;
        // SAFETY: the two views together span the input, and `range` is within the output.
        unsafe {
            let Views { kept, reduced } = &**views;
            let (count, stride) = (reduced.len(), reduced.strides[reduced.rank() - 1]);
            let (width, kept_stride) = (kept.shape[kept.rank() - 1], kept.strides[kept.rank() - 1]);
            let mut index = range.start;
            while index < range.end {
                let first = input.cast::<T>().wrapping_offset(kept.position(index));
                let output = output.cast::<T>().add(index);
                if kept_stride == 1 && width > 1 {
                    // Neighbouring outputs read neighbouring inputs, so they advance together.
                    let mut states = [F::START; COLUMNS];
                    let states = &mut states[..COLUMNS.min(range.end - index).min(width - index % width)];
                    runs(
                        reduced,
                        0,
                        count,
                        #[inline(always)]
                        |position, len| {
                            for step in 0..len as isize {
                                let row = std::slice::from_raw_parts(
                                    first.offset(position + step * stride),
                                    states.len(),
                                );
                                states
                                    .iter_mut()
                                    .zip(row)
                                    .for_each(|(state, &x)| *state = F::join(*state, F::enter(x)));
                            }
                        },
                    );
                    states
                        .iter()
                        .enumerate()
                        .for_each(|(column, &state)| output.add(column).write(F::leave(state)));
                    index += states.len();
                    continue;
                }
                let mut total = F::START;
                runs(
                    reduced,
                    0,
                    count,
                    #[inline(always)]
                    |position, len| {
                        let whole = if stride == 1 { len - len % LANES } else { 0 };
                        if whole > 0 {
                            let mut states = [F::START; LANES];
                            for chunk in std::slice::from_raw_parts(first.offset(position), whole)
                                .as_chunks::<LANES>()
                                .0
                            {
                                states
                                    .iter_mut()
                                    .zip(chunk)
                                    .for_each(|(state, &x)| *state = F::join(*state, F::enter(x)));
                            }
                            total = states.into_iter().fold(total, F::join);
                        }
                        for step in whole..len {
                            total = F::join(
                                total,
                                F::enter(first.offset(position + step as isize * stride).read()),
                            );
                        }
                    },
                );
                output.write(F::leave(total));
                index += 1;
            }
        }
    }
}

fn select<F: Fold<f32>>(
    level: Level,
    dtype: DType,
    other: Compiled<Reduce<f32, F>>,
) -> Compiled<Reduce<f32, F>> {
    if dtype == DType::F32 { level.compile::<Reduce<f32, F>>() } else { other }
}

pub(super) fn reduce(level: Level, launch: &Launch, kind: Reduction, axes: &[usize]) -> Result<Kernel> {
    let (x, dtype) = (&launch.inputs[0].layout, launch.output.dtype);
    let reduced = x.select(axes.iter().copied());
    let views = Views {
        kept: x.select((0..x.rank()).filter(|axis| !axes.contains(axis))).merged(),
        reduced: reduced.select(reduced.memory_order()).merged(),
    };
    let len = views.kept.len();
    if dtype == DType::Bool && reduced.is_empty() {
        return kernel(move |call| {
            // SAFETY: the output has `len` bytes.
            unsafe { call.output::<u8>().write_bytes(u8::from(kind == Reduction::Min), len) };
            Ok(())
        });
    }
    let run = with_number!(dtype, T => match kind {
        Reduction::Sum => select::<Sum>(level, dtype, portable::<Reduce<T, Sum>>),
        Reduction::Prod => portable::<Reduce<T, Prod>>,
        Reduction::Max => select::<Max>(level, dtype, portable::<Reduce<T, Max>>),
        _ => select::<Min>(level, dtype, portable::<Reduce<T, Min>>),
    });
    // Outputs that advance together are split no finer than a few cache lines.
    let bundle = if views.kept.strides.last() == Some(&1) { 64 } else { 1 };
    let cost = (views.reduced.len() + 4) * bundle;
    kernel(move |call| {
        call.split(len.div_ceil(bundle), cost, |range| {
            let range = range.start * bundle..len.min(range.end * bundle);
            // SAFETY: the ranges partition the output.
            unsafe { run(&(&views, call.input(0), call.output(), range)) };
            Ok(())
        })
    })
}

pub(super) fn cumsum(launch: &Launch, axis: usize, exclusive: bool) -> Result<Kernel> {
    let layout = &launch.output.layout;
    let (size, inner) = (layout.shape[axis], layout.shape[axis + 1..].iter().product::<usize>());
    let lines = layout.len() / size;
    with_number!(launch.output.dtype, T => kernel(move |call| {
        call.split(lines, 4 * size, |range| {
            for first in range.map(|line| line / inner * size * inner + line % inner) {
                let mut total = <Sum as Fold<T>>::START;
                for position in (0..size).map(|step| first + step * inner) {
                    let before = total;
                    // SAFETY: input and output are dense and of one shape, and each line has one task.
                    unsafe {
                        total = total.add(Sum::enter(call.input::<T>(0).add(position).read()));
                        call.output::<T>().add(position).write(Sum::leave(if exclusive { before } else { total }));
                    }
                }
            }
            Ok(())
        })
    }))
}
