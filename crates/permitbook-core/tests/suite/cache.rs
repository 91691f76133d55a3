//! What the state computes in advance, so that its caller can skip the lock or the clock.

use permitbook_core::time::NEVER;
use permitbook_core::{
    AnyAlgorithm, CacheBudget, CacheUsage, Limit, Nanos, PermitRequest, Reason, WaiterStatus,
};

use crate::support::*;

#[test]
fn each_kind_has_a_budget_of_its_free_permits_until_time_next_changes_them() {
    let (short, long) = (millis(20), millis(100));
    for (limit, valid_until, leeway, tolerated_delay) in [
        (Limit::concurrency(1000), NEVER, 0, 0),
        (Limit::token_bucket(1000, 1, short), 20 * MS, 20, 0),
        (Limit::fixed_window(1000, long), 100 * MS, 0, 0),
        (
            Limit::fixed_window(1000, long - nanos(1)),
            100 * MS - 1,
            20,
            0,
        ),
        (Limit::fixed_window(1000, long).manual(), NEVER, 20, 0),
        (Limit::sliding_window(1000, long, 4), 25 * MS, 20, 0),
        (Limit::sliding_window(1000, long, 3), 33_333_334, 20, 0),
        (Limit::sliding_window(1000, 4 * long, 4), 100 * MS, 0, 0),
        (Limit::rate(100, long, 1000), 501 * MS, 20, 0),
        (Limit::at_most(1000, 3 * long), MS, 1, 100 * MS),
        (Limit::at_most(16_000, 10 * long), MS, 16, 100 * MS),
        (Limit::custom(MinimalAlgorithm), MS, 0, 0),
        (Limit::custom(CacheableAlgorithm), 7 * MS, 8, 9),
    ] {
        let expected = CacheBudget {
            permits: 500,
            valid_until,
            leeway,
            tolerated_delay,
        };
        let mut state = create_state(&limit, limit.capacity() - 500);
        assert_eq!(
            state.view().compute_cache_budget(),
            Some(expected),
            "{limit:?}"
        );
    }
}

#[test]
fn a_rate_has_a_budget_until_its_burst_is_full_again() {
    // One permit takes 428,571,428.57 ns, and 7 take exactly 3 s.
    for (used_permits, duration) in [(0, 0), (1, 428_571_429), (7, 3 * SECOND)] {
        let mut state = create_state(&Limit::rate(7, millis(3000), 7), used_permits);
        let budget = state.view().compute_cache_budget().unwrap();
        assert_eq!(budget.valid_until, MS + duration);
    }
}

#[test]
fn a_budget_excludes_holds_and_needs_an_open_limiter_with_no_waiter_or_debt() {
    type Change = fn(&mut State);
    let cases: [(Change, Option<u64>); 8] = [
        (
            |state| state.view().grant(PermitRequest::reserve(2)),
            Some(1),
        ),
        (
            |state| state.view().grant(PermitRequest::reserve(3)),
            Some(0),
        ),
        (|state| state.view().grant(PermitRequest::reserve(4)), None),
        (|state| state.view().settle(0, 4), None),
        (|state| _ = state.view().enqueue(1, NEVER, None), None),
        (|state| state.view().pause_until(MS), Some(3)),
        (|state| state.view().pause_until(MS + 1), None),
        (|state| state.view().close(), None),
    ];
    for (index, (change, expected)) in cases.into_iter().enumerate() {
        let mut state = create_state(&Limit::per_second(5), 2);
        change(&mut state);
        let budget = state.view().compute_cache_budget();
        assert_eq!(
            budget.map(|budget| budget.permits),
            expected,
            "case {index}"
        );
    }
}

#[test]
fn cache_usage_charges_what_is_neither_remaining_nor_held() {
    let mut state = create_state(&Limit::per_second(20), 3);
    state.view().grant(PermitRequest::reserve(4));
    state.view().apply_cache_usage(CacheUsage {
        filled: 13,
        remaining: 5,
        held: 2,
        grants: 7,
    });
    let stats = state.view().stats();
    assert_eq!((stats.available, stats.held, stats.granted), (5, 6, 9));
    assert_eq!(state.at(MS + SECOND).stats().available, 14);
}

