//! Tracing a function, compiling it with some of the passes, and running it.

use std::collections::HashMap;
use std::sync::Arc;

use hilt_compile::{Binder, Group, Ir, PASSES, Segment, stages};
use hilt_core::{Backend, Cancel, Counter, DType, Device, Dim, Dims, Fact, Target, Tensor, UNKNOWN};
use hilt_cpu::Cpu;
use hilt_graph::trace::{AxisNames, Def, Symbols, ValueId};
use hilt_graph::{NodeId, Trace, Val};

/// Values in -1..1 that depend on `seed`.
pub fn data(shape: &[usize], seed: usize) -> Tensor {
    let value = |index: usize| ((index * 31 + seed * 977 + 5).wrapping_mul(2_654_435_761) >> 11) % 2001;
    let values: Vec<f32> =
        (0..shape.iter().product()).map(|index| value(index) as f32 / 1000.0 - 1.0).collect();
    Tensor::from_slice(shape, &values).unwrap()
}

/// `x` times constant weights, of which each call makes others.
pub fn dense<'a>(x: Val<'a>, columns: usize) -> Val<'a> {
    let depth = x.fact().dims.unwrap().last().unwrap().size().unwrap();
    x.matmul(weights(x, &[depth, columns]))
}

pub fn weights<'a>(beside: Val<'a>, shape: &[usize]) -> Val<'a> {
    let seed = beside.trace.push(Def::Constant, &[], Fact::new(DType::F32, None));
    beside.trace.constant(data(shape, seed))
}

/// Attributes what follows to node `number`.
pub fn node(beside: Val, number: u32) {
    beside.trace.enter(NodeId(number), Device::CPU, beside.trace.target(), 0);
}

pub struct Program {
    pub ir: Ir,
    results: Vec<ValueId>,
}

impl Program {
    /// `body` for the CPU, on `float32` feeds whose sizes are numbers and names, as `"batch 4"`.
    pub fn new(feeds: &[&str], body: impl for<'a> FnOnce(&[Val<'a>]) -> Vec<Val<'a>>) -> Program {
        Program::for_target(Cpu::plain().target(), feeds, body)
    }

    pub fn for_target(
        target: &'static dyn Target,
        feeds: &[&str],
        body: impl for<'a> FnOnce(&[Val<'a>]) -> Vec<Val<'a>>,
    ) -> Program {
        let size = |word: &str| word.parse::<i64>().map_or(UNKNOWN, Dim::from);
        let mut dims: Vec<Dims> =
            feeds.iter().map(|feed| feed.split_whitespace().map(size).collect()).collect();
        let names: Vec<AxisNames> = feeds
            .iter()
            .map(|feed| feed.split_whitespace().map(|word| Some(word.into())).collect())
            .collect();
        let trace = Trace::new(Cpu::plain().clone(), Symbols::new(&mut dims, None, &names));
        trace.enter(NodeId(0), Device::CPU, target, 0);
        let feed =
            |(index, dims)| trace.value(trace.push(Def::Feed(index), &[], Fact::new(DType::F32, Some(dims))));
        let results: Vec<ValueId> = body(&dims.into_iter().enumerate().map(feed).collect::<Vec<_>>())
            .iter()
            .map(|y| y.id())
            .collect();
        assert!(!results.contains(&0), "the body is not valid: {:?}", trace.int(0).demand());
        Program { ir: Ir::new(trace.finish().0, results.clone()), results }
    }

    /// After the passes with these names.
    pub fn after(mut self, names: &[&str]) -> Program {
        assert!(names.iter().all(|name| PASSES.iter().any(|pass| pass.0 == *name)));
        for (_, pass) in PASSES.iter().filter(|pass| names.contains(&pass.0)) {
            pass(&mut self.ir, &Cancel::default()).unwrap();
        }
        self
    }

    pub fn compiled(self) -> Program {
        self.after(&PASSES.map(|pass| pass.0))
    }

    /// Its one segment, with the feed that each input is and the output that each result is.
    pub fn runner(&self) -> Runner {
        let groups = stages(&self.ir, &[], |_| 0);
        let [Group::Kernels(ids, outputs)] = &groups[..] else {
            panic!("it is not one segment:\n{}", self.ir)
        };
        let segment =
            Segment::new(&self.ir, ids, outputs, Cpu::plain(), &Counter::default(), &Cancel::default())
                .unwrap();
        let feed =
            |&id: &ValueId| if let Def::Feed(index) = self.ir[id].def { index } else { unreachable!() };
        let positions: HashMap<ValueId, usize> = outputs.iter().copied().zip(0..).collect();
        let (feeds, results) = (
            segment.inputs.iter().map(feed).collect(),
            self.results.iter().map(|id| positions[id]).collect(),
        );
        Runner { segment, feeds, results, binder: None }
    }
}

pub struct Runner {
    segment: Segment,
    feeds: Vec<usize>,
    results: Vec<usize>,
    pub binder: Option<Binder>,
}

impl Runner {
    /// Each run but the first revises the binding of the one before.
    pub fn run(&mut self, feeds: &[Tensor]) -> Vec<Tensor> {
        let inputs: Vec<Tensor> = self.feeds.iter().map(|&index| feeds[index].clone()).collect();
        let (cpu, traffic, cancel) = (Cpu::plain(), Arc::default(), Cancel::default());
        let binder = match self.binder.take() {
            Some(binder) => binder.again(&self.segment, &inputs, cpu, &traffic, &cancel),
            None => Binder::new(&self.segment, &inputs, cpu, &traffic, &cancel),
        };
        let binding = &self.binder.insert(binder.unwrap()).binding;
        let outputs = binding.executable.run(&Vec::from_iter(&inputs), &cancel).unwrap();
        self.results.iter().map(|&index| outputs[index].clone()).collect()
    }
}

/// Equal up to `tolerance` times the largest element.
pub fn assert_close(actual: &[Tensor], expected: &[Tensor], tolerance: f32, context: &dyn std::fmt::Display) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!(actual.shape(), expected.shape(), "{context}");
        let [actual, expected] = [actual, expected].map(|tensor| tensor.to_vec::<f32>().unwrap());
        let allowed = tolerance * expected.iter().fold(1f32, |largest, x| largest.max(x.abs()));
        let odd = actual.iter().zip(&expected).find(|(a, b)| (*a - *b).is_nan() || (*a - *b).abs() > allowed);
        assert!(odd.is_none(), "{odd:?} differ in\n{context}");
    }
}
