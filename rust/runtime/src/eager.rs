//! Running ops and functions at once. An op is a function of one node, so both are planned like any graph.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use hilt_core::{Cancel, DType, Device, Fact, Result, Tensor, Tensors, ensure};
use hilt_graph::{Function, Graph, NewNode, NodeId, Op, TensorId};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::execute::{Executor, Journaling, Warm};
use crate::plan::{Memo, PlanCache, Region, Request};
use crate::{Context, Feed, Journal, lock, resource};

/// A tensor of eager code: dense, and never borrowed. It outlives its context's `close`.
#[derive(Clone)]
pub struct Value {
    tensor: Tensor,
    device: Device,
    context: Arc<Context>,
}

impl Value {
    /// What `feed` stands for, on `device`; without one, on the GPU that holds it or else the context's own
    /// device. With `as_resource`, a handle stands for itself.
    pub fn new(
        context: &Arc<Context>,
        feed: Feed,
        device: Option<Device>,
        as_resource: bool,
    ) -> Result<Value> {
        context.check_open()?;
        let held_on = match &feed {
            Feed::Host(tensor) => tensor.gpu(),
            Feed::Eager(value) => value.gpu(),
            Feed::Handle(handle) => Some(handle.about().device).filter(|device| device.is_gpu()),
            Feed::Resource(_) => None,
        };
        let device = context.device_or_own(device.or(held_on))?;
        Ok(Value::on(context, context.resolve(feed, device, as_resource)?.into_owned()?, device))
    }

    /// Strings and handles stay on the host.
    #[inline]
    fn on(context: &Arc<Context>, tensor: Tensor, device: Device) -> Value {
        Value {
            device: if tensor.dtype().is_object() { Device::CPU } else { device },
            tensor,
            context: context.clone(),
        }
    }

    /// The tensor, where it is.
    #[inline]
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The tensor, on the host.
    pub fn download(&self, cancel: &Cancel) -> Result<Tensor> {
        self.context.devices().download(self.tensor.clone(), cancel)
    }

    /// The tensor, where the host can read it. Unlike a download, it counts only if it is copied.
    pub fn to_host(&self) -> Result<Tensor> {
        self.context.devices().to_host(&self.tensor, &Cancel::default())
    }

    /// The GPU that holds it, or that holds the variable or queue that it is the handle of.
    #[inline]
    pub fn gpu(&self) -> Option<Device> {
        let is_handle = self.tensor.dtype() == DType::Resource;
        (if is_handle { resource::device(&self.tensor) } else { Some(self.device) })
            .filter(|device| device.is_gpu())
    }

    #[inline]
    pub(crate) fn moved_to(&self, context: &Context, device: Device) -> Result<Tensor> {
        if self.tensor.dtype().is_object() {
            Ok(self.tensor.clone())
        } else if std::ptr::eq(&*self.context, context) || self.device.is_gpu() {
            context.devices().transfer(self.tensor.clone(), self.device, device)
        } else {
            context.devices().upload(self.download(&Cancel::default())?, device)
        }
    }
}

/// A function's plans for one context and device.
struct Placed {
    context: Weak<Context>,
    plans: PlanCache,
    /// Where each result is.
    devices: Vec<Device>,
}

/// The functions that have plans for one context. They may outlive it, and those hold its variables.
#[derive(Default)]
pub(crate) struct Callers(Mutex<Vec<Weak<Placed>>>);

impl Callers {
    fn add(&self, placed: &Arc<Placed>) {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|weak| weak.strong_count() > 0);
        }
        all.push(Arc::downgrade(placed));
    }

    pub fn free_plans(&self) {
        let all = std::mem::take(&mut *lock(&self.0));
        all.iter().filter_map(Weak::upgrade).for_each(|placed| placed.plans.clear());
    }
}

/// A function, with its plans for each context that has called it.
pub struct Compiled {
    function: Function,
    region: Region,
    placed: Mutex<Vec<Arc<Placed>>>,
}

/// A call whose arguments have been checked.
pub struct Invocation<'a> {
    context: &'a Arc<Context>,
    placed: Arc<Placed>,
    feeds: Tensors,
    warm: Option<Warm>,
}

