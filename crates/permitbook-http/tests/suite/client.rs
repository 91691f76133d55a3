//! Waiting for permits before a request is sent.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use permitbook::{Limit, Limiter, ManualClock, Reason, TokioClock};
use permitbook_http::{
    Cause, ClientLimitBuilder, ClientLimitLayer, Key, Rejection, Rule, Settlement,
};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, ServiceExt, service_fn};

use crate::support::*;

pub const API: &str = "https://api.example/";
pub const OTHER: &str = "https://other.example/";

pub fn per_host(limit: Limit) -> Rule {
    Rule::new("host", Key::host(), limit)
}

/// A client layer on a manual clock, whose requests the test answers.
pub struct Client {
    pub layer: ClientLimitLayer,
    pub clock: ManualClock,
}

pub struct Exchange {
    call: Pending<Result<Reply, BoxError>>,
    /// Filled when the request is sent.
    answer: Arc<Mutex<Option<oneshot::Sender<Response<Body>>>>>,
}

impl Client {
    pub fn with(rules: impl IntoIterator<Item = Rule>) -> Self {
        Self::of(ClientLimitLayer::builder().rules(rules))
    }

    pub fn of(builder: ClientLimitBuilder) -> Self {
        let clock = ManualClock::new();
        let layer = builder.clock(clock.clone()).build().unwrap();
        Self { layer, clock }
    }

    pub fn get(&self, uri: &str) -> Exchange {
        let answer = Arc::new(Mutex::new(None));
        let slot = answer.clone();
        let network = service_fn(move |_| {
            let (sender, receiver) = oneshot::channel();
            *slot.lock().unwrap() = Some(sender);
            receiver
        });
        let request = Request::get(uri).body(()).unwrap();
        let call = Box::pin(self.layer.layer(network).oneshot(request));
        Exchange { call, answer }
    }

    #[track_caller]
    pub fn sent(&self, uri: &str) -> Exchange {
        let mut exchange = self.get(uri);
        assert!(exchange.is_sent(), "the request waits");
        exchange
    }

    #[track_caller]
    pub fn waiting(&self, uri: &str) -> Exchange {
        let mut exchange = self.get(uri);
        assert!(!exchange.is_sent(), "the request was sent");
        exchange
    }
}

impl Exchange {
    pub fn is_sent(&mut self) -> bool {
        assert!(poll(&mut self.call).is_none());
        self.answer.lock().unwrap().is_some()
    }

    pub fn answer(mut self, status: u16, headers: &[(&str, &str)]) -> Reply {
        let mut response = Response::new(Body::from("hello"));
        *response.status_mut() = status.try_into().unwrap();
        *response.headers_mut() = header_map(headers);
        let sender = self.answer.lock().unwrap().take().expect("not sent");
        sender.send(response).unwrap();
        poll(&mut self.call).unwrap().unwrap()
    }

    fn cause(mut self) -> Cause {
        let error = poll(&mut self.call).unwrap().unwrap_err();
        error.downcast_ref::<Rejection>().unwrap().cause()
    }
}

#[test]
fn a_request_counts_from_its_response_and_only_for_its_host() {
    let client = Client::with([per_host(Limit::at_most(1, secs(10)))]);
    let first = client.sent(API);
    let mut second = client.waiting(API);
    client.sent(OTHER);
    client.clock.advance(secs(30));
    assert!(!second.is_sent());
    let _unread = first.answer(200, &[]);
    client.clock.advance(millis(9_999));
    assert!(!second.is_sent());
    client.clock.advance(millis(201));
    assert!(second.is_sent());
}

#[test]
fn a_dropped_request_is_charged_only_if_it_was_sent() {
    let client = Client::with([per_host(per_minute(1))]);
    drop(client.sent(API));
    drop(client.waiting(API));
    client.clock.advance(MINUTE);
    client.sent(API);
}

#[test]
fn a_slot_lasts_until_the_response_is_read() {
    let client = Client::with([slots(1), per_host(per_minute(9))]);
    let reply = client.sent(API).answer(200, &[]);
    let mut next = client.waiting(OTHER);
    assert_eq!(text(reply), "hello");
    assert!(next.is_sent());
}

