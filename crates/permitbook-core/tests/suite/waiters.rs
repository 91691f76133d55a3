//! The wait queue: deadlines, the grace period, the commit timeout and waiter ids.

use permitbook_core::WaiterStatus::{Assigned, Pending, Rejected};
use permitbook_core::time::{MAX_TIMESTAMP, NEVER};
use permitbook_core::{
    AnyAlgorithm, COMMIT_TIMEOUT, Extension, Limit, Nanos, Order, PermitRequest, QueueConfig,
    Reason, SharedState, StateView, WaiterStatus,
};

use crate::support::*;

/// Returns the status of a waiter whose permit is due at 20 ms, after advancing to each of `times`.
fn compute_status(grace_period: Nanos, deadline: Nanos, times: &[Nanos]) -> WaiterStatus {
    let mut state = create_state(&Limit::fixed_window(1, millis(20)), 1);
    state.shared.grace_period = grace_period as u32;
    let id = state.view().enqueue(1, deadline, None);
    times.iter().for_each(|&now| _ = state.at(now));
    state.view().poll_waiter(id)
}

#[test]
fn a_late_advance_does_not_time_out_a_waiter_whose_permits_were_due_by_its_deadline() {
    for deadline in [20 * MS, 21 * MS] {
        for now in [deadline, 26 * MS, 100 * SECOND] {
            assert_eq!(compute_status(5 * MS, deadline, &[now]), Assigned);
            assert_eq!(
                compute_status(5 * MS, deadline, &[now, now + 5 * MS]),
                Assigned
            );
            let status = compute_status(5 * MS, deadline, &[now, now + 5 * MS + 1]);
            assert_eq!(status, Rejected(Reason::TimedOut));
        }
    }
}

#[test]
fn the_grace_period_does_not_extend_the_wait() {
    assert_eq!(compute_status(5 * MS, 19 * MS, &[19 * MS - 1]), Pending);
    for now in [20 * MS - 1, 20 * MS, SECOND] {
        let status = compute_status(5 * MS, 20 * MS - 1, &[now]);
        assert_eq!(status, Rejected(Reason::TimedOut));
    }
}

#[test]
fn without_a_grace_period_a_waiter_must_commit_by_its_deadline() {
    assert_eq!(compute_status(0, 20 * MS, &[20 * MS]), Assigned);
    for times in [&[20 * MS + 1][..], &[20 * MS, 20 * MS + 1]] {
        assert_eq!(
            compute_status(0, 20 * MS, times),
            Rejected(Reason::TimedOut)
        );
    }
}

#[test]
fn a_late_advance_processes_timeouts_in_the_order_of_their_deadlines() {
    let mut state = create_state(&Limit::token_bucket(3, 1, millis(10)), 3);
    state.shared.grace_period = 1;
    let requests = [(3, 15 * MS), (1, 16 * MS), (1, 19 * MS), (1, 20 * MS)];
    let ids = requests.map(|(permits, deadline)| state.view().enqueue(permits, deadline, None));
    state.at(SECOND);
    let timed_out = Rejected(Reason::TimedOut);
    assert_eq!(
        get_statuses(&mut state, ids),
        [timed_out, Assigned, timed_out, Assigned]
    );
}

#[test]
fn a_stale_waiter_id_does_not_affect_the_next_waiter_at_its_index() {
    let mut state = create_exhausted_window(1);
    let stale = state.view().enqueue(1, NEVER, Some(1));
    assert_eq!(state.view().remove_waiter(stale, false), Some(1));
    state.view().cancel_waiter(stale);
    state.view().start_commit_timeout(stale);

    let next = state.at(SECOND).enqueue_assigned(1, NEVER);
    state.view().cancel_waiter(stale);
    state.view().start_commit_timeout(stale);
    assert_eq!(state.at(2 * SECOND).waiter_status(next), Assigned);
    state.view().cancel_waiter(next);
    assert_eq!(
        state.view().waiter_status(next),
        Rejected(Reason::Abandoned)
    );
}

#[test]
fn next_deadline_is_the_earliest_assignment_or_timeout() {
    let mut state = create_exhausted_window(1);
    let mut view = state.view();
    assert_eq!(view.next_deadline(), NEVER);
    let head = view.enqueue(1, 5 * SECOND, None);
    assert_eq!(view.next_deadline(), SECOND);
    let early = view.enqueue(1, SECOND - 1, None);
    assert_eq!(view.next_deadline(), SECOND - 1);
    view.remove_waiter(early, false);
    view.pause_until(SECOND - 1);
    assert_eq!(view.next_deadline(), SECOND);
    view.pause_until(3 * SECOND);
    view.pause_until(2 * SECOND);
    assert_eq!(view.next_deadline(), 3 * SECOND);
    view.remove_waiter(head, false);
    assert_eq!(view.next_deadline(), NEVER);
}

