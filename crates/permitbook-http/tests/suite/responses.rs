//! What clients are told.

use http::Response;
use permitbook::Limit;
use permitbook_http::{Fields, Key, Rule, ServerLimitLayer};
use serde_json::json;

use crate::support::*;

#[test]
fn retry_after_is_rounded_up() {
    for (wait, expected) in [(200, "1"), (1_000, "1"), (1_500, "2")] {
        let server = Server::with([per_client(1)]);
        server.send(alice());
        server.clock.advance(MINUTE - millis(wait));
        assert_eq!(header(&server.send(alice()), "retry-after"), expected);
    }
}

#[test]
fn every_rule_is_in_the_fields_and_a_refusal_names_the_one_that_refused() {
    let server = Server::with([site(100), per_client(1), slots(5)]);
    let policies = r#""site";q=100;w=60, "client";q=1;w=60, "slots";q=5;qu="concurrent-requests""#;
    let served = server.send(alice());
    assert_eq!(header(&served, "ratelimit-policy"), policies);
    let left = r#""site";r=99;t=60;a=99;w=60, "client";r=0;t=60;a=0;w=60, "slots";r=4;a=4"#;
    assert_eq!(header(&served, "ratelimit"), left);
    assert_eq!(text(served), "hello");

    server.clock.advance(secs(15));
    let refused = server.send(alice());
    assert_eq!(header(&refused, "ratelimit-policy"), policies);
    let left = r#""site";r=99;t=45;a=99;w=45, "client";r=0;t=45;a=0;w=45, "slots";r=5;a=5"#;
    assert_eq!(header(&refused, "ratelimit"), left);
    assert_eq!(header(&refused, "retry-after"), "45");
    let expected = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Rule 'client' allows no more requests for now.",
        "violated-policies": ["client"],
    });
    assert_eq!(problem(refused), expected);
}

#[test]
fn a_client_that_waits_retry_after_is_served_by_every_rule() {
    let hourly = Rule::new("hour", Key::overall(), Limit::fixed_window(1, secs(3600)));
    let server = Server::with([per_client(1), hourly]);
    server.send(alice());
    assert_eq!(header(&server.send(alice()), "retry-after"), "3600");
    server.clock.advance(secs(3600));
    assert_eq!(server.status(alice()), 200);
}

#[test]
fn each_kind_of_limit_has_a_policy_in_whole_seconds() {
    let cases = [
        (Limit::at_most(100, MINUTE), "q=100;w=60"),
        (Limit::sliding_window(7, secs(30), 3), "q=7;w=30"),
        (Limit::fixed_window(5, millis(100)), "q=50;w=1"),
        (Limit::rate(10, secs(1), 50), "q=50;w=5"),
        (Limit::rate(600, MINUTE, 1), "q=600;w=60"),
        (Limit::token_bucket(10, 2, secs(3)), "q=10;w=15"),
        (parse_limit("20/calendar day"), "q=20;w=86400"),
        (parse_limit("20/calendar month"), "q=20"),
        (per_minute(3).manual(), "q=3"),
        (per_minute(u64::MAX), "q=999999999999999;w=60"),
    ];
    for (limit, expected) in cases {
        let reply = Server::with([Rule::new("a", Key::overall(), limit)]).send(alice());
        let policy = header(&reply, "ratelimit-policy");
        assert_eq!(policy, format!("\"a\";{expected}"));
        let left = header(&reply, "ratelimit");
        sfv::Parser::new(&left).parse::<sfv::List>().unwrap();
    }
}

#[test]
fn a_rules_name_stays_text_in_headers_and_json() {
    let name = r#"a";r=9;a=9, "b\ %"#;
    let server = Server::with([Rule::new(name, Key::overall(), per_minute(1))]);
    server.send(alice());
    let refused = server.send(alice());
    for field in ["ratelimit", "ratelimit-policy"] {
        let list: sfv::List = sfv::Parser::new(&header(&refused, field)).parse().unwrap();
        let [sfv::ListEntry::Item(item)] = &list[..] else {
            panic!("{list:?}");
        };
        assert_eq!(item.bare_item.as_string().unwrap().as_str(), name);
    }
    assert_eq!(problem(refused)["violated-policies"], json!([name]));
}