fn constant_bytes(function: &Function) -> usize {
    let Function { graph, params, results, .. } = function;
    let mut in_loops = 0;
    let (mut folded, mut held) = (FxHashSet::default(), FxHashSet::from_iter(results.iter().copied()));
    let params: FxHashSet<_> = params.iter().map(|id| id.node).collect();
    for id in (0..graph.node_count() as u32).map(NodeId).filter(|id| !params.contains(id)) {
        let node = graph.node(id);
        if let Op::Loop(repeated) = &node.op {
            in_loops = repeated.functions().map(constant_bytes).fold(in_loops, usize::saturating_add);
        }
        let is_known = |id: &TensorId| {
            folded.contains(&id.node) || graph.fact(*id).value.is_some() && !params.contains(&id.node)
        };
        let folds = matches!(node.op, Op::Rule(_)) && node.inputs.iter().flatten().all(is_known);
        if !folds {
            held.extend(node.inputs.iter().flatten());
        } else if folded.insert(id) && node.inputs.is_empty() {
            held.extend((0..node.outputs.len()).map(|index| id.output(index)));
        }
    }
    let bytes = |fact: Fact| fact.count().unwrap_or(0).saturating_mul(fact.dtype.size());
    let constants = held.into_iter().filter(|id| folded.contains(&id.node));
    constants.map(|id| bytes(graph.fact(id))).fold(in_loops, usize::saturating_add)
}

impl Compiled {
    /// Nothing is planned until it is called.
    pub fn new(function: Function) -> Compiled {
        Compiled { function, region: Region::Whole, placed: Mutex::default() }
    }

    /// What it runs.
    pub fn function(&self) -> &Function {
        &self.function
    }

    /// About how much memory its constants take, as written and once a plan has folded them.
    pub fn constant_bytes(&self) -> usize {
        constant_bytes(&self.function)
    }

    #[inline]
    fn place(&self, context: &Arc<Context>, device: Device) -> Result<Arc<Placed>> {
        let mut all = lock(&self.placed);
        let suits = |placed: &&Arc<Placed>| {
            placed.context.as_ptr() == Arc::as_ptr(context) && placed.plans.request.device == device
        };
        if let Some(placed) = all.iter().find(suits) {
            return Ok(placed.clone());
        }
        all.retain(|placed| {
            placed.context.upgrade().is_some_and(|context| !context.state.closed.load(Relaxed))
        });
        let Function { graph, results, .. } = &self.function;
        let devices =
            results.iter().map(|id| context.device_or_own(graph.node(id.node).device.or(Some(device))));
        let placed = Arc::new(Placed {
            context: Arc::downgrade(context),
            plans: PlanCache::new(Request { region: self.region, ..Request::of(&self.function, device) }),
            devices: devices.collect::<Result<_>>()?,
        });
        context.callers.add(&placed);
        all.push(placed.clone());
        Ok(placed)
    }

    /// Checks one argument for each parameter. Nodes run on `device` unless they name another. Without one
    /// they run on the first GPU that holds an argument, or else on the context's own device.
    #[inline]
    pub fn start<'a>(
        &self,
        context: &'a Arc<Context>,
        device: Option<Device>,
        args: &[&Value],
    ) -> Result<Invocation<'a>> {
        context.check_open()?;
        let device = context.device_or_own(device.or_else(|| args.iter().find_map(|arg| arg.gpu())))?;
        let placed = self.place(context, device)?;
        let inputs = &placed.plans.request.feeds;
        ensure!(args.len() == inputs.len(), "expected {} arguments, but got {}", inputs.len(), args.len());
        let mut feeds = Tensors::new();
        for (arg, input) in args.iter().zip(inputs) {
            input
                .fact
                .check(&arg.tensor)
                .map_err(|error| error.about(self.function.graph.name(input.id).escape_debug()))?;
            feeds.push(arg.moved_to(context, device)?);
        }
        Ok(Invocation { context, warm: Warm::find(&placed.plans, &feeds), placed, feeds })
    }
}

