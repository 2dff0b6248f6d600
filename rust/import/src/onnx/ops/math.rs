//! Arithmetic, logic, reductions and products.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Result, ensure};
use hilt_graph::library::{axes, axis};
use hilt_graph::{Args, Attrs, Rule, Val, ops};

use super::Site;
use crate::onnx::values;

/// The exponent may be of another dtype than the base, which the result has.
fn pow<'a>(base: Val<'a>, exponent: Val<'a>) -> Val<'a> {
    match (base.dtype(), exponent.dtype()) {
        (own, other) if own == other => base.pow(exponent),
        (own, other) if own.is_int() && other.is_int() => base.index().pow(exponent.index()).cast(own),
        (own, _) if exponent.is_literally(2.0) => base.pow(exponent.cast(own)),
        (own, _) => base.cast(DType::F64).pow(exponent.cast(DType::F64)).cast(own),
    }
}

/// As numpy's: a vector is a matrix of one row or column, and that axis is dropped from the result.
fn matmul<'a>(args: &Args<'a>) -> Result<Val<'a>> {
    let (a, b) = (args[0], args[1]);
    Ok(match (a.rank()?, b.rank()?) {
        (1, 1) => a.unsqueeze(&[0]).matmul(b.unsqueeze(&[1])).squeeze(&[0, 1]),
        (1, rank @ 2..) => a.unsqueeze(&[0]).matmul(b).squeeze(&[rank - 2]),
        (rank @ 2.., 1) => a.matmul(b.unsqueeze(&[1])).squeeze(&[rank - 1]),
        _ => a.matmul(b),
    })
}

fn gemm(attrs: &mut Attrs) -> Result<Rule> {
    let transposed = [attrs.or("transA", false)?, attrs.or("transB", false)?];
    let (alpha, beta) = (attrs.or("alpha", 1.0)?, attrs.or("beta", 1.0)?);
    Ok(Rule::new(2..=3, move |args| {
        let dtype = args[0].dtype();
        let fits = |factor: f64| !dtype.is_int() || args.trace.number(factor, dtype).is_literally(factor);
        ensure!(
            fits(alpha) && fits(beta),
            Unimplemented,
            "an alpha or beta that {dtype} cannot hold is not supported"
        );
        let [a, b] = [0, 1].map(|side| {
            let matrix = args[side].of_rank(2, "A and B must be matrices").widen();
            if transposed[side] { matrix.transpose([1, 0]) } else { matrix }
        });
        let product = if alpha == 1.0 { a.matmul(b) } else { a.matmul(b) * alpha };
        let Some(c) = args.get(2).filter(|_| beta != 0.0).map(Val::widen) else {
            return Ok(product.cast(args[0].dtype()));
        };
        // Written on the sizes alone, so that the product stays fusable with its bias.
        let sizes = [a.dim(0), b.dim(1)];
        let rank = c.rank()?;
        ensure!(rank <= 2, "C cannot broadcast to the result: it is {}", c.fact());
        let c = (0..rank).fold(c, |c, index| match c.dim(index as i64) {
            size if size.is_literally(1.0) => c,
            size => c.check(
                size.equal(1.0) | size.equal(sizes[index + 2 - rank]),
                "C must broadcast to the result",
            ),
        });
        Ok((product + if beta == 1.0 { c } else { c * beta }).cast(args[0].dtype()))
    }))
}

/// The axes are an attribute before opset `operand_from`, and then an operand.
fn reduction(
    site: &mut Site,
    operand_from: i64,
    reduce: for<'a> fn(Val<'a>, &[usize]) -> Val<'a>,
) -> Result<Rule> {
    let (attrs, by_operand) = (&mut site.attrs, site.opset >= operand_from);
    let keep = attrs.or("keepdims", true)?;
    let fixed: Vec<i64> = if by_operand { Vec::new() } else { attrs.or("axes", Vec::new())? };
    let empty_is_none = by_operand && attrs.or("noop_with_empty_axes", false)?;
    Ok(Rule::new(1..=1 + usize::from(by_operand), move |args| {
        let (x, given) = (args[0], args.get(1).map_or_else(|| Ok(fixed.clone()), Val::demand)?);
        let axes = match given[..] {
            [] if empty_is_none => return Ok(x),
            [] => (0..x.rank()?).collect(),
            _ => axes(&given, x.rank()?)?,
        };
        Ok(if keep { reduce(x, &axes).unsqueeze(&axes) } else { reduce(x, &axes) })
    }))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    let same_as = |tensorflow: &str| ops::rule(tensorflow, Attrs::default());
    Ok(Some(match op_type {
        "Abs" | "Neg" | "Sqrt" | "Exp" | "Log" | "Erf" | "Relu" | "Sigmoid" | "Tanh" => same_as(op_type)?,
        "Sub" | "Mul" | "Equal" | "Less" | "Greater" => same_as(op_type)?,
        "Add" => same_as("AddV2")?,
        "Not" | "And" | "Or" => same_as(&format!("Logical{op_type}"))?,
        "Where" => same_as("SelectV2")?,
        "Div" => Rule::binary(|x, y| x / y),
        "Pow" => Rule::binary(pow),
        "Cast" => {
            let dtype = values::dtype(site.attrs.required("to")?)?;
            if site.opset >= 19 {
                // It concerns only 8-bit floats, which are refused.
                site.attrs.optional::<bool>("saturate")?;
            }
            Rule::new(1..=1, move |args| {
                let converts_text = dtype.is_object() != args[0].dtype().is_object();
                ensure!(!converts_text, Unimplemented, "casts to and from strings are not supported");
                Ok(args[0].cast(dtype))
            })
            .giving(dtype)
        }
        "MatMul" => Rule::new(2..=2, matmul),
        "Gemm" => gemm(&mut site.attrs)?,
        "Softmax" => {
            let given = site.attrs.or("axis", -1)?;
            Rule::new(1..=1, move |args| Ok(args[0].softmax(axis(given, args[0].rank()?)?, false)))
        }
        "ReduceSum" => reduction(site, 13, |x, axes| x.reduce(Reduction::Sum, axes))?,
        "ReduceMean" => reduction(site, 18, |x, axes| x.mean(axes))?,
        "ReduceMax" => reduction(site, 18, |x, axes| x.reduce(Reduction::Max, axes))?,
        "ReduceMin" => reduction(site, 18, |x, axes| x.reduce(Reduction::Min, axes))?,
        _ => return Ok(None),
    }))
}
