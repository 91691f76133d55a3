//! Formats a limit as text that parses to an equal limit.

use alloc::borrow::ToOwned;
use alloc::format;
use alloc::string::String;
use core::fmt;
use core::time::Duration;

use super::{Limit, LimitKind};

/// The output parses to an equal limit for every built-in kind. A custom limit is written as
/// `custom`, which does not parse.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = format_kind(self.kind());
        if self.is_manual() {
            text += ", manual";
        }
        if let Some(permits) = self.starting_permits() {
            text += &format!(", starting with {permits}");
        }
        if let Some(lockout) = self.lockout() {
            text += &format!(", lockout {}", format_duration(lockout.duration));
            if lockout.max_duration != lockout.duration {
                text += &format!(", doubling to {}", format_duration(lockout.max_duration));
            }
        }
        f.pad(&text)
    }
}

fn format_kind(kind: &LimitKind) -> String {
    match *kind {
        LimitKind::Concurrency { limit } => format!("{limit} at a time"),
        LimitKind::Adaptive { .. } if kind == Limit::adaptive().kind() => "adaptive".to_owned(),
        LimitKind::Adaptive { min, max } => format!("adaptive {min}..{max}"),
        LimitKind::AtMost { limit, span } => format_rate(limit, span),
        LimitKind::Rate {
            permits,
            per,
            burst,
        } => format!("rate {}, burst {burst}", format_rate(permits, per)),
        LimitKind::TokenBucket {
            limit,
            per_period,
            period,
        } => format!(
            "token bucket {}, burst {limit}",
            format_rate(per_period, period)
        ),
        LimitKind::FixedWindow { limit, window } => {
            format!("fixed window {}", format_rate(limit, window))
        }
        LimitKind::SlidingWindow {
            limit,
            window,
            segments,
        } => format!(
            "sliding window {}, {segments} segments",
            format_rate(limit, window)
        ),
        LimitKind::Calendar { limit, ref window } => format!("{limit}/calendar {window}"),
        LimitKind::Custom(_) => "custom".to_owned(),
    }
}

fn format_rate(permits: u64, period: Duration) -> String {
    match split_duration(period) {
        (1, "d") => format!("{permits}/day"),
        (1, unit) => format!("{permits}/{unit}"),
        (count, unit) => format!("{permits}/{count}{unit}"),
    }
}

pub(super) fn format_duration(duration: Duration) -> String {
    match split_duration(duration) {
        (1, "d") => "24h".to_owned(),
        (count, unit) => format!("{count}{unit}"),
    }
}

/// Returns `duration` as a count of the largest time unit that divides it exactly.
fn split_duration(duration: Duration) -> (u128, &'static str) {
    const SECOND: u128 = 1_000_000_000;
    const UNITS: [(u128, &str); 6] = [
        (86_400 * SECOND, "d"),
        (3_600 * SECOND, "h"),
        (60 * SECOND, "min"),
        (SECOND, "s"),
        (1_000_000, "ms"),
        (1_000, "us"),
    ];
    let nanos = duration.as_nanos();
    let is_divisor = |&(length, _): &(u128, _)| nanos >= length && nanos.is_multiple_of(length);
    let (length, unit) = UNITS.into_iter().find(is_divisor).unwrap_or((1, "ns"));
    (nanos / length, unit)
}
