//! A key's usage under the limits that it had before.

use permitbook::{Limit, WithLimit};

use crate::support::*;

#[test]
fn earlier_usage_follows_its_key_through_eviction_and_compaction() {
    let (keyed, clock) = keyed(Limit::per_second(10));
    let daily = Limit::per_day(1_000);
    for key in 0..50_000 {
        keyed.try_consume(&key, 1).unwrap();
    }
    let moved_keys = || (1..=100).map(|permits| (50_000 + permits, permits));
    for (key, permits) in moved_keys() {
        keyed
            .charge(&WithLimit::new(&key, &daily), permits)
            .unwrap();
        drop(keyed.key_with_limit(&key, &keyed.limit()));
    }
    clock.advance(MINUTE);
    for _ in 0..400_000 {
        _ = keyed.try_consume(&0, 1);
    }
    assert_eq!(keyed.len(), 101);
    for (key, permits) in moved_keys() {
        let quota = keyed.quota(&WithLimit::new(&key, &daily));
        assert_eq!(quota.remaining, 1_000 - permits);
    }
}

#[test]
fn a_key_keeps_the_usage_of_four_earlier_limits() {
    for (change_count, expected) in [(4, 20), (5, 100)] {
        let (keyed, clock) = keyed(Limit::per_day(100));
        keyed.try_consume(&1, 80).unwrap();
        for seconds in 1..=change_count {
            let limit = Limit::at_most(10, secs(seconds));
            keyed.set_limit_reversibly(limit).unwrap();
        }
        clock.advance(MINUTE);
        keyed.set_limit_reversibly(Limit::per_day(100)).unwrap();
        assert_eq!(keyed.quota(&1).remaining, expected);
    }
}