#[test]
fn the_caller_settles_an_estimate_after_reading_the_response() {
    let client = Client::with([per_host(per_minute(100)).cost(60).settle_later()]);
    let reply = client.sent(API).answer(200, &[]);
    let cost = Settlement::of(reply.extensions());
    text(reply);
    let mut next = client.waiting(API);
    cost.settle("host", 40).unwrap();
    assert!(next.is_sent());
}

#[test]
fn a_request_that_cannot_be_sent_fails_with_the_reason() {
    let client = Client::with([per_host(per_minute(1)).queue(1, secs(90))]);
    let _never_answered = client.sent(API);
    let waiting = client.waiting(API);
    assert_eq!(client.get(API).cause(), Cause::Refused(Reason::QueueFull));
    client.clock.advance(secs(90));
    assert_eq!(waiting.cause(), Cause::Refused(Reason::TimedOut));
    let waiting = client.waiting(API);
    client.layer.close();
    assert_eq!(waiting.cause(), Cause::Refused(Reason::Closed));
}

#[test]
fn a_client_rule_cannot_be_keyed_by_address() {
    let builder = ClientLimitLayer::builder().rule(per_client(1));
    assert_eq!(builder.build().unwrap_err().field(), "key");
}

/// Refuses an eleventh arrival in any second. Each way takes up to 100 ms.
#[derive(Clone)]
struct StrictServer(Arc<Mutex<(VecDeque<Instant>, fastrand::Rng)>>);

impl StrictServer {
    fn new(seed: u64) -> Self {
        let state = (VecDeque::new(), fastrand::Rng::with_seed(seed));
        Self(Arc::new(Mutex::new(state)))
    }

    async fn call(self) -> Result<Response<Body>, Infallible> {
        let travel = || sleep(millis(self.0.lock().unwrap().1.u64(..100)));
        travel().await;
        let status = {
            let arrivals = &mut self.0.lock().unwrap().0;
            arrivals.retain(|arrival| arrival.elapsed() < secs(1));
            arrivals.push_back(Instant::now());
            if arrivals.len() > 10 { 429 } else { 200 }
        };
        travel().await;
        let response = Response::builder().status(status);
        Ok(response.body(Body::empty()).unwrap())
    }
}

#[tokio::test(start_paused = true)]
async fn a_strict_server_behind_random_delays_refuses_nothing() {
    let limit = Limit::at_most(10, secs(1));
    for seed in 0..5 {
        let builder = ClientLimitLayer::builder().rule(per_host(limit.clone()));
        let layer = builder.clock(TokioClock::current()).build().unwrap();
        let server = StrictServer::new(seed);
        let client = layer.layer(service_fn(|_| server.clone().call()));
        let start = Instant::now();
        let get = |_| client.clone().oneshot(Request::get(API).body(()).unwrap());
        let replies = join_all((0..300).map(get)).await;
        assert!(replies.into_iter().all(|r| r.unwrap().status() == 200));
        // 29 waits of a second, 2% of slack, and a round trip of at most 200 ms for each ten.
        assert!(start.elapsed() < secs(36), "{:?}", start.elapsed());
    }

    // The same limit, charged on sending, does not pass.
    let limiter = Limiter::builder(limit).clock(TokioClock::current());
    let (limiter, server) = (limiter.build().unwrap(), StrictServer::new(0));
    let get = async |_| {
        drop(limiter.acquire(1).await.unwrap());
        server.clone().call().await.unwrap().status()
    };
    let statuses = join_all((0..300).map(get)).await;
    assert!(statuses.iter().any(|status| *status == 429));
}

#[test]
fn an_estimate_of_nothing_waits_once_the_quota_is_spent() {
    let client = Client::with([per_host(per_minute(100)).cost(0).settle_later()]);
    let reply = client.sent(API).answer(200, &[]);
    let cost = Settlement::of(reply.extensions());
    cost.settle("host", 100).unwrap();
    let mut next = client.waiting(API);
    client.clock.advance(MINUTE);
    assert!(next.is_sent());
}

#[test]
fn a_free_request_is_sent_when_the_quota_is_spent() {
    let rule = per_host(per_minute(1)).cost_by(|request| u64::from(request.uri().path() == "/"));
    let client = Client::with([rule]);
    client.sent(API).answer(200, &[]);
    client.sent("https://api.example/free");
    client.waiting(API);
}
