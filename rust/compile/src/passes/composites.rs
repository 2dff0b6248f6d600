//! The ways in which models spell softmax, normalisation, rotary embedding and attention.

use std::sync::LazyLock;

use hilt_core::prim::{Composite, Elementwise, Reduction};
use hilt_core::{Cancel, Dim, Prim, Result, UNKNOWN};
use hilt_graph::trace::ValueId;

use crate::Ir;
use crate::pattern::{Match, Pattern, any, exactly, number, prim, step, steps_from, value};
use crate::rewrite::{Fused, Fusion, rewrite};

/// At each entry, the first that fits is applied, and then all are tried again.
static FUSIONS: LazyLock<Vec<Fusion>> = LazyLock::new(|| {
    vec![
        softmax(),
        normalization(true),
        normalization(false),
        affine(),
        rotary(),
        attention(),
        scaled_keys(),
        grouped_heads(),
    ]
});

pub(super) fn fuse(ir: &mut Ir, _: &Cancel) -> Result<()> {
    rewrite(ir, &FUSIONS);
    Ok(())
}

fn softmax() -> Fusion {
    let x = any();
    let powers = (x - kept(reduced(Reduction::Max, x))).exp();
    let total = kept(reduced(Reduction::Sum, powers));
    let shares = (powers / total).or(powers * (exactly(1.0) / total));
    Fusion::new("softmax", shares, move |m| composite(Composite::Softmax, [m[x]]))
}

fn normalization(centred: bool) -> Fusion {
    let (x, epsilon) = (any(), number());
    let y = if centred { x - mean(x) } else { x };
    let square = mean(y * y) + epsilon;
    let inverse = (exactly(1.0) / square.sqrt()).or(step(Elementwise::Pow, &[square, exactly(-0.5)]));
    Fusion::new("normalisation", (y / square.sqrt()).or(y * inverse), move |m| {
        composite(Composite::Normalize { centred, epsilon: m.number(epsilon)?.to_bits() }, [m[x]])
    })
}

/// A normalisation's scale, and then its bias.
fn affine() -> Fusion {
    let with = |count| prim(move |prim, operands| is_normalization(prim) && operands == count, &[]);
    let (plain, scaled, vector) = (with(1), with(2), any());
    Fusion::new("normalisation's scale and bias", (plain * vector).or(scaled + vector), move |m| {
        let inner = m.get(plain).or(m.get(scaled))?;
        let fits = matches!(dims(m, m[vector]), &[len] if len.is(width(m, inner)));
        fits.then_some(Fused::new(
            m.ir.prim(inner)?.clone(),
            m.ir[inner].operands.iter().copied().chain([m[vector]]),
        ))
    })
}

fn rotary() -> Fusion {
    let [x, cos, sin, a, b] = [(); 5].map(|()| any());
    let joined = prim(|prim, parts| matches!(prim, Prim::Concat { .. }) && parts == 2, &[-a, b]);
    let turned = joined.when(is_along_last_axis, "it does not turn the last axis");
    let has_whole_rows =
        move |m: &Match, _| [x, cos, sin].iter().all(|&part| width(m, m[part]).is(width(m, m[turned])));
    let pattern =
        (x * cos + turned * sin).when(has_whole_rows, "its operands are not known to have rows of one size");
    Fusion::new("rotary embedding", pattern, move |m| {
        // Either factor matches `x`, but the result is laid out like it, so it should not be the broadcast one.
        let axes = |part| dims(m, m[part]).iter().filter(|size| **size != 1).count();
        let [x, cos] = if axes(x) < axes(cos) { [cos, x] } else { [x, cos] };
        composite(Composite::Rotary, [x, cos, sin, a, b].map(|part| m[part]))
    })
}

