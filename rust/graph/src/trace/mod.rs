//! A straight line of primitives, recorded with what is known of each result. Constants are folded as they
//! are met, and nothing is recorded twice.

mod deferred;
mod elements;
mod halves;
mod outline;
mod symbols;
mod tape;
mod val;

use std::cell::RefCell;
use std::sync::Arc;

use hilt_core::prim::{Elementwise, Program};
use hilt_core::{
    Cancel, DType, Device, Error, Fact, Packed, Prim, Primitives, Result, Shape, Target, Tensor, Tensors,
    Traffic, error,
};
use hilt_cpu::Cpu;
pub use outline::{Outline, is_small};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
pub use symbols::{AxisNames, Symbols};
pub use val::{Operand, Val};

use crate::effect::{Action, HostFunction, Hosted};
use crate::{Effect, NodeId};

/// An [`Entry`]'s position in its trace.
pub type ValueId = usize;

/// Stands for the result of whatever failed, so that rules need not check after every step.
const FAILED: ValueId = 0;
/// A fold may make or read this many elements beyond those that its operands store.
const FOLD_GROWTH: usize = 1 << 16;
/// A folded product may take this many multiply-adds.
const FOLD_WORK: usize = 1 << 28;

/// A fold cannot be interrupted and its result is kept, so its time and size must follow from what is stored.
fn is_worth_folding(prim: &Prim, operands: &[&Fact], result: &Fact, budget: usize) -> bool {
    let Some(count) = result.count() else { return false };
    if prim.is_view() && !matches!(prim, Prim::Reshape) {
        return true;
    }
    let values = || operands.iter().flat_map(|fact| &fact.value);
    let stored: usize = values().map(|value| value.buffer().bytes() / value.dtype().size()).sum();
    let largest = values().map(|value| value.layout().len()).fold(count, usize::max);
    let depth = match (prim, values().nth(1).map(Tensor::shape)) {
        (Prim::MatMul, Some([.., depth, _])) => *depth,
        (Prim::Conv(_) | Prim::Lstm(_), Some([_, rest @ ..])) => rest.iter().product(),
        _ => 0,
    };
    largest <= FOLD_GROWTH.max(2 * stored)
        && count * result.dtype.size() <= budget
        && count.saturating_mul(depth) <= FOLD_WORK
}

/// Where a value comes from.
#[derive(Clone, Debug)]
pub enum Def {
    /// This feed of the run.
    Feed(usize),
    /// Its fact's value.
    Constant,
    /// Weights that the compiler has had packed.
    Packed(Packed),
    /// A primitive.
    Prim(Prim),
    /// An effect, which has no value itself.
    Effect(Effect),
    /// Its operand, moved to this entry's device.
    Transfer,
    /// The planner's call with this number, which has no value itself.
    Call(usize),
    /// This result of the call or effect that is its operand.
    Returned(usize),
}

/// One value.
#[derive(Clone)]
pub struct Entry {
    /// Where it comes from.
    pub def: Def,
    /// Earlier values.
    pub operands: SmallVec<[ValueId; 3]>,
    /// What holds in every run.
    pub fact: Fact,
    /// The node whose lowering made it.
    pub node: NodeId,
    /// Where it is computed.
    pub device: Device,
    /// What that device has.
    pub target: &'static dyn Target,
    /// The planner's number for the set of blocking ops that it must wait for; 0 for none.
    pub wait_set: usize,
}

/// What makes two values the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Constant(DType, Shape, SmallVec<[u8; 16]>),
    Computed(Prim, SmallVec<[ValueId; 3]>, Device, usize),
    Rounded(ValueId, DType, Device, usize),
}

