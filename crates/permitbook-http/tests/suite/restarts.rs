//! A layer's local counts in a state file.

use std::path::Path;
use std::time::Duration;

use permitbook::{ManualClock, PersistOptions};
use permitbook_http::{Rule, ServerLimitBuilder, ServerLimitLayer};

use crate::support::*;

fn create_builder(path: &Path, rules: impl IntoIterator<Item = Rule>) -> ServerLimitBuilder {
    let options = PersistOptions::new(path).lock_timeout(Duration::ZERO);
    ServerLimitLayer::builder().rules(rules).persist(options)
}

fn start_server(path: &Path, hour: u64, rules: impl IntoIterator<Item = Rule>) -> Server {
    let clock = ManualClock::at_unix_time(Duration::from_hours(hour));
    let layer = create_builder(path, rules)
        .clock(clock.clone())
        .build()
        .unwrap();
    Server { layer, clock }
}

fn create_daily_rule() -> Rule {
    parse_rule("key = 'address'; limit = '10/day'; tiers = { pro = '20/day' }")
}

#[test]
fn usage_overrides_and_pools_outlast_a_restart_until_they_expire() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.state");
    let pools = || Rule::unlimited("pools").tier("batch", parse_limit("3/day"));
    let server = start_server(&path, 0, [create_daily_rule(), slots(5)]);
    server
        .layer
        .set_rules([create_daily_rule(), pools(), slots(5)])
        .unwrap();
    assert_eq!(server.passes(12, in_tier("pro")), 12);
    assert_eq!(
        server.passes(2, || from("192.0.2.9")
            .extension(permitbook_http::TierName::new("batch"))),
        2
    );
    let key = server.layer.key("api", "192.0.2.2").unwrap();
    expect_ready(key.set_limit(parse_limit("1/day"))).unwrap();
    server.layer.close();

    let server = start_server(&path, 23, [pools(), create_daily_rule(), slots(5)]);
    assert_eq!(server.passes(30, in_tier("pro")), 8);
    assert_eq!(
        server.passes(5, || from("192.0.2.8")
            .extension(permitbook_http::TierName::new("batch"))),
        1
    );
    assert_eq!(server.passes(5, bob), 1);
    server.clock.advance(Duration::from_hours(1));
    assert_eq!(server.passes(30, in_tier("pro")), 12);
}

#[test]
fn a_rule_that_is_missing_for_one_run_keeps_its_usage() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.state");
    let server = start_server(&path, 0, [create_daily_rule()]);
    assert_eq!(server.passes(7, alice), 7);
    server.layer.close();
    start_server(&path, 1, [site(1)]).layer.close();
    let server = start_server(&path, 2, [site(1)]);
    server.layer.set_rules([create_daily_rule()]).unwrap();
    assert_eq!(server.passes(9, alice), 3);
}

#[test]
fn dropping_the_layer_saves() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.state");
    assert_eq!(
        start_server(&path, 0, [create_daily_rule()]).passes(7, alice),
        7
    );
    // The thread that samples the gauges can hold the last reference for a moment.
    let builder = create_builder(&path, [create_daily_rule()]).persist(&path);
    assert_eq!(Server::of(builder).passes(9, alice), 3);
}

#[test]
fn a_locked_or_corrupt_file_fails_the_build_and_is_unchanged() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.state");
    let server = start_server(&path, 0, [site(1)]);
    let error = create_builder(&path, [site(1)]).build().unwrap_err();
    assert!(error.to_string().contains("lock"), "{error}");
    server.layer.close();

    let mut bytes = std::fs::read(&path).unwrap();
    bytes.pop();
    std::fs::write(&path, &bytes).unwrap();
    let error = create_builder(&path, [site(1)]).build().unwrap_err();
    assert!(error.to_string().contains("corrupt"), "{error}");
    assert_eq!(std::fs::read(&path).unwrap(), bytes);
}
