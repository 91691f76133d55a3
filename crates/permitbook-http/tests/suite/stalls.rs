//! Clients that stop sending or reading while their requests hold concurrency permits.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{FromRequest, Request, State};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http::Response;
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use permitbook::ManualClock;
use permitbook_http::{Key, RequestBody, Rule, ServerLimitBuilder, ServerLimitLayer, Slot};
use permitbook_redis::{Redis, RedisStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};

use crate::support::*;
use crate::wire::*;

const STALL_TIMEOUT: Duration = Duration::from_secs(8);
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
const CHUNK: &[u8] = &[7; 16 * 1024];
const DOWNLOAD_CHUNK_COUNT: usize = 256;

struct Handlers {
    /// Counts each request that began, and each frame that a handler read or produced.
    event_count: AtomicUsize,
    /// `/work` waits for one of its permits.
    work_gate: Semaphore,
}

impl Handlers {
    fn record_event(&self) {
        self.event_count.fetch_add(1, SeqCst);
    }

    fn observe_body(self: Arc<Self>, body: Body) -> Body {
        self.record_event();
        Body::from_stream((body.into_data_stream()).inspect_ok(move |_| self.record_event()))
    }
}

async fn upload(State(handlers): State<Arc<Handlers>>, request: Request) -> impl IntoResponse {
    let request = request.map(|body| handlers.observe_body(body));
    Bytes::from_request(request, &()).await
}

async fn download(State(handlers): State<Arc<Handlers>>) -> Body {
    let chunks = stream::repeat(Ok::<_, Infallible>(CHUNK)).take(DOWNLOAD_CHUNK_COUNT);
    handlers.observe_body(Body::from_stream(chunks))
}

async fn echo(State(handlers): State<Arc<Handlers>>, body: Body) -> Body {
    handlers.observe_body(body)
}

/// Waits on the server before the response's head, and again within its body.
async fn work(State(handlers): State<Arc<Handlers>>, _upload: Bytes) -> Body {
    let wait = async move || {
        handlers.record_event();
        handlers.work_gate.acquire().await.unwrap().forget();
        Ok::<_, Infallible>("done")
    };
    _ = wait().await;
    Body::from_stream(stream::once(async move { wait().await }))
}

struct Site {
    address: SocketAddr,
    layer: ServerLimitLayer,
    clock: ManualClock,
    handlers: Arc<Handlers>,
}

impl Site {
    fn with_rule(rule: Rule) -> Self {
        Self::start(ServerLimitLayer::builder().rule(rule))
    }

    fn start(builder: ServerLimitBuilder) -> Self {
        let Server { layer, clock } = Server::of(builder);
        let handlers = Arc::new(Handlers {
            event_count: AtomicUsize::new(0),
            work_gate: Semaphore::new(0),
        });
        let app = Router::new()
            .route("/", get(async || ""))
            .route("/upload", post(upload))
            .route("/download", get(download))
            .route("/echo", post(echo))
            .route("/work", post(work))
            .with_state(handlers.clone());
        let address = serve_router(app, &layer);
        Self {
            address,
            layer,
            clock,
            handlers,
        }
    }

    fn count_events(&self) -> usize {
        self.handlers.event_count.load(SeqCst)
    }

    async fn wait_for_events(&self, count: usize) {
        until(async || self.count_events() >= count).await;
    }

    /// Waits until the downloads have filled their buffers.
    async fn wait_until_idle(&self) {
        let mut previous_count = None;
        until(async || {
            tokio::time::sleep(millis(50)).await;
            previous_count.replace(self.count_events()) == previous_count
        })
        .await;
    }

    async fn get_status(&self) -> u16 {
        get_status(self.address, &[]).await
    }

    /// Sends one byte of an upload of ten.
    async fn start_upload(&self, path: &str) -> TcpStream {
        let expected_count = self.count_events() + 2;
        let target = format!("POST {path}");
        let mut stream = send_head(self.address, &target, &["content-length: 10"]).await;
        stream.write_all(b"0").await.unwrap();
        self.wait_for_events(expected_count).await;
        stream
    }

