//! A [`Limit`] in the script's terms, and the bounds within which the script is exact.

use std::sync::Arc;
use std::time::Duration;

use permitbook::{CalendarUnit, ConfigError, Limit, LimitKind};

use super::{write_bytes, write_duration, write_number};
use crate::key::{KeyHasher, Keyspace};
use crate::time::Time;

/// Lua's doubles hold whole numbers up to 9 × 10¹⁵, and the script adds a few counts together.
const MAX_PERMITS: u64 = 1_000_000_000_000_000;
/// Today's date plus twice this, in microseconds, is still a whole number in a double.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// Each segment in use is stored, and read again by every decision on its key.
const MAX_SEGMENTS: u32 = 1000;
const AT_MAX_SEGMENTS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    TokenBucket = 1,
    FixedWindow,
    Rate,
    SlidingWindow,
    AtMost,
    Concurrency,
    Calendar,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ScriptLimit {
    pub source: Limit,
    kind: Kind,
    /// The most permits that can be available at once.
    pub size: u64,
    /// Permits per period, the number of segments, or the id of a calendar's unit and time zone.
    refill: u64,
    /// In microseconds.
    period: u64,
    /// How long a lease or reservation lasts without a renewal.
    pub hold_life: Duration,
    /// When this limit replaced another, on this process's clock. A key that was counted under the
    /// other is converted as of then. A time in the future means the time of the call.
    pub changed_at: Option<Duration>,
    /// The text that the key has stored, if this is its override.
    pub override_text: Option<Arc<str>>,
    /// The keys in which release 0.1.0 counted the tier that has this limit.
    pub tier_space: Option<Arc<Keyspace>>,
}

impl ScriptLimit {
    pub fn new(limit: &Limit, hold_life: Duration) -> Result<Self, ConfigError> {
        limit.check()?;
        if limit.is_manual() {
            return Err(ConfigError::new(
                "manual",
                "a shared limit refills by the server's clock",
            ));
        }
        if limit.starting_permits().is_some() {
            return Err(ConfigError::new(
                "starting_with",
                "a shared limit's keys always start full",
            ));
        }
        let (kind, size, refill, period) = match *limit.kind() {
            LimitKind::Concurrency { limit } => {
                (Kind::Concurrency, check_count("limit", limit)?, 0, 0)
            }
            LimitKind::TokenBucket {
                limit,
                per_period,
                period,
            } => (
                Kind::TokenBucket,
                check_count("limit", limit)?,
                check_count("per_period", per_period)?,
                to_micros("period", period)?,
            ),
            LimitKind::FixedWindow { limit, window } => (
                Kind::FixedWindow,
                check_count("limit", limit)?,
                limit,
                to_micros("window", window)?,
            ),
            LimitKind::Rate {
                permits,
                per,
                burst,
            } => (
                Kind::Rate,
                check_count("burst", burst)?,
                check_count("permits", permits)?,
                to_micros("per", per)?,
            ),
            LimitKind::SlidingWindow { segments, .. } if segments > MAX_SEGMENTS => {
                let problem = format!("a shared limit has at most {MAX_SEGMENTS} segments");
                return Err(ConfigError::new("segments", problem));
            }
            LimitKind::SlidingWindow {
                limit,
                window,
                segments,
            } => (
                Kind::SlidingWindow,
                check_count("limit", limit)?,
                segments.into(),
                to_micros("window", window)?,
            ),
            LimitKind::AtMost { limit, span } => (
                Kind::AtMost,
                check_count("limit", limit)?,
                AT_MAX_SEGMENTS,
                to_micros("span", span)?,
            ),
            LimitKind::Calendar { limit, ref window } => {
                let digest = KeyHasher::default().digest(window.to_string().as_bytes());
                let id = (u128::from(digest) >> 80) as u64;
                (
                    Kind::Calendar,
                    check_count("limit", limit)?,
                    id,
                    get_typical_length(window.unit()).as_micros() as u64,
                )
            }
            LimitKind::Adaptive { .. } => {
                let problem = format!(
                    "`{limit}` measures the latency of one process and cannot be shared; \
                     use a `Limiter` or `Keyed` in each process"
                );
                return Err(ConfigError::new("limit", problem));
            }
            _ => {
                return Err(ConfigError::new(
                    "custom",
                    "a custom algorithm cannot run inside Redis",
                ));
            }
        };
        if let Some(lockout) = limit.lockout() {
            to_micros("lockout", lockout.duration)?;
            // The level is kept for as long again.
            to_micros("max_duration", lockout.max_duration * 2)?;
        }
        let periods_to_fill = match kind {
            Kind::TokenBucket | Kind::Rate => size.div_ceil(refill),
            _ => 1,
        };
        if u128::from(periods_to_fill) * u128::from(period) > MAX_DURATION.as_micros() {
            return Err(ConfigError::new(
                "limit",
                "a shared limit must refill within 100 years",
            ));
        }
        Ok(Self {
            source: limit.clone(),
            kind,
            size,
            refill,
            period,
            hold_life,
            changed_at: None,
            override_text: None,
            tier_space: None,
        })
    }

