//! Giving constant weights the form that their target's kernels read. Each original dies as soon as nothing reads
//! it, so a model's weights are never all held twice.

use std::collections::{BTreeMap, BTreeSet};

use hilt_core::prim::Elementwise;
use hilt_core::schedule::{Operand, Place};
use hilt_core::{Cancel, DType, Prim, Result, Tensor};
use hilt_graph::trace::{Def, ValueId};
use rustc_hash::FxHashMap;

use crate::Ir;
use crate::stored::Stored;

pub(super) fn pack(ir: &mut Ir, cancel: &Cancel) -> Result<()> {
    // By the shape of the weights that each could be tied to.
    let mut gathers = BTreeMap::<_, Vec<ValueId>>::new();
    for id in ir.order().into_iter().filter(|&id| table(ir, id).is_some()) {
        let shape = ir[ir[id].operands[0]].fact.shape();
        gathers.entry(shape.map(|shape| shape.into_iter().rev().collect())).or_default().push(id);
    }
    let mut packed = FxHashMap::default();
    for id in ir.order() {
        let Some(prim) = ir.prim(id).filter(|prim| prim.is_product()).cloned() else { continue };
        let mut operands = ir[id].operands.clone();
        let groups = if let Prim::Conv(conv) = &prim { Some(conv.groups) } else { None };
        let key = (operands[1], groups, ir[operands[0]].fact.dtype, ir[id].device);
        let weights = match packed.get(&key) {
            Some(&known) => known,
            None => cancel.check().and_then(|()| packed_weights(ir, id, &prim, operands[1]))?,
        };
        if prim == Prim::MatMul
            && matches!(ir[weights].def, Def::Packed(_))
            && !packed.contains_key(&key)
            && let Some(gathers) = gathers.get_mut(&ir[weights].fact.shape())
        {
            let is_tied = |gather: &mut ValueId| {
                ir[*gather].device == ir[id].device && is_tied(ir, *gather, operands[1])
            };
            let tied: Vec<ValueId> = gathers.extract_if(.., is_tied).collect();
            tied.into_iter().try_for_each(|gather| gather_packed(ir, gather, weights))?;
        }
        packed.insert(key, weights);
        operands[1] = weights;
        ir.set_operands(id, &operands);
    }
    let mut tables = BTreeMap::new();
    for gather in gathers.into_values().flatten() {
        tables.entry((ir[gather].operands[0], ir[gather].device)).or_insert(gather);
    }
    tables.into_values().try_for_each(|gather| cancel.check().and_then(|()| narrow_table(ir, gather)))?;
    // What could not be packed is worked out once, rather than in each run.
    for id in ir.order() {
        let (Some(prim), Some(values)) = (ir.prim(id).cloned(), ir.values(&ir[id].operands)) else {
            continue;
        };
        if ir.stored(id).is_some() && ir[id].target.packs_small_weights() {
            ir.become_constant(id, &prim, &values)?;
        }
    }
    Ok(())
}

/// What product `id` is to read in place of `weights`, which may be constants side by side.
fn packed_weights(ir: &mut Ir, id: ValueId, prim: &Prim, weights: ValueId) -> Result<ValueId> {
    let join = Prim::Concat { axis: 1 };
    let is_joined = ir.prim(weights) == Some(&join) && *prim == Prim::MatMul;
    let ids = if is_joined { ir[weights].operands.to_vec() } else { vec![weights] };
    let Some(parts) = ids.iter().map(|&part| ir.stored(part)).collect::<Option<Vec<_>>>() else {
        return Ok(weights);
    };
    let (target, x) = (ir[id].target, ir[ir[id].operands[0]].fact.dtype);
    let coded: Option<Vec<_>> = parts.iter().map(Stored::columns).collect();
    if let Some(coded) = coded.filter(|_| *prim == Prim::MatMul)
        && let Some(packed) = target.pack_codes(&coded)?
    {
        return Ok(entry(ir, id, Operand::packed(packed)));
    }
    let parts: Vec<Tensor> = parts.iter().map(Stored::plain).collect::<Result<_>>()?;
    if let Some(operand) = target.pack(prim, x, &parts)? {
        return Ok(entry(ir, id, operand));
    }
    // A join of broadcast constants may be far larger than what is stored.
    if !is_joined || !parts.iter().all(|part| part.layout().is_stored()) {
        return Ok(weights);
    }
    let wide = Prim::elementwise(Elementwise::Cast(ir[weights].fact.dtype));
    let parts: Vec<Tensor> =
        parts.into_iter().map(|part| crate::ir::evaluate(&wide, &[part])).collect::<Result<_>>()?;
    let whole = ir.fold(id, &join, &parts)?;
    let packed = packed_weights(ir, id, prim, whole)?;
    if packed != whole {
        ir.forget(whole);
    }
    Ok(packed)
}

