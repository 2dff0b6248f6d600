//! Projective transforms of channels-last images. They run on the host, as four gathers of single pixels take
//! several times as long. Each step is rounded as in TensorFlow, so both choose the same pixels and bytes.

use hilt_core::{DType, Result, Scalar, Tensor, UNKNOWN, ensure, error};
use hilt_graph::effect::Hosted;
use hilt_graph::{Args, Rule, Val};

use super::host::sized;
use super::{Use, parallel};

/// The pixels that one task gives.
const TASK: usize = 1 << 12;

/// Without a call to the C library, which processors that cannot round would need.
#[inline]
fn floor(x: f32) -> f32 {
    /// From here on every `float32` is whole, so adding this rounds.
    const WHOLE: f32 = 8_388_608.0;
    let nearest = if x.abs() < WHOLE { (x.abs() + WHOLE - WHOLE).copysign(x) } else { x };
    nearest - f32::from(nearest > x)
}

/// What lies outside an image.
#[derive(Clone, Copy, PartialEq)]
enum Fill {
    Constant,
    Nearest,
    Reflect,
    Wrap,
}

impl Fill {
    /// The position that stands for `at`, along an axis of `len`.
    #[inline(always)]
    fn position(self, at: f32, len: f32) -> f32 {
        let last = len - 1.0;
        let moved = match self {
            _ if at >= 0.0 && at <= last => return at,
            Fill::Constant => return at,
            Fill::Nearest => at,
            Fill::Reflect => {
                let period = 2.0 * len;
                let rest = at.abs() - period * floor(at.abs() / period);
                match at < 0.0 {
                    true if rest > len => period - rest,
                    true => rest - 1.0,
                    false if rest < len => rest,
                    false => period - rest - 1.0,
                }
            }
            // TensorFlow counts turns by the last position, but moves by the length.
            Fill::Wrap => {
                let turns = floor(at.abs() / last.max(1.0));
                if at < 0.0 { at + len * (turns + 1.0) } else { at - len * turns }
            }
        };
        moved.min(last).max(0.0)
    }
}

struct Image<'a, T> {
    pixels: &'a [T],
    height: usize,
    width: usize,
    /// The pixel that is everywhere around it.
    outside: &'a [T],
}

impl<T: Scalar> Image<'_, T> {
    /// The pixel at a position, less its fraction.
    #[inline(always)]
    fn at(&self, y: f32, x: f32) -> &[T] {
        let (row, column, channels) = (y as i64 as usize, x as i64 as usize, self.outside.len());
        match y > -1.0 && x > -1.0 && row < self.height && column < self.width {
            true => &self.pixels[(row * self.width + column) * channels..][..channels],
            false => self.outside,
        }
    }

    #[inline]
    fn nearest(&self, y: f32, x: f32, pixel: &mut [T]) {
        // Ties go away from zero. Adding exactly a half would round up the number just below a half.
        let half = 0.5f32.next_down();
        match (pixel, self.at(y + half.copysign(y), x + half.copysign(x))) {
            ([gray], [value]) => *gray = *value,
            ([red, green, blue], &[r, g, b]) => (*red, *green, *blue) = (r, g, b),
            (pixel, values) => pixel.copy_from_slice(values),
        }
    }
}

impl Image<'_, f32> {
    #[inline]
    fn bilinear(&self, y: f32, x: f32, pixel: &mut [f32]) {
        let (top, left) = (floor(y), floor(x));
        let (bottom, right) = (top + 1.0, left + 1.0);
        let corners =
            [self.at(top, left), self.at(top, right), self.at(bottom, left), self.at(bottom, right)];
        for (channel, value) in pixel.iter_mut().enumerate() {
            let upper = (right - x) * corners[0][channel] + (x - left) * corners[1][channel];
            let lower = (right - x) * corners[2][channel] + (x - left) * corners[3][channel];
            *value = (bottom - y) * upper + (y - top) * lower;
        }
    }
}

