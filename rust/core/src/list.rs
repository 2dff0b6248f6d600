//! Lists of tensors, such as ONNX's sequences. Each is the one element of a `resource` scalar.

use std::any::Any;
use std::borrow::Cow;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::{DType, Element, Object, Result, Tensor, error, lock};

/// A list never changes. Those that grew out of one another share their items, so a loop appends in constant
/// time.
#[derive(Clone)]
pub struct List {
    shared: Arc<Mutex<Vec<Tensor>>>,
    len: usize,
}

impl Object for List {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&[])
    }
}

impl List {
    /// The most items that one op may make. Each has a record, whose allocation cannot be refused.
    pub const MAX_ITEMS: usize = 1 << 22;

    /// A list of `items`, which may be on any device.
    pub fn new(items: impl IntoIterator<Item = Tensor>) -> Result<List> {
        let items = items.into_iter().map(Tensor::into_owned).collect::<Result<Vec<_>>>()?;
        Ok(List { len: items.len(), shared: Arc::new(Mutex::new(items)) })
    }

    /// The list that `scalar` holds, if it holds one.
    pub fn within(scalar: &Tensor) -> Option<&List> {
        let element = scalar.objects().next().filter(|_| scalar.shape().is_empty())?;
        (&**element as &dyn Any).downcast_ref()
    }

    /// The same, or an error.
    pub fn of(scalar: &Tensor) -> Result<&List> {
        List::within(scalar)
            .ok_or_else(|| error!(InvalidType, "expected a list of tensors, but got {scalar:?}"))
    }

    /// A tensor that holds it.
    pub fn into_scalar(self) -> Result<Tensor> {
        Tensor::from_objects(DType::Resource, &[], vec![Arc::new(self) as Element])
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Tensor>> {
        lock(&self.shared)
    }

    /// The number of items.
    pub fn count(&self) -> usize {
        self.len
    }

    /// The item at `index`.
    pub fn get(&self, index: usize) -> Option<Tensor> {
        self.lock()[..self.len].get(index).cloned()
    }

    /// All the items.
    pub fn to_vec(&self) -> Vec<Tensor> {
        self.lock()[..self.len].to_vec()
    }

    /// This list with `item` at `index`, which is at most the count.
    pub fn inserting(&self, index: usize, item: Tensor) -> Result<List> {
        let (item, mut shared) = (item.into_owned()?, self.lock());
        if index == shared.len() {
            shared.push(item);
            return Ok(List { shared: self.shared.clone(), len: self.len + 1 });
        }
        List::new([&shared[..index], &[item], &shared[index..self.len]].concat())
    }
}
