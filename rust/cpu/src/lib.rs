//! Hilt's CPU back end: SIMD kernels chosen at run time, a thread pool, and pooled memory.

mod backend;
mod call;
mod executable;
mod gemm;
mod host;
mod kernels;
mod map;
mod number;
mod simd;
mod strided;
mod threads;
mod update;

pub use backend::Cpu;
pub use simd::InstructionSet;
