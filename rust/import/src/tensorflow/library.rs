//! A file's functions.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;

use hilt_core::{Result, ensure, error};
use prost::Message;
use prost::bytes::Bytes;

use super::flow::MAX_DEPTH;
use super::proto;
use super::wiring::Wiring;
use crate::budget::{self, Part};

/// The most nodes that calls and loops may add. A few calls that each call the next twice could add any
/// number.
const MAX_INLINED: usize = 1 << 20;

struct Function {
    signature: proto::OpDef,
    bytes: Bytes,
    wiring: OnceCell<Result<Wiring>>,
    /// The fewest nodes that a call adds, at each depth.
    sizes: [OnceCell<usize>; MAX_DEPTH],
}

pub struct Library {
    functions: HashMap<String, Function>,
    inlined: Cell<usize>,
}

fn damaged(cause: prost::DecodeError) -> hilt_core::Error {
    error!(InvalidArgument, "a function is damaged: {cause}")
}

impl Library {
    pub fn new(library: proto::Library) -> Result<Library> {
        let function = |bytes: Bytes| {
            let signature =
                proto::FunctionHead::decode(bytes.clone()).map_err(damaged)?.signature.unwrap_or_default();
            Ok((
                signature.name.clone(),
                Function { signature, bytes, wiring: OnceCell::new(), sizes: Default::default() },
            ))
        };
        let functions = library.function.into_iter().map(function).collect::<Result<_>>()?;
        Ok(Library { functions, inlined: Cell::new(0) })
    }

    pub fn signature(&self, name: &str) -> Option<&proto::OpDef> {
        self.functions.get(name).map(|function| &function.signature)
    }

    /// The body of function `name`, for a call with this many `arguments`.
    pub fn body(&self, name: &str, arguments: usize) -> Result<&Wiring> {
        let function = self.functions.get(name);
        let function = function.ok_or_else(|| error!(InvalidArgument, "there is no function {name:?}"))?;
        let expected = function.signature.input_arg.len();
        ensure!(arguments == expected, "{name:?} takes {expected} arguments, but is given {arguments}");
        let read = || {
            budget::check(&function.bytes, Part::Function)?;
            Wiring::of_function(Message::decode(function.bytes.clone()).map_err(damaged)?, self)
        };
        let wiring = function.wiring.get_or_init(read).as_ref();
        wiring.map_err(|error| error.clone().about(format_args!("function {name:?}")))
    }

    fn size(&self, name: &str, depth: usize) -> usize {
        let Some(function) = self.functions.get(name).filter(|_| depth < MAX_DEPTH) else { return 0 };
        *function.sizes[depth].get_or_init(|| {
            let nodes =
                self.body(name, function.signature.input_arg.len()).map_or(&[][..], |body| &body.nodes);
            let named = nodes
                .iter()
                .flat_map(|node| node.attr.values())
                .filter_map(|attr| Some(&attr.func.as_ref()?.name));
            let callees = nodes.iter().map(|node| &node.op).chain(named);
            callees
                .fold(nodes.len(), |size, callee| (size + self.size(callee, depth + 1)).min(MAX_INLINED + 1))
        })
    }

    /// An error, before any work is done, if a call at this `depth` would add too many nodes.
    pub fn check_size(&self, name: &str, depth: usize) -> Result<()> {
        if self.size(name, depth) > MAX_INLINED { self.spend(MAX_INLINED + 1) } else { Ok(()) }
    }

    /// Counts `nodes` more that calls and loops add.
    pub fn spend(&self, nodes: usize) -> Result<()> {
        self.inlined.set(self.inlined.get() + nodes);
        let is_within = self.inlined.get() <= MAX_INLINED;
        ensure!(is_within, ResourceExhausted, "its functions and loops add more than {MAX_INLINED} nodes");
        Ok(())
    }
}
