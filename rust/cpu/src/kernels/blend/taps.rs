//! Listing the entries and weights that each point of a blend takes.

use std::ops::Range;

use hilt_core::prim::Reduction;
use hilt_core::{Layout, Result, ensure};

use crate::call::Call;
use crate::strided;

/// Up to this many taps of a point are all worked out, without branches, before those that count are picked.
const FEW_TAPS: usize = 16;

/// The position of an entry, and its weight.
pub(super) type Tap = (isize, f32);

/// The offsets and the weights of one factor: the distance between taps, and the view of the first.
pub(super) struct Factor {
    pub taps: usize,
    pub views: [(isize, Layout); 2],
}

#[derive(Default)]
pub(super) struct Listing {
    pub taps: Vec<Tap>,
    /// Where each point's taps end.
    pub ends: Vec<usize>,
    offsets: Vec<i64>,
    weights: Vec<f32>,
    of_factor: Vec<Tap>,
}

impl Listing {
    /// Works out each combination for all `count` points at once, in more rows after those of the factors.
    fn combine_few(&mut self, factors: &[Factor], count: usize) {
        let Listing { taps, ends, offsets, weights, .. } = self;
        // No sum of these overflows, and one with a negative term is negative.
        offsets
            .iter_mut()
            .for_each(|offset| *offset = if *offset < 0 { -1 << 56 } else { (1 << 50).min(*offset) });
        let (mut rows, mut next) = (0..factors[0].taps, factors[0].taps);
        for factor in &factors[1..] {
            let first = offsets.len() / count;
            for (a, b) in rows.flat_map(|a| (next..next + factor.taps).map(move |b| (a * count, b * count))) {
                let end = offsets.len();
                offsets.extend_from_within(a..a + count);
                weights.extend_from_within(a..a + count);
                let ((offsets, sums), (weights, products)) =
                    (offsets.split_at_mut(end), weights.split_at_mut(end));
                sums.iter_mut().zip(&offsets[b..]).for_each(|(sum, offset)| *sum += offset);
                products.iter_mut().zip(&weights[b..]).for_each(|(product, weight)| *product *= weight);
            }
            (rows, next) = (first..offsets.len() / count, next + factor.taps);
        }
        taps.resize(rows.len() * count, (0, 0.0));
        let mut len = 0;
        for point in 0..count {
            for at in rows.clone().map(|row| row * count + point) {
                taps[len] = (offsets[at] as isize, weights[at]);
                len += usize::from(offsets[at] >= 0);
            }
            ends.push(len);
        }
        taps.truncate(len);
    }

    /// Combines only the taps that count, one point at a time. If it `merges`, near taps of one entry become one.
    fn combine_many(&mut self, factors: &[Factor], count: usize, merges: bool) {
        let Listing { taps, ends, offsets, weights, of_factor } = self;
        taps.clear();
        for point in 0..count {
            let (first, mut at) = (taps.len(), point);
            taps.push((0, 1.0));
            for factor in factors {
                of_factor.clear();
                for _ in 0..factor.taps {
                    let (offset, weight) = (offsets[at] as isize, weights[at]);
                    at += count;
                    match of_factor.iter_mut().rev().take(2).find(|tap| merges && tap.0 == offset) {
                        Some(same) => same.1 += weight,
                        None if offset >= 0 => of_factor.push((offset, weight)),
                        None => {}
                    }
                }
                let so_far = first..taps.len();
                let Some((head, rest)) = of_factor.split_first() else {
                    taps.truncate(first);
                    continue;
                };
                let both = |a: Tap, b: &Tap| (a.0.saturating_add(b.0), a.1 * b.1);
                for index in so_far {
                    let earlier = taps[index];
                    taps[index] = both(earlier, head);
                    rest.iter().for_each(|tap| taps.push(both(earlier, tap)));
                }
            }
            ends.push(taps.len());
        }
    }
}

pub(super) struct Source {
    pub factors: Vec<Factor>,
    pub entries: usize,
    pub stride: isize,
    /// The combinations of taps that a point may have.
    pub taps: usize,
    pub kind: Reduction,
}

impl Source {
    /// Lists every combination of one tap of each factor, for each of `points`.
    pub fn list(&self, call: &Call, points: Range<usize>, listing: &mut Listing) -> Result<()> {
        let Listing { offsets, weights, .. } = listing;
        let (count, rows) = (points.len(), self.factors.iter().map(|factor| factor.taps).sum::<usize>());
        offsets.resize(rows * count, 0);
        weights.resize(rows * count, 0.0);
        let mut row = 0;
        for (index, Factor { taps, views: [(offset_step, offset_view), (weight_step, weight_view)] }) in
            self.factors.iter().enumerate()
        {
            for tap in 0..*taps as isize {
                // SAFETY: each view is one tap of an operand over all points, and a row has room for these.
                unsafe {
                    let from = call.input::<i64>(1 + 2 * index).offset(tap * offset_step).cast();
                    strided::read(
                        8,
                        from,
                        offset_view,
                        points.start,
                        count,
                        offsets[row..].as_mut_ptr().cast(),
                    );
                    let from = call.input::<f32>(2 + 2 * index).offset(tap * weight_step).cast();
                    strided::read(
                        4,
                        from,
                        weight_view,
                        points.start,
                        count,
                        weights[row..].as_mut_ptr().cast(),
                    );
                }
                row += count;
            }
        }
        listing.ends.clear();
        match self.taps <= FEW_TAPS {
            true => listing.combine_few(&self.factors, count),
            false => listing.combine_many(&self.factors, count, self.kind == Reduction::Sum),
        }
        for (position, _) in &mut listing.taps {
            let entries = self.entries;
            ensure!(
                (*position as usize) < entries,
                "index {position} is out of range for an axis of size {entries}"
            );
            *position *= self.stride;
        }
        Ok(())
    }
}
