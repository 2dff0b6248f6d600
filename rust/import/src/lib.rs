//! Reads model files into graphs.

#![deny(unsafe_code)]

mod external;
mod onnx;
mod source;

use std::path::Path;

use hilt_core::Result;
use hilt_graph::{Graph, TensorId};
use source::Source;

/// A graph, with the inputs and outputs that its file declares.
pub struct Model {
    /// Every tensor has the name that it has in the file.
    pub graph: Graph,
    /// The tensors that must be fed.
    pub inputs: Vec<TensorId>,
    /// The model's results.
    pub outputs: Vec<TensorId>,
}

/// Reads the ONNX model at `path`. Large weights stay in the file until a plan needs them.
pub fn load_file(path: &Path) -> Result<Model> {
    Source::open(path)
        .and_then(|source| onnx::load(&source))
        .map_err(|error| error.about(format_args!("cannot load {path:?}")))
}

/// Reads an ONNX model from memory.
pub fn load_bytes(bytes: Vec<u8>) -> Result<Model> {
    onnx::load(&Source::from(bytes))
}
