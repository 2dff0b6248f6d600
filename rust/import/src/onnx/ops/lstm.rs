//! `LSTM`. The input's share of every step is one matrix product; only the recurrence is sequential.

use std::sync::Arc;

use hilt_core::prim::{Lstm, Product};
use hilt_core::{DType, Prim, Result, ensure, error};
use hilt_graph::{Args, Attrs, Rule, Trace, Val};

use super::{Site, unsupported};

type Activation = Box<dyn for<'a> Fn(Val<'a>) -> Val<'a>>;

/// Each function takes the next alpha, and the next beta, only if it has one.
fn activations(attrs: &mut Attrs, directions: usize) -> Result<Vec<Activation>> {
    let defaults = ["Sigmoid", "Tanh", "Tanh"].repeat(directions).into_iter().map(String::from).collect();
    let names: Vec<String> = attrs.or("activations", defaults)?;
    ensure!(
        names.len() == 3 * directions,
        "expected {} activations, but got {}",
        3 * directions,
        names.len()
    );
    let mut alphas = attrs.or("activation_alpha", Vec::<f64>::new())?.into_iter();
    let mut betas = attrs.or("activation_beta", Vec::<f64>::new())?.into_iter();
    let activation = |name: &String| {
        let next = |list: &mut dyn Iterator<Item = f64>, default: Option<f64>| {
            list.next()
                .or(default)
                .ok_or_else(|| error!(InvalidArgument, "activation {name:?} needs an alpha and a beta"))
        };
        let (alpha, beta) = match name.as_str() {
            "LeakyRelu" => (next(&mut alphas, Some(0.01))?, 0.0),
            "ThresholdedRelu" | "Elu" => (next(&mut alphas, Some(1.0))?, 0.0),
            "HardSigmoid" => (next(&mut alphas, Some(0.2))?, next(&mut betas, Some(0.5))?),
            "Affine" | "ScaledTanh" => (next(&mut alphas, None)?, next(&mut betas, None)?),
            _ => (0.0, 0.0),
        };
        Ok::<Activation, _>(match name.as_str() {
            "Sigmoid" => Box::new(|x| x.sigmoid()),
            "Tanh" => Box::new(|x| x.tanh()),
            "Relu" => Box::new(|x| x.relu()),
            "Softplus" => Box::new(|x| x.softplus()),
            "Softsign" => Box::new(|x| x / (x.abs() + 1.0)),
            "LeakyRelu" => Box::new(move |x| x.leaky_relu(alpha)),
            "ThresholdedRelu" => Box::new(move |x| x.greater(alpha).select(x, 0.0)),
            "Elu" => Box::new(move |x| x.less(0.0).select((x.exp() - 1.0) * alpha, x)),
            "HardSigmoid" => Box::new(move |x| (x * alpha + beta).max(0.0).min(1.0)),
            "Affine" => Box::new(move |x| x * alpha + beta),
            "ScaledTanh" => Box::new(move |x| (x * beta).tanh() * alpha),
            other => return Err(unsupported("activation", other)),
        })
    };
    names.iter().map(activation).collect()
}

/// The gates and the peepholes are in ONNX's order: input, output, forget, and then the candidate cell.
fn recurrence(
    functions: &[Activation],
    clip: Option<f64>,
    coupled: bool,
    peepholes: bool,
    reverse: bool,
) -> Result<Arc<Lstm>> {
    fn gate<'a>(operands: &[Val<'a>], index: usize, clip: Option<f64>, peepholes: bool) -> Val<'a> {
        let x = if peepholes && index < 3 {
            operands[index] + operands[5 + index] * operands[4]
        } else {
            operands[index]
        };
        clip.map_or(x, |limit| x.max(-limit).min(limit))
    }
    let (f, g, h) = (&functions[0], &functions[1], &functions[2]);
    let cell = Trace::program(8, |operands| {
        let input = f(gate(operands, 0, clip, peepholes));
        let forget = if coupled { -input + 1.0 } else { f(gate(operands, 2, clip, peepholes)) };
        forget * operands[4] + input * g(gate(operands, 3, clip, peepholes))
    })?;
    let hidden = Trace::program(8, |operands| f(gate(operands, 1, clip, peepholes)) * h(operands[4]))?;
    Ok(Arc::new(Lstm { cell: Arc::new(cell), hidden: Arc::new(hidden), reset: None, reverse }))
}