    /// Starts a download over HTTP/2, and reads none of it.
    async fn start_download(&self) -> Response<Incoming> {
        let mut sender = connect_http2(self.address, CHUNK.len() as u32).await;
        let response = sender.send_request(build_request("GET", "/download", Body::empty()));
        let response = response.await.unwrap();
        assert_eq!(response.status(), 200);
        self.wait_until_idle().await;
        response
    }

    /// Checks that another client waits until just before the stall timeout, and is served at it.
    async fn assert_served_at_timeout(&self) {
        self.clock.advance(STALL_TIMEOUT - SWEEP_INTERVAL);
        let other = tokio::spawn(get_status(self.address, &[]));
        until(async || self.layer.stats("slots").unwrap().queued == 1).await;
        self.clock.advance(SWEEP_INTERVAL);
        assert_eq!(other.await.unwrap(), 200);
    }
}

/// The manual's `load` rule.
fn build_load_rule() -> Rule {
    slots(64).queue(128, millis(500)).newest_first()
}

#[tokio::test]
async fn stalled_uploads_get_408_and_others_are_served() {
    let site = Site::with_rule(build_load_rule());
    let mut uploads = Vec::new();
    for _ in 0..64 {
        uploads.push(site.start_upload("/upload").await);
    }
    site.assert_served_at_timeout().await;
    for upload in &mut uploads {
        assert_eq!(read_status(upload).await, 408);
    }
}

#[tokio::test]
async fn unread_downloads_release_their_permits() {
    let site = Site::with_rule(build_load_rule());
    let mut downloads = Vec::new();
    for _ in 0..64 {
        let mut download = send_head(site.address, "GET /download", &[]).await;
        assert_eq!(read_status(&mut download).await, 200);
        downloads.push(download);
    }
    site.wait_until_idle().await;
    site.assert_served_at_timeout().await;
}

#[tokio::test]
async fn an_http2_connection_with_a_zero_window_releases_its_permits() {
    let site = Site::with_rule(build_load_rule());
    let mut sender = connect_http2(site.address, 0).await;
    let mut responses = Vec::new();
    for _ in 0..64 {
        let response = sender.send_request(build_request("GET", "/download", Body::empty()));
        responses.push(response.await.unwrap());
    }
    site.wait_for_events(2 * 64).await;
    site.assert_served_at_timeout().await;
}

#[tokio::test]
async fn an_upload_that_moves_keeps_its_permit() {
    let site = Site::with_rule(slots(1));
    let mut upload = site.start_upload("/upload").await;
    for sent_count in 1..10 {
        site.clock.advance(STALL_TIMEOUT - SWEEP_INTERVAL);
        assert_eq!(site.get_status().await, 429);
        upload.write_all(b"0").await.unwrap();
        site.wait_for_events(2 + sent_count).await;
    }
    assert_eq!(read_status(&mut upload).await, 200);
}

#[tokio::test]
async fn a_download_that_moves_keeps_its_permit() {
    let site = Site::with_rule(slots(1));
    let mut download = site.start_download().await;
    for _ in 0..5 {
        site.clock.advance(STALL_TIMEOUT - SWEEP_INTERVAL);
        assert_eq!(site.get_status().await, 429);
        let event_count = site.count_events();
        while site.count_events() == event_count {
            with_timeout(download.frame()).await.unwrap().unwrap();
        }
    }
}

#[tokio::test]
async fn a_request_that_waits_on_the_server_keeps_its_permit() {
    let site = Site::with_rule(slots(1));
    let mut request = send_head(site.address, "POST /work", &["content-length: 1"]).await;
    request.write_all(b"0").await.unwrap();
    for stage in 1..=2 {
        site.wait_for_events(stage).await;
        site.clock.advance(MINUTE);
        assert_eq!(site.get_status().await, 429);
        site.handlers.work_gate.add_permits(1);
    }
    assert_eq!(read_status(&mut request).await, 200);
}

#[tokio::test]
async fn a_suspended_download_continues_only_with_a_permit_and_loses_no_data() {
    let site = Site::with_rule(slots(1));
    let download = site.start_download().await;
    site.clock.advance(STALL_TIMEOUT);
    let mut other = site.start_upload("/upload").await;

    let event_count = site.count_events();
    let reader = tokio::spawn(download.collect());
    site.wait_until_idle().await;
    site.clock.advance(SWEEP_INTERVAL);
    site.wait_until_idle().await;
    assert_eq!(site.count_events(), event_count);

    other.write_all(b"123456789").await.unwrap();
    assert_eq!(read_status(&mut other).await, 200);
    site.clock.advance(SWEEP_INTERVAL);
    let content = with_timeout(reader).await.unwrap().unwrap().to_bytes();
    assert!(content == CHUNK.repeat(DOWNLOAD_CHUNK_COUNT));
    assert_eq!(site.get_status().await, 200);
}

