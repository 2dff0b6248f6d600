//! Files of tensors.

use std::path::PathBuf;

use hilt_core::{Result, Tensor};
use hilt_runtime::tensor_file::{self, Contents, Notes};
use hilt_runtime::{Feed, Value};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::arrays;
use crate::context::Scope;
use crate::errors::{Outcome, guarded};
use crate::process;
use crate::tensors::{EagerBase, PyHandle, wrap_all};

/// `tensors` are eager ones, or handles.
#[pyfunction]
pub(crate) fn write_tensors(
    py: Python<'_>,
    path: PathBuf,
    names: Vec<String>,
    tensors: Vec<Bound<'_, PyAny>>,
    notes: Notes,
) -> Outcome<()> {
    let download = |tensor: &Bound<'_, PyAny>| match tensor.cast::<PyHandle>() {
        Ok(handle) => handle.get().download(py),
        Err(_) => tensor.cast::<EagerBase>().map_err(PyErr::from)?.get().download(py),
    };
    let values = tensors.iter().map(download).collect::<Outcome<Vec<Tensor>>>()?;
    let named: Vec<_> = names.into_iter().zip(values).collect();
    guarded(|| Ok(process::detach(py, || tensor_file::write(&path, &named, notes))?))
}

/// Those called `names` as eager tensors, and the names of all.
#[pyfunction]
pub(crate) fn read_tensors(
    py: Python<'_>,
    path: PathBuf,
    names: Vec<String>,
) -> Outcome<(Bound<'_, PyList>, Vec<String>)> {
    guarded(|| {
        let scope = Scope::current();
        let upload = |tensor| Value::new(scope.context()?, Feed::Host(tensor), scope.device, false);
        let Contents { tensors, present, .. } =
            process::detach(py, || tensor_file::read(&path, Some(&names)))?;
        Ok((wrap_all(py, tensors.into_iter().map(upload).collect::<Result<Vec<_>>>()?)?, present))
    })
}

/// Every name, every tensor as an array, and the metadata.
#[pyfunction]
pub(crate) fn read_arrays(
    py: Python<'_>,
    path: PathBuf,
) -> Outcome<(Vec<String>, Vec<Bound<'_, PyAny>>, Notes)> {
    guarded(|| {
        let Contents { tensors, present, notes } = process::detach(py, || tensor_file::read(&path, None))?;
        Ok((
            present,
            tensors.into_iter().map(|tensor| arrays::to_array(py, tensor)).collect::<Outcome<_>>()?,
            notes,
        ))
    })
}

#[pyfunction]
pub(crate) fn replace_file(path: PathBuf, contents: &[u8]) -> Outcome<()> {
    Ok(tensor_file::replace(&path, contents)?)
}
