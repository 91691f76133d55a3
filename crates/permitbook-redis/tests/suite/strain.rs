//! A server that answers, but not soon enough.

use std::sync::Arc;

use futures_util::future::join_all;
use permitbook::{Limit, Reason};
use permitbook_redis::Redis;
use permitbook_test_servers::Server;
use tokio::sync::Notify;

use crate::support::*;

#[tokio::test]
async fn leases_turned_away_by_max_pending_leave_nothing_to_send() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let fixture = TestFixture::at(Redis::server(&proxy.url).max_pending(1));
    let limiter = fixture.limiter(Limit::concurrency(9));
    fixture.redis.check().await.unwrap();
    let (before, go) = (server.script_calls(), Arc::new(Notify::new()));
    proxy.next_reply_is(Fault::HeldUntil(go.clone()));
    let caller = limiter.clone();
    let first = tokio::spawn(async move { caller.try_acquire("k", 1).await });
    wait_until("Redis has granted it", async || proxy.has_struck()).await;

    for result in join_all((0..1000).map(|_| limiter.try_acquire("k", 1))).await {
        assert_eq!(get_reason(result), Reason::Unavailable);
    }
    go.notify_one();
    let _lease = join_waiter(first).await.unwrap();
    assert_eq!(get_remaining(&limiter, "k").await, 8);
    assert_eq!(server.script_calls() - before, 2);
}

/// Or a queue that stays long would send nothing but calls whose answers come too late.
#[tokio::test]
async fn a_call_that_has_queued_for_most_of_its_timeout_is_not_sent() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let redis = Redis::server(&proxy.url).timeout(secs(2)).build().unwrap();
    let limiter = create_hourly_limiter(&redis, 1);
    wait_until_reconnected(&redis).await;
    let go = Arc::new(Notify::new());
    proxy.next_reply_is(Fault::HeldUntil(go.clone()));

    let crowd = join_all((0..600).map(|n| limiter.try_acquire(n.to_string(), 1)));
    let hold_up = async {
        wait_until("the first are granted", async || proxy.has_struck()).await;
        tokio::time::sleep(millis(1600)).await;
        go.notify_one();
    };
    let (mut results, ()) = tokio::join!(crowd, hold_up);
    assert_eq!(get_reason(results.pop().unwrap()), Reason::Unavailable);
    assert_eq!(get_remaining(&limiter, "599").await, 1);
}

#[tokio::test]
async fn a_timeout_too_short_to_both_connect_and_ask_does_not_cost_the_connection() {
    let proxy = Proxy::with_latency(&SERVER, millis(150)).await;
    build_with_long_timeout(Redis::server(SERVER.url()))
        .check()
        .await
        .unwrap();
    let hasty = Redis::server(&proxy.url).timeout(millis(250));
    wait_until_reconnected(&hasty.build().unwrap()).await;
}

#[tokio::test]
async fn a_waiter_whose_call_to_redis_stalls_can_still_be_ended() {
    let proxy = Proxy::to(&SERVER).await;
    let fixture = TestFixture::at(Redis::server(&proxy.url).prefix("stalled look"));
    let limiter = fixture.limiter(Limit::fixed_window(1, HOUR));
    limiter.charge("k", 1).await.unwrap();
    let waiter = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
    tokio::time::sleep(millis(50)).await;
    proxy.next_reply_is(Fault::Stalled);
    fixture.clock.advance(secs(2));
    wait_until("it calls", async || proxy.has_struck()).await;

    limiter.close();
    assert_eq!(get_reason(join_waiter(waiter).await), Reason::Closed);
    assert_eq!(fixture.redis.last_error(), None);
}

#[tokio::test]
async fn the_time_that_a_waiters_call_queues_behind_others_is_no_outage() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let builder = Redis::server(&proxy.url).assume_unsharded();
    let redis = builder.timeout(secs(8)).build().unwrap();
    let limiter = create_hourly_limiter(&redis, 1);
    wait_until_reconnected(&redis).await;
    let release_reply = Arc::new(Notify::new());
    proxy.next_reply_is(Fault::HeldUntil(release_reply.clone()));

    // The last calls queue for 3 s, and Redis then takes 5.5 s to answer them.
    let requests = (0..600).map(|index| limiter.acquire(index.to_string(), 1).timeout(millis(1)));
    let delay_replies = async {
        wait_until("the first are granted", async || proxy.has_struck()).await;
        tokio::time::sleep(secs(3)).await;
        server.command::<()>(&["CLIENT", "PAUSE", "5500"]);
        release_reply.notify_one();
    };
    let (results, ()) = tokio::join!(join_all(requests), delay_replies);
    assert_eq!(results.into_iter().find_map(Result::err), None);
    assert_eq!(redis.last_error(), None);
}

#[tokio::test]
async fn a_waiters_call_that_is_too_late_to_send_is_repeated_and_reports_no_error() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let builder = Redis::server(&proxy.url).assume_unsharded();
    let redis = builder.timeout(secs(8)).build().unwrap();
    let limiter = create_hourly_limiter(&redis, 1);
    wait_until_reconnected(&redis).await;
    let release_reply = Arc::new(Notify::new());
    proxy.next_reply_is(Fault::HeldUntil(release_reply.clone()));

    // The last calls queue for more than three quarters of the timeout.
    let requests = (0..600).map(|index| limiter.acquire(index.to_string(), 1));
    let delay_reply = async {
        wait_until("the first are granted", async || proxy.has_struck()).await;
        tokio::time::sleep(millis(6100)).await;
        release_reply.notify_one();
    };
    let (results, ()) = tokio::join!(join_all(requests), delay_reply);
    assert_eq!(results.into_iter().find_map(Result::err), None);
    assert_eq!(redis.last_error(), None);
}
