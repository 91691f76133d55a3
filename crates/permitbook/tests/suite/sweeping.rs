//! Which keys are forgotten, which are not, and what a full table answers.

use std::ops::Range;

use permitbook::{Chain, Keyed, Limit, ManualClock, Reason};

use crate::support::*;

fn capped(limit: Limit, max_keys: usize) -> (Keyed<u64>, ManualClock) {
    let clock = ManualClock::new();
    let builder = Keyed::builder(limit).max_keys(max_keys);
    (builder.clock(clock.clone()).build().unwrap(), clock)
}

/// Ordinary traffic: one request from each of `keys`, a millisecond apart.
fn visit(keyed: &Keyed<u64>, clock: &ManualClock, keys: Range<u64>) {
    for key in keys {
        drop(keyed.try_acquire(&key, 1).unwrap());
        clock.advance(MS);
    }
}

#[test]
fn a_thousand_new_keys_a_second_leave_a_few_thousand_live() {
    let (keyed, clock) = keyed(Limit::fixed_window(10, SECOND));
    for second in 0..1000 {
        visit(&keyed, &clock, second * 1000..(second + 1) * 1000);
        assert!(keyed.len() <= 5000, "{} at {second} s", keyed.len());
    }
}

#[test]
fn every_kind_forgets_keys_that_have_recovered() {
    for limit in all_kinds(10, ms(100)) {
        let (keyed, clock) = keyed(limit.clone());
        visit(&keyed, &clock, 0..20_000);
        assert!(keyed.len() <= 2000, "{} of {limit:?}", keyed.len());
    }
}

#[test]
fn a_flood_is_forgotten_under_traffic_from_old_keys_alone() {
    let (keyed, clock) = keyed(Limit::fixed_window(100, SECOND));
    (0..50_000).for_each(|key| drop(keyed.try_acquire(&key, 1)));
    assert_eq!(keyed.len(), 50_000);
    clock.advance(SECOND);
    let mut most_at_once = 0;
    for _ in 0..20_000 {
        let before = keyed.len();
        visit(&keyed, &clock, 0..10);
        most_at_once = most_at_once.max(before.saturating_sub(keyed.len()));
    }
    assert!(keyed.len() <= 100, "{}", keyed.len());
    assert!(most_at_once < 25_000, "no call sweeps everything");
}

#[test]
fn a_key_that_would_gain_by_starting_anew_is_never_forgotten() {
    for limit in timed_kinds(10, YEAR) {
        let (keyed, _clock) = keyed(limit);
        (0..10_000).for_each(|key| drop(keyed.try_acquire(&key, 1)));
        assert!((0..10_000).all(|key| keyed.stats_of(&key).available == 9));
    }
}

#[test]
fn a_key_with_a_hold_a_debt_a_pause_or_a_waiter_is_never_forgotten() {
    let (keyed, clock) = keyed(Limit::fixed_window(10, ms(10)));
    let _hold = keyed.try_reserve(&0, 4).unwrap();
    keyed.charge(&1, 1_000_000).unwrap();
    keyed.pause_key_for(&2, YEAR).unwrap();
    drop(keyed.try_acquire(&3, 10));
    let mut polled_late = queue(keyed.acquire(&3, 7));
    visit(&keyed, &clock, 10..20_000);
    assert!(polled_late.is_granted());
    let left = [0, 1, 2, 3].map(|key| keyed.quota(&key).remaining);
    assert_eq!(left, [6, 0, 0, 3]);
}

#[test]
fn a_key_with_a_lease_out_is_never_forgotten() {
    let (keyed, clock) = keyed(Limit::concurrency(1));
    let lease = keyed.try_acquire(&0, 1).unwrap();
    visit(&keyed, &clock, 1..20_000);
    assert_eq!(reason(keyed.try_acquire(&0, 1)), Reason::Exhausted);
    drop(lease);
    assert!(keyed.try_acquire(&0, 1).is_ok());
}

#[test]
fn keys_that_once_had_waiters_holds_or_a_pause_are_forgotten_too() {
    let (keyed, clock) = keyed(Limit::fixed_window(1, ms(100)));
    for key in 0..10_000 {
        let reservation = keyed.try_reserve(&key, 1).unwrap();
        queue(keyed.acquire(&key, 1));
        keyed.pause_key_for(&key, ms(50)).unwrap();
        drop(reservation);
        clock.advance(MS);
    }
    assert!(keyed.len() <= 2000, "{}", keyed.len());
}

#[test]
fn refusals_probes_and_readings_leave_no_key_behind() {
    let (keyed, clock) = keyed(Limit::fixed_window(2, SECOND));
    let spent = limiter_on(&clock, Limit::fixed_window(1, SECOND).starting_with(0));
    assert!(keyed.try_acquire(&1, 3).is_err());
    assert!(at_once(keyed.reserve(&2, 3)).is_err());
    assert!(keyed.try_acquire(&3, 0).is_ok());
    let _ = (keyed.quota(&4), keyed.stats_of(&5));
    let chain = Chain::new().take(keyed.key(&6), 1).take(&spent, 1);
    assert!(chain.try_acquire().is_err());
    keyed.pause_for(SECOND);
    assert!(keyed.try_acquire(&7, 1).is_err());
    assert!(at_once(keyed.acquire(&8, 1).timeout(MS)).is_err());
    assert_eq!(keyed.len(), 0);
}

