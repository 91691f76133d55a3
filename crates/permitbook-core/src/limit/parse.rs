//! The parser for limit text.
//!
//! ```text
//! limit           = [kind] rate-expression {option} | "adaptive" [amount ".." amount]
//! rate-expression = amount [nouns] (per period | abbreviation | concurrency-suffix [nouns])
//! period          = duration | "calendar" unit [["in"] time-zone]
//! option          = "burst" amount | amount "segments" | "manual" | "starting with" amount
//!                 | "lockout" duration | "doubling to" duration
//! ```

use alloc::format;
use core::str::FromStr;
use core::time::Duration;

use super::Limit;
use super::lexer::{self, ParseError, PhraseTable, Token, Tokens};
use super::units::{self, AMBIGUOUS_B_ERROR, Amount, AmountUnit};
use super::{nouns, parse_adaptive, parse_calendar};
use crate::calendar::CalendarWindow;
use crate::error::{ConfigError, ConfigErrorKind};
use crate::time::saturate;

/// In bytes. Several times the length of the longest `Display` output.
const MAX_TEXT_LENGTH: usize = 1_000;

/// The default burst is the permits that accrue in this time, which compensates for late wake-ups.
const DEFAULT_BURST_DURATION: Duration = Duration::from_millis(100);

/// A byte amount is a bandwidth (`rate`) up to this period, and a quota (`at_most`) above it.
const MAX_BANDWIDTH_PERIOD: Duration = Duration::from_secs(60);

/// `B` without a prefix is unambiguous only up to this period, as in `500B/s`.
const MAX_BARE_B_PERIOD: Duration = Duration::from_secs(1);

const SYNTAX_EXAMPLES: &str = "`100/min`, `10MB/s`, `5/s, burst 20` or `8 at a time`";

const CONCURRENCY_PERIOD_ERROR: &str = "a concurrency limit has no period";

const BYTE_COUNT_ERROR: &str = "the amount has both a byte unit and a counted noun: \
    write `10MB of uploads/s` for a size, or `10M uploads/s` for a count";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Concurrency,
    TokenBucket,
    FixedWindow,
    SlidingWindow,
    Rate,
    AtMost,
}

const KINDS: PhraseTable<Kind> = &[
    (&["concurrency"], Kind::Concurrency),
    (&["token bucket", "bucket"], Kind::TokenBucket),
    (&["fixed window", "fixed"], Kind::FixedWindow),
    (&["sliding window", "sliding"], Kind::SlidingWindow),
    (&["rate"], Kind::Rate),
    (&["at most"], Kind::AtMost),
];

const PERIOD_PREFIXES: &[&str] = &["/", "per", "every", "each", "in any", "in", "an", "a"];

const CONCURRENCY_SUFFIXES: &[&str] = &[
    "at a time",
    "at once",
    "concurrent",
    "concurrently",
    "in flight",
    "in parallel",
    "parallel",
    "simultaneous",
];

const RATE_ABBREVIATIONS: PhraseTable<Duration> = &[
    (&["rps", "qps", "tps"], Duration::from_secs(1)),
    (&["rpm", "qpm", "tpm"], Duration::from_secs(60)),
    (&["rph", "qph", "tph"], Duration::from_secs(3_600)),
    (&["rpd", "qpd", "tpd"], Duration::from_secs(86_400)),
];

/// Nouns in which `in` does not introduce a period.
const COMPOUND_NOUNS: &[&str] = &["sign in", "log in", "check in"];

/// The words that may start a noun phrase after a byte amount, as in `10GB of uploads per day`.
const BYTE_NOUN_PREFIXES: &[&str] = &["of", "data", "traffic", "egress", "ingress"];

const SEGMENT_KEYWORDS: &[&str] = &["segments", "segment"];

const LOCKOUT_KEYWORDS: &[&str] = &["lockout", "lock out"];

const DOUBLING_KEYWORDS: &[&str] = &["doubling to", "doubling up to"];

