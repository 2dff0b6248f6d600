//! What each pass makes of a small trace, and what it must leave.

use hilt_compile::{Listing, Reason};
use hilt_core::prim::{Composite, Reduction};
use hilt_core::{DType, Prim, Primitives};
use hilt_graph::{NodeId, Val};

use crate::harness::{Program, assert_close, data, dense, node, weights};

#[track_caller]
fn check(program: &Program, expected: &str) {
    let expected: String = expected.trim().lines().map(|line| format!("{}\n", line.trim())).collect();
    assert!(program.ir.to_string() == expected, "the IR is\n{}", program.ir);
}

/// That `body` fuses into `expected`, and gives the values that it does unfused. Each named size is 3.
#[track_caller]
fn check_fused(feeds: &[&str], body: impl for<'a> Fn(&[Val<'a>]) -> Val<'a>, expected: &str) {
    let [plain, fused] =
        [&[][..], &["composites"]].map(|passes| Program::new(feeds, |x| vec![body(x)]).after(passes));
    check(&fused, expected);
    let shape = |feed: &str| Vec::from_iter(feed.split_whitespace().map(|size| size.parse().unwrap_or(3)));
    let inputs = Vec::from_iter(feeds.iter().zip(0..).map(|(feed, seed)| data(&shape(feed), seed)));
    assert_close(&fused.runner().run(&inputs), &plain.runner().run(&inputs), 1e-5, &fused.ir);
}

fn refusals(program: &Program) -> Vec<(&'static str, Reason)> {
    Listing::new(&program.ir).refusals.into_iter().map(|refusal| (refusal.fusion, refusal.reason)).collect()
}

fn softmax(x: Val) -> Val {
    x.defined_as(&Composite::Softmax, &[]).unwrap()
}

fn last(x: Val, axis: usize) -> Val {
    x.take(axis, x.trace.int(-1))
}

#[test]
fn a_size_is_taken_from_the_feeds() {
    let program = Program::new(&["n 4", "m 4"], |x| {
        let joined = x[0].trace.concat(x, 0);
        vec![(joined.dim(0) * 2.0 + 1.0).iota(), joined]
    });
    check(
        &program.after(&["sizes"]),
        "%0 = concat[0](x0, x1): [s0 + s1, 4]
         %1 = [2 * s0 + 2 * s1 + 1] of (x0, x1): []
         %2 = iota(%1): [2 * s0 + 2 * s1 + 1]",
    );
}

#[test]
fn a_size_is_read_from_a_tensor_that_nothing_else_would_check() {
    let program = Program::new(&["n 4", "m 4"], |x| vec![x[0].trace.concat(x, 0).dim(0).iota()]);
    check(
        &program.after(&["sizes"]),
        "%0 = concat[0](x0, x1): [s0 + s1, 4]
         %1 = shape(%0): [2]
         %2 = take[0](%1, 0): []
         %3 = iota(%2): [s0 + s1]",
    );
}

#[test]
fn another_size_is_taken_from_the_first_value_that_has_it() {
    let program = Program::new(&["n 4", "m 4"], |x| {
        let sum = x[0] + x[1];
        vec![sum.dim(0).iota() + sum.tanh().dim(0).iota(), sum.tanh()]
    });
    check(
        &program.after(&["sizes"]),
        "%0 = {add}(x0, x1): [s2, 4]
         %1 = shape(%0): [2]
         %2 = take[0](%1, 0): []
         %3 = iota(%2): [s2]
         %4 = {tanh}(%0): [s2, 4]
         %5 = {add}(%3, %3): [s2]",
    );
}

#[test]
fn sizes_are_sums_and_survive_reshapes() {
    let program = Program::new(&["b past 8", "b new 8"], |x| {
        let joined = x[0].trace.concat(x, 1);
        vec![joined.resized(&[joined.dim(0), joined.dim(1), x[0].trace.int(-1), x[0].trace.int(2)])]
    });
    assert!(program.ir.to_string().ends_with(": [s0, s1 + s2, 4, 2]\n"), "{}", program.ir);
}

