//! The value of a tensor list or a tensor array. It never changes, and a changed copy shares nearly all of
//! it, so a loop sets an item in constant time.

use std::any::Any;
use std::borrow::Cow;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use hilt_core::{DType, Dims, Element, Fact, List, Object, Result, Tensor, ensure, error};
use rpds::HashTrieMapSync;

use super::known::both;

#[derive(Clone)]
pub struct TensorList {
    /// What each item is.
    pub item: Fact,
    len: usize,
    /// The longest that it may become.
    most: usize,
    /// Its first items are so many rows of this, unless they have been set since.
    whole: Option<(Tensor, usize)>,
    set: HashTrieMapSync<usize, Tensor>,
}

impl Object for TensorList {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&[])
    }
}

impl TensorList {
    /// An empty one that grows to at `most` this length.
    pub fn new(item: Fact, most: Option<usize>) -> TensorList {
        let most = most.unwrap_or(List::MAX_ITEMS).min(List::MAX_ITEMS);
        TensorList { item, len: 0, most, whole: None, set: HashTrieMapSync::new_sync() }
    }

    /// The list that `scalar` holds, whose items must be of `dtype` if one is given.
    pub fn of(scalar: &Tensor, dtype: Option<DType>) -> Result<&TensorList> {
        let element = scalar.objects().next().filter(|_| scalar.shape().is_empty());
        let list: Option<&TensorList> = element.and_then(|element| (&**element as &dyn Any).downcast_ref());
        let list =
            list.ok_or_else(|| error!(InvalidType, "expected a list of tensors, but got {scalar:?}"))?;
        ensure!(
            dtype.is_none_or(|dtype| dtype == list.item.dtype),
            InvalidType,
            "the list holds {}",
            list.item
        );
        Ok(list)
    }

    pub fn into_scalar(self) -> Result<Tensor> {
        Tensor::from_objects(DType::Resource, &[], vec![Arc::new(self) as Element])
    }

    pub fn unbounded(self) -> TensorList {
        TensorList { most: List::MAX_ITEMS, ..self }
    }

    pub fn count(&self) -> usize {
        self.len
    }

    /// Cut short, or made longer by items that are not set.
    pub fn resized(mut self, len: i64) -> Result<TensorList> {
        let len = usize::try_from(len).ok().filter(|&len| len <= self.most);
        let len =
            len.ok_or_else(|| error!(InvalidArgument, "the list can have from 0 to {} items", self.most))?;
        (len..self.len).for_each(|index| _ = self.set.remove_mut(&index));
        self.whole.iter_mut().for_each(|(_, rows)| *rows = len.min(*rows));
        Ok(TensorList { len, ..self })
    }

    fn position(&self, index: i64) -> Result<usize> {
        let position = usize::try_from(index).ok().filter(|&position| position < self.len);
        position
            .ok_or_else(|| error!(InvalidArgument, "index {index} is not in a list of {} items", self.len))
    }

    /// With `item` at `index`. If it `grows`, that may be past its end.
    pub fn with(mut self, index: i64, item: Tensor, grows: bool) -> Result<TensorList> {
        self.item.check(&item)?;
        if grows && index >= self.len as i64 {
            self = self.resized(index.saturating_add(1))?;
        }
        self.set.insert_mut(self.position(index)?, item);
        Ok(self)
    }

    /// With the rows of `rows` at `indices`, or by default as its first items.
    pub fn with_rows(mut self, indices: Option<&[i64]>, rows: Tensor) -> Result<TensorList> {
        let (rows, count) = (rows.clone().into_owned()?, rows.shape().first().copied());
        let count = count.filter(|&count| indices.is_none_or(|indices| indices.len() == count));
        let count =
            count.ok_or_else(|| error!(InvalidArgument, "{rows:?} does not have one row for each index"))?;
        ensure!(
            self.item.dtype == rows.dtype() && self.item.admits(&rows.shape()[1..]),
            "{rows:?} is not rows of {}",
            self.item
        );
        if let Some(indices) = indices.filter(|indices| {
            !indices.iter().copied().eq(0..count as i64) || self.whole.is_some() || !self.set.is_empty()
        }) {
            return (0..count).try_fold(self, |list, row| list.with(indices[row], rows.row(row), true));
        }
        let len = self.len.max(count) as i64;
        self = self.resized(len)?;
        Ok(TensorList { whole: Some((rows, count)), ..self })
    }

    /// What is known of an item's shape, given that it is `asked` for. Any item that is set tells it.
    fn dims(&self, asked: &Option<Dims>) -> Option<Dims> {
        let seen = self
            .set
            .values()
            .next()
            .map(Tensor::shape)
            .or(self.whole.as_ref().map(|(rows, _)| &rows.shape()[1..]));
        both(&both(&self.item.dims, asked), &seen.and_then(|shape| Fact::shaped(self.item.dtype, shape).dims))
    }

    /// Itself, or an error if an item at one of `indices` is set.
    pub fn unwritten(self, indices: &[i64]) -> Result<TensorList> {
        let rows = self.whole.as_ref().map_or(0, |(_, rows)| *rows as i64);
        let written = indices
            .iter()
            .find(|&&index| (0..rows).contains(&index) || self.set.contains_key(&(index as usize)));
        written
            .map_or(Ok(self), |index| Err(error!(InvalidArgument, "index {index} has already been written")))
    }

    /// Zeros of an item's shape, behind the axes `before`.
    pub fn zeros(&self, before: &[usize], asked: &Option<Dims>) -> Result<Tensor> {
        let fact = Fact::new(self.item.dtype, self.dims(asked));
        let shape = fact
            .shape()
            .ok_or_else(|| error!(InvalidArgument, "an item is not set, and is only known to be {fact}"))?;
        let shape = [before, &shape].concat();
        match fact.dtype.is_object() {
            true => {
                Tensor::check_object_shape(&shape)?;
                let blank: Element = Arc::new(Vec::<u8>::new());
                Tensor::from_objects(fact.dtype, &shape, vec![blank; shape.iter().product()])
            }
            false => Tensor::build(fact.dtype, &shape, |_| Ok(())),
        }
    }

    fn stored(&self, index: i64) -> Result<Option<Tensor>> {
        let position = self.position(index)?;
        let row =
            || self.whole.as_ref().filter(|(_, rows)| position < *rows).map(|(all, _)| all.row(position));
        Ok(self.set.get(&position).cloned().or_else(row))
    }

    /// The item at `index`. One that is not set is zeros, of which `asked` may tell the shape.
    pub fn get(&self, index: i64, asked: &Option<Dims>) -> Result<Tensor> {
        self.stored(index)?.map_or_else(|| self.zeros(&[], asked), Ok)
    }

    /// What [`get`](Self::get) gives for each index. Items that are not set share their zeros.
    pub fn get_each(
        &self,
        indices: impl Iterator<Item = i64>,
        asked: impl Fn(i64) -> Option<Dims>,
    ) -> Result<Vec<Tensor>> {
        let mut blanks = HashMap::new();
        let item = |index| match self.stored(index)? {
            Some(item) => Ok(item),
            None => match blanks.entry(asked(index)) {
                Entry::Occupied(blank) => Ok(Tensor::clone(blank.get())),
                Entry::Vacant(place) => self.zeros(&[], place.key()).map(|blank| place.insert(blank).clone()),
            },
        };
        indices.map(item).collect()
    }
}
