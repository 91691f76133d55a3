//! The waiters of one process.

use futures_util::FutureExt;
use permitbook::{CancelToken, Limit, Order, Reason};
use permitbook_redis::{Redis, SharedLimiter};
use permitbook_test_servers::Server;

use crate::support::*;

/// A limiter whose key `"k"` has nothing left.
async fn exhaust(limiter: SharedLimiter) -> SharedLimiter {
    let all = get_remaining(&limiter, "k").await;
    drop(limiter.try_acquire("k", all).await.unwrap());
    limiter
}

async fn spawn_waiters(limiter: &SharedLimiter, count: usize) -> Vec<Waiter> {
    let mut waiters = Vec::new();
    for _ in 0..count {
        waiters.push(spawn_waiter(limiter, limiter.acquire("k", 1)).await);
    }
    waiters
}

#[tokio::test]
async fn waiters_go_in_order_of_arrival_at_the_limits_pace() {
    let fixture = TestFixture::new();
    let limiter = exhaust(fixture.limiter(Limit::rate(1, secs(1), 1))).await;
    for (served, waiter) in (1..).zip(spawn_waiters(&limiter, 10).await) {
        fixture.clock.advance(secs(1));
        assert!(join_waiter(waiter).await.is_ok());
        assert_eq!(limiter.stats().queued, 10 - served);
    }
}

#[tokio::test]
async fn waiters_that_fit_are_served_by_a_few_calls_together() {
    let server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = exhaust(fixture.limiter(Limit::fixed_window(20, millis(500)))).await;
    let mut waiters = spawn_waiters(&limiter, 50).await;
    tokio::time::sleep(millis(50)).await;
    let before = server.script_calls();

    fixture.clock.advance(millis(500));
    for waiter in waiters.drain(..20) {
        assert!(join_waiter(waiter).await.is_ok());
    }
    // Two calls get their holds, and two more at most charge them.
    assert!((2..=4).contains(&(server.script_calls() - before)));
    assert_eq!(limiter.stats().queued, 30);
}

#[tokio::test]
async fn nothing_passes_a_large_waiter_and_retry_times_count_it() {
    let fixture = TestFixture::new();
    let limiter = exhaust(fixture.limiter(Limit::token_bucket(2, 1, secs(10)))).await;
    let large = spawn_waiter(&limiter, limiter.acquire("k", 2)).await;
    assert_eq!(
        get_refusal(limiter.try_acquire("k", 1).await),
        (Reason::Exhausted, Some(secs(30)))
    );

    fixture.clock.advance(secs(10));
    assert_eq!(
        get_refusal(limiter.try_acquire("k", 1).await),
        (Reason::Exhausted, Some(secs(20)))
    );
    assert!(limiter.try_acquire("k", 0).await.is_ok());
    assert!(limiter.try_acquire("another key", 1).await.is_ok());
    fixture.clock.advance(secs(10));
    assert!(join_waiter(large).await.is_ok());
}

#[tokio::test]
async fn newest_first_lets_newcomers_pass_and_evicts_the_oldest() {
    let fixture = TestFixture::new();
    let limiter = fixture
        .builder(Limit::token_bucket(2, 1, secs(10)))
        .queue(3, Order::NewestFirst);
    let limiter = exhaust(limiter.build().unwrap()).await;
    let oldest = spawn_waiter(&limiter, limiter.acquire("k", 2)).await;
    assert_eq!(
        get_refusal(limiter.try_acquire("k", 1).await).1,
        Some(secs(10))
    );

    let [older, newest] = spawn_waiters(&limiter, 2).await.try_into().unwrap();
    assert_eq!(
        get_refusal(join_waiter(oldest).await),
        (Reason::Evicted, Some(secs(20)))
    );
    for waiter in [newest, older] {
        fixture.clock.advance(secs(10));
        assert!(join_waiter(waiter).await.is_ok());
    }
}

#[tokio::test]
async fn a_full_queue_refuses_the_newcomer() {
    let fixture = TestFixture::new();
    let limiter = fixture
        .builder(Limit::fixed_window(5, secs(10)))
        .queue(2, Order::OldestFirst);
    let limiter = exhaust(limiter.build().unwrap()).await;
    assert_eq!(
        get_refusal(limiter.acquire("k", 3).await),
        (Reason::QueueFull, Some(secs(10)))
    );
    let _waiters = spawn_waiters(&limiter, 2).await;
    assert_eq!(
        get_refusal(limiter.acquire("k", 1).await),
        (Reason::QueueFull, Some(secs(10)))
    );
}

#[tokio::test]
async fn a_hopeless_timeout_ends_at_once_and_a_zero_one_still_takes_what_is_free() {
    let limiter = TestFixture::new().limiter(Limit::fixed_window(1, secs(10)));
    assert!(limiter.acquire("k", 1).timeout(secs(0)).await.is_ok());
    assert_eq!(
        get_refusal(limiter.acquire("k", 1).timeout(secs(9)).await),
        (Reason::TimedOut, Some(secs(10)))
    );
    assert_eq!(get_reason(limiter.acquire("k", 0).await), Reason::Exhausted);
}

#[tokio::test]
async fn permits_that_come_at_the_deadline_meet_it_and_those_behind_time_out() {
    let fixture = TestFixture::new();
    let limiter = exhaust(fixture.limiter(Limit::fixed_window(1, secs(10)))).await;
    let first = spawn_waiter(&limiter, limiter.acquire("k", 1).timeout(secs(10))).await;
    let second = spawn_waiter(&limiter, limiter.acquire("k", 1).timeout(secs(15))).await;

    fixture.clock.advance(secs(10));
    assert!(join_waiter(first).await.is_ok());
    fixture.clock.advance(secs(5));
    assert_eq!(
        get_refusal(join_waiter(second).await),
        (Reason::TimedOut, Some(secs(5)))
    );
}