#[test]
fn next_deadline_is_in_the_future_even_if_the_algorithm_returns_a_past_time() {
    let mut state = create_state(&Limit::custom(MinimalAlgorithm), 1);
    state.view().enqueue(1, NEVER, None);
    assert_eq!(state.view().next_deadline(), MS + 1);
}

#[test]
fn next_deadline_counts_holds_and_ignores_time_if_only_their_end_can_help() {
    for (permits, expected) in [(2, 10 * MS), (3, 20 * MS), (4, NEVER)] {
        let mut state = create_state(&Limit::token_bucket(5, 1, millis(10)), 2);
        state.view().grant(PermitRequest::reserve(2));
        state.view().enqueue(permits, NEVER, None);
        assert_eq!(state.view().next_deadline(), expected);
    }
}

#[test]
fn next_deadline_anticipates_the_commit_of_waiters_that_were_just_assigned() {
    let mut state = create_state(&Limit::fixed_window(1, millis(10)), 1);
    for _ in 0..2 {
        state.view().enqueue(1, NEVER, None);
    }
    assert_eq!(state.at(10 * MS).next_deadline(), 20 * MS);
    assert_eq!(
        state.at(10 * MS + 1).next_deadline(),
        10 * MS + COMMIT_TIMEOUT
    );
}

#[test]
fn an_assigned_waiter_is_suspended_at_the_commit_timeout_and_reclaims_uncommitted_permits() {
    for order in [Order::OldestFirst, Order::NewestFirst] {
        let mut state = create_exhausted_window(2);
        state.shared.queue_config = QueueConfig::bounded(10, order);
        let mut ids = [0, 1, 2, 3].map(|waker| state.view().enqueue(1, NEVER, Some(waker)));
        if order == Order::NewestFirst {
            ids.reverse();
        }
        state.at(SECOND);
        state.at(SECOND + COMMIT_TIMEOUT - 1);
        assert_eq!(
            get_statuses(&mut state, ids),
            [Assigned, Assigned, Pending, Pending]
        );
        state.at(SECOND + COMMIT_TIMEOUT);
        assert_eq!(
            get_statuses(&mut state, ids),
            [Pending, Pending, Assigned, Assigned]
        );
        assert_eq!(
            (state.view().stats().held, state.view().queued_permits()),
            (2, 0)
        );

        // It takes back no more than it needs, from the waiter that is served last.
        state.view().poll_waiter(ids[0]);
        assert_eq!(
            get_statuses(&mut state, ids),
            [Assigned, Pending, Assigned, Pending]
        );
        state.view().commit(ids[2], PermitRequest::take(1));
        // It takes nothing from a waiter that is served before it.
        assert_eq!(state.view().poll_waiter(ids[1]), Pending);
        assert_eq!(state.view().waiter_status(ids[0]), Assigned);
    }
}

#[test]
fn a_resumed_waiter_does_not_pass_an_older_one_that_does_not_fit() {
    let mut state = create_exhausted_window(3);
    let ids = [2, 1, 1, 2].map(|permits| state.view().enqueue(permits, NEVER, None));
    state.at(SECOND);
    state
        .at(SECOND + COMMIT_TIMEOUT)
        .commit(ids[3], PermitRequest::take(2));
    assert_eq!(state.view().poll_waiter(ids[0]), Pending);
    assert_eq!(state.view().poll_waiter(ids[1]), Pending);
    assert_eq!(
        state.view().stats().available + state.view().stats().held,
        1
    );
}

#[test]
fn a_chains_hold_has_a_commit_timeout_only_once_that_is_started() {
    let mut state = create_exhausted_window(1);
    let id = state.view().enqueue(1, NEVER, None);
    state.view().start_commit_timeout(id);
    state.at(SECOND).set_held_for_chain(id, true);
    assert_eq!(state.at(5 * SECOND).waiter_status(id), Assigned);
    state.view().start_commit_timeout(id);
    state.view().set_held_for_chain(id, false);
    assert_eq!(
        state.at(5 * SECOND + COMMIT_TIMEOUT - 1).waiter_status(id),
        Assigned
    );
    assert_eq!(
        state.at(5 * SECOND + COMMIT_TIMEOUT).waiter_status(id),
        Pending
    );
}

