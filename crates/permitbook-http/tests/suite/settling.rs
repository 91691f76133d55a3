//! A handler gives a request's true cost.

use axum::body::Body;
use axum::{Router, routing};
use futures_util::FutureExt;
use permitbook_http::{Rule, Settlement};
use tower::ServiceExt;

use crate::support::*;

fn estimated() -> Rule {
    per_client(100).cost(40).settle_later()
}

/// What a request of no cost is told afterwards.
fn left_after(settle: impl FnOnce(Settlement)) -> String {
    let server = Server::with([estimated()]);
    settle(Settlement::of(server.send(alice()).extensions()));
    server.layer.set_rules([per_client(100).cost(0)]).unwrap();
    header(&server.send(alice()), "ratelimit")
}

#[test]
fn the_true_cost_replaces_the_estimate() {
    let settled = |actual| left_after(|cost| cost.settle("client", actual).unwrap());
    assert_eq!(settled(5), r#""client";r=95;t=60;a=95;w=60"#);
    assert_eq!(settled(0), r#""client";r=100;a=100"#);
    assert_eq!(settled(250), r#""client";r=0;t=120;a=0;w=120"#);
    assert_eq!(left_after(drop), r#""client";r=60;t=60;a=60;w=60"#);
}

#[test]
fn an_open_estimate_is_not_available_to_others() {
    let server = Server::with([estimated()]);
    let open = [server.send(alice()), server.send(alice())];
    assert_eq!(server.status(alice()), 429);
    let cost = Settlement::of(open[0].extensions());
    cost.settle("client", 1).unwrap();
    assert_eq!(server.status(alice()), 200);
}

#[test]
fn settling_twice_or_under_a_wrong_name_is_an_error() {
    let left = left_after(|cost| {
        assert!(cost.settle("cleint", 1).is_err());
        cost.settle("client", 2).unwrap();
        assert!(cost.settle("client", 3).is_err());
    });
    assert_eq!(left, r#""client";r=98;t=60;a=98;w=60"#);
}

#[test]
fn a_settlement_that_outlives_the_body_keeps_no_slot() {
    let server = Server::with([slots(1), estimated()]);
    let reply = server.send(alice());
    let cost = Settlement::of(reply.extensions());
    assert_eq!(server.status(bob()), 429);
    drop(reply);
    assert_eq!(server.status(bob()), 200);
    cost.settle("client", 61).unwrap();
    assert_eq!(server.status(alice()), 429);
}

#[test]
fn an_axum_handler_settles_through_stacked_layers() {
    let outer = Server::with([estimated()]);
    let inner = Server::with([site(100).cost(50).settle_later()]);
    let handler = async |cost: Settlement| {
        cost.settle("client", 1).unwrap();
        cost.settle("site", 2).unwrap();
    };
    let app = Router::new().route("/", routing::get(handler));
    let app = app.layer(inner.layer).layer(outer.layer);
    let send = || app.clone().oneshot(alice().body(Body::empty()).unwrap());
    send().now_or_never().unwrap().unwrap();
    let second = send().now_or_never().unwrap().unwrap();
    let left = r#""site";r=48;t=60;a=48;w=60, "client";r=59;t=60;a=59;w=60"#;
    assert_eq!(header(&second, "ratelimit"), left);
}
