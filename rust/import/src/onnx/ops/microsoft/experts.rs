//! A mixture of experts. The tokens are sorted by the experts that they have chosen, and each expert multiplies its
//! own slice of them. Those sizes depend on data, so an expert that no token has chosen reads none of its weights.

use hilt_core::prim::Reduction::Sum;
use hilt_core::{DType, Prim, Result, ensure};
use hilt_graph::{Args, Rule, Val};

use super::required;
use crate::onnx::ops::{Site, unsupported};

/// Each has its own products in a plan.
const MAX_EXPERTS: i64 = 4096;

/// Where a gated activation finds its gate and its linear part.
#[derive(Clone, Copy, PartialEq)]
enum Gating {
    /// In the results of `fc1` and of `fc3`.
    Apart,
    /// In the even and the odd columns of one result.
    Interleaved,
    /// In its two halves.
    Halves,
}

#[derive(Clone, Copy)]
enum Activation {
    Plain(for<'a> fn(Val<'a>) -> Val<'a>),
    SwiGlu(Gating),
    GeGlu(Gating),
}

struct Mixture {
    chosen: usize,
    normalizes: bool,
    activation: Activation,
    alpha: f64,
    beta: f64,
    limit: Option<f64>,
    /// The limit is on the activated gate, rather than on its input.
    limits_late: bool,
}

/// The pairs of a token and one of its experts, in the experts' order.
struct Routes<'a> {
    tokens: Val<'a>,
    experts: Val<'a>,
    weights: Val<'a>,
    /// Where each expert's pairs start, and then where the last one's end.
    bounds: Vec<Val<'a>>,
}

impl<'a> Routes<'a> {
    /// Each of `rows` times its expert's `[outputs, inputs]` matrix, plus its bias.
    fn project(&self, rows: Val<'a>, matrices: Val<'a>, biases: Option<Val<'a>>) -> Val<'a> {
        let product = |(expert, ends): (i64, &[Val<'a>])| {
            rows.slice(0, ends[0], ends[1], 1).matmul(matrices.at(expert).transpose([1, 0]).widen())
        };
        let products: Vec<Val> = (0..).zip(self.bounds.windows(2)).map(product).collect();
        let y = rows.trace.concat(&products, 0).resized(&[self.tokens.size(), matrices.dim(1)]);
        biases.map_or(y, |biases| {
            let suits = biases.shape().same_sizes(matrices.shape().part(0, 2));
            let biases = biases.check(suits, "each expert needs a bias for each of its outputs");
            y + biases.gather(self.experts, 0, 0, false).widen()
        })
    }
}

impl Mixture {
    fn read(site: &mut Site) -> Result<Mixture> {
        let gating = match site.attrs.or("swiglu_fusion", 0i64)? {
            0 => Gating::Apart,
            1 => Gating::Interleaved,
            2 => Gating::Halves,
            other => return Err(unsupported("swiglu_fusion", other)),
        };
        let activations = [
            ("relu", Activation::Plain(|x| x.relu())),
            ("relu2", Activation::Plain(|x| x.relu() * x.relu())),
            ("gelu", Activation::Plain(|x| x.gelu(true))),
            ("silu", Activation::Plain(|x| x * x.sigmoid())),
            ("identity", Activation::Plain(|x| x)),
            ("swiglu", Activation::SwiGlu(gating)),
            ("geglu", Activation::GeGlu(gating)),
        ];
        let (activation, attrs) = (site.choice("activation_type", &activations)?, &mut site.attrs);
        // The schema does not define it, and the CPU kernel passes over it.
        if attrs.or("use_sparse_mixer", false)? {
            return Err(unsupported("use_sparse_mixer", 1));
        }
        let limits_late = attrs.or("swiglu_limit_after_activation", false)?;
        ensure!(
            !limits_late || matches!(activation, Activation::SwiGlu(_)),
            "swiglu_limit_after_activation needs swiglu"
        );
        ensure!(!matches!(activation, Activation::GeGlu(Gating::Apart)), "geglu needs a swiglu_fusion");
        Ok(Mixture {
            chosen: attrs.or("k", 1)?,
            normalizes: attrs.or("normalize_routing_weights", false)?,
            activation,
            alpha: attrs.or("activation_alpha", 1.0)?,
            beta: attrs.or("activation_beta", 0.0)?,
            limit: attrs.optional("swiglu_limit")?,
            limits_late,
        })
    }

    fn route<'a>(&self, logits: Val<'a>) -> Result<Routes<'a>> {
        let (trace, count, chosen) = (logits.trace, logits.dim(1).demand_one()?, self.chosen as i64);
        ensure!((1..=count).contains(&chosen), "k must be from 1 to the {count} experts, but is {chosen}");
        ensure!(count <= MAX_EXPERTS, Unimplemented, "more than {MAX_EXPERTS} experts are not supported");
        // Of experts that tie, onnxruntime takes the last.
        let [best, from_end] = logits.reverse(1).top_k(trace.int(chosen))?;
        let experts = trace.int(count - 1) - from_end;
        let weights = match self.normalizes {
            true => best.softmax(1, false),
            false => logits.softmax(1, false).gather(experts, 1, 1, false),
        };
        let experts = experts.flat();
        let [_, order] = (-experts).top_k(experts.size())?;
        let ones = trace.int(1).broadcast(experts.unsqueeze(&[1]).shape());
        let counts = ones.then(Prim::Scatter(Sum), &[experts, trace.int(count + 1)]).squeeze(&[1]);
        let bounds = counts.then(Prim::Scan { axis: 0, exclusive: true, product: false }, &[]);
        Ok(Routes {
            tokens: order / trace.int(chosen),
            experts: experts.gather(order, 0, 0, false),
            weights: weights.flat().gather(order, 0, 0, false),
            bounds: (0..=count).map(|expert| bounds.at(expert)).collect(),
        })
    }

