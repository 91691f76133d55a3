//! `Keyed` with a steady set of keys, for every kind and way in.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::time::Duration;

use permitbook::{Keyed, Limit, Tier};
use permitbook_bench::Outcome::{Granted, Refused};
use permitbook_bench::subjects::{
    GOVERNOR_AHASH, Integers, Key, KeyedGovernor, RateConfig, SemaphoreMap, Skewed, Strings,
    TIMED_KINDS, Traffic, TryAcquireKey, create_keyed_limiter, expect_ready, is_granted,
};
use permitbook_bench::{Bench, Candidate, Outcome, Row};

/// Taken from each key beforehand, so that none recovers and is forgotten during a row.
const INITIAL_USED_PERMITS: u32 = 1000;
const FULL_BURST: u32 = RateConfig::LOW_RATE.burst as u32;
const INTEGERS: Integers = Integers(10_007);
const PAID_TIER: RateConfig =
    RateConfig::new(1200, Duration::from_secs(600)).with_burst(2_000_000_000);

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    kinds(&mut bench);
    patterns(&mut bench);
    forms(&mut bench, &users(), "10,007 string keys");
    forms(&mut bench, &INTEGERS, "10,007 integer keys");
    tiers(&mut bench);
    bench.finish();
}

fn users() -> Strings {
    Strings::short(10_007)
}

fn grants(
    traffic: &impl Traffic,
    limit: fn(RateConfig) -> Limit,
    config: RateConfig,
) -> Row<'static> {
    let ours = traffic.build_candidate(
        Granted,
        INITIAL_USED_PERMITS,
        create_keyed_limiter(limit(config)),
    );
    traffic.add_key_targets(traffic.compare_with_peers(Granted, INITIAL_USED_PERMITS, ours, config))
}

fn refusals(traffic: &impl Traffic, limit: fn(RateConfig) -> Limit) -> Row<'static> {
    let ours = traffic.build_candidate(
        Refused,
        FULL_BURST,
        create_keyed_limiter(limit(RateConfig::LOW_RATE)),
    );
    traffic.add_key_targets(traffic.compare_with_peers(
        Refused,
        FULL_BURST,
        ours,
        RateConfig::LOW_RATE,
    ))
}

fn concurrency(outcome: Outcome, held: u32) -> Row<'static> {
    Row::new(users().build_candidate(outcome, held, create_keyed_limiter(Limit::concurrency(7))))
        .baseline(
            SemaphoreMap::<String>::NAME,
            users().build_candidate(outcome, held, SemaphoreMap::new(7)),
        )
        .target(1.0)
}

fn kinds(bench: &mut Bench) {
    bench.section("10,007 string keys");
    for (name, limit) in TIMED_KINDS {
        bench.on_1_and_2(&format!("grant: {name}"), || {
            grants(&users(), limit, RateConfig::LARGE_BURST)
        });
    }
    bench.on_1_and_2("grant: concurrency, idle keys", || concurrency(Granted, 0));
    bench.on_1_and_2("grant: concurrency, keys in use", || {
        concurrency(Granted, 2)
    });
    bench.on_1_and_2("refusal: rate", || refusals(&users(), RateConfig::rate));
    bench.on_1_and_2("refusal: at_most", || {
        refusals(&users(), RateConfig::at_most)
    });
    bench.on_1_and_2("refusal: concurrency", || concurrency(Refused, 7));
}

fn patterns(bench: &mut Bench) {
    bench.section("Key patterns, on rate");
    let (rate, config) = (RateConfig::rate, RateConfig::LARGE_BURST);
    bench.on_1_and_2("grant: one string key", || {
        grants(&Strings::short(1), rate, config)
    });
    bench.on_1_and_2("grant: 13 integer keys", || {
        grants(&Integers(13), rate, config)
    });
    bench.on_1_and_2("grant: 70,001 string keys, skewed", || {
        grants(&Skewed(Strings::short(70_001)), rate, config)
    });
    bench.on_1_and_2("grant: 30,011 keys of 90 to 250 bytes", || {
        grants(&Strings::long(30_011), rate, config)
    });
    bench.on_1_and_2(
        "grant: 10,007 string keys that recover between calls",
        || {
            grants(
                &users(),
                rate,
                RateConfig::new(1_000_000_000, Duration::from_secs(10)),
            )
        },
    );
    bench.on_1_and_2("refusal: one string key", || {
        refusals(&Strings::short(1), rate)
    });
    bench.on_1_and_2("refusal: 70,001 integer keys, skewed", || {
        refusals(&Skewed(Integers(70_001)), rate)
    });
}

