//! A clock for tests.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::timer_queue::TimerQueue;
use super::{Clock, Timer};
use crate::sync::{Mutex, catch_panic};

/// A clock whose time changes only through [`advance`](Self::advance). Clones share the time.
///
/// ```
/// use std::time::Duration;
/// use permitbook::{Limit, Limiter, ManualClock};
///
/// let clock = ManualClock::new();
/// let hour = Duration::from_secs(3600);
/// let limiter = Limiter::builder(Limit::fixed_window(1, hour)).clock(clock.clone()).build()?;
///
/// assert!(limiter.try_acquire(1).is_ok());
/// assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), Some(hour));
/// clock.advance(hour);
/// assert!(limiter.try_acquire(1).is_ok());
/// # Ok::<(), permitbook::ConfigError>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct ManualClock(Arc<Mutex<ManualClockState>>);

#[derive(Debug, Default)]
struct ManualClockState {
    now: Duration,
    unix_time: Duration,
    timers: TimerQueue<Duration>,
}

impl ManualClock {
    /// Creates a clock whose time is zero, and whose wall time is the Unix epoch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a clock whose time is zero, and whose wall time is `unix_time` after the Unix epoch.
    pub fn at_unix_time(unix_time: Duration) -> Self {
        let clock = Self::new();
        clock.set_unix_time(unix_time);
        clock
    }

    /// Like [`at_unix_time`](Self::at_unix_time), for a date such as `2027-01-31T23:59:00+09:00`.
    /// Without an offset it is in UTC, and without a time it is midnight.
    ///
    /// # Errors
    /// If `date` is not in that form, or is before 1970.
    #[cfg(feature = "calendar")]
    pub fn at_date(date: &str) -> Result<Self, permitbook_core::ConfigError> {
        use jiff::fmt::temporal::Pieces;
        use jiff::tz::{Offset, TimeZone};

        let parse = || -> Result<Duration, jiff::Error> {
            let pieces = Pieces::parse(date.trim())?;
            let zone = match (pieces.to_numeric_offset(), pieces.to_time_zone()?) {
                (None, Some(zone)) => zone,
                (offset, _) => TimeZone::fixed(offset.unwrap_or(Offset::UTC)),
            };
            let datetime = pieces.date().to_datetime(pieces.time().unwrap_or_default());
            zone.to_timestamp(datetime)?.as_duration().try_into()
        };
        parse().map(Self::at_unix_time).map_err(|error| {
            let problem = format!(
                "{date:?} is not a date from 1970 on, such as `2027-01-31T23:59:00Z`: {error}"
            );
            permitbook_core::ConfigError::new("date", problem)
        })
    }

    /// Sets the wall time alone, forward or back, as a correction or a suspend does. It fires every
    /// pending timer, so that waiters on calendar limits notice.
    pub fn set_unix_time(&self, unix_time: Duration) {
        let mut state = self.0.lock();
        state.unix_time = unix_time;
        let wakers: Vec<_> =
            std::iter::from_fn(|| state.timers.pop_expired(Duration::MAX)).collect();
        drop(state);
        for waker in wakers {
            catch_panic(|| waker.wake());
        }
    }

    /// Adds `duration` to the time and the wall time in one step, and fires all expired timers,
    /// including timeouts, before it returns.
    ///
    /// A waiter takes its permits when it next runs. To pace a queue, advance in steps and let the
    /// waiters run in between.
    pub fn advance(&self, duration: Duration) {
        let mut state = self.0.lock();
        state.now = state.now.saturating_add(duration);
        state.unix_time = state.unix_time.saturating_add(duration);
        drop(state);
        while let Some(waker) = self.pop_expired() {
            catch_panic(|| waker.wake());
        }
    }

    /// Returns the time until the earliest pending timer, or `None` if there is none. A test can
    /// pass it to [`advance`](Self::advance).
    pub fn until_next_timer(&self) -> Option<Duration> {
        let state = self.0.lock();
        Some(state.timers.next_deadline()?.saturating_sub(state.now))
    }

    fn pop_expired(&self) -> Option<Waker> {
        let state = &mut *self.0.lock();
        state.timers.pop_expired(state.now)
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Duration {
        self.0.lock().now
    }

    fn unix_time(&self) -> Duration {
        self.0.lock().unix_time
    }

    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        let mut state = self.0.lock();
        if deadline <= state.now {
            drop(state);
            waker.wake();
            return Timer::default();
        }
        let key = state.timers.insert(deadline, waker);
        let clock = self.clone();
        Timer::new(move || {
            // The waker's destructor may use this clock, so it must run after the unlock.
            let waker = clock.0.lock().timers.remove(key);
            drop(waker);
        })
    }
}
