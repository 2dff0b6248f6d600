//! Arithmetic, logic, reductions and products.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Prim, Result};

use crate::library::{axes, axis, einsum};
use crate::{Attrs, Rule, Val};

fn number(x: Val) -> Val {
    x.typed("numbers", DType::is_number)
}

fn float(x: Val) -> Val {
    x.typed("floats", DType::is_float)
}

fn boolean(x: Val) -> Val {
    x.typed("bool", |dtype| dtype == DType::Bool)
}

/// Python's `/`, which gives floats for integers.
fn true_divide<'a>(x: Val<'a>, y: Val<'a>) -> Val<'a> {
    match x.dtype() {
        dtype if dtype.is_int() && dtype == y.dtype() => {
            let float = if dtype.size() <= 2 { DType::F32 } else { DType::F64 };
            x.cast(float) / y.cast(float)
        }
        _ => x / y,
    }
}

/// `(x, axes?)`; without axes, all are reduced.
fn reduction(attrs: &mut Attrs, reduce: for<'a> fn(Val<'a>, &[usize]) -> Val<'a>) -> Result<Rule> {
    let keep = attrs.or("keep_dims", false)?;
    Ok(Rule::new(1..=2, move |args| {
        let (x, trace) = (args[0], args.trace);
        let axes = match args.get(1) {
            Some(given) => axes(&given.index().demand()?, x.rank()?)?,
            None if x.fact().rank().is_none() && !keep => {
                return Ok(reduce(x.reshape(trace.ints(&[-1])), &[0]));
            }
            None => (0..x.rank()?).collect(),
        };
        Ok(if keep { reduce(x, &axes).unsqueeze(&axes) } else { reduce(x, &axes) })
    }))
}

