//! Noticing `fork`, after which worker threads are gone and handle ids would repeat.

use std::sync::atomic::{AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A number that differs between a process and its forked child. Cheaper than asking for the process id.
#[inline]
pub fn generation() -> u64 {
    #[cfg(unix)]
    {
        static HOOK: std::sync::Once = std::sync::Once::new();
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        // SAFETY: the handler only touches an atomic, which is allowed between `fork` and `exec`.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
    FORKS.load(Ordering::Relaxed)
}
