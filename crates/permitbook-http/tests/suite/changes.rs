//! Changing the rules of a running layer.

use permitbook::Limit;

use crate::support::*;

#[test]
fn a_new_limit_keeps_what_was_used_and_shows_in_the_policy() {
    let server = Server::with([per_client(5)]);
    assert_eq!(server.passes(9, alice), 5);
    server.layer.set_limit("client", per_minute(7)).unwrap();
    assert_eq!(server.passes(9, alice), 2);
    let policy = header(&server.send(bob()), "ratelimit-policy");
    assert_eq!(policy, r#""client";q=7;w=60"#);
}

#[test]
fn rules_that_keep_their_names_keep_their_counts_in_any_order() {
    let server = Server::with([per_client(2), site(3)]);
    assert_eq!(server.passes(9, alice), 2);
    let reordered = [slots(9), site(3), per_client(2)];
    server.layer.set_rules(reordered).unwrap();
    assert_eq!(server.passes(9, alice), 0);
    assert_eq!(server.passes(9, bob), 1);
    assert_eq!(server.layer.stats("client").unwrap().rejected, 16);
    server.layer.set_rules([slots(9)]).unwrap();
    assert_eq!(server.passes(9, alice), 9);
    assert_eq!(server.layer.stats("client"), None);
}

#[test]
fn raising_a_limit_serves_those_who_wait() {
    let server = Server::with([slots(1).queue(1, MINUTE)]);
    let _running = server.send(alice());
    let mut waiting = server.queue(bob());
    let raised = Limit::concurrency(2);
    server.layer.set_limit("slots", raised).unwrap();
    assert_eq!(poll(&mut waiting).unwrap().status(), 200);
}

#[test]
fn a_queue_can_be_added_and_removed_without_a_fresh_allowance() {
    for rule in [per_client(1), site(1)] {
        let server = Server::with([rule.clone()]);
        server.send(alice());
        let queueing = rule.clone().queue(1, secs(90));
        server.layer.set_rules([queueing]).unwrap();
        let mut waiting = server.queue(alice());
        assert_eq!(server.status(alice()), 429);
        server.layer.set_rules([rule]).unwrap();
        server.clock.advance(MINUTE);
        assert_eq!(poll(&mut waiting).unwrap().status(), 200);
        assert_eq!(server.status(alice()), 429);
    }
}

#[test]
fn a_change_of_max_keys_is_an_error_and_not_ignored() {
    let server = Server::with([per_client(1)]);
    let change = server.layer.set_rules([per_client(1).max_keys(2)]);
    assert_eq!(change.unwrap_err().field(), "max_keys");
}

#[test]
fn a_shadow_rule_is_enforced_with_the_counts_that_it_has() {
    let server = Server::with([per_client(2).shadow()]);
    assert_eq!(server.passes(3, alice), 3);
    server.layer.set_rules([per_client(2)]).unwrap();
    assert_eq!(server.status(alice()), 429);
}

#[test]
fn a_bad_change_changes_nothing() {
    let server = Server::with([per_client(1)]);
    assert!(server.layer.set_rules([per_client(9), site(0)]).is_err());
    assert!(server.layer.set_rules([]).is_err());
    assert!(server.layer.set_limit("cleint", per_minute(9)).is_err());
    assert_eq!(server.passes(9, alice), 1);
}

#[test]
fn reloading_during_traffic_admits_exactly_the_limit() {
    let rules = || [site(500), per_client(400)];
    let server = &Server::with(rules());
    let passed: usize = std::thread::scope(|scope| {
        let clients = [alice, bob].map(|client| scope.spawn(move || server.passes(1_000, client)));
        for _ in 0..100 {
            server.layer.set_rules(rules()).unwrap();
        }
        clients.map(|client| client.join().unwrap()).iter().sum()
    });
    assert_eq!(passed, 500);
}

#[test]
fn a_change_reports_each_rule_and_field() {
    let server = Server::with([per_client(1), site(1)]);
    assert!(
        server
            .layer
            .set_rules([site(1), per_client(1)])
            .unwrap()
            .is_empty()
    );
    let changes = server
        .layer
        .set_rules([per_client(2).path("/a"), slots(1)])
        .unwrap();
    let expected = r#"added "slots"; removed "site"; changed limit, paths of "client""#;
    assert_eq!(changes.to_string(), expected);
}

#[test]
fn a_request_that_waits_for_a_removed_rule_goes_by_the_new_rules() {
    let server = Server::with([slots(1).queue(5, MINUTE), per_client(1)]);
    let _running = server.send(alice());
    let mut waiting = [bob(), from("192.0.2.3")].map(|request| server.queue(request));
    server.layer.set_rules([per_client(1), site(1)]).unwrap();
    let statuses = waiting.each_mut().map(|call| poll(call).unwrap().status());
    assert_eq!(statuses, [200, 429]);
}

#[test]
fn a_rule_that_is_removed_and_restored_has_its_usage_and_queue() {
    for key in ["address", "overall"] {
        let rule = parse_rule(&format!("key = '{key}'; limit = '100/day'"));
        let server = Server::with([rule.clone()]);
        assert_eq!(server.passes(80, alice), 80);
        server.layer.set_rules([slots(1)]).unwrap();
        server.clock.advance(secs(120));
        server.layer.set_rules([rule.clone()]).unwrap();
        assert_eq!(server.passes(100, alice), 20);

        server.layer.set_rules([slots(1)]).unwrap();
        server
            .layer
            .set_rules([rule.queue(1, secs(86_400))])
            .unwrap();
        let mut waiting = server.queue(alice());
        server.clock.advance(secs(86_400 - 120));
        assert_eq!(poll(&mut waiting).unwrap().status(), 200);
    }
}

#[test]
fn rolling_back_a_limit_restores_its_usage_until_that_would_have_expired() {
    for fields in [
        "key = 'address'; limit = 'LIMIT'",
        "key = 'overall'; limit = 'LIMIT'",
        "key = 'address'; limit = '1/min'; tiers = { pro = 'LIMIT' }",
    ] {
        let create_rules = |limit| [parse_rule(&fields.replace("LIMIT", limit))];
        let server = Server::with(create_rules("100/day"));
        assert_eq!(server.passes(80, in_tier("pro")), 80);
        server.layer.set_rules(create_rules("10/s")).unwrap();
        server.clock.advance(MINUTE);
        assert_eq!(server.passes(20, in_tier("pro")), 10);
        server.layer.set_rules(create_rules("20/s")).unwrap();
        server.clock.advance(MINUTE);
        server.layer.set_rules(create_rules("100/day")).unwrap();
        assert_eq!(server.passes(100, in_tier("pro")), 20, "{fields}");
        server.clock.advance(secs(86_400 - 121));
        assert_eq!(server.passes(100, in_tier("pro")), 0, "{fields}");
        server.clock.advance(secs(1));
        assert_eq!(server.passes(100, in_tier("pro")), 80, "{fields}");
    }
}

#[test]
fn a_rollback_frees_nothing_that_was_used_meanwhile() {
    let create_rules = |limit| {
        let tiers = "tiers = { pro = '500/day' }";
        [parse_rule(&format!(
            "key = 'address'; limit = '{limit}'; {tiers}"
        ))]
    };
    let server = Server::with(create_rules("100/day"));
    assert_eq!([server.passes(10, alice), server.passes(10, bob)], [10, 10]);
    server.layer.set_rules(create_rules("1000/h")).unwrap();
    assert_eq!(
        [server.passes(300, in_tier("pro")), server.passes(50, bob)],
        [300, 50]
    );
    server.layer.set_rules(create_rules("100/day")).unwrap();
    assert_eq!(
        [server.passes(300, in_tier("pro")), server.passes(50, bob)],
        [190, 40]
    );
}
