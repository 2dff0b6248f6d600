//! Joining the tensors of many runs, and parting them again, in memory from the pool.

use std::sync::Arc;

use hilt_core::{Buffer, DType, Layout, Result, Shape, Tensor, checked_len, ensure, error};

use crate::Cpu;

impl Cpu {
    /// `rows` along a new first axis. They are dense, readable, and of one dtype and shape.
    pub fn stack<'a>(&self, rows: impl ExactSizeIterator<Item = &'a Tensor> + Clone) -> Result<Tensor> {
        let first = rows.clone().next().ok_or_else(|| error!(Internal, "there is nothing to stack"))?;
        let shape: Shape = [rows.len()].iter().chain(first.shape()).copied().collect();
        let is_alike = |row: &&Tensor| row.dtype() == first.dtype() && row.shape() == first.shape();
        self.filled(first.dtype(), &shape, rows.filter(is_alike).filter_map(Tensor::as_bytes))
    }

    /// Entry `index` of a dense, readable `stack`, in a buffer of its own.
    pub fn copy_row(&self, stack: &Tensor, index: usize) -> Result<Tensor> {
        let len = stack.nbytes() / stack.shape()[0];
        let row = stack.as_bytes().map(|bytes| &bytes[index * len..][..len]);
        self.filled(stack.dtype(), &stack.shape()[1..], row.into_iter())
    }

    /// A tensor whose bytes are those of `parts`, which are elements of `dtype`.
    fn filled<'a>(
        &self,
        dtype: DType,
        shape: &[usize],
        parts: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Tensor> {
        let bytes = checked_len(shape)? * dtype.size();
        let (buffer, mut done) = (Buffer::allocate(bytes, self.pools.own().filter(|_| bytes >= 64))?, 0);
        for part in parts {
            ensure!(part.len() <= bytes - done, Internal, "the parts overfill {dtype}{shape:?}");
            // SAFETY: the buffer is new, and has room for the part.
            unsafe { part.as_ptr().copy_to_nonoverlapping(buffer.as_ptr().add(done), part.len()) };
            done += part.len();
        }
        ensure!(done == bytes && !dtype.is_object(), Internal, "the parts do not fill {dtype}{shape:?}");
        // SAFETY: every byte has been written.
        Ok(unsafe { Tensor::from_buffer(dtype, Layout::dense(shape), Arc::new(buffer)) })
    }
}
