//! One server, and what can go wrong with it or on the way to it.

use futures_util::FutureExt;
use futures_util::future::join_all;
use permitbook::{Limit, ManualClock, Reason};
use permitbook_redis::{Outage, Redis, SameKeyChain, SharedLimiter};
use permitbook_test_servers::Server;

use crate::support::*;

fn stopped() -> Server {
    let mut server = Server::start();
    server.stop();
    server
}

#[tokio::test]
async fn flushed_scripts_and_a_lost_reply_charge_once() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let limiter = create_hourly_limiter(&build_with_long_timeout(Redis::server(&proxy.url)), 10);
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    server.command::<()>(&["SCRIPT", "FLUSH"]);
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    assert_eq!(get_remaining(&limiter, "k").await, 8);

    proxy.next_reply_is(Fault::Lost);
    assert_eq!(
        get_reason(limiter.try_acquire("k", 1).await),
        Reason::Unavailable
    );
    assert_eq!(get_remaining(&limiter, "k").await, 7);
}

#[tokio::test]
async fn a_lease_whose_grant_was_lost_is_released() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let fixture = TestFixture::at(Redis::server(&proxy.url));
    let limiter = fixture.limiter(Limit::concurrency(1));
    fixture.redis.check().await.unwrap();
    proxy.next_reply_is(Fault::Lost);
    assert_eq!(
        get_reason(limiter.try_acquire("k", 1).await),
        Reason::Unavailable
    );
    assert_eq!(get_remaining(&limiter, "k").await, 1);
}

#[tokio::test]
async fn a_stalled_connection_times_out_and_is_replaced() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let redis = Redis::server(&proxy.url).build().unwrap();
    let limiter = create_hourly_limiter(&redis, 10);
    wait_until_reconnected(&redis).await;

    proxy.next_reply_is(Fault::Stalled);
    assert_eq!(
        get_refusal(limiter.try_acquire("k", 1).await),
        (Reason::Unavailable, None)
    );
    assert!(
        redis
            .last_error()
            .unwrap()
            .to_string()
            .contains("within the timeout")
    );
    assert_eq!(get_remaining(&limiter, "k").await, 9);
}

#[tokio::test]
async fn calls_beyond_max_pending_are_answered_without_waiting() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let redis = Redis::server(&proxy.url)
        .max_pending(5)
        .timeout(HOUR)
        .build()
        .unwrap();
    let limiter = create_hourly_limiter(&redis, 100);
    redis.check().await.unwrap();
    proxy.next_reply_is(Fault::Stalled);

    let _callers: Vec<_> = (0..8)
        .map(|_| limiter.clone())
        .map(|limiter| tokio::spawn(async move { limiter.try_acquire("k", 1).await }))
        .collect();
    wait_until("three are turned away", async || {
        limiter.stats().unanswered == 3
    })
    .await;
    assert!(
        redis
            .last_error()
            .unwrap()
            .to_string()
            .contains("max_pending")
    );
}

#[tokio::test]
async fn a_stopped_server_is_unavailable_and_its_return_needs_no_help() {
    let mut server = Server::with("appendonly yes\nappendfsync always");
    let redis = build_with_long_timeout(Redis::server(server.url()));
    let limiter = create_hourly_limiter(&redis, 10);
    assert!(limiter.try_acquire("k", 4).await.is_ok());

    server.stop();
    for result in join_all((0..100).map(|_| limiter.try_acquire("k", 1))).await {
        assert_eq!(get_refusal(result), (Reason::Unavailable, None));
    }
    assert!(limiter.quota("k").await.is_err());
    let stats = limiter.stats();
    assert_eq!(
        (stats.unanswered, stats.refused, stats.granted_unanswered),
        (100, 100, 0)
    );

    server.restart();
    assert_eq!(get_remaining(&limiter, "k").await, 6);
}

#[tokio::test]
async fn a_connection_that_closed_while_idle_costs_no_request() {
    let server = Server::start();
    let limiter = create_hourly_limiter(&build_with_long_timeout(Redis::server(server.url())), 10);
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    server.command::<()>(&["CLIENT", "KILL", "USER", "default"]);
    tokio::time::sleep(millis(20)).await;
    assert!(limiter.try_acquire("k", 1).await.is_ok());
}

