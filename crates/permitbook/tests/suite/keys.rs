//! Limits per key: tiers, one key's own settings, and the queue. See `sweeping` for clean-up.

use permitbook::{Keyed, Limit, ManualClock, Order, Quota, Reason, Tier};

use crate::support::*;

fn left(keyed: &Keyed<u64>, key: u64) -> u64 {
    keyed.stats_of(&key).available
}

#[test]
fn each_key_has_its_own_count_and_the_counters_are_shared() {
    for limit in all_kinds(3, SECOND) {
        let (keyed, _clock) = keyed(limit);
        let _leases = [1, 2].map(|key| keyed.try_acquire(&key, key + 1).unwrap());
        assert_eq!([1, 2, 3].map(|key| left(&keyed, key)), [1, 0, 3]);
        assert_eq!(reason(keyed.try_acquire(&2, 1)), Reason::Exhausted);
        let _waiters = [1, 2].map(|key| queue(keyed.acquire(&key, 2)));
        let stats = keyed.clone().stats();
        assert_eq!((stats.granted, stats.refused, stats.queued), (2, 1, 4));
        assert_eq!((keyed.stats_of(&1).queued, keyed.len()), (2, 2));
    }
}

#[test]
fn a_str_serves_for_a_string_key() {
    let keyed = Keyed::<String>::new(Limit::fixed_window(2, YEAR)).unwrap();
    assert!(keyed.try_acquire("ann", 1).is_ok());
    assert!(keyed.acquire("ann", 1).wait().is_ok());
    assert!(keyed.try_acquire(&String::from("ann"), 1).is_err());
    assert!(keyed.try_acquire("", 2).is_ok());
}

#[test]
fn all_keys_share_the_grid_that_started_when_the_limiter_was_built() {
    let (keyed, clock) = keyed(Limit::fixed_window(1, MINUTE));
    clock.advance(secs(100));
    drop(keyed.try_acquire(&1, 1).unwrap());
    assert_eq!(retry(keyed.try_acquire(&1, 1)), Some(secs(20)));
}

#[test]
fn a_queue_on_one_key_delays_no_other() {
    let (keyed, clock) = keyed(Limit::fixed_window(1, SECOND));
    let _leases = [1, 2].map(|key| keyed.try_acquire(&key, 1).unwrap());
    let mut waiters = [1, 1, 1, 2].map(|key| queue(keyed.acquire(&key, 1)));
    assert!(at_once(keyed.acquire(&3, 1)).is_ok());
    assert_eq!(grant_times(&clock, &mut waiters), [1, 2, 3, 1].map(secs));
    assert_eq!(clock.until_next_timer(), None);
}

#[test]
fn the_queue_limit_is_per_key_and_max_waiters_is_across_keys() {
    let builder = Keyed::<u64>::builder(Limit::concurrency(5)).queue(5, Order::OldestFirst);
    let keyed = builder.max_waiters(2).build().unwrap();
    let [first, _second, _third] = [1, 2, 3].map(|key| keyed.try_acquire(&key, 5).unwrap());
    let mut served = queue(keyed.acquire(&1, 5));
    assert_eq!(reason(at_once(keyed.acquire(&1, 1))), Reason::QueueFull);
    let withdrawn = queue(keyed.acquire(&2, 5));
    assert_eq!(reason(at_once(keyed.acquire(&3, 1))), Reason::QueueFull);
    assert!(at_once(keyed.acquire(&4, 1)).is_ok());

    drop((first, withdrawn));
    assert!(served.is_granted());
    let _room_again = [2, 3].map(|key| queue(keyed.acquire(&key, 1)));
    assert_eq!(reason(at_once(keyed.acquire(&3, 1))), Reason::QueueFull);
    assert_eq!(keyed.stats().refused, 4);
}

fn tiered(clock: &ManualClock) -> Keyed<u64> {
    let tiers = |key: &u64| match key {
        0 => Tier::Exempt,
        100 => Tier::Limit(Limit::fixed_window(100, SECOND)),
        200 => Tier::Limit(Limit::rate(200, SECOND, 200)),
        _ => Tier::Default,
    };
    let builder = Keyed::builder(Limit::fixed_window(2, SECOND)).tiers(tiers);
    builder.clock(clock.clone()).build().unwrap()
}

