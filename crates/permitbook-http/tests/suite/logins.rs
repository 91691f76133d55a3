//! Rules that count or reset by the response's status.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::routing::get;
use http::{Request, Response, StatusCode};
use permitbook_http::{Rule, Settlement};
use tokio::sync::Semaphore;
use tower::{Layer, ServiceExt, service_fn};

use crate::client::{API, Client, per_host};
use crate::support::*;

const LOGIN_FIELDS: &str = "limit = '5/15min, lockout 15min, doubling to 24h'; \
                            count_statuses = [401]; reset_statuses = [200]";

fn create_login_rule(key: &str) -> Rule {
    parse_rule(&format!("key = '{key}'; {LOGIN_FIELDS}"))
}

/// Sends a request whose handler answers with `status`.
fn send_for_status(server: &Server, status: u16) -> Response<impl Sized + use<>> {
    let handler = service_fn(move |_| {
        std::future::ready(Response::builder().status(status).body(String::new()))
    });
    expect_ready(
        server
            .layer
            .layer(handler)
            .oneshot(alice().body(()).unwrap()),
    )
    .unwrap()
}

fn count_handled(server: &Server, tries: usize, status: u16) -> usize {
    (0..tries)
        .filter(|_| send_for_status(server, status).status() == status)
        .count()
}

#[test]
fn only_the_listed_statuses_count_and_a_success_resets() {
    let server = Server::with([create_login_rule("address")]);
    assert_eq!(count_handled(&server, 20, 200), 20);
    assert_eq!(count_handled(&server, 20, 500), 20);
    assert_eq!(count_handled(&server, 4, 401), 4);
    assert_eq!(count_handled(&server, 1, 200), 1);
    assert_eq!(count_handled(&server, 20, 401), 5);
    assert_eq!(count_handled(&server, 1, 200), 0);
}

#[test]
fn each_lock_out_doubles() {
    let server = Server::with([create_login_rule("address")]);
    for seconds in [900, 1_800, 3_600] {
        assert_eq!(count_handled(&server, 9, 401), 5);
        let retry_after = header(&send_for_status(&server, 401), "retry-after");
        assert_eq!(retry_after, seconds.to_string());
        server.clock.advance(secs(seconds));
    }
}

#[test]
fn a_request_without_a_response_is_charged() {
    let server = Server::with([create_login_rule("address"), site(99).settle_later()]);
    let stalls = service_fn(|_| std::future::pending::<Result<Response<String>, Infallible>>());
    for _ in 0..5 {
        let mut call: Pending<_> = Box::pin(
            server
                .layer
                .layer(stalls)
                .oneshot(alice().body(()).unwrap()),
        );
        assert!(poll(&mut call).is_none());
    }
    assert_eq!(server.status(alice()), 429);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn fifty_concurrent_wrong_passwords_check_exactly_five() {
    let (check_count, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(0)));
    let (counter, handler_gate) = (check_count.clone(), gate.clone());
    let check_password = async move || {
        counter.fetch_add(1, SeqCst);
        drop(handler_gate.acquire().await);
        StatusCode::UNAUTHORIZED
    };
    let layer = Server::with([create_login_rule("overall")]).layer;
    let app = Router::new()
        .route("/", get(check_password))
        .layer(layer.clone());
    let (listener, address) = listen().await;
    tokio::spawn(async { axum::serve(listener, app).await });

    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let attempts = (0..50).map(|_| tokio::spawn(client.get(format!("http://{address}/")).send()));
    let attempts: Vec<_> = attempts.collect();
    until(async || layer.stats("api").unwrap().rejected + check_count.load(SeqCst) as u64 == 50)
        .await;
    gate.close();
    let mut unauthorized_count = 0;
    for attempt in attempts {
        unauthorized_count += usize::from(attempt.await.unwrap().unwrap().status() == 401);
    }
    assert_eq!((check_count.load(SeqCst), unauthorized_count), (5, 5));
}

#[test]
fn a_handler_counts_a_key_from_the_body_under_only_its_rules() {
    let server = Server::with([create_login_rule("attribute:user and address"), site(1)]);
    assert_eq!(server.passes(2, alice), 1);
    let attempt = |peer: fn() -> http::request::Builder, user: &str, status| {
        let request = peer().body(()).unwrap();
        match expect_ready(server.layer.decide_attribute(&request, "user", user)) {
            Ok(granted) => drop(granted.permit.finish(status)),
            Err(refused) => return refused.response.status().as_u16(),
        }
        status
    };
    let statuses = [401, 401, 200, 401, 401, 401, 401, 401, 200].map(|s| attempt(alice, "ada", s));
    assert_eq!(statuses, [401, 401, 200, 401, 401, 401, 401, 401, 429]);
    assert_eq!(
        [attempt(alice, "eve", 200), attempt(bob, "ada", 200)],
        [200, 200]
    );
}

#[test]
fn an_attribute_that_no_rule_has_is_logged() {
    let server = Server::with([create_login_rule("attribute:user")]);
    let request = Request::new(());
    let decide = || {
        drop(expect_ready(
            server.layer.decide_attribute(&request, "usr", "secret"),
        ))
    };
    let logs = logs_of(decide);
    assert!(
        logs.contains("WARN") && logs.contains("usr") && !logs.contains("secret"),
        "{logs}"
    );
}

#[test]
fn excepted_statuses_are_not_charged() {
    let rule = parse_rule("key = 'address'; limit = '2/min'; except_statuses = [304, '5xx']");
    let server = Server::with([rule]);
    assert_eq!(
        count_handled(&server, 9, 304) + count_handled(&server, 9, 502),
        18
    );
    assert_eq!(count_handled(&server, 9, 404), 2);
}

#[test]
fn a_clients_estimate_is_cancelled_by_an_excepted_status() {
    let rule = per_host(per_minute(100)).cost(60).settle_later();
    let client = Client::with([rule.except_statuses([304])]);
    let not_modified = client.sent(API).answer(304, &[]);
    Settlement::of(not_modified.extensions())
        .settle("host", 99)
        .unwrap();
    let _open_estimate = client.sent(API).answer(200, &[]);
    client.waiting(API);
}

#[test]
fn a_status_setting_that_cannot_work_is_an_error() {
    for (fields, expected) in [
        ("limit = '1/s'; count_statuses = []", "the list is empty"),
        (
            "limit = '1/s'; count_statuses = 4010",
            "4010 is not a status",
        ),
        (
            "limit = '1/s'; reset_statuses = 'ok'",
            "\"ok\" is not a status",
        ),
        (
            "limit = '1/s'; count_statuses = 401; except_statuses = 200",
            "cannot be combined",
        ),
        (
            "limit = '1/s'; count_statuses = 401; reset_statuses = '4xx'",
            "401 is also in",
        ),
        (
            "limit = '1 at a time'; count_statuses = 401",
            "a concurrency limit",
        ),
        (
            "limit = '1/s'; status = 200",
            "200 is not a status from 400",
        ),
        (
            "limit = '1/s'; on_outage = 'open'",
            "\"open\" is not \"refuse\"",
        ),
        (
            "limit = '1/s'; on_outage = { local_share = 50 }",
            "at most 1",
        ),
        (
            "limit = '1/s'; on_outage = { share = 0.5 }",
            "local_share = 0.5",
        ),
    ] {
        let error = try_parse_rule(&format!("key = 'address'; {fields}")).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}
