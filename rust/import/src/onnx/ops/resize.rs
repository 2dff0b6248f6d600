//! `Resize` and `Upsample`, one axis at a time. Positions are worked out in `float32`, as onnxruntime does.

use hilt_core::prim::Reduction::{Max, Min, Sum};
use hilt_core::{DType, Result, ensure, error};
use hilt_graph::library::{axes, axis};
use hilt_graph::{Args, Rule, Val};

use super::Site;

/// How a value between elements is made of its neighbours.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter {
    Nearest,
    Linear,
    /// With its coefficient `a`.
    Cubic(f64),
}

impl Filter {
    /// The neighbours that it takes on each side.
    pub fn radius(self) -> i64 {
        if let Filter::Cubic(_) = self { 2 } else { 1 }
    }

    pub fn weight(self, distance: Val) -> Val {
        let t = distance.abs();
        let Filter::Cubic(a) = self else { return (-t + 1.0).max(0.0) };
        t.cubic_weight(a)
    }
}

/// Where an element of the result lies in the input.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    Symmetric,
    PyTorch,
    Corners,
    Asymmetric,
    /// TensorFlow's, for the nearest element.
    Centres,
    Crop,
}

type Rounding = for<'a> fn(Val<'a>) -> Val<'a>;

struct Resize {
    filter: Filter,
    mapping: Mapping,
    /// `None` is what opset 10 left unsaid: down when enlarging, and up when shrinking.
    rounding: Option<Rounding>,
    antialias: bool,
    exclude_outside: bool,
    outside: f64,
    axes: Option<Vec<i64>>,
    /// Which of the ratios of the sizes holds for all axes, if one does.
    common: Option<hilt_core::prim::Reduction>,
}

