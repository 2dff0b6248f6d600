//! Where a tensor's elements sit in its buffer.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::{Result, ensure, error};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;

/// Far beyond any memory, and small enough that sizes in bytes and sums of sizes cannot overflow.
pub(crate) const MAX_LEN: usize = isize::MAX as usize >> 15;

/// The size of each axis.
pub type Shape = SmallVec<[usize; 4]>;
/// The distance in elements between neighbours along each axis; zero for a broadcast axis.
pub type Strides = SmallVec<[isize; 4]>;

/// The number of elements in `shape`, or an error if it is beyond Hilt's limits.
pub fn checked_len(shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_RANK, "rank {} is above the limit of {MAX_RANK}", shape.len());
    // An empty axis must not hide sizes whose strides would overflow.
    let span = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size.max(1)));
    match span {
        Some(..=MAX_LEN) => Ok(shape.iter().product()),
        _ => Err(error!(InvalidArgument, "a tensor of shape {shape:?} is too large")),
    }
}

/// A strided view: element `i` is at `offset + sum(i[axis] * strides[axis])`.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    /// The size of each axis.
    pub shape: Shape,
    /// The stride of each axis.
    pub strides: Strides,
    /// The position of the first element.
    pub offset: usize,
}

/// A small vector's own `clone` goes element by element.
impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Layout {
        Layout {
            shape: Shape::from_slice(&self.shape),
            strides: Strides::from_slice(&self.strides),
            offset: self.offset,
        }
    }
}

impl Layout {
    /// Row-major, with no gaps.
    #[inline]
    pub fn dense(shape: &[usize]) -> Layout {
        Layout::dense_in_order(shape, 0..shape.len())
    }

