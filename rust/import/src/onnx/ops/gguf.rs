//! `DequantizePacked`, which decodes the blocks of GGUF files. Each value here has a row for each block.

use hilt_core::DType::{F8E4M3FN, F16, F32, I8, U8, U16, U32};
use hilt_core::{Result, Shape, Tensor, checked_len, ensure, error};
use hilt_graph::{Rule, Val};

use super::{Site, unsupported};

/// A format's name, the elements and the bytes of a block, and how that is decoded.
type Format = (&'static str, usize, usize, for<'a> fn(Blocks<'a>) -> Val<'a>);

/// The formats that index large codebooks, IQ1 to IQ3, are not among them.
const FORMATS: &[Format] = &[
    ("q1_0", 128, 18, |b| scaled(b.fields(2, 16, 1, 1).cast(F32) * 2.0 - 1.0, b.half(0))),
    ("q2_0", 64, 18, |b| scaled(b.fields(2, 16, 2, 1).cast(F32) - 1.0, b.half(0))),
    ("q4_0", 32, 18, |b| scaled(b.fields(2, 16, 4, 16).cast(F32) - 8.0, b.half(0))),
    ("q4_1", 32, 20, |b| shifted(scaled(b.fields(4, 16, 4, 16), b.half(0)), b.half(2))),
    ("q5_0", 32, 22, |b| scaled(b.five_bits(2).cast(F32) - 16.0, b.half(0))),
    ("q5_1", 32, 24, |b| shifted(scaled(b.five_bits(4), b.half(0)), b.half(2))),
    ("q8_0", 32, 34, |b| scaled(b.signed(2, 32), b.half(0))),
    ("q8_1", 32, 36, |b| scaled(b.signed(4, 32), b.half(0))),
    ("q2_k", 256, 84, |b| {
        let (scales, lows) = (b.bytes(0, 16) & 15.0, upper(b.bytes(0, 16), 4));
        shifted(scaled(b.fields(16, 64, 2, 32), scaled(scales, b.half(80))), -scaled(lows, b.half(82)))
    }),
    ("q3_k", 256, 110, |b| {
        let codes = b.fields(32, 64, 2, 32) + b.fields(0, 32, 1, 32) * 4.0;
        let scales = b.fields(96, 8, 4, 8) + b.fields(104, 4, 2, 4) * 16.0;
        scaled(codes.cast(F32) - 4.0, scaled(scales.cast(F32) - 32.0, b.half(108)))
    }),
    ("q4_k", 256, 144, |b| b.with_six_bit_scales(b.fields(16, 128, 4, 32))),
    ("q5_k", 256, 176, |b| b.with_six_bit_scales(b.fields(48, 128, 4, 32) + b.fields(16, 32, 1, 32) * 16.0)),
    ("q6_k", 256, 210, |b| {
        let codes = b.fields(0, 128, 4, 64) + b.fields(128, 64, 2, 32) * 16.0;
        scaled(codes.cast(F32) - 32.0, scaled(b.signed(192, 16), b.half(208)))
    }),
    ("q8_k", 256, 292, |b| {
        scaled(b.signed(4, 256), (b.word(0).cast(U32) + b.word(2).cast(U32) * 65536.0).bitcast(F32))
    }),
    ("iq4_nl", 32, 18, |b| scaled(look_up(&UNEVEN, b.fields(2, 16, 4, 16)), b.half(0))),
    ("iq4_xs", 256, 136, |b| {
        let scales = b.fields(4, 4, 4, 1) + b.fields(2, 2, 2, 1) * 16.0;
        scaled(look_up(&UNEVEN, b.fields(8, 128, 4, 16)), scaled(scales.cast(F32) - 32.0, b.half(0)))
    }),
    ("tq1_0", 256, 54, |b| {
        let parts = [b.trits(0, 32, 5), b.trits(32, 16, 5), b.trits(48, 4, 4)];
        scaled(b.0.trace.concat(&parts, 1) - 1.0, b.half(52))
    }),
    ("tq2_0", 256, 66, |b| scaled(b.fields(0, 64, 2, 32).cast(F32) - 1.0, b.half(64))),
    ("mxfp4", 32, 17, |b| {
        let halved: [f32; 256] = std::array::from_fn(|code| 2f64.powi(code as i32 - 128) as f32);
        scaled(look_up(&DOUBLED_FLOAT4, b.fields(1, 16, 4, 16)), look_up(&halved, b.bytes(0, 1)))
    }),
    ("nvfp4", 64, 36, |b| {
        // A scale is a `float8_e4m3fn` whose sign is not read. Its NaN stands for 0, and its negative for 480.
        let codes = b.bytes(0, 4);
        let size = (codes & 127.0).bitcast(F8E4M3FN).cast(F32);
        let scales = size.equal(size).select(size, codes.equal(255.0).cast(F32) * 480.0);
        scaled(look_up(&DOUBLED_FLOAT4, b.fields(4, 32, 4, 8)), scales * 0.5)
    }),
];

/// The levels of IQ4.
const UNEVEN: [f32; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];
const DOUBLED_FLOAT4: [f32; 16] = [0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.];

fn constant<'a>(beside: Val<'a>, values: &[f32]) -> Val<'a> {
    let trace = beside.trace;
    trace.or_fail(Tensor::from_slice(&[values.len()], values).map(|tensor| trace.constant(tensor)))
}

fn look_up<'a>(table: &[f32], codes: Val<'a>) -> Val<'a> {
    constant(codes, table).gather(codes, 0, 0, false)
}