#[test]
fn cache_usage_releases_the_leases_that_were_returned_to_the_cache() {
    let mut state = create_state(&Limit::concurrency(10), 7);
    state.view().apply_cache_usage(CacheUsage {
        filled: 3,
        remaining: 8,
        ..CacheUsage::default()
    });
    assert_eq!(state.view().stats().available, 8);
}

#[test]
fn rollback_grant_restores_the_statistics_and_serves_waiters() {
    for (limit, request) in [
        (Limit::concurrency(5), PermitRequest::take(2)),
        (Limit::concurrency(5), PermitRequest::reserve(2)),
        (Limit::per_second(5), PermitRequest::reserve(2)),
    ] {
        let mut state = create_state(&limit, 1);
        let mut view = state.view();
        let expected = view.stats();
        view.grant(request);
        view.rollback_grant(request);
        assert_eq!(view.stats(), expected);

        view.grant(request);
        let id = view.enqueue(4, NEVER, None);
        view.rollback_grant(request);
        assert_eq!(view.poll_waiter(id), WaiterStatus::Assigned);
    }
}

fn compute_rejection_validity(state: &mut State, permits: u64) -> Option<Nanos> {
    let refusal = state.view().check(permits).unwrap_err();
    state.view().rejection_valid_until(&refusal)
}

#[test]
fn a_timed_rejection_is_valid_until_its_retry_time_if_only_the_usage_decides() {
    let create = || create_state(&Limit::fixed_window(3, millis(10)), 2);
    assert_eq!(compute_rejection_validity(&mut create(), 2), Some(10 * MS));
    assert_eq!(compute_rejection_validity(&mut create(), 4), None);
    let changes: [fn(&mut State); 4] = [
        |state| state.view().grant(PermitRequest::reserve(1)),
        |state| state.view().pause_until(MS + 1),
        |state| state.view().settle(0, u64::MAX),
        |state| state.view().close(),
    ];
    for change in changes {
        let mut state = create();
        change(&mut state);
        assert_eq!(compute_rejection_validity(&mut state, 2), None);
    }
}

#[test]
fn a_rejection_outlasts_a_refill_only_if_there_is_no_waiter() {
    let limit = Limit::token_bucket(5, 1, millis(10));
    let mut state = create_state(&limit, 5);
    assert_eq!(compute_rejection_validity(&mut state, 3), Some(30 * MS));
    state.view().enqueue(2, NEVER, None);
    assert_eq!(compute_rejection_validity(&mut state, 3), Some(10 * MS));
    state.view().enqueue(1, 4 * MS, None);
    assert_eq!(compute_rejection_validity(&mut state, 3), Some(4 * MS));
}

#[test]
fn an_untimed_rejection_is_valid_until_the_next_timeout() {
    for limit in [
        Limit::concurrency(2),
        Limit::fixed_window(2, millis(1)).manual(),
    ] {
        let mut state = create_state(&limit, 1);
        assert_eq!(compute_rejection_validity(&mut state, 2), Some(NEVER));
        assert_eq!(compute_rejection_validity(&mut state, 3), None);
        state.view().enqueue(2, 9 * MS, None);
        assert_eq!(compute_rejection_validity(&mut state, 1), Some(9 * MS));
    }
}

#[test]
fn an_untimed_state_needs_the_time_only_during_a_timeout_or_a_pause() {
    assert!(create_state(&Limit::per_second(1), 0).view().needs_time());
    assert!(
        !State::with_algorithm(AnyAlgorithm::unlimited())
            .view()
            .needs_time()
    );
    for limit in [
        Limit::concurrency(1),
        Limit::fixed_window(1, millis(1)).manual(),
    ] {
        let mut state = create_state(&limit, 1);
        state.view().enqueue(1, NEVER, None);
        assert!(!state.view().needs_time());
        let id = state.view().enqueue(1, 2 * MS, None);
        assert!(state.at(2 * MS - 1).needs_time());
        assert!(!state.at(2 * MS).needs_time());
        assert_eq!(
            state.view().poll_waiter(id),
            WaiterStatus::Rejected(Reason::TimedOut)
        );
        state.view().pause_until(3 * MS);
        assert!(state.at(3 * MS - 1).needs_time());
        assert!(!state.at(3 * MS).needs_time());
    }
}
