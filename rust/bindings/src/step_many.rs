//! `Session.step_many`.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use hilt_core::{Cancel, ensure};
use hilt_runtime::{Callable, Finished, Job, Member, Session, Stream, run_together};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call_lock::CallGuard;
use crate::errors::{Failure, Outcome};
use crate::feeds::{self, FeedDict};
use crate::running;
use crate::stream::PyStream;

type Streams<'py> = [Bound<'py, PyStream>];

/// `failure`, with the stream at `index` that has caused it.
#[cold]
fn blame(streams: &Streams, index: usize, failure: impl Into<Failure>) -> Failure {
    let (py, subject) = (streams[index].py(), format!("stream {} of {}", index + 1, streams.len()));
    let error: PyErr = match failure.into() {
        Failure::Hilt(error) => Failure::Hilt(error.about(subject)).into(),
        Failure::Python(error) => error.add_note(py, format!("in {subject}")).err().unwrap_or(error),
    };
    Failure::Python(error.value(py).setattr("stream", &streams[index]).err().unwrap_or(error))
}

/// The locks of all `streams`. If it must wait, it takes them in the order of their addresses, as every such call does.
fn lock_all<'a>(
    py: Python<'_>,
    streams: &'a Streams,
    timeout: &mut Option<Duration>,
) -> Outcome<Vec<CallGuard<'a>>> {
    let lock = |index: usize| &streams[index].get().call_lock;
    if let Some(guards) = (0..streams.len()).map(|index| lock(index).try_acquire(None)).collect() {
        return Ok(guards);
    }
    let (mut order, mut guards) = (Vec::from_iter(0..streams.len()), Vec::with_capacity(streams.len()));
    order.sort_by_key(|&index| streams[index].as_ptr());
    while let Some(&index) = order.get(guards.len()) {
        // A coroutine's thread may itself be waiting for one of those that are held here.
        let starts_again = lock(index).is_kept() && !guards.is_empty();
        if starts_again {
            guards.clear();
        }
        let guard = lock(index).acquire(py, timeout).map_err(|failure| match failure {
            Failure::Hilt(error) => blame(streams, index, error),
            interrupt => interrupt,
        })?;
        guards.extend((!starts_again).then_some(guard));
    }
    Ok(guards)
}

/// Makes the steps of streams into jobs. Neighbours are usually alike, and then share what was looked up.
#[derive(Default)]
struct Starter<'py> {
    steps: Vec<(Stream, Job)>,
    last: Option<(FeedDict<'py>, Arc<Callable>)>,
}

impl<'py> Starter<'py> {
    #[inline]
    fn add(
        &mut self,
        session: &Session,
        stream: &Bound<'py, PyStream>,
        feeds: &Bound<'py, PyAny>,
    ) -> Outcome<()> {
        let (py, now) = (stream.py(), stream.get().now());
        ensure!(Arc::ptr_eq(now.session().context(), session.context()), "it is of another session");
        let given = stream.get().read_feeds(Some(feeds).filter(|feeds| !feeds.is_none()))?;
        let is_like_last = |(ids, _): &(FeedDict, _)| {
            ids.ids == given.ids && self.steps.last().is_some_and(|last| last.0.is_like(&now))
        };
        let callable = match self.last.take().filter(is_like_last) {
            Some((_, callable)) => callable,
            None => now.callable(&given.ids)?,
        };
        let values = feeds::convert_all(&callable, &given.values)?.into_iter();
        let job = running::upload(py, session.context(), || Job::new(callable.clone(), now.feeds(values)?))?;
        self.steps.push((now, job));
        self.last = Some((given, callable));
        Ok(())
    }
}

pub(crate) fn step_many<'py>(
    session: &Session,
    steps: &Bound<'py, PyAny>,
    mut timeout: Option<Duration>,
) -> Outcome<Bound<'py, PyDict>> {
    let (py, steps) = (steps.py(), feeds::as_dict(steps, "streams")?);
    let (mut streams, mut feed_dicts) = (Vec::with_capacity(steps.len()), Vec::with_capacity(steps.len()));
    for (key, feed_dict) in &steps {
        let not_one =
            |_| PyTypeError::new_err(format!("expected a hilt.Stream as each key, but got {key:?}"));
        streams.push(key.cast::<PyStream>().map_err(not_one)?.clone());
        feed_dicts.push(feed_dict);
    }
    session.context().check_open()?;
    let (_locks, mut starter) = (lock_all(py, &streams, &mut timeout)?, Starter::default());
    starter.steps.reserve(streams.len());
    for (index, (stream, feed_dict)) in streams.iter().zip(&feed_dicts).enumerate() {
        starter.add(session, stream, feed_dict).map_err(|failure| blame(&streams, index, failure))?;
    }

    let (steps, context) = (starter.steps, session.context());
    let is_quick = matches!(&steps[..], [(_, job)] if job.is_quick());
    let work = |cancel: &Cancel| {
        let members: Vec<Member> = steps.iter().map(|(_, job)| (job, cancel)).collect();
        let (mut ends, mut failure) = (Vec::from_iter(steps.iter().map(|_| None)), None);
        let finished = |index: usize, finished: Finished| {
            match finished.and_then(|(results, receipt)| Ok((steps[index].0.after(results)?, receipt))) {
                Ok(end) => ends[index] = Some(end),
                Err(error) => failure = Some((index, error)),
            }
            if failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        run_together(context, &members, cancel, finished)?;
        match failure {
            // An enqueue on a closed queue is cancelled too, but not from outside.
            Some((_, error)) if error.is_stop() && cancel.check().is_err() => Err(error),
            Some(failure) => Ok(Err(failure)),
            None => Ok(Ok(ends)),
        }
    };
    let ends = running::run(py, context, is_quick, timeout, work)?;
    let ends = ends.map_err(|(index, error)| blame(&streams, index, error))?;

    let (answers, mut moves) = (PyDict::new(py), Vec::with_capacity(streams.len()));
    for (stream, ((next, results), receipt)) in streams.iter().zip(ends.into_iter().flatten()) {
        answers.set_item(stream, stream.get().answer(py, results)?)?;
        moves.push((next, receipt));
    }
    for (stream, (next, receipt)) in streams.iter().zip(moves) {
        stream.get().move_to(next);
        receipt.accept();
    }
    Ok(answers)
}
