//! Tensors to and from numpy arrays.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use hilt_core::{Buffer, DType, Element, Layout, Tensor, checked_len, ensure, error};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArray1, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict};

use crate::errors::Outcome;
use crate::{process, tensors};

/// Below this many bytes, a copy into numpy's own cached memory is faster than handing a buffer over.
const COPIED: usize = 512;

/// Keeps a buffer alive for the array that views it.
#[pyclass(frozen, module = "hilt._native")]
struct Storage(#[allow(dead_code, reason = "it is only held")] Tensor);

pub(crate) fn dtype_of(code: i32) -> Outcome<DType> {
    Ok(DType::from_code(code).ok_or_else(|| error!(InvalidType, "there is no dtype number {code}"))?)
}

/// The `hilt.DType`.
pub(crate) fn python_dtype(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    process::module(py, "hilt._graph.dtypes")?.call_method1("from_code", (dtype.code(),))
}

#[inline]
fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    static DESCRIPTORS: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] = [const { PyOnceLock::new() }; _];
    let make =
        || PyArrayDescr::new(py, python_dtype(py, dtype)?.getattr("as_numpy_dtype")?).map(Bound::unbind);
    Ok(DESCRIPTORS[dtype as usize].get_or_try_init(py, make)?.bind(py))
}

/// A tensor over the memory of `value`, if that is an array of `dtype` which kernels can read as it is.
#[inline]
pub(crate) fn borrow(value: &Bound<'_, PyAny>, dtype: DType) -> Outcome<Option<Tensor>> {
    let Ok(array) = value.cast_exact::<PyUntypedArray>() else { return Ok(None) };
    if dtype.is_object()
        || !array.is_c_contiguous()
        || !array.is_aligned()
        || !array.dtype().is_equiv_to(descriptor(value.py(), dtype)?)
    {
        return Ok(None);
    }
    let bytes = checked_len(array.shape())? * dtype.size();
    // SAFETY: the pointer is to a live array.
    let Some(data) =
        NonNull::new(unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() })
            .filter(|_| bytes > 0)
    else {
        return Ok(Some(Tensor::from_bytes(dtype, array.shape(), &[])?));
    };
    // SAFETY: the array is dense, aligned and of this dtype, and numpy neither frees nor resizes one that has
    // another reference.
    let tensor = unsafe {
        let buffer = Buffer::borrow(data, bytes, Box::new(value.clone().unbind()));
        Tensor::from_buffer(dtype, Layout::dense(array.shape()), Arc::new(buffer))
    };
    // numpy takes any byte but 0 as true, and kernels take only 1.
    match tensor
        .as_bytes()
        .filter(|bytes| dtype == DType::Bool && bytes.iter().fold(0, |all, byte| all | byte) > 1)
    {
        Some(bytes) => Ok(Some(Tensor::from_bytes(dtype, array.shape(), bytes)?)),
        None => Ok(Some(tensor)),
    }
}

/// An array that the Python layer has prepared: one that can be borrowed, or of `bytes` objects.
pub(crate) fn from_prepared(value: &Bound<'_, PyAny>, dtype: DType) -> Outcome<Tensor> {
    if dtype != DType::String {
        return Ok(
            borrow(value, dtype)?.ok_or_else(|| error!(InvalidType, "expected a dense {dtype} array"))?
        );
    }
    let shape: Vec<usize> = value.getattr("shape")?.extract()?;
    let string = |item: PyResult<Bound<'_, PyAny>>| {
        Ok(Arc::new(item?.cast::<PyBytes>()?.as_bytes().to_vec()) as Element)
    };
    let strings = value.getattr("flat")?.try_iter()?.map(string).collect::<PyResult<_>>()?;
    Ok(Tensor::from_objects(dtype, &shape, strings)?)
}

