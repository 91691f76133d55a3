//! A CPU-bound axum server under three times its capacity, with each kind of concurrency rule.
//!
//! The server has its own runtime, and two worker threads that compute. Requests arrive on loopback
//! at a fixed rate, and one is useful only if its response comes before its timeout.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::Uri;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use permitbook::Limit;
use permitbook_bench::{Bench, Row, measured};
use permitbook_http::{Key, Rule, ServerLimitLayer, Slot};
use tokio::runtime::Builder;

const WORKERS: u32 = 2;
/// The CPU time of one request.
const WORK: Duration = Duration::from_millis(10);
const LOAD_FACTOR: u32 = 3;
const CLIENT_TIMEOUT: Duration = Duration::from_millis(100);
const WARM_UP: Duration = Duration::from_secs(3);
const DURATION: Duration = Duration::from_secs(6);

async fn compute(slot: Slot) {
    let job = tokio::task::spawn_blocking(move || {
        let (_slot, start) = (slot, cpu_time::ThreadTime::now());
        while start.elapsed() < WORK {
            black_box((0..10_000_u64).map(black_box).sum::<u64>());
        }
    });
    job.await.unwrap();
}

/// Returns the sorted latencies of the useful responses after the warm-up.
async fn offer_load(uri: Uri) -> Vec<Duration> {
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let latencies = Arc::new(Mutex::new(Vec::new()));
    let mut arrivals = tokio::time::interval(WORK / WORKERS / LOAD_FACTOR);
    let start = Instant::now();
    while start.elapsed() < WARM_UP + DURATION {
        arrivals.tick().await;
        let (call, latencies, sent_at) =
            (client.get(uri.clone()), latencies.clone(), Instant::now());
        tokio::spawn(tokio::time::timeout(CLIENT_TIMEOUT, async move {
            let response = call.await.expect("the server can be reached");
            let is_useful = response.status().is_success() && start.elapsed() > WARM_UP;
            response.collect().await.unwrap();
            latencies
                .lock()
                .unwrap()
                .extend(is_useful.then(|| sent_at.elapsed()));
        }));
    }
    let mut latencies = std::mem::take(&mut *latencies.lock().unwrap());
    latencies.sort();
    latencies
}

fn run_server(limit: Limit) -> Vec<Duration> {
    let layer = ServerLimitLayer::builder().rule(Rule::new("load", Key::overall(), limit));
    let app = Router::new().route("/", axum::routing::get(compute));
    let app = app.layer(layer.build().unwrap());
    let mut server = Builder::new_multi_thread();
    let server = server
        .worker_threads(1)
        .max_blocking_threads(WORKERS as usize);
    let server = server.enable_all().build().unwrap();
    let listener = server
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let uri = format!("http://{}/", listener.local_addr().unwrap())
        .parse()
        .unwrap();
    server.spawn(async { axum::serve(listener, app).await });
    let client = Builder::new_current_thread().enable_all().build().unwrap();
    client.block_on(offer_load(uri))
}

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    bench.section("CPU-bound HTTP server under three times its capacity");
    for limit in ["adaptive", "4 at a time", "100 at a time"] {
        let latencies = std::cell::LazyCell::new(|| run_server(limit.parse().unwrap()));
        bench.row(&format!("{limit}: goodput lost"), 1, || {
            let useful_share = latencies.len() as f64 * WORK.div_duration_f64(DURATION * WORKERS);
            Row::new(measured(100.0 - 100.0 * useful_share)).unit("%")
        });
        bench.row(
            &format!("{limit}: median latency, or the timeout"),
            1,
            || {
                let median = latencies
                    .get(latencies.len() / 2)
                    .unwrap_or(&CLIENT_TIMEOUT);
                Row::new(measured(median.as_secs_f64() * 1e3)).unit("ms")
            },
        );
    }
    bench.finish();
}
