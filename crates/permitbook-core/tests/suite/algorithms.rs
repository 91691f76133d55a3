//! Counting, expiration and the conversion between limits, at nanosecond resolution.

use std::collections::VecDeque;

use fastrand::Rng;
use permitbook_core::time::{MAX_PERIOD, MAX_TIMESTAMP, NEVER};
use permitbook_core::{Accounting, AnyAlgorithm, ConfigErrorKind, Limit, Nanos, PermitRequest};

use crate::support::*;

/// Every grant with its time, oldest first.
#[derive(Default)]
struct ExactLog(VecDeque<(Nanos, u64)>);

impl ExactLog {
    /// Returns the first time from `now` at which `permits` fit, if each grant counts for `span`.
    fn compute_ready_at(&self, limit: u64, span: Nanos, now: Nanos, permits: u64) -> Nanos {
        let mut total = permits;
        let blocking = self.0.iter().rev().find(|(_, granted)| {
            total += granted;
            total > limit
        });
        blocking.map_or(now, |(time, _)| now.max(time + span))
    }
}

/// Checks that `at_most` is never earlier than an exact log, and never later than one whose span
/// is `max_excess` longer.
fn compare_at_most(rng: &mut Rng, limit: u64, span: Nanos, max_excess: Nanos) {
    let mut state = State::new(&Limit::at_most(limit, nanos(span))).unwrap();
    let mut log = ExactLog::default();
    let mut now = rng.u64(..span);
    for _ in 0..1000 {
        let permits = [1, 1, rng.u64(1..=limit.div_ceil(40)), rng.u64(1..=limit)][rng.usize(..4)];
        let result = state.at(now).try_acquire(PermitRequest::take(permits));
        let delay = result
            .err()
            .map_or(0, |refusal| refusal.retry_after_nanos().unwrap());
        let earliest = log.compute_ready_at(limit, span, now, permits);
        let latest = log.compute_ready_at(limit, span + max_excess, now, permits);
        assert!(
            (earliest..=latest).contains(&(now + delay)),
            "{permits} of {limit} per {span} ns at {now}: {delay} ns, not {earliest}..={latest}"
        );
        if result.is_ok() {
            log.0.push_back((now, permits));
        }
        now += match rng.u8(..40) {
            0 => delay,
            1 => delay.saturating_sub(1),
            2..10 => rng.u64(..2),
            _ => rng.u64(..=span / 60),
        };
    }
}

fn choose_span(rng: &mut Rng) -> Nanos {
    let max = 1 << rng.u32(1..50);
    rng.u64(1..=max)
}

#[test]
fn at_most_of_up_to_100_equals_an_exact_log() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let limit = [rng.u64(1..100), 100][rng.usize(..2)];
        let span = choose_span(&mut rng);
        compare_at_most(&mut rng, limit, span, 0);
    }
}

#[test]
fn at_most_above_100_counts_a_grant_for_at_most_1_percent_longer_than_an_exact_log() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let limit = [101, rng.u64(101..1000), rng.u64(101..1 << 50)][rng.usize(..3)];
        let span = choose_span(&mut rng);
        compare_at_most(&mut rng, limit, span, span / 100);
    }
}

#[test]
fn at_most_merges_the_charges_of_a_segment_only_above_100_permits() {
    // Each case has the limit, the first charge, the time of a second charge of 1, and what is
    // available when the first charge is one span old.
    for (limit, first, second_time, expected) in [
        (100, 99, 10 * MS - 1, 99),
        (100, 100, 10 * MS - 1, 0),
        (101, 5, 10 * MS - 1, 95),
        (101, 5, 10 * MS, 100),
    ] {
        let mut state = create_state(&Limit::per_second(limit), first);
        state.at(second_time).settle(0, 1);
        assert_eq!(state.at(MS + SECOND).stats().available, expected);
        assert_eq!(state.at(second_time + SECOND).stats().available, limit);
    }
}

#[test]
fn a_merged_at_most_entry_keeps_the_expiration_of_its_last_charge_in_the_history() {
    let mut state = create_state(&Limit::per_second(101), 1);
    // The charges at 10 and 19 ms share an entry, which the next charge moves to the history.
    for time in [10 * MS, 19 * MS, 20 * MS, 30 * MS] {
        state.at(time).settle(0, 1);
    }
    let available = [19 * MS - 1, 19 * MS, 20 * MS - 1, 20 * MS]
        .map(|time| state.at(SECOND + time).stats().available);
    assert_eq!(available, [97, 99, 99, 100]);
}

