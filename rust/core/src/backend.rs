//! What a device must do to run plans.

use crate::schedule::Schedule;
use crate::{Error, Prim, Result, Tensor, Tensors, Watch};

/// Prepares and runs kernels on one kind of device.
pub trait Backend: Send + Sync {
    /// Rearranges `weights`, the constant second operand of `prim`, for this back end's kernel. The result
    /// keeps the logical shape. `None` if the kernel wants them as they are.
    fn pack(&self, prim: &Prim, weights: &Tensor) -> Result<Option<Tensor>>;

    /// Chooses a kernel for each launch, so that running them decides nothing more.
    fn prepare(&self, schedule: &Schedule) -> Result<Box<dyn Executable>>;

    /// Gives cached memory back to the system.
    fn trim(&self);

    /// Gives cached memory back, and caches none from now on.
    fn close(&self);
}

/// A prepared [`Schedule`]. Many threads may run it at once.
pub trait Executable: Send + Sync {
    /// Runs the launches on dense `inputs` of the scheduled dtypes and shapes, and returns the outputs.
    fn run(&self, inputs: &[&Tensor], watch: &Watch) -> Result<Tensors, LaunchError>;
}

/// A failed run of an [`Executable`].
#[derive(Debug)]
pub struct LaunchError {
    /// The [`tag`](crate::schedule::Launch::tag) of the launch that failed, if one is to blame.
    pub tag: Option<usize>,
    /// The cause.
    pub error: Error,
}

impl From<Error> for LaunchError {
    fn from(error: Error) -> Self {
        LaunchError { tag: None, error }
    }
}