#[test]
fn tiers_give_keys_different_limits() {
    let clock = ManualClock::new();
    let keyed = tiered(&clock);
    for _ in 0..2 {
        for (key, size) in [(1, 2), (100, 100), (200, 200)] {
            assert_eq!(keyed.quota(&key).limit, size);
            assert_eq!(reason(keyed.try_acquire(&key, size + 1)), Reason::TooLarge);
            let grants = (0..300).filter(|_| keyed.try_acquire(&key, 1).is_ok());
            assert_eq!(grants.count() as u64, size);
        }
        clock.advance(SECOND);
    }
}

#[test]
fn an_exempt_key_is_always_granted_and_never_stored() {
    let keyed = tiered(&ManualClock::new());
    for _ in 0..3 {
        assert!(keyed.try_acquire(&0, u64::MAX).is_ok());
        at_once(keyed.reserve(&0, u64::MAX)).unwrap().settle(9);
    }
    assert_eq!((keyed.quota(&0), keyed.len()), (Quota::UNLIMITED, 0));
    assert_eq!(keyed.stats().granted, 6);
    keyed.close();
    assert_eq!(reason(keyed.try_acquire(&0, 1)), Reason::Closed);
}

#[test]
fn a_new_default_limit_keeps_use_and_leaves_tiers_and_own_limits_alone() {
    let keyed = tiered(&ManualClock::new());
    let window = |limit| Limit::fixed_window(limit, SECOND);
    keyed.set_key_limit(&3, window(30)).unwrap();
    let _leases = [1, 2, 3, 100].map(|key| keyed.try_acquire(&key, 2).unwrap());
    let mut waiter = queue(keyed.acquire(&2, 1));
    keyed.set_limit(window(5)).unwrap();
    assert!(waiter.is_granted());
    let all = [1, 2, 3, 4, 100].map(|key| left(&keyed, key));
    assert_eq!(all, [3, 2, 28, 5, 98]);
}

#[test]
fn the_default_limit_can_change_kind_but_not_to_concurrency() {
    for old in timed_kinds(10, SECOND) {
        for new in timed_kinds(20, MINUTE) {
            let (keyed, _clock) = keyed(old.clone());
            (1..=10).for_each(|key| drop(keyed.try_acquire(&key, key)));
            assert!(keyed.set_limit(Limit::concurrency(1)).is_err());
            assert!(keyed.set_key_limit(&1, Limit::concurrency(1)).is_err());
            keyed.set_limit(new).unwrap();
            assert!((0..=10).all(|key| left(&keyed, key) == 20 - key));
        }
    }
}

#[test]
fn a_keys_own_limit_keeps_its_use_and_stays_until_it_is_removed() {
    let (keyed, clock) = keyed(Limit::fixed_window(5, SECOND));
    drop(keyed.try_acquire(&1, 4).unwrap());
    let upgrade = Limit::fixed_window(50, SECOND);
    keyed.set_key_limit(&1, upgrade).unwrap();
    assert_eq!((left(&keyed, 1), left(&keyed, 2)), (46, 5));
    for key in 2..20_000 {
        clock.advance(MS);
        drop(keyed.try_acquire(&key, 1));
    }
    keyed.reset(&1);
    assert_eq!(left(&keyed, 1), 50);
    drop(keyed.try_acquire(&1, 3).unwrap());
    keyed.remove_key_limit(&1);
    assert_eq!(left(&keyed, 1), 2);
}

#[test]
fn removing_a_keys_own_limit_returns_it_to_its_tier() {
    let keyed = tiered(&ManualClock::new());
    for (key, size) in [(100, 100), (0, u64::MAX)] {
        let penalty = Limit::fixed_window(1, SECOND);
        keyed.set_key_limit(&key, penalty).unwrap();
        assert_eq!(keyed.quota(&key).limit, 1);
        keyed.remove_key_limit(&key);
        assert_eq!(keyed.quota(&key).limit, size);
    }
}

#[test]
fn leases_from_before_a_change_of_limit_still_come_back() {
    let (keyed, _clock) = keyed(Limit::concurrency(5));
    let leases = [1, 2].map(|key| keyed.try_acquire(&key, 4).unwrap());
    keyed.set_key_limit(&1, Limit::concurrency(2)).unwrap();
    keyed.set_limit(Limit::concurrency(3)).unwrap();
    keyed.reset(&2);
    assert_eq!([1, 2].map(|key| left(&keyed, key)), [0, 0]);
    drop(leases);
    assert_eq!([1, 2].map(|key| left(&keyed, key)), [2, 3]);
}

