//! `Limiter::try_acquire`, for every kind of limit.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use permitbook::Limit;
use permitbook_bench::Outcome::{Granted, MostlyRefused, Refused};
use permitbook_bench::subjects::{
    CandidateSet, Kind, RateConfig, TIMED_KINDS, TryAcquire, create_limiter, pseudo_random_index,
};
use permitbook_bench::{Bench, Call, Candidate, Row, calls, measured};
use tokio::sync::Semaphore;

const BUCKET: Kind = TIMED_KINDS[0];
const AT_MOST: Kind = TIMED_KINDS[3];
const RATE: Kind = TIMED_KINDS[4];
const MILLISECOND: Duration = Duration::from_millis(1);

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    grants(&mut bench);
    refusals(&mut bench);
    other_sizes(&mut bench);
    nearly_exhausted(&mut bench);
    many_threads(&mut bench);
    references(&mut bench);
    bench.finish();
}

fn timed_grant(limit: fn(RateConfig) -> Limit, config: RateConfig) -> Row<'static> {
    let candidates = CandidateSet::new(Granted, 0);
    candidates.compare_with_timed_peers(
        candidates.build_candidate(create_limiter(limit(config))),
        config,
    )
}

fn concurrency_grant(limit: u32, held: u32) -> Row<'static> {
    let candidates = CandidateSet::new(Granted, held);
    candidates.compare_with_semaphores(
        candidates.build_candidate(create_limiter(Limit::concurrency(limit.into()))),
        limit,
    )
}

fn grants(bench: &mut Bench) {
    bench.section("Grants");
    for (name, limit) in TIMED_KINDS {
        bench.on_1_and_2(name, || {
            let row = timed_grant(limit, RateConfig::HIGH_RATE);
            if name == AT_MOST.0 {
                row.target(1.25)
            } else {
                row.target_against_fastest(1.0)
            }
        });
    }
    bench.on_1_and_2("concurrency of 1,000: take and release", || {
        concurrency_grant(1000, 0).target_against_fastest(1.0)
    });
}

fn refusals(bench: &mut Bench) {
    bench.section("Refusals, with the retry time");
    let candidates = CandidateSet::new(Refused, RateConfig::LOW_RATE.burst as u32);
    for (name, limit) in TIMED_KINDS {
        for threads in [1, 2] {
            bench.row(name, threads, || {
                let ours = candidates.build_candidate(create_limiter(limit(RateConfig::LOW_RATE)));
                candidates
                    .compare_with_timed_peers(ours, RateConfig::LOW_RATE)
                    .target(1.25)
            });
        }
    }
    for threads in [1, 2] {
        bench.row("concurrency", threads, || {
            let ours = candidates.build_candidate(create_limiter(Limit::concurrency(
                RateConfig::LOW_RATE.burst,
            )));
            candidates.compare_with_semaphores(ours, RateConfig::LOW_RATE.burst as u32)
        });
    }
}

fn other_sizes(bench: &mut Bench) {
    bench.section("Other sizes");
    let varied = |at: Call| 1 + pseudo_random_index(at.index, 199) as u32;
    let short_period = RateConfig::new(2_999_999, 3 * MILLISECOND).with_burst(49_999_991);
    let long = RateConfig::new(3_999_999_979, Duration::from_secs(61));
    let configs = [
        ("refilled every 3 ms", BUCKET, short_period),
        ("over 61 s", AT_MOST, long),
        ("living on its burst", RATE, RateConfig::LARGE_BURST),
    ];
    for threads in [1, 2] {
        for (size, (name, limit), config) in configs {
            bench.row(&format!("grant: {name}, {size}"), threads, || {
                timed_grant(limit, config).target_against_fastest(1.0)
            });
        }
        bench.row("grant: token bucket, 1 to 199 permits", threads, || {
            let config = RateConfig::new(999_999_999_989, 1300 * MILLISECOND);
            let candidates = CandidateSet::new(Granted, 0).with_weight(varied);
            candidates
                .compare_with_timed_peers(
                    candidates.build_candidate(create_limiter(config.token_bucket())),
                    config,
                )
                .target_against_fastest(1.0)
        });
        bench.row(
            "refusal: token bucket, 50,001 to 50,199 permits",
            threads,
            || {
                let config = RateConfig::new(1_000_003, RateConfig::LOW_RATE.per);
                let candidates =
                    CandidateSet::new(Refused, 999_000).with_weight(move |at| 50_000 + varied(at));
                candidates
                    .compare_with_timed_peers(
                        candidates.build_candidate(create_limiter(config.token_bucket())),
                        config,
                    )
                    .target(1.25)
            },
        );
        bench.row("grant: concurrency of 3", threads, || {
            concurrency_grant(3, 0).target_against_fastest(1.0)
        });
        bench.row(
            "grant: concurrency of 100,003, 1 to 199 permits",
            threads,
            || {
                let candidates = CandidateSet::new(Granted, 0).with_weight(varied);
                Row::new(candidates.build_candidate(create_limiter(Limit::concurrency(100_003))))
                    .peer("tokio", candidates.build_candidate(Semaphore::new(100_003)))
                    .target_against_fastest(1.0)
            },
        );
    }
    bench.row(
        "build a token bucket of 100, spend it and drop it",
        1,
        || {
            Row::new(measure_lifecycle(|config| {
                create_limiter(config.token_bucket())
            }))
            .peer("governor", measure_lifecycle(RateConfig::governor))
            .peer("gardal", measure_lifecycle(RateConfig::gardal))
            .peer("ratelimit", measure_lifecycle(RateConfig::ratelimit))
            .peer("rate-net", measure_lifecycle(RateConfig::rate_net))
            .peer("throttle-net", measure_lifecycle(RateConfig::throttle_net))
            .target_against_fastest(1.0)
        },
    );
}

