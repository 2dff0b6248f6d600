//! Complex numbers and Fourier transforms. A complex tensor is one of floats, whose last axis has the real
//! and the imaginary parts.

use hilt_core::{DType, Result, ensure, error};
use hilt_graph::library::Complex;
use hilt_graph::{Rule, Val};

use super::math::atan2;
use super::{Use, apply, real};
use crate::tensorflow::known::Kind;
use crate::tensorflow::values::is_complex;

type Parts<'a> = [Val<'a>; 2];

/// Ops that treat the two parts alike and apart.
const LINEAR: &str = "Add AddN AddV2 BiasAdd BroadcastTo Concat ConcatV2 Cumsum EnsureShape ExpandDims Fill \
    Gather GatherNd GatherV2 Mean MirrorPad Neg Pack Pad PadV2 Reshape ReverseV2 Roll Select SelectV2 Slice \
    Split SplitV Squeeze StopGradient StridedSlice Sub Sum Tile Transpose Unpack ZerosLike";

fn parts(z: Val) -> Result<Parts> {
    let last = z.rank_at_least(1, "a complex tensor")? - 1;
    Ok([0, 1].map(|part| z.take(last, z.trace.int(part))))
}

fn joined([real, imaginary]: Parts) -> Result<Val> {
    let (shape, last) = ((real + imaginary).shape(), (real + imaginary).rank()?);
    Ok(real.trace.concat(&[real, imaginary].map(|part| part.broadcast(shape).unsqueeze(&[last])), last))
}

/// The modulus, which overflows no earlier than its result.
fn modulus([a, b]: Parts) -> Val {
    let (large, small) = (a.abs().max(b.abs()), a.abs().min(b.abs()));
    let ratio = large.equal(small).select(large.sign(), small / large);
    large * (ratio * ratio + 1.0).sqrt()
}

fn divide<'a>([a, b]: Parts<'a>, [c, d]: Parts<'a>) -> Parts<'a> {
    let size = c.abs().max(d.abs());
    let (c, d) = (c / size, d / size);
    [a * c + b * d, b * c - a * d].map(|part| part / (c * c + d * d) / size)
}

fn unary(body: impl for<'a> Fn(Parts<'a>) -> Result<Val<'a>> + Send + Sync + 'static) -> Rule {
    Rule::new(1..=1, move |args| body(parts(args[0])?))
}

/// Transforms `axis`, cut or padded to `len`. An inverse is divided by that.
fn transform(z: Complex, axis: usize, len: i64, inverse: bool) -> Result<Complex> {
    ensure!(len > 0, Unimplemented, "a transform of length {len} is not supported");
    let (trace, last) = (z.0.trace, z.0.rank()? - 1);
    let rows =
        z.map(|part| trace.or_fail(part.span(axis, trace.int(0), trace.int(len)).move_axis(axis, last)));
    let spectrum =
        rows.map(|part| part.unsqueeze(&[0])).fourier(len, inverse)?.map(|part| part.squeeze(&[0]));
    let spectrum = spectrum.map(|part| if inverse { part / len as f64 } else { part });
    Ok(spectrum.map(|part| trace.or_fail(part.move_axis(last, axis))))
}

/// A transform of the last `count` axes. Where one side `is_real`, the other has half of the last axis.
fn fourier(count: usize, inverse: bool, is_real: bool) -> Rule {
    let operands = 1 + usize::from(is_real);
    Rule::new(operands..=operands, move |args| {
        let trace = args.trace;
        let mut z = if is_real && !inverse {
            Complex(args[0], None)
        } else {
            parts(args[0]).map(|[a, b]| Complex(a, Some(b)))?
        };
        let rank = z.0.rank_at_least(count, "the input")?;
        let lens = args.get(1).unwrap_or(z.0.shape().part(-(count as i64), i64::MAX)).demand()?;
        ensure!(lens.len() == count, "fft_length must have {count} entries");
        let (len, last, zero) = (lens[count - 1], rank - 1, trace.int(0));
        let half = trace.int(len / 2 + 1);
        let least = trace.concat(
            &[
                trace.ints(&lens[..count - 1]),
                if is_real && inverse { half } else { trace.int(len) }.unsqueeze(&[0]),
            ],
            0,
        );
        let is_long = z.0.shape().part(-(count as i64), i64::MAX).greater_equal(least).all();
        z = z.map(|part| part.check(is_long, "the input is shorter than fft_length"));
        if is_real && inverse {
            // Each frequency between the ends also stands for its mirror image.
            let mirrored = half.iota().greater(0.0) & (half.iota() * 2.0).less(trace.int(len));
            z = z.map(|part| part.span(last, zero, half) * (mirrored.cast(part.dtype()) + 1.0));
        }
        for (axis, &len) in (rank - count..).zip(&lens) {
            z = transform(z, axis, len, inverse)?;
        }
        let Complex(real, imaginary) =
            if is_real && !inverse { z.map(|part| part.slice(last, zero, half, 1)) } else { z };
        if is_real && inverse {
            Ok(real)
        } else {
            joined([real, imaginary.unwrap_or(trace.zero(real.dtype()))])
        }
    })
}

fn cast(from_complex: bool, to_complex: bool, dtype: DType) -> Rule {
    let rule = Rule::new(1..=1, move |args| match (from_complex, to_complex) {
        (true, true) => Ok(args[0].cast(dtype)),
        (true, false) => Ok(parts(args[0])?[0].cast(dtype)),
        _ => joined([args[0].cast(dtype), args.trace.zero(dtype)]),
    });
    rule.giving(dtype)
}