/// The operands are the images, a transform for each, the result's two sizes, and the pixel outside.
fn warp<T: Scalar>(
    call: &Hosted,
    fill: Fill,
    sample: impl Fn(&Image<T>, f32, f32, &mut [T]) + Sync,
) -> Result<Tensor> {
    let operands = call.read_all()?;
    let [batch, height, width, channels] = [0, 1, 2, 3].map(|axis| operands[0].shape()[axis]);
    let (pixels, outside) = (operands[0].as_slice::<T>()?, operands[3].as_slice::<T>()?);
    let (transforms, sizes) =
        (operands[1].as_slice::<f32>()?.as_chunks::<8>().0, operands[2].as_slice::<i64>()?);
    let (extents, rows, columns) = ([height as f32, width as f32], sizes[0] as usize, sizes[1] as usize);
    Tensor::build_as(&[batch, rows, columns, channels], |all: &mut [T]| {
        let (work, area, tasks) = (all.len(), rows * columns * channels, (rows * columns).div_ceil(TASK));
        let parts = all.chunks_mut(area.max(1)).flat_map(|image| image.chunks_mut(TASK * channels));
        parallel::for_each(call, parts, work, |task, part, _| {
            let (index, first) = (task / tasks, task % tasks * TASK);
            let image =
                Image { pixels: &pixels[index * height * width * channels..], height, width, outside };
            let (t, mut row, mut column) = (transforms[index], first / columns, first % columns);
            for pixel in part.chunks_exact_mut(channels) {
                let (y, x) = (row as i64 as f32, column as i64 as f32);
                let projection = t[6] * x + t[7] * y + 1.0;
                if projection == 0.0 {
                    pixel.copy_from_slice(outside);
                } else {
                    let source_y = fill.position((t[3] * x + t[4] * y + t[5]) / projection, extents[0]);
                    let source_x = fill.position((t[0] * x + t[1] * y + t[2]) / projection, extents[1]);
                    sample(&image, source_y, source_x, pixel);
                }
                (row, column) = if column + 1 == columns { (row + 1, 0) } else { (row, column + 1) };
            }
            Ok(())
        })
    })
}

/// `(images, transforms, sizes, fill value?)`
fn transform<'a>(args: &Args<'a>, fill: Fill, is_bilinear: bool) -> Val<'a> {
    let (trace, images) = (args.trace, args[0].of_rank(4, "the images must have rank 4"));
    let (dtype, batch, channels) = (images.dtype(), images.dim(0), images.dim(3));
    let transforms = args[1].of_rank(2, "the transforms must be a matrix");
    let suits =
        (transforms.dim(0).equal(batch) | transforms.dim(0).equal(1.0)) & transforms.dim(1).equal(8.0);
    let transforms = transforms.check(suits, "expected one transform of 8 numbers, or one for each image");
    let sizes = args[2].check(args[2].greater(0.0).all(), "the sizes must be positive").entries(2, "sizes");
    let outside = args.get(3).map_or(trace.zero(dtype), |value| {
        value.of_rank(0, "fill_value must be a scalar").cast(dtype).rounded()
    });
    let carrier = match dtype {
        _ if is_bilinear || dtype.is_half() => DType::F32,
        DType::F32 | DType::F64 | DType::U8 => dtype,
        _ => DType::I64,
    };
    let operands = [
        images.cast(carrier),
        transforms.broadcast(trace.vector(&[batch, trace.int(8)])),
        trace.vector(&sizes),
        outside.cast(carrier).broadcast(trace.vector(&[channels])),
    ];
    let warped = Val::hosted(&operands, sized(carrier, &[UNKNOWN; 4]), move |call| match carrier {
        _ if is_bilinear => warp(call, fill, |image, y, x, pixel| image.bilinear(y, x, pixel)),
        DType::F32 => warp::<f32>(call, fill, |image, y, x, pixel| image.nearest(y, x, pixel)),
        DType::F64 => warp::<f64>(call, fill, |image, y, x, pixel| image.nearest(y, x, pixel)),
        DType::U8 => warp::<u8>(call, fill, |image, y, x, pixel| image.nearest(y, x, pixel)),
        _ => warp::<i64>(call, fill, |image, y, x, pixel| image.nearest(y, x, pixel)),
    });
    warped.resized(&[batch, sizes[0], sizes[1], channels]).cast(dtype)
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let operands = match op_type {
        "ImageProjectiveTransformV2" => 3,
        "ImageProjectiveTransformV3" => 4,
        _ => return Ok(None),
    };
    site.attrs.optional::<DType>("dtype")?;
    let method: String = site.attrs.required("interpolation")?;
    ensure!(
        method == "NEAREST" || method == "BILINEAR",
        Unimplemented,
        "interpolation {method:?} is not supported"
    );
    let fill = match &*site.attrs.or("fill_mode", "CONSTANT".to_owned())? {
        "CONSTANT" => Fill::Constant,
        "NEAREST" => Fill::Nearest,
        "REFLECT" => Fill::Reflect,
        "WRAP" => Fill::Wrap,
        other => return Err(error!(Unimplemented, "fill_mode {other:?} is not supported")),
    };
    Ok(Some(Rule::new(operands..=operands, move |args| Ok(transform(args, fill, method == "BILINEAR")))))
}
