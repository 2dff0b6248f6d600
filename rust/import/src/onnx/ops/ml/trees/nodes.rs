//! Trees laid out so that a step down needs no branch.
//!
//! Features become integer keys in the same order, and every test becomes `key > cut`. A feature has a column of
//! keys in which NaN is lowest, one in which it is highest, or both. Equality and membership take a search
//! among several cuts. A leaf leads to itself, so many walks can go on together until the last has ended.

use std::collections::HashMap;
use std::ops::{Add, Div, Neg, Sub};

use hilt_core::{Result, Scalar, ensure};

use super::described::{Branch, Link, Mode, Trees};

/// How many walks go on together. While one waits for memory, the others advance.
pub const LANES: usize = 8;

/// The floats that an ensemble computes in.
pub trait Real: Scalar + Add<Output = Self> + Div<Output = Self> + Neg<Output = Self> + Into<f64> {
    /// An unsigned integer of its size.
    type Key: Copy + Ord + Default + From<u32> + Into<u64> + Sub<Output = Self::Key> + Send + Sync;
    const HIGHEST: Self::Key;

    fn of(value: f64) -> Self;

    /// In the order of the numbers, and neither 0 nor the highest. Both zeros have the same.
    fn key(self) -> Self::Key;

    fn is_nan(self) -> bool;
}

macro_rules! reals {
    ($($real:ty: $key:ty, $signed:ty;)+) => {$(
        impl Real for $real {
            type Key = $key;
            const HIGHEST: $key = <$key>::MAX;

            fn of(value: f64) -> Self {
                value as $real
            }

            #[inline]
            fn key(self) -> $key {
                let (bits, sign) = ((self + 0.0).to_bits(), <$key>::BITS - 1);
                bits ^ ((bits as $signed >> sign) as $key | 1 << sign)
            }

            #[inline]
            fn is_nan(self) -> bool {
                self.is_nan()
            }
        }
    )+};
}

reals! {
    f32: u32, i32;
    f64: u64, i64;
}

/// A leaf reads column 0, whose keys are all 0. Its cut is its number.
#[derive(Clone, Copy, Default)]
struct Node<K> {
    cut: K,
    column: u32,
    /// The node for keys up to the cut. That for the others follows it.
    next: u32,
}

pub struct Nodes<T: Real> {
    /// The roots come first.
    nodes: Vec<Node<T::Key>>,
    /// From column 1 on: its feature, and the key of NaN.
    columns: Vec<(usize, T::Key)>,
    pub trees: usize,
    /// The most branches on any path.
    pub depth: usize,
    /// How many features a row must have.
    pub features: usize,
}

/// The most branches on any path, or an error if one has no end.
fn depth(branches: &[Branch]) -> Result<usize> {
    let children = |branch: usize| {
        branches[branch]
            .next
            .into_iter()
            .filter_map(|link| if let Link::Branch(at) = link { Some(at) } else { None })
    };
    let mut parents = vec![0usize; branches.len()];
    (0..branches.len()).flat_map(children).for_each(|child| parents[child] += 1);
    let (mut level, mut depth) = (Vec::from_iter((0..branches.len()).filter(|&at| parents[at] == 0)), 0);
    while !level.is_empty() {
        let is_ready = |&child: &usize| {
            parents[child] -= 1;
            parents[child] == 0
        };
        (level, depth) = (level.into_iter().flat_map(children).filter(is_ready).collect(), depth + 1);
    }
    ensure!(parents.iter().all(|&left| left == 0), "a tree has a cycle");
    Ok(depth)
}

/// A test as ranges of keys: `cuts` in increasing order, and the outcome up to each and after the last.
struct Ranges<K> {
    cuts: Vec<K>,
    outcomes: Vec<bool>,
    nan: K,
}

fn ranges<T: Real>(branch: &Branch, values: &[f64]) -> Ranges<T::Key> {
    let values = values[branch.values.clone()].iter().filter(|value| !value.is_nan());
    let mut keys = Vec::from_iter(values.map(|&value| T::of(value).key()));
    keys.sort_unstable();
    keys.dedup();
    let (lowest, before) = (T::Key::default(), |key: T::Key| key - 1.into());
    let mut cuts = match branch.mode {
        Mode::AtMost | Mode::Above => keys,
        Mode::Below | Mode::AtLeast => keys.into_iter().map(before).collect(),
        _ => keys.into_iter().flat_map(|key| [before(key), key]).collect(),
    };
    // Only inequality holds against a value that is NaN.
    let first = branch.mode == Mode::Unequal
        || (matches!(branch.mode, Mode::AtMost | Mode::Below) && !cuts.is_empty());
    let mut outcomes = Vec::from_iter((0..=cuts.len()).map(|range| first ^ (range % 2 == 1)));
    let of_nan = branch.nan_is_true || branch.mode == Mode::Unequal;
    if cuts.is_empty() || (first != of_nan && outcomes[cuts.len()] != of_nan) {
        cuts.insert(0, lowest);
        outcomes.insert(0, of_nan);
    }
    Ranges { nan: if outcomes[0] == of_nan { lowest } else { T::HIGHEST }, cuts, outcomes }
}

