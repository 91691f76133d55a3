//! Changes to a state that is in use: a new limit, a reset, a pause and closing.

use super::view::StateView;
use crate::algorithm::AlgorithmState;
use crate::dispatch::{Accounting, AnyAlgorithm};
use crate::queue::{Phase, Waiter};
use crate::refusal::Reason;
use crate::time::Nanos;

/// Reconfiguration.
impl<'a, W> StateView<'a, W> {
    /// Converts the state to `new`, which [`AnyAlgorithm::migrate_config`] returned. Waiters that
    /// exceed its capacity are `TooLarge`.
    pub fn migrate_to(mut self, new: &'a AnyAlgorithm) {
        let old = core::mem::replace(&mut self.algorithm, new);
        new.migrate_state(old, self.usage, self.shared.now);
        if new.capacity() < old.capacity() {
            for index in self.select_waiters(|waiter| waiter.permits > new.capacity()) {
                self.reject(index, Reason::TooLarge);
            }
        }
        if self.extension.held > new.available(self.usage, self.now()) {
            self.requeue_assigned();
        }
        if new.is_timed() != old.is_timed() {
            let is_woken = |waiter: &Waiter<W>| waiter.waker.is_none();
            for index in self.select_waiters(|w| w.phase() == Phase::Assigned && is_woken(w)) {
                self.update_commit_deadline(index);
            }
        }
        self.assign_permits();
    }

    /// Clears the usage, and any lock-out with its level. Leases stay counted, since they will be released.
    pub fn reset(&mut self) {
        if self.algorithm.accounting() != Accounting::Leases {
            *self.usage = self.algorithm.create_state(self.now(), 0);
            self.assign_permits();
        }
    }

    /// Returns the usage that would remain if every lease were released and every hold charged. The
    /// state need not have been advanced.
    pub fn copy_usage(&self) -> AlgorithmState {
        if self.algorithm.accounting() != Accounting::Charges {
            return self.algorithm.create_state(self.now(), 0);
        }
        let mut usage = self.usage.clone();
        self.algorithm.advance(&mut usage, self.now());
        (self.algorithm).charge(&mut usage, self.now(), self.extension.held);
        usage
    }

    /// Replaces the usage with `usage`, which [`copy_usage`](Self::copy_usage) returned under `old`.
    /// It does nothing if that would free permits or end a lock-out.
    pub fn restore_usage(&mut self, old: &AnyAlgorithm, mut usage: AlgorithmState) {
        let (algorithm, now) = (self.algorithm, self.now());
        if algorithm.accounting() != Accounting::Charges || algorithm.is_locked_out(self.usage, now)
        {
            return;
        }
        algorithm.migrate_copy(old, &mut usage, now);
        if algorithm.is_locked_out(&usage, now)
            || algorithm.used(&usage, now) >= algorithm.used(self.usage, now)
        {
            *self.usage = usage;
            self.requeue_assigned();
            self.assign_permits();
        }
    }

    /// Grants nothing until `deadline`. It never shortens a pause.
    pub fn pause_until(&mut self, deadline: Nanos) {
        self.extension.paused_until = self.extension.paused_until.max(deadline);
        self.apply_pause();
    }

    /// Takes back the permits of the assigned waiters, if the state is paused.
    pub fn apply_pause(&mut self) {
        if self.is_paused() {
            self.requeue_assigned();
        }
    }

    /// Takes back the permits of the assigned waiters, if an overrun has started a lock-out.
    #[inline(always)]
    pub(super) fn apply_lockout(&mut self) {
        if self.queue().is_some() && self.algorithm.is_locked_out(self.usage, self.now()) {
            self.reborrow().requeue_assigned();
        }
    }

    /// Ends the pause that [`pause_until`](Self::pause_until) began.
    pub fn resume(&mut self) {
        self.extension.paused_until = 0;
        self.assign_permits();
    }

    /// Rejects this state's waiters as `Closed`, and every later request to any state that has the
    /// same [`SharedState`](super::SharedState).
    pub fn close(&mut self) {
        self.shared.is_closed = true;
        self.reject_waiters(Reason::Closed);
    }
}
