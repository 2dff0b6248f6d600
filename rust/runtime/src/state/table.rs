//! The tensors that a session holds, by id.

use std::sync::Weak;

use hilt_core::{Error, Result, Tensor, error, process};
use hilt_handle::HandleName;
use rustc_hash::FxHashMap;

use super::handle::Owner;
use super::{TensorHandle, entropy};

/// A tensor may itself hold handles, whose release takes the table's lock: drop a slot only outside it.
pub(super) struct Slot {
    pub tensor: Tensor,
    pub bytes: usize,
    pub owner: Weak<Owner>,
    /// Set for a handle that lives until it is deleted.
    pub pin: Option<TensorHandle>,
}

/// An id is a random prefix and a counter, so none repeats in another session or process.
#[derive(Default)]
pub(super) struct Table {
    pub slots: FxHashMap<u128, Slot>,
    /// The session is gone, so nothing could ever delete a pinned handle.
    pub orphaned: bool,
    bytes: usize,
    /// One for each process that this session has lived in, through `fork`.
    prefixes: Vec<u64>,
    generation: Option<u64>,
    issued: u64,
}

impl Table {
    pub fn next_id(&mut self) -> Result<u128> {
        let generation = Some(process::generation());
        if self.generation != generation {
            self.prefixes.push(entropy()?);
            self.generation = generation;
        }
        self.issued += 1;
        Ok(u128::from(self.prefixes[self.prefixes.len() - 1]) << 64 | u128::from(self.issued))
    }

    pub fn insert(&mut self, id: u128, slot: Slot) {
        self.bytes += slot.bytes;
        self.slots.insert(id, slot);
    }

    #[must_use]
    pub fn remove(&mut self, id: u128) -> Option<Slot> {
        self.slots.remove(&id).inspect(|slot| self.bytes -= slot.bytes)
    }

    #[must_use]
    pub fn clear(&mut self) -> FxHashMap<u128, Slot> {
        self.bytes = 0;
        std::mem::take(&mut self.slots)
    }

    pub fn totals(&self) -> (u64, u64) {
        (self.slots.len() as u64, self.bytes as u64)
    }

    /// Why `name` is not here.
    #[cold]
    pub fn absent(&self, name: &HandleName) -> Error {
        let ours = self.prefixes.contains(&((name.id >> 64) as u64));
        let foreign = "is from another session; within one process, Session.put(handle) shares its tensor";
        let reason = if ours { "was deleted" } else { foreign };
        error!(InvalidArgument, "handle {:?} {reason}", name.to_string())
    }
}
