//! Replaying a trace on shapes and small values alone, without running it.
//!
//! A rule may need a value that is no constant, such as the condition of an `If` on a size. If it follows
//! from the feeds' shapes and small integers, the trace takes the value that it has in this run, as a guard. Replaying
//! checks those guards before a later run, and finds the shapes to report when one fails.

use std::sync::Arc;

use hilt_core::{Cancel, Error, Fact, Prim, Result, Tensor, Traffic};
use hilt_cpu::Cpu;
use smallvec::SmallVec;

use super::{Def, Entry, Symbols, ValueId, elements};

/// Whether a tensor is known to be no larger than a list of sizes or paddings.
pub fn is_small(fact: &Fact) -> bool {
    fact.count().is_some_and(|count| count <= Tensor::SMALL) && !fact.dtype.is_object()
}

/// What a replay knows of a tensor.
fn observe(tensor: &Tensor) -> Fact {
    match tensor.may_decide() && tensor.is_readable() {
        true => Fact::constant(tensor.clone()),
        false => Fact::shaped(tensor.dtype(), tensor.shape()),
    }
}

fn replay(entry: &Entry, earlier: &[Fact], feeds: &[Tensor]) -> Result<Fact> {
    let operands: SmallVec<[&Fact; 3]> = entry.operands.iter().map(|&id| &earlier[id]).collect();
    Ok(match &entry.def {
        Def::Feed(index) => observe(&feeds[*index]),
        Def::Transfer => operands[0].clone(),
        Def::Prim(prim) => {
            let mut fact = prim.infer(&operands)?;
            let values: Option<Vec<Tensor>> = operands.iter().map(|fact| fact.value.clone()).collect();
            match values {
                _ if matches!(prim, Prim::Shape) => elements::propagate(prim, &operands, &mut fact),
                Some(values) if is_small(&fact) => {
                    fact.value = Some(Cpu::plain().evaluate(prim, &values, &Cancel::default())?)
                }
                _ => {}
            }
            Fact { elements: None, ..fact }
        }
        _ => lighten(&entry.fact),
    })
}

/// `fact` without anything that would keep weights alive.
fn lighten(fact: &Fact) -> Fact {
    let value = fact.value.clone().filter(|_| is_small(fact)).and_then(|value| value.into_owned().ok());
    Fact { value, ..fact.without_value() }
}

#[derive(Default)]
pub(super) struct Guards {
    /// With the counters for those that must be read from a GPU.
    pub feeds: Option<(Vec<Tensor>, Arc<Traffic>)>,
    replayed: Vec<Fact>,
    made: Vec<(ValueId, Vec<i64>)>,
    /// Whether a value was asked for that the feeds did not give.
    has_missed: bool,
}

impl Guards {
    pub(crate) fn guess(&mut self, entries: &[Entry], id: ValueId) -> Result<Option<Tensor>> {
        let Some((feeds, traffic)) = &mut self.feeds else { return Ok(None) };
        let is_hidden = |feed: &Tensor| feed.may_decide() && !feed.is_readable();
        if feeds.iter().any(is_hidden) {
            for index in deciding(entries, &needs(&entries[..=id], [id])) {
                if is_hidden(&feeds[index]) {
                    feeds[index] = feeds[index].readable(&traffic.to_host, &Cancel::default())?;
                    self.replayed.clear();
                }
            }
        }
        for entry in entries.iter().take(id + 1).skip(self.replayed.len()) {
            let fact = match replay(entry, &self.replayed, feeds) {
                // The node that asks is at fault itself, and must say why.
                Err(error) if entry.node == entries[id].node && matches!(entry.def, Def::Prim(_)) => {
                    return Err(error);
                }
                fact => fact.unwrap_or_else(|_| entry.fact.without_value()),
            };
            self.replayed.push(fact);
        }
        let guessed = self.replayed[id].value.clone().and_then(|value| Some((value.to_ints().ok()?, value)));
        self.has_missed |= guessed.is_none();
        Ok(guessed.map(|(ints, value)| {
            self.made.push((id, ints));
            value
        }))
    }

    /// Adds a guard that `id` is true, if it follows from the feeds' shapes and integers and is true now, or is `hoped`.
    pub(crate) fn assume(&mut self, entries: &[Entry], id: ValueId, hoped: bool) -> bool {
        let guard = (id, vec![1]);
        if self.made.contains(&guard) {
            return true;
        }
        let is_right = |(feeds, _): &(Vec<Tensor>, _)| {
            are_right(entries, &needs(&entries[..=id], [id]), std::slice::from_ref(&guard), feeds)
        };
        let holds = hoped || self.feeds.as_ref().is_some_and(is_right);
        self.made.extend(holds.then_some(guard));
        holds
    }
}