/// Parses text such as `100/min`, `10k API calls per day`, `1.5MB/s` or `8 at a time`.
///
/// | Text | Limit |
/// |---|---|
/// | `100/min`, `500MB/day` | [`at_most`](Limit::at_most) |
/// | `10MB/s`, `100r/m`, `rate 5/s` | [`rate`](Limit::rate); the burst is what accrues in 100 ms |
/// | `5/s, burst 20` | `rate`, with that burst |
/// | `8 at a time` | [`concurrency`](Limit::concurrency) |
/// | `adaptive`, `adaptive 4..256` | [`adaptive`](Limit::adaptive), [`adaptive_between`](Limit::adaptive_between) |
/// | `token bucket 10/s, burst 100` | [`token_bucket`](Limit::token_bucket) |
/// | `fixed window 100/min` | [`fixed_window`](Limit::fixed_window) |
/// | `sliding window 100/min, 6 segments` | [`sliding_window`](Limit::sliding_window) |
/// | `10k/calendar month in Asia/Tokyo` | [`calendar`](Limit::calendar); the default zone is UTC |
///
/// A byte amount is a `rate` if its period is one minute or less, and `at_most` otherwise. The
/// options `, manual`, `, starting with 0` and `, lockout 15min, doubling to 24h` may follow.
/// Ambiguous text is an error that quotes the input and names the cause.
///
/// ```
/// use std::time::Duration;
/// use permitbook_core::Limit;
///
/// let limit: Limit = "5,000 per Hour".parse()?;
/// assert_eq!(limit, Limit::at_most(5000, Duration::from_secs(3600)));
/// assert_eq!(limit.to_string(), "5000/h");
/// # Ok::<(), permitbook_core::ConfigError>(())
/// ```
impl FromStr for Limit {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim_matches(lexer::is_whitespace);
        if text.len() > MAX_TEXT_LENGTH {
            let cause = format!("the text is longer than {MAX_TEXT_LENGTH} bytes");
            return Err(build_config_error(
                ConfigErrorKind::Syntax,
                "limit",
                &format!("{text:.40}…"),
                &cause,
            ));
        }
        let tokens = lexer::tokenize(text);
        let limit = parse_limit(Tokens::new(&tokens)).map_err(|error| {
            build_config_error(
                ConfigErrorKind::Syntax,
                "limit",
                text,
                &refine_error(&tokens, error),
            )
        })?;
        limit.check().map_err(|error| {
            build_config_error(error.kind(), error.field(), text, error.problem())
        })?;
        Ok(limit)
    }
}

fn build_config_error(
    kind: ConfigErrorKind,
    field: &'static str,
    text: &str,
    cause: &str,
) -> ConfigError {
    let message = format!("in {text:?}: {cause}. Examples of valid limits: {SYNTAX_EXAMPLES}");
    ConfigError::new(field, message).with_kind(kind)
}

