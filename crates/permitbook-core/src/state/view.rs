//! The transitions of the state machine that involve no waiter, and the rules for all of them.
//!
//! Permits are never refunded, because a refund after a refill would let too many through. Permits
//! that may still go unused are *held* instead: not available, and not charged. A hold ends by
//! being charged, at that time, or by being dropped.
//!
//! Every method that can free permits ends with `assign_permits`, so the head of the queue never
//! fits between two calls. A woken waiter is charged when it commits rather than when it is
//! assigned, so that late wake-ups cannot bunch grants and a cancelled waiter costs nothing.

use core::time::Duration;

use super::parts::{Extension, PermitRequest, SharedState};
use crate::algorithm::AlgorithmState;
use crate::dispatch::{Accounting, AnyAlgorithm};
use crate::queue::{Order, WaitQueue};
use crate::refusal::{Reason, Refusal};
use crate::stats::{Quota, Stats};
use crate::time::{NEVER, Nanos};

/// On a timed limit, permits that a waiter has not committed this long after their assignment go
/// to the next waiter.
pub const COMMIT_TIMEOUT: Nanos = 50_000_000;

/// The result of [`StateView::poll_waiter`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WaiterStatus {
    /// It is still in the queue.
    Pending,
    /// Its permits are held for it: [`commit`](StateView::commit) them.
    Assigned,
    /// It will not be granted: [remove](StateView::remove_waiter) it.
    Rejected(Reason),
}

/// The state of one limiter or key, borrowed for some operations.
///
/// Call [`advance`](Self::advance) before any other method.
pub struct StateView<'a, W> {
    pub(super) algorithm: &'a AnyAlgorithm,
    pub(super) usage: &'a mut AlgorithmState,
    pub(super) extension: &'a mut Extension<W>,
    pub(super) shared: &'a mut SharedState<W>,
    /// Where it is a constant false, the compiler removes every check of the queue.
    pub(super) may_have_queue: bool,
    /// That of the incoming request.
    pub(super) priority: u8,
}

/// Time and reports.
impl<'a, W> StateView<'a, W> {
    /// Borrows the parts of a state. `algorithm` must have created or migrated `usage`.
    #[inline]
    pub fn new(
        algorithm: &'a AnyAlgorithm,
        usage: &'a mut AlgorithmState,
        extension: &'a mut Extension<W>,
        shared: &'a mut SharedState<W>,
    ) -> Self {
        Self {
            algorithm,
            usage,
            extension,
            shared,
            may_have_queue: true,
            priority: 0,
        }
    }

    /// Like [`new`](Self::new), for a state that has no extension stored. It resets `extension`,
    /// which the caller has to store afterwards unless it [is the default](Extension::is_default).
    #[inline]
    pub fn with_new_extension(
        algorithm: &'a AnyAlgorithm,
        usage: &'a mut AlgorithmState,
        extension: &'a mut Extension<W>,
        shared: &'a mut SharedState<W>,
    ) -> Self {
        *extension = Extension::default();
        Self {
            may_have_queue: false,
            ..Self::new(algorithm, usage, extension, shared)
        }
    }

    /// Sets the time for the next [`advance`](Self::advance), unless that is given a later one.
    #[inline]
    pub fn set_time(&mut self, now: Nanos) {
        self.shared.advance(now);
    }

    /// Sets the priority of the request that this view checks, grants, queues or reports a quota
    /// for. It is 0, the lowest, in a new view.
    #[inline]
    pub fn set_priority(&mut self, priority: u8) {
        self.priority = priority;
    }

