//! DLPack, for the host's memory and CUDA's. numpy reads what other libraries hold on the host.

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
};
use dlpark::metadata::Dynamic;
use dlpark::python::consumer::stream;
use dlpark::python::{CudaStreamRequest, DlpackStream, ExportAbi, ExportRequest, StreamArg, from_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use hilt_core::{DType, Device, DeviceKind, Layout, Shape, Tensor, checked_len, ensure, error};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::errors::Outcome;
use crate::process;

fn data_type(dtype: DType) -> Option<DLDataType> {
    let code = match dtype {
        DType::Bool => DLDataTypeCode::BOOL,
        DType::BF16 => DLDataTypeCode::BFLOAT,
        _ if dtype.is_float() => DLDataTypeCode::FLOAT,
        _ if dtype.is_unsigned() => DLDataTypeCode::UINT,
        _ if dtype.is_int() => DLDataTypeCode::INT,
        _ => return None,
    };
    Some(DLDataType::scalar(code, 8 * dtype.size() as u8))
}

/// No other library can reach wgpu's memory, so its tensors are offered as copies on the host.
fn offered_on(tensor: &Tensor) -> DLDevice {
    match tensor.gpu() {
        Some(Device { kind: DeviceKind::Cuda, index }) => DLDevice::cuda(index.into()),
        _ => DLDevice::CPU,
    }
}

/// `__dlpack_device__`.
pub(crate) fn device(tensor: &Tensor) -> (u32, i32) {
    let DLDevice { device_type, device_id } = offered_on(tensor);
    (device_type.0, device_id)
}

fn refusal(cause: impl ToString) -> PyErr {
    PyBufferError::new_err(cause.to_string())
}

/// `__dlpack__`: a copy, unless `copy` is false. `download` gives the tensor on the host.
pub(crate) fn export<'py>(
    py: Python<'py>,
    tensor: Tensor,
    request: ExportRequest<'py>,
    download: impl FnOnce() -> Outcome<Tensor>,
) -> Outcome<Bound<'py, PyAny>> {
    let dtype = data_type(tensor.dtype());
    let dtype =
        dtype.ok_or_else(|| error!(InvalidType, "a {} tensor has no memory to share", tensor.dtype()))?;
    let (own, copied) = (offered_on(&tensor), request.copy() != Some(false));
    let device = request.device().unwrap_or(own);
    let leaves_gpu = tensor.gpu().is_some() && device == DLDevice::CPU;
    if device != own && !leaves_gpu {
        return Err(refusal("a tensor is exported where it is, or to the host").into());
    } else if leaves_gpu && !copied {
        return Err(refusal("a tensor on a GPU cannot reach the host without a copy").into());
    } else if own == DLDevice::CPU && request.stream().is_some() {
        return Err(refusal("the host has no streams").into());
    }
    let tensor = match (leaves_gpu, copied) {
        (true, _) => download()?,
        (_, true) => process::detach(py, || tensor.copy())?,
        _ => tensor,
    };
    let address = if device == DLDevice::CPU {
        tensor.as_ptr() as u64
    } else {
        let stream = match request.cuda_stream()? {
            CudaStreamRequest::NoSync => None,
            CudaStreamRequest::Omitted | CudaStreamRequest::LegacyDefault => Some(1),
            CudaStreamRequest::PerThreadDefault => Some(2),
            CudaStreamRequest::Pointer(stream) => Some(stream),
        };
        // SAFETY: by the protocol, the consumer names a stream of its own.
        unsafe { hilt_gpu::cuda::export(&tensor, stream)? }
    };
    let flags = if copied { DlpackFlags::IS_COPIED } else { DlpackFlags::empty() };
    Ok(match request.abi() {
        ExportAbi::Legacy => {
            manage::<DLManagedTensor>(tensor, device, dtype, address, flags)?.into_pyobject(py)?
        }
        ExportAbi::Versioned => {
            manage::<DLManagedTensorVersioned>(tensor, device, dtype, address, flags)?.into_pyobject(py)?
        }
    })
}

fn manage<M: ManagedTensorBase>(
    tensor: Tensor,
    device: DLDevice,
    dtype: DLDataType,
    address: u64,
    flags: DlpackFlags,
) -> PyResult<Managed<M>> {
    let prepared = Dynamic::compact(tensor.shape()).prepare_as::<M>().map_err(refusal)?;
    let mut managed = prepared.initialize(Box::new(tensor));
    managed.set_device(device).set_dtype(dtype).set_data(address as _);
    // SAFETY: it describes the dense tensor that it holds, and a copy has no other owner.
    unsafe {
        managed.set_flags_unchecked(flags);
        Ok(managed.finish())
    }
}

/// Hilt's stream on one device.
struct Stream(usize);

// SAFETY: the stream lives as long as the process, and the tensor is read only in it.
unsafe impl DlpackStream for Stream {
    fn as_python_arg(&self, _: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(self.0 as _))
    }
}

/// A copy of `value` on its own device, if it is another library's tensor in CUDA's memory.
pub(crate) fn import(value: &Bound<'_, PyAny>) -> Outcome<Option<Tensor>> {
    let py = value.py();
    let Some(method) = value.getattr_opt(pyo3::intern!(py, "__dlpack_device__"))? else { return Ok(None) };
    let (kind, index): (u32, u16) = method.call0()?.extract()?;
    if ![DLDeviceType::CUDA, DLDeviceType::CUDAMANAGED].contains(&DLDeviceType(kind)) {
        return Ok(None);
    }
    let device = Device { kind: DeviceKind::Cuda, index };
    let imported = from_dlpack(value.as_borrowed(), Some(&Stream(hilt_gpu::cuda::stream(device)?)), None)?;
    let malformed =
        |cause: dlpark::tensor::Error| error!(InvalidArgument, "the DLPack tensor is malformed: {cause}");
    let given = imported.validate().map_err(malformed)?;
    let dtype = DType::ALL
        .iter()
        .copied()
        .find(|&dtype| data_type(dtype).is_some_and(|own| own.matches(given.dtype())));
    let dtype =
        dtype.ok_or_else(|| error!(InvalidType, "Hilt has no dtype for DLPack's {:?}", given.dtype()))?;
    let shape: Shape = given.shape().iter().map(|&size| size as usize).collect();
    if checked_len(&shape)? == 0 {
        return Ok(Some(Tensor::empty(dtype, &shape)?));
    }
    // A stride may be negative, so positions are counted from far below the first element.
    const BELOW: usize = 1 << 48;
    let strides =
        given.strides_or_compact().map_err(malformed)?.iter().map(|&stride| stride as isize).collect();
    let layout = Layout { shape, strides, offset: BELOW };
    ensure!(layout.fits(2 * BELOW), "the DLPack tensor's strides reach too far");
    let first = (given.data_ptr() as u64).wrapping_add(given.byte_offset());
    // SAFETY: the producer vouches for its view, has made the stream wait, and is held until the copy is
    // done.
    Ok(Some(process::detach(py, || unsafe { hilt_gpu::cuda::import(device, first, dtype, &layout) })?))
}