#[tokio::test]
async fn an_idle_duplex_stream_is_suspended_repeatedly_and_resumes_through_the_queue() {
    let site = Site::with_rule(slots(1).queue(1, MINUTE));
    let mut duplex = site.start_upload("/echo").await;
    assert_eq!(read_status(&mut duplex).await, 200);
    let mut chunk = [0; 6];
    duplex.read_exact(&mut chunk).await.unwrap();
    for _ in 0..2 {
        site.clock.advance(STALL_TIMEOUT);
        let mut other = site.start_upload("/upload").await;
        let event_count = site.count_events();
        duplex.write_all(b"x").await.unwrap();
        until(async || site.layer.stats("slots").unwrap().queued == 1).await;
        assert_eq!(site.count_events(), event_count);

        other.write_all(b"123456789").await.unwrap();
        with_timeout(duplex.read_exact(&mut chunk)).await.unwrap();
        assert_eq!(&chunk, b"1\r\nx\r\n");
    }
}

#[tokio::test]
async fn a_stalled_upload_continues_while_its_rule_is_at_most_half_in_use() {
    let site = Site::with_rule(slots(2).key(Key::address()));
    let mut first = site.start_upload("/upload").await;
    site.clock.advance(MINUTE);
    assert_eq!(site.get_status().await, 200);
    first.write_all(b"1").await.unwrap();
    site.wait_for_events(3).await;

    site.clock.advance(MINUTE);
    let mut second = site.start_upload("/upload").await;
    site.clock.advance(SWEEP_INTERVAL);
    assert_eq!(read_status(&mut first).await, 408);
    second.write_all(b"123456789").await.unwrap();
    assert_eq!(read_status(&mut second).await, 200);
}

#[tokio::test]
async fn a_shadow_rule_or_an_unbounded_timeout_interrupts_no_upload() {
    let builder = || ServerLimitLayer::builder().rule(slots(1));
    for builder in [
        builder().shadow(true),
        builder().stall_timeout(Duration::MAX),
    ] {
        let site = Site::start(builder);
        let mut upload = site.start_upload("/upload").await;
        site.clock.advance(MINUTE);
        site.get_status().await;
        upload.write_all(b"123456789").await.unwrap();
        assert_eq!(read_status(&mut upload).await, 200);
    }
}

#[test]
fn a_stall_timeout_of_zero_is_an_error() {
    let builder = ServerLimitLayer::builder().rule(slots(1));
    let error = builder.stall_timeout(Duration::ZERO).build().unwrap_err();
    assert_eq!(error.field(), "stall_timeout");
}

#[tokio::test]
async fn the_system_clock_applies_the_timeout_to_a_rule_on_redis() {
    let redis_server = permitbook_test_servers::Server::start();
    let redis = Redis::server(redis_server.url()).build().unwrap();
    let layer = ServerLimitLayer::builder()
        .rule(slots(1).queue(1, MINUTE))
        .store(RedisStore::new(&redis, "stalls"))
        .stall_timeout(millis(100));
    let chunks = || stream::repeat(Ok::<_, Infallible>(CHUNK)).take(DOWNLOAD_CHUNK_COUNT);
    let app = Router::new()
        .route("/", get(async || ""))
        .route("/download", get(async move || Body::from_stream(chunks())));
    let address = serve_router(app, &layer.build().unwrap());
    let mut sender = connect_http2(address, CHUNK.len() as u32).await;
    let download = sender.send_request(build_request("GET", "/download", Body::empty()));
    let download = download.await.unwrap();
    assert_eq!(get_status(address, &[]).await, 200);
    let content = with_timeout(download.collect()).await.unwrap().to_bytes();
    assert_eq!(content.len(), CHUNK.len() * DOWNLOAD_CHUNK_COUNT);
}

