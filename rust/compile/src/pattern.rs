//! Patterns, written with the operators that rules use, and the search for their matches.
//!
//! A pattern that occurs twice in another stands for one value. Its structure decides whether it matches; a
//! [condition](Pattern::when) that then fails is a near miss, which users can be told of.

use std::ops::{self, Index};

use hilt_core::Prim;
use hilt_core::prim::Elementwise;
use hilt_graph::trace::ValueId;

use crate::Ir;

/// The most steps in a [chain](steps_from).
const MAX_STEPS: usize = 12;

type ValueTest = Box<dyn Fn(&Ir, ValueId) -> bool + Sync>;
type PrimTest = Box<dyn Fn(&Prim, usize) -> bool + Sync>;
type Condition = Box<dyn Fn(&Match, ValueId) -> bool + Sync>;

enum Kind {
    /// A value that passes the test, however it is computed.
    Leaf(ValueTest),
    /// A primitive that passes the test, with these as its first operands.
    Prim {
        test: PrimTest,
        operands: Vec<Pattern>,
        commutes: bool,
    },
    Either([Pattern; 2]),
    Steps(Pattern),
    When(Pattern, &'static str, Condition),
}

/// Patterns are made once and last as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct Pattern(&'static Kind);

impl PartialEq for Pattern {
    fn eq(&self, other: &Pattern) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

fn pattern(kind: Kind) -> Pattern {
    Pattern(Box::leak(Box::new(kind)))
}

/// Any value.
pub(crate) fn any() -> Pattern {
    value(|_, _| true)
}

/// Any value that passes `test`.
pub(crate) fn value(test: impl Fn(&Ir, ValueId) -> bool + Sync + 'static) -> Pattern {
    pattern(Kind::Leaf(Box::new(test)))
}

/// A constant of one element.
pub(crate) fn number() -> Pattern {
    value(|ir, id| ir[id].fact.value.is_some() && ir[id].fact.count() == Some(1))
}

/// A constant of one element, which is `wanted`.
pub(crate) fn exactly(wanted: f32) -> Pattern {
    value(move |ir, id| number_of(ir, id) == Some(wanted))
}

/// A primitive that passes `test`, given its number of operands, of which these are the first.
pub(crate) fn prim(test: impl Fn(&Prim, usize) -> bool + Sync + 'static, operands: &[Pattern]) -> Pattern {
    pattern(Kind::Prim { test: Box::new(test), operands: operands.to_vec(), commutes: false })
}

/// One elementwise operation. Sums and products match in either order.
pub(crate) fn step(op: Elementwise, operands: &[Pattern]) -> Pattern {
    let test = move |prim: &Prim, _| matches!(prim, Prim::Map(program) if program.only_step() == Some(op));
    let commutes = matches!(op, Elementwise::Add | Elementwise::Mul);
    pattern(Kind::Prim { test: Box::new(test), operands: operands.to_vec(), commutes })
}

/// `source`, or a few elementwise steps on it, which may also read other values.
pub(crate) fn steps_from(source: Pattern) -> Pattern {
    pattern(Kind::Steps(source))
}

impl Pattern {
    /// This pattern, or failing that `other`.
    pub fn or(self, other: Pattern) -> Pattern {
        pattern(Kind::Either([self, other]))
    }

    /// This pattern, which is refused for `reason` unless `test` passes for the whole match and this value.
    pub fn when(
        self,
        test: impl Fn(&Match, ValueId) -> bool + Sync + 'static,
        reason: &'static str,
    ) -> Pattern {
        pattern(Kind::When(self, reason, Box::new(test)))
    }

    pub fn exp(self) -> Pattern {
        step(Elementwise::Exp, &[self])
    }

    pub fn sqrt(self) -> Pattern {
        step(Elementwise::Sqrt, &[self])
    }

    /// A product with no bias.
    pub fn matmul(self, other: Pattern) -> Pattern {
        prim(|prim, operands| *prim == Prim::MatMul && operands == 2, &[self, other])
    }

    /// Offers each match at `id` to `accept`, until that takes one.
    pub fn search(self, ir: &Ir, id: ValueId, accept: &mut dyn FnMut(&Match) -> bool) -> bool {
        self.may_match(ir, id) && Match { ir, bound: Vec::new(), goals: vec![(self, id)] }.solve(accept)
    }

