//! The fused cells of recurrent networks.

use hilt_core::{Result, ensure};
use hilt_graph::{Rule, Val};

use super::Use;

/// A block of steps is unrolled.
const MAX_STEPS: i64 = 1 << 12;

#[derive(Clone, Copy)]
struct Cell {
    forget_bias: f64,
    clip: f64,
    has_peepholes: bool,
    /// Where the weights have the input gate, the candidate, the forget gate and the output gate.
    order: [usize; 4],
}

impl Cell {
    /// `weights` are the matrix, the three peepholes and the bias. Gives `i cs f o ci co h`.
    fn step<'a>(self, x: Val<'a>, cell: Val<'a>, hidden: Val<'a>, weights: &[Val<'a>]) -> [Val<'a>; 7] {
        let gates =
            (x.trace.concat(&[x, hidden], 1).matmul(weights[0]) + weights[4]).split(1, &[cell.dim(1); 4]);
        let [input, candidate, forget, output] = self.order.map(|index| gates[index]);
        let peeking = |gate: Val<'a>, cell: Val<'a>, index: usize| {
            if self.has_peepholes { gate + cell * weights[index] } else { gate }.sigmoid()
        };
        let (input, forget) = (peeking(input, cell, 1), peeking(forget + self.forget_bias, cell, 2));
        let next = candidate.tanh() * input + cell * forget;
        let next = if self.clip > 0.0 { next.clamp(-self.clip, self.clip) } else { next };
        let output = peeking(output, next, 3);
        [input, next, forget, output, candidate.tanh(), next.tanh(), next.tanh() * output]
    }
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    if op_type == "GRUBlockCell" {
        return Ok(Some(Rule::many(6..=6, 4, |args| {
            let (x, hidden, trace) = (args[0], args[1], args.trace);
            let gates = (trace.concat(&[x, hidden], 1).matmul(args[2]) + args[4])
                .sigmoid()
                .split(1, &[hidden.dim(1); 2]);
            let candidate = (trace.concat(&[x, hidden * gates[0]], 1).matmul(args[3]) + args[5]).tanh();
            Ok(vec![gates[0], gates[1], candidate, gates[1] * (hidden - candidate) + candidate])
        })));
    } else if !matches!(op_type, "LSTMBlockCell" | "BlockLSTM" | "BlockLSTMV2") {
        return Ok(None);
    }
    let is_new = op_type == "BlockLSTMV2";
    let cell = Cell {
        forget_bias: site.attrs.or("forget_bias", if is_new { 0.0 } else { 1.0 })?,
        clip: site.attrs.or("cell_clip", if is_new { 0.0 } else { 3.0 })?,
        has_peepholes: site.attrs.or("use_peephole", false)?,
        order: if is_new { [0, 2, 1, 3] } else { [0, 1, 2, 3] },
    };
    if op_type == "LSTMBlockCell" {
        return Ok(Some(Rule::many(8..=8, 7, move |args| {
            Ok(cell.step(args[0], args[1], args[2], &args.all()[3..]).into())
        })));
    }
    // `(length, x, cell, hidden, weights...)`
    let block = Rule::many(9..=9, 7, move |args| {
        let (trace, steps) = (args.trace, args[1].dim(0).demand_one()?);
        ensure!(steps <= MAX_STEPS, Unimplemented, "more than {MAX_STEPS} steps are not supported");
        let blank = trace.zero(args[2].dtype()).broadcast(trace.vector(&[
            trace.int(0),
            args[2].dim(0),
            args[2].dim(1),
        ]));
        let (mut outputs, mut state) = (vec![vec![blank]; 7], (args[2], args[3]));
        for step in 0..steps {
            let all = cell.step(args[1].at(step), state.0, state.1, &args.all()[4..]);
            state = (all[1], all[6]);
            outputs.iter_mut().zip(all).for_each(|(list, output)| list.push(output.unsqueeze(&[0])));
        }
        let is_within = trace.int(steps).iota().less(args[0].index()).unsqueeze(&[1, 2]);
        Ok(outputs.iter().map(|list| is_within.select(trace.concat(list, 0), 0.0)).collect())
    });
    Ok(Some(block.like(1)))
}
