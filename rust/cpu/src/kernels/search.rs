//! The positions of the largest and smallest elements. NaN counts as the extreme, as in numpy.

use std::cmp::Ordering;

use hilt_core::Result;
use hilt_core::schedule::Launch;

use super::{Kernel, kernel};
use crate::number::{Number, with_number};
use crate::strided::runs;

pub(super) fn arg_extreme(launch: &Launch, largest: bool, axes: &[usize]) -> Result<Kernel> {
    let x = &launch.inputs[0].layout;
    let kept = x.select((0..x.rank()).filter(|axis| !axes.contains(axis))).merged();
    let searched = x.select(axes.iter().copied()).merged();
    let (count, stride) = (searched.len(), searched.strides[searched.rank() - 1]);
    with_number!(launch.inputs[0].dtype, T => kernel(move |call| {
        // SAFETY: the two views together span the input, the searched one is not empty, and the ranges
        // partition the output.
        call.split(kept.len(), 4 * count, |range| unsafe {
            for index in range {
                let first = call.input::<T>(0).offset(kept.position(index));
                let (mut best, mut best_at, mut at) = (first.read(), 0, 0);
                runs(&searched, 0, count, |position, len| {
                    for x in (0..len as isize).map(|step| first.offset(position + step * stride).read()) {
                        let beaten = if largest { x <= best } else { x >= best };
                        if !beaten && !Number::is_nan(best) {
                            (best, best_at) = (x, at);
                        }
                        at += 1;
                    }
                });
                call.output::<i64>().add(index).write(best_at);
            }
            Ok(())
        })
    }))
}

fn rank<T: Number>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

pub(super) fn top_k(launch: &Launch) -> Result<Kernel> {
    let (x, last) = (&launch.inputs[0].layout, launch.output.layout.rank() - 1);
    let (rows, size, k) = (x.len() / x.shape[last], x.shape[last], launch.output.layout.shape[last]);
    with_number!(launch.inputs[0].dtype, T => kernel(move |call| {
        // SAFETY: input and output are dense, each row has one task, and the scratch is filled before use.
        call.split(rows, 16 * size, |range| unsafe {
            let scratch = call.scratch(size * size_of::<i64>())?;
            for row in range {
                let values = std::slice::from_raw_parts(call.input::<T>(0).add(row * size), size);
                (0..size).for_each(|index| scratch.as_ptr().cast::<i64>().add(index).write(index as i64));
                let order = std::slice::from_raw_parts_mut(scratch.as_ptr().cast::<i64>(), size);
                let first = |a: &i64, b: &i64| rank(values[*b as usize], values[*a as usize]).then(a.cmp(b));
                order.select_nth_unstable_by(k - 1, first);
                order[..k].sort_unstable_by(first);
                order.as_ptr().copy_to_nonoverlapping(call.output::<i64>().add(row * k), k);
            }
            Ok(())
        })
    }))
}
