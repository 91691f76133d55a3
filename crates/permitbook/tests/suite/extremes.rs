//! Settings that cannot work are refused by name, and the largest that can work are exact.

use std::time::Duration;

use permitbook::{Chain, ConfigError, Keyed, Limit, Limiter, Order, Reason};

use crate::support::*;

const MAX: u64 = u64::MAX;
const ZERO: Duration = Duration::ZERO;

#[track_caller]
fn assert_names(field: &str, limit: Limit) {
    let (running, _clock) = limiter(Limit::fixed_window(1, SECOND));
    let errors: [Option<ConfigError>; 4] = [
        limit.check().err(),
        Limiter::new(limit.clone()).err(),
        Keyed::<u64>::new(limit.clone()).err(),
        running.set_limit(limit).err(),
    ];
    for error in errors.map(|error| error.expect("an error")) {
        assert_eq!(error.field(), field);
        assert!(error.to_string().contains(field));
    }
    assert_eq!(available(&running), 1);
}

#[test]
fn a_zero_names_its_field() {
    assert_names("limit", Limit::concurrency(0));
    assert_names("limit", Limit::token_bucket(0, 1, SECOND));
    assert_names("per_period", Limit::token_bucket(1, 0, SECOND));
    assert_names("period", Limit::token_bucket(1, 1, ZERO));
    assert_names("period", Limit::token_bucket(1, 1, ZERO).manual());
    assert_names("limit", Limit::fixed_window(0, SECOND));
    assert_names("window", Limit::fixed_window(1, ZERO));
    assert_names("limit", Limit::sliding_window(0, SECOND, 1));
    assert_names("window", Limit::sliding_window(1, ZERO, 1));
    assert_names("segments", Limit::sliding_window(1, SECOND, 0));
    assert_names("permits", Limit::rate(0, SECOND, 1));
    assert_names("per", Limit::rate(1, ZERO, 1));
    assert_names("burst", Limit::rate(1, SECOND, 0));
    assert_names("limit", Limit::at_most(0, SECOND));
    assert_names("span", Limit::at_most(1, ZERO));
}

#[test]
fn a_period_too_long_to_count_names_its_field() {
    for too_long in [147 * YEAR, Duration::MAX] {
        let fields = ["period", "window", "window", "per", "span"];
        for (field, limit) in fields.into_iter().zip(timed_kinds(1, too_long)) {
            assert_names(field, limit);
        }
    }
}

#[test]
fn a_segment_lasts_at_least_a_nanosecond() {
    assert_names("segments", Limit::sliding_window(1, 4 * NS, 5));
    assert_eq!(Limit::sliding_window(1, 5 * NS, 5).check(), Ok(()));
}

#[test]
fn only_stepped_kinds_can_be_manual() {
    assert_names("manual", Limit::concurrency(1).manual());
    assert_names("manual", Limit::rate(1, SECOND, 1).manual());
    assert_names("manual", Limit::at_most(1, SECOND).manual());
}

#[test]
fn a_limit_cannot_start_above_its_size_nor_concurrency_below() {
    let field = "starting_with";
    assert_names(field, Limit::fixed_window(5, SECOND).starting_with(6));
    assert_names(field, Limit::concurrency(5).starting_with(4));
    assert_eq!(Limit::concurrency(5).starting_with(5).check(), Ok(()));
}

#[test]
fn the_largest_limit_is_counted_exactly() {
    for limit in all_kinds(MAX, SECOND) {
        let (limiter, clock) = limiter(limit);
        let mut leases = Vec::new();
        let mut left = MAX;
        for permits in [1, 1, 1 << 20, 1 << 32, 1 << 40, 1, 1 << 63] {
            leases.push(limiter.try_acquire(permits).unwrap());
            left -= permits;
        }
        assert_eq!(reason(limiter.try_acquire(left + 1)), Reason::Exhausted);
        leases.push(limiter.try_acquire(left).unwrap());
        assert_eq!(reason(limiter.try_acquire(1)), Reason::Exhausted);
        drop(leases);
        clock.advance(secs(2));
        assert_eq!(available(&limiter), MAX);
        take(&limiter, MAX);
    }
}

#[test]
fn extreme_settings_recover_exactly_at_their_retry_time() {
    for size in [1, MAX] {
        for span in [4 * NS, 100 * YEAR] {
            for limit in timed_kinds(size, span) {
                let (limiter, clock) = limiter(limit.clone());
                clock.advance(90 * YEAR + NS);
                take(&limiter, size);
                clock.advance(retry(limiter.try_acquire(size)).unwrap() - NS);
                assert_eq!(retry(limiter.try_acquire(size)), Some(NS), "{limit:?}");
                clock.advance(NS);
                take(&limiter, size);
            }
        }
    }
}

