//! What an op can do besides computing. The runtime carries these out.

use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use hilt_core::prim::{Elementwise, Program};
use hilt_core::{Backend, Cancel, Fact, Result, Tensor, Tensors, ensure, lock};

use crate::TableSpec;

/// Something that reads or changes a session's state.
#[derive(Clone, Debug)]
pub struct Effect {
    /// What it does.
    pub action: Action,
    /// What it gives. Each run is checked against this.
    pub results: Arc<[Fact]>,
}

/// The kinds of [`Effect`], with their operands in brackets.
#[derive(Clone, Debug)]
pub enum Action {
    /// `(x)`: a new handle to `x`, as a `resource` or a `string`.
    StoreHandle,
    /// `(variable)`: a new handle that reads the variable whenever it is used.
    StoreVariable,
    /// `(handle)`: the tensor behind it.
    ReadHandle,
    /// `(handle)`: frees the tensor behind it.
    DeleteHandle,
    /// `()`: the next key of a sequence, or of an unrepeatable one.
    RandomKey(Option<Sequence>),
    /// `()`: a handle to a resource.
    Open(Arc<ResourceSpec>),
    /// `(variable, operands...)`
    Variable(VariableOp),
    /// `(variable)`: gives it a saved value, which plans may take as a constant until it changes.
    Restore(Tensor),
    /// `(queue, operands...)`
    Queue(QueueOp),
    /// `(table, operands...)`
    Table(TableOp),
    /// `()`: what this node gave in the run that is being differentiated. Only the planner makes it.
    Replay,
    /// `(operands...)`: a pure function that primitives cannot express. Only a rule's trace has it.
    Host(HostFunction),
}

/// What a [`HostFunction`] is given.
pub struct Hosted<'a> {
    /// Dense, and on any device.
    pub operands: &'a [Tensor],
    /// Brings a tensor to the host.
    pub read: &'a dyn Fn(&Tensor) -> Result<Tensor>,
    /// Long work looks whether it must stop.
    pub cancel: &'a Cancel<'a>,
    /// The CPU, which runs tasks [side by side](Backend::side_by_side).
    pub threads: &'a dyn Backend,
}

impl Hosted<'_> {
    /// All the operands, on the host.
    pub fn read_all(&self) -> Result<Tensors> {
        self.operands.iter().map(self.read).collect()
    }

    /// `items` along a new first axis: where they all are, or else on the host.
    pub fn stack(&self, items: &[Tensor]) -> Result<Tensor> {
        match items.windows(2).all(|pair| pair[0].gpu() == pair[1].gpu()) {
            true => Tensor::stack(items),
            false => Tensor::stack(&items.iter().map(self.read).collect::<Result<Vec<_>>>()?),
        }
    }
}

type HostBody = dyn Fn(&Hosted) -> Result<Tensors> + Send + Sync;

/// Work on whole tensors that is sequential, or whose sizes depend on data.
#[derive(Clone)]
pub struct HostFunction(pub Arc<HostBody>);

impl std::fmt::Debug for HostFunction {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("HostFunction")
    }
}

/// Random keys that each session draws in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sequence {
    /// Decides the keys.
    pub seed: u64,
    /// Ops with the same seed and reader take turns; with different readers, each gets all the keys.
    pub reader: u64,
}

/// A resource to find, or failing that to make.
#[derive(Debug)]
pub struct ResourceSpec {
    /// Keeps equal names apart.
    pub container: String,
    /// With a name it lives until its session closes. Without one, each run makes another.
    pub name: Option<String>,
    /// Its type.
    pub kind: ResourceKind,
    /// The ops that its initialiser needs and Hilt lacks.
    pub lacks: OnceLock<Vec<String>>,
}

/// The types of resource, with their settings.
#[derive(Debug)]
#[allow(missing_docs, reason = "a variant's documentation covers its fields")]
pub enum ResourceKind {
    /// Holds one tensor like this.
    Variable(Fact, Saved),
    /// Holds at most `capacity` elements, each with a tensor for each of the `components`.
    Queue { capacity: usize, components: Vec<Fact> },
    /// Holds a value for each of some keys.
    Table(Arc<TableSpec>),
}

/// Fetches a value from where it is kept.
pub type Stored = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

/// What a resource starts with in each session, if anything. That is known only once its whole graph has been read.
#[derive(Clone)]
pub struct Saved<T = Stored>(Arc<Mutex<Option<T>>>);

impl<T: Clone> Saved<T> {
    /// What was last set.
    pub fn get(&self) -> Option<T> {
        lock(&self.0).clone()
    }

    /// Sets it for the sessions that have not used the resource yet.
    pub fn set(&self, start: T) {
        *lock(&self.0) = Some(start);
    }
}

impl<T> Default for Saved<T> {
    fn default() -> Self {
        Saved(Arc::default())
    }
}

impl<T> std::fmt::Debug for Saved<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Saved")
    }
}

/// What is done with a variable. Those that change it give its new value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VariableOp {
    /// Its value now.
    Read,
    /// The read that stands for the variable: feeding it overrides every read of that run.
    Value,
    /// A read of which a handle stores the variable rather than the value.
    Reference,
    /// Its sizes, as `int64`.
    Shape,
    /// Whether it has a value.
    IsInitialized,
    /// Sets it, unless it has a value.
    Initialize,
    /// Sets it.
    Assign,
    /// Adds to it, atomically.
    Add,
    /// Subtracts from it, atomically.
    Subtract,
    /// `(offset, factor)`: multiplies it by the factor and adds the offset, atomically.
    Decay,
    /// `(goal, share)`: moves it that share of the way to the goal, atomically.
    Approach,
    /// `(rows[n], updates[n, m])`: as a matrix of that width, each of its `int64` rows is combined with its
    /// update, or without an op replaced by it, in order and all atomically. No integer divisor is zero.
    Scatter(Option<Elementwise>),
    /// Gives this run's reads another value. Only the planner makes it.
    Override,
}

