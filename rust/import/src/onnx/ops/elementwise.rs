//! Arithmetic, logic and activations.

use hilt_core::{DType, Result, ensure, error};
use hilt_graph::library::Rounding;
use hilt_graph::{Attrs, Rule, Val, ops};

use super::Site;

/// The exponent may be of another dtype than the base, which the result has.
fn pow<'a>(base: Val<'a>, exponent: Val<'a>) -> Val<'a> {
    match (base.dtype(), exponent.dtype()) {
        (dtype, other) if dtype == other => base.pow(exponent),
        (dtype, other) if dtype.is_int() && other.is_int() => base.index().pow(exponent.index()).cast(dtype),
        (dtype, _) if exponent.is_literally(2.0) => base.pow(exponent.cast(dtype)),
        (dtype, _) => base.cast(DType::F64).pow(exponent.cast(DType::F64)).cast(dtype),
    }
}

fn cast(x: Val, dtype: DType, saturate: bool, rounding: Rounding) -> Result<Val> {
    let x = match (x.dtype().is_object(), dtype.is_object()) {
        (false, true) => return x.to_text(8, ["NaN", "INF", "-INF"]),
        (true, false) => x.leading_numbers(dtype)?,
        // Exporters cast categories and labels, and rely on NaN being none of them, as on x86.
        _ if matches!((x.dtype(), dtype), (DType::F32 | DType::F64, DType::I32 | DType::I64)) => {
            x.equal(x).select(x, f64::NEG_INFINITY)
        }
        _ => x,
    };
    Ok(if dtype.is_small() && dtype != x.dtype() {
        x.encoded(dtype, saturate, rounding)
    } else {
        x.convert(dtype)
    })
}

fn bitcast(x: Val, dtype: DType) -> Result<Val> {
    let from = x.dtype();
    ensure!(from.bits() == dtype.bits(), InvalidType, "{from} and {dtype} differ in their number of bits");
    let x = if from == DType::Bool { x.cast(DType::U8) } else { x };
    Ok(if dtype == DType::Bool { x.bitcast(DType::U8).cast(dtype) } else { x.bitcast(dtype) })
}

/// `x` as floats that can be compared.
fn floats(x: Val) -> Val {
    x.decoded().typed("floats", DType::is_float)
}

fn target(site: &mut Site) -> Result<DType> {
    site.dtype_attr("to")?.ok_or_else(|| error!(InvalidArgument, "attribute \"to\" is missing"))
}

fn variadic(join: for<'a> fn(Val<'a>, Val<'a>) -> Val<'a>) -> Rule {
    Rule::new(1..=Rule::ANY, move |args| Ok(args.all()[1..].iter().copied().fold(args[0], join)))
}

