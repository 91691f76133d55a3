//! The parts of the wait queue that depend on priorities and tenants.
//!
//! Without a [`Scheduler`], every waiter has the default class, and the pending list alone orders them.

use alloc::boxed::Box;

use super::scheduler::{Member, Scheduler};
use super::{Order, Phase, QueueConfig, WaitQueue};
use crate::priority::{RequestClass, Tenant};
use crate::time::saturate;

impl<W> WaitQueue<W> {
    #[inline]
    pub(crate) fn has_scheduler(&self) -> bool {
        self.scheduler.is_some()
    }

    #[inline]
    pub(crate) fn get_priority(&self, index: usize) -> u8 {
        (self.scheduler.as_ref()).map_or(0, |scheduler| scheduler.get_class(index).priority)
    }

    /// Whether any pending waiter is served before an incoming request of `priority`.
    #[inline]
    pub(crate) fn has_waiters_ahead(&self, priority: u8, order: Order) -> bool {
        self.has_pending()
            && if self.has_scheduler() {
                self.count_permits_ahead(priority, order) > 0
            } else {
                order == Order::OldestFirst && priority == 0
            }
    }

    /// Returns the permits of the waiters that an incoming request of `priority` may not pass.
    #[inline]
    pub(crate) fn count_permits_ahead(&self, priority: u8, order: Order) -> u64 {
        match &self.scheduler {
            Some(scheduler) => saturate(scheduler.count_permits_ahead(priority, order)),
            None if order == Order::OldestFirst && priority == 0 => self.pending_permits(),
            None => 0,
        }
    }

    /// Whether a request fits within the bound, once the waiters that it may evict have left.
    #[inline]
    pub(crate) fn can_admit(
        &self,
        permits: u64,
        class: RequestClass,
        config: &QueueConfig,
    ) -> bool {
        self.has_capacity_for(permits, config) || self.can_evict_for(permits, class, *config)
    }

    #[inline(never)]
    fn can_evict_for(&self, permits: u64, class: RequestClass, config: QueueConfig) -> bool {
        let (pending, requested) = (self.lists.pending_permits, u128::from(permits));
        let excess = pending + requested - u128::from(config.max_permits);
        match &self.scheduler {
            Some(scheduler) => scheduler.can_evict(excess, permits, class, config.order),
            None if class.priority > 0 || config.order == Order::NewestFirst => pending >= excess,
            None => class.tenant.id != Tenant::ANONYMOUS.id && pending >= excess + requested,
        }
    }

    /// Returns the next waiter to evict for a request that was [admitted](Self::can_admit), or
    /// `None` once the request fits.
    #[inline]
    pub(crate) fn find_victim(
        &mut self,
        permits: u64,
        class: RequestClass,
        config: &QueueConfig,
    ) -> Option<usize> {
        if self.has_capacity_for(permits, config) {
            return None;
        }
        match &mut self.scheduler {
            Some(scheduler) => scheduler.find_victim(permits, class, config.order),
            None => self.head(config.order.reverse()),
        }
    }

    /// Orders the waiter that was just pushed by its `class`.
    #[inline(never)]
    pub(crate) fn schedule(&mut self, index: usize, class: RequestClass) {
        let mut scheduler = self.scheduler.take().unwrap_or_else(|| {
            let mut scheduler = Box::new(Scheduler::new());
            for earlier in self.select(|waiter| waiter.phase == Phase::Pending) {
                if earlier != index {
                    scheduler.link(self.describe_member(earlier));
                }
            }
            scheduler
        });
        scheduler.set_class(index, class);
        scheduler.link(self.describe_member(index));
        self.scheduler = Some(scheduler);
    }

    /// Updates the scheduler for a waiter that is about to move to `phase`.
    #[cold]
    pub(super) fn reschedule(&mut self, index: usize, phase: Phase) {
        let member = self.describe_member(index);
        let was_pending = self.waiters[index].phase == Phase::Pending;
        match (&mut self.scheduler, was_pending, phase == Phase::Pending) {
            (Some(scheduler), true, false) => scheduler.unlink(member, phase == Phase::Assigned),
            (Some(scheduler), false, true) => scheduler.link(member),
            _ => {}
        }
    }

    /// Updates the scheduler for a waiter that is about to be removed.
    #[cold]
    pub(super) fn unschedule(&mut self, index: usize) {
        if self.waiter_count == 1 {
            self.scheduler = None;
        } else {
            self.reschedule(index, Phase::Suspended);
        }
    }

    fn describe_member(&self, index: usize) -> Member {
        Member {
            index,
            sequence: self.lists.pending.key(index),
            permits: self.waiters[index].permits,
            was_assigned: self.waiters[index].was_assigned,
        }
    }
}
