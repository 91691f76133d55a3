//! A server asks its client to wait.

use std::time::Duration;

use http::StatusCode;
use permitbook_http::{ClientLimitLayer, parse_seconds, requested_pause};

use crate::client::{API, Client, OTHER, per_host};
use crate::support::*;

fn pause(status: u16, headers: &[(&str, &str)]) -> Option<Duration> {
    requested_pause(StatusCode::from_u16(status).unwrap(), &header_map(headers))
}

#[track_caller]
fn assert_paused_for(client: &Client, pause: Duration) {
    let mut next = client.waiting(API);
    client.clock.advance(pause - millis(1));
    assert!(!next.is_sent());
    client.clock.advance(millis(1));
    assert!(next.is_sent());
}

#[test]
fn retry_after_is_seconds_or_a_date_on_a_429_or_503() {
    assert_eq!(pause(429, &[("retry-after", "30")]), Some(secs(30)));
    assert_eq!(pause(503, &[("retry-after", " 1.5 ")]), Some(millis(1500)));
    assert_eq!(pause(200, &[("retry-after", "30")]), None);
    let now = ("date", "Sun, 06 Nov 1994 08:49:00 GMT");
    for (date, seconds) in [
        ("Sun, 06 Nov 1994 08:49:37 GMT", 37),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 37),
        ("Sun Nov  6 08:49:37 1994", 37),
        ("Sat, 05 Nov 1994 08:49:37 GMT", 0),
    ] {
        let asked = pause(429, &[now, ("retry-after", date)]);
        assert_eq!(asked, Some(secs(seconds)), "{date}");
    }
}

#[test]
fn a_malformed_value_is_ignored() {
    for value in [
        "", "-1", "inf", "NaN", "1e9", "+5", "soon", "5s", "1.", "0x10",
    ] {
        assert_eq!(pause(429, &[("retry-after", value)]), None, "{value}");
    }
    for value in ["a;r=0", "a;r=0;t=-1", "a;r=0;t=\"5\"", "a;r=0;t=5,", "r=0"] {
        assert_eq!(pause(429, &[("ratelimit", value)]), None, "{value}");
    }
    assert_eq!(pause(200, &[("grpc-retry-pushback-ms", "-1")]), None);
}

#[test]
fn every_form_of_the_ietf_fields_pauses_when_nothing_is_left() {
    let date = ("date", "Sun, 09 Sep 2001 01:46:40 GMT");
    let left = ("ratelimit-remaining", "0");
    let forms: [&[_]; 7] = [
        &[("ratelimit", r#""a";r=0;t=30;pk=:YQ==:"#)],
        &[("ratelimit", r#""a";a=0;w=30"#)],
        &[
            ("ratelimit", "a;r=0;t=5, b;r=9;t=99"),
            ("ratelimit", "c;r=0;t=30"),
        ],
        &[("ratelimit", "limit=9, remaining=0, reset=30")],
        &[left, ("ratelimit-reset", "30")],
        &[left, ("ratelimit-reset", "1000000030"), date],
        &[("grpc-retry-pushback-ms", "30000")],
    ];
    for headers in forms {
        assert_eq!(pause(200, headers), Some(secs(30)), "{headers:?}");
    }
    assert_eq!(pause(200, &[("ratelimit", "a;r=1;t=30")]), None);
    let spent = ("ratelimit", "a;r=0;t=30");
    assert_eq!(pause(200, &[spent, ("age", "4")]), None);
    assert_eq!(pause(429, &[spent, ("retry-after", "7")]), Some(secs(7)));
}

#[test]
fn a_pause_stops_one_host_and_its_waiters() {
    let client = Client::with([per_host(permitbook::Limit::concurrency(1)), site(99)]);
    let (first, mut second) = (client.sent(API), client.waiting(API));
    first.answer(429, &[("retry-after", "30")]);
    assert!(!second.is_sent());
    drop(second);
    client.sent(OTHER);
    assert_paused_for(&client, secs(30));
}

#[test]
fn an_overall_rule_pauses_if_no_rule_has_a_key() {
    let client = Client::with([site(99)]);
    client.sent(OTHER).answer(503, &[("retry-after", "5")]);
    assert_paused_for(&client, secs(5));
}

#[test]
fn a_rule_can_ignore_pauses() {
    let client = Client::with([site(99).ignore_pauses()]);
    client.sent(API).answer(429, &[("retry-after", "5")]);
    client.sent(API);
}

#[test]
fn a_pause_is_capped() {
    let builder = || ClientLimitLayer::builder().rule(per_host(per_minute(9)));
    for (builder, cap) in [
        (builder(), secs(600)),
        (builder().max_pause(secs(3)), secs(3)),
    ] {
        let client = Client::of(builder);
        let for_ever = "9".repeat(40);
        client.sent(API).answer(429, &[("retry-after", &for_ever)]);
        assert_paused_for(&client, cap);
    }
}

#[test]
fn a_hook_can_overrule_the_standard_fields() {
    let builder = ClientLimitLayer::builder().rule(per_host(per_minute(9)));
    let builder = builder.pause_by(|status, _| status.is_success().then_some(Duration::ZERO));
    let (client, spent) = (Client::of(builder), [("ratelimit", "a;r=0;t=2")]);
    client.sent(API).answer(200, &spent);
    client.sent(API).answer(429, &spent);
    assert_paused_for(&client, secs(2));
}

#[test]
fn a_hook_reads_a_vendors_headers_and_leaves_the_rest_to_the_standard() {
    let builder = ClientLimitLayer::builder().rule(per_host(per_minute(9)));
    let client = Client::of(builder.pause_by(|_, headers| {
        parse_seconds(headers.get("x-ratelimit-reset-after")?.to_str().ok()?)
    }));
    let vendor = [("x-ratelimit-reset-after", "0.25")];
    client.sent(API).answer(403, &vendor);
    assert_paused_for(&client, millis(250));
    client.sent(API).answer(429, &[("retry-after", "2")]);
    assert_paused_for(&client, secs(2));
}
