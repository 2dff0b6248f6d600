//! An op as a function over traced values.

use std::ops::{Index, RangeInclusive};
use std::sync::Arc;

use hilt_core::{DType, ErrorKind, Fact, Result, Tensor, ensure};

use crate::trace::{Trace, Val, ValueId};

/// The operands of one use of a [`Rule`]. Indexing gives a required one.
pub struct Args<'a> {
    /// Where new values are recorded.
    pub trace: &'a Trace,
    pub(crate) values: Vec<Option<Val<'a>>>,
}

impl<'a> Args<'a> {
    /// An optional operand.
    pub fn get(&self, index: usize) -> Option<Val<'a>> {
        self.values.get(index).copied().flatten()
    }

    /// The operands that are present.
    pub fn all(&self) -> Vec<Val<'a>> {
        self.values.iter().flatten().copied().collect()
    }
}

impl<'a> Index<usize> for Args<'a> {
    type Output = Val<'a>;

    fn index(&self, index: usize) -> &Val<'a> {
        self.values[index].as_ref().expect("required operands are checked before a rule runs")
    }
}

type Body = dyn for<'a> Fn(&Args<'a>) -> Result<Vec<Val<'a>>> + Send + Sync;

/// An op with its attributes bound.
#[derive(Clone)]
pub struct Rule {
    arity: RangeInclusive<usize>,
    /// The dtype of each output, for when the body needs a rank or value that is not known yet. `None` stands
    /// for the dtype of operand `like`.
    pub(crate) outputs: Vec<Option<DType>>,
    like: usize,
    pub(crate) body: Arc<Body>,
}

impl Rule {
    /// The upper end of an arity without a limit.
    pub const ANY: usize = usize::MAX;

