//! Parses amounts and durations with exact integer arithmetic.

use alloc::format;
use alloc::string::String;
use core::time::Duration;

use super::lexer::{ParseError, PhraseTable, Tokens};
use crate::time::saturate;

const MULTIPLIERS: PhraseTable<u64> = &[
    (&["k", "thousand"], 1_000),
    (&["m", "million"], 1_000_000),
    (&["g", "billion"], 1_000_000_000),
];

/// The prefixes of byte and bit units, each as a symbol and a name.
pub(super) const SIZE_PREFIXES: [(&str, &str, u64); 12] = [
    ("k", "kilo", 1_000),
    ("m", "mega", 1_000_u64.pow(2)),
    ("g", "giga", 1_000_u64.pow(3)),
    ("t", "tera", 1_000_u64.pow(4)),
    ("p", "peta", 1_000_u64.pow(5)),
    ("e", "exa", 1_000_u64.pow(6)),
    ("ki", "kibi", 1 << 10),
    ("mi", "mebi", 1 << 20),
    ("gi", "gibi", 1 << 30),
    ("ti", "tebi", 1 << 40),
    ("pi", "pebi", 1 << 50),
    ("ei", "exbi", 1 << 60),
];

const SECOND: u64 = 1_000_000_000;

/// Lengths in nanoseconds.
#[rustfmt::skip]
const TIME_UNITS: PhraseTable<u64> = &[
    (&["ns", "nsec", "nanos", "nanosecond", "nanoseconds"], 1),
    // U+00B5 is the micro sign and U+03BC is the Greek letter mu.
    (&["us", "\u{b5}s", "\u{3bc}s", "usec", "microsecond", "microseconds"], 1_000),
    (&["ms", "msec", "millis", "millisecond", "milliseconds"], 1_000_000),
    (&["s", "sec", "secs", "second", "seconds"], SECOND),
    (&["m", "min", "mins", "minute", "minutes"], 60 * SECOND),
    (&["h", "hr", "hrs", "hour", "hours"], 3_600 * SECOND),
    (&["d", "day", "days"], 86_400 * SECOND),
    (&["w", "wk", "wks", "week", "weeks"], 7 * 86_400 * SECOND),
];

const CALENDAR_UNITS: &[&str] = &["mo", "month", "months", "y", "yr", "yrs", "year", "years"];

pub(super) const AMBIGUOUS_B_ERROR: &str = "`B` could mean bytes or billion: \
    write `5 bytes` for a size, or `5 billion` for a count";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AmountUnit {
    Count,
    Bytes,
    /// `B` without a prefix. It is parsed as bytes, but also commonly abbreviates "billion".
    BareB,
}

#[derive(Clone, Copy)]
pub(super) struct Amount {
    pub(super) permits: u64,
    pub(super) unit: AmountUnit,
}

/// Parses an amount such as `100`, `5,000`, `1.5k` or `10 MiB`.
pub(super) fn parse_amount(tokens: &mut Tokens<'_>) -> Result<Amount, ParseError> {
    if !tokens.peek().is_number() {
        return Err(tokens.build_expected_error("a number"));
    }
    let number = Decimal::parse(tokens.consume_token().text)?;
    let literal = number.literal;
    let (unit, scale) = parse_amount_unit(tokens)?;
    if scale == 1 && number.fraction_digits.len() == 3 && number.integer_digits != "0" {
        return Err(format!(
            "the point in {literal:?} could be a decimal or a thousands separator: omit it"
        ));
    }
    let build_overflow_error = || format!("the amount {literal:?} does not fit in 64 bits");
    let (permits, is_exact) = number.multiply(scale).ok_or_else(build_overflow_error)?;
    // A prefixed size such as `1.1MiB` is rounded down to whole bytes.
    let allows_rounding = unit == AmountUnit::Bytes && scale > 1;
    if !is_exact && !allows_rounding {
        let hint = if unit == AmountUnit::BareB {
            AMBIGUOUS_B_ERROR
        } else {
            "for 0.5 permits per second, write `1/2s`"
        };
        return Err(format!(
            "the amount {literal:?} is not a whole number of permits; {hint}"
        ));
    }
    let permits = u64::try_from(permits).map_err(|_| build_overflow_error())?;
    Ok(Amount { permits, unit })
}

/// Consumes a byte unit or a multiplier if one is next. Returns the unit and its scale factor.
fn parse_amount_unit(tokens: &mut Tokens<'_>) -> Result<(AmountUnit, u64), ParseError> {
    let word = tokens.peek().text;
    let lowercase = word.to_ascii_lowercase();
    let byte_scale = find_size_scale(&lowercase, &["b", "byte", "bytes"]);
    // By convention, mixed case with a final `b`, as in `Mb`, means bits.
    let is_bit_symbol = byte_scale.is_some() && word.ends_with('b') && word != lowercase;
    if is_bit_symbol || find_size_scale(&lowercase, &["bit", "bits", "bps"]).is_some() {
        return Err(format!(
            "{word:?} may mean bits, but limits count bytes: write 80 Mbit/s as `10MB/s`"
        ));
    }
    let Some(scale) = byte_scale else {
        let scale = tokens.consume_value(MULTIPLIERS).unwrap_or(1);
        return Ok((AmountUnit::Count, scale));
    };
    tokens.consume_token();
    if lowercase == "b" {
        Ok((AmountUnit::BareB, scale))
    } else {
        Ok((AmountUnit::Bytes, scale))
    }
}

