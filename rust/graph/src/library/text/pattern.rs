//! Regular expressions, on the `regex` crate's lazy automata. That crate itself cannot prefer the longest match.

use std::fmt::Display;
use std::ops::Range;

use hilt_core::{Error, Result, error};
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input, MatchKind};

/// The most bytes in one automaton, before it has met any text.
pub(super) const MAX_BYTES: usize = 16 << 20;

type Caches = [Cache; 3];

/// A regular expression in RE2's syntax.
pub struct Pattern {
    /// They find the end of some leftmost match, that match's start, and the farthest end from a start.
    automata: [DFA; 3],
    caches: Pool<Caches, Box<dyn Fn() -> Caches + Send + Sync>>,
}

fn failed(cause: impl Display) -> Error {
    error!(Internal, "a search has failed: {cause}")
}

pub(super) fn too_large() -> Error {
    error!(InvalidArgument, "it is above the limit of {MAX_BYTES} bytes when compiled")
}

pub(super) fn about(error: Error, source: &str) -> Error {
    error.about(format_args!("pattern {:?}", source.chars().take(80).collect::<String>()))
}

impl Pattern {
    /// Compiles `source`.
    pub fn new(source: &str) -> Result<Pattern> {
        Pattern::compile(source).map_err(|error| about(error, source))
    }

    fn compile(source: &str) -> Result<Pattern> {
        let (hir, _) = super::re2::parse(source)?;
        let compiled = |reverse| {
            let config = thompson::Config::new().which_captures(WhichCaptures::None).reverse(reverse);
            let mut compiler = thompson::Compiler::new();
            let built = compiler.configure(config.nfa_size_limit(Some(MAX_BYTES))).build_from_hir(&hir);
            built.map_err(|_| too_large())
        };
        let lazy = |nfa, kind| {
            let config = DFA::config().match_kind(kind).skip_cache_capacity_check(true);
            DFA::builder()
                .configure(config)
                .build_from_nfa(nfa)
                .map_err(|cause| error!(InvalidArgument, "{cause}"))
        };
        let forward = compiled(false)?;
        let automata = [
            lazy(forward.clone(), MatchKind::LeftmostFirst)?,
            lazy(compiled(true)?, MatchKind::All)?,
            lazy(forward, MatchKind::All)?,
        ];
        let shared = automata.clone();
        Ok(Pattern {
            automata,
            caches: Pool::new(Box::new(move || shared.each_ref().map(DFA::create_cache))),
        })
    }

    /// The bytes that it takes, before it has met any text.
    pub fn bytes(&self) -> usize {
        self.automata[..2].iter().map(|automaton| automaton.get_nfa().memory_usage()).sum()
    }

    fn farthest_end(&self, caches: &mut Caches, text: &[u8], start: usize) -> Result<Option<usize>> {
        let input = Input::new(text).range(start..).anchored(Anchored::Yes);
        Ok(self.automata[2].try_search_fwd(&mut caches[2], &input).map_err(failed)?.map(|end| end.offset()))
    }

    /// Whether it matches the whole of `text`.
    pub fn matches(&self, text: &[u8]) -> Result<bool> {
        Ok(self.farthest_end(&mut self.caches.get(), text, 0)? == Some(text.len()))
    }

    /// Of the matches that start first, at `from` or later, the longest.
    pub(crate) fn longest(&self, text: &str, from: usize) -> Result<Option<Range<usize>>> {
        if from > text.len() {
            return Ok(None);
        }
        let (caches, input) = (&mut *self.caches.get(), Input::new(text).range(from..));
        let Some(end) = self.automata[0].try_search_fwd(&mut caches[0], &input).map_err(failed)? else {
            return Ok(None);
        };
        let before = input.range(from..end.offset()).anchored(Anchored::Yes);
        let start = self.automata[1].try_search_rev(&mut caches[1], &before).map_err(failed)?;
        let start = start.ok_or_else(|| failed("a match has no start"))?.offset();
        let end = self.farthest_end(caches, text.as_bytes(), start)?;
        Ok(Some(start..end.ok_or_else(|| failed("a match has no end"))?))
    }
}
