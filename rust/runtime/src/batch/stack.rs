//! Sorting the runs that have met at some kernels into stacks.

use std::sync::OnceLock;

use hilt_core::{Cancel, ErrorKind, Result, Tensor, Tensors};

use super::regions::{Allowance, Stack};
use crate::Context;
use crate::plan::Kernels;

/// Up to so many weights stay in cache, so each thread can afford to read them all for runs of its own.
const CACHED_WEIGHTS: usize = 1 << 20;
/// The fewest runs that are worth a thread then.
const LEAST_RUNS: usize = 4;

/// The outputs of `kernels` for each of `runs`. A run that gets none must compute its own: it gains nothing by company,
/// its values are too large, or it was in a stack that failed, and only alone does it get the error that is its own.
pub(super) fn compute(
    context: &Context,
    kernels: &Kernels,
    runs: &[&[Tensor]],
    allowance: Allowance,
    cancel: &Cancel,
) -> Result<Vec<Option<Tensors>>> {
    let mut outputs = vec![None; runs.len()];
    let (segment, mut order) = (&kernels.segment, Vec::from_iter(0..runs.len()));
    let (backend, batching) = (context.devices().backend(segment.device)?, kernels.batching());
    let sizes = |run: &usize| batching.products.sizes(runs[*run]);
    order.sort_by(|a, b| sizes(a).cmp(sizes(b)));
    for alike in order.chunk_by(|a, b| sizes(a).eq(sizes(b))).filter(|alike| alike.len() > 1) {
        let most = batching.products.most_runs(runs[alike[0]], backend.target());
        if most < 2 {
            continue;
        }
        let inputs: Vec<&[Tensor]> = alike.iter().map(|&run| runs[run]).collect();
        let (batched, threads) = (batching.for_runs(segment, &inputs), backend.threads());
        let fewest = alike.len().div_ceil(most);
        let shared_out = fewest.next_multiple_of(threads).min(alike.len() / LEAST_RUNS).max(fewest);
        let is_shared_out =
            batching.products.weights <= CACHED_WEIGHTS && threads > 1 && 2 * shared_out > threads;
        let count = if is_shared_out { shared_out } else { fewest };
        let range = |part: usize| part * alike.len() / count..(part + 1) * alike.len() / count;
        let stacks = Vec::from_iter((0..count).map(|_| OnceLock::new()));
        let task = |part: usize, cancel: &Cancel| {
            let range = range(part);
            if range.len() < 2 {
                return Ok(());
            }
            let stack = Stack {
                context,
                backend,
                device: segment.device,
                batched: &batched,
                runs: range.len(),
                allowance,
            };
            match stack.run(&inputs[range], cancel) {
                Ok(computed) => _ = stacks[part].set(computed),
                Err(error) if error.is_stop() || error.kind() == ErrorKind::Internal => return Err(error),
                Err(_) => {}
            }
            Ok(())
        };
        match is_shared_out {
            true => backend.side_by_side(count, cancel, &task)?,
            false => (0..count).try_for_each(|part| task(part, cancel))?,
        }
        // On this thread, as it is the one that goes on with them.
        for (part, stack) in stacks.into_iter().enumerate() {
            let Some(stack) = stack.into_inner() else { continue };
            for (position, &run) in alike[range(part)].iter().enumerate() {
                outputs[run] = Some(stack.of(position, &context.devices().cpu)?);
            }
        }
    }
    Ok(outputs)
}
