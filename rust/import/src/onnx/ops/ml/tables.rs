//! Vectors of labels or categories, and lookups in them on the host.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use hilt_core::{Cancel, DType, Element, Result, Tensor, ensure, error};

use super::Site;

pub fn strings(shape: &[usize], texts: impl IntoIterator<Item = String>) -> Result<Tensor> {
    let elements = texts.into_iter().map(|text| Arc::new(text.into_bytes()) as Element);
    Tensor::from_objects(DType::String, shape, elements.collect())
}

/// Attribute `name` as a vector of `dtype`, or without one as the tensor that it is.
pub fn attribute(site: &mut Site, name: &str, dtype: Option<DType>) -> Result<Option<Tensor>> {
    let attrs = &mut site.attrs;
    let found = match dtype {
        Some(DType::String) => attrs.optional(name)?.map(|all: Vec<String>| strings(&[all.len()], all)),
        Some(DType::I64) => attrs.optional(name)?.map(|all: Vec<i64>| Tensor::from_slice(&[all.len()], &all)),
        Some(_) => Some(super::vector(&super::floats(site, name)?)),
        None => attrs.optional(name)?.map(Ok),
    };
    let found = found.transpose()?.filter(|vector| !vector.layout().is_empty());
    ensure!(found.as_ref().is_none_or(|found| found.shape().len() == 1), "{name} must be a vector");
    Ok(found)
}

/// The only one of these [attributes](attribute) that has any entries.
pub fn one_of(site: &mut Site, choices: &[(&str, Option<DType>)]) -> Result<Tensor> {
    let given = choices.iter().filter_map(|&(name, dtype)| attribute(site, name, dtype).transpose());
    let mut given = given.collect::<Result<Vec<_>>>()?;
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    ensure!(given.len() == 1, "exactly one of these must have entries: {}", names());
    Ok(given.remove(0))
}

/// The same for a vector of either `ints` or `strings`.
pub fn labels(site: &mut Site, ints: &str, strings: &str) -> Result<Tensor> {
    one_of(site, &[(ints, Some(DType::I64)), (strings, Some(DType::String))])
}

/// A tensor of `shape`, with the entries of a dense `vector` at `positions`.
pub fn pick(vector: &Tensor, positions: &[usize], shape: &[usize]) -> Result<Tensor> {
    let Some(bytes) = vector.as_bytes() else {
        Tensor::check_object_shape(shape)?;
        let all = &vector.buffer().objects()[vector.layout().span()];
        return Tensor::from_objects(
            vector.dtype(),
            shape,
            positions.iter().map(|&at| all[at].clone()).collect(),
        );
    };
    let size = vector.dtype().size();
    Tensor::build(vector.dtype(), shape, |picked| {
        let entries = picked.chunks_exact_mut(size).zip(positions);
        entries.for_each(|(entry, at)| entry.copy_from_slice(&bytes[at * size..][..size]));
        Ok(())
    })
}

/// `vector` with the one element of `last` after it.
pub fn extended(vector: &Tensor, last: &Tensor) -> Result<Tensor> {
    let (dtype, shape) = (vector.dtype(), [vector.layout().len() + 1]);
    ensure!(
        last.dtype() == dtype && last.layout().len() == 1,
        "the default must be one {dtype}, not {last:?}"
    );
    match vector.as_bytes().zip(last.as_bytes()) {
        Some((first, last)) => Tensor::from_bytes(dtype, &shape, &[first, last].concat()),
        None => {
            Tensor::from_objects(dtype, &shape, vector.objects().chain(last.objects()).cloned().collect())
        }
    }
}

/// Calls `visit` with bytes for each element of a dense tensor, which are the same for those that are equal.
/// Every NaN has those of [`f64::NAN`].
pub fn each_key(tensor: &Tensor, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut float = |x: f64| visit(&if x.is_nan() { f64::NAN } else { x + 0.0 }.to_le_bytes());
    match (tensor.dtype(), tensor.as_bytes()) {
        (DType::F32, _) => tensor.as_slice::<f32>()?.iter().try_for_each(|&x| float(x.into())),
        (DType::F64, _) => tensor.as_slice::<f64>()?.iter().try_for_each(|&x| float(x)),
        (DType::String, _) => tensor.objects().map(|x| x.bytes()).try_for_each(|x: Cow<[u8]>| visit(&x)),
        (dtype, Some(bytes)) if dtype.is_int() => bytes.chunks_exact(dtype.size()).try_for_each(visit),
        (dtype, _) => Err(error!(InvalidType, "a key cannot be {dtype}")),
    }
}

/// Which of several equal keys counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeats {
    First,
    Last,
}

/// The position of each key of a vector.
pub struct Index {
    dtype: DType,
    count: usize,
    positions: HashMap<Box<[u8]>, usize>,
}

impl Index {
    pub fn new(keys: &Tensor, repeats: Repeats) -> Result<Index> {
        let (mut positions, mut count) = (HashMap::new(), 0);
        each_key(keys, |key| {
            let position = positions.entry(key.into()).or_insert(count);
            if repeats == Repeats::Last {
                *position = count;
            }
            count += 1;
            Ok(())
        })?;
        Ok(Index { dtype: keys.dtype(), count, positions })
    }

    /// The same, in which NaN is not even equal to itself.
    pub fn without_nan(mut self) -> Index {
        if self.dtype.is_float() {
            self.positions.remove(&f64::NAN.to_le_bytes()[..]);
        }
        self
    }

    /// The position of each element of `x`. One that is no key is just past the last.
    pub fn find(&self, x: &Tensor, cancel: &Cancel) -> Result<Vec<usize>> {
        let is_suited = x.dtype() == self.dtype || x.layout().is_empty();
        ensure!(is_suited, InvalidType, "expected keys of {}, but got {}", self.dtype, x.dtype());
        let mut found = Vec::with_capacity(x.layout().len());
        each_key(x, |key| {
            found.push(self.positions.get(key).copied().unwrap_or(self.count));
            if found.len().is_multiple_of(1 << 16) { cancel.check() } else { Ok(()) }
        })?;
        Ok(found)
    }
}
