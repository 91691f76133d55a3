//! Several limits in one step.

use futures_util::FutureExt;
use permitbook::{Limit, Order, Reason};
use permitbook_redis::{SameKeyChain, SharedAcquire, SharedChain, SharedLease, SharedLimiter};

use crate::support::*;

#[tokio::test]
async fn a_refusal_by_one_link_spends_nothing_on_the_others() {
    let fixture = TestFixture::new();
    let site = fixture.named("site", Limit::fixed_window(100, secs(60)));
    let user = fixture.named("user", Limit::fixed_window(2, secs(60)));
    let both = SharedChain::new([&site, &user]).unwrap();

    let tries = (0..100).map(|_| both.try_acquire([("", 1), ("a", 1)]));
    let results = futures_util::future::join_all(tries).await;
    let refusals: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    assert_eq!(refusals.len(), 98);
    assert!(refusals.iter().all(|refusal| refusal.link() == Some(1)));
    assert!(both.try_acquire([("", 1), ("b", 1)]).await.is_ok());
    assert_eq!(get_remaining(&site, "").await, 97);
    assert_eq!((site.stats().refused, user.stats().refused), (0, 98));
}

#[tokio::test]
async fn the_refusal_names_the_longest_wait() {
    let fixture = TestFixture::new();
    let limiters = [("s", 1), ("h", 3600), ("m", 60)]
        .map(|(name, window)| fixture.named(name, Limit::fixed_window(1, secs(window))));
    let all = SameKeyChain::new(limiters.each_ref()).unwrap();
    assert!(all.try_acquire("k", [1, 1, 1]).await.is_ok());
    let refusal = all.try_acquire("k", [1, 1, 1]).await.unwrap_err();
    assert_eq!(
        (refusal.link(), refusal.retry_after()),
        (Some(1), Some(HOUR))
    );
    let refusal = all.try_acquire("k", [1, 1, 2]).await.unwrap_err();
    assert_eq!(
        (refusal.link(), refusal.reason()),
        (Some(2), Reason::TooLarge)
    );
}

#[tokio::test]
async fn links_settle_and_release_one_by_one() {
    let fixture = TestFixture::new();
    let tokens = fixture.named("tokens", Limit::at_most(1000, HOUR));
    let slots = fixture.named("slots", Limit::concurrency(1));
    let both = SameKeyChain::new([&tokens, &slots]).unwrap();
    let mut lease = both.try_acquire("k", [100, 1]).await.unwrap();
    assert_eq!(
        both.try_acquire("k", [100, 1]).await.unwrap_err().link(),
        Some(1)
    );

    lease.settle_at(0, 150).await.unwrap();
    lease.settle_at(0, 500).await.unwrap();
    assert!(lease.settle_at(2, 1).await.is_err());
    assert_eq!(
        (
            get_remaining(&tokens, "k").await,
            get_remaining(&slots, "k").await
        ),
        (850, 0)
    );
    drop(lease);
    assert_eq!(get_remaining(&slots, "k").await, 1);
}

#[tokio::test]
async fn a_tenant_that_waits_for_its_own_limit_holds_up_nobody() {
    let fixture = TestFixture::new();
    let site = fixture.named("site", Limit::concurrency(1));
    let user = fixture.named("user", Limit::fixed_window(1, secs(10)));
    let both = SharedChain::new([&site, &user]).unwrap();
    drop(both.try_acquire([("", 1), ("a", 1)]).await.unwrap());
    let waiter = spawn_waiter(&user, both.acquire([("", 1), ("a", 1)])).await;
    let other_tenant = both.try_acquire([("", 1), ("b", 1)]).await.unwrap();

    fixture.clock.advance(secs(10));
    wait_until(
        "it holds the user's permit, and waits for the site",
        async || site.stats().queued == 1,
    )
    .await;
    assert_eq!(
        (user.stats().queued, get_remaining(&user, "a").await),
        (0, 0)
    );
    drop(other_tenant);
    assert!(join_waiter(waiter).await.is_ok());
}

