//! Counting what moves between the host and devices.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::lock;

/// A total that many threads add to. Every function that copies to or from a device takes one.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds `amount`.
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    /// The total so far.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One session's counters.
#[derive(Default)]
pub struct Traffic {
    /// Bytes from the host to a device.
    pub to_device: Counter,
    /// Bytes from a device to the host.
    pub to_host: Counter,
    /// Bytes from one device to another.
    pub between: Counter,
    fallbacks: Counter,
    /// Why each kind of op has fallen back, and how many of these have been reported.
    causes: Mutex<(Vec<String>, usize)>,
}

impl Traffic {
    /// Counts an op that ran on the CPU because of `cause`.
    pub fn fall_back(&self, cause: &str) {
        self.fallbacks.add(1);
        let (causes, _) = &mut *lock(&self.causes);
        if !causes.iter().any(|known| known == cause) {
            causes.push(cause.into());
        }
    }

    /// How many ops have fallen back.
    #[inline]
    pub fn fallbacks(&self) -> u64 {
        self.fallbacks.get()
    }

    /// The causes of fallbacks that no earlier call has returned.
    pub fn new_causes(&self) -> Vec<String> {
        let (causes, reported) = &mut *lock(&self.causes);
        causes[std::mem::replace(reported, causes.len())..].to_vec()
    }
}