    /// The current limit.
    #[inline]
    pub fn algorithm(&self) -> &'a AnyAlgorithm {
        self.algorithm
    }

    /// The latest time that the state has been given.
    #[inline]
    pub fn now(&self) -> Nanos {
        self.shared.now
    }

    /// Whether [`close`](Self::close) has been called.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.shared.is_closed
    }

    /// Whether the time affects any result. If not, `advance(0)` is as good as reading a clock.
    #[inline(always)]
    pub fn needs_time(&self) -> bool {
        self.algorithm.is_timed()
            || self.is_paused()
            || self.queue().is_some_and(WaitQueue::has_deadlines)
    }

    /// Whether [`advance`](Self::advance) can change anything. If not, it may be skipped, except
    /// after a change to the [`SharedState`].
    #[inline(always)]
    pub fn needs_advance(&self) -> bool {
        // A pause that has ended counts too: another state may have moved the shared time past it.
        self.algorithm.is_timed()
            || self.algorithm.is_manual()
            || self.shared.paused_until | self.extension.paused_until != 0
            || self.queue().is_some_and(WaitQueue::has_deadlines)
    }

    /// Moves the time forward to `now`, expires waiters, and assigns the permits that are free. An
    /// earlier time than the last is treated as the last.
    #[inline(always)]
    pub fn advance(&mut self, now: Nanos) {
        let now = self.shared.advance(now);
        if self.queue().is_some_and(WaitQueue::has_deadlines) {
            self.reborrow().expire_waiters();
        }
        self.algorithm.advance(self.usage, now);
        self.assign_permits();
    }

    /// Returns the next time at which [`advance`](Self::advance) could wake a waiter, or `NEVER`.
    #[inline(always)]
    pub fn next_deadline(&mut self) -> Nanos {
        match self.queue() {
            Some(_) if self.needs_time() => self.reborrow().compute_next_deadline(),
            _ => NEVER,
        }
    }

    /// Returns the counters. `granted` and `refused` are those of the [`SharedState`].
    pub fn stats(&self) -> Stats {
        Stats {
            available: self.available_permits(self.now()),
            held: self.extension.held,
            queued: self.queued_permits(),
            granted: self.shared.granted,
            refused: self.shared.refused,
        }
    }

    /// Returns how many permits an incoming request could get, and when that grows.
    #[inline(always)]
    pub fn quota(&self) -> Quota {
        let kept = self.count_kept_permits();
        let remaining = if self.is_admitting() && !self.has_waiters_ahead() {
            self.available_permits(self.now()).saturating_sub(kept)
        } else {
            0
        };
        let limit = self.current_limit();
        let more_in = if remaining < limit.saturating_sub(kept) && !self.shared.is_closed {
            self.compute_retry_delay(remaining + 1)
        } else {
            None
        };
        Quota {
            limit,
            remaining,
            more_in: more_in.map(|delay| Duration::from_nanos(delay.max(1))),
        }
    }

    #[inline(never)]
    fn compute_next_deadline(self) -> Nanos {
        let order = self.order();
        let head = (self.extension.queue.as_mut()).and_then(|queue| queue.head(order));
        let Some(queue) = self.queue() else {
            return NEVER;
        };
        let expiration = queue.first_expiration().map_or(NEVER, |(time, _)| time);
        let Some(head) = head else {
            return expiration;
        };
        let suspension = queue.first_committing().map_or(NEVER, |(time, _)| time);
        // If the holds and the head exceed the capacity, only the end of a hold can help, and that
        // assigns permits by itself. But waiters that were assigned at this instant are about to
        // commit, and the timer is cheapest to set now.
        let has_just_assigned =
            (queue.last_committing()).is_some_and(|(time, _)| time == self.now() + COMMIT_TIMEOUT);
        let mut permits = queue.waiters[head].permits;
        if !self.shared.headroom.is_zero() && queue.get_priority(head) == 0 {
            permits = permits.saturating_add(self.count_kept_permits());
        }
        let ready_at = (self.extension.held.checked_add(permits))
            .filter(|_| self.algorithm.is_timed())
            .filter(|required| *required <= self.algorithm.capacity() || has_just_assigned)
            .and_then(|required| self.algorithm.ready_at(self.usage, self.now(), required))
            .map(|ready_at| ready_at.min(self.algorithm.next_poll_time(self.now())));
        let assignment = ready_at.max(self.pause_end()).unwrap_or(NEVER);
        (assignment.max(self.now() + 1)).min(expiration.min(suspension))
    }

    /// Returns a copy, with priority 0, for a call that is not inlined. Passing `self` instead would
    /// keep the view in memory on the paths that make no such call.
    #[inline]
    pub(super) fn reborrow(&mut self) -> StateView<'_, W> {
        StateView::new(self.algorithm, self.usage, self.extension, self.shared)
    }

    #[inline]
    pub(super) fn queue(&self) -> Option<&WaitQueue<W>> {
        self.extension
            .queue
            .as_deref()
            .filter(|_| self.may_have_queue)
    }

    #[inline]
    pub(super) fn order(&self) -> Order {
        self.shared.queue_config.order
    }

    #[inline]
    pub(super) fn paused_until(&self) -> Nanos {
        self.shared.paused_until.max(self.extension.paused_until)
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused_at(self.now())
    }

    #[inline]
    pub(super) fn is_paused_at(&self, time: Nanos) -> bool {
        time < self.shared.paused_until || time < self.extension.paused_until
    }

    #[inline]
    fn pause_end(&self) -> Option<Nanos> {
        self.is_paused().then(|| self.paused_until())
    }

    #[inline]
    pub(super) fn is_admitting(&self) -> bool {
        !self.shared.is_closed && !self.is_paused()
    }

    #[inline(always)]
    pub(super) fn available_permits(&self, time: Nanos) -> u64 {
        let uncharged = self.algorithm.available(self.usage, time);
        uncharged.saturating_sub(self.extension.held)
    }

    /// Returns the permits that the incoming request must leave available for higher priorities.
    #[inline(always)]
    pub fn count_kept_permits(&self) -> u64 {
        if self.shared.headroom.is_zero() || self.priority > 0 {
            return 0;
        }
        (self.shared.headroom).count_permits(self.current_limit())
    }

    /// Returns the most permits that the incoming request can ever be granted.
    #[inline(always)]
    pub(super) fn max_request(&self) -> u64 {
        self.algorithm.capacity() - self.count_kept_permits()
    }

    /// Returns the permits that the waiters in the queue request.
    #[inline]
    pub fn queued_permits(&self) -> u64 {
        self.queue().map_or(0, WaitQueue::pending_permits)
    }

    /// Whether any waiter is waiting for permits.
    #[inline]
    pub fn has_pending_waiters(&self) -> bool {
        self.queue().is_some_and(WaitQueue::has_pending)
    }

    /// Whether any pending waiter is served before the incoming request.
    #[inline]
    fn has_waiters_ahead(&self) -> bool {
        (self.queue()).is_some_and(|queue| queue.has_waiters_ahead(self.priority, self.order()))
    }
}

