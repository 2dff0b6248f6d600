//! Taking one stack of runs through the regions of a segment.

use std::borrow::Cow;
use std::sync::OnceLock;

use hilt_compile::Binding;
use hilt_compile::batch::{Region, Taken, are_equal};
use hilt_core::{Backend, Cancel, Device, LaunchError, Result, Tensor, Tensors, ensure, error};
use hilt_cpu::Cpu;
use smallvec::SmallVec;

use crate::Context;
use crate::execute::own_bytes;
use crate::plan::Batched;

/// The costs between which the runs of a separate region are shared out between the threads. Below, all of them
/// together are too little work. Above, each run's kernels use the threads themselves.
const LEAST_SHARED_COST: usize = 1 << 16;
const MOST_SHARED_COST: usize = 1 << 24;
/// The cost of running a region, apart from its kernels.
const REGION: usize = 1 << 12;
/// A stack's temporaries may take what so many ops may.
const SPARES: usize = 4;

/// What a register holds for the runs of a stack.
#[derive(Clone)]
enum Value<'a> {
    /// This one of each run's inputs.
    Given(&'a [&'a [Tensor]], usize),
    Shared(Tensor),
    Stacked(Tensor),
    Separate(Vec<Tensor>),
}

impl Value<'_> {
    /// The value in one `run`.
    #[inline]
    fn of(&self, run: usize) -> Cow<'_, Tensor> {
        match self {
            Value::Given(runs, input) => Cow::Borrowed(&runs[run][*input]),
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

/// What a stack has computed.
pub(super) struct Outputs<'a>(Vec<Value<'a>>);

impl Outputs<'_> {
    /// Those of one `run`. A row that is kept must not keep its stack alive, so it is copied.
    pub fn of(&self, run: usize, cpu: &Cpu) -> Result<Tensors> {
        let own = |value: &Value| match value {
            Value::Stacked(stack) if stack.gpu().is_none() && stack.nbytes() > 64 * stack.shape()[0] => {
                cpu.copy_row(stack, run)
            }
            _ => Ok(value.of(run).into_owned()),
        };
        self.0.iter().map(own).collect()
    }
}

/// What each run may hold from one region to the next.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    pub bytes: usize,
    /// The segment's outputs are the runs' results, which must all be held in any case.
    pub gives_results: bool,
}

pub(super) struct Stack<'a> {
    pub context: &'a Context,
    pub backend: &'a dyn Backend,
    pub device: Device,
    pub batched: &'a Batched,
    pub runs: usize,
    pub allowance: Allowance,
}

