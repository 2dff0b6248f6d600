//! Copies to and from the host, through pinned memory so that they are asynchronous.

use std::collections::VecDeque;
use std::sync::Mutex;

use cudarc::driver::result;
use cudarc::driver::sys::CUdeviceptr;
use hilt_core::{Cancel, Result};

use super::context::{Context, Event};
use crate::lock;

const STAGE_BYTES: usize = 4 << 20;
/// While one stage is copied to the device, the host fills the next.
const UPLOAD_STAGES: usize = 3;

struct Stage {
    bytes: &'static mut [u8],
    /// After the last copy that uses it.
    done: Event,
}

impl Stage {
    fn new(context: Context) -> Result<Stage> {
        let done = Event::new(context)?;
        // SAFETY: the memory is new, is zeroed before the slice is made, and is never freed.
        let bytes = unsafe {
            let start = context.with(|| result::malloc_host(STAGE_BYTES, 0))?.cast::<u8>();
            start.write_bytes(0, STAGE_BYTES);
            std::slice::from_raw_parts_mut(start, STAGE_BYTES)
        };
        Ok(Stage { bytes, done })
    }
}

pub(super) struct Staging {
    context: Context,
    /// The stages in the order of their use, and how much of the first is taken.
    uploads: Mutex<(VecDeque<Stage>, usize)>,
    /// One for each thread that has read at the same time.
    downloads: Mutex<Vec<Stage>>,
}

impl Staging {
    pub fn new(context: Context) -> Result<Staging> {
        let uploads = (0..UPLOAD_STAGES).map(|_| Stage::new(context)).collect::<Result<_>>()?;
        Ok(Staging { context, uploads: Mutex::new((uploads, 0)), downloads: Mutex::default() })
    }

    /// # Safety
    /// `target` has room for `bytes`.
    pub unsafe fn upload(&self, target: CUdeviceptr, bytes: &[u8]) -> Result<()> {
        let (stages, taken) = &mut *lock(&self.uploads);
        for (chunk, target) in bytes.chunks(STAGE_BYTES).zip((target..).step_by(STAGE_BYTES)) {
            if *taken + chunk.len() > STAGE_BYTES {
                stages[1].done.wait(&Cancel::default())?;
                stages.rotate_left(1);
                *taken = 0;
            }
            let Stage { bytes, done } = &mut stages[0];
            let staged = &mut bytes[*taken..*taken + chunk.len()];
            staged.copy_from_slice(chunk);
            *taken += chunk.len().next_multiple_of(64);
            // SAFETY: the caller's contract, and these bytes are not written again until the event has
            // passed.
            let copy = || unsafe { result::memcpy_htod_async(target, staged, self.context.stream) };
            self.context.with(copy)?;
            done.record()?;
        }
        Ok(())
    }

    /// # Safety
    /// `source` has as many bytes as `target`.
    pub unsafe fn download(&self, source: CUdeviceptr, target: &mut [u8], cancel: &Cancel) -> Result<()> {
        let free = lock(&self.downloads).pop();
        let stage = free.map_or_else(|| Stage::new(self.context), Ok)?;
        let outcome = target.chunks_mut(STAGE_BYTES).zip((source..).step_by(STAGE_BYTES)).try_for_each(
            |(chunk, source)| {
                let staged = &mut stage.bytes[..chunk.len()];
                // SAFETY: the caller's contract. If the wait is stopped, the stage's next copy still comes
                // after this one.
                let copy = || unsafe { result::memcpy_dtoh_async(staged, source, self.context.stream) };
                self.context.with(copy)?;
                stage.done.record()?.wait(cancel).map(|()| chunk.copy_from_slice(staged))
            },
        );
        lock(&self.downloads).push(stage);
        outcome
    }
}