/// Requests that do not wait.
impl<W> StateView<'_, W> {
    /// Grants `request` or refuses it, and counts the result.
    ///
    /// # Errors
    /// As for [`check`](Self::check).
    #[inline(always)]
    pub fn try_acquire(&mut self, request: PermitRequest) -> Result<(), Refusal> {
        let result = self.check(request.total());
        match result {
            Ok(()) => self.grant(request),
            Err(_) => self.count_refusal(),
        }
        result
    }

    /// Whether an incoming request for `permits` can be granted now. Zero permits is a probe: it
    /// passes waiters, and succeeds if any permit is free.
    #[inline(always)]
    pub fn can_grant(&self, permits: u64) -> bool {
        (!self.has_waiters_ahead() || permits == 0) && self.has_available(permits.max(1))
    }

    /// Like [`can_grant`](Self::can_grant), for a request that may pass the waiters.
    #[inline(always)]
    pub fn has_available(&self, permits: u64) -> bool {
        let (permits, overflows_with_kept) = permits.overflowing_add(self.count_kept_permits());
        let (required, overflows) = self.extension.held.overflowing_add(permits);
        self.is_admitting()
            && permits <= self.algorithm.capacity()
            && !overflows_with_kept
            && !overflows
            && ((self.algorithm).has_available(self.usage, self.now(), required)
                || self.is_idle_adaptive())
    }

    /// Like [`can_grant`](Self::can_grant), with the reason. It changes nothing.
    ///
    /// # Errors
    /// `Closed`, `TooLarge`, `Paused` or `Exhausted`, in that order of precedence.
    #[inline(always)]
    pub fn check(&self, permits: u64) -> Result<(), Refusal> {
        if self.can_grant(permits) {
            return Ok(());
        }
        let reason = match self.find_permanent_reason(permits) {
            Some(reason) => reason,
            None if self.is_paused() => Reason::Paused,
            None => Reason::Exhausted,
        };
        Err(self.build_refusal(reason, permits))
    }

    /// Returns the refusal of a request for `permits`, with its retry time if `reason` has one.
    #[inline(always)]
    pub fn build_refusal(&self, reason: Reason, permits: u64) -> Refusal {
        use Reason::{Evicted, Exhausted, Paused, QueueFull, TimedOut};
        let retry_delay = match reason {
            Exhausted | Paused | QueueFull | Evicted | TimedOut => {
                self.compute_retry_delay(permits)
            }
            _ => None,
        };
        let capacity = match reason {
            Reason::TooLarge => self.max_request(),
            _ => self.algorithm.capacity(),
        };
        Refusal::from_nanos(reason, retry_delay).with_sizes(permits, capacity)
    }

    /// Charges and holds the permits of a request that [fits](Self::can_grant), and counts it.
    #[inline(always)]
    pub fn grant(&mut self, request: PermitRequest) {
        match self.algorithm.accounting() {
            Accounting::Unlimited => {}
            accounting => {
                let held = request.reserve * u64::from(accounting == Accounting::Charges);
                (self.algorithm).charge(self.usage, self.shared.now, request.total() - held);
                self.extension.held += held;
            }
        }
        self.shared.granted += u64::from(request.total() > 0);
    }

    /// Counts one refused request.
    #[inline]
    pub fn count_refusal(&mut self) {
        self.shared.refused += 1;
    }

    /// Returns the permits of a lease, under [`Accounting::Leases`].
    #[inline(always)]
    pub fn release(&mut self, permits: u64) {
        self.algorithm.release(self.usage, permits);
        self.assign_permits();
    }

    /// Ends a hold of `estimate` and charges `actual`, even beyond the limit. Under
    /// [`Accounting::Leases`] the work has ended by now, so nothing is charged.
    #[inline(always)]
    pub fn settle(&mut self, estimate: u64, actual: u64) {
        self.extension.held = (self.extension.held.checked_sub(estimate))
            .expect("`estimate` exceeds the permits that are held");
        if self.algorithm.accounting() == Accounting::Charges {
            self.algorithm.charge(self.usage, self.shared.now, actual);
            self.apply_lockout();
        }
        self.assign_permits();
    }

    /// Returns the reason, if there is one, that no amount of waiting would remove.
    #[inline]
    pub(super) fn find_permanent_reason(&self, permits: u64) -> Option<Reason> {
        if self.shared.is_closed {
            Some(Reason::Closed)
        } else {
            (permits > self.max_request()).then_some(Reason::TooLarge)
        }
    }

    /// Returns the time until an incoming request for `permits` fits, if the waiters ahead are
    /// served and every hold is charged now.
    #[inline(always)]
    fn compute_retry_delay(&self, permits: u64) -> Option<Nanos> {
        let (algorithm, now, held) = (self.algorithm, self.now(), self.extension.held);
        let permits_ahead = (self.queue()).map_or(0, |queue| {
            queue.count_permits_ahead(self.priority, self.order())
        });
        let required = (permits_ahead.saturating_add(permits.max(1)))
            .saturating_add(self.count_kept_permits());
        let ready_at = match required.checked_add(held) {
            // Held permits that are available would be granted at once, so the sum is equivalent.
            Some(sum) if held == 0 || algorithm.has_available(self.usage, now, held) => {
                algorithm.ready_at(self.usage, now, sum)
            }
            _ => algorithm.ready_at_after_charge(self.usage, now, held, required),
        };
        (ready_at.max(self.pause_end())).map(|retry_at| retry_at.saturating_sub(now))
    }
}
