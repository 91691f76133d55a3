//! Cancels the reservation of a stream that has stalled.
//!
//! Blocking writes have at most one timer per stream, which stays set when a write returns. When it fires, it
//! cancels an overdue reservation, is set again for one that is not due yet, or else stays unset
//! until the next write. Consecutive writes therefore share one timer per `STALL_TIMEOUT`.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::throttle::IoBudget;
use crate::sync::Mutex;
use crate::{Clock, Limiter, LimiterClock, Reservation, Timer};

/// How long one blocking write may hold its reservation.
const STALL_TIMEOUT: Duration = Duration::from_millis(50);

pub(super) struct ReservationExpiry {
    clock: LimiterClock,
    state: Mutex<ExpiryState>,
}

#[derive(Default)]
struct ExpiryState {
    reservation: Option<Reservation<'static>>,
    deadline: Duration,
    timer: Option<Timer>,
    /// How many times a timer has fired.
    generation: u64,
}

impl Drop for ExpiryState {
    fn drop(&mut self) {
        if let Some(reservation) = self.reservation.take() {
            reservation.cancel();
        }
    }
}

impl ReservationExpiry {
    pub(super) fn new(limiter: &Limiter) -> Arc<Self> {
        Arc::new(Self {
            clock: limiter.clock(),
            state: Mutex::new(ExpiryState::default()),
        })
    }

    /// Runs `call`, and cancels the reservation of `budget` if that takes `STALL_TIMEOUT`.
    /// Returns the result and the duration of `call`.
    pub(super) fn run_with_expiry<R>(
        self: &Arc<Self>,
        budget: &mut IoBudget<'_>,
        call: impl FnOnce() -> R,
    ) -> (R, Duration) {
        let start = self.clock.now();
        let guard = RestoreGuard {
            expiry: self,
            budget,
        };
        if let Some(reservation) = guard.budget.reservation.take() {
            self.hold_until(reservation, start.saturating_add(STALL_TIMEOUT));
        }
        let result = call();
        (result, self.clock.now().saturating_sub(start))
    }

    /// Keeps `reservation` until `deadline`, or until `self` is dropped, and then cancels it.
    /// `deadline` must not be earlier than that of the previous call.
    pub(super) fn hold_until(self: &Arc<Self>, reservation: Reservation<'_>, deadline: Duration) {
        let mut state = self.state.lock();
        state.reservation = Some(reservation.into_owned());
        state.deadline = deadline;
        let generation = state.generation;
        let needs_timer = state.timer.is_none();
        drop(state);
        if needs_timer {
            self.set_timer(deadline, generation);
        }
    }

    /// The caller must not hold the lock, because `wake_at` may call the waker at once.
    fn set_timer(self: &Arc<Self>, deadline: Duration, generation: u64) {
        let waker = Waker::from(Arc::new(ExpiryWaker(Arc::downgrade(self))));
        let mut timer = Some(self.clock.wake_at(deadline, waker));
        let mut state = self.state.lock();
        // If the timer fired before this line, storing it would mark the timer as set for good, and
        // would cancel the one that `ExpiryWaker::wake` may have set.
        if state.generation == generation {
            std::mem::swap(&mut state.timer, &mut timer);
        }
    }
}

/// Moves an unexpired reservation back into `budget`, also if the call panics.
struct RestoreGuard<'a, 'b> {
    expiry: &'a ReservationExpiry,
    budget: &'a mut IoBudget<'b>,
}

impl Drop for RestoreGuard<'_, '_> {
    fn drop(&mut self) {
        self.budget.reservation = self.expiry.state.lock().reservation.take();
    }
}

/// The reference is weak so that dropping the stream cancels its timer.
struct ExpiryWaker(Weak<ReservationExpiry>);

impl Wake for ExpiryWaker {
    fn wake(self: Arc<Self>) {
        let Some(expiry) = self.0.upgrade() else {
            return;
        };
        let now = expiry.clock.now();
        let mut state = expiry.state.lock();
        state.generation += 1;
        let generation = state.generation;
        let deadline = state.deadline;
        let _fired_timer = state.timer.take();
        let expired = state.reservation.take_if(|_| deadline <= now);
        let needs_timer = state.reservation.is_some();
        drop(state);
        if let Some(reservation) = expired {
            reservation.cancel();
        } else if needs_timer {
            expiry.set_timer(deadline, generation);
        }
    }
}
