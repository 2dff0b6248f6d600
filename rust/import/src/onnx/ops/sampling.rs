//! Reading an image at points that data decides.

use hilt_core::prim::{Padding, Reduction};
use hilt_core::{DType, Result, ensure};
use hilt_graph::library::Taps;
use hilt_graph::{Args, Rule, Val};

use super::Site;
use super::conv::{Sliding, bias};
use super::resize::Filter;

/// The places that `filter` reads around each of `points`, and their weights, along a new first axis.
fn neighbours(points: Val, filter: Filter) -> Result<[Val; 2]> {
    let (trace, dtype) = (points.trace, points.dtype());
    if filter == Filter::Nearest {
        return Ok([points.round().unsqueeze(&[0]), trace.number(1.0, dtype)]);
    }
    let steps = (trace.int(2 * filter.radius()).iota() + (1 - filter.radius()) as f64).cast(dtype);
    let places = steps.along(0, points.rank()? + 1) + points.floor();
    Ok([places, filter.weight(points - places)])
}

/// The values of `images[batch, channels, space...]` at some points, as `[points..., channels]`.
///
/// `image` has the number of each point's image and its weight, as one tap. `taps` has the places and weights
/// along each axis of space. A place outside the image takes no part.
fn sample<'a>(
    images: Val<'a>,
    image: [Val<'a>; 2],
    taps: &[[Val<'a>; 2]],
    kind: Reduction,
) -> Result<Val<'a>> {
    let images = images.of_rank(taps.len() + 2, "the points must have a coordinate for each axis of space");
    let stride = |axis: i64| images.shape().part(axis + 1, i64::MAX).product();
    let space = (2..)
        .zip(taps)
        .map(|(axis, &[places, weights])| Taps::within(places, weights, images.dim(axis), stride(axis)));
    let factors: Vec<Taps> =
        [Taps { offsets: image[0] * stride(1), weights: image[1] }].into_iter().chain(space).collect();
    images
        .move_axis(1, taps.len() + 1)?
        .resized(&[images.dim(0) * stride(1), images.dim(1)])
        .blend(0, &factors, kind)
}

#[derive(Clone, Copy)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

fn grid_sample<'a>(args: &Args<'a>, filter: Filter, outside: Outside, corners: bool) -> Result<Val<'a>> {
    let (x, rank) =
        (args[0].typed("floats", DType::is_float).widen(), args[0].rank_at_least(3, "the input")?);
    ensure!(rank <= 6, Unimplemented, "more than 4 axes of space are not supported");
    let grid = args[1].cast(x.dtype()).of_rank(rank, "the grid must have the rank of the input");
    let grid = grid
        .check(grid.dim(-1).equal(rank as f64 - 2.0), "the grid needs a coordinate for each axis of space");
    let grid = grid.check(grid.dim(0).equal(x.dim(0)), "the grid and the input must have one batch size");
    let place = |at: Val<'a>, len: Val<'a>| match outside {
        Outside::Zeros => at,
        Outside::Border => at.clamp(0.0, len - 1.0),
        Outside::Reflection => {
            let (low, width) = if corners { (0.0, (len - 1.0).max(1.0)) } else { (-0.5, len) };
            (width - ((at - low).floor_mod(width * 2.0) - width).abs() + low).clamp(0.0, len - 1.0)
        }
    };
    let taps = |axis: usize| {
        let (given, len) = (
            grid.take(rank - 1, args.trace.int((rank - 1 - axis) as i64)),
            x.dim(axis as i64).cast(x.dtype()),
        );
        let at = if corners { (given + 1.0) / 2.0 * (len - 1.0) } else { ((given + 1.0) * len - 1.0) / 2.0 };
        // Far enough out, `float32` cannot tell a point's neighbours apart.
        let reach = filter.radius() as f64;
        let at = if let Outside::Border = outside { at.clamp(-reach, len + (reach - 1.0)) } else { at };
        neighbours(at, filter).map(|[places, weights]| [place(places, len), weights])
    };
    let image = [
        x.dim(0).iota().unsqueeze(&[0]).unsqueeze(&(2..rank).collect::<Vec<_>>()),
        args.trace.number(1.0, x.dtype()),
    ];
    let taps: Vec<_> = (2..rank).map(taps).collect::<Result<_>>()?;
    sample(x, image, &taps, Reduction::Sum)?.cast(args[0].dtype()).move_axis(rank - 1, 1)
}