#[test]
fn a_sliding_window_with_uneven_segments_equals_a_log_dated_at_segment_starts() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let (limit, segments) = (rng.u64(1..300), rng.u64(1..20));
        let window = rng.u64(segments..200);
        let settings = Limit::sliding_window(limit, nanos(window), segments as u32);
        let mut state = State::new(&settings).unwrap();
        let mut log = ExactLog::default();
        let mut now = 0;
        for _ in 0..300 {
            now += rng.u64(..=window / 10 + 1);
            let permits = rng.u64(1..=limit.div_ceil(5));
            let result = state.at(now).try_acquire(PermitRequest::take(permits));
            let delay = result
                .err()
                .map_or(0, |refusal| refusal.retry_after_nanos().unwrap());
            let expected = log.compute_ready_at(limit, window, now, permits);
            assert_eq!(now + delay, expected, "seed {seed}");
            let segment_start = (now * segments / window * window).div_ceil(segments);
            log.0.extend(result.ok().map(|()| (segment_start, permits)));
        }
    }
}

#[test]
fn a_retry_time_is_the_first_nanosecond_at_which_the_request_fits() {
    let mut rng = Rng::with_seed(1);
    for limit in list_timed_limits() {
        let mut state = State::new(&limit).unwrap();
        let mut now = 0;
        for _ in 0..500 {
            now += rng.u64(..300);
            state.at(now).settle(0, rng.u64(..2 * limit.capacity()));
            let permits = rng.u64(1..=limit.capacity());
            if let Err(refusal) = state.view().check(permits) {
                now += refusal.retry_after_nanos().unwrap();
                assert!(!state.at(now - 1).can_grant(permits), "{limit}");
                assert!(state.view().stats().available < permits, "{limit}");
                assert!(state.at(now).can_grant(permits), "{limit}");
                assert!(state.view().stats().available >= permits, "{limit}");
            }
        }
    }
}

#[test]
fn a_state_expires_when_its_whole_capacity_is_available() {
    for limit in list_timed_limits() {
        let algorithm = AnyAlgorithm::new(&limit).unwrap();
        let expiration = algorithm.compute_expiration(&mut algorithm.create_state(MS, 5), MS);
        let mut state = create_state(&limit, 5);
        assert!(
            !state.at(expiration - 1).can_grant(limit.capacity()),
            "{limit}"
        );
        assert!(state.at(expiration).can_grant(limit.capacity()), "{limit}");
    }
}

#[test]
fn an_untimed_state_expires_only_by_a_release_or_a_replenishment() {
    let slots = AnyAlgorithm::new(&Limit::concurrency(2)).unwrap();
    let compute = |used| slots.compute_expiration(&mut slots.create_state(MS, used), MS);
    assert_eq!([0, 1].map(compute), [0, NEVER]);

    let mut manual = AnyAlgorithm::new(&Limit::token_bucket(5, 1, millis(1)).manual()).unwrap();
    let mut usage = manual.create_state(MS, 4);
    for (step_count, expected) in [(0, NEVER), (3, NEVER), (1, 0), (1, 0)] {
        manual.replenish(step_count);
        assert_eq!(manual.compute_expiration(&mut usage, SECOND), expected);
    }
}

#[test]
fn to_limit_returns_the_limit_that_an_algorithm_was_created_from() {
    let timed = list_timed_limits();
    let manual = timed[..3].iter().cloned().map(Limit::manual);
    let longest = Limit::at_most(u64::MAX, nanos(MAX_PERIOD));
    let others = [longest, Limit::custom(MinimalAlgorithm)];
    let full = timed.iter().cloned().chain(manual).chain(others);
    let all = full.flat_map(|limit| {
        [
            limit.clone().starting_with(0),
            limit.clone().starting_with(8),
            limit,
        ]
    });
    for limit in all.chain([Limit::concurrency(9)]) {
        let mut algorithm = AnyAlgorithm::new(&limit).unwrap();
        algorithm.replenish(3);
        assert_eq!(algorithm.to_limit(), limit);
        assert_eq!(algorithm.capacity(), limit.capacity());
        assert_eq!(algorithm.is_manual(), limit.is_manual());
        assert_eq!(
            algorithm.is_timed(),
            !limit.is_manual() && !limit.counts_leases()
        );
        assert_eq!(
            algorithm.accounting() == Accounting::Leases,
            limit.counts_leases()
        );
    }
    let starts_full = AnyAlgorithm::new(&Limit::per_second(9).starting_with(9)).unwrap();
    assert_eq!(starts_full.to_limit(), Limit::per_second(9));
}

#[test]
fn the_unlimited_algorithm_records_nothing_and_migrates_to_any_limit() {
    for limit in [Limit::concurrency(2), Limit::per_second(2)] {
        let mut state = State::with_algorithm(AnyAlgorithm::unlimited());
        assert_eq!(state.algorithm().to_limit(), Limit::concurrency(u64::MAX));
        for request in [
            PermitRequest::take(u64::MAX),
            PermitRequest::reserve(u64::MAX),
        ] {
            assert_eq!(state.at(MS).try_acquire(request), Ok(()));
        }
        let algorithm = AnyAlgorithm::new(&limit).unwrap();
        state.set_algorithm(MS, algorithm).unwrap();
        let stats = state.view().stats();
        assert_eq!((stats.available, stats.held, stats.granted), (2, 0, 2));
    }
}

