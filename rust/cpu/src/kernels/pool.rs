//! The sums or the maxima of small windows. A band of rows is folded down its columns into a padded buffer, and then
//! along that. Either fold runs over whole rows of pixels, so it is the same wherever the channels are.

use std::ops::Range;

use hilt_core::Result;
use hilt_core::prim::{Reduction, Window};
use hilt_core::schedule::Launch;
use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

use crate::call::{Kernel, kernel};
use crate::number::Number;
use crate::shuffles::Eight;
use crate::simd::{InstructionSet, SimdFn};
use crate::strided::{copy_inline, copy_run};

/// The elements of a band, unless one row has more.
const BAND: usize = 2 << 10;
/// With fewer channels than this, a pixel fills no vector.
const FEW_CHANNELS: usize = 8;
/// Up to this stride, it is then faster to fold at every position and pick from those.
const SHORT_STRIDE: usize = 4;

#[derive(Clone, Copy)]
struct Slide {
    /// The positions of the input, and of the result.
    len: usize,
    count: usize,
    size: usize,
    stride: usize,
    before: usize,
}

impl Slide {
    /// That of an axis that is not pooled.
    fn still(len: usize) -> Slide {
        Slide { len, count: len, size: 1, stride: 1, before: 0 }
    }

    /// The positions of the input that are in the window of `output`.
    #[inline(always)]
    fn window(self, output: usize) -> Range<usize> {
        let start = output.saturating_mul(self.stride);
        let inside = |at: usize| at.saturating_sub(self.before).min(self.len);
        inside(start)..inside(start.saturating_add(self.size))
    }

    /// The positions from the start of the first window to the end of the last.
    fn reach(self) -> usize {
        (self.count - 1).saturating_mul(self.stride).saturating_add(self.size)
    }
}

/// Some `rows` of the result, counted through all its planes.
struct Rows {
    input: *const f32,
    output: *mut f32,
    /// Room for twice `band` padded rows.
    buffer: *mut f32,
    band: usize,
    rows: Range<usize>,
    down: Slide,
    across: Slide,
    channels: usize,
}

impl Rows {
    /// Works out again in `f64` those of the `sums` from row `first` on that may have overflowed on the way.
    ///
    /// # Safety
    /// The input must be valid.
    #[cold]
    unsafe fn sum_widely(&self, first: usize, sums: &mut [f32]) {
        let Rows { input, down, across, channels, .. } = *self;
        for (at, sum) in sums.iter_mut().enumerate().filter(|(_, sum)| !sum.is_finite()) {
            let (row, column) = (first + at / channels / across.count, at / channels % across.count);
            let lines =
                down.window(row % down.count).map(|line| (row / down.count * down.len + line) * across.len);
            let pixels = lines.flat_map(|line| across.window(column).map(move |pixel| line + pixel));
            // SAFETY: the windows are within the input.
            *sum = pixels
                .map(|pixel| f64::from(unsafe { input.add(pixel * channels + at % channels).read() }))
                .sum::<f64>() as f32;
        }
    }
}

struct Pool<const MAX: bool>;

impl<const MAX: bool> Pool<MAX> {
    const NOTHING: f32 = if MAX { f32::NEG_INFINITY } else { 0.0 };

    #[inline(always)]
    fn join<I: Isa>(isa: I, a: I::F32, b: I::F32) -> I::F32 {
        let ops = isa.f32();
        if !MAX {
            return ops.add(a, b);
        }
        // AVX's `max` keeps a NaN in its second operand, and the portable one drops it.
        let keeps_nan = cfg!(target_arch = "x86_64") && ops.len() > 4;
        ops.select(if keeps_nan { ops.max(a, b) } else { ops.select(a, b, ops.gt(a, b)) }, a, ops.eq(a, a))
    }

    /// # Safety
    /// As for [`Pool::fold`], with `N` vectors for `len`.
    #[inline(always)]
    unsafe fn vectors<I: Isa, const N: usize>(
        isa: I,
        source: *const f32,
        step: usize,
        count: usize,
        target: *mut f32,
    ) {
        let (ops, mut source) = (isa.f32(), source);
        let mut totals = [ops.zero(); N];
        // SAFETY: the caller's contract.
        unsafe {
            for (at, total) in totals.iter_mut().enumerate() {
                *total = ops.load_ptr(source.add(at * ops.len()));
            }
            for _ in 1..count {
                source = source.add(step);
                for (at, total) in totals.iter_mut().enumerate() {
                    *total = Self::join(isa, *total, ops.load_ptr(source.add(at * ops.len())));
                }
            }
            for (at, total) in totals.into_iter().enumerate() {
                ops.store_ptr(total, target.add(at * ops.len()));
            }
        }
    }

