//! Products of codes by inputs that are rounded to `int8`, with a scale for each 32 or for each block if that is less.
//! The inner loop is then the processor's dot product of bytes.

#![allow(clippy::needless_range_loop, reason = "plain counted loops unroll into registers")]

use super::codes::UNIT;
use super::vector::{Vector, VectorFn, Vectors};
use super::{Codes, Encoding, Tile, Tiles};

/// Some neighbours in a row of the inputs. A tile has the first group of each of its rows, then the second, and so on.
#[repr(C, align(16))]
struct Group {
    /// Each four are those that meet one shift of a word of the weights.
    codes: [[i8; 4]; 8],
    /// NaN or infinite if an input is, so that the result is NaN.
    scale: f32,
    /// What the integer sum starts from, which takes off a zero point that all blocks share.
    start: i32,
    /// Minus the sum of the codes, by which a block's own zero point is multiplied.
    offset: f32,
}

/// One dense row of the inputs, and the first of its groups, which are `apart`.
struct Row {
    x: *const f32,
    depth: usize,
    group: usize,
    centre: i32,
    target: *mut Group,
    apart: usize,
}

pub(crate) struct Rounded {
    pub tiles: Tiles,
    round: unsafe fn(&Row),
    group: usize,
    centre: i32,
}

#[inline(always)]
fn group_len(codes: &Codes) -> usize {
    if codes.block.is_multiple_of(2 * UNIT) { 2 * UNIT } else { UNIT }
}

impl Rounded {
    pub(super) fn new(codes: &Codes, vectors: Vectors) -> Rounded {
        fn of<const BITS: usize, const HAS_ZEROS: bool>(codes: &Codes, vectors: Vectors) -> Rounded {
            let by_rows = [
                vectors.for_bytes::<Multiply<BITS, HAS_ZEROS, 1>>(),
                vectors.for_bytes::<Multiply<BITS, HAS_ZEROS, 2>>(),
                vectors.for_bytes::<Multiply<BITS, HAS_ZEROS, 4>>(),
                vectors.for_bytes::<Multiply<BITS, HAS_ZEROS, 8>>(),
            ];
            let (tiles, round) =
                (Tiles::of_powers(by_rows, vectors.height()), vectors.for_bytes::<Round<BITS>>());
            Rounded { tiles, round, group: group_len(codes), centre: codes.centre.into() }
        }
        match (codes.bits, codes.zeros.is_some()) {
            (2, false) => of::<2, false>(codes, vectors),
            (2, true) => of::<2, true>(codes, vectors),
            (4, false) => of::<4, false>(codes, vectors),
            (4, true) => of::<4, true>(codes, vectors),
            (_, false) => of::<8, false>(codes, vectors),
            (_, true) => of::<8, true>(codes, vectors),
        }
    }

    /// The bytes of a rounded row of `depth`.
    pub fn row_bytes(&self, depth: usize) -> usize {
        depth.div_ceil(self.group) * size_of::<Group>()
    }

    /// Rounds `count` rows, for the tiles that take them in turn.
    ///
    /// # Safety
    /// `row` must give `count` dense rows of `depth`, and `target` be aligned and have room for them.
    pub unsafe fn round(
        &self,
        count: usize,
        depth: usize,
        row: impl Fn(usize) -> *const f32,
        target: *mut u8,
    ) {
        let mut first = 0;
        while first < count {
            let (apart, tile) =
                (self.tiles.first_of(count - first), target.wrapping_add(first * self.row_bytes(depth)));
            for index in 0..apart {
                let (x, target) = (row(first + index), tile.cast::<Group>().wrapping_add(index));
                // SAFETY: the caller's contract.
                unsafe {
                    (self.round)(&Row { x, depth, group: self.group, centre: self.centre, target, apart })
                };
            }
            first += apart;
        }
    }
}

struct Round<const BITS: usize>;

impl<const BITS: usize> VectorFn for Round<BITS> {
    type Args = Row;

    #[inline(always)]
    unsafe fn call<V: Vector>(&Row { x, depth, group, centre, target, apart }: &Row) {
        /// Adding this leaves a number's nearest integer in the low bits of the sum.
        const ROUNDER: f32 = (3 << 22) as f32;
        for index in 0..depth.div_ceil(group) {
            crate::simd::one_turn_at_a_time();
            let (mut padded, len) = ([0f32; 2 * UNIT], group.min(depth - index * group));
            // SAFETY: these are in the row.
            let values: &[f32; 2 * UNIT] = unsafe {
                if len == 2 * UNIT {
                    &*x.add(index * group).cast()
                } else {
                    x.add(index * group).copy_to_nonoverlapping(padded.as_mut_ptr(), len);
                    &padded
                }
            };
            // As integers, magnitudes are in order, with NaN above them all.
            let mut largest = (256.0 * f32::MIN_POSITIVE).to_bits();
            for at in 0..2 * UNIT {
                largest = largest.max(values[at].abs().to_bits());
            }
            let (largest, mut rounded, mut sum) = (f32::from_bits(largest), [0i8; 2 * UNIT], 0i32);
            let factor = 127.0 / largest;
            for at in 0..2 * UNIT {
                rounded[at] = (values[at] * factor + ROUNDER).to_bits() as i8;
                sum += i32::from(rounded[at]);
            }
            let (mut codes, planes) = ([[0; 4]; 8], 8 / BITS);
            for at in 0..2 * UNIT {
                let (quad, byte) = (at / 4, at % 4);
                codes[quad][byte] = rounded[quad / planes * 4 * planes + byte * planes + quad % planes];
            }
            let (start, offset) = ((V::taken_off(BITS) - centre) * sum, -sum as f32);
            // SAFETY: the target has a group for each of the row's.
            unsafe {
                target.add(index * apart).write(Group { codes, scale: largest / 127.0, start, offset })
            };
        }
    }
}

