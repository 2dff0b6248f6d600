//! What the Python layer and the tests need of the GPU back ends.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::errors::Outcome;
use crate::process;
use crate::running;

#[pyfunction]
pub(crate) fn set_package_roots(roots: Vec<PathBuf>) {
    hilt_gpu::cuda::set_package_roots(roots);
}

#[pyfunction]
pub(crate) fn finish_gpu_work(py: Python<'_>) -> Outcome<()> {
    running::wait(py, hilt_gpu::finish)
}

/// The CUDA C of each kernel that this process has generated, for any device.
#[pyfunction]
pub(crate) fn gpu_kernels() -> Vec<String> {
    hilt_gpu::kernels()
}

#[pyfunction]
pub(crate) fn compile_cuda(py: Python<'_>, kernels: &str, architecture: u32) -> Outcome<Vec<u8>> {
    Ok(process::detach(py, || hilt_gpu::cuda::compile(kernels, architecture))?)
}
