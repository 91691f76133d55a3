//! Orders the pending waiters by priority, and fairly among the tenants of each priority.
//!
//! A queue has a scheduler only from its first waiter with a priority or a tenant until it is empty.
//!
//! Fairness is self-clocked fair queueing. A waiter's *cost* is its permits divided by its weight.
//! Each tenant has a *start tag*, and its first waiter a *finish tag*: the start tag plus its cost.
//! The smallest finish tag is served, and becomes both the tenant's start tag and the virtual time.
//! A tenant that starts to wait has the virtual time as its start tag. No start tag exceeds the
//! virtual time, so a tenant with no waiter owes nothing, and its record can be removed.

use alloc::collections::{BTreeMap, BTreeSet, BinaryHeap};
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::ops::Bound::{Excluded, Unbounded};

use super::Order;
use crate::priority::{RequestClass, Tenant};

/// The number of fractional bits in costs and tags.
const COST_SCALE_BITS: u32 = 24;

/// A pending waiter.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) index: usize,
    pub(super) sequence: u64,
    pub(super) permits: u64,
    /// Its tenant has been charged for it, so it returns ahead of the other tenants.
    pub(super) was_assigned: bool,
}

pub(super) struct Scheduler {
    /// The order for which the keys of every level's sets were computed.
    order: Order,
    /// By waiter index. It is the default beyond its length.
    classes: Vec<RequestClass>,
    /// The priorities that have a pending waiter.
    levels: BTreeMap<u8, Level>,
}

/// The pending waiters of one priority.
#[derive(Default)]
struct Level {
    virtual_time: u128,
    permits: u128,
    /// Waiter indices by sequence number.
    arrivals: BTreeMap<u64, usize>,
    backlogs: BTreeMap<u64, Backlog>,
    /// The first waiter of each tenant.
    heads: BTreeSet<HeadKey>,
    /// The last waiter of each tenant.
    tails: BTreeSet<TailKey>,
}

/// The pending waiters of one tenant at one priority.
struct Backlog {
    start_tag: u128,
    permits: u128,
    /// By sequence number.
    waiters: BTreeMap<u64, Queued>,
}

#[derive(Clone, Copy)]
struct Queued {
    index: usize,
    /// Zero if it has been charged.
    cost: u128,
}

/// The smallest is served next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HeadKey {
    finish_tag: u128,
    rank: u64,
    index: usize,
}

/// The largest is evicted next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TailKey {
    tenant_permits: u128,
    rank: u64,
    index: usize,
}

impl Order {
    /// Maps sequence numbers so that the smallest is served first. It is its own inverse.
    pub(super) fn rank(self, sequence: u64) -> u64 {
        match self {
            Self::OldestFirst => sequence,
            Self::NewestFirst => !sequence,
        }
    }

    /// Takes the item that is served first from `items`, which are sorted oldest first.
    fn take_next<T>(self, items: &mut impl DoubleEndedIterator<Item = T>) -> Option<T> {
        match self {
            Self::OldestFirst => items.next(),
            Self::NewestFirst => items.next_back(),
        }
    }
}

impl HeadKey {
    fn new(start_tag: u128, (sequence, waiter): (&u64, &Queued), order: Order) -> Self {
        Self {
            finish_tag: match waiter.cost {
                0 => 0,
                cost => start_tag.saturating_add(cost),
            },
            rank: order.rank(*sequence),
            index: waiter.index,
        }
    }
}

impl Backlog {
    /// Returns `None` if it has no waiter.
    fn compute_keys(&self, order: Order) -> Option<(HeadKey, TailKey)> {
        let first = order.take_next(&mut self.waiters.iter())?;
        let (sequence, last) = order.reverse().take_next(&mut self.waiters.iter())?;
        let tail = TailKey {
            tenant_permits: self.permits,
            rank: order.rank(*sequence),
            index: last.index,
        };
        Some((HeadKey::new(self.start_tag, first, order), tail))
    }

    /// Returns the waiter that is served after the one with `sequence`.
    fn find_successor(&self, sequence: u64, order: Order) -> Option<(&u64, &Queued)> {
        order.take_next(&mut self.waiters.range(match order {
            Order::OldestFirst => (Excluded(sequence), Unbounded),
            Order::NewestFirst => (Unbounded, Excluded(sequence)),
        }))
    }
}

