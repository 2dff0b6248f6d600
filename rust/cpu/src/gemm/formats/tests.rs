//! Each kind of vector that this machine has, against plain arithmetic. A product reaches only the best for its
//! instruction set.

use std::ptr::null;

use hilt_core::{Buffer, Coded, Format, Tensor};

use super::vector::Vectors;
use super::{Ahead, Codes, Encoding, Tile};
use crate::simd::InstructionSet;

fn noise(index: usize) -> u8 {
    ((index as u64 + 1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        >> 56) as u8
}

/// Rounding changes none of these inputs and each sum is an integer, so the products must be exact.
fn check(vectors: Vectors, width: usize, format: Format, has_zeros: bool, is_extreme: bool) {
    let Format { bits, depth, block, .. } = format;
    let (blocks, row_bytes) = (format.blocks(), depth.div_ceil(8 / bits));
    let bytes: Vec<u8> = (0..width * row_bytes)
        .map(|at| if is_extreme { [255, 0][at / row_bytes % 2] } else { noise(at) })
        .collect();
    let scales: Vec<f32> = (0..width * blocks).map(|at| [1.0, -2.0, 1.0][at % 3]).collect();
    let zero =
        |at: usize| if has_zeros { f32::from(noise(at) >> (8 - bits)) } else { (1 << (bits - 1)) as f32 };
    let zeros: Vec<f32> = (0..width * blocks).map(zero).collect();
    let operands = [
        Tensor::from_slice(&[width, row_bytes], &bytes).unwrap(),
        Tensor::from_slice(&[width, blocks], &scales).unwrap(),
        Tensor::from_slice(&[width, blocks], &zeros).unwrap(),
    ];
    let (codes, panel) = Codes::pack(&[Coded::new(format, &operands).unwrap()], width).unwrap().unwrap();
    let encoding = Encoding::Codes(codes);
    let weight = |k: usize, column: usize| {
        let code = bytes[column * row_bytes + k * bits / 8] >> (k * bits % 8) & (255 >> (8 - bits));
        (f32::from(code) - zeros[column * blocks + k / block]) * scales[column * blocks + k / block]
    };
    let input = |at: usize| {
        if is_extreme || (at % depth).is_multiple_of(16) {
            -127.0
        } else {
            f32::from(noise(at).max(1)) - 128.0
        }
    };
    let x: Vec<f32> = (0..8 * depth).map(input).collect();
    let loops = encoding.loops_on(vectors);
    let rounded = loops.rounded.as_ref().unwrap();
    for rows in [1, 2, 4, 8].into_iter().filter(|&rows| rows <= loops.tiles.height) {
        let sum = |at: usize| (0..depth).map(|k| x[at / width * depth + k] * weight(k, at % width)).sum();
        let expected: Vec<f32> = (0..rows * width).map(sum).collect();
        let groups = Buffer::allocate(rows * rounded.row_bytes(depth), None).unwrap();
        // SAFETY: `x` has the rows, and the buffer has room for them.
        unsafe { rounded.round(rows, depth, |row| x[row * depth..].as_ptr(), groups.as_ptr()) };
        for (tiles, a) in [(&loops.tiles, x.as_ptr().cast()), (&rounded.tiles, groups.as_ptr().cast_const())]
        {
            let (mut found, panel) = (vec![0.0; rows * width], panel.as_ptr());
            let (a_row, c, ahead) = (4 * depth as isize, found.as_mut_ptr(), Ahead { next: panel, pace: 0 });
            let tile = Tile {
                a,
                a_row,
                encoding: &encoding,
                panel,
                depth,
                c,
                c_row: width,
                bias: null(),
                scale: 1.0,
                ahead,
                kept: std::ptr::null_mut(),
            };
            // SAFETY: there is one whole panel, and `found` has room.
            unsafe { tiles.run(rows, &tile) };
            assert_eq!(found, expected, "{vectors:?}, {rows} rows, {encoding:?}");
        }
    }
}

#[test]
fn every_kind_of_vector_multiplies_codes_exactly() {
    for isa in InstructionSet::available() {
        for vectors in [Vectors::best(isa), Vectors::best(isa).without_dot()] {
            for (bits, (depth, block)) in [2, 4, 8]
                .into_iter()
                .flat_map(|bits| [(48, 16), (77, 32), (130, 64), (21, 21)].map(|sizes| (bits, sizes)))
            {
                for case in 0..4 {
                    let format = Format { rounds_inputs: true, ..Format::new(bits, depth, block) };
                    check(vectors, 2 * isa.registers().0, format, case & 1 > 0, case & 2 > 0);
                }
            }
        }
    }
}
