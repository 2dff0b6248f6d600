//! Operators on strings, as onnxruntime computes them.

use std::collections::HashSet;
use std::sync::Arc;

use hilt_core::{DType, Fact, Result, Tensor, UNKNOWN, ensure, error};
use hilt_graph::effect::Hosted;
use hilt_graph::library::text::{
    Case, Locale, Ngram, Ngrams, Pattern, Rows, Splitter, Vocabulary, element, utf8,
};
use hilt_graph::{Attrs, Rule, Val};

use super::{Site, unsupported};

/// The most bytes that one tokenizer's separators may take when they are compiled.
const MAX_SEPARATOR_BYTES: usize = 32 << 20;

struct Normalizer {
    locale: Locale,
    case: Option<Case>,
    ignores_case: bool,
    /// In small letters, if case is ignored.
    stopwords: HashSet<String>,
}

impl Normalizer {
    fn read(site: &mut Site) -> Result<Normalizer> {
        let cases = [("NONE", None), ("LOWER", Some(Case::Lower)), ("UPPER", Some(Case::Upper))];
        let case = site.choice("case_change_action", &cases)?;
        let name = site.attrs.or("locale", "en_US.UTF-8".to_owned())?;
        let locale = Locale::named(&name).ok_or_else(|| unsupported("locale", &name))?;
        let ignores_case = !site.attrs.or("is_case_sensitive", false)?;
        let words = site.attrs.or("stopwords", Vec::<String>::new())?.into_iter();
        let stopwords = words.map(|word| if ignores_case { locale.change(&word, Case::Lower) } else { word });
        Ok(Normalizer { locale, case, ignores_case, stopwords: stopwords.collect() })
    }

    fn drops(&self, text: &str) -> bool {
        match self.ignores_case && !self.stopwords.is_empty() {
            true => self.stopwords.contains(&self.locale.change(text, Case::Lower)),
            false => self.stopwords.contains(text),
        }
    }

    fn run(&self, call: &Hosted) -> Result<Tensor> {
        let (x, mut kept) = (&call.operands[0], Vec::new());
        let mut shape = x.shape().to_vec();
        ensure!(
            matches!(shape[..], [n] | [1, n] if n > 0),
            "expected [n] or [1, n] with n above 0, but got {x:?}"
        );
        for string in x.objects() {
            call.cancel.check()?;
            let bytes = string.bytes();
            let text = utf8(&bytes)?;
            if !self.drops(text) {
                kept.push(
                    self.case.map_or_else(|| string.clone(), |case| element(self.locale.change(text, case))),
                );
            }
        }
        if kept.is_empty() {
            kept.push(element(""));
        }
        shape[x.shape().len() - 1] = kept.len();
        Tensor::from_objects(DType::String, &shape, kept)
    }
}

fn normalizer(site: &mut Site) -> Result<Rule> {
    let normalizer = Arc::new(Normalizer::read(site)?);
    Ok(Rule::new(1..=1, move |args| {
        let (normalizer, mut dims) = (normalizer.clone(), args[0].fact_like(DType::String, &[])?.dims);
        if let Some(last) =
            dims.as_mut().and_then(|dims| dims.last_mut()).filter(|_| !normalizer.stopwords.is_empty())
        {
            *last = UNKNOWN;
        }
        Ok(Val::hosted(&[args[0].strings()], Fact::new(DType::String, dims), move |call| {
            normalizer.run(call)
        }))
    }))
}

fn ngrams(site: &mut Site) -> Result<Ngrams> {
    ensure!(site.attrs.0.iter().any(|(name, _)| name == "mode"), "attribute \"mode\" is missing");
    let [adds, weighs] =
        site.choice("mode", &[("TF", [true, false]), ("IDF", [false, true]), ("TFIDF", [true; 2])])?;
    let attrs = &mut site.attrs;
    let lengths = attrs.required::<usize>("min_gram_length")?..=attrs.required("max_gram_length")?;
    let (starts, columns): (Vec<usize>, Vec<usize>) =
        (attrs.required("ngram_counts")?, attrs.required("ngram_indexes")?);
    ensure!(
        *lengths.start() > 0 && !lengths.is_empty() && *lengths.end() <= starts.len(),
        "the lengths {lengths:?} must be among the {} that ngram_counts has",
        starts.len()
    );
    let weights = attrs.or("weights", vec![1.0; columns.len()])?;
    ensure!(weights.len() == columns.len(), "weights and ngram_indexes must have one length");
    let (vocabulary, pool) = match (attrs.optional("pool_strings")?, attrs.optional("pool_int64s")?) {
        (Some(strings), None) => Vocabulary::of_strings(strings),
        (None, Some(integers)) => Vocabulary::of_integers(integers),
        _ => return Err(error!(InvalidArgument, "expected one of pool_strings and pool_int64s")),
    };
    let last = columns.iter().max().ok_or_else(|| error!(InvalidArgument, "ngram_indexes is empty"))?;
    let mut ngrams = Ngrams::new(vocabulary, last + 1, attrs.required("max_skip_count")?, adds);
    let mut uses = columns.iter().zip(weights);
    for (length, &start) in (1..).zip(&starts) {
        let tokens = pool.get(start..starts.get(length).copied().unwrap_or(pool.len()));
        let tokens = tokens.filter(|tokens| tokens.len().is_multiple_of(length));
        let tokens =
            tokens.ok_or_else(|| error!(InvalidArgument, "ngram_counts gives no whole {length}-grams"))?;
        for tokens in tokens.chunks(length) {
            let (&column, weight) =
                uses.next().ok_or_else(|| error!(InvalidArgument, "ngram_indexes is too short"))?;
            if lengths.contains(&length) {
                ngrams.insert(tokens, Ngram { column, weight: if weighs { weight as f32 } else { 1.0 } })?;
            }
        }
    }
    Ok(ngrams)
}