#[test]
fn a_softmax_is_found() {
    let program = Program::new(&["n 8"], |x| vec![softmax(x[0])]);
    check(
        &program,
        "%0 = reduce max[1](x0): [s0]
         %1 = unsqueeze[1](%0): [s0, 1]
         %2 = {sub}(x0, %1): [s0, 8]
         %3 = {exp}(%2): [s0, 8]
         %4 = reduce sum[1](%3): [s0]
         %5 = unsqueeze[1](%4): [s0, 1]
         %6 = {div}(%3, %5): [s0, 8]",
    );
    check(&program.after(&["composites"]), "%0 = softmax(x0): [s0, 8]");
}

#[test]
fn a_softmax_may_multiply_by_a_reciprocal() {
    fn body<'a>(x: &[Val<'a>]) -> Val<'a> {
        let powers = (x[0] - x[0].reduce_keeping(Reduction::Max, &[1])).exp();
        powers * powers.reduce_keeping(Reduction::Sum, &[1]).reciprocal()
    }
    check_fused(&["n 8"], body, "%0 = softmax(x0): [s0, 8]");
}

#[test]
fn a_normalisation_may_multiply_by_a_power() {
    fn scaled(x: Val, exponent: f64) -> Val {
        x * ((x * x).mean(&[1]).unsqueeze(&[1]) + 0.01).pow(x.trace.number(exponent, DType::F32))
    }
    check_fused(&["n 8"], |x| scaled(x[0], -0.5), "%0 = normalize(x0): [s0, 8]");
    let other = Program::new(&["n 8"], |x| vec![scaled(x[0], 0.5)]);
    let before = other.ir.to_string();
    check(&other.after(&["composites"]), &before);
}

#[test]
fn a_mean_may_keep_its_axis_first_or_multiply() {
    let means: [fn(Val, f64) -> Val; 3] = [
        |x, count| x.reduce_keeping(Reduction::Sum, &[1]) / count,
        |x, count| x.reduce_keeping(Reduction::Sum, &[1]) * count.recip(),
        |x, count| (x.reduce(Reduction::Sum, &[1]) * count.recip()).unsqueeze(&[1]),
    ];
    fn normalized(x: Val, mean: fn(Val, f64) -> Val, count: f64) -> Val {
        let y = x - mean(x, count);
        y / (mean(y * y, count) + 0.01).sqrt()
    }
    for mean in means {
        // A twelfth is not exact in binary.
        check_fused(&["n 12"], |x| normalized(x[0], mean, 12.0), "%0 = centred normalize(x0): [s0, 12]");
        let other = Program::new(&["n 12"], |x| vec![normalized(x[0], mean, 11.0)]).after(&["composites"]);
        let reason = "its sum is not divided by a constant that is the size of the last axis";
        assert_eq!(refusals(&other), [("normalisation", Reason::Condition(reason))]);
    }
}

#[test]
fn a_normalisation_takes_its_scale_and_bias() {
    for (centred, name) in [(true, "centred normalize"), (false, "normalize")] {
        let program = Program::new(&["n 8"], |x| {
            let vectors = [weights(x[0], &[8]), weights(x[0], &[8])];
            vec![
                x[0].defined_as(&Composite::Normalize { centred, epsilon: 1e-5f32.to_bits() }, &vectors)
                    .unwrap(),
            ]
        });
        check(&program.after(&["composites"]), &format!("%0 = {name}(x0, float32[8], float32[8]): [s0, 8]"));
    }
}

