//! A binding that is revised for other sizes is as good as a new one, and costs less.

use hilt_graph::Val;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::equivalence::{FEEDS, feeds, layers, model};
use crate::harness::{Program, assert_close, data, dense};

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_revised_binding_gives_what_a_new_one_does(
        layers in layers(),
        selection in 0..8usize,
        changes in prop::collection::vec((0..3usize, prop_oneof![4 => 0..4usize, 2 => 0..30usize, 1 => 0..300usize]), 2..9),
    ) {
        let program = Program::new(&FEEDS, |x| model(x, &layers, selection)).compiled();
        let (mut revised, mut sizes) = (program.runner(), [1, 2, 3]);
        for (axis, size) in changes {
            sizes[axis] = [size % 3 + 1, size % 40 + 1, size][axis];
            assert_close(&revised.run(&feeds(sizes)), &program.runner().run(&feeds(sizes)), 0.0, &program.ir);
        }
    }
}

/// Layers that do not depend on the length of a cache, around an append to that.
fn step<'a>(x: &[Val<'a>]) -> Vec<Val<'a>> {
    let row = (0..5).fold(x[1], |row, _| dense(row, 256).tanh());
    vec![x[0].trace.concat(&[x[0], row], 0), dense(row, 256)]
}

#[test]
fn only_the_launches_that_a_size_touches_are_prepared_again() {
    let mut runner = Program::new(&["past 256", "1 256"], step).compiled().runner();
    let mut prepared = |past: usize| {
        runner.run(&[data(&[past, 256], 1), data(&[1, 256], 2)]);
        runner.binder.as_ref().unwrap().binding.prepared
    };
    // Past twice the size that memory was planned for, it is planned again.
    assert_eq!([100, 101, 150, 201, 202, 203].map(&mut prepared), [7, 1, 1, 1, 7, 1]);
}

#[test]
fn an_append_writes_into_the_room_that_no_other_has_claimed() {
    let mut runner = Program::new(&["past 256", "1 256"], step).compiled().runner();
    let mut append = |cache, seed| runner.run(&[cache, data(&[1, 256], seed)]).swap_remove(0);
    let first = append(data(&[20, 256], 1), 2);
    let (second, fork) = (append(first.clone(), 3), append(first.clone(), 4));
    assert!(second.as_ptr() == first.as_ptr() && fork.as_ptr() != first.as_ptr());
    let [first, second, fork] = [first, second, fork].map(|cache| cache.to_vec::<f32>().unwrap());
    assert!(second.starts_with(&first) && fork.starts_with(&first) && second != fork);
}
