//! One set of feeds and fetches: checking what goes in, and handing over what comes out.

use std::sync::{Arc, OnceLock};

use hilt_core::{Cancel, Device, Error, Fact, List, Maps, Result, Tensor, Tensors, ensure, error};
use hilt_graph::effect::VariableOp;
use hilt_graph::trace::is_small;
use hilt_graph::{NodeId, Op, Target, TensorId};
use smallvec::SmallVec;

use crate::execute::{Executor, Journaling, Warm};
use crate::feed::{Given, blame_feed};
use crate::plan::{Input, PlanCache, Request};
use crate::{Conduct, Context, Feed, Session, TensorHandle};

/// What a run is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fetch {
    /// A tensor, on the host.
    Value(TensorId),
    /// A tensor, left where it is. One that is a handle already is returned as that.
    Keep(TensorId),
    /// A tensor behind a new handle, whatever it holds.
    Hold(TensorId),
    /// The same for a tensor that adds to this feed along this axis. Both are held with that axis first, so
    /// that the CPU can append in place.
    Grow(TensorId, TensorId, usize),
    /// The same, with a half left unrounded for a later part of the run. These come after all other tensors.
    Carry(TensorId),
    /// A node, for its effect.
    Run(NodeId),
}

impl Fetch {
    /// The tensor or the node.
    pub fn target(self) -> Target {
        match self {
            Fetch::Value(id) | Fetch::Keep(id) | Fetch::Hold(id) => Target::Tensor(id),
            Fetch::Grow(id, ..) | Fetch::Carry(id) => Target::Tensor(id),
            Fetch::Run(id) => Target::Node(id),
        }
    }
}

/// The answer to a [`Fetch`].
pub enum Fetched {
    /// A dense tensor. It may share its buffer with a feed, a constant or another result.
    Value(Tensor),
    /// A kept tensor, or a handle that the graph made.
    Handle(TensorHandle),
    /// The items of a [`List`].
    List(Vec<Fetched>),
    /// A map, or a sequence of them.
    Maps(Maps),
    /// A node has run.
    Nothing,
}

/// One answer for each fetch.
pub type Results = SmallVec<[Fetched; 4]>;

/// Where a fetch goes.
enum Destination {
    Host,
    Handle {
        op: Arc<str>,
        device: Device,
        always: bool,
    },
    /// A handle that reads the variable whose own handle is fetched.
    Reader {
        op: Arc<str>,
    },
    Nowhere,
}

/// A session's graph with its feeds and fetches chosen. Many threads may run it at once.
pub struct Callable {
    pub(crate) context: Arc<Context>,
    pub(crate) plans: PlanCache,
    destinations: Vec<Destination>,
    conduct: OnceLock<Conduct>,
}

/// A run whose feeds have been checked.
pub struct Run<'a> {
    pub(crate) callable: &'a Callable,
    pub(crate) feeds: Tensors,
    warm: Option<Warm>,
}

impl Callable {
    pub(crate) fn new(session: &Session, fetches: &[Fetch], given: &[Given]) -> Result<Callable> {
        let (context, graph) = (&session.context, session.graph());
        let mut request = Request { folds_saved: true, ..Request::new(graph.clone(), context.device) };
        let mut fed = rustc_hash::FxHashSet::default();
        for &entry in given {
            let (id, computed) = match entry {
                Given::Fed(id) => (id, None),
                Given::Computed(id, dtype) => (id, Some(dtype)),
                Given::Ran(id) => {
                    request.done.insert(id);
                    continue;
                }
            };
            let by_user = computed.is_none();
            ensure!(fed.insert(id), "{:?} is fed twice", graph.name(id));
            let (node, mut fact) = (graph.node(id.node), graph.fact(id));
            if let (Op::Missing(what), "Placeholder") = (&node.op, &*node.op_type) {
                return Err(blame_feed(graph, id, error!(Unimplemented, "{what}")));
            }
            request.reshaped |=
                by_user && (fact.value.is_some() || fact.elements.is_some()) && is_small(&fact);
            fact.dims.take_if(|_| !by_user && request.reshaped);
            fact.dtype = computed.unwrap_or(fact.dtype);
            let (device, overrides) =
                (context.device_or_own(node.device)?, by_user && node.op.is(VariableOp::Value));
            request.feeds.push(Input { id, fact: fact.without_value(), device, overrides });
        }
        let mut destinations = Vec::new();
        for &fetch in fetches {
            let id = match fetch.target() {
                Target::Tensor(id) => id,
                Target::Node(id) => {
                    request.targets.push(id);
                    destinations.push(Destination::Nowhere);
                    continue;
                }
            };
            let node = graph.node(id.node);
            let (op, always) = (node.name.clone(), !matches!(fetch, Fetch::Value(_) | Fetch::Keep(_)));
            if let Fetch::Grow(_, from, axis) = fetch {
                let feed = request.feeds.iter().position(|input| input.id == from);
                let feed =
                    feed.ok_or_else(|| error!(InvalidArgument, "{:?} is not fed", graph.name(from)))?;
                request.feeds[feed].fact.dims.iter_mut().for_each(|dims| dims[..=axis].rotate_right(1));
                request.moved[0].push((feed, axis));
                request.moved[1].push((request.fetches.len(), axis));
            }
            let (id, destination) = match (fetch, &node.inputs[..]) {
                (Fetch::Value(_), _) => (id, Destination::Host),
                (Fetch::Keep(_), &[Some(variable)])
                    if node.op.is(VariableOp::Reference) && !fed.contains(&id) =>
                {
                    request.targets.push(id.node);
                    (variable, Destination::Reader { op })
                }
                _ => (id, Destination::Handle { op, device: context.device_or_own(node.device)?, always }),
            };
            request.fetches.push(id);
            destinations.push(destination);
        }
        let carried = fetches.iter().filter(|fetch| matches!(fetch, Fetch::Carry(_))).count();
        request.unrounded = request.fetches.len() - carried..request.fetches.len();
        Ok(Callable {
            context: context.clone(),
            plans: PlanCache::new(request),
            destinations,
            conduct: OnceLock::new(),
        })
    }

