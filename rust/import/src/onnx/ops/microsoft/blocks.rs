//! Products and gathers of weights that are quantised in blocks.

use std::sync::Arc;

use hilt_core::{DType, Format, Result, ensure};
use hilt_graph::library::axis;
use hilt_graph::{Args, Rule, Val};

use crate::onnx::ops::products::matmul;
use crate::onnx::ops::{Site, unsupported};

/// What the codes of `MatMulBnb4` stand for: bitsandbytes' 4-bit floats, and the quantiles of a normal distribution.
const FP4: [f32; 8] = [0.0, 0.0625 / 12.0, 8.0 / 12.0, 1.0, 4.0 / 12.0, 0.5, 2.0 / 12.0, 0.25];
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The largest size that an attribute may give, so that no product of two overflows.
const MAX_SIZE: usize = i32::MAX as usize;

fn size(site: &mut Site, name: &str) -> Result<usize> {
    let size: usize = site.attrs.required(name)?;
    ensure!(size <= MAX_SIZE, "{name} is {size}, which is too large");
    Ok(size)
}

fn block_size(block: usize) -> Result<usize> {
    let suits = block.is_power_of_two() && (16..=MAX_SIZE).contains(&block);
    ensure!(suits, "block_size must be a power of 2 from 16 up, not {block}");
    Ok(block)
}

fn bits(site: &mut Site) -> Result<usize> {
    match site.attrs.or("bits", 4)? {
        bits @ (2 | 4 | 8) => Ok(bits),
        bits => Err(unsupported("bits", bits)),
    }
}

/// The input called `name` as a matrix of `sizes`, which its attributes have given.
fn matrix<'a>(given: Val<'a>, name: &str, [rows, columns]: [usize; 2]) -> Val<'a> {
    let message = format!("{name} must have {rows} by {columns} elements for these attributes");
    let sizes = given.trace.ints(&[rows as i64, columns as i64]);
    given.check(given.size().equal(sizes.product()), &message).reshape(sizes)
}

fn bytes(given: Val) -> Val {
    given.typed("uint8", |dtype| dtype == DType::U8)
}

/// The first `count` codes of `bits` in each row of `packed`, as floats.
fn unpack<'a>(packed: Val<'a>, bits: usize, count: usize) -> Val<'a> {
    let [zero, one] = [0.0, 1.0].map(|number| packed.trace.number(number, DType::F32));
    packed.decode(Format::new(bits, count, count.max(1)), one, zero)
}

/// `x` times `weights`, whose rows it must have.
fn product<'a>(x: Val<'a>, weights: Val<'a>) -> Result<Val<'a>> {
    matmul(x.typed("floats", DType::is_float).widen(), weights, Val::matmul)
}

/// The `[N, K]` weights of `MatMulNBits`.
fn n_bit_weights<'a>(args: &Args<'a>, format: &Format, rows: usize) -> Val<'a> {
    let (trace, &Format { bits, depth, block, .. }, blocks) = (args.trace, format, format.blocks());
    let codes = matrix(bytes(args[1]), "B", [rows, blocks * block * bits / 8]);
    let scales = matrix(args[2].typed("floats", DType::is_float), "scales", [rows, blocks]).cast(DType::F32);
    let zeros = match args.get(3) {
        None => trace.number(f64::from(1 << (bits - 1)), DType::F32),
        Some(zeros) if zeros.dtype().is_float() => {
            matrix(zeros, "zero_points", [rows, blocks]).cast(DType::F32)
        }
        Some(zeros) => {
            unpack(matrix(bytes(zeros), "zero_points", [rows, (blocks * bits).div_ceil(8)]), bits, blocks)
        }
    };
    let groups = args.get(4).map(|groups| groups.flat().part(0, depth as i64).index());
    let usual = |groups: &Val<'a>| {
        groups.equal(groups.dim(0).iota() / block as f64).all() & groups.dim(0).equal(depth as f64)
    };
    match groups.filter(|groups| !usual(groups).is_literally(1.0)) {
        None => codes.decode(format.clone(), scales, zeros),
        Some(groups) => {
            let groups =
                groups.check(groups.dim(0).equal(depth as f64), "g_idx must have an entry for each of K");
            let [scales, zeros] =
                [scales, zeros].map(|each| each.broadcast(scales.shape()).gather(groups, 1, 0, false));
            (unpack(codes, bits, depth) - zeros) * scales
        }
    }
}

