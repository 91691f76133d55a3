//! One queue across processes. Two clients share nothing but Redis, as two processes would.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use permitbook::{Limit, Order, Reason};
use permitbook_redis::{Redis, RedisBuilder, SharedLimiter};
use permitbook_test_servers::{Cluster, Server, Twemproxy};
use tokio::task::JoinSet;

use crate::access::{NOTIFICATION_RIGHTS, RIGHTS};
use crate::support::*;

/// Returns once a request of `observer` would wait behind `permits` of other processes' waiters.
/// The limit is an exhausted bucket that gains one permit in 10 s.
async fn wait_until_visible(observer: &SharedLimiter, permits: u64) {
    wait_until("the waiters are in Redis", async || {
        observer.quota("k").await.unwrap().more_in > Some(secs(10 * permits))
    })
    .await;
}

/// Advances the clock in steps that no waiter's entry outlives.
async fn advance_gradually(fixture: &TestFixture, duration: Duration) {
    for _ in 0..duration.as_millis() / 250 {
        fixture.clock.advance(millis(250));
        tokio::time::sleep(millis(2)).await;
    }
}

#[tokio::test]
async fn no_request_passes_a_large_waiter_of_another_process() {
    let (fixture, limit) = (TestFixture::new(), Limit::token_bucket(2, 1, secs(10)));
    let (first, second) = (
        fixture.limiter(limit.clone()),
        fixture.create_second_client_limiter(limit),
    );
    drop(first.try_acquire("k", 2).await.unwrap());
    let large = spawn_waiter(&first, first.acquire("k", 2)).await;
    wait_until_visible(&second, 2).await;
    assert_eq!(
        get_refusal(second.try_acquire("k", 1).await),
        (Reason::Exhausted, Some(secs(30)))
    );

    advance_gradually(&fixture, secs(1)).await;
    let small = spawn_waiter(&second, second.acquire("k", 1)).await;
    advance_gradually(&fixture, secs(19)).await;
    assert!(join_waiter(large).await.is_ok());
    assert!(!small.is_finished());
    advance_gradually(&fixture, secs(10)).await;
    assert!(join_waiter(small).await.is_ok());
}

/// Returns once the entries in the concurrency key's summary number `count`.
async fn wait_for_entries(server: &Server, count: usize) {
    wait_until("the waiters are in Redis", async || {
        let summary: Vec<u8> = server.command(&["HGET", &server.keys()[0], "summary"]);
        summary.len().saturating_sub(35) / 73 == count
    })
    .await;
}

async fn wait_for_subscribers(server: &Server, count: usize) {
    let count_channels = || server.command::<Vec<String>>(&["PUBSUB", "CHANNELS"]).len();
    wait_until("they have subscribed", async || count_channels() == count).await;
}

/// The clock stands still, so only notifications can serve them.
#[tokio::test]
async fn releases_serve_the_waiters_of_all_processes_in_the_queues_order() {
    for (order, expected) in [
        (Order::OldestFirst, [0, 1, 2, 3, 4, 5]),
        (Order::NewestFirst, [5, 4, 3, 2, 1, 0]),
    ] {
        let server = Server::start();
        let fixture = TestFixture::at(Redis::server(server.url()));
        let limiters = [(); 3].map(|()| {
            let builder =
                SharedLimiter::builder(&fixture.create_client(), "limit", Limit::concurrency(1));
            builder.queue(9, order).build().unwrap()
        });
        let mut lease = limiters[0].try_acquire("k", 1).await.unwrap();
        let mut waiters = Vec::new();
        for process in [1, 2, 2, 0, 1, 0] {
            fixture.clock.advance(millis(1));
            waiters.push(Some(
                spawn_waiter(&limiters[process], limiters[process].acquire("k", 1)).await,
            ));
        }
        wait_for_entries(&server, 3).await;
        wait_for_subscribers(&server, 3).await;
        for index in expected {
            drop(lease);
            lease = join_waiter(waiters[index].take().unwrap()).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_reset_a_settlement_a_resume_and_an_override_each_notify_another_process() {
    let (fixture, limit) = (TestFixture::new(), Limit::at_most(10, HOUR));
    let (admin, limiter) = (
        fixture.limiter(limit.clone()),
        fixture.create_second_client_limiter(limit),
    );
    let reservation = admin.try_reserve("k", 10).await.unwrap();
    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 9)).await;
    reservation.settle(1).await.unwrap();
    assert!(join_waiter(waiter).await.is_ok());

    assert_eq!(get_remaining(&limiter, "k").await, 0);
    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 10)).await;
    admin.reset("k").await.unwrap();
    assert!(join_waiter(waiter).await.is_ok());

    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 5)).await;
    admin
        .set_key_limit("k", Limit::at_most(16, HOUR))
        .await
        .unwrap();
    assert!(join_waiter(waiter).await.is_ok());

    admin.pause_key_for("k", HOUR).await.unwrap();
    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
    admin.resume_key("k").await.unwrap();
    assert!(join_waiter(waiter).await.is_ok());
}