impl<T: Real> Nodes<T> {
    pub fn new(trees: &Trees) -> Result<Self> {
        ensure!(!trees.roots.is_empty(), "there are no trees");
        // A branch takes two nodes for each cut, and has at most two cuts for each value and one more.
        let most = trees.roots.len() + LANES + 4 * trees.values.len() + 2 * trees.branches.len();
        ensure!(most.max(trees.leaves) <= u32::MAX as usize, "the trees have too many nodes");
        let padded = trees.roots.len().next_multiple_of(LANES);
        let mut laid = Nodes {
            nodes: vec![Node::default(); padded],
            columns: Vec::new(),
            trees: trees.roots.len(),
            depth: depth(&trees.branches)?,
            features: trees.branches.iter().map(|branch| branch.feature + 1).max().unwrap_or(0),
        };
        let root = |slot: usize| (slot, trees.roots.get(slot).copied().unwrap_or(Link::Leaf(0)));
        let mut pending = Vec::from_iter((0..padded).rev().map(root));
        let (mut columns, mut known) = (HashMap::new(), vec![None; trees.branches.len()]);
        while let Some((slot, link)) = pending.pop() {
            laid.nodes[slot] = match link {
                Link::Leaf(leaf) => Node { cut: (leaf as u32).into(), column: 0, next: slot as u32 },
                Link::Branch(at) => *known[at].get_or_insert_with(|| {
                    let branch = &trees.branches[at];
                    let Ranges { cuts, outcomes, nan } = ranges::<T>(branch, &trees.values);
                    let column = *columns.entry((branch.feature, nan.into())).or_insert_with(|| {
                        laid.columns.push((branch.feature, nan));
                        laid.columns.len() as u32
                    });
                    let links =
                        Vec::from_iter(outcomes.into_iter().map(|held| branch.next[usize::from(held)]));
                    laid.search(column, &cuts, &links, &mut pending)
                }),
            };
        }
        laid.nodes.shrink_to_fit();
        Ok(laid)
    }

    /// The first node of a binary search among `cuts`. The slots for the `links` around them are left `pending`.
    fn search(
        &mut self,
        column: u32,
        cuts: &[T::Key],
        links: &[Link],
        pending: &mut Vec<(usize, Link)>,
    ) -> Node<T::Key> {
        let (middle, next) = (cuts.len() / 2, self.nodes.len());
        self.nodes.extend([Node::default(); 2]);
        let (low, high) = links.split_at(middle + 1);
        for (slot, cuts, links) in [(next + 1, &cuts[middle + 1..], high), (next, &cuts[..middle], low)] {
            match cuts.is_empty() {
                true => pending.push((slot, links[0])),
                false => self.nodes[slot] = self.search(column, cuts, links, pending),
            }
        }
        Node { cut: cuts[middle], column, next: next as u32 }
    }

    /// How many keys a row has.
    pub fn width(&self) -> usize {
        self.columns.len() + 1
    }

    /// The keys of a row.
    #[inline]
    pub fn keys(&self, row: &[T]) -> impl Iterator<Item = T::Key> {
        let key =
            |&(feature, nan): &(usize, T::Key)| if row[feature].is_nan() { nan } else { row[feature].key() };
        [T::Key::default()].into_iter().chain(self.columns.iter().map(key))
    }

    /// The leaf that each lane reaches from its node, given the `key` of a lane and a column.
    #[inline(always)]
    fn descend(&self, mut at: [usize; LANES], key: impl Fn(usize, usize) -> T::Key) -> [usize; LANES] {
        let nodes = &self.nodes[..];
        loop {
            let mut columns = 0;
            for (lane, at) in at.iter_mut().enumerate() {
                let node = &nodes[*at];
                columns |= node.column;
                *at = node.next as usize + usize::from(key(lane, node.column as usize) > node.cut);
            }
            if columns == 0 {
                return at.map(|at| nodes[at].cut.into() as usize);
            }
        }
    }

    /// The leaves of one row in the trees from `first` on, which is a multiple of the lanes.
    #[inline(never)]
    pub fn across_trees(&self, first: usize, keys: &[T::Key]) -> [usize; LANES] {
        self.descend(std::array::from_fn(|lane| first + lane), |_, column| keys[column])
    }

    /// The leaves of several rows in one tree.
    #[inline(never)]
    pub fn across_rows(&self, tree: usize, keys: &[[T::Key; LANES]]) -> [usize; LANES] {
        self.descend([tree; LANES], |lane, column| keys[column][lane])
    }
}
