//! Following the elements of small integer tensors, so that `reshape(x, [shape(x)[0], 5])` keeps both its sizes.

use hilt_core::prim::{Elementwise, Reduction};
use hilt_core::{Cancel, DType, Dim, Fact, Layout, Prim, Tensor, UNKNOWN};
use hilt_cpu::Cpu;

use super::is_small;

fn is_followed(fact: &Fact) -> bool {
    matches!(fact.dtype, DType::I32 | DType::I64 | DType::Bool) && is_small(fact)
}

/// The elements of `prim`, which moves those of its first `count` operands.
fn moved(prim: &Prim, operands: &[&Fact], count: usize) -> Option<Vec<Dim>> {
    let (mut all, mut values) = (Vec::new(), Vec::new());
    for operand in &operands[..count] {
        let first = all.len() as i64;
        all.extend(operand.each()?);
        values.push(Tensor::from_slice(&operand.shape()?, &Vec::from_iter(first..all.len() as i64)).ok()?);
    }
    for operand in &operands[count..] {
        values.push(operand.value.clone()?);
    }
    let positions = Cpu::plain().evaluate(prim, &values, &Cancel::default()).ok()?.to_ints().ok()?;
    Some(positions.into_iter().map(|position| all[position as usize]).collect())
}

fn step(op: Elementwise, x: &[Dim], dtype: DType) -> Dim {
    use Elementwise::*;
    let truth = |holds: bool, fails: bool| if holds || fails { i64::from(holds).into() } else { UNKNOWN };
    let less = |a: Dim, b: Dim| (a + 1).is_at_most(b);
    match (op, x) {
        (Cast(DType::I32 | DType::I64), &[a]) => a,
        (Neg, &[a]) => a * -1,
        (Add, &[a, b]) => a + b,
        (Sub, &[a, b]) => a - b,
        (Mul, &[a, b]) => a * b,
        (Div | FloorDiv, &[a, b]) => b.get().map_or(UNKNOWN, |b| a.divided(b)),
        (Max | Min, &[a, b]) if a.is_at_most(b) || b.is_at_most(a) => {
            if a.is_at_most(b) == (op == Max) {
                b
            } else {
                a
            }
        }
        (Equal, &[a, b]) => truth(a.is(b), less(a, b) || less(b, a)),
        (Less, &[a, b]) => truth(less(a, b), b.is_at_most(a)),
        (LessEqual, &[a, b]) => truth(a.is_at_most(b), less(b, a)),
        (BitAnd, &[a, b]) if a == 0 || b == 0 => 0.into(),
        (BitOr, &[a, b]) if dtype == DType::Bool && (a == 1 || b == 1) => 1.into(),
        (Select, &[condition, a, b]) if condition == 1 || a.is(b) => a,
        (Select, &[condition, _, b]) if condition == 0 => b,
        _ => UNKNOWN,
    }
}

fn computed(op: Elementwise, operands: &[&Fact], shape: &[usize], dtype: DType) -> Option<Vec<Dim>> {
    let stretched = |fact: &&Fact| Some((fact.each()?, Layout::dense(&fact.shape()?).broadcast(shape)));
    let operands: Vec<_> = operands.iter().map(stretched).collect::<Option<_>>()?;
    let at = |index: usize| {
        let x = operands.iter().map(|(elements, layout)| elements[layout.position(index) as usize]);
        step(op, &x.collect::<Vec<_>>(), dtype)
    };
    let elements: Vec<Dim> = (0..shape.iter().product()).map(at).collect();
    (matches!(op, Elementwise::Cast(_)) || elements.iter().any(|&each| each != UNKNOWN)).then_some(elements)
}

fn follow(prim: &Prim, operands: &[&Fact], result: &Fact) -> Option<Vec<Dim>> {
    let count = match prim {
        Prim::Shape => return Some(operands[0].dims.as_ref()?.to_vec()),
        Prim::Concat { .. } | Prim::Map(_) => operands.len(),
        Prim::Reduce { kind: Reduction::Prod, .. } if result.count() == Some(1) => 1,
        _ if prim.is_view() || matches!(prim, Prim::Gather { .. }) => 1,
        _ => return None,
    };
    let is_opaque = |fact: &&Fact| fact.value.is_none() && fact.elements.is_none();
    if !operands[..count].iter().copied().all(is_followed) || operands[..count].iter().all(is_opaque) {
        return None;
    }
    match prim {
        Prim::Map(program) => computed(program.only_step()?, operands, &result.shape()?, result.dtype),
        Prim::Reduce { .. } => {
            Some(vec![operands[0].each()?.into_iter().fold(Dim::from(1), |all, each| all * each)])
                .filter(|all| all[0] != UNKNOWN)
        }
        _ => moved(prim, operands, count),
    }
}

/// An `int32` wraps, so only what is far from doing that is followed.
fn narrowed(element: Dim) -> Dim {
    let fits = match element.get() {
        Some(number) => i32::try_from(number).is_ok(),
        None => {
            let offset =
                element.terms().fold(element, |rest, (symbol, factor)| rest - Dim::symbol(symbol) * factor);
            element.terms().all(|(_, factor)| factor.abs() == 1)
                && offset.get().is_some_and(|offset| i16::try_from(offset).is_ok())
        }
    };
    if fits { element } else { UNKNOWN }
}

/// Fills in the value of `result`, or what is known of its elements.
pub(super) fn propagate(prim: &Prim, operands: &[&Fact], result: &mut Fact) {
    let Some(mut elements) = is_followed(result).then(|| follow(prim, operands, result)).flatten() else {
        return;
    };
    if result.dtype == DType::I32 {
        elements.iter_mut().for_each(|element| *element = narrowed(*element));
    }
    let Some(numbers) = elements.iter().map(Dim::get).collect::<Option<Vec<i64>>>() else {
        return result.elements = Some(elements.into());
    };
    let wide = Tensor::from_slice(&result.shape().unwrap_or_default(), &numbers);
    let cast = Prim::elementwise(Elementwise::Cast(result.dtype));
    result.value = match result.dtype {
        DType::I64 => wide.ok(),
        _ => wide.and_then(|wide| Cpu::plain().evaluate(&cast, &[wide], &Cancel::default())).ok(),
    };
}
