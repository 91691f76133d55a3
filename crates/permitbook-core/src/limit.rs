//! The description of a limit, and its validation. It holds no state.

mod display;
mod lexer;
mod nouns;
mod parse;
mod parse_adaptive;
mod parse_calendar;
#[cfg(feature = "serde")]
mod serde;
mod units;

use alloc::format;
use core::time::Duration;

use crate::algorithm::{Algorithm, CustomAlgorithm};
use crate::calendar::{CalendarUnit, CalendarWindow};
use crate::error::ConfigError;
use crate::time::{MAX_PERIOD, to_nanos};

/// What a limiter counts, and how much of it is allowed.
///
/// | To say | Use |
/// |---|---|
/// | never more than this in any span: someone else's quota | [`at_most`](Self::at_most) |
/// | this many at a time | [`concurrency`](Self::concurrency) |
/// | as many at a time as the service can take | [`adaptive`](Self::adaptive) |
/// | an even pace, with a burst | [`rate`](Self::rate) |
/// | a balance topped up in steps | [`token_bucket`](Self::token_bucket) |
/// | a count that resets | [`fixed_window`](Self::fixed_window) |
/// | a quota for each day or month of the calendar | [`calendar`](Self::calendar) |
/// | a count that expires in parts | [`sliding_window`](Self::sliding_window) |
///
/// Buckets, windows and `rate` can each admit more than their nominal figure in some span: a full
/// allowance at the end of one window and another at the start of the next. Only `at_most` cannot.
///
/// Periods other than calendar windows start when the limiter is built. A limit is checked when it
/// is parsed or built into a limiter: no number may be zero, and no period longer than 146 years.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Limit {
    kind: LimitKind,
    manual: bool,
    starting_permits: Option<u64>,
    lockout: Option<Lockout>,
}

/// The lock-out of a [`Limit`]. See [`Limit::with_doubling_lockout`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lockout {
    /// The length of the first lock-out.
    pub duration: Duration,
    /// The length of the longest one. It equals `duration` if they do not grow.
    pub max_duration: Duration,
}

/// The settings of a [`Limit`], as they were given to its constructor.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LimitKind {
    /// See [`Limit::concurrency`].
    Concurrency {
        /// Permits out at a time.
        limit: u64,
    },
    /// See [`Limit::adaptive_between`].
    Adaptive {
        /// The lowest value of the limit.
        min: u64,
        /// The highest value of the limit.
        max: u64,
    },
    /// See [`Limit::token_bucket`].
    TokenBucket {
        /// The most that the bucket holds.
        limit: u64,
        /// Permits added by each period.
        per_period: u64,
        /// The time between refills.
        period: Duration,
    },
    /// See [`Limit::fixed_window`].
    FixedWindow {
        /// Permits in each window.
        limit: u64,
        /// The length of a window.
        window: Duration,
    },
    /// See [`Limit::sliding_window`].
    SlidingWindow {
        /// Permits in the window.
        limit: u64,
        /// The length of the window.
        window: Duration,
        /// How many parts it slides by.
        segments: u32,
    },
    /// See [`Limit::rate`].
    Rate {
        /// Permits that accrue in each `per`.
        permits: u64,
        /// The time in which they do.
        per: Duration,
        /// The most that can be saved up.
        burst: u64,
    },
    /// See [`Limit::at_most`].
    AtMost {
        /// Permits in any span.
        limit: u64,
        /// The length of a span.
        span: Duration,
    },
    /// See [`Limit::calendar`].
    Calendar {
        /// Permits in each window.
        limit: u64,
        /// The unit and time zone of the windows.
        window: CalendarWindow,
    },
    /// See [`Limit::custom`].
    Custom(CustomAlgorithm),
}

impl Limit {
    /// At most `limit` permits are out at a time. They return when their lease is dropped.
    pub const fn concurrency(limit: u64) -> Self {
        Self::from_kind(LimitKind::Concurrency { limit })
    }

    /// A concurrency limit that finds its own value, from 1 to 10,000, starting at 20.
    ///
    /// It measures how long leases are held, so hold each for exactly as long as its work runs. A
    /// request for more than the current value is granted when no permit is in use.
    pub const fn adaptive() -> Self {
        Self::adaptive_between(1, 10_000)
    }

    /// An [`adaptive`](Self::adaptive) limit that stays from `min` to `max`, both inclusive.
    pub const fn adaptive_between(min: u64, max: u64) -> Self {
        Self::from_kind(LimitKind::Adaptive { min, max })
    }

    /// A bucket of `limit` permits, to which each whole `period` adds `per_period`.
    pub const fn token_bucket(limit: u64, per_period: u64, period: Duration) -> Self {
        Self::from_kind(LimitKind::TokenBucket {
            limit,
            per_period,
            period,
        })
    }

    /// `limit` permits in each `window`. The count resets when a window ends.
    pub const fn fixed_window(limit: u64, window: Duration) -> Self {
        Self::from_kind(LimitKind::FixedWindow { limit, window })
    }