#[test]
fn an_assigned_waiter_has_a_commit_timeout_only_while_its_limit_is_timed() {
    let timed = Limit::fixed_window(1, millis(1000));
    let manual = timed.clone().manual();
    for (old, new, expected) in [(&timed, &manual, Assigned), (&manual, &timed, Pending)] {
        let mut state = create_state(old, 1);
        let id = state.view().enqueue(1, NEVER, Some(1));
        state.view().reset();
        set_limit(&mut state, new);
        assert_eq!(state.at(MS + COMMIT_TIMEOUT).waiter_status(id), expected);
    }
}

#[test]
fn a_change_to_a_timed_limit_starts_no_commit_timeout_for_a_chains_hold() {
    let timed = Limit::fixed_window(1, millis(1000));
    let mut state = create_state(&timed.clone().manual(), 0);
    let id = state.view().enqueue_assigned(1, NEVER);
    *state.view().waker_mut(id) = Some(1);
    set_limit(&mut state, &timed);
    assert_eq!(state.at(SECOND).waiter_status(id), Assigned);
    assert!(!state.shared.has_woken());
}

#[test]
fn a_refused_waiter_is_counted_once_unless_its_chain_has_moved_on() {
    for case in 0..8 {
        let [is_held_for_chain, is_cancelled, is_refused] = [1, 2, 4].map(|bit| case & bit != 0);
        let mut state = create_state(&Limit::concurrency(1), 0);
        let mut view = state.view();
        let id = view.enqueue_assigned(1, NEVER);
        view.set_held_for_chain(id, is_held_for_chain);
        if is_cancelled {
            view.cancel_waiter(id);
            view.cancel_waiter(id);
        }
        view.remove_waiter(id, is_refused);
        let expected = u64::from(!is_held_for_chain && (is_cancelled || is_refused));
        assert_eq!((view.stats().refused, view.stats().held), (expected, 0));
        assert_eq!(state.shared.decision_count(), expected);
    }
}

#[test]
fn waiters_with_random_deadlines_time_out_in_order_and_are_woken_once() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut state = create_state(&Limit::concurrency(1), 1);
        let mut wakers: Vec<u32> = (1..=40).collect();
        rng.shuffle(&mut wakers);
        let enqueue = |&waker: &u32| state.view().enqueue(1, MS + u64::from(waker), Some(waker));
        let ids: Vec<_> = wakers.iter().map(enqueue).collect();
        for id in ids.into_iter().filter(|_| rng.bool()) {
            let removed = state.view().remove_waiter(id, false);
            wakers.retain(|&waker| Some(waker) != removed);
        }
        wakers.sort_unstable();
        for waker in wakers {
            assert!(state.view().needs_time());
            let deadline = state.view().next_deadline();
            assert_eq!(deadline, MS + u64::from(waker));
            state.at(deadline);
            assert_eq!(take_woken(&mut state), [waker]);
        }
        assert!(!state.view().needs_time());
    }
}

#[test]
fn a_request_may_wait_only_if_its_deadline_and_the_queue_allow_it() {
    let mut state = create_exhausted_window(3);
    state.shared.queue_config = QueueConfig::bounded(3, Order::OldestFirst);
    let check = |state: &mut State, permits, deadline| {
        let result = state.view().check_can_enqueue(permits, deadline);
        result.err().map(|refusal| refusal.reason())
    };
    assert_eq!(check(&mut state, 3, SECOND), None);
    assert_eq!(check(&mut state, 3, SECOND - 1), Some(Reason::TimedOut));
    assert_eq!(check(&mut state, 4, NEVER), Some(Reason::TooLarge));
    assert_eq!(check(&mut state, 0, NEVER), Some(Reason::Exhausted));
    state.view().enqueue(2, NEVER, None);
    assert_eq!(check(&mut state, 1, NEVER), None);
    assert_eq!(check(&mut state, 2, NEVER), Some(Reason::QueueFull));

    let mut state = create_state(&Limit::concurrency(1), 1);
    assert_eq!(check(&mut state, 1, MS), Some(Reason::TimedOut));
    assert_eq!(check(&mut state, 1, MS + 1), None);
}

#[test]
fn the_sum_of_queued_permits_saturates_and_recovers() {
    let mut state = create_state(&Limit::concurrency(u64::MAX), 1);
    let mut view = state.view();
    let ids = [u64::MAX, u64::MAX, 5].map(|permits| view.enqueue(permits, NEVER, None));
    assert_eq!(view.queued_permits(), u64::MAX);
    view.remove_waiter(ids[1], false);
    view.pause_until(SECOND);
    view.remove_waiter(ids[0], false);
    assert_eq!(view.queued_permits(), 5);
}