/// An array over `data`, or over new memory if that is null.
///
/// # Safety
/// `data` must be null, or hold the dense `tensor` for as long as the array lives.
unsafe fn new_array<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    data: *const u8,
    flags: i32,
) -> PyResult<Bound<'py, PyAny>> {
    let (descriptor, shape) = (descriptor(py, tensor.dtype())?.clone().into_dtype_ptr(), tensor.shape());
    // SAFETY: sizes fit `isize`, numpy only reads them, and it takes over the descriptor's reference.
    unsafe {
        let class = npyffi::get_type_object(py, NpyTypes::PyArray_Type);
        let (rank, sizes, data) =
            (shape.len() as i32, shape.as_ptr().cast_mut().cast(), data.cast_mut().cast());
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            class,
            descriptor,
            rank,
            sizes,
            null_mut(),
            data,
            flags,
            null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, array)
    }
}

/// An array that shares the memory of a dense tensor of numbers.
pub(crate) fn view(py: Python<'_>, tensor: Tensor, writable: bool) -> Outcome<Bound<'_, PyAny>> {
    ensure!(tensor.as_bytes().is_some(), InvalidType, "a {} tensor has no memory to share", tensor.dtype());
    // SAFETY: the array's base keeps the buffer alive, and takes over the storage's reference.
    unsafe {
        let array = new_array(py, &tensor, tensor.as_ptr(), if writable { NPY_ARRAY_WRITEABLE } else { 0 })?;
        let storage = Bound::new(py, Storage(tensor))?;
        if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), storage.into_ptr()) < 0 {
            return Err(PyErr::fetch(py).into());
        }
        Ok(array)
    }
}

/// A writable array that aliases nothing. A buffer with no other owner is handed over.
#[inline]
pub(crate) fn to_array(py: Python<'_>, mut tensor: Tensor) -> Outcome<Bound<'_, PyAny>> {
    if tensor.nbytes() > COPIED && !tensor.dtype().is_object() && tensor.is_sole_owner() {
        return view(py, tensor, true);
    }
    let Some(bytes) = tensor.as_bytes() else {
        let object = |element: &Element| match tensor.dtype() {
            DType::String => Ok(PyBytes::new(py, &element.bytes()).into_any().unbind()),
            _ => tensors::from_element(py, element).map(Bound::unbind),
        };
        let objects = PyArray1::from_vec(py, tensor.objects().map(object).collect::<PyResult<Vec<_>>>()?);
        return Ok(objects.call_method1("reshape", (tensor.shape().to_vec(),))?);
    };
    // SAFETY: the new array is dense, and of the tensor's dtype and shape.
    unsafe {
        let array = new_array(py, &tensor, null_mut(), 0)?;
        bytes.as_ptr().copy_to_nonoverlapping(
            (*npyffi::_PyArray_GET_ITEM_DATA(array.as_ptr().cast())).data.cast(),
            bytes.len(),
        );
        Ok(array)
    }
}

/// As [`to_array`], but a scalar is a numpy scalar or an object, as in TensorFlow.
#[inline]
pub(crate) fn to_value(py: Python<'_>, tensor: Tensor) -> Outcome<Bound<'_, PyAny>> {
    // SAFETY: the call takes over the array's reference, and returns a new one.
    unsafe {
        Ok(Bound::from_owned_ptr_or_err(
            py,
            PY_ARRAY_API.PyArray_Return(py, to_array(py, tensor)?.into_ptr().cast()),
        )?)
    }
}

/// `__array__`: a read-only view, unless a copy is asked for or needed.
pub(crate) fn array_protocol<'py>(
    py: Python<'py>,
    tensor: Tensor,
    dtype: Option<&Bound<'py, PyAny>>,
    copy: Option<bool>,
) -> Outcome<Bound<'py, PyAny>> {
    let objects = tensor.dtype().is_object();
    ensure!(!objects || copy != Some(false), "a {} tensor cannot be viewed without a copy", tensor.dtype());
    let array = if objects { to_array(py, tensor)? } else { view(py, tensor, false)? };
    let options = PyDict::new(py);
    options.set_item("copy", copy)?;
    Ok(process::module(py, "numpy")?.call_method("array", (array, dtype), Some(&options))?)
}
