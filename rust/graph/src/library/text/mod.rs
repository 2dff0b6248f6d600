//! Strings. They are bytes, and are worked on by the host.

mod case;
pub mod hash;
mod ngrams;
mod numbers;
mod pattern;
mod re2;
mod replace;
mod split;

use std::borrow::Cow;
use std::sync::Arc;

pub use case::{Case, Locale};
use hilt_core::{Cancel, DType, Dim, Element, Fact, Object, Result, Tensor, UNKNOWN, ensure, error};
pub use ngrams::{Ngram, Ngrams, Vocabulary};
pub use numbers::general;
pub use pattern::Pattern;
pub use replace::{Replacer, Replacing};
pub use split::{Rows, Splitter};

use crate::Val;

/// A word, which takes one allocation rather than a vector's two.
struct Short(u8, [u8; 23]);

impl Object for Short {
    fn bytes(&self) -> Cow<'_, [u8]> {
        self.1[..self.0.into()].into()
    }
}

/// `bytes` as an element of a `string` tensor.
pub fn element(bytes: impl AsRef<[u8]> + Into<Vec<u8>>) -> Element {
    let mut short = Short(bytes.as_ref().len() as u8, [0; _]);
    match short.1.get_mut(..bytes.as_ref().len()) {
        Some(room) => room.copy_from_slice(bytes.as_ref()),
        None => return Arc::new(bytes.into()),
    }
    Arc::new(short)
}

/// The start of a string, for a message.
pub fn shown(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&bytes[..bytes.len().min(80)])
}

/// `bytes` as text, or an error.
pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|cause| error!(InvalidArgument, "a string is not UTF-8: {cause}"))
}

/// What `function` gives for each of the `strings`.
pub fn each<T>(
    strings: &Tensor,
    cancel: &Cancel,
    mut function: impl FnMut(&[u8]) -> Result<T>,
) -> Result<Vec<T>> {
    ensure!(strings.dtype() == DType::String, InvalidType, "expected strings, but got {strings:?}");
    let mut results = Vec::with_capacity(strings.layout().len());
    for string in strings.objects().map(|string| string.bytes()) {
        // Looking at the clock takes as long as a word does.
        if results.len() % 64 == 0 || string.len() > 256 {
            cancel.check()?;
        }
        results.push(function(&string)?);
    }
    Ok(results)
}

impl Val<'_> {
    /// Itself, or a type error unless it holds strings.
    pub fn strings(self) -> Self {
        self.typed("strings", |dtype| dtype == DType::String)
    }

    /// What is known of a result of `dtype` that has these sizes, and then `more`.
    pub fn fact_like(self, dtype: DType, more: &[Dim]) -> Result<Fact> {
        let rank = self.rank()?;
        let mut dims = self.fact().without_symbols().dims.unwrap_or_else(|| vec![UNKNOWN; rank].into());
        dims.extend_from_slice(more);
        Fact::declared(dtype, Some(dims))
    }

    /// Whether each string passes `test`.
    pub fn test_strings(self, test: impl Fn(&[u8]) -> Result<bool> + Send + Sync + 'static) -> Result<Self> {
        Ok(Val::hosted(&[self.strings()], self.fact_like(DType::Bool, &[])?, move |call| {
            let answers = each(&call.operands[0], call.cancel, |string| test(string).map(u8::from))?;
            Tensor::from_bytes(DType::Bool, call.operands[0].shape(), &answers)
        }))
    }
}