fn matmul_n_bits(site: &mut Site) -> Result<Rule> {
    let (depth, rows, block) =
        (size(site, "K")?, size(site, "N")?, block_size(site.attrs.required("block_size")?)?);
    let (level, prepacked): (i64, i64) =
        (site.attrs.or("accuracy_level", 0)?, site.attrs.or("weight_prepacked", 0)?);
    ensure!((0..=4).contains(&level), "accuracy_level must be from 0 to 4, not {level}");
    if prepacked != 0 {
        return Err(unsupported("weight_prepacked", prepacked));
    }
    let format = Format { rounds_inputs: level == 4, ..Format::new(bits(site)?, depth, block) };
    Ok(Rule::new(3..=6, move |args| {
        let (x, trace) = (args[0], args.trace);
        // Weights without elements stand for a projection that is left out.
        let y = match args[1].size().equal(0.0).demand_one()? {
            0 => product(x, n_bit_weights(args, &format, rows).transpose([1, 0]))?,
            _ => {
                let x = x.check(x.dim(-1).equal(depth as f64), "the last axis of A must be K long");
                let sizes = x.shape_with(x.rank_at_least(1, "A")? - 1, trace.int(rows as i64));
                trace.zero(x.widen().dtype()).broadcast(sizes)
            }
        };
        Ok(args
            .get(5)
            .map_or(y, |bias| y + matrix(bias, "bias", [1, rows]).squeeze(&[0]).widen())
            .cast(x.dtype()))
    }))
}

fn matmul_bnb4(site: &mut Site) -> Result<Rule> {
    let (depth, rows, block) =
        (size(site, "K")?, size(site, "N")?, block_size(site.attrs.required("block_size")?)?);
    let levels = match site.attrs.required("quant_type")? {
        0i64 => std::array::from_fn(|code| if code < 8 { FP4[code] } else { -FP4[code - 8] }),
        1 => NF4,
        other => return Err(unsupported("quant_type", other)),
    };
    let (levels, transposed) = (Some(Arc::new(levels.map(f32::to_bits))), site.attrs.or("transB", true)?);
    // It only tells onnxruntime whether a gradient will be taken.
    site.attrs.optional::<bool>("training_mode")?;
    // The blocks run on from one row to the next.
    let [count, len] = if depth.is_multiple_of(block) { [rows, depth] } else { [1, rows * depth] };
    let format = Format { levels, ..Format::new(4, len, block) };
    Ok(Rule::new(3..=3, move |args| {
        let (trace, codes) = (args.trace, matrix(bytes(args[1]), "B", [count, len.div_ceil(2)]));
        let scales = matrix(args[2], "absmax", [count, format.blocks()]).cast(DType::F32);
        // Here the first code of a byte is in its high bits.
        let weights = (codes * 16.0 + codes / 16.0).decode(format.clone(), scales, trace.zero(DType::F32));
        let weights =
            if count == rows { weights } else { weights.reshape(trace.ints(&[rows as i64, depth as i64])) };
        Ok(product(args[0], if transposed { weights.transpose([1, 0]) } else { weights })?
            .cast(args[0].dtype()))
    }))
}

