//! Keys that come with their limit.

use permitbook::{Chain, Keyed, Limit, PreparedChain, Quota, Reason, Refusal, Tier, WithLimit};

use crate::support::*;

fn consume_under(keyed: &Keyed<u64>, key: u64, limit: &Limit, permits: u64) -> Result<(), Refusal> {
    let chain = Chain::new().take(keyed.key_with_limit(&key, limit), permits);
    chain.try_acquire().map(drop)
}

#[test]
fn a_requested_limit_keeps_usage_as_set_key_limit_does() {
    let limits = || [3, 10, 40].into_iter().flat_map(|n| timed_kinds(n, MINUTE));
    for (old, new) in limits().flat_map(|old| limits().map(move |new| (old.clone(), new))) {
        let (keyed, clock) = keyed(Limit::per_minute(10));
        let permits = old.capacity() - 1;
        consume_under(&keyed, 1, &old, permits).unwrap();
        keyed.set_key_limit(&2, old.clone()).unwrap();
        keyed.try_consume(&2, permits).unwrap();
        clock.advance(secs(7));
        drop(keyed.key_with_limit(&1, &new));
        keyed.set_key_limit(&2, new.clone()).unwrap();
        for _ in 0..8 {
            let quota = keyed.quota(&WithLimit::new(&1, &new));
            assert_eq!(quota, keyed.quota(&2), "{old} to {new}");
            clock.advance(secs(20));
        }
    }
}

#[test]
fn a_key_with_a_requested_limit_is_evicted() {
    let clock = permitbook::ManualClock::new();
    let builder = Keyed::builder(Limit::per_minute(1)).max_keys(1);
    let keyed = builder.clock(clock.clone()).build().unwrap();
    let plan = Limit::per_minute(5);
    consume_under(&keyed, 1, &plan, 5).unwrap();
    let result = consume_under(&keyed, 2, &plan, 5);
    assert_eq!(reason(result), Reason::TooManyKeys);
    clock.advance(MINUTE);
    consume_under(&keyed, 2, &plan, 5).unwrap();
    assert_eq!(keyed.quota(&1).limit, 1);
}

#[test]
fn an_override_takes_precedence_and_its_removal_keeps_usage() {
    let (keyed, _clock) = keyed(Limit::per_second(1));
    let plan = Limit::per_day(50);
    keyed.set_key_limit(&1, Limit::per_day(100)).unwrap();
    consume_under(&keyed, 1, &plan, 30).unwrap();
    assert_eq!(keyed.quota(&1).remaining, 70);
    assert!(keyed.remove_key_limit(&WithLimit::new(&1, &plan)));
    assert_eq!(keyed.quota(&1).remaining, 20);
}

#[test]
fn the_default_limit_returns_a_key_to_the_default() {
    let (default, plan) = (Limit::per_minute(10), Limit::per_minute(50));
    let (keyed, _clock) = keyed(default.clone());
    for key in [1, 2] {
        consume_under(&keyed, key, &plan, 4).unwrap();
    }
    consume_under(&keyed, 1, &default, 1).unwrap();
    keyed.set_limit(Limit::per_minute(20)).unwrap();
    assert_eq!([1, 2].map(|key| keyed.quota(&key).remaining), [15, 46]);

    // The same limit is no longer the default, and the plan becomes it.
    consume_under(&keyed, 1, &default, 1).unwrap();
    keyed.set_limit(plan.clone()).unwrap();
    consume_under(&keyed, 2, &plan, 1).unwrap();
    keyed.set_limit(Limit::per_minute(30)).unwrap();
    assert_eq!([1, 2].map(|key| keyed.quota(&key).remaining), [4, 25]);
}

#[test]
fn an_invalid_or_incompatible_limit_is_refused_and_changes_nothing() {
    let (keyed, _clock) = keyed(Limit::per_minute(10));
    keyed.try_consume(&1, 4).unwrap();
    for limit in [Limit::per_minute(0), Limit::concurrency(5)] {
        for key in [1, 2] {
            let result = consume_under(&keyed, key, &limit, 1);
            assert_eq!(reason(result), Reason::InvalidTier);
        }
    }
    assert_eq!((keyed.len(), keyed.quota(&1).remaining), (1, 6));
}

#[test]
fn a_requested_limit_replaces_the_tier_function() {
    let builder = Keyed::builder(Limit::per_hour(10)).tiers(|_| Tier::Exempt);
    let (keyed, plan) = (builder.build().unwrap(), Limit::per_hour(2));
    assert_eq!(keyed.quota(&WithLimit::new(&1, &plan)).remaining, 2);
    assert!(keyed.is_empty());
    consume_under(&keyed, 1, &plan, 2).unwrap();
    let result = consume_under(&keyed, 1, &plan, 1);
    assert_eq!(reason(result), Reason::Exhausted);
}

#[test]
fn an_upgrade_serves_the_waiters_and_keeps_the_leases() {
    let (keyed, _clock) = keyed(Limit::concurrency(1));
    let lease = keyed.try_acquire(&1, 1).unwrap();
    let mut waiter = queue(keyed.acquire(&1, 1));
    let upgrade = Limit::concurrency(3);
    let (_, quota) = keyed.try_acquire_with_quota(&WithLimit::new(&1, &upgrade), 0);
    assert_eq!(quota.remaining, 1);
    assert!(waiter.is_granted());
    drop((lease, waiter));
    assert_eq!(keyed.quota(&1).remaining, 3);
}

#[test]
fn a_prepared_chain_takes_keys_with_limits() {
    let (first, clock) = keyed(Limit::per_minute(1));
    let second = keyed_on(&clock, Limit::per_hour(1));
    let (minute, hour) = (Limit::per_minute(5), Limit::per_hour(50));
    let keys = [&WithLimit::new(&1, &minute), &WithLimit::new(&1, &hour)];
    let mut quotas = [Quota::default(); 2];

    let sole = PreparedChain::builder().take(&first).build().unwrap();
    drop(sole.try_acquire(&keys[..1], &[2]).unwrap());
    let both = PreparedChain::builder().take(&first).take(&second);
    let both = both.build().unwrap();
    drop(
        both.try_acquire_with_quotas(&keys, &[2, 2], &mut quotas)
            .unwrap(),
    );
    assert_eq!(quotas.map(|quota| quota.remaining), [1, 48]);
}
