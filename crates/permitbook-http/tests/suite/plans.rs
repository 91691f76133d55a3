//! Tiers, negotiated limits and calendar quotas.

use permitbook::{Limit, ManualClock};
use permitbook_http::{CustomLimits, Key, Rule, ServerLimitLayer, TierName};

use crate::support::*;

fn create_plan_rule() -> Rule {
    parse_rule("key = 'address'; limit = '10/day'; tiers = { pro = '20/day' }")
}

#[test]
fn a_change_of_tier_keeps_the_usage() {
    let server = Server::with([create_plan_rule()]);
    assert_eq!(server.passes(30, alice), 10);
    assert_eq!(server.passes(30, in_tier("pro")), 10);
    assert_eq!(server.passes(30, alice), 0);
    assert_eq!(server.passes(30, in_tier("pro")), 0);
}

#[test]
fn a_reload_that_adds_a_clients_tier_keeps_its_usage() {
    let server = Server::with([parse_rule("key = 'address'; limit = '10/day'")]);
    assert_eq!(server.passes(30, in_tier("pro")), 10);
    let with_tier = parse_rule("key = 'address'; limit = '10/day'; tiers = { pro = '10/day' }");
    server.layer.set_rules([with_tier]).unwrap();
    assert_eq!(server.passes(30, in_tier("pro")), 0);
}

#[test]
fn the_tiers_of_an_overall_rule_are_separate_pools() {
    let server = Server::with([site(2).tier("pro", per_minute(3))]);
    assert_eq!(server.passes(9, alice), 2);
    assert_eq!(server.passes(9, in_tier("pro")), 3);
    assert_eq!(server.status(bob().extension(TierName::new("pro"))), 429);
}

#[test]
fn tier_names_are_matched_without_case_or_surrounding_space() {
    let tiers = "tiers = { Pro = '3/min', 'Élite' = '5/min' }; exempt_tiers = ['staff ']";
    let server = Server::with([parse_rule(&format!(
        "key = 'address'; limit = '1/min'; {tiers}"
    ))]);
    assert_eq!(server.passes(9, in_tier(" pro")), 3);
    assert_eq!(server.passes(9, in_tier("élite")), 2);
    assert_eq!(server.passes(9, in_tier("STAFF")), 9);

    for (tiers, expected) in [
        ("{ pro = '3/min', PRO = '4/min' }", "listed twice"),
        ("{ 'pro\u{200b}' = '3/min' }", "not a tier name"),
        ("{ pro = '3 at a time' }", "share each key's count"),
    ] {
        let fields = format!("key = 'address'; limit = '1/min'; tiers = {tiers}");
        let error = try_parse_rule(&fields).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}

#[test]
fn a_rule_or_a_tier_can_be_denied_or_unlimited() {
    let tiers = "tiers = { pro = '2/min', staff = 'Unlimited' }";
    let server = Server::with([parse_rule(&format!(
        "key = 'address'; limit = 'deny'; {tiers}"
    ))]);
    let denied = server.send(alice());
    assert_eq!(header(&denied, "retry-after"), "");
    assert_eq!(problem(denied)["status"], 403);
    assert_eq!(server.passes(9, in_tier("pro")), 2);
    assert_eq!(server.passes(9, in_tier("staff")), 9);

    let server = Server::with([Rule::unlimited("open").deny_tier("suspended").status(503)]);
    assert!(server.send(alice()).headers().is_empty());
    assert_eq!(server.status(in_tier("suspended")()), 403);
}

#[test]
fn a_limit_from_the_request_replaces_the_tiers_and_keeps_the_usage() {
    let server = Server::with([create_plan_rule().deny_tier("suspended"), site(1_000)]);
    let negotiated = || CustomLimits::new().with("api", parse_limit("25/day"));
    assert_eq!(server.passes(30, alice), 10);
    assert_eq!(
        server.passes(30, || in_tier("pro")().extension(negotiated())),
        15
    );
    let policy = header(
        &server.send(alice().extension(negotiated())),
        "ratelimit-policy",
    );
    assert_eq!(policy, r#""api";q=25;w=86400, "site";q=1000;w=60"#);
    assert_eq!(
        server.status(in_tier("suspended")().extension(negotiated())),
        403
    );
}

#[test]
fn a_limit_that_a_rule_cannot_apply_is_a_500_and_consumes_nothing() {
    let server = Server::with([create_plan_rule(), site(1)]);
    for (rule, limit) in [
        ("api", Limit::concurrency(5)),
        ("api", Limit::rate(0, MINUTE, 0)),
        ("site", per_minute(5)),
    ] {
        let request = alice().extension(CustomLimits::new().with(rule, limit));
        assert_eq!(server.status(request), 500);
    }
    assert_eq!(server.status(alice()), 200);
}

#[test]
fn a_monthly_quota_resets_in_each_keys_own_zone() {
    let clock = ManualClock::at_date("2027-01-31T14:00:00Z").unwrap();
    let rule = Rule::new("month", Key::address(), parse_limit("2/calendar month"));
    let builder = ServerLimitLayer::builder().rule(rule).clock(clock.clone());
    let layer = builder.build().unwrap();
    let server = Server { layer, clock };
    let tokyo = parse_limit("2/calendar month in Asia/Tokyo");
    let in_tokyo = || bob().extension(CustomLimits::new().with("month", tokyo.clone()));
    assert_eq!(
        [server.passes(5, alice), server.passes(5, in_tokyo)],
        [2, 2]
    );
    assert_eq!(header(&server.send(alice()), "retry-after"), "36000");
    assert_eq!(header(&server.send(in_tokyo()), "retry-after"), "3600");
    server.clock.advance(secs(3_600));
    assert_eq!(
        [server.passes(5, alice), server.passes(5, in_tokyo)],
        [0, 2]
    );
}

#[test]
fn raising_a_tiers_limit_serves_its_waiters() {
    let create_rules = |limit| {
        [per_client(1)
            .tier("pro", per_minute(limit))
            .queue(1, MINUTE)]
    };
    let server = Server::with(create_rules(2));
    assert_eq!(server.passes(2, in_tier("pro")), 2);
    let mut waiting = server.queue(in_tier("pro")());
    server.layer.set_rules(create_rules(3)).unwrap();
    assert_eq!(poll(&mut waiting).unwrap().status(), 200);
}
