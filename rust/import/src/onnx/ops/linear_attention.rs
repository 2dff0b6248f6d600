//! `LinearAttention`, of the standard and of onnxruntime.

use hilt_core::{DType, Result, ensure};
use hilt_graph::library::LinearAttention;
use hilt_graph::{Args, Rule, Val};

use super::Site;

struct Form {
    query_heads: usize,
    /// `None` if the keys' size says.
    key_heads: Option<usize>,
    /// Those of the values and the state.
    heads: usize,
    scale: f64,
    decays: bool,
    corrects: bool,
    history: bool,
}

/// `[batch, steps, heads, size]` with each head repeated, so that there are `wanted` heads.
fn repeat_heads<'a>(x: Val<'a>, wanted: Val<'a>) -> Val<'a> {
    let times = wanted / x.dim(2).max(1.0);
    if times.is_literally(1.0) {
        return x;
    }
    let x = x.check((times * x.dim(2)).equal(wanted), "the keys' heads must divide the values' heads");
    let copies = x.unsqueeze(&[3]);
    copies.broadcast(copies.shape_with(3, times)).reshape(x.shape_with(2, wanted))
}

impl Form {
    fn lower<'a>(&self, args: &Args<'a>) -> Result<Vec<Val<'a>>> {
        ensure!(
            args.get(4).is_some() == self.decays,
            "decay goes with the gated update rules, and only those"
        );
        ensure!(
            args.get(5).is_some() == self.corrects,
            "beta goes with the delta update rules, and only those"
        );
        let (trace, [batch, steps]) = (args.trace, [0, 1].map(|axis| args[0].dim(axis)));
        let count = |heads: usize| trace.int(heads as i64);
        let wide = |x: Val<'a>| x.widen().typed("float32 or halves", |dtype| dtype == DType::F32);
        let split = |x: Val<'a>, heads: Val<'a>, size: Val<'a>, name: &str| {
            let fits = x.shape().same_sizes(trace.vector(&[batch, steps, heads * size])) & size.greater(0.0);
            let message = format!("{name} must be [batch, steps, heads * size], with sizes that agree");
            wide(x).check(fits, &message).resized(&[batch, steps, heads, size])
        };
        let (query_heads, heads) = (count(self.query_heads), count(self.heads));
        let (depth, width) = (args[0].dim(2) / query_heads, args[2].dim(2) / heads);
        let key_heads = self.key_heads.map_or_else(|| args[1].dim(2) / depth.max(1.0), count);
        let output_heads = count(self.query_heads.max(self.heads));
        let shape = trace.vector(&[batch, heads, depth, width]);
        let past = |past: Val<'a>| {
            let message = "past_state must be [batch, heads, key size, value size]";
            wide(past).check(past.shape().same_sizes(shape), message).reshape(shape)
        };
        let one_or = |size: Val<'a>, all: Val<'a>| size.equal(all).select(all, 1.0);
        let attention = LinearAttention {
            queries: repeat_heads(split(args[0], query_heads, depth, "query"), output_heads).resized(&[
                batch,
                steps,
                heads,
                output_heads / heads,
                depth,
            ]),
            keys: repeat_heads(split(args[1], key_heads, depth, "key"), heads),
            values: split(args[2], heads, width, "value"),
            state: args.get(3).map_or_else(|| trace.zero(DType::F32).broadcast(shape), past),
            decay: args
                .get(4)
                .map(|logs| split(logs, heads, one_or(logs.dim(2) / heads, depth), "decay").exp()),
            rate: args.get(5).map(|beta| split(beta, one_or(beta.dim(2), heads), trace.int(1), "beta")),
        };
        let results = attention.run(self.history)?;
        let read = match self.scale {
            0.0 => results[0] / depth.cast(DType::F32).sqrt(),
            scale => results[0] * scale,
        };
        let output = read.resized(&[batch, steps, output_heads * width]).cast(args[0].dtype());
        let dtype = args.get(3).unwrap_or(args[0]).dtype();
        Ok([output].into_iter().chain(results[1..].iter().map(|state| state.cast(dtype))).collect())
    }
}

fn linear_attention(site: &mut Site, is_standard: bool) -> Result<Rule> {
    let (query_heads, shared): (usize, usize) =
        (site.attrs.required("q_num_heads")?, site.attrs.required("kv_num_heads")?);
    ensure!(query_heads > 0 && shared > 0, "q_num_heads and kv_num_heads must be positive");
    let own = if is_standard && site.opset >= 29 { site.attrs.or("v_num_heads", 0)? } else { 0usize };
    ensure!(
        query_heads.is_multiple_of(shared) || (!is_standard && shared.is_multiple_of(query_heads)),
        "q_num_heads must be a multiple of kv_num_heads"
    );
    ensure!(
        own == 0 || (query_heads == shared && own.is_multiple_of(shared)),
        "v_num_heads must be a multiple of kv_num_heads, which must then equal q_num_heads"
    );
    // It is only a hint.
    site.attrs.optional::<i64>("chunk_size")?;
    let rules = [
        ("gated_delta", [true; 2]),
        ("gated", [true, false]),
        ("delta", [false, true]),
        ("linear", [false; 2]),
    ];
    let [decays, corrects] = site.choice("update_rule", &rules)?;
    let form = Form {
        query_heads,
        key_heads: is_standard.then_some(shared),
        heads: own.max(shared),
        scale: site.attrs.or("scale", 0.0)?,
        decays,
        corrects,
        history: is_standard && site.outputs > 2,
    };
    let dtype = site.dtype(3).or(site.dtype(0)).unwrap_or(DType::F32);
    Ok(Rule::many(3..=6, 2 + usize::from(form.history), move |args| form.lower(args)).giving_from(1, dtype))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    (op_type == "LinearAttention").then(|| linear_attention(site, true)).transpose()
}

/// In onnxruntime's, the queries and the keys may each have fewer heads than the values.
pub(super) fn microsoft_rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    (op_type == "LinearAttention").then(|| linear_attention(site, false)).transpose()
}
