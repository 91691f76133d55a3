//! Which requests a rule counts, and what they cost.

use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::{Router, routing::get};
use futures_util::FutureExt;
use http::{Method, Request};
use permitbook::Limit;
use permitbook_http::{Key, Rule, ServerLimitLayer, TierName};
use tower::ServiceExt;

use crate::support::*;

#[test]
fn each_client_has_its_own_allowance_and_gets_it_back() {
    let server = Server::with([per_client(2)]);
    assert_eq!(server.passes(5, alice), 2);
    assert_eq!(server.passes(5, bob), 2);
    server.clock.advance(MINUTE);
    assert_eq!(server.passes(5, alice), 2);
}

#[test]
fn a_refused_request_spends_nothing_on_the_other_rules() {
    let server = Server::with([site(100), per_client(2)]);
    assert_eq!(server.passes(100, alice), 2);
    let left = header(&server.send(bob()), "ratelimit");
    assert_eq!(
        left,
        r#""site";r=97;t=60;a=97;w=60, "client";r=1;t=60;a=1;w=60"#
    );
}

#[test]
fn any_number_of_rules_is_taken_as_one() {
    let rule = |n: u64| Rule::new(format!("r{n}"), Key::address(), per_minute(20 - n));
    let server = Server::with((0..12).map(rule));
    assert_eq!(server.passes(30, alice), 9);
    let refused = server.send(alice());
    assert!(header(&refused, "ratelimit").starts_with(r#""r0";r=11;"#));
    assert_eq!(problem(refused)["violated-policies"][0], "r11");
}

#[test]
fn a_path_covers_what_is_below_it_however_it_is_spelt() {
    let covered = |path: &'static str| {
        let server = Server::with([site(1).path("/api/").except_path("/api/health")]);
        server.passes(2, || alice().uri(path)) == 1
    };
    for path in ["/api", "/api/", "/api/x?y", "/%61pi", "//api", "/x/../api"] {
        assert!(covered(path), "{path}");
    }
    assert!(covered("/api/health/../users"));
    assert!(covered("/api/users/../health"));
    for path in ["/", "/apiary", "/api/health", "/x/api"] {
        assert!(!covered(path), "{path}");
    }
}

#[test]
fn in_a_nested_router_a_path_can_be_written_with_or_without_the_nest() {
    let covers = |rule: Rule| {
        let inner = Router::new().route("/login", get(async || "hello"));
        let inner = inner.layer(Server::with([rule]).layer);
        let app = Router::new().nest("/api", Router::new().nest("/v1", inner));
        let request = alice().uri("/api/v1/login").body(Body::empty()).unwrap();
        let reply = app.oneshot(request).now_or_never().unwrap().unwrap();
        reply.headers().contains_key("ratelimit")
    };
    for path in ["/login", "/api/v1/login", "/api/v1", "/api", "/"] {
        assert!(covers(site(1).path(path)), "{path}");
    }
    for path in ["/api/v1/login", "/api/v1", "/api"] {
        assert!(!covers(site(1).except_path(path)), "{path}");
    }
    assert!(covers(site(1).except_path("/login")));
    for path in ["/log", "/api/v1/log", "/api/v2/login", "/api/v", "/ap"] {
        assert!(!covers(site(1).path(path)), "{path}");
    }
}

#[test]
fn a_rule_for_get_covers_head_and_nothing_else() {
    let server = Server::with([site(1).method(Method::GET)]);
    assert_eq!(server.passes(3, || alice().method("POST")), 3);
    assert_eq!(server.passes(3, || alice().method("HEAD")), 1);
    assert_eq!(server.status(alice()), 429);
}

#[test]
fn a_request_that_no_rule_covers_gets_no_fields() {
    let server = Server::with([site(1).when(|request| request.uri().query().is_some())]);
    assert!(server.send(alice()).headers().is_empty());
    assert_eq!(server.passes(3, || alice().uri("/?q")), 1);
}

#[test]
fn tiers_have_their_own_limits_and_an_unknown_one_has_the_rules() {
    let rule = per_client(1)
        .tier("pro", per_minute(3))
        .exempt_tier("staff");
    let server = Server::with([rule]);
    let of_tier = |name: &'static str| move || alice().extension(TierName::new(name));
    assert_eq!(server.passes(9, of_tier("gold")), 1);
    assert_eq!(server.status(alice()), 429);
    assert_eq!(server.passes(9, of_tier("pro")), 2);
    assert_eq!(server.passes(9, of_tier("staff")), 9);
    let policy = header(&server.send(of_tier("pro")()), "ratelimit-policy");
    assert_eq!(policy, r#""client";q=3;w=60"#);
}

#[test]
fn a_closure_can_pick_the_tier() {
    let rule = per_client(1).tier("pro", per_minute(3));
    let server = Server::with([rule.tier_by(|request| request.uri().query())]);
    assert_eq!(server.passes(9, || alice().uri("/?pro")), 3);
}

#[test]
fn a_request_is_charged_its_cost_and_one_that_never_fits_has_no_retry_time() {
    let by_length = site(10).cost_by(|request| request.uri().path().len() as u64);
    let server = Server::with([by_length]);
    assert_eq!(server.passes(5, || alice().uri("/abc")), 2);
    let too_large = server.send(alice().uri("/far-too-long"));
    assert_eq!(too_large.status(), 429);
    assert_eq!(header(&too_large, "retry-after"), "");
    assert_eq!(server.passes(5, alice), 2);
}

#[test]
fn a_shadow_rule_reports_and_refuses_nothing() {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let seen = reports.clone();
    let builder = ServerLimitLayer::builder()
        .rules([per_client(2).shadow(), site(4)])
        .on_rejection(move |rejection, _| {
            let report = format!("{} {}", rejection.rule(), rejection.is_shadow());
            seen.lock().unwrap().push(report);
        });
    let server = Server::of(builder);
    let policy = header(&server.send(alice()), "ratelimit-policy");
    assert_eq!(policy, r#""site";q=4;w=60"#);
    assert_eq!(server.passes(4, alice), 3);
    let expected = ["client true", "client true", "site false"];
    assert_eq!(*reports.lock().unwrap(), expected);
    let stats = server.layer.stats("client").unwrap();
    assert_eq!((stats.would_reject, stats.rejected), (2, 0));
    assert_eq!(server.layer.stats("site").unwrap().rejected, 1);
}

#[test]
fn a_shadow_layer_neither_queues_nor_rejects_a_request_without_a_key() {
    let rules = [per_client(9), slots(1).queue(5, MINUTE)];
    let server = Server::of(ServerLimitLayer::builder().rules(rules).shadow(true));
    let _first = server.send(alice());
    assert_eq!(server.status(bob()), 200);
    assert_eq!(server.status(Request::builder()), 200);
    assert_eq!(server.layer.stats("slots").unwrap().would_reject, 1);
    assert_eq!(server.layer.stats("client").unwrap().would_reject, 1);
}

#[test]
fn a_rule_that_cannot_work_is_an_error_that_names_it() {
    let named = |name| Rule::new(name, Key::overall(), per_minute(1));
    let bad_key = Rule::new("k", Key::header("x y"), per_minute(1));
    let cases = [
        (vec![], "at least one rule"),
        (vec![site(0)], "\"site\""),
        (vec![site(1), site(2)], "used twice"),
        (vec![named("a\r\nset-cookie: x")], "printable"),
        (vec![named("")], "printable"),
        (vec![bad_key], "not a header name"),
        (vec![site(1).path("/api/*")], "not a path prefix"),
        (vec![site(1).path("/users/:id")], "not a path prefix"),
        (vec![site(1).path("/login, /reset")], "not a path prefix"),
        (vec![site(1).cost(2)], "never fits"),
        (vec![site(9).cost(3).queue(2, MINUTE)], "never fits a queue"),
        (vec![site(1).queue(0, MINUTE)], "above zero"),
        (vec![site(1).newest_first()], "needs a queue"),
        (vec![slots(1).settle_later()], "no cost to settle"),
        (vec![per_client(1).max_keys(0)], "max_keys"),
        (vec![site(1).tier("t", Limit::concurrency(0))], "\"site\""),
        (vec![site(1).exempt_tier("t").exempt_tier("t")], "twice"),
    ];
    for (rules, expected) in cases {
        let error = ServerLimitLayer::builder()
            .rules(rules)
            .build()
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
