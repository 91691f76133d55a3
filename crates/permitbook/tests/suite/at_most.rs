//! `at_most` does not refuse a caller who keeps to it, and never exceeds its limit in any span.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use permitbook::{Clock, Limit, Limiter};

use crate::support::*;

/// Makes `batch_count` batches of `batch_size` calls, `interval` apart, after `offset`. Returns
/// the number of refused calls, which must be the same for a `Limiter` and for a key.
fn count_refusals(
    (limit, span): (u64, Duration),
    offset: Duration,
    (batch_count, batch_size): (u64, u64),
    interval: Duration,
) -> u64 {
    let (limiter, clock) = limiter(Limit::at_most(limit, span));
    let keyed = keyed_on(&clock, Limit::at_most(limit, span));
    let mut grant_times = VecDeque::new();
    clock.advance(offset);
    for _ in 0..batch_count {
        for _ in 0..batch_size {
            let result = limiter.try_consume(1);
            assert_eq!(keyed.try_consume(&1, 1), result);
            grant_times.extend(result.ok().map(|()| clock.now()));
            if grant_times.len() as u64 > limit {
                let elapsed = clock.now() - grant_times.pop_front().unwrap();
                assert!(elapsed >= span, "more than {limit} grants in {elapsed:?}");
            }
        }
        clock.advance(interval);
    }
    limiter.stats().refused
}

const OFFSETS: [Duration; 3] = [Duration::ZERO, NS, Duration::from_nanos(123_456_789)];

#[test]
fn a_caller_at_exactly_a_limit_of_up_to_100_is_never_refused() {
    for offset in OFFSETS {
        for (limit, batches, interval) in [
            ((1, SECOND), (12, 1), SECOND),
            ((1, MINUTE), (600, 1), MINUTE),
            ((5, SECOND), (600, 1), ms(200)),
            ((5, SECOND), (120, 5), SECOND),
            ((100, SECOND), (600, 1), ms(10)),
            ((100, SECOND), (30, 20), ms(200)),
        ] {
            let refused = count_refusals(limit, offset, batches, interval);
            assert_eq!(refused, 0, "{limit:?} in batches of {}", batches.1);
        }
    }
}

#[test]
fn an_even_caller_at_exactly_a_limit_above_100_loses_at_most_1_percent() {
    for offset in OFFSETS {
        for limit in [101, 125, 160, 199, 250, 1000, 2500] {
            let interval = Duration::from_nanos(1_000_000_000u64.div_ceil(limit));
            let call_count = 10 * limit;
            let refused = count_refusals((limit, SECOND), offset, (call_count, 1), interval);
            assert!(refused * 100 <= call_count, "{refused} of {call_count}");
        }
    }
}

#[test]
fn batches_at_exactly_a_limit_above_100_are_never_refused() {
    for offset in OFFSETS {
        for (batch_size, interval) in [(1000, SECOND), (250, ms(250)), (10, ms(10))] {
            let batches = (5000 / batch_size, batch_size);
            let refused = count_refusals((1000, SECOND), offset, batches, interval);
            assert_eq!(refused, 0, "batches of {batch_size}");
        }
    }
}

#[test]
fn a_caller_above_the_limit_never_exceeds_it_in_any_span() {
    for limit in [1, 99, 100, 101, 700] {
        let interval = Duration::from_nanos(1_234_567);
        assert!(count_refusals((limit, SECOND), NS, (4000, 2), interval) > 0);
    }
}

#[test]
fn a_grant_stops_counting_exactly_one_span_later() {
    for limit in [1, 100, 101, 1_000_000] {
        let (limiter, clock) = limiter(Limit::per_second(limit));
        clock.advance(OFFSETS[2]);
        take(&limiter, limit);
        clock.advance(SECOND - NS);
        assert_eq!(retry(limiter.try_acquire(1)), Some(NS));
        clock.advance(NS);
        take(&limiter, limit);
    }
}

/// From a limit of 16,000, the fast path dates grants later than they were made. It does so only
/// on the system clock, so these tests have to sleep.
fn assert_batches_a_span_apart_are_granted(limit: u64, permits_per_call: u64) {
    let span = ms(200);
    let limiter = Limiter::new(Limit::at_most(limit, span)).unwrap();
    for batch in 0..3 {
        let calls = 0..limit / permits_per_call;
        let refused = calls.filter(|_| limiter.try_consume(permits_per_call).is_err());
        assert_eq!(refused.count(), 0, "refusals in batch {batch} of {limit}");
        thread::sleep(span);
    }
}

#[test]
fn batches_a_span_apart_are_granted_on_the_system_clock() {
    assert_batches_a_span_apart_are_granted(15_000, 1);
}

#[test]
fn postdated_batches_a_span_apart_lose_at_most_1_percent() {
    let span = ms(200);
    let limiter = Limiter::new(Limit::at_most(16_000, span)).unwrap();
    for batch in 0..3 {
        let refused = (0..16_000).filter(|_| limiter.try_consume(1).is_err());
        assert!(refused.count() <= 160, "batch {batch}");
        thread::sleep(span);
    }
}

#[test]
fn a_request_for_the_whole_limit_is_granted_a_span_after_the_latest_postdated_time() {
    let span = ms(200);
    let limiter = Limiter::new(Limit::at_most(16_000, span)).unwrap();
    take(&limiter, 1);
    take(&limiter, 1);
    // 8 ticks of a 100 Hz kernel.
    thread::sleep(span + ms(80));
    assert_eq!(limiter.try_consume(16_000), Ok(()));
}