#[test]
fn a_rotation_is_found() {
    let program = Program::new(&["n 8"; 3], |x| {
        let half = |start: i64| x[0].slice(1, x[0].trace.int(start), x[0].trace.int(start + 4), 1);
        vec![x[0].defined_as(&Composite::Rotary, &[x[1], x[2], half(4), half(0)]).unwrap()]
    });
    check(
        &program.after(&["composites"]),
        "%0 = slice[1](x0, 4, 8): [s0, 4]
         %1 = slice[1](x0, 0, 4): [s0, 4]
         %2 = rotary(x0, x1, x2, %0, %1): [s0, 8]",
    );
}

#[test]
fn a_rotation_tells_its_input_from_its_cosines() {
    for table in ["n 8", "1 n 8"] {
        for [left, right] in [[0, 1], [1, 0]] {
            check_fused(
                &["2 n 8", table, table, "2 n 4", "2 n 4"],
                |x| x[left] * x[right] + x[0].trace.concat(&[-x[3], x[4]], 2) * x[2],
                "%0 = rotary(x0, x1, x2, x3, x4): [2, s0, 8]",
            );
        }
    }
}

#[test]
fn attention_takes_its_mask_its_scale_and_its_groups() {
    let program = Program::new(&["b 6 q 4", "b 2 k 4", "b 2 k 4", "q k"], |x| {
        let [keys, values] = [x[1], x[2]].map(|x| {
            let ([b, k, size], int) = ([0, 2, 3].map(|axis| x.dim(axis)), |size| x.trace.int(size));
            x.unsqueeze(&[2]).broadcast(x.trace.vector(&[b, int(2), int(3), k, size])).resized(&[
                b,
                int(6),
                k,
                size,
            ])
        });
        vec![softmax(x[0].matmul(keys.transpose_matrix().unwrap() * 0.5) * 2.0 + x[3]).matmul(values)]
    });
    check(
        &program.after(&["composites"]),
        "%0 = transpose[0, 1, 3, 2](x1): [s0, 2, 4, s2]
         %1 = grouped attention{mul add}(x0, %0, x2, x3, float32[]): [s0, 6, s1, 4]",
    );
}

#[test]
fn a_near_miss_has_its_reason() {
    fn shared<'a>(x: Val<'a>, other: impl Fn(Val<'a>) -> Val<'a>) -> Vec<Val<'a>> {
        node(x, 1);
        let powers = (x - x.reduce_keeping(Reduction::Max, &[1])).exp();
        node(x, 2);
        let y = powers / powers.reduce_keeping(Reduction::Sum, &[1]);
        node(x, 3);
        vec![y, other(powers)]
    }
    let cases = [
        (Program::new(&["n 8"], |x| shared(x[0], |powers| powers)), Reason::Fetched(NodeId(1))),
        (Program::new(&["n 8"], |x| shared(x[0], Val::log)), Reason::Shared(NodeId(1), NodeId(3))),
        (Program::new(&["n 8"], |x| vec![softmax(x[0].cast(DType::F64))]), Reason::DType(DType::F64)),
        (
            Program::new(&["n 8"], |x| vec![x[0].softmax(0, false)]),
            Reason::Condition("it is not along the last axis alone"),
        ),
    ];
    for (program, reason) in cases {
        let before = program.ir.to_string();
        let program = program.after(&["composites"]);
        check(&program, &before);
        assert_eq!(refusals(&program), [("softmax", reason)]);
    }
}

#[test]
fn a_target_gets_only_what_it_has() {
    let program = Program::for_target(&Primitives, &["n 8", "m 8"], |x| {
        vec![dense(x[0].softmax(1, false), 16).tanh(), x[0].trace.concat(x, 0)]
    });
    check(
        &program.compiled(),
        "%0 = reduce max[1](x0): [s0]
         %1 = unsqueeze[1](%0): [s0, 1]
         %2 = {sub exp}(x0, %1): [s0, 8]
         %3 = reduce sum[1](%2): [s0]
         %4 = unsqueeze[1](%3): [s0, 1]
         %5 = {div}(%2, %4): [s0, 8]
         %6 = matmul(%5, float32[8, 16]): [s0, 16]
         %7 = {tanh}(%6): [s0, 16]
         %8 = concat[0](x0, x1): [s0 + s1, 8]",
    );
}

