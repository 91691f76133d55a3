//! Clocks and timers.

mod manual;
pub(crate) mod monotonic;
mod system;
mod time_source;
mod timer_queue;
mod timer_service;
#[cfg(feature = "tokio")]
mod tokio;
#[cfg(all(
    target_os = "linux",
    target_arch = "x86_64",
    not(permitbook_portable),
    not(miri)
))]
mod tsc;
mod wall;

use std::fmt;
use std::task::Waker;
use std::time::{Duration, SystemTime};

#[cfg(feature = "tokio")]
pub use self::tokio::TokioClock;
pub use manual::ManualClock;
pub use system::SystemClock;
pub use time_source::LimiterClock;
pub(crate) use time_source::{TimeSource, TimeSourceBuilder, subtract_origin};
use timer_queue::TimerKey;
use timer_service::TimerService;
pub(crate) use wall::AlgorithmFactory;

/// A source of time. A limiter uses its clock for all decisions and all timers.
pub trait Clock: Send + Sync + 'static {
    /// Returns the time since an arbitrary fixed origin. If the value decreases, limiters use the
    /// highest value so far until the clock exceeds it.
    ///
    /// This runs under the limiter's lock, so it must not block or call a limiter. If it panics,
    /// the limiter uses the previous value, as if the clock had stopped.
    fn now(&self) -> Duration;

    /// Wakes `waker` when [`now`](Self::now) reaches `deadline`, or immediately if it already has.
    ///
    /// An early or late wake-up affects only latency. `waker` runs the limiter, which reads this
    /// clock and sets its next timer, so call it without holding any of the clock's locks.
    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer;

    /// Returns the wall time since the Unix epoch, which only calendar limits and snapshots use.
    /// The default is the system's, so a clock that wraps or simulates another must override it.
    ///
    /// It has the restrictions of [`now`](Self::now). If it jumps forward relative to `now`, wake
    /// the pending timers, or waiters notice only when those expire.
    fn unix_time(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }
}

/// A pending [`Clock::wake_at`]. Dropping it cancels the wake-up.
///
/// Dropping the default timer has no effect.
#[must_use = "dropping a timer cancels it"]
pub struct Timer(CancelAction);

enum CancelAction {
    Closure(Option<Box<dyn FnOnce() + Send>>),
    /// A timer of [`SystemClock`], stored without an allocation.
    System(&'static TimerService, TimerKey<u64>),
}

const _: () = assert!(size_of::<Timer>() <= 24);

impl Timer {
    /// Creates a timer that calls `cancel` when it is dropped, whether or not it has fired.
    pub fn new(cancel: impl FnOnce() + Send + 'static) -> Self {
        Self(CancelAction::Closure(Some(Box::new(cancel))))
    }
}

impl Default for Timer {
    fn default() -> Self {
        Self(CancelAction::Closure(None))
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        match &mut self.0 {
            CancelAction::Closure(cancel) => {
                if let Some(cancel) = cancel.take() {
                    cancel();
                }
            }
            CancelAction::System(service, key) => service.cancel_timer(*key),
        }
    }
}

impl fmt::Debug for Timer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timer").finish_non_exhaustive()
    }
}
