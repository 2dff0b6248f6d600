//! Lasting memory in huge pages, for what is too small for pages of its own. A decoder reads hundreds of such matrices
//! for each token, and in small pages it would wait for an address to be translated every 4 KiB.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use crate::pool::Block;
use crate::{Result, lock, process};

/// Only the pages that are written take memory.
const SLAB: usize = 64 << 20;
/// The largest ordinary page. Pieces start at one, so that each can be given back alone.
const PAGE: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };
/// Anything smaller stays in cache, and anything larger has nearly all its bytes in huge pages of its own.
const SIZES: Range<usize> = 128 << 10..8 << 20;

/// Pieces replace originals, whose memory they cannot reuse. So that is given back after each so many bytes.
const RELEASED: usize = 16 << 20;

/// A part of a slab, which lasts as long as any of its pieces.
pub(crate) struct Piece {
    slab: Arc<Block>,
    range: Range<usize>,
}

impl Piece {
    /// Uninitialised `bytes`, or `None` if they gain nothing from a slab.
    pub fn new(bytes: usize) -> Result<Option<Piece>> {
        static LATEST: Mutex<(Weak<Block>, usize)> = Mutex::new((Weak::new(), 0));
        if !cfg!(target_os = "linux") || !SIZES.contains(&bytes) {
            return Ok(None);
        }
        let (mut latest, len) = (lock(&LATEST), bytes.next_multiple_of(PAGE));
        let (slab, start) = match latest.0.upgrade() {
            Some(slab) if latest.1 + len <= SLAB => (slab, latest.1),
            _ => (Arc::new(Block::new(SLAB)?), 0),
        };
        if start % RELEASED + len >= RELEASED {
            process::release_freed_memory();
        }
        *latest = (Arc::downgrade(&slab), start + len);
        Ok(Some(Piece { slab, range: start..start + len }))
    }

    pub fn ptr(&self) -> NonNull<u8> {
        // SAFETY: the range is within the slab.
        unsafe { self.slab.ptr().add(self.range.start) }
    }
}

#[cfg(target_os = "linux")]
impl Drop for Piece {
    /// Another model's piece may keep the slab for long.
    fn drop(&mut self) {
        // SAFETY: these whole pages are this piece's alone, and are never used again.
        unsafe { libc::madvise(self.ptr().as_ptr().cast(), self.range.len(), libc::MADV_DONTNEED) };
    }
}
