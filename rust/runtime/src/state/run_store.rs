//! The handles that one run has made. They join the session only if the run succeeds.

use std::cell::RefCell;
use std::sync::Arc;

use hilt_core::{Device, Result, Tensor};

use super::handle::name_in;
use super::{State, TensorHandle};
use crate::resource::{Ref, Variable};

pub(crate) struct RunStore<'a> {
    state: &'a Arc<State>,
    pending: RefCell<Vec<(TensorHandle, Tensor)>>,
}

impl<'a> RunStore<'a> {
    pub fn new(state: &'a Arc<State>) -> Self {
        RunStore { state, pending: RefCell::default() }
    }

    fn add(&self, (handle, stored): (TensorHandle, Tensor)) -> TensorHandle {
        let mut pending = self.pending.borrow_mut();
        // A loop may make any number, of which it keeps few.
        if pending.len() == pending.capacity() {
            pending.retain(|(handle, _)| handle.is_shared());
        }
        pending.push((handle.clone(), stored));
        handle
    }

    pub fn store(&self, tensor: Tensor, op: Arc<str>, device: Device) -> Result<TensorHandle> {
        let tensor = self.state.devices.to_device(tensor, device)?.into_owned()?;
        Ok(self.add((self.state.issue(&tensor, op, device, false)?, tensor)))
    }

    pub fn store_variable(&self, variable: &Ref<Variable>, op: Arc<str>) -> Result<TensorHandle> {
        Ok(self.add(self.state.issue_reader(variable, op)?))
    }

    fn find(&self, scalar: &Tensor) -> Result<(TensorHandle, Option<usize>)> {
        let owned = scalar
            .objects()
            .next()
            .filter(|_| scalar.shape().is_empty())
            .and_then(TensorHandle::from_element);
        let handle = owned.map_or_else(|| self.state.find(&name_in(scalar)?), Ok)?;
        let pending =
            self.pending.borrow().iter().position(|(other, _)| other.about().id == handle.about().id);
        Ok((handle, pending))
    }

    /// The tensor behind the handle in `scalar`, moved to `device`. `own` gives what this run uses for a variable.
    pub fn read(
        &self,
        scalar: &Tensor,
        device: Device,
        for_this_run: impl Fn(Ref<Variable>) -> Ref<Variable>,
    ) -> Result<Tensor> {
        let (handle, pending) = self.find(scalar)?;
        let stored = pending
            .map_or_else(|| self.state.stored(&handle), |index| Ok(self.pending.borrow()[index].1.clone()))?;
        let tensor = if handle.about().reads_variable {
            for_this_run(Ref::owned_by(&stored)?).read()?
        } else {
            stored
        };
        self.state.devices.transfer(tensor, handle.about().device, device)
    }

    pub fn delete(&self, scalar: &Tensor) -> Result<()> {
        match self.find(scalar)? {
            (_, Some(index)) => drop(self.pending.borrow_mut().swap_remove(index)),
            (handle, None) => self.state.read(&handle).map(|_| handle.delete())?,
        }
        Ok(())
    }

    /// Makes the handles that something still refers to work outside the run.
    pub fn commit(&self) -> Result<()> {
        let mut wanted = self.pending.take().into_iter().filter(|(handle, _)| handle.is_shared());
        wanted.try_for_each(|(handle, tensor)| self.state.commit(&handle, tensor))
    }
}
