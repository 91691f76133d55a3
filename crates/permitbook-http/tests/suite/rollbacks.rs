//! A key that leaves a limit and returns to it: by tier, override, reload or restart.

use std::time::Duration;

use permitbook::ManualClock;
use permitbook_http::{CustomLimits, Rule, ServerLimitLayer};
use permitbook_redis::{Redis, RedisStore};
use permitbook_test_servers::Server as RedisServer;

use crate::support::*;

fn create_tiered_rule(default: &str, pro: &str) -> Rule {
    parse_rule(&format!(
        "key = 'address'; limit = '{default}'; tiers = {{ pro = '{pro}' }}"
    ))
}

/// Sends requests from other addresses, which evict expired keys.
fn sweep_keys(server: &Server) {
    for index in 0..2_000 {
        server.send(from(&format!("198.18.{}.{}", index / 256, index % 256)));
    }
}

fn read_remaining(server: &Server, request: http::request::Builder) -> u64 {
    let usages = expect_ready(server.layer.usage(&request.body(()).unwrap()));
    usages.unwrap()[0].quota.remaining
}

#[test]
fn a_downgrade_and_a_return_free_no_permits() {
    for (default, pro) in [
        ("100/day", "1000/day"),
        ("10/s", "1000/day"),
        ("100/day", "1000/calendar month"),
        ("100/calendar day", "1000/calendar month"),
        ("fixed window 100/day", "fixed window 1000/day"),
        ("rate 10/s", "fixed window 1000/day"),
    ] {
        let server = Server::with([create_tiered_rule(default, pro)]);
        assert_eq!(server.passes(900, in_tier("pro")), 900);
        assert_eq!(server.passes(1, alice), 0, "{default}");
        server.clock.advance(MINUTE);
        sweep_keys(&server);
        assert_eq!(read_remaining(&server, in_tier("pro")()), 100, "{default}");
        assert_eq!(server.passes(200, in_tier("pro")), 100, "{default}");
    }
}

#[tokio::test]
async fn a_downgrade_and_a_return_leave_the_same_on_both_stores() {
    let redis_server = RedisServer::start();
    let redis = Redis::server(redis_server.url()).timeout(secs(60));
    let redis = redis.build().unwrap();
    for default in ["100/day", "100/h", "100/calendar year"] {
        let builder = || ServerLimitLayer::builder().rule(create_tiered_rule(default, "1000/day"));
        for builder in [builder(), builder().store(RedisStore::new(&redis, default))] {
            let layer = builder.build().unwrap();
            let key = layer.key("api", "192.0.2.1").unwrap().tier("pro").unwrap();
            key.charge(900).await.unwrap();
            assert!(layer.decide(&alice().body(()).unwrap()).await.is_err());
            let request = in_tier("pro")().body(()).unwrap();
            drop(layer.decide(&request).await.unwrap());
            assert_eq!(key.quota().await.unwrap().remaining, 99, "{default}");
        }
    }
}

#[test]
fn earlier_usage_expires_on_time_and_its_key_is_then_evicted() {
    let server = Server::with([create_tiered_rule("10/s", "20/day").max_keys(1)]);
    assert_eq!(server.passes(20, in_tier("pro")), 20);
    assert_eq!(server.status(alice()), 429);
    server.clock.advance(secs(86_399));
    assert_eq!(server.status(bob()), 503);
    assert_eq!(read_remaining(&server, in_tier("pro")()), 0);
    server.clock.advance(secs(1));
    assert_eq!(server.status(bob()), 200);
}

#[test]
fn a_tier_without_a_lockout_does_not_end_that_of_another() {
    let server = Server::with([create_tiered_rule("2/min, lockout 1h", "9/min")]);
    assert_eq!(server.passes(9, alice), 2);
    assert_eq!(server.status(in_tier("pro")()), 200);
    server.clock.advance(secs(3_599));
    assert_eq!(server.status(alice()), 429);
    server.clock.advance(secs(1));
    assert_eq!(server.status(alice()), 200);
}

