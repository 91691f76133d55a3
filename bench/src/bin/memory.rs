//! Bytes and allocations. They have a binary to themselves, as counting slows the allocator.

use std::alloc::System;
use std::thread;
use std::time::Duration;

use permitbook::{Chain, Limit};
use permitbook_bench::subjects::{
    RateConfig, SemaphoreMap, TIMED_KINDS, TryAcquire, TryAcquireKey, create_keyed_limiter,
    create_limiter, expect_ready, is_granted,
};
use permitbook_bench::{Bench, Candidate, Row, measured};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const KEYS: u64 = 1_000_000;

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    per_key(&mut bench);
    per_paused_key(&mut bench);
    per_limiter(&mut bench);
    allocations(&mut bench);
    bench.finish();
}

/// The size of what `build` returns, with all that it keeps on the heap.
fn bytes<T>(build: impl FnOnce() -> T) -> f64 {
    let region = Region::new(HEAP);
    let built = build();
    let change = region.change();
    (size_of_val(&built) + change.bytes_allocated) as f64 - change.bytes_deallocated as f64
}

/// Bytes for each key, after `passes` grants to every key that are `gap` apart.
fn filled<S: TryAcquireKey<u64>>(
    passes: u32,
    gap: Duration,
    build: impl FnOnce() -> S,
) -> Candidate<'static> {
    let total = bytes(|| {
        let subject = build();
        for pass in 0..passes {
            thread::sleep(gap * pass.min(1));
            (0..KEYS).for_each(|key| subject.consume_permits(&key, 1));
        }
        assert_eq!(subject.key_count() as u64, KEYS, "every key is kept");
        subject
    });
    measured(total / KEYS as f64)
}

fn once<S: TryAcquireKey<u64>>(build: impl FnOnce() -> S) -> Candidate<'static> {
    filled(1, Duration::ZERO, build)
}

fn per_key(bench: &mut Bench) {
    bench.section("Memory for each of 1 million integer keys");
    let config = RateConfig::LOW_RATE;
    let row = |candidate| Row::new(candidate).unit("bytes");
    bench.row("rate", 1, || {
        row(once(|| create_keyed_limiter(config.rate())))
            .reference("governor", once(|| config.keyed_governor()))
            .reference("rate-net", once(|| config.keyed_rate_net()))
            .reference("throttle-net", once(|| config.keyed_throttle_net()))
            .at_most(56.0)
    });
    bench.row("token bucket", 1, || {
        row(once(|| create_keyed_limiter(config.token_bucket()))).at_most(56.0)
    });
    bench.row("fixed window", 1, || {
        row(once(|| create_keyed_limiter(config.fixed_window()))).at_most(56.0)
    });
    bench.row("concurrency, a lease on each key", 1, || {
        row(once(|| create_keyed_limiter(Limit::concurrency(7))))
            .reference(SemaphoreMap::<u64>::NAME, once(|| SemaphoreMap::new(7)))
            .at_most(56.0)
    });
    // A gap longer than a segment, so that each grant has to be remembered apart.
    let (span, gap) = (Duration::from_secs(20), Duration::from_millis(500));
    let spread = [
        ("sliding window", Limit::sliding_window(100, span, 50)),
        ("at_most", Limit::at_most(100, span)),
    ];
    for (name, limit) in spread {
        bench.row(&format!("{name}, 3 grants at different times"), 1, || {
            row(filled(3, gap, || create_keyed_limiter(limit))).at_most(96.0)
        });
    }
    bench.row(
        "rate, once the keys have recovered and been swept",
        1,
        || {
            let total = bytes(|| {
                let ours = create_keyed_limiter(Limit::rate(1, gap * 2, 1));
                (0..KEYS).for_each(|key| ours.consume_permits(&key, 1));
                thread::sleep(gap * 2);
                (0..20 * KEYS).for_each(|call| _ = ours.try_take(&!(call % 1000), 1));
                ours
            });
            row(measured(total / KEYS as f64))
        },
    );
}

