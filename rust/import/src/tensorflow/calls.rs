//! The ops of TensorFlow 2 that run functions. Each call is inlined, with its name before those of its nodes.

use hilt_core::{DType, Fact, Result, Tensor, ensure};
use hilt_graph::{Attrs, Branch, CondId, NewNode, Op, Rule, TensorId, ops};

use super::builder::{Builder, Place, ids};
use super::known::{Known, Made};
use super::loops::Round;
use super::reader::Reader;

type Side<'a> = dyn Fn(&mut Builder, &Place, bool) -> Result<Made> + 'a;

/// As TensorFlow reads a condition: a scalar holds unless it is zero, and any other unless it is empty.
fn truth() -> Rule {
    let holds = Rule::new(1..=1, |args| {
        let x = args[0];
        Ok(if x.rank()? == 0 { !x.equal(args.trace.zero(x.dtype())) } else { x.size().greater(0.0) })
    });
    holds.giving(DType::Bool)
}

impl Builder<'_> {
    /// The results of `function`, and its effects. Its stateful nodes wait for the place's controls.
    fn inline(&mut self, place: &Place, function: &str, args: &[Known]) -> Result<Made> {
        place.check_depth()?;
        let wiring = self.file.library.body(function, args.len())?;
        self.file.library.check_size(function, place.depth)?;
        self.file.library.spend(wiring.nodes.len() + 1)?;
        let mut reader = Reader::new(wiring, args, Place { depth: place.depth + 1, ..place.part("") });
        reader.read(self, 0)?;
        let outputs = wiring.results.iter().map(|&port| reader.tensor(port)).collect::<Result<_>>()?;
        Ok(Made { outputs, node: None, effects: reader.effects(&wiring.effects) })
    }

    /// The node that gives the results of what was added from node `first` on, once its effects are done.
    fn conclude(
        &self,
        place: &Place,
        op_type: &str,
        first: usize,
        Made { outputs, effects, .. }: Made,
    ) -> Result<Made> {
        let (lacks, place) = (self.lacking(first, &[]), place.clone().after(&effects));
        let is_lacking: Vec<bool> = outputs.iter().map(|output| lacks(output.id.node)).collect();
        let made = self.divided(&place, &is_lacking, |place, range, names| {
            self.pass_as(place, op_type, &outputs[range], names)
        })?;
        Ok(Made { effects: place.controls, ..made })
    }

    fn call(&mut self, place: &Place, op_type: &str, function: &str, args: &[Known]) -> Result<Made> {
        let first = self.graph.node_count();
        let made = self.inline(place, function, args)?;
        self.conclude(place, op_type, first, made)
    }

    /// The node that gives the results of the branch that is taken. The false side is first.
    pub fn join(
        &self,
        place: &Place,
        op_type: &str,
        cond: CondId,
        sides: [&[Known]; 2],
        output_names: Vec<String>,
    ) -> Result<Made> {
        let (mut facts, mut kinds) = (Vec::new(), Vec::new());
        for (a, b) in sides[0].iter().zip(sides[1]) {
            let [first, second] = [a, b].map(|side| self.graph.fact(side.id));
            // If they differ, one is a guess about a node that cannot run.
            let surer = if first.dims.is_some() { first.dtype } else { second.dtype };
            facts.push(if first.dtype == second.dtype {
                first.either(&second)
            } else {
                Fact::new(surer, None)
            });
            kinds.push(a.kind.either(&b.kind));
        }
        let new = NewNode::new(op_type, Op::If(cond, sides.map(ids)), &[self.graph.cond(cond).predicate]);
        Ok(self.made(self.add(place, NewNode { facts: Some(facts), output_names, ..new })?, &kinds))
    }

    fn choose(&mut self, place: &Place, op_type: &str, predicate: TensorId, side: &Side) -> Result<Made> {
        let (first, cond) = (self.graph.node_count(), self.graph.add_cond(predicate, place.branch)?);
        let within = |when| Place {
            branch: Some(Branch { cond, when }),
            controls: Vec::new(),
            ..place.part(if when { "then" } else { "else" })
        };
        let sides = [side(self, &within(false), false)?, side(self, &within(true), true)?];
        ensure!(
            sides[0].outputs.len() == sides[1].outputs.len(),
            "the branches differ in their number of results"
        );
        let lacks = self.lacking(first, &[]);
        let either_lacks = |index: usize| sides.iter().any(|side| lacks(side.outputs[index].id.node));
        let is_lacking: Vec<bool> = (0..sides[0].outputs.len()).map(either_lacks).collect();
        let made = self.divided(place, &is_lacking, |place, range, names| {
            self.join(place, op_type, cond, sides.each_ref().map(|side| &side.outputs[range.clone()]), names)
        })?;
        if sides.iter().all(|side| side.effects.is_empty()) {
            return Ok(Made { effects: place.controls.clone(), ..made });
        }
        let done = |when: bool| {
            let place = within(when).after(&sides[usize::from(when)].effects);
            self.step(&place, "Done", ops::constant(Tensor::boolean(true)), &[])
                .map(|id| [Known::new(id, Default::default())])
        };
        let marker =
            self.join(&place.part("Done"), op_type, cond, [&done(false)?, &done(true)?], Vec::new())?;
        // A node without results would run neither branch.
        Ok(if made.outputs.is_empty() {
            Made { outputs: Vec::new(), ..marker }
        } else {
            Made { effects: marker.effects, ..made }
        })
    }

    /// Chooses among `functions`, the first of which has number `first`, by halves.
    fn case(
        &mut self,
        place: &Place,
        functions: &[String],
        first: usize,
        index: TensorId,
        args: &[Known],
    ) -> Result<Made> {
        let half = functions.len() / 2;
        if half == 0 {
            return self.call(place, "Case", &functions[0], args);
        }
        // An index out of range means the last.
        let is_low = Rule::unary(move |index| {
            index.only().greater_equal(0.0) & index.only().less((first + half) as f64)
        });
        let predicate = self.step(place, "Less", is_low, &[index])?;
        self.choose(place, "Case", predicate, &|builder, place, when| match when {
            true => builder.case(place, &functions[..half], first, index, args),
            false => builder.case(place, &functions[half..], first + half, index, args),
        })
    }

    fn predicate(&self, place: &Place, condition: TensorId) -> Result<TensorId> {
        match self.graph.fact(condition) {
            fact if fact.dtype == DType::Bool && fact.rank() == Some(0) => Ok(condition),
            _ => self.step(place, "ToBool", truth(), &[condition]),
        }
    }

    /// `None` for an op that runs no function.
    pub fn functional(
        &mut self,
        place: &Place,
        op_type: &str,
        attrs: &mut Attrs,
        inputs: &[Known],
    ) -> Result<Option<Made>> {
        let chosen = matches!(op_type, "If" | "StatelessIf" | "Case" | "StatelessCase");
        ensure!(!chosen || !inputs.is_empty(), "input 0 is missing");
        let made = match op_type {
            "PartitionedCall" | "StatefulPartitionedCall" => {
                self.call(place, op_type, &attrs.required::<String>("f")?, inputs)?
            }
            "If" | "StatelessIf" => {
                let functions: [String; 2] = [attrs.required("else_branch")?, attrs.required("then_branch")?];
                let predicate = self.predicate(place, inputs[0].id)?;
                self.choose(place, op_type, predicate, &|builder, place, when| {
                    builder.call(place, op_type, &functions[usize::from(when)], &inputs[1..])
                })?
            }
            "Case" | "StatelessCase" => {
                self.case(place, &attrs.required::<Vec<String>>("branches")?, 0, inputs[0].id, &inputs[1..])?
            }
            "While" | "StatelessWhile" => {
                let (condition, body): (String, String) = (attrs.required("cond")?, attrs.required("body")?);
                let first = self.graph.node_count();
                let made = self.repeat(place, inputs, &|inner, place, params| {
                    let holds = inner.call(&place.part("cond"), op_type, &condition, params)?.outputs;
                    ensure!(holds.len() == 1, "a loop's condition must give one tensor");
                    let Made { outputs: results, effects, .. } = inner.inline(place, &body, params)?;
                    Ok(Round { condition: inner.predicate(place, holds[0].id)?, results, effects })
                })?;
                self.conclude(place, op_type, first, made)?
            }
            _ if self.file.library.signature(op_type).is_some() => {
                self.call(place, op_type, op_type, inputs)?
            }
            _ => return Ok(None),
        };
        Ok(Some(made))
    }
}
