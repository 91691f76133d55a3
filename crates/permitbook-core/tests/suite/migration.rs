//! What a change of limit does to the usage and to the waiters.

use permitbook_core::WaiterStatus::{Assigned, Pending, Rejected};
use permitbook_core::time::NEVER;
use permitbook_core::{AnyAlgorithm, Limit, Reason};

use crate::support::*;

fn create_window(limit: u64) -> Limit {
    Limit::fixed_window(limit, millis(10))
}

#[test]
fn a_limit_with_the_same_alignment_keeps_the_debt_and_any_other_caps_it() {
    // No two of these limits have the same alignment.
    let list_limits = |capacity| {
        [10, 20].into_iter().flat_map(move |period| {
            [
                Limit::token_bucket(capacity, 1, millis(period)),
                Limit::fixed_window(capacity, millis(period)),
                Limit::sliding_window(capacity, millis(period), 2),
                Limit::sliding_window(capacity, millis(period), 100),
                Limit::at_most(capacity, millis(period)),
                Limit::rate(1, millis(period), capacity),
            ]
        })
    };
    for (old_index, old) in list_limits(3).enumerate() {
        for (new_index, (new, raised)) in list_limits(4).zip(list_limits(20)).enumerate() {
            let mut state = create_state(&old, 9);
            set_limit(&mut state, &new);
            // A higher limit with the same alignment shows how many permits are in use.
            set_limit(&mut state, &raised);
            let used = 20 - state.view().stats().available;
            let expected = if old_index == new_index { 9 } else { 4 };
            assert_eq!(used, expected, "from {old} to {new}");
        }
    }
}

#[test]
fn migrating_to_the_same_limit_changes_no_configuration() {
    for limit in list_timed_limits() {
        let algorithm = AnyAlgorithm::new(&limit).unwrap();
        assert_eq!(
            algorithm.clone().migrate_config(&algorithm, MS),
            Ok(algorithm)
        );
    }
}

#[test]
fn a_manual_limit_keeps_its_steps_and_does_not_share_them_with_a_timed_one() {
    let create_manual = |limit| Limit::sliding_window(limit, millis(10), 3).manual();
    let mut state = create_state(&create_manual(5), 4);
    assert!(state.replenish());
    set_limit(&mut state, &create_manual(6));
    let available = [(); 2].map(|()| {
        state.replenish();
        state.view().stats().available
    });
    assert_eq!(available, [2, 6]);

    // A manual window lasts one step, and this timed one lasts 1 ns.
    let timed = Limit::fixed_window(5, nanos(1));
    let mut state = create_state(&timed, 4);
    assert!(!state.replenish());
    set_limit(&mut state, &timed.manual());
    assert_eq!(state.view().stats().available, 1);
    state.replenish();
    assert_eq!(state.view().stats().available, 5);
}

#[test]
fn a_lowered_window_carries_only_overruns_into_the_next_window() {
    for used_permits in [0, 1, 4, 7, 10] {
        for charged in 0..12_u64 {
            let mut state = create_state(&create_window(10), used_permits);
            set_limit(&mut state, &create_window(6));
            set_limit(&mut state, &create_window(4));
            let debt = charged.saturating_sub(state.view().stats().available);
            state.view().settle(0, charged);
            let case = format!("{used_permits} used, {charged} charged");
            if used_permits + charged > 0 {
                let expected = (1 + debt.div_ceil(4)) * 10 * MS - MS;
                assert_eq!(get_retry_delay(&mut state, 4), expected, "{case}");
            }
            let available = [10, 20].map(|time| state.at(time * MS).stats().available);
            let expected = [4, 8_u64].map(|refilled| refilled.saturating_sub(debt).min(4));
            assert_eq!(available, expected, "{case}");
        }
    }
}

#[test]
fn a_window_that_is_lowered_and_raised_again_counts_only_its_grants() {
    for permits in 1..=3 {
        let mut state = create_state(&create_window(10), 1);
        set_limit(&mut state, &create_window(4));
        state.view().settle(0, permits);
        set_limit(&mut state, &create_window(10));
        assert_eq!(state.view().stats().available, 9 - permits);
    }
}

#[test]
fn a_lowered_window_serves_its_queue_at_the_new_limit() {
    let mut state = create_state(&create_window(10), 5);
    set_limit(&mut state, &create_window(4));
    state.view().enqueue(4, NEVER, None);
    assert_eq!(get_retry_delay(&mut state, 1), 19 * MS);
}

#[test]
fn a_lower_capacity_rejects_only_the_waiters_that_exceed_it() {
    let mut state = create_state(&create_window(5), 5);
    let ids =
        [4, 2, 3, 5].map(|permits| state.view().enqueue(permits, NEVER, Some(permits as u32)));
    set_limit(&mut state, &create_window(3));
    let too_large = Rejected(Reason::TooLarge);
    assert_eq!(
        get_statuses(&mut state, ids),
        [too_large, Pending, Pending, too_large]
    );
    assert_eq!(take_woken(&mut state), [4, 5]);
}

#[test]
fn a_lower_limit_takes_back_assignments_only_if_they_no_longer_fit() {
    for (limit, expected) in [(5, Assigned), (4, Assigned), (3, Pending)] {
        let mut state = create_state(&create_window(6), 2);
        let id = state.view().enqueue_assigned(2, NEVER);
        state.view().set_held_for_chain(id, true);
        set_limit(&mut state, &create_window(limit));
        assert_eq!(state.view().waiter_status(id), expected, "limit {limit}");
    }
}

#[test]
fn a_higher_limit_assigns_its_permits_at_once() {
    let mut state = create_state(&create_window(2), 2);
    let ids = [2, 1].map(|permits| state.view().enqueue(permits, NEVER, None));
    set_limit(&mut state, &create_window(4));
    assert_eq!(get_statuses(&mut state, ids), [Assigned, Pending]);
}

#[test]
fn a_rate_caps_its_debt_at_exactly_u64_max_permits() {
    let create_rate = |permits| Limit::rate(permits, nanos(10), u64::MAX);
    let mut state = State::new(&create_rate(3)).unwrap();
    state.view().settle(0, 1);
    // The slower rate starts with 0.7 permits in use, which the cap discards.
    state.at(1);
    set_limit(&mut state, &create_rate(1));
    state.view().settle(0, u64::MAX);
    assert_eq!(get_retry_delay(&mut state, 1), 10);
}