    /// `limit` permits in a `window` that slides by one of its `segments` at a time.
    ///
    /// A grant counts in the newest segment and leaves with it.
    pub const fn sliding_window(limit: u64, window: Duration, segments: u32) -> Self {
        Self::from_kind(LimitKind::SlidingWindow {
            limit,
            window,
            segments,
        })
    }

    /// `permits` accrue evenly over each `per`, without drift, and up to `burst` can be saved.
    ///
    /// With a burst of 1, each waiter's delay in waking adds to the spacing. A larger burst
    /// absorbs it.
    pub const fn rate(permits: u64, per: Duration, burst: u64) -> Self {
        Self::from_kind(LimitKind::Rate {
            permits,
            per,
            burst,
        })
    }

    /// Never more than `limit` permits in **any** `span`.
    ///
    /// With a limit of up to 100, each grant counts for exactly `span`. With a larger one, it can
    /// count for up to 1% longer. From 16,000, a `Limiter` on the system clock can also date up to
    /// 0.1% of the limit as many as 8 kernel ticks late.
    pub const fn at_most(limit: u64, span: Duration) -> Self {
        Self::from_kind(LimitKind::AtMost { limit, span })
    }

    /// [`at_most`](Self::at_most) `limit` permits in any second, as the text `100/s` means.
    pub const fn per_second(limit: u64) -> Self {
        Self::at_most(limit, Duration::from_secs(1))
    }

    /// [`at_most`](Self::at_most) `limit` permits in any minute, as the text `100/min` means.
    pub const fn per_minute(limit: u64) -> Self {
        Self::at_most(limit, Duration::from_mins(1))
    }

    /// [`at_most`](Self::at_most) `limit` permits in any hour, as the text `100/h` means.
    pub const fn per_hour(limit: u64) -> Self {
        Self::at_most(limit, Duration::from_hours(1))
    }

    /// [`at_most`](Self::at_most) `limit` permits in any day, as the text `100/day` means.
    pub const fn per_day(limit: u64) -> Self {
        Self::at_most(limit, Duration::from_hours(24))
    }

    /// `limit` permits in each hour, day, week, month or year of the calendar. All usage, including
    /// any overrun, is cleared when a window ends.
    ///
    /// It needs the `calendar` feature. `window` is a [`CalendarWindow`], or a [`CalendarUnit`] for
    /// UTC.
    pub fn calendar(limit: u64, window: impl Into<CalendarWindow>) -> Self {
        let window = window.into();
        Self::from_kind(LimitKind::Calendar { limit, window })
    }

    /// A [`calendar`](Self::calendar) limit in `time_zone`, such as `"Asia/Tokyo"`.
    ///
    /// # Errors
    /// As for [`CalendarWindow::new`].
    pub fn calendar_in(
        limit: u64,
        unit: CalendarUnit,
        time_zone: &str,
    ) -> Result<Self, ConfigError> {
        Ok(Self::calendar(limit, CalendarWindow::new(unit, time_zone)?))
    }

    /// Your own way of counting, with the queue, keys, chains and reservations of any other limit.
    pub fn custom(algorithm: impl Algorithm) -> Self {
        Self::from_kind(LimitKind::Custom(CustomAlgorithm::new(algorithm)))
    }

    pub(crate) const fn from_kind(kind: LimitKind) -> Self {
        Self {
            kind,
            manual: false,
            starting_permits: None,
            lockout: None,
        }
    }

    /// Time does nothing: only a call to `replenish` refills, one
    /// period, window or segment at a time. For token buckets and the two kinds of window.
    #[must_use]
    pub fn manual(mut self) -> Self {
        self.manual = true;
        self
    }

    /// Starts with only `permits` available, as if the rest had just been taken.
    ///
    /// Keys count from when their limiter was built, also those that are first seen later. It is
    /// invalid for concurrency, where nothing would return the permits.
    #[must_use]
    pub fn starting_with(mut self, permits: u64) -> Self {
        self.starting_permits = Some(permits);
        self
    }

    /// Grants nothing for `duration` after a charge that leaves no permit. For timed limits.
    #[must_use]
    pub fn with_lockout(self, duration: Duration) -> Self {
        self.with_doubling_lockout(duration, duration)
    }

    /// Like [`with_lockout`](Self::with_lockout), and each further lock-out lasts twice as long, up
    /// to `max_duration`.
    ///
    /// The length returns to `duration` after a `reset`, or once `max_duration` has passed since
    /// the last lock-out ended. Holds start no lock-out. During one, refills continue, and charges
    /// count without extending it.
    #[must_use]
    pub fn with_doubling_lockout(mut self, duration: Duration, max_duration: Duration) -> Self {
        self.lockout = Some(Lockout {
            duration,
            max_duration,
        });
        self
    }

    /// The lock-out, if the limit has one.
    pub fn lockout(&self) -> Option<Lockout> {
        self.lockout
    }

    /// The kind of limit and its settings.
    pub fn kind(&self) -> &LimitKind {
        &self.kind
    }

