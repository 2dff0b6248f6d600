//! The names of a graph's tensors and nodes.

use std::collections::HashMap;
use std::sync::Arc;

use hilt_core::{Error, error};

use crate::{NodeId, Target, TensorId};

#[derive(Default)]
pub(crate) struct Names {
    pub tensors: HashMap<Arc<str>, TensorId>,
    pub nodes: HashMap<Arc<str>, NodeId>,
    /// What to write in place of each string that users take for a name, such as a signature's key.
    pub hints: HashMap<String, String>,
    /// The last suffix given to each name, so that a thousand `Add`s do not search from 1 each time.
    suffixes: HashMap<Box<str>, usize>,
}

impl Names {
    /// A name that is both a tensor's and a node's means the tensor.
    pub fn find(&self, name: &str) -> Option<Target> {
        let tensor = self.tensors.get(name).copied().map(Target::Tensor);
        tensor.or_else(|| self.nodes.get(name).copied().map(Target::Node))
    }

    /// `wanted` if it is free, or else the first free one of `wanted_1`, `wanted_2` and so on.
    pub fn unique(&mut self, wanted: &str, taken: impl Fn(&Names, &str) -> bool) -> Arc<str> {
        let mut name = wanted.to_owned();
        while taken(self, &name) {
            let suffix = self.suffixes.entry(wanted.into()).or_default();
            *suffix += 1;
            name = format!("{wanted}_{suffix}");
        }
        name.into()
    }

    /// The error for a name that is not there, with the nearest that are.
    pub fn not_found(&self, name: &str) -> Error {
        let shown: String = name.chars().take(200).collect();
        if let Some(hint) = self.hints.get(name) {
            return error!(InvalidArgument, "the graph has no tensor named {shown:?}; {hint}");
        }
        let is_output = |known: &str| known.rsplit_once(':').is_some_and(|(node, _)| node == name);
        let score = |known: &str| if is_output(known) { 1.0 } else { strsim::jaro_winkler(&shown, known) };
        let mut near: Vec<_> =
            self.tensors.keys().map(|known| (score(known), known)).filter(|near| near.0 > 0.8).collect();
        near.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
        let near: Vec<String> = near.iter().take(3).map(|(_, known)| format!("{known:?}")).collect();
        let hint =
            if near.is_empty() { String::new() } else { format!("; did you mean {}?", near.join(" or ")) };
        error!(InvalidArgument, "the graph has no tensor named {shown:?}{hint}")
    }
}
