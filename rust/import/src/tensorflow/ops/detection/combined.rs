//! `CombinedNonMaxSuppression`: each class of each image is suppressed alone, and the best of all are kept.

use hilt_core::{Cancel, DType, Result, Tensor, Tensors, UNKNOWN, ensure, error};
use hilt_graph::Rule;
use hilt_graph::effect::Hosted;
use hilt_graph::library::overlap;

use super::super::host::sized;
use super::super::{Use, parallel, ties};

/// A task takes the classes whose scores share a line of the cache.
const CLASSES_PER_TASK: usize = 16;

#[derive(Clone, Copy)]
struct Detection {
    score: f32,
    /// Its place among the scores of its image.
    place: u32,
}

/// A slot that its class leaves empty. These are sorted too, as they bear on the order of equal scores.
const VACANT: Detection = Detection { score: f32::NEG_INFINITY, place: u32::MAX };

#[derive(Clone, Copy)]
struct Image<'a> {
    boxes: &'a [[f32; 4]],
    scores: &'a [f32],
    classes: usize,
    shares_boxes: bool,
}

impl Image<'_> {
    fn corners(self, place: u32) -> [f32; 4] {
        self.boxes[if self.shares_boxes { place / self.classes as u32 } else { place } as usize]
    }

    /// Fills `per_class` of the `slots` for each class from the `first` on.
    fn suppress(
        self,
        first: usize,
        slots: &mut [Detection],
        per_class: usize,
        [allowed, least]: [f32; 2],
        cancel: &Cancel,
    ) -> Result<()> {
        let is_lower = |a: Detection, b: Detection| a.score < b.score;
        let mut queues = vec![Vec::new(); slots.len() / per_class];
        for start in (first..self.scores.len()).step_by(self.classes) {
            for ((queue, &score), place) in queues.iter_mut().zip(&self.scores[start..]).zip(start..) {
                if score > least {
                    ties::push(queue, Detection { score, place: place as u32 }, is_lower);
                }
            }
        }
        let mut kept: Vec<[f32; 4]> = Vec::new();
        for (queue, slots) in queues.iter_mut().zip(slots.chunks_mut(per_class)) {
            kept.clear();
            while kept.len() < per_class {
                let Some(candidate) = ties::pop(queue, is_lower) else { break };
                if queue.len() % 64 == 0 {
                    cancel.check()?;
                }
                let [top, left, bottom, right] = self.corners(candidate.place);
                let corners = [top.min(bottom), left.min(right), top.max(bottom), left.max(right)];
                if !kept.iter().rev().any(|other| overlap(&corners, other) > allowed) {
                    slots[kept.len()] = candidate;
                    kept.push(corners);
                }
            }
        }
        Ok(())
    }
}

/// The operands are the boxes, the scores, the most detections of a class and of an image, and the most overlap
/// and the least score. Gives a row for each detection, of its box, score and class, and each image's count.
fn detect(call: &Hosted) -> Result<Tensors> {
    let operands = call.read_all()?;
    let (batch, count, sets, classes) = match (operands[0].shape(), operands[1].shape()) {
        (&[batch, count, sets, 4], &[images, rows, classes])
            if (images, rows) == (batch, count) && (sets == 1 || sets == classes) =>
        {
            (batch, count, sets, classes)
        }
        (boxes, scores) => {
            let wanted = "[batch, boxes, 1 or classes, 4] and [batch, boxes, classes]";
            return Err(error!(InvalidArgument, "expected {wanted}, but got {boxes:?} and {scores:?}"));
        }
    };
    let (boxes, scores) = (operands[0].as_slice::<f32>()?.as_chunks().0, operands[1].as_slice::<f32>()?);
    let (sizes, limits) = (operands[2].as_slice::<i64>()?, operands[3].as_slice::<f32>()?);
    let (per_class, per_image) = (count.min(sizes[0] as usize), sizes[1] as usize);
    ensure!((0.0..=1.0).contains(&limits[0]), "iou_threshold must be in [0, 1], but is {}", limits[0]);
    ensure!(count * classes < u32::MAX as usize, ResourceExhausted, "an image has 2^32 scores or more");
    let image = |index: usize| Image {
        boxes: &boxes[index * count * sets..][..count * sets],
        scores: &scores[index * count * classes..][..count * classes],
        classes,
        shares_boxes: sets == 1,
    };
    let (mut slots, width) = (vec![VACANT; batch * classes * per_class], (classes * per_class).max(1));
    let (tasks, parts) = (
        classes.div_ceil(CLASSES_PER_TASK),
        slots.chunks_mut(width).flat_map(|slots| slots.chunks_mut(CLASSES_PER_TASK * per_class)),
    );
    parallel::for_each(call, parts, scores.len(), |task, slots, cancel| {
        let first = task % tasks * CLASSES_PER_TASK;
        image(task / tasks).suppress(first, slots, per_class, [limits[0], limits[1]], cancel)
    })?;
    for slots in slots.chunks_mut(width) {
        call.cancel.check()?;
        ties::sort_first(slots, per_image, |a, b| a.score > b.score);
    }
    let best = || {
        slots
            .chunks(width)
            .map(|slots| slots.iter().take(per_image).filter(|slot| slot.place != VACANT.place))
    };
    let rows = Tensor::build_as(&[batch, per_image, 6], |rows: &mut [f32]| {
        for (index, found) in best().enumerate() {
            for (row, found) in rows.as_chunks_mut().0[index * per_image..].iter_mut().zip(found) {
                let [top, left, bottom, right] = image(index).corners(found.place);
                *row = [top, left, bottom, right, found.score, (found.place as usize % classes) as f32];
            }
        }
        Ok(())
    })?;
    let counts = Tensor::build_as(&[batch], |counts: &mut [i32]| {
        counts.iter_mut().zip(best()).for_each(|(count, found)| *count = found.count() as i32);
        Ok(())
    })?;
    Ok(Tensors::from_iter([rows, counts]))
}

pub(super) fn rule(site: &mut Use) -> Result<Rule> {
    let (pads_per_class, clips) =
        (site.attrs.or("pad_per_class", false)?, site.attrs.or("clip_boxes", true)?);
    Ok(Rule::many(6..=6, 4, move |args| {
        let (trace, scores) = (args.trace, args[1].of_rank(3, "the scores must have rank 3"));
        let scalar = |index: usize| args[index].of_rank(0, "each limit must be a scalar");
        let [per_class, total] = [2, 3].map(|index| {
            let size = scalar(index).typed("int32", |dtype| dtype == DType::I32).index();
            size.check(size.greater(0.0), "max_output_size_per_class and max_total_size must be positive")
        });
        let per_image = if pads_per_class { total.min(per_class * scores.dim(2)) } else { total };
        let operands =
            [args[0], scores, trace.vector(&[per_class, per_image]), trace.vector(&[scalar(4), scalar(5)])];
        let facts = [sized(DType::F32, &[UNKNOWN; 3]), sized(DType::I32, &[UNKNOWN])];
        let found = trace.on_host(&operands, &facts, detect);
        let rows = found[0].resized(&[scores.dim(0), per_image, trace.int(6)]);
        let boxes = rows.slice(2, trace.int(0), trace.int(4), 1);
        Ok(vec![
            if clips { boxes.clamp(0.0, 1.0) } else { boxes },
            rows.take(2, trace.int(4)),
            rows.take(2, trace.int(5)),
            found[1].resized(&[scores.dim(0)]),
        ])
    })
    .giving(DType::I32))
}
