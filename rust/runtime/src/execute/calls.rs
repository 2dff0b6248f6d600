//! Running calls: branches, loops, and nodes that are planned late.

use std::any::Any;
use std::borrow::Cow;
use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;

use hilt_core::{DType, Element, Error, Fact, LaunchError, Object, Result, Tensor, Tensors, error};
use hilt_graph::Graph;
use hilt_graph::trace::ValueId;

use super::dequeued::Origin;
use super::frame::{Frame, Outcome};
use super::{Executor, Journal, Journaling};
use crate::plan::{Call, Callee, PlanCache};

/// What each iteration of a loop was given, and what its stateful nodes gave. Tensors are shared, not copied.
struct History(Vec<(Tensors, Journal)>);

impl Object for History {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&[])
    }
}

impl History {
    fn into_scalar(self) -> Result<Tensor> {
        Tensor::from_objects(DType::Resource, &[], vec![Arc::new(self) as Element])
    }

    fn of(scalar: Option<Tensor>) -> Result<Arc<History>> {
        let element = scalar.as_ref().and_then(|scalar| scalar.objects().next().cloned());
        let history = element.and_then(|element| (element as Arc<dyn Any + Send + Sync>).downcast().ok());
        history.ok_or_else(|| error!(InvalidArgument, "expected the history of a loop"))
    }
}

/// Gives the next values of what a loop carries to the first of its `feeds`.
fn carry(body: &PlanCache, feeds: &mut Tensors, next: Tensors) -> Result<()> {
    for (index, (next, input)) in next.into_iter().zip(&body.request.feeds).enumerate() {
        input.fact.check(&next).map_err(|error| error.about(format_args!("loop variable {index}")))?;
        feeds[index] = next;
    }
    Ok(())
}

impl<'a> Executor<'a> {
    /// The value of `predicate`, whose dequeued elements join the `cause` of what runs next.
    fn holds(&self, predicate: &Tensor, cause: &mut Option<Arc<Origin>>) -> Result<bool> {
        if !self.dequeued.is_empty() {
            *cause = Origin::join(self.dequeued.origin(predicate).into_iter().chain(cause.take()));
        }
        Graph::check_predicate(&Fact::shaped(predicate.dtype(), predicate.shape()))?;
        Ok(self.context.devices().to_host(predicate, self.cancel)?.as_bytes().is_some_and(|byte| byte != [0]))
    }

    async fn nested(
        &self,
        plans: &PlanCache,
        feeds: &[Tensor],
        journal: Journaling<'_>,
        cause: &Option<Arc<Origin>>,
    ) -> Result<Tensors> {
        let mut frame = Frame::new(self, plans, feeds, None, journal, cause.clone())?;
        if let Some(seat) = self.seat.filter(|_| self.is_too_early(&frame)) {
            poll_fn(|_| seat.wait_for_turn()).await;
            frame = Frame::new(self, plans, feeds, None, journal, cause.clone())?;
        }
        poll_fn(|context| frame.poll(context)).await
    }

    /// Runs the call that is entry `id`. An error from within a body already names its node.
    pub(super) async fn call(
        &'a self,
        call: Arc<Call>,
        id: ValueId,
        mut inputs: Tensors,
        wants_all: bool,
        journal: Journaling<'a>,
        mut cause: Option<Arc<Origin>>,
    ) -> Outcome {
        let blame = |error: Error| LaunchError { tag: Some(id), error };
        let results = match &call.callee {
            Callee::Node(body) => self.nested(body, &inputs, journal, &cause).await?,
            Callee::Choice(branches) => {
                let branch = &branches[usize::from(self.holds(&inputs[0], &mut cause).map_err(blame)?)];
                self.nested(branch, &inputs[1..], journal, &cause).await?
            }
            Callee::Loop { condition, body, recorded, is_stateful } => {
                let (carried, mut history) = (body.request.fetches.len(), History(Vec::new()));
                let first = inputs[..carried].into();
                self.loops.set(self.loops.get() + 1);
                carry(body, &mut inputs, first).map_err(blame)?;
                if let Some(condition) = condition {
                    let records = wants_all || (*is_stateful && matches!(journal, Journaling::Write(_)));
                    while self
                        .holds(
                            &self.nested(condition, &inputs, Journaling::Off, &cause).await?[0],
                            &mut cause,
                        )
                        .map_err(blame)?
                    {
                        self.cancel.check()?;
                        let written = RefCell::default();
                        let next = match records {
                            true => {
                                self.nested(recorded, &inputs, Journaling::Write(&written), &cause).await?
                            }
                            false => self.nested(body, &inputs, Journaling::Off, &cause).await?,
                        };
                        history.0.extend(records.then(|| (inputs[..carried].into(), written.take())));
                        carry(body, &mut inputs, next).map_err(blame)?;
                    }
                } else {
                    let forward = History::of(inputs.pop()).map_err(blame)?;
                    let operands = inputs.len();
                    for (given, written) in forward.0.iter().rev() {
                        self.cancel.check()?;
                        inputs.truncate(operands);
                        inputs.extend(given.iter().cloned());
                        let next = self.nested(body, &inputs, Journaling::Read(written), &cause).await?;
                        carry(body, &mut inputs, next).map_err(blame)?;
                    }
                }
                self.loops.set(self.loops.get() - 1);
                inputs.truncate(carried);
                inputs.push(history.into_scalar()?);
                inputs
            }
        };
        let as_assumed = |(result, fact): (&Tensor, &Fact)| {
            fact.check(result)
                .map_err(|_| error!(InvalidArgument, "a result is {result:?}, but the graph says {fact}"))
        };
        results.iter().zip(&call.results).try_for_each(as_assumed).map_err(blame)?;
        Ok(results)
    }
}
