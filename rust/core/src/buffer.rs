//! The storage behind tensors.

use std::any::Any;
use std::borrow::Cow;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::pool::{Block, Pool};
use crate::slab::Piece;
use crate::{DeviceMemory, Result};

/// An element of a `string` or `resource` tensor.
pub trait Object: Any + Send + Sync {
    /// The string, or the serialised resource handle.
    fn bytes(&self) -> Cow<'_, [u8]>;
}

impl Object for Vec<u8> {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(self)
    }
}

/// A shared [`Object`]. Holding it keeps alive whatever the object owns.
pub type Element = Arc<dyn Object>;

enum Owner {
    Heap { _block: Block },
    Slab { _piece: Piece },
    Pooled(Option<Block>, Arc<Pool>),
    Borrowed { _lender: Box<dyn Any + Send + Sync> },
    Objects(Vec<Element>),
    Device { memory: Box<dyn DeviceMemory>, mirror: Option<Block> },
}

/// Host memory, a GPU's memory, or a list of objects. Nothing writes to the part that a tensor refers to.
pub struct Buffer {
    /// If it has room to spare, where that starts.
    filled: AtomicUsize,
    ptr: NonNull<u8>,
    bytes: usize,
    owner: Owner,
}

// SAFETY: `ptr` points into what `owner` keeps alive, and every owner is `Send`.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer is only read, apart from a part that one thread has claimed.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Uninitialised memory, from `pool` and returning there if one is given.
    pub fn allocate(bytes: usize, pool: Option<&Arc<Pool>>) -> Result<Buffer> {
        let block = pool.map_or_else(|| Block::new(bytes), |pool| pool.take(bytes))?;
        let ptr = block.ptr();
        let owner = match pool {
            Some(pool) => Owner::Pooled(Some(block), pool.clone()),
            None => Owner::Heap { _block: block },
        };
        Ok(Buffer { filled: usize::MAX.into(), ptr, bytes, owner })
    }

    /// The same, with [room to spare](Buffer::bytes_with_room) for [`Buffer::claim`].
    pub fn with_room(bytes: usize, pool: Option<&Arc<Pool>>) -> Result<Buffer> {
        Ok(Buffer::allocate(Buffer::bytes_with_room(bytes), pool)?.filled_to(bytes))
    }

    /// What is allocated for a growing state of `bytes`, on any device.
    #[inline]
    pub fn bytes_with_room(bytes: usize) -> usize {
        bytes + bytes / 2
    }

    /// This buffer, of which all but the first `bytes` may be [claimed](Buffer::claim).
    pub fn filled_to(mut self, bytes: usize) -> Buffer {
        self.filled = bytes.into();
        self
    }

    /// A copy of `bytes` that will be read often and for long, in huge pages that it shares with others. `None` if its
    /// size gains nothing by that.
    pub fn in_slab(bytes: &[u8]) -> Result<Option<Buffer>> {
        Ok(Piece::new(bytes.len())?.map(|piece| {
            let ptr = piece.ptr();
            // SAFETY: the piece is new, and as large as the slice.
            unsafe { bytes.as_ptr().copy_to_nonoverlapping(ptr.as_ptr(), bytes.len()) };
            Buffer {
                filled: usize::MAX.into(),
                ptr,
                bytes: bytes.len(),
                owner: Owner::Slab { _piece: piece },
            }
        }))
    }

    /// Whether the caller may write `range`, which starts where the buffer is filled to. Of several callers
    /// that would go on from one tensor, only the first may.
    pub fn claim(&self, range: std::ops::Range<usize>) -> bool {
        let ordering = Ordering::Relaxed;
        range.end <= self.bytes
            && self.filled.compare_exchange(range.start, range.end, ordering, ordering).is_ok()
    }

    /// Memory that belongs to someone else, such as a numpy array.
    ///
    /// # Safety
    /// `bytes` bytes at `ptr` must stay readable for as long as `lender` lives.
    pub unsafe fn borrow(ptr: NonNull<u8>, bytes: usize, lender: Box<dyn Any + Send + Sync>) -> Buffer {
        Buffer { filled: usize::MAX.into(), ptr, bytes, owner: Owner::Borrowed { _lender: lender } }
    }

    pub(crate) fn of_objects(objects: Vec<Element>) -> Buffer {
        Buffer {
            filled: usize::MAX.into(),
            ptr: NonNull::dangling(),
            bytes: objects.len() * 8,
            owner: Owner::Objects(objects),
        }
    }

    /// `bytes` bytes of a GPU's `memory`. A `mirror` is a copy of them, which the host keeps.
    pub fn on_device(memory: Box<dyn DeviceMemory>, bytes: usize, mirror: Option<&[u8]>) -> Result<Buffer> {
        let copy = |mirror: &[u8]| {
            let block = Block::new(bytes)?;
            // SAFETY: the block is new, and as large as the slice.
            unsafe { mirror[..bytes].as_ptr().copy_to_nonoverlapping(block.ptr().as_ptr(), bytes) };
            Ok::<_, crate::Error>(block)
        };
        let mirror = mirror.map(copy).transpose()?;
        let ptr = mirror.as_ref().map_or(NonNull::dangling(), Block::ptr);
        Ok(Buffer { filled: usize::MAX.into(), ptr, bytes, owner: Owner::Device { memory, mirror } })
    }

    /// Its memory, if that is a GPU's.
    #[inline]
    pub fn memory(&self) -> Option<&dyn DeviceMemory> {
        if let Owner::Device { memory, .. } = &self.owner { Some(&**memory) } else { None }
    }

    /// Whether the host can read it without asking a GPU.
    #[inline]
    pub fn is_readable(&self) -> bool {
        !matches!(self.owner, Owner::Device { mirror: None, .. })
    }

    /// The first byte, if it [is readable](Buffer::is_readable).
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.ptr.as_ptr()
    }

    /// The size in bytes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether the memory is someone else's, who may change it after the run.
    pub fn is_borrowed(&self) -> bool {
        matches!(self.owner, Owner::Borrowed { .. })
    }

    /// The elements, if they are objects.
    pub fn objects(&self) -> &[Element] {
        match &self.owner {
            Owner::Objects(objects) => objects,
            _ => &[],
        }
    }

    pub(crate) fn objects_mut(&mut self) -> Option<&mut [Element]> {
        if let Owner::Objects(objects) = &mut self.owner { Some(objects) } else { None }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Owner::Pooled(block, pool) = &mut self.owner
            && let Some(block) = block.take()
        {
            pool.give_back(block);
        }
    }
}