impl VariableOp {
    /// For an update of every element: the new value, from the old one and the operands.
    pub fn program(self) -> Option<&'static Arc<Program>> {
        use Elementwise::{Add, Mul, Sub};
        static PROGRAMS: LazyLock<[Arc<Program>; 4]> = LazyLock::new(|| {
            let program = |inputs, steps: &[(Elementwise, [usize; 2])]| {
                let mut program = Program { inputs, steps: Vec::new() };
                steps.iter().for_each(|(op, args)| _ = program.push(*op, args));
                Arc::new(program)
            };
            [
                program(2, &[(Add, [0, 1])]),
                program(2, &[(Sub, [0, 1])]),
                program(3, &[(Mul, [0, 2]), (Add, [3, 1])]),
                program(3, &[(Sub, [1, 0]), (Mul, [3, 2]), (Add, [0, 4])]),
            ]
        });
        let updates = [VariableOp::Add, VariableOp::Subtract, VariableOp::Decay, VariableOp::Approach];
        updates.iter().position(|&update| update == self).map(|index| &PROGRAMS[index])
    }

    /// Whether it changes the variable, for every run.
    pub fn writes(self) -> bool {
        use VariableOp::*;
        matches!(self, Initialize | Assign | Add | Subtract | Decay | Approach | Scatter(_))
    }
}

/// What is done with a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueOp {
    /// `(components...)`: adds one element.
    Enqueue,
    /// `(components...)`: adds one element for each entry along the first axis.
    EnqueueMany,
    /// Takes one element.
    Dequeue,
    /// `(n)`: takes `n` elements, stacked.
    DequeueMany,
    /// `(n)`: the same, or fewer if the queue is closed.
    DequeueUpTo,
    /// The number of elements, as `int32`.
    Size,
    /// Whether it is closed.
    IsClosed,
    /// Refuses new elements.
    Close,
    /// Also fails the enqueues that are waiting.
    Cancel,
}

/// What is done with a lookup table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableOp {
    /// `(keys, default)`: their values.
    Find,
    /// The number of keys, as `int64`.
    Size,
    /// All its keys, and their values.
    Export,
    /// `(keys, values)`: replaces all its entries. Unless it is mutable, a second time must change nothing.
    Import,
    /// `(keys, values)`: sets these entries.
    Insert,
    /// `(keys)`: drops them.
    Remove,
}

impl TableOp {
    /// Whether it changes the table.
    pub fn writes(self) -> bool {
        matches!(self, TableOp::Import | TableOp::Insert | TableOp::Remove)
    }
}

impl Effect {
    /// An `action` that gives these `results`.
    pub fn new(action: Action, results: impl Into<Arc<[Fact]>>) -> Effect {
        Effect { action, results: results.into() }
    }

    /// Whether it may wait for another op.
    pub fn blocks(&self) -> bool {
        use QueueOp::*;
        matches!(self.action, Action::Queue(Enqueue | EnqueueMany | Dequeue | DequeueMany | DequeueUpTo))
    }

    /// Whether it changes the variable that is its first operand, as this run sees it.
    pub fn writes(&self) -> bool {
        match self.action {
            Action::Variable(op) => op.writes() || op == VariableOp::Override,
            ref other => matches!(other, Action::Restore(_)),
        }
    }

    /// Whether it changes what other runs see.
    pub fn changes(&self) -> bool {
        match self.action {
            Action::Queue(op) => !matches!(op, QueueOp::Size | QueueOp::IsClosed),
            Action::Table(op) => op.writes(),
            Action::RandomKey(Some(_)) | Action::DeleteHandle => true,
            _ => self.writes(),
        }
    }

    /// Whether doing it again could give another result, or change something.
    pub fn is_stateful(&self) -> bool {
        match &self.action {
            Action::Open(spec) => spec.name.is_none(),
            Action::Variable(op) => *op != VariableOp::Shape,
            Action::Host(_) => false,
            _ => true,
        }
    }

    /// Whether it reads or changes what other runs can see, and so keeps its place in the order.
    pub fn is_ordered(&self) -> bool {
        matches!(
            self.action,
            Action::StoreVariable
                | Action::ReadHandle
                | Action::DeleteHandle
                | Action::Variable(_)
                | Action::Restore(_)
                | Action::Queue(_)
                | Action::Table(_)
        )
    }

    /// An error unless these operands suit it.
    pub(crate) fn check(&self, operands: &[Fact]) -> Result<()> {
        use {QueueOp as Q, VariableOp as V};
        let count = match self.action {
            Action::RandomKey(_) | Action::Open(_) | Action::Replay => 0,
            Action::Variable(V::Initialize | V::Assign | V::Add | V::Subtract | V::Override) => 2,
            Action::Variable(V::Decay | V::Approach | V::Scatter(_)) => 3,
            Action::Queue(Q::DequeueMany | Q::DequeueUpTo) => 2,
            Action::Queue(Q::Enqueue | Q::EnqueueMany) => operands.len().max(2),
            Action::Table(TableOp::Find | TableOp::Import | TableOp::Insert) => 3,
            Action::Table(TableOp::Remove) => 2,
            _ => 1,
        };
        ensure!(operands.len() == count, "expected {count} inputs, but got {}", operands.len());
        if let Some(handle) = operands.first().filter(|_| !matches!(self.action, Action::StoreHandle)) {
            ensure!(handle.dtype.is_object(), InvalidType, "expected a handle, but got {handle}");
        }
        Ok(())
    }
}
