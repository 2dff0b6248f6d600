//! A graph with state, devices and plans of its own.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hilt_core::{Backend, Device, Result, Watch, ensure};
use hilt_cpu::{Cpu, Level};
use hilt_graph::{Graph, Node, TensorId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::state::State;
use crate::{Callable, Description, Feed, Fetch, Results, Stats, TensorHandle, lock};

/// The most sets of feeds and fetches whose plans a session keeps.
const CACHED_CALLABLES: usize = 128;

/// How a [`Session`] runs.
pub struct Options {
    /// Where nodes run unless they name a device.
    pub device: Device,
    /// The most threads that one run uses; by default, one for each core.
    pub threads: Option<usize>,
    /// The CPU's instruction set.
    pub level: Level,
}

impl Default for Options {
    fn default() -> Self {
        Options { device: Device::CPU, threads: None, level: Level::best() }
    }
}

/// What planning and running need of a session.
pub(crate) struct Context {
    pub graph: Arc<Graph>,
    pub state: Arc<State>,
    pub cpu: Cpu,
    pub device: Device,
}

impl Context {
    pub fn device_of(&self, node: &Node) -> Result<Device> {
        node.device.map_or(Ok(self.device), |device| self.state.devices.open(device))
    }
}

impl Drop for Context {
    /// Handles go on working after their session is dropped; only `close` ends them.
    fn drop(&mut self) {
        self.state.unpin_all();
        self.cpu.close();
    }
}

/// The fetches, then the feeds as fetches, and where the feeds start.
type Key = (SmallVec<[Fetch; 8]>, usize);

#[derive(Default)]
struct Cache {
    callables: FxHashMap<Key, (Arc<Callable>, u64)>,
    clock: u64,
}

/// Runs a graph. Clones are the same session, and many threads may use it at once.
#[derive(Clone)]
pub struct Session {
    pub(crate) context: Arc<Context>,
    cache: Arc<Mutex<Cache>>,
}

impl Session {
    /// A session on `graph`, which may go on growing.
    pub fn new(graph: Arc<Graph>, options: Options) -> Result<Session> {
        ensure!(options.threads != Some(0), "threads must be at least 1");
        let state = Arc::new(State::new());
        let device = state.devices.open(options.device)?;
        let context = Context { graph, state, cpu: Cpu::new(options.level, options.threads), device };
        Ok(Session { context: Arc::new(context), cache: Arc::default() })
    }

    /// The graph that it runs.
    pub fn graph(&self) -> &Arc<Graph> {
        &self.context.graph
    }

    /// The callable for these fetches and feeds. The most recently used are cached, with their plans.
    pub fn callable(&self, fetches: &[Fetch], feeds: &[TensorId]) -> Result<Arc<Callable>> {
        let mut key: Key = (SmallVec::from_slice(fetches), fetches.len());
        key.0.extend(feeds.iter().copied().map(Fetch::Value));
        let Cache { callables, clock } = &mut *lock(&self.cache);
        self.context.state.check_open()?;
        *clock += 1;
        if let Some((callable, used)) = callables.get_mut(&key) {
            *used = *clock;
            return Ok(callable.clone());
        }
        let callable = Arc::new(Callable::new(&self.context, fetches, feeds)?);
        if callables.len() >= CACHED_CALLABLES {
            let oldest = callables.values().map(|(_, used)| *used).min();
            callables.retain(|_, (_, used)| Some(*used) != oldest);
        }
        callables.insert(key, (callable.clone(), *clock));
        Ok(callable)
    }

    /// Stops a run when the session is closed, `timeout` has passed, or `poll` fails.
    pub fn watch<'a>(
        &'a self,
        timeout: Option<Duration>,
        poll: Option<&'a (dyn Fn() -> Result<()> + Sync)>,
    ) -> Watch<'a> {
        Watch::new(&self.context.state.closed, timeout, poll)
    }

    /// Runs what `fetches` need, given `feeds`.
    pub fn run(&self, fetches: &[Fetch], feeds: &[(TensorId, Feed)]) -> Result<Results> {
        let callable =
            self.callable(fetches, &feeds.iter().map(|(id, _)| *id).collect::<SmallVec<[_; 8]>>())?;
        callable.start(feeds.iter().map(|(_, feed)| feed.clone()))?.finish(&self.watch(None, None))
    }

    /// Keeps a value on `device`, by default the session's own.
    pub fn put(&self, value: Feed, device: Option<Device>) -> Result<TensorHandle> {
        let context = &self.context;
        context.state.check_open()?;
        let device = context.state.devices.open(device.unwrap_or(context.device))?;
        context.state.store(context.resolve(value, device, false)?, "put".into(), device)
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
        self.context.cpu.trim();
    }

    /// Cancels every run, and frees every handle and plan.
    pub fn close(&self) {
        self.context.cpu.close();
        self.context.state.close();
        let cache = std::mem::take(&mut *lock(&self.cache));
        cache.callables.values().for_each(|(callable, _)| callable.signature.clear());
    }
}