/// The activation of the first operand, times the second.
fn gated(activation: impl for<'a> Fn(Val<'a>) -> Val<'a> + Send + Sync + 'static) -> Rule {
    Rule::binary(move |a, b| {
        let b = b.check(a.shape().same_sizes(b.shape()), "the inputs must have one shape");
        a.precisely(|a| activation(a) * b.widen())
    })
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    let same_as = |tensorflow: &str| ops::rule(tensorflow, Attrs::default());
    let (is_small, attrs) = (site.dtype(0).is_some_and(DType::is_small), &mut site.attrs);
    Ok(Some(match op_type {
        "Abs" | "Neg" | "Sign" | "Sqrt" | "Exp" | "Log" | "Log1p" | "Sin" | "Cos" | "Tanh" => {
            same_as(op_type)?
        }
        "Erf" | "Floor" | "Ceil" | "Round" | "Relu" | "Sigmoid" | "Softplus" => same_as(op_type)?,
        "Sub" | "Mul" | "Equal" | "Less" | "Greater" => same_as(op_type)?,
        "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" => same_as(op_type)?,
        "Not" | "And" | "Or" | "Xor" => same_as(&format!("Logical{op_type}"))?,
        "Add" => same_as("AddV2")?,
        "StringConcat" => Rule::binary(|x, y| x.strings() + y),
        "LessOrEqual" => same_as("LessEqual")?,
        "GreaterOrEqual" => same_as("GreaterEqual")?,
        "BitwiseNot" => same_as("Invert")?,
        "IsNaN" if is_small => Rule::unary(|x| !floats(x).equal(floats(x))),
        "IsNaN" => same_as("IsNan")?,
        "Where" => same_as("SelectV2")?,
        "Div" => Rule::binary(|x, y| x / y),
        "Pow" => Rule::binary(pow),
        "Mod" if attrs.or("fmod", false)? => Rule::binary(|x, y| x.fmod(y)),
        "Mod" => same_as("FloorMod")?,
        "BitShift" => {
            ensure!(
                attrs.0.iter().any(|(name, _)| name == "direction"),
                "attribute \"direction\" is missing"
            );
            let left = site.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
            Rule::binary(move |x, by| x.shift(by, left))
        }
        "IsInf" => {
            let signs = [attrs.or("detect_negative", true)?, attrs.or("detect_positive", true)?];
            Rule::unary(move |x| {
                let [low, high] = [-1.0, 1.0].map(|sign| sign * f64::INFINITY);
                let ends = [(signs[0], low), (signs[1], high)];
                let [low, high] = ends.map(|(wanted, end)| if wanted { end } else { f64::NAN });
                let x = floats(x).rounded();
                x.equal(low) | x.equal(high)
            })
        }
        "Max" => variadic(|x, y| x.max(y)),
        "Min" => variadic(|x, y| x.min(y)),
        "Sum" => variadic(|x, y| x + y),
        "Mean" => Rule::new(1..=Rule::ANY, |args| {
            let all = args.all();
            Ok(args[0].precisely(|x| all[1..].iter().fold(x, |sum, x| sum + x.widen()) / all.len() as f64))
        }),
        "Clip" => {
            let rule = Rule::new(1..=3, |args| {
                // A limit that is left out is the largest finite number, so infinities are clipped too.
                let dtype = args[0].dtype().widened();
                let limit = |index, sign: f64| {
                    let given = args.get(index).map(|limit: Val| limit.only().cast(dtype));
                    given.or_else(|| Some(args.trace.number(sign * dtype.largest_float()?, dtype)))
                };
                let x = args[0].widen();
                let x = limit(1, -1.0).map_or(x, |low| x.max(low));
                Ok(limit(2, 1.0).map_or(x, |high| x.min(high)).cast(args[0].dtype()))
            });
            site.upgraded(11, &["min", "max"], rule)?
        }
        "Cast" | "CastLike" => {
            let saturate = attrs.or("saturate", true)?;
            let modes = [("up", Rounding::Up), ("down", Rounding::Down), ("nearest", Rounding::Nearest)];
            let rounding = site.choice("round_mode", &modes)?;
            if op_type == "CastLike" {
                Rule::new(2..=2, move |args| cast(args[0], args[1].dtype(), saturate, rounding)).like(1)
            } else {
                let dtype = target(site)?;
                Rule::new(1..=1, move |args| cast(args[0], dtype, saturate, rounding)).giving(dtype)
            }
        }
        "BitCast" => {
            let dtype = target(site)?;
            Rule::new(1..=1, move |args| bitcast(args[0], dtype)).giving(dtype)
        }

        "Reciprocal" => Rule::formula(|x| x.reciprocal()),
        "Expm1" => Rule::formula(|x| x.expm1()),
        "Softsign" => Rule::formula(|x| x / (x.abs() + 1.0)),
        "Mish" => Rule::formula(|x| x * x.softplus().tanh()),
        "HardSwish" => Rule::formula(|x| x * x.hard_sigmoid(1.0 / 6.0, 0.5)),
        "PRelu" => Rule::binary(|x, slope| x.less(0.0).select(x * slope, x)),
        "HardSigmoid" => {
            let (alpha, beta) = (attrs.or("alpha", 0.2)?, attrs.or("beta", 0.5)?);
            Rule::formula(move |x| x.hard_sigmoid(alpha, beta))
        }
        "LeakyRelu" => {
            let alpha = attrs.or("alpha", 0.01)?;
            Rule::formula(move |x| x.leaky_relu(alpha))
        }
        "Selu" => {
            let (alpha, gamma) = (attrs.or("alpha", 1.673_263_192)?, attrs.or("gamma", 1.050_701_022)?);
            Rule::formula(move |x| x.elu(alpha) * gamma)
        }
        "Elu" | "Celu" | "ThresholdedRelu" | "Swish" | "SwiGLU" => {
            let alpha = attrs.or("alpha", 1.0)?;
            match op_type {
                "Elu" => Rule::formula(move |x| x.elu(alpha)),
                "Celu" => Rule::formula(move |x| x.max(0.0) + ((x / alpha).expm1() * alpha).min(0.0)),
                "ThresholdedRelu" => Rule::formula(move |x| x.greater(alpha).select(x, 0.0)),
                "Swish" => Rule::formula(move |x| x * (x * alpha).sigmoid()),
                _ => gated(move |x| x * (x * alpha).sigmoid()),
            }
        }
        "Gelu" | "GeGLU" => {
            let rough = site.choice("approximate", &[("none", false), ("tanh", true)])?;
            if op_type == "Gelu" {
                Rule::formula(move |x| x.gelu(rough))
            } else {
                gated(move |x| x.gelu(rough))
            }
        }
        "Shrink" => {
            let (bias, limit) = (attrs.or("bias", 0.0)?, attrs.or("lambd", 0.5)?);
            Rule::unary(move |x| {
                x.in_floats(|x| x.less(-limit).select(x + bias, x.greater(limit).select(x - bias, 0.0)))
            })
        }
        _ => return Ok(Val::trigonometric(op_type).map(Rule::formula)),
    }))
}
