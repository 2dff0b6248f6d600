//! The kernels that move, pick, pool and transform, on each instruction set and in any order of memory, against plain
//! loops in `f64`.

use std::f64::consts::TAU;
use std::sync::Arc;

use hilt_core::prim::{Composite, Elementwise, Program, Reduction, Window};
use hilt_core::schedule::{Operand, Scheduler};
use hilt_core::{Backend, Cancel, Layout, Prim, Scalar, Shape, Tensor};
use hilt_cpu::{Cpu, InstructionSet};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn hash(index: usize, seed: usize) -> usize {
    let mix = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix((index * 1009 + seed) as u64)) >> 33) as usize
}

/// The order of axes that `seed` picks.
fn order(rank: usize, seed: usize) -> Vec<usize> {
    let mut left: Vec<usize> = (0..rank).collect();
    (0..rank).map(|place| left.remove(hash(place, seed) % (rank - place))).collect()
}

fn stored<T: Scalar>(shape: &[usize], order: &[usize], value: impl Fn(usize) -> T) -> Tensor {
    let values: Vec<T> = (0..shape.iter().product()).map(value).collect();
    let flat = Tensor::from_slice(&[values.len()], &values).unwrap();
    flat.view(Layout::dense_in_order(shape, order.iter().copied()))
}

/// Small integers, whose sums are exact and which often tie.
fn data(shape: &[usize], seed: usize) -> Tensor {
    stored(shape, &order(shape.len(), seed), |at| (hash(at, seed) % 41) as f32 - 20.0)
}

/// The same with a few that are not finite.
fn wild(shape: &[usize], seed: usize) -> Tensor {
    stored(shape, &order(shape.len(), seed), |at| match hash(at, seed) % 401 {
        0 => f32::NAN,
        1 => f32::INFINITY,
        2 => f32::NEG_INFINITY,
        other => (other % 41) as f32 - 20.0,
    })
}

fn ints(values: &[i64]) -> Tensor {
    Tensor::from_slice(&[values.len()], values).unwrap()
}

fn wide(x: &Tensor) -> Vec<f64> {
    x.to_vec::<f32>().unwrap().into_iter().map(f64::from).collect()
}

/// Every index into `shape`, in row-major order.
fn indices(shape: &[usize]) -> impl Iterator<Item = Shape> + use<> {
    let layout = Layout::dense(shape);
    (0..layout.len()).map(move |at| {
        layout.strides.iter().zip(&layout.shape).map(|(&stride, size)| at / stride as usize % size).collect()
    })
}

/// Reads `x` by index.
fn reader(x: &Tensor) -> impl Fn(&[usize]) -> f64 + use<> {
    let (values, shape) = (wide(x), x.shape().to_vec());
    move |index| values[index.iter().zip(&shape).fold(0, |at, (index, size)| at * size + index)]
}

fn on_each(prim: &Prim, operands: &[Tensor]) -> Vec<(InstructionSet, hilt_core::Result<Tensor>)> {
    let run = |isa| (isa, Cpu::new(isa, None).evaluate(prim, operands, &Cancel::default()));
    InstructionSet::available().into_iter().map(run).collect()
}

/// Each element may be off by `tolerance` times its own size plus `floor`.
fn check(prim: Prim, operands: &[Tensor], expected: impl Iterator<Item = f64>, [tolerance, floor]: [f64; 2]) {
    let expected: Vec<f64> = expected.collect();
    for (isa, result) in on_each(&prim, operands) {
        let actual = wide(&result.unwrap());
        assert_eq!(actual.len(), expected.len());
        for (at, (&a, &b)) in actual.iter().zip(&expected).enumerate() {
            let is_close = b.is_finite() && (a - b).abs() <= tolerance * (b.abs() + floor);
            assert!(
                a == b || (a.is_nan() && b.is_nan()) || is_close,
                "{isa} has {a} for {b} at {at} of {prim:?}"
            );
        }
    }
}

const EXACT: [f64; 2] = [0.0; 2];

fn join(kind: Reduction, values: impl Iterator<Item = f64>) -> f64 {
    match kind {
        Reduction::Sum => values.sum(),
        _ => values.fold(f64::NEG_INFINITY, |a, b| if a.is_nan() || a > b { a } else { b }),
    }
}

fn kinds() -> impl Strategy<Value = Reduction> {
    prop_oneof![Just(Reduction::Sum), Just(Reduction::Max)]
}

/// Sizes around the edges of vectors and tiles.
fn size(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![1..5usize, 1..20usize, 1..most]
}

