//! A shard's one timer, set for the earliest deadline of its states.
//!
//! The timer belongs to the shard rather than to a waiter, so a dropped future cannot strand the
//! others. Setting it runs the user's clock, so that happens outside the lock, on one thread at a
//! time.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use permitbook_core::Reason;
use permitbook_core::time::{NEVER, Nanos};

use super::guard::Locked;
use super::{Shard, Slot};
use crate::clock::Timer;
use crate::sync::catch_panic;

/// How often [`Clock::wake_at`](crate::Clock::wake_at) may panic before the waiters are refused.
const MAX_ATTEMPTS: usize = 3;

pub(super) struct TimerState {
    /// `NEVER` once the timer has fired.
    deadline: Nanos,
    timer: Option<Timer>,
    /// A thread is setting the timer, and will compare the deadlines again when it has.
    is_resetting: bool,
    /// Created once, since each timer needs a clone of it.
    waker: Option<Waker>,
}

impl TimerState {
    /// A timer that is too early is left alone: one spurious wake-up is cheaper than moving the
    /// timer whenever a waiter leaves.
    fn needs_reset(&self, deadline: Nanos) -> bool {
        match deadline {
            NEVER => self.timer.is_some(),
            _ => deadline < self.deadline,
        }
    }
}

impl Locked {
    /// Returns whether the caller must call [`Shard::reset_timer`] after unlocking.
    pub(super) fn try_begin_timer_reset(&mut self) -> bool {
        let deadline = self.next_deadline();
        if deadline == NEVER && self.timer.is_none() {
            return false;
        }
        let state = self.timer_state();
        let begins = state.needs_reset(deadline) && !state.is_resetting;
        state.is_resetting |= begins;
        begins
    }

    fn timer_state(&mut self) -> &mut TimerState {
        self.timer.get_or_insert_with(|| {
            Box::new(TimerState {
                deadline: NEVER,
                timer: None,
                is_resetting: false,
                waker: None,
            })
        })
    }
}

impl Shard {
    /// Sets the timer until it matches the shard's deadline.
    pub(super) fn reset_timer(&self) {
        let mut new_timer = None;
        let mut last_deadline = NEVER;
        let mut wake_time = NEVER;
        loop {
            let mut locked = self.locked.lock();
            let (deadline, now) = (locked.next_deadline(), locked.state.shared.now());
            let state = locked.timer_state();
            state.timer = state.timer.take().or(new_timer);
            if !state.needs_reset(deadline) {
                state.is_resetting = false;
                return;
            }
            state.deadline = deadline;
            let old_timer = state.timer.take();
            let create_waker = || Waker::from(Arc::new(TimerWaker(self.weak_self.clone())));
            let waker = state.waker.get_or_insert_with(create_waker).clone();
            drop(locked);
            catch_panic(|| drop(old_timer));

            // A clock that fires early would otherwise fire at once for the same deadline forever.
            wake_time = if std::mem::replace(&mut last_deadline, deadline) == deadline {
                wake_time.saturating_add(deadline.saturating_sub(now).max(1))
            } else {
                deadline
            };
            new_timer = None;
            if deadline != NEVER {
                let set_timer = |_| catch_panic(|| self.time.wake_at(wake_time, waker.clone()));
                new_timer = (0..MAX_ATTEMPTS).find_map(set_timer);
                if new_timer.is_none() {
                    self.fail_waiters();
                }
            }
        }
    }

    fn handle_timer(&self) {
        let mut guard = self.lock();
        guard.locked().timer_state().deadline = NEVER;
        guard.locked().flush.is_needed = true;
        let now = guard.read_clock();
        let advance_due_states = || {
            if self.time.signals_wall_time_jumps() {
                guard.update_waiting(|_| ());
            }
            guard.update(Slot::OWN, |_| ());
            while let Some((deadline, slot)) = guard.locked().first_key_deadline()
                && deadline <= now
            {
                guard.update(slot, |_| ());
            }
        };
        if catch_panic(advance_due_states).is_none() {
            guard.access_waiting(|state| state.reject_waiters(Reason::Unavailable));
        }
    }

    /// Refuses the waiters, because without a timer they could hang.
    fn fail_waiters(&self) {
        let mut guard = self.lock();
        guard.locked().timer_state().deadline = NEVER;
        guard.access_waiting(|state| state.reject_waiters(Reason::Unavailable));
    }
}

/// Its reference is weak, so that a timer never keeps its limiter alive.
struct TimerWaker(Weak<Shard>);

impl Wake for TimerWaker {
    fn wake(self: Arc<Self>) {
        if let Some(shard) = self.0.upgrade() {
            shard.handle_timer();
        }
    }
}
