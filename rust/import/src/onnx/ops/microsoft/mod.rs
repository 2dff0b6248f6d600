//! The operators that onnxruntime's tools write, as its schemas and its CPU kernels define them.

mod attention;
mod blocks;
mod cache;
mod grouped;
mod norms;
mod operands;

use super::Table;

pub(super) const TABLES: &[Table] = &[attention::rule, blocks::rule, grouped::rule, norms::rule];
