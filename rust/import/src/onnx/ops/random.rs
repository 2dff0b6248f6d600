//! Random operators. Each rule's first operand is a key.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Prim, Result};
use hilt_graph::library::Draw;
use hilt_graph::{Rule, Val};

use super::Site;

fn seed(site: &mut Site) -> Result<()> {
    site.draws = Some(site.attrs.optional::<f64>("seed")?.map(|seed| seed.to_bits().cast_signed()));
    Ok(())
}

fn dropout(site: &mut Site) -> Result<Rule> {
    let seed = site.attrs.optional("seed")?;
    // It matters only in training, which older opsets cannot ask for.
    site.attrs.optional::<f64>("ratio")?;
    let mode = site.inputs.get(2).and_then(Option::as_ref).map(|(fact, _)| fact.value.as_ref());
    if mode.is_none_or(|known| known.is_some_and(|value| value.as_bytes() == Some(&[0]))) {
        let dtype = if site.opset < 10 { site.dtype(0) } else { None }.unwrap_or(DType::Bool);
        return Ok(Rule::many(1..=3, 2, move |args| {
            Ok(vec![args[0], args.trace.number(1.0, dtype).broadcast(args[0].shape())])
        }));
    }
    site.draws = Some(seed);
    Ok(Rule::many(2..=4, 2, |args| {
        let ratio =
            args.get(2).map_or(args.trace.number(0.5, DType::F32), |ratio| ratio.only().cast(DType::F32));
        let ratio = args.get(3).map_or(ratio, |training| training.only().select(ratio, 0.0));
        let ratio = ratio.check(ratio.greater_equal(0.0) & ratio.less(1.0), "the ratio must be in [0, 1)");
        let kept = Draw::new(args[0], args[1].shape()).uniform(DType::F32).greater_equal(ratio);
        let y = args[1].decoded().precisely(|x| kept.select(x / (-ratio + 1.0).cast(x.dtype()), 0.0));
        Ok(vec![y.cast(args[1].dtype()), kept])
    }))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "RandomNormal" | "RandomNormalLike" | "RandomUniform" | "RandomUniformLike" => {
            seed(site)?;
            let (is_normal, attrs) = (op_type.starts_with("RandomNormal"), &mut site.attrs);
            let names = if is_normal { ["mean", "scale"] } else { ["low", "high"] };
            let (first, second) = (attrs.or(names[0], 0.0)?, attrs.or(names[1], 1.0)?);
            let shape: Option<Vec<i64>> =
                (!op_type.ends_with("Like")).then(|| attrs.required("shape")).transpose()?;
            let dtype = site.dtype_attr("dtype")?.or(site.dtype(0)).unwrap_or(DType::F32);
            let arity = if shape.is_some() { 1 } else { 2 };
            Rule::new(arity..=arity, move |args| {
                let draw = Draw::new(
                    args[0],
                    shape.as_ref().map_or_else(|| args[1].shape(), |shape| args.trace.ints(shape)),
                );
                Ok(if is_normal {
                    draw.normal(dtype) * second
                } else {
                    draw.uniform(dtype) * (second - first)
                } + first)
            })
        }
        "Bernoulli" => {
            seed(site)?;
            let dtype = site.dtype_attr("dtype")?;
            Rule::binary(move |key, chances: Val| {
                let drawn = Draw::new(key, chances.shape()).uniform(chances.widen().dtype());
                drawn.less(chances.widen()).cast(dtype.unwrap_or(chances.dtype()))
            })
        }
        "Multinomial" => {
            seed(site)?;
            let (count, dtype) =
                (site.attrs.or("sample_size", 1)?, site.dtype_attr("dtype")?.unwrap_or(DType::I32));
            Rule::binary(move |key, logs| {
                let chances =
                    logs.of_rank(2, "the input must be a matrix").cast(DType::F64).softmax(1, false);
                let bounds = chances.then(Prim::Scan { axis: 1, exclusive: true, product: false }, &[]);
                let drawn = Draw::new(key, logs.shape_with(1, key.trace.int(count))).uniform(DType::F64);
                let passed = bounds.unsqueeze(&[1]).less_equal(drawn.unsqueeze(&[2]));
                (passed.cast(DType::I32).reduce(Reduction::Sum, &[2]) - 1.0).cast(dtype)
            })
        }
        "Dropout" => dropout(site)?,
        _ => return Ok(None),
    }))
}
