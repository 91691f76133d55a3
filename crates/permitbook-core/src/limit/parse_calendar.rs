//! Parses a calendar window: `calendar` unit [["in"] time-zone].

use super::lexer::{ParseError, PhraseTable, Token, Tokens};
use crate::calendar::{CalendarUnit, CalendarWindow};

const UNITS: PhraseTable<CalendarUnit> = &[
    (&["hour", "hr", "h"], CalendarUnit::Hour),
    (&["day", "d"], CalendarUnit::Day),
    (&["week", "wk", "w"], CalendarUnit::Week),
    (&["month", "mo"], CalendarUnit::Month),
    (&["year", "yr", "y"], CalendarUnit::Year),
];

/// Parses what follows the word `calendar`.
pub(super) fn parse_window(tokens: &mut Tokens<'_>) -> Result<CalendarWindow, ParseError> {
    let Some(unit) = tokens.consume_value(UNITS) else {
        let expected = "`hour`, `day`, `week`, `month` or `year` after `calendar`";
        return Err(tokens.build_expected_error(expected));
    };
    let has_preposition = tokens.consume_phrase(&["in"]);
    let time_zone = if tokens.peek().is_time_zone {
        tokens.consume_token().text
    } else if has_preposition {
        return Err(tokens.build_expected_error("a time zone such as `Asia/Tokyo`"));
    } else {
        "UTC"
    };
    CalendarWindow::new(unit, time_zone).map_err(|error| error.problem().into())
}

/// Returns the length in bytes of the time zone at the start of `text`, if one can follow the
/// `previous` tokens. A zone is one token, although it can contain symbols and digits.
pub(super) fn measure_time_zone(previous: &[Token<'_>], text: &str) -> Option<usize> {
    let ends_with_unit = |tokens: &[Token<'_>]| {
        let mut last_two = Tokens::new(&tokens[tokens.len().saturating_sub(2)..]);
        last_two.consume_phrase(&["calendar"]) && last_two.peek_value(UNITS).is_some()
    };
    let (last, earlier) = previous.split_last()?;
    let has_preposition = last.text.eq_ignore_ascii_case("in") && ends_with_unit(earlier);
    if !has_preposition && !ends_with_unit(previous)
        || !text.starts_with(|c: char| c.is_alphabetic() || matches!(c, '+' | '-'))
    {
        return None;
    }
    let is_part = |c: char| c.is_alphanumeric() || matches!(c, '/' | '_' | '+' | '-' | ':');
    let name = &text[..text.find(|c| !is_part(c)).unwrap_or(text.len())];
    let starts_with = |prefix: &str| {
        name.get(..3)
            .is_some_and(|s| s.eq_ignore_ascii_case(prefix))
    };
    (has_preposition || name.contains('/') || starts_with("UTC") || starts_with("GMT"))
        .then_some(name.len())
}