pub(super) fn rule(op_type: &str, attrs: &mut Attrs) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "Neg" => Rule::unary(|x| -x),
        "Abs" => Rule::unary(|x| x.abs()),
        "Sign" => Rule::unary(|x| x.sign()),
        "Square" => Rule::unary(|x| x * x),
        "Sqrt" => Rule::unary(|x| x.sqrt()),
        "Rsqrt" => Rule::unary(|x| x.precisely(|x| x.sqrt().reciprocal())),
        "Exp" => Rule::unary(|x| x.exp()),
        "Log" => Rule::unary(|x| x.log()),
        "Log1p" => Rule::unary(|x| x.log1p()),
        "Sin" => Rule::unary(|x| x.sin()),
        "Cos" => Rule::unary(|x| x.cos()),
        "Tanh" => Rule::unary(|x| x.tanh()),
        "Sigmoid" => Rule::unary(|x| x.sigmoid()),
        "Erf" => Rule::unary(|x| x.erf()),
        "Floor" => Rule::unary(|x| x.floor()),
        "Ceil" => Rule::unary(|x| x.ceil()),
        "Round" => Rule::unary(|x| if x.dtype().is_int() { x } else { x.round() }),
        "IsNan" => Rule::unary(|x| !float(x).equal(x)),
        "IsInf" => Rule::unary(|x| float(x).rounded().abs().equal(f64::INFINITY)),
        "IsFinite" => Rule::unary(|x| float(x).rounded().abs().less(f64::INFINITY)),
        "Cast" => {
            let dtype = attrs.required("DstT")?;
            Rule::unary(move |x| x.convert(dtype))
        }

        "AddV2" => Rule::binary(|x, y| x + y),
        "Sub" => Rule::binary(|x, y| x - y),
        "Mul" => Rule::binary(|x, y| x * y),
        "RealDiv" => Rule::binary(true_divide),
        "FloorDiv" => Rule::binary(|x, y| x.floor_div(y)),
        "FloorMod" => Rule::binary(|x, y| x.floor_mod(y)),
        "Pow" => Rule::binary(|x, y| x.pow(y)),
        "Maximum" => Rule::binary(|x, y| x.max(y)),
        "Minimum" => Rule::binary(|x, y| x.min(y)),
        "ClipByValue" => Rule::new(3..=3, |args| {
            let clipped = args[0].min(args[2]).max(args[1]);
            Ok(clipped.check(
                clipped.shape().same_sizes(args[0].shape()),
                "the limits must broadcast to the input's shape",
            ))
        }),
        "AddN" => Rule::new(1..=Rule::ANY, |args| {
            let first = number(args[0]);
            Ok(args.all()[1..].iter().fold(first, |sum, x| {
                sum + x.check(x.shape().same_sizes(first.shape()), "the inputs must have one shape")
            }))
        }),

        "Equal" => Rule::binary(|x, y| x.equal(y)),
        "NotEqual" => Rule::binary(|x, y| !x.equal(y)),
        "Less" => Rule::binary(|x, y| x.less(y)),
        "LessEqual" => Rule::binary(|x, y| x.less_equal(y)),
        "Greater" => Rule::binary(|x, y| x.greater(y)),
        "GreaterEqual" => Rule::binary(|x, y| x.greater_equal(y)),
        "LogicalNot" => Rule::unary(|x| !x),
        "LogicalAnd" => Rule::binary(|x, y| boolean(x) & y),
        "LogicalOr" => Rule::binary(|x, y| boolean(x) | y),
        "LogicalXor" => Rule::binary(|x, y| boolean(x) ^ y),
        "BitwiseAnd" => Rule::binary(|x, y| x & y),
        "BitwiseOr" => Rule::binary(|x, y| x | y),
        "BitwiseXor" => Rule::binary(|x, y| x ^ y),
        "Invert" => Rule::unary(|x| -x.typed("integers", DType::is_int) - 1.0),
        "SelectV2" => Rule::new(3..=3, |args| Ok(args[0].select(args[1], args[2]))),
        // TensorFlow 1's `where`: the condition has the values' shape, or picks rows, or picks the whole.
        "Select" => Rule::new(3..=3, |args| {
            let (condition, then, otherwise) = (args[0], args[1], args[2]);
            let (rank, condition_rank) = (then.rank()?, condition.rank()?);
            let picked =
                if condition_rank <= 1 { then.shape().part(0, condition_rank as i64) } else { then.shape() };
            let suits = then.shape().same_sizes(otherwise.shape()) & condition.shape().same_sizes(picked);
            let condition = condition
                .check(suits, "x and y must have one shape, and the condition that or their first size");
            Ok(condition.unsqueeze(&(condition_rank..rank).collect::<Vec<_>>()).select(then, otherwise))
        })
        .like(1),

        "Sum" => reduction(attrs, |x, axes| x.reduce(Reduction::Sum, axes))?,
        "Prod" => reduction(attrs, |x, axes| x.reduce(Reduction::Prod, axes))?,
        "Mean" => reduction(attrs, |x, axes| x.mean(axes))?,
        "Max" => reduction(attrs, |x, axes| number(x).reduce(Reduction::Max, axes))?,
        "Min" => reduction(attrs, |x, axes| number(x).reduce(Reduction::Min, axes))?,
        "Any" => reduction(attrs, |x, axes| boolean(x).reduce(Reduction::Max, axes))?,
        "All" => reduction(attrs, |x, axes| boolean(x).reduce(Reduction::Min, axes))?,
        "ArgMax" | "ArgMin" => {
            let kind = if op_type == "ArgMax" { Reduction::ArgMax } else { Reduction::ArgMin };
            let dtype = attrs.or("output_type", DType::I64)?;
            Rule::new(2..=2, move |args| {
                let axis = axis(args[1].demand_one()?, args[0].rank()?)?;
                Ok(args[0].reduce(kind, &[axis]).positions_as(dtype, args[0].dim(axis as i64)))
            })
            .giving(dtype)
        }
        "Cumsum" | "Cumprod" => {
            let product = op_type == "Cumprod";
            let (exclusive, reverse) = (attrs.or("exclusive", false)?, attrs.or("reverse", false)?);
            Rule::new(2..=2, move |args| {
                let axis = axis(args[1].demand_one()?, args[0].rank()?)?;
                let turned = |x| if reverse { Val::reverse(x, axis) } else { x };
                Ok(turned(turned(args[0]).then(Prim::Scan { axis, exclusive, product }, &[])))
            })
        }

        "MatMul" => {
            let transposed = [attrs.or("transpose_a", false)?, attrs.or("transpose_b", false)?];
            Rule::new(2..=2, move |args| {
                let [a, b] =
                    [0, 1].map(
                        |side| if transposed[side] { args[side].transpose_matrix() } else { Ok(args[side]) },
                    );
                Ok(a?.matmul(b?))
            })
        }
        "Einsum" => {
            let equation: String = attrs.required("equation")?;
            Rule::new(1..=Rule::ANY, move |args| einsum(&equation, &args.all(), false))
        }
        _ => return Ok(None),
    }))
}