#[tokio::test]
async fn a_cluster_delivers_notifications_for_keys_on_any_node() {
    let cluster = Cluster::start();
    let fixture = TestFixture::at(Redis::cluster(cluster.urls()));
    let holder = fixture.limiter(Limit::concurrency(1));
    let limiter = fixture.create_second_client_limiter(Limit::concurrency(1));
    for key in (0..12).map(|index| index.to_string()) {
        let lease = holder.try_acquire(&key, 1).await.unwrap();
        let waiter = spawn_waiter(&limiter, limiter.acquire(&key, 1)).await;
        tokio::time::sleep(millis(10)).await;
        drop(lease);
        assert!(join_waiter(waiter).await.is_ok());
    }
}

#[tokio::test]
async fn the_documented_rights_deliver_notifications_also_after_a_reconnection() {
    let server = Server::with(&format!(
        "user app on >secret {RIGHTS} {NOTIFICATION_RIGHTS}"
    ));
    let fixture = TestFixture::at(Redis::server(server.url()).login("app", "secret"));
    let holder = fixture.limiter(Limit::concurrency(1));
    let limiter = fixture.create_second_client_limiter(Limit::concurrency(1));
    for _ in 0..2 {
        let lease = holder.acquire("k", 1).await.unwrap();
        let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
        wait_for_subscribers(&server, 1).await;
        wait_for_entries(&server, 1).await;
        drop(lease);
        join_waiter(waiter).await.unwrap().release().await.unwrap();
        server.command::<()>(&["CLIENT", "KILL", "TYPE", "pubsub"]);
    }
}

#[tokio::test]
async fn without_notifications_waiters_poll() {
    let server = Server::with(&format!("user default off\nuser app on >secret {RIGHTS}"));
    let proxy = Twemproxy::start_with_hash_tags();
    for builder in [
        Redis::server(server.url()).login("app", "secret"),
        Redis::server(proxy.url()),
    ] {
        let fixture = TestFixture::at(builder);
        let holder = fixture.limiter(Limit::concurrency(1));
        let limiter = fixture.create_second_client_limiter(Limit::concurrency(1));
        let lease = holder.try_acquire("k", 1).await.unwrap();
        let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
        tokio::time::sleep(millis(20)).await;
        lease.release().await.unwrap();
        fixture.clock.advance(millis(20));
        assert!(join_waiter(waiter).await.is_ok());
        assert_eq!(fixture.redis.last_error(), None);
    }
}

#[tokio::test]
async fn a_dead_waiter_delays_the_next_by_half_a_second() {
    let server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture.limiter(Limit::concurrency(1));
    let lease = limiter.try_acquire("k", 1).await.unwrap();
    let dying = fixture.create_second_client_limiter(Limit::concurrency(1));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            block_on(async {
                let _waiter = spawn_waiter(&dying, dying.acquire("k", 1)).await;
                wait_for_entries(&server, 1).await;
            });
        });
    });

    fixture.clock.advance(millis(1));
    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
    wait_for_entries(&server, 2).await;
    lease.release().await.unwrap();
    assert_eq!(get_remaining(&limiter, "k").await, 0);
    tokio::time::sleep(millis(20)).await;
    assert!(!waiter.is_finished());
    fixture.clock.advance(millis(500));
    assert!(join_waiter(waiter).await.is_ok());
}

#[tokio::test]
async fn a_waiter_that_is_not_polled_loses_its_permits_and_keeps_its_position() {
    let fixture = TestFixture::new();
    let limiter = fixture.limiter(Limit::at_most(1, secs(1)));
    drop(limiter.try_acquire("k", 1).await.unwrap());
    let mut unpolled = limiter.acquire("k", 1);
    wait_until("it waits", async || {
        (&mut unpolled).now_or_never().is_none() && limiter.stats().queued == 1
    })
    .await;
    let second = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
    let third = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;

    fixture.clock.advance(secs(1));
    wait_until("it is assigned", async || limiter.stats().queued == 2).await;
    fixture.clock.advance(millis(50));
    assert!(join_waiter(second).await.is_ok());

    let resumed = spawn_waiter(&limiter, unpolled).await;
    assert_eq!(get_remaining(&limiter, "k").await, 0);
    fixture.clock.advance(secs(1));
    assert!(join_waiter(resumed).await.is_ok());
    assert!(!third.is_finished());
}

#[tokio::test]
async fn a_waiter_that_misses_its_turn_repeatedly_delays_the_next_by_50_ms_each_time() {
    let fixture = TestFixture::new();
    let limiter = fixture.limiter(Limit::at_most(1, HOUR));
    drop(limiter.try_acquire("k", 1).await.unwrap());
    let mut unpolled = limiter.acquire("k", 1);
    for _ in 0..3 {
        wait_until("it waits", async || {
            (&mut unpolled).now_or_never().is_none() && limiter.stats().queued == 1
        })
        .await;
        let next = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
        limiter.reset("k").await.unwrap();
        wait_until("it is assigned", async || limiter.stats().queued == 1).await;
        fixture.clock.advance(millis(50));
        assert!(join_waiter(next).await.is_ok());
    }
}

