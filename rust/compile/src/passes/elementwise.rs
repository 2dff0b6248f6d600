//! Elementwise steps become programs, which read each input from memory once and write only their result.

use hilt_core::{Cancel, Prim, Result};
use hilt_graph::trace::ValueId;
use rustc_hash::FxHashMap;

use crate::Ir;

/// The most steps in one program, which keeps its registers in the first-level cache.
const MAX_STEPS: usize = 24;

/// A step joins a program if all its readers are in that program.
pub(super) fn merge(ir: &mut Ir, _: &Cancel) -> Result<()> {
    // The program that has read each entry so far, if it is one, and how often.
    let mut read_by: Vec<Option<(ValueId, usize)>> = vec![None; ir.count()];
    let (mut programs, mut roots) = (FxHashMap::<ValueId, Vec<ValueId>>::default(), Vec::new());
    for id in ir.order().into_iter().rev().filter(|&id| ir.step(id).is_some()) {
        let joins = |&(root, reads): &(ValueId, usize)| {
            reads == ir.reads(id)
                && programs[&root].len() < MAX_STEPS
                && ir.are_together(root, id)
                && !is_stretched(ir, id, root)
        };
        let root = read_by[id].filter(joins).map_or(id, |(root, _)| root);
        roots.extend((root == id).then_some(id));
        programs.entry(root).or_default().push(id);
        for &operand in &ir[id].operands {
            let (reader, reads) = read_by[operand].get_or_insert((root, 0));
            *reads += usize::from(*reader == root);
        }
    }
    for root in roots {
        let steps: Vec<ValueId> = programs[&root].iter().rev().copied().collect();
        let (program, inputs) = ir.program(None, &steps);
        ir.set(root, Prim::Map(program), &inputs);
        ir.credit(root, steps);
    }
    Ok(())
}

/// A step that is broadcast would be computed many times over. Two sizes that are both unknown are taken to be equal.
fn is_stretched(ir: &Ir, step: ValueId, root: ValueId) -> bool {
    ir[step].fact.declared_dims() != ir[root].fact.declared_dims()
}
