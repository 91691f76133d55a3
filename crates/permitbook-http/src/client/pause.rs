//! Reads how long a server asks its client to wait.

use std::time::{Duration, SystemTime};

use http::header::{AGE, AsHeaderName, DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, StatusCode};
use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

static RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
static RATELIMIT_REMAINING: HeaderName = HeaderName::from_static("ratelimit-remaining");
static RATELIMIT_RESET: HeaderName = HeaderName::from_static("ratelimit-reset");
static GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// The pause that a response asks for in standard headers, before any cap.
///
/// In order: `Retry-After` on a 429 or 503; gRPC's `grpc-retry-pushback-ms`; then the IETF
/// `RateLimit` fields of any revision, on any status, where they say that nothing is left.
/// A malformed value is ignored, and so are the `RateLimit` fields of a cached response.
pub fn requested_pause(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let refused = matches!(
        status,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
    );
    (refused.then(|| retry_after(headers)).flatten())
        .or_else(|| grpc_pushback(headers))
        .or_else(|| until_more_quota(headers))
}

/// Reads a number of seconds such as `30` or `1.5`, for a
/// [`pause_by`](crate::ClientLimitBuilder::pause_by) hook. Signs, exponents and words such as
/// `inf` give `None`; a number too large to hold gives the longest duration.
pub fn parse_seconds(text: &str) -> Option<Duration> {
    let (whole, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), "0"));
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit());
    if !is_number(whole) || !is_number(fraction) {
        return None;
    }
    let digits = fraction.bytes().chain(std::iter::repeat(b'0')).take(9);
    let nanos = digits.fold(0, |nanos, digit| nanos * 10 + u32::from(digit - b'0'));
    Some((whole.parse()).map_or(Duration::MAX, |seconds| Duration::new(seconds, nanos)))
}

/// How long it is until `moment` by the server's clock, which is the response's `Date`, or by
/// this machine's if there is none. Zero if the moment has passed.
pub fn time_until(moment: SystemTime, headers: &HeaderMap) -> Duration {
    let sent = text(headers, DATE).and_then(|date| httpdate::parse_http_date(date).ok());
    let now = sent.unwrap_or_else(SystemTime::now);
    moment.duration_since(now).unwrap_or_default()
}

fn text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let values = headers.get_all(RETRY_AFTER).iter().filter_map(|value| {
        let value = value.to_str().ok()?;
        let date = || httpdate::parse_http_date(value.trim()).ok();
        parse_seconds(value).or_else(|| Some(time_until(date()?, headers)))
    });
    values.max()
}

fn grpc_pushback(headers: &HeaderMap) -> Option<Duration> {
    let millis: i32 = text(headers, &GRPC_PUSHBACK)?.parse().ok()?;
    Some(Duration::from_millis(millis.try_into().ok()?))
}

fn until_more_quota(headers: &HeaderMap) -> Option<Duration> {
    // Most responses have quota left, and are passed over without being parsed.
    let may_be_spent = |line: &&[u8]| line.windows(2).any(|pair| pair == b"=0");
    let lines = headers.get_all(&RATELIMIT).iter().map(AsRef::as_ref);
    let pause = (lines.filter(may_be_spent))
        .filter_map(|line| from_list(line).or_else(|| from_dictionary(line)))
        .max()
        .or_else(|| from_separate_fields(headers))?;
    let age = text(headers, AGE).and_then(parse_seconds);
    age.is_none_or(|age| age.is_zero()).then_some(pause)
}

fn seconds_if_spent(left: Option<&BareItem>, time: Option<&BareItem>) -> Option<Duration> {
    let number = |item: Option<&BareItem>| u64::try_from(i64::from(item?.as_integer()?)).ok();
    (number(left)? == 0).then_some(Duration::from_secs(number(time)?))
}

/// `"name";r=0;t=30` since revision 8, and `"name";a=0;w=30` since revision 12.
fn from_list(line: &[u8]) -> Option<Duration> {
    let policies: List = Parser::new(line).parse().ok()?;
    let pauses = policies.iter().filter_map(|entry| {
        let ListEntry::Item(policy) = entry else {
            return None;
        };
        let spent = |left: &str, time: &str| {
            seconds_if_spent(policy.params.get(left), policy.params.get(time))
        };
        spent("r", "t").or_else(|| spent("a", "w"))
    });
    pauses.max()
}

/// `limit=100, remaining=0, reset=30` in revision 7.
fn from_dictionary(line: &[u8]) -> Option<Duration> {
    let members: Dictionary = Parser::new(line).parse().ok()?;
    let member = |name: &str| match members.get(name)? {
        ListEntry::Item(item) => Some(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    seconds_if_spent(member("remaining"), member("reset"))
}

/// `RateLimit-Remaining` and `RateLimit-Reset`, up to revision 6.
fn from_separate_fields(headers: &HeaderMap) -> Option<Duration> {
    /// No window is 30 years long: servers such as GitLab put a Unix time in this field.
    const UNIX_TIMES_FROM: Duration = Duration::from_secs(1_000_000_000);

    text(headers, &RATELIMIT_REMAINING).filter(|left| *left == "0")?;
    let reset = parse_seconds(text(headers, &RATELIMIT_RESET)?)?;
    if reset < UNIX_TIMES_FROM {
        return Some(reset);
    }
    let moment = SystemTime::UNIX_EPOCH.checked_add(reset)?;
    Some(time_until(moment, headers))
}
