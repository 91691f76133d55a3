//! Fewer round trips, with the same answers.

use futures_util::future::join_all;
use permitbook::{Limit, Reason};
use permitbook_redis::Redis;
use permitbook_test_servers::Server;

use crate::support::*;

#[tokio::test]
async fn concurrent_callers_share_a_script_call_and_each_hears_its_own_quota() {
    let server = Server::start();
    let redis = build_with_long_timeout(Redis::server(server.url()));
    let limiter = create_hourly_limiter(&redis, 25);
    redis.check().await.unwrap();
    let before = server.script_calls();

    let answers = join_all((0..20).map(|_| limiter.try_acquire_with_quota("k", 2))).await;
    assert_eq!(server.script_calls() - before, 1);
    for (nth, (result, quota)) in (1..).zip(answers) {
        assert_eq!(
            (result.is_ok(), quota.unwrap().remaining),
            (nth <= 12, 25 - 2 * nth.min(12))
        );
    }
}

#[tokio::test]
async fn a_crowd_of_every_kind_on_many_keys_is_counted_exactly() {
    let fixture = TestFixture::new();
    let limiters: Vec<_> = (0..)
        .zip(every_kind(7))
        .map(|(n, limit)| fixture.named(&format!("{n}"), limit))
        .collect();
    let tries = (0..6 * 50 * 10).map(|n| {
        tokio::spawn(
            limiters[n % 6]
                .acquire(format!("{}", n / 6 % 50), 2)
                .timeout(secs(0)),
        )
    });
    let results = join_all(tries).await;
    assert_eq!(results.iter().flatten().flatten().count(), 6 * 50 * 3);
}

#[tokio::test]
async fn a_flood_on_a_spent_key_stays_here_and_sees_a_reset_within_100_ms() {
    let (server, limit) = (Server::start(), Limit::fixed_window(1, secs(60)));
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture.limiter(limit.clone());
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    assert!(limiter.try_acquire("k", 1).await.is_err());
    fixture
        .create_second_client_limiter(limit)
        .reset("k")
        .await
        .unwrap();

    let before = server.script_calls();
    for elapsed in 0..100 {
        let retry = secs(60) - millis(elapsed);
        assert_eq!(
            get_refusal(limiter.try_acquire("k", 1).await),
            (Reason::Exhausted, Some(retry))
        );
        fixture.clock.advance(millis(1));
    }
    assert_eq!(server.script_calls(), before);
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    assert_eq!(limiter.stats().refused, 101);
}

#[tokio::test]
async fn a_flood_of_refusals_lets_other_tasks_run() {
    let limiter = TestFixture::new().limiter(Limit::fixed_window(1, HOUR));
    limiter.charge("k", 1).await.unwrap();
    assert!(limiter.try_acquire("k", 1).await.is_err());
    let other = tokio::spawn(async {});
    for _ in 0..1000 {
        assert!(limiter.try_acquire("k", 1).await.is_err());
    }
    assert!(other.is_finished());
}
