//! The time that a layer adds to a request: the same work is timed with it and without it.

use std::convert::Infallible;
use std::fmt::Debug;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Barrier, LazyLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Uri};
use governor::{Quota, RateLimiter};
use permitbook::Limit;
use permitbook_bench::{Bench, Candidate, Row, pin_current_thread, trials};
use permitbook_http::{ClientLimitLayer, Key, Rule, ServerLimitLayer};
use tower::{Layer, Service, ServiceBuilder, service_fn};
use tower_governor::key_extractor::{GlobalKeyExtractor, PeerIpKeyExtractor};

use crate::layers::{self, CLIENTS, PLENTY, at_most, rate};

const BATCH: u64 = 2_000;
const BATCHES: u64 = 10;

/// What a browser sends with a `fetch`.
static BROWSER_HEADERS: LazyLock<HeaderMap> = LazyLock::new(|| {
    let headers = [
        ("host", "api.example"),
        ("connection", "keep-alive"),
        ("user-agent", "Mozilla/5.0 (X11; Linux x86_64)"),
        ("accept", "*/*"),
        ("accept-encoding", "gzip, deflate, br, zstd"),
        ("accept-language", "en-US,en;q=0.9"),
        ("origin", "https://app.example"),
        ("referer", "https://app.example/"),
        ("cookie", "session=0123456789abcdef"),
        ("sec-ch-ua", "Chromium"),
        ("sec-ch-ua-mobile", "?0"),
        ("sec-ch-ua-platform", "Linux"),
        ("sec-fetch-dest", "empty"),
        ("sec-fetch-mode", "cors"),
        ("sec-fetch-site", "same-site"),
    ];
    let convert = |(name, value)| {
        (
            HeaderName::from_static(name),
            HeaderValue::from_static(value),
        )
    };
    headers.into_iter().map(convert).collect()
});

/// A request as a browser sends it and axum passes it on. A client's has the host in its URI too.
fn request(index: u64, clients: u32) -> Request<Body> {
    let mut request = Request::new(Body::empty());
    *request.uri_mut() = Uri::from_static("http://api.example/v3/users/7/export");
    *request.headers_mut() = BROWSER_HEADERS.clone();
    let peer = SocketAddr::from((layers::address(index, clients), 40_000));
    request.extensions_mut().insert(ConnectInfo(peer));
    black_box(request)
}

#[inline(never)]
fn hello(_: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    ready(Ok(axum::response::IntoResponse::into_response("hello")))
}

/// The least that sending the IETF fields can cost.
fn hello_with_fields(request: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    const FIELDS: [(HeaderName, HeaderValue); 2] = [
        (
            HeaderName::from_static("ratelimit-policy"),
            HeaderValue::from_static("a;q=1"),
        ),
        (
            HeaderName::from_static("ratelimit"),
            HeaderValue::from_static("a;r=1"),
        ),
    ];
    let Ok(mut response) = hello(request).into_inner();
    for (name, value) in FIELDS {
        response.headers_mut().append(name, value);
    }
    ready(Ok(response))
}

fn status<S, B>(service: &mut S, request: Request<Body>) -> StatusCode
where
    S: Service<Request<Body>, Response = Response<B>, Error: Debug>,
{
    let mut cx = Context::from_waker(Waker::noop());
    assert!(service.poll_ready(&mut cx).is_ready());
    let Poll::Ready(response) = pin!(service.call(request)).poll(&mut cx) else {
        panic!("a request waited");
    };
    black_box(&response).as_ref().unwrap().status()
}

/// A refused request never reaches the handler, so only making the request is taken off its time.
fn added<'a, S, B>(mut service: S, clients: u32, threads: usize, granted: bool) -> Candidate<'a>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Debug> + Clone + Send + 'a,
{
    for index in 0..clients.into() {
        assert!(status(&mut service, request(index, clients)).is_success());
    }
    let expected = if granted { 200 } else { 429 };

    let mut first = 0;
    trials(move || {
        let in_step = Barrier::new(threads);
        let time = |from: u64, call: &mut dyn FnMut(Request<Body>)| {
            in_step.wait();
            let start = Instant::now();
            (from..from + BATCH).for_each(|index| call(request(index, clients)));
            start.elapsed().as_nanos() as f64 / BATCH as f64
        };
        let batches = |thread: usize, mut service: S| {
            pin_current_thread(thread);
            let first = first + thread as u64 * u64::from(clients / 2);
            let differences = (0..BATCHES).map(|batch| {
                let from = first + batch * BATCH;
                let with = time(from, &mut |r| assert_eq!(status(&mut service, r), expected));
                let without = time(from, &mut |request| match granted {
                    true => assert_eq!(status(&mut service_fn(hello), request), expected),
                    false => drop(request),
                });
                with - without
            });
            differences.sum::<f64>() / BATCHES as f64
        };
        let total: f64 = std::thread::scope(|scope| {
            let spawn = |thread| {
                let (batches, service) = (&batches, service.clone());
                scope.spawn(move || batches(thread, service))
            };
            let handles: Vec<_> = (0..threads).map(spawn).collect();
            handles.into_iter().map(|h| h.join().unwrap()).sum()
        });
        first += BATCHES * BATCH;
        total / (threads * threads) as f64
    })
}

