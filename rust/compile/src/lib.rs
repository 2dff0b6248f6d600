//! The compiler, between a finished trace and the kernels that run it. It knows no session and no kind of device:
//! what a back end can do is asked of its [`Target`](hilt_core::Target).
//!
//! [`Ir`] is the trace with lists of uses, and [`PASSES`] improve it. A fusion is a [`pattern`], which `rewrite`
//! finds and replaces. [`stages`] then says what runs together, a [`Segment`] binds each run of kernels to sizes, and
//! a [`Listing`] keeps what users are told of it all. [`batch`] makes a segment serve many runs at once.

#![forbid(unsafe_code)]

pub mod batch;
mod bind;
mod ir;
mod listing;
mod passes;
mod pattern;
mod print;
mod program;
mod quantize;
mod rewrite;
mod segment;
mod stages;
mod stored;

pub use bind::{Binder, Binding};
pub use ir::Ir;
pub use listing::{Listing, Reason, Refusal};
pub use passes::{PASSES, Pass};
pub use quantize::quantize;
pub use segment::Segment;
pub use stages::{Group, stages};
