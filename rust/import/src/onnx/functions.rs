//! Operators that the model defines. Each call is inlined, with its name before those of its tensors.

use std::borrow::Cow;
use std::rc::Rc;

use hilt_core::{Result, ensure};
use hilt_graph::TensorId;

use super::{Importer, Scope, Setting, domain, proto};

/// The deepest that calls and loops are nested, and the most nodes that calls add. A few calls that each call
/// the next twice could add any number.
pub(super) const MAX_DEPTH: usize = 32;
const MAX_INLINED: usize = 1 << 18;

/// The call whose body is being read.
pub(super) struct Call {
    pub opsets: Vec<proto::Opset>,
    prefix: String,
    /// The caller's, and then the defaults.
    attributes: Vec<proto::Attribute>,
}

pub(super) fn key(domain_name: &str, name: &str, overload: &str) -> [String; 3] {
    [domain(domain_name), name, overload].map(String::from)
}

impl<'a> Importer<'a> {
    pub(super) fn function(&self, node: &proto::Node) -> Option<&'a proto::Function> {
        let functions = Some(&self.file.functions).filter(|all| !all.is_empty())?;
        functions.get(&key(&node.domain, &node.op_type, &node.overload)).copied()
    }

    pub(super) fn prefixed(&self, name: &str) -> String {
        self.setting.call.as_ref().map_or_else(|| name.into(), |call| format!("{}/{name}", call.prefix))
    }

    /// `node` with the call's attributes in place of those that refer to them.
    pub(super) fn bound<'n>(&self, node: &'n proto::Node) -> Cow<'n, proto::Node> {
        if node.attribute.iter().all(|attribute| attribute.ref_attr_name.is_empty()) {
            return Cow::Borrowed(node);
        }
        let bind = |written: &proto::Attribute| {
            let mut given = self.setting.call.iter().flat_map(|call| &call.attributes);
            let value = if written.ref_attr_name.is_empty() {
                written
            } else {
                given.find(|given| given.name == written.ref_attr_name)?
            };
            Some(proto::Attribute { name: written.name.clone(), ..value.clone() })
        };
        Cow::Owned(proto::Node {
            attribute: node.attribute.iter().filter_map(bind).collect(),
            ..node.clone()
        })
    }

    pub(super) fn call(
        &mut self,
        function: &proto::Function,
        node: &proto::Node,
        inputs: &[Option<TensorId>],
    ) -> Result<Vec<TensorId>> {
        let (file, depth) = (self.file, self.setting.depth + 1);
        file.inlined.set(file.inlined.get() + function.node.len() + 1);
        ensure!(depth <= MAX_DEPTH, "it calls itself, or calls are nested more than {MAX_DEPTH} deep");
        ensure!(file.inlined.get() <= MAX_INLINED, "the calls add more than {MAX_INLINED} nodes");
        ensure!(inputs.len() <= function.input.len(), "expected at most {} inputs", function.input.len());
        for proto::Attribute { name, .. } in &node.attribute {
            let known = function.attribute.contains(name)
                || function.attribute_proto.iter().any(|attribute| attribute.name == *name);
            ensure!(known, Unimplemented, "attribute {name:?} is not supported");
        }
        let attributes = [&node.attribute[..], &function.attribute_proto].concat();
        let call =
            Rc::new(Call { opsets: function.opset_import.clone(), prefix: self.name_of(node), attributes });
        let given = inputs.iter().copied().chain(std::iter::repeat(None));
        let scope =
            Scope { tensors: function.input.iter().cloned().zip(given).collect(), ..Scope::default() };

        let inner = Setting { branch: self.setting.branch, origin: None, call: Some(call), depth };
        let outer =
            (std::mem::replace(&mut self.setting, inner), std::mem::replace(&mut self.scopes, vec![scope]));
        let wanted = function.output.iter().take(node.output.len());
        let results =
            self.nodes(&function.node, |_| true).and_then(|()| wanted.map(|name| self.find(name)).collect());
        (self.setting, self.scopes) = outer;
        results
    }
}
