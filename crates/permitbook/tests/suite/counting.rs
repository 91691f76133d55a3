//! How each kind of limit counts, and the retry times that it gives.

use std::time::Duration;

use permitbook::{Limit, ManualClock, Quota, Reason};

use crate::support::*;

#[test]
fn every_kind_starts_full_and_a_refusal_spends_nothing() {
    for limit in all_kinds(10, SECOND) {
        let (limiter, _clock) = limiter(limit);
        assert_eq!(available(&limiter), 10);
        let _lease = limiter.try_acquire(6).unwrap();
        assert_eq!(reason(limiter.try_acquire(5)), Reason::Exhausted);
        assert_eq!(available(&limiter), 4);
        assert!(limiter.try_acquire(4).is_ok());
    }
}

#[test]
fn only_concurrency_gets_permits_back_on_release() {
    for limit in timed_kinds(10, SECOND) {
        let (limiter, _clock) = limiter(limit);
        take(&limiter, 6);
        assert_eq!(available(&limiter), 4);
    }
    let (limiter, _clock) = limiter(Limit::concurrency(10));
    take(&limiter, 6);
    assert_eq!(available(&limiter), 10);
}

#[test]
fn time_does_nothing_for_concurrency() {
    let (limiter, clock) = limiter(Limit::concurrency(1));
    let _lease = limiter.try_acquire(1).unwrap();
    clock.advance(YEAR);
    assert_eq!(retry(limiter.try_acquire(1)), None);
}

#[test]
fn a_bucket_is_full_after_a_century() {
    let (limiter, clock) = limiter(Limit::token_bucket(1_000_000, 1_000_000, SECOND));
    take(&limiter, 1);
    clock.advance(100 * YEAR);
    assert_eq!(available(&limiter), 1_000_000);
}

#[test]
fn frequent_calls_lose_no_part_of_a_period() {
    let (limiter, clock) = emptied(Limit::token_bucket(10, 1, ms(100)));
    let grants = (0..1001 / 7).filter(|_| {
        clock.advance(ms(7));
        limiter.try_acquire(1).is_ok()
    });
    assert_eq!(grants.count(), 10);
}

#[test]
fn a_period_can_be_shorter_than_a_millisecond() {
    let (limiter, clock) = emptied(Limit::token_bucket(10, 1, MS / 2));
    clock.advance(ms(5) - NS);
    assert_eq!(available(&limiter), 9);
    clock.advance(NS);
    assert_eq!(available(&limiter), 10);
}

#[test]
fn a_bucket_retries_after_the_periods_needed_less_the_part_passed() {
    let (limiter, clock) = emptied(Limit::token_bucket(10, 2, SECOND));
    clock.advance(ms(300));
    assert_eq!(retry(limiter.try_acquire(5)), Some(ms(2700)));
}

#[test]
fn the_grid_starts_when_the_limiter_is_built() {
    let clock = ManualClock::new();
    clock.advance(ms(700));
    let limiter = limiter_on(&clock, Limit::fixed_window(1, SECOND));
    clock.advance(ms(5200));
    take(&limiter, 1);
    assert_eq!(retry(limiter.try_acquire(1)), Some(ms(800)));
}

#[test]
fn a_fixed_window_retries_after_the_rest_of_the_window() {
    let (limiter, clock) = emptied(Limit::fixed_window(2, secs(20)));
    clock.advance(secs(19));
    assert_eq!(retry(limiter.try_acquire(1)), Some(SECOND));
}

#[test]
fn a_sliding_window_retries_when_enough_segments_have_left() {
    let (limiter, clock) = limiter(Limit::sliding_window(2, MINUTE, 6));
    for _ in 0..2 {
        take(&limiter, 1);
        clock.advance(secs(10));
    }
    assert_eq!(retry(limiter.try_acquire(1)), Some(secs(40)));
    assert_eq!(retry(limiter.try_acquire(2)), Some(secs(50)));
}

#[test]
fn uneven_segments_still_last_the_whole_window() {
    let (limiter, clock) = limiter(Limit::sliding_window(1, SECOND, 7));
    for _ in 0..1000 {
        take(&limiter, 1);
        clock.advance(SECOND - NS);
        assert_eq!(retry(limiter.try_acquire(1)), Some(NS));
        clock.advance(NS);
    }
}

#[test]
fn a_long_history_of_large_grants_leaves_in_order() {
    let sizes = || (0..1000).map(|segment| 1_u64 << (segment % 50));
    let limit = sizes().sum();
    let limit = Limit::sliding_window(limit, SECOND, 1000);
    let (limiter, clock) = limiter(limit.clone());
    let keyed = keyed_on(&clock, limit);
    for round in 0..3 {
        for size in sizes() {
            if round > 0 {
                assert_eq!(available(&limiter), size);
                assert_eq!(keyed.quota(&0).remaining, size);
            }
            take(&limiter, size);
            drop(keyed.try_acquire(&0, size).unwrap());
            clock.advance(MS);
        }
    }
}

#[test]
fn a_rate_saves_no_more_than_its_burst() {
    let (limiter, clock) = emptied(Limit::rate(5, SECOND, 5));
    clock.advance(secs(2));
    assert_eq!((0..6).filter(|_| limiter.try_acquire(1).is_ok()).count(), 5);
}

