//! What the queue and the history of a sliding window allocate.

use allocation_counter::measure;
use permitbook_core::time::NEVER;
use permitbook_core::{
    AlgorithmState, AnyAlgorithm, Extension, Limit, PermitRequest, SharedState, StateView,
};

use crate::support::*;

#[test]
fn an_emptied_queue_keeps_capacity_for_1024_waiters_and_no_more() {
    for (waiter_count, is_retained) in [(1024, true), (1025, false)] {
        let mut state = create_state(&Limit::concurrency(1), 1);
        let mut view = state.view();
        let enqueue = |_| view.enqueue(1, NEVER, None);
        for id in (0..waiter_count).map(enqueue).collect::<Vec<_>>() {
            view.remove_waiter(id, true);
        }
        let allocations = measure(|| _ = view.enqueue(1, NEVER, None));
        assert_eq!(allocations.count_total == 0, is_retained, "{waiter_count}");
    }
}

#[test]
fn waiters_with_equal_or_increasing_deadlines_allocate_nothing_in_a_retained_queue() {
    let mut state = create_state(&Limit::concurrency(1), 1);
    let mut view = state.view();
    let mut run_round = || {
        let ids = [1, 1, 2, 2].map(|seconds| view.enqueue(1, seconds * SECOND, None));
        ids.map(|id| view.remove_waiter(id, false))
    };
    let first_count = measure(|| _ = run_round()).count_total;
    assert_eq!(first_count, 4, "the queue, its waiters and two lists");
    assert_eq!(measure(|| _ = run_round()).count_total, 0);
}

#[test]
fn preallocation_is_the_typical_size_of_a_history_up_to_504_bytes() {
    let sliding = |limit, window, segments| Limit::sliding_window(limit, nanos(window), segments);
    let measure_preallocation = |limit: &Limit| {
        let algorithm = AnyAlgorithm::new(limit).unwrap();
        let mut usage = algorithm.create_initial_state();
        measure(|| algorithm.preallocate(&mut usage)).bytes_total
    };
    let header_bytes = measure_preallocation(&sliding(2, 2, 2));
    assert!((1..=40).contains(&header_bytes), "{header_bytes}");
    // An entry has its permits and the interval to the next, each at 7 bits to the byte.
    for (limit, expected) in [
        (Limit::fixed_window(100, millis(1)), None),
        (Limit::per_second(1), None),
        (sliding(100, SECOND, 1), None),
        (sliding(5, 5 * 128, 5), Some(0)),
        (sliding(8, 8 * 127, 8), Some(8 * (1 + 1))),
        (sliding(8 * 128, 8 * 127, 8), Some(8 * (2 + 1))),
        (sliding(10, 10 << 14, 200), Some(10 * (1 + 3))),
        (Limit::per_second(100), Some(100 * (1 + 4))),
        (Limit::per_minute(1_000_000), Some(504)),
    ] {
        let expected = expected.map_or(0, |bytes| header_bytes + bytes);
        assert_eq!(measure_preallocation(&limit), expected, "{limit}");
    }
}

#[test]
fn a_preallocated_history_does_not_grow_at_a_steady_rate() {
    for limit in [100, 1000] {
        let mut state = create_state(&Limit::per_second(limit), 0);
        let charge = |call| state.at(call * SECOND / limit).settle(0, 1);
        assert_eq!(measure(|| (1..5 * limit).for_each(charge)).count_total, 0);
    }
}

#[test]
fn a_keys_history_is_allocated_for_its_second_entry_and_moves_to_the_heap_at_16_bytes() {
    assert_eq!(
        size_of::<AlgorithmState>(),
        2 * size_of::<u64>() + size_of::<usize>()
    );
    let algorithm = AnyAlgorithm::new(&Limit::at_most(100, nanos(100 * 128))).unwrap();
    let mut usage = algorithm.create_initial_state();
    let mut extension = Extension::<()>::default();
    let mut shared = SharedState::default();
    let mut view = StateView::new(&algorithm, &mut usage, &mut extension, &mut shared);
    // An interval of 128 ns takes 2 bytes, so each entry before the newest takes 3.
    let mut count_allocations = |steps: std::ops::Range<u64>| {
        let charge = |step| {
            view.advance(step * 128);
            view.settle(0, 1);
            view.settle(0, 1);
        };
        measure(|| steps.for_each(charge)).count_total
    };
    let counts = [0..1, 1..2, 2..6, 6..7, 7..21, 21..22].map(&mut count_allocations);
    assert_eq!(counts, [0, 1, 0, 1, 0, 1]);
}

#[test]
fn overruns_do_not_grow_the_history_of_a_small_at_most_without_bound() {
    let mut state = create_state(&Limit::per_second(5), 0);
    let charge = |call: u64| state.at(MS + call * 10_000).settle(0, 1);
    let bytes = measure(|| (0..200_000).for_each(charge)).bytes_current;
    assert!(bytes < 2048, "{bytes} bytes");
}

#[test]
fn a_refusal_does_not_copy_the_history_unless_the_holds_exceed_what_is_available() {
    for held in [0, 2] {
        let mut state = create_state(&Limit::per_second(5), 3);
        state.view().grant(PermitRequest::reserve(held));
        let allocations = measure(|| assert_eq!(get_retry_delay(&mut state, 3), SECOND));
        assert_eq!(allocations.count_total, 0, "{held} held");
    }
}
