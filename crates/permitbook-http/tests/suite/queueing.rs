//! Concurrency slots, and requests that wait.

use std::cell::RefCell;
use std::convert::Infallible;
use std::task::{Context, Waker};

use axum::body::Body;
use futures_util::{FutureExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::support::*;

fn status_now(pending: &mut Pending) -> Option<u16> {
    poll(pending).map(|reply| reply.status().as_u16())
}

#[test]
fn a_slot_lasts_until_the_body_ends() {
    let server = Server::with([slots(1)]);
    let (chunks, mut receiver) = tokio::sync::mpsc::unbounded_channel::<&str>();
    let stream = RefCell::new(Some(stream::poll_fn(move |cx| {
        receiver.poll_recv(cx).map(|c| c.map(Ok::<_, Infallible>))
    })));
    let streaming = server.layer.layer(service_fn(|_| {
        let body = Body::from_stream(stream.take().unwrap());
        async { Ok::<_, Infallible>(Response::new(body)) }
    }));
    let call = streaming.oneshot(Request::new(()));
    let mut body = call.now_or_never().unwrap().unwrap().into_body();

    server.clock.advance(secs(1));
    chunks.send("first").unwrap();
    assert!(body.frame().now_or_never().unwrap().is_some());
    let refused = server.send(bob());
    assert_eq!(refused.status(), 429);
    assert_eq!(header(&refused, "retry-after"), "");

    server.clock.advance(secs(10));
    drop(chunks);
    assert!(body.frame().now_or_never().unwrap().is_none());
    assert_eq!(server.status(bob()), 200);
}

#[test]
fn a_slot_returns_when_the_body_or_the_future_is_dropped_or_the_handler_fails() {
    let server = Server::with([slots(1)]);
    let unread = server.send(alice());
    assert_eq!(server.status(bob()), 429);
    drop(unread);

    let hangs = service_fn(|_| std::future::pending::<Result<Response<Body>, Infallible>>());
    let call = server.layer.layer(hangs).call(Request::new(()));
    assert_eq!(server.status(bob()), 429);
    drop(call);

    let fails = service_fn(async |_| Err::<Response<Body>, _>("broken"));
    let mut call = Box::pin(server.layer.layer(fails).call(Request::new(())));
    assert!((&mut call).now_or_never().unwrap().is_err());
    assert_eq!(server.status(bob()), 200);
}

#[test]
fn services_that_are_polled_ready_and_left_idle_hold_nothing() {
    let server = Server::with([slots(2)]);
    let hello =
        service_fn(async |_: Request<()>| Ok::<_, Infallible>(Response::new(Body::empty())));
    let mut idle = [server.layer.layer(hello), server.layer.layer(hello)];
    for service in &mut idle {
        let ready = service.poll_ready(&mut Context::from_waker(Waker::noop()));
        assert!(ready.is_ready());
    }
    assert_eq!(server.status(alice()), 200);
}

#[test]
fn a_waiting_request_holds_no_place_in_the_inner_service() {
    let server = Server::with([per_client(1).queue(1, secs(90))]);
    let hello = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
    let inner = tower::limit::ConcurrencyLimit::new(hello, 1);
    let (mut first, second) = (server.layer.layer(inner.clone()), server.layer.layer(inner));
    server.send(alice());
    let ready = first.ready().now_or_never().unwrap().unwrap();
    let mut waiting = Box::pin(ready.call(alice().body(()).unwrap()));
    assert!((&mut waiting).now_or_never().is_none());

    let other = second.oneshot(bob().body(()).unwrap()).now_or_never();
    assert_eq!(other.unwrap().unwrap().status(), 200);
    server.clock.advance(MINUTE);
    assert_eq!(waiting.now_or_never().unwrap().unwrap().status(), 200);
}

#[test]
fn a_queue_serves_in_order_and_refuses_past_its_bound() {
    let server = Server::with([slots(1).queue(2, MINUTE)]);
    let running = server.send(alice());
    let (mut first, mut second) = (server.queue(alice()), server.queue(bob()));
    assert_eq!(server.status(bob()), 429);
    assert_eq!(server.layer.stats("slots").unwrap().queued, 2);
    drop(running);
    assert_eq!(status_now(&mut second), None);
    let served = poll(&mut first).unwrap();
    assert_eq!(header(&served, "ratelimit"), r#""slots";r=0;a=0"#);
    drop(served);
    assert_eq!(status_now(&mut second), Some(200));
}

#[test]
fn a_newest_first_queue_drops_its_oldest_request() {
    let server = Server::with([slots(1).queue(2, MINUTE).newest_first()]);
    let running = server.send(alice());
    let mut waiting = [(); 3].map(|()| server.queue(bob()));
    drop(running);
    let statuses = waiting.each_mut().map(status_now);
    assert_eq!(statuses, [Some(429), None, Some(200)]);
}

#[test]
fn a_request_that_times_out_or_leaves_spends_nothing() {
    let server = Server::with([per_client(3), slots(1).queue(5, secs(2))]);
    let running = server.send(alice());
    let (mut patient, gone) = (server.queue(bob()), server.queue(bob()));
    drop(gone);
    assert_eq!(server.layer.stats("slots").unwrap().queued, 1);
    server.clock.advance(secs(2));
    let refused = poll(&mut patient).unwrap();
    assert_eq!(problem(refused)["violated-policies"][0], "slots");
    drop(running);
    assert_eq!(server.passes(9, bob), 3);
}

#[test]
fn a_rule_without_a_queue_refuses_at_once_beside_one_with_a_queue() {
    for (spent, name) in [(per_client(1), "client"), (site(1), "site")] {
        let each = slots(1).key(permitbook_http::Key::address());
        let server = Server::with([each.queue(5, secs(600)), spent]);
        let _running = server.send(alice());
        let refused = server.send(alice());
        assert_eq!(header(&refused, "retry-after"), "60");
        assert_eq!(problem(refused)["violated-policies"][0], name);
    }
}

#[test]
fn a_timed_rule_waits_only_if_the_permit_can_come_in_time() {
    let server = Server::with([per_client(1).queue(5, secs(10))]);
    server.send(alice());
    assert_eq!(header(&server.send(alice()), "retry-after"), "60");
    server.clock.advance(secs(55));
    let mut waiting = server.queue(alice());
    server.clock.advance(secs(5));
    assert_eq!(status_now(&mut waiting), Some(200));
}

#[test]
fn closing_answers_503_to_waiters_and_newcomers() {
    let server = Server::with([slots(1).queue(5, MINUTE)]);
    let running = server.send(alice());
    let mut waiting = server.queue(bob());
    server.layer.close();
    assert_eq!(status_now(&mut waiting), Some(503));
    assert_eq!(text(running), "hello");
    assert_eq!(server.status(bob()), 503);
    assert!(server.layer.set_rules([site(1)]).is_err());
}