#[test]
fn a_lowered_window_has_no_debt_after_a_return() {
    let server = Server::with([create_tiered_rule(
        "fixed window 2/min",
        "fixed window 9/min",
    )]);
    let custom = || alice().extension(CustomLimits::new().with("api", parse_limit("1/s")));
    assert_eq!(server.passes(9, in_tier("pro")), 9);
    assert_eq!([server.status(alice()), server.status(custom())], [429; 2]);
    server.clock.advance(secs(2));
    assert_eq!(server.status(alice()), 429);
    server.clock.advance(secs(58));
    assert_eq!(server.passes(9, alice), 2);
}

#[test]
fn a_return_through_a_smaller_window_frees_no_permits() {
    let server = Server::with([create_tiered_rule(
        "fixed window 2/min",
        "fixed window 9/min",
    )]);
    let custom = || alice().extension(CustomLimits::new().with("api", parse_limit("1/s")));
    assert_eq!(server.passes(7, in_tier("pro")), 7);
    assert_eq!(server.status(custom()), 429);
    server.clock.advance(secs(2));
    assert_eq!(server.status(alice()), 429);
    assert_eq!(server.passes(9, in_tier("pro")), 2);
}

#[test]
fn a_reload_of_the_default_keeps_the_usage_of_a_tier_that_had_the_same_limit() {
    let server = Server::with([create_tiered_rule("100/day", "100/day")]);
    assert_eq!(server.passes(80, in_tier("pro")), 80);
    let rule = create_tiered_rule("10/s", "100/day");
    server.layer.set_rules([rule]).unwrap();
    server.clock.advance(MINUTE);
    assert_eq!(server.passes(100, in_tier("pro")), 20);
}

#[test]
fn removing_an_override_restores_the_usage() {
    for key in ["address", "overall"] {
        let server = Server::with([parse_rule(&format!("key = '{key}'; limit = '100/day'"))]);
        assert_eq!(server.passes(80, alice), 80);
        let handle = server.layer.key("api", "192.0.2.1").unwrap();
        expect_ready(handle.set_limit(parse_limit("1/s"))).unwrap();
        server.clock.advance(MINUTE);
        expect_ready(handle.remove_limit()).unwrap();
        assert_eq!(server.passes(100, alice), 20, "{key}");
    }
}

#[test]
fn an_override_that_is_removed_without_its_tier_keeps_the_tiers_usage() {
    let server = Server::with([create_tiered_rule("10/s", "100/day")]);
    let handle = server.layer.key("api", "192.0.2.1").unwrap();
    expect_ready(handle.set_limit(parse_limit("200/day"))).unwrap();
    assert_eq!(server.passes(80, in_tier("pro")), 80);
    expect_ready(handle.remove_limit()).unwrap();
    server.clock.advance(MINUTE);
    assert_eq!(server.passes(100, in_tier("pro")), 20);
}

#[test]
fn a_rollback_does_not_undo_a_reset() {
    for key in ["address", "overall"] {
        let server = Server::with([parse_rule(&format!("key = '{key}'; limit = '100/day'"))]);
        assert_eq!(server.passes(80, alice), 80);
        server.layer.set_limit("api", parse_limit("10/s")).unwrap();
        expect_ready(server.layer.key("api", "192.0.2.1").unwrap().reset()).unwrap();
        (server.layer.set_limit("api", parse_limit("100/day"))).unwrap();
        assert_eq!(server.passes(200, alice), 100, "{key}");
    }
}

#[test]
fn earlier_usage_outlasts_restarts() {
    let directory = tempfile::tempdir().unwrap();
    let start_server = |hour, default| {
        let clock = ManualClock::at_unix_time(Duration::from_hours(hour));
        let builder = ServerLimitLayer::builder().rule(create_tiered_rule(default, "50/week"));
        let builder = builder.persist(directory.path().join("limits.state"));
        let layer = builder.clock(clock.clone()).build().unwrap();
        Server { layer, clock }
    };
    let server = start_server(0, "100/day");
    assert_eq!(server.passes(80, bob), 80);
    assert_eq!(server.passes(40, in_tier("pro")), 40);
    server.layer.close();

    let server = start_server(1, "10/s");
    assert_eq!(server.status(alice()), 429);
    server.layer.close();

    let server = start_server(2, "10/s");
    assert_eq!(read_remaining(&server, alice()), 10);
    server.layer.close();

    let server = start_server(3, "100/day");
    assert_eq!(server.passes(100, bob), 20);
    assert_eq!(server.passes(100, in_tier("pro")), 10);
}