fn attention() -> Fusion {
    let computed = || {
        any().when(
            |m, id| m.ir[id].fact.value.is_none(),
            "its keys or values are constants, which are better packed",
        )
    };
    let (queries, keys, values) = (any(), computed(), computed());
    let scores = steps_from(queries.matmul(keys));
    let softmax = prim(|prim, _| *prim == Prim::Composite(Composite::Softmax), &[scores]);
    let weights = steps_from(softmax);
    let program = move |m: &Match, chain| {
        let (source, steps) = m.steps(chain);
        let (program, inputs) = m.ir.program(Some(source), &steps);
        ((!steps.is_empty()).then_some(program), inputs[1..].to_vec())
    };
    // A row must not be stretched once it sums to 1.
    let is_by_rows = move |m: &Match, _| {
        program(m, weights).1.iter().all(|&other| dims(m, other).last().is_none_or(|size| *size == 1))
    };
    let pattern =
        weights.matmul(values).when(is_by_rows, "after the softmax, its weights are changed one by one");
    Fusion::new("attention", pattern, move |m| {
        let [(before, masks), (after, others)] = [scores, weights].map(|chain| program(m, chain));
        let operands = [m[queries], m[keys], m[values]].into_iter().chain(masks).chain(others);
        composite(Composite::Attention { programs: [before, after], grouped: false }, operands)
    })
}

/// Leaving the keys' factor to the kernel saves a copy of a cache.
fn scaled_keys() -> Fusion {
    let (keys, factor) =
        (any(), value(|ir, id| ir[id].fact.count() == Some(1) && ir[id].fact.rank() <= Some(1)));
    let is_unscaled = |prim: &Prim, operands| match prim {
        Prim::Composite(Composite::Attention { programs, .. }) => {
            operands == programs.iter().flatten().fold(3, |count, program| count + program.inputs - 1)
        }
        _ => false,
    };
    let whole = prim(is_unscaled, &[any(), keys * factor]);
    let build = move |m: &Match| {
        let mut operands = m.ir[m[whole]].operands.clone();
        operands[1] = m[keys];
        Some(Fused::new(m.ir.prim(m[whole])?.clone(), operands.into_iter().chain([m[factor]])))
    };
    Fusion::new("attention's scale", whole, build).sharing()
}

/// So does reading each head of the keys and values where it is, rather than repeating it for several queries.
fn grouped_heads() -> Fusion {
    let (queries, keys, values) = (any(), any(), any());
    let repeated = move |x: Pattern| {
        let spread = prim(|prim, _| matches!(prim, Prim::Broadcast { .. }), &[x]);
        let repeats = move |m: &Match, id: ValueId| {
            let asked = m.ir[m.ir[id].operands[1]].fact.each().unwrap_or_default();
            repeats_heads([m[x], m[spread], id, m[queries]].map(|id| dims(m, id)), &asked)
        };
        let merged = prim(|prim, _| *prim == Prim::Reshape, &[spread]);
        merged.when(repeats, "its keys and values are not known to be repeated head by head")
    };
    let swaps =
        |prim: &Prim, _| matches!(prim, Prim::Transpose(order) if *prim == swapping_last(order.len()));
    let transposed = prim(swaps, &[repeated(keys)]);
    let is_ungrouped =
        |prim: &Prim, _| matches!(prim, Prim::Composite(Composite::Attention { grouped: false, .. }));
    let whole = prim(is_ungrouped, &[queries, transposed.or(repeated(keys)), repeated(values)]);
    let build = move |m: &Match| {
        let Prim::Composite(Composite::Attention { programs, .. }) = m.ir.prim(m[whole])?.clone() else {
            return None;
        };
        let heads = |x: Pattern| Some(Prim::Squeeze([dims(m, m[x]).len().checked_sub(3)?][..].into()));
        let operands =
            [m[queries], m[keys], m[values]].into_iter().chain(m.ir[m[whole]].operands[3..].iter().copied());
        let fused = composite(Composite::Attention { programs, grouped: true }, operands)?;
        let fused = fused.viewing(1, heads(keys)?).viewing(2, heads(values)?);
        Some(
            m.get(transposed)
                .into_iter()
                .fold(fused, |fused, id| fused.viewing(1, swapping_last(dims(m, id).len()))),
        )
    };
    Fusion::new("attention's groups of heads", whole, build).sharing()
}

