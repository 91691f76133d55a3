//! The transitions of a waiter, from joining the queue to its grant or refusal.

use super::parts::{Extension, PermitRequest};
use super::view::{COMMIT_TIMEOUT, StateView, WaiterStatus};
use crate::priority::{RequestClass, Tenant};
use crate::queue::{Order, Phase, WaitQueue, Waiter, WaiterId};
use crate::refusal::{Reason, Refusal};
use crate::time::{NEVER, Nanos};

/// Requests that wait. A method that takes a [`WaiterId`] panics if that waiter has been removed.
impl<W> StateView<'_, W> {
    /// Checks whether a request could be granted by `deadline` if no waiter or hold came first.
    ///
    /// # Errors
    /// `Closed`, `TooLarge` or `TimedOut`. A probe never waits, so its result is that of `check`.
    #[inline(always)]
    pub fn check_preconditions(&self, permits: u64, deadline: Nanos) -> Result<(), Refusal> {
        if permits == 0 {
            return self.check(0);
        }
        let reason = match self.find_permanent_reason(permits) {
            Some(reason) => reason,
            None if deadline != NEVER
                && let required = permits + self.count_kept_permits()
                && let Some(ready_at) =
                    self.algorithm.ready_at(self.usage, self.now(), required)
                && ready_at.max(self.paused_until()) > deadline =>
            {
                Reason::TimedOut
            }
            None => return Ok(()),
        };
        Err(self.build_refusal(reason, permits))
    }

    /// Checks whether a request that cannot be granted now may wait until `deadline`.
    ///
    /// # Errors
    /// As for [`check_preconditions`](Self::check_preconditions), or `QueueFull`.
    #[inline(always)]
    pub fn check_can_enqueue(&self, permits: u64, deadline: Nanos) -> Result<(), Refusal> {
        self.check_can_enqueue_for(Tenant::ANONYMOUS, permits, deadline)
    }

    /// Like [`check_can_enqueue`](Self::check_can_enqueue), for a request of `tenant`.
    ///
    /// # Errors
    /// The same.
    #[inline(always)]
    pub fn check_can_enqueue_for(
        &self,
        tenant: Tenant,
        permits: u64,
        deadline: Nanos,
    ) -> Result<(), Refusal> {
        self.check_preconditions(permits, deadline)?;
        let config = &self.shared.queue_config;
        let fits = match self.queue() {
            Some(queue) => queue.can_admit(permits, self.classify(tenant), config),
            None => config.allows(permits.into()),
        };
        if deadline <= self.now() {
            Err(self.build_refusal(Reason::TimedOut, permits))
        } else if fits {
            Ok(())
        } else {
            Err(self.build_refusal(Reason::QueueFull, permits))
        }
    }

    /// Queues a request that passed [`check_can_enqueue`](Self::check_can_enqueue), and evicts
    /// other waiters if the queue is full.
    #[inline(always)]
    pub fn enqueue(&mut self, permits: u64, deadline: Nanos, waker: Option<W>) -> WaiterId {
        self.enqueue_for(Tenant::ANONYMOUS, permits, deadline, waker)
    }

    /// Like [`enqueue`](Self::enqueue), for a request of `tenant`. If the queue has several
    /// priorities or tenants, the request may be assigned its permits at once.
    #[inline(always)]
    pub fn enqueue_for(
        &mut self,
        tenant: Tenant,
        permits: u64,
        deadline: Nanos,
        waker: Option<W>,
    ) -> WaiterId {
        debug_assert!(permits > 0, "a probe never waits");
        let class = self.classify(tenant);
        if self.needs_scheduler(class) {
            self.may_have_queue = true;
            return (self.reborrow()).enqueue_scheduled(class, permits, deadline, waker);
        }
        if self.order() == Order::NewestFirst {
            self.evict_for(permits, class);
        }
        self.push_waiter(permits, deadline, waker)
    }

    /// Holds permits that [fit](Self::can_grant), for a chain that waits for another link.
    pub fn enqueue_assigned(&mut self, permits: u64, deadline: Nanos) -> WaiterId {
        self.enqueue_assigned_for(Tenant::ANONYMOUS, permits, deadline)
    }

    /// Like [`enqueue_assigned`](Self::enqueue_assigned), for a request of `tenant`.
    pub fn enqueue_assigned_for(
        &mut self,
        tenant: Tenant,
        permits: u64,
        deadline: Nanos,
    ) -> WaiterId {
        let (id, class) = (
            self.push_waiter(permits, deadline, None),
            self.classify(tenant),
        );
        if self.needs_scheduler(class) {
            self.queue_mut().schedule(id.index(), class);
        }
        self.set_phase(id.index(), Phase::Assigned);
        id
    }

    #[inline(always)]
    fn classify(&self, tenant: Tenant) -> RequestClass {
        let priority = self.priority;
        RequestClass { priority, tenant }
    }

    #[inline(always)]
    fn needs_scheduler(&self, class: RequestClass) -> bool {
        class != RequestClass::default() || self.queue().is_some_and(WaitQueue::has_scheduler)
    }

    #[cold]
    fn enqueue_scheduled(
        mut self,
        class: RequestClass,
        permits: u64,
        deadline: Nanos,
        waker: Option<W>,
    ) -> WaiterId {
        self.evict_for(permits, class);
        let id = self.push_waiter(permits, deadline, waker);
        self.queue_mut().schedule(id.index(), class);
        // The new waiter or an eviction may have changed the head to one that fits.
        self.assign_permits();
        id
    }

    #[inline(always)]
    fn evict_for(&mut self, permits: u64, class: RequestClass) {
        while let Some(queue) = &mut self.extension.queue
            && let Some(victim) = queue.find_victim(permits, class, &self.shared.queue_config)
        {
            self.reborrow().reject(victim, Reason::Evicted);
        }
    }

    /// Returns a waiter's status. A waiter that missed its [`COMMIT_TIMEOUT`] returns to its
    /// position in the queue first.
    #[inline(always)]
    pub fn poll_waiter(&mut self, id: WaiterId) -> WaiterStatus {
        if self.waiter_mut(id).phase() == Phase::Suspended {
            self.reborrow().resume_waiter(id.index());
        }
        self.waiter_status(id)
    }

    /// Like [`poll_waiter`](Self::poll_waiter), without changing anything.
    #[inline]
    pub fn waiter_status(&mut self, id: WaiterId) -> WaiterStatus {
        match self.waiter_mut(id).phase() {
            Phase::Pending | Phase::Suspended => WaiterStatus::Pending,
            Phase::Assigned => WaiterStatus::Assigned,
            Phase::Rejected(reason) => WaiterStatus::Rejected(reason),
        }
    }

    /// Returns the waiter's waker, which is `None` once it has been woken.
    #[inline]
    pub fn waker_mut(&mut self, id: WaiterId) -> &mut Option<W> {
        &mut self.waiter_mut(id).waker
    }

    /// Grants an assigned waiter its `request`, dated now, and removes it. Returns its waker.
    #[inline(always)]
    pub fn commit(&mut self, id: WaiterId, request: PermitRequest) -> Option<W> {
        let waiter = self.waiter_mut(id);
        assert!(
            waiter.phase() == Phase::Assigned && waiter.permits == request.total(),
            "the waiter was not assigned the permits of `request`"
        );
        let waker = self.take_waiter(id).waker;
        self.grant(request);
        self.apply_lockout();
        waker
    }

    /// Removes a waiter without granting it, and returns its waker. If `is_refused`, its request
    /// is counted as refused, unless it has been already.
    #[inline(always)]
    pub fn remove_waiter(&mut self, id: WaiterId, is_refused: bool) -> Option<W> {
        let waiter = self.take_waiter(id);
        let is_counted = matches!(waiter.phase(), Phase::Rejected(_)) || waiter.is_held_for_chain;
        self.shared.refused += u64::from(is_refused && !is_counted);
        self.assign_permits();
        waiter.waker
    }

    /// Rejects a waiter as `Abandoned`. It does nothing if the waiter has been removed.
    pub fn cancel_waiter(&mut self, id: WaiterId) {
        if self.find_waiter(id).is_some() {
            self.reject(id.index(), Reason::Abandoned);
            self.assign_permits();
        }
    }

    /// Rejects every waiter for `reason`.
    pub fn reject_waiters(&mut self, reason: Reason) {
        for index in self.select_waiters(|_| true) {
            self.reject(index, reason);
        }
    }

    /// Records whether a waiter's chain has moved on to a later link. Such a waiter keeps its
    /// permits beyond the [`COMMIT_TIMEOUT`], and the later link counts any refusal.
    pub fn set_held_for_chain(&mut self, id: WaiterId, is_held_for_chain: bool) {
        self.waiter_mut(id).is_held_for_chain = is_held_for_chain;
        if is_held_for_chain {
            self.queue_mut().set_commit_deadline(id.index(), NEVER);
        }
    }

    /// Starts the [`COMMIT_TIMEOUT`] of a hold whose chain has been woken. It does nothing if the
    /// waiter has been removed.
    pub fn start_commit_timeout(&mut self, id: WaiterId) {
        if (self.find_waiter(id)).is_some_and(|waiter| waiter.phase() == Phase::Assigned) {
            self.update_commit_deadline(id.index());
        }
    }

    #[inline]
    pub(super) fn queue_mut(&mut self) -> &mut WaitQueue<W> {
        let queue = self.extension.queue.as_deref_mut();
        queue.expect("a state with a waiter has a queue")
    }

    #[inline]
    fn waiter_mut(&mut self, id: WaiterId) -> &mut Waiter<W> {
        self.find_waiter(id).expect("the waiter has left the queue")
    }

    #[inline]
    fn find_waiter(&mut self, id: WaiterId) -> Option<&mut Waiter<W>> {
        self.extension.queue.as_mut()?.get_mut(id)
    }

    pub(super) fn select_waiters(
        &self,
        predicate: impl Fn(&Waiter<W>) -> bool,
    ) -> alloc::vec::Vec<usize> {
        (self.queue().map(|queue| queue.select(predicate))).unwrap_or_default()
    }

    #[inline(always)]
    fn push_waiter(&mut self, permits: u64, deadline: Nanos, waker: Option<W>) -> WaiterId {
        self.shared.last_sequence += 1;
        self.may_have_queue = true;
        if self.extension.queue.is_none() {
            self.extension.queue = Some(WaitQueue::allocate());
        }
        let sequence = self.shared.last_sequence;
        self.queue_mut().push(sequence, permits, deadline, waker)
    }

    #[inline(always)]
    fn take_waiter(&mut self, id: WaiterId) -> Waiter<W> {
        self.waiter_mut(id);
        let waiter = self.queue_mut().remove(id.index());
        if waiter.phase() == Phase::Assigned {
            self.extension.held -= waiter.permits;
        }
        waiter
    }

    /// Moves a waiter to `phase`, and keeps `held` equal to the reservations plus the assignments.
    #[inline]
    fn set_phase(&mut self, index: usize, phase: Phase) {
        let (waiter, previous) = self.queue_mut().set_phase(index, phase);
        let permits = waiter.permits;
        if previous == Phase::Assigned {
            self.extension.held -= permits;
        }
        if phase == Phase::Assigned {
            self.extension.held += permits;
        }
    }

    /// Takes a waiter's assignment away. A chain's hold does not count as queued until the chain is
    /// polled, because only its owner can check that there is capacity for another waiter.
    fn unassign(&mut self, index: usize) {
        let phase = if self.queue_mut().waiters[index].is_held_for_chain {
            Phase::Suspended
        } else {
            Phase::Pending
        };
        self.set_phase(index, phase);
    }

    #[inline]
    fn wake(&mut self, index: usize) {
        if let Some(waker) = self.queue_mut().waiters[index].waker.take() {
            self.shared.woken.push(waker);
        }
    }

    #[inline(never)]
    pub(super) fn reject(&mut self, index: usize, reason: Reason) {
        let waiter = &self.queue_mut().waiters[index];
        if !matches!(waiter.phase(), Phase::Rejected(_)) {
            self.shared.refused += u64::from(!waiter.is_held_for_chain);
            self.set_phase(index, Phase::Rejected(reason));
            self.wake(index);
        }
    }

    #[inline(always)]
    pub(super) fn assign_permits(&mut self) {
        self.assign_permits_at(self.now());
    }

    /// Assigns permits to the head of the queue while it fits at `time`.
    #[inline(always)]
    fn assign_permits_at(&mut self, time: Nanos) {
        if self.has_pending_waiters() {
            let available = self.available_permits(time);
            if available > 0 && !self.shared.is_closed && !self.is_paused_at(time) {
                self.reborrow().assign_available(available);
            }
        }
    }

    #[inline(never)]
    fn assign_available(self, mut available: u64) {
        let (order, commit_deadline) = (self.order(), self.compute_commit_deadline());
        let (kept, is_idle_adaptive) = (self.count_kept_permits(), self.is_idle_adaptive());
        let Extension { queue, held, .. } = self.extension;
        if is_idle_adaptive
            && let Some(queue) = queue
            && let Some(head) = queue.head(order)
        {
            let kept = if queue.get_priority(head) > 0 {
                0
            } else {
                kept
            };
            available = available.max(queue.waiters[head].permits + kept);
        }
        while let Some(queue) = queue
            && available > 0
            && let Some(head) = queue.head(order)
            && let Some(remaining) = available.checked_sub(queue.waiters[head].permits)
            && (remaining >= kept || queue.get_priority(head) > 0)
        {
            *held += available - remaining;
            available = remaining;
            if let Some(waker) = queue.set_phase(head, Phase::Assigned).0.waker.take() {
                self.shared.woken.push(waker);
            }
            queue.set_commit_deadline(head, commit_deadline);
        }
    }

    /// Returns the commit deadline of a waiter that is assigned now. Only a timed limit has one.
    #[inline]
    fn compute_commit_deadline(&self) -> Nanos {
        if self.algorithm.is_timed() && !self.algorithm.is_adaptive() {
            self.now() + COMMIT_TIMEOUT
        } else {
            NEVER
        }
    }

    pub(super) fn update_commit_deadline(&mut self, index: usize) {
        let deadline = self.compute_commit_deadline();
        self.queue_mut().set_commit_deadline(index, deadline);
    }

    /// Suspends the waiters that have missed their commit deadline, and processes the timeouts in
    /// the order in which they passed. So a late call rejects no waiter whose permits were due.
    #[inline(never)]
    pub(super) fn expire_waiters(mut self) {
        let now = self.now();
        while let Some((deadline, index)) = self.queue_mut().first_committing()
            && deadline <= now
        {
            self.set_phase(index, Phase::Suspended);
        }
        while let Some((deadline, index)) = self.queue_mut().first_expiration()
            && deadline <= now
        {
            if core::mem::replace(
                &mut self.queue_mut().waiters[index].is_in_grace_period,
                true,
            ) {
                self.reject(index, Reason::TimedOut);
                continue;
            }
            // Every earlier call processed the deadlines up to its time, so the usage has not been
            // advanced beyond `deadline`.
            self.algorithm.advance(self.usage, deadline);
            self.assign_permits_at(deadline);
            if self.queue_mut().waiters[index].phase() == Phase::Pending {
                self.reject(index, Reason::TimedOut);
            } else {
                let last_commit_time = match self.shared.grace_period {
                    0 => deadline,
                    grace_period => now + u64::from(grace_period),
                };
                (self.queue_mut()).set_expiration(index, last_commit_time + 1);
            }
        }
    }

    /// Returns a suspended waiter to its position in the queue.
    ///
    /// If it is then the head, it takes back the permits that went to later waiters and that those
    /// have not committed. Otherwise waiters that are always polled late would pass the permits
    /// around without ever committing them.
    #[cold]
    fn resume_waiter(&mut self, index: usize) {
        self.set_phase(index, Phase::Pending);
        let order = self.order();
        let permits = self.queue_mut().waiters[index].permits;
        self.priority = self.queue_mut().get_priority(index);
        let required = permits.saturating_add(self.count_kept_permits());
        while self.queue_mut().head(order) == Some(index)
            && self.available_permits(self.now()) < required
            && let Some((_, later)) = self.queue_mut().last_committing()
            && self.queue_mut().precedes(index, later, order)
        {
            self.unassign(later);
        }
        self.assign_permits();
    }

    /// Returns every assigned waiter to its position in the queue.
    pub(super) fn requeue_assigned(&mut self) {
        if self.extension.held == 0 {
            return;
        }
        for index in self.select_waiters(|waiter| waiter.phase() == Phase::Assigned) {
            self.unassign(index);
            // Only a chain's hold still has a waker. That chain must now release its later links.
            self.wake(index);
        }
    }
}