fn affine_grid<'a>(theta: Val<'a>, sizes: Val<'a>, corners: bool) -> Result<Val<'a>> {
    let (matrices, spatial) = (theta.widen(), sizes.size().demand_one()? - 2);
    ensure!(spatial == 2 || spatial == 3, "the size must have 4 or 5 entries");
    let (rank, shape) = (spatial as usize + 2, theta.trace.ints(&[spatial, spatial + 1]));
    let matrices = matrices.check(theta.shape().part(1, 3).same_sizes(shape), "theta must suit the size");
    let column =
        |index: i64| matrices.take(2, theta.trace.int(index)).unsqueeze(&(1..rank - 1).collect::<Vec<_>>());
    let grid = (0..spatial).fold(column(spatial), |grid, index| {
        let size = sizes.at(spatial + 1 - index);
        let [at, size] = [size.iota(), size].map(|x| x.cast(matrices.dtype()));
        let scaled = if corners { at * 2.0 / (size - 1.0).max(1.0) } else { (at * 2.0 + 1.0) / size } - 1.0;
        grid + scaled.along((spatial - index) as usize, rank) * column(index)
    });
    Ok(grid.cast(theta.dtype()))
}

struct RoiAlign {
    bins: [i64; 2],
    ratio: i64,
    scale: f64,
    takes_max: bool,
    centred: bool,
}

impl RoiAlign {
    fn read(site: &mut Site) -> Result<RoiAlign> {
        let modes = [("half_pixel", true), ("output_half_pixel", false)];
        Ok(RoiAlign {
            bins: [site.attrs.or("output_height", 1)?, site.attrs.or("output_width", 1)?],
            ratio: site.attrs.or("sampling_ratio", 0)?,
            scale: site.attrs.or("spatial_scale", 1.0)?,
            takes_max: site
                .choice("mode", &[("avg", false), ("max", true), ("AVG", false), ("MAX", true)])?,
            centred: site.opset >= 16 && site.choice("coordinate_transformation_mode", &modes)?,
        })
    }

    fn lower<'a>(&self, args: &Args<'a>) -> Result<Val<'a>> {
        let RoiAlign { bins, ratio, scale, takes_max, centred } = *self;
        let (trace, x) = (args.trace, args[0].widen());
        let boxes = args[1].widen().resized(&[args[2].size(), trace.int(4)]) * scale
            - if centred { 0.5 } else { 0.0 };
        // The axes are the samples of a bin, the regions, and the rows and columns of bins. Every region gets as
        // many samples as the largest, and counts only its own.
        let along = |axis: usize| {
            let [start, end] =
                [1, 3].map(|corner| boxes.take(1, trace.int(corner - axis as i64)).along(0, 3));
            let bin = if centred { end - start } else { (end - start).max(1.0) } / bins[axis] as f64;
            let len = x.dim(axis as i64 + 2).cast(x.dtype());
            let edge = start + trace.int(bins[axis]).iota().cast(x.dtype()).along(axis + 1, 3) * bin;
            let count = if ratio > 0 { trace.number(ratio as f64, x.dtype()) } else { bin.ceil() };
            let position = |sample: Val<'a>| edge + (sample + 0.5) * bin / count;
            let is_inside = |at: Val<'a>| at.greater_equal(-1.0) & at.less_equal(len);
            let samples = |most: Val<'a>| most.cast(DType::I64).iota().cast(x.dtype()).along(0, 4);
            let samples = if ratio > 0 {
                samples(count)
            } else {
                // They are at least half an element apart, so however large a region is, few are inside.
                let most = count.less(f64::INFINITY).select(count, 0.0).flat().reduce(Reduction::Max, &[0]);
                let skipped = ((-edge - 1.0) * count / bin - 1.5).floor();
                samples(most.clamp(1.0, len * 2.0 + 8.0)) + skipped.greater(0.0).select(skipped, 0.0)
            };
            let at = position(samples);
            let [places, weights] = neighbours(at.clamp(0.0, len - 1.0), Filter::Linear)?;
            let places = (samples.less(count) & is_inside(at)).select(places.min(len - 1.0), -1.0);
            // A sample's two taps are neighbours, so that those of one element are near each other.
            let taps = [places, weights].map(|part| {
                part.transpose([1, 0, 2, 3, 4])
                    .reshape(part.take(0, trace.int(0)).shape_with(0, at.dim(0) * 2.0))
            });
            let overhangs = !(is_inside(position(count * 0.0)) & is_inside(position(count - 1.0)));
            Ok::<_, hilt_core::Error>((taps, count, overhangs))
        };
        let (rows, columns) = (along(0)?, along(1)?);
        let image =
            [args[2].index().flat().in_range(x.dim(0)).unsqueeze(&[0, 2, 3]), trace.number(1.0, x.dtype())];
        let y =
            sample(x, image, &[rows.0, columns.0], if takes_max { Reduction::Max } else { Reduction::Sum })?;
        let y = if takes_max {
            // A sample outside the image is zero, and so is a bin without samples.
            let has_zero = rows.2 | columns.2 | rows.1.min(columns.1).less(1.0);
            has_zero.unsqueeze(&[3]).select(y.max(0.0), y)
        } else {
            y / (rows.1.max(1.0) * columns.1.max(1.0)).flat().along(0, 4)
        };
        y.cast(args[0].dtype()).move_axis(3, 1)
    }
}