#[test]
fn refusals_do_not_move_a_rate() {
    let (limiter, clock) = limiter(Limit::rate(1, MINUTE, 1));
    let grants = (0..1000).filter(|_| {
        clock.advance(MS);
        limiter.try_acquire(1).is_ok()
    });
    assert_eq!(grants.count(), 1);
    assert_eq!(retry(limiter.try_acquire(1)), Some(secs(59) + MS));
}

#[test]
fn a_rate_is_exact_at_600_million_a_second() {
    let (limiter, clock) = emptied(Limit::rate(600_000_000, SECOND, 600_000_000));
    clock.advance(ms(500));
    assert_eq!(available(&limiter), 300_000_000);
}

#[test]
fn a_rate_of_7_per_3_seconds_never_drifts() {
    let (limiter, clock) = emptied(Limit::rate(7, secs(3), 2));
    let mut elapsed = Duration::ZERO;
    for permit in 1..=7000_u64 {
        let wait = retry(limiter.try_acquire(1)).unwrap();
        clock.advance(wait);
        elapsed += wait;
        take(&limiter, 1);
        let exact = (permit * 3_000_000_000).div_ceil(7);
        assert_eq!(elapsed, Duration::from_nanos(exact));
    }
}

#[test]
fn at_most_keeps_its_bound_in_every_span_and_gives_98_percent_of_it() {
    let (span, step) = (ms(200), Duration::from_micros(97));
    let (limiter, clock) = limiter(Limit::at_most(20, span));
    clock.advance(YEAR + ms(199));
    let mut grants = Vec::new();
    for tick in 0..(100 * span.as_micros() / step.as_micros()) as u32 {
        while limiter.try_acquire(1).is_ok() {
            grants.push(step * tick);
        }
        clock.advance(step);
    }
    assert!(grants.windows(21).all(|run| run[20] - run[0] >= span));
    assert!(grants.len() >= 20 * 98, "{}", grants.len());
}

#[test]
fn at_most_counts_a_grant_for_its_span_and_up_to_2_percent_more() {
    for offset in [Duration::ZERO, NS, ms(7), ms(20) - NS, ms(20), SECOND - NS] {
        let (limiter, clock) = limiter(Limit::at_most(1, SECOND));
        clock.advance(offset);
        take(&limiter, 1);
        let counted_for = retry(limiter.try_acquire(1)).unwrap();
        assert!((SECOND..=ms(1020)).contains(&counted_for), "{offset:?}");
    }
}

#[test]
fn a_manual_limit_ignores_time_and_gives_no_retry_time() {
    for limit in timed_kinds(4, SECOND).into_iter().take(3) {
        let (limiter, clock) = emptied(limit.manual());
        clock.advance(YEAR);
        assert_eq!(retry(limiter.try_acquire(1)), None);
        let _waiter = queue(limiter.acquire(1));
        assert_eq!(clock.until_next_timer(), None);
    }
}

#[test]
fn replenish_does_one_step() {
    for (limit, after_each_step) in [
        (Limit::token_bucket(5, 2, SECOND), [2, 4, 5]),
        (Limit::fixed_window(5, SECOND), [5, 5, 5]),
        (Limit::sliding_window(5, SECOND, 3), [0, 0, 5]),
    ] {
        let (limiter, _clock) = emptied(limit.manual());
        for expected in after_each_step {
            assert!(limiter.replenish());
            assert_eq!(available(&limiter), expected);
        }
    }
}

#[test]
fn replenish_does_nothing_to_an_automatic_or_concurrency_limit() {
    for limit in all_kinds(3, SECOND) {
        let (limiter, _clock) = limiter(limit);
        let _lease = limiter.try_acquire(3).unwrap();
        assert!(!limiter.replenish());
        assert_eq!(available(&limiter), 0);
    }
}

#[test]
fn a_limit_can_start_with_fewer_than_all_its_permits() {
    for limit in timed_kinds(10, SECOND) {
        for permits in [0, 3, 10] {
            let (limiter, clock) = limiter(limit.clone().starting_with(permits));
            assert_eq!(available(&limiter), permits);
            clock.advance(secs(2));
            assert_eq!(available(&limiter), 10);
        }
    }
}

#[test]
fn the_quota_says_what_is_left_and_when_more_comes() {
    let quota = |remaining, more_in| Quota {
        limit: 10,
        remaining,
        more_in,
    };
    let (limiter, clock) = limiter(Limit::token_bucket(10, 1, SECOND));
    assert_eq!(limiter.quota(), quota(10, None));
    clock.advance(ms(400));
    let (answer, after_grant) = limiter.try_acquire_with_quota(7);
    assert!(answer.is_ok());
    assert_eq!(after_grant, quota(3, Some(ms(600))));
    let (answer, after_refusal) = limiter.try_acquire_with_quota(5);
    assert_eq!(retry(answer), Some(ms(1600)));
    assert_eq!(after_refusal, after_grant);
    assert_eq!(counts(&limiter), (1, 1));
}

#[test]
fn the_quota_has_nothing_left_while_no_request_would_be_granted() {
    let left = |quota: Quota| (quota.remaining, quota.more_in);
    let (limiter, _clock) = limiter(Limit::token_bucket(10, 1, SECOND));
    take(&limiter, 7);
    let waiter = queue(limiter.acquire(4));
    assert_eq!(left(limiter.quota()), (0, Some(secs(2))));
    drop(waiter);
    limiter.pause_for(MINUTE);
    assert_eq!(left(limiter.quota()), (0, Some(MINUTE)));
    let (closed, _clock) = crate::support::limiter(Limit::concurrency(1));
    closed.close();
    assert_eq!(left(closed.quota()), (0, None));
}
