//! Services that are polled by hand, and servers on loopback.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use axum::body::Body;
use clap::Parser;
use futures_util::FutureExt;
use http::{HeaderMap, Request, Response, request};
use http_body_util::BodyExt;
use permitbook::{Limit, ManualClock};
use permitbook_http::{Key, ResponseBody, Rule, ServerLimitBuilder, ServerLimitLayer};
use tower::{Layer, ServiceExt, service_fn};

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/api_server.rs"]
pub mod api_server;

pub type Reply = Response<ResponseBody<Body>>;
pub type Pending<T = Reply> = Pin<Box<dyn Future<Output = T> + Send>>;

pub const MINUTE: Duration = Duration::from_secs(60);

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn per_minute(limit: u64) -> Limit {
    Limit::fixed_window(limit, MINUTE)
}

pub fn per_client(limit: u64) -> Rule {
    Rule::new("client", Key::address(), per_minute(limit))
}

pub fn site(limit: u64) -> Rule {
    Rule::new("site", Key::overall(), per_minute(limit))
}

pub fn slots(limit: u64) -> Rule {
    Rule::new("slots", Key::overall(), Limit::concurrency(limit))
}

/// A request that arrives from `peer`.
pub fn from(peer: &str) -> request::Builder {
    Request::builder().extension(SocketAddr::new(peer.parse().unwrap(), 40_000))
}

pub fn alice() -> request::Builder {
    from("192.0.2.1")
}

pub fn bob() -> request::Builder {
    from("192.0.2.2")
}

/// A server layer on a manual clock, in front of a handler that says hello.
pub struct Server {
    pub layer: ServerLimitLayer,
    pub clock: ManualClock,
}

impl Server {
    pub fn with(rules: impl IntoIterator<Item = Rule>) -> Self {
        Self::of(ServerLimitLayer::builder().rules(rules))
    }

    pub fn of(builder: ServerLimitBuilder) -> Self {
        let clock = ManualClock::new();
        let layer = builder.clock(clock.clone()).build().unwrap();
        Self { layer, clock }
    }

    /// The handler hands the request's extensions back with its response.
    pub fn start(&self, request: request::Builder) -> Pending {
        let hello = service_fn(async |request: Request<()>| {
            let mut response = Response::new(Body::from("hello"));
            *response.extensions_mut() = request.into_parts().0.extensions;
            Ok::<_, Infallible>(response)
        });
        let call = self.layer.layer(hello).oneshot(request.body(()).unwrap());
        Box::pin(call.map(Result::unwrap))
    }

    /// Starts a request that has to wait.
    #[track_caller]
    pub fn queue(&self, request: request::Builder) -> Pending {
        let mut pending = self.start(request);
        assert!(poll(&mut pending).is_none(), "the request did not wait");
        pending
    }

    #[track_caller]
    pub fn send(&self, request: request::Builder) -> Reply {
        poll(&mut self.start(request)).expect("the request waits")
    }

    #[track_caller]
    pub fn status(&self, request: request::Builder) -> u16 {
        self.send(request).status().as_u16()
    }

    /// How many of `tries` requests pass.
    pub fn passes(&self, tries: usize, request: impl Fn() -> request::Builder) -> usize {
        (0..tries).filter(|_| self.status(request()) == 200).count()
    }
}

pub fn poll<T>(pending: &mut Pending<T>) -> Option<T> {
    pending.now_or_never()
}

/// All the lines of a header, joined. Empty if there are none.
pub fn header<B>(response: &Response<B>, name: &str) -> String {
    let lines = response.headers().get_all(name).iter();
    let lines: Vec<_> = lines.map(|line| line.to_str().unwrap()).collect();
    lines.join(", ")
}

pub fn header_map(headers: &[(&str, &str)]) -> HeaderMap {
    let parse = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    headers.iter().map(parse).collect()
}

pub fn text(reply: Reply) -> String {
    let body = reply.into_body().collect().now_or_never().unwrap().unwrap();
    String::from_utf8(body.to_bytes().into()).unwrap()
}

pub fn problem(reply: Reply) -> serde_json::Value {
    assert_eq!(header(&reply, "content-type"), "application/problem+json");
    serde_json::from_str(&text(reply)).unwrap()
}

/// Waits for something that another task or process will bring about.
pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(millis(2)).await;
        }
    };
    let outcome = tokio::time::timeout(secs(120), wait).await;
    outcome.expect("the condition never came true");
}

/// Runs the example on a free port until the test's runtime ends.
pub async fn start_api_server(flags: &[&str]) -> SocketAddr {
    let flags = [&["api_server", "--listen", "127.0.0.1:0"], flags].concat();
    let flags = api_server::Flags::try_parse_from(flags).unwrap();
    serve(flags.layer().await.unwrap()).await
}

/// Serves the example's routes behind `layer`.
pub async fn serve(layer: ServerLimitLayer) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(api_server::serve(listener, layer));
    address
}

pub async fn listen() -> (tokio::net::TcpListener, SocketAddr) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// The response as curl prints it, with its head.
pub async fn curl(arguments: &[&str]) -> String {
    let mut curl = tokio::process::Command::new("curl");
    curl.args(["--disable", "--silent", "--include", "--noproxy", "*"]);
    let output = curl.args(arguments).output().await;
    String::from_utf8(output.expect("these tests need curl").stdout).unwrap()
}

/// Everything that is logged on this thread during `run`, at any level.
pub fn logs_of(run: impl FnOnce()) -> String {
    // With one subscriber alone, tracing would cache "nobody listens" from other tests' threads.
    static SECOND_SUBSCRIBER: Once = Once::new();
    SECOND_SUBSCRIBER.call_once(|| tracing_subscriber::fmt().with_writer(io::sink).init());

    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(move || writer.clone());
    tracing::subscriber::with_default(subscriber.finish(), run);
    String::from_utf8(log.0.lock().unwrap().clone()).unwrap()
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Parses the `[[rules]]` of a TOML document.
pub fn try_parse_rules(text: &str) -> Result<Vec<Rule>, toml::de::Error> {
    #[derive(serde::Deserialize)]
    struct RuleFile {
        rules: Vec<Rule>,
    }
    toml::from_str(text).map(|file: RuleFile| file.rules)
}

/// Parses one rule named `api` from its other fields, which are separated by semicolons.
#[track_caller]
pub fn parse_rule(fields: &str) -> Rule {
    try_parse_rule(fields).unwrap()
}

pub fn try_parse_rule(fields: &str) -> Result<Rule, toml::de::Error> {
    let text = format!("[[rules]]\nname = 'api'\n{}", fields.replace("; ", "\n"));
    try_parse_rules(&text).map(|mut rules| rules.remove(0))
}

#[track_caller]
pub fn parse_limit(text: &str) -> Limit {
    text.parse().unwrap()
}

#[track_caller]
pub fn expect_ready<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("the future is pending")
}

pub fn in_tier(name: &'static str) -> impl Fn() -> request::Builder {
    move || alice().extension(permitbook_http::TierName::new(name))
}

/// Returns the status of `request` from an axum `router`.
pub fn get_router_status(router: &axum::Router, request: request::Builder) -> u16 {
    let call = router.clone().oneshot(request.body(Body::empty()).unwrap());
    expect_ready(call).unwrap().status().as_u16()
}
