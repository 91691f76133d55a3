//! The hours, days, weeks, months and years of a time zone, and the clock that tells which it is.

#[cfg_attr(not(feature = "calendar"), path = "calendar/no_zone.rs")]
mod zone;

use alloc::sync::Arc;
use core::fmt;
use core::ops::Range;
use core::time::Duration;

use self::zone::Zone;
use crate::error::ConfigError;
use crate::time::{NEVER, Nanos};

/// The length of a [`CalendarWindow`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CalendarUnit {
    /// From one full hour to the next. An hour that daylight saving repeats is two windows.
    Hour,
    /// From midnight. With daylight saving, it can last 23 or 25 hours.
    Day,
    /// From midnight at the start of Monday.
    Week,
    /// From midnight at the start of the first day.
    Month,
    /// From midnight at the start of 1 January.
    Year,
}

/// Writes the unit in lowercase, such as `month`.
impl fmt::Display for CalendarUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hour => "hour",
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        })
    }
}

/// A [`CalendarUnit`] in a time zone. Cloning it allocates nothing.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CalendarWindow {
    unit: CalendarUnit,
    zone: Arc<Zone>,
}

impl CalendarWindow {
    /// Looks up `time_zone`: an IANA name such as `Asia/Tokyo` in any letter case, `UTC`, or a
    /// fixed offset such as `UTC+05:30`. The zone's rules are read once, by this call.
    ///
    /// # Errors
    /// If the zone is unknown, or the `calendar` feature is not enabled.
    pub fn new(unit: CalendarUnit, time_zone: &str) -> Result<Self, ConfigError> {
        let zone = Zone::find(time_zone).map_err(|cause| ConfigError::new("time_zone", cause))?;
        Ok(Self {
            unit,
            zone: Arc::new(zone),
        })
    }

    /// The length of each window.
    pub fn unit(&self) -> CalendarUnit {
        self.unit
    }

    /// The canonical name of the time zone.
    pub fn time_zone(&self) -> &str {
        self.zone.name()
    }

    /// Returns the start and end of the window that contains `unix_time`. All three are times since
    /// the Unix epoch. A start before 1970 is zero, and an end after the year 9999 is
    /// `Duration::MAX`.
    pub fn bounds_at(&self, unix_time: Duration) -> Range<Duration> {
        self.find_boundary(unix_time, 0).min(unix_time)..self.find_boundary(unix_time, 1)
    }

    /// Returns the start of the window that is `count` windows after the one at `unix_time`.
    pub(crate) fn find_boundary(&self, unix_time: Duration, count: u64) -> Duration {
        let find = || {
            let second = unix_time.as_secs().try_into().ok()?;
            (self.zone).find_boundary(self.unit, second, count.try_into().ok()?)
        };
        find().map_or(Duration::MAX, |second| {
            Duration::from_secs(second.try_into().unwrap_or(0))
        })
    }
}

/// The window of `unit` in UTC.
#[cfg(feature = "calendar")]
impl From<CalendarUnit> for CalendarWindow {
    fn from(unit: CalendarUnit) -> Self {
        let zone = Arc::new(Zone::utc());
        Self { unit, zone }
    }
}

/// Writes the canonical form, such as `month in Asia/Tokyo`, or only the unit for UTC.
impl fmt::Display for CalendarWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.time_zone() {
            "UTC" => self.unit.fmt(f),
            zone => f.pad(&alloc::format!("{} in {zone}", self.unit)),
        }
    }
}

impl fmt::Debug for CalendarWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CalendarWindow({self})")
    }
}

/// The source of the date for calendar limits. See
/// [`AnyAlgorithm::set_wall_clock`](crate::AnyAlgorithm::set_wall_clock).
pub trait WallClock: Send + Sync {
    /// Returns the current wall time.
    fn read(&self) -> WallTime;

    /// Whether the [latest](WallTime::latest) time is before `unix_time`, where that is cheaper to
    /// tell than [`read`](Self::read). It may return false if it cannot tell, as the default does.
    fn is_known_before(&self, _unix_time: Nanos) -> bool {
        false
    }

    /// Returns the Unix time in nanoseconds at which the limiter's own time was 0.
    fn origin(&self) -> Nanos;

    /// Returns the maximum time for which a waiter may sleep before this clock is read again, in
    /// case it has jumped forward. The default is no maximum.
    fn poll_interval(&self) -> Nanos {
        NEVER
    }
}

/// A reading of a [`WallClock`], in nanoseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WallTime {
    /// What the clock shows. Retry times are measured from it.
    pub current: Nanos,
    /// The highest reading so far, to the second. It selects the window, so that a clock that steps
    /// back cannot repeat one.
    pub latest: Nanos,
}
