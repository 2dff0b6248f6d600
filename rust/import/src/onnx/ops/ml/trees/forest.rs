//! Gathering the votes of an ensemble. Each row's are combined in the order of the trees, so its result does
//! not depend on the other rows or on the threads.

use std::sync::Mutex;

use hilt_core::{Backend, Cancel, Result, lock};

use super::described::{Trees, Vote};
use super::nodes::{LANES, Nodes, Real};

/// The rows that go through a tree while it is in the first-level cache.
const BLOCK: usize = 128;
/// With fewer steps than this, waking a thread takes longer than it saves.
const SHARED_STEPS: usize = 1 << 15;

/// How the votes for a target are combined.
#[derive(Clone, Copy, PartialEq)]
pub enum Aggregate {
    Average,
    Sum,
    Min,
    Max,
}

impl Aggregate {
    /// In the order of their numbers.
    pub const NAMED: [(&str, Aggregate); 4] = [
        ("AVERAGE", Aggregate::Average),
        ("SUM", Aggregate::Sum),
        ("MIN", Aggregate::Min),
        ("MAX", Aggregate::Max),
    ];

    /// Stands for no vote. It changes nothing that it is combined with, and no votes combine to give it.
    fn blank(self) -> f64 {
        if matches!(self, Aggregate::Min | Aggregate::Max) { f64::NAN } else { -0.0 }
    }
}

enum Leaves<T> {
    /// For each leaf, a weight for each of this many targets.
    Dense(usize, Vec<T>),
    /// Where each leaf's votes start, and each vote's target and weight.
    Sparse(Vec<usize>, Vec<(usize, T)>),
}

impl<T: Real> Leaves<T> {
    fn new(count: usize, mut votes: Vec<Vote>, targets: usize, aggregate: Aggregate) -> Leaves<T> {
        votes.sort_by_key(|vote| (vote.leaf, vote.target));
        if targets == 1 {
            // As in onnxruntime, a leaf then has only its first.
            votes.dedup_by_key(|vote| vote.leaf);
        }
        let weight = |vote: &Vote| T::of(vote.weight) + T::of(0.0);
        let width = votes.iter().map(|vote| vote.target + 1).max().unwrap_or(1);
        let repeats =
            votes.windows(2).any(|pair| (pair[0].leaf, pair[0].target) == (pair[1].leaf, pair[1].target));
        if repeats || count.saturating_mul(width) > 2 * votes.len().max(count) {
            let starts = (0..=count).map(|leaf| votes.partition_point(|vote| vote.leaf < leaf));
            return Leaves::Sparse(
                starts.collect(),
                votes.iter().map(|vote| (vote.target, weight(vote))).collect(),
            );
        }
        let mut weights = vec![T::of(aggregate.blank()); count * width];
        votes.iter().for_each(|vote| weights[vote.leaf * width + vote.target] = weight(vote));
        Leaves::Dense(width, weights)
    }
}

pub struct Forest<T: Real> {
    pub nodes: Nodes<T>,
    leaves: Leaves<T>,
    pub targets: usize,
    aggregate: Aggregate,
}

impl<T: Real> Forest<T> {
    pub fn new(trees: Trees, targets: usize, aggregate: Aggregate) -> Result<Self> {
        let nodes = Nodes::new(&trees)?;
        Ok(Forest {
            nodes,
            leaves: Leaves::new(trees.leaves, trees.votes, targets, aggregate),
            targets,
            aggregate,
        })
    }

    /// The score that [`Forest::score`] has found, unless its target got no vote.
    #[inline]
    pub fn voted(&self, score: T) -> Option<T> {
        let (wide, trees): (f64, _) = (score.into(), self.nodes.trees as f64);
        match self.aggregate {
            Aggregate::Min | Aggregate::Max => (!wide.is_nan()).then_some(score),
            _ if wide == 0.0 && wide.is_sign_negative() => None,
            Aggregate::Sum => Some(score),
            Aggregate::Average => Some(score / T::of(trees)),
        }
    }

    /// Fills a row of `scores` for each row of `x`, which has enough features.
    pub fn score(&self, x: &[T], scores: &mut [T], threads: &dyn Backend, cancel: &Cancel) -> Result<()> {
        let rows = scores.len() / self.targets;
        let (features, steps) =
            (x.len() / rows.max(1), self.nodes.trees.saturating_mul(self.nodes.depth + 1));
        let tasks = if rows.saturating_mul(steps) < SHARED_STEPS { 1 } else { threads.threads() };
        // Whole lanes where there are enough rows, and few enough for a check between two trees to come soon.
        let most = (Cancel::CHECK_EVERY / (self.nodes.depth + 1)).clamp(LANES, BLOCK);
        let block = rows.div_ceil(tasks).clamp(1, most);
        let block = if block < LANES { block } else { block.next_multiple_of(LANES) };
        if rows <= block {
            return self.block(x, features, scores, cancel);
        }
        let parts = Vec::from_iter(scores.chunks_mut(block * self.targets).map(Mutex::new));
        let task = |index: usize, cancel: &Cancel| {
            self.block(&x[index * block * features..], features, &mut lock(&parts[index]), cancel)
        };
        match tasks {
            1 => (0..parts.len()).try_for_each(|index| task(index, cancel)),
            _ => threads.side_by_side(parts.len(), cancel, &task),
        }
    }

