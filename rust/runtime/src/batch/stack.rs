//! Computing one run of kernels for many runs.

use std::borrow::Cow;
use std::sync::OnceLock;

use hilt_compile::Binding;
use hilt_compile::batch::{Region, Taken, are_equal};
use hilt_core::{Backend, Cancel, Device, ErrorKind, LaunchError, Result, Tensor, Tensors, error};
use smallvec::SmallVec;

use crate::Context;
use crate::plan::{Batched, Kernels};

/// Up to so many weights stay in cache, so each thread can afford to read them all for runs of its own.
const CACHED_WEIGHTS: usize = 1 << 20;
/// The fewest runs that are worth a thread then.
const LEAST_RUNS: usize = 4;
/// The costs between which the runs of a separate region are shared out between the threads. Below, all of them
/// together are too little work. Above, each run's kernels use the threads themselves.
const LEAST_SHARED_COST: usize = 1 << 16;
const MOST_SHARED_COST: usize = 1 << 24;
/// The cost of running a region, apart from its kernels.
const REGION: usize = 1 << 12;

/// The outputs of `kernels` for each of `runs`. A run that gets none must compute its own: it gains nothing by company,
/// or it was in a stack that failed, and only alone does it get the error that is its own.
pub(super) fn compute(
    context: &Context,
    kernels: &Kernels,
    runs: &[&[Tensor]],
    cancel: &Cancel,
) -> Result<Vec<Option<Tensors>>> {
    let outputs: Vec<OnceLock<Tensors>> = runs.iter().map(|_| OnceLock::new()).collect();
    let (segment, mut order) = (&kernels.segment, Vec::from_iter(0..runs.len()));
    let (backend, batching) = (context.devices().backend(segment.device)?, kernels.batching());
    let sizes = |run: &usize| batching.products.sizes(runs[*run]);
    order.sort_by(|a, b| sizes(a).cmp(sizes(b)));
    for alike in order.chunk_by(|a, b| sizes(a).eq(sizes(b))).filter(|alike| alike.len() > 1) {
        let most = batching.products.most_runs(runs[alike[0]], backend.target());
        if most < 2 {
            continue;
        }
        let inputs: Vec<&[Tensor]> = alike.iter().map(|&run| runs[run]).collect();
        let (batched, threads) = (batching.for_runs(segment, &inputs), backend.threads());
        let fewest = alike.len().div_ceil(most);
        let shared_out = fewest.next_multiple_of(threads).min(alike.len() / LEAST_RUNS).max(fewest);
        let is_shared_out = batching.products.weights <= CACHED_WEIGHTS && 2 * shared_out > threads;
        let count = if is_shared_out { shared_out } else { fewest };
        let task = |part: usize, cancel: &Cancel| {
            let range = part * alike.len() / count..(part + 1) * alike.len() / count;
            if range.len() < 2 {
                return Ok(());
            }
            let stack =
                Stack { context, backend, device: segment.device, batched: &batched, runs: range.len() };
            match stack.run(&inputs[range.clone()], cancel) {
                Ok(all) => alike[range].iter().zip(all).for_each(|(&run, own)| _ = outputs[run].set(own)),
                Err(error) if error.is_stop() || error.kind() == ErrorKind::Internal => return Err(error),
                Err(_) => {}
            }
            Ok(())
        };
        match is_shared_out {
            true => backend.side_by_side(count, cancel, &task)?,
            false => (0..count).try_for_each(|part| task(part, cancel))?,
        }
    }
    Ok(outputs.into_iter().map(OnceLock::into_inner).collect())
}

/// What a register holds for the runs of a stack.
#[derive(Clone)]
enum Value {
    Shared(Tensor),
    Stacked(Tensor),
    Separate(Vec<Tensor>),
}

impl Value {
    /// The value in one `run`.
    #[inline]
    fn of(&self, run: usize) -> Cow<'_, Tensor> {
        match self {
            Value::Shared(tensor) => Cow::Borrowed(tensor),
            Value::Stacked(stack) => Cow::Owned(stack.row(run)),
            Value::Separate(all) => Cow::Borrowed(&all[run]),
        }
    }

    /// Whether two runs can be in one stack of a region that takes it so.
    #[inline]
    fn agrees(&self, taken: Taken, a: usize, b: usize) -> bool {
        match (self, taken) {
            (Value::Shared(_), _) | (Value::Stacked(_), Taken::Stacked | Taken::Measured) => true,
            (_, Taken::Shared) => are_equal(&self.of(a), &self.of(b)),
            _ => self.of(a).shape() == self.of(b).shape(),
        }
    }
}

struct Stack<'a> {
    context: &'a Context,
    backend: &'a dyn Backend,
    device: Device,
    batched: &'a Batched,
    runs: usize,
}

