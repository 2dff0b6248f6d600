//! Products of a few rows by packed weights that come from memory, as in a transformer.

use std::ops::Range;
use std::ptr::null;

use hilt_core::Result;

use super::tile::Strip;
use super::{Encoding, Gemm, Operands, Rows, blocks};
use crate::call::Call;

/// The most rows whose block of the depth stays in the second-level cache while the weights pass.
const STREAMED_ROWS: usize = 256;
/// The weights above which a few layers no longer fit that cache.
const LARGE: usize = 96 << 10;

impl Gemm {
    /// Whether the weights are so large, and the rows so few, that the time would go on waiting for the
    /// weights.
    pub(super) fn streams(&self, operands: &Operands<impl Rows>) -> bool {
        let least = if self.encoded.is_some() { 0 } else { 2 * self.tiles.height };
        let is_few = self.rows == 1 || (least..=STREAMED_ROWS).contains(&self.rows);
        self.packed && is_few && self.depth * self.weights.columns > LARGE && operands.a.dense().is_some()
    }

    /// Whether packed `float32` weights serve so few rows that it is best to read each panel once, straight through.
    /// For one row, four panels at a time that are left to the hardware were faster on CPUs with only AVX2.
    pub(super) fn is_lightly_used(&self) -> bool {
        let least = if self.tiles.width > 16 { 1 } else { 2 };
        (least..2 * self.tiles.height).contains(&self.rows) && self.depth * self.weights.columns > LARGE
    }

    /// Takes one panel at a time past all the rows, and meanwhile fetches the next.
    ///
    /// # Safety
    /// As for [`Gemm::run`]. `a` must hold `rows`, and `panels` the packed weights. If those are encoded, there
    /// are several rows, and `block` must have room for a block of the depth of one panel.
    pub(super) unsafe fn stream(
        &self,
        call: &Call,
        operands: &Operands<impl Rows>,
        (a, a_row): (*const f32, isize),
        (panels, block): (*const u8, *mut f32),
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<()> {
        let most = self.tiles.height_for(a_row);
        let (width, strips) = (self.tiles.width, rows.len().div_ceil(most));
        let encoding = self.encoded.as_ref().map_or(&Encoding::WIDE, |encoded| &encoded.encoding);
        let bytes = |depth: usize| encoding.bytes(depth, width);
        let (b_panel, share) = (self.depth * width, bytes(self.depth).div_ceil(self.depth * strips));
        // One row takes all its columns and all the depth in one call.
        let (step, depth_block) =
            if self.rows == 1 { (columns.len(), self.depth) } else { (width, self.depth_block) };
        let mut finished = columns.start;
        for depth in blocks(self.depth, depth_block) {
            let last = depth.end == self.depth;
            for start in columns.clone().step_by(step) {
                let panel = panels.wrapping_add((start - columns.start) / width * bytes(self.depth));
                let (b, end) = (panel.wrapping_add(bytes(depth.start)), columns.end.min(start + step));
                let next: *const f32 = match end < columns.end || last {
                    true => b.wrapping_add(bytes(self.depth)).cast(),
                    false => panels.wrapping_add(bytes(depth.end)).cast(),
                };
                let b = self.encoded.as_ref().map_or(b.cast(), |encoded| {
                    // SAFETY: the caller's contract.
                    unsafe { encoded.unpack(panel, depth.clone(), block) };
                    block.cast_const()
                });
                let (mut row, mut ahead) = (rows.start, (next, share));
                while row < rows.end {
                    let ((tile, height), (c, bias, c_row)) =
                        (self.tiles.best(rows.end - row, most, false), self.at(operands, row, start));
                    // SAFETY: the strip is within the block.
                    unsafe {
                        tile(&Strip {
                            a: a.offset(row as isize * a_row).add(depth.start),
                            a_row,
                            b,
                            b_row: width as isize,
                            b_panel,
                            c,
                            c_row,
                            depth: depth.len(),
                            columns: end - start,
                            accumulate: depth.start > 0,
                            bias: if last { bias } else { null() },
                            scale: self.scale.filter(|_| last),
                            continues: false,
                            ahead,
                        })
                    };
                    (row, ahead.0) = (row + height, ahead.0.wrapping_byte_add(share * depth.len()));
                }
                if last && (end == columns.end || end - finished >= 256) {
                    let (c, _, c_row) = self.at(operands, rows.start, finished);
                    // SAFETY: these columns are complete.
                    unsafe { self.epilogue.run(call, c, c_row, rows.len(), end - finished)? };
                    finished = end;
                }
            }
        }
        Ok(())
    }
}
