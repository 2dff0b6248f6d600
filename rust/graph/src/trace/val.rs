//! A traced value, with one method or operator for each primitive.
//!
//! These return no errors. The first is kept in the trace and ends the rule, so formulas read as formulas.

use std::ops;

use hilt_core::prim::{Elementwise, Reduction};
use hilt_core::{DType, Fact, Prim, Result, Tensor, ensure, error};

use super::{Trace, ValueId};

/// A value in a [`Trace`].
#[derive(Clone, Copy)]
pub struct Val<'a> {
    /// Where it is recorded.
    pub trace: &'a Trace,
    pub(super) id: ValueId,
    /// Its place on the tape, if it depends on something that is being differentiated.
    pub(super) step: Option<usize>,
}

/// A [`Val`], or a number that takes the dtype of the value that it meets.
pub trait Operand<'a> {
    /// As a value to go with `other`.
    fn beside(self, other: Val<'a>) -> Val<'a>;
}

impl<'a> Operand<'a> for Val<'a> {
    fn beside(self, _: Val<'a>) -> Val<'a> {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn beside(self, other: Val<'a>) -> Val<'a> {
        other.trace.number(self, other.dtype())
    }
}

impl Trace {
    /// A scalar of `dtype`.
    pub fn number(&self, value: f64, dtype: DType) -> Val<'_> {
        self.constant(Tensor::scalar(value)).convert(dtype)
    }

    /// An `int64` scalar.
    pub fn int(&self, value: i64) -> Val<'_> {
        self.constant(Tensor::scalar(value))
    }

    /// An `int64` vector.
    pub fn ints(&self, values: &[i64]) -> Val<'_> {
        self.or_fail(Tensor::from_slice(&[values.len()], values).map(|tensor| self.constant(tensor)))
    }

    /// `parts` joined along `axis`.
    pub fn concat<'a>(&'a self, parts: &[Val<'a>], axis: usize) -> Val<'a> {
        self.apply(Prim::Concat { axis }, parts)
    }

    /// An `int64` vector of `scalars`.
    pub fn vector<'a>(&'a self, scalars: &[Val<'a>]) -> Val<'a> {
        let parts: Vec<Val> = scalars.iter().map(|scalar| scalar.unsqueeze(&[0])).collect();
        if parts.is_empty() { self.ints(&[]) } else { self.concat(&parts, 0) }
    }
}

macro_rules! unary {
    ($($method:ident $op:ident),+) => {$(
        #[doc = concat!("[`Elementwise::", stringify!($op), "`]")]
        pub fn $method(self) -> Self {
            self.then(Prim::elementwise(Elementwise::$op), &[])
        }
    )+};
}

macro_rules! binary {
    ($($method:ident $op:ident),+) => {$(
        #[doc = concat!("[`Elementwise::", stringify!($op), "`]")]
        pub fn $method(self, other: impl Operand<'a>) -> Self {
            self.then(Prim::elementwise(Elementwise::$op), &[other.beside(self)])
        }
    )+};
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),+) => {$(
        impl<'a, T: Operand<'a>> ops::$trait<T> for Val<'a> {
            type Output = Val<'a>;

            fn $method(self, other: T) -> Val<'a> {
                self.then(Prim::elementwise(Elementwise::$op), &[other.beside(self)])
            }
        }
    )+};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand BitAnd, BitOr bitor BitOr, BitXor bitxor BitXor);

impl<'a> ops::Neg for Val<'a> {
    type Output = Val<'a>;

    fn neg(self) -> Val<'a> {
        self.then(Prim::elementwise(Elementwise::Neg), &[])
    }
}

impl<'a> ops::Not for Val<'a> {
    type Output = Val<'a>;

    fn not(self) -> Val<'a> {
        self.then(Prim::elementwise(Elementwise::Not), &[])
    }
}

/// What is known of a value.
impl<'a> Val<'a> {
    pub(super) fn new(trace: &'a Trace, id: ValueId) -> Self {
        Val { trace, id, step: None }
    }

    /// Its position in the trace.
    pub fn id(self) -> ValueId {
        self.id
    }

    /// What holds in every run.
    pub fn fact(self) -> Fact {
        self.trace.with(self.id, |entry| entry.fact.clone())
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.trace.with(self.id, |entry| entry.fact.dtype)
    }

