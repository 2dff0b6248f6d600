//! Finding the keys that a mask hides, whatever built it.
//!
//! The program before the softmax is run on the least and the greatest score that there can be. That gives
//! each key a floor and a ceiling. A key whose ceiling is far under the highest floor of its row has a weight
//! of exactly zero, so leaving it out changes nothing.

use std::ops::Range;
use std::sync::OnceLock;

use hilt_core::prim::Program;
use hilt_core::schedule::Operand;
use hilt_core::{DType, Layout, Result, Shape};
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd};

use super::{programs, with_scores};
use crate::call::Call;
use crate::kernels::rows::vectors;
use crate::map::Mapper;
use crate::simd::{Compiled, InstructionSet, SimdFn};

/// The softmax's powers are zero from -104 down. The rest allows for a `tanh` that is monotone only to rounding.
const VANISHES: f32 = -128.0;
/// Keys are kept or left out in runs of this many.
const RUN: usize = 16;

/// The keys that count, from one row's results at the two ends, and its length. It overwrites the second.
struct Seen;

impl SimdFn for Seen {
    type Args = (*const f32, *mut f32, usize);
    type Output = Range<usize>;

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, &(first, second, len): &Self::Args) -> Range<usize> {
        let ops = isa.f32();
        let (infinity, mut floors, mut flaws) = (ops.splat(f32::INFINITY), ops.splat(f32::MIN), ops.zero());
        // SAFETY: both rows have `len` elements.
        let ceilings = unsafe {
            vectors!(ops, len, |load, store, keep| {
                let (a, b) = (load(first), load(second));
                flaws = ops.select(flaws, ops.one(), ops.lt(a, infinity));
                flaws = ops.select(flaws, ops.one(), ops.lt(b, infinity));
                floors = ops.max(floors, keep(ops.min(a, b), floors));
                store(ops.max(a, b), second)
            });
            std::slice::from_raw_parts(second, len)
        };
        let floor = floors.to_array().into_iter().fold(f32::MIN, f32::max);
        // A row that is all hidden, or may be NaN, has no weight that is sure to be zero.
        if floor == f32::MIN || ops.sum(flaws) != 0.0 {
            return 0..len;
        }
        let counts =
            |run: &[f32]| run.iter().fold(false, |counts, ceiling| counts | (ceiling - floor > VANISHES));
        let (runs, rest) = ceilings.as_chunks::<RUN>();
        let start = runs.iter().position(|run| counts(run)).unwrap_or(runs.len());
        let end = if counts(rest) { None } else { runs.iter().rposition(|run| counts(run)) };
        start * RUN..end.map_or(len, |last| (last + 1) * RUN)
    }
}

/// A program for one score at all positions, over only the axes along which its other operands vary.
struct Trial {
    mapper: Mapper,
    /// The inputs of the launch that it takes.
    others: Range<usize>,
    shape: Shape,
}

impl Trial {
    fn new(
        isa: InstructionSet,
        inputs: &[Operand],
        scores: &[usize],
        (program, others): (&Program, Range<usize>),
    ) -> Option<Trial> {
        let given = &inputs[others.clone()];
        let mut layouts: Vec<Layout> = given.iter().map(|input| input.layout.broadcast(scores)).collect();
        let varies = |axis: usize| layouts.iter().any(|layout| layout.strides[axis] != 0);
        let shape: Shape =
            (0..scores.len()).map(|axis| if varies(axis) { scores[axis] } else { 1 }).collect();
        layouts.iter_mut().for_each(|layout| layout.shape.clone_from(&shape));
        let score = Layout::dense(&[]);
        let operands =
            [(DType::F32, &score)].into_iter().chain(given.iter().map(|input| input.dtype).zip(&layouts));
        let mapper = Mapper::new(isa, program, operands, &Layout::dense(&shape)).ok()?;
        Some(Trial { mapper, others, shape })
    }

