//! Elements of under 8 bits. A file packs them end to end, lowest bit first, and a tensor gives each a byte.

use hilt_core::{DType, Result, Tensor, checked_len, ensure};

/// The bytes that a tensor takes in a file.
pub(crate) fn packed_len(dtype: DType, shape: &[usize]) -> Result<usize> {
    Ok((checked_len(shape)? * dtype.bits()).div_ceil(8))
}

/// Fills `elements` with those of this many `bits` from `packed`, which has as many.
pub(crate) fn spread(packed: &[u8], bits: usize, elements: &mut [u8]) {
    match bits {
        2 => spread_groups::<1, 4>(packed, elements),
        4 => spread_groups::<1, 2>(packed, elements),
        _ => spread_groups::<3, 4>(packed, elements),
    }
}

/// Each `BYTES` bytes hold `COUNT` elements.
fn spread_groups<const BYTES: usize, const COUNT: usize>(packed: &[u8], elements: &mut [u8]) {
    let group = |bytes: &[u8]| -> [u8; COUNT] {
        let (word, bits) =
            (bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)), 8 * BYTES / COUNT);
        std::array::from_fn(|index| (word >> (index * bits) & ((1 << bits) - 1)) as u8)
    };
    let (whole, rest) = elements.as_chunks_mut::<COUNT>();
    whole.iter_mut().zip(packed.as_chunks::<BYTES>().0).for_each(|(target, bytes)| *target = group(bytes));
    rest.copy_from_slice(&group(&packed[whole.len() * BYTES..])[..rest.len()]);
}

/// The tensor that a file holds as `bytes`, of any dtype.
pub(crate) fn unpacked(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
    if dtype.bits() >= 8 {
        return Tensor::from_bytes(dtype, shape, bytes);
    }
    let (needed, given) = (packed_len(dtype, shape)?, bytes.len());
    ensure!(given == needed, "{dtype}{shape:?} takes {needed} bytes when packed, but {given} were given");
    Tensor::build(dtype, shape, |elements| {
        spread(bytes, dtype.bits(), elements);
        Ok(())
    })
}
