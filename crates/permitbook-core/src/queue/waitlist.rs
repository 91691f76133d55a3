//! The wait queue without a local algorithm.

use alloc::vec::Vec;

use super::{Order, Phase, QueueConfig, WaitQueue, WaiterId};
use crate::priority::RequestClass;
use crate::time::{NEVER, saturate};

/// The wait queue of a limiter whose permits are counted elsewhere, such as in a database. It
/// bounds and orders waiters as a [`LimiterState`](crate::LimiterState) does, and keeps a `T` for
/// each.
///
/// A waiter is *pending*, or set aside. Only pending waiters are ordered and count towards the bound.
pub struct Waitlist<T>(WaitQueue<T>);

/// The pending waiters of one priority, from [`Waitlist::list_levels`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PriorityLevel {
    /// Their priority.
    pub priority: u8,
    /// The permits that they request in total.
    pub permits: u64,
    /// The one that would be served first if they had one tenant.
    pub first: WaiterId,
    /// The one that would be served last.
    pub last: WaiterId,
}

impl<T> Default for Waitlist<T> {
    fn default() -> Self {
        Self(WaitQueue::default())
    }
}

impl<T> Waitlist<T> {
    /// Whether there is no waiter, pending or not.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The permits that the pending waiters request.
    pub fn pending_permits(&self) -> u64 {
        self.0.pending_permits()
    }

    /// Returns the permits of the waiters that an incoming request of `priority` may not pass.
    pub fn count_permits_ahead(&self, priority: u8, order: Order) -> u64 {
        self.0.count_permits_ahead(priority, order)
    }

    /// Whether a request for `permits` may be [pushed](Self::push).
    pub fn can_push(&self, permits: u64, class: RequestClass, config: QueueConfig) -> bool {
        self.0.can_admit(permits, class, &config)
    }

    /// Adds a pending waiter, ordered by its `class` and by `sequence`, which no other waiter may
    /// have. To stay within the bound, it sets other waiters aside and passes them to `evict`.
    pub fn push(
        &mut self,
        sequence: u64,
        permits: u64,
        class: RequestClass,
        value: T,
        config: QueueConfig,
        mut evict: impl FnMut(&mut T),
    ) -> WaiterId {
        while let Some(victim) = self.0.find_victim(permits, class, &config) {
            let (waiter, _) = self.0.set_phase(victim, Phase::Suspended);
            waiter.waker.as_mut().map(&mut evict);
        }
        let id = self.0.push(sequence, permits, NEVER, Some(value));
        if self.0.has_scheduler() || class != RequestClass::default() {
            self.0.schedule(id.index(), class);
        }
        id
    }

    /// Returns the pending waiter that is served next.
    pub fn peek(&mut self, order: Order) -> Option<WaiterId> {
        self.0.head(order).map(|index| self.get_id(index))
    }

    /// Returns the pending waiters that are served next, for as long as `take` accepts their permits.
    pub fn peek_while(&mut self, order: Order, mut take: impl FnMut(u64) -> bool) -> Vec<WaiterId> {
        let mut ids = Vec::new();
        if let Some(scheduler) = &mut self.0.scheduler {
            let mut indices = Vec::new();
            scheduler.visit_in_order(order, |index| {
                let is_taken = take(self.0.waiters[index].permits);
                indices.extend(is_taken.then_some(index));
                is_taken
            });
            ids.extend(indices.into_iter().map(|index| self.get_id(index)));
            return ids;
        }
        while let Some(id) = self
            .peek(order)
            .filter(|id| take(self.0.waiters[id.index()].permits))
        {
            self.set_pending(id, false);
            ids.push(id);
        }
        ids.iter().for_each(|id| self.set_pending(*id, true));
        ids
    }

    /// Returns the first `count` pending waiters by priority and `order`, ignoring their tenants.
    /// Returns `None` if the queue has no priorities or tenants, so that this is the order of service.
    pub fn peek_by_arrival(&self, order: Order, count: usize) -> Option<Vec<WaiterId>> {
        let levels = self.0.scheduler.as_ref()?.list_levels(order);
        let indices = levels.flat_map(|(_, _, indices)| indices).take(count);
        Some(indices.map(|index| self.get_id(index)).collect())
    }

    /// Returns the priorities that have pending waiters, highest first.
    pub fn list_levels(&mut self, order: Order) -> Vec<PriorityLevel> {
        let Some(scheduler) = &self.0.scheduler else {
            let ends = self.peek(order).zip(self.peek(order.reverse()));
            return Vec::from_iter(ends.map(|(first, last)| PriorityLevel {
                priority: 0,
                permits: self.pending_permits(),
                first,
                last,
            }));
        };
        let levels = (scheduler.list_levels(order)).zip(scheduler.list_levels(order.reverse()));
        let summaries =
            levels.filter_map(|((priority, permits, mut forward), (.., mut backward))| {
                Some(PriorityLevel {
                    priority,
                    permits: saturate(permits),
                    first: self.get_id(forward.next()?),
                    last: self.get_id(backward.next()?),
                })
            });
        summaries.collect()
    }

    /// Sets a waiter aside because it has been given its permits, which count towards its tenant's
    /// share. It ignores a removed waiter.
    pub fn mark_assigned(&mut self, id: WaiterId) {
        if self.0.get_mut(id).is_some() {
            self.0.set_phase(id.index(), Phase::Assigned);
        }
    }

    /// Returns the waiters, pending or not, whose permits match `predicate`, oldest first.
    pub fn select(&self, predicate: impl Fn(u64) -> bool) -> Vec<WaiterId> {
        let indices = self.0.select(|waiter| predicate(waiter.permits));
        (indices.into_iter().map(|index| self.get_id(index))).collect()
    }

    /// Sets a waiter aside, or returns it to its position. It ignores a removed waiter.
    pub fn set_pending(&mut self, id: WaiterId, is_pending: bool) {
        if self.0.get_mut(id).is_some() {
            let phase = if is_pending {
                Phase::Pending
            } else {
                Phase::Suspended
            };
            self.0.set_phase(id.index(), phase);
        }
    }

    /// Returns a waiter's value, unless the waiter has been removed.
    pub fn get_mut(&mut self, id: WaiterId) -> Option<&mut T> {
        self.0.get_mut(id)?.waker.as_mut()
    }

    /// Removes a waiter, and returns its value.
    pub fn remove(&mut self, id: WaiterId) -> Option<T> {
        self.0.get_mut(id)?;
        self.0.remove(id.index()).waker
    }

    fn get_id(&self, index: usize) -> WaiterId {
        WaiterId {
            index: index as u32,
            generation: self.0.waiters[index].generation,
        }
    }
}