    /// # Safety
    /// `part` must be within the shape, `results` valid for as many, and `call` this kernel's.
    unsafe fn run(&self, call: &Call, score: f32, part: Range<usize>, results: *mut f32) -> Result<()> {
        let inputs = with_scores((&raw const score).cast(), &call.inputs[self.others.clone()]);
        // SAFETY: the run is exactly the part of the whole that is in memory.
        unsafe {
            self.mapper.run(&inputs, results.wrapping_sub(part.start).cast(), [part.start, part.len(), 1, 0])
        }
    }
}

pub(super) struct Mask {
    before: Trial,
    after: Option<Trial>,
    /// Which of the mask's matrices each head has.
    matrix_of: Layout,
    /// The mask's matrices, and the rows and the keys of each. One row may stand for all the queries.
    sizes: [usize; 3],
    queries: usize,
    seen: Compiled<Seen>,
}

/// The keys that each block of queries sees.
pub(super) struct Visible<'a> {
    matrix_of: &'a Layout,
    /// Those in one matrix.
    blocks: usize,
    ranges: Vec<Range<usize>>,
}

impl Visible<'_> {
    pub fn keys(&self, head: usize, block: usize) -> Range<usize> {
        self.ranges[self.matrix_of.position(head) as usize * self.blocks + block.min(self.blocks - 1)].clone()
    }
}

impl Mask {
    /// `None` if the programs, each with the `inputs` that it takes, could not be shown to hide a key.
    pub fn new(
        isa: InstructionSet,
        inputs: &[Operand],
        scores: &[usize],
        (before, others): (&Program, Range<usize>),
        after: Option<(&Program, Range<usize>)>,
    ) -> Option<Mask> {
        let (batch, &[queries, _]) = scores.split_last_chunk()?;
        let dtypes = [DType::F32].into_iter().chain(inputs[others.clone()].iter().map(|input| input.dtype));
        let enclosing = programs::enclosing(before, &before.dtypes(dtypes).ok()?)?;
        let before = Trial::new(isa, inputs, scores, (&enclosing, others))?;
        let (matrices, &[rows, keys]) =
            before.shape.split_last_chunk().filter(|(_, [_, keys])| *keys > RUN)?;
        let (matrix_of, sizes) =
            (Layout::dense(matrices).broadcast(batch), [matrices.iter().product(), rows, keys]);
        let after = match after {
            Some(after) => Some(Trial::new(isa, inputs, scores, after)?),
            None => None,
        };
        Some(Mask { before, after, matrix_of, sizes, queries, seen: isa.compile::<Seen>() })
    }

