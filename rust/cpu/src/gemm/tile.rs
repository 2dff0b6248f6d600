//! The innermost loops of `f32` matrix products.

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

use crate::simd::{Compiled, InstructionSet, SimdFn, prefetch_far};

/// `c = (a b (+ c) (+ bias)) (* scale)` for a few rows. `b` is read in panels that are two vectors wide, and
/// whole.
pub(super) struct Strip {
    /// Rows of `depth` consecutive elements, `a_row` apart. For a transposed tile, it is columns that are.
    pub a: *const f32,
    pub a_row: isize,
    pub b: *const f32,
    /// The distance between a panel's rows, and between panels.
    pub b_row: isize,
    pub b_panel: usize,
    pub c: *mut f32,
    pub c_row: usize,
    pub depth: usize,
    pub columns: usize,
    /// Add to `c`, rather than overwrite it.
    pub accumulate: bool,
    /// One per column, or null.
    pub bias: *const f32,
    pub scale: Option<f32>,
    /// Another strip follows `a` in memory, and is fetched meanwhile.
    pub continues: bool,
    /// Weights that are needed next, and the bytes of them that the largest tiles fetch at each step.
    pub ahead: (*const f32, usize),
}

/// Keeps `ROWS` by `PANELS` panels of the result in registers. Few rows take more panels, to have enough
/// independent sums to hide the latency of a multiply-add.
struct Tile<const ROWS: usize, const PANELS: usize, const TRANSPOSED: bool>;

impl<const ROWS: usize, const PANELS: usize, const TRANSPOSED: bool> SimdFn
    for Tile<ROWS, PANELS, TRANSPOSED>
{
    type Args = Strip;
    type Output = ();

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, strip: &Strip) {
        let width = 2 * isa.f32().len();
        // The high tiles skip the second vector of a last panel that has no columns there.
        let half = ROWS >= 6 && (1..=width / 2).contains(&(strip.columns % width));
        let (mut panel, panels) = (0, strip.columns.div_ceil(width) - usize::from(half));
        // SAFETY: the panels are within the strip.
        unsafe {
            while panel + PANELS <= panels {
                tile::<I, ROWS, PANELS, 2, TRANSPOSED>(isa, strip, panel);
                panel += PANELS;
            }
            while PANELS > 1 && panel < panels {
                tile::<I, ROWS, 1, 2, TRANSPOSED>(isa, strip, panel);
                panel += 1;
            }
            if half {
                tile::<I, ROWS, 1, 1, TRANSPOSED>(isa, strip, panel);
            }
        }
    }
}

/// # Safety
/// The strip must be valid for `ROWS` rows, and for `PANELS` panels from the `first`.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    clippy::modulo_one,
    clippy::erasing_op,
    reason = "all is unrolled into registers"
)]
unsafe fn tile<
    I: Isa,
    const ROWS: usize,
    const PANELS: usize,
    const VECTORS: usize,
    const TRANSPOSED: bool,
>(
    isa: I,
    strip: &Strip,
    first: usize,
) {
    let ops = isa.f32();
    let lanes = ops.len();
    let Strip {
        a,
        a_row,
        b,
        b_row,
        b_panel,
        c,
        c_row,
        depth,
        columns,
        accumulate,
        bias,
        scale,
        continues,
        ahead,
    } = *strip;
    let mut sums = [[[ops.zero(); 2]; PANELS]; ROWS];
    if continues && first < ROWS {
        let row = a.wrapping_offset((ROWS + first) as isize * a_row);
        (0..depth).step_by(16).for_each(|line| ops.prefetch(row.wrapping_add(line)));
    }
    for row in 0..if ROWS > 3 { ROWS } else { 0 } {
        let results = c.wrapping_add(row * c_row + first * 2 * lanes);
        (0..2 * lanes).step_by(16).for_each(|line| ops.prefetch(results.wrapping_add(line)));
    }
    let (mut a, mut b) = (a, b.wrapping_add(first * b_panel));
    let (down, along) = if TRANSPOSED { (1, a_row) } else { (a_row, 1) };
    macro_rules! step {
        ($k:expr) => {
            for panel in 0..PANELS {
                let weights = b.wrapping_add(panel * b_panel);
                if ROWS <= 5 && PANELS == 1 {
                    // The processor's own prefetcher stops at the end of each page.
                    let later = weights.wrapping_offset(16 * b_row);
                    (0..2 * lanes).step_by(16).for_each(|line| ops.prefetch(later.wrapping_add(line)));
                }
                // SAFETY: a row of a panel is two whole vectors, even past `columns`.
                let weights = unsafe { [ops.load_ptr(weights), ops.load_ptr(weights.add(lanes))] };
                for row in 0..ROWS {
                    // SAFETY: the strip has `ROWS` rows, and the steps add up to `depth`.
                    let x = ops.splat(unsafe { a.offset(row as isize * down + $k as isize * along).read() });
                    for half in 0..VECTORS {
                        sums[row][panel][half] = ops.mul_add(x, weights[half], sums[row][panel][half]);
                    }
                }
            }
            b = b.wrapping_offset(b_row);
        };
    }
    // Unrolled, the largest tile's steps would be interleaved by the compiler until its sums spill.
    let unrolled = if ROWS > 6 { 0 } else { depth / 4 * 4 };
    let mut later = ahead.0;
    for _ in 0..unrolled / 4 {
        step!(0);
        step!(1);
        step!(2);
        step!(3);
        a = a.wrapping_offset(4 * along);
        if ROWS == 6 {
            prefetch_far(later);
            later = later.wrapping_byte_add(4 * ahead.1);
        }
    }
    for _ in 0..depth - unrolled {
        prefetch_far(later);
        later = later.wrapping_byte_add(ahead.1);
        step!(0);
        a = a.wrapping_offset(along);
    }

    // Only constant indices keep the sums in registers, and a loop this long would not be unrolled.
    macro_rules! store {
        ($rows:tt, $($vector:literal)+) => { $(store!($vector $rows);)+ };
        ($vector:literal [$($row:literal)+]) => {
            let (vector, column) = ($vector % (2 * PANELS), (2 * first + $vector) * lanes);
            if $vector < VECTORS * PANELS && column < columns {
                let is_whole = column + lanes <= columns;
                let mask = ops.first_n_mask(lanes.min(columns - column));
                // SAFETY: a bias has one element for each column, and the mask keeps to those.
                let bias = (!bias.is_null()).then(#[inline(always)] || unsafe {
                    ops.load_ptr_mask(bias.add(column), mask)
                });
                $(if $row < ROWS {
                    let mut sum = sums[$row % ROWS][vector / 2][vector % 2];
                    let target = c.wrapping_add($row * c_row + column);
                    if accumulate {
                        // SAFETY: an earlier block of the depth has written these columns.
                        sum = ops.add(sum, unsafe {
                            if is_whole { ops.load_ptr(target) } else { ops.load_ptr_mask(target, mask) }
                        });
                    }
                    if let Some(bias) = bias {
                        sum = ops.add(sum, bias);
                    }
                    if let Some(scale) = scale {
                        sum = ops.mul(sum, ops.splat(scale));
                    }
                    // SAFETY: the row is one of the result's, and the mask keeps within `columns`.
                    unsafe {
                        if is_whole { ops.store_ptr(sum, target) } else { ops.store_ptr_mask(sum, target, mask) }
                    }
                })+
            }
        };
    }
    store!([0 1 2 3 4 5 6 7 8 9 10 11], 0 1 2 3 4 5 6 7);
}

