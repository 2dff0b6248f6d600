//! Exact products by one panel of any encoding: in registers for a few rows, and for many by way of `float32`.

#![allow(clippy::needless_range_loop, reason = "plain counted loops unroll into registers")]

use std::marker::PhantomData;
use std::ops::Range;

use super::vector::{Vector, VectorFn, Vectors};
use super::{Encoding, Loops};
use crate::simd::prefetch;

/// The bytes by which fetching runs ahead of unpacking.
const UNPACKING_LEAD: usize = 4 << 10;

/// Weights that are needed later, which a loop fetches as it passes over its own.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    pub next: *const u8,
    /// The bytes to fetch for each 64 that are read.
    pub pace: usize,
}

impl Ahead {
    #[inline(always)]
    pub(super) fn pass(&mut self, bytes: usize) {
        let mut done = 0;
        while done < bytes {
            prefetch(self.next);
            self.next = self.next.wrapping_add(self.pace * bytes.min(64) / 64);
            done += 64;
        }
    }
}

/// `c = (a b + bias) * scale` for a few rows and all the columns of one panel.
pub(crate) struct Tile<'a> {
    /// Dense rows, and the bytes between them.
    pub a: *const u8,
    pub a_row: isize,
    pub encoding: &'a Encoding,
    pub panel: *const u8,
    pub depth: usize,
    pub c: *mut f32,
    pub c_row: usize,
    /// One per column, or null.
    pub bias: *const f32,
    pub scale: f32,
    pub ahead: Ahead,
    /// Where a tile that [keeps](Tiles::keeps) its panel writes that, as `float32`.
    pub kept: *mut f32,
}

impl Tile<'_> {
    /// # Safety
    /// The tile must have this `row`, and the machine `V`.
    #[inline(always)]
    pub(super) unsafe fn store<V: Vector>(&self, row: usize, sums: [V; 2]) {
        for half in 0..2 {
            let at = half * V::LANES;
            // SAFETY: the result and any bias are a whole panel wide.
            unsafe {
                let sum = if self.bias.is_null() {
                    sums[half]
                } else {
                    sums[half].add(V::load(self.bias.add(at).cast()))
                };
                sum.mul(V::splat(self.scale.to_bits())).store(self.c.add(row * self.c_row + at));
            }
        }
    }
}

/// The rows in a tile that keeps its panel.
pub(crate) const KEEPING: usize = 5;

