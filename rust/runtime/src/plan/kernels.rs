//! A run of kernels, and its bindings to the sizes that it has met.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use hilt_compile::{Binder, Binding, Segment};
use hilt_core::{Cancel, LaunchError, Result, Tensor, error};

use super::Memo;
use super::batching::Batching;
use crate::{Context, lock};

pub(crate) struct Kernels<const BINDINGS: usize = 16> {
    pub segment: Segment,
    bindings: Memo<Arc<Binding>, BINDINGS>,
    /// The last binding's workings, once sizes are seen to vary.
    latest: Mutex<Option<Box<Binder>>>,
    batching: OnceLock<Box<Batching>>,
}

impl<const BINDINGS: usize> Kernels<BINDINGS> {
    pub fn new(segment: Segment) -> Self {
        let bindings = Memo::new(segment.by_value.clone());
        Kernels { bindings, segment, latest: Mutex::default(), batching: OnceLock::new() }
    }

    pub fn batching(&self) -> &Batching {
        self.batching.get_or_init(|| Box::new(Batching::new(&self.segment)))
    }

    /// Whether `input` is on another GPU. A call's results are wherever its body has left them.
    #[inline]
    pub fn is_elsewhere(&self, input: &Tensor) -> bool {
        input.gpu().is_some_and(|gpu| gpu != self.segment.device)
    }

    /// The binding for `inputs`, which is made if it is not known.
    #[inline]
    pub fn binding(
        &self,
        context: &Context,
        inputs: &[&Tensor],
        cancel: &Cancel,
    ) -> Result<Arc<Binding>, LaunchError> {
        self.cached(inputs).map_or_else(|| self.bind(context, inputs, cancel), Ok)
    }

    #[inline]
    pub fn cached(&self, inputs: &[&Tensor]) -> Option<Arc<Binding>> {
        self.bindings.get(&self.bindings.key(inputs.iter().copied())?)
    }

    /// Works out sizes, views, memory and kernels for `inputs`. An error's tag is the entry to blame.
    fn bind(
        &self,
        context: &Context,
        inputs: &[&Tensor],
        cancel: &Cancel,
    ) -> Result<Arc<Binding>, LaunchError> {
        let (segment, devices, start) = (&self.segment, context.devices(), Instant::now());
        // A borrowed input may change meanwhile, so the binding and its key are both made from one copy.
        let fix = |(index, &input): (usize, &&Tensor)| match segment.by_value.contains(&index) {
            true if input.gpu().is_some() => devices.to_host(input, cancel),
            true => input.copy(),
            false => Ok(input.clone()),
        };
        let inputs: Vec<Tensor> = inputs.iter().enumerate().map(fix).collect::<Result<_>>()?;
        let key =
            self.bindings.key(inputs.iter()).ok_or_else(|| error!(Internal, "a size is not on the host"))?;
        if let Some(binding) = self.bindings.get(&key) {
            return Ok(binding);
        }
        let (backend, latest) = (devices.backend(segment.device)?, lock(&self.latest).take());
        let binder = match latest {
            Some(binder) => binder.again(segment, &inputs, backend, &devices.traffic, cancel)?,
            None => Binder::new(segment, &inputs, backend, &devices.traffic, cancel)?,
        };
        let binding = binder.binding.clone();
        context.state.kernels_prepared.fetch_add(binding.prepared as u64, Relaxed);
        if !self.bindings.is_empty() {
            *lock(&self.latest) = Some(Box::new(binder));
        }
        let binding = self.bindings.insert(key, binding);
        context.state.binding_nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        Ok(binding)
    }
}
