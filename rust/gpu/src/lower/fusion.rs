//! Which launches may be left for their readers to compute.

use hilt_core::schedule::{Operand, Place, Schedule};
use hilt_core::{Layout, Prim};

/// For each launch, how many others read its result, if it may be left to them: that is, if they all end up
/// in one kernel. `on_device` says which launches the device runs.
pub(super) fn readers(schedule: &Schedule, on_device: &[bool]) -> Vec<Option<usize>> {
    // Cells are reused, so an operand is the result of the last launch that wrote its cell.
    let mut writers = vec![None; schedule.cells.len()];
    let writer = |writers: &[Option<usize>], operand: &Operand| match operand.place {
        Place::Cell(cell) if !operand.layout.is_empty() => writers[cell],
        _ => None,
    };
    let mut sources: Vec<Vec<usize>> = Vec::new();
    for (index, launch) in schedule.launches.iter().enumerate() {
        sources.push(launch.inputs.iter().filter_map(|input| writer(&writers, input)).collect());
        if let Place::Cell(cell) = launch.output.place {
            writers[cell] = Some(index);
        }
    }

    const SEVERAL: usize = usize::MAX;
    let mut read_in = vec![None; sources.len()];
    schedule
        .outputs
        .iter()
        .filter_map(|output| writer(&writers, output))
        .for_each(|index| read_in[index] = Some(SEVERAL));
    let mut counts = vec![Some(0); sources.len()];
    for (index, launch) in schedule.launches.iter().enumerate().rev() {
        let joined = read_in[index].filter(|&root| root != SEVERAL);
        counts[index] = joined.and(counts[index]);
        let inlines = on_device[index]
            && matches!(launch.prim, Prim::Map(_) | Prim::Reduce { .. } | Prim::Concat { .. });
        let root = if inlines { joined.unwrap_or(index) } else { SEVERAL };
        for &source in &sources[index] {
            read_in[source] =
                Some(if read_in[source].is_none_or(|other| other == root) { root } else { SEVERAL });
            counts[source] = counts[source].map(|count| count + 1);
        }
    }
    counts
}

/// The axis of `whole` that each axis of `view` is, if the view only rearranges and repeats it.
pub(super) fn axes_of(view: &Layout, whole: &Layout) -> Option<Vec<Option<usize>>> {
    let mut left: Vec<usize> = (0..whole.rank()).filter(|&axis| whole.shape[axis] > 1).collect();
    let find = |(&size, &stride): (&usize, &isize)| {
        if size == 1 || stride == 0 {
            return Some(None);
        }
        let found =
            left.iter().position(|&axis| whole.shape[axis] == size && whole.strides[axis] == stride)?;
        Some(Some(left.swap_remove(found)))
    };
    let axes = view.shape.iter().zip(&view.strides).map(find).collect::<Option<Vec<_>>>()?;
    (left.is_empty() && view.offset == whole.offset).then_some(axes)
}
