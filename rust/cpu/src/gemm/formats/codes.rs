//! Blocks of codes. A block of a panel is a row of scales, a row of zero points if those differ, and then rows of
//! 32-bit words. A word has neighbouring codes of one column, unsigned, with the first in its lowest bits.

use std::ops::Range;

use hilt_core::{Coded, DType, Result, Tensor};

use super::tile::{Ahead, Decoder, loops};
use super::vector::{Vector, Vectors};
use super::{Encoding, Float, Loops, Rounded};

/// The codes in a word of the smallest, of which each block has a whole number.
pub(super) const UNIT: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Codes {
    pub bits: usize,
    /// The codes of one column in a block.
    pub block: usize,
    pub scales: Float,
    pub zeros: Option<Float>,
    /// Without `zeros`, the zero point of every block.
    pub centre: u8,
    pub levels: Option<[f32; 16]>,
    pub rounds_inputs: bool,
}

/// Calls `visit` with the bytes of each row of `codes`, as far as they are of weights.
fn each_row(coded: &Coded, mut visit: impl FnMut(&[u8])) {
    let (layout, len) = (coded.codes.layout(), coded.format.depth.div_ceil(8 / coded.format.bits));
    let mut bytes = vec![0; len];
    for row in 0..coded.rows() as isize {
        let first = coded.codes.as_ptr().wrapping_offset(row * layout.strides[0]);
        // SAFETY: the codes of a `Coded` are readable bytes, in rows of this many at least.
        unsafe { crate::strided::copy_run(first, layout.strides[1], len, bytes.as_mut_ptr()) };
        visit(&bytes);
    }
}

/// The fewest bits that hold the codes of `parts`.
fn needed_bits(parts: &[Coded]) -> usize {
    let (format, mut all) = (&parts[0].format, 0u8);
    let magnitude = |code: u8| {
        if parts[0].codes.dtype() == DType::I8 { (code ^ (code as i8 >> 7) as u8) << 1 } else { code }
    };
    for part in parts.iter().filter(|_| format.bits == 8) {
        let span = part.codes.layout().span();
        // SAFETY: the span is within the tensor's buffer.
        let bytes =
            unsafe { std::slice::from_raw_parts(part.codes.buffer().as_ptr().add(span.start), span.len()) };
        for chunk in bytes.chunks(4096) {
            all = if all < 16 { chunk.iter().fold(all, |all, &code| all | magnitude(code)) } else { break };
        }
    }
    match all {
        _ if format.bits < 8 => format.bits,
        0..4 => 2,
        4..16 => 4,
        _ => 8,
    }
}

/// The elements of one matrix of each part, in row-major order.
fn joined(parts: &[Coded], matrix: impl Fn(&Coded) -> &Tensor) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    for part in parts {
        let dense = crate::Cpu::plain().dense(matrix(part).clone())?;
        all.extend_from_slice(bytemuck::cast_slice(dense.as_bytes().unwrap_or_default()));
    }
    Ok(all)
}

impl Codes {
    /// The encoding of `parts`, and their panels of `width`. `None` unless they are alike, and their blocks fill words.
    pub fn pack(parts: &[Coded], width: usize) -> Result<Option<(Codes, Tensor)>> {
        let Some(Coded { format, codes: first, .. }) = parts.first() else { return Ok(None) };
        let block =
            if format.block >= format.depth { format.depth.next_multiple_of(2 * UNIT) } else { format.block };
        let is_alike = |part: &Coded| {
            (&part.format, part.codes.dtype()) == (format, first.dtype())
                && part.rows() > 0
                && part.codes.layout().is_stored()
        };
        if block == 0 || !block.is_multiple_of(UNIT) || !parts.iter().all(is_alike) {
            return Ok(None);
        }
        let bits = needed_bits(parts);
        let shift = if first.dtype() == DType::I8 { 1u8 << (bits - 1) } else { 0 };
        let (scales, mut zeros) = (joined(parts, |part| &part.scales)?, joined(parts, |part| &part.zeros)?);
        zeros.iter_mut().for_each(|zero| *zero += f32::from(shift));
        let centre = zeros[0] as u8;
        let is_centred = zeros.iter().fold(true, |all, &zero| all & (zero == f32::from(centre)));
        let codes = Codes {
            bits,
            block,
            scales: Float::narrowest([&scales[..]].into_iter()),
            zeros: (!is_centred).then(|| Float::narrowest([&zeros[..]].into_iter())),
            centre: if is_centred { centre } else { 0 },
            levels: format.levels.as_deref().map(|levels| levels.map(f32::from_bits)),
            rounds_inputs: format.rounds_inputs && format.levels.is_none(),
        };
        let (blocks, columns) = (format.blocks(), scales.len() / format.blocks());
        let panels = Tensor::build(
            DType::U8,
            &[columns.div_ceil(width), blocks * codes.block_bytes(width)],
            |panels| {
                codes.write_headers([&scales, &zeros], blocks, width, panels);
                codes.write_words(parts, shift, width, panels);
                Ok(())
            },
        )?;
        Ok(Some((codes, panels)))
    }

    fn write_headers(&self, values: [&[f32]; 2], blocks: usize, width: usize, panels: &mut [u8]) {
        let mut row = vec![0.0; width];
        for (index, mut header) in panels.chunks_mut(self.block_bytes(width)).enumerate() {
            for (float, values) in [self.scales].into_iter().chain(self.zeros).zip(values) {
                let first = index / blocks * width * blocks + index % blocks;
                let value = |column: usize| values.get(first + column * blocks).copied().unwrap_or(0.0);
                row.iter_mut().enumerate().for_each(|(column, each)| *each = value(column));
                let target;
                (target, header) = header.split_at_mut(width * float.size());
                float.write(&row, width, target);
            }
        }
    }

