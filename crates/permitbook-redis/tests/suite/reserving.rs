//! Reservations, and what becomes of them when their holder or Redis fails.

use futures_util::future::join_all;
use permitbook::{Limit, Reason};
use permitbook_redis::{Redis, SameKeyChain};
use permitbook_test_servers::Server;

use crate::support::*;

#[tokio::test]
async fn a_reservation_is_held_and_then_charged_its_actual_cost() {
    for limit in &every_kind(100)[1..] {
        let fixture = TestFixture::new();
        let limiter = fixture.limiter(limit.clone());
        let other = fixture.create_second_client_limiter(limit.clone());
        let reservation = limiter.reserve("k", 80).await.unwrap();
        assert_eq!(
            get_reason(other.try_acquire("k", 21).await),
            Reason::Exhausted
        );
        reservation.settle(5).await.unwrap();
        assert_eq!(get_remaining(&other, "k").await, 95);

        limiter
            .try_reserve("k", 50)
            .await
            .unwrap()
            .cancel()
            .await
            .unwrap();
        drop(limiter.try_reserve("k", 10).await.unwrap());
        limiter
            .try_reserve("k", 1)
            .await
            .unwrap()
            .settle(30)
            .await
            .unwrap();
        assert_eq!(get_remaining(&other, "k").await, 55, "{limit}");
    }
}

#[tokio::test]
async fn a_chain_reserves_every_link_and_settles_each() {
    let fixture = TestFixture::new();
    let requests = fixture.named("requests", Limit::at_most(10, HOUR));
    let tokens = fixture.named("tokens", Limit::at_most(1000, HOUR));
    let both = SameKeyChain::new([&requests, &tokens]).unwrap();
    let mut lease = both.reserve("k", [1, 900]).await.unwrap();
    assert_eq!(
        both.try_reserve("k", [1, 900]).await.unwrap_err().link(),
        Some(1)
    );
    lease.settle_at(1, 7).await.unwrap();
    lease.release().await.unwrap();
    assert_eq!(get_remaining(&requests, "k").await, 9);
    assert_eq!(get_remaining(&tokens, "k").await, 993);
}

#[tokio::test]
async fn a_living_holder_keeps_its_reservation_beyond_the_window() {
    let server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture
        .builder(Limit::at_most(10, secs(2)))
        .lease_life(secs(3));
    let limiter = limiter.build().unwrap();
    let reservation = limiter.try_reserve("k", 8).await.unwrap();
    for _ in 0..10 {
        let call_count = server.script_calls();
        fixture.clock.advance(secs(1));
        wait_until("it is renewed", async || server.script_calls() > call_count).await;
        assert_eq!(get_remaining(&limiter, "k").await, 2);
    }
    assert!(!reservation.is_lost());
    reservation.cancel().await.unwrap();
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn a_dead_holder_is_charged_its_estimate_when_its_reservation_expires() {
    let fixture = TestFixture::new();
    let limit = Limit::at_most(10, secs(60));
    let holder = fixture.create_second_client_limiter(limit.clone());
    run_and_die(async move { std::mem::forget(holder.try_reserve("k", 8).await.unwrap()) });

    // It expired at 15 s, although no call saw that until 70 s.
    let limiter = fixture.limiter(limit);
    fixture.clock.advance(secs(70));
    assert_eq!(
        get_refusal(limiter.try_acquire("k", 3).await),
        (Reason::Exhausted, Some(secs(5)))
    );
}

#[tokio::test]
async fn a_late_settlement_charges_only_what_the_expiry_did_not() {
    let fixture = TestFixture::new();
    let limiter = fixture.limiter(Limit::at_most(100, HOUR));
    for (key, actual, expected) in [("less", 3, 90), ("more", 25, 75)] {
        let reservation = limiter.try_reserve(key, 10).await.unwrap();
        fixture.clock.advance(secs(15));
        assert!(reservation.is_lost());
        reservation.settle(actual).await.unwrap();
        assert_eq!(get_remaining(&limiter, key).await, expected);
    }
}

#[tokio::test]
async fn a_settlement_is_charged_in_full_if_redis_lost_the_reservation() {
    let server = Server::start();
    let limiter = TestFixture::at(Redis::server(server.url())).limiter(Limit::at_most(100, HOUR));
    let reservation = limiter.try_reserve("k", 10).await.unwrap();
    server.command::<()>(&["FLUSHALL"]);
    reservation.settle(7).await.unwrap();
    assert_eq!(get_remaining(&limiter, "k").await, 93);
}

#[tokio::test]
async fn a_settlement_whose_reply_is_lost_is_charged_once() {
    let server = Server::start();
    let proxy = Proxy::to(&server).await;
    let fixture = TestFixture::at(Redis::server(&proxy.url).assume_unsharded());
    let limiter = fixture.limiter(Limit::at_most(100, HOUR));
    let reservation = limiter.try_reserve("k", 10).await.unwrap();
    proxy.next_reply_is(Fault::Lost);
    assert!(reservation.settle(30).await.is_err());

    let call_count = server.script_calls();
    fixture.clock.advance(secs(1));
    wait_until("it is sent again", async || {
        server.script_calls() > call_count
    })
    .await;
    assert_eq!(get_remaining(&limiter, "k").await, 70);
}

#[tokio::test]
async fn a_key_has_a_bounded_number_of_reservations() {
    let limiter = TestFixture::new().limiter(Limit::at_most(1_000_000, HOUR));
    let mut reservations = Vec::new();
    for _ in 0..16 {
        let results = join_all((0..1024).map(|_| limiter.try_reserve("k", 1))).await;
        reservations.extend(results.into_iter().map(Result::unwrap));
    }
    assert_eq!(
        get_refusal(limiter.try_reserve("k", 1).await),
        (Reason::Exhausted, None)
    );
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    reservations.swap_remove(5000).settle(3).await.unwrap();
    let _last = limiter.try_reserve("k", 1).await.unwrap();
    assert_eq!(get_remaining(&limiter, "k").await, 1_000_000 - 16_384 - 4);
}
