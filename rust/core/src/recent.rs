//! The one bounded cache.

/// The `CAPACITY` entries that were used last. They are few, and the latest is by far the likeliest, so it is a
/// list in that order; a lookup may then be any test, not only equality with a key.
pub struct Recent<T, const CAPACITY: usize>(Vec<T>);

impl<T, const CAPACITY: usize> Default for Recent<T, CAPACITY> {
    fn default() -> Self {
        Recent(Vec::new())
    }
}

impl<T, const CAPACITY: usize> Recent<T, CAPACITY> {
    /// The latest entry that `suits`, which counts as a use of it.
    #[inline]
    pub fn find(&mut self, suits: impl FnMut(&T) -> bool) -> Option<&T> {
        let position = self.0.iter().position(suits)?;
        if position > 0 {
            self.0[..=position].rotate_right(1);
        }
        self.0.first()
    }

    /// Adds `entry`, in place of the one that has gone unused the longest if there is no room.
    pub fn insert(&mut self, entry: T) {
        self.0.truncate(CAPACITY - 1);
        self.0.insert(0, entry);
    }

    /// Drops the entries that fail `keep`.
    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.0.retain(keep);
    }

    /// The entries, the latest first.
    pub fn entries(&self) -> &[T] {
        &self.0
    }
}
