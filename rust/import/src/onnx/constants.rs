//! A graph's initializers and `Constant` nodes. Tools that merge or edit models leave some that repeat a
//! name, and some that nothing reads; onnxruntime accepts both.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use hilt_core::{ErrorKind, Fact, Result};

use super::nodes::Described;
use super::{Importer, domain, leaf, order, proto, values};

/// One definition of a constant. They count in this order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Definition {
    Dense(usize),
    Node(usize),
    Sparse(usize),
}

/// The constants of one graph.
pub(super) struct Constants<'g> {
    pub names: HashSet<&'g str>,
    /// The definitions that give way to another of the same name.
    pub overruled: HashSet<Definition>,
}

/// onnxruntime keeps a name's last definition, unless that has 128 bytes or more in the model's own file:
/// then it keeps the one before.
fn overrules(last: Option<&proto::Tensor>) -> bool {
    last.is_none_or(|last| last.data_location != 0 || values::byte_count(last).is_ok_and(|bytes| bytes < 128))
}

impl<'g> Constants<'g> {
    pub fn of(graph: &'g proto::Graph) -> Self {
        let mut all = HashMap::<&str, Vec<(Definition, Option<&proto::Tensor>)>>::new();
        for (index, tensor) in graph.initializer.iter().enumerate() {
            all.entry(&tensor.name).or_default().push((Definition::Dense(index), Some(tensor)));
        }
        for (index, node) in graph.node.iter().enumerate() {
            if let ("Constant", [name], true) =
                (&*node.op_type, &node.output[..], domain(&node.domain) == domain(""))
            {
                let tensor = node.attribute.first().and_then(|value| value.t.as_deref());
                all.entry(name).or_default().push((Definition::Node(index), tensor));
            }
        }
        for (index, tensor) in graph.sparse_initializer.iter().enumerate() {
            all.entry(tensor.name()).or_default().push((Definition::Sparse(index), None));
        }
        let mut overruled = HashSet::new();
        for definitions in all.values_mut() {
            if let [.., _, (_, last)] = definitions[..] {
                definitions.remove(definitions.len() - if overrules(last) { 1 } else { 2 });
                overruled.extend(definitions.iter().map(|(definition, _)| *definition));
            }
        }
        Constants { names: all.into_keys().collect(), overruled }
    }
}

impl Importer<'_> {
    pub(super) fn initializers(&mut self, graph: &proto::Graph, constants: &Constants) -> Result<()> {
        let declared: HashMap<&str, _> = graph.input.iter().map(|input| (&*input.name, input)).collect();
        let (source, used) = (self.file.source, LazyCell::new(|| order::used(graph)));
        let counts = |definition| !constants.overruled.contains(&definition);
        let dense =
            graph.initializer.iter().enumerate().filter(|(index, _)| counts(Definition::Dense(*index)));
        let sparse = graph.sparse_initializer.iter().enumerate();
        let sparse = sparse.filter(|(index, _)| counts(Definition::Sparse(*index)));
        let dense = dense.map(|(_, tensor)| (&*tensor.name, values::constant(tensor, source)));
        for (name, op) in
            dense.chain(sparse.map(|(_, tensor)| (tensor.name(), values::sparse(tensor, source))))
        {
            if op
                .as_ref()
                .is_err_and(|error| error.kind() != ErrorKind::Unimplemented && !used.contains(name))
            {
                continue;
            }
            // One that is also an input is a default, for which any value of the declared shape can be fed.
            let wider = declared.get(name).and_then(|input| Some(values::declared(input).ok()?.0));
            let op = op.map(|(op, fact)| {
                let inferred = fact.clone().or_else(|| self.graph.infer(&op, &[]).ok()?.pop());
                let widens = |wider: &Fact| {
                    inferred.as_ref().is_some_and(|inferred| {
                        inferred.dtype == wider.dtype
                            && inferred.dims != wider.dims
                            && inferred.either(wider).dims == wider.dims
                    })
                };
                Described::single(op, wider.filter(widens).or(fact), None)
            });
            self.add(&leaf(name, "Constant"), op, Vec::new())?;
        }
        Ok(())
    }
}