struct State {
    entries: Vec<Entry>,
    failure: Option<Error>,
    origin: (NodeId, Device, usize),
    target: &'static dyn Target,
    /// A gradient traces its op again, and finds the values that are already there.
    known: FxHashMap<Identity, ValueId>,
    /// The `float32` twin of each half that has one.
    unrounded: FxHashMap<ValueId, ValueId>,
    /// The entries whose folding is put off, each with its constant once something has needed that.
    deferred: FxHashMap<ValueId, Option<ValueId>>,
    /// The bytes that folds may still produce. Each constant adds to it, so that weights can be rearranged
    /// while a long chain of large results is left for the run.
    fold_budget: usize,
    guards: outline::Guards,
    symbols: Symbols,
}

/// Records primitives.
pub struct Trace {
    cpu: Cpu,
    /// Only shapes are wanted, so only small values are folded.
    inferring: bool,
    state: RefCell<State>,
    tape: RefCell<Vec<tape::TapeRecord>>,
}

impl Trace {
    /// A trace for a plan, which folds on `cpu` and whose feeds have these `symbols`.
    pub fn new(cpu: Cpu, symbols: Symbols) -> Trace {
        let origin = (NodeId::default(), Device::CPU, 0);
        let state = State {
            entries: Vec::new(),
            failure: None,
            origin,
            target: &Primitives,
            known: FxHashMap::default(),
            unrounded: FxHashMap::default(),
            deferred: FxHashMap::default(),
            fold_budget: 64 << 20,
            guards: Default::default(),
            symbols,
        };
        let trace = Trace { cpu, inferring: false, state: RefCell::new(state), tape: RefCell::default() };
        trace.push(Def::Constant, &[], Fact::new(DType::F32, None));
        trace
    }

    /// A trace for shapes alone.
    pub fn for_inference() -> Trace {
        Trace { inferring: true, ..Trace::new(Cpu::plain().clone(), Symbols::default()) }
    }

    /// Whether it is for shapes alone, and nothing that it records will run.
    pub(crate) fn is_inferring(&self) -> bool {
        self.inferring
    }

    /// Attributes the entries that follow to `node`, on `device` with its `target`, in `wait_set`.
    pub fn enter(&self, node: NodeId, device: Device, target: &'static dyn Target, wait_set: usize) {
        let state = &mut *self.state.borrow_mut();
        (state.origin, state.target) = ((node, device, wait_set), target);
    }

