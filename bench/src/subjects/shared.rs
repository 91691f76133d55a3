//! Limiters with one limit that all callers share.

use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::Duration;

use gardal::{FastClock, PaddedAtomicStorage, QuantaClock, TokenBucket};
use governor::DefaultDirectRateLimiter as Governor;
use permitbook::{Limit, Limiter};
use rate_net::{CoarseClock, DirectLimiter};
use throttle_net::{Bulkhead, Clock, Limiter as _, Throttle};
use tokio::sync::Semaphore;

use super::{RateConfig, is_granted, saturate_to_u32};
use crate::{Call, Candidate, Outcome, Row, calls};

/// gardal's bucket with its default thread-safe storage.
type Gardal<C> = TokenBucket<PaddedAtomicStorage, C>;

/// Ours, with default settings.
pub fn create_limiter(limit: Limit) -> Limiter {
    Limiter::new(limit).expect("the limit is valid")
}

impl RateConfig {
    /// governor, on its default TSC clock.
    pub fn governor(self) -> Governor {
        Governor::direct(self.governor_quota())
    }

    /// gardal, starting full, on the TSC clock that governor also uses.
    pub fn gardal(self) -> Gardal<QuantaClock> {
        Gardal::new(self.gardal_limit(), QuantaClock)
    }

    /// gardal on its cached clock, which advances only while a `quanta::Upkeep` thread runs.
    pub fn gardal_with_ticker(self) -> Gardal<FastClock> {
        Gardal::new(self.gardal_limit(), FastClock)
    }

    /// gardal takes a 32-bit count per hour or per second. This uses the finer one that fits.
    fn gardal_limit(self) -> gardal::Limit {
        let to_nonzero = |count| {
            NonZeroU32::new(saturate_to_u32(count)).expect("the rate and burst must be positive")
        };
        let per_second = self.permits as f64 / self.per.as_secs_f64();
        let per_hour = (per_second * 3600.0).round() as u64;
        let limit = if per_hour <= u32::MAX.into() {
            gardal::Limit::per_hour(to_nonzero(per_hour))
        } else {
            gardal::Limit::per_second(to_nonzero(per_second.round() as u64))
        };
        limit.with_burst(to_nonzero(self.burst))
    }

    /// leaky-bucket, starting full and fair, as it is by default.
    pub fn leaky_bucket(self) -> leaky_bucket::RateLimiter {
        self.leaky_bucket_with(true)
    }

    /// leaky-bucket in the mode whose grants read no clock.
    pub fn unfair_leaky_bucket(self) -> leaky_bucket::RateLimiter {
        self.leaky_bucket_with(false)
    }

    fn leaky_bucket_with(self, fair: bool) -> leaky_bucket::RateLimiter {
        leaky_bucket::RateLimiter::builder()
            .fair(fair)
            .max(self.burst as usize)
            .initial(self.burst as usize)
            .refill(self.permits as usize)
            .interval(self.per)
            .build()
    }

    /// ratelimit, starting full.
    pub fn ratelimit(self) -> ratelimit::Ratelimiter {
        let builder = ratelimit::Ratelimiter::builder(self.permits).period(self.per);
        let builder = builder.max_tokens(self.burst).initial_available(self.burst);
        builder.build().expect("the rate configuration is valid")
    }

    /// rate-net's unkeyed limiter, with its default algorithm.
    pub fn rate_net(self) -> DirectLimiter {
        self.rate_net_builder().build_direct()
    }

    /// rate-net on its optional clock, which a thread of its own moves each millisecond.
    pub fn rate_net_with_ticker(self) -> DirectLimiter<CoarseClock> {
        let clock = CoarseClock::spawn(Duration::from_millis(1)).expect("a thread can start");
        self.rate_net_builder().clock(clock).build_direct()
    }

    /// throttle-net's token bucket.
    pub fn throttle_net(self) -> Throttle {
        let builder = Throttle::builder().rate(saturate_to_u32(self.permits), self.per);
        builder.burst(saturate_to_u32(self.burst)).build()
    }
}

/// Asks for permits without waiting.
pub trait TryAcquire: Sync {
    /// Whether they were granted. Any lease is released, and any retry time is read.
    fn try_take(&self, permits: u32) -> bool;

    /// Takes permits and never gives them back.
    fn consume_permits(&self, permits: u32) {
        assert!(
            self.try_take(permits),
            "the permits to consume must be available"
        );
    }
}

impl TryAcquire for Limiter {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        is_granted(self.try_acquire(permits.into()))
    }

    fn consume_permits(&self, permits: u32) {
        std::mem::forget(
            self.try_acquire(permits.into())
                .expect("a new limit is full"),
        );
    }
}

impl TryAcquire for Governor {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        let result = match NonZeroU32::new(permits) {
            Some(many) if permits > 1 => self.check_n(many).expect("it fits the burst"),
            _ => self.check(),
        };
        // As an instant: to make it a duration, governor would read its clock a second time.
        result
            .map_err(|refusal| black_box(refusal.earliest_possible()))
            .is_ok()
    }
}

impl<C: gardal::Clock + Sync> TryAcquire for Gardal<C> {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        let permits = NonZeroU32::new(permits).expect("`permits` must be positive");
        // Read in gardal's own representation, without the conversion to a `Duration`.
        self.try_consume(permits)
            .map_err(|refusal| black_box(refusal.earliest_retry_after_nanos()))
            .is_ok()
    }
}

