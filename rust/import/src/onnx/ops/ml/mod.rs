//! The domain `ai.onnx.ml`. Where its specification leaves a case open, onnxruntime's CPU kernels decide.

mod encoders;
mod features;
mod linear;
mod maps;
mod scores;
mod svm;
mod tables;
mod trees;

use hilt_core::{DType, Dims, Fact, Result, Tensor, UNKNOWN, ensure};
use hilt_graph::Val;

use super::{Site, Table};

pub(super) const TABLES: &[Table] =
    &[trees::rule, linear::rule, svm::rule, features::rule, encoders::rule, maps::rule];

/// The floats of attribute `name`, or none.
fn floats(site: &mut Site, name: &str) -> Result<Vec<f32>> {
    Ok(site.attrs.or::<Vec<f64>>(name, Vec::new())?.into_iter().map(|x| x as f32).collect())
}

fn vector(values: &[f32]) -> Result<Tensor> {
    Tensor::from_slice(&[values.len()], values)
}

/// The `values` of attribute `name` as a matrix of that many `rows`.
fn matrix(values: &[f32], rows: usize, name: &str) -> Result<Tensor> {
    let count = values.len();
    ensure!(count > 0 && count.is_multiple_of(rows), "the {count} values of {name} do not make {rows} rows");
    Tensor::from_slice(&[rows, count / rows], values)
}

fn numbers(x: Val) -> Val {
    x.typed("numbers", DType::is_number)
}

/// A model's input as a matrix of `float32`. A vector is one row.
fn rows(x: Val) -> Result<Val> {
    let (x, rank) = (numbers(x).cast(DType::F32), x.rank()?);
    ensure!(matches!(rank, 1 | 2), "the input must be a vector or a matrix, but has rank {rank}");
    Ok(if rank == 1 { x.unsqueeze(&[0]) } else { x })
}

/// `x`, or an error unless its last axis has `count` features.
fn having(x: Val, count: usize) -> Val {
    x.check(x.dim(-1).equal(count as f64), &format!("the model takes {count} features"))
}

/// What is known of a result that has an entry of these `sizes` for each row of `x`.
fn for_each_row(x: Val, dtype: DType, sizes: &[usize]) -> Fact {
    let rows = match x.fact().without_symbols().dims.as_deref() {
        Some([_]) => 1.into(),
        Some([rows, _]) => *rows,
        _ => UNKNOWN,
    };
    let dims: Dims = [rows].into_iter().chain(sizes.iter().map(|&size| (size as i64).into())).collect();
    Fact::new(dtype, Some(dims))
}
