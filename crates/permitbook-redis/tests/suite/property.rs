//! Seeded random histories, in which the script must answer each step as the Rust algorithm does.

use std::time::Duration;

use fastrand::Rng;
use permitbook::{Clock, Limit, Limiter, ManualClock, Quota, Reason, Refusal};
use permitbook_redis::SharedLimiter;

use crate::support::{HOUR, TestFixture, list_seeds};

const STEPS: u32 = 250;
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Bucket,
    Fixed,
    Sliding,
    Rate,
    AtMost,
}

const KINDS: [Kind; 5] = [
    Kind::Bucket,
    Kind::Fixed,
    Kind::Sliding,
    Kind::Rate,
    Kind::AtMost,
];

#[derive(Clone, Copy, Debug)]
struct Settings {
    kind: Kind,
    size: u64,
    refill: u64,
    micros: u64,
    segments: u32,
}

/// A number from 1 to `most`, as likely to be small as large.
fn up_to(rng: &mut Rng, most: u64) -> u64 {
    let bits = rng.u32(0..=most.ilog2() + 1);
    rng.u64(1..=most.min(1 << bits))
}

impl Settings {
    fn random(rng: &mut Rng, kind: Kind) -> Self {
        let (micros, segments) = (up_to(rng, 86_400_000_000), up_to(rng, 1000) as u32);
        Self {
            kind,
            size: 0,
            refill: 0,
            micros,
            segments,
        }
        .resized(rng)
    }

    fn resized(self, rng: &mut Rng) -> Self {
        let most = [12, 12, 1000, 1_000_000_000_000_000][rng.usize(..4)];
        let size = up_to(rng, most);
        Self {
            size,
            refill: up_to(rng, most).max(size / 1000),
            ..self
        }
    }

    fn limit(self) -> Limit {
        let Self {
            size,
            refill,
            segments,
            ..
        } = self;
        let period = Duration::from_micros(self.micros);
        match self.kind {
            Kind::Bucket => Limit::token_bucket(size, refill, period),
            Kind::Fixed => Limit::fixed_window(size, period),
            Kind::Sliding => Limit::sliding_window(size, period, segments),
            Kind::Rate => Limit::rate(refill, period, size),
            Kind::AtMost => Limit::at_most(size, period),
        }
    }
}

/// Redis rounds times up to a microsecond, and is exact for a century.
fn rounded(time: Option<Duration>) -> Option<u128> {
    time.map(|time| time.min(CENTURY).as_nanos().div_ceil(1000))
}

fn to_outcome<T>(result: Result<T, Refusal>) -> Option<(Reason, Option<u128>)> {
    result
        .err()
        .map(|refusal| (refusal.reason(), rounded(refusal.retry_after())))
}

fn reading(quota: Quota) -> (u64, u64, Option<u128>) {
    (quota.limit, quota.remaining, rounded(quota.more_in))
}

struct DifferentialPair {
    clock: ManualClock,
    settings: Settings,
    shared: SharedLimiter,
    local: Limiter,
    grid_starts: Duration,
    paused_until: Duration,
    charged: u64,
    /// Going back to an earlier period, or to an earlier rate of refill, restores its usage in Redis.
    periods: Vec<u64>,
    refills: Vec<u64>,
}

impl DifferentialPair {
    fn new(settings: Settings) -> Self {
        let fixture = TestFixture::new();
        Self {
            shared: fixture.limiter(settings.limit()),
            local: Limiter::builder(settings.limit())
                .clock(fixture.clock.clone())
                .build()
                .unwrap(),
            clock: fixture.clock,
            settings,
            grid_starts: Duration::ZERO,
            paused_until: Duration::ZERO,
            charged: 0,
            periods: vec![settings.micros],
            refills: vec![settings.refill],
        }
    }

    /// A shared key's grid starts at its first grant, as that of a limiter built just then does.
    fn restart_grid_if_unused(&mut self) {
        if self.local.stats().available == self.settings.size {
            self.local = Limiter::builder(self.settings.limit())
                .clock(self.clock.clone())
                .build()
                .unwrap();
            (self.grid_starts, self.charged) = (self.clock.now(), 0);
            self.local
                .pause_for(self.paused_until.saturating_sub(self.grid_starts));
        }
    }

