//! What steps have done to a session's state. A write to a variable can be taken back; any other effect is
//! remembered, so that it is not done twice.

use std::collections::BTreeSet;

use hilt_core::{Result, error};
use hilt_graph::effect::Sequence;
use hilt_graph::{Graph, NodeId};
use rustc_hash::FxHashMap;

use crate::execute::{Access, Observer, Spent};
use crate::resource::{Ref, Variable};

/// A node that was stepped, or with `None` a run of all the fetches.
type Step = Option<NodeId>;

#[derive(Default)]
pub(super) struct History {
    /// Oldest first, each with whether its step was given something that came from an override.
    accesses: Vec<(Step, Access, bool)>,
    tainted_writes: usize,
    spent: Vec<(Step, Spent)>,
    /// Each step's positions in `spent`.
    spent_by: FxHashMap<Step, Vec<usize>>,
}

impl History {
    /// An observer for `step` that replays what it has already done.
    pub fn observer(&self, step: Step, tainted: bool) -> Observer {
        match step {
            Some(_) => {
                let own = self.spent_by.get(&step).into_iter().flatten();
                Observer::new(own.map(|&index| &self.spent[index].1), tainted)
            }
            None => Observer::new(self.spent.iter().map(|(_, spent)| spent), tainted),
        }
    }

    /// A step that failed leaves its variables as they were, as it may be tried again.
    pub fn record(&mut self, step: Step, observer: Observer, tainted: bool, succeeded: bool) {
        for spent in observer.spent.into_inner() {
            self.spent_by.entry(step).or_default().push(self.spent.len());
            self.spent.push((step, spent));
        }
        for access in observer.accesses.into_inner() {
            if succeeded {
                self.tainted_writes += usize::from(tainted && access.before.is_some());
                self.accesses.push((step, access, tainted));
            } else if let Some(before) = access.before {
                access.variable.restore(before);
            }
        }
    }

    /// Whether a variable holds something that came from an override.
    pub fn is_tainted(&self) -> bool {
        self.tainted_writes > 0
    }

    /// An error if an override has gone where it cannot be taken back.
    pub fn check_untainted(&self, graph: &Graph) -> Result<()> {
        let Some((Some(id), _)) = self.spent.iter().find(|(_, spent)| spent.tainted) else { return Ok(()) };
        let name = &graph.node(*id).name;
        Err(error!(
            FailedPrecondition,
            "node {name:?} has used a queue or a deleter because of an override, which cannot be taken back"
        ))
    }

    pub fn dirty(&self) -> Vec<String> {
        let written = self.accesses.iter().filter(|(_, access, _)| access.before.is_some());
        Vec::from_iter(
            written.map(|(_, access, _)| access.variable.name().to_owned()).collect::<BTreeSet<_>>(),
        )
    }

    /// The seeded sequences that were drawn from, once for each draw.
    pub fn sequences(&self) -> impl Iterator<Item = Sequence> {
        self.spent.iter().filter_map(|(_, spent)| spent.sequence)
    }

    /// Takes back the writes of each step that `is_void`, and every later use of those variables. Returns the
    /// nodes whose writes or reads no longer hold.
    pub fn undo(&mut self, is_void: impl Fn(Step) -> bool) -> Vec<NodeId> {
        let (mut restored, mut nodes) = (Vec::<Ref<Variable>>::new(), Vec::new());
        self.accesses.retain(|(step, Access { variable, before }, tainted)| {
            if !restored.iter().any(|own| own.is(variable)) {
                let Some(before) = before.clone().filter(|_| is_void(*step)) else { return true };
                variable.restore(before);
                restored.push(variable.clone());
            }
            self.tainted_writes -= usize::from(*tainted && before.is_some());
            nodes.extend(*step);
            false
        });
        nodes
    }
}
