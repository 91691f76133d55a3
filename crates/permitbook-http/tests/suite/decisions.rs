//! Decisions without a tower service.

use http::Request;
use permitbook_http::{Attributes, Key, Rule};

use crate::support::*;

#[test]
fn a_decision_has_the_layers_headers_response_and_guard() {
    let server = Server::with([per_client(2), slots(1)]);
    let request = alice().body(()).unwrap();
    let granted = expect_ready(server.layer.decide(&request)).unwrap();
    assert!(
        granted.headers["ratelimit"]
            .to_str()
            .unwrap()
            .starts_with(r#""client";r=1;t=60"#)
    );
    let refused = expect_ready(server.layer.decide(&request)).unwrap_err();
    assert_eq!(refused.rejection.rule(), "slots");
    drop(granted);

    assert_eq!(server.passes(2, alice), 1);
    let refused = expect_ready(server.layer.decide(&request)).unwrap_err();
    let expected = server.send(alice());
    assert_eq!(refused.response.status(), 429);
    assert_eq!(refused.response.headers(), expected.headers());
    assert_eq!(refused.response.body(), &text(expected));
}

#[test]
fn a_queue_consumer_waits_and_settles() {
    let rule = Rule::new("bytes", Key::attribute("tenant"), per_minute(100)).cost(80);
    let server = Server::with([rule.settle_later().queue(500, secs(90))]);
    let job = Request::builder().extension(Attributes::new().with("tenant", "acme"));
    let job = job.body(()).unwrap();
    let first = expect_ready(server.layer.decide(&job)).unwrap();
    let layer = server.layer.clone();
    let mut second: Pending<_> = Box::pin(async move { layer.decide(&job).await });
    assert!(poll(&mut second).is_none());
    assert!(first.permit.settle("byte", 20).is_err());
    first.permit.settle("bytes", 20).unwrap();
    assert!(poll(&mut second).unwrap().is_ok());
}
