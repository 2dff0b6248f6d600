//! A loop whose state is fed back by handle.

mod growth;

use std::sync::Arc;

use growth::{growing_axis, moved};
use hilt_core::{Cancel, Error, Result, Shape, Tensor, Tensors, ensure, error};
use hilt_graph::{Graph, TensorId};
use smallvec::SmallVec;

use crate::execute::Executor;
use crate::feed::blame_feed;
use crate::plan::Input;
use crate::{Callable, Feed, Fetch, Fetched, Results, Session, Snapshot, TensorHandle, lock};

/// What a stream shares with its forks, and with streams that were made alike.
pub(crate) struct Loop {
    session: Session,
    /// The user's fetches, then each state's output.
    fetches: Vec<Fetch>,
    /// Each state's input, then the tensors that are fed unchanged, with their first values.
    inputs: Vec<Input>,
    initial: Vec<TensorHandle>,
    states: usize,
    /// The axis of each state that is held first.
    axes: Vec<usize>,
    /// The states in the order in which they were given. They are held in the graph's, so that streams that were made
    /// apart have one plan.
    listed: Vec<usize>,
    /// The states that [look reversed](looks_reversed). They are sound if each step feeds their outputs.
    suspects: Vec<(TensorId, TensorId)>,
}

/// Whether a state would be fed to a computed tensor, from a placeholder.
fn looks_reversed(graph: &Graph, (input, output): (TensorId, TensorId)) -> bool {
    let is_placeholder = |id: TensorId| &*graph.node(id.node).op_type == "Placeholder";
    is_placeholder(output) && !is_placeholder(input)
}

fn reversed(graph: &Graph, (input, output): (TensorId, TensorId)) -> Error {
    let (key, value) = (graph.name(input), graph.name(output));
    error!(
        InvalidArgument,
        "state is the wrong way round: it maps each input to the output that feeds it, so write {{{value:?}: {key:?}}}"
    )
}

/// Steps a graph, feeding some of its outputs back to inputs. It never changes: a step gives the stream that follows.
/// So a clone is a fork, and a call that fails moves nothing.
#[derive(Clone)]
pub struct Stream {
    shared: Arc<Loop>,
    state: Arc<[TensorHandle]>,
}

impl Stream {
    /// `state` pairs each input with the output that feeds it. Entries of `initial` that are not state are
    /// fed at every step.
    pub fn new(
        session: &Session,
        fetches: &[Fetch],
        state: &[(TensorId, TensorId)],
        mut initial: Vec<(TensorId, Feed)>,
    ) -> Result<Stream> {
        let (context, graph) = (&session.context, session.graph());
        context.state.check_open()?;
        let (given, mut state) = (state, state.to_vec());
        state.sort_unstable();
        let listed = given.iter().map(|pair| state.partition_point(|other| other < pair)).collect();
        for (index, &(input, output)) in state.iter().enumerate() {
            let (name, from, to) = (graph.name(input), graph.fact(output), graph.fact(input));
            ensure!(
                from.dtype == to.dtype,
                InvalidType,
                "state {name:?} is {to}, but {:?} is {from}",
                graph.name(output)
            );
            let position = initial[index..].iter().position(|(id, _)| *id == input);
            let lacking = || match looks_reversed(graph, (input, output)) {
                true => reversed(graph, (input, output)),
                false => error!(
                    InvalidArgument,
                    "state {name:?} needs one initial value: give its {to} in `initial`"
                ),
            };
            initial.swap(index, index + position.ok_or_else(lacking)?);
        }
        initial[state.len()..].sort_by_key(|(id, _)| *id);
        let given: Vec<TensorId> = initial.iter().map(|(id, _)| *id).collect();
        let inputs = session.feeder(&given)?.plans.request.feeds.clone();
        let hold = |((_, feed), input): ((TensorId, Feed), &Input)| session.hold_feed(input, feed);
        let mut initial = initial.into_iter().zip(&inputs).map(hold).collect::<Result<Vec<_>>>()?;
        let (mut fetches, mut axes) = (fetches.to_vec(), Vec::new());
        for (index, &(input, output)) in state.iter().enumerate() {
            let axis = context
                .devices()
                .backend(inputs[index].device)?
                .target()
                .appends_in_place()
                .then(|| growing_axis(graph, input, output))
                .flatten();
            fetches.push(axis.map_or(Fetch::Hold(output), |axis| Fetch::Grow(output, input, axis)));
            axes.push(axis.unwrap_or(0));
            if let Some(axis) = axis {
                let held = context.devices().dense(moved(initial[index].tensor()?, axis, 0))?;
                initial[index] = session.hold(&inputs[index], held)?;
            }
        }
        let suspects = state.iter().copied().filter(|&pair| looks_reversed(graph, pair)).collect();
        let shared = Loop {
            session: session.clone(),
            fetches,
            inputs,
            initial,
            states: state.len(),
            axes,
            listed,
            suspects,
        };
        let shared = shared.intern();
        Ok(Stream { state: shared.initial[..shared.states].into(), shared })
    }

