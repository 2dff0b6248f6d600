//! An ensemble as its attributes describe it, in either of their two forms.

use std::collections::HashMap;

use hilt_core::{DType, Result, Tensor, ensure, error};

use super::super::Site;

/// How a branch compares a feature with its values.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    AtMost,
    Below,
    AtLeast,
    Above,
    Equal,
    Unequal,
    Member,
}

/// In the order of their numbers.
const MODES: [(&str, Mode); 7] = [
    ("BRANCH_LEQ", Mode::AtMost),
    ("BRANCH_LT", Mode::Below),
    ("BRANCH_GTE", Mode::AtLeast),
    ("BRANCH_GT", Mode::Above),
    ("BRANCH_EQ", Mode::Equal),
    ("BRANCH_NEQ", Mode::Unequal),
    ("BRANCH_MEMBER", Mode::Member),
];

/// A node, by its position among those of its kind.
#[derive(Clone, Copy)]
pub enum Link {
    Branch(usize),
    Leaf(usize),
}

pub struct Branch {
    pub feature: usize,
    pub mode: Mode,
    /// Where its one value, or its set, is in [`Trees::values`].
    pub values: std::ops::Range<usize>,
    pub nan_is_true: bool,
    /// Where it leads if its test is false, and if it is true.
    pub next: [Link; 2],
}

/// What a leaf adds to a target's score.
pub struct Vote {
    pub leaf: usize,
    pub target: usize,
    pub weight: f64,
}

/// Every link and position is in range, but there may be cycles. Trees may share nodes.
pub struct Trees {
    pub roots: Vec<Link>,
    pub branches: Vec<Branch>,
    pub values: Vec<f64>,
    pub leaves: usize,
    pub votes: Vec<Vote>,
}

/// The attributes of one ensemble.
pub struct Reader<'a> {
    pub site: &'a mut Site,
    /// Whether any of those that have been read holds `float64`s.
    pub has_doubles: bool,
}