#[test]
fn one_key_can_be_reset() {
    let (keyed, _clock) = keyed(Limit::at_most(2, MINUTE));
    let _leases = [1, 2, 3].map(|key| keyed.try_acquire(&key, 2).unwrap());
    let mut waiter = queue(keyed.acquire(&3, 1));
    for key in [1, 3, 4] {
        keyed.reset(&key);
    }
    assert!(waiter.is_granted());
    assert_eq!([1, 2, 3, 4].map(|key| left(&keyed, key)), [2, 0, 1, 2]);
}

#[test]
fn one_key_can_be_paused_and_the_longer_pause_holds() {
    let (keyed, clock) = keyed(Limit::concurrency(5));
    keyed.pause_key_for(&1, secs(30)).unwrap();
    keyed.pause_key_for(&2, secs(5)).unwrap();
    assert_eq!(reason(keyed.try_acquire(&1, 1)), Reason::Paused);
    assert!(keyed.try_acquire(&3, 1).is_ok());
    keyed.pause_for(secs(10));
    let mut waiters = [1, 2, 3].map(|key| queue(keyed.acquire(&key, 1)));
    assert_eq!(grant_times(&clock, &mut waiters), [30, 10, 10].map(secs));
}

#[test]
fn closing_refuses_the_waiters_of_every_key_and_new_keys() {
    let (keyed, clock) = keyed(Limit::fixed_window(1, SECOND).starting_with(0));
    let mut waiters: Vec<_> = (0..100).map(|key| queue(keyed.acquire(&key, 1))).collect();
    assert!(!keyed.is_closed());
    keyed.close();
    assert!(keyed.is_closed());
    assert!((waiters.iter_mut()).all(|waiter| waiter.reason() == Some(Reason::Closed)));
    assert_eq!(reason(keyed.try_acquire(&100, 1)), Reason::Closed);
    assert_eq!(
        (keyed.stats().refused, clock.until_next_timer()),
        (101, None)
    );
}

#[test]
fn replenish_steps_every_key() {
    let (keyed, _clock) = keyed(Limit::token_bucket(5, 2, SECOND).manual());
    let _leases = [1, 2].map(|key| keyed.try_acquire(&key, 5).unwrap());
    let mut waiter = queue(keyed.acquire(&2, 3));
    assert!(keyed.replenish() && waiter.is_waiting());
    assert!(keyed.replenish() && waiter.is_granted());
    assert_eq!([1, 2, 3].map(|key| left(&keyed, key)), [4, 1, 5]);
}

#[test]
fn a_new_key_can_be_charged_after_the_fact() {
    let (keyed, _clock) = keyed(Limit::fixed_window(10, SECOND));
    keyed.charge(&1, 25).unwrap();
    let (answer, quota) = keyed.try_acquire_with_quota(&1, 6);
    assert_eq!(retry(answer), Some(secs(3)));
    assert_eq!((quota.remaining, quota.more_in), (0, Some(secs(2))));
}

#[test]
fn owned_forms_outlive_the_key_and_the_handle() {
    let keyed = Keyed::<String>::new(Limit::concurrency(1)).unwrap();
    let (lease, request) = {
        let (handle, key) = (keyed.clone(), String::from("ann"));
        let lease = handle.try_acquire(&key, 1).unwrap().into_owned();
        (lease, handle.acquire(&key, 1).into_owned())
    };
    let mut waiter = queue(request);
    drop(lease);
    assert!(waiter.is_granted());
    drop(waiter);
    assert_eq!(keyed.stats_of("ann").available, 1);
}

#[test]
fn dropping_a_lease_refunds_nothing_to_a_key_that_has_since_become_busy() {
    let manual = Limit::fixed_window(10, SECOND).manual();
    for limit in timed_kinds(10, SECOND).into_iter().chain([manual]) {
        let (keyed, _clock) = keyed(limit.clone());
        let lease = keyed.try_acquire(&1, 5).unwrap();
        let _keeps_it_busy = keyed.try_reserve(&1, 1).unwrap();
        drop(keyed.try_acquire(&1, 1).unwrap());
        drop(lease);
        assert!(keyed.try_acquire(&1, 4).is_err(), "{limit:?}");
        assert_eq!(left(&keyed, 1), 3);
    }
}