impl Invocation<'_> {
    /// See [`Run::is_quick`](crate::Run::is_quick).
    #[inline]
    pub fn is_quick(&self) -> bool {
        self.warm.as_ref().is_some_and(|warm| warm.is_quick(&self.feeds))
    }

    /// Does the work.
    #[inline]
    pub fn finish(self, cancel: &Cancel) -> Result<SmallVec<[Value; 1]>> {
        self.run(cancel, Journaling::Off)
    }

    /// Does the work, and keeps what its gradient will need.
    pub fn record(self, cancel: &Cancel) -> Result<(SmallVec<[Value; 1]>, Journal)> {
        let journal = RefCell::default();
        Ok((self.run(cancel, Journaling::Write(&journal))?, journal.take()))
    }

    /// Does the work of a function that [replays](Function::replays) the call that gave `journal`.
    pub fn replay(self, cancel: &Cancel, journal: &Journal) -> Result<SmallVec<[Value; 1]>> {
        self.run(cancel, Journaling::Read(journal))
    }

    #[inline]
    fn run(self, cancel: &Cancel, journal: Journaling) -> Result<SmallVec<[Value; 1]>> {
        let results = Executor::with(self.context, cancel, |executor| {
            executor.run_once(&self.placed.plans, &self.feeds, self.warm, journal)
        })?;
        let mut values = SmallVec::new();
        for (tensor, &device) in results.into_iter().zip(&self.placed.devices) {
            values.push(Value::on(self.context, self.context.devices().to_device(tensor, device)?, device));
        }
        Ok(values)
    }
}

/// One op with its attributes, ready to run on any operands.
pub struct Operator {
    /// The name that errors give it.
    pub op_type: Box<str>,
    /// What it does.
    pub op: Op,
    by_operands: Memo<Arc<Compiled>, 64>,
}

/// What a plan for an operand rests on. A list that may be of sizes has a fixed length, so that ranks follow
/// from it.
#[inline]
fn fixed_shape(operand: &Tensor) -> Option<&[usize]> {
    let short = matches!(*operand.shape(), [] | [..=8] | [..=8, 2]);
    (short && operand.dtype().is_int()).then(|| operand.shape())
}

impl Operator {
    /// Nothing is planned until it is called.
    pub fn new(op_type: &str, op: Op) -> Operator {
        Operator { op_type: op_type.into(), op, by_operands: Memo::new(Vec::new()) }
    }

    /// As [`Compiled::start`].
    #[inline]
    pub fn start<'a>(
        &self,
        context: &'a Arc<Context>,
        device: Option<Device>,
        args: &[&Value],
    ) -> Result<Invocation<'a>> {
        let word = |arg: &&Value| {
            let sizes = fixed_shape(&arg.tensor)
                .map_or(0, |shape| shape.iter().fold(1, |word, &size| word << 8 | size));
            (sizes << 8 | arg.tensor.dtype() as usize) as u64
        };
        let key = args.iter().map(word).collect();
        let compiled = match self.by_operands.get(&key) {
            Some(compiled) => compiled,
            None => self.by_operands.insert(key, Arc::new(self.compile(args)?)),
        };
        compiled.start(context, device, args)
    }

    fn compile(&self, args: &[&Value]) -> Result<Compiled> {
        let graph = Graph::default();
        let param = |arg: &&Value| {
            let tensor = &arg.tensor;
            let fact = fixed_shape(tensor)
                .map_or(Fact::new(tensor.dtype(), None), |shape| Fact::shaped(tensor.dtype(), shape));
            Ok(graph.add(NewNode::placeholder(fact))?.output(0))
        };
        let params = args.iter().map(param).collect::<Result<Vec<_>>>()?;
        let node = graph.add(NewNode::new(&self.op_type, self.op.clone(), &params))?;
        let results = (0..graph.node(node).outputs.len()).map(|index| node.output(index)).collect();
        let function = Function::new(Arc::new(graph), params, results, vec![node], false);
        Ok(Compiled { region: Region::Node(node), ..Compiled::new(function) })
    }
}