    /// Whether [`manual`](Self::manual) was called.
    pub fn is_manual(&self) -> bool {
        self.manual
    }

    /// What was given to [`starting_with`](Self::starting_with).
    pub fn starting_permits(&self) -> Option<u64> {
        self.starting_permits
    }

    /// The most permits that are ever available, which is the largest request that can be granted.
    pub fn capacity(&self) -> u64 {
        match self.kind {
            LimitKind::Concurrency { limit }
            | LimitKind::TokenBucket { limit, .. }
            | LimitKind::FixedWindow { limit, .. }
            | LimitKind::SlidingWindow { limit, .. }
            | LimitKind::AtMost { limit, .. }
            | LimitKind::Calendar { limit, .. }
            | LimitKind::Adaptive { max: limit, .. }
            | LimitKind::Rate { burst: limit, .. } => limit,
            LimitKind::Custom(ref custom) => custom.0.capacity(),
        }
    }

    /// Whether permits return when their lease is dropped, as under a concurrency limit.
    pub fn counts_leases(&self) -> bool {
        match &self.kind {
            LimitKind::Custom(custom) => custom.0.counts_leases(),
            kind => matches!(kind, LimitKind::Concurrency { .. }) || self.is_adaptive(),
        }
    }

    /// Whether it is an [`adaptive`](Self::adaptive) limit.
    pub fn is_adaptive(&self) -> bool {
        matches!(self.kind, LimitKind::Adaptive { .. })
    }

    /// Checks the settings without building a limiter.
    ///
    /// # Errors
    /// Names the first invalid field.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.check_kind()?;
        self.check_lockout()?;
        let capacity = self.capacity();
        let problem = match self.starting_permits {
            Some(_) if self.is_adaptive() => "an adaptive limit chooses its own start".into(),
            Some(permits) if permits > capacity => {
                format!("must not be more than the limit ({permits} > {capacity})")
            }
            Some(permits) if permits < capacity && self.counts_leases() => {
                "a concurrency limit always starts full".into()
            }
            _ => return Ok(()),
        };
        Err(ConfigError::new("starting_with", problem))
    }

    fn check_lockout(&self) -> Result<(), ConfigError> {
        let Some(lockout) = self.lockout else {
            return Ok(());
        };
        if self.manual || self.counts_leases() {
            let problem = "a lock-out requires a timed limit, not a concurrency or manual one";
            return Err(ConfigError::new("lockout", problem));
        }
        check_period("lockout", lockout.duration)?;
        if lockout.max_duration < lockout.duration {
            let problem = format!(
                "must not be less than the first lock-out ({} < {})",
                display::format_duration(lockout.max_duration),
                display::format_duration(lockout.duration),
            );
            return Err(ConfigError::new("max_duration", problem));
        }
        check_period("max_duration", lockout.max_duration)
    }

    fn check_kind(&self) -> Result<(), ConfigError> {
        match self.kind {
            LimitKind::TokenBucket {
                limit,
                per_period,
                period,
            } => {
                require_nonzero("limit", limit)?;
                require_nonzero("per_period", per_period)?;
                check_period("period", period)
            }
            LimitKind::FixedWindow { limit, window } => {
                require_nonzero("limit", limit)?;
                check_period("window", window)
            }
            LimitKind::SlidingWindow {
                limit,
                window,
                segments,
            } => {
                require_nonzero("limit", limit)?;
                check_period("window", window)?;
                if !self.manual && to_nanos(window) < segments.into() {
                    return Err(ConfigError::new("segments", "must each last at least 1 ns"));
                }
                require_nonzero("segments", segments.into())
            }
            _ if self.manual => {
                let problem = "only token buckets, fixed windows and sliding windows can be manual";
                Err(ConfigError::new("manual", problem))
            }
            LimitKind::Concurrency { limit } | LimitKind::Calendar { limit, .. } => {
                require_nonzero("limit", limit)
            }
            LimitKind::Rate {
                permits,
                per,
                burst,
            } => {
                require_nonzero("permits", permits)?;
                check_period("per", per)?;
                require_nonzero("burst", burst)
            }
            LimitKind::AtMost { limit, span } => {
                require_nonzero("limit", limit)?;
                check_period("span", span)
            }
            LimitKind::Adaptive { min, max } if min > max => {
                let problem = format!("must not be less than `min` ({max} < {min})");
                Err(ConfigError::new("max", problem))
            }
            LimitKind::Adaptive { min, .. } => require_nonzero("min", min),
            LimitKind::Custom(_) => require_nonzero("capacity", self.capacity()),
        }
    }
}

fn require_nonzero(field: &'static str, value: u64) -> Result<(), ConfigError> {
    if value == 0 {
        return Err(ConfigError::new(field, "must be more than zero"));
    }
    Ok(())
}

fn check_period(field: &'static str, period: Duration) -> Result<(), ConfigError> {
    if to_nanos(period) > MAX_PERIOD {
        return Err(ConfigError::new(field, "must be at most 146 years"));
    }
    require_nonzero(field, to_nanos(period))
}
