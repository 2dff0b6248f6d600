//! Variables.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use hilt_core::prim::{Elementwise, Program};
use hilt_core::{Error, Fact, Result, Shape, Tensor, ensure, error};
use hilt_graph::effect::Stored;
use hilt_handle::ResourceType;

use super::{Ref, Resource};
use crate::devices::Devices;
use crate::lock;

/// Whether a variable still has the saved value that a plan took as a constant.
#[derive(Clone)]
pub(crate) struct Unchanged(Arc<AtomicBool>);

impl Unchanged {
    #[inline]
    pub fn holds(&self) -> bool {
        self.0.load(SeqCst)
    }
}

/// A value from a checkpoint. Most are weights that never change, so plans fold and pack them.
struct Saved {
    fetch: Stored,
    unchanged: Unchanged,
    /// On the variable's device, once a run has read it as a variable.
    resident: Option<Tensor>,
}

impl Saved {
    fn new(fetch: Stored, resident: Option<Tensor>) -> Saved {
        Saved { fetch, unchanged: Unchanged(Arc::new(true.into())), resident }
    }
}

/// No plan rests on the copy.
impl Clone for Saved {
    fn clone(&self) -> Saved {
        Saved::new(self.fetch.clone(), self.resident.clone())
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        self.unchanged.0.store(false, SeqCst);
    }
}

#[derive(Clone)]
enum Contents {
    Unset,
    Saved(Saved),
    Value(Tensor),
    Closed,
}

struct Slot {
    contents: Contents,
    /// The number of the write that left `contents`.
    version: u64,
    writes: u64,
}

/// Holds one dense tensor. A read shares it, and an update writes to it only if no read does.
pub(crate) struct Variable {
    fact: Fact,
    slot: Mutex<Slot>,
}

impl Variable {
    pub fn new(fact: Fact, saved: Option<Stored>) -> Variable {
        Variable::holding(
            fact,
            saved.map_or(Contents::Unset, |fetch| Contents::Saved(Saved::new(fetch, None))),
        )
    }

    fn holding(fact: Fact, contents: Contents) -> Variable {
        Variable { fact, slot: Mutex::new(Slot { contents, version: 0, writes: 0 }) }
    }
}

impl Resource for Variable {
    fn resource_type() -> ResourceType {
        const { ResourceType::named("Variable") }
    }

    fn holds(&self) -> &[Fact] {
        std::slice::from_ref(&self.fact)
    }

    fn settings(&self) -> String {
        self.fact.to_string()
    }

    fn close(&self) {
        let _freed_outside_the_lock = std::mem::replace(&mut lock(&self.slot).contents, Contents::Closed);
    }
}

/// A change to a variable. Its tensors are dense and on the variable's device, unless stated.
pub(crate) enum Write<'a> {
    /// Sets it, unless it has a value.
    Initialize(Tensor),
    Assign(Tensor),
    /// Gives it a saved value, which is on the host.
    Load(Tensor),
    /// Sets it to what the program makes of its value and these operands.
    Update(&'a Arc<Program>, &'a [Tensor]),
    /// See [`hilt_core::Backend::scatter`].
    Scatter(Option<Elementwise>, &'a [i64], Tensor),
}

/// How to take back one run's writes to one variable.
pub(crate) struct Undo {
    before: Contents,
    /// The variable's version before the first write, and after the last.
    pub versions: [u64; 2],
    /// Another run wrote between two of them.
    pub is_interleaved: bool,
}

impl Ref<Variable> {
    #[cold]
    fn lacks_value(&self, contents: &Contents) -> Error {
        match contents {
            Contents::Closed => error!(Closed, "the session is closed"),
            _ => error!(FailedPrecondition, "{} is uninitialized: run its initializer first", self.label()),
        }
    }

    pub fn is_initialized(&self) -> bool {
        matches!(lock(&self.slot).contents, Contents::Value(_) | Contents::Saved(_))
    }

    /// Its saved value, if it still has that.
    pub fn saved(&self) -> Option<(Stored, Unchanged)> {
        let Contents::Saved(saved) = &lock(&self.slot).contents else { return None };
        Some((saved.fetch.clone(), saved.unchanged.clone()))
    }

    fn resident(&self, devices: &Devices, saved: &Saved) -> Result<Tensor> {
        saved
            .resident
            .clone()
            .map_or_else(|| devices.to_device((saved.fetch)()?.into_owned()?, self.device()), Ok)
    }

    /// Brings a saved value to its device. If it is `overridden`, plans no longer take it as a constant.
    #[inline]
    pub fn to_device(&self, devices: &Devices, overridden: bool) -> Result<()> {
        let contents = &mut lock(&self.slot).contents;
        if let Contents::Saved(saved) = contents {
            let value = self.resident(devices, saved)?;
            match overridden {
                true => *contents = Contents::Value(value),
                false => saved.resident = Some(value),
            }
        }
        Ok(())
    }

    pub fn read(&self) -> Result<Tensor> {
        match &lock(&self.slot).contents {
            Contents::Value(value) => Ok(value.clone()),
            Contents::Saved(saved) => saved.resident.clone().map_or_else(|| (saved.fetch)(), Ok),
            other => Err(self.lacks_value(other)),
        }
    }

    pub fn shape(&self) -> Result<Shape> {
        self.fact.shape().map_or_else(|| Ok(self.read()?.shape().into()), Ok)
    }

