//! Loops of both TensorFlow versions, as one [`Loop`] each.

use std::sync::Arc;

use hilt_core::{DType, Fact, Result, ensure};
use hilt_graph::{Function, Graph, Loop, NewNode, NodeId, Op, Target, TensorId};

use super::builder::{Builder, Place, ids};
use super::known::{Kind, Known, Made, Reference};

/// One iteration.
pub struct Round {
    /// Whether it happens.
    pub condition: TensorId,
    /// The next value of each parameter.
    pub results: Vec<Known>,
    pub effects: Vec<NodeId>,
}

/// Adds a round to a loop's graph, at a place there, given the parameters.
pub type Body<'a> = dyn Fn(&mut Builder, &Place, &[Known]) -> Result<Round> + 'a;

/// What holds of one parameter in every iteration, as far as the body has shown.
struct Assumption {
    fact: Fact,
    kind: Kind,
    changes: bool,
}

impl Assumption {
    /// Makes room for a `next` value that is like `fact`. Returns whether it had to.
    fn widen(&mut self, fact: &Fact, next: &Kind) -> bool {
        // A wrong dtype is a guess about an op that Hilt lacks, or fails when the loop is added.
        let (fact, kind) = match fact.dtype == self.fact.dtype {
            true => (self.fact.either(fact), self.kind.either(next)),
            false => (self.fact.without_value(), self.kind.clone()),
        };
        let held = self.changes && fact.dims == self.fact.dims && self.kind.is(&kind);
        *self = Assumption { fact, kind, changes: true };
        !held
    }
}

/// A reference goes through a loop as its variable's handle.
fn carried(tensor: &Known) -> Known {
    match &tensor.kind {
        Kind::Reference(reference) => Known::new(reference.handle, Kind::Variable(reference.holds.clone())),
        _ => tensor.clone(),
    }
}