struct Multiply<const BITS: usize, const HAS_ZEROS: bool, const ROWS: usize>;

impl<const BITS: usize, const HAS_ZEROS: bool, const ROWS: usize> Multiply<BITS, HAS_ZEROS, ROWS> {
    /// The integer sums of the `groups` of each row, each of `units`, by the `words`.
    ///
    /// # Safety
    /// There must be that many words, and the machine must have `V`.
    #[inline(always)]
    unsafe fn dots<V: Vector>(groups: &[Group; ROWS], words: *const u8, units: usize) -> [[V; 2]; ROWS] {
        // SAFETY: the caller's contract.
        unsafe {
            let mut dots = [[V::splat(0); 2]; ROWS];
            for row in 0..ROWS {
                dots[row] = [V::start_dot(BITS, V::splat(groups[row].start as u32)); 2];
            }
            for word in 0..units * BITS / 2 {
                let source = words.add(word * 8 * V::LANES);
                let whole = [V::load(source), V::load(source.add(4 * V::LANES))];
                for plane in 0..8 / BITS {
                    let mask = V::splat(0x0101_0101 * ((1 << BITS) - 1));
                    let codes = [
                        whole[0].shift_down(plane * BITS).and(mask),
                        whole[1].shift_down(plane * BITS).and(mask),
                    ];
                    for row in 0..ROWS {
                        let x = groups[row].codes.as_ptr().add(word * 8 / BITS + plane).cast::<u32>();
                        let x = V::splat(x.read());
                        dots[row] =
                            [dots[row][0].dot(BITS, codes[0], x), dots[row][1].dot(BITS, codes[1], x)];
                    }
                }
            }
            for row in 0..ROWS {
                let start = V::splat(groups[row].start as u32);
                dots[row] = [dots[row][0].end_dot(BITS, start), dots[row][1].end_dot(BITS, start)];
            }
            dots
        }
    }
}

impl<const BITS: usize, const HAS_ZEROS: bool, const ROWS: usize> VectorFn
    for Multiply<BITS, HAS_ZEROS, ROWS>
{
    type Args = *const Tile<'static>;

    #[inline(always)]
    unsafe fn call<V: Vector>(tile: &Self::Args) {
        // SAFETY: `Tile` describes what is read and written, and its rows are those that `Rounded::round` wrote.
        unsafe {
            let tile = &**tile;
            let Encoding::Codes(codes) = tile.encoding else { return };
            let (codes, width, mut ahead) = (codes.clone(), 2 * V::LANES, tile.ahead);
            let (group, header) = (group_len(&codes), codes.header_bytes(width));
            let (mut left, per_block) = (tile.depth.div_ceil(group), codes.block / group);
            let (mut groups, mut source) = (tile.a.cast::<[Group; ROWS]>(), tile.panel);
            // A high tile's integer sums need the registers, so its totals are kept out of them.
            let mut totals = [[V::splat(0); 2]; ROWS];
            let totals = if ROWS >= 4 { std::hint::black_box(&mut totals) } else { &mut totals };
            while left > 0 {
                let [scales, zeros] = codes.header::<V>(source);
                ahead.pass(header);
                source = source.add(header);
                for _ in 0..per_block.min(left) {
                    let dots = Self::dots::<V>(&*groups, source, group / UNIT);
                    for row in 0..ROWS {
                        let Group { scale, offset, .. } = (*groups)[row];
                        for half in 0..2 {
                            let mut dot = dots[row][half].to_float();
                            if HAS_ZEROS {
                                dot = zeros[half].mul_add(V::splat(offset.to_bits()), dot);
                            }
                            let factor = scales[half].mul(V::splat(scale.to_bits()));
                            totals[row][half] = dot.mul_add(factor, totals[row][half]);
                        }
                    }
                    ahead.pass(width * UNIT * BITS / 8);
                    if group > UNIT {
                        ahead.pass(width * UNIT * BITS / 8);
                    }
                    (groups, source, left) = (groups.add(1), source.add(width * group * BITS / 8), left - 1);
                }
            }
            for row in 0..ROWS {
                tile.store(row, totals[row]);
            }
        }
    }
}
