//! Requests that may wait, while Redis is down.

use permitbook::{Limit, Reason};
use permitbook_redis::{Outage, Redis, SameKeyChain, SharedLimiter};
use permitbook_test_servers::Server;

use crate::support::*;

/// Queues `count` waiters on an exhausted `rate 1/s`, and stops Redis when the first is due.
async fn start_outage(
    outage: Outage,
    count: usize,
) -> (Server, TestFixture, SharedLimiter, Vec<Waiter>) {
    let mut server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture
        .builder(Limit::rate(1, secs(1), 1))
        .on_outage(outage)
        .build()
        .unwrap();
    drop(limiter.try_acquire("k", 1).await.unwrap());
    let mut waiters = Vec::new();
    for _ in 0..count {
        waiters.push(spawn_waiter(&limiter, limiter.acquire("k", 1)).await);
    }
    assert_eq!(get_remaining(&limiter, "k").await, 0);
    tokio::time::sleep(millis(20)).await;
    server.stop();
    fixture.clock.advance(secs(1));
    wait_until("a call fails", async || {
        fixture.redis.last_error().is_some()
    })
    .await;
    tokio::time::sleep(millis(20)).await;
    (server, fixture, limiter, waiters)
}

#[tokio::test]
async fn waiters_outlast_a_restart_under_either_policy() {
    for outage in [Outage::Refuse, Outage::Allow] {
        let (mut server, fixture, limiter, waiters) = start_outage(outage, 5).await;
        fixture.clock.advance(secs(8));
        tokio::time::sleep(millis(150)).await;
        assert_eq!(limiter.stats().queued, 5);
        server.restart();
        wait_until_reconnected(&fixture.redis).await;
        for (served, waiter) in (1..).zip(waiters) {
            fixture.clock.advance(secs(1));
            assert!(join_waiter(waiter).await.is_ok());
            assert_eq!(get_remaining(&limiter, "k").await, 0);
            assert_eq!(limiter.stats().queued, 5 - served);
        }
        assert_eq!(limiter.stats().unanswered, 0);
    }
}

#[tokio::test]
async fn after_the_grace_period_refuse_ends_every_waiter_and_later_ones_do_not_wait() {
    let (_server, fixture, limiter, waiters) = start_outage(Outage::Refuse, 20).await;
    fixture.clock.advance(millis(9999));
    tokio::time::sleep(millis(150)).await;
    assert_eq!(limiter.stats().queued, 20);
    fixture.clock.advance(millis(1));
    for waiter in waiters {
        assert_eq!(
            get_refusal(join_waiter(waiter).await),
            (Reason::Unavailable, None)
        );
    }
    assert_eq!(
        get_reason(limiter.acquire("another", 1).await),
        Reason::Unavailable
    );
    assert_eq!(limiter.stats().unanswered, 21);
}

#[tokio::test]
async fn after_the_grace_period_allow_serves_at_the_limits_pace_until_redis_returns() {
    let (mut server, fixture, limiter, mut waiters) = start_outage(Outage::Allow, 9).await;
    fixture.clock.advance(secs(9));
    for (served, waiter) in (1..).zip(waiters.drain(..3)) {
        fixture.clock.advance(secs(1));
        assert!(join_waiter(waiter).await.is_ok());
        assert_eq!(limiter.stats().queued, 9 - served);
    }
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    assert_eq!(limiter.stats().granted_unanswered, 4);

    server.restart();
    wait_until_reconnected(&fixture.redis).await;
    wait_until("Redis serves them again", async || {
        fixture.clock.advance(millis(100));
        let stats = limiter.stats();
        stats.granted > stats.granted_unanswered + 1
    })
    .await;
}

#[tokio::test]
async fn the_policy_decides_a_waiter_whose_own_timeout_passes_first() {
    let mut server = Server::start();
    server.stop();
    for (outage, expected) in [
        (Outage::Refuse, [Some(Reason::Unavailable); 2]),
        (Outage::Allow, [None, Some(Reason::TimedOut)]),
    ] {
        let fixture = TestFixture::at(Redis::server(server.url()));
        let limiter = fixture
            .builder(Limit::at_most(1, HOUR))
            .on_outage(outage)
            .build()
            .unwrap();
        for expected in expected {
            let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1).timeout(secs(2))).await;
            fixture.clock.advance(secs(2));
            assert_eq!(
                join_waiter(waiter)
                    .await
                    .err()
                    .map(|refusal| refusal.reason()),
                expected
            );
        }
    }
}

#[tokio::test]
async fn a_chain_that_waits_in_an_outage_passes_each_links_policy() {
    let mut server = Server::start();
    server.stop();
    let fixture = TestFixture::at(Redis::server(server.url()).outage_grace_period(secs(0)));
    let limiters = [
        (
            "slots",
            Limit::concurrency(9),
            Outage::Local(Limit::concurrency(1)),
        ),
        ("calls", Limit::at_most(9, HOUR), Outage::Allow),
    ]
    .map(|(name, limit, outage)| {
        SharedLimiter::builder(&fixture.redis, name, limit)
            .on_outage(outage)
            .build()
            .unwrap()
    });
    let both = SameKeyChain::new(limiters.each_ref()).unwrap();
    let lease = both.acquire("k", [1, 1]).await.unwrap();
    let waiter = spawn_waiter(&limiters[0], both.acquire("k", [1, 1])).await;
    drop(lease);
    assert!(join_waiter(waiter).await.is_ok());
    assert_eq!(
        limiters.map(|limiter| limiter.stats().granted_unanswered),
        [2, 2]
    );
}

#[tokio::test]
async fn the_policy_decides_no_waiter_once_redis_answers_other_calls_again() {
    let (mut server, fixture, limiter, _waiters) = start_outage(Outage::Allow, 1).await;
    server.restart();
    wait_until_reconnected(&fixture.redis).await;
    let admin = fixture.create_second_client_limiter(Limit::rate(1, secs(1), 1));
    admin.pause_key_for("k", HOUR).await.unwrap();
    // The grace period ends before the queue's next call, as it can behind many other queues.
    fixture.clock.advance(secs(10));
    for _ in 0..3 {
        assert_eq!(get_remaining(&limiter, "k").await, 0);
    }
    let stats = limiter.stats();
    assert_eq!((stats.queued, stats.unanswered), (1, 0));
}
