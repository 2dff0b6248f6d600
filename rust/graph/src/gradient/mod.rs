//! The gradient of any rule, as another rule.

mod table;

use hilt_core::{DType, ErrorKind, Fact, Result, ensure};

use crate::{Args, Rule, Trace, Val};

impl Rule {
    /// The rule that takes this one's operands and then the gradients of its outputs `given`, and gives those
    /// of the `wanted` operands that they reach. Also returns which those are.
    ///
    /// `operands` has `None` for each that is left out. The new rule, and the numbers in `wanted`, skip them.
    pub fn gradient(
        &self,
        operands: &[Option<DType>],
        wanted: &[usize],
        given: &[usize],
    ) -> Result<(Rule, Vec<usize>)> {
        let present: Vec<bool> = operands.iter().map(Option::is_some).collect();
        let dtypes: Vec<DType> = operands.iter().flatten().copied().collect();
        self.check_arity(&present)?;
        ensure!(
            given.iter().all(|&index| index < self.outputs()),
            "the op has only {} outputs",
            self.outputs()
        );
        let mut pass =
            Backward { forward: self.clone(), present, wanted: wanted.to_vec(), given: given.to_vec() };
        pass.wanted.retain(|&index| dtypes.get(index).is_some_and(|dtype| dtype.is_float()));

        // Ops without a gradient, such as `floor`, show it without knowing any rank.
        let trace = Trace::for_inference();
        let unknown: Vec<Val> =
            dtypes.iter().map(|&dtype| trace.value(trace.given(Fact::new(dtype, None)))).collect();
        match pass.run(&trace, &unknown, None).and_then(|found| trace.take_failure().and(Ok(found))) {
            Ok(found) => {
                pass.wanted =
                    pass.wanted.iter().zip(found).filter_map(|(&index, dx)| dx.and(Some(index))).collect()
            }
            Err(error) if error.kind() == ErrorKind::NotStatic => {}
            Err(error) => return Err(error),
        }

        let (reached, arity) = (pass.wanted.clone(), dtypes.len() + given.len());
        let mut rule = Rule::many(arity..=arity, reached.len(), move |args| {
            let all = args.all();
            let (x, dy) = all.split_at(arity - pass.given.len());
            let zeros = |index: usize| args.trace.zero(x[index].dtype()).broadcast(x[index].shape());
            let found = pass.run(args.trace, x, Some(dy))?;
            Ok(found
                .into_iter()
                .zip(&pass.wanted)
                .map(|(dx, &index)| dx.unwrap_or_else(|| zeros(index)))
                .collect())
        });
        rule.outputs = reached.iter().map(|&index| Some(dtypes[index])).collect();
        Ok((rule, reached))
    }
}

struct Backward {
    forward: Rule,
    present: Vec<bool>,
    wanted: Vec<usize>,
    given: Vec<usize>,
}

impl Backward {
    /// Without `dy`, the outputs stand in for their own gradients.
    fn run<'a>(
        &self,
        trace: &'a Trace,
        x: &[Val<'a>],
        dy: Option<&[Val<'a>]>,
    ) -> Result<Vec<Option<Val<'a>>>> {
        let mut x = x.to_vec();
        self.wanted.iter().for_each(|&index| x[index] = x[index].watched());
        let mut rest = x.iter().copied();
        let values = self.present.iter().map(|&present| if present { rest.next() } else { None }).collect();
        let y = (self.forward.body)(&Args { trace, values })?;
        trace.take_failure()?;
        let seed = |(at, &index): (usize, &usize)| (y[index], dy.map_or(y[index].detached(), |dy| dy[at]));
        let watched: Vec<Val> = self.wanted.iter().map(|&index| x[index]).collect();
        trace.backward(&watched, self.given.iter().enumerate().map(seed), table::primitive)
    }
}
