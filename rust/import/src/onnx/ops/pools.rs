//! Pooling, and its inverses. Channels are moved last, where convolutions leave them.

use hilt_core::prim::{Conv, Padding, Reduction};
use hilt_core::{DType, Prim, Result, Shape, ensure};
use hilt_graph::library::PadMode;
use hilt_graph::{Rule, Val};

use super::Site;
use super::conv::{Sliding, per_axis};

struct Pool {
    kernel: Shape,
    geometry: Conv,
    /// A last window that runs over the end counts, if it starts within the input or the padding before it.
    ceil: bool,
}

impl Pool {
    fn read(site: &mut Site) -> Result<Pool> {
        let sliding = Sliding::read(site, false)?;
        let spatial = sliding.kernel.as_ref().map_or(0, Vec::len);
        ensure!(spatial > 0, "attribute \"kernel_shape\" is missing");
        let (kernel, geometry) =
            (per_axis(&sliding.kernel, "kernel_shape", spatial, 1)?, sliding.over(spatial)?);
        Ok(Pool { kernel, geometry, ceil: site.attrs.or("ceil_mode", false)? })
    }

    fn rank(&self) -> usize {
        self.kernel.len() + 2
    }

    /// The axes that run through each window.
    fn within(&self) -> Shape {
        (self.rank()..self.rank() + self.kernel.len()).collect()
    }

    fn enter<'a>(&self, x: Val<'a>) -> Result<Val<'a>> {
        x.of_rank(self.rank(), &format!("the input must have rank {}", self.rank()))
            .move_axis(1, self.rank() - 1)
    }

    fn leave<'a>(&self, y: Val<'a>) -> Result<Val<'a>> {
        y.move_axis(self.rank() - 1, 1)
    }

    /// `fills` are for the stated padding, and for what a last window needs beyond it.
    fn windows<'a>(&self, mut x: Val<'a>, mode: PadMode, fills: [f64; 2]) -> Val<'a> {
        let (trace, fills) = (x.trace, fills.map(|fill| x.trace.number(fill, x.dtype())));
        let mut rest = Vec::new();
        for (index, &size) in self.kernel.iter().enumerate() {
            let (axis, stride, dilation) =
                (index + 1, self.geometry.strides[index], self.geometry.dilations[index]);
            let (len, step, span) =
                (x.dim(axis as i64), trace.int(stride as i64), trace.int(((size - 1) * dilation + 1) as i64));
            let total = ((len - 1.0).floor_div(step) * step + span - len).max(0.0);
            let pads = match &self.geometry.padding {
                Padding::Explicit(pads) => [pads[index].0, pads[index].1].map(|pad| trace.int(pad as i64)),
                Padding::SameUpper => [total / 2.0, total - total / 2.0],
                Padding::SameLower => [total - total / 2.0, total / 2.0],
            };
            x = x.pad(axis, pads, mode, fills[0]);
            let beyond = (self.ceil && matches!(self.geometry.padding, Padding::Explicit(_))).then(|| {
                let padded = x.dim(axis as i64);
                let last = (padded - span + step - 1.0).floor_div(step) * step;
                last.less(len + pads[0]).select(last + span - padded, 0.0).max(0.0)
            });
            rest.push((axis, beyond, Prim::Window { axis, size, stride, dilation }));
        }
        // A corner that is padding along one axis and beyond another is beyond. Padding copies, so it comes
        // before any window multiplies the elements.
        for &(axis, beyond, _) in &rest {
            x = beyond.map_or(x, |beyond| x.pad(axis, [trace.int(0), beyond], mode, fills[1]));
        }
        rest.into_iter().fold(x, |x, (_, _, window)| x.then(window, &[]))
    }

    fn sum<'a>(&self, x: Val<'a>, padding: f64) -> Val<'a> {
        self.windows(x, PadMode::Constant, [padding, 0.0]).reduce(Reduction::Sum, &self.within())
    }

    /// The largest of each window, and its position in the input, whose space is transposed if `by_columns`.
    fn max<'a>(&self, given: Val<'a>, by_columns: bool) -> Result<Vec<Val<'a>>> {
        let (trace, x, rank) = (given.trace, self.enter(given)?, self.rank());
        let windows = self.windows(x, PadMode::Constant, [f64::NEG_INFINITY; 2]);
        let order: Shape = [0, 1]
            .into_iter()
            .chain((2..rank).map(|axis| if by_columns { rank + 1 - axis } else { axis }))
            .collect();
        let positions = given.size().iota().reshape(given.transpose(order.clone()).shape()).transpose(order);
        let area = self.kernel.iter().fold(trace.int(1), |area, &size| area * trace.int(size as i64));
        let flat = |all: Val<'a>| {
            all.reshape(trace.concat(&[all.shape().part(0, rank as i64), area.unsqueeze(&[0])], 0))
        };
        let best = flat(windows).reduce(Reduction::ArgMax, &[rank]);
        let positions = flat(self.windows(self.enter(positions)?, PadMode::Edge, [0.0; 2]))
            .gather(best, rank, rank, false);
        Ok(vec![self.leave(windows.reduce(Reduction::Max, &self.within()))?, self.leave(positions)?])
    }
}

