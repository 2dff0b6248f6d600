//! The forms that operators had before opset 7. Most become the later form by a change of their attributes.

use hilt_core::{DType, Result, ensure};
use hilt_graph::{Attr, Rule, Val};

use super::products::stretchable;
use super::{Site, standard, unsupported};

/// Those that could say which inputs they may overwrite.
const CONSUMERS: &str = "Abs Add BatchNormalization Ceil Clip Div Dropout Elu Exp Floor HardSigmoid \
    InstanceNormalization LeakyRelu Log Max Mean Min Mul Neg PRelu Reciprocal Relu Reshape Selu Sigmoid Sqrt Sub Sum \
    Tanh";

/// The data types, from code 1 on.
const TYPE_NAMES: &str = "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64";

/// Gives the site this attribute, unless it has one of that name.
fn supply(site: &mut Site, name: &str, value: Attr) {
    if !site.attrs.0.iter().any(|(own, _)| own == name) {
        site.attrs.0.push((name.into(), value));
    }
}

/// `b` lined up with the axes of `a` from `start` on, or else with its last ones. Only `b` may stretch.
fn aligned<'a>(a: Val<'a>, b: Val<'a>, start: Option<usize>, name: &str) -> Result<Val<'a>> {
    let (rank, own) = (a.rank()?, b.rank()?);
    let b = match start.map(|start| rank.checked_sub(start.saturating_add(own))) {
        None | Some(Some(0)) => b,
        Some(Some(after)) => b.unsqueeze(&Vec::from_iter(own..own + after)),
        Some(None) => b.check(b.size().equal(1.0), &format!("{name} has too many axes from axis on")).only(),
    };
    stretchable(b, &a.dims()?, name)
}

fn unstretched<'a>(x: Val<'a>, shape: Val<'a>) -> Val<'a> {
    x.check(x.shape().same_sizes(shape), "without broadcast, the shapes must be equal")
}

fn binary(op_type: &str, site: &mut Site) -> Result<Rule> {
    let (broadcasts, start) = (site.attrs.or("broadcast", false)?, site.attrs.optional::<i64>("axis")?);
    let start =
        start.map(|start| usize::try_from(start).map_err(|_| unsupported("axis", start))).transpose()?;
    let inner = standard(op_type, 7, site)?;
    let rule = Rule::many(2..=2, 1, move |args| {
        let b = if broadcasts {
            aligned(args[0], args[1], start, "B")?
        } else {
            unstretched(args[1], args[0].shape())
        };
        inner.apply(args.trace, &[args[0], b])
    });
    Ok(if matches!(op_type, "Equal" | "Greater" | "Less") { rule.giving(DType::Bool) } else { rule })
}

/// Counts and axes were once of the data's own type.
fn whole(x: Val) -> Val {
    let whole = x.cast(DType::I64);
    whole.check(whole.cast(x.dtype()).equal(x).flat().all(), "expected whole numbers")
}

fn tile<'a>(x: Val<'a>, times: Val<'a>, axis: Val<'a>) -> Result<Val<'a>> {
    let rank = x.trace.int(x.rank()? as i64);
    let axis = whole(axis).only().wrapped(rank).in_range(rank);
    x.tile(rank.iota().equal(axis).select(whole(times).only(), 1.0))
}

/// `None` too for an operator that now needs only its later rule.
pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    let opset = site.opset;
    if opset >= 7 {
        return Ok(None);
    } else if opset < 6 && CONSUMERS.split(' ').any(|name| name == op_type) {
        site.attrs.optional::<Vec<i64>>("consumed_inputs")?;
    }
    Ok(Some(match op_type {
        "Add" | "Sub" | "Mul" | "Div" | "Pow" | "And" | "Or" | "Xor" | "Equal" | "Greater" | "Less" => {
            binary(op_type, site)?
        }
        "Gemm" if !site.attrs.or("broadcast", false)? => {
            let inner = standard(op_type, 7, site)?;
            Rule::new(3..=3, move |args| {
                Ok(unstretched(inner.apply(args.trace, &args.all())?[0], args[2].shape()))
            })
        }
        "PRelu" => {
            let inner = standard(op_type, 7, site)?;
            Rule::many(2..=2, 1, move |args| {
                // A vector has a slope for each channel.
                let start = (args[0].rank()? > 1 && args[1].rank()? == 1).then_some(1);
                inner.apply(args.trace, &[args[0], aligned(args[0], args[1], start, "the slope")?])
            })
        }
        "Reshape" if opset < 5 => {
            let inner = standard(op_type, 7, site)?;
            site.upgraded(5, &["shape"], inner)?
        }
        "Split" if opset < 2 && site.dtype(1).is_some() => {
            let inner = standard(op_type, 13, site)?;
            Rule::many(2..=2, site.outputs, move |args| inner.apply(args.trace, &[args[0], whole(args[1])]))
        }
        "Tile" if opset < 6 => Rule::new(3..=3, |args| tile(args[0], args[1], args[2])),
        _ => return rewrite_attributes(op_type, site).map(|()| None),
    }))
}

fn rewrite_attributes(op_type: &str, site: &mut Site) -> Result<()> {
    match (op_type, site.opset) {
        ("BatchNormalization" | "Dropout", _) => {
            ensure!(
                site.attrs.or("is_test", false)?,
                Unimplemented,
                "training (is_test = 0) is not supported"
            );
        }
        // It says only whether the first output may be left out.
        ("GRU" | "LSTM" | "RNN", _) => _ = site.attrs.optional::<bool>("output_sequence")?,
        ("Cast", ..6) => {
            let name: String = site.attrs.required("to")?;
            let code = (1..).zip(TYPE_NAMES.split(' ')).find(|(_, own)| *own == name);
            supply(site, "to", Attr::Int(code.ok_or_else(|| unsupported("to", &name))?.0));
        }
        ("Clip", ..6) => {
            supply(site, "min", Attr::Float(f64::NEG_INFINITY));
            supply(site, "max", Attr::Float(f64::INFINITY));
        }
        ("Selu", ..6) => {
            supply(site, "alpha", Attr::Float(1.6732f32.into()));
            supply(site, "gamma", Attr::Float(1.0507f32.into()));
        }
        ("Concat", ..4) => supply(site, "axis", Attr::Int(1)),
        ("Pad", ..2) => {
            let pads = site.attrs.required("paddings")?;
            site.attrs.0.push(("pads".into(), Attr::Ints(pads)));
        }
        ("LpPool" | "GlobalLpPool", ..2) => {
            let p: f64 = site.attrs.or("p", 2.0)?;
            ensure!(p.fract() == 0.0, Unimplemented, "p = {p} is not supported");
            supply(site, "p", Attr::Int(p as i64));
        }
        ("Upsample", _) => {
            let scales =
                vec![1.0, 1.0, site.attrs.required("height_scale")?, site.attrs.required("width_scale")?];
            site.attrs.0.push(("scales".into(), Attr::Floats(scales)));
        }
        _ => {}
    }
    Ok(())
}
