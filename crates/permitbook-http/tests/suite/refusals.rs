//! What a refusal does with the request's body and the inner service, and responses without fields.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::routing::{any, get};
use futures_util::FutureExt;
use http::{Response, StatusCode};
use permitbook_http::{Fields, ServerLimitLayer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::support::*;
use crate::wire::*;

const MEBIBYTE: usize = 1024 * 1024;
const UPLOAD_LENGTH: &str = "content-length: 8388608";

/// Serves a layer that refuses every further request.
fn serve_exhausted(server: &Server) -> SocketAddr {
    assert_eq!(server.status(alice()), 200);
    serve_router(Router::new().route("/", any(async || "")), &server.layer)
}

async fn write_upload(stream: &mut TcpStream) -> io::Result<()> {
    with_timeout(stream.write_all(&vec![0; 8 * MEBIBYTE])).await
}

/// Fails the test unless the server closes the connection.
async fn read_until_closed(stream: &mut TcpStream) {
    _ = with_timeout(stream.read_to_end(&mut Vec::new())).await;
}

#[tokio::test]
async fn a_refused_upload_that_is_written_before_reading_gets_its_429() {
    let server = Server::with([site(1)]);
    let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
    let plain_hyper = serve_hyper(server.layer.layer(handler)).await;
    for address in [serve_exhausted(&server), plain_hyper] {
        for connection in ["connection: keep-alive", "connection: close"] {
            let mut stream = send_head(address, "POST /", &[UPLOAD_LENGTH, connection]).await;
            write_upload(&mut stream).await.unwrap();
            assert_eq!(read_status(&mut stream).await, 429);
        }
    }
}

#[tokio::test]
async fn an_upload_that_times_out_in_the_queue_gets_its_429() {
    let server = Server::with([slots(1).queue(1, secs(1))]);
    let _running = server.send(alice());
    let address = serve_router(Router::new(), &server.layer);
    let mut stream = send_head(address, "POST /", &[UPLOAD_LENGTH]).await;
    until(async || server.layer.stats("slots").unwrap().queued == 1).await;
    server.clock.advance(secs(1));
    write_upload(&mut stream).await.unwrap();
    assert_eq!(read_status(&mut stream).await, 429);
}

#[tokio::test]
async fn the_refusal_does_not_wait_for_the_body_and_draining_ends_after_30_seconds() {
    let server = Server::with([site(1)]);
    let mut stream = send_head(serve_exhausted(&server), "POST /", &[UPLOAD_LENGTH]).await;
    assert_eq!(read_status(&mut stream).await, 429);
    until(async || server.clock.until_next_timer() == Some(secs(30))).await;
    server.clock.advance(secs(30));
    read_until_closed(&mut stream).await;
}

#[tokio::test]
async fn draining_ends_after_64_mebibytes() {
    let address = serve_exhausted(&Server::with([site(1)]));
    let mut stream = send_head(address, "POST /", &["transfer-encoding: chunked"]).await;
    let chunk = [b"100000\r\n", &*vec![0; MEBIBYTE], b"\r\n"].concat();
    let mut sent_count = 0;
    while with_timeout(stream.write_all(&chunk)).await.is_ok() {
        sent_count += 1;
        assert!(sent_count < 128, "the server still reads");
    }
    assert!(sent_count >= 64, "{sent_count} MiB");
}

#[tokio::test]
async fn a_body_above_the_bound_or_behind_expect_is_not_read() {
    let address = serve_exhausted(&Server::with([site(1)]));
    let above_bound: &[_] = &["content-length: 67108865"];
    for headers in [above_bound, &[UPLOAD_LENGTH, "expect: 100-continue"]] {
        let mut stream = send_head(address, "POST /", headers).await;
        assert_eq!(read_status(&mut stream).await, 429);
        read_until_closed(&mut stream).await;
    }
}

#[test]
fn a_refusal_releases_the_readiness_of_the_inner_service() {
    let server = Server::with([per_client(1)]);
    let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
    let mut first = (server.layer).layer(tower::limit::ConcurrencyLimit::new(handler, 1));
    let second = first.clone();
    server.send(alice());
    let ready = first.ready().now_or_never().unwrap().unwrap();
    let refusal = ready.call(alice().body(()).unwrap());

    let other = second.oneshot(bob().body(()).unwrap()).now_or_never();
    assert_eq!(other.expect("the clone is ready").unwrap().status(), 200);
    assert_eq!(refusal.now_or_never().unwrap().unwrap().status(), 429);
}

#[tokio::test]
async fn a_redirect_is_counted_and_has_no_rate_limit_fields() {
    let builder = ServerLimitLayer::builder().rule(site(6));
    let server = Server::of(builder.fields(Fields::Both).respond_with(|_, _| {
        let redirect = Response::builder().status(303).header("location", "/wait");
        redirect.body("").unwrap()
    }));
    let handler = async |Path(status): Path<u16>| StatusCode::from_u16(status).unwrap();
    let app = Router::new().route("/{status}", get(handler));
    let address = serve_router(app, &server.layer);
    let get_head = async |status: u16| {
        read_head(&mut send_head(address, &format!("GET /{status}"), &[]).await).await
    };
    for status in [301, 302, 303, 307, 308] {
        let head = get_head(status).await;
        assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{head}");
        assert!(!head.contains("ratelimit"), "{head}");
    }
    let last = get_head(200).await;
    assert!(last.contains("ratelimit: \"site\";r=0;t=60;a=0;w=60\r\n"));
    let refusal = get_head(200).await;
    assert!(refusal.contains("retry-after: 60") && !refusal.contains("ratelimit"));
}
