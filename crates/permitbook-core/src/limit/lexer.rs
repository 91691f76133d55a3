//! Splits limit text into tokens: numbers, words and symbols.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::parse_calendar::measure_time_zone;

/// Separates the bounds of an adaptive limit.
pub(super) const RANGE: &str = "..";

/// The cause of a parse failure. `Limit::from_str` adds the input text and syntax examples.
pub(super) type ParseError = String;

/// Pairs each value with the phrases that spell it. Spaces separate the tokens of a phrase.
pub(super) type PhraseTable<T> = &'static [(&'static [&'static str], T)];

#[derive(Clone, Copy, Default)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    /// Whether a comma, semicolon or line break precedes the token.
    pub(super) starts_clause: bool,
    /// Whether the token directly follows a digit, as the unit in `10MB` does.
    pub(super) is_suffix: bool,
    pub(super) is_time_zone: bool,
}

impl Token<'_> {
    pub(super) fn is_number(self) -> bool {
        self.text.starts_with(|c: char| c.is_ascii_digit())
    }

    pub(super) fn is_word(self) -> bool {
        self.text.starts_with(char::is_alphabetic)
    }

    /// Whether the token is a symbol that the grammar does not use.
    pub(super) fn is_invalid(self) -> bool {
        !self.is_number() && !self.is_word() && !self.is_time_zone && self.text != "/"
    }
}

/// Discards whitespace and punctuation. A number token includes the separators between its digits.
pub(super) fn tokenize(text: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let mut starts_clause = false;
    let mut follows_digit = false;
    let mut remaining = text;
    while let Some(first) = remaining.chars().next() {
        let zone_length = measure_time_zone(&tokens, remaining);
        let length = zone_length.unwrap_or_else(|| measure_lexeme(first, remaining));
        let (lexeme, after) = remaining.split_at(length);
        match first {
            // Before a number, a hyphen could be a sign and a leading comma a decimal separator,
            // so both become invalid tokens.
            '-' | '_' if zone_length.is_none() && after.starts_with(char::is_alphabetic) => {}
            ',' if !tokens.is_empty() => starts_clause = true,
            ';' | '\n' | '\r' => starts_clause = true,
            ':' | '=' | '(' | ')' => {}
            _ if is_whitespace(first) => {}
            _ => {
                tokens.push(Token {
                    text: lexeme,
                    starts_clause,
                    is_suffix: follows_digit,
                    is_time_zone: zone_length.is_some(),
                });
                starts_clause = false;
            }
        }
        follows_digit = first.is_ascii_digit();
        remaining = after;
    }
    tokens
}

/// Returns the length in bytes of the lexeme at the start of `text`, whose first char is `first`.
fn measure_lexeme(first: char, text: &str) -> usize {
    const DIGIT_SEPARATORS: [char; 3] = [',', '.', '_'];
    if first.is_ascii_digit() {
        let end = text.find(|c: char| !c.is_ascii_digit() && !DIGIT_SEPARATORS.contains(&c));
        let number = &text[..end.unwrap_or(text.len())];
        let number = number.split_once(RANGE).map_or(number, |(min, _)| min);
        number.trim_end_matches(DIGIT_SEPARATORS).len()
    } else if first.is_alphabetic() {
        let end = text.find(|c: char| !c.is_alphabetic());
        end.unwrap_or(text.len())
    } else if text.starts_with(RANGE) {
        RANGE.len()
    } else {
        first.len_utf8()
    }
}

/// Unicode whitespace, the byte-order mark and the zero-width space.
pub(super) fn is_whitespace(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}')
}

/// A cursor over the unconsumed tokens. Copy it to look ahead.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a>(&'a [Token<'a>]);

impl<'a> Tokens<'a> {
    pub(super) fn new(tokens: &'a [Token<'a>]) -> Self {
        Self(tokens)
    }

    pub(super) fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Returns the next token, or one with empty text at the end of the input.
    pub(super) fn peek(self) -> Token<'a> {
        self.0.first().copied().unwrap_or_default()
    }

    /// Consumes and returns the token that `peek` returns.
    pub(super) fn consume_token(&mut self) -> Token<'a> {
        self.0.split_off_first().copied().unwrap_or_default()
    }

    /// Returns a cursor that is one token ahead of this one.
    pub(super) fn look_ahead(mut self) -> Self {
        self.consume_token();
        self
    }

    /// Whether one of `phrases` is next, ignoring ASCII case.
    pub(super) fn starts_with(mut self, phrases: &[&str]) -> bool {
        self.consume_phrase(phrases)
    }

    /// Consumes the first of `phrases` that is next, ignoring ASCII case. Returns whether one was.
    pub(super) fn consume_phrase(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| {
            let mut cursor = *self;
            let mut words = phrase.split(' ');
            let is_match = words.all(|word| cursor.consume_token().text.eq_ignore_ascii_case(word));
            if is_match {
                *self = cursor;
            }
            is_match
        })
    }

    /// Returns the value in `table` of the phrase that is next.
    pub(super) fn peek_value<T: Copy>(mut self, table: PhraseTable<T>) -> Option<T> {
        self.consume_value(table)
    }

    /// Consumes the first phrase of `table` that is next, and returns its value.
    pub(super) fn consume_value<T: Copy>(&mut self, table: PhraseTable<T>) -> Option<T> {
        let mut entries = table.iter();
        entries.find_map(|&(phrases, value)| self.consume_phrase(phrases).then_some(value))
    }

    pub(super) fn build_expected_error(self, expected: &str) -> ParseError {
        match self.peek().text {
            "" => format!("expected {expected}, found the end of the text"),
            found => format!("expected {expected}, found {found:?}"),
        }
    }
}
