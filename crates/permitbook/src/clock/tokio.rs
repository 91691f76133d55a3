//! A clock backed by a tokio runtime's time driver.

use std::task::Waker;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::{Clock, SystemClock, Timer};

/// A tokio runtime's clock, which follows `tokio::time::pause` and `advance`.
///
/// Use it to test on virtual time. In production the default clock is faster, and finer than
/// tokio's timer, which rounds up to a millisecond. Its timers stop with the runtime. Its wall time
/// starts as the system's, and then follows the runtime.
#[derive(Debug, Clone)]
pub struct TokioClock {
    runtime: Handle,
    origin: Instant,
    unix_origin: Duration,
}

impl TokioClock {
    /// Returns the clock of `runtime`, which must have its time driver enabled.
    pub fn new(runtime: Handle) -> Self {
        let origin = read_runtime_time(&runtime);
        Self {
            runtime,
            origin,
            unix_origin: SystemClock.unix_time(),
        }
    }

    /// Returns the clock of the current runtime.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn current() -> Self {
        Self::new(Handle::current())
    }
}

/// Paused time belongs to a runtime, and the caller may be a thread outside it.
fn read_runtime_time(runtime: &Handle) -> Instant {
    let _guard = runtime.enter();
    Instant::now()
}

impl Clock for TokioClock {
    fn now(&self) -> Duration {
        read_runtime_time(&self.runtime).saturating_duration_since(self.origin)
    }

    fn unix_time(&self) -> Duration {
        self.unix_origin.saturating_add(self.now())
    }

    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        let Some(deadline) = self.origin.checked_add(deadline) else {
            return Timer::default();
        };
        let task = self.runtime.spawn(async move {
            sleep_until(deadline).await;
            waker.wake();
        });
        Timer::new(move || task.abort())
    }
}
