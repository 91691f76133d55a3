//! The settings that both builders take.

use std::sync::{Arc, LazyLock};

use permitbook_core::{ConfigError, Headroom, Limit, LimiterName, QueueConfig};

use crate::clock::TimeSourceBuilder;
use crate::shard::{Name, ShardConfig};
use crate::telemetry::Telemetry;

pub(crate) struct LimiterConfig {
    pub(crate) limit: Limit,
    pub(crate) queue: QueueConfig,
    pub(crate) headroom: f64,
    pub(crate) clock: TimeSourceBuilder,
    pub(crate) name: Option<Arc<str>>,
    pub(crate) is_silent: bool,
}

impl LimiterConfig {
    pub(crate) fn new(limit: Limit) -> Self {
        Self {
            limit,
            queue: QueueConfig::default(),
            headroom: 0.0,
            clock: TimeSourceBuilder::default(),
            name: None,
            is_silent: false,
        }
    }

    /// Starts the limiter's clock.
    pub(crate) fn into_shard_config(self) -> Result<ShardConfig, ConfigError> {
        static UNNAMED: LazyLock<Arc<str>> = LazyLock::new(|| Name::UNNAMED.into());
        let label = || self.name.as_ref().unwrap_or(&UNNAMED).clone();
        Ok(ShardConfig {
            headroom: Headroom::new(self.headroom, &self.limit)?,
            telemetry: Telemetry::new((!self.is_silent).then(label)),
            name: self.name.map(|full| {
                let short = LimiterName::new(&full);
                Arc::new(Name { full, short })
            }),
            time: self.clock.build(),
            queue: self.queue,
            free_waiter_slots: None,
        })
    }
}

/// The methods of a builder that has a `config: LimiterConfig` field.
macro_rules! config_methods {
    () => {
        /// Bounds the queue to `queue_limit` permits, and sets its order. With keys, each key has
        /// its own queue. The default is unbounded and oldest-first.
        pub fn queue(mut self, queue_limit: u64, order: $crate::Order) -> Self {
            self.config.queue = permitbook_core::QueueConfig::bounded(queue_limit, order);
            self
        }

        /// Keeps `share` of the capacity, from 0 to below 1, for requests with a
        /// [priority](crate::Acquire::priority) above 0. Other requests are granted only if they
        /// leave that much available. With keys, each key has its own. The default is 0.
        pub fn headroom(mut self, share: f64) -> Self {
            self.config.headroom = share;
            self
        }

        /// Uses `clock` for decisions and timers. The default is [`SystemClock`](crate::SystemClock).
        pub fn clock(mut self, clock: impl $crate::Clock) -> Self {
            self.config.clock = $crate::clock::TimeSourceBuilder::new(clock);
            self
        }

        /// Names the limiter in refusals, metrics and traces. The default is `"unnamed"`.
        pub fn name(mut self, name: impl AsRef<str>) -> Self {
            self.config.name = Some(name.as_ref().into());
            self
        }

        /// Reports nothing to `metrics` or `tracing`, even if those features are enabled.
        pub fn silent(mut self) -> Self {
            self.config.is_silent = true;
            self
        }
    };
}

pub(crate) use config_methods;
