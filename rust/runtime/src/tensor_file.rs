//! Named tensors in a safetensors file. Its metadata holds a CRC-32C of each, under `crc32c:<name>`.

use std::collections::HashMap;
use std::path::Path;

use hilt_core::{DType, Error, Result, Tensor, ensure, error, replace_file};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

const DTYPES: [(DType, Dtype); 18] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F8E4M3FN, Dtype::F8_E4M3),
    (DType::F8E4M3FNUZ, Dtype::F8_E4M3FNUZ),
    (DType::F8E5M2, Dtype::F8_E5M2),
    (DType::F8E5M2FNUZ, Dtype::F8_E5M2FNUZ),
    (DType::F8E8M0, Dtype::F8_E8M0),
];

/// Further entries of the metadata.
pub type Notes = HashMap<String, String>;

fn checksum(name: &str, bytes: &[u8]) -> (String, String) {
    (format!("crc32c:{name}"), format!("{:08x}", crc32c::crc32c(bytes)))
}

fn encode(tensors: &[(String, Tensor)], notes: Notes) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        ensure!(name != "__metadata__", "safetensors reserves the name {name:?}");
        let dtype = DTYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()).map(|(_, dtype)| *dtype);
        let unstorable = || error!(Unimplemented, "safetensors cannot hold {name:?}, which is {tensor:?}");
        let (dtype, bytes) = dtype.zip(tensor.as_bytes()).ok_or_else(unstorable)?;
        views.push((name, TensorView::new(dtype, tensor.shape().into(), bytes).map_err(|_| unstorable())?));
    }
    let metadata = views.iter().map(|(name, view)| checksum(name, view.data())).chain(notes).collect();
    // The library writes a malformed header for metadata without tensors.
    safetensors::serialize(views, (!tensors.is_empty()).then_some(metadata))
        .map_err(|cause| error!(InvalidArgument, "{cause}"))
}

/// Replaces the file at `path` in one step, or leaves it as it was.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let replace = || {
        ensure!(path.is_file() || !path.exists(), "it is not a regular file");
        // Through a symbolic link, it is the target that is replaced.
        Ok(replace_file(path.canonicalize().as_deref().unwrap_or(path), bytes)?)
    };
    replace().map_err(|error: Error| error.about(format_args!("cannot write {path:?}")))
}

/// [Replaces](replace) the file at `path` with these dense tensors.
pub fn write(path: &Path, tensors: &[(String, Tensor)], notes: Notes) -> Result<()> {
    replace(
        path,
        &encode(tensors, notes).map_err(|error| error.about(format_args!("cannot write {path:?}")))?,
    )
}

/// What was read from a file.
pub struct Contents {
    /// The tensors that were asked for.
    pub tensors: Vec<Tensor>,
    /// The names of all that it has, in order.
    pub present: Vec<String>,
    /// Its metadata.
    pub notes: Notes,
}

/// The tensors called `names` in these bytes of a file, or without names all of them.
fn decode(bytes: &[u8], names: Option<&[String]>) -> Result<Contents> {
    let damaged = |cause| {
        error!(DataLoss, "it is damaged, or is not a safetensors file: {}", format!("{cause}").escape_debug())
    };
    let (file, header) = (
        SafeTensors::deserialize(bytes).map_err(damaged)?,
        SafeTensors::read_metadata(bytes).map_err(damaged)?.1,
    );
    let mut present: Vec<String> = file.names().into_iter().map(Into::into).collect();
    present.sort_unstable();
    let tensor = |name: &String| {
        let view = file.tensor(name).map_err(|_| {
            error!(
                NotFound,
                "it has no tensor {name:?}; its first are {:?}",
                &present[..present.len().min(8)]
            )
        })?;
        let (key, actual) = checksum(name, view.data());
        let stated = header.metadata().as_ref().and_then(|metadata| metadata.get(&key));
        ensure!(
            stated.is_none_or(|stated| *stated == actual),
            DataLoss,
            "it is damaged: {name:?} does not match its checksum"
        );
        let dtype = DTYPES.iter().find(|(_, stored)| *stored == view.dtype());
        let (dtype, _) =
            dtype.ok_or_else(|| error!(Unimplemented, "{name:?} is of dtype {}", view.dtype()))?;
        Tensor::from_bytes(*dtype, view.shape(), view.data())
    };
    let tensors = names.unwrap_or(&present).iter().map(tensor).collect::<Result<_>>()?;
    Ok(Contents { tensors, present, notes: header.metadata().clone().unwrap_or_default() })
}

/// [Decodes](decode) the file at `path`.
pub fn read(path: &Path, names: Option<&[String]>) -> Result<Contents> {
    let read = || {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        decode(&std::fs::read(path)?, names)
    };
    read().map_err(|error| error.about(format_args!("cannot read {path:?}")))
}