/// Samples each tap of each window at its own offset, and multiplies those by the weights.
fn deform_conv<'a>(args: &Args<'a>, sliding: &Sliding, sets: usize) -> Result<Val<'a>> {
    let (trace, x, (weights, conv)) = (args.trace, args[0].widen(), sliding.with(args[1].widen())?);
    let Padding::Explicit(pads) = &conv.padding else {
        return Err(super::unsupported("auto_pad", &conv.padding));
    };
    let int = |value: usize| trace.int(value as i64);
    let (spatial, sets, groups) = (pads.len(), int(sets), int(conv.groups));
    ensure!(spatial <= 3, Unimplemented, "more than 3 axes of space are not supported");
    let (kernel, space) = (weights.shape().part(2, i64::MAX), args[2].shape().part(2, i64::MAX));
    let (batch, taps, places) = (x.dim(0), kernel.product(), space.product());
    let x = x.long_enough(weights, &conv);
    // The points are `[batch, places, sets, taps]`, so that the samples of one place are a row of the product.
    let offsets =
        args[2].widen().resized(&[batch, sets, taps, int(spatial), places]).transpose([3, 0, 4, 1, 2]);
    let around = |axis: usize| {
        let coordinate = |sizes: Val<'a>| {
            (sizes.product().iota() / sizes.part(axis as i64 + 1, i64::MAX).product())
                .floor_mod(sizes.at(axis as i64))
        };
        let span = (kernel.at(axis as i64) - 1.0) * int(conv.dilations[axis]) + 1.0;
        let room = x.dim(axis as i64 + 2) + int(pads[axis].0) + int(pads[axis].1) - span;
        let fits = space.at(axis as i64).equal(room.floor_div(int(conv.strides[axis])) + 1.0);
        let offsets = offsets.check(fits, "the offsets must have the size of the result");
        let starts = coordinate(space) * int(conv.strides[axis]) - int(pads[axis].0);
        let [starts, steps] =
            [starts, coordinate(kernel) * int(conv.dilations[axis])].map(|part| part.cast(x.dtype()));
        neighbours(starts.along(0, 3) + steps + offsets.at(axis as i64), Filter::Linear)
    };
    let images = x.reshape(
        trace.concat(&[trace.vector(&[batch * sets, x.dim(1) / sets]), x.shape().part(2, i64::MAX)], 0),
    );
    let image = (batch * sets).iota().resized(&[int(1), batch, int(1), sets, int(1)]);
    let mask = args.get(4).map_or(trace.number(1.0, x.dtype()), |mask| {
        mask.widen().resized(&[int(1), batch, sets, taps, places]).transpose([0, 1, 4, 2, 3])
    });
    let samples = sample(
        images,
        [image, mask],
        &(0..spatial).map(around).collect::<Result<Vec<_>>>()?,
        Reduction::Sum,
    )?;
    let (channels, outputs) = (weights.dim(1), weights.dim(0));
    let rows = samples.transpose([0, 1, 3, 2, 4]).resized(&[batch * places, taps, groups, channels]);
    let rows = rows.transpose([2, 0, 1, 3]).resized(&[groups, batch * places, taps * channels]);
    let filters = weights.resized(&[groups, outputs / groups, channels, taps]).transpose([0, 3, 2, 1]);
    let filters = filters.resized(&[groups, taps * channels, outputs / groups]);
    // One matrix of constant weights is packed once.
    let y = rows.matmul(if conv.groups == 1 { filters.squeeze(&[0]) } else { filters }).transpose([1, 0, 2]);
    let y = y.resized(&[batch, places, outputs]).transpose([0, 2, 1]).reshape(args[2].shape_with(1, outputs));
    Ok(bias(args, 3).map_or(y, |bias| y + bias.widen().along(1, spatial + 2)).cast(args[0].dtype()))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "GridSample" => {
            use Filter::*;
            let cubic = Cubic(-0.75);
            let filters = [
                ("linear", Linear),
                ("bilinear", Linear),
                ("nearest", Nearest),
                ("cubic", cubic),
                ("bicubic", cubic),
            ];
            let modes =
                [("zeros", Outside::Zeros), ("border", Outside::Border), ("reflection", Outside::Reflection)];
            let (filter, outside) = (site.choice("mode", &filters)?, site.choice("padding_mode", &modes)?);
            let corners = site.attrs.or("align_corners", false)?;
            Rule::new(2..=2, move |args| grid_sample(args, filter, outside, corners))
        }
        "AffineGrid" => {
            let corners = site.attrs.or("align_corners", false)?;
            Rule::new(2..=2, move |args| affine_grid(args[0], args[1], corners))
        }
        "RoiAlign" => {
            let align = RoiAlign::read(site)?;
            Rule::new(3..=3, move |args| align.lower(args))
        }
        "DeformConv" => {
            let (sliding, sets) = (Sliding::read(site, true)?, site.attrs.or("offset_group", 1)?);
            Rule::new(3..=5, move |args| deform_conv(args, &sliding, sets))
        }
        _ => return Ok(None),
    }))
}