/// Whether `[.., groups, 1, rows, columns]` is spread along its 1, and that merged into as many heads as the queries have.
/// The merging has `asked` for these sizes.
fn repeats_heads([x, spread, merged, queries]: [&[Dim]; 4], asked: &[Dim]) -> bool {
    let ([batch @ .., groups, one, rows, columns], [.., times, _, _], [.., heads, _, _]) =
        (x, spread, queries)
    else {
        return false;
    };
    let same = |a: &[Dim], b: &[Dim]| a.iter().zip(b).filter(|(a, b)| a.is(**b)).count();
    let with = |middle: &[Dim]| [batch, middle, &[*rows, *columns]].concat();
    let is_spread =
        *one == 1 && spread.len() == x.len() && same(spread, &with(&[*groups, *times])) == x.len();
    // A size of a matrix that the reshape leaves open follows from all the others.
    let (wanted, outer) = (with(&[*groups * *times]), batch.len() + 1);
    let is_merged = merged.len() == wanted.len()
        && same(&merged[..outer], &wanted) == outer
        && (outer..merged.len())
            .all(|axis| merged[axis].is(wanted[axis]) || asked.get(axis).is_some_and(|size| *size == -1));
    is_spread && is_merged && heads.is(*groups * *times)
}

fn composite(composite: Composite, operands: impl IntoIterator<Item = ValueId>) -> Option<Fused> {
    Some(Fused::new(Prim::Composite(composite), operands))
}

fn is_normalization(prim: &Prim) -> bool {
    matches!(prim, Prim::Composite(Composite::Normalize { .. }))
}

/// The transposition of matrices.
fn swapping_last(rank: usize) -> Prim {
    let first = rank.saturating_sub(2);
    Prim::Transpose((0..first).chain((first..rank).rev()).collect())
}

fn dims<'a>(m: &Match<'a>, id: ValueId) -> &'a [Dim] {
    m.ir[id].fact.dims.as_deref().unwrap_or(&[UNKNOWN])
}

/// The size of the last axis.
fn width(m: &Match, id: ValueId) -> Dim {
    dims(m, id).last().copied().unwrap_or(UNKNOWN)
}

/// Whether `id` reduces, adds or joins along the last axis, and no other.
fn is_along_last_axis(m: &Match, id: ValueId) -> bool {
    let (axes, whole) = match m.ir.prim(id) {
        Some(Prim::Reduce { axes, .. }) => (&axes[..], m.ir[id].operands[0]),
        Some(Prim::Unsqueeze(axes)) => (&axes[..], id),
        Some(Prim::Concat { axis }) => (std::slice::from_ref(axis), id),
        _ => return false,
    };
    matches!(axes, &[axis] if m.ir[whole].fact.rank() == Some(axis + 1))
}

/// A reduction of the last axis of `x`.
fn reduced(wanted: Reduction, x: Pattern) -> Pattern {
    let reduction = prim(move |prim, _| matches!(prim, Prim::Reduce { kind, .. } if *kind == wanted), &[x]);
    reduction.when(is_along_last_axis, "it is not along the last axis alone")
}

/// `x` with a last axis of size 1, as a reduction that keeps its axis leaves.
fn kept(x: Pattern) -> Pattern {
    prim(|prim, _| matches!(prim, Prim::Unsqueeze(_)), &[x])
        .when(is_along_last_axis, "it is not along the last axis alone")
}

/// The mean of the last axis of `x`, which it keeps.
fn mean(x: Pattern) -> Pattern {
    let (sum, count, share) = (reduced(Reduction::Sum, x), any(), any());
    let is_width = move |m: &Match, _| {
        width(m, m[x]).get().is_some_and(|size| match m.get(count) {
            Some(_) => m.number(count) == Some(size as f32),
            None => m.number(share) == Some(1.0 / size as f32),
        })
    };
    let divided = |sum: Pattern| (sum / count).or(sum * share);
    kept(divided(sum))
        .or(divided(kept(sum)))
        .when(is_width, "its sum is not divided by a constant that is the size of the last axis")
}