    /// Chooses the loops, so that nothing is decided for each vote.
    fn block(&self, x: &[T], features: usize, scores: &mut [T], cancel: &Cancel) -> Result<()> {
        scores.fill(T::of(self.aggregate.blank()));
        let mut block = Block { nodes: &self.nodes, x, features, scores, targets: self.targets, cancel };
        match (self.aggregate, &self.leaves) {
            (Aggregate::Min, leaves) => block.combine(leaves, |a, b| if b < a || a.is_nan() { b } else { a }),
            (Aggregate::Max, leaves) => block.combine(leaves, |a, b| if b > a || a.is_nan() { b } else { a }),
            (_, Leaves::Dense(1, weights)) => block.add::<1>(weights),
            (_, Leaves::Dense(2, weights)) => block.add::<2>(weights),
            (_, Leaves::Dense(3, weights)) => block.add::<3>(weights),
            (_, Leaves::Dense(4, weights)) => block.add::<4>(weights),
            (_, leaves) => block.combine(leaves, |a, b| a + b),
        }
    }
}

/// The rows of one task.
struct Block<'a, T: Real> {
    nodes: &'a Nodes<T>,
    x: &'a [T],
    features: usize,
    scores: &'a mut [T],
    targets: usize,
    cancel: &'a Cancel<'a>,
}

impl<T: Real> Block<'_, T> {
    fn add<const WIDTH: usize>(&mut self, weights: &[T]) -> Result<()> {
        let weights = weights.as_chunks::<WIDTH>().0;
        self.walk(|scores, leaf| scores[..WIDTH].iter_mut().zip(weights[leaf]).for_each(|(a, b)| *a = *a + b))
    }

    fn combine(&mut self, leaves: &Leaves<T>, combine: impl Fn(T, T) -> T) -> Result<()> {
        match leaves {
            Leaves::Dense(width, weights) => self.walk(|scores, leaf| {
                scores
                    .iter_mut()
                    .zip(&weights[leaf * width..][..*width])
                    .for_each(|(a, &b)| *a = combine(*a, b));
            }),
            Leaves::Sparse(starts, votes) => self.walk(|scores, leaf| {
                for &(target, weight) in &votes[starts[leaf]..starts[leaf + 1]] {
                    scores[target] = combine(scores[target], weight);
                }
            }),
        }
    }

    /// Gives `vote` a row's scores and each leaf that it reaches. Rows go through each tree together, and any
    /// that do not fill the lanes go through several trees at once.
    fn walk(&mut self, vote: impl Fn(&mut [T], usize)) -> Result<()> {
        let Block { nodes, x, features, targets, cancel, .. } = *self;
        let (width, rows) = (nodes.width(), self.scores.len() / targets);
        let (together, keys_of) =
            (rows - rows % LANES, |row: usize| nodes.keys(&x[row * features..][..features]));
        let (grouped, alone) = self.scores.split_at_mut(together * targets);
        let mut spent = 0;
        let mut spend = |walks: usize| {
            spent += walks * (nodes.depth + targets);
            if spent < Cancel::CHECK_EVERY {
                return Ok(());
            }
            spent = 0;
            cancel.check()
        };

        let mut keys = vec![[T::Key::default(); LANES]; together / LANES * width];
        for row in 0..together {
            let columns = keys[row / LANES * width..].iter_mut().zip(keys_of(row));
            columns.for_each(|(column, key)| column[row % LANES] = key);
        }
        for tree in 0..if together > 0 { nodes.trees } else { 0 } {
            for (keys, scores) in keys.chunks_exact(width).zip(grouped.chunks_exact_mut(LANES * targets)) {
                let leaves = nodes.across_rows(tree, keys).into_iter().enumerate();
                leaves.for_each(|(lane, leaf)| vote(&mut scores[lane * targets..], leaf));
            }
            spend(together)?;
        }

        for (row, scores) in (together..).zip(alone.chunks_exact_mut(targets)) {
            let keys = Vec::from_iter(keys_of(row));
            for first in (0..nodes.trees).step_by(LANES) {
                let leaves = nodes.across_trees(first, &keys);
                leaves.into_iter().take(nodes.trees - first).for_each(|leaf| vote(scores, leaf));
                spend(LANES)?;
            }
        }
        Ok(())
    }
}