    /// The keys that each block of `height` queries sees, if enough are hidden. `bound` gives the most that a
    /// score can be in size, and is only asked once that seems so.
    pub fn visible(
        &self,
        call: &Call,
        height: usize,
        bound: impl FnOnce() -> Result<Option<f32>>,
    ) -> Result<Option<Visible<'_>>> {
        if !(self.is_promising(call)? && self.keeps_zeros(call)?) {
            return Ok(None);
        }
        let Some(bound) = bound()? else { return Ok(None) };
        let [matrices, rows, keys] = self.sizes;
        let (height, blocks) = (height.min(rows), rows.div_ceil(height));
        let ranges = vec![OnceLock::new(); matrices * blocks];
        call.split(ranges.len(), 4 * height * keys, |mut indices| {
            let scratch = call.scratch(2 * height * keys * size_of::<f32>())?;
            indices.try_for_each(|index| {
                let (first, top) = (index / blocks * rows, index % blocks * height);
                let rows = first + top..first + rows.min(top + height);
                // SAFETY: they are at most `height` rows of one matrix.
                _ = ranges[index].set(unsafe { self.seen_by(call, bound, rows, scratch.as_ptr().cast())? });
                Ok(())
            })
        })?;
        let ranges = ranges.into_iter().map(|range| range.into_inner().unwrap_or(0..keys)).collect();
        Ok(Some(Visible { matrix_of: &self.matrix_of, blocks, ranges }))
    }

    /// The keys that any of these `rows` of all the matrices' sees.
    ///
    /// # Safety
    /// `scratch` must be valid for twice those rows, and `call` must be this kernel's.
    unsafe fn seen_by(
        &self,
        call: &Call,
        bound: f32,
        rows: Range<usize>,
        scratch: *mut f32,
    ) -> Result<Range<usize>> {
        let keys = self.sizes[2];
        let ends = [scratch, scratch.wrapping_add(rows.len() * keys)];
        for (score, results) in [-bound, bound].into_iter().zip(ends) {
            // SAFETY: the caller's contract.
            unsafe { self.before.run(call, score, rows.start * keys..rows.end * keys, results)? };
        }
        // SAFETY: both halves of the scratch have just been filled.
        let seen =
            |row: usize| unsafe { (self.seen)(&(ends[0].add(row * keys), ends[1].add(row * keys), keys)) };
        Ok((0..rows.len()).map(seen).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..keys))
    }

    /// Whether a few rows hide enough to repay the search, which reads all the keys and all the mask.
    fn is_promising(&self, call: &Call) -> Result<bool> {
        let [matrices, rows, keys] = self.sizes;
        let scratch = call.scratch(2 * keys * size_of::<f32>())?;
        // An odd count, so as not to keep to one head of each batch.
        let (samples, mut hidden) = ((matrices * rows.min(3)).min(15), 0);
        for row in (0..samples).map(|sample| (2 * sample + 1) * matrices * rows / (2 * samples)) {
            // SAFETY: it is one row of the mask.
            hidden += keys - unsafe { self.seen_by(call, 0.0, row..row + 1, scratch.as_ptr().cast())? }.len();
        }
        Ok(hidden as f32 / (samples * keys) as f32 > 1.0 / 16.0 + 8.0 / self.queries as f32)
    }

    /// Whether a weight of zero is still zero after the second program.
    fn keeps_zeros(&self, call: &Call) -> Result<bool> {
        let Some(after) = &self.after else { return Ok(true) };
        let (len, mut results) = (after.shape.iter().product(), [0.0; 1024]);
        for start in (0..len).step_by(results.len()) {
            let results = &mut results[..(len - start).min(1024)];
            // SAFETY: the part is within the shape, and as long as the results.
            unsafe { after.run(call, 0.0, start..start + results.len(), results.as_mut_ptr())? };
            if results.iter().any(|&weight| weight != 0.0) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use hilt_core::prim::Elementwise::{self, *};
    use hilt_core::{Cancel, Tensor};

    use super::*;

    const SIZE: usize = 100;
    const CAUSAL: [Range<usize>; 4] = [0..32, 0..64, 0..80, 0..SIZE];

    fn matrix(hidden: f32, sees: impl Fn(usize, usize) -> bool) -> Tensor {
        let entry = |at: usize| if sees(at / SIZE, at % SIZE) { 0.0 } else { hidden };
        Tensor::from_slice(&[SIZE, SIZE], &(0..SIZE * SIZE).map(entry).collect::<Vec<_>>()).unwrap()
    }

    fn causal(hidden: f32) -> Tensor {
        matrix(hidden, |query, key| key <= query)
    }

    /// The score goes through each step, with the mask, or with a number if one is given.
    fn chain(steps: &[(Elementwise, Option<f32>)]) -> Program {
        let (mut program, mut value) = (Program { inputs: 2, steps: Vec::new() }, 0);
        for &(op, number) in steps {
            let literal = number.and_then(|number| Elementwise::literal(&Tensor::scalar(number)));
            let other = literal.map_or(1, |literal| program.push(literal, &[]));
            value = program.push(op, &[value, other][..op.arity()]);
        }
        program
    }

    /// What the last of two heads sees in blocks of 25 queries, on which all instruction sets must agree.
    fn ranges(
        before: &Program,
        after: Option<&Program>,
        mask: Tensor,
        bound: f32,
    ) -> Option<[Range<usize>; 4]> {
        let (inputs, cancel) = ([Operand::constant(mask.clone())], Cancel::default());
        let output = std::ptr::null_mut();
        let call = Call {
            inputs: &[mask.as_ptr()],
            output,
            threads: 2,
            pools: &Default::default(),
            cancel: &cancel,
        };
        let on = |isa| {
            let mask =
                Mask::new(isa, &inputs, &[2, SIZE, SIZE], (before, 0..1), after.map(|after| (after, 0..1)))?;
            let visible = mask.visible(&call, 25, || Ok(Some(bound))).unwrap()?;
            Some([0, 1, 2, 3].map(|block| visible.keys(1, block)))
        };
        let mut found: Vec<_> = InstructionSet::available().into_iter().map(on).collect();
        found.dedup();
        assert_eq!(found.len(), 1);
        found.remove(0)
    }

    fn added(mask: Tensor, bound: f32) -> Option<[Range<usize>; 4]> {
        ranges(&chain(&[(Add, None)]), None, mask, bound)
    }

    #[test]
    fn a_finite_mask_hides_only_from_small_scores() {
        for hidden in [f32::NEG_INFINITY, f32::MIN, -1e4] {
            assert_eq!(added(causal(hidden), 4900.0), Some(CAUSAL));
        }
        assert_eq!(added(causal(f32::NEG_INFINITY), 1e30), Some(CAUSAL));
        assert_eq!(added(causal(-1e4), 4950.0), Some([0; 4].map(|_| 0..SIZE)));
        assert_eq!(added(causal(-100.0), 1.0), None);
    }

    #[test]
    fn windows_and_padding_hide_both_ends() {
        let window = matrix(f32::MIN, |query, key| key <= query && query < key + 10);
        assert_eq!(added(window, 1.0), Some([0..32, 16..64, 32..80, 64..SIZE]));
        let padding: Vec<f32> = (0..2 * SIZE).map(|at| if at < SIZE + 40 { -1e4 } else { 0.0 }).collect();
        let padding = Tensor::from_slice(&[2, 1, SIZE], &padding).unwrap();
        assert_eq!(added(padding, 1.0), Some([0; 4].map(|_| 32..SIZE)));
    }

    #[test]
    fn an_empty_or_undefined_row_sees_all() {
        let wanted = Some([0..32, 0..SIZE, 0..80, 0..SIZE]);
        for hidden in [f32::NEG_INFINITY, f32::MIN, -1e4] {
            assert_eq!(added(matrix(hidden, |query, key| key <= query && query != 30), 1.0), wanted);
        }
        for flaw in [f32::NAN, f32::INFINITY] {
            let mut entries = causal(f32::MIN).to_vec::<f32>().unwrap();
            entries[30 * SIZE + 3] = flaw;
            assert_eq!(added(Tensor::from_slice(&[SIZE, SIZE], &entries).unwrap(), 1.0), wanted);
        }
    }

    #[test]
    fn only_monotone_programs_are_trusted() {
        let through = |steps: &[_]| ranges(&chain(steps), None, causal(-1e4), 1e6);
        assert_eq!(
            through(&[(Div, Some(-50.0)), (Tanh, None), (Mul, Some(50.0)), (Add, None)]),
            Some(CAUSAL)
        );
        assert_eq!(through(&[(Sin, None), (Add, None)]), None);
        assert_eq!(through(&[(Abs, None), (Add, None)]), None);
        assert_eq!(through(&[(Div, Some(0.0)), (Tanh, None), (Add, None)]), None);
    }

    #[test]
    fn the_second_program_must_keep_zeros() {
        let then = |step| ranges(&chain(&[(Add, None)]), Some(&chain(&[step])), causal(f32::MIN), 1.0);
        assert_eq!(then((Mul, Some(2.0))), Some(CAUSAL));
        assert_eq!(then((Mul, Some(f32::INFINITY))), None);
        assert_eq!(then((Add, Some(1e-9))), None);
    }
}
