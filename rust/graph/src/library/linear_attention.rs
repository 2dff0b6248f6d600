//! Attention whose past is one matrix for each head. One step is primitives; more run in turn on the host.

use hilt_core::{DType, Result, Tensor, Tensors, ensure, error};

use crate::Val;
use crate::effect::Hosted;

/// The `float32` operands of linear attention. `K` and `V` are the widths of a key and a value, and are not 0.
#[derive(Clone, Copy)]
pub struct LinearAttention<'a> {
    /// `[batch, steps, heads, readers, K]`: several queries may read one head.
    pub queries: Val<'a>,
    /// `[batch, steps, heads, K]`
    pub keys: Val<'a>,
    /// `[batch, steps, heads, V]`
    pub values: Val<'a>,
    /// `[batch, heads, K, V]`
    pub state: Val<'a>,
    /// What each step first multiplies the state's rows by. It broadcasts to the keys.
    pub decay: Option<Val<'a>>,
    /// With it, a step writes this share of how far its value is from what the state gives for its key. It
    /// broadcasts to `[batch, steps, heads, 1]`.
    pub rate: Option<Val<'a>>,
}

impl<'a> LinearAttention<'a> {
    /// What the queries read, as `[batch, steps, heads, readers, V]`, and the last state. With `history`, also
    /// the state after each step.
    pub fn run(self, history: bool) -> Result<Vec<Val<'a>>> {
        let (trace, [batch, steps, heads]) = (self.keys.trace, [0, 1, 2].map(|axis| self.keys.dim(axis)));
        let (width, depth) = (self.values.dim(3), self.keys.dim(3));
        let shapes = [
            trace.vector(&[batch, steps, heads, self.queries.dim(3), width]),
            self.state.shape(),
            trace.vector(&[batch, steps, heads, depth, width]),
        ];
        let shapes = &shapes[..2 + usize::from(history)];
        let results = if matches!(steps.equal(1.0).demand_one(), Ok(1)) {
            self.step()
        } else {
            let decay = self.decay.map(|decay| decay.broadcast(self.keys.shape()));
            let rate = self.rate.map(|rate| rate.broadcast(self.keys.shape_with(3, trace.int(1))));
            let mut operands = vec![self.queries, self.keys, self.values, self.state];
            operands.extend(decay.into_iter().chain(rate));
            let fact = |&shape| trace.zero(DType::F32).broadcast(shape).fact_like(DType::F32, &[]);
            let facts = shapes.iter().map(fact).collect::<Result<Vec<_>>>()?;
            let (decays, corrects) = (decay.is_some(), rate.is_some());
            trace.on_host(&operands, &facts, move |call| recur(call, decays, corrects, history))
        };
        Ok(results.into_iter().zip(shapes).map(|(result, &shape)| result.reshape(shape)).collect())
    }

    fn step(self) -> Vec<Val<'a>> {
        let only = |x: Val<'a>| x.take(1, x.trace.int(0));
        let (key, value) = (only(self.keys), only(self.values).unsqueeze(&[2]));
        let state = self.decay.map_or(self.state, |decay| self.state * only(decay).unsqueeze(&[3]));
        let correction = |rate| only(rate).unsqueeze(&[3]) * (value - key.unsqueeze(&[2]).matmul(state));
        let state = state + key.unsqueeze(&[3]) * self.rate.map_or(value, correction);
        vec![only(self.queries).matmul(state), state, state]
    }
}

fn floats(tensor: &Tensor) -> Result<&[f32]> {
    match tensor.as_bytes() {
        Some([]) => Ok(&[]),
        bytes => bytes
            .and_then(|bytes| bytemuck::try_cast_slice(bytes).ok())
            .ok_or_else(|| error!(Internal, "{tensor:?} is not dense")),
    }
}

fn floats_mut(bytes: &mut [u8]) -> &mut [f32] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

fn add_multiple(sum: &mut [f32], factor: f32, row: &[f32]) {
    sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += factor * x);
}

/// The inputs of one head at one step.
struct Token<'t> {
    queries: &'t [f32],
    key: &'t [f32],
    value: &'t [f32],
    decay: Option<&'t [f32]>,
    rate: Option<f32>,
}

impl Token<'_> {
    /// Moves `state` on, and adds what the queries then read to `read`. `written` is room for one value.
    fn apply(&self, state: &mut [f32], read: &mut [f32], written: &mut [f32]) {
        let width = self.value.len();
        written.copy_from_slice(self.value);
        for (index, row) in state.chunks_exact_mut(width).enumerate() {
            if let Some(factor) = self.decay.map(|decay| decay[index]) {
                row.iter_mut().for_each(|x| *x *= factor);
            }
            if self.rate.is_some() {
                add_multiple(written, -self.key[index], row);
            }
        }
        if let Some(rate) = self.rate {
            written.iter_mut().for_each(|x| *x *= rate);
        }
        for (index, row) in state.chunks_exact_mut(width).enumerate() {
            add_multiple(row, self.key[index], written);
            for (sum, query) in read.chunks_exact_mut(width).zip(self.queries.chunks_exact(self.key.len())) {
                add_multiple(sum, query[index], row);
            }
        }
    }
}

/// Each head goes through all its steps while its state is in the cache.
fn recur(call: &Hosted, decays: bool, corrects: bool, history: bool) -> Result<Tensors> {
    let operands = call.read_all()?;
    let (&[batch, steps, heads, readers, depth], &[.., width]) = (operands[0].shape(), operands[2].shape())
    else {
        return Err(error!(Internal, "the queries or the values have the wrong rank"));
    };
    ensure!(depth > 0 && width > 0, "keys and values cannot be empty");
    let all = operands.iter().map(floats).collect::<Result<Vec<_>>>()?;
    let token = |at: usize| Token {
        queries: &all[0][at * readers * depth..][..readers * depth],
        key: &all[1][at * depth..][..depth],
        value: &all[2][at * width..][..width],
        decay: decays.then(|| &all[4][at * depth..][..depth]),
        rate: corrects.then(|| all[all.len() - 1][at]),
    };
    let run = |read: &mut [f32], states: &mut [f32], past: &mut [f32]| {
        states.copy_from_slice(all[3]);
        let mut written = vec![0.0; width.min(states.len())];
        for (index, state) in states.chunks_exact_mut(depth.saturating_mul(width)).enumerate() {
            for step in 0..steps {
                call.cancel.check()?;
                let at = (index / heads * steps + step) * heads + index % heads;
                token(at).apply(state, &mut read[at * readers * width..][..readers * width], &mut written);
                if history {
                    past[at * state.len()..][..state.len()].copy_from_slice(state);
                }
            }
        }
        Ok(())
    };
    let (mut last, mut past) = (None, None);
    let read = Tensor::build(DType::F32, &[batch, steps, heads, readers, width], |read| {
        let states = Tensor::build(DType::F32, operands[3].shape(), |states| {
            let shape = [batch, if history { steps } else { 0 }, heads, depth, width];
            let fill = |past: &mut [u8]| run(floats_mut(read), floats_mut(states), floats_mut(past));
            Tensor::build(DType::F32, &shape, fill).map(|tensor| past = history.then_some(tensor))
        });
        states.map(|tensor| last = Some(tensor))
    })?;
    Ok([read].into_iter().chain(last).chain(past).collect())
}
