//! Hilt's GPU back ends.
//!
//! `lower` turns a schedule into a `script` of dispatches, `kernel` writes their code, and `device` runs them
//! and owns the memory. All of that is shared: a `driver`, `wgpu` or `cuda`, only allocates, copies, compiles
//! and launches.

pub mod cuda;
mod device;
mod driver;
mod kernel;
mod lower;
mod registry;
mod script;
#[cfg(test)]
mod tests;
mod wgpu;

use hilt_core::lock;
use registry::check_process;
pub use registry::{describe, finish, kernels, list, open};