#[test]
fn the_form_of_the_fields_is_a_setting() {
    let fields_in = |form| {
        let builder = ServerLimitLayer::builder().rules([site(100), per_client(3)]);
        let reply = Server::of(builder.fields(form)).send(alice());
        let x =
            ["limit", "remaining", "reset"].map(|x| header(&reply, &format!("x-ratelimit-{x}")));
        (header(&reply, "ratelimit"), x.join(" ").trim().to_owned())
    };
    let ietf = r#""site";r=99;t=60;a=99;w=60, "client";r=2;t=60;a=2;w=60"#;
    let revision_10 = r#""site";r=99;t=60, "client";r=2;t=60"#;
    let renamed = r#""site";a=99;w=60, "client";a=2;w=60"#;
    for (form, left, x) in [
        (Fields::Ietf, ietf, ""),
        (Fields::Ietf10, revision_10, ""),
        (Fields::Ietf12, renamed, ""),
        (Fields::XRateLimit, "", "3 2 60"),
        (Fields::Both, ietf, "3 2 60"),
        (Fields::Off, "", ""),
    ] {
        assert_eq!(fields_in(form), (left.to_owned(), x.to_owned()));
    }
}

#[test]
fn the_users_own_response_still_gets_the_fields() {
    let builder = ServerLimitLayer::builder().rule(site(1));
    let server = Server::of(builder.respond_with(|rejection, request| {
        let body = format!("{} stopped {}", rejection.rule(), request.uri());
        Response::builder().status(420).body(body).unwrap()
    }));
    server.send(alice());
    let refused = server.send(alice().uri("/x"));
    assert_eq!(refused.status(), 420);
    assert_eq!(header(&refused, "retry-after"), "60");
    assert_eq!(header(&refused, "ratelimit"), r#""site";r=0;t=60;a=0;w=60"#);
    assert_eq!(text(refused), "site stopped /x");
    assert_eq!(text(server.send(alice().method("HEAD"))), "");
}

#[test]
fn a_refused_head_request_has_the_length_of_the_body_and_no_body() {
    let server = Server::with([site(1)]);
    server.send(alice());
    let refused = server.send(alice().method("HEAD"));
    assert_eq!(refused.status(), 429);
    let length = text(server.send(alice())).len();
    assert_eq!(header(&refused, "content-length"), length.to_string());
    assert_eq!(text(refused), "");
}

#[test]
fn every_exhausted_rule_is_a_violated_policy() {
    let hidden = Rule::new("secret", Key::overall(), per_minute(1)).hidden();
    let server = Server::with([per_client(1), slots(9), site(1), hidden]);
    server.send(alice());
    assert_eq!(
        problem(server.send(alice()))["violated-policies"],
        json!(["client", "site"])
    );
}

#[test]
fn rule_names_that_differ_only_in_case_are_an_error() {
    let rules = ["daily", "DAILY"].map(|name| Rule::new(name, Key::overall(), per_minute(1)));
    let error = ServerLimitLayer::builder()
        .rules(rules)
        .build()
        .unwrap_err();
    assert!(error.to_string().contains("used twice"), "{error}");
}

#[test]
fn a_hidden_rule_is_enforced_and_absent_from_the_fields() {
    let builder = ServerLimitLayer::builder().rules([per_client(1).hidden(), site(9)]);
    let server = Server::of(builder.fields(Fields::Both));
    for status in [200, 429] {
        let reply = server.send(alice());
        assert_eq!(reply.status(), status);
        assert!(!format!("{:?}", reply.headers()).contains("client"));
        assert_eq!(header(&reply, "x-ratelimit-remaining"), "8");
        assert_eq!(reply.headers().contains_key("retry-after"), status == 429);
    }
}

#[test]
fn a_rule_can_refuse_with_its_own_status() {
    for (rule, status, grpc_status) in [
        (site(1).status(503), 503, "14"),
        (site(1).status(420), 420, "8"),
        (Rule::deny("site"), 403, "7"),
        (Rule::deny("site").status(451), 451, "7"),
    ] {
        let server = Server::with([rule]);
        server.send(alice());
        let refused = server.send(alice());
        assert_eq!(refused.status(), status);
        assert_eq!(problem(refused)["status"], status);
        let grpc = server.send(alice().header("content-type", "application/grpc"));
        assert_eq!(header(&grpc, "grpc-status"), grpc_status);
    }
}

#[test]
fn both_revisions_read_the_same_values_for_any_number_of_rules() {
    const MAX_INTEGER: i64 = 999_999_999_999_999;
    for rule_count in [1, 3, 4, 20] {
        let create_rule =
            |index| Rule::new(format!("{index:020}"), Key::overall(), per_minute(u64::MAX));
        let reply = Server::with((0..rule_count).map(create_rule)).send(alice());
        let field = header(&reply, "ratelimit");
        let list: sfv::List = sfv::Parser::new(&field).parse().unwrap();
        assert_eq!(list.len(), rule_count);
        for entry in list {
            let sfv::ListEntry::Item(item) = entry else {
                panic!("{field}");
            };
            let read = |name: &str| i64::from(item.params.get(name).unwrap().as_integer().unwrap());
            let values = ["r", "t", "a", "w"].map(read);
            assert_eq!(values, [MAX_INTEGER, 60, MAX_INTEGER, 60]);
        }
    }
}
