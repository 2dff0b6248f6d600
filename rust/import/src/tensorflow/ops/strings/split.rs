//! Cutting strings: into sparse rows of pieces, or at positions.

use hilt_core::{DType, Fact, Result, Tensor, Tensors, ensure, error};
use hilt_graph::library::text::Splitter;
use hilt_graph::{Rule, Val};

use super::super::host::integers;
use super::super::sparse::tensor::parts;
use super::{
    Strings, Use, counts_characters, elements, hosted, is_space, scalar, starts_character, trim_start,
};

/// The op that adds each string's pieces with `cut`, which is given it and the separator.
fn splitting(cut: impl Fn(&[u8], &[u8], &mut Strings) -> Result<()> + Send + Sync + 'static) -> Rule {
    let results = |_: &[Fact]| Ok(parts(DType::String, 2.into()));
    hosted(2..=2, 3, results, move |operands, call| {
        ensure!(operands[0].shape().len() == 1, "the strings must be a vector, but are {:?}", operands[0]);
        let (strings, separator) = (elements(&operands[0])?, scalar(&operands[1], "separator")?);
        let (mut pieces, mut counts) = (Strings::new(call.cancel), Vec::with_capacity(strings.len()));
        for string in strings {
            let before = pieces.len();
            cut(&string.bytes(), &separator, &mut pieces)?;
            counts.push((pieces.len() - before) as i64);
        }
        let indices = Tensor::build_as::<i64>(&[pieces.len(), 2], |indices| {
            let places = counts.iter().zip(0..).flat_map(|(&count, row)| (0..count).map(move |at| [row, at]));
            indices.as_chunks_mut().0.iter_mut().zip(places).for_each(|(index, place)| *index = place);
            Ok(())
        })?;
        let shape = [strings.len() as i64, counts.iter().copied().max().unwrap_or(0)];
        Ok(Tensors::from_iter([indices, pieces.vector()?, Tensor::from_slice(&[2], &shape)?]))
    })
}

fn at_any(text: &[u8], delimiters: &[u8], skips_empty: bool, pieces: &mut Strings) -> Result<()> {
    if delimiters.is_empty() || text.is_empty() {
        return text.chunks(1).try_for_each(|byte| pieces.push(byte));
    }
    let all = text.split(|byte| delimiters.contains(byte));
    all.filter(|piece| !skips_empty || !piece.is_empty()).try_for_each(|piece| pieces.push(piece))
}

/// As Python's `split`, but that what is left after the last cut is a piece even if it is empty.
fn at_separator(text: &[u8], separator: &[u8], cuts: usize, pieces: &mut Strings) -> Result<()> {
    if cuts == 0 || (text.is_empty() && !separator.is_empty()) {
        return pieces.push(text);
    }
    if !separator.is_empty() {
        let all = Splitter::Delimiter { delimiter: separator.into(), cuts }.pieces(text, pieces.cancel)?;
        return all.into_iter().try_for_each(|piece| pieces.push(piece));
    }
    let mut rest = trim_start(text);
    for _ in 0..cuts {
        if rest.is_empty() {
            return Ok(());
        }
        let (word, later) = rest.split_at(rest.iter().position(is_space).unwrap_or(rest.len()));
        pieces.push(word)?;
        rest = trim_start(later);
    }
    pieces.push(rest)
}

/// A negative `start` counts from the end. A negative `len` takes all the rest of the bytes, but no characters.
fn substring(text: &[u8], start: i64, len: i64, in_characters: bool) -> Option<&[u8]> {
    if !in_characters {
        let start = usize::try_from(if start < 0 { start + text.len() as i64 } else { start }).ok()?;
        return text.get(start..).map(|rest| &rest[..rest.len().min(len as usize)]);
    }
    let boundaries = |from: usize| {
        (from..=text.len()).filter(move |&at| at == from || text.get(at).is_none_or(starts_character))
    };
    let start = match usize::try_from(start) {
        Ok(start) => boundaries(0).nth(start)?,
        Err(_) if len < 0 => return None,
        Err(_) => boundaries(0).nth_back(start.unsigned_abs() as usize)?,
    };
    Some(&text[start..boundaries(start).nth(len.max(0) as usize).unwrap_or(text.len())])
}

fn substrings(in_characters: bool) -> Rule {
    let cut = Rule::new(3..=3, move |args| {
        let starts =
            args[1].check(args[1].shape().same_sizes(args[2].shape()), "pos and len must have one shape");
        let operands = [args[0].strings(), starts, args[2]];
        // The strings have no zero to add, so a stand-in gives the shape that all broadcast to.
        let both = args.trace.zero(starts.dtype()).broadcast(args[0].shape()) + starts;
        let operands = operands.map(|operand| operand.broadcast(both.shape()));
        Ok(Val::hosted(&operands, both.fact_like(DType::String, &[])?, move |call| {
            let [starts, lens] = [1, 2].map(|index| integers(&(call.read)(&call.operands[index])?));
            let mut results = Strings::new(call.cancel);
            for ((string, start), len) in elements(&call.operands[0])?.iter().zip(starts?).zip(lens?) {
                let (text, index) = (string.bytes(), results.len());
                let part = substring(&text, start, len, in_characters);
                results.push(
                    part.ok_or_else(|| error!(InvalidArgument, "pos {start} is outside string {index}"))?,
                )?;
            }
            results.tensor(call.operands[0].shape())
        }))
    });
    cut.giving(DType::String)
}

pub(super) fn rule(op_type: &str, site: &mut Use) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "StringSplit" => {
            let skips_empty = site.attrs.or("skip_empty", true)?;
            splitting(move |text, delimiters, pieces| at_any(text, delimiters, skips_empty, pieces))
        }
        "StringSplitV2" => {
            let cuts = usize::try_from(site.attrs.or("maxsplit", -1i64)?).unwrap_or(usize::MAX);
            splitting(move |text, separator, pieces| at_separator(text, separator, cuts, pieces))
        }
        "Substr" => substrings(counts_characters(site)?),
        _ => return Ok(None),
    }))
}