#[tokio::test]
async fn a_waiter_sleeps_through_an_outage_that_ends_before_its_turn() {
    let mut server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture.limiter(Limit::fixed_window(1, secs(60)));
    limiter.charge("k", 1).await.unwrap();
    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;

    server.stop();
    fixture.clock.advance(secs(5));
    wait_until("its call fails", async || {
        fixture.redis.last_error().is_some()
    })
    .await;
    fixture.clock.advance(secs(50));
    server.restart();
    wait_until_reconnected(&fixture.redis).await;
    fixture.clock.advance(secs(1));
    assert!(join_waiter(waiter).await.is_ok());
}

#[tokio::test]
async fn allowing_is_a_choice_and_is_counted() {
    let server = stopped();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture
        .builder(Limit::concurrency(1))
        .on_outage(Outage::Allow)
        .build()
        .unwrap();
    let leases = join_all((0..3).map(|_| limiter.try_acquire("k", 1))).await;
    assert!(leases.iter().all(Result::is_ok));
    assert_eq!(
        get_reason(limiter.try_acquire("k", 2).await),
        Reason::TooLarge
    );
    let stats = limiter.stats();
    assert_eq!(
        (stats.granted, stats.unanswered, stats.granted_unanswered),
        (3, 3, 3)
    );
}

#[tokio::test]
async fn a_local_limit_decides_until_redis_is_back() {
    let mut server = stopped();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let fallback = Outage::Local(Limit::fixed_window(5, secs(10)));
    let limiter = fixture
        .builder(Limit::fixed_window(50, secs(10)))
        .on_outage(fallback)
        .build()
        .unwrap();
    limiter
        .try_acquire("k", 2)
        .await
        .unwrap()
        .settle(5)
        .await
        .unwrap();
    assert_eq!(
        get_refusal(limiter.try_acquire("k", 1).await),
        (Reason::Exhausted, Some(secs(10)))
    );
    assert_eq!(
        get_reason(limiter.try_acquire("k", 6).await),
        Reason::Unavailable
    );
    assert!(limiter.try_acquire("another", 5).await.is_ok());

    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
    fixture.clock.advance(secs(10));
    assert!(join_waiter(waiter).await.is_ok());
    let stats = limiter.stats();
    assert_eq!((stats.unanswered, stats.granted_unanswered), (5, 3));

    server.restart();
    wait_until_reconnected(&fixture.redis).await;
    assert!(limiter.try_acquire("k", 50).await.is_ok());
}

#[tokio::test]
async fn a_local_limit_takes_charges_and_its_waiters_are_counted_and_closed() {
    let server = stopped();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture
        .builder(Limit::fixed_window(50, HOUR))
        .on_outage(Outage::Local(Limit::fixed_window(5, HOUR)))
        .build()
        .unwrap();
    assert!(limiter.charge("k", 5).await.is_err());
    assert_eq!(
        get_reason(limiter.try_acquire("k", 1).await),
        Reason::Exhausted
    );

    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
    limiter.close();
    assert_eq!(get_reason(join_waiter(waiter).await), Reason::Closed);
}

#[tokio::test]
async fn in_a_chain_each_link_follows_its_own_policy_and_a_refusal_spends_nothing() {
    let server = stopped();
    let redis =
        build_with_long_timeout(Redis::server(server.url()).manual_clock(ManualClock::new()));
    let with = |name, limit: Limit, outage| {
        SharedLimiter::builder(&redis, name, limit)
            .on_outage(outage)
            .build()
            .unwrap()
    };
    let slots = with(
        "slots",
        Limit::concurrency(9),
        Outage::Local(Limit::concurrency(1)),
    );
    let open = with("open", Limit::fixed_window(1, HOUR), Outage::Allow);
    let strict = with("strict", Limit::fixed_window(1, HOUR), Outage::Refuse);

    let refusal = SameKeyChain::new([&slots, &strict])
        .unwrap()
        .try_acquire("k", [1, 1])
        .await
        .unwrap_err();
    assert_eq!(
        (refusal.reason(), refusal.link()),
        (Reason::Unavailable, Some(1))
    );
    let lenient = SameKeyChain::new([&open, &slots]).unwrap();
    let mut lease = lenient.try_acquire("k", [1, 1]).await.unwrap();
    let refusal = lenient.try_acquire("k", [1, 1]).await.unwrap_err();
    assert_eq!(
        (refusal.reason(), refusal.link()),
        (Reason::Exhausted, Some(1))
    );
    lease.settle_at(1, 1).await.unwrap();
    assert!(lenient.try_acquire("k", [1, 1]).await.is_ok());
}

