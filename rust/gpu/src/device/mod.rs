//! A GPU as a [`Backend`], over any [`Driver`].

mod executable;
mod memory;
mod update;

use std::sync::{Arc, Mutex, OnceLock};

use hilt_core::prim::{Elementwise, Program};
use hilt_core::schedule::Schedule;
use hilt_core::{
    Backend, Cancel, Counter, DType, Device, Executable, Layout, Recycler, Result, Shape, Tensor, Traffic,
    WeakTensor,
};
use rustc_hash::FxHashMap;

use crate::driver::{Driver, Limits};
use crate::kernel::Kernel;
use crate::{check_process, lock};
use executable::{Counted, Prepared};
pub(crate) use memory::Memory;

/// The most memory that is kept for reuse.
const POOLED: usize = 4 << 30;

type Pipeline<D> = Arc<OnceLock<<D as Driver>::Pipeline>>;

/// What all the sessions of a process share of one device.
pub(crate) struct Shared<D: Driver> {
    pub device: Device,
    pub driver: D,
    limits: Limits,
    pool: Recycler<D::Block>,
    pipelines: Mutex<FxHashMap<Kernel, Pipeline<D>>>,
    /// By the hash of their bytes, so that plans and sessions hold a model's weights once.
    constants: Mutex<FxHashMap<(u128, DType), WeakTensor>>,
    #[allow(clippy::type_complexity, reason = "a program with its operands' types")]
    updates: Mutex<FxHashMap<(Arc<Program>, Vec<(DType, Shape)>), Arc<Prepared<D>>>>,
}

/// A device stays open until the process ends.
pub(crate) struct Gpu<D: Driver>(pub &'static Shared<D>);

impl<D: Driver> Gpu<D> {
    pub fn new(device: Device, driver: D) -> Self {
        Gpu(Box::leak(Box::new(Shared {
            device,
            limits: driver.limits(),
            driver,
            pool: Recycler::new(POOLED),
            pipelines: Mutex::default(),
            constants: Mutex::default(),
            updates: Mutex::default(),
        })))
    }
}

impl<D: Driver> Shared<D> {
    /// The kernels that it has been asked for.
    pub fn kernels(&self) -> Vec<Kernel> {
        lock(&self.pipelines).keys().cloned().collect()
    }

    /// It is compiled when it is first launched, where that can be interrupted.
    fn pipeline(&self, kernel: &Kernel) -> Pipeline<D> {
        let mut pipelines = lock(&self.pipelines);
        let known = pipelines.get(kernel).cloned();
        known.unwrap_or_else(|| pipelines.entry(kernel.clone()).or_default().clone())
    }

    fn constant(&'static self, tensor: &Tensor, moved: &Counter) -> Result<Tensor> {
        check_process()?;
        if tensor.gpu() == Some(self.device) {
            return Ok(tensor.clone());
        }
        let span = tensor.layout().span();
        let spanned = tensor.view(Layout { offset: span.start, ..Layout::dense(&[span.len()]) });
        let key = (xxhash_rust::xxh3::xxh3_128(memory::bytes_of(&spanned)?), tensor.dtype());
        let known = lock(&self.constants).get(&key).and_then(WeakTensor::upgrade);
        let uploaded = known.map_or_else(|| self.upload(&spanned, false, moved), Ok)?;
        let mut constants = lock(&self.constants);
        if constants.len() == constants.capacity() {
            constants.retain(|_, constant| constant.is_alive());
        }
        constants.insert(key, uploaded.downgrade());
        Ok(uploaded.view(tensor.layout().within_span()))
    }
}

impl<D: Driver> Backend for Gpu<D> {
    fn target(&self) -> &'static dyn hilt_core::Target {
        &crate::target::Shaders
    }

    fn upload(&self, tensor: Tensor, moved: &Counter) -> Result<Tensor> {
        // The host keeps what could be a size or a condition, so that it need not wait to read that back.
        self.0.upload(&tensor, tensor.may_decide(), moved)
    }

    fn constant(&self, tensor: &Tensor, moved: &Counter) -> Result<Tensor> {
        self.0.constant(tensor, moved)
    }

    fn prepare(&self, schedule: &Schedule, traffic: &Arc<Traffic>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Counted(Prepared::new(self.0, schedule, &traffic.to_device)?, traffic.clone())))
    }

    fn update(
        &self,
        program: &Arc<Program>,
        target: &mut Tensor,
        operands: &[Tensor],
        traffic: &Arc<Traffic>,
    ) -> Result<()> {
        self.0.update(program, target, operands, traffic)
    }

    fn scatter(
        &self,
        op: Option<Elementwise>,
        target: &mut Tensor,
        rows: &[i64],
        updates: &Tensor,
        traffic: &Arc<Traffic>,
    ) -> Result<()> {
        self.0.scatter(op, target, rows, updates, traffic)
    }

    fn trim(&self) {
        if check_process().is_ok() {
            self.0.pool.trim();
            // A driver frees a block only once it has seen the work on it end. A lost one has none.
            _ = self.0.driver.finish(&Cancel::default());
        }
    }
}