/// If the lowercase `word` is an optional size prefix and one of `suffixes`, returns its scale.
pub(super) fn find_size_scale(word: &str, suffixes: &[&str]) -> Option<u64> {
    let mut prefixes = suffixes.iter().filter_map(|unit| word.strip_suffix(unit));
    prefixes.find_map(|prefix| {
        if prefix.is_empty() {
            return Some(1);
        }
        let mut entries = SIZE_PREFIXES.into_iter();
        entries.find_map(|(symbol, name, scale)| [symbol, name].contains(&prefix).then_some(scale))
    })
}

/// Whether a time unit is next, including those that `parse_period` rejects as ambiguous.
pub(super) fn starts_with_time_unit(tokens: Tokens<'_>) -> bool {
    tokens.peek_value(TIME_UNITS).is_some() || tokens.starts_with(CALENDAR_UNITS)
}

/// Parses a period such as `min`, `60s`, `1.5 hours` or `1h 30m`.
///
/// The result saturates at `u64::MAX` nanoseconds, which `Limit::check` rejects as too long.
pub(super) fn parse_period(tokens: &mut Tokens<'_>) -> Result<Duration, ParseError> {
    if !tokens.peek().is_number() {
        return parse_time_unit(tokens).map(Duration::from_nanos);
    }
    let mut total_nanos = parse_duration_nanos(tokens)?;
    while tokens.peek().is_number() && starts_with_time_unit(tokens.look_ahead()) {
        total_nanos = total_nanos.saturating_add(parse_duration_nanos(tokens)?);
    }
    Ok(Duration::from_nanos(total_nanos))
}

/// Parses a number and a time unit.
fn parse_duration_nanos(tokens: &mut Tokens<'_>) -> Result<u64, ParseError> {
    let number = Decimal::parse(tokens.consume_token().text)?;
    let duration = format!("{}{}", number.literal, tokens.peek().text);
    match number.multiply(parse_time_unit(tokens)?) {
        Some((nanos, true)) => Ok(saturate(nanos)),
        Some((_, false)) => Err(format!(
            "the duration {duration:?} is not a whole number of nanoseconds"
        )),
        None => Err(format!("the duration {duration:?} has too many digits")),
    }
}

/// Returns the length of the unit in nanoseconds.
fn parse_time_unit(tokens: &mut Tokens<'_>) -> Result<u64, ParseError> {
    if tokens.peek().text == "M" {
        return Err("`M` could mean minutes or months: write `min`, or a number of days".into());
    }
    if tokens.starts_with(CALENDAR_UNITS) {
        return Err("months and years vary in length: write `calendar month` or `calendar year`, or a number of days, as in `31d`".into());
    }
    let nanos = tokens.consume_value(TIME_UNITS);
    nanos.ok_or_else(|| tokens.build_expected_error("a time unit (ms, s, min, h, day or week)"))
}

/// A non-negative decimal number.
struct Decimal<'a> {
    literal: &'a str,
    /// Without thousands separators.
    integer_digits: String,
    fraction_digits: &'a str,
}

impl<'a> Decimal<'a> {
    fn parse(literal: &'a str) -> Result<Self, ParseError> {
        let (integer, fraction_digits) = literal.split_once('.').unwrap_or((literal, ""));
        let has_valid_groups = integer.split_once(',').is_none_or(|(first, others)| {
            let is_first_valid = first.len() <= 3 && !first.starts_with('0');
            is_first_valid && others.split(',').all(|group| group.len() == 3)
        });
        if !has_valid_groups || fraction_digits.contains([',', '.', '_']) {
            return Err(format!(
                "the number {literal:?} is ambiguous: commas must separate thousands, \
                 and only one decimal point is allowed"
            ));
        }
        Ok(Self {
            literal,
            integer_digits: integer.replace([',', '_'], ""),
            fraction_digits,
        })
    }

    /// Returns `self * scale` rounded down and whether that is exact, or `None` on overflow.
    fn multiply(&self, scale: u64) -> Option<(u128, bool)> {
        let fraction = self.fraction_digits.trim_end_matches('0');
        let mantissa: u128 = format!("{}{fraction}", self.integer_digits).parse().ok()?;
        let divisor = 10_u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
        let product = mantissa.checked_mul(u128::from(scale))?;
        Some((product / divisor, product.is_multiple_of(divisor)))
    }
}
