//! Variables.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use hilt_core::prim::Elementwise;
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

impl Drop for Saved {
    fn drop(&mut self) {
        self.unchanged.0.store(false, SeqCst);
    }
}

enum Contents {
    Unset,
    Saved(Saved),
    Value(Tensor),
    Closed,
}

impl Contents {
    fn saved(fetch: Stored) -> Contents {
        Contents::Saved(Saved { fetch, unchanged: Unchanged(Arc::new(true.into())), resident: None })
    }
}

/// Holds one dense tensor. A read shares it, and an update writes to it only if no read does.
pub(crate) struct Variable {
    fact: Fact,
    contents: Mutex<Contents>,
}

impl Variable {
    pub fn new(fact: Fact, saved: Option<Stored>) -> Variable {
        Variable { fact, contents: Mutex::new(saved.map_or(Contents::Unset, Contents::saved)) }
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
        let _freed_outside_the_lock = std::mem::replace(&mut *lock(&self.contents), Contents::Closed);
    }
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
        matches!(*lock(&self.contents), Contents::Value(_) | Contents::Saved(_))
    }

    /// Its saved value, if it still has that.
    pub fn saved(&self) -> Option<(Stored, Unchanged)> {
        let Contents::Saved(saved) = &*lock(&self.contents) else { return None };
        Some((saved.fetch.clone(), saved.unchanged.clone()))
    }

    /// Brings a saved value to its device. If it `may_change`, plans no longer take it as a constant.
    #[inline]
    pub fn settle(&self, devices: &Devices, may_change: bool) -> Result<()> {
        let mut contents = lock(&self.contents);
        if let Contents::Saved(saved) = &mut *contents {
            let fetch = || devices.settle((saved.fetch)()?.into_owned()?, self.device());
            let value = saved.resident.clone().map_or_else(fetch, Ok)?;
            match may_change {
                true => *contents = Contents::Value(value),
                false => saved.resident = Some(value),
            }
        }
        Ok(())
    }

    /// Gives it a saved `value`, which is on the host.
    pub fn load(&self, value: Tensor) -> Result<()> {
        self.check(&value)?;
        self.replace(Contents::saved(Arc::new(move || Ok(value.clone()))));
        Ok(())
    }

    pub fn read(&self) -> Result<Tensor> {
        match &*lock(&self.contents) {
            Contents::Value(value) => Ok(value.clone()),
            Contents::Saved(saved) => saved.resident.clone().map_or_else(|| (saved.fetch)(), Ok),
            other => Err(self.lacks_value(other)),
        }
    }

    pub fn shape(&self) -> Result<Shape> {
        self.fact.shape().map_or_else(|| Ok(self.read()?.shape().into()), Ok)
    }

    /// An error unless it could hold `value`.
    pub fn check(&self, value: &Tensor) -> Result<()> {
        self.fact.check(value).map_err(|error| error.about(self.label()))
    }

    /// Sets it, or without `overwrite` only if it has no value. Returns the value that it then has.
    pub fn assign(&self, value: Tensor, overwrite: bool) -> Result<Tensor> {
        self.check(&value)?;
        let value = value.into_owned()?;
        let mut contents = lock(&self.contents);
        match &*contents {
            Contents::Value(own) if !overwrite => return Ok(own.clone()),
            Contents::Closed => return Err(self.lacks_value(&contents)),
            _ => {}
        }
        let _freed_outside_the_lock = std::mem::replace(&mut *contents, Contents::Value(value.clone()));
        drop(contents);
        Ok(value)
    }

    /// Gives it a value that it once had, or takes its value away.
    pub fn restore(&self, value: Option<Tensor>) {
        self.replace(value.map_or(Contents::Unset, Contents::Value));
    }

    fn replace(&self, new: Contents) {
        let mut contents = lock(&self.contents);
        if !matches!(*contents, Contents::Closed) {
            let _freed_outside_the_lock = std::mem::replace(&mut *contents, new);
            drop(contents);
        }
    }

    /// Sets it to `op(value, operand)` in one atomic step, and returns that.
    pub fn update(&self, devices: &Devices, op: Elementwise, operand: &Tensor) -> Result<Tensor> {
        self.check(operand)?;
        match &mut *lock(&self.contents) {
            Contents::Value(value) => {
                ensure!(
                    value.shape() == operand.shape(),
                    "{}: expected {value:?}, but got {operand:?}",
                    self.label()
                );
                if !value.layout().is_empty() {
                    devices.backend(self.device())?.update(op, value, operand, &devices.traffic)?;
                }
                Ok(value.clone())
            }
            other => Err(self.lacks_value(other)),
        }
    }
}
