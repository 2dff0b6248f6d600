//! Taking sizes straight from the feeds' shapes, and computing each once. An exported model asks every layer for its
//! shape, and gets the same answers. What is then seen to be computed twice, such as each layer's mask, is shared too.

use std::sync::Arc;

use hilt_core::prim::Formula;
use hilt_core::{Cancel, DType, Device, Dim, Prim, Result, Shape, Symbol, UNKNOWN};
use hilt_graph::trace::{Def, ValueId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Ir;

/// What makes two entries the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Sizes(DType, Option<Shape>, Arc<[Dim]>),
    Computed(Prim, SmallVec<[ValueId; 3]>),
}

pub(super) fn share(ir: &mut Ir, _: &Cancel) -> Result<()> {
    let (mut firsts, mut same) = (FxHashMap::default(), FxHashMap::<ValueId, ValueId>::default());
    let (order, mut sources) = (ir.order(), FxHashMap::default());
    for &id in
        order.iter().filter(|&&id| matches!(ir[id].def, Def::Feed(_)) && !ir[id].fact.dtype.is_object())
    {
        for (axis, dim) in ir[id].fact.dims.iter().flatten().enumerate() {
            sources.entry((*dim, ir[id].device)).or_insert((id, axis));
        }
    }
    let checks = checks(ir, &order);
    // From the end, so that the steps on the way to a size are gone before they are reached.
    for &id in order.iter().rev() {
        if let Some((formula, feeds)) =
            (ir.is_live(id) && !checks[id]).then(|| formula(ir, id, &sources)).flatten()
        {
            ir.set(id, Prim::Sizes(Arc::new(formula)), &feeds);
        }
    }
    for id in ir.order() {
        if ir[id].operands.iter().any(|operand| same.contains_key(operand)) {
            let shared =
                |operand: &ValueId| *same.get(operand).filter(|&&first| ir.is_live(first)).unwrap_or(operand);
            ir.set_operands(id, &ir[id].operands.iter().map(shared).collect::<Vec<_>>());
        }
        let (Some(prim), entry) = (ir.prim(id), &ir[id]) else { continue };
        let identity = match entry.fact.elements.clone().filter(|all| !all.contains(&UNKNOWN) && !checks[id])
        {
            Some(elements) => Identity::Sizes(entry.fact.dtype, entry.fact.shape(), elements),
            None => Identity::Computed(prim.clone(), entry.operands.clone()),
        };
        let first = *firsts
            .entry((identity, entry.device, entry.wait_set))
            .and_modify(|first| {
                // The first has died if it served only to work out sizes that were known already.
                *first = if ir.is_live(*first) { *first } else { id };
            })
            .or_insert(id);
        if first != id {
            same.insert(id, first);
        }
    }
    Ok(())
}

/// Whether each entry is a size that comes from a tensor of which nothing else is wanted. Such a size must be read
/// from that tensor, or nothing would check that there can be one.
fn checks(ir: &Ir, order: &[ValueId]) -> Vec<bool> {
    let mut is_wanted: Vec<bool> = (0..ir.count()).map(|id| ir.is_pinned(id)).collect();
    for &id in order.iter().rev().filter(|&&id| !ir.prim(id).is_some_and(Prim::measures)) {
        ir[id].operands.iter().for_each(|&operand| is_wanted[operand] |= is_wanted[id]);
    }
    let mut checks = vec![false; ir.count()];
    for &id in order {
        let is_only_measured = |&x: &ValueId| !is_wanted[x] && ir.prim(x).is_some();
        checks[id] = match ir.prim(id) {
            Some(Prim::Shape) => ir[id].operands.iter().any(is_only_measured),
            _ => ir[id].fact.elements.is_some() && ir[id].operands.iter().any(|&operand| checks[operand]),
        };
    }
    checks
}

/// The formula of `id` and its operands, if `sources` has a feed and an axis for each of its symbols.
fn formula(
    ir: &Ir,
    id: ValueId,
    sources: &FxHashMap<(Dim, Device), (ValueId, usize)>,
) -> Option<(Formula, Vec<ValueId>)> {
    let (fact, elements) = (&ir[id].fact, ir.prim(id).and(ir[id].fact.elements.as_deref())?);
    let mut symbols: Vec<Symbol> =
        elements.iter().flat_map(|element| element.terms()).map(|(symbol, _)| symbol).collect();
    symbols.sort_unstable();
    symbols.dedup();
    let source = |&symbol: &Symbol| {
        sources.get(&(Dim::symbol(symbol), ir[id].device)).map(|&(feed, axis)| (feed, (symbol, axis)))
    };
    let (feeds, symbols) = symbols.iter().map(source).collect::<Option<_>>()?;
    Some((Formula { dtype: fact.dtype, shape: fact.shape()?, elements: elements.to_vec(), symbols }, feeds))
}
