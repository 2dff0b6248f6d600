//! Memory planning: which launches run, and which of their results can share a cell.

use std::collections::BTreeSet;

use super::revise::Planned;
use super::{Cell, Launch, Operand, Place, Schedule};
use crate::Prim;

/// The last use of a result that is one of the schedule's outputs.
const NEVER: usize = usize::MAX;

/// Drops the launches that no output needs, and renumbers cells so that dead ones are reused.
pub(super) fn plan(schedule: &mut Schedule) -> Vec<Planned> {
    let mut last_use = vec![None; schedule.launches.len()];
    for launch in schedule.outputs.iter().filter_map(Operand::cell) {
        last_use[launch] = Some(NEVER);
    }
    for (index, launch) in schedule.launches.iter().enumerate().rev() {
        if last_use[index].is_some() {
            for input in launch.inputs.iter().filter_map(Operand::cell) {
                last_use[input].get_or_insert(index);
            }
        }
    }

    let is_join = |launch: &Launch| matches!(launch.prim, Prim::Concat { .. }) && launch.inputs.len() > 2;
    let joins: Vec<bool> = schedule.launches.iter().map(is_join).collect();
    let cells = &mut schedule.cells;
    let mut cell_of = vec![0; last_use.len()];
    let mut planned = Vec::with_capacity(last_use.len());
    let mut free = BTreeSet::<(usize, usize)>::new();
    for (index, mut launch) in std::mem::take(&mut schedule.launches).into_iter().enumerate() {
        let bytes = launch.bytes();
        planned.push(Planned {
            position: None,
            cell: None,
            overwrites: None,
            epilogue: None,
            bytes,
            cost: 0,
        });
        let Some(end) = last_use[index] else { continue };
        let mut dying: Vec<usize> = launch
            .inputs
            .iter()
            .filter_map(Operand::cell)
            .filter(|&input| last_use[input] == Some(index))
            .collect();
        dying.sort_unstable();
        dying.dedup();

        // The many parts of a join wait for each other, and must not each hold on to a large cell meanwhile.
        let most = if joins.get(end) == Some(&true) { 2 * bytes } else { usize::MAX };
        let is_spare = |&input: &usize| can_overwrite(&launch, input) && cells[cell_of[input]].bytes <= most;
        let reused = if end == NEVER {
            None
        } else if let Some(position) = dying.iter().position(is_spare) {
            planned[index].overwrites = Some(dying[position]);
            Some(cell_of[dying.swap_remove(position)])
        } else {
            // The smallest free cell that is large enough, or else the largest, which grows.
            let best = free.range((bytes, 0)..).next().or(free.last()).copied().filter(|best| best.0 <= most);
            best.inspect(|best| _ = free.remove(best)).map(|(_, cell)| cell)
        };
        let cell = reused.unwrap_or_else(|| {
            cells.push(Cell { bytes, escapes: end == NEVER, extends: None });
            cells.len() - 1
        });
        cells[cell].hold(&launch, &schedule.inputs);
        (cell_of[index], planned[index].cell) = (cell, Some(cell));
        free.extend(dying.into_iter().map(|input| (cells[cell_of[input]].bytes, cell_of[input])));

        renumber(launch.inputs.iter_mut().chain([&mut launch.output]), |input| Some(cell_of[input]));
        if bytes > 0 {
            planned[index].position = Some(schedule.launches.len());
            planned[index].cost = launch.cost();
            schedule.cost = schedule.cost.saturating_add(planned[index].cost);
            schedule.launches.push(launch);
        }
    }
    renumber(schedule.outputs.iter_mut(), |output| Some(cell_of[output]));
    planned
}

/// Whether `launch` reads the result of launch `input` only at the positions that it writes.
pub(super) fn can_overwrite(launch: &Launch, input: usize) -> bool {
    let aligned =
        |operand: &Operand| operand.layout == launch.output.layout && operand.dtype == launch.output.dtype;
    matches!(launch.prim, Prim::Map(_))
        && launch.inputs.iter().filter(|operand| operand.cell() == Some(input)).all(aligned)
}

pub(super) fn renumber<'a>(
    operands: impl Iterator<Item = &'a mut Operand>,
    cell_of: impl Fn(usize) -> Option<usize>,
) {
    for operand in operands {
        if let Place::Cell(cell) = &mut operand.place {
            *cell = cell_of(*cell).expect("what is read has a cell");
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::prim::Elementwise;
    use crate::schedule::Scheduler;
    use crate::{DType, Prim, Primitives};

    fn scratch_cells(transpose: bool) -> usize {
        let mut scheduler = Scheduler::new(&Primitives);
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
