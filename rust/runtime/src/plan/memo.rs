//! Remembering what follows from some tensors' shapes and a few of their values.

use std::sync::Mutex;

use hilt_core::{Recent, Tensor};
use smallvec::SmallVec;

use crate::lock;

pub(crate) type Key = SmallVec<[u64; 14]>;

pub(crate) struct Memo<T, const CAPACITY: usize = 16> {
    /// The tensors whose values count, in increasing order.
    pub by_value: Vec<usize>,
    entries: Mutex<Recent<(Key, T), CAPACITY>>,
}

impl<T: Clone, const CAPACITY: usize> Memo<T, CAPACITY> {
    pub fn new(by_value: Vec<usize>) -> Self {
        Memo { by_value, entries: Mutex::default() }
    }

    /// The tensors are dense. `None` if one whose value counts is on a GPU.
    #[inline]
    pub fn key<'a>(&self, tensors: impl Iterator<Item = &'a Tensor>) -> Option<Key> {
        let mut key = Key::new();
        for (index, tensor) in tensors.enumerate() {
            key.push(tensor.shape().len() as u64);
            tensor.shape().iter().for_each(|&size| key.push(size as u64));
            if self.by_value.contains(&index) {
                let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
                let bytes = tensor.is_readable().then(|| tensor.as_bytes().unwrap_or_default())?;
                key.extend(bytes.chunks(8).map(word));
            }
        }
        Some(key)
    }

    #[inline]
    pub fn get(&self, key: &Key) -> Option<T> {
        lock(&self.entries).find(|(known, _)| known == key).map(|(_, value)| value.clone())
    }

    pub fn insert(&self, key: Key, value: T) -> T {
        lock(&self.entries).insert((key, value.clone()));
        value
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.entries).entries().is_empty()
    }
}
