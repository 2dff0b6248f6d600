//! The operators that onnxruntime's tools write, as its schemas and its CPU kernels define them.

mod blocks;

use super::Table;

pub(super) const TABLES: &[Table] = &[blocks::rule];
