//! Telling clients apart by something other than their address.

use http::Request;
use permitbook_http::{Key, Rule};

use crate::support::*;

#[derive(Clone)]
struct User(i64);

fn keyed_by(key: Key) -> Server {
    Server::with([Rule::new("keyed", key, per_minute(1))])
}

#[test]
fn a_header_tells_clients_apart_to_its_last_byte() {
    let server = keyed_by(Key::header("X-Api-Key"));
    let long = "k".repeat(60_000);
    assert_eq!(server.status(alice().header("x-api-key", &long)), 200);
    assert_eq!(server.status(bob().header("x-api-key", &long)), 429);
    assert_eq!(server.status(bob().header("x-api-key", long + "2")), 200);
}

#[test]
fn respelling_a_credential_gains_nothing() {
    let server = keyed_by(Key::header("authorization"));
    let spellings = ["Bearer abc", "bEARER abc", "Bearer   abc ", "Bearer abd"];
    let statuses = spellings.map(|value| server.status(alice().header("authorization", value)));
    assert_eq!(statuses, [200, 429, 429, 200]);
}

#[test]
fn a_request_without_one_clear_key_is_rejected_and_spends_nothing() {
    let keyed = Rule::new("keyed", Key::header("x-api-key"), per_minute(9));
    let server = Server::with([site(1), keyed]);
    let two = alice().header("x-api-key", "a").header("x-api-key", "b");
    for request in [alice(), alice().header("x-api-key", " "), two] {
        let problem = problem(server.send(request));
        assert_eq!(problem["status"], 400);
        let detail = "Rule 'keyed' needs one x-api-key header.";
        assert_eq!(problem["detail"], detail);
    }
    assert_eq!(server.status(alice().header("x-api-key", "a")), 200);
}

#[test]
fn a_fallback_key_serves_requests_that_lack_the_first() {
    let user = Key::extension(|user: &User| user.0);
    let server = keyed_by(user.or(Key::header("x-guest")).or(Key::address()));
    assert_eq!(server.passes(2, alice), 1);
    // A guest cannot spend the allowance of user 7.
    assert_eq!(server.passes(2, || alice().header("x-guest", "7")), 1);
    assert_eq!(server.passes(2, || alice().extension(User(7))), 1);
    assert_eq!(server.status(bob().extension(User(7))), 429);
}

#[test]
fn a_closure_can_find_the_key() {
    let server = keyed_by(Key::from_fn(|request| {
        request.uri().query().map(String::from)
    }));
    let statuses = ["/?a", "/x?a", "/?b", "/"].map(|uri| server.status(alice().uri(uri)));
    assert_eq!(statuses, [200, 429, 200, 400]);
}

#[test]
fn a_host_is_one_key_however_it_is_written() {
    let server = keyed_by(Key::host());
    let to = |uri| server.status(Request::get(uri));
    assert_eq!(to("https://api.example/a"), 200);
    assert_eq!(to("https://API.example.:443/b"), 429);
    assert_eq!(server.status(alice().header("host", "api.example")), 429);
    assert_eq!(to("https://api.example:8443/"), 200);
}

#[test]
fn a_full_table_of_keys_is_a_503_and_frees_nobody() {
    let server = Server::with([per_client(1).max_keys(2)]);
    assert_eq!([server.status(alice()), server.status(bob())], [200, 200]);
    let problem = problem(server.send(from("192.0.2.3")));
    assert_eq!(problem["status"], 503);
    let kind = problem["type"].as_str().unwrap();
    assert!(kind.ends_with("#temporary-reduced-capacity"));
    assert_eq!(server.status(alice()), 429);
    server.clock.advance(MINUTE);
    assert_eq!(server.status(from("192.0.2.3")), 200);
}

#[test]
fn an_api_key_reaches_no_log_or_response() {
    let server = keyed_by(Key::header("x-api-key"));
    let mut shown = String::new();
    let logs = logs_of(|| {
        for _ in 0..2 {
            let reply = server.send(alice().uri("/?hush").header("x-api-key", "hush"));
            shown += &format!("{:?} {:?}", reply.headers(), server.layer);
            shown += &text(reply);
        }
    });
    assert!(logs.contains("rejected") && shown.contains("quota-exceeded"));
    assert!(!logs.contains("hush") && !shown.contains("hush"));
}
