//! The other ways into a `Limiter`, where nobody has to wait: await, wait, owned and reserved.

use std::future::ready;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use futures_executor::block_on;
use permitbook::{CancelToken, Limit, Limiter, Order};
use permitbook_bench::Outcome::{Granted, Refused};
use permitbook_bench::subjects::{
    Acquire, CandidateSet, RateConfig, TryAcquire, create_limiter, expect_ready, is_granted,
};
use permitbook_bench::{Bench, Candidate, Outcome, Row, calls};
use throttle_net::Bulkhead;
use tokio::sync::Semaphore;

const TIMEOUT: Duration = Duration::from_secs(5);
const SLOTS: u32 = 1009;
const FULL_BURST: u32 = RateConfig::LOW_RATE.burst as u32;

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    awaiting(&mut bench);
    blocking(&mut bench);
    owned(&mut bench);
    reservations(&mut bench);
    bench.finish();
}

fn bucket() -> Limiter {
    create_limiter(RateConfig::HIGH_RATE.token_bucket())
}

fn slots() -> Limiter {
    create_limiter(Limit::concurrency(SLOTS.into()))
}

fn grants<S: Sync + 'static>(
    subject: S,
    call: impl Fn(&S) -> bool + Sync + 'static,
) -> Candidate<'static> {
    calls(Granted, move |_| call(&subject))
}

fn awaits(subject: impl Acquire) -> Candidate<'static> {
    grants(subject, |subject| {
        expect_ready(subject.with_permit(ready(())))
    })
}

/// A waiting call that is refused for want of room to queue, beside calls that never wait.
fn queue_full(bench: &mut Bench, call: impl Fn(&Limiter, u32) -> bool + Copy + Sync + 'static) {
    let candidates = CandidateSet::new(Refused, FULL_BURST);
    let ours = |limit| {
        let no_queue = Limiter::builder(limit).queue(0, Order::OldestFirst).build();
        Row::new(candidates.build_candidate_with(no_queue.expect("the limit is valid"), call))
    };
    bench.on_1_and_2("refusal: token bucket, queue full", || {
        ours(RateConfig::LOW_RATE.token_bucket())
            .baseline(
                "governor check",
                candidates.build_candidate(RateConfig::LOW_RATE.governor()),
            )
            .target(1.0)
    });
    bench.on_1_and_2("refusal: concurrency, queue full", || {
        ours(Limit::concurrency(FULL_BURST.into()))
            .baseline(
                "tokio try_acquire",
                candidates.build_candidate(Semaphore::new(FULL_BURST as usize)),
            )
            .baseline(
                "governor check",
                candidates.build_candidate(RateConfig::LOW_RATE.governor()),
            )
            .target_against("governor check", 1.0)
    });
}

/// Each of these gives up at once on a timeout that cannot be met.
fn with_timeout(outcome: Outcome, used_permits: u32, config: RateConfig) -> Row<'static> {
    let candidates = CandidateSet::new(outcome, used_permits);
    let ours = candidates.build_candidate_with(create_limiter(config.token_bucket()), |ours, _| {
        expect_ready(async { is_granted(ours.acquire(1).timeout(TIMEOUT).await) })
    });
    let rate_net = candidates.build_candidate_with(config.rate_net(), |peer, _| {
        expect_ready(async { peer.until_ready_within(TIMEOUT).await.is_allow() })
    });
    let throttle_net = candidates.build_candidate_with(config.throttle_net(), |peer, _| {
        expect_ready(async { peer.acquire_timeout(TIMEOUT).await.is_ok() })
    });
    Row::new(ours)
        .peer("rate-net", rate_net)
        .peer("throttle-net", throttle_net)
}

fn awaiting(bench: &mut Bench) {
    bench.section("Await");
    bench.on_1_and_2("grant: token bucket", || {
        Row::new(awaits(bucket()))
            .peer("governor", awaits(RateConfig::HIGH_RATE.governor()))
            .peer("rate-net", awaits(RateConfig::HIGH_RATE.rate_net()))
            .peer("throttle-net", awaits(RateConfig::HIGH_RATE.throttle_net()))
            .peer("leaky-bucket", awaits(RateConfig::HIGH_RATE.leaky_bucket()))
            .target_against_fastest(1.0)
    });
    bench.on_1_and_2("grant: concurrency", || {
        Row::new(awaits(slots()))
            .peer("tokio", awaits(Semaphore::new(SLOTS as usize)))
            .peer("throttle-net", awaits(Bulkhead::new(SLOTS)))
            .target_against_fastest(1.0)
    });
    bench.on_1_and_2("grant: token bucket, with a timeout", || {
        with_timeout(Granted, 0, RateConfig::HIGH_RATE).target_against_fastest(1.0)
    });
    bench.on_1_and_2("grant: token bucket, with a cancel token", || {
        let cancellable = grants((bucket(), CancelToken::new()), |(ours, token)| {
            expect_ready(async { is_granted(ours.acquire(1).cancel_on(token).await) })
        });
        Row::new(cancellable).baseline("ours without", awaits(bucket()))
    });
    bench.on_1_and_2("refusal: token bucket, timeout too short", || {
        with_timeout(Refused, FULL_BURST, RateConfig::LOW_RATE)
    });
    queue_full(bench, |ours, permits| {
        expect_ready(async { is_granted(ours.acquire(permits.into()).await) })
    });
}