fn per_paused_key(bench: &mut Bench) {
    // An eighth of `KEYS`, so that the hash tables have the same load factor.
    const PAUSED_KEYS: u64 = KEYS / 8;
    bench.section("Memory for each of 125,000 paused integer keys");
    bench.row("rate", 1, || {
        let total = bytes(|| {
            let ours = create_keyed_limiter::<u64>(RateConfig::LOW_RATE.rate());
            for key in 0..PAUSED_KEYS {
                ours.pause_key_for(&key, Duration::from_hours(1))
                    .expect("the table is below `max_keys`");
            }
            assert_eq!(ours.len() as u64, PAUSED_KEYS);
            ours
        });
        Row::new(measured(total / PAUSED_KEYS as f64))
            .unit("bytes")
            .at_most(100.0)
    });
}

fn per_limiter(bench: &mut Bench) {
    bench.section("Memory for a limiter that has never been contended");
    let timed = TIMED_KINDS.map(|(name, limit)| (name, limit(RateConfig::LOW_RATE)));
    for (name, limit) in timed
        .into_iter()
        .chain([("concurrency", Limit::concurrency(100))])
    {
        bench.row(name, 1, || {
            let used = || {
                let ours = create_limiter(limit.clone());
                assert!((0..100).all(|_| ours.try_take(1)));
                ours
            };
            // The first limiter also pays for what the whole process shares.
            drop(used());
            Row::new(measured(bytes(used)))
                .unit("bytes")
                .at_most(1000.0)
        });
    }
}

fn allocations(bench: &mut Bench) {
    bench.section("Allocations in 10,000 calls that do not wait");
    let (rate, slots) = (
        create_limiter(RateConfig::HIGH_RATE.rate()),
        create_limiter(Limit::concurrency(7)),
    );
    let (used_permits, users) = (
        create_limiter(RateConfig::LOW_RATE.at_most()),
        create_keyed_limiter::<String>(RateConfig::LARGE_BURST.rate()),
    );
    used_permits.consume_permits(RateConfig::LOW_RATE.burst as u32);
    let user = "a user".to_owned();
    users.consume_permits(&user, 1000);
    let chain = || {
        Chain::new()
            .take(&rate, 1)
            .take(users.key(&user), 1)
            .take(&slots, 1)
    };
    let calls: [(&str, &dyn Fn() -> bool); 12] = [
        ("grant: rate", &|| rate.try_take(1)),
        ("grant: concurrency", &|| slots.try_take(1)),
        ("refusal: at_most", &|| !used_permits.try_take(1)),
        ("grant: await", &|| {
            expect_ready(async { is_granted(rate.acquire(1).await) })
        }),
        ("grant: wait", &|| is_granted(slots.acquire(1).wait())),
        ("reserve and settle", &|| {
            is_granted(rate.try_reserve(3).map(|held| held.settle(1)))
        }),
        ("grant: a string key", &|| users.try_take(&user, 1)),
        ("grant: a chain of a rate, a key and concurrency", &|| {
            is_granted(chain().try_acquire())
        }),
        ("grant: a string key, await", &|| {
            expect_ready(async { is_granted(users.acquire(&user, 1).await) })
        }),
        ("grant: a string key, wait", &|| {
            is_granted(users.acquire(&user, 1).wait())
        }),
        ("reserve and settle: a string key", &|| {
            is_granted(users.try_reserve(&user, 3).map(|held| held.settle(1)))
        }),
        ("grant: a chain of three, await", &|| {
            expect_ready(async { is_granted(chain().acquire().await) })
        }),
    ];
    for (work, call) in calls {
        bench.row(work, 1, || {
            let region = Region::new(HEAP);
            assert!((0..10_000).all(|_| call()), "a call did not go as named");
            let change = region.change();
            let count = change.allocations + change.reallocations;
            Row::new(measured(count as f64))
                .unit("allocations")
                .at_most(0.0)
        });
    }
}
