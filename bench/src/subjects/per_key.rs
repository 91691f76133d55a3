//! Limiters with a limit for each key.

use std::hash::{BuildHasher, Hash};
use std::hint::black_box;
use std::num::NonZeroU32;
use std::sync::Arc;

use dashmap::DashMap;
use governor::clock::DefaultClock;
use governor::state::keyed::DashMapStateStore;
use permitbook::{Keyed, Limit};
use throttle_net::PerKey;
use tokio::sync::Semaphore;

use super::{RateConfig, is_granted, saturate_to_u32};

/// Our default cap on keys. The peers that have a cap get the same one.
const MAX_KEYS: usize = 4_000_000;

/// The candidate name of [`RateConfig::keyed_governor_ahash`].
pub const GOVERNOR_AHASH: &str = "governor with aHash";

/// governor's keyed limiter, with the hasher `S`.
pub type KeyedGovernor<K, S> = governor::RateLimiter<K, DashMapStateStore<K, S>, DefaultClock>;

/// What every library can use as a key.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {
    /// The target ratio against governor with its default hasher, for keys of this type.
    const TARGET_RATIO: f64;

    /// The form in which rate-net looks a key up without copying it.
    fn as_raw(&self) -> impl AsRef<[u8]>;
}

impl Key for u64 {
    const TARGET_RATIO: f64 = 2.0;

    #[inline]
    fn as_raw(&self) -> impl AsRef<[u8]> {
        self.to_be_bytes()
    }
}

impl Key for String {
    const TARGET_RATIO: f64 = 1.5;

    #[inline]
    fn as_raw(&self) -> impl AsRef<[u8]> {
        self
    }
}

/// Ours, with default settings.
pub fn create_keyed_limiter<K: Key>(limit: Limit) -> Keyed<K> {
    Keyed::new(limit).expect("the limit is valid")
}

impl RateConfig {
    /// governor as `RateLimiter::keyed` makes it: a `DashMap` with SipHash.
    pub fn keyed_governor<K: Key>(self) -> KeyedGovernor<K, std::hash::RandomState> {
        governor::RateLimiter::keyed(self.governor_quota())
    }

    /// governor with the hasher that we use.
    pub fn keyed_governor_ahash<K: Key>(self) -> KeyedGovernor<K, ahash::RandomState> {
        governor::RateLimiter::dashmap_with_hasher(self.governor_quota(), ahash::RandomState::new())
    }

    /// rate-net's keyed limiter, with its default algorithm.
    pub fn keyed_rate_net(self) -> rate_net::RateLimiter {
        self.rate_net_builder()
            .eviction(rate_net::Eviction::capacity(MAX_KEYS))
            .build()
    }

    /// throttle-net's bucket per key, which drops keys that were idle for a period.
    pub fn keyed_throttle_net<K: Key>(self) -> PerKey<K> {
        let builder = PerKey::builder().rate(saturate_to_u32(self.permits), self.per);
        let eviction = throttle_net::Eviction::new(MAX_KEYS, self.per);
        builder
            .burst(saturate_to_u32(self.burst))
            .eviction(eviction)
            .build()
    }
}

/// What people write for concurrency per key, which no peer offers. It never forgets a key.
pub struct SemaphoreMap<K> {
    semaphores: DashMap<K, Arc<Semaphore>, ahash::RandomState>,
    limit: usize,
}

impl<K: Key> SemaphoreMap<K> {
    /// Its name in a row.
    pub const NAME: &str = "dashmap of tokio semaphores";

    /// `limit` permits for each key.
    pub fn new(limit: usize) -> Self {
        Self {
            semaphores: DashMap::default(),
            limit,
        }
    }

    /// A key's semaphore, cloned so that no lock on the map is held with the permit.
    #[inline]
    pub fn of(&self, key: &K) -> Arc<Semaphore> {
        if let Some(semaphore) = self.semaphores.get(key) {
            return semaphore.clone();
        }
        let entry = self.semaphores.entry(key.clone());
        entry
            .or_insert_with(|| Arc::new(Semaphore::new(self.limit)))
            .clone()
    }
}

/// Asks for a key's permits without waiting.
pub trait TryAcquireKey<K>: Sync + 'static {
    /// Whether they were granted. Any lease is released, and any retry time is read.
    fn try_take(&self, key: &K, permits: u32) -> bool;

    /// How many keys it keeps.
    fn key_count(&self) -> usize;

    /// Takes permits and never gives them back.
    fn consume_permits(&self, key: &K, permits: u32) {
        assert!(
            self.try_take(key, permits),
            "the permits to consume must be available"
        );
    }

    /// The clean-up that a user has to call, if any.
    fn clean_up(&self) {}
}

impl<K: Key> TryAcquireKey<K> for Keyed<K> {
    #[inline]
    fn try_take(&self, key: &K, permits: u32) -> bool {
        is_granted(self.try_acquire(key, permits.into()))
    }

    fn key_count(&self) -> usize {
        self.len()
    }

    fn consume_permits(&self, key: &K, permits: u32) {
        std::mem::forget(
            self.try_acquire(key, permits.into())
                .expect("a new key is full"),
        );
    }
}

impl<K: Key, S: BuildHasher + Clone + Send + Sync + 'static> TryAcquireKey<K>
    for KeyedGovernor<K, S>
{
    #[inline]
    fn try_take(&self, key: &K, permits: u32) -> bool {
        let result = match NonZeroU32::new(permits) {
            Some(many) if permits > 1 => self.check_key_n(key, many).expect("it fits the burst"),
            _ => self.check_key(key),
        };
        result
            .map_err(|refusal| black_box(refusal.earliest_possible()))
            .is_ok()
    }

    fn key_count(&self) -> usize {
        self.len()
    }

    fn clean_up(&self) {
        self.retain_recent();
    }
}

impl<K: Key> TryAcquireKey<K> for rate_net::RateLimiter {
    #[inline]
    fn try_take(&self, key: &K, permits: u32) -> bool {
        self.check_n_bytes(key.as_raw(), permits)
            .retry_after()
            .map(black_box)
            .is_none()
    }

    fn key_count(&self) -> usize {
        self.tracked_keys()
    }

    fn clean_up(&self) {
        self.retain_recent();
    }
}

impl<K: Key> TryAcquireKey<K> for PerKey<K> {
    /// A retry time would take a second call, which it is spared.
    #[inline]
    fn try_take(&self, key: &K, permits: u32) -> bool {
        self.try_acquire_with_cost(key, permits)
    }

    fn key_count(&self) -> usize {
        self.len()
    }
}

impl<K: Key> TryAcquireKey<K> for SemaphoreMap<K> {
    #[inline]
    fn try_take(&self, key: &K, permits: u32) -> bool {
        self.of(key).try_acquire_many(permits).is_ok()
    }

    fn key_count(&self) -> usize {
        self.semaphores.len()
    }

    fn consume_permits(&self, key: &K, permits: u32) {
        self.of(key)
            .try_acquire_many(permits)
            .expect("a new key is full")
            .forget();
    }
}
