//! A model's bytes, and weights that are left in its file.
//!
//! A plan packs weights for its kernels, so a graph that held them too would double a model's memory. They
//! are read back on demand rather than mapped, as a mapped file that is cut short kills the process.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use hilt_core::{DType, Error, Result, Shape, Tensor, WeakTensor, ensure};
use hilt_graph::{Op, ops};
use prost::bytes::Bytes;

/// The most that a protocol buffer can hold.
const MAX_BYTES: u64 = i32::MAX as u64;
/// Anything smaller is kept in the graph.
const LEAST_LEFT_IN_FILE: usize = 16 << 10;

struct OpenFile {
    file: File,
    path: PathBuf,
    when_loaded: Metadata,
}

impl OpenFile {
    fn read(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        let outcome = read_at(&self.file, offset, target);
        let (now, then) = (self.file.metadata()?, &self.when_loaded);
        let unchanged = now.len() == then.len() && now.modified().ok() == then.modified().ok();
        ensure!(
            unchanged,
            FailedPrecondition,
            "{:?} has been overwritten since it was loaded; load it again",
            self.path
        );
        Ok(outcome?)
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, target: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, target, offset)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, offset: u64, target: &mut [u8]) -> io::Result<()> {
    static CURSOR: Mutex<()> = Mutex::new(());
    let _cursor = CURSOR.lock();
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    file.read_exact(target)
}

pub(crate) struct Source {
    pub bytes: Bytes,
    file: Option<Arc<OpenFile>>,
}

impl From<Vec<u8>> for Source {
    fn from(bytes: Vec<u8>) -> Source {
        Source { bytes: bytes.into(), file: None }
    }
}

impl Source {
    pub fn open(path: &Path) -> Result<Source> {
        let file = File::open(path)?;
        let when_loaded = file.metadata()?;
        ensure!(when_loaded.len() <= MAX_BYTES, "it is larger than the limit of 2 GiB");
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(when_loaded.len() as usize)
            .map_err(|cause| Error::from(io::Error::from(cause)))?;
        (&file).take(MAX_BYTES).read_to_end(&mut bytes)?;
        let file = when_loaded.is_file().then(|| Arc::new(OpenFile { file, path: path.into(), when_loaded }));
        Ok(Source { bytes: bytes.into(), file })
    }

    /// The op that gives the tensor in `data`, which is a part of these bytes and of the right length.
    pub fn constant(&self, dtype: DType, shape: Shape, data: &Bytes) -> Result<Op> {
        let in_place = self.bytes.as_ptr_range().contains(&data.as_ptr());
        let Some(file) = self.file.clone().filter(|_| in_place && data.len() >= LEAST_LEFT_IN_FILE) else {
            return Ok(Op::Rule(ops::constant(Tensor::from_bytes(dtype, &shape, data)?)));
        };
        let offset = (data.as_ptr().addr() - self.bytes.as_ptr().addr()) as u64;
        // Plans that use the weights unpacked share one copy.
        let in_use = Mutex::new(None::<WeakTensor>);
        Ok(Op::Stored(Arc::new(move || {
            let mut in_use = in_use.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(tensor) = in_use.as_ref().and_then(WeakTensor::upgrade) {
                return Ok(tensor);
            }
            let tensor = Tensor::build(dtype, &shape, |target| file.read(offset, target))?;
            *in_use = Some(tensor.downgrade());
            Ok(tensor)
        })))
    }
}
