//! The settings of a shared limiter.

use std::sync::Arc;
use std::time::Duration;

use permitbook::{ConfigError, Headroom, Limit, Order};
use permitbook_core::QueueConfig;

use super::SharedLimiter;
use crate::client::Redis;
use crate::counter::{Counter, Settings};
use crate::key::Keyspace;
use crate::outage::{Outage, Policy};
use crate::queue::Queues;
use crate::script::ScriptLimit;
use crate::stats::Reporter;

const DEFAULT_LEASE_LIFE: Duration = Duration::from_secs(15);
const MIN_LEASE_LIFE: Duration = Duration::from_millis(100);
const MAX_LEASE_LIFE: Duration = Duration::from_secs(24 * 3600);

/// The settings of a [`SharedLimiter`].
#[must_use]
#[derive(Clone, Debug)]
pub struct SharedLimiterBuilder {
    redis: Redis,
    name: String,
    limit: Limit,
    queue: QueueConfig,
    headroom: f64,
    group: Option<String>,
    outage: Outage,
    lease_life: Duration,
    is_silent: bool,
    /// The `limiter` label of metrics, if it is not the name.
    pub(crate) label: Option<String>,
    /// The key of an overall limit.
    pub(crate) overall_key: Vec<u8>,
}

impl SharedLimiterBuilder {
    pub(super) fn new(redis: &Redis, name: &str, limit: Limit) -> Self {
        Self {
            redis: redis.clone(),
            name: name.to_owned(),
            limit,
            queue: QueueConfig::default(),
            headroom: 0.0,
            group: None,
            outage: Outage::default(),
            lease_life: DEFAULT_LEASE_LIFE,
            is_silent: false,
            label: None,
            overall_key: Vec::new(),
        }
    }

    /// How many permits each process, or each of its tokio runtimes, may wait for on one key, and
    /// who is served first. By default the queue is unbounded and oldest-first.
    pub fn queue(mut self, limit: u64, order: Order) -> Self {
        self.queue = QueueConfig::bounded(limit, order);
        self
    }

    /// Keeps `share` of each key's capacity, from 0 to below 1, for requests with a
    /// [priority](crate::SharedAcquire::priority) above 0. Each process applies its own setting to
    /// its own requests. The default is 0.
    pub fn headroom(mut self, share: f64) -> Self {
        self.headroom = share;
        self
    }

    /// What to answer when Redis does not. The default is to refuse as `Unavailable`.
    pub fn on_outage(mut self, outage: Outage) -> Self {
        self.outage = outage;
        self
    }

    /// How long a concurrency lease or a reservation outlasts a holder that died. A living holder
    /// renews it three times in each life. The default is 15 s.
    pub fn lease_life(mut self, life: Duration) -> Self {
        self.lease_life = life;
        self
    }

    /// Keeps all of this limiter's keys in the cluster slot of `group`, so that a
    /// [`SharedChain`](crate::SharedChain) can take it with others of that group.
    ///
    /// One node then carries them all. The group is part of each key's name, so changing it starts
    /// the counts anew.
    pub fn pin(mut self, group: &str) -> Self {
        self.group = Some(group.to_owned());
        self
    }

    /// Reports no metrics or tracing events for this limiter's grants, refusals and waits.
    pub fn silent(mut self) -> Self {
        self.is_silent = true;
        self
    }

    /// Checks the settings, without asking Redis.
    ///
    /// # Errors
    /// Names the setting that cannot work. Redis cannot count a custom or manual limit, one that
    /// does not start full, more than 10¹⁵ permits, more than 1,000 segments, a period with a
    /// fraction of a microsecond, or a limit that takes over 100 years to refill.
    pub fn build(self) -> Result<SharedLimiter, ConfigError> {
        if self.name.is_empty() {
            return Err(ConfigError::new("name", "must not be empty"));
        }
        if !(MIN_LEASE_LIFE..=MAX_LEASE_LIFE).contains(&self.lease_life) {
            return Err(ConfigError::new(
                "lease_life",
                "must be between 100 ms and a day",
            ));
        }
        let Redis {
            dispatcher,
            prefix,
            hasher,
            ..
        } = self.redis;
        let space = Keyspace::new(
            &prefix,
            &self.name,
            self.limit.counts_leases(),
            self.group.as_deref(),
        );
        let settings = Settings {
            limit: Arc::new(ScriptLimit::new(&self.limit, self.lease_life)?),
            tiers: Vec::new(),
            queue: self.queue,
            headroom: Headroom::new(self.headroom, &self.limit)?,
            policy: Policy::new(self.outage, &self.limit)?,
        };
        let reporter = Reporter::new(self.label.unwrap_or(self.name).into(), self.is_silent);
        let counter = Counter::new(
            dispatcher,
            hasher,
            &self.overall_key,
            reporter,
            space,
            settings,
        );
        Ok(SharedLimiter {
            counter: Arc::new(counter),
            queues: Queues::default(),
        })
    }
}
