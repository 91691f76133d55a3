//! Priorities and fair queueing, by scanning every waiter. No tenant's record is ever removed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use permitbook::Order;

use super::Request;

/// A pending waiter.
#[derive(Clone, Copy)]
pub struct Pending {
    pub id: u64,
    pub request: Request,
    pub was_assigned: bool,
}

/// The tags of self-clocked fair queueing, in quarters of a permit.
#[derive(Default)]
pub struct Tags {
    virtual_times: BTreeMap<u8, u64>,
    starts: BTreeMap<(u8, u8), u64>,
}

fn get_class(request: Request) -> (u8, u8) {
    (request.priority, request.tenant)
}

/// Within a priority and tenant, the smallest is served first.
pub fn compute_rank(id: u64, order: Order) -> i128 {
    match order {
        Order::OldestFirst => id.into(),
        Order::NewestFirst => -i128::from(id),
    }
}

fn sum_permits(pending: &[Pending], predicate: impl Fn(Request) -> bool) -> u64 {
    let requests = pending.iter().map(|waiter| waiter.request);
    requests.filter(|r| predicate(*r)).map(|r| r.permits).sum()
}

fn sum_class_permits(pending: &[Pending], class: (u8, u8)) -> u64 {
    sum_permits(pending, |request| get_class(request) == class)
}

impl Tags {
    /// Call this before `request` joins the `pending` waiters.
    pub fn join(&mut self, request: Request, pending: &[Pending]) {
        if sum_class_permits(pending, get_class(request)) == 0 {
            let virtual_time = self.virtual_times.entry(request.priority).or_default();
            self.starts.insert(get_class(request), *virtual_time);
        }
    }

    pub fn charge(&mut self, request: Request) {
        let finish = self.compute_finish(request);
        self.starts.insert(get_class(request), finish);
        let virtual_time = self.virtual_times.entry(request.priority).or_default();
        *virtual_time = finish.max(*virtual_time);
    }

    fn compute_finish(&self, request: Request) -> u64 {
        self.starts[&get_class(request)] + request.permits * 4 / u64::from(request.weight)
    }

    pub fn find_head(&self, pending: &[Pending], order: Order) -> Option<u64> {
        let is_first_of_class = |waiter: &&Pending| {
            let peers =
                (pending.iter()).filter(|w| get_class(w.request) == get_class(waiter.request));
            peers.map(|w| compute_rank(w.id, order)).min() == Some(compute_rank(waiter.id, order))
        };
        let head = pending
            .iter()
            .filter(is_first_of_class)
            .min_by_key(|waiter| {
                let finish = (!waiter.was_assigned).then(|| self.compute_finish(waiter.request));
                (
                    Reverse(waiter.request.priority),
                    finish,
                    compute_rank(waiter.id, order),
                )
            });
        head.map(|waiter| waiter.id)
    }
}

/// Returns the permits of the waiters that an incoming request of `priority` may not pass.
pub fn count_ahead(pending: &[Pending], priority: u8, order: Order) -> u64 {
    let is_named_peer = |other: Request| other.priority == priority && other.tenant > 0;
    let passes_peers = order == Order::NewestFirst && sum_permits(pending, is_named_peer) == 0;
    sum_permits(pending, |other| {
        other.priority > priority || (other.priority == priority && !passes_peers)
    })
}

/// Returns the permits that `request` may evict.
pub fn count_evictable(pending: &[Pending], request: Request, order: Order) -> u64 {
    let own_permits = sum_class_permits(pending, get_class(request)) + request.permits;
    let at_same_priority = (0..4).map(|tenant| {
        let permits = sum_class_permits(pending, (request.priority, tenant));
        match order {
            Order::OldestFirst => permits.saturating_sub(own_permits),
            Order::NewestFirst => permits,
        }
    });
    at_same_priority.sum::<u64>() + sum_permits(pending, |other| other.priority < request.priority)
}

pub fn find_victim(pending: &[Pending], request: Request, order: Order) -> u64 {
    let victim = pending.iter().max_by_key(|waiter| {
        let class = get_class(waiter.request);
        let is_own = class == get_class(request);
        let permits = sum_class_permits(pending, class) + request.permits * u64::from(is_own);
        (
            Reverse(class.0),
            permits,
            is_own,
            compute_rank(waiter.id, order),
        )
    });
    victim.unwrap().id
}