#[test]
fn the_most_segments_cost_nothing_until_they_are_used() {
    let (limiter, clock) = emptied(Limit::sliding_window(3, YEAR, u32::MAX));
    clock.advance(YEAR - SECOND);
    assert_eq!(retry(limiter.try_acquire(1)), Some(SECOND));
}

#[test]
fn limits_keep_working_after_any_idle_time() {
    for idle in [300 * YEAR, 100_000 * YEAR, Duration::MAX / 2] {
        for limit in timed_kinds(MAX, SECOND) {
            let (limiter, clock) = emptied(limit);
            clock.advance(idle);
            take(&limiter, MAX);
            let mut waiter = [queue(limiter.acquire(MAX))];
            assert!(grant_times(&clock, &mut waiter)[0] <= ms(1020));
        }
    }
}

#[test]
fn the_end_of_the_clock_mints_nothing() {
    for limit in timed_kinds(2, SECOND) {
        let (limiter, clock) = emptied(limit);
        clock.advance(Duration::MAX);
        take(&limiter, 2);
        let mut waiter = queue(limiter.acquire(1).timeout(Duration::MAX));
        clock.advance(Duration::MAX);
        assert!(waiter.is_waiting());
    }
}

#[test]
fn a_wait_too_long_to_tell_does_not_wrap() {
    for limit in [
        Limit::token_bucket(MAX, 1, 100 * YEAR),
        Limit::rate(1, 100 * YEAR, MAX),
    ] {
        let (limiter, _clock) = emptied(limit);
        assert!(retry(limiter.try_acquire(MAX)).unwrap() > 500 * YEAR);
        let hopeless = at_once(limiter.acquire(MAX).timeout(200 * YEAR));
        assert_eq!(reason(hopeless), Reason::TimedOut);
    }
}

#[test]
fn many_of_the_largest_requests_can_wait() {
    for limit in timed_kinds(MAX, SECOND) {
        let (limiter, clock) = emptied(limit);
        let mut waiters = [(); 3].map(|()| queue(limiter.acquire(MAX)));
        assert_eq!(limiter.stats().queued, MAX);
        assert!(retry(limiter.try_acquire(MAX)).unwrap() >= SECOND);
        let seconds = grant_times(&clock, &mut waiters).into_iter();
        assert!(seconds.map(|time| time.as_secs()).eq([1, 2, 3]));
        assert_eq!(limiter.stats().queued, 0);
    }
}

#[test]
fn the_largest_queue_limit_is_still_a_limit() {
    let (limiter, _clock) = with_queue(Limit::concurrency(MAX), MAX, Order::OldestFirst);
    let _lease = limiter.try_acquire(1).unwrap();
    let _waiter = queue(limiter.acquire(MAX));
    assert_eq!(reason(at_once(limiter.acquire(1))), Reason::QueueFull);
}

#[test]
fn the_deepest_debt_does_not_wrap() {
    for size in [10, MAX] {
        for limit in timed_kinds(size, SECOND) {
            let (limiter, clock) = limiter(limit);
            clock.advance(200 * YEAR);
            let [first, second] = [(); 2].map(|()| limiter.try_reserve(1).unwrap());
            first.settle(MAX);
            assert!(retry(limiter.try_acquire(size)).is_some());
            second.settle(MAX);
            limiter.charge(MAX);
            assert_eq!(available(&limiter), 0);
            assert!(retry(limiter.try_acquire(size)).is_some());
        }
    }
}

#[test]
fn the_longest_timeout_and_pause_do_not_wrap() {
    for limit in all_kinds(1, SECOND) {
        let (limiter, clock) = limiter(limit);
        clock.advance(SECOND);
        let lease = limiter.try_acquire(1).unwrap();
        let mut waiter = queue(limiter.acquire(1).timeout(Duration::MAX));
        clock.advance(secs(2));
        drop(lease);
        assert!(waiter.is_granted());
        limiter.pause_for(Duration::MAX);
        clock.advance(200 * YEAR);
        assert_eq!(reason(limiter.try_acquire(1)), Reason::Paused);
    }
}

#[test]
fn a_pause_of_zero_stops_nothing() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    limiter.pause_for(ZERO);
    take(&limiter, 1);
}

#[test]
fn a_sum_that_overflows_is_too_large() {
    let (limiter, _clock) = limiter(Limit::fixed_window(MAX, SECOND));
    let chain = || Chain::new().take(&limiter, MAX).reserve(&limiter, 1);
    assert_eq!(reason(chain().try_acquire()), Reason::TooLarge);
    assert_eq!(reason(at_once(chain().acquire())), Reason::TooLarge);
    assert_eq!(available(&limiter), MAX);
}
