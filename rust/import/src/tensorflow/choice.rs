//! The `Switch`es and `Merge`s of one TensorFlow 1 choice, as a chain of branches in the graph.

use hilt_core::{DType, Result, ensure, error};
use hilt_graph::{Branch, CondId, NewNode, NodeId, Op, Rule, TensorId};

use super::builder::{Builder, Place};
use super::known::{Kind, Known, Made};
use super::proto::Node;

pub struct Choice {
    /// The number of the side that is taken. One out of range means the last.
    selector: TensorId,
    around: Option<Branch>,
    /// Each side but one, with the cond whose true branch it is. Each is in the false branch of the one
    /// before.
    tests: Vec<(usize, CondId)>,
}

impl Choice {
    /// The choice that `switch` makes by `selector`.
    pub fn new(builder: &Builder, place: &Place, switch: &Node, selector: TensorId) -> Result<Choice> {
        let mut choice = Choice { selector, around: place.branch, tests: Vec::new() };
        let Some(count) = switch.attr.get("num_outs").and_then(|count| count.i) else {
            choice.tests.push((1, builder.graph.add_cond(selector, place.branch)?));
            return Ok(choice);
        };
        for side in 0..count.max(1) as usize - 1 {
            let place = Place { controls: Vec::new(), ..place.clone() };
            let holds = builder.step(
                &place,
                "Equal",
                Rule::unary(move |index| index.equal(side as f64)),
                &[selector],
            )?;
            choice.tests.push((side, builder.graph.add_cond(holds, choice.branch(usize::MAX))?));
        }
        Ok(choice)
    }

    pub fn branch(&self, side: usize) -> Option<Branch> {
        let tested =
            self.tests.iter().find(|test| test.0 == side).map(|&(_, cond)| Branch { cond, when: true });
        tested.or(self.tests.last().map(|&(_, cond)| Branch { cond, when: false })).or(self.around)
    }

    /// Each output is a node in its own branch.
    pub fn switch(&self, builder: &Builder, place: &Place, node: &Node, inputs: &[Known]) -> Result<Made> {
        let within = |place: Place, side| Place { branch: self.branch(side), ..place };
        let mut made = builder.identity(&within(place.clone(), 0), node, &inputs[..1])?;
        for side in 1..=self.tests.len() {
            let place = within(place.part(&format!("output_{side}")), side);
            let value = builder.handed_on(&place, node, &inputs[0])?;
            made.outputs
                .extend(builder.pass_as(&place, &node.op, &[value], builder.sibling(&made, side))?.outputs);
        }
        // It runs whichever side is taken.
        made.effects =
            inputs.iter().map(|input| input.id.node).chain(place.controls.iter().copied()).collect();
        Ok(made)
    }

    /// Each input comes with its side, and what the `Merge` waits for in that side.
    pub fn merge(
        &self,
        builder: &Builder,
        place: &Place,
        op_type: &str,
        inputs: &[(usize, Known, Vec<NodeId>)],
    ) -> Result<Made> {
        let position = |side| inputs.iter().position(|input| input.0 == side);
        let positions: Option<Vec<usize>> = (0..=self.tests.len()).map(position).collect();
        let positions = positions.filter(|all| all.len() == inputs.len());
        let positions = positions
            .ok_or_else(|| error!(Unimplemented, "it does not join each side of its choice once"))?;
        let value = |side: usize| {
            let (_, value, controls) = inputs[positions[side]].clone();
            let waiting = Place { branch: self.branch(side), controls, ..place.part("input") };
            if waiting.controls.is_empty() {
                Ok(vec![value])
            } else {
                builder.pass(&waiting, "Identity", &[value]).map(|passed| passed.outputs)
            }
        };
        let untested = (0..positions.len()).find(|&side| self.tests.iter().all(|test| test.0 != side));
        let mut made = Made { outputs: value(untested.unwrap_or(0))?, ..Made::default() };
        for (index, &(side, cond)) in self.tests.iter().enumerate().rev() {
            let inner =
                Place { branch: builder.graph.cond(cond).parent, controls: Vec::new(), ..place.part("rest") };
            let sides = [&made.outputs[..], &value(side)?];
            made = builder.join(if index == 0 { place } else { &inner }, op_type, cond, sides, Vec::new())?;
        }
        ensure!(made.node.is_some(), Unimplemented, "its choice has one side");
        let which = Rule::unary(move |selector| {
            let (trace, side) = (selector.trace, selector.only().cast(DType::I64));
            let table = trace.ints(&positions.iter().map(|&position| position as i64).collect::<Vec<_>>());
            let last = table.size() - 1.0;
            table.gather(side.less(0.0).select(last, side.min(last)), 0, 0, false).cast(DType::I32)
        });
        let new = NewNode {
            output_names: builder.sibling(&made, 1),
            ..NewNode::new(op_type, Op::Rule(which), &[self.selector])
        };
        made.outputs.push(Known::new(builder.add(&place.part("index"), new)?.output(0), Kind::Plain));
        Ok(made)
    }
}
