//! Memory planning: which launches run, and which of their results can share a cell.

use std::collections::BTreeSet;

use super::{Cell, Launch, Operand, Place, Schedule};
use crate::Prim;

/// The last use of a result that is one of the schedule's outputs.
const NEVER: usize = usize::MAX;

fn producer(operand: &Operand) -> Option<usize> {
    match operand.place {
        Place::Cell(launch) => Some(launch),
        _ => None,
    }
}

/// Drops the launches that no output needs, and renumbers cells so that dead ones are reused.
pub(super) fn plan(schedule: &mut Schedule) {
    let mut last_use = vec![None; schedule.launches.len()];
    for launch in schedule.outputs.iter().filter_map(producer) {
        last_use[launch] = Some(NEVER);
    }
    for (index, launch) in schedule.launches.iter().enumerate().rev() {
        if last_use[index].is_some() {
            for input in launch.inputs.iter().filter_map(producer) {
                last_use[input].get_or_insert(index);
            }
        }
    }

    let cells = &mut schedule.cells;
    let mut cell_of = vec![0; last_use.len()];
    let mut free = BTreeSet::<(usize, usize)>::new();
    for (index, mut launch) in std::mem::take(&mut schedule.launches).into_iter().enumerate() {
        let Some(end) = last_use[index] else { continue };
        let bytes = launch.output.layout.len() * launch.output.dtype.size();
        let mut dying: Vec<usize> = launch
            .inputs
            .iter()
            .filter_map(producer)
            .filter(|&input| last_use[input] == Some(index))
            .collect();
        dying.sort_unstable();
        dying.dedup();

        let reused = if end == NEVER {
            None
        } else if let Some(position) = dying.iter().position(|&input| can_overwrite(&launch, input)) {
            Some(cell_of[dying.swap_remove(position)])
        } else {
            // The smallest free cell that is large enough, or else the largest, which grows.
            let best = free.range((bytes, 0)..).next().or(free.last()).copied();
            best.inspect(|best| _ = free.remove(best)).map(|(_, cell)| cell)
        };
        let cell = reused.unwrap_or_else(|| {
            cells.push(Cell { bytes, escapes: end == NEVER });
            cells.len() - 1
        });
        cells[cell].bytes = cells[cell].bytes.max(bytes);
        cell_of[index] = cell;
        free.extend(dying.into_iter().map(|input| (cells[cell_of[input]].bytes, cell_of[input])));

        renumber(launch.inputs.iter_mut().chain([&mut launch.output]), &cell_of);
        if bytes > 0 {
            schedule.launches.push(launch);
        }
    }
    renumber(schedule.outputs.iter_mut(), &cell_of);
}

/// Whether `launch` reads the result of launch `input` only at the positions that it writes.
fn can_overwrite(launch: &Launch, input: usize) -> bool {
    let aligned =
        |operand: &Operand| operand.layout == launch.output.layout && operand.dtype == launch.output.dtype;
    matches!(launch.prim, Prim::Map(_))
        && launch.inputs.iter().filter(|operand| producer(operand) == Some(input)).all(aligned)
}

fn renumber<'a>(operands: impl Iterator<Item = &'a mut Operand>, cell_of: &[usize]) {
    for operand in operands {
        if let Place::Cell(cell) = &mut operand.place {
            *cell = cell_of[*cell];
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::prim::Elementwise;
    use crate::schedule::Scheduler;
    use crate::{DType, Prim};

    fn scratch_cells(transpose: bool) -> usize {
        let mut scheduler = Scheduler::default();
        let mut x = scheduler.input(DType::F32, &[8, 8]);
        for _ in 0..10 {
            let y = if transpose {
                scheduler.apply(&Prim::Transpose([1, 0][..].into()), &[&x], 0).unwrap()
            } else {
                x.clone()
            };
            scheduler.apply(&Prim::elementwise(Elementwise::Exp), &[&x], 0).unwrap();
            x = scheduler.apply(&Prim::elementwise(Elementwise::Add), &[&x, &y], 0).unwrap();
        }
        let schedule = scheduler.finish([(&x, 0)]);
        assert_eq!(schedule.launches.len(), 10, "unused results are not computed");
        schedule.cells.iter().filter(|cell| !cell.escapes).count()
    }

    #[test]
    fn a_chain_runs_in_place() {
        assert_eq!(scratch_cells(false), 1);
    }

    #[test]
    fn a_transposed_read_is_not_overwritten() {
        assert_eq!(scratch_cells(true), 2);
    }
}