impl Builder<'_> {
    /// The reference that `handle` stands for, if `like` is one.
    fn uncarried(&self, place: &Place, handle: Known, like: &Known, after: Vec<NodeId>) -> Result<Known> {
        let (Kind::Reference(_), Kind::Variable(holds)) = (&like.kind, &handle.kind) else {
            return Ok(handle);
        };
        let reference = Reference { handle: handle.id, holds: holds.clone(), after };
        Ok(Known::new(self.read(&place.part("Read"), &reference)?, Kind::Reference(reference)))
    }

    /// The last values of `operands`. The body is read until what is assumed of its parameters holds,
    /// starting from the belief that none changes. So weights that are only handed round stay constants, and
    /// sizes stay known.
    pub fn repeat(&mut self, place: &Place, operands: &[Known], body: &Body) -> Result<Made> {
        place.check_depth()?;
        let firsts: Vec<Known> = operands.iter().map(carried).collect();
        let assume = |first: &Known| Assumption {
            fact: self.graph.fact(first.id),
            kind: first.kind.clone(),
            changes: false,
        };
        let mut assumed: Vec<Assumption> = firsts.iter().map(assume).collect();
        let within = Place {
            branch: None,
            controls: Vec::new(),
            depth: place.depth + 1,
            is_outermost: false,
            ..place.clone()
        };
        loop {
            let graph = Arc::new(Graph::default());
            let mut inner = Builder::new(self.file, &graph);
            self.file.library.spend(operands.len() + 1)?;
            let (mut params, mut given) = (Vec::new(), Vec::new());
            for (assumption, operand) in assumed.iter().zip(operands) {
                let id = inner
                    .add(&within.part("Argument"), NewNode::placeholder(assumption.fact.clone()))?
                    .output(0);
                given.push(inner.uncarried(
                    &within,
                    Known::new(id, assumption.kind.clone()),
                    operand,
                    Vec::new(),
                )?);
                params.push(id);
            }
            let mut round = body(&mut inner, &within, &given)?;
            ensure!(round.results.len() == params.len(), "the body does not give what it takes");
            let mut has_widened = false;
            for (index, assumption) in assumed.iter_mut().enumerate() {
                let result = &mut round.results[index];
                if let Kind::Reference(reference) = &result.kind {
                    round.effects.extend(&reference.after);
                }
                if matches!(operands[index].kind, Kind::Reference(_)) {
                    *result = carried(result);
                }
                if assumption.changes || result.origin != params[index] {
                    has_widened |= assumption.widen(&graph.fact(result.id), &result.kind);
                }
            }
            if !has_widened {
                return self.close(place, operands, &assumed, &inner, &graph, &params, round);
            }
        }
    }

    /// Adds the loop, without the variables that need an op which Hilt lacks. Gradients add such variables to
    /// the loops of TensorFlow 1.
    #[allow(clippy::too_many_arguments, reason = "it is the second half of `repeat`")]
    fn close(
        &self,
        place: &Place,
        operands: &[Known],
        assumed: &[Assumption],
        inner: &Builder,
        graph: &Arc<Graph>,
        params: &[TensorId],
        Round { condition, results, mut effects }: Round,
    ) -> Result<Made> {
        let mut tainted: Vec<NodeId> = Vec::new();
        let (lacks, runs) = loop {
            let lacks = inner.lacking(0, &tainted);
            let all = params.iter().zip(&results).filter(|(_, result)| lacks(result.id.node));
            let all: Vec<NodeId> = all.map(|(param, _)| param.node).collect();
            if all.len() == tainted.len() {
                let runs = !effects.iter().chain([&condition.node]).any(|&node| lacks(node));
                break (lacks, runs);
            }
            tainted = all;
        };
        let is_sound = |index: &usize| runs && !lacks(params[*index].node);
        let (changing, fixed): (Vec<usize>, Vec<usize>) =
            (0..params.len()).filter(is_sound).partition(|&index| assumed[index].changes);
        // What is only handed round may still wait for an effect.
        effects.extend(fixed.iter().map(|&index| results[index].id.node));
        let nexts: Vec<Known> = changing.iter().map(|&index| results[index].clone()).collect();
        effects.retain(|&node| !matches!(graph.node(node).op, Op::Placeholder));
        let roots =
            nexts.iter().map(|next| next.id.node).chain([condition.node]).chain(effects.iter().copied());
        let used = graph.ancestors(roots.map(Target::Node), |_| false);
        let kept: Vec<usize> = changing
            .iter()
            .copied()
            .chain(fixed.into_iter().filter(|&index| used.contains(&params[index].node)))
            .collect();

        let mut made = Made { outputs: operands.iter().map(carried).collect(), ..Made::default() };
        let waits = operands.iter().filter_map(|known| {
            if let Kind::Reference(reference) = &known.kind { Some(&reference.after) } else { None }
        });
        let place = &waits.fold(place.clone(), |place, after| place.after(after));
        let inputs: Vec<TensorId> = kept.iter().map(|&index| made.outputs[index].id).collect();
        if runs {
            let function = |results, targets| {
                Function::new(
                    graph.clone(),
                    kept.iter().map(|&index| params[index]).collect(),
                    results,
                    targets,
                    false,
                )
            };
            let repeated = Loop {
                condition: Some(function(vec![condition], Vec::new())),
                body: function(ids(&nexts), effects),
            };
            let id =
                self.add(&place.part("Loop"), NewNode::new("While", Op::Loop(Arc::new(repeated)), &inputs))?;
            for (output, &index) in changing.iter().enumerate() {
                made.outputs[index] = Known::new(id.output(output), assumed[index].kind.clone());
            }
            made.effects.push(id);
        }
        let broken: Vec<usize> = (0..params.len()).filter(|index| !is_sound(index)).collect();
        let roots = broken.iter().map(|&index| results[index].id.node).chain(used).map(Target::Node);
        let mut missing = place.part("Missing");
        for what in graph.missing_ops(graph.ancestors(roots, |_| false)) {
            let facts = Some(
                broken
                    .iter()
                    .map(|&index| assumed[index].fact.without_value())
                    .chain([Fact::new(DType::Bool, None)])
                    .collect(),
            );
            let id = self.add(
                &missing,
                NewNode { facts, ..NewNode::new("While", Op::Missing(what.into()), &ids(operands)) },
            )?;
            for (output, &index) in broken.iter().enumerate() {
                made.outputs[index] = Known::new(id.output(output), assumed[index].kind.clone());
            }
            made.effects.extend((!runs).then_some(id));
            missing.controls = vec![id];
        }
        let last =
            |(output, operand): (Known, &Known)| self.uncarried(place, output, operand, made.effects.clone());
        let outputs = made.outputs.iter().cloned().zip(operands).map(last).collect::<Result<_>>()?;
        Ok(Made { outputs, ..made })
    }
}
