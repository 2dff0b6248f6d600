//! Random ops whose values follow from their operands, and are TensorFlow's. They are drawn on the host.
//!
//! The older ops take a seed, and the newer a key, a counter and an algorithm in its place.

mod crops;
mod distributions;
mod philox;

use distributions::Distribution;
use hilt_core::{DType, Fact, Result, Tensor, UNKNOWN, checked_len, ensure, error};
use hilt_graph::effect::Hosted;
use hilt_graph::{Rule, Val};
pub use philox::check_algorithm;
use philox::{PHILOX, Philox};

use super::Use;
use super::host::{hosted, integers, sized};

/// What `body` makes of the `operands`, with the generator that `source` describes.
fn drawn<'a>(
    source: &[Val<'a>],
    operands: &[Val<'a>],
    result: Fact,
    body: impl Fn(Philox, &[Tensor], &Hosted) -> Result<Tensor> + Send + Sync + 'static,
) -> Val<'a> {
    let count = source.len();
    Val::hosted(&[source, operands].concat(), result, move |call| {
        let all = call.read_all()?;
        body(Philox::new(&all[..count])?, &all[count..], call)
    })
}

/// The sizes that an operand lists.
fn sizes(shape: &Tensor) -> Result<Vec<usize>> {
    ensure!(shape.shape().len() == 1, "the shape must be a vector, but has the shape {:?}", shape.shape());
    let size = |size| usize::try_from(size).map_err(|_| error!(InvalidArgument, "a size cannot be {size}"));
    integers(shape)?.into_iter().map(size).collect()
}

/// `(shape, source...)`, which gives the carrier of `dtype`.
fn filled<'a>(operands: &[Val<'a>], distribution: Distribution, dtype: DType) -> Result<Val<'a>> {
    let fact = sized(distribution.carrier(dtype)?, &[UNKNOWN]);
    let values = drawn(&operands[1..], &operands[..1], fact, move |philox, operands, call| {
        distribution.draw(philox, dtype, checked_len(&sizes(&operands[0])?)?, call)
    });
    Ok(values.reshape(operands[0].index()))
}

/// `(shape, source..., minval, maxval)`
fn bounded<'a>(operands: &[Val<'a>], dtype: DType) -> Result<Val<'a>> {
    let (operands, bounds) = operands.split_at(operands.len() - 2);
    let bits = filled(operands, Distribution::Bits, dtype)?;
    let [low, high] = [0, 1].map(|end| bounds[end].of_rank(0, "minval and maxval must be scalars"));
    let span = (high - low).check(low.less(high) | bits.size().equal(0.0), "minval must be less than maxval");
    Ok(low + bits.floor_mod(span.cast(bits.dtype()).max(1.0)).cast(dtype))
}

/// `(shape, source..., alphas)`
fn gamma<'a>(operands: &[Val<'a>]) -> Val<'a> {
    let (shape, last) = (operands[0], operands.len() - 1);
    let alphas = operands[last].typed("floats", DType::is_float).rounded();
    let given = [shape, alphas.cast(DType::F64)];
    let values = drawn(&operands[1..last], &given, sized(DType::F64, &[UNKNOWN]), |philox, given, call| {
        let (shape, ending) = (sizes(&given[0])?, given[1].shape());
        ensure!(shape.ends_with(ending), "the shape {shape:?} must end with that of alpha, {ending:?}");
        distributions::gammas(philox, given[1].as_slice()?, checked_len(&shape)?, call)
    });
    values.reshape(shape.index()).cast(alphas.dtype())
}

/// `(seed)`, which gives the key, the counter and the algorithm, or so many of those.
fn key_and_counter(outputs: usize) -> Rule {
    let facts =
        [Fact::shaped(DType::U64, &[1]), Fact::shaped(DType::U64, &[2]), Fact::shaped(DType::I32, &[])];
    let results = move |_: &[Fact]| Ok(facts[..outputs].to_vec());
    hosted(1..=1, outputs, results, move |operands, _| {
        let Philox { key, counter } = Philox::new(operands)?;
        let counter = Tensor::from_slice(&[2], &[counter as u64, (counter >> 64) as u64])?;
        Ok([Tensor::from_slice(&[1], &[key])?, counter, Tensor::scalar(PHILOX)]
            .into_iter()
            .take(outputs)
            .collect())
    })
}

/// `(logits, num_samples, seed)`
fn multinomial(dtype: DType) -> Rule {
    Rule::new(3..=3, move |args| {
        let samples = args[1].of_rank(0, "num_samples must be a scalar").index();
        let given = [args[0].typed("floats", DType::is_float).rounded().cast(DType::F64), samples];
        let classes = drawn(&[args[2]], &given, sized(DType::I64, &[UNKNOWN; 2]), |philox, given, call| {
            distributions::classes(philox, &given[0], integers(&given[1])?[0], call)
        });
        Ok(classes.resized(&[args[0].dim(0), samples]).cast(dtype))
    })
}

/// `(x, key, counter, algorithm)`
fn shuffle() -> Rule {
    Rule::new(4..=4, |args| {
        let x = args[0];
        if x.rank()? == 0 {
            return Ok(x);
        }
        let order =
            drawn(&args.all()[1..], &[x.dim(0)], sized(DType::I64, &[UNKNOWN]), |philox, given, call| {
                distributions::permutation(philox, integers(&given[0])?[0] as usize, call)
            });
        Ok(x.gather(order.resized(&[x.dim(0)]), 0, 0, false))
    })
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let Some(name) = op_type.strip_prefix("Stateless") else { return Ok(None) };
    // The shape and the source.
    let (name, count) = match name {
        "RandomGammaV2" => (name, 2),
        "RandomGammaV3" => (name, 4),
        _ => name.strip_suffix("V2").map_or((name, 2), |name| (name, 4)),
    };
    let mut plain = |distribution: Distribution, default: DType| {
        let dtype = site.attrs.or("dtype", default)?;
        Ok(Rule::new(count..=count, move |args| Ok(filled(&args.all(), distribution, dtype)?.cast(dtype))))
    };
    let rule: Result<Rule> = match name {
        "RandomUniform" => plain(Distribution::Uniform, DType::F32),
        "RandomNormal" => plain(Distribution::Normal, DType::F32),
        "TruncatedNormal" => plain(Distribution::TruncatedNormal, DType::F32),
        "RandomUniformFullInt" => plain(Distribution::Bits, DType::U64),
        "RandomUniformInt" => {
            let dtype = site.attrs.required("dtype")?;
            Ok(Rule::new(count + 2..=count + 2, move |args| bounded(&args.all(), dtype)))
        }
        "RandomGammaV2" | "RandomGammaV3" => {
            site.attrs.optional::<DType>("dtype")?;
            site.attrs.optional::<DType>("shape_dtype")?;
            Ok(Rule::new(count + 1..=count + 1, |args| Ok(gamma(&args.all()))))
        }
        "RandomGetAlg" => Ok(Rule::new(0..=0, |args| Ok(args.trace.constant(Tensor::scalar(PHILOX))))),
        "RandomGetKeyCounter" => Ok(key_and_counter(2)),
        "RandomGetKeyCounterAlg" => Ok(key_and_counter(3)),
        "Multinomial" => site.attrs.or("output_dtype", DType::I64).map(multinomial),
        "SampleDistortedBoundingBox" => crops::rule(&mut site.attrs).map(|rule| rule.giving(DType::F32)),
        "Shuffle" => Ok(shuffle()),
        _ => return Ok(None),
    };
    site.attrs.optional::<DType>("Tseed")?;
    rule.map(Some)
}