impl Level {
    /// Applies `change` to the backlog of `tenant_id`, which exists only while it has waiters.
    fn update_backlog(&mut self, tenant_id: u64, order: Order, change: impl FnOnce(&mut Backlog)) {
        let backlog = self.backlogs.entry(tenant_id).or_insert(Backlog {
            start_tag: self.virtual_time,
            permits: 0,
            waiters: BTreeMap::new(),
        });
        if let Some((head, tail)) = backlog.compute_keys(order) {
            self.heads.remove(&head);
            self.tails.remove(&tail);
        }
        self.permits -= backlog.permits;
        change(backlog);
        self.permits += backlog.permits;
        self.virtual_time = self.virtual_time.max(backlog.start_tag);
        if let Some((head, tail)) = backlog.compute_keys(order) {
            self.heads.insert(head);
            self.tails.insert(tail);
        } else {
            self.backlogs.remove(&tenant_id);
        }
    }
}

impl Scheduler {
    pub(super) fn new() -> Self {
        Self {
            order: Order::default(),
            classes: Vec::new(),
            levels: BTreeMap::new(),
        }
    }

    pub(super) fn get_class(&self, index: usize) -> RequestClass {
        self.classes.get(index).copied().unwrap_or_default()
    }

    /// Sets the class of a waiter that is not linked.
    pub(super) fn set_class(&mut self, index: usize, class: RequestClass) {
        if index >= self.classes.len() {
            self.classes.resize(index + 1, RequestClass::default());
        }
        self.classes[index] = class;
    }

    /// Adds a waiter that has become pending.
    pub(super) fn link(&mut self, member: Member) {
        let RequestClass { priority, tenant } = self.get_class(member.index);
        let unpaid_permits = u128::from(member.permits) * u128::from(!member.was_assigned);
        let waiter = Queued {
            index: member.index,
            cost: (unpaid_permits << COST_SCALE_BITS) / u128::from(tenant.weight.get()),
        };
        let level = self.levels.entry(priority).or_default();
        level.arrivals.insert(member.sequence, member.index);
        level.update_backlog(tenant.id, self.order, |backlog| {
            backlog.permits += u128::from(member.permits);
            backlog.waiters.insert(member.sequence, waiter);
        });
    }

    /// Removes a waiter that is no longer pending, and charges its tenant if `is_served`.
    pub(super) fn unlink(&mut self, member: Member, is_served: bool) {
        const NOT_LINKED: &str = "every pending waiter is linked";
        let RequestClass { priority, tenant } = self.get_class(member.index);
        let level = self.levels.get_mut(&priority).expect(NOT_LINKED);
        level.arrivals.remove(&member.sequence);
        level.update_backlog(tenant.id, self.order, |backlog| {
            let waiter = backlog.waiters.remove(&member.sequence).expect(NOT_LINKED);
            backlog.permits -= u128::from(member.permits);
            if is_served {
                backlog.start_tag = backlog.start_tag.saturating_add(waiter.cost);
            }
        });
        if level.arrivals.is_empty() {
            self.levels.remove(&priority);
        }
    }

    /// Returns the index of the waiter to serve next.
    #[inline(never)]
    pub(super) fn find_head(&mut self, order: Order) -> Option<usize> {
        self.set_order(order);
        Some(self.levels.last_key_value()?.1.heads.first()?.index)
    }

    /// Returns the permits of the waiters that an incoming request of `priority` may not pass.
    ///
    /// Even a newest-first queue lets it pass no named tenant of its own priority. Otherwise one
    /// tenant's small requests would take each permit that another's large request is waiting for.
    #[inline(never)]
    pub(super) fn count_permits_ahead(&self, priority: u8, order: Order) -> u128 {
        let is_ahead = |&(&other, level): &(&u8, &Level)| {
            let has_named_tenant = || level.backlogs.keys().any(|&id| id != Tenant::ANONYMOUS.id);
            other > priority || order == Order::OldestFirst || has_named_tenant()
        };
        let levels = self.levels.range(priority..).filter(is_ahead);
        levels.map(|(_, level)| level.permits).sum()
    }

