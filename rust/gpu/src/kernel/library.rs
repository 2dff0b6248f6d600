//! The functions that kernels call. A kernel gets only those that it names, as a device may lack 64-bit
//! types.
//!
//! A function whose name ends in `_T` serves each type that has none of its own. In it, `T` is that type and
//! `U` is the unsigned type of its width.

use std::sync::LazyLock;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Dialect;

type Library = FxHashMap<&'static str, &'static str>;

/// Each function starts a line with `fn`, and ends before a blank line.
fn parse(dialect: &'static str) -> Library {
    let function = |paragraph: &'static str| {
        let text = &paragraph[paragraph.find("fn ")?..];
        Some((&text[3..text.find('(')?], text))
    };
    let paragraphs =
        [include_str!("library/common.wgsl"), dialect].into_iter().flat_map(|file| file.split("\n\n"));
    paragraphs.filter_map(function).collect()
}

static WGSL: LazyLock<Library> = LazyLock::new(|| parse(include_str!("library/wgpu.wgsl")));
static CUDA: LazyLock<Library> = LazyLock::new(|| parse(include_str!("library/cuda.wgsl")));

fn is_separator(symbol: char) -> bool {
    !symbol.is_ascii_alphanumeric() && symbol != '_'
}

fn instantiate(generic: &str, register: &str) -> String {
    let mut text = String::new();
    for piece in generic.split_inclusive(is_separator) {
        let (word, rest) = piece.split_at(piece.trim_end_matches(is_separator).len());
        let (stem, suffix) = word.split_at(word.rfind('_').map_or(0, |at| at + 1));
        match suffix {
            "T" => text.extend([stem, register, rest]),
            "U" => text.extend([stem, "u", &register[1..], rest]),
            _ => text.push_str(piece),
        }
    }
    text
}

/// Rewrites `fn name(x: X) -> R {`, which is all that the prelude cannot make valid.
fn as_cuda(function: &str) -> Option<String> {
    let (name, rest) = function.strip_prefix("fn ")?.split_once('(')?;
    let (params, rest) = rest.split_once(") -> ")?;
    let (result, body) = rest.split_once(' ')?;
    let params = params.split(", ").filter_map(|param| param.split_once(": "));
    let params: Vec<String> = params.map(|(name, kind)| format!("{kind} {name}")).collect();
    Some(format!("__device__ inline {result} {name}({}) {body}", params.join(", ")))
}

/// The functions that `code` needs, each after those that it needs itself.
pub(super) fn functions_for(code: &str, dialect: Dialect) -> String {
    let mut functions = String::new();
    collect(code, dialect, &mut FxHashSet::default(), &mut functions);
    functions
}

fn collect(code: &str, dialect: Dialect, seen: &mut FxHashSet<String>, functions: &mut String) {
    let library: &Library = if dialect == Dialect::Wgsl { &WGSL } else { &CUDA };
    for name in code.split(is_separator).filter(|word| word.contains('_')) {
        let generic = || {
            let (stem, register) = name.rsplit_once('_')?;
            Some(instantiate(library.get(&*format!("{stem}_T"))?, register))
        };
        if seen.insert(name.into())
            && let Some(function) = library.get(name).map(|text| text.to_string()).or_else(generic)
        {
            collect(&function, dialect, seen, functions);
            functions.extend(if dialect == Dialect::Wgsl { Some(function) } else { as_cuda(&function) });
            functions.push('\n');
        }
    }
}
