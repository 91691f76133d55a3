//! `Keyed` with many keys, and with keys that come and go.

use std::thread;
use std::time::{Duration, Instant};

use permitbook::{Keyed, Limit, Reason};
use permitbook_bench::Outcome::{Granted, Refused};
use permitbook_bench::subjects::{
    GOVERNOR_AHASH, Integers, RateConfig, Traffic, TryAcquireKey, create_keyed_limiter,
    unique_call_id,
};
use permitbook_bench::{Bench, Candidate, Row, calls, run_on_all_cores, trials};

const MILLION: u64 = 1_000_000;
/// Taken from each key beforehand, so that none recovers and is forgotten during a row.
const INITIAL_USED_PERMITS: u32 = 1000;

/// A row of ours on `rate` and each keyed peer, every candidate made by `$candidate` from a constructor.
macro_rules! each_library {
    ($role:ident, $config:expr, $candidate:ident) => {
        Row::new($candidate(|| create_keyed_limiter($config.rate())))
            .$role("governor", $candidate(|| $config.keyed_governor()))
            .$role(
                GOVERNOR_AHASH,
                $candidate(|| $config.keyed_governor_ahash()),
            )
            .$role("rate-net", $candidate(|| $config.keyed_rate_net()))
            .$role("throttle-net", $candidate(|| $config.keyed_throttle_net()))
    };
}

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    many_keys(&mut bench);
    new_keys(&mut bench);
    slowest_calls(&mut bench);
    bench.finish();
}

fn many_keys(bench: &mut Bench) {
    bench.section("Many integer keys, on rate");
    let grants = |keys: Integers| {
        let ours = keys.build_candidate(
            Granted,
            INITIAL_USED_PERMITS,
            create_keyed_limiter(RateConfig::LARGE_BURST.rate()),
        );
        keys.compare_with_peers(Granted, INITIAL_USED_PERMITS, ours, RateConfig::LARGE_BURST)
    };
    for (keys, label) in [(Integers(10_000), "10,000"), (Integers(100_000), "100,000")] {
        bench.on_1_and_2(&format!("grant: {label} keys"), || {
            keys.add_key_targets(grants(keys))
        });
    }
    bench.on_1_and_2("grant: 1 million keys", || {
        grants(Integers(MILLION)).target(1.2)
    });
    bench.row("grant: 10 million keys", 1, || {
        let keys = Integers(10 * MILLION);
        let ours = Keyed::builder(RateConfig::LARGE_BURST.rate())
            .max_keys(keys.0 as usize)
            .build();
        let governor = RateConfig::LARGE_BURST.keyed_governor_ahash();
        Row::new(keys.build_candidate(
            Granted,
            INITIAL_USED_PERMITS,
            ours.expect("the limit is valid"),
        ))
        .peer(
            GOVERNOR_AHASH,
            keys.build_candidate(Granted, INITIAL_USED_PERMITS, governor),
        )
    });
}

/// A key recovers from one grant in 10 ms.
const SHORT_PERIOD: RateConfig = RateConfig::new(1, Duration::from_millis(10)).with_burst(3);

fn new_keys(bench: &mut Bench) {
    bench.section("New keys, on rate");
    bench.on_1_and_2("a steady stream, clean-up included", || {
        let row = each_library!(peer, SHORT_PERIOD, stream);
        row.target(1.5)
            .rounds(5)
            .round_duration(Duration::from_millis(150))
    });
    bench.row("growing to 1 million", 1, || {
        each_library!(peer, RateConfig::LOW_RATE, growing).rounds(3)
    });
    bench.row(
        "a table full at 1 million, 100,000 keys expiring and arriving a second",
        1,
        || {
            Row::new(stream_into_table(Some(MILLION as usize)))
                .baseline("ours below its cap", stream_into_table(None))
                .rounds(3)
        },
    );
    bench.on_1_and_2("refusal: a table full at 100,003", || {
        let full = || {
            let ours = Keyed::builder(RateConfig::LOW_RATE.rate())
                .max_keys(100_003)
                .build();
            ours.expect("the limit is valid")
        };
        let ours = full();
        (0..100_003).for_each(|key| ours.consume_permits(&!key, 1));
        let new_keys = calls(Refused, move |call| {
            let result = ours.try_acquire(&unique_call_id(call), 1);
            !result.is_err_and(|refusal| refusal.reason() == Reason::TooManyKeys)
        });
        let used_permits =
            Integers(100_003).build_candidate(Refused, RateConfig::LOW_RATE.burst as u32, full());
        Row::new(new_keys).baseline("ours on a spent key", used_permits)
    });
}

fn stream<S: TryAcquireKey<u64>>(build: fn() -> S) -> Candidate<'static> {
    // About as many calls as there are keys still recovering, so a clean-up drops about half.
    const CALLS_PER_CLEAN_UP: u64 = 1 << 17;
    let subject = build();
    calls(Granted, move |call| {
        if call.thread == 0 && call.index.is_multiple_of(CALLS_PER_CLEAN_UP) {
            subject.clean_up();
            assert!(
                subject.key_count() < 2 * MILLION as usize,
                "keys are not being forgotten"
            );
        }
        subject.try_take(&unique_call_id(call), 1)
    })
}

