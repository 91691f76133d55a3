//! What the layers report to an adaptive rule.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::Body;
use futures_util::FutureExt;
use http::{Request, Response};
use permitbook::{Limit, ManualClock};
use permitbook_http::{ClientLimitLayer, Key, Rule, ServerLimitLayer, Slot};
use permitbook_redis::{Redis, RedisStore, SharedLimiter};
use permitbook_test_servers::Server as RedisServer;
use tower::{BoxError, Layer, Service, ServiceExt};

use crate::support::*;

const MIN: u64 = 4;
const INITIAL: u64 = 20;
const MAX: u64 = 64;

fn create_rule() -> Rule {
    Rule::new("load", Key::overall(), Limit::adaptive_between(MIN, MAX))
}

/// `None` never responds.
type Respond = fn() -> Option<Result<Response<Body>, BoxError>>;

/// Responds when it is polled for the second time.
#[derive(Clone)]
struct Backend(Respond);

impl Service<Request<()>> for Backend {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = Pending<Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        let (respond, mut was_polled) = (self.0, false);
        Box::pin(std::future::poll_fn(move |_| {
            let is_due = std::mem::replace(&mut was_polled, true);
            is_due
                .then(respond)
                .flatten()
                .map_or(Poll::Pending, Poll::Ready)
        }))
    }
}

fn respond_with(status: u16) -> Option<Result<Response<Body>, BoxError>> {
    Some(Ok(Response::builder()
        .status(status)
        .body(Body::from("data"))
        .unwrap()))
}

fn respond_with_grpc(code: &str) -> Option<Result<Response<Body>, BoxError>> {
    Some(Ok(Response::builder()
        .header("grpc-status", code)
        .body(Body::empty())
        .unwrap()))
}

/// Sends rounds of `MAX` requests that take 100 ms. No response body is ever read or dropped.
fn run_rounds<S: Service<Request<()>> + Clone>(service: &S, clock: &ManualClock) {
    let mut results = Vec::new();
    for _ in 0..20 {
        let send = |_| {
            Box::pin(
                service
                    .clone()
                    .oneshot(alice().uri("http://a.example/").body(()).unwrap()),
            )
        };
        let mut calls: Vec<Pin<Box<_>>> = (0..MAX).map(send).collect();
        calls.retain_mut(|call| call.now_or_never().is_none());
        clock.advance(millis(100));
        for mut call in calls {
            // A request that was queued is sent by the first poll, and answered by the second.
            results.push((&mut call).now_or_never().or_else(|| call.now_or_never()));
        }
    }
}

/// Returns the number of requests that `service` sends on at once.
fn count_admitted<S: Service<Request<()>> + Clone>(service: &S) -> u64 {
    let send = |_| {
        Box::pin(
            service
                .clone()
                .oneshot(alice().uri("http://a.example/").body(()).unwrap()),
        )
    };
    let mut calls: Vec<Pin<Box<_>>> = (0..2 * MAX).map(send).collect();
    calls.retain_mut(|call| call.now_or_never().is_none());
    calls.len() as u64
}

#[test]
fn a_server_reports_each_kind_of_response() {
    let cases: [(Respond, u64); 8] = [
        (|| respond_with(200), MAX),
        (|| respond_with(404), INITIAL),
        (|| respond_with(429), INITIAL),
        (|| respond_with(500), INITIAL),
        (|| respond_with_grpc("3"), INITIAL),
        (|| respond_with(504), MIN),
        (|| Some(Err("the handler failed".into())), MIN),
        (|| None, MIN),
    ];
    for (index, (respond, expected)) in cases.into_iter().enumerate() {
        let server = Server::with([create_rule()]);
        let service = server.layer.layer(Backend(respond));
        run_rounds(&service, &server.clock);
        assert_eq!(count_admitted(&service), expected, "case {index}");
    }
}