    /// The session that it runs in.
    pub fn session(&self) -> &Session {
        &self.shared.session
    }

    /// The callable for steps that are given `feeds`, which are its first.
    pub fn callable(&self, feeds: &[TensorId]) -> Result<Arc<Callable>> {
        let Loop { session, fetches, inputs, suspects, .. } = &*self.shared;
        let mut all = SmallVec::<[TensorId; 8]>::from_slice(feeds);
        for input in inputs {
            ensure!(
                !feeds.contains(&input.id),
                "the stream itself feeds {:?}",
                session.graph().name(input.id)
            );
            all.push(input.id);
        }
        if let Some(&pair) = suspects.iter().find(|(_, output)| !all.contains(output)) {
            return Err(reversed(session.graph(), pair));
        }
        session.callable(fetches, &all)
    }

    /// Whether `other` has the same [callable](Stream::callable) for the same feeds.
    #[inline]
    pub fn is_like(&self, other: &Stream) -> bool {
        let (ours, theirs) = (&*self.shared, &*other.shared);
        let has_same_inputs =
            || ours.inputs.iter().map(|input| input.id).eq(theirs.inputs.iter().map(|input| input.id));
        Arc::ptr_eq(&self.shared, &other.shared)
            || (Arc::ptr_eq(&ours.session.context, &theirs.session.context)
                && ours.fetches == theirs.fetches
                && has_same_inputs())
    }

    fn held(&self) -> impl Iterator<Item = &TensorHandle> {
        self.state.iter().chain(&self.shared.initial[self.shared.states..])
    }

    /// All the feeds of one step of a [`Stream::callable`], given the first. Its results are for [`Stream::after`].
    #[inline]
    pub fn feeds<I: Iterator<Item = Feed>>(&self, given: I) -> Result<impl Iterator<Item = Feed> + use<I>> {
        let held: SmallVec<[Feed; 4]> = self.held().map(Feed::held_by).collect::<Result<_>>()?;
        Ok(given.chain(held))
    }

    /// One step for each entry along the first axis of `feeds`, as [`Stream::after`] gives one. The results are stacked.
    pub fn scan(
        &self,
        callable: &Callable,
        feeds: impl Iterator<Item = Feed>,
        cancel: &Cancel,
    ) -> Result<(Stream, Results)> {
        let context = &self.session().context;
        self.after(Executor::with(context, cancel, |executor| {
            self.run_steps(executor, callable, feeds, cancel)
        })?)
    }

