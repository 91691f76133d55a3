//! A user's algorithm is a full limiter.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use permitbook::{Algorithm, Chain, Keyed, Limit, ManualClock, Nanos, Reason};

use crate::support::*;

const DAY: Nanos = 24 * 3600 * 1_000_000_000;

/// An allowance that is renewed on multiples of `period`, with only the required methods.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub size: u64,
    pub period: Nanos,
}

#[derive(Clone)]
pub struct Spent {
    period: u64,
    permits: u64,
}

impl Algorithm for Allowance {
    type State = Spent;

    fn capacity(&self) -> u64 {
        self.size
    }

    fn start(&self, now: Nanos) -> Spent {
        let period = now / self.period;
        Spent { period, permits: 0 }
    }

    fn advance(&self, spent: &mut Spent, now: Nanos) {
        let passed = now / self.period - spent.period;
        spent.period += passed;
        spent.permits = spent.permits.saturating_sub(passed * self.size);
    }

    fn available(&self, spent: &Spent, _: Nanos) -> u64 {
        self.size.saturating_sub(spent.permits)
    }

    fn charge(&self, spent: &mut Spent, _: Nanos, permits: u64) {
        assert!(permits > 0, "the trait promises at least 1");
        spent.permits += permits;
    }

    fn ready_at(&self, spent: &Spent, permits: u64) -> Option<Nanos> {
        assert!(permits > 0, "the trait promises at least 1");
        let periods = (spent.permits + permits - 1) / self.size;
        Some((spent.period + periods) * self.period)
    }
}

fn daily(size: u64) -> Limit {
    Limit::custom(Allowance { size, period: DAY })
}

/// Slots of which a user's code counts the leases. Taking 13 at once panics.
struct Unlucky;

impl Algorithm for Unlucky {
    type State = u64;

    fn capacity(&self) -> u64 {
        20
    }

    fn start(&self, _: Nanos) -> u64 {
        0
    }

    fn advance(&self, _: &mut u64, _: Nanos) {}

    fn available(&self, out: &u64, _: Nanos) -> u64 {
        20 - out
    }

    fn charge(&self, out: &mut u64, _: Nanos, permits: u64) {
        if permits == 13 {
            resume_unwind(Box::new("on purpose"));
        }
        *out += permits;
    }

    fn ready_at(&self, _: &u64, _: u64) -> Option<Nanos> {
        None
    }

    fn fresh_at(&self, out: &u64) -> Option<Nanos> {
        (*out == 0).then_some(0)
    }

    fn counts_leases(&self) -> bool {
        true
    }

    fn release(&self, out: &mut u64, permits: u64) {
        *out -= permits;
    }
}

#[test]
fn a_custom_limit_has_retry_times_a_queue_and_reservations() {
    let day = secs(24 * 3600);
    let (limiter, clock) = limiter(daily(3));
    assert_eq!(reason(limiter.try_acquire(4)), Reason::TooLarge);
    limiter.try_reserve(1).unwrap().settle(0);
    limiter.try_reserve(1).unwrap().settle(4);
    assert_eq!(retry(limiter.try_acquire(3)), Some(2 * day));
    let mut waiters = [2, 1].map(|permits| queue(limiter.acquire(permits)));
    assert_eq!(grant_times(&clock, &mut waiters), [day, 2 * day]);
}

#[test]
fn a_custom_limit_works_per_key_and_in_a_chain_and_its_keys_are_forgotten() {
    let (users, clock) = keyed(daily(2));
    let site = limiter_on(&clock, daily(300));
    for day in 0..100 {
        let ask = |user| {
            let chain = Chain::new().take(&site, 1).take(users.key(&user), 1);
            chain.try_acquire().is_ok()
        };
        let grants = (0..300).filter(|turn| ask(day * 100 + turn / 3));
        assert_eq!((grants.count(), available(&site)), (200, 100));
        clock.advance(secs(24 * 3600));
    }
    assert!(users.len() <= 2000, "{}", users.len());
}

#[test]
fn a_key_of_a_custom_limit_keeps_its_place_until_it_is_as_good_as_new() {
    let clock = ManualClock::new();
    let builder = Keyed::<u64>::builder(daily(2)).max_keys(1);
    let users = builder.clock(clock.clone()).build().unwrap();
    drop(users.try_acquire(&1, 1).unwrap());
    clock.advance(secs(24 * 3600) - NS);
    assert_eq!(reason(users.try_acquire(&2, 1)), Reason::TooManyKeys);
    clock.advance(NS);
    assert!(users.try_acquire(&2, 1).is_ok());
}

#[test]
fn a_custom_limit_shows_its_capacity_when_debugged() {
    let shown = format!("{:?}", daily(37));
    assert!(shown.contains("capacity: 37"), "{shown}");
}

#[test]
fn a_custom_limit_keeps_what_is_in_use_when_it_replaces_or_is_replaced() {
    let (limiter, _clock) = limiter(Limit::at_most(10, SECOND));
    take(&limiter, 4);
    for (limit, left) in [
        (daily(5), 1),
        (daily(9), 5),
        (Limit::rate(1, SECOND, 20), 16),
    ] {
        limiter.set_limit(limit).unwrap();
        assert_eq!(available(&limiter), left);
    }
}

#[test]
fn setting_the_same_custom_limit_again_keeps_its_whole_state() {
    let limit = daily(3);
    assert!(limit == limit.clone() && limit != daily(3));
    let (limiter, _clock) = limiter(limit.clone());
    limiter.charge(30);
    limiter.set_limit(limit).unwrap();
    assert_eq!(retry(limiter.try_acquire(1)), Some(secs(10 * 24 * 3600)));
}

#[test]
fn a_custom_limit_can_count_leases() {
    let (limiter, _clock) = limiter(Limit::concurrency(30));
    let lease = limiter.try_acquire(15).unwrap();
    limiter.set_limit(Limit::custom(Unlucky)).unwrap();
    let mut waiter = queue(limiter.acquire(6));
    drop(lease);
    assert!(waiter.is_granted());
    assert_eq!(available(&limiter), 14);
}

#[test]
fn a_panic_in_a_custom_algorithm_leaves_the_limiter_usable() {
    let (limiter, clock) = limiter(Limit::custom(Unlucky));
    let keyed = keyed_on(&clock, Limit::custom(Unlucky));
    assert!(catch_unwind(AssertUnwindSafe(|| take(&limiter, 13))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| drop(keyed.try_acquire(&1, 13)))).is_err());
    take(&limiter, 20);
    assert!(keyed.try_acquire(&1, 20).is_ok());
}

#[test]
fn a_custom_limit_cannot_be_empty_or_manual() {
    assert_eq!(daily(0).check().unwrap_err().field(), "capacity");
    assert_eq!(daily(1).manual().check().unwrap_err().field(), "manual");
}
