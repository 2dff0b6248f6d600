//! Stopping a run from outside, and timing its kernels.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::{Result, ensure};

/// How often the caller's own check runs. Python's takes the GIL, so it must be rare.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The reasons for which one run may have to stop. Long work calls [`Cancel::check`] between its pieces, on
/// the thread that started the run.
#[derive(Default)]
pub struct Cancel<'a> {
    closed: Option<&'a AtomicBool>,
    abandoned: Option<&'a AtomicBool>,
    /// Another part of the same work has been stopped.
    stopped: Option<&'a AtomicBool>,
    deadline: Option<Instant>,
    poll: Option<&'a (dyn Fn() -> Result<()> + Sync)>,
    next_poll: Cell<Option<Instant>>,
    park: Option<&'a dyn Fn(Duration)>,
    lap: Option<&'a dyn Fn(usize, usize)>,
}

impl<'a> Cancel<'a> {
    /// The cost after which a run looks whether it must stop: about a millisecond.
    pub const CHECK_EVERY: usize = 1 << 22;

    /// Stops once `closed` is set, `timeout` has passed, or `poll` fails.
    pub fn new(
        closed: &'a AtomicBool,
        timeout: Option<Duration>,
        poll: Option<&'a (dyn Fn() -> Result<()> + Sync)>,
    ) -> Self {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Cancel { closed: Some(closed), deadline, poll, ..Cancel::default() }
    }

    /// The same, which stops too once `abandoned` is set.
    pub fn until<'b>(&self, abandoned: &'b AtomicBool) -> Cancel<'b>
    where
        'a: 'b,
    {
        Cancel { abandoned: Some(abandoned), next_poll: self.next_poll.clone(), ..*self }
    }

    /// What gives each part of some work all these reasons. Only the parts on this thread make the caller's own check,
    /// and the others learn of it by `stopped`.
    pub fn for_parts<'b>(&self, stopped: &'b AtomicBool) -> impl Fn() -> Cancel<'b> + Sync + use<'a, 'b>
    where
        'a: 'b,
    {
        let Cancel { closed, abandoned, deadline, poll, .. } = *self;
        let home = std::thread::current().id();
        move || {
            let poll = poll.filter(|_| std::thread::current().id() == home);
            Cancel { closed, abandoned, stopped: Some(stopped), deadline, poll, ..Cancel::default() }
        }
    }

    /// Makes [`Cancel::wait`] park the thread through `park`, for a caller that must give up a lock meanwhile.
    pub fn parking(self, park: &'a dyn Fn(Duration)) -> Self {
        Cancel { park: Some(park), ..self }
    }

    /// The same, with a [`Cancel::lap`].
    pub fn timing<'b>(&'b self, lap: &'b dyn Fn(usize, usize)) -> Cancel<'b> {
        Cancel { lap: Some(lap), next_poll: self.next_poll.clone(), ..*self }
    }

    /// What a back end must call as each kernel ends, with its tag and the bytes that it has written.
    #[inline]
    pub fn lap(&self) -> Option<&dyn Fn(usize, usize)> {
        self.lap
    }

    /// An error if the run must stop; otherwise sleeps until the thread is unparked or the next check is due.
    pub fn wait(&self) -> Result<()> {
        self.check()?;
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        self.park.unwrap_or(&std::thread::park_timeout)(left.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL));
        Ok(())
    }

    /// The part of [`Cancel::check`] that reads no clock.
    #[inline]
    pub fn check_flags(&self) -> Result<()> {
        let is_set = |flag: Option<&AtomicBool>| flag.is_some_and(|flag| flag.load(Ordering::Relaxed));
        ensure!(!is_set(self.closed), Cancelled, "the session was closed during the run");
        ensure!(!is_set(self.abandoned) && !is_set(self.stopped), Cancelled, "the run was abandoned");
        Ok(())
    }

    /// An error if the run must stop.
    pub fn check(&self) -> Result<()> {
        self.check_flags()?;
        if self.deadline.is_none() && self.poll.is_none() {
            return Ok(());
        }
        let now = Instant::now();
        ensure!(self.deadline.is_none_or(|deadline| now < deadline), DeadlineExceeded, "the run timed out");
        match (self.poll, self.next_poll.get()) {
            (Some(poll), Some(due)) if now >= due => poll()?,
            (Some(_), None) => {}
            _ => return Ok(()),
        }
        self.next_poll.set(Some(Instant::now() + POLL_INTERVAL));
        Ok(())
    }
}