    fn run_steps(
        &self,
        executor: &Executor,
        callable: &Callable,
        feeds: impl Iterator<Item = Feed>,
        cancel: &Cancel,
    ) -> Result<Results> {
        let (shared, request) = (&*self.shared, &callable.plans.request);
        let (context, graph) = (&*shared.session.context, shared.session.graph());
        let mut sequences = Tensors::new();
        for (feed, input) in feeds.zip(&request.feeds) {
            let mut whole = input.clone();
            whole.fact.dims.iter_mut().for_each(|dims| {
                dims.insert(
                    0,
                    sequences.first().map_or(hilt_core::UNKNOWN, |first| (first.shape()[0] as i64).into()),
                )
            });
            let sequence =
                context.receive(feed, graph, &whole).map_err(|error| blame_feed(graph, input.id, error))?;
            let length = sequence
                .shape()
                .first()
                .filter(|length| sequences.iter().all(|other| other.shape()[0] == **length));
            let unequal = || {
                error!(
                    InvalidArgument,
                    "the feeds of a scan need first axes of one size, but got {sequence:?}"
                )
            };
            length.ok_or_else(|| blame_feed(graph, input.id, unequal()))?;
            sequences.push(sequence);
        }
        let steps = sequences
            .first()
            .ok_or_else(|| error!(InvalidArgument, "a scan needs at least one feed"))?
            .shape()[0];

        let mut current: Tensors = sequences.clone();
        self.held().try_for_each(|handle| handle.tensor().map(|tensor| current.push(tensor)))?;
        let mut columns = vec![Vec::new(); request.fetches.len() - shared.states];
        for step in 0..steps {
            cancel.check()?;
            current.iter_mut().zip(&sequences).for_each(|(feed, sequence)| *feed = sequence.row(step));
            let mut results = executor.run(&callable.plans, &current)?;
            for (index, next) in results.drain(columns.len()..).enumerate() {
                shared.check_state(index, &moved(next.clone(), 0, shared.axes[index]))?;
                current[sequences.len() + index] = next;
            }
            columns.iter_mut().zip(results).for_each(|(column, result)| column.push(result));
        }
        // One step's result may be a constant on the host, and another's computed on a GPU.
        for column in &mut columns {
            if let Some(gpu) = column.iter().find_map(Tensor::gpu) {
                *column = column
                    .drain(..)
                    .map(|row| context.devices().to_device(row, gpu))
                    .collect::<Result<_>>()?;
            }
        }

        let stack = |(column, &id): (&Vec<Tensor>, &TensorId)| {
            let fact = graph.fact(id);
            let empty: Shape = [0]
                .into_iter()
                .chain(fact.dims.iter().flatten().map(|dim| dim.size().unwrap_or(0)))
                .collect();
            match steps {
                0 => Tensor::empty(fact.dtype, &empty),
                _ => Tensor::stack(column)
                    .map_err(|error| error.about(format_args!("the results of {:?}", graph.name(id)))),
            }
        };
        let mut tensors: Tensors = columns.iter().zip(&request.fetches).map(stack).collect::<Result<_>>()?;
        tensors.extend(current.drain(sequences.len()..).take(shared.states));
        executor.commit()?;
        callable.deliver(tensors, cancel)
    }

    /// The stream after a step that has given `results`, and the answers to its fetches.
    #[inline]
    pub fn after(&self, mut results: Results) -> Result<(Stream, Results)> {
        let shared = &*self.shared;
        let first = results.len() - shared.states;
        for (index, (next, input)) in results[first..].iter().zip(&shared.inputs).enumerate() {
            if let Fetched::Handle(next) = next
                && (shared.axes[index] > 0 || !input.fact.admits(&next.about().shape))
            {
                shared.check_state(index, &moved(next.tensor()?, 0, shared.axes[index]))?;
            }
        }
        let next = |(next, old): (Fetched, &TensorHandle)| match next {
            Fetched::Handle(next) => next,
            _ => old.clone(),
        };
        let mut states = results.drain(first..).zip(self.state.iter()).map(next);
        // A range has a trusted length, so this allocates once.
        let state = (0..shared.states).map(|_| states.next().expect("each state is fetched")).collect();
        drop(states);
        Ok((Stream { shared: self.shared.clone(), state }, results))
    }

    /// Each state's input, with a new handle to its value.
    pub fn state(&self) -> Result<Vec<(TensorId, TensorHandle)>> {
        let Loop { session, inputs, axes, listed, .. } = &*self.shared;
        let handle = |index: usize, held: &TensorHandle| match axes[index] {
            0 => held.to(held.about().device),
            axis => {
                session.hold(&inputs[index], session.context.devices().dense(moved(held.tensor()?, 0, axis))?)
            }
        };
        listed.iter().map(|&index| Ok((inputs[index].id, handle(index, &self.state[index])?))).collect()
    }

