//! Kernels that move elements: concatenation, gather and scatter.

use hilt_core::prim::Reduction;
use hilt_core::schedule::Launch;
use hilt_core::{Layout, Result, ensure};

use crate::call::{Kernel, kernel};
use crate::number::{Number, with_number, with_size};
use crate::strided;

pub(super) fn concat(launch: &Launch, axis: usize) -> Result<Kernel> {
    let (order, size) = (launch.output.layout.memory_order(), launch.output.dtype.size());
    let in_order = |layout: &Layout| layout.select(order.iter().copied());
    let (output, axis) =
        (in_order(&launch.output.layout), order.iter().take_while(|&&outer| outer != axis).count());
    let width: usize = output.shape[axis..].iter().product();
    let len = output.len();
    // Each part fills one range of columns in every row of the output.
    let (mut parts, mut column) = (Vec::new(), 0);
    for (index, part) in launch.inputs.iter().enumerate().filter(|(_, part)| !part.layout.is_empty()) {
        let run: usize = in_order(&part.layout).shape[axis..].iter().product();
        parts.push((index, in_order(&part.layout).merged(), column..column + run));
        column += run;
    }
    let first_len = launch.inputs[0].layout.len();
    // Parts of one column are interleaved, each in one pass, rather than copied an element at a time.
    let (singles, parts): (Vec<_>, Vec<_>) =
        parts.into_iter().partition(|part| part.2.len() == 1 && len > width);
    kernel(move |call| {
        // The first part is in place if the output has grown out of it.
        let done = if std::ptr::eq(call.input::<u8>(0), call.output()) { first_len } else { 0 };
        call.split(len - done, 2, |range| {
            let range = done + range.start..done + range.end;
            for (index, view, columns) in &singles {
                let [first, end] = [range.start, range.end].map(|at| at.saturating_sub(columns.start).div_ceil(width));
                let stride = view.strides[view.rank() - 1];
                with_size!(size, T => {
                    let mut target = call.output::<T>().wrapping_add(first * width + columns.start);
                    strided::runs(view, first, end - first, |position, len| {
                        for step in 0..len as isize {
                            // SAFETY: this is the part's element in a row of the task's range.
                            unsafe { target.write(call.input::<T>(*index).offset(position + step * stride).read()) };
                            target = target.wrapping_add(width);
                        }
                    });
                });
            }
            for row in range.start / width..range.end.div_ceil(width) {
                for (index, view, columns) in &parts {
                    let first = row * width + columns.start;
                    let (start, end) = (first.max(range.start), (first + columns.len()).min(range.end));
                    if start < end {
                        let (from, target) = (
                            row * columns.len() + start - first,
                            call.output::<u8>().wrapping_add(start * size),
                        );
                        // SAFETY: this is the part of one row of one operand that lies in the task's range.
                        unsafe { strided::read(size, call.input(*index), view, from, end - start, target) };
                    }
                }
            }
            Ok(())
        })
    })
}

pub(super) fn gather(launch: &Launch, axis: usize, batch: usize, wrap: bool) -> Result<Kernel> {
    let (x, indices, size) = (&launch.inputs[0].layout, &launch.inputs[1].layout, launch.output.dtype.size());
    let (outer, inner) = (x.select(0..axis).merged(), x.select(axis + 1..x.rank()).merged());
    let (extent, stride, entry) = (x.shape[axis] as i64, x.strides[axis], inner.len());
    let picks: usize = indices.shape[batch..].iter().product();
    let rows_per_batch: usize = x.shape[batch..axis].iter().product();
    with_size!(size, T => kernel(move |call| {
        // SAFETY: the indices are dense and checked, and each entry of the output has one task.
        call.split(outer.len() * picks, 2 * entry + 4, |range| unsafe {
            for row in range.start / picks..range.end.div_ceil(picks) {
                let source = call.input::<T>(0).wrapping_offset(outer.position(row));
                let indices = call.input::<i64>(1).add(row / rows_per_batch * picks);
                for at in range.start.max(row * picks)..range.end.min((row + 1) * picks) {
                    let given = indices.add(at - row * picks).read();
                    let index = if wrap && given < 0 { given + extent } else { given };
                    ensure!((0..extent).contains(&index), "index {given} is out of range for axis {axis} of size {extent}");
                    let (source, target) = (source.offset(index as isize * stride), call.output::<T>().add(at * entry));
                    if entry == 1 {
                        target.write(source.read());
                    } else {
                        strided::read(size, source.cast(), &inner, 0, entry, target.cast());
                    }
                }
            }
            Ok(())
        })
    }))
}

pub(super) fn scatter(launch: &Launch, kind: Reduction) -> Result<Kernel> {
    with_number!(launch.output.dtype, T => match kind {
        Reduction::Sum => scatter_with(launch, T::ZERO, T::add),
        Reduction::Prod => scatter_with(launch, T::ONE, T::mul),
        Reduction::Max | Reduction::ArgMax => scatter_with(launch, T::LOWEST, T::larger),
        Reduction::Min | Reduction::ArgMin => scatter_with(launch, T::HIGHEST, T::smaller),
    })
}

fn scatter_with<T: Number>(
    launch: &Launch,
    start: T,
    join: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Result<Kernel> {
    let shape = &launch.output.layout.shape;
    let (count, rows, width) = (launch.inputs[1].layout.len(), shape[0], shape[1]);
    // SAFETY: all three are dense, and the output is filled before it is viewed.
    kernel(move |call| unsafe {
        strided::copy_run(&start, 0, rows * width, call.output());
        let results = std::slice::from_raw_parts_mut(call.output::<T>(), rows * width);
        let updates = std::slice::from_raw_parts(call.input::<T>(0), count * width).chunks(width);
        for (&index, update) in std::slice::from_raw_parts(call.input::<i64>(1), count).iter().zip(updates) {
            let inside = (0..rows as i64).contains(&index);
            ensure!(inside, "index {index} is out of range for an axis of size {rows}");
            let row = results[index as usize * width..].iter_mut();
            row.zip(update).for_each(|(result, &x)| *result = join(*result, x));
        }
        Ok(())
    })
}
