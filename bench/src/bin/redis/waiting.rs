//! Waiters in two clients, each with a thread and connections of its own, as two processes have.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use permitbook::Limit;
use permitbook_bench::{Bench, Row, measured};
use permitbook_redis::{Redis, SharedLimiter};
use permitbook_test_servers::Server;

use crate::read_cpu_seconds;

const HAND_OFF_COUNT: usize = 500;
const HELD_KEY_COUNT: u32 = 1000;
/// Three heartbeats, and one renewal of the leases.
const IDLE_DURATION: Duration = Duration::from_secs(6);

pub fn measure_waiting(bench: &mut Bench, server: &Server) {
    bench.section("Redis: waiting");
    let work = "median time from a release to the grant of another client's waiter";
    bench.row(work, 1, || {
        Row::new(measured(time_hand_off(server)))
            .unit("µs")
            .at_most(2000.0)
    });
    let work = "Redis's CPU with 1,000 waiters on 1,000 held concurrency keys";
    bench.row(work, 1, || {
        Row::new(measured(measure_idle_cpu(server)))
            .unit("% of a core")
            .at_most(2.0)
    });
}

/// Runs `client` on a runtime of its own, with a limiter of one permit for each key.
fn run_client<T>(server: &Server, name: &str, client: impl AsyncFnOnce(SharedLimiter) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let redis = Redis::server(server.url()).build().unwrap();
    let limiter = SharedLimiter::new(&redis, name, Limit::concurrency(1)).unwrap();
    runtime.unwrap().block_on(client(limiter))
}

fn time_hand_off(server: &Server) -> f64 {
    let (sender, receiver) = mpsc::channel();
    let take_turns = async |limiter: SharedLimiter| {
        for _ in 0..HAND_OFF_COUNT / 2 {
            let lease = limiter.acquire("", 1).await.unwrap();
            let granted_at = Instant::now();
            // Long enough for the other client to join the queue.
            tokio::time::sleep(Duration::from_millis(2)).await;
            sender
                .send((std::thread::current().id(), granted_at, Instant::now()))
                .unwrap();
            lease.release().await.unwrap();
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| run_client(server, "hand-off", take_turns));
        }
    });
    let turns: Vec<_> = receiver.try_iter().collect();
    let hand_offs = turns
        .array_windows()
        .filter(|[earlier, later]| earlier.0 != later.0);
    let mut delays: Vec<_> = hand_offs
        .map(|[earlier, later]| later.1 - earlier.2)
        .collect();
    assert!(
        delays.len() > HAND_OFF_COUNT * 9 / 10,
        "the clients must alternate"
    );
    delays.sort();
    delays[delays.len() / 2].as_secs_f64() * 1e6
}

fn measure_idle_cpu(server: &Server) -> f64 {
    run_client(server, "idle", async |limiter| {
        let keys = || (0..HELD_KEY_COUNT).map(u32::to_le_bytes);
        let leases = join_all(keys().map(|key| limiter.try_acquire(key, 1))).await;
        assert!(leases.iter().all(Result::is_ok));
        keys().for_each(|key| drop(tokio::spawn(limiter.acquire(key, 1))));
        tokio::time::sleep(Duration::from_millis(500)).await;

        let before = read_cpu_seconds(server);
        tokio::time::sleep(IDLE_DURATION).await;
        assert_eq!(limiter.stats().queued, u64::from(HELD_KEY_COUNT));
        (read_cpu_seconds(server) - before) / IDLE_DURATION.as_secs_f64() * 100.0
    })
}
