//! Quantised weights, and the definition of their decoding.

use std::sync::Arc;

use hilt_core::prim::Composite;
use hilt_core::{DType, Format, Prim, Result, Tensor};

use crate::Val;

impl Val<'_> {
    /// [`Composite::Decode`] of these codes. The `float32` `scales` and `zeros` are broadcast to the blocks.
    pub fn decode(self, format: Format, scales: Self, zeros: Self) -> Self {
        let blocks = self.trace.vector(&[self.dim(0), self.trace.int(format.blocks() as i64)]);
        let others = [scales, zeros].map(|each| each.broadcast(blocks));
        let composite = Composite::Decode(Arc::new(format));
        let is_folded = self.is_stored() && others.iter().all(|each| each.constant().is_some());
        let is_whole = !self.trace.is_inferring() && (is_folded || self.trace.target().runs(&composite));
        match is_whole && others.iter().all(|each| !each.is_watched()) {
            true => self.then(Prim::Composite(composite), &others),
            false => self.trace.or_fail(self.defined_as(&composite, &others)),
        }
    }

    pub(super) fn decoding(self, format: &Format, scales: Self, zeros: Self) -> Result<Self> {
        format.dims(&[&self.fact(), &scales.fact(), &zeros.fact()])?;
        let (trace, depth) = (self.trace, self.trace.int(format.depth as i64));
        let codes = self.unpacked(format.bits).slice(1, trace.int(0), depth, 1);
        let values = match &format.levels {
            Some(levels) => trace
                .constant(Tensor::from_slice(&[16], &levels.map(f32::from_bits))?)
                .gather(codes, 0, 0, false),
            None => codes.cast(DType::F32),
        };
        let block = trace.int(format.block.min(format.depth) as i64);
        let spread = |each: Self| {
            let sizes = [self.dim(0), each.dim(1), block];
            let repeated = each.unsqueeze(&[2]).broadcast(trace.vector(&sizes));
            repeated.resized(&[sizes[0], sizes[1] * block]).slice(1, trace.int(0), depth, 1)
        };
        Ok((values - spread(zeros)) * spread(scales))
    }

    /// This matrix of bytes, with a column for each code of `bits` in them. The first is in the lowest bits.
    fn unpacked(self, bits: usize) -> Self {
        if bits == 8 {
            return self;
        }
        let plane =
            |shift: usize| ((self / f64::from(1 << shift)) & f64::from((1 << bits) - 1)).unsqueeze(&[2]);
        let planes: Vec<Self> = (0..8).step_by(bits).map(plane).collect();
        self.trace.concat(&planes, 2).resized(&[self.dim(0), self.dim(1) * planes.len() as f64])
    }
}