type TileFn = unsafe fn(&*const Tile<'static>);

/// The loops for some numbers of rows, among which are the powers of two.
pub(crate) struct Tiles {
    by_rows: [Option<TileFn>; 8],
    /// One that also keeps what it has decoded.
    keeping: Option<TileFn>,
    /// The rows in the largest that fits the registers.
    pub height: usize,
}

impl Tiles {
    pub(super) fn of_powers([one, two, four, eight]: [TileFn; 4], height: usize) -> Tiles {
        Tiles {
            by_rows: [Some(one), Some(two), None, Some(four), None, None, None, Some(eight)],
            keeping: None,
            height,
        }
    }

    /// The rows that the first tile takes, of this many. Even tiles are best, as a low one waits for its own sums.
    #[inline]
    pub fn first_of(&self, rows: usize) -> usize {
        let even = if rows <= self.height { rows } else { rows.div_ceil(rows.div_ceil(self.height)) };
        if self.by_rows[even - 1].is_some() { even } else { 1 << rows.min(self.height).ilog2() }
    }

    /// Whether the first of the tiles for `rows` should keep what it decodes for the others. With few registers there are
    /// many tiles, and decoding in each takes a seventh of its time.
    pub fn keeps(&self, rows: usize) -> bool {
        self.keeping.is_some()
            && self.height < 8
            && rows > self.height
            && self.count(rows - KEEPING) < self.count(rows)
    }

    /// # Safety
    /// These loops must [keep](Tiles::keeps), and `tile` be valid for [`KEEPING`] rows and have room for its panel.
    pub unsafe fn run_keeping(&self, tile: &Tile) {
        let run = self.keeping.expect("these loops keep");
        // SAFETY: the caller's contract.
        unsafe { run(&std::ptr::from_ref(tile).cast()) }
    }

    /// How many tiles take these `rows`.
    pub fn count(&self, rows: usize) -> usize {
        std::iter::successors(Some(rows), |&left| Some(left - self.first_of(left)).filter(|&left| left > 0))
            .count()
    }

    /// # Safety
    /// `rows` must be [the first](Tiles::first_of) of some, and `tile` valid for them and of these loops' encoding.
    #[inline]
    pub unsafe fn run(&self, rows: usize, tile: &Tile) {
        let run = self.by_rows[rows - 1].expect("there is a loop for these rows");
        // SAFETY: the caller's contract.
        unsafe { run(&std::ptr::from_ref(tile).cast()) }
    }
}

/// Some rows of a panel, which are to be written as `float32`. The first is a multiple of 16.
pub(crate) struct Unpacking {
    pub encoding: *const Encoding,
    pub panel: *const u8,
    pub depth: Range<usize>,
    pub target: *mut f32,
}

/// What reads the panels of one encoding.
pub(super) trait Decoder {
    /// Gives `visit` each row in `depth`, which starts at a multiple of 16.
    ///
    /// # Safety
    /// `panel` must have those rows in `encoding`, and the machine `V`.
    unsafe fn decode<V: Vector>(
        encoding: &Encoding,
        panel: *const u8,
        depth: Range<usize>,
        ahead: Ahead,
        visit: impl FnMut([V; 2]),
    );
}

struct Multiply<D, const ROWS: usize, const KEEPS: bool = false>(PhantomData<D>);

impl<D: Decoder, const ROWS: usize, const KEEPS: bool> VectorFn for Multiply<D, ROWS, KEEPS> {
    type Args = *const Tile<'static>;

    #[inline(always)]
    unsafe fn call<V: Vector>(tile: &Self::Args) {
        // SAFETY: `Tile` describes what is read and written.
        unsafe {
            let tile = &**tile;
            // A low tile's sums take turns with spare ones, to hide the latency of a multiply-add.
            let [mut sums, mut spare] = [[[V::splat(0); 2]; ROWS]; 2];
            let (mut a, a_row, mut kept) = (tile.a, tile.a_row, tile.kept);
            D::decode::<V>(
                tile.encoding,
                tile.panel,
                0..tile.depth,
                tile.ahead,
                #[inline(always)]
                |weights| {
                    for row in 0..ROWS {
                        let x = V::splat(a.offset(row as isize * a_row).cast::<u32>().read());
                        sums[row] =
                            [x.mul_add(weights[0], sums[row][0]), x.mul_add(weights[1], sums[row][1])];
                    }
                    if KEEPS {
                        weights[0].store(kept);
                        weights[1].store(kept.add(V::LANES));
                        kept = kept.add(2 * V::LANES);
                    }
                    if ROWS <= 2 {
                        (sums, spare) = (spare, sums);
                    }
                    a = a.add(size_of::<f32>());
                },
            );
            for row in 0..ROWS {
                tile.store(row, [sums[row][0].add(spare[row][0]), sums[row][1].add(spare[row][1])]);
            }
        }
    }
}

struct Unpack<D>(PhantomData<D>);

impl<D: Decoder> VectorFn for Unpack<D> {
    type Args = Unpacking;

    #[inline(always)]
    unsafe fn call<V: Vector>(&Unpacking { encoding, panel, ref depth, mut target }: &Unpacking) {
        // SAFETY: `Unpacking` describes what is read and written.
        unsafe {
            let next = panel.wrapping_add((*encoding).bytes(depth.start, 2 * V::LANES) + UNPACKING_LEAD);
            D::decode::<V>(
                &*encoding,
                panel,
                depth.clone(),
                Ahead { next, pace: 64 },
                #[inline(always)]
                |weights| {
                    weights[0].store(target);
                    weights[1].store(target.add(V::LANES));
                    target = target.add(2 * V::LANES);
                },
            );
        }
    }
}

pub(super) fn loops<D: Decoder>(vectors: Vectors) -> Loops {
    let by_rows = [
        vectors.for_floats::<Multiply<D, 1>>(),
        vectors.for_floats::<Multiply<D, 2>>(),
        vectors.for_floats::<Multiply<D, 4>>(),
        vectors.for_floats::<Multiply<D, 8>>(),
    ];
    Loops {
        tiles: Tiles::of_powers(by_rows, vectors.height()),
        unpack: vectors.for_floats::<Unpack<D>>(),
        rounded: None,
    }
}

/// The same for a decoder that needs only one register, which leaves room for six rows in the fewest.
pub(super) fn light_loops<D: Decoder, const DECODES: bool>(vectors: Vectors) -> Loops {
    let mut all = loops::<D>(vectors);
    all.tiles.by_rows[2] = Some(vectors.for_floats::<Multiply<D, 3>>());
    all.tiles.by_rows[4] = Some(vectors.for_floats::<Multiply<D, 5>>());
    all.tiles.by_rows[5] = Some(vectors.for_floats::<Multiply<D, 6>>());
    all.tiles.keeping = DECODES.then(|| vectors.for_floats::<Multiply<D, KEEPING, true>>());
    all.tiles.height = all.tiles.height.max(6);
    all
}
