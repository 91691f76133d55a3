//! What a pause and closing do to requests and to waiters.

use permitbook_core::WaiterStatus::{Assigned, Pending, Rejected};
use permitbook_core::time::NEVER;
use permitbook_core::{AnyAlgorithm, Extension, Limit, Reason, SharedState, StateView};

use crate::support::*;

#[test]
fn a_pause_requeues_assigned_waiters_until_it_is_resumed() {
    let mut state = create_state(&Limit::concurrency(3), 0);
    let chain = state.view().enqueue_assigned(1, NEVER);
    state.view().set_held_for_chain(chain, true);
    *state.view().waker_mut(chain) = Some(7);
    let ids = [chain, state.view().enqueue_assigned(2, NEVER)];
    state.view().pause_until(MS);
    assert_eq!(get_statuses(&mut state, ids), [Assigned; 2]);

    state.view().pause_until(SECOND);
    assert_eq!(get_statuses(&mut state, ids), [Pending; 2]);
    assert!(state.shared.has_woken());
    assert_eq!(take_woken(&mut state), [7]);
    // The chain is not queued until it is polled.
    let stats = state.view().stats();
    assert_eq!((stats.held, stats.queued), (0, 2));

    state.view().resume();
    assert_eq!(get_statuses(&mut state, ids), [Pending, Assigned]);
    assert_eq!(state.view().poll_waiter(chain), Assigned);
}

#[test]
fn a_waiter_times_out_only_if_the_pause_outlasts_its_deadline() {
    let timed_out = Rejected(Reason::TimedOut);
    for (deadline, expected) in [(9 * MS - 1, timed_out), (9 * MS, Assigned)] {
        let mut state = create_state(&Limit::per_second(1), 0);
        state.shared.grace_period = 1;
        state.view().pause_until(9 * MS);
        let is_accepted = state.view().check_preconditions(1, deadline).is_ok();
        assert_eq!(is_accepted, expected == Assigned);
        let id = state.view().enqueue(1, deadline, None);
        assert_eq!(state.at(SECOND).waiter_status(id), expected);
    }
}

#[test]
fn a_key_is_paused_until_the_later_of_its_own_pause_and_the_shared_one() {
    let algorithm = AnyAlgorithm::new(&Limit::concurrency(1)).unwrap();
    let mut usage = algorithm.create_initial_state();
    let mut extension = Extension::<()>::default();
    let mut shared = SharedState::default();
    for (shared_deadline, expected) in [(30, 30), (10, 20), (0, 20)] {
        shared.set_paused_until(shared_deadline);
        let mut view = StateView::new(&algorithm, &mut usage, &mut extension, &mut shared);
        view.pause_until(20);
        assert_eq!(
            view.check(1).unwrap_err().retry_after_nanos(),
            Some(expected)
        );
        assert_eq!(
            (extension.paused_until(), shared.paused_until()),
            (20, shared_deadline)
        );
    }
}

#[test]
fn close_rejects_every_waiter_in_order_of_arrival() {
    let mut state = create_exhausted_window(1);
    let removed = state.view().enqueue(1, NEVER, None);
    let oldest = state.view().enqueue(1, NEVER, Some(1));
    state.view().remove_waiter(removed, false);
    let [second, third] = [2, 3].map(|waker| state.view().enqueue(1, NEVER, Some(waker)));
    assert!(!state.view().is_closed() && !state.shared.is_closed());

    state.view().close();
    assert!(state.view().is_closed() && state.shared.is_closed());
    let statuses = get_statuses(&mut state, [oldest, second, third]);
    assert_eq!(statuses, [Rejected(Reason::Closed); 3]);
    let mut woken = Vec::new();
    state
        .shared
        .take_woken()
        .for_each(|waker| woken.push(waker));
    assert_eq!(woken, [1, 2, 3]);
}
