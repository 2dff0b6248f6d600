//! Changing case one character for one, as the C library does. No locale need be installed.

/// The case to change to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Case {
    /// Small letters.
    Lower,
    /// Capitals.
    Upper,
}

/// The ways in which locales change case.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locale {
    /// Only `a` to `z` have capitals.
    Ascii,
    /// Unicode's simple mappings, so `ß` stays as it is.
    Unicode,
    /// The same, but `i` goes with `İ` and `ı` with `I`.
    Turkic,
}

impl Locale {
    /// The locale of a name such as `C`, `en_US.UTF-8` or `tr-TR`.
    pub fn named(name: &str) -> Option<Locale> {
        let language = name.split(['_', '-', '.', '@']).next().unwrap_or_default();
        let is_code = matches!(language.len(), 2 | 3) && language.bytes().all(|c| c.is_ascii_lowercase());
        match (name, language) {
            ("C" | "POSIX", _) => Some(Locale::Ascii),
            (_, "tr" | "az" | "crh" | "ku") => Some(Locale::Turkic),
            (_, "tt") if name.ends_with("@iqtelif") => Some(Locale::Turkic),
            ("", _) | (_, "C") => Some(Locale::Unicode),
            _ => is_code.then_some(Locale::Unicode),
        }
    }

    /// `text` in `case`.
    pub fn change(self, text: &str, case: Case) -> String {
        let is_plain = self == Locale::Ascii || (self == Locale::Unicode && text.is_ascii());
        let is_turkic = self == Locale::Turkic;
        match case {
            Case::Lower if is_plain => text.to_ascii_lowercase(),
            Case::Upper if is_plain => text.to_ascii_uppercase(),
            Case::Lower => text.chars().map(|c| if is_turkic && c == 'I' { 'ı' } else { lower(c) }).collect(),
            Case::Upper => text.chars().map(|c| if is_turkic && c == 'i' { 'İ' } else { upper(c) }).collect(),
        }
    }
}

/// Only `İ` has a longer full mapping, which starts with its simple one.
fn lower(c: char) -> char {
    c.to_lowercase().next().unwrap_or(c)
}

fn upper(c: char) -> char {
    let ahead = |distance| char::from_u32(u32::from(c) + distance).unwrap_or(c);
    match (c, c.to_uppercase()) {
        // Of the letters whose full capitals are longer, only those with a subscript iota have simple ones.
        ('\u{1f80}'..='\u{1f87}' | '\u{1f90}'..='\u{1f97}' | '\u{1fa0}'..='\u{1fa7}', _) => ahead(8),
        ('\u{1fb3}' | '\u{1fc3}' | '\u{1ff3}', _) => ahead(9),
        (_, mut full) if full.len() == 1 => full.next().unwrap_or(c),
        _ => c,
    }
}
