//! Operators whose every step depends on the one before. They run on the host.

use hilt_core::{DType, Fact, Result, Tensor, Tensors, UNKNOWN};
use hilt_graph::effect::Hosted;
use hilt_graph::library::{overlap, unique};
use hilt_graph::{Args, Rule, Val};

use super::Site;
use crate::elimination::determinant;

/// The operands are the boxes as their low and high corners, the scores, and the three limits.
fn suppress(call: &Hosted) -> Result<Tensors> {
    let operands = call.read_all()?;
    let floats = |index: usize| operands[index].as_slice::<f32>();
    let (boxes, scores, limits) = (floats(0)?, floats(1)?, floats(2)?);
    let (classes, count, mut chosen) = (call.operands[1].shape()[1], call.operands[1].shape()[2], Vec::new());
    for (row, scores) in scores.chunks(count.max(1)).enumerate() {
        let corners = &boxes.as_chunks::<4>().0[row / classes * count..];
        let (mut order, least) = (Vec::new(), limits[2]);
        for (index, &score) in scores.iter().enumerate() {
            if score > least {
                order.push(index);
            }
        }
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut kept: Vec<usize> = Vec::new();
        for index in order {
            call.cancel.check()?;
            if kept.len() as f32 >= limits[0] {
                break;
            } else if kept.iter().all(|&other| overlap(&corners[index], &corners[other]) <= limits[1]) {
                kept.push(index);
            }
        }
        chosen.extend(
            kept.into_iter().flat_map(|index| [row / classes, row % classes, index].map(|at| at as i64)),
        );
    }
    Ok(Tensors::from_iter([Tensor::from_slice(&[chosen.len() / 3, 3], &chosen)?]))
}

fn non_max_suppression<'a>(args: &Args<'a>, centred: bool) -> Val<'a> {
    let (trace, scores) = (args.trace, args[1].of_rank(3, "the scores must have rank 3"));
    let shape = trace.vector(&[scores.dim(0), scores.dim(2), trace.int(4)]);
    let boxes = args[0].check(args[0].shape().same_sizes(shape), "each score needs a box of 4 numbers");
    let [a, b] = [0, 2].map(|start| boxes.slice(2, trace.int(start), trace.int(start + 2), 1));
    let [a, b] = if centred { [a - b / 2.0, a + b / 2.0] } else { [a, b] };
    let limits = [(2, 0.0), (3, 0.0), (4, f64::NEG_INFINITY)].map(|(index, default)| {
        args.get(index).map_or(trace.number(default, DType::F32), |given| given.only().cast(DType::F32))
    });
    let operands = [trace.concat(&[a.min(b), a.max(b)], 2), scores, trace.vector(&limits)];
    trace.on_host(&operands, &[Fact::new(DType::I64, Some([UNKNOWN, 3.into()][..].into()))], suppress)[0]
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "NonMaxSuppression" => {
            let centred = site.attrs.or("center_point_box", false)?;
            Rule::new(2..=5, move |args| Ok(non_max_suppression(args, centred)))
        }
        "Unique" => {
            let (along, sorted) = (site.attrs.optional("axis")?, site.attrs.or("sorted", true)?);
            Rule::many(1..=1, 4, move |args| unique(args[0], along, sorted)).giving_from(1, DType::I64)
        }
        "Det" => Rule::unary(determinant),
        _ => return Ok(None),
    }))
}