/// The `bytes` without this many of their lowest `bits`.
fn upper(bytes: Val, bits: i32) -> Val {
    (bytes.cast(F32) * 2f64.powi(-bits)).cast(U8)
}

/// `combine` on equal runs of each row of `values`, and the entry of `each` that goes with the run.
fn by_runs<'a>(values: Val<'a>, each: Val<'a>, combine: fn(Val<'a>, Val<'a>) -> Val<'a>) -> Val<'a> {
    let runs = values.resized(&[each.dim(0), each.dim(1), values.dim(1) / each.dim(1)]);
    combine(runs.cast(F32), each.unsqueeze(&[2])).reshape(values.shape())
}

fn scaled<'a>(values: Val<'a>, scales: Val<'a>) -> Val<'a> {
    by_runs(values, scales, |run, scale| run * scale)
}

fn shifted<'a>(values: Val<'a>, offsets: Val<'a>) -> Val<'a> {
    by_runs(values, offsets, |run, offset| run + offset)
}

/// The bytes of all blocks. A part is given by the byte that it is `at`, and its `len` in bytes.
#[derive(Clone, Copy)]
struct Blocks<'a>(Val<'a>);

impl<'a> Blocks<'a> {
    fn bytes(self, at: i64, len: i64) -> Val<'a> {
        self.0.slice(1, self.0.trace.int(at), self.0.trace.int(at + len), 1)
    }

    fn signed(self, at: i64, len: i64) -> Val<'a> {
        self.bytes(at, len).bitcast(I8)
    }

    fn word(self, at: i64) -> Val<'a> {
        self.bytes(at, 1).cast(U16) + self.bytes(at + 1, 1).cast(U16) * 256.0
    }

    fn half(self, at: i64) -> Val<'a> {
        self.word(at).bitcast(F16).widen()
    }

    /// Each `run` of bytes once for each of the `factors`, and multiplied by it.
    fn planes(self, at: i64, len: i64, run: i64, factors: &[f32]) -> Val<'a> {
        let (trace, count) = (self.0.trace, self.0.dim(0));
        let runs = self.bytes(at, len).resized(&[count, trace.int(len / run), trace.int(1), trace.int(run)]);
        let planes = runs.cast(F32) * constant(runs, factors).unsqueeze(&[1]);
        planes.resized(&[count, trace.int(len * factors.len() as i64)])
    }

    /// Fields of this many `bits`: the lowest of each byte of a `run`, then the next of each, and so on.
    fn fields(self, at: i64, len: i64, bits: i32, run: i64) -> Val<'a> {
        let shifts = Vec::from_iter((0..8 / bits).map(|plane| 2f32.powi(-plane * bits)));
        self.planes(at, len, run, &shifts).cast(U8) & f64::from((1 << bits) - 1)
    }

    /// The first `count` ternary digits of each byte, which is a fraction of 256.
    fn trits(self, at: i64, len: i64, count: usize) -> Val<'a> {
        let shifted = self.planes(at, len, len, &[1., 3., 9., 27., 81.][..count]) * (1.0 / 256.0);
        ((shifted - shifted.floor()) * 3.0).floor()
    }

    /// 32 top bits, followed by the nibbles below them.
    fn five_bits(self, at: i64) -> Val<'a> {
        self.fields(at + 4, 16, 4, 16) + self.fields(at, 4, 1, 1) * 16.0
    }

    /// The values of Q4_K's or Q5_K's `codes`. Twelve bytes hold eight scales and eight offsets: the first four of
    /// each in the low bits of a byte, and the others in those bytes' top bits and in a nibble.
    fn with_six_bit_scales(self, codes: Val<'a>) -> Val<'a> {
        let shared = self.bytes(12, 4);
        let [scales, lows] = [(4, shared & 15.0), (8, upper(shared, 4))].map(|(at, nibbles)| {
            let own = self.bytes(at, 4);
            own.trace.concat(&[own & 63.0, nibbles + upper(own, 6) * 16.0], 1)
        });
        shifted(scaled(codes, scaled(scales, self.half(0))), -scaled(lows, self.half(2)))
    }
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    if op_type != "DequantizePacked" {
        return Ok(None);
    }
    let (name, sizes): (String, Vec<i64>) = (site.attrs.required("format")?, site.attrs.required("shape")?);
    let format = FORMATS.iter().find(|format| name.strip_prefix("gguf:") == Some(format.0));
    let &(_, elements, bytes, decode) = format.ok_or_else(|| unsupported("format", &name))?;
    let dtype = site.dtype_attr("output_dtype")?.unwrap_or(F32);
    ensure!(dtype.is_float(), "output_dtype must be a float of 16 bits or more, not {dtype}");
    let shape: Option<Shape> = sizes.iter().map(|&size| usize::try_from(size).ok()).collect();
    let shape = shape.filter(|shape| shape.last().is_some_and(|last| last.is_multiple_of(elements)));
    let shape = shape
        .ok_or_else(|| error!(InvalidArgument, "{sizes:?} is no shape with rows of blocks of {elements}"))?;
    let count = checked_len(&shape)? / elements;
    let message = format!("{name} of shape {sizes:?} takes a vector of {} bytes", count * bytes);
    let rule = Rule::unary(move |x| {
        let (trace, x) = (x.trace, x.typed("uint8", |dtype| dtype == U8));
        let x = x.check(x.shape().same_sizes(trace.ints(&[(count * bytes) as i64])), &message);
        decode(Blocks(x.reshape(trace.ints(&[count as i64, bytes as i64]))))
            .reshape(trace.ints(&sizes))
            .cast(dtype)
    });
    Ok(Some(rule.giving(dtype)))
}