    /// A look at the value alone, which settles most.
    fn may_match(self, ir: &Ir, id: ValueId) -> bool {
        match self.0 {
            Kind::Leaf(test) => test(ir, id),
            Kind::Prim { test, operands, .. } => {
                let count = ir[id].operands.len();
                count >= operands.len() && ir.prim(id).is_some_and(|prim| test(prim, count))
            }
            Kind::Either(options) => options.iter().any(|option| option.may_match(ir, id)),
            Kind::Steps(_) => true,
            Kind::When(inner, ..) => inner.may_match(ir, id),
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),+) => {$(
        impl ops::$trait for Pattern {
            type Output = Pattern;

            fn $method(self, other: Pattern) -> Pattern {
                step(Elementwise::$trait, &[self, other])
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl ops::Neg for Pattern {
    type Output = Pattern;

    fn neg(self) -> Pattern {
        step(Elementwise::Neg, &[self])
    }
}

fn number_of(ir: &Ir, id: ValueId) -> Option<f32> {
    let value = ir[id].fact.value.as_ref().filter(|value| value.layout().len() == 1)?;
    value.to_vec().ok().or_else(|| Some(vec![value.to_vec::<f64>().ok()?[0] as f32]))?.pop()
}

/// The values from which elementwise steps lead to `end`, the nearest first.
fn upstream(ir: &Ir, end: ValueId) -> Vec<ValueId> {
    let (mut seen, mut next) = (vec![end], 0);
    while let (Some(&id), true) = (seen.get(next), next < 4 * MAX_STEPS) {
        for &operand in ir[id].operands.iter().filter(|_| ir.step(id).is_some()) {
            if !seen.contains(&operand) {
                seen.push(operand);
            }
        }
        next += 1;
    }
    seen
}

/// The steps on the way from `source` to `end`, each after its operands.
fn steps_between(ir: &Ir, source: ValueId, end: ValueId) -> Vec<ValueId> {
    let (mut rest, mut steps) = (upstream(ir, end), Vec::new());
    rest.retain(|&id| id != source && ir.step(id).is_some());
    // What depends on the source is found first, as a step can be placed only after all such operands.
    let mut inside = vec![source];
    while let Some(at) =
        rest.iter().position(|&id| ir[id].operands.iter().any(|operand| inside.contains(operand)))
    {
        inside.push(rest.remove(at));
    }
    let mut waiting = inside.split_off(1);
    while let Some(at) =
        waiting.iter().position(|&id| !ir[id].operands.iter().any(|operand| waiting.contains(operand)))
    {
        steps.push(waiting.remove(at));
    }
    steps
}

/// The value that each part of a pattern stands for.
pub(crate) struct Match<'a> {
    pub ir: &'a Ir,
    bound: Vec<(Pattern, ValueId)>,
    goals: Vec<(Pattern, ValueId)>,
}

impl Index<Pattern> for Match<'_> {
    type Output = ValueId;

    fn index(&self, part: Pattern) -> &ValueId {
        &self.bound.iter().find(|(known, _)| *known == part).expect("it is a part of every spelling").1
    }
}

impl Match<'_> {
    /// The value of `part`, if it is in the spelling that matched.
    pub fn get(&self, part: Pattern) -> Option<ValueId> {
        self.bound.iter().find(|(known, _)| *known == part).map(|(_, id)| *id)
    }

    /// The constant that a [`number`] stands for, if it is a float.
    pub fn number(&self, part: Pattern) -> Option<f32> {
        number_of(self.ir, self[part])
    }

    /// The source of a [chain](steps_from), and its steps.
    pub fn steps(&self, chain: Pattern) -> (ValueId, Vec<ValueId>) {
        let source = if let Kind::Steps(source) = chain.0 { self[*source] } else { self[chain] };
        (source, steps_between(self.ir, source, self[chain]))
    }

    /// The entries that the pattern spells out.
    pub fn members(&self) -> Vec<ValueId> {
        let mut members = Vec::new();
        for &(part, id) in &self.bound {
            match part.0 {
                Kind::Prim { .. } => members.push(id),
                Kind::Steps(_) => members.extend(self.steps(part).1),
                _ => {}
            }
        }
        members.sort_unstable();
        members.dedup();
        members
    }

    /// The reason of the first condition that fails.
    pub fn failed_condition(&self) -> Option<&'static str> {
        self.bound.iter().rev().find_map(|&(part, id)| match part.0 {
            Kind::When(_, reason, test) if !test(self, id) => Some(*reason),
            _ => None,
        })
    }

    fn solve(&mut self, accept: &mut dyn FnMut(&Match) -> bool) -> bool {
        let Some((part, id)) = self.goals.pop() else { return accept(self) };
        let is_solved = match self.get(part) {
            Some(known) => known == id && self.solve(accept),
            None if part.may_match(self.ir, id) => {
                self.bound.push((part, id));
                let is_solved = self.descend(part, id, accept);
                self.bound.pop();
                is_solved
            }
            None => false,
        };
        self.goals.push((part, id));
        is_solved
    }

    /// Tries each way in which what is within `part` could match.
    fn descend(&mut self, part: Pattern, id: ValueId, accept: &mut dyn FnMut(&Match) -> bool) -> bool {
        let ir = self.ir;
        let mut with = |parts: &[Pattern], ids: &[ValueId]| {
            let outer = self.goals.len();
            self.goals.extend(parts.iter().copied().zip(ids.iter().copied()));
            let is_solved = self.solve(accept);
            self.goals.truncate(outer);
            is_solved
        };
        match part.0 {
            Kind::Leaf(_) => with(&[], &[]),
            Kind::Prim { operands, commutes, .. } => {
                let ids = &ir[id].operands;
                with(operands, ids) || (*commutes && ids[0] != ids[1] && with(operands, &[ids[1], ids[0]]))
            }
            Kind::Either(options) => options.iter().any(|&option| with(&[option], &[id])),
            Kind::When(inner, ..) => with(&[*inner], &[id]),
            Kind::Steps(source) => upstream(ir, id).into_iter().any(|start| {
                source.may_match(ir, start)
                    && steps_between(ir, start, id).len() < MAX_STEPS
                    && with(&[*source], &[start])
            }),
        }
    }
}