    /// What each feed must be.
    pub fn feeds(&self) -> impl ExactSizeIterator<Item = (TensorId, &Fact)> {
        self.plans.request.feeds.iter().map(|input| (input.id, &input.fact))
    }

    /// What its runs may do.
    #[inline]
    pub fn conduct(&self) -> Conduct {
        *self.conduct.get_or_init(|| Conduct::of(&self.plans.request))
    }

    /// Plans and packs now, as far as the declared ranks of its feeds allow, so that the first run need not. If it
    /// could, it returns for each tensor that is fetched the names that the feeds give its axes.
    pub fn prepare(&self, cancel: &Cancel) -> Result<Vec<Vec<Option<String>>>> {
        self.context.state.check_open()?;
        self.plans.plan_ahead(&self.context, cancel).map(|()| self.plans.axis_names())
    }

    /// Whether it takes node `id` as having run.
    pub(crate) fn has_run(&self, id: NodeId) -> bool {
        self.plans.request.done.contains(&id)
    }

    /// Says in `error` which tensor was being fed.
    #[cold]
    pub fn blame_feed(&self, index: usize, error: Error) -> Error {
        let request = &self.plans.request;
        blame_feed(&request.graph, request.feeds[index].id, error)
    }

    /// Checks one value for each feed, in order.
    #[inline]
    pub fn start(&self, feeds: impl Iterator<Item = Feed>) -> Result<Run<'_>> {
        let feeds = self.check_feeds(feeds)?;
        Ok(Run { callable: self, warm: Warm::find(&self.plans, &feeds), feeds })
    }

    #[inline]
    pub(crate) fn check_feeds(&self, mut feeds: impl Iterator<Item = Feed>) -> Result<Tensors> {
        let Request { feeds: inputs, graph, .. } = &self.plans.request;
        self.context.state.check_open()?;
        let mut tensors = Tensors::with_capacity(inputs.len());
        for (index, (input, feed)) in inputs.iter().zip(feeds.by_ref()).enumerate() {
            tensors.push(
                self.context.receive(feed, graph, input).map_err(|error| self.blame_feed(index, error))?,
            );
        }
        let given = tensors.len() + feeds.count();
        ensure!(given == inputs.len(), "expected {} feeds, but got {given}", inputs.len());
        Ok(tensors)
    }

    /// Answers each fetch from `tensors`, which has no entry for those that are nodes.
    pub(crate) fn deliver(&self, tensors: Tensors, cancel: &Cancel) -> Result<Results> {
        let (state, mut tensors, mut results) = (&self.context.state, tensors.into_iter(), Results::new());
        for destination in &self.destinations {
            let tensor = if let Destination::Nowhere = destination { None } else { tensors.next() };
            results.push(match (tensor, destination) {
                (None, _) => Fetched::Nothing,
                (Some(variable), Destination::Reader { op }) => Fetched::Handle(
                    state.store_variable(&self.context.resources.find(&variable)?, op.clone())?,
                ),
                (Some(tensor), Destination::Handle { op, device, always })
                    if *always || handle_in(&tensor).is_none() =>
                {
                    Fetched::Handle(state.store(tensor, op.clone(), *device)?)
                }
                (Some(tensor), _) => self.context.hand_over(tensor, cancel)?,
            });
        }
        Ok(results)
    }
}

#[inline]
fn handle_in(tensor: &Tensor) -> Option<TensorHandle> {
    let scalar = tensor.dtype().is_object() && tensor.shape().is_empty();
    scalar.then(|| tensor.objects().next().and_then(TensorHandle::from_element)).flatten()
}

impl Run<'_> {
    /// Whether it is known to take only microseconds, so that a caller need give up a lock only to
    /// [park](Cancel::parking).
    pub fn is_quick(&self) -> bool {
        self.warm.as_ref().is_some_and(|warm| warm.is_quick(&self.feeds))
    }

    /// Does the work. If it fails, no handle that it made is kept.
    #[inline]
    pub fn finish(self, cancel: &Cancel) -> Result<Results> {
        Executor::with(&self.callable.context, cancel, |executor| {
            let tensors = executor.run_once(&self.callable.plans, &self.feeds, self.warm, Journaling::Off)?;
            self.callable.deliver(tensors, cancel)
        })
    }
}

impl Context {
    /// `tensor` on the host, or the handle that it holds.
    #[inline]
    pub(crate) fn hand_over(&self, tensor: Tensor, cancel: &Cancel) -> Result<Fetched> {
        if let Some(list) = List::within(&tensor) {
            let items = list.to_vec().into_iter().map(|item| self.hand_over(item, cancel));
            return items.collect::<Result<_>>().map(Fetched::List);
        } else if let Some(maps) = Maps::within(&tensor) {
            return Ok(Fetched::Maps(maps.clone()));
        }
        Ok(match handle_in(&tensor) {
            Some(handle) => Fetched::Handle(handle),
            None => Fetched::Value(self.devices().download(tensor, cancel)?),
        })
    }
}