/// Times new keys that arrive every 10 µs in a table of 1 million, whose keys expire at about that
/// rate. Each new key is retained for a minute, as under `1/min`.
///
/// Arrivals are paced, because an unpaced caller would mostly time `TooManyKeys` refusals. Each
/// call's cost includes one clock read.
fn stream_into_table(max_keys: Option<usize>) -> Candidate<'static> {
    const INTERVAL: Duration = Duration::from_micros(10);
    const PERMITS_PER_MINUTE: u64 = 6_000_000;
    const ARRIVAL_COUNT: u32 = 20_000;
    /// Intervals before the first key expires: 2 s, in which to fill the table.
    const SETUP_INTERVALS: u32 = 200_000;
    trials(move || {
        let mut builder = Keyed::<u64>::builder(Limit::rate(1, INTERVAL, PERMITS_PER_MINUTE));
        if let Some(max_keys) = max_keys {
            builder = builder.max_keys(max_keys);
        }
        let limiter = run_on_all_cores(|| builder.build()).expect("the limit is valid");
        // Key `n` expires `n` intervals after the first, since it consumes `n` more permits.
        let first_expiration = Instant::now() + INTERVAL * SETUP_INTERVALS;
        (0..MILLION).for_each(|key| limiter.consume_permits(&key, SETUP_INTERVALS + key as u32));
        assert_eq!(limiter.len() as u64, MILLION, "keys expired during set-up");
        while Instant::now() < first_expiration {
            std::hint::spin_loop();
        }
        let start = Instant::now();
        let mut total_duration = Duration::ZERO;
        let mut granted_count = 0;
        for arrival in 0..ARRIVAL_COUNT {
            while start.elapsed() < INTERVAL * arrival {
                std::hint::spin_loop();
            }
            let call_start = Instant::now();
            let result = limiter
                .try_acquire(&(MILLION + u64::from(arrival)), PERMITS_PER_MINUTE)
                .map(drop);
            total_duration += call_start.elapsed();
            match result {
                Ok(()) => granted_count += 1,
                Err(refusal) => assert_eq!(refusal.reason(), Reason::TooManyKeys),
            }
        }
        assert!(
            granted_count >= ARRIVAL_COUNT / 2,
            "expected at least half of {ARRIVAL_COUNT} new keys to be granted, but {granted_count} were"
        );
        total_duration.as_nanos() as f64 / f64::from(ARRIVAL_COUNT)
    })
}

fn growing<S: TryAcquireKey<u64>>(build: fn() -> S) -> Candidate<'static> {
    trials(move || {
        let (subject, start) = (run_on_all_cores(build), Instant::now());
        (0..MILLION).for_each(|key| subject.consume_permits(&key, 1));
        start.elapsed().as_nanos() as f64 / MILLION as f64
    })
}

/// Slow enough that no key recovers before a million are in.
const SLOW_EXPIRY: RateConfig = RateConfig::new(1, Duration::from_millis(600));

fn slowest_calls(bench: &mut Bench) {
    bench.section("The slowest single call");
    let rounds = if bench.is_quick() { 1 } else { 3 };
    bench.row("while growing to 1 million keys", 1, || {
        each_library!(reference, RateConfig::LOW_RATE, slowest_growing)
            .unit("µs")
            .rounds(rounds)
    });
    bench.row("while 1 million recovered keys are swept", 1, || {
        let governor = slowest_sweeping(|| SLOW_EXPIRY.keyed_governor_ahash());
        Row::new(slowest_sweeping(|| {
            create_keyed_limiter(SLOW_EXPIRY.rate())
        }))
        .reference(GOVERNOR_AHASH, governor)
        .unit("µs")
        .rounds(rounds)
    });
}

fn microseconds<T>(call: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    call();
    start.elapsed().as_secs_f64() * 1e6
}

fn slowest_growing<S: TryAcquireKey<u64>>(build: fn() -> S) -> Candidate<'static> {
    trials(move || {
        let subject = run_on_all_cores(build);
        (0..MILLION)
            .map(|key| microseconds(|| subject.consume_permits(&key, 1)))
            .fold(0.0, f64::max)
    })
}

/// After a flood, ordinary calls on a few keys go on until the flood is forgotten.
fn slowest_sweeping<S: TryAcquireKey<u64>>(build: fn() -> S) -> Candidate<'static> {
    trials(move || {
        let subject = run_on_all_cores(build);
        (0..MILLION).for_each(|key| subject.consume_permits(&key, 1));
        thread::sleep(SLOW_EXPIRY.per * 2);
        let mut slowest = microseconds(|| subject.clean_up());
        for _ in 0..10_000 {
            if subject.key_count() < 20_000 {
                return slowest;
            }
            let calls = (0..10_000).map(|key| microseconds(|| subject.try_take(&!key, 1)));
            slowest = calls.fold(slowest, f64::max);
        }
        panic!("the flood was never forgotten");
    })
}
