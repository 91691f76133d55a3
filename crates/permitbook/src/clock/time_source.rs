//! A clock as one limiter reads it: nanoseconds since the limiter was built.

use std::any::TypeId;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use permitbook_core::time::{MAX_PERIOD, MAX_TIMESTAMP, Nanos, to_nanos};

use super::{Clock, SystemClock, Timer, monotonic};
use crate::sync::{Mutex, catch_panic};

/// How late the system's timer and the waiter that it wakes may be, together.
const SYSTEM_GRACE_PERIOD: u32 = 10_000_000;

#[derive(Default)]
pub(crate) struct TimeSourceBuilder {
    /// `None` is the system clock.
    clock: Option<Box<dyn Clock>>,
    /// The limiter's time and the Unix time of the snapshot that is being restored.
    saved_times: Option<(Nanos, Nanos)>,
}

impl TimeSourceBuilder {
    pub(crate) fn new<C: Clock>(clock: C) -> Self {
        let is_system = TypeId::of::<C>() == TypeId::of::<SystemClock>();
        Self {
            clock: (!is_system).then(|| Box::new(clock) as _),
            saved_times: None,
        }
    }

    /// Makes the time start at `time`, plus the wall time that has passed since `unix_time`.
    #[cfg(feature = "persist")]
    pub(crate) fn continue_from(&mut self, time: Nanos, unix_time: Nanos) {
        self.saved_times = Some((time, unix_time));
    }

    /// Makes the current time the origin, unless it continues from a snapshot.
    pub(crate) fn build(self) -> TimeSource {
        let start = self.saved_times.map_or(0, |(time, unix_time)| {
            let clock = self.clock.as_deref().unwrap_or(&SystemClock);
            let downtime = to_nanos(clock.unix_time()).saturating_sub(unix_time);
            // However often the wall clock jumps by decades, the time must not run out.
            time + downtime.min(MAX_PERIOD.saturating_sub(time) / 2)
        });
        match self.clock {
            None => TimeSource::System {
                origin: monotonic::read_precise().wrapping_sub(start).cast_signed(),
                coarse_lag: monotonic::coarse_lag(),
            },
            Some(clock) => {
                let offset = Mutex::new(TimeOffset {
                    origin: clock.now(),
                    max_elapsed: 1 << 63,
                    last_elapsed: 0,
                });
                TimeSource::Custom(Arc::new(CustomClock {
                    clock,
                    start,
                    offset,
                    has_read_unix_time: AtomicBool::new(false),
                }))
            }
        }
    }
}

#[derive(Clone)]
pub(crate) enum TimeSource {
    /// `origin` is negative if a restored limiter is older than the system's clock.
    System {
        origin: i64,
        coarse_lag: u32,
    },
    Custom(Arc<CustomClock>),
}

impl TimeSource {
    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        match self {
            Self::System { origin, .. } => subtract_origin(monotonic::read_precise(), *origin),
            Self::Custom(custom) => custom.now(),
        }
    }

    /// Returns the wall time in nanoseconds since the Unix epoch, or `None` if the clock panics.
    pub(crate) fn read_unix_time(&self) -> Option<Nanos> {
        let unix_time = match self {
            Self::System { .. } => SystemClock.unix_time(),
            Self::Custom(custom) => {
                custom.has_read_unix_time.store(true, Relaxed);
                catch_panic(|| custom.clock.unix_time())?
            }
        };
        Some(to_nanos(unix_time))
    }

    /// Whether a timer may fire because the wall time has jumped. See [`Clock::unix_time`].
    pub(crate) fn signals_wall_time_jumps(&self) -> bool {
        matches!(self, Self::Custom(custom) if custom.has_read_unix_time.load(Relaxed))
    }

    /// Returns the origin on the coarse clock and that clock's maximum lag, if it can be used.
    #[inline]
    pub(crate) fn coarse_origin_and_lag(&self) -> Option<(i64, Nanos)> {
        match *self {
            Self::System { origin, coarse_lag } if coarse_lag > 0 => {
                Some((origin, coarse_lag.into()))
            }
            _ => None,
        }
    }

    /// See [`SharedState::grace_period`](permitbook_core::SharedState::grace_period).
    pub(crate) fn grace_period(&self) -> u32 {
        match self {
            Self::System { .. } => SYSTEM_GRACE_PERIOD,
            Self::Custom(_) => 0,
        }
    }

    pub(crate) fn wake_at(&self, deadline: Nanos, waker: Waker) -> Timer {
        let custom = match self {
            Self::System { origin, .. } => {
                let deadline = Duration::from_nanos(deadline.saturating_add_signed(*origin));
                return SystemClock.wake_at(deadline, waker);
            }
            Self::Custom(custom) => custom,
        };
        let origin = custom.offset.lock().origin;
        match origin.checked_add(Duration::from_nanos(deadline.saturating_sub(custom.start))) {
            Some(deadline) => custom.clock.wake_at(deadline, waker),
            None => Timer::default(),
        }
    }
}

/// Converts a `reading` of the system's monotonic clock to the time of a limiter with `origin`.
#[inline(always)]
pub(crate) fn subtract_origin(reading: u64, origin: i64) -> Nanos {
    (reading.cast_signed().wrapping_sub(origin).max(0)).cast_unsigned()
}

pub(crate) struct CustomClock {
    clock: Box<dyn Clock>,
    /// The time when the limiter was built.
    start: Nanos,
    offset: Mutex<TimeOffset>,
    has_read_unix_time: AtomicBool,
}

struct TimeOffset {
    origin: Duration,
    max_elapsed: Nanos,
    last_elapsed: Nanos,
}

impl CustomClock {
    /// If the clock panics, this returns the previous reading: unwinding from here could lose the
    /// permits that are being released, or the timer that is being handled.
    #[cold]
    fn now(&self) -> Nanos {
        let reading = catch_panic(|| self.clock.now());
        let offset = &mut *self.offset.lock();
        if let Some(reading) = reading {
            offset.last_elapsed = to_nanos(reading.saturating_sub(offset.origin));
            // A test can jump further than 64 bits of nanoseconds reach. The jump is clamped, and
            // the clamp moves halfway to the maximum, so that time keeps running afterwards.
            if offset.last_elapsed > offset.max_elapsed {
                offset.last_elapsed = offset.max_elapsed;
                offset.origin = reading - Duration::from_nanos(offset.max_elapsed);
                offset.max_elapsed = offset.max_elapsed.midpoint(MAX_TIMESTAMP);
            }
        }
        offset.last_elapsed.saturating_add(self.start)
    }
}

/// The clock of a [`Limiter`](crate::Limiter). Its time is zero when that limiter was built, or
/// continues from the snapshot that it was restored from.
#[derive(Clone)]
pub struct LimiterClock(pub(crate) TimeSource);

impl Clock for LimiterClock {
    #[inline]
    fn now(&self) -> Duration {
        Duration::from_nanos(self.0.now())
    }

    fn unix_time(&self) -> Duration {
        Duration::from_nanos(self.0.read_unix_time().unwrap_or(0))
    }

    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        self.0.wake_at(to_nanos(deadline), waker)
    }
}

impl fmt::Debug for LimiterClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LimiterClock").field(&self.now()).finish()
    }
}
