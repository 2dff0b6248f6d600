//! Which files a model may take its external data from.
//!
//! In a Hugging Face cache, `REPOSITORY/snapshots/REVISION/NAME` links to `REPOSITORY/blobs/HASH`. That is
//! the file, or a link into a store that repositories share: `blobs/PREFIX/HASH`, beside them.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Weak};

use hilt_core::{Result, ensure};

use crate::file::WeightFile;

/// The file that marks a shared store.
const STORE_MARKER: &str = ".huggingface-shared-blobs";
/// Linux follows no more.
const MAX_LINKS: usize = 40;

pub(crate) struct Folder {
    path: PathBuf,
    /// Where the folder really is, and where the model's own file does.
    roots: [PathBuf; 2],
    /// The `blobs` of the cached repository that the model is in.
    blobs: Option<PathBuf>,
    opened: HashMap<String, Weak<WeightFile>>,
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The real folders of the file at the absolute `path`, and of each that its links lead to in turn.
fn linked_folders(path: &Path) -> Result<Vec<PathBuf>> {
    let (mut path, mut folders) = (path.to_owned(), Vec::new());
    while folders.len() <= MAX_LINKS {
        let folder = parent(&path).canonicalize()?;
        let target = path.read_link().map(|target| folder.join(target));
        folders.push(folder);
        let Ok(target) = target else { break };
        path = target;
    }
    Ok(folders)
}

/// Whether `location` stays within the folder that it starts in.
fn descends(location: &str) -> bool {
    let step = |depth: usize, part| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        _ => None,
    };
    Path::new(location).components().try_fold(0, step).is_some()
}

impl Folder {
    /// That of the model at this absolute path.
    pub fn of(model: &Path) -> Result<Folder> {
        let folders = linked_folders(model)?;
        let snapshots =
            folders.iter().flat_map(|folder| folder.ancestors()).find(|folder| folder.ends_with("snapshots"));
        Ok(Folder {
            path: parent(model).into(),
            roots: [folders[0].clone(), folders[folders.len() - 1].clone()],
            blobs: snapshots.map(|folder| folder.with_file_name("blobs")),
            opened: HashMap::new(),
        })
    }

    /// Whether a file whose links pass through these `folders` belongs to the model.
    fn has(&self, folders: &[PathBuf]) -> bool {
        match (folders, &self.blobs) {
            ([.., last], _) if self.roots.iter().any(|root| last.starts_with(root)) => true,
            ([.., last], Some(blobs)) if last == blobs => true,
            ([.., previous, last], Some(blobs)) if previous == blobs => {
                let store = parent(blobs).with_file_name("blobs");
                parent(last) == store && store.join(STORE_MARKER).is_file()
            }
            _ => false,
        }
    }

    /// The file at `location`.
    pub fn open(&mut self, location: &str) -> Result<Arc<WeightFile>> {
        if let Some(file) = self.opened.get(location).and_then(Weak::upgrade) {
            return Ok(file);
        }
        ensure!(descends(location), "it is outside the model's folder");
        let path = self.path.join(location);
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        ensure!(self.has(&linked_folders(&path)?), "it links outside the model's folder");
        let file = Arc::new(WeightFile::open(&path.canonicalize()?)?);
        self.opened.insert(location.into(), Arc::downgrade(&file));
        Ok(file)
    }
}