impl Stack<'_> {
    /// The outputs, given each run's `inputs`.
    pub fn run<'a>(&self, inputs: &'a [&'a [Tensor]], cancel: &Cancel) -> Result<Outputs<'a>> {
        let mut registers =
            Vec::from_iter((0..inputs[0].len()).map(|input| Some(Value::Given(inputs, input))));
        registers.resize(self.batched.registers, None);
        fn read<'a>(registers: &'a [Option<Value>], register: usize) -> Result<&'a Value<'a>> {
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
        let result =
            |&at: &usize| registers[at].take().ok_or_else(|| error!(Internal, "an output is not there"));
        self.batched.results.iter().map(result).collect::<Result<_>>().map(Outputs)
    }

    /// An error if so many `runs` may not hold these `outputs` of `region`.
    fn weigh(&self, region: &Region, outputs: &mut Tensors, runs: usize) -> Result<()> {
        let Allowance { bytes, gives_results } = self.allowance;
        let is_result = |register| gives_results && self.batched.results.contains(&register);
        let large = outputs.iter_mut().zip(&region.outputs).filter(|(tensor, _)| tensor.nbytes() > bytes / 8);
        let held = own_bytes(large.filter(|(_, output)| !is_result(output.0)).map(|(tensor, _)| tensor));
        ensure!(
            held / runs <= bytes,
            ResourceExhausted,
            "the runs' values are too large to hold all at once"
        );
        Ok(())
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

    /// Runs a region once for each run.
    fn apart(&self, region: &Region, given: &[&Value], cancel: &Cancel) -> Result<Vec<Value<'static>>> {
        let inputs = |run: usize| given.iter().map(|value| value.of(run)).collect::<SmallVec<[_; 8]>>();
        let outputs: Vec<OnceLock<Tensors>> = (0..self.runs).map(|_| OnceLock::new()).collect();
        let task = |run: usize, cancel: &Cancel| {
            let mut own = self.bound(region, &inputs(run), cancel, |binding, inputs| {
                binding.executable.run(inputs, cancel)
            })?;
            self.weigh(region, &mut own, 1).map(|()| _ = outputs[run].set(own))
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

    /// Runs a region once for all the runs, or if they turn out to differ, once for each set of those that agree. A set
    /// whose temporaries would be too large is cut up further.
    fn together(&self, region: &Region, given: &[&Value], cancel: &Cancel) -> Result<Vec<Value<'static>>> {
        let agree = |a, b| given.iter().zip(&region.inputs).all(|(value, input)| value.agrees(input.1, a, b));
        let mut sets: Vec<Vec<usize>> = Vec::new();
        for run in 0..self.runs {
            match sets.iter_mut().find(|set| agree(set[0], run)) {
                Some(set) => set.push(run),
                None => sets.push(vec![run]),
            }
        }
        let (mut outputs, most_bytes) = (Vec::new(), SPARES * self.backend.target().spare_bytes());
        while let Some(set) = sets.pop() {
            let input = |(value, &(_, taken)): (&&Value, &(usize, Taken))| match (value, taken) {
                (Value::Stacked(stack), Taken::Stacked) if set.len() == self.runs => Ok(stack.clone()),
                (_, Taken::Stacked) => self.stacked(set.iter().map(|&run| value.of(run)).collect()),
                _ => Ok(value.of(set[0]).into_owned()),
            };
            let inputs = given.iter().zip(&region.inputs).map(|each| input(each).map(Cow::Owned));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let computed = self.bound(region, &inputs, cancel, |binding, inputs| {
                match binding.bytes.div_ceil(most_bytes).min(set.len()) {
                    0 | 1 => binding.executable.run(inputs, cancel).map(Ok),
                    parts => Ok(Err(parts)),
                }
            });
            let mut tensors = match computed? {
                Ok(tensors) => tensors,
                Err(parts) => {
                    sets.extend(set.chunks(set.len() / parts).map(<[usize]>::to_vec));
                    continue;
                }
            };
            self.weigh(region, &mut tensors, set.len())?;
            let value = |(tensor, &(_, is_stacked))| {
                if is_stacked { Value::Stacked(tensor) } else { Value::Shared(tensor) }
            };
            let values: Vec<Value> = tensors.into_iter().zip(&region.outputs).map(value).collect();
            if set.len() == self.runs {
                return Ok(values);
            }
            outputs.resize(self.runs, Tensors::new());
            for (position, &run) in set.iter().enumerate() {
                outputs[run] = values.iter().map(|value| value.of(position).into_owned()).collect();
            }
        }
        Ok(by_output(region, outputs.into_iter()))
    }

    fn stacked(&self, rows: Vec<Cow<Tensor>>) -> Result<Tensor> {
        let devices = self.context.devices();
        if rows.iter().all(|row| row.gpu().is_none()) {
            return devices.cpu.stack(rows.iter().map(Cow::as_ref));
        }
        // One run's value may be a constant on the host, and another's computed on the GPU.
        let there = rows.into_iter().map(|row| devices.to_device(row.into_owned(), self.device));
        Tensor::stack(&there.collect::<Result<Vec<_>>>()?)
    }
}

/// The outputs of `region`, from those of each run.
fn by_output(region: &Region, runs: impl Iterator<Item = Tensors>) -> Vec<Value<'static>> {
    let mut columns =
        Vec::from_iter(region.outputs.iter().map(|_| Vec::with_capacity(runs.size_hint().1.unwrap_or(0))));
    runs.for_each(|outputs| columns.iter_mut().zip(outputs).for_each(|(column, output)| column.push(output)));
    columns.into_iter().map(Value::Separate).collect()
}
