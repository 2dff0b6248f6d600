//! One set of feeds and fetches: checking what goes in, and handing over what comes out.

use std::sync::Arc;

use hilt_core::{DType, Device, Element, Error, Fact, Result, Tensor, Tensors, Watch, ensure, error};
use hilt_graph::trace::is_small;
use hilt_graph::{NodeId, Op, TensorId};
use hilt_handle::{HandleName, ResourceHandle};
use smallvec::SmallVec;

use crate::TensorHandle;
use crate::execute::{Executor, Warm};
use crate::plan::{Input, Request, Signature};
use crate::session::Context;

/// The cost of a run of a few microseconds.
const QUICK: usize = 1 << 15;

/// A value for a tensor. A handle stands for its tensor, unless the target is itself a `resource`.
#[derive(Clone)]
pub enum Feed {
    /// A tensor on the host, of exactly the right dtype.
    Host(Tensor),
    /// A tensor that the session holds.
    Handle(TensorHandle),
    /// The name of one.
    Resource(Box<ResourceHandle>),
}

/// What a run is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fetch {
    /// A tensor, on the host.
    Value(TensorId),
    /// A tensor, left where it is. One that is a handle already is returned as that.
    Keep(TensorId),
    /// A tensor behind a new handle, whatever it holds.
    Hold(TensorId),
    /// A node, for its effect.
    Run(NodeId),
}

/// The answer to a [`Fetch`].
pub enum Fetched {
    /// A dense tensor. It may share its buffer with a feed, a constant or another result.
    Value(Tensor),
    /// A kept tensor, or a handle that the graph made.
    Handle(TensorHandle),
    /// A node has run.
    Nothing,
}

/// One answer for each fetch.
pub type Results = SmallVec<[Fetched; 4]>;

/// Where a fetch goes.
enum Destination {
    Host,
    Handle { op: Arc<str>, device: Device, always: bool },
    Nowhere,
}

/// A session's graph with its feeds and fetches chosen. Many threads may run it at once.
pub struct Callable {
    context: Arc<Context>,
    pub(crate) signature: Signature,
    destinations: Vec<Destination>,
}

/// A run whose feeds have been checked.
pub struct Run<'a> {
    callable: &'a Callable,
    feeds: Tensors,
    warm: Option<Warm>,
}

impl Callable {
    pub(crate) fn new(context: &Arc<Context>, fetches: &[Fetch], feeds: &[TensorId]) -> Result<Callable> {
        let graph = &context.graph;
        let mut request = Request::default();
        let mut fed = rustc_hash::FxHashSet::default();
        for &id in feeds {
            ensure!(fed.insert(id), "{:?} is fed twice", graph.name(id));
            let (node, fact) = (graph.node(id.node), graph.fact(id));
            if let (Op::Missing(what), "Placeholder") = (&node.op, &*node.op_type) {
                return Err(context.blame_feed(id, error!(Unimplemented, "{what}")));
            }
            request.reshaped |= (fact.value.is_some() || fact.partial.is_some()) && is_small(&fact);
            request.feeds.push(Input { id, fact: fact.without_value(), device: context.device_of(&node)? });
        }
        let mut destinations = Vec::new();
        for &fetch in fetches {
            destinations.push(match fetch {
                Fetch::Value(_) => Destination::Host,
                Fetch::Keep(id) | Fetch::Hold(id) => {
                    let node = graph.node(id.node);
                    Destination::Handle {
                        op: node.name.clone(),
                        device: context.device_of(&node)?,
                        always: fetch == Fetch::Hold(id),
                    }
                }
                Fetch::Run(_) => Destination::Nowhere,
            });
            match fetch {
                Fetch::Value(id) | Fetch::Keep(id) | Fetch::Hold(id) => request.fetches.push(id),
                Fetch::Run(id) => request.targets.push(id),
            }
        }
        Ok(Callable { context: context.clone(), signature: Signature::new(request), destinations })
    }

    /// What each feed must be.
    pub fn feeds(&self) -> impl ExactSizeIterator<Item = (TensorId, &Fact)> {
        self.signature.request.feeds.iter().map(|input| (input.id, &input.fact))
    }

    /// Says in `error` which tensor was being fed.
    #[cold]
    pub fn blame_feed(&self, index: usize, error: Error) -> Error {
        self.context.blame_feed(self.signature.request.feeds[index].id, error)
    }

