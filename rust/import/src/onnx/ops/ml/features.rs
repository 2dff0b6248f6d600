//! Scaling, filling in, selecting and joining features.

use hilt_core::prim::Reduction;
use hilt_core::{DType, Result, Tensor, ensure};
use hilt_graph::{Rule, Val};

use super::{Site, floats, having, numbers, tables, vector};

/// `x` and `values`, of which there is one for all its features or one for each.
fn paired<'a>(x: Val<'a>, values: &Tensor) -> [Val<'a>; 2] {
    let constant = x.trace.constant(values.clone()).cast(x.dtype());
    match values.layout().len() {
        1 => [x, constant.only()],
        count => [having(x, count), constant],
    }
}

fn scaler(site: &mut Site) -> Result<Rule> {
    let (offset, scale) = (vector(&floats(site, "offset")?)?, vector(&floats(site, "scale")?)?);
    let counts = [&offset, &scale].map(|values| values.layout().len());
    ensure!(counts[0] > 0 && counts[0] == counts[1], "offset and scale have {counts:?} values");
    Ok(Rule::unary(move |x| {
        let x = if x.dtype() == DType::F64 { x } else { numbers(x).cast(DType::F32) };
        let ([x, offset], [_, scale]) = (paired(x, &offset), paired(x, &scale));
        ((x - offset) * scale).cast(DType::F32)
    }))
}

fn imputer(site: &mut Site) -> Result<Rule> {
    let choices = [("imputed_value_floats", Some(DType::F32)), ("imputed_value_int64s", Some(DType::I64))];
    let values = tables::one_of(site, &choices)?;
    let (float, int) =
        (site.attrs.or("replaced_value_float", 0.0)?, site.attrs.or("replaced_value_int64", 0)?);
    let is_float = values.dtype().is_float();
    Ok(Rule::unary(move |x| {
        let (wanted, accepted): (_, fn(DType) -> bool) =
            if is_float { ("floats", DType::is_float) } else { ("integers", DType::is_int) };
        let [x, values] = paired(x.typed(wanted, accepted), &values);
        let is_missing = match is_float {
            true if f64::is_nan(float) => !x.equal(x),
            true => x.equal(float),
            false => x.index().equal(x.trace.int(int)),
        };
        is_missing.select(values, x)
    }))
}

#[derive(Clone, Copy)]
enum Norm {
    /// The largest value, not the largest magnitude.
    Max,
    L1,
    L2,
}

fn normalize(x: Val, norm: Norm) -> Result<Val> {
    let (x, rank) = (numbers(x).cast(DType::F32), x.rank()?);
    ensure!(matches!(rank, 1 | 2), "the input must be a vector or a matrix, but has rank {rank}");
    let size = match norm {
        Norm::Max => x.equal(x).select(x, f64::from(f32::MIN)).reduce_keeping(Reduction::Max, &[rank - 1]),
        Norm::L1 => x.abs().reduce_keeping(Reduction::Sum, &[rank - 1]),
        Norm::L2 => (x * x).reduce_keeping(Reduction::Sum, &[rank - 1]).sqrt(),
    };
    Ok(x / (!size.equal(0.0)).select(size, 1.0))
}

/// Each input is cut or padded to its width.
fn feature_vectorizer(widths: Vec<usize>) -> Rule {
    let rule = Rule::new(1..=Rule::ANY, move |args| {
        let (inputs, trace) = (args.all(), args.trace);
        ensure!(inputs.len() == widths.len(), "inputdimensions must have a size for each input");
        let mut parts = Vec::new();
        for (x, &width) in inputs.into_iter().zip(&widths) {
            let x = if x.rank_at_least(1, "each input")? == 1 { x.unsqueeze(&[0]) } else { x };
            let x = numbers(x).cast(DType::F32).resized(&[x.dim(0), x.shape().part(1, i64::MAX).product()]);
            parts.push(x.span(1, trace.int(0), trace.int(width as i64)));
        }
        Ok(trace.concat(&parts, 1))
    });
    rule.giving(DType::F32)
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "Scaler" => scaler(site)?,
        "Imputer" => imputer(site)?,
        "Normalizer" => {
            let norm = site.choice("norm", &[("MAX", Norm::Max), ("L1", Norm::L1), ("L2", Norm::L2)])?;
            Rule::new(1..=1, move |args| normalize(args[0], norm)).giving(DType::F32)
        }
        "Binarizer" => {
            let threshold: f64 = site.attrs.or("threshold", 0.0)?;
            Rule::unary(move |x| {
                let real = if x.dtype().is_float() { x } else { numbers(x).cast(DType::F64) };
                real.greater(threshold).cast(x.dtype()).check(real.equal(real), "the input has a NaN")
            })
        }
        "ArrayFeatureExtractor" => Rule::new(2..=2, |args| {
            let rank = args[0].rank_at_least(1, "the input")?;
            let chosen = args[0].gather(args[1].flat(), rank - 1, 0, false);
            Ok(if rank == 1 { chosen.unsqueeze(&[0]) } else { chosen })
        }),
        "FeatureVectorizer" => feature_vectorizer(site.attrs.required("inputdimensions")?),
        _ => return Ok(None),
    }))
}