#[test]
fn a_bias_is_one_entry_for_each_column() {
    let program = Program::new(&["8 8"], |x| {
        [&[8][..], &[1, 8], &[8, 1], &[1, 1, 8]].map(|shape| weights(x[0], shape) + dense(x[0], 8)).to_vec()
    });
    check(
        &program.after(&["biases"]),
        "%0 = matmul(x0, float32[8, 8], float32[8]): [8, 8]
         %1 = matmul(x0, float32[8, 8], float32[1, 8]): [8, 8]
         %2 = matmul(x0, float32[8, 8]): [8, 8]
         %3 = {add}(float32[8, 1], %2): [8, 8]
         %4 = matmul(x0, float32[8, 8]): [8, 8]
         %5 = {add}(float32[1, 1, 8], %4): [1, 8, 8]",
    );
}

#[test]
fn only_the_selected_row_is_computed() {
    let program = Program::new(&["b n 8", "8"], |x| {
        vec![last(dense((x[0] + dense(x[0], 8) * x[1]).softmax(2, false), 100), 1)]
    });
    check(
        &program.after(&["selections"]),
        "%0 = take[1](x0, -1): [s0, 8]
         %1 = unsqueeze[1](%0): [s0, 1, 8]
         %2 = matmul(%1, float32[8, 8]): [s0, 1, 8]
         %3 = {mul}(%2, x1): [s0, 1, 8]
         %4 = {add}(%1, %3): [s0, 1, 8]
         %5 = softmax(%4): [s0, 1, 8]
         %6 = matmul(%5, float32[8, 100]): [s0, 1, 100]
         %7 = squeeze[1](%6): [s0, 100]",
    );
}

#[test]
fn a_gather_and_a_slice_are_pushed_up_too() {
    let gathered =
        Program::new(&["n 8"], |x| vec![dense(x[0], 4).gather(x[0].trace.ints(&[-1]), 0, 0, true)]);
    check(
        &gathered.after(&["selections"]),
        "%0 = gather[0](x0, [-1]): [1, 8]
         %1 = matmul(%0, float32[8, 4]): [1, 4]
         %2 = squeeze[](%1): [1, 4]",
    );
    let sliced = Program::new(&["9 8"], |x| {
        vec![dense(x[0], 4).transpose([1, 0]).slice(1, x[0].trace.int(2), x[0].trace.int(5), 1)]
    });
    check(
        &sliced.after(&["selections"]),
        "%0 = slice[0](x0, 2, 5): [3, 8]
         %1 = matmul(%0, float32[8, 4]): [3, 4]
         %2 = transpose[1, 0](%1): [4, 3]
         %3 = squeeze[](%2): [4, 3]",
    );
}

#[test]
fn a_selection_stops_at_what_mixes_its_axis_or_is_needed_whole() {
    let programs = [
        Program::new(&["n 8"], |x| vec![last(dense(x[0], 8).softmax(1, false), 1)]),
        Program::new(&["n 8"], |x| {
            vec![last(dense(x[0], 8).then(Prim::Scan { axis: 0, exclusive: false, product: false }, &[]), 0)]
        }),
        Program::new(&["n 8"], |x| [dense(x[0], 8)].iter().flat_map(|&y| [y, last(y, 0)]).collect()),
        // Sizes that may differ must fail, although the last rows could be added.
        Program::new(&["n 8", "m 8"], |x| vec![last(dense(x[0], 8) + x[1], 0)]),
        Program::new(&["n 8"], |x| vec![dense(x[0], 8).gather(x[0].trace.ints(&[0; 50]), 0, 0, false)]),
    ];
    for program in programs {
        let before = program.ir.to_string();
        check(&program.after(&["selections"]), &before);
    }
}

