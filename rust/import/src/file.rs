//! Tensors that are left in their files until a plan needs them.
//!
//! A plan packs weights for its kernels, so a graph that held them too would double a model's memory. They
//! are read rather than mapped, as a mapped file shows later writes and kills the process if it is cut short.
//! Each is hashed on loading and whenever it is read again; a file's dates prove nothing.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};

use hilt_core::{DType, ErrorKind, Result, Shape, Tensor, WeakTensor, ensure, error, lock, process};
use hilt_graph::effect::Stored;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use crate::bits;

/// The most files of weights that stay open. Any other is opened again for each read.
const MAX_HELD: usize = 512;

static HELD: AtomicUsize = AtomicUsize::new(0);

/// A hash of some bytes.
pub(crate) type Digest = u128;

pub(crate) fn digest(bytes: &[u8]) -> Digest {
    xxh3_128(bytes)
}

/// An open file, which can be read even once it is deleted or replaced.
struct Held(File);

impl Held {
    fn new(file: File) -> Held {
        HELD.fetch_add(1, Relaxed);
        Held(file)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

/// A regular file with tensors in it.
pub(crate) struct WeightFile {
    pub path: PathBuf,
    /// Its size when it was loaded.
    pub len: u64,
    held: Option<Held>,
}

/// Opening anything else, such as a pipe, may wait for ever.
fn open_regular(path: &Path) -> Result<File> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    Ok(File::open(path)?)
}

impl WeightFile {
    /// A model's own file, which always stays open.
    pub fn holding(file: File, path: &Path) -> Result<WeightFile> {
        let (path, len) = (std::path::absolute(path)?, file.metadata()?.len());
        Ok(WeightFile { path, len, held: Some(Held::new(file)) })
    }

    /// One of a model's other files, of which it may have thousands.
    pub fn open(path: &Path) -> Result<WeightFile> {
        let mut file = WeightFile::holding(open_regular(path)?, path)?;
        file.held.take_if(|_| HELD.load(Relaxed) > MAX_HELD.min(process::max_open_files() / 4));
        Ok(file)
    }

    fn with_file<T>(&self, read: impl FnOnce(&File) -> Result<T>) -> Result<T> {
        match &self.held {
            Some(Held(file)) => read(file),
            None => read(&open_regular(&self.path)?),
        }
    }

    /// The tensor that is at `offset` now.
    pub fn read(&self, offset: u64, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.with_file(|file| read_tensor(file, offset, dtype, shape, |_| {}))
    }

    /// The digest of the `len` bytes at `offset`, which `visit` is shown too.
    pub fn scan(&self, offset: u64, len: usize, mut visit: impl FnMut(&[u8])) -> Result<Digest> {
        let (mut buffer, mut hasher) = (vec![0; len.min(Tensor::CHUNK)], Xxh3Default::new());
        self.with_file(|file| {
            for start in (0..len).step_by(Tensor::CHUNK) {
                let chunk = &mut buffer[..Tensor::CHUNK.min(len - start)];
                read_at(file, offset + start as u64, chunk)?;
                hasher.update(chunk);
                visit(chunk);
            }
            Ok(hasher.digest128())
        })
    }

    /// Fetches the tensor at `offset`, for as long as its bytes have this `digest`.
    pub fn stored(self: Arc<Self>, offset: u64, dtype: DType, shape: Shape, digest: Digest) -> Stored {
        let copy = SharedCopy::of((self.path.clone(), offset, dtype, shape.clone(), digest));
        let read = move |file: &File| {
            let mut hasher = Xxh3Default::new();
            let tensor = read_tensor(file, offset, dtype, &shape, |chunk| hasher.update(chunk))?;
            ensure!(hasher.digest128() == digest, "its weights differ");
            Ok(tensor)
        };
        let fetch = move || {
            // If the open file has changed, a copy of the original may have taken its place.
            let again = |error| open_regular(&self.path).and_then(|file| read(&file)).map_err(|_| error);
            self.with_file(&read).or_else(again).map_err(|cause| match cause.kind() {
                ErrorKind::ResourceExhausted => cause,
                _ => {
                    let path = &self.path;
                    error!(
                        FailedPrecondition,
                        "{path:?} has changed since it was loaded ({cause}); load it again"
                    )
                }
            })
        };
        Arc::new(move || copy.get_or(&fetch))
    }
}

/// The one copy in memory of a tensor, while any plan uses it unpacked.
#[derive(Default)]
struct SharedCopy(Mutex<Option<WeakTensor>>);

/// A file, the place and type of a tensor there, and its contents.
type Identity = (PathBuf, u64, DType, Shape, Digest);

impl SharedCopy {
    /// The same for every graph that is loaded from one file.
    fn of(identity: Identity) -> Arc<SharedCopy> {
        static ALL: LazyLock<Mutex<HashMap<Identity, Arc<SharedCopy>>>> = LazyLock::new(Mutex::default);
        let mut all = lock(&ALL);
        if all.len() == all.capacity() {
            all.retain(|_, copy| Arc::strong_count(copy) > 1);
            // The next sweep is at least as many insertions away as it will have entries to look at.
            let live = all.len();
            all.reserve(live);
        }
        all.entry(identity).or_default().clone()
    }

    fn get_or(&self, fetch: impl Fn() -> Result<Tensor>) -> Result<Tensor> {
        let mut in_use = lock(&self.0);
        match in_use.as_ref().and_then(WeakTensor::upgrade) {
            Some(tensor) => Ok(tensor),
            None => fetch().inspect(|tensor| *in_use = Some(tensor.downgrade())),
        }
    }
}

/// `fetch`, but plans that use the tensor unpacked share one copy.
pub(crate) fn shared(fetch: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Stored {
    let copy = SharedCopy::default();
    Arc::new(move || copy.get_or(&fetch))
}

/// `visit` is shown each chunk of the file while that is still in the cache.
fn read_tensor(
    file: &File,
    offset: u64,
    dtype: DType,
    shape: &[usize],
    mut visit: impl FnMut(&[u8]),
) -> Result<Tensor> {
    let (width, mut packed) = (dtype.bits(), Vec::new());
    Tensor::build_in_chunks(dtype, shape, |start, chunk| {
        if width >= 8 {
            return read_at(file, offset + start as u64, chunk).map(|()| visit(chunk));
        }
        packed.resize((chunk.len() * width).div_ceil(8), 0);
        read_at(file, offset + (start / 8 * width) as u64, &mut packed)?;
        visit(&packed);
        bits::spread(&packed, width, chunk);
        Ok(())
    })
}

fn read_at(file: &File, offset: u64, target: &mut [u8]) -> Result<()> {
    read_exact_at(file, offset, target).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => error!(DataLoss, "it has been cut short"),
        _ => cause.into(),
    })
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, target: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, target, offset)
}

#[cfg(not(unix))]
fn read_exact_at(mut file: &File, offset: u64, target: &mut [u8]) -> io::Result<()> {
    static CURSOR: Mutex<()> = Mutex::new(());
    let _cursor = CURSOR.lock();
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    io::Read::read_exact(&mut file, target)
}