fn forms(bench: &mut Bench, traffic: &impl Traffic, description: &str) {
    bench.section(&format!("Other ways in, on {description} and rate"));
    let config = RateConfig::LARGE_BURST;
    let ours = || create_keyed_limiter(config.rate());
    bench.on_1_and_2("grant: await", || {
        let ours = build_granting(traffic, ours(), |ours, key| {
            expect_ready(async { is_granted(ours.acquire(key, 1).await) })
        });
        let throttle_net = build_granting(traffic, config.keyed_throttle_net(), |peer, key| {
            expect_ready(async { peer.acquire(key).await.is_ok() })
        });
        let row = Row::new(ours)
            .peer(
                "governor",
                build_granting(traffic, config.keyed_governor(), await_governor),
            )
            .peer(
                GOVERNOR_AHASH,
                build_granting(traffic, config.keyed_governor_ahash(), await_governor),
            )
            .peer("throttle-net", throttle_net);
        traffic.add_key_targets(row)
    });
    bench.on_1_and_2("grant: wait", || {
        let ours = build_granting(traffic, ours(), |ours, key| {
            is_granted(ours.acquire(key, 1).wait())
        });
        traffic.add_key_targets(traffic.compare_with_peers(
            Granted,
            INITIAL_USED_PERMITS,
            ours,
            config,
        ))
    });
    bench.on_1_and_2("reserve 3 and settle 1", || {
        let ours = build_granting(traffic, ours(), |ours, key| {
            is_granted(ours.try_reserve(key, 3).map(|held| held.settle(1)))
        });
        let refund = build_granting(traffic, config.keyed_throttle_net(), |peer, key| {
            peer.try_take(key, 3).then(|| peer.refund(key, 2)).is_some()
        });
        Row::new(ours).peer("throttle-net", refund).target(1.5)
    });
}

/// A candidate whose every `acquire` must be granted.
fn build_granting<T: Traffic, S: TryAcquireKey<T::Key>>(
    traffic: &T,
    subject: S,
    acquire: impl Fn(&S, &T::Key) -> bool + Sync + 'static,
) -> Candidate<'static> {
    traffic.build_candidate_with(Granted, INITIAL_USED_PERMITS, subject, acquire)
}

#[inline]
fn await_governor<K: Key, S: BuildHasher + Clone>(peer: &KeyedGovernor<K, S>, key: &K) -> bool {
    expect_ready(async {
        peer.until_key_ready(key).await;
        true
    })
}

/// One limiter for each tier, since a governor has a single quota.
struct LimiterPerTier<S, F> {
    /// The default tier's limiter, then the paid tier's.
    limiters: [S; 2],
    is_paid: F,
}

impl<K, S: TryAcquireKey<K>, F: Fn(&K) -> bool + Sync + 'static> TryAcquireKey<K>
    for LimiterPerTier<S, F>
{
    #[inline]
    fn try_take(&self, key: &K, permits: u32) -> bool {
        self.limiters[usize::from((self.is_paid)(key))].try_take(key, permits)
    }

    fn key_count(&self) -> usize {
        self.limiters.iter().map(S::key_count).sum()
    }
}

fn create_tiered_limiter<K: Key>(
    select_tier: impl Fn(&K) -> Tier + Send + Sync + 'static,
) -> Keyed<K> {
    let builder = Keyed::builder(RateConfig::LARGE_BURST.rate()).tiers(select_tier);
    builder.build().expect("the limit is valid")
}

/// `is_paid` must select about half of the keys.
fn add_tier_rows<T: Traffic>(
    bench: &mut Bench,
    traffic: &T,
    description: &str,
    is_paid: impl Fn(&T::Key) -> bool + Copy + Send + Sync + 'static,
) {
    let configs = [RateConfig::LARGE_BURST, PAID_TIER];
    bench.on_1_and_2(
        &format!("grant: {description}, half in a second tier"),
        || {
            let paid_limit = PAID_TIER.rate();
            let ours = create_tiered_limiter(move |key| {
                if is_paid(key) {
                    Tier::Limit(paid_limit.clone())
                } else {
                    Tier::Default
                }
            });
            let governor = LimiterPerTier {
                limiters: configs.map(RateConfig::keyed_governor),
                is_paid,
            };
            let governor_ahash = LimiterPerTier {
                limiters: configs.map(RateConfig::keyed_governor_ahash),
                is_paid,
            };
            compare_with_governors(traffic, ours, governor, governor_ahash).target(1.0)
        },
    );
    // governor has no exemptions, so its cost is that of an ordinary grant.
    bench.on_1_and_2(&format!("grant: {description}, all exempt"), || {
        let ours = create_tiered_limiter(|_| Tier::Exempt);
        let config = RateConfig::LARGE_BURST;
        let bypass = build_granting(traffic, config.keyed_governor(), move |_, key| {
            black_box(is_paid(key));
            true
        });
        compare_with_governors(
            traffic,
            ours,
            config.keyed_governor(),
            config.keyed_governor_ahash(),
        )
        .reference("bypassing the limiter", bypass)
        .target(1.0)
    });
}

fn compare_with_governors<T: Traffic>(
    traffic: &T,
    ours: Keyed<T::Key>,
    governor: impl TryAcquireKey<T::Key>,
    governor_ahash: impl TryAcquireKey<T::Key>,
) -> Row<'static> {
    Row::new(traffic.build_candidate(Granted, INITIAL_USED_PERMITS, ours))
        .peer(
            "governor",
            traffic.build_candidate(Granted, INITIAL_USED_PERMITS, governor),
        )
        .peer(
            GOVERNOR_AHASH,
            traffic.build_candidate(Granted, INITIAL_USED_PERMITS, governor_ahash),
        )
}

fn tiers(bench: &mut Bench) {
    bench.section("Tiers, on rate");
    add_tier_rows(bench, &users(), "10,007 string keys", |key| {
        key.as_bytes().last().is_some_and(|digit| digit % 2 == 1)
    });
    // `Integers` are 4096 apart, so this bit alternates.
    add_tier_rows(bench, &INTEGERS, "10,007 integer keys", |key| {
        key & 4096 != 0
    });
}