    /// Joins `count` runs of `len` elements, which are `step` apart.
    ///
    /// # Safety
    /// Those must be valid and not none, and `target` must be valid for one run and apart from them.
    #[inline(always)]
    unsafe fn fold<I: Isa>(
        isa: I,
        source: *const f32,
        step: usize,
        count: usize,
        len: usize,
        target: *mut f32,
    ) {
        // SAFETY: the caller's contract.
        unsafe {
            // The commonest windows are unrolled.
            match count {
                2 => Self::fold_each(isa, source, step, 2, len, target),
                3 => Self::fold_each(isa, source, step, 3, len, target),
                _ => Self::fold_each(isa, source, step, count, len, target),
            }
        }
    }

    /// # Safety
    /// As for [`Pool::fold`].
    #[inline(always)]
    unsafe fn fold_each<I: Isa>(
        isa: I,
        source: *const f32,
        step: usize,
        count: usize,
        len: usize,
        target: *mut f32,
    ) {
        let lanes = isa.f32().len();
        // SAFETY: the caller's contract. The last vector is moved back to end where the run does.
        unsafe {
            if len < lanes {
                for at in 0..len {
                    let taps = (1..count).map(|tap| source.add(tap * step + at).read());
                    let join = |total: f32, x| if MAX { total.larger(x) } else { total + x };
                    target.add(at).write(taps.fold(source.add(at).read(), join));
                }
                return;
            }
            let mut at = 0;
            while at + 4 * lanes <= len {
                Self::vectors::<I, 4>(isa, source.add(at), step, count, target.add(at));
                at += 4 * lanes;
            }
            if at + 2 * lanes <= len {
                Self::vectors::<I, 2>(isa, source.add(at), step, count, target.add(at));
                at += 2 * lanes;
            }
            if at + lanes < len {
                Self::vectors::<I, 1>(isa, source.add(at), step, count, target.add(at));
            }
            if at < len {
                Self::vectors::<I, 1>(isa, source.add(len - lanes), step, count, target.add(len - lanes));
            }
        }
    }

    /// Folds the windows along `count` padded rows of the buffer, into those at `target`.
    ///
    /// # Safety
    /// As `rows` describes, with `count` at most a band.
    #[inline(always)]
    unsafe fn along<I: Isa>(isa: I, rows: &Rows, count: usize, target: *mut f32) {
        let &Rows { buffer, band, across, channels, .. } = rows;
        let (Slide { size, stride, .. }, pitch, width) =
            (across, across.reach() * channels, across.count * channels);
        // Short rows would leave the vectors half empty, and each fold waiting for the last.
        let is_short = size > 1 && width < 3 * isa.f32().len();
        let picks = if stride == 1 { is_short } else { stride <= SHORT_STRIDE && channels < FEW_CHANNELS };
        // SAFETY: the caller's contract.
        unsafe {
            let every = buffer.add(band * pitch);
            if picks {
                Self::fold(isa, buffer, channels, size, count * pitch - (size - 1) * channels, every);
            }
            for row in 0..count {
                let (source, target) =
                    (if picks { every } else { buffer }.add(row * pitch), target.add(row * width));
                match (stride, channels) {
                    (1, _) if picks => copy_inline(source, width, target),
                    (1, _) => Self::fold(isa, source, channels, size, width, target),
                    (2, 1) => Self::every_other(source, width, target),
                    (_, 1) if picks => copy_run(source, stride as isize, width, target),
                    _ => {
                        for pixel in 0..across.count {
                            let (source, size) =
                                (source.add(pixel * stride * channels), if picks { 1 } else { size });
                            Self::fold(isa, source, channels, size, channels, target.add(pixel * channels));
                        }
                    }
                }
            }
        }
    }

    /// # Safety
    /// `source` must be valid for `2 * len - 1` elements, and `target` for `len`.
    #[inline(always)]
    unsafe fn every_other(source: *const f32, len: usize, target: *mut f32) {
        // SAFETY: the caller's contract.
        unsafe {
            if len < 8 {
                return copy_run(source, 2, len, target);
            }
            for at in (0..len).step_by(8).map(|at| at.min(len - 8)) {
                let [low, high] = [0, 7].map(|start| source.add(2 * at + start).cast::<Eight>().read());
                target
                    .add(at)
                    .cast::<Eight>()
                    .write([low[0], low[2], low[4], low[6], high[1], high[3], high[5], high[7]]);
            }
        }
    }
}