    pub fn counts_leases(&self) -> bool {
        self.kind == Kind::Concurrency
    }

    /// Appends the limit as decide.lua reads it.
    pub(super) fn encode(&self, buffer: &mut Vec<u8>, time: &Time, now: Duration) {
        buffer.push(self.kind as u8);
        for number in [self.size, self.refill, self.period] {
            write_number(buffer, number);
        }
        write_duration(buffer, self.hold_life);
        let mut options = Vec::new();
        let lockout = self.source.lockout();
        if self.changed_at.is_some()
            || self.override_text.is_some()
            || lockout.is_some()
            || self.kind == Kind::Calendar
        {
            let to_age = |changed_at| now.saturating_sub(changed_at).as_micros() as f64;
            options.extend(self.changed_at.map_or(-1.0, to_age).to_le_bytes());
            write_duration(
                &mut options,
                lockout.map_or(Duration::ZERO, |lockout| lockout.duration),
            );
            write_duration(
                &mut options,
                lockout.map_or(Duration::ZERO, |lockout| lockout.max_duration),
            );
            write_bytes(
                &mut options,
                self.override_text.as_deref().unwrap_or_default().as_bytes(),
            );
        }
        // The server's clock selects the previous, current or next window.
        if let LimitKind::Calendar { window, .. } = self.source.kind() {
            let current = window.bounds_at(time.get_unix_time());
            let previous = window.bounds_at(current.start.saturating_sub(Duration::from_nanos(1)));
            for boundary in [
                previous.start,
                current.start,
                current.end,
                window.bounds_at(current.end).end,
            ] {
                write_duration(&mut options, boundary);
            }
        }
        write_bytes(buffer, &options);
    }
}

/// The longest that a window of `unit` is without daylight saving. It only sets how long a meter is
/// kept, and retry times behind more than a window's worth of waiters.
fn get_typical_length(unit: CalendarUnit) -> Duration {
    Duration::from_hours(match unit {
        CalendarUnit::Hour => 1,
        CalendarUnit::Day => 24,
        CalendarUnit::Week => 7 * 24,
        CalendarUnit::Month => 31 * 24,
        _ => 366 * 24,
    })
}

fn check_count(field: &'static str, permits: u64) -> Result<u64, ConfigError> {
    if permits > MAX_PERMITS {
        let problem = format!("Redis counts exactly only up to {MAX_PERMITS}");
        return Err(ConfigError::new(field, problem));
    }
    Ok(permits)
}

fn to_micros(field: &'static str, time: Duration) -> Result<u64, ConfigError> {
    if !time.subsec_nanos().is_multiple_of(1000) {
        let problem = format!("Redis tells the time in whole microseconds, and {time:?} is not");
        return Err(ConfigError::new(field, problem));
    }
    if time > MAX_DURATION {
        return Err(ConfigError::new(
            field,
            "a shared limit's period is at most 100 years",
        ));
    }
    Ok(time.as_micros() as u64)
}