impl Reader<'_> {
    fn tensor(&mut self, name: &str) -> Result<Vec<f64>> {
        let Some(tensor) = self.site.attrs.optional::<Tensor>(name)? else { return Ok(Vec::new()) };
        ensure!(tensor.dtype().is_float(), InvalidType, "{name} must be floats, not {tensor:?}");
        self.has_doubles |= tensor.dtype() == DType::F64;
        let widen = hilt_core::Prim::elementwise(hilt_core::prim::Elementwise::Cast(DType::F64));
        hilt_cpu::Cpu::plain().evaluate(&widen, &[tensor], &Default::default())?.to_vec()
    }

    /// The attribute `name`, as a list or as a tensor.
    pub fn reals(&mut self, name: &str) -> Result<Vec<f64>> {
        let list: Vec<f64> = self.site.attrs.or(name, Vec::new())?;
        let tensor = self.tensor(&format!("{name}_as_tensor"))?;
        ensure!(list.is_empty() || tensor.is_empty(), "{name} is given both as a list and as a tensor");
        Ok(if list.is_empty() { tensor } else { list })
    }

    fn ints(&mut self, name: &str, count: usize) -> Result<Vec<i64>> {
        counted(self.site.attrs.or(name, Vec::new())?, name, count)
    }

    fn positions(&mut self, name: &str, count: usize, limit: usize) -> Result<Vec<usize>> {
        self.ints(name, count)?.into_iter().map(|at| position(at, name, limit)).collect()
    }

    /// For each node, its feature and whether NaN passes its test.
    fn tests(&mut self, count: usize) -> Result<Vec<(i64, bool)>> {
        const NAME: &str = "nodes_missing_value_tracks_true";
        let tracks: Vec<i64> = self.site.attrs.or(NAME, Vec::new())?;
        let tracks = if tracks.is_empty() { vec![0; count] } else { counted(tracks, NAME, count)? };
        Ok(self.ints("nodes_featureids", count)?.into_iter().zip(tracks.iter().map(|&x| x != 0)).collect())
    }

    /// The older form, whose nodes have ids. A tree's root is its first. The votes' names start with `role`.
    pub fn by_ids(&mut self, role: &str, targets: usize) -> Result<Trees> {
        let modes: Vec<String> = self.site.attrs.required("nodes_modes")?;
        let (count, values) = (modes.len(), self.reals("nodes_values")?);
        let (values, tests) = (counted(values, "nodes_values", count)?, self.tests(count)?);
        let (trees, ids) = (self.ints("nodes_treeids", count)?, self.ints("nodes_nodeids", count)?);
        let next = [self.ints("nodes_falsenodeids", count)?, self.ints("nodes_truenodeids", count)?];
        // They are only a hint for speed.
        self.site.attrs.optional::<Vec<f64>>("nodes_hitrates")?;
        self.site.attrs.optional::<Tensor>("nodes_hitrates_as_tensor")?;

        let (mut links, mut roots, mut leaves) = (HashMap::with_capacity(count), HashMap::new(), 0);
        for (node, mode) in modes.iter().enumerate() {
            let link = if mode == "LEAF" { Link::Leaf(leaves) } else { Link::Branch(node - leaves) };
            let (tree, id) = (trees[node], ids[node]);
            leaves += usize::from(mode == "LEAF");
            ensure!(links.insert((tree, id), link).is_none(), "tree {tree} has node {id} twice");
            if node == 0 || trees[node - 1] != tree {
                let is_new = roots.insert(tree, (node, link)).is_none();
                ensure!(is_new, "the nodes of tree {tree} are not listed together");
            }
        }
        let find = |tree: i64, id: i64| {
            links
                .get(&(tree, id))
                .copied()
                .ok_or_else(|| error!(InvalidArgument, "tree {tree} has no node {id}"))
        };
        let mut branches = Vec::with_capacity(count - leaves);
        for (node, name) in modes.iter().enumerate().filter(|(_, name)| *name != "LEAF") {
            let mode = MODES.iter().find(|(known, mode)| known == name && *mode != Mode::Member);
            branches.push(Branch {
                feature: position(tests[node].0, "nodes_featureids", usize::MAX)?,
                mode: mode.ok_or_else(|| error!(InvalidArgument, "there is no node mode {name:?}"))?.1,
                values: node..node + 1,
                nan_is_true: tests[node].1,
                next: [find(trees[node], next[0][node])?, find(trees[node], next[1][node])?],
            });
        }

        let (weights, mut votes) = (self.reals(&format!("{role}_weights"))?, Vec::new());
        let trees = self.ints(&format!("{role}_treeids"), weights.len())?;
        let ids = self.ints(&format!("{role}_nodeids"), weights.len())?;
        let targets = self.positions(&format!("{role}_ids"), weights.len(), targets)?;
        for (index, (weight, target)) in weights.into_iter().zip(targets).enumerate() {
            // Some exporters give branches weights too, which no row can end on.
            if let Link::Leaf(leaf) = find(trees[index], ids[index])? {
                votes.push(Vote { leaf, target, weight });
            }
        }
        let mut roots = Vec::from_iter(roots.into_values());
        roots.sort_by_key(|(node, _)| *node);
        Ok(Trees {
            roots: roots.into_iter().map(|(_, link)| link).collect(),
            branches,
            values,
            leaves,
            votes,
        })
    }

    /// The form of `TreeEnsemble`, in which branches and leaves are listed apart.
    pub fn by_positions(&mut self, targets: usize) -> Result<Trees> {
        let modes: Vec<u8> = self.site.attrs.required::<Tensor>("nodes_modes")?.to_vec()?;
        let (count, weights) = (modes.len(), self.tensor("leaf_weights")?);
        let (leaves, tests) = (weights.len(), self.tests(count)?);
        let mut values = counted(self.tensor("nodes_splits")?, "nodes_splits", count)?;
        let mut next = Vec::new();
        for side in ["false", "true"] {
            let name = format!("nodes_{side}nodeids");
            let links =
                self.ints(&name, count)?.into_iter().zip(self.ints(&format!("nodes_{side}leafs"), count)?);
            let link = |(at, is_leaf)| match is_leaf {
                0 => position(at, &name, count).map(Link::Branch),
                _ => position(at, &name, leaves).map(Link::Leaf),
            };
            next.push(links.map(link).collect::<Result<Vec<_>>>()?);
        }
        self.site.attrs.optional::<Tensor>("nodes_hitrates")?;

        // The sets follow the splits, and each ends with a NaN.
        values.extend(self.tensor("membership_values")?);
        let (mut start, mut branches) = (count, Vec::with_capacity(count));
        for (node, &mode) in modes.iter().enumerate() {
            let (mode, mut own) =
                (MODES[position(mode.into(), "nodes_modes", MODES.len())?].1, node..node + 1);
            if mode == Mode::Member {
                ensure!(start < values.len(), "membership_values has no set for node {node}");
                own = start..start + values[start..].iter().take_while(|value| !value.is_nan()).count();
                start = own.end + 1;
            }
            let (feature, nan_is_true) =
                (position(tests[node].0, "nodes_featureids", usize::MAX)?, tests[node].1);
            branches.push(Branch {
                feature,
                mode,
                values: own,
                nan_is_true,
                next: [next[0][node], next[1][node]],
            });
        }
        ensure!(start >= values.len(), "membership_values has more sets than there are nodes to use them");

        let roots: Vec<i64> = self.site.attrs.required("tree_roots")?;
        let roots = roots.into_iter().map(|at| position(at, "tree_roots", count).map(Link::Branch));
        let votes = self.positions("leaf_targetids", leaves, targets)?.into_iter().zip(weights).enumerate();
        let votes = votes.map(|(leaf, (target, weight))| Vote { leaf, target, weight }).collect();
        Ok(Trees { roots: roots.collect::<Result<_>>()?, branches, values, leaves, votes })
    }
}

fn counted<T>(values: Vec<T>, name: &str, count: usize) -> Result<Vec<T>> {
    ensure!(values.len() == count, "{name} must have {count} entries, but has {}", values.len());
    Ok(values)
}

fn position(at: i64, name: &str, limit: usize) -> Result<usize> {
    let found = usize::try_from(at).ok().filter(|&at| at < limit);
    found.ok_or_else(|| error!(InvalidArgument, "{name} has {at}, which is out of range"))
}