impl TryAcquire for leaky_bucket::RateLimiter {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        self.try_acquire(permits as usize)
    }
}

impl TryAcquire for ratelimit::Ratelimiter {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        self.try_wait_n(permits.into()).map_err(black_box).is_ok()
    }
}

impl<C: Clock + Clone> TryAcquire for DirectLimiter<C> {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        self.check_n(permits).retry_after().map(black_box).is_none()
    }
}

impl TryAcquire for Throttle {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        self.acquire_cost(permits)
            .retry_after()
            .map(black_box)
            .is_none()
    }
}

impl TryAcquire for Semaphore {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        self.try_acquire_many(permits).is_ok()
    }

    fn consume_permits(&self, permits: u32) {
        self.try_acquire_many(permits)
            .expect("a new semaphore is full")
            .forget();
    }
}

impl TryAcquire for Bulkhead {
    #[inline]
    fn try_take(&self, permits: u32) -> bool {
        assert_eq!(permits, 1, "a bulkhead has no weights");
        self.try_acquire().is_some()
    }

    fn consume_permits(&self, permits: u32) {
        for _ in 0..permits {
            std::mem::forget(self.try_acquire().expect("a new bulkhead is empty"));
        }
    }
}

/// Waits for one permit.
pub trait Acquire: Send + Sync + 'static {
    /// Does `work` with the permit, and says whether it was granted.
    fn with_permit(
        &self,
        work: impl Future<Output = ()> + Send,
    ) -> impl Future<Output = bool> + Send;
}

/// Implements [`Acquire`] from a library's own waiting call, and the pattern of a grant.
macro_rules! acquire_by {
    ($subject:ty, $grant:pat, |$this:ident| $wait:expr) => {
        impl Acquire for $subject {
            #[inline]
            #[allow(irrefutable_let_patterns, reason = "some libraries never refuse")]
            async fn with_permit(&self, work: impl Future<Output = ()> + Send) -> bool {
                let $this = self;
                let $grant = $wait.await else { return false };
                work.await;
                true
            }
        }
    };
}

acquire_by!(Limiter, Ok(_lease), |ours| ours.acquire(1));
acquire_by!(Governor, (), |peer| peer.until_ready());
acquire_by!(leaky_bucket::RateLimiter, (), |peer| peer.acquire_one());
acquire_by!(DirectLimiter, Ok(()), |peer| peer.try_until_ready());
acquire_by!(Throttle, Ok(()), |peer| peer.acquire());
acquire_by!(Semaphore, Ok(_lease), |peer| peer.acquire());
acquire_by!(Bulkhead, Ok(_lease), |peer| peer.acquire());

/// Puts every candidate of a row through the same calls.
#[derive(Debug, Clone, Copy)]
pub struct CandidateSet<W> {
    outcome: Outcome,
    used_permits: u32,
    weight: W,
}

impl CandidateSet<()> {
    /// Calls for one permit each, after `used_permits` permits have been taken for good.
    pub fn new(
        outcome: Outcome,
        used_permits: u32,
    ) -> CandidateSet<impl Fn(Call) -> u32 + Copy + Sync> {
        CandidateSet {
            outcome,
            used_permits,
            weight: |_| 1,
        }
    }
}

impl<W: Fn(Call) -> u32 + Copy + Sync + 'static> CandidateSet<W> {
    /// Calls for `weight` permits instead.
    pub fn with_weight<V: Fn(Call) -> u32>(self, weight: V) -> CandidateSet<V> {
        CandidateSet {
            outcome: self.outcome,
            used_permits: self.used_permits,
            weight,
        }
    }

    /// A candidate that asks `subject` without waiting.
    pub fn build_candidate(self, subject: impl TryAcquire + 'static) -> Candidate<'static> {
        self.build_candidate_with(subject, |subject, permits| subject.try_take(permits))
    }

    /// A candidate that asks `subject` by `call`.
    pub fn build_candidate_with<S: TryAcquire + 'static>(
        self,
        subject: S,
        call: impl Fn(&S, u32) -> bool + Sync + 'static,
    ) -> Candidate<'static> {
        if self.used_permits > 0 {
            subject.consume_permits(self.used_permits);
        }
        let weight = self.weight;
        calls(self.outcome, move |at| call(&subject, weight(at)))
    }

    /// `ours` beside each peer that limits by time, asked without waiting.
    pub fn compare_with_timed_peers(
        self,
        ours: Candidate<'static>,
        config: RateConfig,
    ) -> Row<'static> {
        Row::new(ours)
            .peer("governor", self.build_candidate(config.governor()))
            .peer("gardal", self.build_candidate(config.gardal()))
            .peer("ratelimit", self.build_candidate(config.ratelimit()))
            .peer("rate-net", self.build_candidate(config.rate_net()))
            .peer("throttle-net", self.build_candidate(config.throttle_net()))
            .peer("leaky-bucket", self.build_candidate(config.leaky_bucket()))
    }

    /// `ours` beside each peer that limits concurrency, asked without waiting.
    pub fn compare_with_semaphores(self, ours: Candidate<'static>, limit: u32) -> Row<'static> {
        Row::new(ours)
            .peer(
                "tokio",
                self.build_candidate(Semaphore::new(limit as usize)),
            )
            .peer("throttle-net", self.build_candidate(Bulkhead::new(limit)))
    }
}
