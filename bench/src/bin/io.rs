//! Throttled copies beside async-speed-limit: CPU per byte, and how closely the rate is kept.
//!
//! The bytes go from memory to nowhere, so that the limiter's share of the cost is as large as it
//! can be. Both candidates have their default burst, which is 100 ms' worth.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use async_speed_limit::clock::{Clock, StandardClock};
use cpu_time::ProcessTime;
use permitbook::io::Throttled;
use permitbook::{Limit, Limiter};
use permitbook_bench::{Bench, Candidate, Row, trials};
use tokio::io::{AsyncReadExt, AsyncWrite, BufReader};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

type Peer = async_speed_limit::Limiter;

const MB: u64 = 1_000_000;
const NEVER_REACHED: u64 = 10_000_000 * MB;

#[derive(Clone, Copy)]
struct Transfer {
    bytes_a_second: u64,
    bytes: u64,
    streams: u64,
    buffer: usize,
}

impl Transfer {
    fn limit(self) -> Limit {
        format!("{}B/s", self.bytes_a_second).parse().unwrap()
    }

    /// A row of `ours` and the peer. At a rate that is reached, most of the cost is waking up.
    fn row<'a>(self, ours: impl Fn(Limiter) + 'a, theirs: impl Fn(Peer) + Copy + 'a) -> Row<'a> {
        let peer = |step_ms| {
            let mut builder = Peer::builder(self.bytes_a_second as f64);
            builder.min_wait(Duration::from_millis(step_ms));
            self.cpu(move || theirs(builder.build()))
        };
        let ours = self.cpu(move || ours(Limiter::new(self.limit()).unwrap()));
        let row = Row::new(ours).unit("ns/kB").target(1.0);
        let row = row.peer("async-speed-limit", peer(100));
        match self.bytes_a_second {
            NEVER_REACHED => row,
            _ => row.reference("in our 50 ms steps", peer(50)).rounds(3),
        }
    }

    fn on_tokio<W>(self, runtime: &Runtime, writer: impl Fn() -> W)
    where
        W: AsyncWrite + Unpin + Send + 'static,
    {
        let each = self.bytes / self.streams;
        runtime.block_on(async {
            let mut copies = JoinSet::new();
            for _ in 0..self.streams {
                let source = tokio::io::repeat(7).take(each);
                let (mut source, mut sink) =
                    (BufReader::with_capacity(self.buffer, source), writer());
                copies.spawn(async move { tokio::io::copy_buf(&mut source, &mut sink).await });
            }
            for copied in copies.join_all().await {
                assert_eq!(copied.unwrap(), each);
            }
        });
    }

    fn on_this_thread(self, mut writer: impl Write) {
        let mut buffer = vec![0; self.buffer];
        for round in 0..self.bytes / self.buffer as u64 {
            buffer.fill(round as u8);
            writer.write_all(std::hint::black_box(&buffer)).unwrap();
        }
    }

    /// Counts the whole process, since both candidates have a timer thread.
    fn cpu<'a>(self, mut copy: impl FnMut() + 'a) -> Candidate<'a> {
        trials(move || {
            let start = ProcessTime::now();
            copy();
            start.elapsed().as_nanos() as f64 / (self.bytes / 1_000) as f64
        })
    }
}

/// The peer has no `std::io` wrapper, and offers this call for writing one.
struct BlockingPeer(Peer);

impl Write for BlockingPeer {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        let written = io::sink().write(buf)?;
        self.0.blocking_consume(written);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn async_row(runtime: &Runtime, transfer: Transfer) -> Row<'_> {
    let sink = tokio::io::sink;
    transfer.row(
        move |ours| transfer.on_tokio(runtime, || Throttled::new(sink(), ours.clone())),
        move |peer| transfer.on_tokio(runtime, || peer.clone().limit(sink())),
    )
}

fn blocking_row(transfer: Transfer) -> Row<'static> {
    transfer.row(
        move |ours| transfer.on_this_thread(Throttled::new(io::sink(), ours)),
        move |peer| transfer.on_this_thread(BlockingPeer(peer)),
    )
}

/// How far the rate reached is from the one set, starting with no burst saved.
fn error_row(runtime: &Runtime, transfer: Transfer) -> Row<'_> {
    let error = trials(move || {
        let start = Instant::now();
        let limiter = Limiter::new(transfer.limit().starting_with(0)).unwrap();
        transfer.on_tokio(runtime, || {
            Throttled::new(tokio::io::sink(), limiter.clone())
        });
        let reached = transfer.bytes as f64 / start.elapsed().as_secs_f64();
        (reached / transfer.bytes_a_second as f64 - 1.0).abs() * 100.0
    });
    Row::new(error).unit("%").rounds(1).at_most(1.0)
}

/// Starts the peer's timer thread before any row is pinned, as `Bench::from_args` starts ours.
fn start_peer_timer_thread() {
    futures_executor::block_on(StandardClock.sleep(Duration::from_millis(1)));
}

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    start_peer_timer_thread();
    let runtime = &Builder::new_current_thread().build().unwrap();
    let transfer = |bytes_a_second, bytes, streams, buffer| Transfer {
        bytes_a_second,
        bytes,
        streams,
        buffer,
    };

    bench.section("Throttled copy: CPU per byte");
    for (work, transfer) in [
        (
            "limit not reached, 512 B buffer",
            transfer(NEVER_REACHED, 100 * MB, 1, 512),
        ),
        (
            "limit not reached, 8 KiB buffer",
            transfer(NEVER_REACHED, 1_000 * MB, 1, 8_192),
        ),
        (
            "1 GB/s, 8 KiB buffer",
            transfer(1_000 * MB, 600 * MB, 1, 8_192),
        ),
        (
            "1 GB/s, 16 streams",
            transfer(1_000 * MB, 600 * MB, 16, 8_192),
        ),
        ("10 MB/s, 8 KiB buffer", transfer(10 * MB, 6 * MB, 1, 8_192)),
    ] {
        bench.row(&format!("tokio, {work}"), 1, || {
            async_row(runtime, transfer)
        });
        if transfer.streams == 1 {
            bench.row(&format!("blocking, {work}"), 1, || blocking_row(transfer));
        }
    }

    bench.section("Throttled copy: distance from the set rate");
    for (work, transfer) in [
        (
            "1.5 MB/s for 6 s",
            transfer(1_500_000, 9_012_345, 1, 65_536),
        ),
        (
            "1 GB/s for 6 s, 16 streams",
            transfer(1_000 * MB, 6_013 * MB, 16, 8_192),
        ),
    ] {
        bench.row(work, 1, || error_row(runtime, transfer));
    }
    bench.finish();
}
