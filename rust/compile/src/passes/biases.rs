//! A vector that is added to a product, an entry to each channel, becomes its third operand.

use std::sync::LazyLock;

use hilt_core::{Cancel, DType, Prim, Result};

use crate::Ir;
use crate::pattern::{Match, prim, value};
use crate::rewrite::{Fused, Fusion, rewrite};

static FUSIONS: LazyLock<[Fusion; 1]> = LazyLock::new(|| [bias()]);

pub(super) fn fuse(ir: &mut Ir, _: &Cancel) -> Result<()> {
    rewrite(ir, &*FUSIONS);
    Ok(())
}

fn bias() -> Fusion {
    let product = prim(|prim, operands| matches!(prim, Prim::MatMul | Prim::Conv(_)) && operands == 2, &[]);
    let vector = value(|ir, id| ir[id].fact.dtype == DType::F32);
    Fusion::new("bias", product + vector, move |m: &Match| {
        let (entry, prim, sizes) = (&m.ir[m[product]], m.ir.prim(m[product])?, m.ir[m[vector]].fact.shape()?);
        let dims = entry.fact.dims.as_ref().filter(|dims| sizes.len() <= dims.len())?;
        let channels =
            if matches!(prim, Prim::Conv(conv) if !conv.channels_last) { 1 } else { dims.len() - 1 };
        let len = sizes[(channels + sizes.len()).checked_sub(dims.len())?];
        let is_by_channel = dims[channels] == len as i64 && sizes.iter().product::<usize>() == len;
        is_by_channel.then(|| Fused::new(prim.clone(), entry.operands.iter().copied().chain([m[vector]])))
    })
}
