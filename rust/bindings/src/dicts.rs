//! Maps to and from dicts.

use std::sync::Arc;

use hilt_core::{DType, Element, Maps, Scalar, Tensor, error};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};

use crate::errors::Outcome;

fn objects<'py>(py: Python<'py>, tensor: &Tensor) -> Outcome<Vec<Bound<'py, PyAny>>> {
    fn numbers<'py, T: Scalar + IntoPyObject<'py>>(
        py: Python<'py>,
        tensor: &Tensor,
    ) -> Outcome<Vec<Bound<'py, PyAny>>> {
        Ok(tensor.as_slice::<T>()?.iter().map(|&x| x.into_bound_py_any(py)).collect::<PyResult<_>>()?)
    }
    let text = |string: &Element| PyString::new(py, &String::from_utf8_lossy(&string.bytes())).into_any();
    match tensor.dtype() {
        DType::String => Ok(tensor.objects().map(text).collect()),
        DType::I64 => numbers::<i64>(py, tensor),
        DType::F64 => numbers::<f64>(py, tensor),
        _ => numbers::<f32>(py, tensor),
    }
}

/// A dict, or a list of dicts that share their keys' objects.
pub(crate) fn to_python<'py>(py: Python<'py>, maps: &Maps) -> Outcome<Bound<'py, PyAny>> {
    let (keys, mut values) = (objects(py, maps.keys())?, objects(py, maps.values())?.into_iter());
    let mut next = || {
        let dict = PyDict::new(py);
        keys.iter().zip(&mut values).try_for_each(|(key, value)| dict.set_item(key, value)).and(Ok(dict))
    };
    Ok(match *maps.values().shape() {
        [rows, _] => PyList::new(py, (0..rows).map(|_| next()).collect::<PyResult<Vec<_>>>()?)?.into_any(),
        _ => next()?.into_any(),
    })
}

/// `items` as `int64`s, `float64`s or strings: the first that takes them all.
fn vector(items: &Bound<'_, PyList>) -> Option<Tensor> {
    let shape = [items.len()];
    if let Ok(ints) = items.extract::<Vec<i64>>() {
        return Tensor::from_slice(&shape, &ints).ok();
    } else if let Ok(floats) = items.extract::<Vec<f64>>() {
        return Tensor::from_slice(&shape, &floats).ok();
    }
    let texts = items.extract::<Vec<String>>().ok()?;
    let strings = texts.into_iter().map(|text| Arc::new(text.into_bytes()) as Element);
    Tensor::from_objects(DType::String, &shape, strings.collect()).ok()
}

/// The `resource` scalar that holds `dict`.
pub(crate) fn from_python(dict: &Bound<'_, PyDict>) -> Outcome<Tensor> {
    let [keys, values] = [dict.keys(), dict.values()].map(|items| vector(&items));
    let keys = keys.filter(|keys| keys.dtype() != DType::F64);
    let keys = keys.ok_or_else(|| error!(InvalidType, "a map's keys must be all int64 or all str"))?;
    let values =
        values.ok_or_else(|| error!(InvalidType, "a map's values must be all numbers or all str"))?;
    Ok(Maps::new(keys, values)?.into_scalar()?)
}
