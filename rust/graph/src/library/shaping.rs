//! Making, reshaping, cutting and padding.

use std::sync::Arc;

use hilt_core::prim::Reduction;
use hilt_core::{DType, Dim, Dims, Element, Result, Tensor, ensure};

use crate::{Trace, Val};

/// So many rows and columns of a padded image can be listed, whatever its size.
const FEW_SOURCES: f64 = 65_536.0;

/// What padding is filled with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PadMode {
    /// One value.
    Constant,
    /// The mirror image, without the edge.
    Reflect,
    /// The mirror image, with the edge.
    Symmetric,
    /// The edge, repeated.
    Edge,
    /// The other end, as on a ring.
    Wrap,
}

impl Trace {
    /// A user's `parts` joined along `axis`. The other sizes of one with no entries along it may be placeholders,
    /// which must not be all that is known of the result's.
    pub fn join<'a>(&'a self, parts: &[Val<'a>], axis: usize) -> Val<'a> {
        let joined = self.concat(parts, axis);
        let all: Vec<_> = parts.iter().map(|part| part.fact().dims).collect();
        let known = joined.fact().dims.unwrap_or_default();
        let size =
            |dims: &Option<Dims>, other: usize| dims.as_ref().and_then(|dims| dims.get(other).copied());
        let is_sure = |other: usize| {
            let states = |dims| size(dims, other) == Some(known[other]);
            all.iter().all(states)
                || all.iter().any(|dims| states(dims) && size(dims, axis).and_then(Dim::least) > Some(0))
        };
        let doubtful = (0..known.len())
            .filter(|&other| other != axis && known[other].get().is_some() && !is_sure(other));
        let agree =
            doubtful.flat_map(|other| parts.iter().map(move |part| (other, part))).map(|(other, part)| {
                part.dim(other as i64).equal(known[other].to_declared() as f64)
                    | part.dim(axis as i64).equal(0.0)
            });
        let (Some(agree), [others @ .., last]) = (agree.reduce(|a, b| a & b), parts) else { return joined };
        // The result stays a plain concatenation, which is how a growing cache is told.
        let checked = last.check(agree, "the parts must have the same sizes along the other axes");
        self.concat(&[others, &[checked]].concat(), axis)
    }

    /// Zero, false, the empty string or a handle to nothing.
    pub fn zero(&self, dtype: DType) -> Val<'_> {
        if !dtype.is_object() {
            return self.number(0.0, dtype);
        }
        let empty: Element = Arc::new(Vec::<u8>::new());
        self.or_fail(Tensor::from_objects(dtype, &[], vec![empty]).map(|tensor| self.constant(tensor)))
    }
}

impl<'a> Val<'a> {
    /// Itself, or an error with `message` unless it has this rank.
    pub fn of_rank(self, rank: usize, message: &str) -> Self {
        self.check(self.shape().dim(0).equal(rank as f64), message)
    }

    /// Whether this list of sizes equals `other`.
    pub fn same_sizes(self, other: Self) -> Self {
        let common = self.dim(0).min(other.dim(0));
        let [a, b] = [self, other].map(|list| list.slice(0, self.trace.int(0), common, 1));
        self.dim(0).equal(other.dim(0)) & a.equal(b).all()
    }

    /// Whether a vector is true throughout.
    pub fn all(self) -> Self {
        self.reduce(Reduction::Min, &[0])
    }

    /// The product of a vector.
    pub fn product(self) -> Self {
        self.reduce(Reduction::Prod, &[0])
    }

    /// The `count` entries of an integer vector that has one for each of something, which `what` names.
    pub fn entries(self, count: usize, what: &str) -> Vec<Self> {
        let list = self.index().check(
            self.shape().same_sizes(self.trace.ints(&[count as i64])),
            &format!("expected {count} {what}"),
        );
        (0..count).map(|index| list.at(index as i64)).collect()
    }

