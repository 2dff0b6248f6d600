//! The CPU as a [`Backend`].

use std::sync::{Arc, LazyLock};

use hilt_core::prim::{Elementwise, Program};
use hilt_core::schedule::{Operand, Schedule, Scheduler};
use hilt_core::{Backend, Cancel, Counter, Executable, Pool, Prim, Result, Tensor, Traffic};

use crate::executable::Prepared;
use crate::{InstructionSet, gemm, host, update};

/// Runs kernels on the host. Clones share one pool of memory; all share the process's worker threads.
#[derive(Clone)]
pub struct Cpu {
    pub(crate) isa: InstructionSet,
    pub(crate) threads: usize,
    pub(crate) pool: Option<Arc<Pool>>,
}

impl Cpu {
    /// Uses `isa`, and at most `threads` threads; by default, one for each core that the process may use.
    pub fn new(isa: InstructionSet, threads: Option<usize>) -> Cpu {
        let threads = threads.unwrap_or(usize::MAX).clamp(1, hilt_core::process::cores());
        Cpu { isa, threads, pool: Some(Arc::default()) }
    }

    /// One thread and no cached memory, for small constants outside any session.
    pub fn plain() -> &'static Cpu {
        static PLAIN: LazyLock<Cpu> =
            LazyLock::new(|| Cpu { isa: InstructionSet::best(), threads: 1, pool: None });
        &PLAIN
    }

    /// This back end without its pool, for results that are kept rather than recycled.
    pub fn unpooled(&self) -> Cpu {
        Cpu { pool: None, ..self.clone() }
    }

    /// Applies one primitive at once, to tensors of any dtype. A view stays a view.
    pub fn evaluate(&self, prim: &Prim, operands: &[Tensor], cancel: &Cancel) -> Result<Tensor> {
        operands.iter().try_for_each(Tensor::check_readable)?;
        if let Some(result) = host::evaluate(self, prim, operands, cancel)? {
            return Ok(result);
        }
        let mut scheduler = Scheduler::for_cpu();
        let operands: Vec<Operand> = operands.iter().cloned().map(Operand::constant).collect();
        let result = scheduler.apply(prim, &operands.iter().collect::<Vec<_>>(), 0)?;
        result.value().map_or_else(|| self.compute(scheduler, &result, cancel), Ok)
    }

    /// `tensor` in row-major order with no gaps. It is copied only if it is not so already.
    #[inline]
    pub fn dense(&self, tensor: Tensor) -> Result<Tensor> {
        match tensor.layout().is_dense() {
            true => Ok(tensor),
            false if tensor.dtype().is_object() => tensor.copy(),
            false => self.compute(Scheduler::for_cpu(), &Operand::constant(tensor), &Cancel::default()),
        }
    }

    /// Rearranges `weights`, the constant second operand of `prim`, for its kernel. The result keeps the
    /// logical shape. `None` if the kernel wants them as they are.
    pub fn pack(&self, prim: &Prim, weights: &Tensor) -> Result<Option<Tensor>> {
        weights.check_readable()?;
        gemm::prepack(self.isa, prim, weights)
    }

    /// Gives cached memory back, and caches none from now on.
    pub fn close(&self) {
        self.pool.iter().for_each(|pool| pool.close());
    }

    fn compute(&self, scheduler: Scheduler, result: &Operand, cancel: &Cancel) -> Result<Tensor> {
        let prepared = Prepared::new(self, &scheduler.finish([(result, 0)]))?;
        Ok(prepared.run(&[], cancel).map_err(|failure| failure.error)?.swap_remove(0))
    }
}

impl Backend for Cpu {
    #[inline]
    fn upload(&self, tensor: Tensor, moved: &Counter) -> Result<Tensor> {
        moved.add(tensor.nbytes());
        Ok(tensor)
    }

    fn constant(&self, tensor: &Tensor, _: &Counter) -> Result<Tensor> {
        Ok(tensor.clone())
    }

    fn prepare(&self, schedule: &Schedule, _: &Arc<Traffic>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Prepared::new(self, schedule)?))
    }

    fn update(
        &self,
        program: &Arc<Program>,
        target: &mut Tensor,
        operands: &[Tensor],
        _: &Arc<Traffic>,
    ) -> Result<()> {
        update::update(self, program, target, operands)
    }

    fn scatter(
        &self,
        op: Option<Elementwise>,
        target: &mut Tensor,
        rows: &[i64],
        updates: &Tensor,
        _: &Arc<Traffic>,
    ) -> Result<()> {
        update::scatter(self, op, target, rows, updates)
    }

    fn trim(&self) {
        self.pool.iter().for_each(|pool| pool.trim());
    }
}
