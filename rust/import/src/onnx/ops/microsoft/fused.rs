//! What onnxruntime's optimisers make of a product or a bias and the steps beside it. Each is taken apart again, for
//! the compiler to fuse.

use hilt_core::{DType, Result, ensure};
use hilt_graph::{Attr, Attrs, Rule, Val};

use super::operands::has_shape;
use super::standard;
use crate::onnx::ops::products::matmul;
use crate::onnx::ops::{Site, unsupported};

/// `x` in `float32` or wider, plus a bias along its last axis.
fn biased<'a>(x: Val<'a>, bias: Option<Val<'a>>) -> Val<'a> {
    let x = x.typed("floats", DType::is_float).widen();
    bias.map_or(x, |bias| {
        let suits = has_shape(bias, &[x.dim(-1)]);
        x + bias.check(suits, "the bias must be a vector as long as the last axis").widen()
    })
}

fn fused_matmul(attrs: &mut Attrs) -> Result<Rule> {
    let transposed = [attrs.or("transA", false)?, attrs.or("transB", false)?];
    let batch_second = [attrs.or("transBatchA", false)?, attrs.or("transBatchB", false)?];
    let alpha = attrs.or("alpha", 1.0)?;
    Ok(Rule::new(2..=2, move |args| {
        let ranks = [args[0].rank()?, args[1].rank()?];
        ensure!(
            batch_second == [false; 2] || (ranks[0] == ranks[1] && ranks[0] >= 3),
            "transBatchA and transBatchB need inputs of one rank, which is 3 or more"
        );
        let [a, b] = [0, 1].map(|side| {
            let x = args[side].typed("floats", DType::is_float).widen();
            let x = if batch_second[side] { x.move_axis(0, ranks[side] - 2)? } else { x };
            if transposed[side] && ranks[side] > 1 { x.transpose_matrix() } else { Ok(x) }
        });
        let product = matmul(a?, b?, Val::matmul)?;
        Ok(if alpha == 1.0 { product } else { product * alpha }.cast(args[0].dtype()))
    }))
}

/// ONNX's activation `name`, with these attributes.
fn activation(name: &str, parameters: &[(&str, f64)]) -> Result<Rule> {
    let attrs = parameters.iter().map(|&(name, value)| (name.to_owned(), Attr::Float(value)));
    // Clip still has its limits as attributes in this opset.
    standard(name, 10, &mut Site { attrs: Attrs(attrs.collect()), ..Site::default() })
}

fn fused_gemm(site: &mut Site) -> Result<Rule> {
    let (gemm, attrs) = (standard("Gemm", 13, site)?, &mut site.attrs);
    let name: String = attrs.required("activation")?;
    let wanted: &[&str] = match &*name {
        "Relu" | "Sigmoid" | "Tanh" | "Softplus" | "Softsign" => &[],
        "LeakyRelu" | "Elu" | "Celu" | "ThresholdedRelu" => &["alpha"],
        "HardSigmoid" | "ScaledTanh" | "ParametricSoftplus" => &["alpha", "beta"],
        "Selu" => &["alpha", "gamma"],
        _ => return Err(unsupported("activation", name)),
    };
    let parameter = |&key| Ok((key, attrs.required(&format!("activation_{key}"))?));
    let parameters = wanted.iter().map(parameter).collect::<Result<Vec<_>>>()?;
    let activation = match (&*name, &parameters[..]) {
        ("ScaledTanh", &[(_, alpha), (_, beta)]) => Rule::formula(move |x| (x * beta).tanh() * alpha),
        ("ParametricSoftplus", &[(_, alpha), (_, beta)]) => {
            Rule::formula(move |x| (x * beta).softplus() * alpha)
        }
        _ => activation(&name, &parameters)?,
    };
    Ok(Rule::many(2..=3, 1, move |args| activation.apply(args.trace, &gemm.apply(args.trace, &args.all())?)))
}

fn fused_conv(site: &mut Site) -> Result<Rule> {
    let (conv, attrs) = (standard("Conv", 11, site)?, &mut site.attrs);
    let read = |name: String| {
        let wanted: &[&str] = match &*name {
            "Relu" | "Sigmoid" | "Tanh" | "HardSwish" => &[],
            "LeakyRelu" => &["alpha"],
            "HardSigmoid" => &["alpha", "beta"],
            "Clip" => &["min", "max"],
            _ => return Err(unsupported("activation", name)),
        };
        Ok((name, wanted))
    };
    let activation = match attrs.optional("activation")?.map(read).transpose()? {
        None => Rule::unary(|x| x),
        Some((name, wanted)) => {
            let values: Vec<f64> = attrs.or("activation_params", Vec::new())?;
            let (count, given) = (wanted.len(), values.len());
            ensure!(given == count, "{name} takes {count} activation_params, but got {given}");
            activation(&name, &Vec::from_iter(wanted.iter().copied().zip(values)))?
        }
    };
    Ok(Rule::many(2..=4, 1, move |args| {
        let y = conv.apply(args.trace, &Vec::from_iter((0..3).filter_map(|index| args.get(index))))?[0];
        let y = args
            .get(3)
            .map_or(y, |z| y + z.check(z.shape().same_sizes(y.shape()), "Z must have the result's shape"));
        activation.apply(args.trace, &[y])
    }))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "Gelu" => Rule::formula(|x| x.gelu(false)),
        "BiasGelu" | "FastGelu" => {
            let rough = op_type == "FastGelu";
            Rule::new(if rough { 1 } else { 2 }..=2, move |args| {
                Ok(biased(args[0], args.get(1)).gelu(rough).cast(args[0].dtype()))
            })
        }
        "QuickGelu" => {
            let alpha = site.attrs.or("alpha", 1.702)?;
            Rule::formula(move |x| x * if alpha == 1.0 { x } else { x * alpha }.sigmoid())
        }
        "BiasSplitGelu" => Rule::new(2..=2, |args| {
            let x = biased(args[0].of_rank(3, "the input must have rank 3"), args.get(1));
            let halves = x.split(2, &[x.dim(2) / 2.0; 2]);
            Ok((halves[0] * halves[1].gelu(false)).cast(args[0].dtype()))
        }),
        "BiasAdd" => Rule::new(3..=3, |args| {
            let (x, skip) = (args[0], args[2]);
            let skip = skip.check(skip.shape().same_sizes(x.shape()), "skip must have the input's shape");
            Ok((biased(x, args.get(1)) + skip.widen()).cast(x.dtype()))
        }),
        "FusedMatMul" | "TransposeMatMul" => fused_matmul(&mut site.attrs)?,
        "FusedGemm" => fused_gemm(site)?,
        "FusedConv" => fused_conv(site)?,
        _ => return Ok(None),
    }))
}
