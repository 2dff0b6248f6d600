//! Arithmetic, reductions and products.

use std::f64::consts::{FRAC_PI_2, PI};

use hilt_core::prim::Reduction::Sum;
use hilt_core::{DType, Result, Tensor, ensure};
use hilt_graph::{Attr, Rule, Val};

use super::{Use, apply};
use crate::tensorflow::values;

/// `result`, but zero wherever `factor` is.
fn unless_zero<'a>(factor: Val<'a>, result: Val<'a>) -> Val<'a> {
    (!factor.equal(0.0)).select(result, 0.0)
}

fn is_negative(x: Val) -> Val {
    x.less(0.0) | x.reciprocal().less(0.0)
}

pub fn atan2<'a>(y: Val<'a>, x: Val<'a>) -> Val<'a> {
    let (high, wide) = (y.widen().abs(), x.widen().abs());
    let slope = high.equal(wide).select(high.sign(), high / wide);
    let angle = wide.equal(0.0).select(high.sign() * FRAC_PI_2, slope.atan());
    let angle = is_negative(x).select(-angle + PI, angle);
    is_negative(y).select(-angle, angle).cast(y.dtype())
}

/// A least-squares fit of `erfc(x) e^(x²) / t` in powers of `t - 1/2`, where `t = 2 / (2 + x)`. Its relative
/// error is 1.3e-7.
const SCALED_ERFC: [f64; 10] = [
    0.510791362,
    0.687160809,
    0.558941325,
    0.145752482,
    -0.171947601,
    -0.103173624,
    0.0963693039,
    0.0486518632,
    -0.0635659062,
    0.00361394893,
];

/// `1 - erf(x)`, without cancellation. In `float64`, its tail is Laplace's continued fraction.
fn erfc(x: Val) -> Val {
    if x.dtype() != DType::F64 {
        let t = (x.abs() * 0.5 + 1.0).reciprocal();
        let first = x.trace.number(SCALED_ERFC[9], x.dtype());
        let tail = SCALED_ERFC[..9].iter().rev().fold(first, |sum, &term| sum * (t - 0.5) + term)
            * t
            * (-x * x).exp();
        return x.less(0.0).select(-tail + 2.0, tail);
    }
    let far = x.max(1.2);
    let fraction = (1..=150).rev().fold(far, |rest, term| far + rest.reciprocal() * (f64::from(term) / 2.0));
    x.greater(1.2).select((-far * far).exp() / (fraction * PI.sqrt()), -x.erf() + 1.0)
}

/// How many of each row of `sorted` are below each of that row of `values`, or with `inclusive` not above.
pub fn rank_among<'a>(sorted: Val<'a>, values: Val<'a>, inclusive: bool) -> Result<Val<'a>> {
    let (trace, len) = (sorted.trace, sorted.dim(1).demand_one()?);
    let search = |count: Val<'a>, bit: u32| {
        let tried = count + trace.int(1 << bit);
        let probe = sorted.gather(tried.min(trace.int(len)) - 1.0, 1, 1, false);
        let is_past = if inclusive { !values.less(probe) } else { probe.less(values) };
        (is_past & tried.less_equal(trace.int(len))).select(tried, count)
    };
    Ok((0..64 - len.leading_zeros()).rev().fold(trace.int(0).broadcast(values.shape()), search))
}

