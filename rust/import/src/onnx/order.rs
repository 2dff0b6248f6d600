//! The order in which to read a graph's nodes. The format asks for each after its inputs, but common tools
//! append what they add, and onnxruntime accepts that.

use std::collections::{HashMap, HashSet};

use hilt_core::{Result, error};

use super::proto::{Graph, Node, Sparse};
use crate::sort;

/// The names that `graph` reads from around it, each once.
fn captures(graph: &Graph) -> Vec<&str> {
    let given = graph
        .input
        .iter()
        .map(|input| &input.name)
        .chain(graph.initializer.iter().map(|tensor| &tensor.name));
    let sparse = graph.sparse_initializer.iter().map(Sparse::name);
    let made = graph.node.iter().flat_map(|node| &node.output);
    let mut known: HashSet<&str> = given.chain(made).map(String::as_str).chain(sparse).collect();
    read_in(graph).filter(|name| known.insert(name)).collect()
}

fn read_in(graph: &Graph) -> impl Iterator<Item = &str> {
    graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| output.name.as_str()))
}

/// The names that the nodes of `graph` read, or that it gives.
pub fn used(graph: &Graph) -> HashSet<&str> {
    read_in(graph).collect()
}

/// The names that the subgraphs of `node` read from around them.
pub fn captured_by(node: &Node) -> Vec<&str> {
    node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()).flat_map(captures).collect()
}

fn reads(node: &Node) -> Vec<&str> {
    let inner = captured_by(node);
    node.input.iter().map(String::as_str).filter(|name| !name.is_empty()).chain(inner).collect()
}

/// These `positions` among `nodes`, in the file's order as far as their inputs allow.
pub fn sorted(nodes: &[Node], positions: &[usize]) -> Result<Vec<usize>> {
    let outputs = positions.iter().flat_map(|&at| nodes[at].output.iter().map(move |name| (&**name, at)));
    let makers: HashMap<&str, usize> = outputs.collect();
    let needs = |at: usize| reads(&nodes[at]).iter().filter_map(|name| makers.get(name).copied()).collect();
    sort::sorted(positions, needs).map_err(|at| {
        error!(InvalidArgument, "the node that makes {:?} depends on itself", nodes[at].output.join(", "))
    })
}
