//! The CPU as a [`Backend`].

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hilt_core::prim::{Elementwise, Program};
use hilt_core::schedule::{Operand, Schedule, Scheduler};
use hilt_core::{
    Backend, Cancel, Counter, Error, ErrorKind, Executable, Prim, Result, SideTask, Target, Tensor, Traffic,
};

use crate::executable::Prepared;
use crate::{Cpu, host, threads, update};

impl Cpu {
    /// Applies one primitive at once, to tensors of any dtype. A view stays a view.
    pub fn evaluate(&self, prim: &Prim, operands: &[Tensor], cancel: &Cancel) -> Result<Tensor> {
        operands.iter().try_for_each(Tensor::check_readable)?;
        if let Some(result) =
            host::evaluate(prim, operands, &|prim, plain| self.dense(self.evaluate(prim, plain, cancel)?))?
        {
            return Ok(result);
        }
        let mut scheduler = Scheduler::new(self.target());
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
            false => {
                self.compute(Scheduler::new(self.target()), &Operand::constant(tensor), &Cancel::default())
            }
        }
    }

    fn compute(&self, mut scheduler: Scheduler, result: &Operand, cancel: &Cancel) -> Result<Tensor> {
        let prepared = Prepared::new(self, &scheduler.finish([(result, 0)]))?;
        Ok(prepared.run(&[], cancel).map_err(|failure| failure.error)?.swap_remove(0))
    }
}

impl Backend for Cpu {
    fn target(&self) -> &'static dyn Target {
        self.isa.lasting()
    }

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

    fn threads(&self) -> usize {
        threads::available(self.threads)
    }

    fn side_by_side(&self, count: usize, cancel: &Cancel, task: &SideTask) -> Result<()> {
        if self.threads().min(count) < 2 {
            return (0..count).try_for_each(|index| cancel.check().and_then(|()| task(index, cancel)));
        }
        let stopped = AtomicBool::new(false);
        let own = cancel.for_parts(&stopped);
        let note = |error: &Error| _ = stopped.fetch_or(error.kind() == ErrorKind::Cancelled, Relaxed);
        threads::run(self.threads, count, cancel, &|index| {
            threads::alone(|| task(index, &own())).inspect_err(note)
        })
    }

    fn trim(&self) {
        self.pools.all().for_each(|pool| pool.trim());
    }
}