    async fn step(&mut self, rng: &mut Rng, context: &str) {
        let Settings { size, micros, .. } = self.settings;
        let mut compares_quota = rng.bool();
        match rng.u32(..100) {
            0..45 => {
                let permits = up_to(rng, size + 2) - 1;
                let (expected, left) = self.local.try_acquire_with_quota(permits);
                let (result, quota) = self.shared.try_acquire_with_quota("key", permits).await;
                let expected = to_outcome(expected);
                assert_eq!(to_outcome(result), expected, "take {permits}: {context}");
                assert_eq!(
                    quota.map(reading),
                    (permits <= size).then(|| reading(left)),
                    "{context}"
                );
                // Lands on a retry time, or just before it.
                if let Some((_, Some(wait))) = expected
                    && wait < (HOUR * 24 * 30).as_micros()
                    && rng.u32(..4) == 0
                {
                    self.clock
                        .advance(Duration::from_micros(wait as u64 - rng.u64(0..=1)));
                }
            }
            45..80 => self
                .clock
                .advance(Duration::from_micros(up_to(rng, micros * 2))),
            // Debt stops growing at 4 × 10¹⁵ in Redis.
            80..87 if self.charged < 1_000_000_000_000_000 => {
                let permits = up_to(rng, size * 2);
                self.charged += permits;
                self.local.charge(permits);
                self.shared.charge("key", permits).await.unwrap();
            }
            87..90 => {
                let pause = Duration::from_micros(up_to(rng, micros));
                self.paused_until = self.paused_until.max(self.clock.now() + pause);
                self.local.pause_for(pause);
                self.shared.pause_key_for("key", pause).await.unwrap();
            }
            90..92 => {
                self.local.reset();
                self.shared.reset("key").await.unwrap();
            }
            92..98 => compares_quota |= self.change_to(self.settings.resized(rng)),
            _ => {
                let kind = KINDS[rng.usize(..KINDS.len())];
                compares_quota |= self.change_grid(Settings::random(rng, kind));
            }
        }
        self.restart_grid_if_unused();
        if compares_quota {
            let quota = self.shared.quota("key").await.unwrap();
            assert_eq!(reading(quota), reading(self.local.quota()), "{context}");
        }
    }

    /// Returns whether it changed the limit. Redis learns of that with the next call, which the
    /// caller must make before the next change.
    fn change_to(&mut self, settings: Settings) -> bool {
        let has_rate = matches!(settings.kind, Kind::Bucket | Kind::Rate);
        if has_rate
            && settings.refill != self.settings.refill
            && self.refills.contains(&settings.refill)
        {
            return false;
        }
        self.refills.push(settings.refill);
        self.settings = settings;
        self.local.set_limit(settings.limit()).unwrap();
        self.shared.set_limit(settings.limit()).unwrap();
        true
    }

    /// A new grid starts now in Redis, so this waits for a moment that is on the local one too.
    fn change_grid(&mut self, settings: Settings) -> bool {
        if self.periods.contains(&settings.micros) {
            return false;
        }
        self.periods.push(settings.micros);
        self.refills.clear();
        let elapsed = (self.clock.now() - self.grid_starts).as_micros() as u64;
        self.clock.advance(Duration::from_micros(
            elapsed.next_multiple_of(settings.micros) - elapsed,
        ));
        self.change_to(settings)
    }
}

async fn agrees_starting_as(kind: Kind) {
    for seed in list_seeds() {
        let mut rng = Rng::with_seed(seed * 8 + kind as u64);
        let mut pair = DifferentialPair::new(Settings::random(&mut rng, kind));
        for step in 0..STEPS {
            let context = format!("seed {seed}, step {step}, {:?}", pair.settings);
            pair.step(&mut rng, &context).await;
        }
    }
}

#[tokio::test]
async fn token_bucket_agrees() {
    agrees_starting_as(Kind::Bucket).await;
}

#[tokio::test]
async fn fixed_window_agrees() {
    agrees_starting_as(Kind::Fixed).await;
}

#[tokio::test]
async fn sliding_window_agrees() {
    agrees_starting_as(Kind::Sliding).await;
}

#[tokio::test]
async fn rate_agrees() {
    agrees_starting_as(Kind::Rate).await;
}

#[tokio::test]
async fn at_most_agrees() {
    agrees_starting_as(Kind::AtMost).await;
}

#[tokio::test]
async fn concurrency_agrees() {
    for seed in list_seeds() {
        let mut rng = Rng::with_seed(seed);
        let most = up_to(&mut rng, 1_000_000_000_000_000);
        let local = Limiter::new(Limit::concurrency(most)).unwrap();
        let shared = TestFixture::new().limiter(Limit::concurrency(most));
        let mut leases = Vec::new();
        for step in 0..STEPS {
            match rng.u32(..10) {
                0 => {
                    let limit = Limit::concurrency(up_to(&mut rng, most));
                    local.set_limit(limit.clone()).unwrap();
                    shared.set_limit(limit).unwrap();
                }
                1..4 if !leases.is_empty() => drop(leases.swap_remove(rng.usize(..leases.len()))),
                _ => {
                    let permits = up_to(&mut rng, most + 1) - 1;
                    let pair = (
                        local.try_acquire(permits),
                        shared.try_acquire("key", permits).await,
                    );
                    assert_eq!(
                        pair.1.as_ref().err(),
                        pair.0.as_ref().err(),
                        "seed {seed}, step {step}"
                    );
                    leases.push(pair);
                }
            }
            assert_eq!(
                shared.quota("key").await.unwrap(),
                local.quota(),
                "seed {seed}, step {step}"
            );
        }
    }
}