impl Stack<'_> {
    /// Each run's outputs, given its `inputs`.
    fn run(&self, inputs: &[&[Tensor]], cancel: &Cancel) -> Result<Vec<Tensors>> {
        let input =
            |index: usize| Some(Value::Separate(inputs.iter().map(|run| run[index].clone()).collect()));
        let mut registers: Vec<Option<Value>> = (0..inputs[0].len()).map(input).collect();
        registers.resize(self.batched.registers, None);
        fn read(registers: &[Option<Value>], register: usize) -> Result<&Value> {
            registers[register].as_ref().ok_or_else(|| error!(Internal, "a region's input is not there"))
        }
        for region in &self.batched.regions {
            cancel.check()?;
            let given: Vec<&Value> =
                region.inputs.iter().map(|input| read(&registers, input.0)).collect::<Result<_>>()?;
            let outputs = if region.is_together {
                self.together(region, &given, cancel)?
            } else {
                self.apart(region, &given, cancel)?
            };
            region.outputs.iter().zip(outputs).for_each(|(output, value)| registers[output.0] = Some(value));
            region.frees.iter().for_each(|&register| registers[register] = None);
        }
        let results: Vec<&Value> =
            self.batched.results.iter().map(|&at| read(&registers, at)).collect::<Result<_>>()?;
        // A row that is kept must not keep its stack alive, and here is the last place where threads share that work.
        let own = |value: &Value, run: usize| match value {
            Value::Stacked(stack) if stack.gpu().is_none() && stack.nbytes() > 64 * self.runs => {
                stack.row(run).into_owned()
            }
            _ => Ok(value.of(run).into_owned()),
        };
        (0..self.runs).map(|run| results.iter().map(|value| own(value, run)).collect()).collect()
    }

    /// What `then` makes of the binding of `region` for `inputs`.
    fn bound<T>(
        &self,
        region: &Region,
        inputs: &[Cow<Tensor>],
        cancel: &Cancel,
        then: impl FnOnce(&Binding, &[&Tensor]) -> Result<T, LaunchError>,
    ) -> Result<T> {
        let inputs: SmallVec<[&Tensor; 8]> = inputs.iter().map(Cow::as_ref).collect();
        let binding = self.batched.kernels[region.segment].binding(self.context, &inputs, cancel);
        binding.and_then(|binding| then(&binding, &inputs)).map_err(|failure| failure.error)
    }

    fn compute(&self, region: &Region, inputs: &[Cow<Tensor>], cancel: &Cancel) -> Result<Tensors> {
        self.bound(region, inputs, cancel, |binding, inputs| binding.executable.run(inputs, cancel))
    }

    /// Runs a region once for each run.
    fn apart(&self, region: &Region, given: &[&Value], cancel: &Cancel) -> Result<Vec<Value>> {
        let inputs = |run: usize| given.iter().map(|value| value.of(run)).collect::<SmallVec<[_; 8]>>();
        let outputs: Vec<OnceLock<Tensors>> = (0..self.runs).map(|_| OnceLock::new()).collect();
        let task = |run: usize, cancel: &Cancel| {
            Ok(_ = outputs[run].set(self.compute(region, &inputs(run), cancel)?))
        };
        let cost =
            self.bound(region, &inputs(0), cancel, |binding, _| Ok(binding.cost.saturating_add(REGION)))?;
        let keeps_threads_busy = 2 * self.runs > self.backend.threads() || cost < 8 * LEAST_SHARED_COST;
        match cost <= MOST_SHARED_COST && cost * self.runs >= LEAST_SHARED_COST && keeps_threads_busy {
            true => self.backend.side_by_side(self.runs, cancel, &task)?,
            false => (0..self.runs).try_for_each(|run| task(run, cancel))?,
        }
        Ok(by_output(region, outputs.into_iter().filter_map(OnceLock::into_inner)))
    }

    /// Runs a region once for all the runs, or if they turn out to differ, once for each set of those that agree.
    fn together(&self, region: &Region, given: &[&Value], cancel: &Cancel) -> Result<Vec<Value>> {
        let agree = |a, b| given.iter().zip(&region.inputs).all(|(value, input)| value.agrees(input.1, a, b));
        let mut sets: Vec<Vec<usize>> = Vec::new();
        for run in 0..self.runs {
            match sets.iter_mut().find(|set| agree(set[0], run)) {
                Some(set) => set.push(run),
                None => sets.push(vec![run]),
            }
        }
        let mut outputs = vec![Tensors::new(); if sets.len() > 1 { self.runs } else { 0 }];
        for set in &sets {
            let input = |(value, &(_, taken)): (&&Value, &(usize, Taken))| match (value, taken) {
                (Value::Stacked(stack), Taken::Stacked) if set.len() == self.runs => Ok(stack.clone()),
                (_, Taken::Stacked) => {
                    self.stacked(set.iter().map(|&run| value.of(run).into_owned()).collect())
                }
                _ => Ok(value.of(set[0]).into_owned()),
            };
            let inputs = given.iter().zip(&region.inputs).map(|each| input(each).map(Cow::Owned));
            let tensors = self.compute(region, &inputs.collect::<Result<Vec<_>>>()?, cancel)?;
            let value = |(tensor, &(_, is_stacked))| {
                if is_stacked { Value::Stacked(tensor) } else { Value::Shared(tensor) }
            };
            let values: Vec<Value> = tensors.into_iter().zip(&region.outputs).map(value).collect();
            if sets.len() == 1 {
                return Ok(values);
            }
            for (position, &run) in set.iter().enumerate() {
                outputs[run] = values.iter().map(|value| value.of(position).into_owned()).collect();
            }
        }
        Ok(by_output(region, outputs.into_iter()))
    }

    fn stacked(&self, mut rows: Vec<Tensor>) -> Result<Tensor> {
        // One run's value may be a constant on the host, and another's computed on the GPU.
        if rows.iter().any(|row| row.gpu().is_some()) {
            let devices = self.context.devices();
            rows = rows.into_iter().map(|row| devices.to_device(row, self.device)).collect::<Result<_>>()?;
        }
        Tensor::stack(&rows)
    }
}

/// The outputs of `region`, from those of each run.
fn by_output(region: &Region, runs: impl Iterator<Item = Tensors>) -> Vec<Value> {
    let mut columns = vec![Vec::new(); region.outputs.len()];
    runs.for_each(|outputs| columns.iter_mut().zip(outputs).for_each(|(column, output)| column.push(output)));
    columns.into_iter().map(Value::Separate).collect()
}