#[test]
fn an_extension_is_idle_without_a_hold_a_waiter_or_a_current_pause() {
    type Change = fn(&mut StateView<'_, u32>);
    // Each case has `is_default`, `is_idle` at 9 and at 10, and `has_waiters`.
    let cases: [(Change, [bool; 4]); 5] = [
        (|_| (), [true, true, true, false]),
        (|view| view.grant(PermitRequest::reserve(1)), [false; 4]),
        (|view| view.pause_until(10), [false, false, true, false]),
        (
            |view| _ = view.enqueue(1, NEVER, None),
            [false, false, false, true],
        ),
        (
            |view| {
                let id = view.enqueue(1, NEVER, None);
                view.remove_waiter(id, false);
            },
            [false, true, true, false],
        ),
    ];
    let algorithm = AnyAlgorithm::new(&Limit::per_second(1)).unwrap();
    for (change, expected) in cases {
        let mut usage = algorithm.create_initial_state();
        let mut extension = Extension::default();
        let mut shared = SharedState::default();
        change(&mut StateView::new(
            &algorithm,
            &mut usage,
            &mut extension,
            &mut shared,
        ));
        let actual = [
            extension.is_default(),
            extension.is_idle(9),
            extension.is_idle(10),
            extension.has_waiters(),
        ];
        assert_eq!(actual, expected);
    }
}

#[test]
fn the_time_never_decreases_and_stops_at_the_latest_timestamp() {
    let mut state = State::new(&Limit::per_second(1)).unwrap();
    let times = [5, 4, NEVER].map(|now| state.at(now).now());
    assert_eq!(times, [5, 5, MAX_TIMESTAMP]);
    assert_eq!(MAX_TIMESTAMP, (3 << 62) - 1);
}

#[test]
fn a_full_newest_first_queue_evicts_as_few_of_its_oldest_waiters_as_it_must() {
    let mut state = create_exhausted_window(9);
    state.shared.queue_config = QueueConfig::bounded(6, Order::NewestFirst);
    let ids = [1, 2, 3, 3].map(|permits| {
        assert_eq!(state.view().check_can_enqueue(permits, NEVER), Ok(()));
        state.view().enqueue(permits, NEVER, Some(permits as u32))
    });
    let evicted = Rejected(Reason::Evicted);
    assert_eq!(
        get_statuses(&mut state, ids),
        [evicted, evicted, Pending, Pending]
    );
    assert_eq!(take_woken(&mut state), [1, 2]);
    let refusal = state.view().check_can_enqueue(7, NEVER).unwrap_err();
    assert_eq!(refusal.reason(), Reason::QueueFull);
}

#[test]
fn a_resumed_waiter_does_not_restart_the_commit_timeout_of_an_earlier_one() {
    let mut state = create_exhausted_window(2);
    let ids = [1, 1].map(|permits| state.view().enqueue(permits, NEVER, None));
    state.at(SECOND);
    let resumed_at = SECOND + COMMIT_TIMEOUT;
    state.at(resumed_at).grant(PermitRequest::take(1));
    assert_eq!(state.view().poll_waiter(ids[0]), Assigned);
    assert_eq!(state.at(resumed_at + MS).poll_waiter(ids[1]), Pending);
    assert_eq!(state.view().next_deadline(), resumed_at + COMMIT_TIMEOUT);
}

#[test]
fn commit_charges_the_permits_at_its_own_time_and_returns_the_waker() {
    let mut state = create_state(&Limit::per_second(2), 0);
    let id = state.view().enqueue_assigned(2, NEVER);
    *state.view().waker_mut(id) = Some(7);
    assert_eq!(state.at(5 * MS).commit(id, PermitRequest::take(2)), Some(7));
    assert_eq!(get_retry_delay(&mut state, 1), SECOND);
    assert_eq!(state.view().stats().granted, 1);
}

#[test]
fn a_resumed_waiter_that_fits_does_not_restart_the_commit_timeout_of_a_later_one() {
    let mut state = create_exhausted_window(2);
    let resumed = state.view().enqueue(1, NEVER, None);
    state.at(SECOND);
    let assigned_at = SECOND + COMMIT_TIMEOUT;
    let later = state.at(assigned_at).enqueue_assigned(1, NEVER);
    state.view().start_commit_timeout(later);
    assert_eq!(state.at(assigned_at + MS).poll_waiter(resumed), Assigned);
    state.at(assigned_at + COMMIT_TIMEOUT);
    assert_eq!(
        get_statuses(&mut state, [resumed, later]),
        [Assigned, Pending]
    );
}