    /// The stream in its initial state.
    pub fn reset(&self) -> Stream {
        Stream { shared: self.shared.clone(), state: self.shared.initial[..self.shared.states].into() }
    }

    /// The state as it is now.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let context = &self.session().context;
        let Loop { inputs, axes, listed, .. } = &*self.shared;
        let entry = |&index: &usize| {
            Ok((
                self.session().graph().name(inputs[index].id),
                moved(self.state[index].tensor()?, 0, axes[index]),
            ))
        };
        let values = listed.iter().map(entry).collect::<Result<_>>()?;
        Ok(Snapshot { values, origin: Arc::downgrade(&context.state) })
    }

    /// The stream with the state in a snapshot of one whose states have the same names.
    pub fn restored(&self, snapshot: &Snapshot) -> Result<Stream> {
        let Loop { session, inputs, states, .. } = &*self.shared;
        let context = &session.context;
        let ours: Vec<_> = inputs[..*states].iter().map(|input| session.graph().name(input.id)).collect();
        let mismatch = || {
            let theirs: Vec<_> = snapshot.values.iter().map(|(name, _)| name).collect();
            error!(InvalidArgument, "the stream's states are {ours:?}, but the snapshot's are {theirs:?}")
        };
        let restore = |(index, name)| {
            let found = snapshot
                .values
                .iter()
                .find(|(stored, _)| stored == name)
                .filter(|_| snapshot.values.len() == *states);
            let (tensor, input): (&Tensor, &Input) = (&found.ok_or_else(mismatch)?.1, &inputs[index]);
            self.shared.check_state(index, tensor)?;
            let (devices, axis) = (context.devices(), self.shared.axes[index]);
            let tensor = match std::ptr::eq(snapshot.origin.as_ptr(), &*context.state) {
                true => tensor.clone(),
                false if tensor.gpu().is_none() && !input.device.is_gpu() => {
                    devices.upload(tensor.clone(), input.device)?
                }
                false => devices.upload(devices.dense(tensor.clone())?, input.device)?,
            };
            session.hold(input, devices.dense(moved(tensor, axis, 0))?)
        };
        Ok(Stream {
            shared: self.shared.clone(),
            state: ours.iter().enumerate().map(restore).collect::<Result<_>>()?,
        })
    }
}

impl Loop {
    /// The session's last loop if that is the same, or else this one. A batch of streams that share one misses the cache
    /// far less often.
    fn intern(self) -> Arc<Loop> {
        let last = lock(&self.session.last_loop).upgrade();
        last.filter(|last| last.is_same(&self)).unwrap_or_else(|| {
            let new = Arc::new(self);
            *lock(&new.session.last_loop) = Arc::downgrade(&new);
            new
        })
    }

    fn is_same(&self, other: &Loop) -> bool {
        let same_input = |(a, b): (&Input, &Input)| a.id == b.id && a.fact.dims == b.fact.dims;
        let same_value = |(a, b): (&TensorHandle, &TensorHandle)| {
            let (Ok(a), Ok(b)) = (a.tensor(), b.tensor()) else { return false };
            a.is(&b)
                || (a.shape() == b.shape() && a.as_bytes().is_some_and(|bytes| Some(bytes) == b.as_bytes()))
        };
        (&self.fetches, &self.listed, self.inputs.len())
            == (&other.fetches, &other.listed, other.inputs.len())
            && self.inputs.iter().zip(&other.inputs).all(same_input)
            && self.initial.iter().zip(&other.initial).all(same_value)
    }

    fn check_state(&self, index: usize, value: &Tensor) -> Result<()> {
        let Input { id, fact, .. } = &self.inputs[index];
        fact.check(value)
            .map_err(|error| error.about(format_args!("state {:?}", self.session.graph().name(*id))))
    }
}
