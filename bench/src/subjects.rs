//! The limiters under test, ours and the peers', set up alike and called through the same traits.
//!
//! The traits are only used generically, so each candidate's loop is compiled as a user's would be.

mod per_key;
mod shared;
mod traffic;

use std::hint::black_box;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use permitbook::{Limit, Refusal};

pub use per_key::{
    GOVERNOR_AHASH, Key, KeyedGovernor, SemaphoreMap, TryAcquireKey, create_keyed_limiter,
};
pub use shared::{Acquire, CandidateSet, TryAcquire, create_limiter};
pub use traffic::{Integers, Skewed, Strings, Traffic, unique_call_id};

/// A timed limit in the terms that every library shares.
#[derive(Debug, Clone, Copy)]
pub struct RateConfig {
    /// Permits that come back in each `per`.
    pub permits: u64,
    /// The period.
    pub per: Duration,
    /// What is there at the start. For a window, it is the whole limit.
    pub burst: u64,
}

/// A name, and how one of our timed kinds is built from a `RateConfig`.
pub type Kind = (&'static str, fn(RateConfig) -> Limit);

/// Each timed kind.
pub const TIMED_KINDS: [Kind; 5] = [
    ("token bucket", RateConfig::token_bucket),
    ("fixed window", RateConfig::fixed_window),
    ("sliding window", RateConfig::sliding_window),
    ("at_most", RateConfig::at_most),
    ("rate", RateConfig::rate),
];

impl RateConfig {
    /// Faster than anyone can call: one permit a nanosecond, which is the most that governor counts.
    pub const HIGH_RATE: Self = Self::new(1_000_000_000, Duration::from_secs(1));
    /// Once spent, it stays so for the whole run.
    pub const LOW_RATE: Self = Self::new(100, Duration::from_hours(24));
    /// Lasts a run on its burst, and what is taken stays taken.
    pub const LARGE_BURST: Self =
        Self::new(600, Duration::from_secs(600)).with_burst(1_000_000_000);

    /// `permits` in each `per`, all of which can be taken at once.
    pub const fn new(permits: u64, per: Duration) -> Self {
        Self {
            permits,
            per,
            burst: permits,
        }
    }

    /// The same rate with another burst.
    #[must_use]
    pub const fn with_burst(self, burst: u64) -> Self {
        Self { burst, ..self }
    }

    /// As a token bucket.
    pub fn token_bucket(self) -> Limit {
        Limit::token_bucket(self.burst, self.permits, self.per)
    }

    /// As a fixed window.
    pub fn fixed_window(self) -> Limit {
        Limit::fixed_window(self.burst, self.per)
    }

    /// As a sliding window of ten segments.
    pub fn sliding_window(self) -> Limit {
        Limit::sliding_window(self.burst, self.per, 10)
    }

    /// As `at_most`.
    pub fn at_most(self) -> Limit {
        Limit::at_most(self.burst, self.per)
    }

    /// As an even rate.
    pub fn rate(self) -> Limit {
        Limit::rate(self.permits, self.per, self.burst)
    }

    fn governor_quota(self) -> governor::Quota {
        let gap = (self.per / saturate_to_u32(self.permits)).max(Duration::from_nanos(1));
        let burst = saturate_to_u32(self.burst)
            .try_into()
            .expect("a burst is not zero");
        let quota = governor::Quota::with_period(gap).expect("the gap is not zero");
        quota.allow_burst(burst)
    }

    fn rate_net_builder(self) -> rate_net::Builder {
        let builder = rate_net::Builder::new().quota(saturate_to_u32(self.permits), self.per);
        builder.burst(saturate_to_u32(self.burst))
    }
}

/// Most peers count in 32 bits. Past that they get the largest limit that they take.
fn saturate_to_u32(permits: u64) -> u32 {
    permits.try_into().unwrap_or(u32::MAX)
}

/// Whether we granted. A lease is released at once, and a refusal's retry time is read.
#[inline]
pub fn is_granted<T>(result: Result<T, Refusal>) -> bool {
    result
        .map_err(|refusal| black_box(refusal.retry_after()))
        .is_ok()
}

/// Polls a future that stays where it is, with a waker that does nothing.
#[inline]
pub fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// The answer of a future that must not wait. One poll by hand leaves an executor's cost out.
#[inline]
pub fn expect_ready(future: impl Future<Output = bool>) -> bool {
    match poll(pin!(future)) {
        Poll::Ready(granted) => granted,
        Poll::Pending => panic!("a call waited"),
    }
}

/// Spreads `index` over `0..range` without a pattern that a cache or a branch could learn.
#[inline]
pub fn pseudo_random_index(index: u64, range: u64) -> u64 {
    // 2⁶⁴ divided by the golden ratio, the usual multiplier for spreading consecutive numbers.
    const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;
    let mixed = index.wrapping_mul(SPREAD);
    let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(SPREAD);
    ((u128::from(mixed) * u128::from(range)) >> 64) as u64
}