/// The rule of an op that takes or gives complex numbers, and whether it gives them.
fn complex(op_type: &str, site: &mut Use) -> Result<Option<(Rule, bool)>> {
    let given: Vec<bool> = site.inputs.iter().map(|(_, kind)| matches!(kind, Kind::Complex)).collect();
    let declares = |name| site.node.attr.get(name).and_then(|attr| attr.dtype).is_some_and(is_complex);
    let (takes_any, casts_to) = (given.contains(&true), op_type == "Cast" && declares("DstT"));
    let [name, axes] = op_type.split_inclusive("FFT").chain([""]).take(2).collect::<Vec<_>>()[..] else {
        return Ok(None);
    };
    let count = ["", "2D", "3D"].iter().position(|&suffix| suffix == axes).map(|index| index + 1);
    let inner = |site: &mut Use| real(op_type, site)?.ok_or_else(|| error!(Unimplemented, ""));
    Ok(Some(match (name, count) {
        ("FFT" | "IFFT" | "RFFT" | "IRFFT", Some(count)) => {
            (fourier(count, name.starts_with('I'), name.contains('R')), name != "IRFFT")
        }
        ("Complex", _) => (Rule::new(2..=2, |args| joined([args[0], args[1]])), true),
        ("Cast", _) if takes_any || casts_to => {
            ensure!(!site.attrs.or("Truncate", false)?, Unimplemented, "complex numbers are not truncated");
            (cast(takes_any, casts_to, site.attrs.required("DstT")?), casts_to)
        }
        _ if !takes_any && !["T", "dtype"].into_iter().any(declares) => return Ok(None),
        ("Real", _) => (unary(|[a, _]| Ok(a)), false),
        ("Imag", _) => (unary(|[_, b]| Ok(b)), false),
        ("ComplexAbs", _) => (unary(|z| Ok(modulus(z))), false),
        ("Angle", _) => (unary(|[a, b]| Ok(atan2(b, a))), false),
        ("OnesLike", _) => (
            unary(|z| {
                joined(
                    [(z[0], 1.0), (z[1], 0.0)]
                        .map(|(like, value)| like.trace.number(value, like.dtype()).broadcast(like.shape())),
                )
            }),
            true,
        ),
        ("Conj", _) => (unary(|[a, b]| joined([a, -b])), true),
        ("Square", _) => (unary(|[a, b]| joined([a * a - b * b, a * b * 2.0])), true),
        ("Exp", _) => (unary(|[a, b]| joined([a.exp() * b.cos(), a.exp() * b.sin()])), true),
        ("Log", _) => (unary(|[a, b]| joined([modulus([a, b]).log(), atan2(b, a)])), true),
        ("Div" | "RealDiv", _) => {
            (Rule::new(2..=2, |args| joined(divide(parts(args[0])?, parts(args[1])?))), true)
        }
        ("Mul" | "MatMul" | "BatchMatMul" | "BatchMatMulV2", _) => {
            let signs = ["adj_x", "adj_y"]
                .map(|name| site.node.attr.get(name).is_some_and(|attr| attr.b == Some(true)));
            let product = inner(site)?;
            let rule = Rule::new(2..=2, move |args| {
                let [x, y] =
                    [0, 1].map(|side| parts(args[side]).map(|[a, b]| [a, if signs[side] { -b } else { b }]));
                let ([a, b], [c, d], times) = (x?, y?, |x, y| apply(&product, &[x, y]));
                joined([times(a, c)? - times(b, d)?, times(a, d)? + times(b, c)?])
            });
            (rule, true)
        }
        ("Shape" | "ShapeN" | "Size" | "Rank", _) => {
            let (dtype, measure) =
                (site.node.attr.get("out_type").and_then(|attr| DType::from_code(attr.dtype?)), inner(site)?);
            let rule = Rule::many(1..=Rule::ANY, measure.outputs(), move |args| {
                measure.apply(
                    args.trace,
                    &args.all().into_iter().map(|z| Ok(parts(z)?[0])).collect::<Result<Vec<_>>>()?,
                )
            });
            (rule.giving_from(0, dtype.unwrap_or(DType::I32)), false)
        }
        _ if takes_any && LINEAR.split(' ').any(|name| name == op_type) => {
            let (linear, like) = (inner(site)?, given.iter().position(|&is_given| is_given).unwrap_or(0));
            let rule = Rule::many(given.len()..=given.len(), linear.outputs(), move |args| {
                let both = args
                    .all()
                    .into_iter()
                    .zip(&given)
                    .map(|(x, &is_complex)| if is_complex { parts(x) } else { Ok([x; 2]) });
                let both = both.collect::<Result<Vec<_>>>()?;
                let [real, imaginary] = [0, 1]
                    .map(|part| linear.apply(args.trace, &both.iter().map(|z| z[part]).collect::<Vec<_>>()));
                real?.into_iter().zip(imaginary?).map(|(a, b)| joined([a, b])).collect()
            });
            (rule.like(like), true)
        }
        _ => return inner(site).and(Err(error!(Unimplemented, "complex numbers are not supported"))),
    }))
}

/// `None` for an op that has nothing to do with complex numbers.
pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let Some((rule, gives_complex)) = complex(op_type, site)? else { return Ok(None) };
    site.attrs.0.retain(|(name, _)| !matches!(&**name, "Tout" | "Treal" | "Tcomplex"));
    site.gives = vec![if gives_complex { Kind::Complex } else { Kind::Plain }; rule.outputs()];
    Ok(Some(rule))
}