fn splitter(attrs: &mut Attrs) -> Result<Splitter> {
    let cuts = usize::try_from(attrs.or("maxsplit", -1i64)?).unwrap_or(usize::MAX);
    let delimiter = attrs.or("delimiter", String::new())?.into_bytes();
    Ok(if delimiter.is_empty() { Splitter::Spaces { cuts } } else { Splitter::Delimiter { delimiter, cuts } })
}

fn tokenizer(attrs: &mut Attrs) -> Result<Splitter> {
    let least: usize = attrs.required("mincharnum")?;
    ensure!(least > 0, "mincharnum must be positive");
    let characters = || {
        ensure!(least == 1, "mincharnum must be 1 for tokens of one character");
        Ok(Splitter::Characters)
    };
    let Some(separators) = attrs.optional::<Vec<String>>("separators")? else {
        return match &*attrs.required::<String>("tokenexp")? {
            "" => Err(error!(InvalidArgument, "tokenexp is empty")),
            "." => characters(),
            source => Ok(Splitter::Matches { pattern: Box::new(Pattern::new(source)?), least }),
        };
    };
    ensure!(!separators.is_empty(), "separators is empty");
    if separators == [""] {
        return characters();
    }
    let mut bytes = 0;
    let compile = |source: &String| {
        let pattern = Pattern::new(source)?;
        bytes += pattern.bytes() + size_of::<Pattern>();
        ensure!(
            bytes <= MAX_SEPARATOR_BYTES,
            "the separators are above the limit of {MAX_SEPARATOR_BYTES} bytes"
        );
        Ok(pattern)
    };
    Ok(Splitter::Between { separators: separators.iter().map(compile).collect::<Result<_>>()?, least })
}

pub(super) fn rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    Ok(Some(match op_type {
        "StringNormalizer" => normalizer(site)?,
        "StringSplit" => {
            let splitter = Arc::new(splitter(&mut site.attrs)?);
            let rows = Arc::new(Rows { padding: element(""), marks: None });
            Rule::many(1..=1, 2, move |args| {
                Ok(args[0].split_strings(splitter.clone(), rows.clone())?.into())
            })
            .giving(DType::I64)
        }
        "RegexFullMatch" => {
            let pattern = Arc::new(Pattern::new(&site.attrs.required::<String>("pattern")?)?);
            Rule::new(1..=1, move |args| {
                let pattern = pattern.clone();
                args[0].test_strings(move |text| pattern.matches(text))
            })
            .giving(DType::Bool)
        }
        "TfIdfVectorizer" => {
            let ngrams = Arc::new(ngrams(site)?);
            Rule::new(1..=1, move |args| {
                ensure!(args[0].rank()? <= 2, "the input must have rank 1 or 2, but is {}", args[0].fact());
                args[0].count_ngrams(ngrams.clone())
            })
            .giving(DType::F32)
        }
        _ => return Ok(None),
    }))
}

pub(super) fn microsoft_rule(op_type: &str, site: &mut Site) -> Result<Option<Rule>> {
    if op_type != "Tokenizer" {
        return Ok(None);
    }
    let attrs = &mut site.attrs;
    let marks = attrs.required::<bool>("mark")?.then(|| ["\x02", "\x03"].map(element));
    let rows = Arc::new(Rows { padding: element(attrs.required::<String>("pad_value")?), marks });
    let splitter = Arc::new(tokenizer(attrs)?);
    Ok(Some(Rule::new(1..=1, move |args| {
        ensure!(
            matches!(args[0].rank()?, 1 | 2),
            "the input must have rank 1 or 2, but is {}",
            args[0].fact()
        );
        Ok(args[0].split_strings(splitter.clone(), rows.clone())?[0])
    })))
}
