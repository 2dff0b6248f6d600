//! A device's primary context, which other libraries share, and Hilt's one stream in it.

use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{DriverError, result};
use hilt_core::{Cancel, Error, Result, error};

/// How long a wait polls before it sleeps between polls.
const SPIN: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub(super) struct Context {
    context: sys::CUcontext,
    pub stream: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl Sync for Context {}

pub(super) fn failure(DriverError(code): DriverError) -> Error {
    match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => error!(ResourceExhausted, "the device is out of memory"),
        CUresult::CUDA_ERROR_INVALID_VALUE | CUresult::CUDA_ERROR_INVALID_HANDLE => {
            error!(InvalidArgument, "CUDA refused an address or a stream: {code:?}")
        }
        _ => error!(Unavailable, "the GPU has failed or was lost: {code:?}"),
    }
}

impl Context {
    pub fn new(device: sys::CUdevice) -> Result<Context> {
        // SAFETY: the device is one that the driver has listed.
        let context = unsafe { result::primary_ctx::retain(device) }.map_err(failure)?;
        let streamless = Context { context, stream: std::ptr::null_mut() };
        Ok(Context {
            stream: streamless.with(|| result::stream::create(result::stream::StreamKind::NonBlocking))?,
            ..streamless
        })
    }

    /// Does `work` in this context, and leaves the thread's own as it was.
    pub fn with<T>(self, work: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        // SAFETY: the context is never released, and each push has its pop.
        unsafe {
            sys::cuCtxPushCurrent_v2(self.context).result().map_err(failure)?;
            let outcome = work();
            _ = sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut());
            outcome.map_err(failure)
        }
    }
}

/// A point in the stream.
pub(super) struct Event(Context, sys::CUevent);

// SAFETY: as for `Context`.
unsafe impl Send for Event {}

impl Event {
    pub fn new(context: Context) -> Result<Event> {
        Ok(Event(
            context,
            context.with(|| result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING))?,
        ))
    }

    /// Moves it to after the work so far.
    pub fn record(&self) -> Result<&Event> {
        // SAFETY: both are alive, and of this context.
        self.0.with(|| unsafe { result::event::record(self.1, self.0.stream) }).and(Ok(self))
    }

    /// It polls, so that it can be stopped.
    pub fn wait(&self, cancel: &Cancel) -> Result<()> {
        let start = Instant::now();
        // SAFETY: the event is alive.
        let is_done = || match unsafe { result::event::query(self.1) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            other => other.and(Ok(true)),
        };
        while !self.0.with(is_done)? {
            if start.elapsed() > SPIN {
                cancel.check()?;
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(())
    }

    /// Makes later work in `stream` wait for it.
    ///
    /// # Safety
    /// `stream` is alive, or is one of the driver's numbers for the default streams.
    pub unsafe fn precede(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the caller's contract.
        self.0.with(|| unsafe {
            result::stream::wait_event(stream, self.1, sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is not used again. The driver keeps an event that a stream still waits for.
        _ = self.0.with(|| unsafe { result::event::destroy(self.1) });
    }
}
