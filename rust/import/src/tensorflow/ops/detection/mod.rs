//! Non-maximum suppression, on the host.

mod combined;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hilt_core::{DType, Fact, Result, Tensor, Tensors, ensure};
use hilt_graph::Rule;
use hilt_graph::effect::Hosted;
use hilt_graph::library::overlap;

use super::Use;
use super::host::{hosted, integers, some};

/// An integer that is ordered as `score` is.
fn rank(score: f32) -> i32 {
    let bits = (score + 0.0).to_bits().cast_signed();
    if bits < 0 { bits ^ i32::MAX } else { bits }
}

/// The operands are the boxes as their low and high corners, the scores, and the limits: the most boxes, the
/// most overlap, the least score, and the sigma with which overlap lowers a score rather than removing a box.
fn suppress(call: &Hosted) -> Result<Tensors> {
    let floats = |index: usize| (call.read)(&call.operands[index])?.to_vec::<f32>();
    let (boxes, mut scores, limits) = (floats(0)?, floats(1)?, floats(2)?);
    let (most, allowed, least, sigma) = (limits[0], limits[1], limits[2], limits[3]);
    ensure!((0.0..=1.0).contains(&allowed) && sigma >= 0.0 && most >= 0.0, "a limit is out of its range");
    // Each candidate has the number of the chosen boxes that it has been compared with.
    let candidates = (0..scores.len()).filter(|&index| scores[index] > least);
    let mut queue: BinaryHeap<_> = candidates.map(|index| (rank(scores[index]), Reverse(index), 0)).collect();
    let mut chosen: Vec<usize> = Vec::new();
    while let Some((_, Reverse(index), seen)) = queue.pop().filter(|_| (chosen.len() as f32) < most) {
        call.cancel.check()?;
        let (before, corners) = (scores[index], |index: usize| &boxes[4 * index..][..4]);
        let mut overlaps = chosen[seen..].iter().rev().map(|&other| overlap(corners(index), corners(other)));
        if sigma > 0.0 {
            scores[index] = overlaps.fold(before, |score, iou| score * (-0.5 / sigma * iou * iou).exp());
        } else if overlaps.any(|iou| iou > allowed) {
            continue;
        }
        if scores[index] == before {
            chosen.push(index);
        } else if scores[index] > least {
            queue.push((rank(scores[index]), Reverse(index), chosen.len()));
        }
    }
    let (indices, scores): (Vec<i32>, Vec<f32>) =
        chosen.iter().map(|&index| (index as i32, scores[index])).unzip();
    Ok(Tensors::from_iter([
        Tensor::from_slice(&[chosen.len()], &indices)?,
        Tensor::from_slice(&[chosen.len()], &scores)?,
    ]))
}

/// `(overlaps, scores, the most boxes, the most overlap, the least score)`
fn suppress_by_overlaps(operands: &[Tensor], call: &Hosted) -> Result<Tensors> {
    let (overlaps, scores) = (operands[0].as_slice::<f32>()?, operands[1].as_slice::<f32>()?);
    let (count, shapes) = (scores.len(), [operands[0].shape(), operands[1].shape()]);
    ensure!(
        shapes == [&[count; 2][..], &[count]],
        "expected [n, n] overlaps and [n] scores, but got {shapes:?}"
    );
    ensure!(operands[2..].iter().all(|limit| limit.shape().is_empty()), "each limit must be a scalar");
    let most = integers(&operands[2])?[0];
    ensure!(most >= 0, "max_output_size cannot be {most}");
    let (allowed, least) = (operands[3].as_slice::<f32>()?[0], operands[4].as_slice::<f32>()?[0]);
    let mut order: Vec<usize> = (0..count).filter(|&index| scores[index] > least).collect();
    order.sort_by_key(|&index| Reverse(rank(scores[index])));
    let mut chosen: Vec<i32> = Vec::new();
    for index in order {
        call.cancel.check()?;
        if chosen.len() as i64 == most {
            break;
        } else if chosen.iter().all(|&other| overlaps[index * count + other as usize] <= allowed) {
            chosen.push(index as i32);
        }
    }
    Ok(Tensors::from_iter([Tensor::from_slice(&[chosen.len()], &chosen)?]))
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    let (operands, outputs): (usize, &[usize]) = match op_type {
        "NonMaxSuppression" => (3, &[0]),
        "NonMaxSuppressionV2" => (4, &[0]),
        "NonMaxSuppressionV3" => (5, &[0]),
        "NonMaxSuppressionV4" => (5, &[0, 2]),
        "NonMaxSuppressionV5" => (6, &[0, 1, 2]),
        "NonMaxSuppressionWithOverlaps" => {
            let results = |_: &[Fact]| Ok(vec![some(DType::I32)]);
            return Ok(Some(hosted(5..=5, 1, results, suppress_by_overlaps)));
        }
        "CombinedNonMaxSuppression" => return combined::rule(site).map(Some),
        _ => return Ok(None),
    };
    let (allowed, pads) =
        (site.attrs.or("iou_threshold", 0.5)?, site.attrs.or("pad_to_max_output_size", false)?);
    let rule = Rule::many(operands..=operands, outputs.len(), move |args| {
        let (trace, scores) =
            (args.trace, args[1].of_rank(1, "the scores must be a vector").cast(DType::F32));
        let suits = args[0].shape().same_sizes(trace.vector(&[scores.size(), trace.int(4)]));
        let boxes = args[0].check(suits, "each score needs a box of 4 numbers").cast(DType::F32);
        let [a, b] = [0, 2].map(|start| boxes.slice(1, trace.int(start), trace.int(start + 2), 1));
        let limits = [(2, 0.0), (3, allowed), (4, f32::MIN.into()), (5, 0.0)].map(|(index, default)| {
            args.get(index).map_or(trace.number(default, DType::F32), |limit| limit.only().cast(DType::F32))
        });
        let facts = [DType::I32, DType::F32].map(some);
        let found = trace.on_host(
            &[trace.concat(&[a.min(b), a.max(b)], 1), scores, trace.vector(&limits)],
            &facts,
            suppress,
        );
        let [indices, scores] = [0, 1].map(|output| {
            if pads { found[output].span(0, trace.int(0), args[2].index().only()) } else { found[output] }
        });
        let all = [indices, scores.cast(args[1].dtype()), found[0].size().cast(DType::I32)];
        Ok(outputs.iter().map(|&index| all[index]).collect())
    });
    Ok(Some(rule))
}