    /// Its value, if it is a constant.
    pub fn constant(self) -> Option<Tensor> {
        self.trace.with(self.id, |entry| entry.fact.value.clone())
    }

    /// Whether it is a constant that is no broadcast, so that it has no more elements than it takes memory for.
    pub(crate) fn is_stored(self) -> bool {
        self.constant().is_some_and(|value| value.layout().is_stored())
    }

    /// Whether it is a constant of one element that equals `number`, and no gradient is taken by it.
    pub fn is_literally(self, number: f64) -> bool {
        let single =
            self.constant().is_some_and(|value| value.layout().len() == 1 && !value.dtype().is_object());
        single
            && self.step.is_none()
            && self
                .cast(DType::F64)
                .constant()
                .is_some_and(|value| value.to_vec().is_ok_and(|all: Vec<f64>| all == [number]))
    }

    /// The elements of a small integer or `bool` value that the rule cannot go on without. If they are no
    /// constant, the plan holds only while they stay the same; if they depend on data, the error is
    /// `NotStatic`.
    pub fn demand(self) -> Result<Vec<i64>> {
        let dtype = self.dtype();
        ensure!(dtype.is_int() || dtype == DType::Bool, InvalidType, "expected integers, but got {dtype}");
        self.trace.demand(self.id)?.to_ints()
    }

    /// Whether this size may be taken not to be zero. The plan then holds only while it is not.
    pub fn assume_nonzero(self) -> bool {
        let size = self.fact().each().and_then(|elements| elements.first().copied());
        size.is_some_and(|size| self.trace.state.borrow_mut().symbols.assume_nonzero(size))
    }

    /// Whether this sum of sizes may be taken to be zero. The plan then holds only while it is.
    pub fn assume_zero(self) -> bool {
        let size = self.fact().each().and_then(|elements| elements.first().copied());
        size.is_some_and(|size| self.trace.state.borrow_mut().symbols.assume_zero(size))
    }

    /// Whether this condition may be taken to be true. The plan then holds only while it is. It may rest on a
    /// whole feed of integers, such as a mask, which each run then reads beforehand.
    pub fn assume(self) -> bool {
        let super::State { entries, guards, symbols, .. } = &mut *self.trace.state.borrow_mut();
        match &entries[self.id].fact.value {
            Some(value) => value.to_ints().is_ok_and(|all| all == [1]),
            None => guards.assume(entries, self.id, symbols.is_hopeful),
        }
    }

    /// Whether these few integers are those of `other` in every run.
    pub fn is_same_as(self, other: Self) -> bool {
        let [a, b] = [self, other].map(|list| list.fact().elements);
        a.zip(b).is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| a.is(*b)))
    }

    /// [Demands](Val::demand) a value of one element.
    pub fn demand_one(self) -> Result<i64> {
        match self.demand()?[..] {
            [value] => Ok(value),
            ref values => Err(error!(InvalidArgument, "expected one integer, but got {values:?}")),
        }
    }

    /// [Demands](Val::demand) the number of axes.
    pub fn rank(self) -> Result<usize> {
        let rank = self.trace.with(self.id, |entry| entry.fact.rank());
        rank.map_or_else(|| Ok(self.shape().shape().demand_one()? as usize), Ok)
    }
}