/// Whether each of the `guesses`, which have these `needs`, is right for `feeds`.
fn are_right(entries: &[Entry], needs: &[Need], guesses: &[(ValueId, Vec<i64>)], feeds: &[Tensor]) -> bool {
    let mut facts = Vec::with_capacity(needs.len());
    for (entry, need) in entries.iter().zip(needs) {
        let replayed = match (&entry.def, need) {
            (_, Need::Nothing) => None,
            (&Def::Feed(index), Need::Value) if entry.fact.dtype.is_int() && feeds[index].is_readable() => {
                Some(Fact::constant(feeds[index].clone()))
            }
            _ => replay(entry, &facts, feeds).ok(),
        };
        facts.push(replayed.unwrap_or_else(|| entry.fact.without_value()));
    }
    let ints = |id: ValueId| facts[id].value.as_ref().and_then(|value| value.to_ints().ok());
    guesses.iter().all(|(id, guess)| ints(*id).as_ref() == Some(guess))
}

/// How much of a value the guards depend on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Nothing,
    Shape,
    Value,
}

fn needs(entries: &[Entry], guessed: impl IntoIterator<Item = ValueId>) -> Vec<Need> {
    let mut needs = vec![Need::Nothing; entries.len()];
    guessed.into_iter().for_each(|id| needs[id] = Need::Value);
    for (id, entry) in entries.iter().enumerate().rev() {
        if needs[id] == Need::Shape && entry.fact.shape().is_some() {
            needs[id] = Need::Nothing;
        }
        let need = needs[id];
        for (index, &operand) in entry.operands.iter().enumerate().filter(|_| need != Need::Nothing) {
            let passed = match &entry.def {
                Def::Prim(Prim::Shape) => Need::Shape,
                Def::Prim(prim) if prim.host_operands().contains(&index) => Need::Value,
                Def::Prim(_) | Def::Transfer => need,
                _ => Need::Nothing,
            };
            needs[operand] = needs[operand].max(passed);
        }
    }
    needs
}

/// The feeds whose values are needed.
fn deciding(entries: &[Entry], needs: &[Need]) -> Vec<usize> {
    let deciding = |(entry, need): (&Entry, &Need)| match (&entry.def, need) {
        (Def::Feed(index), Need::Value) => Some(*index),
        _ => None,
    };
    entries.iter().zip(needs).filter_map(deciding).collect()
}

/// A finished trace, less its weights.
pub struct Outline {
    entries: Vec<Entry>,
    guards: Vec<(ValueId, Vec<i64>)>,
    needs: Vec<Need>,
    /// Whether a rule asked for a value that the feeds did not give, and did without.
    pub has_missed: bool,
    /// What the entries' sizes are written in.
    pub symbols: Symbols,
}

impl Outline {
    pub(super) fn new(entries: &[Entry], guards: Guards, symbols: Symbols) -> Outline {
        let end = guards.made.iter().map(|(id, _)| id + 1).max().unwrap_or(0);
        let needs = needs(&entries[..end], guards.made.iter().map(|(id, _)| *id));
        let entries =
            entries.iter().map(|entry| Entry { fact: lighten(&entry.fact), ..entry.clone() }).collect();
        Outline { entries, guards: guards.made, needs, has_missed: guards.has_missed, symbols }
    }

    /// Whether anything was guessed.
    pub fn has_guards(&self) -> bool {
        !self.guards.is_empty()
    }

    /// The feeds on whose values, and not only shapes, the guards depend.
    pub fn deciding_feeds(&self) -> Vec<usize> {
        deciding(&self.entries, &self.needs)
    }

    /// Whether every guess is right for `feeds`.
    pub fn holds(&self, feeds: &[Tensor]) -> bool {
        are_right(&self.entries, &self.needs, &self.guards, feeds)
    }

    /// What can be known of each value from `feeds` and the values that are `computed`, with the errors of
    /// those that cannot be computed at all.
    pub fn explain<'a>(
        &self,
        feeds: &[Tensor],
        computed: impl Fn(ValueId) -> Option<&'a Tensor>,
    ) -> (Vec<Fact>, Vec<(ValueId, Error)>) {
        let (mut facts, mut errors) = (Vec::new(), Vec::new());
        for (id, entry) in self.entries.iter().enumerate() {
            let fact =
                computed(id).map_or_else(|| replay(entry, &facts, feeds), |tensor| Ok(observe(tensor)));
            facts.push(fact.unwrap_or_else(|error| {
                errors.push((id, error));
                entry.fact.without_value()
            }));
        }
        (facts, errors)
    }

    /// What can be known of each value from what is known of the `feeds`.
    pub fn replay_on(&self, feeds: &[Fact]) -> Vec<Fact> {
        let mut facts = Vec::new();
        for entry in &self.entries {
            let fact = if let Def::Feed(index) = entry.def {
                Ok(feeds[index].clone())
            } else {
                replay(entry, &facts, &[])
            };
            facts.push(fact.unwrap_or_else(|_| entry.fact.without_value()));
        }
        facts
    }

    /// The entry of feed `index`.
    pub fn feed(&self, index: usize) -> ValueId {
        self.entries
            .iter()
            .position(|entry| matches!(entry.def, Def::Feed(fed) if fed == index))
            .expect("each feed has an entry")
    }

    /// The entry `id`.
    pub fn entry(&self, id: ValueId) -> &Entry {
        &self.entries[id]
    }
}
