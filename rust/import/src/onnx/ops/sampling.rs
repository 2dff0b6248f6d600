//! Reading an image at points that data decides.

use hilt_core::prim::{Padding, Reduction};
use hilt_core::{DType, Result, ensure};
use hilt_graph::{Args, Rule, Val};

use super::Site;
use super::conv::{Sliding, bias};
use super::resize::Filter;

/// The weighted elements, as `[points..., channels]`, whose sum is the value of `images` at some points.
///
/// `images` is `[batch, channels, space...]`. `place` puts a position along one of its axes within it, or
/// else leaves it outside, where all is zero.
fn neighbours<'a>(
    images: Val<'a>,
    image: Val<'a>,
    points: &[Val<'a>],
    filter: Filter,
    place: impl Fn(Val<'a>, Val<'a>) -> Val<'a>,
) -> Result<Vec<Val<'a>>> {
    let (trace, dtype) = (images.trace, images.dtype());
    let images = images.of_rank(points.len() + 2, "the points must have a coordinate for each axis of space");
    let mut terms = vec![(image, trace.number(1.0, dtype))];
    for (index, &point) in points.iter().enumerate() {
        let len = images.dim(index as i64 + 2);
        let taps: Vec<Val> = match filter {
            Filter::Nearest => vec![point.round()],
            _ => {
                (1 - filter.radius()..=filter.radius()).map(|offset| point.floor() + offset as f64).collect()
            }
        };
        let further = |(row, weight): (Val<'a>, Val<'a>), tap: Val<'a>| {
            let at = place(tap, len.cast(dtype)).cast(DType::I64);
            let own = if filter == Filter::Nearest { weight } else { weight * filter.weight(point - tap) };
            (row * len + at.clamp(0.0, len - 1.0), (at.greater_equal(0.0) & at.less(len)).select(own, 0.0))
        };
        terms = terms.iter().flat_map(|&term| taps.iter().map(move |&tap| further(term, tap))).collect();
    }
    let count = images.dim(0) * images.shape().part(2, i64::MAX).product();
    let rows = images.move_axis(1, points.len() + 1)?.resized(&[count, images.dim(1)]);
    let term = |(row, weight): (Val<'a>, Val<'a>)| {
        Ok(rows.gather(row, 0, 0, false) * weight.unsqueeze(&[weight.rank()?]))
    };
    terms.into_iter().map(term).collect()
}

fn sum(terms: Vec<Val>) -> Val {
    terms[1..].iter().fold(terms[0], |sum, &term| sum + term)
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
    let place = |at: Val<'a>, len: Val<'a>| match outside {
        Outside::Zeros => at,
        Outside::Border => at.clamp(0.0, len - 1.0),
        Outside::Reflection => {
            let (low, width) = if corners { (0.0, (len - 1.0).max(1.0)) } else { (-0.5, len) };
            (width - ((at - low).floor_mod(width * 2.0) - width).abs() + low).clamp(0.0, len - 1.0)
        }
    };
    let point = |axis: usize| {
        let (given, len) = (
            grid.take(rank - 1, args.trace.int((rank - 1 - axis) as i64)),
            x.dim(axis as i64).cast(x.dtype()),
        );
        let at = if corners { (given + 1.0) / 2.0 * (len - 1.0) } else { ((given + 1.0) * len - 1.0) / 2.0 };
        if let Filter::Cubic(_) = filter { at } else { place(at, len) }
    };
    let (image, points) = (x.dim(0).iota().along(0, rank - 1), (2..rank).map(point).collect::<Vec<_>>());
    sum(neighbours(x, image, &points, filter, place)?).cast(args[0].dtype()).move_axis(rank - 1, 1)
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
        let own = if corners { at * 2.0 / (size - 1.0).max(1.0) } else { (at * 2.0 + 1.0) / size } - 1.0;
        grid + own.along((spatial - index) as usize, rank) * column(index)
    });
    Ok(grid.cast(theta.dtype()))
}

