//! Concurrency leases, and settling.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use permitbook::{Limit, Reason};
use permitbook_redis::{Redis, SharedLimiter};
use permitbook_test_servers::Server;
use tokio::sync::Notify;

use crate::support::*;

#[tokio::test]
async fn settling_an_acquired_lease_charges_an_excess_and_refunds_nothing() {
    let limiter = TestFixture::new().limiter(Limit::fixed_window(100, HOUR));
    let lease = limiter.acquire("k", 30).await.unwrap();
    assert_eq!(get_remaining(&limiter, "k").await, 70);
    lease.settle(5).await.unwrap();
    assert_eq!(get_remaining(&limiter, "k").await, 70);

    drop(limiter.acquire("k", 10).await.unwrap().settle(25));
    assert_eq!(get_remaining(&limiter, "k").await, 45);
    limiter
        .acquire("k", 1)
        .await
        .unwrap()
        .settle(u64::MAX)
        .await
        .unwrap();
    assert_eq!(
        get_reason(limiter.try_acquire("k", 1).await),
        Reason::Exhausted
    );
}

#[tokio::test]
async fn a_living_holder_keeps_its_lease_for_many_lives() {
    let server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture
        .builder(Limit::concurrency(1))
        .lease_life(secs(3))
        .build()
        .unwrap();
    let lease = limiter.try_acquire("k", 1).await.unwrap();
    for _ in 0..10 {
        let calls = server.script_calls();
        fixture.clock.advance(secs(1));
        wait_until("it is renewed", async || server.script_calls() > calls).await;
        assert_eq!(
            get_reason(limiter.try_acquire("k", 1).await),
            Reason::Exhausted
        );
    }
    assert!(!lease.is_lost());
    lease.release().await.unwrap();
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn a_holder_that_was_stuck_learns_of_its_loss_and_releases_nobody_elses_permit() {
    let fixture = TestFixture::new();
    let limiter = fixture
        .builder(Limit::concurrency(1))
        .lease_life(secs(3))
        .build()
        .unwrap();
    let stuck = limiter.try_acquire("k", 1).await.unwrap();
    fixture.clock.advance(secs(3));
    assert!(stuck.is_lost());

    let next = limiter.try_acquire("k", 1).await.unwrap();
    stuck.release().await.unwrap();
    assert_eq!(get_remaining(&limiter, "k").await, 0);
    assert!(!next.is_lost());
}

#[tokio::test]
async fn a_holder_learns_at_its_next_renewal_that_redis_forgot_it() {
    let server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let lease = fixture
        .limiter(Limit::concurrency(1))
        .try_acquire("k", 1)
        .await
        .unwrap();
    server.command::<()>(&["FLUSHALL"]);
    fixture.clock.advance(secs(5));
    tokio::time::timeout(TEST_TIMEOUT, lease.lost())
        .await
        .unwrap();
    assert!(lease.is_lost());
}

#[tokio::test]
async fn a_failed_renewal_is_tried_again() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let fixture = TestFixture::at(Redis::server(&proxy.url));
    let lease = fixture
        .limiter(Limit::concurrency(1))
        .try_acquire("k", 1)
        .await
        .unwrap();
    proxy.next_reply_is(Fault::Lost);
    fixture.clock.advance(secs(10));
    wait_until("the renewal fails", async || {
        fixture.redis.last_error().is_some()
    })
    .await;

    let calls = server.script_calls();
    fixture.clock.advance(secs(1));
    wait_until("it is renewed", async || server.script_calls() > calls).await;
    fixture.redis.check().await.unwrap();
    fixture.clock.advance(secs(10));
    assert!(!lease.is_lost());
}

#[tokio::test]
async fn a_release_that_redis_missed_is_sent_again() {
    let mut server = Server::with("appendonly yes\nappendfsync always");
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture.limiter(Limit::concurrency(1));
    let lease = limiter.try_acquire("k", 1).await.unwrap();
    server.stop();
    assert!(lease.release().await.is_err());
    server.restart();
    assert_eq!(get_remaining(&limiter, "k").await, 0);

    fixture.clock.advance(secs(1));
    wait_until("it is back", async || {
        get_remaining(&limiter, "k").await == 1
    })
    .await;
}

