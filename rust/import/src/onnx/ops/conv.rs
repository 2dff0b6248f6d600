//! `Conv`.

use hilt_core::prim::{Conv, Padding};
use hilt_core::{Result, Shape, ensure};
use hilt_graph::Rule;

use super::{Site, unsupported};

pub(super) fn rule(site: &mut Site) -> Result<Rule> {
    let attrs = &mut site.attrs;
    let [kernel, strides, dilations, pads] =
        ["kernel_shape", "strides", "dilations", "pads"].map(|name| attrs.optional::<Vec<usize>>(name));
    let (kernel, strides, dilations, pads, groups) =
        (kernel?, strides?, dilations?, pads?, attrs.or("group", 1)?);
    ensure!(groups > 0, "group must be at least 1");
    let auto_pad = attrs.or("auto_pad", "NOTSET".to_owned())?;
    let same = match auto_pad.as_str() {
        "NOTSET" | "VALID" => None,
        "SAME_UPPER" => Some(Padding::SameUpper),
        "SAME_LOWER" => Some(Padding::SameLower),
        other => return Err(unsupported("auto_pad", other)),
    };
    ensure!(
        auto_pad == "NOTSET" || pads.iter().flatten().all(|&pad| pad == 0),
        "pads and auto_pad cannot both be given"
    );
    Ok(Rule::new(2..=3, move |args| {
        let spatial = args[1].rank_at_least(3, "the weights")? - 2;
        let per_axis =
            |given: &Option<Vec<usize>>, name: &str, each: usize, default: usize| -> Result<Shape> {
                let values = given.clone().unwrap_or_else(|| vec![default; each * spatial]);
                ensure!(
                    values.len() == each * spatial,
                    "{name} must have {} entries, but is {values:?}",
                    each * spatial
                );
                Ok(values.into())
            };
        let pads = per_axis(&pads, "pads", 2, 0)?;
        let explicit =
            || Padding::Explicit((0..spatial).map(|axis| (pads[axis], pads[axis + spatial])).collect());
        let conv = Conv {
            strides: per_axis(&strides, "strides", 1, 1)?,
            dilations: per_axis(&dilations, "dilations", 1, 1)?,
            padding: same.clone().unwrap_or_else(explicit),
            groups,
            channels_last: false,
        };
        let weights = kernel.as_ref().map_or(args[1], |kernel| {
            let stated = args.trace.ints(&kernel.iter().map(|&size| size as i64).collect::<Vec<_>>());
            args[1].check(
                args[1].shape().part(2, i64::MAX).same_sizes(stated),
                "kernel_shape must match the weights",
            )
        });
        args[0].conv(weights, args.get(2).map(|bias| bias.of_rank(1, "the bias must be a vector")), conv)
    }))
}