    /// An error unless it could hold `value`.
    fn check(&self, value: &Tensor) -> Result<()> {
        self.fact.check(value).map_err(|error| error.about(self.label()))
    }

    /// Changes it in one atomic step, and returns its value if that `is_read`. With `undo`, notes there how to take that back.
    pub fn write(
        &self,
        devices: &Devices,
        mut write: Write,
        is_read: bool,
        undo: Option<&mut Option<Undo>>,
    ) -> Result<Option<Tensor>> {
        match &mut write {
            Write::Initialize(value) | Write::Assign(value) | Write::Load(value) => {
                self.check(value)?;
                *value = value.clone().into_owned()?;
            }
            Write::Update(_, operands) => self.check(&operands[0])?,
            Write::Scatter(..) => {}
        }
        let mut slot = lock(&self.slot);
        let before = matches!(undo, Some(None)).then(|| slot.contents.clone());
        if let (Contents::Saved(saved), false) =
            (&slot.contents, matches!(write, Write::Assign(_) | Write::Load(_)))
        {
            slot.contents = Contents::Value(self.resident(devices, saved)?);
        }
        let (value, _freed_outside_the_lock) = match (write, &mut slot.contents) {
            (Write::Initialize(_), Contents::Value(current)) => return Ok(is_read.then(|| current.clone())),
            (Write::Update(program, operands), Contents::Value(current)) => {
                self.update(devices, current, program, operands)?;
                (current.clone(), None)
            }
            (Write::Scatter(op, rows, updates), Contents::Value(current)) => {
                self.scatter(devices, current, op, rows, &updates)?;
                (current.clone(), None)
            }
            (Write::Update(..) | Write::Scatter(..), contents) | (_, contents @ Contents::Closed) => {
                return Err(self.lacks_value(contents));
            }
            (Write::Initialize(value) | Write::Assign(value), contents) => {
                (value.clone(), Some(std::mem::replace(contents, Contents::Value(value))))
            }
            (Write::Load(value), contents) => {
                let stored = value.clone();
                let saved = Saved::new(Arc::new(move || Ok(stored.clone())), None);
                (value, Some(std::mem::replace(contents, Contents::Saved(saved))))
            }
        };
        slot.writes += 1;
        let versions = [slot.version, slot.writes];
        slot.version = slot.writes;
        let value = is_read.then_some(value);
        drop(slot);
        match (undo, before) {
            (Some(Some(undo)), _) => {
                undo.is_interleaved |= undo.versions[1] != versions[0];
                undo.versions[1] = versions[1];
            }
            (Some(first), Some(before)) => *first = Some(Undo { before, versions, is_interleaved: false }),
            _ => {}
        }
        Ok(value)
    }

    fn update(
        &self,
        devices: &Devices,
        current: &mut Tensor,
        program: &Arc<Program>,
        operands: &[Tensor],
    ) -> Result<()> {
        for (index, operand) in operands.iter().enumerate() {
            let fits = current.shape() == operand.shape() || (index > 0 && operand.shape().is_empty());
            ensure!(fits, "{}: expected {current:?}, but got {operand:?}", self.label());
        }
        match current.layout().is_empty() {
            true => Ok(()),
            false => devices.backend(self.device())?.update(program, current, operands, &devices.traffic),
        }
    }

    fn scatter(
        &self,
        devices: &Devices,
        current: &mut Tensor,
        op: Option<Elementwise>,
        rows: &[i64],
        updates: &Tensor,
    ) -> Result<()> {
        let dtype = current.dtype();
        ensure!(
            updates.dtype() == dtype,
            InvalidType,
            "{}: expected {dtype}, but got {updates:?}",
            self.label()
        );
        ensure!(op.is_none() || dtype.is_number(), InvalidType, "cannot update a tensor of {dtype}");
        if updates.layout().is_empty() {
            return Ok(());
        }
        let (len, width) = (current.layout().len(), updates.layout().len() / rows.len().max(1));
        let count = if updates.shape() == [rows.len(), width] && len % width == 0 { len / width } else { 0 };
        let outside = rows.iter().find(|row| !(0..count as i64).contains(row));
        ensure!(
            outside.is_none() && count > 0,
            "index {} is out of range for {current:?}",
            outside.unwrap_or(&0)
        );
        let backend = if dtype.is_object() { &devices.cpu } else { devices.backend(self.device())? };
        backend.scatter(op, current, rows, updates, &devices.traffic)
    }

    /// A number that every write changes.
    pub fn version(&self) -> u64 {
        lock(&self.slot).version
    }

    /// Takes back the writes of `undo`, unless another run has written since. Returns whether it has.
    pub fn undo(&self, undo: &Undo) -> bool {
        let mut slot = lock(&self.slot);
        let is_last = slot.version == undo.versions[1] && !undo.is_interleaved;
        if is_last && !matches!(slot.contents, Contents::Closed) {
            slot.version = undo.versions[0];
            let _freed_outside_the_lock = std::mem::replace(&mut slot.contents, undo.before.clone());
            drop(slot);
        }
        is_last
    }

    /// A variable of the same name and value, which no handle reaches.
    pub fn stand_in(&self) -> Ref<Variable> {
        self.with_resource(Variable::holding(self.fact.clone(), lock(&self.slot).contents.clone()))
    }
}