/// Replaces `error`, which describes the first unexpected token, if the text as a whole shows a
/// more specific cause.
fn refine_error(tokens: &[Token<'_>], error: ParseError) -> ParseError {
    if Tokens::new(tokens).starts_with(&["adaptive"]) {
        return error;
    }
    let limit_count = count_limits(Tokens::new(tokens));
    if limit_count > 1 {
        let count = if limit_count == 2 { "two" } else { "several" };
        return format!(
            "these are {count} limits, but a `Limit` is only one: \
             parse each separately and combine their limiters in a `Chain`"
        );
    }
    match tokens.iter().find(|token| token.is_invalid()) {
        Some(token) => format!("unexpected character {:?}", token.text),
        None => error,
    }
}

/// Counts the rate expressions in `tokens`, whatever separates them and whether or not their
/// numbers and units are valid.
fn count_limits(mut tokens: Tokens<'_>) -> usize {
    let mut limit_count = 0;
    // Whether a number has been read that no period or concurrency keyword has completed yet.
    let mut has_amount = false;
    while !tokens.is_empty() {
        let is_complete = if tokens.consume_phrase(&["concurrency"]) {
            tokens.consume_token().is_number()
        } else if has_amount && consume_qualifier(&mut tokens) {
            true
        } else {
            has_amount |= tokens.consume_token().is_number();
            false
        };
        if is_complete {
            limit_count += 1;
            has_amount = false;
        }
    }
    limit_count
}

/// Consumes a concurrency suffix, a rate abbreviation or the first component of a period.
fn consume_qualifier(tokens: &mut Tokens<'_>) -> bool {
    if tokens.consume_phrase(CONCURRENCY_SUFFIXES)
        || tokens.consume_value(RATE_ABBREVIATIONS).is_some()
    {
        return true;
    }
    let mut cursor = *tokens;
    if !cursor.consume_phrase(PERIOD_PREFIXES) {
        return false;
    }
    if cursor.peek().is_number() || cursor.starts_with(&["calendar"]) {
        cursor.consume_token();
    }
    let has_unit = units::starts_with_time_unit(cursor);
    if has_unit {
        *tokens = cursor.look_ahead();
    }
    has_unit
}

/// Whether the next token starts the part of a rate expression that follows the nouns.
fn starts_with_qualifier(tokens: Tokens<'_>) -> bool {
    tokens.starts_with(PERIOD_PREFIXES)
        || tokens.starts_with(CONCURRENCY_SUFFIXES)
        || tokens.peek_value(RATE_ABBREVIATIONS).is_some()
}

fn parse_limit(mut tokens: Tokens<'_>) -> Result<Limit, ParseError> {
    if tokens.consume_phrase(&["adaptive"]) {
        return parse_adaptive::parse_adaptive(tokens);
    }
    let explicit_kind = tokens.consume_value(KINDS);
    let expression = RateExpression::parse(&mut tokens, explicit_kind)?;
    if expression.has_unexpected_zone(tokens) {
        return Err(
            "only a calendar window has a time zone, as in `100/calendar day in UTC`".into(),
        );
    }
    let mut options = Options::parse(&mut tokens, expression.amount.unit)?;

    let mut limit = expression.build_limit(explicit_kind, &mut options)?;
    if options.burst.is_some() {
        return Err("`burst` applies only to a rate or a token bucket".into());
    }
    if options.segments.is_some() {
        return Err("`segments` applies only to a sliding window".into());
    }
    if options.is_manual {
        limit = limit.manual();
    }
    if let Some(permits) = options.starting_permits {
        limit = limit.starting_with(permits);
    }
    match (options.lockout, options.max_lockout) {
        (Some(duration), max) => Ok(limit.with_doubling_lockout(duration, max.unwrap_or(duration))),
        (None, Some(_)) => Err("`doubling to` requires `lockout`, as in `, lockout 15min`".into()),
        (None, None) => Ok(limit),
    }
}

/// Consumes the words that name what is counted, and returns whether there were any.
fn consume_noun_phrase(tokens: &mut Tokens<'_>) -> Result<bool, ParseError> {
    let mut has_noun = false;
    loop {
        let token = tokens.peek();
        // An unknown word in a new clause is more likely a misspelled option than a noun.
        let is_in_phrase = !token.starts_clause || nouns::is_known_noun(token);
        let is_keyword = starts_with_qualifier(*tokens)
            || units::starts_with_time_unit(*tokens)
            || tokens.starts_with(&["burst", "manual", "starting with"])
            || tokens.starts_with(LOCKOUT_KEYWORDS);
        if !token.is_word() || !is_in_phrase || is_keyword {
            return Ok(has_noun);
        }
        if !tokens.consume_phrase(COMPOUND_NOUNS) {
            nouns::validate_noun(tokens.consume_token())?;
        }
        has_noun = true;
    }
}

/// An amount and its period, such as `100 requests per minute`.
struct RateExpression {
    amount: Amount,
    /// `None` for a concurrency limit or a calendar window.
    period: Option<Duration>,
    window: Option<CalendarWindow>,
    /// Whether the expression uses nginx's `r/s` or `r/m` notation.
    is_nginx: bool,
}

impl RateExpression {
    fn parse(tokens: &mut Tokens<'_>, explicit_kind: Option<Kind>) -> Result<Self, ParseError> {
        let amount = units::parse_amount(tokens)?;
        let is_nginx = tokens.consume_phrase(&["r"]);
        let has_byte_noun =
            amount.unit == AmountUnit::Bytes && tokens.starts_with(BYTE_NOUN_PREFIXES);
        let mut is_count = (consume_noun_phrase(tokens)? && !has_byte_noun) || is_nginx;

        let mut window = None;
        let period = if tokens.consume_phrase(CONCURRENCY_SUFFIXES) {
            is_count |= consume_noun_phrase(tokens)?;
            if tokens.starts_with(PERIOD_PREFIXES) && !tokens.look_ahead().peek().is_number() {
                return Err(CONCURRENCY_PERIOD_ERROR.into());
            }
            None
        } else if is_nginx && tokens.consume_phrase(&["/ m"]) {
            // nginx has no month unit, so an uppercase `M` also means minutes here.
            Some(Duration::from_secs(60))
        } else if let Some(period) = tokens.consume_value(RATE_ABBREVIATIONS) {
            is_count = true;
            Some(period)
        } else if tokens.consume_phrase(PERIOD_PREFIXES) {
            if tokens.consume_phrase(&["calendar"]) {
                window = Some(parse_calendar::parse_window(tokens)?);
                None
            } else {
                Some(units::parse_period(tokens)?)
            }
        } else if explicit_kind == Some(Kind::Concurrency) {
            None
        } else {
            return Err(tokens.build_expected_error("a period such as `/min`"));
        };

        let allows_bare_b = !is_count && period.is_some_and(|period| period <= MAX_BARE_B_PERIOD);
        match amount.unit {
            AmountUnit::BareB if !allows_bare_b => Err(AMBIGUOUS_B_ERROR.into()),
            AmountUnit::Bytes if is_count => Err(BYTE_COUNT_ERROR.into()),
            _ => Ok(Self {
                amount,
                period,
                window,
                is_nginx,
            }),
        }
    }

    /// Whether a period of fixed length is followed by what looks like a time zone.
    fn has_unexpected_zone(&self, mut tokens: Tokens<'_>) -> bool {
        tokens.consume_phrase(&["in"]);
        let is_iana_name = tokens.peek().is_word()
            && tokens.look_ahead().starts_with(&["/"])
            && tokens.look_ahead().look_ahead().peek().is_word();
        self.period.is_some() && (is_iana_name || tokens.starts_with(&["UTC", "GMT"]))
    }

    /// Whether the notation selects `Limit::rate` when the text names no kind.
    fn implies_gcra(&self, period: Duration) -> bool {
        let is_bandwidth = self.amount.unit != AmountUnit::Count && period <= MAX_BANDWIDTH_PERIOD;
        is_bandwidth || self.is_nginx
    }

    /// Removes from `options` those that the limit's kind uses.
    fn build_limit(
        &self,
        explicit_kind: Option<Kind>,
        options: &mut Options,
    ) -> Result<Limit, ParseError> {
        let permits = self.amount.permits;
        if let Some(window) = self.window.clone() {
            return match explicit_kind {
                None | Some(Kind::FixedWindow | Kind::AtMost) => {
                    Ok(Limit::calendar(permits, window))
                }
                Some(_) => Err("this kind of limit cannot have a calendar window".into()),
            };
        }
        let Some(period) = self.period else {
            return match explicit_kind {
                None | Some(Kind::Concurrency | Kind::AtMost) => Ok(Limit::concurrency(permits)),
                Some(_) => Err("this kind of limit requires a period such as `/min`".into()),
            };
        };
        let implied_kind = if self.implies_gcra(period) || options.burst.is_some() {
            Kind::Rate
        } else {
            Kind::AtMost
        };
        Ok(match explicit_kind.unwrap_or(implied_kind) {
            Kind::Concurrency => return Err(CONCURRENCY_PERIOD_ERROR.into()),
            Kind::AtMost => Limit::at_most(permits, period),
            Kind::FixedWindow => Limit::fixed_window(permits, period),
            Kind::TokenBucket => {
                Limit::token_bucket(options.burst.take().unwrap_or(permits), permits, period)
            }
            Kind::Rate => {
                let burst = options.burst.take();
                let burst = burst.unwrap_or_else(|| compute_default_burst(permits, period));
                Limit::rate(permits, period, burst)
            }
            Kind::SlidingWindow => {
                let Some(count) = options.segments.take() else {
                    return Err("a sliding window requires `segments`, as in `, 6 segments`".into());
                };
                let segments = u32::try_from(count)
                    .map_err(|_| format!("`segments` ({count}) does not fit in 32 bits"))?;
                Limit::sliding_window(permits, period, segments)
            }
        })
    }
}

fn compute_default_burst(permits: u64, period: Duration) -> u64 {
    let scaled_permits = u128::from(permits) * DEFAULT_BURST_DURATION.as_nanos();
    saturate(scaled_permits / period.as_nanos().max(1)).max(1)
}

#[derive(Default)]
struct Options {
    burst: Option<u64>,
    segments: Option<u64>,
    starting_permits: Option<u64>,
    is_manual: bool,
    lockout: Option<Duration>,
    max_lockout: Option<Duration>,
}

impl Options {
    /// Consumes all remaining tokens. `limit_unit` is the unit of the limit's own amount.
    fn parse(tokens: &mut Tokens<'_>, limit_unit: AmountUnit) -> Result<Self, ParseError> {
        let mut options = Self::default();
        while !tokens.is_empty() {
            if tokens.consume_phrase(&["manual"]) {
                options.is_manual = true;
                continue;
            }
            if options.parse_lockout(tokens)? {
                continue;
            }
            let is_keyword_last =
                tokens.peek().is_number() && tokens.look_ahead().starts_with(SEGMENT_KEYWORDS);
            let (name, option) = if tokens.consume_phrase(&["burst of", "burst"]) {
                ("burst", &mut options.burst)
            } else if tokens.consume_phrase(&["starting with"]) {
                ("starting with", &mut options.starting_permits)
            } else if is_keyword_last || tokens.consume_phrase(SEGMENT_KEYWORDS) {
                ("segments", &mut options.segments)
            } else {
                let expected =
                    "`burst`, `segments`, `manual`, `starting with`, `lockout` or `doubling to`";
                return Err(tokens.build_expected_error(expected));
            };
            let amount = units::parse_amount(tokens)?;
            if amount.unit == AmountUnit::BareB && limit_unit == AmountUnit::Count {
                return Err(AMBIGUOUS_B_ERROR.into());
            }
            if option.replace(amount.permits).is_some() {
                return Err(format!("`{name}` is specified twice"));
            }
            if is_keyword_last {
                tokens.consume_token();
            }
        }
        Ok(options)
    }

    /// Consumes a `lockout` or `doubling to` option, and returns whether one was next.
    fn parse_lockout(&mut self, tokens: &mut Tokens<'_>) -> Result<bool, ParseError> {
        let (name, option) = if tokens.consume_phrase(LOCKOUT_KEYWORDS) {
            tokens.consume_phrase(&["for", "of"]);
            ("lockout", &mut self.lockout)
        } else if tokens.consume_phrase(DOUBLING_KEYWORDS) {
            ("doubling to", &mut self.max_lockout)
        } else {
            return Ok(false);
        };
        if !tokens.peek().is_number() {
            let expected = format!("a duration such as `15min` after `{name}`");
            return Err(tokens.build_expected_error(&expected));
        }
        if option.replace(units::parse_period(tokens)?).is_some() {
            return Err(format!("`{name}` is specified twice"));
        }
        Ok(true)
    }
}
