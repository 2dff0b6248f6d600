//! The CPU as a [`Backend`].

use std::sync::{Arc, LazyLock};

use hilt_core::schedule::{Operand, Schedule, Scheduler};
use hilt_core::{Backend, Executable, Pool, Prim, Result, Tensor, Watch};

use crate::executable::Prepared;
use crate::{Level, gemm, host, threads};

/// Runs kernels on the host. Clones share one pool of memory; all share the process's worker threads.
#[derive(Clone)]
pub struct Cpu {
    pub(crate) level: Level,
    pub(crate) threads: usize,
    pub(crate) pool: Option<Arc<Pool>>,
}

impl Cpu {
    /// Uses `level`, and at most `threads` threads; by default, one for each core that the process may use.
    pub fn new(level: Level, threads: Option<usize>) -> Cpu {
        let threads = threads.unwrap_or(usize::MAX).clamp(1, threads::cores());
        Cpu { level, threads, pool: Some(Arc::default()) }
    }

    /// One thread and no cached memory, for small constants outside any session.
    pub fn plain() -> &'static Cpu {
        static PLAIN: LazyLock<Cpu> = LazyLock::new(|| Cpu { level: Level::best(), threads: 1, pool: None });
        &PLAIN
    }

    /// This back end without its pool, for results that are kept rather than recycled.
    pub fn unpooled(&self) -> Cpu {
        Cpu { pool: None, ..self.clone() }
    }

    /// Applies one primitive at once, to tensors of any dtype. A view stays a view.
    pub fn evaluate(&self, prim: &Prim, operands: &[Tensor], watch: &Watch) -> Result<Tensor> {
        if let Some(result) = host::evaluate(self, prim, operands, watch)? {
            return Ok(result);
        }
        let mut scheduler = Scheduler::default();
        let operands: Vec<Operand> = operands.iter().cloned().map(Operand::constant).collect();
        let result = scheduler.apply(prim, &operands.iter().collect::<Vec<_>>(), 0)?;
        result.value().map_or_else(|| self.compute(scheduler, &result, watch), Ok)
    }

    /// `tensor` in row-major order with no gaps. It is copied only if it is not so already.
    #[inline]
    pub fn dense(&self, tensor: Tensor) -> Result<Tensor> {
        match tensor.layout().is_dense() {
            true => Ok(tensor),
            false if tensor.dtype().is_object() => tensor.copy(),
            false => self.compute(Scheduler::default(), &Operand::constant(tensor), &Watch::default()),
        }
    }

    fn compute(&self, scheduler: Scheduler, result: &Operand, watch: &Watch) -> Result<Tensor> {
        let prepared = Prepared::new(self, &scheduler.finish([(result, 0)]))?;
        Ok(prepared.run(&[], watch).map_err(|failure| failure.error)?.swap_remove(0))
    }
}

impl Backend for Cpu {
    fn pack(&self, prim: &Prim, weights: &Tensor) -> Result<Option<Tensor>> {
        gemm::prepack(self.level, prim, weights)
    }

    fn prepare(&self, schedule: &Schedule) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Prepared::new(self, schedule)?))
    }

    fn trim(&self) {
        self.pool.iter().for_each(|pool| pool.trim());
    }

    fn close(&self) {
        self.pool.iter().for_each(|pool| pool.close());
    }
}
