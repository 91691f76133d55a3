//! Requests that do not wait: their results, retry times, quotas and counters.

use fastrand::Rng;
use permitbook_core::time::NEVER;
use permitbook_core::{Limit, Nanos, Order, PermitRequest, QueueConfig, Quota, Reason};

use crate::support::*;

#[test]
fn the_precedence_of_reasons_is_closed_too_large_paused_exhausted() {
    let mut state = create_exhausted_window(2);
    let check = |state: &mut State| {
        [2, 3].map(|permits| {
            let refusal = state.view().check(permits).unwrap_err();
            assert_eq!(
                (refusal.requested(), refusal.capacity()),
                (Some(permits), Some(2))
            );
            (refusal.reason(), refusal.retry_after_nanos())
        })
    };
    let too_large = (Reason::TooLarge, None);
    assert_eq!(
        check(&mut state),
        [(Reason::Exhausted, Some(999 * MS)), too_large]
    );
    state.view().pause_until(MS + SECOND);
    assert_eq!(
        check(&mut state),
        [(Reason::Paused, Some(SECOND)), too_large]
    );
    state.view().close();
    assert_eq!(check(&mut state), [(Reason::Closed, None); 2]);
}

#[test]
fn every_refusal_is_counted_and_every_grant_except_a_probe() {
    let mut state = State::new(&Limit::concurrency(3)).unwrap();
    let mut view = state.view();
    let results =
        [0, 2, 2, 0, 1, 0, 4].map(|permits| view.try_acquire(PermitRequest::take(permits)).is_ok());
    assert_eq!(results, [true, true, false, true, true, false, false]);
    assert_eq!((view.stats().granted, view.stats().refused), (2, 3));
    assert_eq!(state.shared.decision_count(), 5);
}

#[test]
fn only_a_probe_passes_the_waiters_of_an_oldest_first_queue() {
    for (order, passes) in [(Order::OldestFirst, false), (Order::NewestFirst, true)] {
        let mut state = create_state(&Limit::concurrency(3), 1);
        state.shared.queue_config = QueueConfig::bounded(3, order);
        let mut view = state.view();
        view.enqueue(3, NEVER, None);
        assert_eq!(
            [0, 2, 3].map(|permits| view.can_grant(permits)),
            [true, passes, false]
        );
        assert_eq!(
            [2, 3].map(|permits| view.has_available(permits)),
            [true, false]
        );
        assert_eq!(view.quota().remaining, if passes { 2 } else { 0 });
    }
}

#[test]
fn a_request_does_not_fit_if_its_sum_with_the_holds_overflows() {
    let mut state = create_state(&Limit::per_second(u64::MAX), 0);
    let mut view = state.view();
    view.grant(PermitRequest::reserve(2));
    assert!(view.can_grant(u64::MAX - 2));
    assert_eq!(get_retry_delay(&mut state, u64::MAX), SECOND);
}

#[test]
fn a_quota_has_the_largest_request_that_fits_and_the_time_until_that_grows() {
    type Change = fn(&mut State);
    let cases: [(u64, Change, u64, Option<u64>); 8] = [
        (0, |_| (), 5, None),
        (2, |_| (), 3, Some(9)),
        (5, |_| (), 0, Some(9)),
        (7, |_| (), 0, Some(29)),
        (
            0,
            |state| state.view().grant(PermitRequest::reserve(1)),
            4,
            Some(9),
        ),
        (
            3,
            |state| _ = state.view().enqueue(4, NEVER, None),
            0,
            Some(29),
        ),
        (0, |state| state.view().pause_until(5 * MS), 0, Some(4)),
        (2, |state| state.view().close(), 0, None),
    ];
    for (index, (used_permits, change, remaining, more_in)) in cases.into_iter().enumerate() {
        let mut state = create_state(&Limit::token_bucket(5, 1, millis(10)), used_permits);
        change(&mut state);
        let expected = Quota {
            limit: 5,
            remaining,
            more_in: more_in.map(millis),
        };
        assert_eq!(state.view().quota(), expected, "case {index}");
    }
}

/// Takes each permit in the first nanosecond that it is free, and returns when `permits` are taken.
fn measure_time_to_take(state: &mut State, mut permits: u64) -> Nanos {
    let start = state.shared.now();
    let is_complete = |delay: &Nanos| {
        let mut view = state.at(start + delay);
        let taken = view.stats().available.min(permits);
        view.settle(0, taken);
        permits -= taken;
        permits == 0
    };
    (0..1000).find(is_complete).unwrap()
}

#[test]
fn a_retry_time_assumes_that_holds_are_charged_now_and_waiters_are_served_first() {
    for limit in [
        Limit::token_bucket(5, 2, nanos(7)),
        Limit::fixed_window(5, nanos(13)),
        Limit::sliding_window(5, nanos(13), 4),
        Limit::rate(3, nanos(13), 5),
        Limit::at_most(5, nanos(13)),
    ] {
        for seed in 0..100 {
            let mut rng = Rng::with_seed(seed);
            let [mut state, mut reference] = [(); 2].map(|()| State::new(&limit).unwrap());
            let mut now = 0;
            for _ in 0..3 {
                now += rng.u64(..6);
                let charged = rng.u64(..4);
                state.at(now).settle(0, charged);
                reference.at(now).settle(0, charged);
            }
            let held = rng.u64(..4);
            state.view().grant(PermitRequest::reserve(held));
            reference.view().settle(0, held);
            for _ in 0..rng.u64(1..5) {
                state.view().enqueue(rng.u64(1..=5), NEVER, None);
            }
            let permits = rng.u64(1..=5);
            let total = state.view().queued_permits() + permits;
            let expected = measure_time_to_take(&mut reference, total).max(1);
            assert_eq!(
                get_retry_delay(&mut state, permits),
                expected,
                "{limit}, seed {seed}"
            );
        }
    }
}

#[test]
fn set_time_takes_effect_at_the_next_advance() {
    let mut state = create_exhausted_window(1);
    state.view().set_time(SECOND);
    assert_eq!(state.shared.now(), SECOND);
    assert!(state.at(0).can_grant(1));
}
