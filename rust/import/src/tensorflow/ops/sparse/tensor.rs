//! The indices of a sparse tensor, and what is known of its parts before a run.

use hilt_core::{DType, Dim, Fact, MAX_RANK, Result, Shape, Tensor, UNKNOWN, checked_len, ensure, error};

use crate::tensorflow::ops::host::{dim, integers, sized, some};

/// Where the entries of a sparse tensor are. They may be in any order, and outside its shape.
pub struct Sparse {
    pub count: usize,
    /// The coordinates of each entry in turn.
    pub indices: Vec<i64>,
    /// None is negative.
    pub shape: Vec<i64>,
}

impl Sparse {
    pub fn new(indices: &Tensor, shape: &Tensor) -> Result<Sparse> {
        let (&[count, width], shape) = (indices.shape(), sizes(shape)?) else {
            return Err(error!(InvalidArgument, "the indices must be a matrix, but are {indices:?}"));
        };
        ensure!(width == shape.len(), "the indices {indices:?} do not suit the dense shape {shape:?}");
        Ok(Sparse { count, indices: integers(indices)?, shape })
    }

    /// The one whose indices, values and dense shape are the first three `parts`.
    pub fn of(parts: &[Tensor]) -> Result<Sparse> {
        Sparse::new(&parts[0], &parts[2])?.holding(&parts[1])
    }

    /// Itself, or an error unless there is one of `values` for each entry.
    pub fn holding(self, values: &Tensor) -> Result<Sparse> {
        ensure!(values.shape() == [self.count], "expected {} values, but got {values:?}", self.count);
        Ok(self)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The coordinates of `entry`.
    #[inline]
    pub fn at(&self, entry: usize) -> &[i64] {
        &self.indices[entry * self.rank()..][..self.rank()]
    }

    pub fn entries(&self) -> impl Iterator<Item = &[i64]> {
        (0..self.count).map(|entry| self.at(entry))
    }

    /// Itself, or an error if an entry is outside its shape.
    pub fn in_bounds(self) -> Result<Sparse> {
        for index in self.entries() {
            let is_inside = index.iter().zip(&self.shape).all(|(at, &size)| (0..size).contains(at));
            ensure!(is_inside, "index {index:?} is out of range for the dense shape {:?}", self.shape);
        }
        Ok(self)
    }

    /// An error unless the entries are distinct and in row-major order.
    pub fn check_order(&self) -> Result<()> {
        for (before, index) in self.entries().zip(self.entries().skip(1)) {
            ensure!(before != index, "index {index:?} is repeated");
            ensure!(before < index, "index {index:?} is out of order: it comes after {before:?}");
        }
        Ok(())
    }

    /// The numbers of the entries, in row-major order.
    pub fn order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.count);
        order.sort_by_key(|&entry| self.at(entry));
        order
    }

    /// The indices of these `entries`, less `origin`.
    pub fn indices_of(&self, entries: &[usize], origin: &[i64]) -> Result<Tensor> {
        Tensor::build_as::<i64>(&[entries.len(), self.rank()], |indices| {
            for (index, &entry) in indices.chunks_mut(self.rank().max(1)).zip(entries) {
                index.copy_from_slice(self.at(entry));
                index.iter_mut().zip(origin).for_each(|(at, first)| *at -= first);
            }
            Ok(())
        })
    }
}

/// The elements of a vector that has one for each axis.
pub fn per_axis(list: &Tensor) -> Result<Vec<i64>> {
    ensure!(
        matches!(list.shape(), [..=MAX_RANK]),
        "expected a vector of at most {MAX_RANK} integers, but got {list:?}"
    );
    integers(list)
}

/// The same, of which none is negative.
pub fn sizes(list: &Tensor) -> Result<Vec<i64>> {
    let sizes = per_axis(list)?;
    ensure!(sizes.iter().all(|&size| size >= 0), "the sizes {sizes:?} cannot be negative");
    Ok(sizes)
}

/// These `sizes` as the shape of a dense tensor, or an error if none can have it.
pub fn dense_shape(sizes: &[i64]) -> Result<Shape> {
    let shape: Shape = sizes.iter().map(|&size| size as usize).collect();
    checked_len(&shape).and(Ok(shape))
}

/// The row-major strides of a dense shape, and its number of elements.
pub fn strides(sizes: &[i64]) -> Result<(Vec<i64>, i64)> {
    let (mut strides, mut len) = (vec![0; sizes.len()], 1i64);
    for (stride, &size) in strides.iter_mut().zip(sizes).rev() {
        let more = len.checked_mul(size);
        (*stride, len) =
            (len, more.ok_or_else(|| error!(InvalidArgument, "the dense shape {sizes:?} is too large"))?);
    }
    Ok((strides, len))
}

/// Where `index` is, by these `strides`.
#[inline]
pub fn position(index: &[i64], strides: &[i64]) -> i64 {
    index.iter().zip(strides).fold(0, |sum, (at, &stride)| sum.wrapping_add(at.wrapping_mul(stride)))
}

/// The inverse of [`position`], for `strides` that are positive.
#[inline]
pub fn unravel(mut position: i64, strides: &[i64], index: &mut [i64]) {
    for (at, &stride) in index.iter_mut().zip(strides) {
        (*at, position) = if stride == 1 { (position, 0) } else { (position / stride, position % stride) };
    }
}

/// The rank of a sparse tensor, by either of its parts that tell it.
pub fn rank(indices: &Fact, shape: &Fact) -> Dim {
    dim(shape, 0).get().map_or(dim(indices, 1), Dim::from)
}

/// The three parts of a sparse result.
pub fn parts(dtype: DType, rank: Dim) -> Vec<Fact> {
    vec![sized(DType::I64, &[UNKNOWN, rank]), some(dtype), sized(DType::I64, &[rank])]
}