    fn write_words(&self, parts: &[Coded], shift: u8, width: usize, panels: &mut [u8]) {
        let (format, per_byte, words) = (&parts[0].format, 8 / self.bits, self.block * self.bits / 32);
        let (block_len, header) = (self.block_bytes(width) / 4, self.header_bytes(width) / 4);
        let (mut bytes, panels) = (vec![0u8; format.blocks() * words * 4], panels.as_chunks_mut::<4>().0);
        let mut column = 0;
        let mut write = |source: &[u8]| {
            if self.bits == format.bits {
                bytes.iter_mut().zip(source).for_each(|(byte, code)| *byte = code.wrapping_add(shift));
            } else {
                let squeeze = |byte: u8, code: &u8| byte << self.bits | code.wrapping_add(shift);
                let squeezed = source.chunks(per_byte).map(|codes| codes.iter().rev().fold(0, squeeze));
                bytes.iter_mut().zip(squeezed).for_each(|(byte, codes)| *byte = codes);
            }
            let panel = &mut panels[column / width * format.blocks() * block_len..];
            for (block, words) in panel.chunks_mut(block_len).zip(bytes.as_chunks().0.chunks(words)) {
                let places = block[header + column % width..].iter_mut().step_by(width);
                places.zip(words).for_each(|(place, word)| *place = *word);
            }
            column += 1;
        };
        parts.iter().for_each(|part| each_row(part, &mut write));
    }

    #[inline(always)]
    pub(super) fn header_bytes(&self, width: usize) -> usize {
        width * (self.scales.size() + self.zeros.map_or(0, Float::size))
    }

    #[inline(always)]
    pub(super) fn block_bytes(&self, width: usize) -> usize {
        self.header_bytes(width) + width * self.block * self.bits / 8
    }

    /// The scales of `block`, and its zero points if it has its own.
    ///
    /// # Safety
    /// It must be a whole block, and the machine must have `V`.
    #[inline(always)]
    pub(super) unsafe fn header<V: Vector>(&self, block: *const u8) -> [[V; 2]; 2] {
        // SAFETY: the caller's contract.
        unsafe {
            let zeros = match self.zeros {
                Some(zeros) => zeros.load(block.add(2 * V::LANES * self.scales.size())),
                None => [V::splat(f32::from(self.centre).to_bits()); 2],
            };
            [self.scales.load(block), zeros]
        }
    }

    pub(super) fn read(&self, panel: &[u8], width: usize, column: usize, target: &mut [f32]) {
        for (block, target) in panel.chunks(self.block_bytes(width)).zip(target.chunks_mut(self.block)) {
            let (header, words) = block.split_at(self.header_bytes(width));
            let (scales, zeros) = header.split_at(width * self.scales.size());
            let zero = self.zeros.map_or(self.centre.into(), |float| float.read(zeros, column));
            let (scale, words) =
                (self.scales.read(scales, column), words.as_chunks().0[column..].iter().step_by(width));
            for (word, target) in words.zip(target.chunks_mut(32 / self.bits)) {
                for (index, weight) in target.iter_mut().enumerate() {
                    let code = u32::from_le_bytes(*word) >> (index * self.bits) & ((1 << self.bits) - 1);
                    *weight = (self.levels.as_ref().map_or(code as f32, |levels| levels[code as usize])
                        - zero)
                        * scale;
                }
            }
        }
    }

    pub(super) fn loops(&self, vectors: Vectors) -> Loops {
        let loops = match (self.bits, self.levels.is_some()) {
            (2, _) => loops::<Words<2, false>>(vectors),
            (4, false) => loops::<Words<4, false>>(vectors),
            (4, true) => loops::<Words<4, true>>(vectors),
            _ => loops::<Words<8, false>>(vectors),
        };
        Loops { rounded: self.rounds_inputs.then(|| Rounded::new(self, vectors)), ..loops }
    }
}

struct Words<const BITS: usize, const HAS_LEVELS: bool>;

impl<const BITS: usize, const HAS_LEVELS: bool> Decoder for Words<BITS, HAS_LEVELS> {
    #[inline(always)]
    unsafe fn decode<V: Vector>(
        encoding: &Encoding,
        panel: *const u8,
        depth: Range<usize>,
        mut ahead: Ahead,
        mut visit: impl FnMut([V; 2]),
    ) {
        let Encoding::Codes(codes) = encoding else { return };
        let (width, per_word, levels) = (2 * V::LANES, 32 / BITS, codes.levels.unwrap_or_default());
        let (mut row, mut index) = (depth.start, depth.start / codes.block);
        while row < depth.end {
            let block = panel.wrapping_add(index * codes.block_bytes(width));
            let skipped = (row - index * codes.block) / per_word;
            let mut source = block.wrapping_add(codes.header_bytes(width) + skipped * 4 * width);
            let end = depth.end.min((index + 1) * codes.block);
            ahead.pass(codes.header_bytes(width));
            // SAFETY: the caller's contract. A block is whole, even if the depth ends within it.
            unsafe {
                let [scales, zeros] = codes.header::<V>(block);
                while row < end {
                    let mut words = [V::load(source), V::load(source.add(2 * width))];
                    for _ in 0..per_word.min(end - row) {
                        let mut weights = words;
                        for half in 0..2 {
                            let code = words[half].and(V::splat((1 << BITS) - 1));
                            let value = if HAS_LEVELS { code.look_up(&levels) } else { code.to_float() };
                            weights[half] = value.sub(zeros[half]).mul(scales[half]);
                            words[half] = words[half].shift_down(BITS);
                        }
                        visit(weights);
                    }
                    ahead.pass(4 * width);
                    (row, source) = (row + per_word, source.add(4 * width));
                }
            }
            index += 1;
        }
    }
}