    /// With no gaps, and the axes nested in memory as in `order`, outermost first.
    #[inline]
    pub fn dense_in_order(shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Layout {
        let mut strides: Strides = smallvec![0; shape.len()];
        let mut stride = 1;
        for axis in order.rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1) as isize;
        }
        Layout { shape: Shape::from_slice(shape), strides, offset: 0 }
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether the elements are row-major with no gaps.
    #[inline]
    pub fn is_dense(&self) -> bool {
        let mut expected = 1;
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            if size != 1 && stride != expected {
                return self.is_empty();
            }
            expected *= size as isize;
        }
        true
    }

    /// Whether each element is where `whole`, which has its rank, has the same one.
    pub fn is_start_of(&self, whole: &Layout) -> bool {
        let same = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == whole.strides[axis];
        self.offset == whole.offset && self.rank() == whole.rank() && (0..self.rank()).all(same)
    }

    /// Whether no axis is only repeated.
    pub fn is_stored(&self) -> bool {
        self.strides.iter().zip(&self.shape).all(|(&stride, &size)| stride != 0 || size == 1)
    }

    /// The axes from the largest stride to the smallest.
    pub fn memory_order(&self) -> Shape {
        let mut order: Shape = (0..self.rank()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        order
    }

    /// That order, for a result of `rank` that is computed from it row by row. `None` unless it has that rank, is stored,
    /// and has its last axis innermost.
    pub fn order_by_rows(&self, rank: usize) -> Option<Shape> {
        let order = self.memory_order();
        (self.is_stored() && self.rank() == rank && order.last() == Some(&(rank - 1))).then_some(order)
    }

    /// The lowest and the highest position, if there are elements.
    fn ends(&self) -> (i128, i128) {
        let (mut low, mut high) = (self.offset as i128, self.offset as i128);
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (size as i128 - 1) * stride as i128;
            *(if reach < 0 { &mut low } else { &mut high }) += reach;
        }
        (low, high)
    }

    /// Whether every element lies within a buffer of `capacity` elements.
    pub fn fits(&self, capacity: usize) -> bool {
        let (low, high) = self.ends();
        self.shape.len() == self.strides.len()
            && if self.is_empty() { self.offset <= capacity } else { low >= 0 && high < capacity as i128 }
    }

    /// The positions from its lowest element to its highest, given that it fits some buffer.
    pub fn span(&self) -> Range<usize> {
        let (low, high) = self.ends();
        if self.is_empty() { self.offset..self.offset } else { low as usize..high as usize + 1 }
    }

    /// The same view of a buffer that holds only its [span](Layout::span).
    pub fn within_span(&self) -> Layout {
        Layout { offset: self.offset - self.span().start, ..self.clone() }
    }

    /// The view with only `axes`, in that order. Any other axis stays at its first position.
    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Layout {
        let mut view = Layout { shape: Shape::new(), strides: Strides::new(), offset: self.offset };
        for axis in axes {
            view.shape.push(self.shape[axis]);
            view.strides.push(self.strides[axis]);
        }
        view
    }

    /// The view of `len` positions along `axis`, from `start` in steps of `step`.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: isize) -> Layout {
        let mut view = self.clone();
        view.shape[axis] = len;
        if !view.is_empty() {
            view.offset = view.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        }
        if len > 1 {
            view.strides[axis] *= step;
        }
        view
    }

    /// The view repeated to `shape`, which its own shape must broadcast to.
    pub fn broadcast(&self, shape: &[usize]) -> Layout {
        let mut strides: Strides = smallvec![0; shape.len() - self.rank()];
        strides.extend(
            self.shape.iter().zip(&self.strides).map(|(&size, &stride)| if size == 1 { 0 } else { stride }),
        );
        Layout { shape: Shape::from_slice(shape), strides, offset: self.offset }
    }

    /// The same elements under a new `shape` of equal length, if strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Layout> {
        let mut view = Layout { offset: self.offset, ..Layout::dense(shape) };
        if self.is_dense() {
            return Some(view);
        }
        let runs = self.merged();
        let mut runs = runs.shape.iter().zip(&runs.strides).rev();
        let (mut left, mut stride) = (1, 1);
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            if left == 1 {
                (left, stride) = runs.next().map(|(&size, &stride)| (size, stride))?;
            }
            if left % size != 0 {
                return None;
            }
            view.strides[axis] = stride;
            (left, stride) = (left / size, stride * size as isize);
        }
        Some(view)
    }

    /// The same row-major sequence of elements over as few axes as possible, and at least one.
    pub fn merged(&self) -> Layout {
        let mut merged = Layout { shape: smallvec![1], strides: smallvec![1], offset: self.offset };
        for (&size, &stride) in self.shape.iter().zip(&self.strides).filter(|(size, _)| **size != 1) {
            let last = merged.rank() - 1;
            if merged.shape[last] == 1 || merged.strides[last] == stride * size as isize {
                merged.shape[last] *= size;
                merged.strides[last] = stride;
            } else {
                merged.shape.push(size);
                merged.strides.push(stride);
            }
        }
        merged
    }

    /// The position of the `index`th element in row-major order, relative to `offset`.
    #[inline]
    pub fn position(&self, mut index: usize) -> isize {
        let mut position = 0;
        for axis in (1..self.rank()).rev() {
            position += (index % self.shape[axis]) as isize * self.strides[axis];
            index /= self.shape[axis];
        }
        position + self.strides.first().map_or(0, |stride| index as isize * stride)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(layout: &Layout) -> Vec<isize> {
        (0..layout.len()).map(|index| layout.offset as isize + layout.position(index)).collect()
    }

    #[test]
    fn reshape_keeps_the_sequence_or_declines() {
        let sliced = Layout::dense(&[4, 6]).slice(1, 5, 4, -1);
        assert_eq!(positions(&sliced)[..5], [5, 4, 3, 2, 11]);
        assert_eq!(positions(&sliced.reshape(&[2, 2, 1, 2, 2]).unwrap()), positions(&sliced));
        assert_eq!(sliced.reshape(&[16]), None);
        assert_eq!(sliced.reshape(&[2, 8]), None);
    }

    #[test]
    fn fits_checks_both_ends() {
        let reversed = Layout::dense(&[4]).slice(0, 3, 4, -1);
        assert!(reversed.fits(4) && !reversed.fits(3));
        assert!(!Layout { offset: 2, ..reversed }.fits(100));
    }

    #[test]
    fn huge_shapes_are_refused_even_when_empty() {
        assert!(checked_len(&[0, 1 << 40, 1 << 40]).is_err());
        assert_eq!(checked_len(&[0, 5]).unwrap(), 0);
    }
}