/// `directions` has each direction's recurrence without and with peepholes.
fn lower<'a>(
    args: &Args<'a>,
    directions: &[[Arc<Lstm>; 2]],
    stated_units: Option<i64>,
    batch_first: bool,
) -> Result<Vec<Val<'a>>> {
    let (trace, dtype) = (args.trace, args[0].dtype());
    ensure!(dtype != DType::F64, Unimplemented, "float64 is not supported");
    let swap = |x: Val<'a>| if batch_first { x.transpose([1, 0, 2]) } else { x };
    let x = swap(args[0].of_rank(3, "X must have rank 3").widen());
    let (steps, batch, count) = (x.dim(0), x.dim(1), trace.int(directions.len() as i64));
    let units = stated_units.map_or_else(|| args[2].dim(-1), |units| trace.int(units));
    // An operand that is left out is zeros.
    let operand = |index: usize, name: &str, sizes: &[Val<'a>]| {
        let sizes = trace.vector(sizes);
        let checked = |given: Val<'a>| {
            given.check(given.shape().same_sizes(sizes), &format!("{name} has the wrong shape")).widen()
        };
        args.get(index).map_or_else(|| trace.zero(DType::F32).broadcast(sizes), checked)
    };
    let w = args[1]
        .check(
            args[1].shape().part(0, -1).same_sizes(trace.vector(&[count, units * 4.0])),
            "W has the wrong shape",
        )
        .widen();
    let r = operand(2, "R", &[count, units * 4.0, units]);
    let biases = operand(3, "B", &[count, units * 8.0]);
    let state_sizes = if batch_first { [batch, count, units] } else { [count, batch, units] };
    let [h, c] =
        [(5, "initial_h"), (6, "initial_c")].map(|(index, name)| swap(operand(index, name, &state_sizes)));
    let peepholes = operand(7, "P", &[count, units * 3.0]);
    let lengths = args.get(4).map_or_else(|| steps.broadcast(trace.vector(&[batch])), Val::index);

    let mut outputs = [Vec::new(), Vec::new(), Vec::new()];
    for (index, variants) in directions.iter().enumerate() {
        let own = |x: Val<'a>| x.at(index as i64);
        let halves = own(biases).split(0, &[units * 4.0; 2]);
        let projected = x.matmul(own(w).transpose([1, 0])) + (halves[0] + halves[1]);
        let prim = Prim::Lstm(variants[usize::from(args.get(7).is_some())].clone(), Product::default());
        let peepholes = own(peepholes).reshape(trace.vector(&[trace.int(3), units]));
        let all = projected.then(prim, &[own(r).transpose([1, 0]), own(h), own(c), lengths, peepholes]);
        outputs[0].push(all.part(0, -2).unsqueeze(&[1]));
        for (last, start) in outputs[1..].iter_mut().zip([-2, -1]) {
            let state = all.at(start).unsqueeze(&[0]);
            // A sequence with no steps ends in zeros, as in onnxruntime.
            last.push(args.get(4).map_or(state, |_| lengths.greater(0.0).unsqueeze(&[1]).select(state, 0.0)));
        }
    }
    let join = |parts: &[Val<'a>], axis| if let [only] = parts { *only } else { trace.concat(parts, axis) };
    let y = join(&outputs[0], 1);
    let y = if batch_first { y.transpose([2, 0, 1, 3]) } else { y };
    Ok([y, swap(join(&outputs[1], 0)), swap(join(&outputs[2], 0))].map(|output| output.cast(dtype)).into())
}

pub(super) fn rule(site: &mut Site) -> Result<Rule> {
    let attrs = &mut site.attrs;
    let reversed: &[bool] = match attrs.or("direction", "forward".to_owned())?.as_str() {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(unsupported("direction", other)),
    };
    let batch_first = match if site.opset >= 14 { attrs.or("layout", 0i64)? } else { 0 } {
        layout @ (0 | 1) => layout == 1,
        other => return Err(unsupported("layout", other)),
    };
    let (units, clip, coupled) =
        (attrs.optional("hidden_size")?, attrs.optional("clip")?, attrs.or("input_forget", false)?);
    let functions = activations(attrs, reversed.len())?;
    let direction = |(functions, &reverse)| {
        Ok([
            recurrence(functions, clip, coupled, false, reverse)?,
            recurrence(functions, clip, coupled, true, reverse)?,
        ])
    };
    let directions = functions.chunks(3).zip(reversed).map(direction).collect::<Result<Vec<_>>>()?;
    Ok(Rule::many(3..=8, 3, move |args| lower(args, &directions, units, batch_first)))
}