    /// An op with one output. Operands past the start of `arity` are optional.
    pub fn new(
        arity: RangeInclusive<usize>,
        body: impl for<'a> Fn(&Args<'a>) -> Result<Val<'a>> + Send + Sync + 'static,
    ) -> Rule {
        Rule::many(arity, 1, move |args| Ok(vec![body(args)?]))
    }

    /// An op with any number of `outputs`.
    pub fn many(
        arity: RangeInclusive<usize>,
        outputs: usize,
        body: impl for<'a> Fn(&Args<'a>) -> Result<Vec<Val<'a>>> + Send + Sync + 'static,
    ) -> Rule {
        Rule { arity, outputs: vec![None; outputs], like: 0, body: Arc::new(body) }
    }

    /// An op of one operand.
    pub fn unary(body: impl for<'a> Fn(Val<'a>) -> Val<'a> + Send + Sync + 'static) -> Rule {
        Rule::new(1..=1, move |args| Ok(body(args[0])))
    }

    /// A function of one operand of floats, of which halves are rounded once.
    pub fn formula(body: impl for<'a> Fn(Val<'a>) -> Val<'a> + Send + Sync + 'static) -> Rule {
        Rule::unary(move |x| x.precisely(&body))
    }

    /// An op of two operands.
    pub fn binary(body: impl for<'a> Fn(Val<'a>, Val<'a>) -> Val<'a> + Send + Sync + 'static) -> Rule {
        Rule::new(2..=2, move |args| Ok(body(args[0], args[1])))
    }

    /// Declares that the last output is of `dtype`. Needed only if the body may ask for a rank or a value.
    pub fn giving(mut self, dtype: DType) -> Rule {
        self.outputs.last_mut().into_iter().for_each(|last| *last = Some(dtype));
        self
    }

    /// The same for this `output`.
    pub fn giving_at(mut self, output: usize, dtype: DType) -> Rule {
        self.outputs[output] = Some(dtype);
        self
    }

    /// The same for each output from the `first` on.
    pub fn giving_from(mut self, first: usize, dtype: DType) -> Rule {
        self.outputs[first..].fill(Some(dtype));
        self
    }

    /// An op of one operand, whose others are these `constants`.
    pub fn with_constants(self, constants: Vec<Option<Tensor>>) -> Rule {
        let inner = self.clone();
        let body: Arc<Body> = Arc::new(move |args: &Args| {
            let rest = constants.iter().map(|value| value.clone().map(|value| args.trace.constant(value)));
            let values: Vec<_> = [args.get(0)].into_iter().chain(rest).collect();
            inner.check_arity(&values.iter().map(Option::is_some).collect::<Vec<_>>())?;
            (inner.body)(&Args { trace: args.trace, values })
        });
        Rule { arity: 1..=1, body, ..self }
    }

    /// The same op, with `before` applied to its first operand and `after` to each result.
    pub fn around(
        self,
        before: for<'a> fn(Val<'a>) -> Result<Val<'a>>,
        after: for<'a> fn(Val<'a>) -> Result<Val<'a>>,
    ) -> Rule {
        let inner = self.body.clone();
        let body: Arc<Body> = Arc::new(move |args: &Args| {
            let first = args.get(0).map(before).transpose()?;
            let values = [first].into_iter().chain(args.values.iter().skip(1).copied()).collect();
            inner(&Args { trace: args.trace, values })?.into_iter().map(after).collect()
        });
        Rule { body, ..self }
    }

    /// Declares that the outputs have the dtype of this operand rather than of the first.
    pub fn like(self, operand: usize) -> Rule {
        Rule { like: operand, ..self }
    }

    /// The number of outputs.
    pub fn outputs(&self) -> usize {
        self.outputs.len()
    }

    /// An error unless these operands, given as present or not, are enough and not too many.
    pub(crate) fn check_arity(&self, present: &[bool]) -> Result<()> {
        let (least, most, given) = (*self.arity.start(), *self.arity.end(), present.len());
        ensure!(given <= most, "expected at most {most} inputs, but got {given}");
        let required = if most == Rule::ANY { least.max(given) } else { least };
        let missing = (0..required).find(|&index| present.get(index) != Some(&true));
        ensure!(missing.is_none(), "input {} is missing", missing.unwrap_or(0));
        Ok(())
    }

    /// The op as a step of another rule.
    pub fn apply<'a>(&self, trace: &'a Trace, operands: &[Val<'a>]) -> Result<Vec<Val<'a>>> {
        self.check_arity(&vec![true; operands.len()])?;
        (self.body)(&Args { trace, values: operands.iter().copied().map(Some).collect() })
    }

    /// Records the op's primitives in `trace`.
    pub fn lower(&self, trace: &Trace, inputs: &[Option<ValueId>]) -> Result<Vec<ValueId>> {
        self.check_arity(&inputs.iter().map(Option::is_some).collect::<Vec<_>>())?;
        let values = inputs.iter().map(|input| input.map(|id| trace.value(id))).collect();
        let outputs = (self.body)(&Args { trace, values });
        trace.take_failure()?;
        let outputs: Vec<ValueId> = outputs?.iter().map(|output| output.id()).collect();
        ensure!(
            outputs.len() == self.outputs(),
            "expected {} outputs, but got {}",
            self.outputs(),
            outputs.len()
        );
        Ok(outputs)
    }

    /// What is known of the outputs, given what is known of the inputs.
    pub fn infer(&self, inputs: &[Option<&Fact>]) -> Result<Vec<Fact>> {
        let trace = Trace::for_inference();
        let ids: Vec<_> = inputs.iter().map(|input| input.map(|fact| trace.given(fact.clone()))).collect();
        match self.lower(&trace, &ids) {
            Ok(outputs) => Ok(outputs.into_iter().map(|id| trace.value(id).fact()).collect()),
            Err(error) if error.kind() == ErrorKind::NotStatic => Ok(self.guess(inputs)),
            Err(error) => Err(error),
        }
    }

    /// The outputs' declared dtypes, and nothing of their shapes.
    pub fn guess(&self, inputs: &[Option<&Fact>]) -> Vec<Fact> {
        let like = inputs.get(self.like).copied().flatten().map_or(DType::F32, |fact| fact.dtype);
        self.outputs.iter().map(|dtype| Fact::new(dtype.unwrap_or(like), None)).collect()
    }
}
