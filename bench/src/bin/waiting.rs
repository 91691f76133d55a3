//! Requests that have to wait: hand-off, pacing, and long queues.

use std::future::{pending, ready};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use futures_executor::block_on;
use permitbook::Limit;
use permitbook_bench::subjects::{
    Acquire, RateConfig, TryAcquire, create_limiter, poll, pseudo_random_index,
};
use permitbook_bench::{
    Bench, Candidate, Outcome, Row, batches, calls, pin_current_thread, trials,
};
use throttle_net::Bulkhead;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::yield_now;

const BUCKET_CONFIG: RateConfig = RateConfig::new(50, Duration::from_millis(10));
const WAITERS: u32 = 5000;

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    hand_offs(&mut bench);
    pacing(&mut bench);
    long_queues(&mut bench);
    bench.finish();
}

/// A runtime whose workers are pinned to the same cores as every other candidate's.
fn create_runtime(threads: usize) -> Runtime {
    let started_count = AtomicUsize::new(0);
    Builder::new_multi_thread()
        .worker_threads(threads)
        .on_thread_start(move || pin_current_thread(started_count.fetch_add(1, Relaxed)))
        .enable_time()
        .build()
        .expect("a runtime can start")
}

/// Runs `tasks` tasks that each take `iterations` permits in sequence, and do `work` under each.
fn run_tasks<W: Future<Output = ()> + Send + 'static>(
    runtime: &Runtime,
    subject: impl Acquire,
    (tasks, iterations): (u32, u32),
    work: fn() -> W,
) {
    let subject = Arc::new(subject);
    let spawn = move |_| {
        let subject = Arc::clone(&subject);
        tokio::spawn(async move {
            for _ in 0..iterations {
                assert!(subject.with_permit(work()).await, "a waiter was refused");
            }
        })
    };
    // Spawned from a worker, so that this thread sleeps and the row's thread count is true.
    let all = runtime.spawn(async move {
        for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
            task.await.expect("a task panicked");
        }
    });
    runtime.block_on(all).expect("a task panicked");
}

fn hand_offs(bench: &mut Bench) {
    bench.section("Hand-off");
    for (permits, threads) in [(3, 1), (3, 2), (61, 2)] {
        bench.row(&format!("997 tasks on {permits} permits"), threads, || {
            Row::new(tasks(threads, move || {
                create_limiter(Limit::concurrency(permits.into()))
            }))
            .peer(
                "tokio",
                tasks(threads, move || Semaphore::new(permits as usize)),
            )
            .reference(
                "throttle-net",
                tasks(threads, move || Bulkhead::new(permits)),
            )
            .target(1.0)
        });
    }
    bench.row("blocked threads on 3 permits", 8, || {
        let (ours, tokio) = (create_limiter(Limit::concurrency(3)), Semaphore::new(3));
        let ours = move |_| {
            ours.acquire(1)
                .wait()
                .map(|_lease| thread::yield_now())
                .is_ok()
        };
        let tokio = move |_| {
            block_on(tokio.acquire())
                .map(|_lease| thread::yield_now())
                .is_ok()
        };
        Row::new(calls(Outcome::Granted, ours))
            .peer("tokio", calls(Outcome::Granted, tokio))
            .round_duration(Duration::from_millis(40))
            .target(1.0)
    });
}

/// Each task yields while it holds its permit, so that the others queue.
fn tasks<S: Acquire>(threads: usize, build: impl Fn() -> S + 'static) -> Candidate<'static> {
    let (runtime, size @ (tasks, iterations)) = (create_runtime(threads), (997, 60));
    trials(move || {
        let start = Instant::now();
        run_tasks(&runtime, build(), size, yield_now);
        start.elapsed().as_nanos() as f64 / f64::from(tasks * iterations)
    })
}

fn pacing(bench: &mut Bench) {
    bench.section("5,000 waiters on a bucket of 50 per 10 ms");
    let rounds = if bench.is_quick() { 1 } else { 3 };
    let ours = |config: RateConfig| create_limiter(config.token_bucket());
    bench.row("CPU time of the process", 2, || {
        let cpu = |run: Paced| run.cpu.as_secs_f64() * 1000.0;
        Row::new(paced(ours, cpu))
            .peer("governor", paced(RateConfig::governor, cpu))
            .peer("leaky-bucket", paced(RateConfig::leaky_bucket, cpu))
            .peer("rate-net", paced(RateConfig::rate_net, cpu))
            .peer("throttle-net", paced(RateConfig::throttle_net, cpu))
            .target_against("leaky-bucket", 1.0)
            .unit("ms")
            .rounds(rounds)
    });
    bench.row(
        "time until the last is served; the ideal is 990 ms",
        2,
        || {
            let wall = |run: Paced| run.wall.as_secs_f64() * 1000.0;
            Row::new(paced(ours, wall))
                .reference("governor", paced(RateConfig::governor, wall))
                .reference("leaky-bucket", paced(RateConfig::leaky_bucket, wall))
                .at_most(1009.8)
                .unit("ms")
                .rounds(rounds)
        },
    );
}

struct Paced {
    cpu: Duration,
    wall: Duration,
}

fn paced<S: Acquire>(build: fn(RateConfig) -> S, cost: fn(Paced) -> f64) -> Candidate<'static> {
    let runtime = create_runtime(2);
    // governor calibrates its clock when the first limiter is built.
    drop(build(BUCKET_CONFIG));
    trials(move || {
        let (cpu, wall) = (ProcessTime::now(), Instant::now());
        run_tasks(&runtime, build(BUCKET_CONFIG), (WAITERS, 1), || ready(()));
        let (cpu, wall) = (cpu.elapsed(), wall.elapsed());
        let ideal = BUCKET_CONFIG.per * (WAITERS - BUCKET_CONFIG.burst as u32)
            / BUCKET_CONFIG.permits as u32;
        assert!(wall > ideal.mul_f64(0.98), "the waiters were not paced");
        cost(Paced { cpu, wall })
    })
}

