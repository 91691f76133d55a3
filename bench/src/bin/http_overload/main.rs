//! One server under ten times its capacity, with and without a concurrency rule.
//!
//! The server is a child process, so that its memory can be read. Requests arrive at a fixed pace
//! however it copes, and one is useful only if its client is still waiting when the answer comes.

mod plot;
mod server;

use std::cell::LazyCell;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::http::Uri;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use permitbook_bench::{Bench, Row, measured};
use tokio::time::{Instant, interval_at, timeout};

use server::CAPACITY;

const PATIENCE: Duration = Duration::from_millis(400);
const SAMPLE: Duration = Duration::from_millis(500);
/// The samples taken under overload. Before and after, the load is half of the capacity.
const OVERLOAD: std::ops::Range<usize> = 4..24;
const SAMPLES: usize = 32;

struct Sample {
    useful_per_second: f64,
    megabytes: f64,
}

fn resident_megabytes(process: u32) -> f64 {
    let mut ps = Command::new("ps");
    let output = ps.args(["-o", "rss=", "-p", &process.to_string()]).output();
    let kibibytes = String::from_utf8(output.expect("ps runs").stdout).unwrap();
    kibibytes.trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

async fn offer_load(uri: Uri, process: u32) -> Vec<Sample> {
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let useful = Arc::new(AtomicU64::new(0));
    let (start, mut samples) = (Instant::now(), Vec::new());
    for sample in 0..SAMPLES {
        let overloaded = OVERLOAD.contains(&sample);
        let gap = Duration::from_secs(1)
            / if overloaded {
                CAPACITY * 10
            } else {
                CAPACITY / 2
            };
        let from = start + SAMPLE * sample as u32;
        let mut arrivals = interval_at(from, gap);
        while arrivals.tick().await < from + SAMPLE {
            let (call, useful) = (client.get(uri.clone()), useful.clone());
            tokio::spawn(timeout(PATIENCE, async move {
                let response = call.await.expect("the server can be reached");
                let served = response.status().is_success();
                response.collect().await.unwrap();
                useful.fetch_add(served.into(), Relaxed);
            }));
        }
        let useful_per_second = useful.swap(0, Relaxed) as f64 / SAMPLE.as_secs_f64();
        samples.push(tokio::task::spawn_blocking(move || Sample {
            useful_per_second,
            megabytes: resident_megabytes(process),
        }));
    }
    futures_util::future::try_join_all(samples).await.unwrap()
}

fn run(mode: &str) -> Vec<Sample> {
    let mut server = Command::new(std::env::current_exe().unwrap());
    let server = server.args(["--serve", mode]).stdin(Stdio::piped());
    let mut server = server.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let uri = lines.next().unwrap().unwrap().parse().unwrap();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    let samples = runtime.block_on(offer_load(uri, server.id()));
    // Waiting closes its input, which ends it.
    server.wait().unwrap();
    samples
}

fn capacity_lost(samples: &[Sample]) -> f64 {
    let useful: f64 = samples[OVERLOAD].iter().map(|s| s.useful_per_second).sum();
    100.0 - 100.0 * useful / OVERLOAD.len() as f64 / f64::from(CAPACITY)
}

/// From the end of the first second of overload, by when any bounded queue is full.
fn memory_growth(samples: &[Sample]) -> f64 {
    samples[OVERLOAD.end - 1].megabytes - samples[OVERLOAD.start + 1].megabytes
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, mode] = &arguments[..]
        && flag == "--serve"
    {
        return server::run(mode == "protected");
    }
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    bench.section("HTTP server under ten times its capacity");
    let runs = LazyCell::new(|| ["protected", "unprotected"].map(run));
    let row = |cost: fn(&[Sample]) -> f64| {
        let [protected, unprotected] = runs.each_ref().map(|run| measured(cost(run)));
        Row::new(protected).reference("unprotected", unprotected)
    };
    bench.row("goodput lost", 1, || row(capacity_lost).unit("%"));
    bench.row("memory growth", 1, || row(memory_growth).unit("MB"));
    if arguments.iter().any(|argument| argument == "--write") {
        plot::draw(&runs).expect("the plot can be written");
    }
    bench.finish();
}
