//! Moving values of any dtype on the host.

use hilt_core::{Layout, Result, Tensor, ensure};

use crate::tensorflow::ops::host::build_objects;

/// So many elements that stay side by side.
#[derive(Clone, Copy)]
pub struct Run {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

impl Run {
    pub fn one(from: usize, to: usize) -> Run {
        Run { from, to, len: 1 }
    }
}

type Runs<'a> = &'a mut dyn Iterator<Item = Run>;

fn copy<T: Clone>(target: &mut [T], values: &[T], fill: &[T], runs: Runs) {
    match fill {
        [] => {}
        [only] => target.fill(only.clone()),
        _ => target.chunks_exact_mut(fill.len()).for_each(|entry| entry.clone_from_slice(fill)),
    }
    for Run { from, to, len } in runs {
        match len {
            1 => target[to] = values[from].clone(),
            _ => target[to..][..len].clone_from_slice(&values[from..][..len]),
        }
    }
}

fn copy_bytes<const SIZE: usize>(target: &mut [u8], values: &[u8], fill: &[u8], runs: Runs) {
    copy(target.as_chunks_mut::<SIZE>().0, values.as_chunks().0, fill.as_chunks().0, runs);
}

/// A tensor of `shape` with these `runs` of `values`, which must lie within both. Elsewhere it has `fill` over
/// and over, or zeros.
pub fn placed(shape: &[usize], values: &Tensor, fill: Option<&Tensor>, runs: Runs) -> Result<Tensor> {
    let dtype = values.dtype();
    if let Some(fill) = fill {
        ensure!(fill.dtype() == dtype, InvalidType, "the default must be {dtype}, but is {fill:?}");
    }
    if dtype.is_object() {
        return build_objects(dtype, shape, |target| {
            let fill = fill.and_then(Tensor::as_objects).unwrap_or_default();
            copy(target, values.as_objects().unwrap_or_default(), fill, runs);
            Ok(())
        });
    }
    let fill =
        fill.and_then(Tensor::as_bytes).filter(|fill| fill.iter().any(|&byte| byte != 0)).unwrap_or_default();
    Tensor::build(dtype, shape, |target| {
        let copy = match dtype.size() {
            1 => copy_bytes::<1>,
            2 => copy_bytes::<2>,
            4 => copy_bytes::<4>,
            _ => copy_bytes::<8>,
        };
        copy(target, values.as_bytes().unwrap_or_default(), fill, runs);
        Ok(())
    })
}

/// These `entries` of the vector `values`.
pub fn picked(values: &Tensor, entries: &[usize]) -> Result<Tensor> {
    let mut runs = entries.iter().enumerate().map(|(to, &from)| Run::one(from, to));
    placed(&[entries.len()], values, None, &mut runs)
}

/// A dense tensor as a vector.
pub fn flat(dense: &Tensor) -> Tensor {
    dense.view(Layout { offset: dense.layout().offset, ..Layout::dense(&[dense.layout().len()]) })
}
