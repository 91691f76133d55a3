//! Reading and changing one key through the layer.

use std::net::IpAddr;

use permitbook::Quota;
use permitbook_http::store::{StoreError, StoreFuture};
use permitbook_http::{Attributes, Key, KeyId, Rule, ServerLimitLayer, TierName};

use crate::support::*;

fn get_remaining(operation: StoreFuture<Result<Quota, StoreError>>) -> u64 {
    expect_ready(operation).unwrap().remaining
}

fn create_server() -> Server {
    let fields =
        "key = 'header:x-api-key or address'; limit = '5/day'; tiers = { pro = '500/day' }";
    Server::with([parse_rule(fields)])
}

fn with_api_key() -> http::request::Builder {
    alice().header("x-api-key", "k1")
}

#[test]
fn a_key_can_be_read_charged_and_reset() {
    let server = create_server();
    assert_eq!(server.passes(3, with_api_key), 3);
    assert_eq!(server.passes(1, alice), 1);
    let key = server.layer.key("api", "k1").unwrap();
    assert_eq!(
        [get_remaining(key.quota()), get_remaining(key.quota())],
        [2, 2]
    );
    assert_eq!(get_remaining(key.charge(2)), 0);
    assert_eq!(server.status(with_api_key()), 429);
    assert_eq!(get_remaining(key.reset()), 5);
    assert_eq!(server.passes(9, with_api_key), 5);
    let address: IpAddr = "192.0.2.1".parse().unwrap();
    assert_eq!(
        get_remaining(server.layer.key("api", address).unwrap().quota()),
        4
    );
}

#[test]
fn reading_a_key_under_another_tier_loses_no_usage() {
    let server = create_server();
    let as_pro = || with_api_key().extension(TierName::new("pro"));
    assert_eq!(server.passes(300, as_pro), 300);
    let key = server.layer.key("api", "k1").unwrap();
    assert_eq!(get_remaining(key.quota()), 0);
    assert_eq!(get_remaining(key.tier("Pro").unwrap().quota()), 200);
    assert_eq!(server.passes(300, as_pro), 200);
}

#[test]
fn a_key_can_be_paused_and_resumed() {
    let server = create_server();
    let key = server.layer.key("api", "k1").unwrap();
    assert_eq!(get_remaining(key.pause_for(MINUTE)), 0);
    assert_eq!(header(&server.send(with_api_key()), "retry-after"), "60");
    assert_eq!(server.status(alice()), 200);
    assert_eq!(get_remaining(key.resume()), 5);
    assert_eq!(server.status(with_api_key()), 200);
}

#[test]
fn an_override_replaces_every_tier_and_outlasts_a_reload() {
    for key in [Key::address(), Key::overall()] {
        let server = Server::with([site(2).key(key)]);
        assert_eq!(server.passes(9, alice), 2);
        let key = server.layer.key("site", "192.0.2.1").unwrap();
        assert_eq!(get_remaining(key.set_limit(per_minute(6))), 4);
        server.layer.set_limit("site", per_minute(7)).unwrap();
        assert_eq!(
            header(&server.send(alice()), "ratelimit-policy"),
            r#""site";q=6"#
        );
        assert_eq!(server.passes(9, alice), 3);
        let key = server.layer.key("site", key.id()).unwrap();
        assert_eq!(get_remaining(key.remove_limit()), 1);
        assert!(expect_ready(key.set_limit(parse_limit("1 at a time"))).is_err());
    }
}

#[test]
fn a_key_is_named_as_a_request_would_have_it() {
    #[derive(Clone)]
    struct User(u64);
    let server = Server::with([
        Rule::new("user", Key::extension(|user: &User| user.0), per_minute(9)),
        Rule::new("token", Key::header("authorization"), per_minute(9)),
        Rule::new(
            "pair",
            Key::attribute("team").and(Key::address()),
            per_minute(9),
        ),
        Rule::deny("blocked").path("/admin"),
    ]);
    let request = alice()
        .extension(User(7))
        .extension(Attributes::new().with("team", "a"));
    assert_eq!(
        server.status(request.header("authorization", "Bearer t")),
        200
    );
    let layer = &server.layer;
    for key in [
        layer.key("user", 7),
        layer.key("token", "t"),
        layer.key("pair", ["a", "192.0.2.1"]),
    ] {
        assert_eq!(get_remaining(key.unwrap().quota()), 8);
    }
    let errors = [
        layer.key("pair", "a"),
        layer.key("pair", ["a", "b"]),
        layer.key("usr", 7),
        layer.key("blocked", 7),
        layer.key("user", 7).unwrap().tier("pro"),
    ];
    assert_eq!(
        errors.map(|e| e.unwrap_err().field()),
        ["key", "key", "name", "limit", "tier"]
    );
}

#[test]
fn a_client_reads_its_usage_on_every_path_without_consuming() {
    let create_rule = |name| Rule::new(name, Key::address(), per_minute(5));
    let rules = [
        create_rule("search")
            .path("/search")
            .tier("pro", per_minute(8)),
        create_rule("secret").hidden(),
        create_rule("trial").shadow(),
        site(9),
    ];
    let server = Server::with(rules);
    assert_eq!(server.passes(2, || in_tier("pro")().uri("/search")), 2);
    let request = in_tier("pro")().uri("/usage").body(()).unwrap();
    for _ in 0..2 {
        let usages = expect_ready(server.layer.usage(&request)).unwrap();
        let rows = usages
            .iter()
            .map(|u| (&*u.rule, u.quota.limit, u.quota.remaining));
        assert_eq!(Vec::from_iter(rows), [("search", 8, 6)]);
    }
}

#[test]
fn the_most_refused_keys_are_listed_in_bounded_memory_and_in_clear_only_on_request() {
    for shows_keys in [false, true] {
        let rule = Rule::new("api", Key::attribute("user"), per_minute(1));
        let server = Server::of(ServerLimitLayer::builder().rule(rule).show_keys(shows_keys));
        let as_user =
            |user: String| move || alice().extension(Attributes::new().with("user", &user));
        for round in 0..500 {
            server.passes(1, as_user("heavy".to_owned()));
            server.passes(2, as_user(format!("{round} {}", "é".repeat(200))));
        }
        let keys = server.layer.most_refused_keys("api").unwrap();
        assert_eq!(
            (keys.len(), keys[0].id, keys[0].count),
            (64, KeyId::of("heavy"), 499)
        );
        assert_eq!(keys[0].text.as_deref(), shows_keys.then_some("heavy"));
        assert!(
            keys.iter()
                .flat_map(|key| &key.text)
                .all(|text| text.len() <= 128)
        );
    }
}
