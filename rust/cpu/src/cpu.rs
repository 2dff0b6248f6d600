//! The instruction set, threads and memory that kernels run with.

use std::sync::LazyLock;

use crate::pools::Pools;
use crate::simd::InstructionSet;

/// Runs kernels on the host. Clones share their pools of memory; all share the process's worker threads.
#[derive(Clone)]
pub struct Cpu {
    pub(crate) isa: InstructionSet,
    pub(crate) threads: usize,
    pub(crate) pools: Pools,
}

impl Cpu {
    /// Uses `isa`, and at most `threads` threads; by default, one for each core that the process may use.
    pub fn new(isa: InstructionSet, threads: Option<usize>) -> Cpu {
        let threads = threads.unwrap_or(usize::MAX).clamp(1, hilt_core::process::cores());
        Cpu { isa, threads, pools: Pools::new(threads) }
    }

    /// One thread and no cached memory, for small constants outside any session.
    pub fn plain() -> &'static Cpu {
        static PLAIN: LazyLock<Cpu> =
            LazyLock::new(|| Cpu { isa: InstructionSet::best(), threads: 1, pools: Pools::default() });
        &PLAIN
    }

    /// This back end without its pool, for results that are kept rather than recycled.
    pub fn unpooled(&self) -> Cpu {
        Cpu { pools: Pools::default(), ..self.clone() }
    }

    /// Gives cached memory back, and caches none from now on.
    pub fn close(&self) {
        self.pools.all().for_each(|pool| pool.close());
    }
}
