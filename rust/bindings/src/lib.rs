//! `hilt._native`: array conversion, and the calls that are too hot for Python. `python/hilt` holds the rest
//! of the API, and `_native.pyi` there describes this module.

/// The docstring that `_native.pyi` has for this name. See `build.rs`.
macro_rules! stub_doc {
    ($name:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/", $name))
    };
}

mod arrays;
mod call_lock;
mod callable;
mod checkpoints;
mod context;
mod debug;
mod dicts;
mod dlpack;
mod eager;
mod errors;
mod feeds;
mod fetches;
mod files;
mod function;
mod gpu;
mod graph;
mod handle;
mod models;
mod nests;
mod op;
mod partial;
mod process;
mod profile;
mod running;
mod session;
mod step_many;
mod stream;
mod tensors;
mod ticket;

use pyo3::prelude::*;

/// Hilt's native core. Private: use the `hilt` package.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::callable::{PyCallable, StopFlag};
    #[pymodule_export]
    use super::checkpoints::{
        PyCheckpoint, latest_checkpoint, listed_checkpoints, read_checkpoint, write_checkpoint,
    };
    #[pymodule_export]
    use super::context::{PyContext, build_graphs_by_default, set_scope};
    #[pymodule_export]
    use super::debug::PyStepper;
    #[pymodule_export]
    use super::dlpack::read_dlpack;
    #[pymodule_export]
    use super::eager::to_eager;
    #[pymodule_export]
    use super::files::{read_arrays, read_tensors, replace_file, write_tensors};
    #[pymodule_export]
    use super::function::PyFunction;
    #[pymodule_export]
    use super::gpu::{compile_cuda, finish_gpu_work, gpu_kernels, set_package_roots};
    #[pymodule_export]
    use super::graph::device_name;
    #[pymodule_export]
    use super::handle::{decode_resource, encode_resource, handle_device};
    #[pymodule_export]
    use super::models::{PyImported, check_graph_def, import_graph, load_model};
    #[pymodule_export]
    use super::nests::{Keep, NestedFetches, keep, leaves, rebuild};
    #[pymodule_export]
    use super::op::PyOp;
    #[pymodule_export]
    use super::partial::PyPartialRun;
    #[pymodule_export]
    use super::process::begin_exit;
    #[pymodule_export]
    use super::running::watch_runs;
    #[pymodule_export]
    use super::session::{cores, describe_devices, list_devices};
    #[pymodule_export]
    use super::stream::{PySnapshot, PyStream};
    #[pymodule_export]
    use super::tensors::PyHandle;
    #[pymodule_export]
    use super::ticket::{Ticket, run_if_quick, run_tickets};

    /// Python's errors name the class that defines a method, so each base class has its public subclass's name.
    #[pymodule_init]
    fn add_base_classes(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let py = module.py();
        module.add("EagerBase", py.get_type::<super::tensors::EagerBase>())?;
        module.add("GraphBase", py.get_type::<super::graph::GraphBase>())?;
        module.add("NodeBase", py.get_type::<super::graph::NodeBase>())?;
        module.add("Session", py.get_type::<super::session::SessionBase>())?;
        module.add("TensorBase", py.get_type::<super::graph::TensorBase>())
    }
}
