//! The plans of one request: one for each set of ranks and guards that it has met.

use std::borrow::Cow;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hilt_core::{Cancel, Fact, Layout, Recent, Result, Shape, Tensor, process};

use super::{Assume, Input, Plan, Region, Request, assemble, lower};
use crate::{Context, lock};

const CAPACITY: usize = 16;
/// After this many plans that rest on guards, the values evidently vary, and the next decides at run time.
const MAX_GUARDED_PLANS: usize = 8;

pub(crate) struct PlanCache {
    pub request: Request,
    plans: Mutex<Recent<Arc<Plan>, CAPACITY>>,
    guarded_plans: AtomicUsize,
    /// A plan that only holds packed weights for the first real one.
    spare: Mutex<Option<Box<Plan>>>,
    /// Held while planning, so that threads that start together do not each pack the weights.
    /// It holds the process's generation plus one, so a forked child does not wait for its parent's thread.
    planning: AtomicU64,
}

struct Planning<'a>(&'a AtomicU64);

impl Drop for Planning<'_> {
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl PlanCache {
    pub fn new(request: Request) -> PlanCache {
        PlanCache {
            request,
            plans: Mutex::default(),
            guarded_plans: 0.into(),
            spare: Mutex::default(),
            planning: 0.into(),
        }
    }

    #[inline]
    pub fn cached(&self, feeds: &[Tensor]) -> Option<Arc<Plan>> {
        lock(&self.plans).find(|plan| plan.suits(feeds)).cloned()
    }

    /// As [`PlanCache::cached`], once the feeds that plans rest on have been read from their GPUs.
    fn find(
        &self,
        context: &Context,
        feeds: &mut Cow<[Tensor]>,
        cancel: &Cancel,
    ) -> Result<Option<Arc<Plan>>> {
        if context.has_gpu() {
            let deciding: Vec<usize> = lock(&self.plans)
                .entries()
                .iter()
                .flat_map(|plan| plan.guards_hold.by_value.clone())
                .collect();
            for index in deciding {
                if feeds[index].may_decide() && !feeds[index].is_readable() {
                    feeds.to_mut()[index] = context.devices().to_host(&feeds[index], cancel)?;
                }
            }
        }
        Ok(self.cached(feeds))
    }

    pub fn plan(&self, context: &Context, feeds: &[Tensor], cancel: &Cancel) -> Result<Arc<Plan>> {
        let mut feeds = Cow::Borrowed(feeds);
        let _planning = loop {
            if let Some(plan) = self.find(context, &mut feeds, cancel)? {
                return Ok(plan);
            }
            let ours = process::generation() + 1;
            if self.planning.swap(ours, Acquire) != ours {
                break Planning(&self.planning);
            }
            cancel.check()?;
            std::thread::sleep(Duration::from_micros(200));
        };
        if let Some(plan) = self.find(context, &mut feeds, cancel)? {
            return Ok(plan);
        }
        let guess = matches!(self.request.region, Region::Node(_))
            || self.guarded_plans.load(Relaxed) < MAX_GUARDED_PLANS;
        let plan = Arc::new(self.build(
            context,
            &feeds,
            if guess { Assume::Feeds } else { Assume::Nothing },
            cancel,
        )?);
        self.guarded_plans
            .fetch_add(usize::from(plan.outline.has_guards() || plan.outline.symbols.has_guards()), Relaxed);
        context.state.plans_built.fetch_add(1, Relaxed);
        lock(&self.spare).take();
        let mut plans = lock(&self.plans);
        plans.retain(|plan| plan.is_current());
        plans.insert(plan.clone());
        Ok(plan)
    }

    /// Plans for the likeliest feeds, if their ranks are declared. Guards keep the plan from any other run.
    pub fn plan_ahead(&self, context: &Context, cancel: &Cancel) -> Result<()> {
        let likely = |input: &Input| {
            let shape: Shape = input
                .fact
                .dims
                .as_ref()?
                .iter()
                .map(|dim| dim.get().map_or(1, |size| size as usize))
                .collect();
            stand_in(&Fact::shaped(input.fact.dtype, &shape))
        };
        let Some(feeds) = self.request.feeds.iter().map(likely).collect::<Option<Vec<_>>>() else {
            return Ok(());
        };
        // An error may be the stand-ins' own. If not, the first run meets it too.
        let Ok(plan) = self.build(context, &feeds, Assume::StandIns, cancel) else { return cancel.check() };
        // Real feeds may give what these did not, and no guard would then ask for the better plan.
        if plan.outline.has_missed {
            *lock(&self.spare) = Some(Box::new(plan));
        } else {
            context.state.plans_built.fetch_add(1, Relaxed);
            lock(&self.plans).insert(Arc::new(plan));
        }
        Ok(())
    }

    /// For each result of the latest plan, the name of each axis that is as long as a named axis of a feed. A plan
    /// that rests on guesses says nothing of other runs, and gives none.
    pub fn axis_names(&self) -> Vec<Vec<Option<String>>> {
        let names = |plan: &Plan| plan.results.iter().map(|result| plan.axis_names(result)).collect();
        lock(&self.plans)
            .entries()
            .first()
            .filter(|plan| !plan.outline.has_guards())
            .map_or_else(Vec::new, |plan| names(plan))
    }

    /// A plan that is not kept.
    pub fn build(
        &self,
        context: &Context,
        feeds: &[Tensor],
        assume: Assume,
        cancel: &Cancel,
    ) -> Result<Plan> {
        let lowered = lower::lower(context, &self.request, feeds, assume, cancel)?;
        assemble::assemble(context, &self.request.graph, lowered, feeds, cancel)
    }

    pub fn clear(&self) {
        lock(&self.plans).retain(|_| false);
        lock(&self.spare).take();
    }
}

/// A tensor with the dtype and the shape of `fact`, and its value if that is known. It takes no memory.
pub(crate) fn stand_in(fact: &Fact) -> Option<Tensor> {
    let element = || match fact.dtype.is_object() {
        true => Tensor::from_objects(fact.dtype, &[], vec![Arc::new(Vec::<u8>::new())]),
        false => Tensor::build(fact.dtype, &[], |_| Ok(())),
    };
    fact.value.clone().or_else(|| Some(element().ok()?.view(Layout::dense(&[]).broadcast(&fact.shape()?))))
}
