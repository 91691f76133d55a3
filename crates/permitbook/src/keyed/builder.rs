//! The settings of a [`Keyed`].

use std::fmt;
use std::sync::Arc;

use permitbook_core::{ConfigError, Limit};

use super::Keyed;
use super::key::{Key, Tier, TierFunction};
use super::key_space::KeySpace;
use crate::config::{LimiterConfig, config_methods};
use crate::sync::AtomicUsize;

/// A few hundred megabytes at most, with short keys.
const DEFAULT_MAX_KEYS: usize = 4_000_000;

/// The settings of a [`Keyed`], from [`Keyed::builder`].
#[must_use = "a builder does nothing until it is built"]
pub struct KeyedBuilder<K> {
    pub(super) config: LimiterConfig,
    max_keys: usize,
    max_waiters: Option<usize>,
    tier_of: Option<TierFunction<K>>,
}

impl<K: Key> KeyedBuilder<K> {
    pub(super) fn new(limit: Limit) -> Self {
        Self {
            config: LimiterConfig::new(limit),
            max_keys: DEFAULT_MAX_KEYS,
            max_waiters: None,
            tier_of: None,
        }
    }

    config_methods!();

    /// Stores at most `count` keys. Beyond that, a new key is `TooManyKeys` until a stored one
    /// expires. The default is 4 million.
    pub fn max_keys(mut self, count: usize) -> Self {
        self.max_keys = count;
        self
    }

    /// Lets at most `count` requests wait, over all keys. Beyond that, a request that would have to
    /// wait is `QueueFull`. The default is no bound.
    pub fn max_waiters(mut self, count: usize) -> Self {
        self.max_waiters = Some(count);
        self
    }

    /// Lets `tier_of` give a key another limit, or exempt it.
    ///
    /// It is called, outside every lock, for each key that is not stored. So a key stays in its
    /// tier until it is evicted; to change its limit at once, use [`Keyed::set_key_limit`].
    pub fn tiers(mut self, tier_of: impl Fn(&K) -> Tier + Send + Sync + 'static) -> Self {
        self.tier_of = Some(Box::new(tier_of));
        self
    }

    /// Builds the keyed limiter. The periods and windows of all its keys start now.
    ///
    /// # Errors
    /// Names the invalid setting.
    pub fn build(self) -> Result<Keyed<K>, ConfigError> {
        let limit = self.config.limit.clone();
        if self.max_keys == 0 {
            return Err(ConfigError::new("max_keys", "must be more than zero"));
        }
        let mut config = self.config.into_shard_config()?;
        config.free_waiter_slots = self.max_waiters.map(AtomicUsize::new).map(Arc::new);
        let space = KeySpace::new(&config, &limit, self.max_keys, self.tier_of)?;
        Ok(Keyed {
            space: Arc::new(space),
        })
    }
}

impl<K> fmt::Debug for KeyedBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedBuilder")
            .field("limit", &self.config.limit)
            .field("max_keys", &self.max_keys)
            .finish_non_exhaustive()
    }
}
