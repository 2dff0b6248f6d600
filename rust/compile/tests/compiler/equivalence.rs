//! Any subset of the passes gives the values that the primitives alone do.

use hilt_compile::PASSES;
use hilt_core::prim::{Composite, Reduction};
use hilt_core::{Primitives, Tensor};
use hilt_graph::Val;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::harness::{Program, assert_close, data, dense, weights};

const WIDTH: usize = 32;
/// Activations, and a cache of two heads.
pub const FEEDS: [&str; 2] = ["batch new 32", "batch 2 past 8"];
const KINDS: usize = 14;

pub fn feeds([batch, new, past]: [usize; 3]) -> [Tensor; 2] {
    [data(&[batch, new, WIDTH], new), data(&[batch, 2, past, 8], past)]
}

/// A layer: its kind, two earlier values to start from, and whether its result is fetched.
pub type Layer = (usize, usize, usize, bool);

pub fn layers() -> impl Strategy<Value = Vec<Layer>> {
    prop::collection::vec((0..KINDS, 0..2usize, 0..4usize, prop::bool::weighted(0.12)), 1..9)
}

fn heads(x: Val, count: i64) -> Val {
    x.resized(&[x.dim(0), x.dim(1), x.trace.int(count), x.trace.int(-1)]).transpose([0, 2, 1, 3])
}

/// Causal attention with grouped heads, as an export spells it. Also gives the longer cache.
fn attention<'a>(x: Val<'a>, cache: Val<'a>) -> [Val<'a>; 2] {
    let (trace, queries) = (x.trace, heads(dense(x, WIDTH), 4));
    let joined = trace.concat(&[cache, heads(dense(x, 16), 2)], 2);
    let [batch, steps, size] = [0, 2, 3].map(|axis| joined.dim(axis));
    let spread =
        joined.unsqueeze(&[2]).broadcast(trace.vector(&[batch, trace.int(2), trace.int(2), steps, size]));
    let repeated = spread.resized(&[batch, trace.int(4), steps, size]);
    let is_seen = steps.iota().less_equal((x.dim(1).iota() + cache.dim(2)).unsqueeze(&[1]));
    let scores =
        is_seen.select(queries.matmul(repeated.transpose_matrix().unwrap() * 0.1), f64::NEG_INFINITY);
    let mixed = scores.defined_as(&Composite::Softmax, &[]).unwrap().matmul(repeated);
    [mixed.transpose([0, 2, 1, 3]).resized(&[batch, x.dim(1), trace.int(WIDTH as i64)]), joined]
}

/// The results of `layers`, of which the last has a part selected in one of several ways.
pub fn model<'a>(feeds: &[Val<'a>], layers: &[Layer], selection: usize) -> Vec<Val<'a>> {
    let (trace, mut values, mut results) = (feeds[0].trace, vec![feeds[0]], Vec::new());
    let defined = |x: Val<'a>, composite, others: &[Val<'a>]| x.defined_as(&composite, others).unwrap();
    for &(kind, first, second, is_fetched) in layers {
        let [x, y] = [first, second].map(|back| values[values.len().saturating_sub(back + 1)]);
        let (vector, layer) = (|| weights(x, &[WIDTH]), |x| dense(x, WIDTH));
        let normalize = |centred| Composite::Normalize { centred, epsilon: 0.1f32.to_bits() };
        let half = |start: i64| x.slice(2, trace.int(start), trace.int(start + 16), 1);
        let value = match kind {
            0 => (layer(x) + vector()) * 0.2,
            1 => (layer(x) * 0.1).tanh() + y,
            2 => (layer(x) * 0.2).sigmoid() * layer(x) * 0.2,
            3 => {
                ((dense(x, 5) + weights(x, &[5])) * 0.1).reduce_keeping(Reduction::Sum, &[2]) * 0.1
                    + (layer(x) + vector()) * 0.1
            }
            4 => defined(x, Composite::Softmax, &[]) + y * 0.5,
            5 => defined(x, normalize(true), &[vector(), vector()]),
            6 => defined(x, normalize(false), &[vector()]),
            7 => defined(x, Composite::Rotary, &[y.cos(), y.sin(), half(16), half(0)]),
            8 | 9 => {
                let [mixed, cache] = attention(x * 0.3, feeds[1]);
                results.extend((kind == 9).then_some(cache));
                mixed * 0.5 + y * 0.5
            }
            10 => x * y * 0.3 - x.sin(),
            11 => x - x.mean(&[1]).unsqueeze(&[1]) * 0.5,
            12 => layer(x.resized(&[trace.int(-1), trace.int(WIDTH as i64)])).reshape(x.shape()) * 0.1 + y,
            _ => layer(x.transpose([1, 0, 2])).transpose([1, 0, 2]).relu() * 0.2,
        };
        values.push(value);
        results.extend(is_fetched.then_some(value));
    }
    let (y, int) = (values[values.len() - 1], |number| trace.int(number));
    results.push(match selection {
        0 => y.take(1, int(-1)),
        1 => y.take(0, int(0)).take(0, int(-1)),
        2 => y.slice(1, int(-2), int(i64::MAX), 1),
        3 => y.slice(1, int(-1), int(-100), -2),
        4 => y.gather(trace.ints(&[-1]), 1, 0, true),
        5 => y.gather(y.dim(1) - 1.0, 1, 0, false),
        6 => y.take(2, int(3)),
        _ => y,
    });
    results
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_subset_of_the_passes_gives_the_same_values(
        layers in layers(),
        selection in 0..8usize,
        chosen in [prop::bool::weighted(0.7); PASSES.len()],
        sizes in [1..3usize, 1..20, 0..12],
    ) {
        let names: Vec<&str> = PASSES.iter().zip(chosen).filter(|(_, is_chosen)| *is_chosen).map(|(pass, _)| pass.0).collect();
        let expected = Program::for_target(&Primitives, &FEEDS, |x| model(x, &layers, selection)).runner().run(&feeds(sizes));
        let program = Program::new(&FEEDS, |x| model(x, &layers, selection)).after(&names);
        assert_close(&program.runner().run(&feeds(sizes)), &expected, 1e-5, &program.ir);
    }
}
