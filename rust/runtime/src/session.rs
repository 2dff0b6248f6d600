//! A graph with state, devices and plans of its own.

use std::sync::{Arc, Mutex, Weak};

use hilt_core::{Device, Recent, Result, Tensor};
use hilt_graph::{Graph, TensorId};
use smallvec::SmallVec;

use crate::feed::{Given, blame_feed};
use crate::plan::Input;
use crate::stream::Loop;
use crate::{Callable, Context, Description, Feed, Fetch, Options, Results, Stats, TensorHandle, lock};

/// The most sets of feeds and fetches whose plans a session keeps.
const CACHED_CALLABLES: usize = 128;

type Key = (SmallVec<[Fetch; 4]>, SmallVec<[Given; 8]>);

type Cache = Recent<(Box<Key>, Arc<Callable>), CACHED_CALLABLES>;

/// Runs a graph. Clones are the same session, and many threads may use it at once.
#[derive(Clone)]
pub struct Session {
    graph: Arc<Graph>,
    pub(crate) context: Arc<Context>,
    cache: Arc<Mutex<Cache>>,
    pub(crate) last_loop: Arc<Mutex<Weak<Loop>>>,
}

impl Session {
    /// A session on `graph`, which may go on growing.
    pub fn new(graph: Arc<Graph>, options: Options) -> Result<Session> {
        Ok(Session {
            context: Context::quantizing(options, graph.quantization)?,
            graph,
            cache: Arc::default(),
            last_loop: Arc::default(),
        })
    }

    /// The graph that it runs.
    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    /// Its devices, handles and resources.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The callable for these fetches and feeds. The most recently used are cached, with their plans.
    pub fn callable(&self, fetches: &[Fetch], feeds: &[TensorId]) -> Result<Arc<Callable>> {
        self.callable_given(fetches, feeds.iter().copied().map(Given::Fed))
    }

    #[inline]
    pub(crate) fn callable_given(
        &self,
        fetches: &[Fetch],
        given: impl Iterator<Item = Given>,
    ) -> Result<Arc<Callable>> {
        let key: Key = (SmallVec::from_slice(fetches), given.collect());
        let mut cache = lock(&self.cache);
        self.context.state.check_open()?;
        if let Some((_, callable)) = cache.find(|(known, _)| **known == key) {
            return Ok(callable.clone());
        }
        let callable = Arc::new(Callable::new(self, fetches, &key.1)?);
        cache.insert((key.into(), callable.clone()));
        Ok(callable)
    }

    /// A callable that runs nothing, for checking values of `feeds`. It takes no place in the cache.
    pub fn feeder(&self, feeds: &[TensorId]) -> Result<Callable> {
        self.context.state.check_open()?;
        Callable::new(self, &[], &feeds.iter().copied().map(Given::Fed).collect::<Vec<_>>())
    }

    /// The same for values that stand for computed ones, of which halves are given unrounded, as `float32`.
    pub fn unrounded_feeder(&self, feeds: &[TensorId]) -> Result<Callable> {
        let given = feeds.iter().map(|&id| Given::Computed(id, self.graph.fact(id).dtype.widened()));
        Callable::new(self, &[], &given.collect::<Vec<_>>())
    }

    /// Runs what `fetches` need, given `feeds`.
    pub fn run(&self, fetches: &[Fetch], feeds: &[(TensorId, Feed)]) -> Result<Results> {
        let callable =
            self.callable(fetches, &feeds.iter().map(|(id, _)| *id).collect::<SmallVec<[_; 8]>>())?;
        callable.start(feeds.iter().map(|(_, feed)| feed.clone()))?.finish(&self.context.cancel(None, None))
    }

    /// Keeps a value on `device`, by default the session's own. A handle may be another session's, and then the two
    /// share its tensor.
    pub fn put(&self, value: Feed, device: Option<Device>) -> Result<TensorHandle> {
        let context = &self.context;
        context.state.check_open()?;
        let device = context.device_or_own(device)?;
        let tensor = match value {
            Feed::Handle(handle) if !handle.is_of(&context.state) => {
                context.devices().transfer(handle.tensor()?, handle.about().device, device)?
            }
            value => context.resolve(value, device, false)?,
        };
        context.state.store(tensor, "put".into(), device)
    }

    /// Keeps `tensor`, to be fed for `input` later.
    pub(crate) fn hold(&self, input: &Input, tensor: Tensor) -> Result<TensorHandle> {
        self.context.state.store(tensor, self.graph.node(input.id.node).name.clone(), input.device)
    }

    /// The same for a `feed` that has not been checked.
    pub(crate) fn hold_feed(&self, input: &Input, feed: Feed) -> Result<TensorHandle> {
        self.hold(
            input,
            self.context
                .receive(feed, &self.graph, input)
                .map_err(|error| blame_feed(&self.graph, input.id, error))?,
        )
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        self.context.state.stats()
    }

    /// What is held behind handles, oldest first.
    pub fn live_handles(&self) -> Vec<Description> {
        self.context.state.live()
    }

    /// The machine's devices, and the logical ones that this session has used.
    pub fn list_devices(&self) -> Vec<Device> {
        self.context.state.devices.list()
    }

    /// Gives cached memory back to the system.
    pub fn trim(&self) {
        self.context.devices().trim();
    }

    /// Cancels every run, and frees every handle, resource and plan.
    pub fn close(&self) {
        self.context.close();
        let cache = std::mem::take(&mut *lock(&self.cache));
        cache.entries().iter().for_each(|(_, callable)| callable.plans.clear());
        self.trim();
    }
}