fn long_queues(bench: &mut Bench) {
    bench.section("Long queues");
    let lengths = [(100, "100"), (3163, "3,163"), (100_000, "100,000")];
    let one_slot = || (create_limiter(Limit::concurrency(1)), Semaphore::new(1));
    for (length, label) in lengths {
        let (ours, tokio) = one_slot();
        bench.row(
            &format!("serve the first of {label}, and join at the back"),
            1,
            || {
                Row::new(serve(&ours, length))
                    .peer("tokio", serve(&tokio, length))
                    .target(1.0)
            },
        );
    }
    for (length, label) in lengths {
        let (ours, tokio) = one_slot();
        ours.consume_permits(1);
        tokio.consume_permits(1);
        bench.row(
            &format!("drop any of {label}, and join at the back"),
            1,
            || {
                Row::new(cancel_and_enqueue(length, || ours.acquire(1)))
                    .peer("tokio", cancel_and_enqueue(length, || tokio.acquire()))
                    .target(1.0)
            },
        );
    }
    let runtime = create_runtime(1);
    let _timers = runtime.enter();
    for (length, label) in lengths {
        let (ours, peer) = (
            create_limiter(RateConfig::LOW_RATE.token_bucket()),
            RateConfig::LOW_RATE.leaky_bucket(),
        );
        ours.consume_permits(RateConfig::LOW_RATE.burst as u32);
        peer.consume_permits(RateConfig::LOW_RATE.burst as u32);
        let timeout = RateConfig::LOW_RATE.per * 2;
        bench.row(
            &format!("drop any of {label} with timeouts on a bucket, and join"),
            1,
            || {
                let theirs = || tokio::time::timeout(timeout, peer.acquire_one());
                Row::new(cancel_and_enqueue(length, || {
                    ours.acquire(1).timeout(timeout)
                }))
                .peer("leaky-bucket", cancel_and_enqueue(length, theirs))
                .target(1.0)
            },
        );
    }
}

/// Waiters polled by hand, so that the cost is the queue's and not an executor's.
fn queue<F: Future>(length: u64, join: impl Fn() -> F) -> Vec<Pin<Box<F>>> {
    let mut waiters: Vec<_> = (0..length).map(|_| Box::pin(join())).collect();
    for waiter in &mut waiters {
        assert!(
            poll(waiter.as_mut()).is_pending(),
            "a request did not queue"
        );
    }
    waiters
}

fn replace<F: Future>(waiter: &mut Pin<Box<F>>, request: F) {
    waiter.set(request);
    assert!(
        poll(waiter.as_mut()).is_pending(),
        "a request did not queue"
    );
}

fn serve(subject: &impl Acquire, length: u64) -> Candidate<'_> {
    let join = || subject.with_permit(ready(()));
    let holder = queue(1, || subject.with_permit(pending()));
    let mut waiters = queue(length, join);
    drop(holder);
    let mut first = 0;
    batches(move |count| {
        for _ in 0..count {
            assert_eq!(poll(waiters[first].as_mut()), Poll::Ready(true));
            replace(&mut waiters[first], join());
            first = if first + 1 == waiters.len() {
                0
            } else {
                first + 1
            };
        }
    })
}

fn cancel_and_enqueue<'a, F: Future + 'a>(length: u64, join: impl Fn() -> F + 'a) -> Candidate<'a> {
    let (mut waiters, mut index) = (queue(length, &join), 0);
    batches(move |count| {
        for _ in 0..count {
            index += 1;
            replace(
                &mut waiters[pseudo_random_index(index, length) as usize],
                join(),
            );
        }
    })
}
