//! The process and its threads.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

static FORKS: AtomicU64 = AtomicU64::new(0);
static WORKING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_WORKING: Cell<bool> = const { Cell::new(false) };
}

#[cfg(unix)]
fn hook_forks() {
    use std::time::{Duration, Instant};

    /// Other threads may go on starting work, so the wait must have an end.
    const PATIENCE: Duration = Duration::from_secs(10);
    extern "C" fn before() {
        let start = Instant::now();
        while WORKING.load(Acquire) > usize::from(IS_WORKING.get()) && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        WORKING.store(IS_WORKING.get().into(), Relaxed);
    }
    // SAFETY: the child's handler only touches atomics and its thread's flag, which is allowed before `exec`.
    unsafe { libc::pthread_atfork(Some(before), None, Some(in_child)) };
}

/// A number that differs between a process and its forked child, in which the other threads are gone and
/// handle ids would repeat. Cheaper than asking for the process id.
#[inline]
pub fn generation() -> u64 {
    #[cfg(unix)]
    {
        static HOOK: std::sync::Once = std::sync::Once::new();
        HOOK.call_once(hook_forks);
    }
    FORKS.load(Relaxed)
}

/// Marks this thread as one that may hold locks, which a forked child could never take. A fork waits until
/// no other thread is marked.
pub struct Working(bool);

impl Working {
    /// The mark lasts until this is dropped, on the same thread.
    #[inline]
    pub fn start() -> Working {
        generation();
        Working(set_working(true))
    }
}

impl Drop for Working {
    #[inline]
    fn drop(&mut self) {
        set_working(self.0);
    }
}

/// Sets or lifts this thread's mark, and returns whether it had one.
#[inline]
pub fn set_working(now: bool) -> bool {
    let before = IS_WORKING.replace(now);
    match (before, now) {
        (false, true) => _ = WORKING.fetch_add(1, Release),
        (true, false) => _ = WORKING.fetch_sub(1, Release),
        _ => {}
    }
    before
}

/// Locks `mutex`. Nothing in Hilt is left half-changed by a panic, so poisoning is ignored.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives the system what the allocator has kept of freed memory. glibc would keep a model's worth of originals.
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only touches memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// The cores that affinity and the cgroup quota allow.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The most files that the process may have open.
pub fn max_open_files() -> usize {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it only writes to `limit`.
        if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0 {
            return usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX);
        }
    }
    usize::MAX
}