    fn swiglu<'a>(&self, gate: Val<'a>, linear: Val<'a>) -> Val<'a> {
        let capped = |x: Val<'a>| self.limit.map_or(x, |limit| x.min(limit));
        let swish = |x: Val<'a>| x * (x * self.alpha).sigmoid();
        let gate = if self.limits_late { capped(swish(gate)) } else { swish(capped(gate)) };
        gate * (self.limit.map_or(linear, |limit| linear.clamp(-limit, limit)) + self.beta)
    }

    fn lower<'a>(&self, args: &Args<'a>) -> Result<Val<'a>> {
        let (trace, input) = (args.trace, args[0].typed("floats", DType::is_float));
        ensure!((2..=3).contains(&input.rank()?), "the input must have rank 2 or 3, but is {}", input.fact());
        let (tokens, hidden) = (input.shape().part(0, -1).product(), input.dim(-1));
        let logits = args[1].of_rank(2, "router_probs must have rank 2").widen();
        let routes =
            self.route(logits.check(logits.dim(0).equal(tokens), "each token needs a row of router_probs"))?;

        let down = required(args, 4)?.of_rank(3, "fc2_experts_weights must have rank 3");
        let (count, inner) = (logits.dim(1), down.dim(1) * down.dim(2) / hidden.max(1.0));
        // Older files state the last two sizes of every matrix the other way round, for the same layout in memory.
        let is_usual = args[2].dim(-1).equal(hidden) & down.dim(1).equal(hidden);
        let matrices = |index: usize, name: &str, outputs: Val<'a>, inputs: Val<'a>| -> Result<Val<'a>> {
            let [sizes, older] =
                [[count, outputs, inputs], [count, inputs, outputs]].map(|sizes| trace.vector(&sizes));
            let given = required(args, index)?;
            let suits = given.shape().same_sizes(is_usual.select(sizes, older));
            Ok(given.check(suits, &format!("{name}_experts_weights has the wrong shape")).reshape(sizes))
        };
        let is_apart = matches!(self.activation, Activation::SwiGlu(Gating::Apart));
        ensure!(
            is_apart || args.get(6).or(args.get(7)).is_none(),
            Unimplemented,
            "fc3 is supported only for swiglu with swiglu_fusion = 0"
        );
        ensure!(
            !is_apart || args.get(6).is_some(),
            "swiglu with swiglu_fusion = 0 needs fc3_experts_weights"
        );

        let rows = input.widen().resized(&[tokens, hidden]).gather(routes.tokens, 0, 0, false);
        let up = |index: usize, name: &str, outputs: Val<'a>| {
            matrices(index, name, outputs, hidden)
                .map(|matrices| routes.project(rows, matrices, args.get(index + 1)))
        };
        let parts = |gating: Gating| -> Result<[Val<'a>; 2]> {
            if gating == Gating::Apart {
                return Ok([up(2, "fc1", inner)?, up(6, "fc3", inner)?]);
            }
            let (both, width) = (up(2, "fc1", inner * 2.0)?, inner * 2.0);
            Ok([0, 1].map(|part| match gating {
                Gating::Interleaved => both.slice(1, trace.int(part), width, 2),
                _ => both.slice(1, inner * part as f64, inner * (part + 1) as f64, 1),
            }))
        };
        let activated = match self.activation {
            Activation::Plain(function) => function(up(2, "fc1", inner)?),
            Activation::SwiGlu(gating) => parts(gating).map(|[gate, linear]| self.swiglu(gate, linear))?,
            Activation::GeGlu(gating) => parts(gating).map(|[gate, linear]| gate.gelu(true) * linear)?,
        };
        let results = routes.project(activated, matrices(4, "fc2", hidden, inner)?, args.get(5));
        let mixed =
            (results * routes.weights.unsqueeze(&[1])).then(Prim::Scatter(Sum), &[routes.tokens, tokens]);
        Ok(mixed.reshape(input.shape()).cast(input.dtype()))
    }
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    if op_type != "MoE" {
        return Ok(None);
    }
    let mixture = Mixture::read(site)?;
    Ok(Some(Rule::new(3..=8, move |args| mixture.lower(args))))
}