/// The primitives.
impl<'a> Val<'a> {
    /// `prim` on this value and `others`.
    pub fn then(self, prim: Prim, others: &[Val<'a>]) -> Self {
        self.trace.apply(prim, &[&[self], others].concat())
    }

    unary!(abs Abs, sign Sign, sqrt Sqrt, exp Exp, log Log, log1p Log1p, sin Sin, cos Cos, tanh Tanh);
    unary!(sigmoid Sigmoid, erf Erf, floor Floor, ceil Ceil, round Round);
    binary!(floor_div FloorDiv, floor_mod FloorMod, max Max, min Min);
    binary!(equal Equal, less Less, less_equal LessEqual, in_range InRange);

    /// `self > other`
    pub fn greater(self, other: impl Operand<'a>) -> Self {
        other.beside(self).less(self)
    }

    /// `self >= other`
    pub fn greater_equal(self, other: impl Operand<'a>) -> Self {
        other.beside(self).less_equal(self)
    }

    /// [`Elementwise::Pow`]; a square or a cube is a product.
    pub fn pow(self, exponent: Val<'a>) -> Self {
        let rank = |x: Val| x.fact().rank();
        let scalar = rank(exponent) == Some(0) || rank(exponent) <= rank(self);
        let plain = scalar && exponent.dtype() == self.dtype();
        if plain && exponent.is_literally(2.0) {
            return self * self;
        } else if plain && exponent.is_literally(3.0) {
            return self * self * self;
        }
        self.then(Prim::elementwise(Elementwise::Pow), &[exponent])
    }

    /// `then` where this condition holds, and `otherwise` elsewhere.
    pub fn select(self, then: Val<'a>, otherwise: impl Operand<'a>) -> Self {
        self.then(Prim::elementwise(Elementwise::Select), &[then, otherwise.beside(then)])
    }

    /// Itself, or a type error unless its dtype is `accepted`, which `wanted` describes.
    pub fn typed(self, wanted: &str, accepted: impl Fn(DType) -> bool) -> Self {
        let dtype = self.dtype();
        self.trace.or_fail(if accepted(dtype) {
            Ok(self)
        } else {
            Err(error!(InvalidType, "expected {wanted}, but got {dtype}"))
        })
    }

    /// Integers as `int64`, the type of all sizes and indices.
    pub fn index(self) -> Self {
        self.typed("integers", DType::is_int).cast(DType::I64)
    }

    /// Itself, or an error with `message` unless `condition` is true throughout.
    pub fn check(self, condition: Val<'a>, message: &str) -> Self {
        self.then(Prim::Check(message.into()), &[condition])
    }

    /// [`Prim::Shape`]
    pub fn shape(self) -> Self {
        self.then(Prim::Shape, &[])
    }

    /// The size of `axis`, which counts from the end if it is negative.
    pub fn dim(self, axis: i64) -> Self {
        self.shape().at(axis)
    }

    /// The number of elements.
    pub fn size(self) -> Self {
        self.shape().reduce(Reduction::Prod, &[0])
    }

    /// [`Prim::Reshape`]
    pub fn reshape(self, sizes: Val<'a>) -> Self {
        self.then(Prim::Reshape, &[sizes])
    }

    /// [`Prim::Broadcast`], to exactly these sizes.
    pub fn broadcast(self, sizes: Val<'a>) -> Self {
        self.then(Prim::Broadcast { exact: true }, &[sizes])
    }

    /// [`Prim::Transpose`]
    pub fn transpose(self, order: impl IntoIterator<Item = usize>) -> Self {
        self.then(Prim::Transpose(order.into_iter().collect()), &[])
    }

    /// [`Prim::Squeeze`]
    pub fn squeeze(self, axes: &[usize]) -> Self {
        self.then(Prim::Squeeze(axes.into()), &[])
    }

    /// [`Prim::Unsqueeze`]
    pub fn unsqueeze(self, axes: &[usize]) -> Self {
        self.then(Prim::Unsqueeze(axes.into()), &[])
    }

    /// [`Prim::Slice`]
    pub fn slice(self, axis: usize, start: Val<'a>, stop: Val<'a>, step: i64) -> Self {
        self.then(Prim::Slice { axis, step }, &[start, stop])
    }

    /// `self[start:stop]`
    pub fn part(self, start: i64, stop: i64) -> Self {
        self.slice(0, self.trace.int(start), self.trace.int(stop), 1)
    }

    /// [`Prim::Take`]
    pub fn take(self, axis: usize, index: Val<'a>) -> Self {
        self.then(Prim::Take { axis }, &[index])
    }

    /// `self[index]`
    pub fn at(self, index: i64) -> Self {
        self.take(0, self.trace.int(index))
    }

    /// [`Prim::Reduce`]
    pub fn reduce(self, kind: Reduction, axes: &[usize]) -> Self {
        self.then(Prim::Reduce { kind, axes: axes.into() }, &[])
    }

    /// [`Prim::Iota`]
    pub fn iota(self) -> Self {
        self.then(Prim::Iota, &[])
    }
}
