//! Validates the words that name what a limit counts, such as `API calls`.
//!
//! The parser ignores a noun, so a word that was meant to change the amount must never be accepted
//! as one: `5 milion tokens/day` would become 5 per day. Any word is a noun unless it could be a
//! multiplier, a unit or a keyword, whether misspelled, misplaced or unsupported.

use alloc::format;
use alloc::vec::Vec;

use super::lexer::{ParseError, Token};
use super::units::{SIZE_PREFIXES, find_size_scale};

/// Nouns that are accepted without checks: the most common ones, and those that a check would
/// reject because they are short or similar to a reserved word.
const KNOWN_NOUNS: &[&str] = &[
    "ai", "billing", "bot", "call", "calls", "db", "event", "events", "get", "gpt", "gpu", "id",
    "io", "ip", "key", "mfa", "mission", "msg", "msgs", "of", "op", "ops", "pdf", "permit",
    "permits", "pin", "pod", "put", "req", "reqs", "request", "requests", "tag", "tcp", "times",
    "tls", "tok", "token", "tokens", "try", "tts", "tx", "txn", "up", "web",
];

/// Words that are rejected, as are their misspellings.
#[rustfmt::skip]
const RESERVED_WORDS: &[&str] = &[
    "hundred", "thousand", "million", "billion", "trillion", "quadrillion", "dozen", "lakh",
    "crores", "percent", "bytes", "byte", "octets",
    "concurrent", "concurrency", "simultaneous", "parallel", "burst", "manual",
    "hourly", "daily", "weekly", "monthly", "yearly", "annual",
];

/// Words that are rejected only as spelled, because ordinary nouns are within one edit of them.
#[rustfmt::skip]
const EXACT_RESERVED_WORDS: &[&str] = &[
    "gigs", "megs", "mill", "mills", "mils", "thou", "grand", "half", "tens",
    "and", "not", "plus", "rate", "bucket", "fixed", "sliding", "window", "starting",
];

pub(super) fn is_known_noun(token: Token<'_>) -> bool {
    let mut nouns = KNOWN_NOUNS.iter();
    nouns.any(|noun| token.text.eq_ignore_ascii_case(noun))
}

/// Returns an error if the word `token` cannot safely be ignored as a noun.
pub(super) fn validate_noun(token: Token<'_>) -> Result<(), ParseError> {
    if is_known_noun(token) {
        return Ok(());
    }
    let text = token.text;
    let word = text.to_ascii_lowercase();
    if RESERVED_WORDS.contains(&&*word) || EXACT_RESERVED_WORDS.contains(&&*word) {
        return Err(format!("{text:?} is not supported at this position"));
    }
    if let Some(reserved) = RESERVED_WORDS.iter().find(|r| is_misspelling(&word, r)) {
        return Err(format!(
            "{text:?} may be a misspelling of `{reserved}`: correct it, or omit it if it is a noun"
        ));
    }
    if token.is_suffix || !word.is_ascii() || resembles_unit(&word) {
        return Err(format!(
            "{text:?} may be a unit or multiplier, but is not valid here: write one such as \
             `k`, `million` or `MB` after the number, or omit the word if it is a noun"
        ));
    }
    Ok(())
}

/// Whether the lowercase ASCII `word` has the form of a unit or multiplier.
fn resembles_unit(word: &str) -> bool {
    // `T`, `bn`, `Gi`, `mil`, `bln`, `MBs`
    let is_abbreviation =
        word.len() <= 2 || (word.len() == 3 && word.starts_with(['k', 'm', 'g', 't', 'p', 'b']));
    // `kreq`, `MTok`
    let is_scaled_noun = word
        .strip_prefix(['k', 'm', 'g'])
        .is_some_and(|noun| KNOWN_NOUNS.contains(&noun));
    // `MiBs`, `Mbyts`, `megapixels`. The prefix `exa` is exempt because of `examples` and `exams`.
    let resembles_size = SIZE_PREFIXES.into_iter().any(|(symbol, name, _)| {
        (name != "exa" && word.starts_with(name))
            || is_misspelling(word, &format!("{symbol}b"))
            || is_misspelling(word, &format!("{symbol}bytes"))
            || is_misspelling(word, &format!("{name}bytes"))
    });
    is_abbreviation
        || is_scaled_noun
        || resembles_size
        || word.starts_with("milli")
        || find_size_scale(word, &["bit", "bits", "bps", "bs", "pps", "rps", "qps"]).is_some()
}

/// Allows one edit, or two if `expected` has at least 7 letters.
fn is_misspelling(word: &str, expected: &str) -> bool {
    let max_edits = if expected.len() >= 7 { 2 } else { 1 };
    word.len().abs_diff(expected.len()) <= max_edits
        && compute_edit_distance(word.as_bytes(), expected.as_bytes()) <= max_edits
}

/// Returns the optimal string alignment distance: the number of insertions, deletions,
/// substitutions and adjacent transpositions that turn `left` into `right`.
fn compute_edit_distance(left: &[u8], right: &[u8]) -> usize {
    // `distances[i * width + j]` is the distance between `left[..i]` and `right[..j]`.
    let width = right.len() + 1;
    let mut distances: Vec<usize> = (0..width).collect();
    for i in 1..=left.len() {
        distances.push(i);
        for j in 1..width {
            let index = i * width + j;
            let substitution_cost = usize::from(left[i - 1] != right[j - 1]);
            let mut distance = (distances[index - width - 1] + substitution_cost)
                .min(distances[index - width] + 1)
                .min(distances[index - 1] + 1);
            if i > 1 && j > 1 && left[i - 1] == right[j - 2] && left[i - 2] == right[j - 1] {
                distance = distance.min(distances[index - 2 * width - 2] + 1);
            }
            distances.push(distance);
        }
    }
    distances[distances.len() - 1]
}