    /// What the device of the entries that follow has.
    pub fn target(&self) -> &'static dyn Target {
        self.state.borrow().target
    }

    /// Appends an entry. In a plan, each of its unknown sizes gets a symbol.
    pub fn push(&self, def: Def, operands: &[ValueId], mut fact: Fact) -> ValueId {
        let State { entries, origin: (node, device, wait_set), target, symbols, .. } =
            &mut *self.state.borrow_mut();
        if !self.inferring {
            symbols.name_unknowns(&mut fact);
        }
        entries.push(Entry {
            def,
            operands: operands.into(),
            fact,
            node: *node,
            device: *device,
            target: *target,
            wait_set: *wait_set,
        });
        entries.len() - 1
    }

    /// A value of which `fact` is all that is known.
    pub fn given(&self, fact: Fact) -> ValueId {
        self.push(if fact.value.is_some() { Def::Constant } else { Def::Feed(0) }, &[], fact)
    }

    /// The value `id`.
    pub fn value(&self, id: ValueId) -> Val<'_> {
        Val::new(self, id)
    }

    /// Reads entry `id`.
    pub fn with<T>(&self, id: ValueId, read: impl FnOnce(&Entry) -> T) -> T {
        read(&self.state.borrow().entries[id])
    }

    /// A constant.
    pub fn constant(&self, tensor: Tensor) -> Val<'_> {
        self.state.borrow_mut().fold_budget += 16 * (tensor.buffer().bytes() / tensor.dtype().size());
        self.or_fail(self.push_constant(tensor).map(|id| self.value(id)))
    }

    /// Appends a call or an effect, and returns its `results`.
    pub fn invoke(&self, def: Def, operands: &[ValueId], results: &[Fact]) -> Vec<ValueId> {
        let invoked = self.push(def, operands, Fact::new(DType::Bool, None));
        let returned =
            |(index, fact): (usize, &Fact)| self.push(Def::Returned(index), &[invoked], fact.clone());
        results.iter().enumerate().map(returned).collect()
    }

    /// The `results` of `function` on `operands`. They have no gradient.
    pub fn on_host<'a>(
        &'a self,
        operands: &[Val<'a>],
        results: &[Fact],
        function: impl Fn(&Hosted) -> Result<Tensors> + Send + Sync + 'static,
    ) -> Vec<Val<'a>> {
        if operands.iter().any(|operand| operand.step.is_some())
            && results.iter().any(|result| result.dtype.is_float())
        {
            return vec![self.or_fail(Err(error!(Unimplemented, "it has no gradient"))); results.len()];
        }
        let effect = Effect::new(Action::Host(HostFunction(Arc::new(function))), results);
        let operands: Vec<ValueId> = operands.iter().map(|operand| operand.id()).collect();
        self.invoke(Def::Effect(effect), &operands, results).into_iter().map(|id| self.value(id)).collect()
    }

    /// The value of `result`. An error is kept for the end of the rule, unless an earlier one already is.
    pub fn or_fail<'a>(&'a self, result: Result<Val<'a>>) -> Val<'a> {
        result.unwrap_or_else(|error| {
            self.state.borrow_mut().failure.get_or_insert(error);
            self.value(FAILED)
        })
    }

    pub(crate) fn take_failure(&self) -> Result<()> {
        self.state.borrow_mut().failure.take().map_or(Ok(()), Err)
    }

    /// Applies `prim`.
    pub(crate) fn apply<'a>(&'a self, prim: Prim, operands: &[Val<'a>]) -> Val<'a> {
        match operands.iter().map(|x| x.dtype()).find(|dtype| dtype.is_half()) {
            Some(half) => self.apply_to_halves(prim, operands, half),
            None => self.apply_as_is(prim, operands),
        }
    }

    fn apply_as_is<'a>(&'a self, prim: Prim, operands: &[Val<'a>]) -> Val<'a> {
        if self.state.borrow().failure.is_some() {
            return self.value(FAILED);
        }
        let ids: SmallVec<[ValueId; 3]> = operands.iter().map(|operand| operand.id()).collect();
        let (_, device, wait_set) = self.state.borrow().origin;
        let identity = Identity::Computed(prim.clone(), ids.clone(), device, wait_set);
        let id = self.once(identity, || self.record(prim.clone(), &ids));
        self.or_fail(id.map(|id| self.track(Some(prim), operands, id)))
    }

    fn once(&self, identity: Identity, make: impl FnOnce() -> Result<ValueId>) -> Result<ValueId> {
        let known = self.state.borrow().known.get(&identity).copied();
        known.map_or_else(|| make().inspect(|&id| _ = self.state.borrow_mut().known.insert(identity, id)), Ok)
    }

    fn push_constant(&self, tensor: Tensor) -> Result<ValueId> {
        let fact = Fact::constant(tensor.clone());
        let is_one_string = tensor.dtype() == DType::String && tensor.layout().len() == 1;
        let string = tensor.objects().next().filter(|_| is_one_string).map(|string| string.bytes());
        let bytes = tensor.as_bytes().or(string.as_deref()).filter(|_| is_small(&fact));
        let push = || Ok(self.push(Def::Constant, &[], fact));
        match bytes {
            Some(bytes) => {
                self.once(Identity::Constant(tensor.dtype(), tensor.shape().into(), bytes.into()), push)
            }
            None => push(),
        }
    }

    fn record_or_fold(&self, prim: Prim, operands: &[ValueId]) -> Result<ValueId> {
        let mut state = self.state.borrow_mut();
        let State { entries, fold_budget, .. } = &mut *state;
        let facts: SmallVec<[&Fact; 3]> = operands.iter().map(|&id| &entries[id].fact).collect();
        let mut fact = prim.infer(&facts)?;
        if matches!(prim, Prim::Check(_)) && facts[1].value.is_some() {
            return Ok(operands[0]);
        }
        let affordable = match self.inferring {
            true => is_small(&fact) && facts.iter().all(|fact| is_small(fact)),
            false => is_worth_folding(&prim, &facts, &fact, *fold_budget),
        };
        // A fold that fails is left in place, to fail the runs that need it.
        let values: Option<Vec<Tensor>> = facts.iter().map(|fact| fact.value.clone()).collect();
        let values = values.filter(|_| affordable && !matches!(prim, Prim::Shape));
        fact.value = values.and_then(|values| self.cpu.evaluate(&prim, &values, &Cancel::default()).ok());
        match &fact.value {
            Some(value) if !prim.is_view() => *fold_budget = fold_budget.saturating_sub(value.nbytes()),
            Some(_) => {}
            None => elements::propagate(&prim, &facts, &mut fact),
        }
        drop(facts);
        drop(state);
        match fact.value {
            Some(value) => self.push_constant(value),
            None => Ok(self.push(Def::Prim(prim), operands, fact)),
        }
    }

    /// Lets [`Val::demand`] take values from a run with these `feeds`. Reading one from a GPU counts in
    /// `traffic`.
    pub fn guess_from(&self, feeds: &[Tensor], traffic: &Arc<Traffic>) {
        self.state.borrow_mut().guards.feeds = Some((feeds.to_vec(), traffic.clone()));
    }

    fn demand(&self, id: ValueId) -> Result<Tensor> {
        let State { entries, guards, failure, .. } = &mut *self.state.borrow_mut();
        failure.clone().map_or(Ok(()), Err)?;
        let value = entries[id]
            .fact
            .value
            .clone()
            .map_or_else(|| guards.guess(entries, id), |value| Ok(Some(value)))?;
        value.ok_or_else(|| error!(NotStatic, "a rank, size or axis depends on data"))
    }

    /// The entries, and their outline with the guards that they rest on.
    pub fn finish(self) -> (Vec<Entry>, Outline) {
        let State { entries, guards, symbols, .. } = self.state.into_inner();
        let outline = Outline::new(&entries, guards, symbols);
        (entries, outline)
    }

    /// The elementwise program that `body` computes from `inputs` `float32`s.
    pub fn program(inputs: usize, body: impl for<'a> FnOnce(&[Val<'a>]) -> Val<'a>) -> Result<Program> {
        let trace = Trace::for_inference();
        let values: Vec<Val> =
            (0..inputs).map(|_| trace.value(trace.given(Fact::shaped(DType::F32, &[])))).collect();
        let result = body(&values).id();
        trace.take_failure()?;
        let entries = &trace.state.borrow().entries[..=result];
        let mut live = vec![false; entries.len()];
        live[result] = true;
        for (id, entry) in entries.iter().enumerate().rev() {
            entry.operands.iter().for_each(|&operand| live[operand] |= live[id]);
        }
        let mut program = Program { inputs, steps: Vec::new() };
        let mut numbers: Vec<usize> = (0..entries.len()).map(|id| id.saturating_sub(1)).collect();
        for (id, entry) in entries.iter().enumerate().skip(inputs + 1).filter(|(id, _)| live[*id]) {
            let op = match (&entry.def, entry.fact.value.as_ref().and_then(Elementwise::literal)) {
                (Def::Prim(Prim::Map(single)), _) => single.steps[0].op,
                (_, Some(literal)) => literal,
                (other, _) => return Err(error!(Internal, "{other:?} is not elementwise")),
            };
            numbers[id] = program.push(op, &entry.operands.iter().map(|&id| numbers[id]).collect::<Vec<_>>());
        }
        if program.steps.is_empty() {
            program.push(Elementwise::Max, &[numbers[result]; 2]);
        }
        Ok(program)
    }
}
