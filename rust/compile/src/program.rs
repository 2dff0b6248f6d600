//! Making one program of several elementwise entries.

use std::sync::Arc;

use hilt_core::Prim;
use hilt_core::prim::{Elementwise, Program};
use hilt_graph::trace::ValueId;

use crate::Ir;

impl Ir {
    /// The operation of `id`, if it can be a step of a larger program. One that can fail stays alone, so that the
    /// error names its node, and strings are not for kernels.
    pub(crate) fn step(&self, id: ValueId) -> Option<Elementwise> {
        let Prim::Map(program) = self.prim(id)? else { return None };
        program.only_step().filter(|op| !op.can_fail(self[id].fact.dtype) && !self.has_objects(id))
    }

    /// Whether it gives or reads strings or handles.
    pub(crate) fn has_objects(&self, id: ValueId) -> bool {
        self[id].operands.iter().chain([&id]).any(|&each| self[each].fact.dtype.is_object())
    }

    /// The program of these `steps`, each after its operands, and its inputs, which start with any `first`.
    pub(crate) fn program(&self, first: Option<ValueId>, steps: &[ValueId]) -> (Arc<Program>, Vec<ValueId>) {
        let mut outside = Vec::from_iter(first);
        for &operand in steps.iter().flat_map(|&id| &self[id].operands) {
            if !steps.contains(&operand) && !outside.contains(&operand) {
                outside.push(operand);
            }
        }
        // A constant of one element becomes part of the program, unless the result takes its rank from it.
        let computed = outside.iter().map(|&id| &self[id].fact).filter(|fact| fact.value.is_none());
        let rank = computed.map(|fact| fact.rank().unwrap_or(0)).max();
        let literal = |&id: &ValueId| {
            let fact = &self[id].fact;
            fact.value.as_ref().filter(|_| fact.rank() <= rank).and_then(Elementwise::literal)
        };
        let (literals, inputs): (Vec<ValueId>, Vec<ValueId>) =
            outside.iter().partition(|id| literal(id).is_some());

        let mut program = Program { inputs: inputs.len(), steps: Vec::new() };
        literals.iter().filter_map(literal).for_each(|op| _ = program.push(op, &[]));
        let numbered = [&inputs, &literals, steps].concat();
        for (id, op) in steps.iter().filter_map(|&id| Some((id, self.step(id)?))) {
            let number = |operand: &ValueId| numbered.iter().position(|each| each == operand);
            program.push(op, &self[id].operands.iter().filter_map(number).collect::<Vec<_>>());
        }
        (Arc::new(program), inputs)
    }
}