#[test]
fn products_of_one_input_become_one() {
    let program =
        Program::new(&["n 8"], |x| vec![dense(x[0], 32).sigmoid() * dense(x[0], 32), dense(x[0], 40)]);
    let program = program.after(&["siblings"]);
    check(
        &program,
        "%0 = concat[1](float32[8, 32], float32[8, 32]): [8, 64]
         %1 = matmul(x0, %0): [s0, 64]
         %2 = slice[1](%1, 0, 32): [s0, 32]
         %3 = {sigmoid}(%2): [s0, 32]
         %4 = slice[1](%1, 32, 64): [s0, 32]
         %5 = {mul}(%3, %4): [s0, 32]
         %6 = matmul(x0, float32[8, 40]): [s0, 40]",
    );
    check(
        &program.after(&["weights"]),
        "%0 = matmul(x0, packed float32[8, 64]): [s0, 64]
         %1 = slice[1](%0, 0, 32): [s0, 32]
         %2 = {sigmoid}(%1): [s0, 32]
         %3 = slice[1](%0, 32, 64): [s0, 32]
         %4 = {mul}(%2, %3): [s0, 32]
         %5 = matmul(x0, packed float32[8, 40]): [s0, 40]",
    );
}

#[test]
fn steps_join_the_program_that_alone_reads_them() {
    let program = Program::new(&["n 8", "8"], |x| {
        let shared = x[0].exp();
        vec![(shared * 2.0 + x[1].sqrt()).tanh(), -shared]
    });
    check(
        &program.after(&["elementwise"]),
        "%0 = {exp}(x0): [s0, 8]
         %1 = {sqrt}(x1): [8]
         %2 = {mul add tanh}(%0, %1): [s0, 8]
         %3 = {neg}(%0): [s0, 8]",
    );
}

#[test]
fn a_map_is_offered_to_the_product_that_it_alone_reads() {
    let program = Program::new(&["n 8"], |x| {
        let shared = dense(x[0], 8);
        node(x[0], 1);
        vec![x[0].unsqueeze(&[0]) + dense(x[0], 8).unsqueeze(&[0]), shared.tanh(), shared]
    });
    let program = program.after(&["epilogues"]);
    check(
        &program,
        "%0 = matmul(x0, float32[8, 8]): [s0, 8]
         %1 = unsqueeze[0](x0): [1, s0, 8]
         %2 = matmul(x0, float32[8, 8]): [s0, 8]
         %3 = unsqueeze[0](%2): [1, s0, 8]
         %4 = {add}(%1, %3): [1, s0, 8], epilogue of %3
         %5 = {tanh}(%0): [s0, 8]",
    );
    assert_eq!(refusals(&program), [("epilogue", Reason::Fetched(NodeId(0)))]);
}

#[test]
fn a_state_that_is_added_to_and_kept_is_an_append() {
    let program = Program::new(&["past 4", "new 4"], |x| {
        let join = |a, b| x[0].trace.concat(&[a, b], 0);
        vec![join(x[0], x[1]), join(x[0].exp(), x[1]), join(x[1], x[0]).exp()]
    });
    check(
        &program.after(&["appends"]),
        "%0 = append[0](x0, x1): [s0 + s1, 4]
         %1 = {exp}(x0): [s0, 4]
         %2 = concat[0](%1, x1): [s0 + s1, 4]
         %3 = concat[0](x1, x0): [s0 + s1, 4]
         %4 = {exp}(%3): [s0 + s1, 4]",
    );
}

#[test]
fn weights_are_packed_once_unless_they_are_too_narrow() {
    let program = Program::new(&["n 32"], |x| {
        let tied = weights(x[0], &[32, 32]);
        vec![dense(x[0].matmul(tied).matmul(tied), 1)]
    });
    check(
        &program.after(&["weights"]),
        "%0 = matmul(x0, packed float32[32, 32]): [s0, 32]
         %1 = matmul(%0, packed float32[32, 32]): [s0, 32]
         %2 = matmul(%1, float32[32, 1]): [s0, 1]",
    );
}
