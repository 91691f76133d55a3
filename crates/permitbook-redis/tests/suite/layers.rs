//! Behind permitbook-http's server and client layers.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use permitbook::{Limit, Reason};
use permitbook_http::{
    Cause, ClientLimitLayer, Key, Rejection, ResponseBody, Rule, ServerLimitLayer, Settlement,
};
use permitbook_policy::store::OnOutage;
use permitbook_redis::{Outage, Redis, RedisStore};
use permitbook_test_servers::{Cluster, Server};
use tower::{BoxError, Layer, ServiceExt, service_fn};

use crate::support::*;

type Body = Full<Bytes>;
type Reply = Response<ResponseBody<Body>>;

fn by(header: &str, size: u64) -> Rule {
    Rule::new(
        header,
        Key::header(header),
        Limit::fixed_window(size, secs(60)),
    )
}

fn site(size: u64) -> Rule {
    Rule::new("site", Key::overall(), Limit::fixed_window(size, secs(60)))
}

fn server(store: &RedisStore, rules: impl IntoIterator<Item = Rule>) -> ServerLimitLayer {
    ServerLimitLayer::builder()
        .rules(rules)
        .store(store.clone())
        .build()
        .unwrap()
}

/// The handler hands the request's extensions back with its response.
fn send(layer: &ServerLimitLayer, user: &str) -> impl Future<Output = Reply> + use<> {
    let handler = service_fn(|request: Request<()>| {
        let mut response = Response::new(Body::from("hello"));
        *response.extensions_mut() = request.into_parts().0.extensions;
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let request = Request::builder()
        .header("user", user)
        .header("team", "red")
        .body(());
    let reply = layer.layer(handler).oneshot(request.unwrap());
    async { reply.await.unwrap() }
}

async fn statuses<const N: usize>(layer: &ServerLimitLayer, users: [&str; N]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for user in users {
        statuses.push(send(layer, user).await.status().as_u16());
    }
    statuses
}

#[tokio::test]
async fn layers_share_by_their_stores_name_and_report_the_shared_count() {
    let redis = TestFixture::new().redis;
    let [one, two, other] =
        ["api", "api", "other"].map(|name| server(&RedisStore::new(&redis, name), [by("user", 2)]));
    assert_eq!(
        send(&one, "a").await.headers()["ratelimit"],
        r#""user";r=1;t=60;a=1;w=60"#
    );
    assert_eq!(
        send(&two, "a").await.headers()["ratelimit"],
        r#""user";r=0;t=60;a=0;w=60"#
    );
    let refused = send(&one, "a").await;
    assert_eq!(refused.status(), 429);
    assert_eq!(refused.headers()["retry-after"], "60");
    assert_eq!(statuses(&other, ["a"]).await, [200]);
}

#[tokio::test]
async fn a_refusal_by_a_local_or_a_shared_rule_spends_nothing_on_the_other() {
    let store = RedisStore::new(&TestFixture::new().redis, "api");
    let [one, two] = [(); 2].map(|()| server(&store, [by("user", 1), site(2).local()]));
    assert_eq!(
        statuses(&one, ["a", "a", "a", "b", "c"]).await,
        [200, 429, 429, 200, 429]
    );
    assert_eq!(statuses(&two, ["a", "c"]).await, [429, 200]);
}

#[tokio::test]
async fn a_response_holds_its_slot_and_a_settlement_charges_the_excess() {
    let slots = Rule::new("slots", Key::overall(), Limit::concurrency(1));
    let layer = server(
        &RedisStore::new(&TestFixture::new().redis, "api"),
        [slots, by("user", 10).cost(2).settle_later()],
    );
    let reply = send(&layer, "a").await;
    assert_eq!(statuses(&layer, ["b"]).await, [429]);
    Settlement::of(reply.extensions())
        .settle("user", 9)
        .unwrap();
    drop(reply);
    assert_eq!(statuses(&layer, ["a", "b"]).await, [429, 200]);
}

#[tokio::test]
async fn a_rule_with_a_queue_waits_and_keeps_its_waiters_and_count_when_it_changes() {
    let fixture = TestFixture::new();
    let store = RedisStore::new(&fixture.redis, "api");
    let layer = server(&store, [site(1).queue(1, HOUR)]);
    assert_eq!(statuses(&layer, ["a"]).await, [200]);
    let waiter = tokio::spawn(send(&layer, "a"));
    until_queued(&store, "site", 1).await;
    assert_eq!(statuses(&layer, ["a"]).await, [429]);

    let unshareable = Rule::new(
        "manual",
        Key::overall(),
        Limit::fixed_window(1, HOUR).manual(),
    );
    assert!(
        layer
            .set_rules([site(9), unshareable])
            .unwrap_err()
            .to_string()
            .contains("manual")
    );
    layer.set_rules([site(2)]).unwrap();
    assert_eq!(waiter.await.unwrap().status(), 200);
    assert_eq!(statuses(&layer, ["a"]).await, [429]);
}

#[tokio::test]
async fn the_names_of_a_rule_and_of_a_pool_cannot_collide() {
    let pooled = site(1)
        .tier("pro", Limit::fixed_window(2, HOUR))
        .tier_by(|request| (request.headers()["user"] == "b").then_some("pro"));
    let lookalike = Rule::new("site/pro", Key::overall(), Limit::fixed_window(9, HOUR));
    let store = RedisStore::new(&TestFixture::new().redis, "api");
    let layer = server(&store, [pooled, lookalike]);
    assert_eq!(
        statuses(&layer, ["a", "a", "b", "b", "b"]).await,
        [200, 429, 200, 200, 429]
    );
    assert_eq!(store.stats("site").unwrap().granted, 3);
}

#[tokio::test]
async fn requests_that_settle_low_leave_the_quota_to_others() {
    let store = RedisStore::new(&TestFixture::new().redis, "api");
    for (name, limit, estimate, actual, count) in [
        ("tokens", "90k/min", 4000, 9, 50),
        ("login", "5/15min", 1, 0, 20),
    ] {
        let rule = Rule::new(name, Key::header("user"), limit.parse().unwrap());
        let layer = server(&store, [rule.cost(estimate).settle_later()]);
        for _ in 0..count {
            let reply = send(&layer, "a").await;
            assert_eq!(reply.status(), 200);
            Settlement::of(reply.extensions())
                .settle(name, actual)
                .unwrap();
        }
    }
}

#[test]
fn max_keys_on_a_shared_rule_is_an_error() {
    let build = |rule| {
        ServerLimitLayer::builder()
            .rule(rule)
            .store(RedisStore::new(&TestFixture::new().redis, "api"))
            .build()
    };
    assert_eq!(
        build(by("user", 1).max_keys(1000)).unwrap_err().field(),
        "max_keys"
    );
    assert!(build(by("user", 1).max_keys(1000).local()).is_ok());
}

#[tokio::test]
async fn closing_the_layer_or_removing_the_rule_ends_a_wait() {
    for (closes, expected) in [(true, 503), (false, 200)] {
        let store = RedisStore::new(&TestFixture::new().redis, "api");
        let layer = server(&store, [by("user", 1).queue(9, HOUR), site(9)]);
        assert_eq!(statuses(&layer, ["a"]).await, [200]);
        let waiter = tokio::spawn(send(&layer, "a"));
        until_queued(&store, "user", 1).await;
        if closes {
            layer.close();
        } else {
            layer.set_rules([site(9)]).unwrap();
        }
        assert_eq!(waiter.await.unwrap().status(), expected);
    }
}

#[tokio::test]
async fn a_reload_applies_the_current_outage_policies() {
    let mut stopped = Server::start();
    stopped.stop();
    let allows = Arc::new(AtomicBool::new(false));
    let policy = allows.clone();
    let store = RedisStore::new(
        &build_with_long_timeout(Redis::server(stopped.url())),
        "api",
    )
    .on_outage(move |_| {
        if policy.load(SeqCst) {
            Outage::Allow
        } else {
            Outage::Refuse
        }
    });
    let layer = server(&store, [by("user", 4)]);
    assert_eq!(statuses(&layer, ["a"]).await, [503]);
    allows.store(true, SeqCst);
    layer.set_rules([by("user", 4)]).unwrap();
    assert_eq!(statuses(&layer, ["a"]).await, [200]);

    layer
        .set_rules([by("user", 4).on_outage(OnOutage::LocalShare(0.5))])
        .unwrap();
    assert_eq!(statuses(&layer, ["a", "a", "a"]).await, [200, 200, 429]);
}

#[tokio::test]
async fn an_outage_is_a_503_that_spends_nothing_unless_a_rule_chose_otherwise() {
    let mut stopped = Server::start();
    stopped.stop();
    let store = RedisStore::new(
        &build_with_long_timeout(Redis::server(stopped.url())),
        "api",
    );
    let strict = server(&store, [by("user", 1), site(1).local()]);
    assert_eq!(statuses(&strict, ["a", "a"]).await, [503, 503]);

    let store = store.on_outage(|rule| match rule {
        "user" => Outage::Local(Limit::fixed_window(2, HOUR)),
        _ => Outage::Allow,
    });
    let lenient = server(&store, [by("user", 9), site(1)]);
    assert_eq!(statuses(&lenient, ["a", "a", "a"]).await, [200, 200, 429]);
    assert_eq!(store.stats("site").unwrap().granted_unanswered, 2);
}

#[tokio::test]
async fn on_a_cluster_rules_that_may_not_share_a_slot_are_refused_at_set_up() {
    let cluster = Cluster::start();
    let redis = build_with_long_timeout(Redis::cluster(cluster.urls()));
    let store = |name| RedisStore::new(&redis, name);
    for (store, second) in [
        (store("a"), site(2)),
        (store("a"), by("team", 2)),
        (store("a").same_key(), site(2)),
    ] {
        let layer = ServerLimitLayer::builder()
            .rules([by("user", 1), second])
            .store(store)
            .build();
        assert!(layer.unwrap_err().to_string().contains("RedisStore::pin"));
    }

    let pinned = server(&store("pinned").pin(), [by("user", 1), site(2)]);
    assert_eq!(
        statuses(&pinned, ["a", "a", "b", "c"]).await,
        [200, 429, 200, 429]
    );
    let daily = Rule::new("daily", Key::header("user"), Limit::at_most(9, HOUR * 24));
    let spread = server(&store("spread").same_key(), [by("user", 1), daily]);
    assert_eq!(
        statuses(&spread, ["a", "a", "b", "c"]).await,
        [200, 429, 200, 200]
    );

    let mistaken = server(
        &store("mistaken").same_key(),
        [by("user", 1), by("team", 1)],
    );
    assert_eq!(statuses(&mistaken, ["a"]).await, [503]);
    assert!(
        redis
            .last_error()
            .unwrap()
            .to_string()
            .contains("call `pin`")
    );
}

/// Calls an API that answers with `status`, and asks for a pause of 30 s if that is 429.
fn call(
    layer: &ClientLimitLayer,
    status: u16,
) -> impl Future<Output = Result<u16, BoxError>> + use<> {
    let api = service_fn(move |_: Request<Body>| async move {
        Response::builder()
            .status(status)
            .header("retry-after", "30")
            .body(Body::from("hello"))
    });
    let reply = layer.layer(api).oneshot(
        Request::get("http://api.test/")
            .body(Body::from("hello"))
            .unwrap(),
    );
    async { Ok(reply.await?.status().as_u16()) }
}

#[tokio::test]
async fn clients_share_a_quota_and_one_clients_429_pauses_the_other() {
    let fixture = TestFixture::new();
    let quota = Rule::new("quota", Key::host(), Limit::fixed_window(2, secs(60)));
    let client = |store: &RedisStore, rule| {
        ClientLimitLayer::builder()
            .rule(rule)
            .store(store.clone())
            .build()
            .unwrap()
    };
    let store = RedisStore::new(&fixture.redis, "calls");
    let impatient = client(&store, quota.clone().queue(1, secs(1)));
    let patient = client(&store, quota);
    let rejection = async || {
        *call(&impatient, 200)
            .await
            .unwrap_err()
            .downcast::<Rejection>()
            .unwrap()
    };

    assert_eq!(call(&patient, 429).await.unwrap(), 429);
    let paused = rejection().await;
    assert_eq!(
        (paused.cause(), paused.retry_after()),
        (Cause::Refused(Reason::TimedOut), Some(secs(30)))
    );
    fixture.clock.advance(secs(30));
    assert_eq!(call(&impatient, 200).await.unwrap(), 200);
    assert_eq!(rejection().await.retry_after(), Some(secs(30)));

    let waiter = tokio::spawn(call(&patient, 200));
    until_queued(&store, "quota", 1).await;
    fixture.clock.advance(secs(30));
    assert_eq!(waiter.await.unwrap().unwrap(), 200);
}

async fn until_queued(store: &RedisStore, rule: &str, queued: u64) {
    let is_so = async || store.stats(rule).unwrap().queued == queued;
    wait_until("they wait", is_so).await;
}

#[tokio::test]
async fn a_request_that_waits_for_its_own_key_holds_nothing_of_an_overall_local_rule() {
    let slots = Rule::new("slots", Key::overall(), Limit::concurrency(1));
    for overall in [slots, site(3)] {
        let fixture = TestFixture::new();
        let store = RedisStore::new(&fixture.redis, "api");
        let layer = server(&store, [by("user", 1).queue(9, HOUR), overall.local()]);
        assert_eq!(statuses(&layer, ["a"]).await, [200]);
        let first = tokio::spawn(send(&layer, "a"));
        until_queued(&store, "user", 1).await;
        let second = tokio::spawn(send(&layer, "a"));
        until_queued(&store, "user", 2).await;
        assert_eq!(statuses(&layer, ["b"]).await, [200]);

        fixture.clock.advance(secs(60));
        let served = first.await.unwrap();
        assert_eq!(served.status(), 200);
        // It has taken the last local permit again.
        assert_eq!(statuses(&layer, ["c"]).await, [429]);

        // A local refusal after the wait names its rule, and spends nothing in Redis.
        fixture.clock.advance(secs(60));
        assert_eq!(second.await.unwrap().status(), 429);
        assert_eq!(layer.stats("user").unwrap().rejected, 0);
        let elsewhere = server(&store, [by("user", 1)]);
        assert_eq!(statuses(&elsewhere, ["a", "a"]).await, [200, 429]);
    }
}

#[tokio::test]
async fn a_request_whose_turn_has_come_queues_again_for_its_local_rule() {
    let fixture = TestFixture::new();
    let store = RedisStore::new(&fixture.redis, "api");
    let slots = Rule::new("slots", Key::overall(), Limit::concurrency(1)).queue(9, HOUR);
    let layer = server(&store, [by("user", 1).queue(9, HOUR), slots.local()]);
    assert_eq!(statuses(&layer, ["a"]).await, [200]);
    let waiter = tokio::spawn(send(&layer, "a"));
    until_queued(&store, "user", 1).await;
    let holder = send(&layer, "b").await;

    fixture.clock.advance(secs(60));
    let waits_for_a_slot = async || layer.stats("slots").unwrap().queued == 1;
    wait_until("it waits for a slot", waits_for_a_slot).await;
    drop(holder);
    assert_eq!(waiter.await.unwrap().status(), 200);
}

#[tokio::test]
async fn the_shortest_timeout_covers_the_local_and_the_shared_wait_together() {
    let fixture = TestFixture::new();
    let slots = Rule::new("slots", Key::overall(), Limit::concurrency(1)).queue(9, secs(90));
    let store = RedisStore::new(&fixture.redis, "api");
    let layer = ServerLimitLayer::builder()
        .rules([by("user", 1).queue(9, HOUR), slots.local()])
        .store(store.clone())
        .clock(fixture.clock.clone())
        // The holder never reads its response, and must keep its slot for 90 s.
        .stall_timeout(std::time::Duration::MAX)
        .build()
        .unwrap();
    assert_eq!(statuses(&layer, ["a"]).await, [200]);
    let waiter = tokio::spawn(send(&layer, "a"));
    until_queued(&store, "user", 1).await;
    let _holder = send(&layer, "b").await;

    // The key has a permit after 60 s, and only 30 s are then left for the slot.
    fixture.clock.advance(secs(60));
    let waits_for_a_slot = async || layer.stats("slots").unwrap().queued == 1;
    wait_until("it waits for a slot", waits_for_a_slot).await;
    fixture.clock.advance(secs(30));
    let refused = tokio::time::timeout(TEST_TIMEOUT, waiter).await;
    assert_eq!(refused.unwrap().unwrap().status(), 429);
    assert_eq!(layer.stats("slots").unwrap().rejected, 1);
}

/// Later releases must find the same keys, so never edit the fixture.
#[tokio::test]
async fn rules_are_stored_under_the_names_of_format_version_1() {
    let redis_server = Server::start();
    let redis = || Redis::server(redis_server.url());
    let rule = |name, key| Rule::new(name, key, Limit::fixed_window(9, HOUR));
    let rules = [
        rule("address", Key::address()),
        rule("header", Key::header("user")),
        rule("function", Key::from_fn(|_| Some("alice"))),
        rule("host", Key::host()),
        rule("overall", Key::overall()),
        rule("tiered", Key::overall())
            .tier("a/b%", Limit::fixed_window(9, HOUR))
            .tier_by(|_| Some("a/b%")),
    ];
    let plain = server(
        &RedisStore::new(&build_with_long_timeout(redis()), "api"),
        rules,
    );
    for peer in ["203.0.113.7:1", "[2001:db8:1:2ff::9]:1"] {
        let request = Request::get("http://API.test.:8443/")
            .header("user", "alice")
            .extension(peer.parse::<SocketAddr>().unwrap());
        let hello = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::default())));
        let reply = plain.layer(hello).oneshot(request.body(()).unwrap()).await;
        assert_eq!(reply.unwrap().status(), 200);
    }
    let pinned =
        RedisStore::new(&build_with_long_timeout(redis().secret("pepper")), "pinned").pin();
    assert_eq!(statuses(&server(&pinned, [site(9)]), ["a"]).await, [200]);

    let mut keys = redis_server.keys();
    keys.sort();
    let expected = include_str!("../fixtures/format-1-layers.txt");
    assert_eq!(keys, expected.lines().collect::<Vec<_>>());
}