/// Rounds to the nearest of the levels that span `low` to `high`, moved so that zero is one of them.
fn fake_quantize<'a>(x: Val<'a>, low: Val<'a>, high: Val<'a>, [first, last]: [f64; 2]) -> Val<'a> {
    let (step, inverse) =
        ((high - low) / (last - first), x.trace.number(last - first, x.dtype()) / (high - low));
    let zero = ((-(low / step) + first).clamp(first, last) + 0.5).floor();
    let (bottom, top) = ((-zero + first) * step, (-zero + last) * step);
    let level = (x.min(top).max(bottom) - bottom) * inverse - (-bottom * inverse + 0.5).floor();
    (!(low.equal(0.0) & high.equal(0.0))).select((level + 0.5).floor() * step, 0.0)
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "Add" => site.same_as("AddV2")?,
        "AccumulateNV2" => {
            values::shape(&mut site.attrs, "shape")?;
            site.same_as("AddN")?
        }
        "Div" | "RealDiv" => Rule::binary(|x, y| x / y),
        "TruncateDiv" => {
            Rule::binary(
                |x, y| if x.dtype().is_int() { x / y } else { (x / y).sign() * (x / y).abs().floor() },
            )
        }
        "Mod" | "TruncateMod" => Rule::binary(|x, y| x.fmod(y)),
        "DivNoNan" => Rule::binary(|x, y| unless_zero(y, x / y.equal(0.0).select(y + 1.0, y))),
        "MulNoNan" => Rule::binary(|x, y| unless_zero(y, x * y)),
        "Xdivy" => Rule::binary(|x, y| unless_zero(x, x / y)),
        "Xlogy" => Rule::binary(|x, y| unless_zero(x, x * y.log())),
        "Xlog1py" => Rule::binary(|x, y| unless_zero(x, x * y.log1p())),
        "SquaredDifference" => Rule::binary(|x, y| (x - y) * (x - y)),
        "Reciprocal" | "Inv" => Rule::unary(|x| x.reciprocal()),
        "Expm1" => Rule::unary(|x| x.expm1()),
        "Erfc" => Rule::formula(erfc),
        "Rint" => site.same_as("Round")?,
        "Atan2" => Rule::binary(atan2),
        "ApproximateEqual" => {
            let tolerance = site.attrs.or("tolerance", f64::from(1e-5f32))?;
            Rule::binary(move |x, y| (x - y).abs().less_equal(tolerance))
        }
        "Equal" | "NotEqual" if !site.attrs.or("incompatible_shape_error", true)? => {
            let (compare, differs) = (site.same_as(op_type)?, op_type == "NotEqual");
            let lenient = Rule::new(2..=2, move |args| {
                let common = args[0].rank()?.min(args[1].rank()?) as i64;
                let [a, b] = [0, 1].map(|side| args[side].shape().reverse(0).part(0, common));
                let suit = (a.equal(b) | a.equal(1.0) | b.equal(1.0)).all().demand_one()? == 1;
                if suit {
                    apply(&compare, &args.all())
                } else {
                    Ok(args.trace.constant(Tensor::boolean(differs)))
                }
            });
            lenient.giving(DType::Bool)
        }
        "LeftShift" | "RightShift" => {
            let left = op_type == "LeftShift";
            Rule::binary(move |x, by| x.shift(by.clamp(0.0, 8.0 * x.dtype().size() as f64 - 1.0), left))
        }
        "EuclideanNorm" => {
            let sum = site.same_as("Sum")?;
            Rule::new(2..=2, move |args| {
                let x = if args[0].dtype().is_int() { args[0].cast(DType::F64) } else { args[0].widen() };
                Ok(apply(&sum, &[x * x, args[1]])?.sqrt().cast(args[0].dtype()))
            })
        }
        "MatMul" => {
            let product = site.same_as(op_type)?;
            Rule::new(2..=2, move |args| {
                apply(&product, &[0, 1].map(|side| args[side].of_rank(2, "the inputs must be matrices")))
            })
        }
        // Its operands are dense, and may have many zeros.
        "SparseMatMul" => {
            site.attrs.0.retain(|(name, _)| !name.ends_with("_is_sparse"));
            let product = site.same_as("MatMul")?;
            Rule::new(2..=2, move |args| apply(&product, &[args[0].widen(), args[1].widen()]))
                .giving(DType::F32)
        }
        "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3" => {
            for (adjoint, plain) in [("adj_x", "transpose_a"), ("adj_y", "transpose_b")] {
                let value = site.attrs.or(adjoint, 0)?;
                site.set(plain, Attr::Int(value));
            }
            let (dtype, product) =
                (site.attrs.optional("Tout")?.unwrap_or(site.dtype(0)), site.same_as("MatMul")?);
            Rule::new(2..=2, move |args| apply(&product, &[args[0].cast(dtype), args[1].cast(dtype)]))
                .giving(dtype)
        }
        "Bucketize" => {
            let bounds: Vec<f32> =
                site.attrs.or("boundaries", Vec::<f64>::new())?.iter().map(|&bound| bound as f32).collect();
            ensure!(bounds.is_sorted(), "the boundaries must be sorted");
            let bounds = Tensor::from_slice(&[1, bounds.len()], &bounds)?;
            let buckets = Rule::new(1..=1, move |args| {
                let x = args[0].cast(if args[0].dtype() == DType::F64 { DType::F64 } else { DType::F32 });
                let bounds = args.trace.constant(bounds.clone()).cast(x.dtype());
                Ok(rank_among(bounds, x.flat().unsqueeze(&[0]), true)?.reshape(x.shape()).cast(DType::I32))
            });
            buckets.giving(DType::I32)
        }
        "LowerBound" | "UpperBound" => {
            let (dtype, inclusive) = (site.attrs.or("out_type", DType::I32)?, op_type == "UpperBound");
            Rule::new(2..=2, move |args| Ok(rank_among(args[0], args[1], inclusive)?.cast(dtype)))
                .giving(dtype)
        }
        "InTopK" | "InTopKV2" => {
            let stated: Option<i64> = site.attrs.optional("k")?;
            Rule::new(2..=3, move |args| {
                let (scores, trace) = (args[0].of_rank(2, "the predictions must be a matrix"), args.trace);
                let (k, target) =
                    (args.get(2).map_or(trace.int(stated.unwrap_or(0)), Val::index), args[1].index());
                let target_score =
                    scores.gather(target.clamp(0.0, scores.dim(1) - 1.0), 1, 1, false).unsqueeze(&[1]);
                let count = |holds| Val::cast(holds, DType::I64).reduce(Sum, &[1]);
                let is_sound = count(scores.abs().less(f64::INFINITY)).equal(scores.dim(1));
                Ok(is_sound
                    & target.greater_equal(0.0)
                    & target.less(scores.dim(1))
                    & count(scores.greater(target_score)).less(k))
            })
        }
        "FakeQuantWithMinMaxArgs" | "FakeQuantWithMinMaxVars" | "FakeQuantWithMinMaxVarsPerChannel" => {
            let (bits, narrow): (i64, bool) =
                (site.attrs.or("num_bits", 8)?, site.attrs.or("narrow_range", false)?);
            ensure!((2..=16).contains(&bits), "num_bits must be in 2..=16");
            let levels = [f64::from(narrow), f64::from((1 << bits) - 1)];
            let stated = [site.attrs.or("min", -6.0)?, site.attrs.or("max", 6.0)?];
            Rule::new(1..=3, move |args| {
                let [low, high] =
                    [0, 1].map(|end| args.get(end + 1).unwrap_or(args.trace.number(stated[end], DType::F32)));
                Ok(fake_quantize(args[0], low, high, levels))
            })
        }
        _ => return Ok(Val::trigonometric(op_type).map(Rule::formula)),
    }))
}