fn blocking(bench: &mut Bench) {
    bench.section("Wait");
    let wait = |ours: &Limiter, permits: u32| is_granted(ours.acquire(permits.into()).wait());
    let candidates = CandidateSet::new(Granted, 0);
    // No peer blocks. On a timed one, a thread asks and sleeps only if it is refused.
    bench.on_1_and_2("grant: token bucket", || {
        candidates
            .compare_with_timed_peers(
                candidates.build_candidate_with(bucket(), wait),
                RateConfig::HIGH_RATE,
            )
            .target_against_fastest(1.0)
    });
    bench.on_1_and_2("grant: concurrency", || {
        Row::new(candidates.build_candidate_with(slots(), wait))
            .peer("tokio", blocks(Semaphore::new(SLOTS as usize)))
            .peer("throttle-net", blocks(Bulkhead::new(SLOTS)))
            .target_against_fastest(1.0)
    });
    queue_full(bench, wait);
}

fn blocks(subject: impl Acquire) -> Candidate<'static> {
    grants(subject, |subject| block_on(subject.with_permit(ready(()))))
}

fn owned(bench: &mut Bench) {
    bench.section("Owned forms");
    let lease = |ours: &Limiter| {
        is_granted(
            ours.try_acquire(1)
                .map(|lease| black_box(lease.into_owned())),
        )
    };
    let future =
        |ours: &Limiter| expect_ready(async { is_granted(ours.acquire(1).into_owned().await) });
    let semaphore = || Arc::new(Semaphore::new(SLOTS as usize));
    let bulkhead = || Arc::new(Bulkhead::new(SLOTS));
    bench.on_1_and_2("lease: token bucket", || {
        CandidateSet::new(Granted, 0)
            .compare_with_timed_peers(grants(bucket(), lease), RateConfig::HIGH_RATE)
            .target_against_fastest(1.0)
    });
    for (threads, target) in [(1, None), (2, Some(1.0))] {
        bench.row("lease: concurrency", threads, || {
            let tokio =
                |peer: &Arc<Semaphore>| peer.clone().try_acquire_owned().map(black_box).is_ok();
            let throttle_net =
                |peer: &Arc<Bulkhead>| peer.try_acquire_owned().map(black_box).is_some();
            Row::new(grants(slots(), lease))
                .peer("tokio", grants(semaphore(), tokio))
                .peer("throttle-net", grants(bulkhead(), throttle_net))
                .target(target)
        });
    }
    bench.on_1_and_2("future: token bucket", || {
        Row::new(grants(bucket(), future))
            .peer("governor", awaits_a_clone(RateConfig::HIGH_RATE.governor()))
            .peer("rate-net", awaits_a_clone(RateConfig::HIGH_RATE.rate_net()))
            .peer(
                "throttle-net",
                awaits_a_clone(RateConfig::HIGH_RATE.throttle_net()),
            )
            .target_against_fastest(1.0)
    });
    bench.on_1_and_2("future: concurrency", || {
        let tokio = |peer: &Arc<Semaphore>| {
            expect_ready(async { peer.clone().acquire_owned().await.is_ok() })
        };
        let throttle_net = |peer: &Arc<Bulkhead>| {
            expect_ready(async { peer.clone().acquire_owned().await.is_ok() })
        };
        Row::new(grants(slots(), future))
            .peer("tokio", grants(semaphore(), tokio))
            .peer("throttle-net", grants(bulkhead(), throttle_net))
            .target_against_fastest(1.0)
    });
}

/// How a `'static` future is had from a library with no owned form.
fn awaits_a_clone(subject: impl Acquire) -> Candidate<'static> {
    grants(Arc::new(subject), |subject| {
        expect_ready(subject.clone().with_permit(ready(())))
    })
}

fn reservations(bench: &mut Bench) {
    bench.section("Reservations");
    let settle = |ours: &Limiter, estimate: u32| {
        is_granted(ours.try_reserve(estimate.into()).map(|held| held.settle(1)))
    };
    let candidates = CandidateSet::new(Granted, 0);
    bench.on_1_and_2("reserve 3 and settle 1: token bucket", || {
        let candidates = candidates.with_weight(|_| 3);
        let refund = candidates.build_candidate_with(
            RateConfig::HIGH_RATE.throttle_net(),
            |peer, estimate| {
                peer.try_take(estimate)
                    .then(|| peer.refund(estimate - 1))
                    .is_some()
            },
        );
        let gardal =
            candidates.build_candidate_with(RateConfig::HIGH_RATE.gardal(), |peer, estimate| {
                peer.try_take(estimate)
                    .then(|| peer.add_tokens(estimate - 1))
                    .is_some()
            });
        Row::new(candidates.build_candidate_with(bucket(), settle))
            .peer("throttle-net", refund)
            .peer("gardal", gardal)
            .target(1.5)
    });
    bench.on_1_and_2("reserve and settle: concurrency", || {
        candidates
            .compare_with_semaphores(candidates.build_candidate_with(slots(), settle), SLOTS)
            .target_against("throttle-net", 1.5)
            .target_against_fastest(1.0)
    });
    let candidates = CandidateSet::new(Refused, FULL_BURST);
    bench.on_1_and_2("refusal: token bucket", || {
        candidates
            .compare_with_timed_peers(
                candidates.build_candidate_with(
                    create_limiter(RateConfig::LOW_RATE.token_bucket()),
                    settle,
                ),
                RateConfig::LOW_RATE,
            )
            .target(1.25)
    });
    bench.on_1_and_2("refusal: concurrency", || {
        candidates.compare_with_semaphores(
            candidates.build_candidate_with(
                create_limiter(Limit::concurrency(FULL_BURST.into())),
                settle,
            ),
            FULL_BURST,
        )
    });
}