#[tokio::test]
async fn a_request_dropped_in_flight_releases_what_it_was_granted() {
    let proxy = Proxy::to(&SERVER).await;
    let fixture = TestFixture::at(Redis::server(&proxy.url).prefix("dropped in flight"));
    let limiter = fixture.limiter(Limit::concurrency(1));
    fixture.redis.check().await.unwrap();
    let go = Arc::new(Notify::new());
    proxy.next_reply_is(Fault::HeldUntil(go.clone()));

    tokio::select! {
        _ = limiter.try_acquire("k", 1) => unreachable!("the reply is held"),
        () = wait_until("Redis has granted it", async || proxy.has_struck()) => {}
    }
    go.notify_one();
    wait_until("it is back", async || {
        get_remaining(&limiter, "k").await == 1
    })
    .await;
}

#[tokio::test]
async fn a_dropped_request_that_has_to_be_sent_again_is_released_after_that() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let fixture = TestFixture::at(Redis::server(&proxy.url));
    let limiter = fixture.limiter(Limit::concurrency(1));
    fixture.redis.check().await.unwrap();
    server.command::<()>(&["SCRIPT", "FLUSH"]);
    let go = Arc::new(Notify::new());
    proxy.next_reply_is(Fault::HeldUntil(go.clone()));

    let script_returns = async {
        wait_until("Redis lacks the script", async || proxy.has_struck()).await;
        build_with_long_timeout(Redis::server(server.url()))
            .check()
            .await
            .unwrap();
    };
    tokio::select! {
        _ = limiter.try_acquire("k", 1) => unreachable!("the reply is held"),
        () = script_returns => {}
    }
    // Time for a release that is sent too early to arrive.
    tokio::time::sleep(millis(20)).await;
    go.notify_one();
    wait_until("it is granted", async || {
        server.info("cmdstat_hset").is_some()
    })
    .await;
    wait_until("it is back", async || {
        get_remaining(&limiter, "k").await == 1
    })
    .await;
}

#[tokio::test]
async fn a_lease_dropped_on_a_plain_thread_is_released() {
    let limiter = TestFixture::new().limiter(Limit::concurrency(1));
    let lease = limiter.try_acquire("k", 1).await.unwrap();
    std::thread::spawn(|| drop(lease)).join().unwrap();
    assert_eq!(get_remaining(&limiter, "k").await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_holders_and_cancellations_neither_pass_the_limit_nor_leak_it() {
    let build = || {
        SharedLimiter::builder(
            &build_with_long_timeout(Redis::server(SERVER.url())),
            "churn",
            Limit::concurrency(3),
        )
        .lease_life(HOUR)
    };
    let limiters = [build().build().unwrap(), build().build().unwrap()];
    let out = Arc::new(AtomicU64::new(0));
    let mut tasks = tokio::task::JoinSet::new();
    for seed in 0..16 {
        let (limiter, out) = (limiters[seed % 2].clone(), out.clone());
        tasks.spawn(async move {
            let mut rng = fastrand::Rng::with_seed(seed as u64);
            for _ in 0..40 {
                let (permits, timeout) = (rng.u64(1..=2), millis(rng.u64(0..20)));
                if let Ok(lease) =
                    tokio::time::timeout(timeout, limiter.acquire("k", permits)).await
                {
                    assert!(out.fetch_add(permits, SeqCst) + permits <= 3);
                    tokio::task::yield_now().await;
                    out.fetch_sub(permits, SeqCst);
                    drop(lease.unwrap());
                }
            }
        });
    }
    tasks.join_all().await;
    for limiter in &limiters {
        assert_eq!(limiter.stats().queued, 0);
        wait_until("every permit is back", async || {
            get_remaining(limiter, "k").await == 3
        })
        .await;
    }
}