#[tokio::test]
async fn a_server_out_of_memory_grants_nothing_and_still_takes_releases() {
    let server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let slots = fixture.limiter(Limit::concurrency(3));
    let leases = [
        slots.acquire("k", 1).await.unwrap(),
        slots.acquire("k", 1).await.unwrap(),
    ];
    server.command::<()>(&["CONFIG", "SET", "maxmemory", "1"]);

    assert_eq!(
        get_reason(
            create_hourly_limiter(&fixture.redis, 1)
                .try_acquire("k", 1)
                .await
        ),
        Reason::Unavailable
    );
    assert!(
        fixture
            .redis
            .last_error()
            .unwrap()
            .to_string()
            .contains("maxmemory")
    );
    for lease in leases {
        lease.release().await.unwrap();
    }
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn a_call_outside_any_runtime_is_unavailable_and_says_why() {
    for is_first_use in [true, false] {
        let fixture = TestFixture::new();
        let limiter = fixture.limiter(Limit::concurrency(2));
        if !is_first_use {
            fixture.redis.check().await.unwrap();
        }
        let calls = || join_all((0..2).map(|_| limiter.try_acquire("k", 1))).now_or_never();
        let results = std::thread::scope(|scope| scope.spawn(calls).join().unwrap());
        for result in results.expect("answers without waiting") {
            assert_eq!(get_reason(result), Reason::Unavailable);
        }
        let error = fixture.redis.last_error().unwrap();
        assert!(error.to_string().contains("tokio runtime"), "{error}");
        assert_eq!(get_remaining(&limiter, "k").await, 2);
    }
}

#[test]
fn a_limiter_outlives_the_runtime_that_first_used_it() {
    let limiter = TestFixture::new().limiter(Limit::fixed_window(3, HOUR));
    for expected in [true, true, true, false] {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let result = runtime.block_on(limiter.try_acquire("k", 1));
        assert_eq!(
            result.err().map(|refusal| refusal.reason()),
            (!expected).then_some(Reason::Exhausted)
        );
    }
}

#[tokio::test]
async fn a_demoted_primary_is_reconnected_with_backoff_until_its_name_moves() {
    let [old, new] = [(); 2].map(|()| Server::start());
    let proxy = Proxy::to(&old).await;
    let redis = build_with_long_timeout(Redis::server(&proxy.url));
    let limiter = create_hourly_limiter(&redis, 1000);
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    old.command::<()>(&["REPLICAOF", "127.0.0.1", &new.port().to_string()]);
    let count_connections = || -> u128 {
        old.info("total_connections_received")
            .unwrap()
            .parse()
            .unwrap()
    };

    let (count_before, started_at) = (count_connections(), std::time::Instant::now());
    for _ in 0..200 {
        assert_eq!(
            get_reason(limiter.try_acquire("k", 1).await),
            Reason::Unavailable
        );
    }
    // One connection is the second INFO's own, and the first reconnection is immediate.
    let connection_count = count_connections() - count_before - 1;
    let max_count = 1 + started_at.elapsed().as_millis() / 100;
    assert!(
        (1..=max_count).contains(&connection_count),
        "{connection_count}"
    );
    let error = redis.last_error().unwrap().to_string();
    assert!(error.contains("read only replica"), "{error}");

    proxy.set_server(&new);
    let other = SharedLimiter::new(&redis, "other", Limit::fixed_window(1, HOUR)).unwrap();
    let chain = SameKeyChain::new([&limiter, &other]).unwrap();
    wait_until("the new primary grants", async || {
        chain.try_acquire("k", [1, 1]).await.is_ok()
    })
    .await;
    assert_eq!(new.keys().len(), 2);
}

#[test]
fn an_idle_runtime_does_not_affect_the_others() {
    let server = Server::start();
    let redis = Redis::server(server.url())
        .timeout(secs(10))
        .build()
        .unwrap();
    let limiter = create_hourly_limiter(&redis, 100);
    let [idle, active] = [(); 2].map(|()| {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    });
    idle.block_on(async {
        assert!(limiter.try_acquire("k", 1).await.is_ok());
        // This call is still queued when the runtime becomes idle.
        assert!(limiter.try_acquire("other", 1).now_or_never().is_none());
    });
    for runtime in [&active, &idle, &active] {
        assert!(runtime.block_on(limiter.try_acquire("k", 1)).is_ok());
    }
    assert_eq!(active.block_on(get_remaining(&limiter, "k")), 96);
    assert_eq!(redis.last_error(), None);
}