    /// Checks one value for each feed, in order.
    #[inline]
    pub fn start(&self, feeds: impl ExactSizeIterator<Item = Feed>) -> Result<Run<'_>> {
        let inputs = &self.signature.request.feeds;
        self.context.state.check_open()?;
        ensure!(feeds.len() == inputs.len(), "expected {} feeds, but got {}", inputs.len(), feeds.len());
        let mut tensors = Tensors::new();
        for (feed, input) in feeds.zip(inputs) {
            tensors.push(self.context.receive(feed, input)?);
        }
        Ok(Run { callable: self, warm: Warm::find(&self.signature, &tensors), feeds: tensors })
    }

    /// Answers each fetch from `tensors`, which has no entry for those that are nodes.
    pub(crate) fn deliver(&self, tensors: Tensors) -> Result<Results> {
        let (state, mut tensors, mut results) = (&self.context.state, tensors.into_iter(), Results::new());
        for destination in &self.destinations {
            let tensor = if let Destination::Nowhere = destination { None } else { tensors.next() };
            results.push(match (tensor, destination) {
                (None, _) => Fetched::Nothing,
                (Some(tensor), Destination::Handle { op, device, always })
                    if *always || handle_in(&tensor).is_none() =>
                {
                    Fetched::Handle(state.store(tensor, op.clone(), *device)?)
                }
                (Some(tensor), _) => match handle_in(&tensor) {
                    Some(handle) => Fetched::Handle(handle),
                    None => {
                        state.download(&tensor);
                        Fetched::Value(tensor)
                    }
                },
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
    /// Whether it is known to take only microseconds, so that a caller need not give up a lock for it.
    pub fn is_quick(&self) -> bool {
        self.warm.as_ref().and_then(Warm::cost).is_some_and(|cost| cost <= QUICK)
    }

    /// Does the work. If it fails, no handle that it made is kept.
    #[inline]
    pub fn finish(self, watch: &Watch) -> Result<Results> {
        let mut executor = Executor::new(&self.callable.context, watch);
        let tensors = executor.run(&self.callable.signature, &self.feeds, self.warm)?;
        executor.store.commit()?;
        self.callable.deliver(tensors)
    }
}

impl Context {
    #[cold]
    pub(crate) fn blame_feed(&self, id: TensorId, error: Error) -> Error {
        if error.kind() == hilt_core::ErrorKind::Closed {
            return error;
        }
        let error = error.about(format_args!("cannot feed {:?}", self.graph.name(id)));
        match &self.graph.node(id.node).source {
            Some(source) => error.note(format_args!("made at {source}")),
            None => error,
        }
    }

    /// The dense tensor on `device` that `feed` stands for. With `as_resource`, a handle stands for itself.
    #[inline]
    pub(crate) fn resolve(&self, feed: Feed, device: Device, as_resource: bool) -> Result<Tensor> {
        let state = &self.state;
        let handle = match feed {
            Feed::Host(tensor) => {
                state.upload(&tensor);
                return self.cpu.dense(tensor);
            }
            Feed::Handle(handle) if as_resource => {
                return state.read(&handle).and_then(|_| handle.to_scalar(DType::Resource));
            }
            Feed::Resource(resource) if as_resource => {
                return Tensor::from_objects(
                    DType::Resource,
                    &[],
                    vec![Arc::<ResourceHandle>::from(resource) as Element],
                );
            }
            Feed::Handle(handle) => handle,
            Feed::Resource(resource) => state.find(&HandleName::from_resource(&resource)?)?,
        };
        Ok(state.transfer(state.read(&handle)?, handle.about().device, device))
    }

    #[inline]
    pub(crate) fn receive(&self, feed: Feed, input: &Input) -> Result<Tensor> {
        let tensor = self.resolve(feed, input.device, input.fact.dtype == DType::Resource);
        tensor
            .and_then(|tensor| input.check(&tensor).and(Ok(tensor)))
            .map_err(|error| self.blame_feed(input.id, error))
    }
}

impl Input {
    #[inline]
    pub(crate) fn check(&self, tensor: &Tensor) -> Result<()> {
        ensure!(tensor.dtype() == self.fact.dtype, InvalidType, "expected {}, but got {tensor:?}", self.fact);
        ensure!(self.fact.admits(tensor.shape()), "expected {}, but got {tensor:?}", self.fact);
        Ok(())
    }
}
