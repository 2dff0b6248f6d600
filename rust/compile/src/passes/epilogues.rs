//! A map that alone reads a product, directly or through views, is offered to that product, to be applied while the
//! result is in cache. Whether the map goes through it in step depends on strides, so binding has the last word.

use hilt_core::{Cancel, Prim, Result};
use hilt_graph::trace::ValueId;

use crate::{Ir, Reason, Refusal};

/// The most views that are looked through.
const MAX_VIEWS: usize = 8;

pub(super) fn offer(ir: &mut Ir, _: &Cancel) -> Result<()> {
    for id in ir.order() {
        let Some(Prim::Map(program)) = ir.prim(id) else { continue };
        if ir.has_objects(id) || program.only_step().is_some_and(|op| op.can_fail(ir[id].fact.dtype)) {
            continue;
        }
        let ways = ir[id]
            .operands
            .iter()
            .enumerate()
            .filter_map(|(index, &operand)| Some((index, way_to_product(ir, id, operand)?)));
        let (private, shared): (Vec<_>, Vec<_>) = ways
            .map(|(index, way)| (index, way[way.len() - 1], obstacle(ir, &way)))
            .partition(|way| way.2.is_none());
        // Of two products, the later takes it, as the other's result must be there by then.
        match (private.into_iter().max_by_key(|way| ir.origin(way.1)), shared.into_iter().next()) {
            (Some((index, ..)), _) => ir.notes[id].epilogue_of = Some(index),
            (None, Some((.., Some(reason)))) => {
                ir.refusals.push(Refusal { fusion: "epilogue", value: id, node: ir[id].node, reason })
            }
            _ => {}
        }
    }
    Ok(())
}

/// `map`, the views from its `operand` on, and the product that they lead to, if its target could apply the map.
fn way_to_product(ir: &Ir, map: ValueId, operand: ValueId) -> Option<Vec<ValueId>> {
    let mut way = vec![map, operand];
    while way.len() < MAX_VIEWS && keeps_every_element(ir, way[way.len() - 1]) {
        way.push(ir[way[way.len() - 1]].operands[0]);
    }
    let product = way[way.len() - 1];
    matches!(ir.prim(product)?, Prim::MatMul | Prim::Conv(_)).then_some(())?;
    let (dtypes, others) = (
        [ir[product].operands[0], product].map(|id| ir[id].fact.dtype),
        ir[map].operands.iter().filter(|&&other| other != operand),
    );
    (ir.are_together(product, map)
        && ir[map].target.takes_epilogue(dtypes, ir[map].fact.dtype, others.count()))
    .then_some(way)
}

/// Whether `id` is a view that may have all of its operand.
fn keeps_every_element(ir: &Ir, id: ValueId) -> bool {
    match ir.prim(id) {
        Some(&Prim::Slice { axis, .. } | &Prim::Take { axis }) => {
            let size = |id: ValueId| ir[id].fact.dims.as_ref().and_then(|dims| dims.get(axis)?.get());
            let (whole, part) = (
                size(ir[id].operands[0]),
                if ir.prim(id) == Some(&Prim::Take { axis }) { Some(1) } else { size(id) },
            );
            whole.zip(part).is_none_or(|(whole, part)| whole == part)
        }
        prim => prim.is_some_and(Prim::is_view),
    }
}

/// What else needs the elements of anything on the `way`. A shape can be known without them.
fn obstacle(ir: &Ir, way: &[ValueId]) -> Option<Reason> {
    let allowed = |reader: ValueId, other: ValueId| other == reader || ir.prim(other) == Some(&Prim::Shape);
    way.windows(2).find_map(|pair| Reason::shared(ir, pair[1], |other| allowed(pair[0], other)))
}
