//! Variables.

use std::sync::Mutex;

use hilt_core::prim::Elementwise;
use hilt_core::{Error, Fact, Result, Shape, Tensor, ensure, error};
use hilt_handle::ResourceType;

use super::{Ref, Resource};
use crate::devices::Devices;
use crate::lock;

enum Contents {
    Unset,
    Value(Tensor),
    Closed,
}

/// Holds one dense tensor. A read shares it, and an update writes to it only if no read does.
pub(crate) struct Variable {
    fact: Fact,
    contents: Mutex<Contents>,
}

impl Variable {
    pub fn new(fact: Fact) -> Variable {
        Variable { fact, contents: Mutex::new(Contents::Unset) }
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
        matches!(*lock(&self.contents), Contents::Value(_))
    }

    pub fn read(&self) -> Result<Tensor> {
        match &*lock(&self.contents) {
            Contents::Value(value) => Ok(value.clone()),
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
        let mut contents = lock(&self.contents);
        if !matches!(*contents, Contents::Closed) {
            let _freed_outside_the_lock =
                std::mem::replace(&mut *contents, value.map_or(Contents::Unset, Contents::Value));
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