fn lp<'a>(x: Val<'a>, p: f64, sum: impl FnOnce(Val<'a>) -> Val<'a>) -> Val<'a> {
    x.precisely(|x| {
        let total = sum(x.abs().pow(x.trace.number(p, x.dtype())));
        if p == 2.0 { total.sqrt() } else { total.pow(x.trace.number(1.0 / p, x.dtype())) }
    })
}

fn global(reduce: impl for<'a> Fn(Val<'a>, &[usize]) -> Val<'a> + Send + Sync + 'static) -> Rule {
    Rule::new(1..=1, move |args| {
        let space: Shape = (2..args[0].rank_at_least(2, "the input")?).collect();
        Ok(reduce(args[0], &space).unsqueeze(&space))
    })
}

/// Adds each column into the block of the image that it came from.
fn col2im<'a>(columns: Val<'a>, image: Val<'a>, block: Val<'a>, sliding: &Sliding) -> Result<Val<'a>> {
    let (trace, kernel) = (columns.trace, block.demand()?);
    let (spatial, kernel) = (kernel.len(), kernel.iter().map(|&size| size.max(0) as usize).collect());
    let pool = Pool {
        kernel: per_axis(&Some(kernel), "block_shape", spatial, 1)?,
        geometry: sliding.over(spatial)?,
        ceil: false,
    };
    // What falls on the padding goes to a first row, which is dropped.
    let (size, batch) = (image.product(), columns.of_rank(3, "the input must have rank 3").dim(0));
    let windows = pool.windows(
        (size.iota() + 1.0).reshape(image).unsqueeze(&[0, spatial + 1]),
        PadMode::Constant,
        [0.0; 2],
    );
    let positions = windows.transpose(pool.within().into_iter().chain(0..pool.rank())).flat();
    let channels = columns.dim(1) / block.product();
    let updates = columns.resized(&[batch * channels, positions.size()]).transpose([1, 0]);
    let sums = updates.then(Prim::Scatter(Reduction::Sum), &[positions, size + 1.0]).part(1, i64::MAX);
    Ok(sums.transpose([1, 0]).reshape(trace.concat(&[trace.vector(&[batch, channels]), image], 0)))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "MaxPool" => {
            let (pool, by_columns) = (Pool::read(site)?, site.attrs.or("storage_order", false)?);
            Rule::many(1..=1, 2, move |args| pool.max(args[0], by_columns)).giving(DType::I64)
        }
        "AveragePool" => {
            let (pool, counts_pads) = (Pool::read(site)?, site.attrs.or("count_include_pad", false)?);
            // The standard's tests and onnxruntime divide a last window by different counts.
            let is_disputed =
                pool.ceil && counts_pads && pool.geometry.dilations.iter().any(|&step| step > 1);
            ensure!(
                !is_disputed,
                Unimplemented,
                "dilations with ceil_mode and count_include_pad are not supported"
            );
            Rule::new(1..=1, move |args| {
                pool.leave(pool.enter(args[0])?.precisely(|x| {
                    let one = args.trace.number(1.0, x.dtype());
                    let plane = one.broadcast(x.shape().part(1, -1)).unsqueeze(&[0, pool.rank() - 1]);
                    pool.sum(x, 0.0) / pool.sum(plane, f64::from(u8::from(counts_pads)))
                }))
            })
        }
        "LpPool" => {
            let (pool, p) = (Pool::read(site)?, site.attrs.or("p", 2i64)? as f64);
            Rule::new(1..=1, move |args| pool.leave(lp(pool.enter(args[0])?, p, |x| pool.sum(x, 0.0))))
        }
        "GlobalAveragePool" => global(|x, space| x.mean(space)),
        "GlobalMaxPool" => global(|x, space| x.reduce(Reduction::Max, space)),
        "GlobalLpPool" => {
            let p = site.attrs.or("p", 2i64)? as f64;
            global(move |x, space| lp(x, p, |x| x.reduce(Reduction::Sum, space)))
        }
        "MaxUnpool" => {
            let Pool { kernel, geometry, .. } = Pool::read(site)?;
            Rule::new(2..=3, move |args| {
                let (trace, x) =
                    (args.trace, args[0].of_rank(kernel.len() + 2, "the input must suit kernel_shape"));
                let size = |(index, &size): (usize, &usize)| {
                    let (before, after) = geometry.pads(index, 0, size);
                    (x.dim(index as i64 + 2) - 1.0) * trace.int(geometry.strides[index] as i64)
                        + trace.int(size as i64 - (before + after) as i64)
                };
                let sizes: Vec<Val> =
                    [x.dim(0), x.dim(1)].into_iter().chain(kernel.iter().enumerate().map(size)).collect();
                let shape = args.get(2).unwrap_or_else(|| trace.vector(&sizes));
                let zeros = trace.zero(x.dtype()).broadcast(trace.vector(&[shape.product(), trace.int(1)]));
                Ok(zeros.scatter_rows(args[1].flat(), x.flat().unsqueeze(&[1]), None).reshape(shape))
            })
        }
        "Col2Im" => {
            let sliding = Sliding::read(site, false)?;
            Rule::new(3..=3, move |args| col2im(args[0], args[1], args[2], &sliding))
        }
        _ => return Ok(None),
    }))
}
