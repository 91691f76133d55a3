//! The default clock.

use std::task::Waker;
use std::time::Duration;

use super::timer_service::TimerService;
use super::{CancelAction, Clock, Timer, monotonic};
use permitbook_core::time::to_nanos;

/// The system's monotonic clock, and the default.
///
/// It needs no async runtime. The first timer of a process starts two threads: one runs the wakers
/// of all timers, and a watchdog replaces that thread if a waker blocks, so that a blocked waker
/// delays other timers by at most about 100 ms. Both sleep while no timer is pending.
///
/// A child process created by `fork` starts its own threads. Timers that were pending at the fork
/// fire only in the parent.
///
/// # Panics
/// [`wake_at`](Clock::wake_at) panics if the timer thread cannot be spawned after retrying for one
/// second. The next call tries again.
#[derive(Debug, Clone, Copy, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        Duration::from_nanos(monotonic::read_system())
    }

    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        let service = TimerService::for_current_process();
        let key = service.insert_timer(to_nanos(deadline), waker);
        Timer(CancelAction::System(service, key))
    }
}