    /// Whether a request may evict waiters with at least `excess` permits.
    ///
    /// It may evict any lower priority. At its own priority, a newest-first queue lets it evict any
    /// waiter. An oldest-first queue lets it evict only what other tenants have beyond the permits
    /// that its own tenant would have.
    pub(super) fn can_evict(
        &self,
        excess: u128,
        permits: u64,
        class: RequestClass,
        order: Order,
    ) -> bool {
        let lower_levels = self.levels.range(..class.priority);
        let mut evictable: u128 = lower_levels.map(|(_, level)| level.permits).sum();
        let Some(level) = self.levels.get(&class.priority) else {
            return evictable >= excess;
        };
        if order == Order::NewestFirst {
            return evictable + level.permits >= excess;
        }
        let own_backlog = level.backlogs.get(&{ class.tenant.id });
        let own_permits = own_backlog.map_or(0, |backlog| backlog.permits) + u128::from(permits);
        for tail in level.tails.iter().rev() {
            if evictable >= excess || tail.tenant_permits <= own_permits {
                break;
            }
            evictable += tail.tenant_permits - own_permits;
        }
        evictable >= excess
    }

    /// Returns the index of the waiter to evict for a request: in the lowest priority, the last
    /// waiter of the tenant that has the most permits queued, counting the request's own.
    pub(super) fn find_victim(
        &mut self,
        permits: u64,
        class: RequestClass,
        order: Order,
    ) -> Option<usize> {
        self.set_order(order);
        let (&priority, level) = self.levels.first_key_value()?;
        let largest = level.tails.last()?;
        let own_tail = (level.backlogs.get(&{ class.tenant.id }))
            .filter(|_| priority == class.priority)
            .filter(|own| own.permits + u128::from(permits) >= largest.tenant_permits)
            .and_then(|own| own.compute_keys(order));
        Some(own_tail.map_or(largest.index, |(_, tail)| tail.index))
    }

    /// Passes each waiter's index to `visit` in the order of service, until that returns false.
    pub(super) fn visit_in_order(&mut self, order: Order, mut visit: impl FnMut(usize) -> bool) {
        self.set_order(order);
        for level in self.levels.values().rev() {
            let mut heads = level.heads.iter().copied().peekable();
            // The next waiter of each tenant that has been visited, with that tenant's start tag.
            let mut successors = BinaryHeap::<Reverse<(HeadKey, u128)>>::new();
            let get_backlog =
                |key: &HeadKey| &level.backlogs[&{ self.get_class(key.index).tenant.id }];
            loop {
                let is_next =
                    |head: &HeadKey| successors.peek().is_none_or(|next| *head < next.0.0);
                let (key, start_tag) = if let Some(head) = heads.next_if(is_next) {
                    (head, get_backlog(&head).start_tag)
                } else if let Some(Reverse(successor)) = successors.pop() {
                    successor
                } else {
                    break;
                };
                if !visit(key.index) {
                    return;
                }
                let start_tag = start_tag.max(key.finish_tag);
                if let Some(next) = get_backlog(&key).find_successor(order.rank(key.rank), order) {
                    successors.push(Reverse((HeadKey::new(start_tag, next, order), start_tag)));
                }
            }
        }
    }

    /// Returns each priority, highest first, with its permits and its waiters' indices in `order`.
    pub(super) fn list_levels(
        &self,
        order: Order,
    ) -> impl Iterator<Item = (u8, u128, impl Iterator<Item = usize>)> {
        self.levels.iter().rev().map(move |(&priority, level)| {
            let mut arrivals = level.arrivals.values().copied();
            let indices = core::iter::from_fn(move || order.take_next(&mut arrivals));
            (priority, level.permits, indices)
        })
    }

    /// Recomputes every key if the queue's order has been changed.
    fn set_order(&mut self, order: Order) {
        if core::mem::replace(&mut self.order, order) != order {
            for level in self.levels.values_mut() {
                let backlogs = level.backlogs.values();
                let keys = backlogs.filter_map(|backlog| backlog.compute_keys(order));
                (level.heads, level.tails) = keys.unzip();
            }
        }
    }
}
