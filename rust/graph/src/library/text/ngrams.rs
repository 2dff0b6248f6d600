//! Counting known runs of tokens.

use std::hash::Hash;
use std::sync::Arc;

use hilt_core::{Cancel, DType, Dim, Fact, Result, Tensor, ensure};
use rustc_hash::FxHashMap;

use crate::Val;
use crate::effect::Hosted;

/// A node of the tree of runs. A token's number is that of the run of it alone.
type Node = u32;

/// The number of each token that some run has.
pub enum Vocabulary {
    /// For `string` inputs.
    Strings(FxHashMap<Vec<u8>, Node>),
    /// For integer inputs.
    Integers(FxHashMap<i64, Node>),
}

fn numbered<T: Hash + Eq>(tokens: impl IntoIterator<Item = T>) -> (FxHashMap<T, Node>, Vec<Node>) {
    let mut known = FxHashMap::default();
    let number = |token| {
        let next = known.len() as Node;
        *known.entry(token).or_insert(next)
    };
    let numbers = tokens.into_iter().map(number).collect();
    (known, numbers)
}

impl Vocabulary {
    /// The vocabulary of these `tokens`, and the number of each.
    pub fn of_strings(tokens: Vec<String>) -> (Vocabulary, Vec<Node>) {
        let (known, numbers) = numbered(tokens.into_iter().map(String::into_bytes));
        (Vocabulary::Strings(known), numbers)
    }

    /// The same for integers.
    pub fn of_integers(tokens: Vec<i64>) -> (Vocabulary, Vec<Node>) {
        let (known, numbers) = numbered(tokens);
        (Vocabulary::Integers(known), numbers)
    }

    fn len(&self) -> usize {
        match self {
            Vocabulary::Strings(known) => known.len(),
            Vocabulary::Integers(known) => known.len(),
        }
    }

    fn look_up(&self, tokens: &Tensor) -> Result<Vec<Option<Node>>> {
        Ok(match self {
            Vocabulary::Strings(known) => {
                tokens.objects().map(|token| known.get(&*token.bytes()).copied()).collect()
            }
            Vocabulary::Integers(known) => {
                tokens.to_vec::<i64>()?.iter().map(|token| known.get(token).copied()).collect()
            }
        })
    }
}

/// What a run of tokens counts for.
#[derive(Clone, Copy)]
pub struct Ngram {
    /// Where in the result.
    pub column: usize,
    /// How much.
    pub weight: f32,
}

/// The runs of tokens that count.
pub struct Ngrams {
    vocabulary: Vocabulary,
    /// The run that is one token longer.
    longer: FxHashMap<(Node, Node), Node>,
    counted: Vec<Option<Ngram>>,
    width: usize,
    skips: usize,
    adds: bool,
}

impl Ngrams {
    /// None yet, for results of `width` columns. A run's tokens may be evenly spaced, with up to so many `skips`
    /// between them. Unless it `adds`, a run counts once however often it occurs.
    pub fn new(vocabulary: Vocabulary, width: usize, skips: usize, adds: bool) -> Ngrams {
        let counted = vec![None; vocabulary.len()];
        Ngrams { vocabulary, longer: FxHashMap::default(), counted, width, skips, adds }
    }

    /// Makes the run of these numbers from the vocabulary count. There is at least one.
    pub fn insert(&mut self, tokens: &[Node], ngram: Ngram) -> Result<()> {
        ensure!(ngram.column < self.width, "column {} is not among {}", ngram.column, self.width);
        let node = tokens[1..].iter().fold(tokens[0], |node, &token| {
            *self.longer.entry((node, token)).or_insert_with(|| {
                self.counted.push(None);
                (self.counted.len() - 1) as Node
            })
        });
        ensure!(self.counted[node as usize].replace(ngram).is_none(), "an n-gram is listed twice");
        Ok(())
    }

    fn count(&self, tokens: &[Option<Node>], row: &mut [f32], cancel: &Cancel) -> Result<()> {
        let strides = if self.longer.is_empty() { 1 } else { self.skips.saturating_add(1).min(tokens.len()) };
        let mut note = |node: Node| {
            if let Some(Ngram { column, weight }) = self.counted[node as usize] {
                row[column] = if self.adds { row[column] + weight } else { weight };
            }
        };
        for stride in 1..=strides {
            for (start, &first) in tokens.iter().enumerate() {
                if start % 1024 == 0 {
                    cancel.check()?;
                }
                let Some(mut node) = first else { continue };
                if stride == 1 {
                    note(node);
                }
                for &token in tokens[start..].iter().step_by(stride).skip(1) {
                    let Some(&longer) = token.and_then(|token| self.longer.get(&(node, token))) else {
                        break;
                    };
                    node = longer;
                    note(node);
                }
            }
        }
        Ok(())
    }

    fn count_rows(&self, call: &Hosted) -> Result<Tensor> {
        let given = (call.read)(&call.operands[0])?;
        let (&len, rows) = given.shape().split_last().unwrap_or((&1, &[]));
        let tokens = self.vocabulary.look_up(&given)?;
        Tensor::build(DType::F32, &[rows, &[self.width]].concat(), |bytes| {
            let rows = bytes.chunks_mut((4 * self.width).max(1)).map(bytemuck::cast_slice_mut);
            tokens
                .chunks(len.max(1))
                .zip(rows)
                .try_for_each(|(tokens, row)| self.count(tokens, row, call.cancel))
        })
    }
}

impl Val<'_> {
    /// The `float32` totals of `ngrams` in the place of the last axis, which runs through the tokens.
    pub fn count_ngrams(self, ngrams: Arc<Ngrams>) -> Result<Self> {
        let tokens =
            if matches!(ngrams.vocabulary, Vocabulary::Strings(_)) { self.strings() } else { self.index() };
        let mut dims = self.fact_like(DType::F32, &[])?.dims.unwrap_or_default();
        dims.pop();
        dims.push(Dim::declared(ngrams.width.try_into().unwrap_or(i64::MAX)));
        Ok(Val::hosted(&[tokens], Fact::declared(DType::F32, Some(dims))?, move |call| {
            ngrams.count_rows(call)
        }))
    }
}