#[tokio::test]
async fn requests_that_are_not_polled_keep_no_call_from_the_others() {
    let fixture = TestFixture::at(
        Redis::server(SERVER.url())
            .prefix("unpolled")
            .max_pending(2),
    );
    let limiter = fixture.limiter(Limit::at_most(1, HOUR));
    let mut unpolled: Vec<_> = (0..50)
        .map(|index| limiter.acquire(index.to_string(), 1))
        .collect();
    assert!(
        unpolled
            .iter_mut()
            .all(|request| request.now_or_never().is_none())
    );
    assert!(
        join_waiter(tokio::spawn(limiter.acquire("k", 1)))
            .await
            .is_ok()
    );
    assert!(join_all(unpolled).await.iter().all(Result::is_ok));
    assert_eq!(fixture.redis.last_error(), None);
}

/// Runs 8 tasks in each of two processes, with these costs, until `total` requests are granted.
/// Returns the grants of each process.
async fn count_grants(
    builder: RedisBuilder,
    limit: Limit,
    costs: [u64; 2],
    total: u64,
) -> [u64; 2] {
    let counts = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
    let limiters = [(); 2].map(|()| {
        SharedLimiter::new(
            &build_with_long_timeout(builder.clone()),
            "limit",
            limit.clone(),
        )
        .unwrap()
    });
    limiters[0].pause_key_for("k", HOUR).await.unwrap();
    let mut tasks = JoinSet::new();
    for process in [0, 1].repeat(8) {
        let (limiter, counts) = (limiters[process].clone(), counts.clone());
        tasks.spawn(async move {
            while counts.iter().map(|count| count.load(SeqCst)).sum::<u64>() < total {
                let _lease = limiter.acquire("k", costs[process]).await.unwrap();
                counts[process].fetch_add(1, SeqCst);
            }
        });
    }
    wait_until("all wait", async || {
        (0..2).all(|process| limiters[process].stats().queued == 8 * costs[process])
    })
    .await;
    limiters[0].resume_key("k").await.unwrap();
    tasks.join_all().await;
    counts.each_ref().map(|count| count.load(SeqCst))
}

#[tokio::test]
async fn two_busy_processes_get_equal_turns_whatever_their_costs() {
    let server = Server::start();
    for (limit, costs, total) in [
        (Limit::concurrency(1), [1, 1], 400),
        (Limit::at_most(30_000, millis(20)), [400, 20_000], 80),
    ] {
        let counts = count_grants(Redis::server(server.url()), limit, costs, total).await;
        assert!(counts.iter().all(|count| *count >= total / 3), "{counts:?}");
    }
}

#[tokio::test]
async fn waiters_on_many_held_keys_call_once_in_two_seconds_and_together() {
    let server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()).assume_unsharded());
    let limiter = fixture
        .builder(Limit::concurrency(1))
        .lease_life(HOUR)
        .build()
        .unwrap();
    let keys = || (0..1000).map(|index: u32| index.to_string());
    let _leases = join_all(keys().map(|key| limiter.try_acquire(key, 1))).await;
    let _waiters: Vec<_> = keys()
        .map(|key| tokio::spawn(limiter.acquire(key, 1)))
        .collect();
    wait_until("all wait", async || limiter.stats().queued == 1000).await;
    wait_for_subscribers(&server, 1).await;
    let wait_until_idle = async || {
        wait_until("the calls have ended", async || {
            let call_count = server.script_calls();
            // These calls queue behind any that the waiters have made.
            for _ in 0..3 {
                get_remaining(&limiter, "0").await;
            }
            server.script_calls() == call_count + 3
        })
        .await;
        server.script_calls()
    };

    let call_count = wait_until_idle().await;
    fixture.clock.advance(millis(1999));
    assert_eq!(wait_until_idle().await, call_count + 3);
    fixture.clock.advance(millis(1));
    let batch_count = wait_until_idle().await - call_count - 6;
    assert!((1..100).contains(&batch_count), "{batch_count}");
}

#[tokio::test]
async fn a_hundred_thousand_waiters_are_no_outage() {
    let server = Server::start();
    let redis = build_with_long_timeout(Redis::server(server.url()));
    let builder = SharedLimiter::builder(&redis, "limit", "1/min".parse().unwrap());
    let limiter = builder
        .on_outage(permitbook_redis::Outage::Allow)
        .build()
        .unwrap();
    let _waiters: Vec<_> = (0..100_000)
        .map(|_| tokio::spawn(limiter.acquire("k", 1)))
        .collect();
    wait_until("all but one wait", async || {
        limiter.stats().queued == 99_999
    })
    .await;
    let stats = limiter.stats();
    assert_eq!((stats.granted, stats.refused, stats.unanswered), (1, 0, 0));
    assert_eq!(redis.last_error(), None);
}
