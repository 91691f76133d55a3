//! Priorities, fair queueing and headroom in rules.

use fastrand::Rng;
use http::request;
use permitbook_http::{ClientLimitLayer, Key, Rule, ServerLimitLayer, TierName};

use crate::support::*;

fn create_request(tenant: &str, tier: &'static str) -> request::Builder {
    (alice().header("x-tenant", tenant)).extension(TierName::new(tier))
}

/// Runs for 2 s on 10 slots that each serve 100 requests a second. A noisy tenant sends 3,000 a
/// second, and a paying one `paying_rate`. Returns the served and refused counts of each.
fn run_beside_noisy_tenant(rule: Rule, paying_rate: u32) -> [[u32; 2]; 2] {
    let (server, mut rng) = (Server::with([rule]), Rng::with_seed(1));
    let mut counts = [[0; 2]; 2];
    let (mut waiters, mut running) = (Vec::new(), Vec::new());
    for now in 0..2000 {
        server.clock.advance(millis(1));
        running.retain(|(end, _)| *end > now);
        let mut arrivals = vec![(0, "noisy", "free"); 3];
        if rng.u32(..1000) < paying_rate {
            arrivals.insert(rng.usize(..=3), (1, "paying", "pro"));
        }
        for (index, tenant, tier) in arrivals {
            waiters.push((index, server.start(create_request(tenant, tier))));
        }
        waiters.retain_mut(|(index, pending)| {
            let Some(reply) = poll(pending) else {
                return true;
            };
            counts[*index][usize::from(reply.status() != 200)] += 1;
            running.push((now + 10, reply));
            false
        });
    }
    counts
}

#[test]
fn a_paying_tenant_is_served_beside_a_noisy_one_and_no_slot_is_idle() {
    let create_rule = || slots(10).queue(32, millis(200)).newest_first();
    let [noisy, paying] = run_beside_noisy_tenant(create_rule(), 200);
    println!("no priority: paying {paying:?}, noisy {noisy:?}");
    assert!(paying[1] > paying[0]);

    let fair = create_rule().fair_by(Key::header("x-tenant"));
    for (name, rule) in [
        ("priority", create_rule().priority(["pro"])),
        ("fair_by", fair),
    ] {
        let [noisy, paying] = run_beside_noisy_tenant(rule.clone(), 200);
        let [alone, _] = run_beside_noisy_tenant(rule, 0);
        println!("{name}: paying {paying:?}, noisy {noisy:?}, noisy alone {alone:?}");
        assert_eq!(paying[1], 0);
        assert!(noisy[0] + paying[0] >= 1980 && alone[0] >= 1980);
    }
}

/// Queues `requests` as (tenant, tier) behind a request in flight, and returns the order of service.
fn serve_in_order(queue_fields: &str, requests: &[(&str, &'static str)]) -> Vec<usize> {
    let queue = format!("queue = {{ size = 20, timeout = '1s', {queue_fields} }}");
    let server = Server::with([parse_rule(&format!(
        "key = 'overall'; limit = '1 at a time'; {queue}"
    ))]);
    let first = server.send(alice());
    let start = |&(tenant, tier)| server.queue(create_request(tenant, tier));
    let mut waiters: Vec<_> = requests.iter().map(start).enumerate().collect();
    drop(first);
    let mut order = Vec::new();
    while let Some(next) = waiters
        .iter_mut()
        .position(|(_, waiter)| poll(waiter).is_some())
    {
        order.push(waiters.remove(next).0);
    }
    order
}

#[test]
fn listed_tiers_go_first_in_the_order_listed_and_share_the_rules_pool() {
    let requests = [("a", "free"), ("a", " Pro"), ("a", "enterprise"), ("a", "")];
    assert_eq!(
        serve_in_order("priority = ['enterprise', 'pro']", &requests),
        [2, 1, 0, 3]
    );
}

#[test]
fn tenants_take_turns_by_weight_and_requests_without_one_are_one_tenant() {
    let requests = [[("", "free"); 3], [("a", "free"); 3], [("b", "pro"); 3]].concat();
    let fields = "fair_by = 'header:x-tenant', weights = { pro = 2 }";
    assert_eq!(
        serve_in_order(fields, &requests),
        [6, 0, 3, 7, 8, 1, 4, 2, 5]
    );
}

#[test]
fn headroom_is_kept_for_listed_tiers_and_follows_a_change_of_rules() {
    for key in [Key::overall(), Key::address()] {
        let rule = Rule::new("api", key, per_minute(10))
            .queue(1, secs(1))
            .priority(["pro"]);
        let server = Server::with([rule.clone().headroom(0.4)]);
        assert_eq!(server.passes(10, alice), 6);
        assert_eq!(
            header(&server.send(in_tier("pro")()), "ratelimit")
                .split(';')
                .nth(1),
            Some("r=3")
        );
        server.layer.set_rules([rule.headroom(0.1)]).unwrap();
        assert_eq!(
            (server.passes(10, alice), server.passes(10, in_tier("pro"))),
            (2, 1)
        );
    }
}

#[test]
fn fairness_by_address_needs_an_address() {
    let rule = slots(1).queue(1, secs(1)).fair_by(Key::address());
    let server = Server::with([rule.clone()]);
    assert_eq!(
        (
            server.status(alice()),
            server.status(http::Request::builder())
        ),
        (200, 500)
    );
    let error = ClientLimitLayer::builder().rule(rule).build().unwrap_err();
    assert_eq!(error.field(), "fair_by");
}

#[test]
fn a_setting_that_cannot_take_effect_is_rejected() {
    for (fields, expected) in [
        ("priority = []", "lists 0 tiers"),
        ("priority = ['pro', 'Pro']", "listed twice"),
        ("priority = ['']", "not a tier name"),
        ("fair_by = 'tenant'", "`fair_by`"),
        ("fair_by = 'overall'", "one tenant"),
        ("weights = { pro = 2 }", "need `fair_by`"),
        ("fair_by = 'host', weights = { pro = 0 }", "weight 0"),
        ("headroom = 0.5", "list tiers in `priority`"),
        ("priority = 'pro', headroom = 20", "the share is 20"),
        ("priority = 'pro', headroom = 0.9", "leaves 1 permits"),
    ] {
        let queue = format!("queue = {{ size = 9, timeout = '1s', {fields} }}");
        let result = try_parse_rule(&format!(
            "key = 'overall'; limit = '10/s'; cost = 2; {queue}"
        ));
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    for (rule, field) in [
        (site(1).priority(["pro"]), "priority"),
        (site(1).fair_by(Key::host()), "fair_by"),
    ] {
        let error = ServerLimitLayer::builder().rule(rule).build().unwrap_err();
        assert_eq!(error.field(), field);
    }
}