#[tokio::test]
async fn chains_in_opposite_orders_are_all_served() {
    let fixture = TestFixture::new();
    let [a, b] = ["a", "b"].map(|name| fixture.named(name, Limit::concurrency(1)));
    let chains = [[&a, &b], [&b, &a]].map(|order| SameKeyChain::new(order).unwrap());
    let held = chains[0].try_acquire("k", [1, 1]).await.unwrap();
    let mut tasks = tokio::task::JoinSet::new();
    for chain in chains.iter().cycle().take(20) {
        let request = chain.acquire("k", [1, 1]);
        tasks.spawn(async { request.await.map(drop) });
    }
    wait_until("all wait", async || {
        a.stats().queued + b.stats().queued == 20
    })
    .await;
    drop(held);
    wait_until("all are served", async || {
        fixture.clock.advance(millis(20));
        a.stats().granted == 21
    })
    .await;
    assert!(tasks.join_all().await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_link_without_a_queue_refuses_a_waiting_chain_at_once() {
    let fixture = TestFixture::new();
    let strict = fixture
        .builder(Limit::fixed_window(1, secs(1)))
        .queue(0, Order::OldestFirst)
        .build()
        .unwrap();
    let both = SameKeyChain::new([
        &fixture.named("slow", Limit::fixed_window(1, HOUR)),
        &strict,
    ])
    .unwrap();
    assert!(both.acquire("k", [1, 1]).await.is_ok());
    let refusal = both.acquire("k", [1, 1]).await.unwrap_err();
    assert_eq!(
        (refusal.reason(), refusal.link(), refusal.retry_after()),
        (Reason::QueueFull, Some(1), Some(HOUR))
    );
}

#[test]
fn what_cannot_be_one_step_is_refused_at_set_up() {
    let (fixture, limit) = (TestFixture::new(), Limit::concurrency(1));
    let limiter = fixture.limiter(limit.clone());
    let problem = |other| {
        SharedChain::new([&limiter, &other])
            .unwrap_err()
            .to_string()
    };
    assert!(problem(fixture.limiter(limit.clone())).contains("listed twice"));
    assert!(problem(fixture.create_second_client_limiter(limit)).contains("the same `Redis`"));
    assert!(SharedChain::new([]).is_err());
}

/// Returns a chain's request that holds the one permit of `first`, and waits for `second`, whose
/// one permit is in the returned lease.
async fn start_holding_request(
    first: &SharedLimiter,
    second: &SharedLimiter,
) -> (SharedAcquire, SharedLease) {
    let reservation = first.try_reserve("k", 1).await.unwrap();
    let chain = SameKeyChain::new([first, second]).unwrap();
    let mut request = chain.acquire("k", [1, 1]);
    let mut poll_until_queued = async |limiter: &SharedLimiter| {
        wait_until("the chain waits", async || {
            (&mut request).now_or_never().is_none() && limiter.stats().queued == 1
        })
        .await;
    };
    poll_until_queued(first).await;
    let lease = second.try_acquire("k", 1).await.unwrap();
    reservation.cancel().await.unwrap();
    poll_until_queued(second).await;
    assert_eq!(get_remaining(first, "k").await, 0);
    (request, lease)
}

#[tokio::test]
async fn a_chain_that_is_not_polled_loses_the_holds_of_its_earlier_links() {
    let fixture = TestFixture::new();
    let first = fixture.named("first", Limit::at_most(1, HOUR));
    let second = fixture.named("second", Limit::concurrency(1));
    let (unpolled, lease) = start_holding_request(&first, &second).await;
    drop(lease);
    wait_until("it is assigned", async || second.stats().queued == 0).await;

    fixture.clock.advance(millis(50));
    wait_until("the first link is free", async || {
        get_remaining(&first, "k").await == 1
    })
    .await;
    assert!(join_waiter(tokio::spawn(unpolled)).await.is_ok());
    assert_eq!(get_remaining(&first, "k").await, 0);
}

#[tokio::test]
async fn a_chain_acquires_a_link_again_if_it_lost_the_hold_while_it_waited() {
    let fixture = TestFixture::new();
    let first = fixture.named("first", Limit::at_most(1, HOUR));
    let second = fixture.builder(Limit::concurrency(1)).lease_life(HOUR);
    let second = second.build().unwrap();
    let (request, lease) = start_holding_request(&first, &second).await;
    let waiter = tokio::spawn(request);
    // The hold expires before a renewal, and another request takes the permit.
    fixture.clock.advance(secs(15));
    first.reset("k").await.unwrap();
    drop(first.try_acquire("k", 1).await.unwrap());

    drop(lease);
    wait_until("the chain waits again or ends", async || {
        first.stats().queued == 1 || waiter.is_finished()
    })
    .await;
    assert!(!waiter.is_finished());
    first.reset("k").await.unwrap();
    assert!(!join_waiter(waiter).await.unwrap().is_lost());
}