fn seeds() -> impl Strategy<Value = usize> {
    0..1000usize
}

fn check_copy<T: Scalar>(shape: &[usize], seed: usize, step: isize, value: impl Fn(usize) -> T) {
    let whole = stored(shape, &order(shape.len(), seed), value);
    let (axis, len) = (seed % shape.len(), shape[seed % shape.len()]);
    let (start, count) = (if step < 0 { len - 1 } else { 0 }, len.div_ceil(step.unsigned_abs().max(1)));
    let x = whole.view(whole.layout().slice(axis, start, count, step));
    for isa in InstructionSet::available() {
        let copy = Cpu::new(isa, None).dense(x.clone()).unwrap();
        assert!(
            copy.as_slice::<T>().unwrap() == x.to_vec::<T>().unwrap(),
            "{isa} miscopies {:?}",
            x.layout()
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 160, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn copies(shape in (1..4usize, size(30), size(150), size(150)), seed in seeds(), step in prop_oneof![3 => Just(1), 1 => -2..4isize]) {
        let shape = <[usize; 4]>::from(shape);
        check_copy(&shape, seed, step, |at| at as u32 | 0x7f80_0000);
        check_copy(&shape, seed, step, |at| hash(at, 0) as u8);
        check_copy(&shape[1..], seed, step, |at| at as u16);
        check_copy(&shape[1..], seed, step, |at| at as u64);
    }

    #[test]
    fn concatenations(shape in (size(30), size(100), size(100)), lens in prop::collection::vec(0..12usize, 2..4), axis in 0..3usize, seed in seeds()) {
        let with = |len: usize| { let mut shape = <[usize; 3]>::from(shape); shape[axis] = len; shape };
        let parts: Vec<Tensor> = lens.iter().enumerate().map(|(part, &len)| data(&with(len), seed + part / 2)).collect();
        let readers: Vec<_> = parts.iter().map(reader).collect();
        let entry = |mut index: Shape| {
            let mut part = 0;
            while index[axis] >= lens[part] {
                (index[axis], part) = (index[axis] - lens[part], part + 1);
            }
            readers[part](&index)
        };
        check(Prim::Concat { axis }, &parts, indices(&with(lens.iter().sum())).map(entry), EXACT);
    }

    #[test]
    fn pools(
        shape in (1..3usize, size(40), size(30), size(70)),
        slides in prop::collection::vec((1..6usize, 1..7usize, 0..7usize, size(40)), 1..3),
        (first, kind, seed) in (1..3usize, kinds(), seeds()),
    ) {
        let (mut shape, x) = (<[usize; 4]>::from(shape), wild(&<[usize; 4]>::from(shape), seed));
        let windows: Arc<[Window]> = (first..).zip(&slides).map(|(axis, &(size, stride, ..))| Window { axis, size, stride }).collect();
        (first..).zip(&slides).for_each(|(axis, slide)| shape[axis] = slide.3);
        let (read, sizes) = (reader(&x), Vec::from_iter(slides.iter().map(|slide| slide.0)));
        let entry = |index: Shape| join(kind, indices(&sizes).filter_map(|taps| {
            let mut at = index.clone();
            for ((axis, &(_, stride, before, _)), tap) in (first..).zip(&slides).zip(taps) {
                at[axis] = (at[axis] * stride + tap).checked_sub(before).filter(|&at| at < x.shape()[axis])?;
            }
            Some(read(&at))
        }));
        let (pads, counts): (Vec<_>, Vec<_>) = slides.iter().map(|slide| (slide.2 as i64, slide.3 as i64)).unzip();
        let operands = [x.clone(), ints(&counts), ints(&pads)];
        check(Prim::Composite(Composite::Pool { windows, kind }), &operands, indices(&shape).map(entry), EXACT);
    }

    #[test]
    fn grids(shape in (size(24), size(30), size(60)), counts in (size(40), size(90)), (axis, before, seed) in (0..2usize, 0..3i64, seeds())) {
        let (x, mut shape) = (wild(&<[usize; 3]>::from(shape), seed), <[usize; 3]>::from(shape));
        let picks = [(axis, counts.0), (axis + 1, counts.1)].map(|(axis, count)| {
            let len = std::mem::replace(&mut shape[axis], count);
            let pick = |at: usize| [at * len / count, at % len, hash(at, seed) % len][seed % 3] as i64 - before;
            Vec::from_iter((0..count).map(pick))
        });
        let read = reader(&x);
        let entry = |mut index: Shape| {
            for side in 0..2 {
                index[axis + side] = usize::try_from(picks[side][index[axis + side]]).ok()?;
            }
            Some(read(&index))
        };
        let operands = [x, ints(&picks[0]), ints(&picks[1]), Tensor::scalar(0.5f32)];
        let expected = indices(&shape).map(|index| entry(index).unwrap_or(0.5));
        check(Prim::Composite(Composite::Grid { axis }), &operands, expected, EXACT);
    }

    #[test]
    fn gathers(shape in (size(24), size(40), size(60)), count in size(90), axis in 0..3usize, seed in seeds()) {
        let (x, mut shape) = (wild(&<[usize; 3]>::from(shape), seed), <[usize; 3]>::from(shape));
        let (len, read) = (std::mem::replace(&mut shape[axis], count), reader(&x));
        let pick = |at: usize| if seed % 2 == 0 { at * len / count } else { hash(at, seed) % len };
        let given = Vec::from_iter((0..count).map(|at| pick(at) as i64 - (at % 2 * len) as i64));
        let entry = |mut index: Shape| { index[axis] = pick(index[axis]); read(&index) };
        check(Prim::Gather { axis, batch: 0, wrap: true }, &[x, ints(&given)], indices(&shape).map(entry), EXACT);
    }

    #[test]
    fn scatters_and_puts((count, rows, width) in (0..200usize, size(60), size(30)), kind in kinds(), seed in seeds()) {
        let (x, updates) = (data(&[rows, width], seed + 1), wild(&[count, width], seed));
        let place = |at: usize| (hash(at / 7, seed) + at % 7 * (seed % 3)) % rows;
        let (places, read, own) = (ints(&Vec::from_iter((0..count).map(|at| place(at) as i64))), reader(&updates), reader(&x));
        let given = |index: &Shape| Vec::from_iter((0..count).filter(|&at| place(at) == index[0]).map(|at| read(&[at, index[1]])));
        let combined = indices(&[rows, width]).map(|index| join(kind, given(&index).into_iter()));
        check(Prim::Scatter(kind), &[updates.clone(), places.clone(), Tensor::scalar(rows as i64)], combined, EXACT);
        let last = indices(&[rows, width]).map(|index| given(&index).pop().unwrap_or(own(&index)));
        check(Prim::Composite(Composite::Put), &[x, places, updates], last, EXACT);
    }

    #[test]
    fn scans_and_reductions(shape in (size(24), size(24), size(1100)), axis in 0..3usize, kind in kinds(), seed in seeds()) {
        let mut shape = <[usize; 3]>::from(shape);
        let x = if seed % 4 == 0 { wild(&shape, seed) } else { data(&shape, seed) };
        let (read, exclusive, len) = (reader(&x), seed % 3 == 0, shape[axis]);
        let (mut totals, stride) = (wide(&x), shape[axis + 1..].iter().product::<usize>());
        let is_first = |at: usize| (at / stride).is_multiple_of(len);
        (0..totals.len()).filter(|&at| !is_first(at)).for_each(|at| totals[at] += totals[at - stride]);
        let entry = |at: usize| if !exclusive { totals[at] } else if is_first(at) { 0.0 } else { totals[at - stride] };
        let operands = [x];
        check(Prim::Scan { axis, exclusive, product: false }, &operands, (0..totals.len()).map(entry), EXACT);
        shape[axis] = 1;
        let entry = |mut index: Shape| join(kind, (0..len).map(|at| { index[axis] = at; read(&index) }));
        check(Prim::Reduce { kind, axes: [axis][..].into() }, &operands, indices(&shape).map(entry), EXACT);
    }

    #[test]
    fn maps_with_a_value_for_each_channel(shape in (1..3usize, size(40), size(2600)), step in 1..3usize, seed in seeds()) {
        let (x, all) = (data(&[shape.0, shape.1, shape.2], seed), data(&[shape.1 * step], seed + 1));
        let layout = Layout { shape: [shape.1, 1][..].into(), strides: [step as isize, 0][..].into(), offset: 0 };
        let (channels, mut program) = (all.view(layout), Program { inputs: 2, steps: Vec::new() });
        program.push(Elementwise::Sub, &[0, 1]);
        let (left, right) = (reader(&x), reader(&channels));
        let expected = indices(x.shape()).map(|at| f64::from((left(&at) - right(&[at[1], 0])) as f32));
        check(Prim::Map(program.into()), &[x.clone(), channels], expected, EXACT);
    }

    #[test]
    fn top_k(rows in 1..4usize, k in size(100), others in prop_oneof![0..40usize, 0..3000usize], seed in seeds()) {
        let len = k + others;
        let x = match seed % 3 {
            0 => wild(&[rows, len], seed),
            1 => data(&[rows, len], seed),
            _ => stored(&[rows, len], &[0, 1], |at| (at / 3) as f32),
        };
        let best = |row: &[f64]| {
            let mut all = Vec::from_iter(0..len as i64);
            all.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
            all[..k].to_vec()
        };
        let expected: Vec<i64> = wide(&x).chunks(len).flat_map(best).collect();
        for (_, found) in on_each(&Prim::TopK, &[x, Tensor::scalar(k as i64)]) {
            prop_assert_eq!(&found.unwrap().to_vec::<i64>().unwrap(), &expected);
        }
    }

    #[test]
    fn moments(shape in (1..3usize, size(70), size(3000)), mean in prop_oneof![Just(0f32), Just(1e6)], seed in seeds()) {
        let x = stored(&<[usize; 3]>::from(shape), &order(3, seed), |at| (hash(at, seed) % 41) as f32 / 8.0 + mean);
        let of_row = |row: &[f64]| {
            let mean = row.iter().sum::<f64>() / row.len() as f64;
            [mean, row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / row.len() as f64]
        };
        let values = wide(&x);
        check(Prim::Composite(Composite::Moments), &[x], values.chunks(shape.2).flat_map(of_row), [1e-7, 0.0]);
    }

    #[test]
    fn log_softmax(rows in size(21), len in size(3000), seed in seeds()) {
        let x = if seed % 2 == 0 { wild(&[rows, len], seed) } else { data(&[rows, len], seed) };
        let of_row = |row: &[f64]| {
            let largest = join(Reduction::Max, row.iter().copied());
            let top = row.iter().position(|&x| x == largest);
            let terms = row.iter().enumerate().map(|(at, x)| (x - largest).exp() - f64::from(Some(at) == top));
            let logarithm = terms.sum::<f64>().ln_1p();
            Vec::from_iter(row.iter().map(|x| x - largest - logarithm))
        };
        let values = wide(&x);
        check(Prim::Composite(Composite::LogSoftmax), &[x], values.chunks(len).flat_map(of_row), [2e-6, 0.0]);
    }

    #[test]
    fn bilinear(shape in (1..3usize, size(21), size(21), size(40)), (grids, rows, columns) in (1..4usize, size(21), size(21)), seed in seeds()) {
        let x = wild(&<[usize; 4]>::from(shape), seed);
        // Eighths keep every step exact.
        let position = |at: usize, len: usize| if at == 5 { f32::NAN } else { (hash(at, seed) % (8 * len)) as f32 / 8.0 - 0.5 };
        let [ys, xs] = [(rows, shape.1), (columns, shape.2)].map(|(count, len)| stored(&[grids, count], &[1, 0], |at| position(at, len)));
        let (read, y_at, x_at) = (reader(&x), reader(&ys), reader(&xs));
        let by_weights = seed % 2 == 0;
        let between = |at: f64, len: usize, value: &dyn Fn(usize) -> f64| match (by_weights, at as usize) {
            (true, low) if low + 1 == len => value(low),
            (true, low) => value(low) * (1.0 - at.fract()) + value(low + 1) * at.fract(),
            (false, low) => value(low) + (value(at.ceil() as usize) - value(low)) * at.fract(),
        };
        let entry = |index: Shape| {
            let (y, x) = (y_at(&index[..2]), x_at(&[index[0], index[2]]));
            let is_inside = (0.0..=shape.1 as f64 - 1.0).contains(&y) && (0.0..=shape.2 as f64 - 1.0).contains(&x);
            if is_inside { between(y, shape.1, &|y| between(x, shape.2, &|x| read(&[index[0] % shape.0, y, x, index[3]]))) } else { 7.0 }
        };
        let which = ints(&Vec::from_iter((0..grids).map(|grid| (grid % shape.0) as i64)));
        let expected = indices(&[grids, rows, columns, shape.3]).map(entry);
        check(Prim::Composite(Composite::Bilinear { by_weights }), &[x, which, ys, xs, Tensor::scalar(7f32)], expected, EXACT);
    }
}

#[test]
fn fourier_transforms() {
    for (bits, inverse, count) in
        (3..=12).flat_map(|bits| [(bits, bits % 3 == 0, 1), (bits, bits % 3 != 0, 2)])
    {
        let (n, rows) = (1usize << bits, if bits < 10 { 2 * bits + 1 } else { 1 });
        let parts: Vec<Tensor> = (0..count).map(|part| data(&[rows, n], bits + part)).collect();
        let [real, imaginary] = [0, 1].map(|part| parts.get(part).map_or(vec![0.0; rows * n], wide));
        let step = if inverse { TAU } else { -TAU } / n as f64;
        let turns = Vec::from_iter((0..n).map(|k| (k as f64 * step).sin_cos()));
        let entry = |index: Shape| {
            let term = |at: usize| {
                let (a, b, (sin, cos)) =
                    (real[index[0] * n + at], imaginary[index[0] * n + at], turns[at * index[2] % n]);
                [a * cos - b * sin, a * sin + b * cos][index[1]]
            };
            (0..n).map(term).sum()
        };
        let (prim, typical) = (Prim::Composite(Composite::Fourier { inverse }), 16.0 * (n as f64).sqrt());
        check(prim, &parts, indices(&[rows, 2, n]).map(entry), [1e-6, typical]);
    }
}

#[test]
fn moments_of_long_lines_of_none_and_of_infinities() {
    let moments = |x: Tensor, expected: &[f64]| {
        check(Prim::Composite(Composite::Moments), &[x], expected.iter().copied(), EXACT);
    };
    moments(stored(&[1, 300_000], &[0, 1], |at| (at / 150_000 * 2) as f32), &[1.0, 1.0]);
    moments(data(&[1, 0], 0), &[f64::NAN; 2]);
    moments(stored(&[1, 3], &[0, 1], |at| [1.0, f32::INFINITY, 2.0][at]), &[f64::INFINITY, f64::NAN]);
}

#[test]
fn an_image_keeps_its_channels_last() {
    let whole = stored(&[1, 8, 5, 5], &[0, 2, 3, 1], |at| at as f32);
    let windows = [2, 3].map(|axis| Window { axis, size: 2, stride: 1 }).into();
    let cases = [
        (
            Prim::Composite(Composite::Pool { windows, kind: Reduction::Max }),
            vec![ints(&[4, 4]), ints(&[0, 0])],
        ),
        (
            Prim::Composite(Composite::Grid { axis: 2 }),
            vec![ints(&[0, 1]), ints(&[-1, 1]), Tensor::scalar(0f32)],
        ),
        (Prim::Gather { axis: 3, batch: 0, wrap: false }, vec![ints(&[0, 0, 1])]),
    ];
    for (prim, others) in cases {
        for x in [whole.clone(), whole.view(whole.layout().slice(1, 2, 4, 1))] {
            let operands = Vec::from_iter([x].into_iter().chain(others.clone()).map(Operand::constant));
            let result = Scheduler::new(Cpu::plain().target()).apply(&prim, &Vec::from_iter(&operands), 0);
            assert_eq!(result.unwrap().layout.memory_order()[..], [0, 2, 3, 1], "{prim:?}");
        }
    }
}

#[test]
fn indices_out_of_range_are_refused() {
    let (x, zero) = (stored(&[16, 16], &[0, 1], |at| at as f32), Tensor::scalar(0f32));
    let (bad, grid) = (ints(&Vec::from_iter(1..17)), data(&[16, 2], 0));
    let columns = x.view(x.layout().select([1, 0]));
    let cases = [
        (Prim::Gather { axis: 1, batch: 0, wrap: true }, vec![x.clone(), bad.clone()]),
        (Prim::Scatter(Reduction::Sum), vec![columns, bad.clone(), Tensor::scalar(16i64)]),
        (Prim::Composite(Composite::Put), vec![x.clone(), bad.clone(), x.clone()]),
        (
            Prim::Composite(Composite::Grid { axis: 0 }),
            vec![x.clone(), bad.clone(), ints(&[0]), zero.clone()],
        ),
        (Prim::Composite(Composite::Grid { axis: 0 }), vec![x, ints(&[0]), bad.clone(), zero.clone()]),
        (
            Prim::Composite(Composite::Bilinear { by_weights: false }),
            vec![data(&[16, 2, 2, 1], 0), bad, grid.clone(), grid, zero],
        ),
    ];
    for (prim, operands) in cases {
        for (_, result) in on_each(&prim, &operands) {
            assert!(result.unwrap_err().to_string().contains("index 16 is out of range"), "{prim:?}");
        }
    }
}
