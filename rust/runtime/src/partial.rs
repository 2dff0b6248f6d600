//! One run of a graph in several parts, in which no node runs twice.

use std::collections::{BTreeMap, BTreeSet};

use hilt_core::{Cancel, Result, ensure};
use hilt_graph::effect::VariableOp;
use hilt_graph::{Graph, NodeId, Op, Target, TensorId};

use crate::feed::Given;
use crate::{Feed, Fetch, Fetched, Results, Session, TensorHandle};

/// A run whose feeds arrive, and whose fetches are taken, in any number of parts. What a later part needs
/// waits behind handles, which are freed when the last fetch is taken, a part fails, or this is dropped.
pub struct PartialRun {
    session: Session,
    /// What has not been fed or fetched yet.
    feeds: BTreeSet<TensorId>,
    fetches: Vec<Target>,
    fed: BTreeMap<TensorId, TensorHandle>,
    computed: BTreeMap<TensorId, TensorHandle>,
    ran: BTreeSet<NodeId>,
}

impl PartialRun {
    /// Each of `feeds` may be fed once, and each of `fetches` taken once.
    pub fn new(session: &Session, fetches: &[Fetch], feeds: &[TensorId]) -> Result<PartialRun> {
        session.context.check_open()?;
        Ok(PartialRun {
            session: session.clone(),
            feeds: feeds.iter().copied().collect(),
            fetches: fetches.iter().map(|fetch| fetch.target()).collect(),
            fed: BTreeMap::new(),
            computed: BTreeMap::new(),
            ran: BTreeSet::new(),
        })
    }

    /// Runs what `fetches` need and has not run yet. A part that is refused changes nothing.
    pub fn run(
        &mut self,
        fetches: &[Fetch],
        feeds: Vec<(TensorId, Feed)>,
        cancel: &Cancel,
    ) -> Result<Results> {
        let (session, graph) = (self.session.clone(), self.session.graph().clone());
        session.context.check_open()?;
        ensure!(!self.fetches.is_empty(), "the partial run has ended: set up another");
        for fetch in fetches {
            let name = graph.name_of(fetch.target());
            ensure!(
                self.fetches.contains(&fetch.target()),
                "{name:?} was not set up as a fetch, or has been fetched"
            );
        }
        let ids: Vec<TensorId> = feeds.iter().map(|(id, _)| *id).collect();
        let mut fed = self.fed.clone();
        for ((id, feed), input) in feeds.into_iter().zip(&session.feeder(&ids)?.plans.request.feeds) {
            ensure!(
                self.feeds.contains(&id),
                "{:?} was not set up as a feed, or has been fed",
                graph.name(id)
            );
            fed.insert(id, session.hold_feed(input, feed)?);
        }

        let later: Vec<Target> = self
            .fetches
            .iter()
            .copied()
            .filter(|target| fetches.iter().all(|now| now.target() != *target))
            .collect();
        let (now, kept) = self.divide(&graph, fetches, &later, &fed)?;
        let all: Vec<Fetch> = fetches.iter().copied().chain(kept.iter().copied().map(Fetch::Carry)).collect();
        let computed = self.computed.iter().map(|(&id, handle)| Given::Computed(id, handle.about().dtype));
        let given = fed.keys().copied().map(Given::Fed).chain(computed);
        let callable = session.callable_given(&all, given.chain(self.ran.iter().copied().map(Given::Ran)))?;
        let values =
            fed.values().chain(self.computed.values()).map(Feed::held_by).collect::<Result<Vec<_>>>()?;
        let results = callable.start(values.into_iter()).and_then(|run| run.finish(cancel));

        // Effects may have happened, so a part that fails cannot be tried again.
        if results.is_err() || later.is_empty() {
            self.fetches.clear();
            self.fed.clear();
            self.computed.clear();
        }
        let mut results = results?;
        if !later.is_empty() {
            for (id, result) in kept.into_iter().zip(results.drain(fetches.len()..)) {
                if let Fetched::Handle(handle) = result {
                    self.computed.insert(id, handle);
                }
            }
            self.feeds.retain(|id| !fed.contains_key(id));
            (self.fetches, self.fed) = (later, fed);
            self.ran.extend(now);
        }
        Ok(results)
    }

    /// The nodes that run for `fetches`, and the tensors of theirs that the `later` ones need.
    fn divide(
        &self,
        graph: &Graph,
        fetches: &[Fetch],
        later: &[Target],
        fed: &BTreeMap<TensorId, TensorHandle>,
    ) -> Result<(BTreeSet<NodeId>, BTreeSet<TensorId>)> {
        let is_given = |target| match target {
            Target::Tensor(id) => {
                self.feeds.contains(&id) || fed.contains_key(&id) || self.computed.contains_key(&id)
            }
            Target::Node(id) => self.ran.contains(&id),
        };
        let reach = |wanted: Vec<Target>| {
            let mut unfed = None;
            let nodes = graph.ancestors(wanted, |target| {
                let lacking = matches!(target, Target::Tensor(id) if self.feeds.contains(&id) && !fed.contains_key(&id));
                unfed = unfed.or(lacking.then_some(target));
                is_given(target)
            });
            (nodes, unfed)
        };
        let (mut now, unfed) = reach(fetches.iter().map(|fetch| fetch.target()).collect());
        // A feed that stands for a variable is needed by every use of that variable.
        let overrides = |id: &&TensorId| {
            let node = graph.node(id.node);
            node.op.is(VariableOp::Value)
                && node.inputs.iter().flatten().any(|handle| now.contains(&handle.node))
        };
        let awaited = self.feeds.iter().filter(|id| !fed.contains_key(id)).find(overrides);
        let unfed = unfed.or(awaited.copied().map(Target::Tensor));
        ensure!(
            unfed.is_none(),
            "these fetches need {:?}, which has not been fed",
            unfed.map(|id| graph.name_of(id)).unwrap_or_default()
        );
        for &id in &now {
            let node = graph.node(id);
            let repeats = self.ran.contains(&id) && node.op.is_stateful();
            ensure!(
                !repeats,
                Unimplemented,
                "{:?} is in a branch, and two parts of the run need it",
                node.name
            );
        }

        // What a gradient takes out of a branch must be taken while that branch runs.
        let choice = |&id: &NodeId| if let Op::If(cond, _) = graph.node(id).op { Some(cond) } else { None };
        let choices: Vec<_> = now.iter().filter_map(choice).collect();
        for id in reach(later.to_vec()).0 {
            if choice(&id).is_some_and(|cond| choices.contains(&cond))
                && let (nodes, None) = reach(vec![Target::Node(id)])
            {
                now.extend(nodes);
            }
        }

        let mut kept = BTreeSet::new();
        graph.ancestors(later.iter().copied(), |target| {
            let node = graph.node(target.node());
            // A constant is better folded again, and what is in a branch may not exist.
            let holdable = node.branch.is_none() && (node.op.is_stateful() || !node.inputs.is_empty());
            match target {
                _ if is_given(target) => true,
                Target::Tensor(id) if holdable && now.contains(&id.node) => {
                    kept.insert(id);
                    true
                }
                _ => matches!(target, Target::Node(id) if now.contains(&id)),
            }
        });
        Ok((now, kept))
    }
}
