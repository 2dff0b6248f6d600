//! Categories as other categories, or as indicators.

use std::sync::Arc;

use hilt_core::prim::Reduction;
use hilt_core::{Cancel, DType, Fact, Result, Tensor, ensure, error};
use hilt_graph::{Rule, Val};

use super::tables::{self, Index, Repeats, extended, pick};
use super::{Site, numbers, vector};

/// For each element of `x`, the entry of `values` at its position in `index`.
fn looked_up<'a>(x: Val<'a>, index: &Arc<Index>, values: &Tensor) -> Val<'a> {
    let (index, values) = (index.clone(), values.clone());
    Val::hosted(&[x], Fact::new(values.dtype(), x.fact().without_symbols().dims), move |call| {
        let x = (call.read)(&call.operands[0])?;
        pick(&values, &index.find(&x, call.cancel)?, x.shape())
    })
}

/// What an unknown key gives if the values are of `dtype`. The defaults of other dtypes do not apply.
fn default(site: &mut Site, dtype: DType) -> Result<Tensor> {
    let (int, text) =
        (site.attrs.or("default_int64", -1i64)?, site.attrs.or("default_string", "_Unused".into())?);
    let float = site.attrs.or("default_float", -0.0)? as f32;
    Ok(match (site.attrs.optional("default_tensor")?, dtype) {
        (Some(tensor), _) => tensor,
        (_, DType::String) => tables::strings(&[], [text])?,
        (_, DType::I64) => Tensor::scalar(int),
        (_, DType::F32) => Tensor::scalar(float),
        (_, DType::I16) => Tensor::scalar(-1i16),
        (_, DType::I32) => Tensor::scalar(-1i32),
        (_, DType::F64) => Tensor::scalar(-0f64),
        _ => return Err(error!(InvalidType, "a value cannot be {dtype}")),
    })
}

fn translation(site: &mut Site, keys: &Tensor, values: &Tensor, index: Index) -> Result<Rule> {
    ensure!(keys.shape() == values.shape(), "the keys are {keys:?}, but the values are {values:?}");
    let (index, dtype) = (Arc::new(index), keys.dtype());
    let values = extended(values, &default(site, values.dtype())?)?;
    Ok(Rule::unary(move |x| looked_up(x.typed(dtype.name(), |given| given == dtype), &index, &values)))
}

/// Strings to integers or back, by the dtype of the input.
fn either_way(site: &mut Site, strings: Tensor, ints: Tensor) -> Result<Rule> {
    let [keys, values] = if site.dtype(0) == Some(DType::String) { [strings, ints] } else { [ints, strings] };
    translation(site, &keys, &values, Index::new(&keys, Repeats::Last)?)
}

fn label_encoder(site: &mut Site) -> Result<Rule> {
    let [keys, values] = ["keys", "values"].map(|role| {
        let names = ["int64s", "strings", "floats", "tensor"].map(|kind| format!("{role}_{kind}"));
        let dtypes = [Some(DType::I64), Some(DType::String), Some(DType::F32), None];
        tables::one_of(site, &Vec::from_iter(names.iter().map(String::as_str).zip(dtypes)))
    });
    let (keys, values) = (keys?, values?);
    let index = Index::new(&keys, Repeats::First)?;
    translation(site, &keys, &values, if site.opset < 4 { index.without_nan() } else { index })
}

fn one_hot_encoder(site: &mut Site) -> Result<Rule> {
    let categories = tables::labels(site, "cats_int64s", "cats_strings")?;
    let (allows_unknown, count) = (site.attrs.or("zeros", true)?, categories.shape()[0]);
    let index = Arc::new(Index::new(&categories, Repeats::Last)?);
    let own = index.find(&categories, &Cancel::default())?.into_iter().enumerate();
    let ones = vector(&Vec::from_iter(own.map(|(position, last)| f32::from(position == last))))?;
    let positions = Tensor::from_slice(&[count + 1], &Vec::from_iter(0..=count as i64))?;
    let rule = Rule::new(1..=1, move |args| {
        let (x, trace, rank) = (args[0], args.trace, args[0].rank()?);
        let is_it = if categories.dtype() == DType::String {
            let x = x.typed("strings", |dtype| dtype == DType::String);
            looked_up(x, &index, &positions).unsqueeze(&[rank]).equal(trace.int(count as i64).iota())
        } else {
            // As an integer, NaN would be category 0.
            let x = numbers(x).unsqueeze(&[rank]);
            x.cast(DType::I64).equal(trace.constant(categories.clone())) & x.equal(x)
        };
        let encoded = is_it.select(trace.constant(ones.clone()), 0.0);
        Ok(match allows_unknown {
            true => encoded,
            false => {
                encoded.check(is_it.reduce(Reduction::Max, &[rank]), "a category is unknown, and zeros is 0")
            }
        })
    });
    Ok(rule.giving(DType::F32))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "LabelEncoder" if site.opset < 2 => {
            let classes = tables::one_of(site, &[("classes_strings", Some(DType::String))])?;
            let positions =
                Tensor::from_slice(classes.shape(), &Vec::from_iter(0..classes.shape()[0] as i64))?;
            either_way(site, classes, positions)?
        }
        "LabelEncoder" => label_encoder(site)?,
        "CategoryMapper" => {
            let strings = tables::one_of(site, &[("cats_strings", Some(DType::String))])?;
            let ints = tables::one_of(site, &[("cats_int64s", Some(DType::I64))])?;
            either_way(site, strings, ints)?
        }
        "OneHotEncoder" => one_hot_encoder(site)?,
        _ => return Ok(None),
    }))
}