#[tokio::test]
async fn a_stalled_upload_to_plain_hyper_fails_with_a_timeout_error() {
    let Server { layer, clock } = Server::with([slots(1)]);
    let (started, mut started_receiver) = mpsc::unbounded_channel();
    let handler = service_fn(move |request: http::Request<RequestBody>| {
        started.send(()).unwrap();
        async {
            let error = request.into_body().collect().await.unwrap_err();
            let kind = error.downcast_ref::<std::io::Error>().unwrap().kind();
            assert_eq!(kind, std::io::ErrorKind::TimedOut);
            Ok::<_, Infallible>(http::StatusCode::BAD_REQUEST.into_response())
        }
    });
    let service = ServiceBuilder::new()
        .map_request(|request: http::Request<Incoming>| request.map(RequestBody::new))
        .layer(layer)
        .service(handler);
    let address = serve_hyper(service).await;
    let mut upload = send_head(address, "POST /", &["content-length: 1"]).await;
    started_receiver.recv().await.unwrap();
    clock.advance(STALL_TIMEOUT);
    assert_eq!(read_status(&mut upload).await, 408);
}

#[tokio::test]
async fn a_grpc_call_whose_message_never_arrives_is_deadline_exceeded() {
    let Server { layer, clock } = Server::with([slots(1)]);
    let (listener, address) = listen().await;
    let (_reporter, health) = tonic_health::server::health_reporter();
    let router = (tonic::transport::Server::builder().layer(layer)).add_service(health);
    let incoming = tonic::transport::server::TcpIncoming::from(listener);
    tokio::spawn(router.serve_with_incoming(incoming));

    let body = Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
    let request = build_request("POST", "/grpc.health.v1.Health/Check", body);
    let call = tokio::spawn(connect_http2(address, 65_535).await.send_request(request));
    until(async || clock.until_next_timer().is_some()).await;
    clock.advance(STALL_TIMEOUT);
    let response = with_timeout(call).await.unwrap().unwrap();
    assert_eq!(header(&response, "grpc-status"), "4");
}

#[test]
fn a_large_frame_is_split_so_that_its_progress_is_seen() {
    let server = Server::with([slots(1)]);
    let handler = service_fn(async |_| {
        let frames = [Ok::<_, Infallible>(vec![0; 200_000])];
        Ok::<_, Infallible>(Response::new(Body::from_stream(stream::iter(frames))))
    });
    let call = server.layer.layer(handler).oneshot(http::Request::new(()));
    let mut body = call.now_or_never().unwrap().unwrap().into_body();
    for expected_length in [65_536, 65_536, 65_536, 3_392] {
        server.clock.advance(STALL_TIMEOUT - SWEEP_INTERVAL);
        assert_eq!(server.status(bob()), 429);
        assert!(!body.is_end_stream());
        let frame = body.frame().now_or_never().unwrap().unwrap().unwrap();
        assert_eq!(frame.into_data().unwrap().len(), expected_length);
    }
    assert!(body.frame().now_or_never().unwrap().is_none());
}

#[test]
fn a_stalled_response_keeps_its_permit_while_work_holds_its_slot() {
    let server = Server::with([slots(1)]);
    let unread = server.send(alice());
    let slot = Slot::of(unread.extensions());
    server.clock.advance(MINUTE);
    assert_eq!(server.status(bob()), 429);
    drop(slot);
    server.clock.advance(SWEEP_INTERVAL);
    assert_eq!(server.status(bob()), 200);
}

#[test]
fn a_suspension_leaves_an_estimate_open() {
    let server = Server::with([site(10).cost(4).settle_later(), slots(1)]);
    let unread = server.send(alice());
    server.clock.advance(STALL_TIMEOUT);
    let settlement = permitbook_http::Settlement::of(unread.extensions());
    settlement.settle("site", 1).unwrap();
    assert_eq!(server.passes(5, bob), 2);
    assert_eq!(text(unread), "hello");
}

#[test]
fn the_sweep_timer_stops_when_no_request_is_open() {
    let server = Server::with([slots(1)]);
    assert_eq!(server.passes(1_000, alice), 1_000);
    server.clock.advance(SWEEP_INTERVAL);
    assert_eq!(server.clock.until_next_timer(), None);
}