#[test]
fn a_client_reports_each_kind_of_response_and_error() {
    let cases: [(Respond, u64); 8] = [
        (|| respond_with(200), MAX),
        (|| respond_with(500), INITIAL),
        (|| respond_with(429), MIN),
        (|| respond_with(503), MIN),
        (|| respond_with_grpc("8"), MIN),
        (
            || Some(Err(tower::timeout::error::Elapsed::new().into())),
            MIN,
        ),
        (
            || Some(Err(io::Error::from(io::ErrorKind::TimedOut).into())),
            MIN,
        ),
        (|| None, MIN),
    ];
    for (index, (respond, expected)) in cases.into_iter().enumerate() {
        let clock = ManualClock::new();
        let builder = ClientLimitLayer::builder().rule(create_rule().queue(1, MINUTE));
        let builder = builder.pause_by(|_, _| Some(secs(0)));
        let service = builder
            .clock(clock.clone())
            .build()
            .unwrap()
            .layer(Backend(respond));
        run_rounds(&service, &clock);
        // One more request waits in the queue.
        assert_eq!(count_admitted(&service), expected + 1, "case {index}");
    }
}

#[test]
fn a_client_tells_a_fast_timeout_from_another_fast_error() {
    let cases: [(Respond, u64); 2] = [
        (
            || Some(Err(io::Error::from(io::ErrorKind::TimedOut).into())),
            MIN,
        ),
        (
            || Some(Err(io::Error::from(io::ErrorKind::ConnectionRefused).into())),
            MAX,
        ),
    ];
    for (respond, expected) in cases {
        let clock = ManualClock::new();
        let builder = ClientLimitLayer::builder().rule(create_rule().queue(1, MINUTE));
        let layer = builder.clock(clock.clone()).build().unwrap();
        run_rounds(&layer.layer(Backend(|| respond_with(200))), &clock);
        let service = layer.layer(Backend(respond));
        for _ in 0..1000 {
            let mut call = Box::pin(service.clone().oneshot(alice().body(()).unwrap()));
            assert!((&mut call).now_or_never().is_none());
            clock.advance(millis(1));
            assert!(expect_ready(call).is_err());
        }
        assert_eq!(count_admitted(&service), expected + 1);
    }
}

#[test]
fn a_refusal_is_503_unless_the_rule_sets_a_status() {
    for (fields, expected) in [("", 503), ("; status = 429", 429)] {
        let server = Server::with([parse_rule(&format!(
            "key = 'overall'; limit = 'adaptive 1..1'{fields}"
        ))]);
        let service = server.layer.layer(Backend(|| None));
        let mut running = Box::pin(service.oneshot(alice().body(()).unwrap()));
        assert!((&mut running).now_or_never().is_none());
        assert_eq!(server.status(alice()), expected);
    }
}

#[test]
fn a_slot_holds_the_permit_after_the_response_and_a_body_does_not() {
    let rule = Rule::new("load", Key::overall(), Limit::adaptive_between(1, 1));
    let server = Server::with([rule, slots(2)]);
    let service = server
        .layer
        .layer(tower::service_fn(async |request: Request<()>| {
            let mut response = Response::new(Body::from("data"));
            response
                .extensions_mut()
                .insert(Slot::of(request.extensions()));
            Ok::<_, BoxError>(response)
        }));
    let send = || expect_ready(service.clone().oneshot(alice().body(()).unwrap())).unwrap();
    let mut first = send();
    assert_eq!(send().status(), 503);
    first.extensions_mut().clear();
    let mut second = send();
    assert_eq!(second.status(), 200);
    second.extensions_mut().clear();
    // The two bodies still hold the fixed limit's permits.
    assert_eq!(send().status(), 429);
}

#[test]
fn on_outage_is_rejected() {
    let error =
        try_parse_rule("key = 'overall'; limit = 'adaptive'; on_outage = 'allow'").unwrap_err();
    assert!(
        error.to_string().contains("decided in this process"),
        "{error}"
    );
}

#[tokio::test]
async fn it_stays_local_beside_a_redis_store_and_a_shared_limiter_rejects_it() {
    let redis_server = RedisServer::start();
    let redis = Redis::server(redis_server.url()).build().unwrap();
    let error = SharedLimiter::new(&redis, "load", Limit::adaptive()).unwrap_err();
    assert!(error.to_string().contains("cannot be shared"), "{error}");
    for _ in 0..2 {
        let server = Server::of(
            ServerLimitLayer::builder()
                .rule(create_rule())
                .store(RedisStore::new(&redis, "api")),
        );
        let service = server.layer.layer(Backend(|| respond_with(200)));
        assert_eq!(count_admitted(&service), INITIAL);
        run_rounds(&service, &server.clock);
        assert_eq!(count_admitted(&service), MAX);
    }
}
