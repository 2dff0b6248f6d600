//! Kernels whose result is a function of position.

use hilt_core::Result;
use hilt_core::schedule::Launch;

use crate::call::{Call, Kernel, kernel};

fn fill<T>(call: &Call, len: usize, cost: usize, value: impl Fn(usize) -> T + Sync) -> Result<()> {
    call.split(len, cost, |range| {
        // SAFETY: the ranges partition the output.
        range.for_each(|index| unsafe { call.output::<T>().add(index).write(value(index)) });
        Ok(())
    })
}

pub(super) fn iota(launch: &Launch) -> Result<Kernel> {
    let len = launch.output.layout.len();
    kernel(move |call| fill(call, len, 2, |index| index as i64))
}

/// Threefry-2x32 with 20 rounds (Salmon et al., 2011). It needs only 32-bit adds, so a GPU can match it.
fn threefry(key: u64, counter: u64) -> u64 {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let (low, high) = (key as u32, (key >> 32) as u32);
    let keys = [low, high, low ^ high ^ 0x1BD1_1BDA];
    let (mut x, mut y) = ((counter as u32).wrapping_add(low), ((counter >> 32) as u32).wrapping_add(high));
    for block in 1..=5 {
        for rotation in ROTATIONS[(block - 1) % 2] {
            x = x.wrapping_add(y);
            y = y.rotate_left(rotation) ^ x;
        }
        x = x.wrapping_add(keys[block % 3]);
        y = y.wrapping_add(keys[(block + 1) % 3]).wrapping_add(block as u32);
    }
    u64::from(y) << 32 | u64::from(x)
}

pub(super) fn random(launch: &Launch) -> Result<Kernel> {
    let len = launch.output.layout.len();
    kernel(move |call| {
        // SAFETY: the key is one `u64`.
        let key = unsafe { call.input::<u64>(0).read() };
        fill(call, len, 32, |index| (threefry(key, index as u64) >> 11) as f64 / (1u64 << 53) as f64)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn threefry_matches_the_published_vectors() {
        assert_eq!(super::threefry(0, 0), 0x99ba4efe_6b200159);
        assert_eq!(super::threefry(0x03707344_13198a2e, 0x85a308d3_243f6a88), 0x483df7a0_c4923a9c);
    }
}