/// The data of `GatherBlockQuantized` as `float32`, with its blocks `along` that axis.
fn table<'a>(args: &Args<'a>, along: usize, bits: usize, block: usize) -> Result<Val<'a>> {
    let (trace, data, rank) = (args.trace, args[0], args[0].rank()?);
    let is_packed = data.dtype() == DType::U8;
    ensure!(
        !is_packed || bits == 8 || along + 1 == rank,
        Unimplemented,
        "packed bytes must be quantised along their last axis"
    );
    let rows = |x: Val<'a>| {
        let x = x
            .of_rank(rank, "the data, the scales and the zero points must have one rank")
            .move_axis(along, rank - 1)?;
        Ok::<_, hilt_core::Error>(if rank == 2 {
            x
        } else {
            x.resized(&[x.shape().part(0, -1).product(), x.dim(-1)])
        })
    };
    let bits = if is_packed { bits } else { 8 };
    let depth = data.dim(along as i64).demand_one()? as usize * 8 / bits;
    let format = Format::new(bits, depth, if block == 0 { depth.max(1) } else { block });
    let sizes = data.shape_with(along, trace.int(format.blocks() as i64));
    let scales = args[2].typed("floats", DType::is_float).cast(DType::F32);
    let fits = if is_float(data.dtype()) {
        scales.dim(along as i64).equal(sizes.at(along as i64))
    } else {
        scales.shape().same_sizes(sizes)
    };
    let scales =
        rows(scales.check(fits, "there must be a scale for each block of the data").broadcast(sizes))?;
    let zeros = match args.get(3).map(|zeros| zeros.typed(data.dtype().name(), |dtype| dtype == data.dtype()))
    {
        None => trace.number(if is_packed { f64::from(1 << (bits - 1)) } else { 0.0 }, DType::F32),
        Some(zeros) => {
            ensure!(!is_float(data.dtype()), "floats have no zero points");
            let wanted = data.shape_with(along, trace.int((format.blocks() * bits).div_ceil(8) as i64));
            let zeros = rows(zeros.check(
                zeros.shape().same_sizes(wanted),
                "there must be a zero point for each block of the data",
            ))?;
            if is_packed { unpack(zeros, bits, format.blocks()) } else { zeros.cast(DType::F32) }
        }
    };
    let weights = match is_float(data.dtype()) {
        true => {
            let blocks = trace.int(depth as i64).iota() / format.block as f64;
            rows(data)?.cast(DType::F32) * scales.gather(blocks, 1, 0, false)
        }
        false => rows(data.decoded())?.decode(format, scales, zeros),
    };
    let sizes = data.move_axis(along, rank - 1)?.shape_with(rank - 1, trace.int(depth as i64));
    (if rank == 2 { weights } else { weights.reshape(sizes) }).move_axis(rank - 1, along)
}

fn is_float(dtype: DType) -> bool {
    dtype.is_small() && dtype.int_range().is_none()
}

fn gather_block_quantized(site: &mut Site) -> Result<Rule> {
    let (picked, along) = (site.attrs.or("gather_axis", 0)?, site.attrs.or("quantize_axis", 1)?);
    let block = match site.attrs.or("block_size", 128)? {
        0 if site.dtype(0).is_some_and(is_float) => 0,
        block => block_size(block)?,
    };
    let bits = bits(site)?;
    let rule = Rule::new(3..=4, move |args| {
        let rank = args[0].rank_at_least(1, "the data")?;
        let (picked, table) = (axis(picked, rank)?, table(args, axis(along, rank)?, bits, block)?);
        // An index that is out of range gives zeros.
        let (indices, size) = (args[1].index().wrapped(table.dim(picked as i64)), table.dim(picked as i64));
        let is_inside = indices.greater_equal(0.0) & indices.less(size);
        let found = table.gather(is_inside.select(indices, 0.0), picked, 0, false);
        let trailing: Vec<usize> = (0..rank - 1 - picked)
            .map(|axis| indices.rank().map(|rank| rank + axis))
            .collect::<Result<_>>()?;
        Ok(is_inside.unsqueeze(&trailing).select(found, 0.0).cast(args[2].dtype()))
    });
    Ok(rule.like(2))
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "MatMulNBits" => matmul_n_bits(site)?,
        "MatMulBnb4" => matmul_bnb4(site)?,
        "GatherBlockQuantized" => gather_block_quantized(site)?,
        _ => return Ok(None),
    }))
}
