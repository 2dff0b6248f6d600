//! What steps have done to a session's state. A write to a variable can be taken back, unless another run has
//! written since; any other effect is remembered, so that it is not done twice.

use std::collections::BTreeSet;

use hilt_core::{Error, Result, ensure, error};
use hilt_graph::NodeId;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::execute::{Access, Observed, Observer, Sandbox, Shared, Spent};

/// What had an effect: a node that was stepped, or with `None` a run of all the fetches.
pub(super) type Cause = Option<NodeId>;

#[derive(Default)]
pub(super) struct History {
    /// Oldest first, each with whether its step was given something that came from an override.
    accesses: Vec<(Cause, Access, bool)>,
    tainted_writes: usize,
    spent: Vec<(NodeId, Spent)>,
    /// Each node's positions in `spent`.
    spent_by: FxHashMap<NodeId, Vec<usize>>,
    pub shared: Shared,
}

/// A dequeue that no step has reached has given its element to nobody.
impl Drop for History {
    fn drop(&mut self) {
        let results = self.shared.ahead.values().flatten().filter_map(|spent| spent.results.first());
        results.for_each(|result| self.shared.dequeued.put_back_behind(result));
    }
}

fn overtaken(access: &Access) -> Error {
    let label = access.variable.label();
    error!(
        FailedPrecondition,
        "another run has written {label} since a step did, and taking the step back would erase that"
    )
}

impl History {
    /// An observer for a step of node `id`, which replays what that has already done.
    pub fn observer<'a>(&'a self, id: NodeId, sandbox: Option<&'a Sandbox>, tainted: bool) -> Observer<'a> {
        let replayed = self.spent_by.get(&id).into_iter().flatten().map(|&index| &self.spent[index].1);
        Observer::new(replayed, &self.shared, sandbox, tainted)
    }

    /// The same for a run of all the nodes that `runs` accepts.
    pub fn observer_of<'a>(
        &'a self,
        runs: impl Fn(NodeId) -> bool,
        sandbox: Option<&'a Sandbox>,
        tainted: bool,
    ) -> Observer<'a> {
        let replayed = self.spent.iter().filter(|(id, _)| runs(*id)).map(|(_, spent)| spent);
        Observer::new(replayed, &self.shared, sandbox, tainted)
    }

    /// Keeps the effects of a run that is no step, for the steps that will reach them.
    pub fn record_ahead(&mut self, spent: Vec<Spent>) {
        spent
            .into_iter()
            .for_each(|spent| self.shared.ahead.entry(spent.place).or_default().push_back(spent));
    }

    /// A step that failed leaves its variables as they were, if it can, as it may be tried again.
    pub fn record(&mut self, cause: Cause, observed: Observed, tainted: bool, succeeded: bool) {
        if let Some(id) = cause {
            let mut claimed = Vec::new();
            for (place, count) in observed.found_ahead {
                claimed.extend(self.shared.ahead.entry(place).or_default().drain(..count));
            }
            for spent in claimed.into_iter().chain(observed.spent) {
                self.spent_by.entry(id).or_default().push(self.spent.len());
                self.spent.push((id, spent));
            }
        } else {
            self.record_ahead(observed.spent);
        }
        let mut writes_stand = succeeded;
        for access in observed.accesses.into_values() {
            if succeeded {
                self.tainted_writes += usize::from(tainted && access.undo.is_some());
                self.accesses.push((cause, access, tainted));
            } else if let Some(undo) = &access.undo {
                writes_stand |= !access.variable.undo(undo);
            }
        }
        observed.written.into_iter().filter(|_| writes_stand).for_each(|origin| origin.mark_used());
    }

    /// Whether a variable holds something that came from an override.
    pub fn is_tainted(&self) -> bool {
        self.tainted_writes > 0
    }

    /// An error if an override has gone where it cannot be taken back.
    pub fn check_untainted(&self) -> Result<()> {
        let mut all = self.spent.iter().map(|(_, spent)| spent).chain(self.shared.ahead.values().flatten());
        let Some(name) = all.find_map(|spent| spent.tainted.as_ref()) else { return Ok(()) };
        Err(error!(
            FailedPrecondition,
            "node {name:?} has used a queue or a deleter because of an override, which cannot be taken back"
        ))
    }

    pub fn dirty(&self) -> Vec<String> {
        let written = self.accesses.iter().filter(|(_, access, _)| access.undo.is_some());
        Vec::from_iter(
            written.map(|(_, access, _)| access.variable.name().to_owned()).collect::<BTreeSet<_>>(),
        )
    }

    /// The positions of the writes of each step that `is_void`, and of every later use of those variables.
    fn void_accesses(&self, is_void: impl Fn(Cause) -> bool) -> Vec<usize> {
        let mut variables = FxHashSet::default();
        let mut is_void = |(cause, Access { variable, undo }, _): &(Cause, Access, bool)| {
            variables.extend((undo.is_some() && is_void(*cause)).then(|| variable.address()));
            variables.contains(&variable.address())
        };
        (0..self.accesses.len()).filter(|&index| is_void(&self.accesses[index])).collect()
    }

    /// The nodes whose writes or reads would no longer hold after [`History::undo`].
    pub fn affected(&self, is_void: impl Fn(Cause) -> bool) -> impl Iterator<Item = NodeId> {
        self.void_accesses(is_void).into_iter().filter_map(|index| self.accesses[index].0)
    }

    /// An error if [`History::undo`] would erase what another run has written.
    pub fn check_undo(&self, is_void: impl Fn(Cause) -> bool) -> Result<()> {
        let mut versions = FxHashMap::default();
        for index in self.void_accesses(is_void).into_iter().rev() {
            let access @ Access { variable, undo: Some(undo) } = &self.accesses[index].1 else { continue };
            let version = versions.insert(variable.address(), undo.versions[0]);
            if undo.is_interleaved || version.unwrap_or_else(|| variable.version()) != undo.versions[1] {
                return Err(overtaken(access));
            }
        }
        Ok(())
    }

    /// Takes back the writes of each step that `is_void`, and every later use of those variables.
    pub fn undo(&mut self, is_void: impl Fn(Cause) -> bool) -> Result<()> {
        self.check_undo(&is_void)?;
        for index in self.void_accesses(is_void).into_iter().rev() {
            let (_, access, tainted) = &self.accesses[index];
            if let Some(undo) = &access.undo {
                ensure!(access.variable.undo(undo), FailedPrecondition, "{}", overtaken(access));
                self.tainted_writes -= usize::from(*tainted);
            }
            self.accesses.remove(index);
        }
        Ok(())
    }
}
