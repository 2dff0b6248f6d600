//! The order in which to read a graph's nodes. The format asks for each after its inputs, but common tools
//! append what they add, and onnxruntime accepts that.

use std::collections::{HashMap, HashSet};

use hilt_core::{Result, error};

use super::proto::{Graph, Node};
use crate::sort;

/// The names that `graph` reads from around it, each once.
fn captures(graph: &Graph) -> Vec<&str> {
    let given =
        graph.input.iter().map(|input| &input.name).chain(graph.initializer.iter().map(|own| &own.name));
    let made = graph.node.iter().flat_map(|node| &node.output);
    let mut known: HashSet<&str> = given.chain(made).map(String::as_str).collect();
    let read =
        graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| output.name.as_str()));
    read.filter(|name| known.insert(name)).collect()
}

/// The same for all the subgraphs of `node`.
pub fn captured_by(node: &Node) -> Vec<&str> {
    node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()).flat_map(captures).collect()
}

fn reads(node: &Node) -> Vec<&str> {
    let inner = captured_by(node);
    node.input.iter().map(String::as_str).filter(|name| !name.is_empty()).chain(inner).collect()
}

/// The positions of `nodes`, in the file's order as far as their inputs allow.
pub fn sorted(nodes: &[Node]) -> Result<Vec<usize>> {
    let outputs =
        nodes.iter().enumerate().flat_map(|(at, node)| node.output.iter().map(move |name| (&**name, at)));
    let makers: HashMap<&str, usize> = outputs.collect();
    let needs = |at: usize| reads(&nodes[at]).iter().filter_map(|name| makers.get(name).copied()).collect();
    sort::sorted(&Vec::from_iter(0..nodes.len()), needs).map_err(|at| {
        error!(InvalidArgument, "the node that makes {:?} depends on itself", nodes[at].output.join(", "))
    })
}