    /// The sizes, with that of `axis` replaced by `size`.
    pub fn shape_with(self, axis: usize, size: Self) -> Self {
        let (shape, axis) = (self.shape(), axis as i64);
        self.trace.concat(&[shape.part(0, axis), size.unsqueeze(&[0]), shape.part(axis + 1, i64::MAX)], 0)
    }

    /// Without its axes of size 1.
    pub fn squeeze_all(self) -> Result<Self> {
        let ones = self.shape().equal(1.0).demand()?;
        Ok(self.squeeze(&(0..ones.len()).filter(|&axis| ones[axis] == 1).collect::<Vec<_>>()))
    }

    /// With axis `from` moved to position `to`.
    pub fn move_axis(self, from: usize, to: usize) -> Result<Self> {
        let rank = self.rank_at_least(from.max(to) + 1, "the input")?;
        let mut order: Vec<usize> = (0..rank).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        Ok(if from == to { self } else { self.transpose(order) })
    }

    /// A vector as `axis` of a tensor that has `rank` axes, for broadcasting.
    pub fn along(self, axis: usize, rank: usize) -> Self {
        let trailing: Vec<usize> = (1..rank - axis).collect();
        if trailing.is_empty() { self } else { self.unsqueeze(&trailing) }
    }

    /// [Reshaped](Val::reshape) to a list of scalars.
    pub fn resized(self, sizes: &[Self]) -> Self {
        self.reshape(self.trace.vector(sizes))
    }

    /// As a vector.
    pub fn flat(self) -> Self {
        self.resized(&[self.size()])
    }

    /// The only element, as a scalar.
    pub fn only(self) -> Self {
        self.resized(&[])
    }

    /// The size of each axis.
    pub fn dims(self) -> Result<Vec<Self>> {
        Ok((0..self.rank()?).map(|axis| self.dim(axis as i64)).collect())
    }

    /// Backward along `axis`.
    pub fn reverse(self, axis: usize) -> Self {
        self.slice(axis, self.trace.int(-1), self.trace.int(i64::MIN), -1)
    }

    /// Consecutive parts of these `sizes` along `axis`, which they must fill.
    pub fn split(self, axis: usize, sizes: &[Self]) -> Vec<Self> {
        let list = self.trace.vector(sizes);
        let size = self.dim(axis as i64);
        let fills = list.reduce(Reduction::Sum, &[0]).equal(size)
            & (list.greater_equal(0.0) & list.less_equal(size)).all();
        let whole = self.check(fills, "the sizes of the parts must add up to the size of the axis");
        let mut end = self.trace.int(0);
        let part = |&size| {
            let start = end;
            end = start + size;
            whole.slice(axis, start, end, 1)
        };
        sizes.iter().map(part).collect()
    }

    /// Repeated along each axis.
    pub fn tile(self, multiples: Self) -> Result<Self> {
        let rank = self.rank()?;
        let multiples = multiples.entries(rank, "multiples, one for each axis");
        let mut tiled = self
            .check(self.trace.vector(&multiples).greater_equal(0.0).all(), "multiples cannot be negative");
        for (axis, &times) in multiples.iter().enumerate().filter(|(_, times)| !times.is_literally(1.0)) {
            let copies = tiled.unsqueeze(&[axis]);
            let sizes = tiled.shape_with(axis, tiled.dim(axis as i64) * times);
            tiled = copies.broadcast(copies.shape_with(axis, times)).reshape(sizes);
        }
        Ok(tiled)
    }

    /// Moved `shift` places along `axis`, with what falls off one end entering at the other.
    pub(crate) fn roll(self, axis: usize, shift: Self) -> Self {
        let size = self.dim(axis as i64);
        let cut = size - shift.floor_mod(size.max(1.0));
        let parts = [self.slice(axis, cut, size, 1), self.slice(axis, self.trace.int(0), cut, 1)];
        self.trace.concat(&parts, axis).reshape(self.shape())
    }

