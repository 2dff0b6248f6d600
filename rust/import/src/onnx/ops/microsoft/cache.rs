//! Where `GroupQueryAttention` puts a step in its cache.
//!
//! Each sequence of a batch has its own length, after which its new keys go, and the cache is zero from there on.
//! Usually every length is that of the whole past. A plan that may assume so only appends, and has no size that
//! depends on data.

use hilt_core::prim::Reduction;
use hilt_graph::Val;

use super::operands::appended;

/// What a step is told, all as `int64`.
pub(super) struct Step<'a> {
    /// The length of each sequence after the step.
    pub lengths: Val<'a>,
    /// `total_sequence_length`
    pub total: Val<'a>,
    /// How many of each sequence's queries are no padding, if that is given.
    pub counts: Option<Val<'a>>,
    /// The sizes of the past, the queries and the new keys along the axis of steps.
    pub sizes: [Val<'a>; 3],
}

/// How a cache is rewritten by a step that may not be a plain append.
struct Rewrite<'a> {
    /// The least and the greatest position at which a sequence's new keys start.
    starts: [Val<'a>; 2],
    /// For each later position of each sequence, its place in the past between those, the new keys and a zero.
    sources: Val<'a>,
}

/// The positions of one step.
pub(super) struct Positions<'a> {
    /// Whether the past is ignored, as it is by a first prompt.
    pub is_first: Val<'a>,
    /// That of each query, as `[batch or 1, steps]`.
    pub queries: Val<'a>,
    /// How many of the cache's keys any query may see.
    pub keys: Val<'a>,
    /// How many each sequence has, unless all have them all.
    pub lengths: Option<Val<'a>>,
    rewrite: Option<Rewrite<'a>>,
}

impl<'a> Positions<'a> {
    pub fn new(step: &Step<'a>) -> Self {
        let Step { lengths, total, counts, sizes: [past, queries, new] } = *step;
        let is_plain = counts.is_none()
            && queries.equal(new).is_literally(1.0)
            && (total - past - new).assume_zero()
            && lengths.equal(total).all().assume();
        if !is_plain {
            return Positions::rewriting(step);
        }
        let (is_first, queries) = (past.equal(0.0), (past + queries.iota()).unsqueeze(&[0]));
        Positions { is_first, queries, keys: past + new, lengths: None, rewrite: None }
    }

    fn rewriting(&Step { lengths, total, counts, sizes: [past, queries, new] }: &Step<'a>) -> Self {
        let (zero, capacity) = (total.trace.int(0), total.max(past));
        // Sizes come from extremes that are the same in every layer, so that all wait for one stage.
        let extremes = |each: Val<'a>| {
            let most = each.reduce(Reduction::Max, &[0]).max(0.0);
            [each.reduce(Reduction::Min, &[0]).min(most), most]
        };
        let [shortest, longest] = extremes(lengths);
        let is_first = if counts.is_some() { zero.less(0.0) } else { total.equal(queries) };
        let (marks, [before_queries, before_keys]) = match counts {
            Some(counts) => (lengths - counts, [zero; 2]),
            None => (lengths, [queries, new]),
        };
        let first_query = |mark: Val<'a>| is_first.select(zero, mark - before_queries);
        let first_key = |mark: Val<'a>| (is_first & new.greater(0.0)).select(zero, mark - before_keys);
        let [least, most] = extremes(marks);
        let rule = match counts.map(|counts| (counts.reduce(Reduction::Min, &[0]), extremes(counts)[1])) {
            Some((fewest, count)) => (
                fewest.greater_equal(0.0) & count.less_equal(new) & (most + new).less_equal(capacity),
                "query_seqlens must be at most the sequence length, for all of which the cache must have room",
            ),
            None => (
                total.greater_equal(new) & (total.equal(past + new) | total.less_equal(past)),
                "total_sequence_length must be that of the past and the new keys together, or fit in the past",
            ),
        };
        let fits = shortest.greater(0.0)
            & longest.less_equal(capacity)
            & first_query(least).greater_equal(0.0)
            & first_key(most).less_equal(past);
        let checked = |x: Val<'a>| {
            let message = "seqlens_k must be the last position of each sequence, after its new steps and within the cache";
            x.check(rule.0, rule.1).check(fits | lengths.size().equal(0.0), message)
        };

        let marks = checked(marks).unsqueeze(&[1]);
        let [least, most] = [least, most].map(|mark| first_key(checked(mark)).max(0.0));
        let later = (capacity - least).iota();
        let ahead = later + least - first_key(marks);
        let sources = ahead.less(0.0).select(later, most - least + ahead.min(new));
        Positions {
            is_first,
            queries: first_query(marks) + queries.iota(),
            keys: total.max(checked(longest)),
            lengths: Some(lengths),
            rewrite: Some(Rewrite { starts: [least, most], sources }),
        }
    }

    /// The cache after the step, and the part of it that the queries may see.
    pub fn extend(&self, past: Option<Val<'a>>, new: Val<'a>) -> [Val<'a>; 2] {
        let Some(Rewrite { starts: [least, most], sources }) = self.rewrite else {
            return [appended(past, new, 2); 2];
        };
        let (trace, start, new) = (new.trace, new.trace.int(0), new.rounded());
        let zeros = trace.zero(new.dtype()).broadcast(new.shape_with(2, trace.int(1)));
        let between = past.map(|past| past.slice(2, least, most, 1));
        let parts: Vec<Val> = between.into_iter().chain([new, zeros]).collect();
        let later = trace.concat(&parts, 2).gather(sources, 2, 1, false);
        let present = appended(past.map(|past| past.slice(2, start, least, 1)), later, 2);
        [present, present.slice(2, start, self.keys, 1)]
    }
}
