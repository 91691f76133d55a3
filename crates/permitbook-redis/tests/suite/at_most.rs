//! When the charges of an `at_most` limit expire.

use std::time::Duration;

use permitbook::{Limit, Reason};

use crate::support::*;

#[tokio::test]
async fn a_caller_at_exactly_the_limit_is_never_refused() {
    for (limit, batch_size, interval) in [
        (Limit::at_most(1, secs(60)), 1, secs(60)),
        (Limit::at_most(5, secs(1)), 1, millis(200)),
        (Limit::at_most(5, secs(1)), 5, secs(1)),
        (Limit::at_most(100, secs(1)), 1, millis(10)),
    ] {
        let fixture = TestFixture::new();
        let limiter = fixture.limiter(limit.clone());
        for batch_index in 0..250 {
            for _ in 0..batch_size {
                let result = limiter.try_acquire("k", 1).await;
                assert!(result.is_ok(), "{limit}, batch {batch_index}");
            }
            fixture.clock.advance(interval);
        }
    }
}

#[tokio::test]
async fn a_charge_expires_after_exactly_one_span() {
    let (fixture, microsecond) = (TestFixture::new(), Duration::from_micros(1));
    let limiter = fixture.limiter(Limit::at_most(1, secs(60)));
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    fixture.clock.advance(secs(60) - microsecond);
    assert_eq!(
        get_refusal(limiter.try_acquire("k", 1).await),
        (Reason::Exhausted, Some(microsecond))
    );
    fixture.clock.advance(microsecond);
    assert!(limiter.try_acquire("k", 1).await.is_ok());
}

#[tokio::test]
async fn charges_in_one_segment_merge_only_above_100_permits() {
    // Segments are 1 s long. `expected_used` is read when the first charge is one span old.
    for (size, first_permits, interval, expected_used) in [
        (100, 99, millis(999), 1),
        (100, 100, millis(999), 100),
        (101, 1, millis(999), 2),
        (101, 1, millis(1000), 1),
    ] {
        let fixture = TestFixture::new();
        let limiter = fixture.limiter(Limit::at_most(size, secs(100)));
        limiter.charge("k", first_permits).await.unwrap();
        fixture.clock.advance(interval);
        limiter.charge("k", 1).await.unwrap();
        fixture.clock.advance(secs(100) - interval);
        assert_eq!(size - get_remaining(&limiter, "k").await, expected_used);
        fixture.clock.advance(interval);
        assert_eq!(get_remaining(&limiter, "k").await, size);
    }
}

#[tokio::test]
async fn each_round_of_waiters_adds_exactly_one_span_to_the_retry_time() {
    let limiter = TestFixture::new().limiter(Limit::at_most(2, secs(60)));
    limiter.charge("k", 2).await.unwrap();
    let _first = spawn_waiter(&limiter, limiter.acquire("k", 2)).await;
    let _second = spawn_waiter(&limiter, limiter.acquire("k", 2)).await;
    assert_eq!(
        get_refusal(limiter.try_acquire("k", 1).await).1,
        Some(secs(180))
    );
}