impl<const MAX: bool> SimdFn for Pool<MAX> {
    type Args = Rows;
    type Output = ();

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, all: &Rows) {
        let &Rows { input, output, buffer, band, ref rows, down, across, channels } = all;
        let (reach, is_direct) =
            (across.reach(), across.size == 1 && across.stride == 1 && across.before == 0);
        let is_direct = is_direct && across.count <= across.len;
        let before = across.before.min(reach);
        let (pitch, step, used) =
            (reach * channels, across.len * channels, across.len.min(reach - before) * channels);
        let (mut plane, mut row) = (rows.start / down.count, rows.start % down.count);
        // SAFETY: only the taps that are inside the input are read, and the buffer has room for a band.
        unsafe {
            if !is_direct {
                copy_run(&Self::NOTHING, 0, band.min(rows.len()) * pitch, buffer);
            }
            for first in rows.clone().step_by(band) {
                let (count, results) =
                    (band.min(rows.end - first), output.add(first * across.count * channels));
                let padded = if is_direct { results } else { buffer.add(before * channels) };
                for target in (0..count).map(|at| padded.add(at * pitch)) {
                    let Range { start: top, end } = down.window(row);
                    match end - top {
                        0 => copy_run(&Self::NOTHING, 0, used, target),
                        taps => Self::fold(
                            isa,
                            input.add((plane * down.len + top) * step),
                            step,
                            taps,
                            used,
                            target,
                        ),
                    }
                    (plane, row) = if row + 1 == down.count { (plane + 1, 0) } else { (plane, row + 1) };
                }
                if !is_direct {
                    Self::along(isa, all, count, results);
                }
                let sums = std::slice::from_raw_parts_mut(results, count * across.count * channels);
                if !MAX && !sums.iter().fold(true, |all, sum| all & sum.is_finite()) {
                    all.sum_widely(first, sums);
                }
            }
        }
    }
}

pub(super) fn prepare(
    isa: InstructionSet,
    launch: &Launch,
    windows: &[Window],
    kind: Reduction,
) -> Result<Kernel> {
    let (x, output) = (&launch.inputs[0].layout, &launch.output.layout);
    let slide = |&Window { axis, size, stride }: &Window| Slide {
        len: x.shape[axis],
        count: output.shape[axis],
        size,
        stride,
        before: 0,
    };
    let (last, inner) = (windows.len() - 1, output.strides[windows[windows.len() - 1].axis] as usize);
    // With each slide, which of the pads is its own.
    let ([down, across], channels) = match windows {
        [rows, columns] => ([(slide(rows), Some(0)), (slide(columns), Some(1))], inner),
        _ if inner < 4 * FEW_CHANNELS => ([(Slide::still(1), None), (slide(&windows[last]), Some(0))], inner),
        _ => ([(slide(&windows[last]), Some(0)), (Slide::still(inner), None)], 1),
    };
    let (rows, pitch) =
        (output.len() / (across.0.count * channels), across.0.reach().saturating_mul(channels));
    let (band, cost) =
        ((BAND / pitch).clamp(1, rows), pitch.saturating_mul(down.0.size + across.0.size) / 2 + 16);
    let run = if kind == Reduction::Sum { isa.compile::<Pool<false>>() } else { isa.compile::<Pool<true>>() };
    kernel(move |call| {
        // Launches with other pads share this kernel.
        // SAFETY: there is a pad for each window, and none is negative.
        let before = |pad: usize| unsafe { call.input::<i64>(2).add(pad).read() } as usize;
        let [down, across] =
            [down, across].map(|(slide, pad)| Slide { before: pad.map_or(0, before), ..slide });
        call.split(rows, cost, |rows| {
            let scratch = call.scratch(pitch.saturating_mul(2 * band * size_of::<f32>()))?;
            let (input, output, buffer) = (call.input(0), call.output(), scratch.as_ptr().cast());
            // SAFETY: input and output are dense in one order, in which the pooled axes are neighbours.
            unsafe { run(&Rows { input, output, buffer, band, rows, down, across, channels }) };
            Ok(())
        })
    })
}