type Kind = (&'static str, fn(u32) -> Limit);

fn server_row(bench: &mut Bench, kind: Kind, clients: u32, rules: usize, threads: usize) {
    for (outcome, granted, size) in [("allowed", true, PLENTY), ("refused", false, 1)] {
        let work = format!(
            "{outcome}, {}, `{}`",
            layers::describe(clients, rules),
            kind.0
        );
        bench.row(&work, threads, || {
            let ours = layers::ours(kind.1(size), rules).build().unwrap();
            let ours = added(ours.layer(service_fn(hello)), clients, threads, granted);
            // The rule that refuses is outermost, which spares tower_governor the other two.
            let one = ServiceBuilder::new().layer(layers::governor(PeerIpKeyExtractor, size));
            let theirs = if rules == 1 {
                added(one.service_fn(hello), clients, threads, granted)
            } else {
                let three = one
                    .layer(layers::governor(PeerIpKeyExtractor, PLENTY))
                    .layer(layers::governor(GlobalKeyExtractor, PLENTY));
                added(three.service_fn(hello), clients, threads, granted)
            };
            if !granted {
                // Each tower_governor refusal executes `cpuid`, which traps in a virtual machine.
                // As a baseline it keeps its target and stays out of the geometric mean.
                return Row::new(ours)
                    .baseline("tower_governor", theirs)
                    .target(2.0);
            }
            let row = Row::new(ours).peer("tower_governor", theirs).target(2.0);
            if rules > 1 {
                return row;
            }
            let constant = added(service_fn(hello_with_fields), clients, threads, granted);
            row.reference("only two constant headers", constant)
        });
    }
}

pub fn server_rows(bench: &mut Bench) {
    bench.section("HTTP server layer: time added to a request");
    for clients in [1, CLIENTS] {
        server_row(bench, ("rate", rate), clients, 1, 1);
        server_row(bench, ("rate", rate), clients, 1, 2);
        server_row(bench, ("at_most", at_most), clients, 1, 1);
        server_row(bench, ("rate", rate), clients, 3, 1);
    }
    bench.row("allowed, 1 of 500 rules with a route each", 1, || {
        let create_candidate = |rule_count: usize| {
            let rules = (0..rule_count).map(|index| {
                Rule::new(format!("v{index}"), Key::address(), rate(PLENTY))
                    .route(format!("/v{index}/users/{{id}}/export"))
            });
            let layer = ServerLimitLayer::builder().rules(rules).build().unwrap();
            added(layer.layer(service_fn(hello)), 1, 1, true)
        };
        Row::new(create_candidate(500))
            .baseline("1 of 5 rules", create_candidate(5))
            .target(1.0)
    });
}

pub fn client_rows(bench: &mut Bench) {
    bench.section("HTTP client layer: time added to a request");
    for threads in [1, 2] {
        bench.row("allowed, one host, `at_most`", threads, || {
            let ours = ClientLimitLayer::per_host(at_most(PLENTY)).unwrap();
            let quota = Quota::with_period(Duration::from_secs(1)).unwrap();
            let limiter = Arc::new(RateLimiter::keyed(
                quota.allow_burst(PLENTY.try_into().unwrap()),
            ));
            let on_sending = service_fn(move |request: Request<Body>| {
                let host = request.uri().host().unwrap().to_owned();
                limiter.check_key(&host).unwrap();
                hello(request)
            });
            // It holds nothing until the response and reads no headers, so it is no peer.
            Row::new(added(ours.layer(service_fn(hello)), 1, threads, true)).baseline(
                "governor check on sending",
                added(on_sending, 1, threads, true),
            )
        });
    }
}