#[tokio::test]
async fn withdrawn_waiters_take_nothing_and_are_counted_as_refused() {
    let fixture = TestFixture::new();
    let limiter = exhaust(fixture.limiter(Limit::fixed_window(2, secs(10)))).await;
    let token = CancelToken::new();
    let cancelled = spawn_waiter(&limiter, limiter.acquire("k", 2).cancel_on(&token)).await;
    let dropped = spawn_waiter(&limiter, limiter.acquire("k", 2)).await;
    let last = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;

    token.cancel();
    dropped.abort();
    assert_eq!(get_reason(join_waiter(cancelled).await), Reason::Abandoned);
    assert!(dropped.await.is_err());
    fixture.clock.advance(secs(10));
    assert!(join_waiter(last).await.is_ok());
    assert_eq!(
        get_reason(limiter.acquire("k", 1).cancel_on(&token).await),
        Reason::Abandoned
    );

    let stats = limiter.stats();
    assert_eq!((stats.granted, stats.refused, stats.queued), (2, 3, 0));
    assert_eq!(get_remaining(&limiter, "k").await, 1);
}

#[tokio::test]
async fn the_shortest_timeout_and_any_token_apply() {
    let limiter = exhaust(TestFixture::new().limiter(Limit::fixed_window(1, secs(10)))).await;
    for timeouts in [[secs(1), HOUR], [HOUR, secs(1)]] {
        let request = limiter
            .acquire("k", 1)
            .timeout(timeouts[0])
            .timeout(timeouts[1]);
        assert_eq!(get_reason(request.await), Reason::TimedOut);
    }
    for fired in 0..2 {
        let tokens = [CancelToken::new(), CancelToken::new()];
        let waiter = spawn_waiter(
            &limiter,
            limiter
                .acquire("k", 1)
                .cancel_on(&tokens[0])
                .cancel_on(&tokens[1]),
        )
        .await;
        tokens[fired].cancel();
        assert_eq!(get_reason(join_waiter(waiter).await), Reason::Abandoned);
    }
}

#[tokio::test]
async fn a_reset_or_a_higher_limit_here_serves_waiters_at_once() {
    let limiter = exhaust(TestFixture::new().limiter(Limit::fixed_window(1, HOUR))).await;
    let [first, second] = spawn_waiters(&limiter, 2).await.try_into().unwrap();
    limiter.reset("k").await.unwrap();
    assert!(join_waiter(first).await.is_ok());
    limiter.set_limit(Limit::fixed_window(2, HOUR)).unwrap();
    assert!(join_waiter(second).await.is_ok());
}

#[tokio::test]
async fn a_lower_limit_or_closing_ends_waiters_wherever_they_stand() {
    let limiter = exhaust(TestFixture::new().limiter(Limit::fixed_window(5, HOUR))).await;
    let small = spawn_waiter(&limiter, limiter.acquire("k", 1)).await;
    let large = spawn_waiter(&limiter, limiter.acquire("k", 5)).await;
    limiter.set_limit(Limit::fixed_window(4, HOUR)).unwrap();
    assert_eq!(
        get_refusal(join_waiter(large).await),
        (Reason::TooLarge, None)
    );
    limiter.close();
    assert_eq!(
        get_refusal(join_waiter(small).await),
        (Reason::Closed, None)
    );
    assert_eq!(
        get_reason(limiter.try_acquire("fresh", 9).await),
        Reason::Closed
    );
}

#[tokio::test]
async fn after_a_pause_waiters_go_at_the_limits_pace() {
    let fixture = TestFixture::new();
    let limiter = fixture.limiter(Limit::rate(1, secs(1), 1));
    limiter.pause_key_for("k", secs(30)).await.unwrap();
    let waiters = spawn_waiters(&limiter, 3).await;
    fixture.clock.advance(secs(29));
    for (served, waiter) in (1..).zip(waiters) {
        fixture.clock.advance(secs(1));
        assert!(join_waiter(waiter).await.is_ok());
        assert_eq!(limiter.stats().queued, 3 - served);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_the_servers_clock_every_waiter_is_served_and_none_early() {
    let limiter = SharedLimiter::new(
        &build_with_long_timeout(Redis::server(SERVER.url())),
        "paced",
        Limit::rate(1000, secs(1), 10),
    )
    .unwrap();
    let started = std::time::Instant::now();
    let waiters: Vec<_> = (0..310)
        .map(|_| tokio::spawn(limiter.acquire("k", 1)))
        .collect();
    for waiter in waiters {
        assert!(join_waiter(waiter).await.is_ok());
    }
    assert!(started.elapsed() >= millis(300));
}

#[tokio::test]
async fn a_timeout_still_applies_to_a_waiter_that_was_not_polled_for_its_permits() {
    let fixture = TestFixture::new();
    let limiter = exhaust(fixture.limiter(Limit::at_most(1, secs(10)))).await;
    let mut unpolled = limiter.acquire("k", 1).timeout(secs(10));
    wait_until("it waits", async || {
        (&mut unpolled).now_or_never().is_none() && limiter.stats().queued == 1
    })
    .await;
    fixture.clock.advance(secs(10));
    assert!((&mut unpolled).now_or_never().is_none());
    wait_until("it is assigned", async || limiter.stats().queued == 0).await;

    fixture.clock.advance(millis(50));
    drop(limiter.acquire("k", 1).await.unwrap());
    assert_eq!(
        get_reason(join_waiter(tokio::spawn(unpolled)).await),
        Reason::TimedOut
    );
}