    /// Padded along `axis`. `fill` is the scalar of [`PadMode::Constant`].
    pub fn pad(self, axis: usize, [before, after]: [Self; 2], mode: PadMode, fill: Self) -> Self {
        if before.is_literally(0.0) && after.is_literally(0.0) {
            return self;
        }
        let (trace, size) = (self.trace, self.dim(axis as i64));
        let x = self.check(before.min(after).greater_equal(0.0), "padding cannot be negative");
        let (zero, one) = (trace.int(0), trace.int(1));
        let side = |source: Self, width: Self| source.broadcast(self.shape_with(axis, width));
        let [first, last] = match mode {
            PadMode::Constant => [before, after]
                .map(|width| side(fill.of_rank(0, "the padding value must be a scalar"), width)),
            PadMode::Edge => {
                [side(x.slice(axis, zero, one, 1), before), side(x.slice(axis, -one, size, 1), after)]
            }
            PadMode::Wrap => {
                return x.gather(((before + size + after).iota() - before).floor_mod(size), axis, 0, false);
            }
            PadMode::Reflect | PadMode::Symmetric => {
                let skip = if mode == PadMode::Reflect { one } else { zero };
                let x = x.check(
                    before.max(after).less_equal((size - skip).max(0.0)),
                    "the padding is too wide to mirror the axis",
                );
                let parts = [
                    x.slice(axis, skip, skip + before, 1),
                    x.slice(axis, size - skip - after, size - skip, 1),
                ];
                parts.map(|part| part.reverse(axis))
            }
        };
        let sides = [(first, before), (x, one), (last, after)]
            .into_iter()
            .filter(|(_, width)| !width.is_literally(0.0));
        trace.concat(&sides.map(|(part, _)| part).collect::<Vec<_>>(), axis)
    }

    /// [Padded](Val::pad) along several axes, each of which is given once.
    pub fn pad_axes(self, widths: &[(usize, [Self; 2])], mode: PadMode, fill: Self) -> Self {
        let by_axes = || widths.iter().fold(self, |x, &(axis, widths)| x.pad(axis, widths, mode, fill));
        let padded = widths.iter().filter(|(_, both)| !both.iter().all(|width| width.is_literally(0.0)));
        // The sources of a long, thin tensor would take more memory than it does.
        let are_few = |rows, columns| {
            let len = |&(axis, [before, after]): &(usize, [Self; 2])| self.dim(axis as i64) + before + after;
            (len(rows) + len(columns)).less((self.size() / 8.0).max(FEW_SOURCES)).assume()
        };
        match padded.collect::<Vec<_>>()[..] {
            // An image is padded in one pass, by where each of its rows and columns comes from.
            [rows, columns]
                if rows.0 + 1 == columns.0 && self.fact().rank() > Some(2) && are_few(rows, columns) =>
            {
                let sources = |&(axis, widths): &(usize, [Self; 2])| {
                    self.dim(axis as i64).iota().pad(0, widths, mode, self.trace.int(-1))
                };
                let fill = if mode == PadMode::Constant { fill } else { self.trace.zero(self.dtype()) };
                self.grid_or(rows.0, || [rows, columns].map(sources), fill, by_axes)
            }
            _ => by_axes(),
        }
    }

    /// `size` entries of `axis` from `start` on, with zeros for those outside it.
    pub fn span(self, axis: usize, start: Self, size: Self) -> Self {
        self.span_with(axis, start, size, self.trace.zero(self.dtype()))
    }

    /// The same with `fill` for those.
    pub(crate) fn span_with(self, axis: usize, start: Self, size: Self, fill: Self) -> Self {
        let widths = [-start, start + size - self.dim(axis as i64)].map(|width| width.max(0.0));
        let start = start.max(0.0);
        self.pad(axis, widths, PadMode::Constant, fill).slice(axis, start, start + size, 1)
    }

    /// An error unless it has at least this `rank`, which is returned.
    pub fn rank_at_least(self, rank: usize, role: &str) -> Result<usize> {
        let actual = self.rank()?;
        ensure!(actual >= rank, "{role} must have rank {rank} or more, but got {}", self.fact());
        Ok(actual)
    }
}