fn roi_align(site: &mut Site) -> Result<Rule> {
    let bins = [site.attrs.or("output_height", 1i64)?, site.attrs.or("output_width", 1)?];
    let (ratio, scale) = (site.attrs.or("sampling_ratio", 0i64)?, site.attrs.or("spatial_scale", 1.0)?);
    let takes_max = site.choice("mode", &[("avg", false), ("max", true)])?;
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let centred = site.opset >= 16 && site.choice("coordinate_transformation_mode", &modes)?;
    Ok(Rule::new(3..=3, move |args| {
        let (trace, x) = (args.trace, args[0].widen());
        let boxes = args[1].widen().resized(&[args[2].size(), trace.int(4)]) * scale
            - if centred { 0.5 } else { 0.0 };
        // The axes are the regions, and for the rows and then the columns, the bins and their samples. Every
        // region gets as many samples as the largest, and counts only its own.
        let [rows, columns] = [0, 1].map(|axis| {
            let [start, end] =
                [1, 3].map(|corner| boxes.take(1, trace.int(corner - axis as i64)).along(0, 5));
            let bin = if centred { end - start } else { (end - start).max(1.0) } / bins[axis] as f64;
            let count = if ratio > 0 {
                trace.number(ratio as f64, x.dtype()).broadcast(bin.shape())
            } else {
                bin.ceil()
            };
            let most = count.flat().reduce(Reduction::Max, &[0]).max(1.0).cast(DType::I64);
            let [own, sample] = [(trace.int(bins[axis]), 1), (most, 2)]
                .map(|(size, at)| size.iota().cast(x.dtype()).along(2 * axis + at, 5));
            let (at, len) =
                (start + own * bin + (sample + 0.5) * bin / count, x.dim(axis as i64 + 2).cast(x.dtype()));
            let (counted, inside) = (sample.less(count), at.greater_equal(-1.0) & at.less_equal(len));
            ((counted & inside).select(at.clamp(0.0, len - 1.0), -2.0), counted, count.max(1.0))
        });
        let image = args[2].index().in_range(x.dim(0)).along(0, 5);
        let terms = neighbours(x, image, &[rows.0, columns.0], Filter::Linear, |at, _| at)?;
        let y = if takes_max {
            let largest = terms[1..].iter().fold(terms[0], |largest, &term| largest.max(term));
            let y = (rows.1 & columns.1)
                .unsqueeze(&[5])
                .select(largest, f64::NEG_INFINITY)
                .reduce(Reduction::Max, &[2, 4]);
            y.equal(f64::NEG_INFINITY).select(trace.zero(x.dtype()), y)
        } else {
            sum(terms).reduce(Reduction::Sum, &[2, 4]) / (rows.2 * columns.2).flat().along(0, 4)
        };
        y.cast(args[0].dtype()).move_axis(3, 1)
    }))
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
    let offsets = args[2].widen().resized(&[batch * sets, taps, int(spatial), places]);
    let point = |axis: usize| {
        let coordinate = |sizes: Val<'a>| {
            (sizes.product().iota() / sizes.part(axis as i64 + 1, i64::MAX).product())
                .floor_mod(sizes.at(axis as i64))
        };
        let regular = coordinate(kernel).unsqueeze(&[1]) * int(conv.dilations[axis])
            + coordinate(space) * int(conv.strides[axis]);
        offsets.take(2, int(axis)) + (regular - int(pads[axis].0)).cast(x.dtype())
    };
    let images = x.reshape(
        trace.concat(&[trace.vector(&[batch * sets, x.dim(1) / sets]), x.shape().part(2, i64::MAX)], 0),
    );
    let points: Vec<Val> = (0..spatial).map(point).collect();
    let samples =
        sum(neighbours(images, (batch * sets).iota().along(0, 3), &points, Filter::Linear, |at, _| at)?);
    let samples = args
        .get(4)
        .map_or(samples, |mask| samples * mask.widen().resized(&[batch * sets, taps, places, int(1)]));
    let (depth, outputs) = (weights.dim(1) * taps, weights.dim(0));
    let columns = samples.transpose([0, 3, 1, 2]).resized(&[batch, groups, depth, places]);
    let y = weights
        .resized(&[groups, outputs / groups, depth])
        .matmul(columns)
        .reshape(args[2].shape_with(1, outputs));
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
        "RoiAlign" => roi_align(site)?,
        "DeformConv" => {
            let (sliding, sets) = (Sliding::read(site, true)?, site.attrs.or("offset_group", 1)?);
            Rule::new(3..=5, move |args| deform_conv(args, &sliding, sets))
        }
        _ => return Ok(None),
    }))
}