#[test]
fn an_incompatible_limit_is_an_error_that_names_both_limits() {
    let (slots, timed) = (Limit::concurrency(2), Limit::per_second(3));
    for (old, new) in [(&slots, &timed), (&timed, &slots)] {
        let mut state = create_state(old, 1);
        let algorithm = AnyAlgorithm::new(new).unwrap();
        let error = state.set_algorithm(MS, algorithm).unwrap_err();
        assert_eq!(error.kind(), ConfigErrorKind::Incompatible);
        let expected = format!("current `{old}`, requested `{new}`");
        assert!(error.to_string().contains(&expected), "{error}");
        assert_eq!(state.algorithm().to_limit(), *old);
    }
}

#[test]
fn a_faster_rate_keeps_the_fraction_of_a_permit_that_has_accrued() {
    let mut state = create_state(&Limit::rate(1, millis(1000), 1), 1);
    let faster = AnyAlgorithm::new(&Limit::rate(3, millis(1000), 1)).unwrap();
    state.set_algorithm(251 * MS, faster).unwrap();
    let refusal = state.view().check(1).unwrap_err();
    assert_eq!(refusal.retry_after_nanos(), Some(250 * MS));
}

#[test]
fn a_rate_keeps_a_debt_that_needs_more_than_64_bits() {
    let mut state = create_state(&Limit::rate(1 << 40, nanos(1 << 30), 1), 0);
    state.view().settle(0, 1 << 50);
    let refusal = state.view().check(1).unwrap_err();
    assert_eq!(refusal.retry_after_nanos(), Some(1 << 40));
    // The debt stops at `u64::MAX` permits.
    (0..3).for_each(|_| state.view().settle(0, u64::MAX));
    let refusal = state.view().check(1).unwrap_err();
    assert_eq!(refusal.retry_after_nanos(), Some(1 << 54));
}

#[test]
fn requests_add_up_unless_their_total_overflows() {
    let [take, reserve] = [PermitRequest::take, PermitRequest::reserve];
    let mixed = take(3).checked_add(reserve(5)).unwrap();
    let sum = mixed.checked_add(mixed).unwrap();
    assert_eq!((sum.total(), sum.reserved()), (16, 10));
    assert!(mixed.checked_add(take(u64::MAX - 8)).is_some());
    assert_eq!(mixed.checked_add(take(u64::MAX - 7)), None);

    for (limit, held) in [(Limit::per_second(20), 10), (Limit::concurrency(20), 0)] {
        let mut state = create_state(&limit, 0);
        state.view().grant(sum);
        let stats = state.view().stats();
        assert_eq!((stats.available, stats.held, stats.granted), (4, held, 1));
    }
}

#[test]
fn an_unused_state_has_already_expired() {
    let manual = Limit::fixed_window(9, millis(1)).manual();
    let limits = list_timed_limits().into_iter().chain([manual]);
    let algorithms = limits.map(|limit| AnyAlgorithm::new(&limit).unwrap());
    for algorithm in algorithms.chain([AnyAlgorithm::unlimited()]) {
        let expiration = algorithm.compute_expiration(&mut algorithm.create_state(MS, 0), MS);
        assert!(expiration <= MS, "{algorithm:?} expires at {expiration}");
    }
}

#[test]
fn states_have_the_same_usage_if_they_are_equal_once_advanced_and_have_no_history() {
    let bucket = AnyAlgorithm::new(&Limit::token_bucket(5, 1, millis(10))).unwrap();
    let compare = |time, used_permits| {
        let mut other = bucket.create_state(time, used_permits);
        bucket.has_same_usage(&mut bucket.create_state(0, 3), &mut other, 20 * MS)
    };
    assert_eq!([compare(10 * MS, 2), compare(10 * MS, 3)], [true, false]);

    let log = AnyAlgorithm::new(&Limit::per_second(5)).unwrap();
    let [mut plain, mut with_history] = [(); 2].map(|()| log.create_state(0, 1));
    log.preallocate(&mut with_history);
    assert!(!log.has_same_usage(&mut plain, &mut log.create_state(1, 1), MS));
    assert!(!log.has_same_usage(&mut plain, &mut with_history, MS));
    assert!(!log.has_same_usage(&mut with_history, &mut plain, MS));
}

#[test]
fn the_longest_window_counts_exactly_at_the_latest_timestamp() {
    // The latest timestamp is 2 ns into the fourth window.
    let window = nanos(MAX_PERIOD);
    for (limit, expected) in [
        (Limit::fixed_window(2, window), MAX_PERIOD - 2),
        (Limit::sliding_window(2, window, 3), MAX_PERIOD - 2),
        (Limit::at_most(2, window), MAX_PERIOD),
    ] {
        let mut state = State::new(&limit).unwrap();
        for _ in 0..2 {
            assert_eq!(
                state.at(MAX_TIMESTAMP).try_acquire(PermitRequest::take(1)),
                Ok(())
            );
        }
        assert_eq!(get_retry_delay(&mut state, 1), expected, "{limit}");
    }
}