fn measure_lifecycle<S: TryAcquire>(
    build: impl Fn(RateConfig) -> S + Sync + 'static,
) -> Candidate<'static> {
    calls(Granted, move |_| {
        let subject = black_box(build(RateConfig::LOW_RATE));
        (0..RateConfig::LOW_RATE.burst).all(|_| subject.try_take(1))
    })
}

fn nearly_exhausted(bench: &mut Bench) {
    bench.section("Nearly spent");
    let config = RateConfig::new(997, MILLISECOND);
    for threads in [1, 2] {
        for (name, limit) in [BUCKET, AT_MOST, RATE] {
            bench.row(
                &format!("{name}: 997 a ms, asked flat out"),
                threads,
                || {
                    let candidates = CandidateSet::new(MostlyRefused, 0);
                    candidates
                        .compare_with_timed_peers(
                            candidates.build_candidate(create_limiter(limit(config))),
                            config,
                        )
                        .target(1.0)
                },
            );
        }
        bench.row("concurrency: 2 of 1,000 free", threads, || {
            concurrency_grant(1000, 998).target_against_fastest(1.0)
        });
    }
}

fn many_threads(bench: &mut Bench) {
    bench.section("More threads than cores");
    for threads in [8, 64] {
        // Long enough for every thread to be given a time slice.
        let with_long_rounds = |row: Row<'static>| {
            row.rounds(3)
                .round_duration(MILLISECOND * 2 * threads.max(16))
        };
        let threads = threads as usize;
        for (name, limit) in [BUCKET, RATE] {
            bench.row(&format!("grant: {name}"), threads, || {
                with_long_rounds(timed_grant(limit, RateConfig::HIGH_RATE))
                    .target_against_fastest(1.0)
            });
        }
        bench.row("grant: concurrency of 1,000", threads, || {
            with_long_rounds(concurrency_grant(1000, 0)).target_against_fastest(1.0)
        });
    }
}

fn references(bench: &mut Bench) {
    bench.section("For reference");
    let candidates = CandidateSet::new(Granted, 0);
    let ours = || {
        Row::new(candidates.build_candidate(create_limiter(RateConfig::HIGH_RATE.token_bucket())))
    };
    for threads in [1, 2] {
        bench.row(
            "floor: a grant beside one coarse clock read and one compare-and-swap",
            threads,
            || ours().baseline("floor", floor()),
        );
        bench.row("a grant beside the peers' looser modes", threads, || {
            let config = RateConfig::HIGH_RATE;
            let ticker = quanta::Upkeep::new(MILLISECOND)
                .start()
                .expect("quanta's upkeep thread failed to start");
            let gardal = candidates.build_candidate_with(
                config.gardal_with_ticker(),
                move |peer, permits| {
                    // Captured so that the thread runs until the candidate is dropped.
                    let _ticker = &ticker;
                    peer.try_take(permits)
                },
            );
            ours()
                .reference("gardal with ticker", gardal)
                .reference(
                    "rate-net with ticker",
                    candidates.build_candidate(config.rate_net_with_ticker()),
                )
                .reference(
                    "leaky-bucket unfair",
                    candidates.build_candidate(config.unfair_leaky_bucket()),
                )
        });
    }
    bench.row("granted at once by an idle bucket of 100", 1, || {
        Row::new(burst_after_idling(|config| {
            create_limiter(config.token_bucket())
        }))
        .reference("leaky-bucket", burst_after_idling(RateConfig::leaky_bucket))
        .reference(
            "leaky-bucket unfair",
            burst_after_idling(RateConfig::unfair_leaky_bucket),
        )
        .unit("permits")
    });
}

/// The least that a timed grant can do on one shared word.
fn floor() -> Candidate<'static> {
    let left = AtomicU64::new(u64::MAX);
    calls(Granted, move |_| {
        black_box(coarse_now());
        left.try_update(Ordering::AcqRel, Ordering::Acquire, |left| {
            left.checked_sub(1)
        })
        .is_ok()
    })
}

#[cfg(target_os = "linux")]
fn coarse_now() -> impl Sized {
    rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse).tv_nsec
}

#[cfg(not(target_os = "linux"))]
fn coarse_now() -> impl Sized {
    std::time::Instant::now()
}

/// Shows whether a library keeps the bound that it was given.
fn burst_after_idling<S: TryAcquire>(build: impl Fn(RateConfig) -> S) -> Candidate<'static> {
    let config = RateConfig::new(100, 100 * MILLISECOND);
    let subject = build(config);
    std::thread::sleep(config.per.mul_f64(1.5));
    measured((0..1000).take_while(|_| subject.try_take(1)).count() as f64)
}