fn entry(ir: &mut Ir, like: ValueId, weights: Operand) -> ValueId {
    match (weights.value(), weights.fact(), weights.place) {
        (_, fact, Place::Packed(weights)) => ir.push(like, Def::Packed(weights), &[], fact),
        (value, ..) => ir.constant(like, value.expect("weights are packed or constant")),
    }
}

/// The constant matrix of floats whose rows entry `id` gathers.
fn table(ir: &Ir, id: ValueId) -> Option<Stored> {
    let is_gather =
        matches!(ir.prim(id)?, Prim::Gather { axis: 0, batch: 0, .. }) && ir[id].fact.rank().is_some();
    let fact = &ir[*ir[id].operands.first()?].fact;
    let suits = is_gather && fact.rank() == Some(2) && fact.dtype.widened() == DType::F32;
    (suits && ir[id].target.packs_small_weights()).then(|| ir.stored(ir[id].operands[0]))?
}

/// Whether the rows that `gather` picks from are the columns of `weights`, as those of a tied embedding are.
fn is_tied(ir: &Ir, gather: ValueId, weights: ValueId) -> bool {
    table(ir, gather).zip(ir.stored(weights)).is_some_and(|(table, weights)| table.transposed().is(&weights))
}

/// Makes `gather` pick the columns of `packed`.
fn gather_packed(ir: &mut Ir, gather: ValueId, packed: ValueId) -> Result<()> {
    let (Some(&Prim::Gather { wrap, .. }), indices) = (ir.prim(gather), ir[gather].operands[1]) else {
        return Ok(());
    };
    let columns = ir.add(gather, Prim::Gather { axis: 1, batch: 0, wrap }, &[packed, indices])?;
    let (rank, dtype) = (ir[columns].fact.rank().unwrap_or(1), ir[gather].fact.dtype);
    let rows = Prim::Transpose((1..rank).chain([0]).collect());
    if dtype == DType::F32 {
        ir.set(gather, rows, &[columns]);
    } else {
        let wide = ir.add(gather, rows, &[columns])?;
        ir.set(gather, Prim::elementwise(Elementwise::Cast(dtype)), &[wide]);
    }
    Ok(())
}

/// Keeps the table of `gather`, which no product shares, as small as it can be, for all that gather from it.
fn narrow_table(ir: &mut Ir, gather: ValueId) -> Result<()> {
    let (source, target) = (ir[gather].operands[0], ir[gather].target);
    let Some(stored) = table(ir, gather).filter(|_| ir[gather].fact.dtype == DType::F32) else {
        return Ok(());
    };
    let is_alike = |&other: &ValueId| table(ir, other).is_some() && ir[other].device == ir[gather].device;
    let gathers: BTreeSet<ValueId> = ir.readers(source).filter(is_alike).collect();
    if let Some(coded) = stored.transposed().columns()
        && let Some(packed) = target.pack_codes(&[coded])?
    {
        let packed = entry(ir, gather, Operand::packed(packed));
        return gathers.into_iter().try_for_each(|gather| gather_packed(ir, gather, packed));
    }
    let narrow = match stored {
        Stored::Plain(halves) if halves.dtype().is_half() => Some(halves),
        Stored::Plain(floats) if ir.reads(source) == gathers.len() => target.narrowed(&floats)?,
        _ => None,
    };
    let Some(narrow) = narrow.map(|narrow| ir.constant(gather, narrow)) else { return Ok(()) };
    for gather in gathers {
        let Some(prim) = ir.prim(gather).cloned() else { continue };
        let rows = ir.add(gather, prim, &[narrow, ir[gather].operands[1]])?;
        ir.set(gather, Prim::elementwise(Elementwise::Cast(DType::F32)), &[rows]);
    }
    Ok(())
}
