//! A model's bytes, and weights that are left in its file.
//!
//! A plan packs weights for its kernels, so a graph that held them too would double a model's memory. They
//! are read back on demand rather than mapped, as a mapped file that is cut short kills the process.

use std::cell::RefCell;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hilt_core::{DType, Error, Result, Shape, Tensor, WeakTensor, checked_len, ensure, error, lock};
use hilt_graph::effect::Stored;
use hilt_graph::{Op, ops};
use prost::bytes::Bytes;

use crate::external::Folder;

/// The most that a protocol buffer can hold.
const MAX_BYTES: u64 = i32::MAX as u64;
/// Anything smaller is kept in the graph.
const LEAST_LEFT_IN_FILE: usize = 16 << 10;

/// Gives the tensor at an offset in a file.
type Fetch = fn(&OpenFile, u64, DType, &[usize]) -> Result<Tensor>;

pub(crate) struct OpenFile {
    pub file: File,
    pub path: PathBuf,
    pub when_loaded: Metadata,
}

impl OpenFile {
    pub fn check_unchanged(&self) -> Result<()> {
        let (now, then, path) = (self.file.metadata()?, &self.when_loaded, &self.path);
        let unchanged = now.len() == then.len() && now.modified().ok() == then.modified().ok();
        ensure!(
            unchanged,
            FailedPrecondition,
            "{path:?} has been overwritten since it was loaded; load it again"
        );
        Ok(())
    }

    pub fn open(path: PathBuf) -> Result<OpenFile> {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let file = File::open(&path)?;
        Ok(OpenFile { when_loaded: file.metadata()?, file, path })
    }

    pub fn read_into(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        let outcome = read_at(&self.file, offset, target);
        self.check_unchanged().and(outcome.map_err(Error::from))
    }

    pub fn read(&self, offset: u64, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::build(dtype, shape, |target| self.read_into(offset, target))
    }

    /// The op that gives the tensor at `offset`, which is read unless there is another way to `fetch` it.
    pub fn constant(
        file: Arc<Self>,
        offset: u64,
        dtype: DType,
        shape: Shape,
        fetch: Option<Fetch>,
    ) -> Result<Op> {
        if checked_len(&shape)? * dtype.size() < LEAST_LEFT_IN_FILE {
            return Ok(Op::Rule(ops::constant(file.read(offset, dtype, &shape)?)));
        }
        Ok(Op::Stored(shared(move || fetch.unwrap_or(OpenFile::read)(&file, offset, dtype, &shape))))
    }
}

/// `fetch`, but plans that use the weights unpacked share one copy.
pub(crate) fn shared(fetch: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Stored {
    let in_use = Mutex::new(None::<WeakTensor>);
    Arc::new(move || {
        let mut in_use = lock(&in_use);
        if let Some(tensor) = in_use.as_ref().and_then(WeakTensor::upgrade) {
            return Ok(tensor);
        }
        fetch().inspect(|tensor| *in_use = Some(tensor.downgrade()))
    })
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
    folder: RefCell<Option<Folder>>,
}

impl From<Vec<u8>> for Source {
    fn from(bytes: Vec<u8>) -> Source {
        Source { bytes: bytes.into(), file: None, folder: None.into() }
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
        Ok(Source { bytes: bytes.into(), file, folder: None.into() })
    }

    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|file| &*file.path)
    }

    /// The op that gives the tensor in `data`, which is a part of these bytes and of the right length.
    pub fn constant(&self, dtype: DType, shape: Shape, data: &Bytes) -> Result<Op> {
        let in_place = self.bytes.as_ptr_range().contains(&data.as_ptr());
        let Some(file) = self.file.clone().filter(|_| in_place && data.len() >= LEAST_LEFT_IN_FILE) else {
            return Ok(Op::Rule(ops::constant(Tensor::from_bytes(dtype, &shape, data)?)));
        };
        let offset = (data.as_ptr().addr() - self.bytes.as_ptr().addr()) as u64;
        OpenFile::constant(file, offset, dtype, shape, None)
    }

    /// The op that gives the tensor at `offset` in another file.
    pub fn external(&self, location: &str, offset: usize, dtype: DType, shape: Shape) -> Result<Op> {
        let model = self.file.as_ref();
        let model = model
            .ok_or_else(|| error!(InvalidArgument, "it is in {location:?}, so load the model by its path"))?;
        let mut folder = self.folder.borrow_mut();
        match &mut *folder {
            Some(folder) => folder,
            None => folder.insert(Folder::of(&model.path)?),
        }
        .constant(location, offset, dtype, shape)
    }
}
