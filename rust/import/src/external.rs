//! Weights in files beside a model. They are mapped, so only the parts that are used take memory.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

use hilt_core::{Buffer, DType, Layout, Result, Shape, Tensor, checked_len, ensure, error};
use hilt_graph::Op;

use crate::source::OpenFile;

pub(crate) struct Folder {
    path: PathBuf,
    /// Where the folder really is, and where the model's own file does. In a Hugging Face cache, every file
    /// is a link into one other folder.
    roots: [PathBuf; 2],
    opened: HashMap<String, Arc<OpenFile>>,
}

impl Folder {
    pub fn of(model: &Path) -> Result<Folder> {
        let parent = |path: PathBuf| path.parent().unwrap_or(&path).to_owned();
        let path = parent(std::path::absolute(model)?);
        Ok(Folder {
            roots: [path.canonicalize()?, parent(model.canonicalize()?)],
            path,
            opened: HashMap::new(),
        })
    }

    fn open(&mut self, location: &str) -> Result<Arc<OpenFile>> {
        if let Some(file) = self.opened.get(location) {
            return Ok(file.clone());
        }
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(Path::new(location).components().all(descends), "it is outside the model's folder");
        let path = self.path.join(location).canonicalize()?;
        ensure!(self.roots.iter().any(|root| path.starts_with(root)), "it links outside the model's folder");
        let file = Arc::new(OpenFile::open(path)?);
        Ok(self.opened.entry(location.into()).or_insert(file).clone())
    }

    /// The op that gives the tensor at `offset` in the file at `location`.
    pub fn constant(&mut self, location: &str, offset: usize, dtype: DType, shape: Shape) -> Result<Op> {
        let about = |error: hilt_core::Error| error.about(format_args!("external data {location:?}"));
        let (file, bytes) = (self.open(location).map_err(about)?, checked_len(&shape)? * dtype.size());
        ensure!(!dtype.is_object(), "strings cannot be external data");
        if (offset as u64).saturating_add(bytes as u64) > file.when_loaded.len() {
            return Err(about(error!(InvalidArgument, "it ends before the {bytes} bytes at {offset}")));
        }
        // Any bytes are valid for the other dtypes.
        let mappable = dtype != DType::Bool && offset.is_multiple_of(dtype.size());
        OpenFile::constant(file, offset as u64, dtype, shape, mappable.then_some(map))
    }
}

#[allow(unsafe_code, reason = "mapping a file")]
fn map(file: &OpenFile, offset: u64, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let layout = Layout::dense(shape);
    file.check_unchanged()?;
    // SAFETY: the range is within the file and aligned, and the buffer owns the mapping. As the manual says,
    // the file must not be overwritten while it is in use.
    unsafe {
        let mapping =
            memmap2::MmapOptions::new().offset(offset).len(layout.len() * dtype.size()).map(&file.file)?;
        let (start, bytes) = (NonNull::from(&mapping[..]).cast(), mapping.len());
        Ok(Tensor::from_buffer(dtype, layout, Arc::new(Buffer::borrow(start, bytes, Box::new(mapping)))))
    }
}