#[test]
fn a_new_key_has_earned_its_permits_since_the_limiter_was_built() {
    let (keyed, clock) = keyed(Limit::rate(1, SECOND, 5).starting_with(0));
    clock.advance(ms(500));
    assert_eq!(retry(keyed.try_acquire(&1, 2)), Some(ms(1500)));
    clock.advance(ms(1500));
    assert_eq!(keyed.stats().available, 2);
    assert!(keyed.try_acquire(&1, 2).is_ok());
}

#[test]
fn a_full_table_refuses_a_new_key_and_forgives_no_old_one() {
    let (keyed, clock) = capped(Limit::fixed_window(1, MINUTE), 2);
    visit(&keyed, &clock, 1..3);
    for refusal in [
        refusal(keyed.try_acquire(&3, 1)),
        refusal(at_once(keyed.acquire(&3, 1))),
        refusal(Chain::new().take(keyed.key(&3), 1).try_acquire()),
        refusal(keyed.charge(&3, 1)),
        refusal(keyed.pause_key_for(&3, SECOND)),
    ] {
        assert_eq!(refusal.reason(), Reason::TooManyKeys);
    }
    clock.advance(secs(5));
    assert_eq!(reason(keyed.try_acquire(&1, 1)), Reason::Exhausted);
    assert_eq!(keyed.len(), 2);
}

#[test]
fn a_full_table_reclaims_every_recovered_key_before_it_refuses() {
    for limit in timed_kinds(1, SECOND) {
        let (keyed, clock) = capped(limit, 1000);
        for round in 0..3 {
            let keys = round * 2000..(round + 1) * 2000;
            let answers = keys.map(|key| keyed.try_acquire(&key, 1).is_ok());
            assert!(answers.eq((0..2000).map(|place| place < 1000)));
            assert_eq!(keyed.len(), 1000);
            clock.advance(ms(1020));
        }
    }
}

#[test]
fn a_full_table_finds_its_only_recovered_key() {
    let (keyed, clock) = capped(Limit::fixed_window(1, SECOND), 1000);
    (0..1000).for_each(|key| keyed.charge(&key, 1 + key).unwrap());
    for newcomer in 1000..1020 {
        clock.advance(SECOND - NS);
        assert_eq!(reason(keyed.charge(&newcomer, 1)), Reason::TooManyKeys);
        clock.advance(NS);
        keyed.charge(&newcomer, 1000).unwrap();
    }
}

#[test]
fn a_full_table_has_room_as_soon_as_a_key_recovers_without_time() {
    let (slots, _clock) = capped(Limit::concurrency(1), 1);
    let lease = slots.try_acquire(&1, 1).unwrap();
    assert_eq!(reason(slots.try_acquire(&2, 1)), Reason::TooManyKeys);
    drop(lease);
    assert!(slots.try_acquire(&2, 1).is_ok());

    let window = |limit| Limit::token_bucket(limit, limit, MINUTE).manual();
    type Recovery<'a> = &'a dyn Fn(&Keyed<u64>);
    let recoveries: [Recovery; 3] = [
        &|keyed| assert!(keyed.replenish()),
        &|keyed| keyed.reset(&1),
        &|keyed| {
            keyed.set_key_limit(&1, window(7)).unwrap();
            keyed.replenish();
            assert_eq!(reason(keyed.try_acquire(&2, 1)), Reason::TooManyKeys);
            keyed.remove_key_limit(&1);
        },
    ];
    for recover in recoveries {
        let (keyed, _clock) = capped(window(1), 1);
        drop(keyed.try_acquire(&1, 1).unwrap());
        assert_eq!(reason(keyed.try_acquire(&2, 1)), Reason::TooManyKeys);
        recover(&keyed);
        assert!(keyed.try_acquire(&2, 1).is_ok());
    }
}

#[test]
fn a_full_table_has_room_once_a_hold_is_given_up_or_a_faster_limit_has_refilled() {
    let (keyed, clock) = capped(Limit::rate(1, YEAR, 1), 1);
    let reservation = keyed.try_reserve(&1, 1).unwrap();
    assert_eq!(reason(keyed.try_acquire(&2, 1)), Reason::TooManyKeys);
    reservation.settle(0);
    drop(keyed.try_acquire(&2, 1).unwrap());
    assert_eq!(reason(keyed.try_acquire(&3, 1)), Reason::TooManyKeys);
    keyed.set_limit(Limit::rate(1, SECOND, 1)).unwrap();
    clock.advance(SECOND);
    assert!(keyed.try_acquire(&3, 1).is_ok());
}

#[test]
fn a_table_with_room_for_no_key_is_refused_by_name() {
    let builder = Keyed::<u64>::builder(Limit::concurrency(1)).max_keys(0);
    assert_eq!(builder.build().unwrap_err().field(), "max_keys");
}

#[test]
fn the_count_of_keys_stays_within_max_keys_while_they_come_and_go() {
    let (keyed, clock) = capped(Limit::fixed_window(1, MS), 2);
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| visit(&keyed, &clock, 0..30_000));
        while !churn.is_finished() {
            assert!(keyed.len() <= 2);
        }
    });
}
