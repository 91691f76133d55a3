//! The example server, plain hyper and reqwest, over real loopback sockets.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::response::Redirect;
use axum::routing::get;
use clap::Parser;
use futures_util::future::join_all;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use permitbook::{Limit, ManualClock};
use permitbook_http::{ClientLimitLayer, Key, Rejection, Rule, ServerLimitLayer, Settlement};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};

use crate::client::per_host;
use crate::support::*;

const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];
const ENDLESS: &str = "/stream?ms=86400000";

#[derive(Clone)]
struct Caller(Client<HttpConnector, Body>, SocketAddr);

impl Caller {
    fn new(version: Version, server: SocketAddr) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder.http2_only(version == Version::HTTP_2);
        Self(builder.build_http(), server)
    }

    async fn get(&self, path: &str) -> Response<Incoming> {
        let uri = format!("http://{}{path}", self.1).parse().unwrap();
        self.0.get(uri).await.unwrap()
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_limit_covers_every_connection_route_and_version() {
    let rule = Rule::new("a", Key::address(), Limit::at_most(5, secs(1)));
    let address = serve(Server::with([rule]).layer).await;
    let connection = async |number: usize| {
        let caller = Caller::new(VERSIONS[number % 2], address);
        let mut statuses = Vec::new();
        for path in ["/", "/stream?ms=0"].repeat(15) {
            let response = caller.get(path).await;
            assert_eq!(response.version(), VERSIONS[number % 2]);
            statuses.push(response.status());
            response.collect().await.unwrap();
        }
        statuses
    };
    let statuses = join_all((0..50).map(connection)).await.concat();
    let count = |status| statuses.iter().filter(|s| **s == status).count();
    assert_eq!((count(200), count(429)), (5, 1_495));
}

#[tokio::test]
async fn a_stream_keeps_its_slot_until_it_ends_or_its_client_leaves() {
    for version in VERSIONS {
        let address = start_api_server(&["--concurrency", "1"]).await;
        let caller = Caller::new(version, address);
        let short = caller.get("/stream?ms=5").await.collect().await.unwrap();
        assert_eq!(short.to_bytes(), "start\nend\n");
        let endless = caller.get(ENDLESS).await;
        assert_eq!(endless.status(), 200);
        assert_eq!(caller.get("/").await.status(), 429);
        drop(endless);
        until(async || caller.get("/").await.status() == 200).await;
    }
}

#[tokio::test]
async fn a_client_that_goes_away_leaves_the_queue_and_the_next_is_woken() {
    for version in VERSIONS {
        let Server { layer, .. } = Server::with([slots(1).queue(2, MINUTE)]);
        let caller = Caller::new(version, serve(layer.clone()).await);
        let queued = async |n| until(async || layer.stats("slots").unwrap().queued == n).await;
        let join = |caller: Caller| tokio::spawn(async move { caller.get("/").await.status() });

        let running = caller.get(ENDLESS).await;
        let leaves = join(caller.clone());
        queued(1).await;
        let stays = join(caller.clone());
        queued(2).await;
        leaves.abort();
        queued(1).await;
        drop(running);
        assert_eq!(stays.await.unwrap(), 200);
    }
}

#[tokio::test]
async fn curl_is_served_and_then_refused() {
    for (option, version) in [("--http1.1", "1.1"), ("--http2-prior-knowledge", "2")] {
        let flags = ["--limit", "1/day", "--concurrency", "3"];
        let url = format!("http://{}/", start_api_server(&flags).await);
        let served = curl(&[option, &url]).await;
        assert!(
            served.starts_with(&format!("HTTP/{version} 200")),
            "{served}"
        );
        assert!(
            served.contains(r#"ratelimit-policy: "per-client";q=1;w=86400, "concurrency";q=3"#)
        );
        let refused = curl(&[option, "-H", "X-Forwarded-For: 192.0.2.9", &url]).await;
        assert!(
            refused.starts_with(&format!("HTTP/{version} 429")),
            "{refused}"
        );
        assert!(refused.contains("\r\nretry-after: 8"));
        assert!(refused.ends_with(r#""violated-policies":["per-client"]}"#));
    }
}

#[tokio::test]
async fn a_bad_flag_is_an_error_that_shows_it() {
    let error = async |flag, value| {
        let flags = api_server::Flags::try_parse_from(["api_server", flag, value])?;
        flags.layer().await?;
        Ok::<_, Box<dyn std::error::Error>>(flags.listener().await?)
    };
    for (flag, value) in [
        ("--limit", "lots"),
        ("--limit", "0/s"),
        ("--concurrency", "0"),
        ("--concurrency", "-2"),
        ("--trusted-proxy", "10.0.0.0/40"),
        ("--listen", "127.0.0.1:99999"),
    ] {
        let error = error(flag, value).await.unwrap_err().to_string();
        assert!(error.contains(value), "{error}");
    }
}

#[tokio::test]
async fn plain_hyper_serves_and_calls_through_the_layers() {
    let (listener, address) = listen().await;
    let layer = Server::with([per_client(1)]).layer;
    tokio::spawn(async move {
        let (socket, peer) = listener.accept().await.unwrap();
        let service = ServiceBuilder::new()
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(peer);
                request
            })
            .layer(layer)
            .service(service_fn(async |_| {
                Ok::<_, Infallible>(Response::new(Body::empty()))
            }));
        let http1 = hyper::server::conn::http1::Builder::new();
        let service = TowerToHyperService::new(service);
        http1.serve_connection(TokioIo::new(socket), service).await
    });

    let client = crate::client::Client::with([per_host(per_minute(9))]);
    let hyper = client.layer.layer(Caller::new(Version::HTTP_11, address).0);
    let get = || {
        let request = Request::get(format!("http://{address}/"));
        hyper.clone().oneshot(request.body(Body::empty()).unwrap())
    };
    assert_eq!(get().await.unwrap().status(), 200);
    // The server said that nothing is left, so the client waits.
    let second = tokio::spawn(get());
    until(async || client.layer.stats("host").unwrap().queued == 1).await;
    client.clock.advance(MINUTE);
    assert_eq!(second.await.unwrap().unwrap().status(), 429);
}

fn reqwest_with(layer: &ClientLimitLayer, retries: u32) -> ClientWithMiddleware {
    let at_once = ExponentialBackoff::builder().retry_bounds(millis(0), millis(0));
    let retry = RetryTransientMiddleware::new_with_policy(at_once.build_with_max_retries(retries));
    let builder = ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap());
    match retries {
        0 => builder.with(layer.clone()).build(),
        _ => builder.with(retry).with(layer.clone()).build(),
    }
}

#[tokio::test]
async fn a_retry_by_reqwest_waits_as_long_as_the_server_asked() {
    let clock = ManualClock::new();
    let server = ServerLimitLayer::builder()
        .rule(site(1))
        .clock(clock.clone());
    let server = server.build().unwrap();
    let url = format!("http://{}/", serve(server.clone()).await);
    curl(&[&url]).await;

    let layer = ClientLimitLayer::builder().rule(per_host(per_minute(9)));
    let layer = layer.clock(clock.clone()).build().unwrap();
    let call = tokio::spawn(reqwest_with(&layer, 3).get(url).send());
    until(async || layer.stats("host").unwrap().queued == 1).await;
    clock.advance(MINUTE);
    assert_eq!(call.await.unwrap().unwrap().status(), 200);
    assert_eq!(server.stats("site").unwrap().rejected, 1);
}

#[tokio::test]
async fn reqwest_keeps_a_slot_for_the_body_and_loses_nothing_of_the_response() {
    let url = format!("http://{}/", start_api_server(&[]).await);
    let estimate = per_host(per_minute(9)).settle_later();
    let layer = crate::client::Client::with([slots(1), estimate]).layer;
    let client = reqwest_with(&layer, 0);

    let first = client.get(&url).send().await.unwrap();
    assert_eq!(first.url().as_str(), url);
    assert_eq!(first.content_length(), Some(6));
    assert!(first.remote_addr().is_some());
    Settlement::of(first.extensions())
        .settle("host", 1)
        .unwrap();
    let second = tokio::spawn(client.get(&url).send());
    until(async || layer.stats("slots").unwrap().queued == 1).await;
    assert_eq!(first.text().await.unwrap(), "hello\n");
    second.await.unwrap().unwrap();

    layer.close();
    let Err(reqwest_middleware::Error::Middleware(error)) = client.get(&url).send().await else {
        panic!("a closed layer sent a request");
    };
    assert!(error.is::<Rejection>());
}

#[tokio::test]
async fn a_key_among_reqwests_default_headers_is_an_error_that_names_the_fix() {
    let rule = Rule::new("account", Key::header("authorization"), per_minute(9));
    let headers = header_map(&[("authorization", "Bearer hush")]);
    let client = reqwest::Client::builder().default_headers(headers);
    let client = ClientBuilder::new(client.no_proxy().build().unwrap());
    let client = client.with(crate::client::Client::with([rule]).layer);
    let url = format!("http://{}/?hush", start_api_server(&[]).await);
    let error = client.build().get(url).send().await.unwrap_err();
    let message = format!("{error} {error:?}");
    assert!(message.contains("one authorization header"), "{message}");
    assert!(message.contains("default_headers") && !message.contains("hush"));
}

#[tokio::test]
async fn a_redirect_that_reqwest_follows_is_charged_too() {
    let (listener, address) = listen().await;
    let app = Router::new()
        .route("/", get(async || "hello"))
        .route("/old", get(async || Redirect::temporary("/")));
    tokio::spawn(axum::serve(listener, app).into_future());
    let layer = crate::client::Client::with([per_host(per_minute(3)).queue(1, secs(1))]).layer;
    let client = reqwest_with(&layer, 0);
    for (path, is_sent) in [("/old", true), ("/?a b#c", true), ("/", false)] {
        let response = client.get(format!("http://{address}{path}")).send().await;
        assert_eq!(response.is_ok(), is_sent, "{path}");
    }
}
