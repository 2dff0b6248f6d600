//! What a session remembers between runs, apart from its plans.

mod draws;
mod handle;
mod run_store;
mod table;

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub(crate) use draws::{Draws, entropy};
pub use handle::{Description, TensorHandle};
use hilt_core::{Result, ensure};
pub(crate) use run_store::RunStore;
use table::Table;

use crate::devices::Devices;
use crate::lock;

/// A session's counters. Bytes are counted when tensor data crosses a boundary, whether or not it is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    /// The tensors held behind handles.
    pub live_handles: u64,
    /// Their total size.
    pub live_handle_bytes: u64,
    /// From the host to a device.
    pub bytes_to_device: u64,
    /// From a device to the host.
    pub bytes_to_host: u64,
    /// From one device to another.
    pub bytes_between_devices: u64,
    /// Ops that ran on the CPU because their device could not run them.
    pub host_fallbacks: u64,
    /// The plans that have been built.
    pub plans_built: u64,
    /// The kernels that have been chosen and set up for their sizes.
    pub kernels_prepared: u64,
    /// The time that has gone on binding plans to sizes.
    pub binding_nanoseconds: u64,
    /// The steps and runs of which some kernels were computed in a batch with others.
    pub batched_steps: u64,
}

pub(crate) struct State {
    pub closed: AtomicBool,
    pub devices: Devices,
    pub plans_built: AtomicU64,
    pub kernels_prepared: AtomicU64,
    pub binding_nanoseconds: AtomicU64,
    pub batched_steps: AtomicU64,
    table: Mutex<Table>,
    pub draws: Draws,
}

impl State {
    pub fn new(devices: Devices) -> State {
        State {
            closed: false.into(),
            devices,
            plans_built: 0.into(),
            kernels_prepared: 0.into(),
            binding_nanoseconds: 0.into(),
            batched_steps: 0.into(),
            table: Mutex::default(),
            draws: Draws::default(),
        }
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        ensure!(!self.closed.load(Relaxed), Closed, "the session is closed");
        Ok(())
    }

    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        let held = lock(&self.table).clear();
        drop(held);
    }

    pub fn stats(&self) -> Stats {
        let (live_handles, live_handle_bytes) = lock(&self.table).totals();
        let traffic = &self.devices.traffic;
        Stats {
            live_handles,
            live_handle_bytes,
            bytes_to_device: traffic.to_device.get(),
            bytes_to_host: traffic.to_host.get(),
            bytes_between_devices: traffic.between.get(),
            host_fallbacks: traffic.fallbacks(),
            plans_built: self.plans_built.load(Relaxed),
            kernels_prepared: self.kernels_prepared.load(Relaxed),
            binding_nanoseconds: self.binding_nanoseconds.load(Relaxed),
            batched_steps: self.batched_steps.load(Relaxed),
        }
    }
}