impl Resize {
    fn positions<'a>(
        &self,
        len: Val<'a>,
        size: Val<'a>,
        scale: Val<'a>,
        [low, high]: [Val<'a>; 2],
    ) -> Val<'a> {
        let [at, len, size] = [size.iota(), len, size].map(|x| x.cast(DType::F32));
        let (half_pixel, several) = ((at + 0.5) / scale - 0.5, size.greater(1.0));
        match self.mapping {
            Mapping::HalfPixel => half_pixel,
            Mapping::Symmetric => len / 2.0 * (-size / (scale * len) + 1.0) + half_pixel,
            Mapping::PyTorch => several.select(half_pixel, 0.0),
            Mapping::Corners => at * (len - 1.0) / (size - 1.0).max(1.0),
            Mapping::Asymmetric => at / scale,
            Mapping::Centres => (at + 0.5) / scale,
            Mapping::Crop => {
                let spread = low * (len - 1.0) + at * (high - low) * (len - 1.0) / (size - 1.0);
                several.select(spread, (low + high) * 0.5 * (len - 1.0))
            }
        }
    }

    fn along<'a>(&self, x: Val<'a>, axis: usize, positions: Val<'a>, scale: Val<'a>) -> Result<Val<'a>> {
        let (trace, rank, last) = (x.trace, x.rank()?, x.dim(axis as i64) - 1.0);
        let pick = |at: Val<'a>| x.gather(at.cast(DType::I64).clamp(0.0, last), axis, 0, false);
        if self.filter == Filter::Nearest {
            let unsaid = || scale.less(1.0).select(positions.ceil(), positions.floor());
            return Ok(pick(self.rounding.map_or_else(unsaid, |round| round(positions))));
        }
        // Against aliasing, the filter is as much wider as the result is smaller.
        let narrowing = if self.antialias { scale.min(1.0) } else { trace.number(1.0, DType::F32) };
        let radius = (narrowing.reciprocal() * self.filter.radius() as f64).ceil();
        let offsets = (radius * 2.0).cast(DType::I64).iota().cast(DType::F32) - radius + 1.0;
        let taps = positions.floor().unsqueeze(&[1]) + offsets;
        let mut weights = self.filter.weight((taps - positions.unsqueeze(&[1])) * narrowing);
        if self.exclude_outside {
            weights = (taps.greater_equal(0.0) & taps.less_equal(last.cast(DType::F32))).select(weights, 0.0);
        }
        if self.exclude_outside || self.antialias {
            let total = weights.reduce_keeping(Sum, &[1]);
            weights = weights / total.equal(0.0).select(total + 1.0, total);
        }
        let weights = weights.cast(x.dtype());
        if self.antialias {
            return Ok((pick(taps) * weights.unsqueeze(&(2..rank - axis + 1).collect::<Vec<_>>()))
                .reduce(Sum, &[axis + 1]));
        }
        let term =
            |tap| pick(taps.take(1, trace.int(tap))) * weights.take(1, trace.int(tap)).along(axis, rank);
        Ok((1..2 * self.filter.radius()).fold(term(0), |sum, tap| sum + term(tap)))
    }

    /// The operands are the region, the scales and the sizes. An empty one is left out.
    fn lower<'a>(&self, given: Val<'a>, operands: [Option<Val<'a>>; 3]) -> Result<Val<'a>> {
        let (trace, rank, dtype) = (given.trace, given.rank()?, given.dtype());
        let listed = self.axes.clone().unwrap_or_else(|| (0..rank as i64).collect());
        axes(&listed, rank)?;
        let stated = |index: usize| match operands[index] {
            Some(operand) if operand.size().demand_one()? > 0 => Ok(Some(operand)),
            _ => Ok::<_, hilt_core::Error>(None),
        };
        let count = trace.int(listed.len() as i64);
        let lens =
            trace.vector(&listed.iter().map(|&axis| given.dim(axis)).collect::<Vec<_>>()).cast(DType::F32);
        let (scales, sizes) = match (stated(1)?, stated(2)?, self.common) {
            (Some(scales), None, _) => (scales.resized(&[count]), None),
            (None, Some(sizes), None) => (sizes.resized(&[count]).cast(DType::F32) / lens, Some(sizes)),
            (None, Some(sizes), Some(kind)) => {
                let scale = (sizes.resized(&[count]).cast(DType::F32) / lens).reduce(kind, &[0]);
                (scale.broadcast(lens.shape()), Some((lens * scale + 0.5).cast(DType::I64)))
            }
            _ => return Err(error!(InvalidArgument, "either the scales or the sizes must be given")),
        };
        let region = if self.mapping == Mapping::Crop { stated(0)? } else { None };
        ensure!(region.is_some() == (self.mapping == Mapping::Crop), "a crop needs a region");
        let region = region.map(|region| region.cast(DType::F32).resized(&[trace.int(2), count]));

        // Convolutions leave the channels last.
        let (channels, last) = (usize::from(rank > 1), given.rank_at_least(1, "the input")? - 1);
        let x = given.move_axis(channels, last)?;
        let mut x = match dtype.is_int() {
            _ if self.filter == Filter::Nearest => x,
            true => x.cast(if dtype.size() > 2 { DType::F64 } else { DType::F32 }),
            false => x.widen(),
        };
        for (index, &own) in (0..listed.len() as i32).map(i64::from).zip(&listed).rev() {
            let (len, scale) = (given.dim(own), scales.at(index));
            let size = sizes.map_or((len.cast(DType::F32) * scale).cast(DType::I64), |sizes| sizes.at(index));
            let is_same =
                if sizes.is_some() && self.common.is_none() { size.equal(len) } else { scale.equal(1.0) };
            if region.is_none() && is_same.demand_one().is_ok_and(|same| same == 1) {
                continue;
            }
            let axis = match axis(own, rank)? {
                1 => last,
                axis => axis - usize::from(axis > 1),
            };
            let positions = self.positions(
                len,
                size,
                scale,
                [0, 1].map(|end| region.map_or(scale, |region| region.at(end).at(index))),
            );
            x = self.along(x, axis, positions, scale)?;
            if region.is_some() {
                let inside =
                    positions.greater_equal(0.0) & positions.less_equal((len - 1.0).cast(DType::F32));
                x = inside.along(axis, rank).select(x, self.outside);
            }
        }
        let x = if dtype.is_int() && x.dtype().is_float() { x.round() } else { x };
        x.cast(dtype).move_axis(last, channels)
    }
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    use Mapping::*;
    if !matches!(op_type, "Resize" | "Upsample") {
        return Ok(None);
    }
    let is_old = op_type == "Upsample" || site.opset < 11;
    let cubic = Filter::Cubic(site.attrs.or("cubic_coeff_a", -0.75)?);
    let filters = [
        ("nearest", Filter::Nearest),
        ("linear", Filter::Linear),
        ("bilinear", Filter::Linear),
        ("cubic", cubic),
    ];
    let mappings = [
        ("half_pixel", HalfPixel),
        ("half_pixel_symmetric", Symmetric),
        ("pytorch_half_pixel", PyTorch),
        ("align_corners", Corners),
        ("asymmetric", Asymmetric),
        ("tf_half_pixel_for_nn", Centres),
        ("tf_crop_and_resize", Crop),
    ];
    let roundings: [(&str, Rounding); 4] = [
        ("round_prefer_floor", |x| (x - 0.5).ceil()),
        ("round_prefer_ceil", |x| (x + 0.5).floor()),
        ("floor", |x| x.floor()),
        ("ceil", |x| x.ceil()),
    ];
    let policies = [("stretch", None), ("not_larger", Some(Min)), ("not_smaller", Some(Max))];
    let resize = Resize {
        filter: site.choice("mode", &filters)?,
        mapping: if is_old { Asymmetric } else { site.choice("coordinate_transformation_mode", &mappings)? },
        rounding: (!is_old).then(|| site.choice("nearest_mode", &roundings)).transpose()?,
        antialias: site.attrs.or("antialias", false)?,
        exclude_outside: site.attrs.or("exclude_outside", false)?,
        outside: site.attrs.or("extrapolation_value", 0.0)?,
        axes: site.attrs.optional("axes")?,
        common: site.choice("keep_aspect_ratio_policy", &policies)?,
    };
    let rule = Rule::new(if is_old { 2..=2 } else { 1..=4 }, move |args: &Args| {
        resize.lower(
            args[0],
            if is_old { [None, args.get(1), None] } else { [1, 2, 3].map(|index| args.get(index)) },
        )
    });
    site.upgraded(9, &["scales"], rule).map(Some)
}