/// The dot product of two dense vectors of this length.
pub(super) struct Dot;

impl SimdFn for Dot {
    type Args = (*const f32, *const f32, usize);
    type Output = f32;

    #[inline(always)]
    unsafe fn call<I: Isa>(isa: I, &(a, b, len): &Self::Args) -> f32 {
        let ops = isa.f32();
        let mut sums = [ops.zero(); 4];
        let mut at = 0;
        // SAFETY: whole vectors lie within `len`, and the mask keeps the others there.
        unsafe {
            while at + 4 * ops.len() <= len {
                for sum in &mut sums {
                    *sum = ops.mul_add(ops.load_ptr(a.add(at)), ops.load_ptr(b.add(at)), *sum);
                    at += ops.len();
                }
            }
            for at in (at..len).step_by(ops.len()) {
                let mask = ops.first_n_mask(ops.len().min(len - at));
                sums[0] = ops.mul_add(
                    ops.load_ptr_mask(a.add(at), mask),
                    ops.load_ptr_mask(b.add(at), mask),
                    sums[0],
                );
            }
        }
        ops.sum(ops.add(ops.add(sums[0], sums[1]), ops.add(sums[2], sums[3])))
    }
}

/// The loops for one instruction set.
pub(super) struct Tiles {
    /// The columns in a panel.
    pub width: usize,
    /// The rows in the largest tile.
    pub height: usize,
    /// Plain, then transposed.
    by_rows: [[unsafe fn(&Strip); 7]; 2],
    pub dot: Compiled<Dot>,
}

impl Tiles {
    pub fn new(isa: InstructionSet) -> Tiles {
        let (lanes, registers) = isa.registers();
        fn all<const TRANSPOSED: bool>(isa: InstructionSet) -> [unsafe fn(&Strip); 7] {
            [
                isa.compile::<Tile<1, 4, TRANSPOSED>>(),
                isa.compile::<Tile<2, 2, TRANSPOSED>>(),
                isa.compile::<Tile<3, 1, TRANSPOSED>>(),
                isa.compile::<Tile<4, 1, TRANSPOSED>>(),
                isa.compile::<Tile<5, 1, TRANSPOSED>>(),
                isa.compile::<Tile<6, 1, TRANSPOSED>>(),
                isa.compile::<Tile<12, 1, TRANSPOSED>>(),
            ]
        }
        let by_rows = [all::<false>(isa), all::<true>(isa)];
        Tiles {
            width: 2 * lanes,
            height: if registers >= 32 { 12 } else { 6 },
            by_rows,
            dot: isa.compile::<Dot>(),
        }
    }

    /// The rows in the largest tile that suits rows `stride` apart. At a multiple of 4 KiB they all fall in one
    /// set of the first-level cache, which has room for 8 or 12 lines.
    pub fn height_for(&self, stride: isize) -> usize {
        if stride % 1024 == 0 { 6 } else { self.height }
    }

    /// The tile up to `height` that takes the most of `rows`, and how many that is.
    #[inline]
    pub fn best(&self, rows: usize, height: usize, transposed: bool) -> (unsafe fn(&Strip), usize) {
        let by_rows = &self.by_rows[usize::from(transposed)];
        match rows {
            12.. if height == 12 => (by_rows[6], 12),
            // Two middling tiles beat a full one and a sliver.
            7 | 8 => (by_rows[3], 4),
            _ => (by_rows[rows.min(6) - 1], rows.min(6)),
        }
    }
}
