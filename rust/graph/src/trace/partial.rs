//! Following lists of sizes of which only some are known, so that `reshape(x, [shape(x)[0], 5])` keeps its 5.

use hilt_core::prim::Elementwise;
use hilt_core::{Cancel, DType, Fact, Prim, Tensor, UNKNOWN};
use hilt_cpu::Cpu;

use super::is_small;

fn is_size_list(fact: &Fact) -> bool {
    matches!(fact.dtype, DType::I32 | DType::I64) && is_small(fact)
}

fn with_holes(fact: &Fact) -> Option<Tensor> {
    fact.value.clone().or_else(|| fact.partial.clone()).or_else(|| {
        let (shape, count) = (fact.shape()?, fact.count().filter(|_| is_size_list(fact))?);
        match fact.dtype {
            DType::I32 => Tensor::from_slice(&shape, &vec![Fact::HOLE as i32; count]).ok(),
            _ => Tensor::from_slice(&shape, &vec![Fact::HOLE; count]).ok(),
        }
    })
}

fn evaluate(prim: &Prim, operands: &[&Fact]) -> Option<Tensor> {
    let moved = match prim {
        Prim::Shape => {
            let dims = operands[0].dims.as_ref()?;
            let sizes: Vec<i64> =
                dims.iter().map(|&dim| if dim == UNKNOWN { Fact::HOLE } else { dim }).collect();
            return Tensor::from_slice(&[sizes.len()], &sizes).ok();
        }
        Prim::Concat { .. } => operands.len(),
        Prim::Map(program) if matches!(program.steps[0].op, Elementwise::Cast(_)) => 1,
        Prim::Gather { .. } => 1,
        _ if prim.is_view() => 1,
        _ => return None,
    };
    let (moved, rest) = operands.split_at(moved);
    if moved.iter().any(|fact| !is_size_list(fact))
        || moved.iter().all(|fact| fact.value.is_none() && fact.partial.is_none())
    {
        return None;
    }
    let values = moved.iter().map(|fact| with_holes(fact)).chain(rest.iter().map(|fact| fact.value.clone()));
    Cpu::plain().evaluate(prim, &values.collect::<Option<Vec<_>>>()?, &Cancel::default()).ok()
}

/// Fills in the value of `result`, or the part of it that is known.
pub(super) fn propagate(prim: &Prim, operands: &[&Fact], result: &mut Fact) {
    let Some(list) = is_size_list(result).then(|| evaluate(prim, operands)).flatten() else { return };
    match list.to_ints() {
        Ok(sizes) if !sizes.contains(&Fact::HOLE) => result.value = Some(list),
        _ => result.partial = Some(list),
    }
}
