//! Different limits on one key: in a rolling deploy, after a rollback, and by an override.

use std::time::Duration;

use permitbook::{Clock, Limit, Reason};
use permitbook_redis::SharedLimiter;

use crate::support::*;

fn parse(text: &str) -> Limit {
    text.parse().unwrap()
}

fn start_processes<const N: usize>(fixture: &TestFixture, limits: [&str; N]) -> [SharedLimiter; N] {
    limits.map(|limit| fixture.create_second_client_limiter(parse(limit)))
}

#[tokio::test]
async fn each_grant_fits_the_limit_of_its_process_counting_all_grants() {
    for seed in 0..4 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let fixture = TestFixture::new();
        let limits = [(20, secs(2)), (2, millis(200)), (7, millis(900))];
        let limiters = start_processes(&fixture, ["20/2s", "2/200ms", "7/900ms"]);
        let mut grant_times: Vec<Duration> = Vec::new();
        for step in 0..500 {
            // A limit counts exactly from its first use of the key.
            let process = if step < 3 { step } else { rng.usize(..3) };
            let (now, (capacity, span)) = (fixture.clock.now(), limits[process]);
            let in_span = grant_times
                .iter()
                .filter(|time| **time + span > now)
                .count();
            let is_granted = limiters[process].try_acquire("k", 1).await.is_ok();
            assert_eq!(is_granted, in_span < capacity, "seed {seed}, step {step}");
            grant_times.extend(is_granted.then_some(now));
            fixture.clock.advance(millis(rng.u64(0..40)));
        }
    }
}

#[tokio::test]
async fn a_fixed_window_beside_two_other_limits_counts_their_grants() {
    let fixture = TestFixture::new();
    let limiters = start_processes(&fixture, ["fixed window 20/2s", "20/2s", "2/200ms"]);
    let mut window_counts = [0; 5];
    for step in 0..1000 {
        for (process, limiter) in limiters.iter().enumerate() {
            if limiter.try_acquire("k", 1).await.is_ok() {
                window_counts[step / 200] += 1;
                assert!(
                    process > 0 || window_counts[step / 200] <= 20,
                    "{window_counts:?}"
                );
            }
        }
        fixture.clock.advance(millis(10));
    }
    // The shortest limit may add its 2 in each 200 ms to the 20 that another took at once.
    assert!(
        window_counts.iter().all(|count| (20..=38).contains(count)),
        "{window_counts:?}"
    );
}

#[tokio::test]
async fn two_rates_each_refill_at_their_own_pace() {
    let fixture = TestFixture::new();
    let [slow, fast] = start_processes(&fixture, ["rate 1/s, burst 10", "rate 100/s, burst 10"]);
    drop(slow.try_acquire("k", 10).await.unwrap());
    for elapsed in 1..=5 {
        assert_eq!(
            get_remaining(&fast, "k").await,
            if elapsed == 1 { 0 } else { 10 }
        );
        fixture.clock.advance(secs(1));
        assert_eq!(get_remaining(&slow, "k").await, elapsed);
    }
    // The other's grants use up the slow limit's permits, but leave it no debt.
    drop(fast.try_acquire("k", 10).await.unwrap());
    assert_eq!(
        get_refusal(slow.try_acquire("k", 1).await),
        (Reason::Exhausted, Some(secs(1)))
    );
}

#[tokio::test]
async fn old_usage_is_not_charged_to_a_shorter_limit_as_if_it_were_new() {
    let fixture = TestFixture::new();
    let [old, new] = start_processes(&fixture, ["1000/h", "5/200ms"]);
    drop(old.try_acquire("k", 10).await.unwrap());
    for _ in 0..12 {
        fixture.clock.advance(millis(400));
        assert!(new.try_acquire("k", 1).await.is_ok());
        assert!(old.try_acquire("k", 1).await.is_ok());
    }
    assert_eq!(get_remaining(&old, "k").await, 1000 - 34);
}

#[tokio::test]
async fn a_rollback_restores_the_usage_until_it_would_have_expired() {
    for (elapsed, expected) in [(secs(120), 19), (HOUR * 24, 99)] {
        let fixture = TestFixture::new();
        let limiter = fixture.limiter(parse("100/day"));
        drop(limiter.try_acquire("k", 80).await.unwrap());
        limiter.set_limit(parse("10/s")).unwrap();
        fixture.clock.advance(elapsed);
        drop(limiter.try_acquire("k", 1).await.unwrap());
        limiter.set_limit(parse("100/day")).unwrap();
        assert_eq!(get_remaining(&limiter, "k").await, expected);
    }
}

#[tokio::test]
async fn a_change_of_limit_applies_to_an_idle_key_from_when_it_was_made() {
    let fixture = TestFixture::new();
    let limiter = fixture.limiter(parse("rate 1/s, burst 100"));
    drop(limiter.try_acquire("k", 100).await.unwrap());
    fixture.clock.advance(secs(10));
    limiter.set_limit(parse("rate 5/s, burst 100")).unwrap();
    fixture.clock.advance(secs(10));
    assert_eq!(get_remaining(&limiter, "k").await, 60);
}

#[tokio::test]
async fn an_override_applies_in_every_process_until_it_is_removed() {
    for (limit, higher) in [
        ("10/h", "20/h"),
        ("10 at a time", "20 at a time"),
        ("10/h", "20/calendar year"),
    ] {
        let fixture = TestFixture::new();
        let [admin, limiter] = start_processes(&fixture, [limit, limit]);
        let _first = limiter.try_acquire("k", 4).await.unwrap();
        admin.set_key_limit("k", parse(higher)).await.unwrap();
        let _second = limiter.try_acquire("k", 15).await.unwrap();
        assert_eq!(get_remaining(&admin, "k").await, 1);
        assert_eq!(
            get_reason(limiter.try_acquire("other", 15).await),
            Reason::TooLarge
        );

        admin.remove_key_limit("k").await.unwrap();
        assert_eq!(
            get_reason(limiter.try_acquire("k", 1).await),
            Reason::Exhausted
        );
        assert_eq!(limiter.quota("k").await.unwrap().limit, 10);
    }
}

#[tokio::test]
async fn an_override_outlasts_its_keys_usage_and_must_be_of_the_same_class() {
    let fixture = TestFixture::new();
    let [admin, limiter] = start_processes(&fixture, ["10/s", "10/s"]);
    admin.set_key_limit("k", parse("1/s")).await.unwrap();
    fixture.clock.advance(HOUR * 24 * 365);
    assert_eq!(get_remaining(&limiter, "k").await, 1);
    let error = admin
        .set_key_limit("k", Limit::concurrency(1))
        .await
        .unwrap_err();
    assert!(error.to_string().contains("concurrency"), "{error}");
}

#[tokio::test]
async fn a_new_calendar_window_counts_a_grant_under_another_limit() {
    let fixture = TestFixture::new();
    let [calendar, other] = start_processes(&fixture, ["10/calendar hour", "100/day"]);
    fixture.clock.advance(secs(3599));
    drop(other.try_acquire("k", 1).await.unwrap());
    drop(calendar.try_acquire("k", 1).await.unwrap());
    let _reservation = other.try_reserve("k", 1).await.unwrap();
    fixture.clock.advance(secs(2));
    drop(other.try_acquire("k", 8).await.unwrap());
    assert_eq!(get_remaining(&calendar, "k").await, 1);
}
