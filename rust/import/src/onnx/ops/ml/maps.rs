//! Maps from scores, and features from maps.

use std::sync::Arc;

use hilt_core::{DType, Fact, Maps, Prim, Result, Tensor, UNKNOWN, ensure, error};
use hilt_graph::effect::Hosted;
use hilt_graph::{Rule, Val};

use super::super::Holder;
use super::tables::{self, Index, Repeats, extended, pick};
use super::{Site, having, rows};

/// The most entries that a map may be padded to.
const MAX_PADDED: usize = 1 << 26;

/// The positions of `keys` in increasing order. Of equal ones, only the last.
fn sorted(keys: &Tensor) -> Result<Vec<usize>> {
    fn positions<K: Ord>(keys: impl Iterator<Item = K>) -> Vec<usize> {
        let mut last = std::collections::BTreeMap::new();
        keys.enumerate().for_each(|(position, key)| _ = last.insert(key, position));
        last.into_values().collect()
    }
    Ok(match keys.dtype() {
        DType::String => positions(keys.objects().map(|key| key.bytes())),
        _ => positions(keys.as_slice::<i64>()?.iter()),
    })
}

fn zip_map(site: &mut Site) -> Result<Rule> {
    let labels = tables::labels(site, "classlabels_int64s", "classlabels_strings")?;
    let (order, count) = (sorted(&labels)?, labels.shape()[0]);
    let keys = pick(&labels, &order, &[order.len()])?;
    let order = Vec::from_iter(order.into_iter().map(|position| position as i64));
    let rule = Rule::new(1..=1, move |args| {
        let (scores, keys) = (having(rows(args[0])?, count), keys.clone());
        let is_in_order = order.iter().copied().eq(0..count as i64);
        let scores = if is_in_order { scores } else { scores.gather(args.trace.ints(&order), 1, 0, false) };
        Ok(Val::hosted(&[scores], Fact::shaped(DType::Resource, &[]), move |call| {
            Maps::new(keys.clone(), (call.read)(&call.operands[0])?)?.into_scalar()
        }))
    });
    Ok(rule.giving(DType::Resource))
}

/// The dtypes of the keys and the values of the map that is the input.
fn declared(site: &Site) -> Result<(DType, DType)> {
    match site.inputs.first() {
        Some(Some((_, Some(Holder::Map(keys, values))))) => Ok((*keys, *values)),
        _ => Err(error!(InvalidType, "the input must be a map")),
    }
}

/// The keys and the values of the operand, which must suit their declared dtypes.
fn entries(call: &Hosted, (key_type, value_type): (DType, DType)) -> Result<[Tensor; 2]> {
    let map = Maps::within(&call.operands[0]).filter(|maps| maps.values().shape().len() == 1);
    let map = map.ok_or_else(|| error!(InvalidType, "expected one map"))?;
    let (keys, values) = (map.keys().clone(), map.values().clone());
    if keys.layout().is_empty() {
        return Ok([Tensor::empty(key_type, &[0])?, Tensor::empty(value_type, &[0])?]);
    }
    let (found, held) = (keys.dtype(), values.dtype());
    ensure!(
        found == key_type && (held == value_type || (held.is_number() && value_type.is_float())),
        InvalidType,
        "expected a map from {key_type} to {value_type}, but got one from {found} to {held}"
    );
    Ok([keys, converted(call, values, value_type)?])
}

