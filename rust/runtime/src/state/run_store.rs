//! The handles that one run has made. They join the session only if the run succeeds.

use std::sync::Arc;

use hilt_core::{Device, Result, Tensor};

use super::handle::name_in;
use super::{State, TensorHandle};

pub(crate) struct RunStore<'a> {
    state: &'a Arc<State>,
    pending: Vec<(TensorHandle, Tensor)>,
}

impl<'a> RunStore<'a> {
    pub fn new(state: &'a Arc<State>) -> Self {
        RunStore { state, pending: Vec::new() }
    }

    pub fn store(&mut self, tensor: Tensor, op: Arc<str>, device: Device) -> Result<TensorHandle> {
        let tensor = tensor.into_owned()?;
        let handle = self.state.issue(&tensor, op, device)?;
        self.pending.push((handle.clone(), tensor));
        Ok(handle)
    }

    fn find(&self, scalar: &Tensor) -> Result<(TensorHandle, Option<usize>)> {
        let owned = scalar
            .objects()
            .next()
            .filter(|_| scalar.shape().is_empty())
            .and_then(TensorHandle::from_element);
        let handle = owned.map_or_else(|| self.state.find(&name_in(scalar)?), Ok)?;
        let pending = self.pending.iter().position(|(own, _)| own.about().id == handle.about().id);
        Ok((handle, pending))
    }

    /// The tensor behind the handle in `scalar`, moved to `device`.
    pub fn read(&self, scalar: &Tensor, device: Device) -> Result<Tensor> {
        let (handle, pending) = self.find(scalar)?;
        let tensor =
            pending.map_or_else(|| self.state.read(&handle), |index| Ok(self.pending[index].1.clone()))?;
        Ok(self.state.transfer(tensor, handle.about().device, device))
    }

    pub fn delete(&mut self, scalar: &Tensor) -> Result<()> {
        match self.find(scalar)? {
            (_, Some(index)) => drop(self.pending.swap_remove(index)),
            (handle, None) => self.state.read(&handle).map(|_| handle.delete())?,
        }
        Ok(())
    }

    /// Makes the handles that something still refers to work outside the run.
    pub fn commit(self) -> Result<()> {
        let mut wanted = self.pending.into_iter().filter(|(handle, _)| handle.is_shared());
        wanted.try_for_each(|(handle, tensor)| self.state.commit(&handle, tensor))
    }
}