/// Numbers are written as C's `%f` writes them, and a text must be a number as a whole.
fn converted(call: &Hosted, values: Tensor, dtype: DType) -> Result<Tensor> {
    fn parsed<T: hilt_core::Scalar + std::str::FromStr>(texts: &Tensor) -> Result<Tensor> {
        let parse = |text: &hilt_core::Element| {
            let text = String::from_utf8_lossy(&text.bytes()).into_owned();
            text.trim().parse().map_err(|_| error!(InvalidArgument, "{text:?} is not a {}", T::DTYPE))
        };
        Tensor::from_slice::<T>(texts.shape(), &texts.objects().map(parse).collect::<Result<Vec<_>>>()?)
    }
    match (values.dtype(), dtype) {
        (from, to) if from == to => Ok(values),
        (DType::String, DType::I64) => parsed::<i64>(&values),
        (DType::String, _) => parsed::<f32>(&values),
        (_, DType::String) => {
            let texts = values.as_slice::<f32>()?.iter().map(|x| format!("{x:.6}").to_lowercase());
            tables::strings(values.shape(), texts)
        }
        _ => {
            let cast = Prim::elementwise(hilt_core::prim::Elementwise::Cast(dtype));
            hilt_cpu::Cpu::plain().evaluate(&cast, &[values], call.cancel)
        }
    }
}

/// Zero, or else the text `blank`.
fn padding(dtype: DType, blank: &str) -> Result<Tensor> {
    if dtype == DType::String {
        tables::strings(&[], [blank.into()])
    } else {
        Tensor::build(dtype, &[], |_| Ok(()))
    }
}

fn dict_vectorizer(site: &mut Site) -> Result<Rule> {
    let (vocabulary, types) =
        (tables::labels(site, "int64_vocabulary", "string_vocabulary")?, declared(site)?);
    ensure!(vocabulary.dtype() == types.0, InvalidType, "the vocabulary is not of the map's {}", types.0);
    let (index, count) = (Index::new(&vocabulary, Repeats::First)?, vocabulary.shape()[0]);
    let firsts = index.find(&vocabulary, &Default::default())?;
    let spread = Arc::new(move |call: &Hosted| {
        let [keys, values] = entries(call, types)?;
        let mut sources = vec![keys.shape()[0]; count + 1];
        index
            .find(&keys, call.cancel)?
            .into_iter()
            .enumerate()
            .for_each(|(source, word)| sources[word] = source);
        let sources = Vec::from_iter(firsts.iter().map(|&word| sources[word]));
        pick(&extended(&values, &padding(types.1, "")?)?, &sources, &[1, count])
    });
    Ok(Rule::unary(move |map| {
        let spread = spread.clone();
        Val::hosted(&[map], Fact::shaped(types.1, &[1, count]), move |call| spread(call))
    }))
}

fn cast_map(site: &mut Site) -> Result<Rule> {
    let dtypes = [("TO_FLOAT", DType::F32), ("TO_INT64", DType::I64), ("TO_STRING", DType::String)];
    let (dtype, types) = (site.choice("cast_to", &dtypes)?, declared(site)?);
    let is_known = matches!(types, (DType::I64, DType::F32 | DType::String));
    ensure!(is_known, InvalidType, "the map must be from int64 to float32 or string");
    let (is_sparse, count) =
        (site.choice("map_form", &[("DENSE", false), ("SPARSE", true)])?, site.attrs.or("max_map", 1)?);
    ensure!(!is_sparse || (1..=MAX_PADDED).contains(&count), "max_map must be from 1 to {MAX_PADDED}");
    let cast = move |call: &Hosted| {
        let [keys, values] = entries(call, types)?;
        let values = converted(call, values, dtype)?;
        if !is_sparse {
            return pick(&values, &sorted(&keys)?, &[1, keys.shape()[0]]);
        }
        let mut sources = vec![keys.shape()[0]; count];
        for (source, &key) in keys.as_slice::<i64>()?.iter().enumerate() {
            ensure!(key >= 0, "a sparse map cannot have the key {key}");
            sources.get_mut(key as usize).into_iter().for_each(|entry| *entry = source);
        }
        pick(&extended(&values, &padding(dtype, "0.f")?)?, &sources, &[1, count])
    };
    let dims = [1.into(), if is_sparse { (count as i64).into() } else { UNKNOWN }];
    Ok(Rule::unary(move |map| Val::hosted(&[map], Fact::new(dtype, Some(dims[..].into())), cast)))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "ZipMap" => zip_map(site)?,
        "DictVectorizer" => dict_vectorizer(site)?,
        "CastMap" => cast_map(site)?,
        _ => return Ok(None),
    }))
}
