//! A keyed limiter whose counts are in Redis.

mod builder;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use permitbook::{ConfigError, Limit, Quota, Refusal};

pub use self::builder::SharedLimiterBuilder;
use crate::Error;
use crate::acquire::SharedAcquire;
use crate::client::Redis;
use crate::counter::{Counter, Key, LimitChoice};
use crate::lease::SharedLease;
use crate::queue::Queues;
use crate::request::{Link, Request, look_up};
use crate::stats::SharedStats;

/// One limit for each key, shared by every process that builds a limiter of the same name.
///
/// A key is any text or bytes. For one overall limit, use one key, such as `""`. Clones share
/// their waiters and statistics.
///
/// ```no_run
/// # async fn example(redis: permitbook_redis::Redis) -> Result<(), Box<dyn std::error::Error>> {
/// use permitbook::Limit;
/// use permitbook_redis::SharedLimiter;
///
/// let exports = SharedLimiter::new(&redis, "exports", Limit::concurrency(2))?;
/// let lease = exports.acquire("alice", 1).await?;
/// // At most two of Alice's exports run at a time, on all machines together.
/// drop(lease);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SharedLimiter {
    pub(crate) counter: Arc<Counter>,
    pub(crate) queues: Queues,
}

impl SharedLimiter {
    /// A limiter with the default settings.
    ///
    /// # Errors
    /// As [`SharedLimiterBuilder::build`].
    pub fn new(redis: &Redis, name: &str, limit: Limit) -> Result<Self, ConfigError> {
        Self::builder(redis, name, limit).build()
    }

    /// A limiter with settings of your choice.
    pub fn builder(redis: &Redis, name: &str, limit: Limit) -> SharedLimiterBuilder {
        SharedLimiterBuilder::new(redis, name, limit)
    }

    /// Takes `permits` from `key`'s allowance if they are free now. It waits only for Redis.
    ///
    /// Zero permits is a probe: it is granted if anything is free, and takes nothing.
    ///
    /// # Errors
    /// The refusal. One that is `Unavailable` may have been charged, once.
    pub async fn try_acquire(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
    ) -> Result<SharedLease, Refusal> {
        self.create_request(key, permits).decide(None).await
    }

    /// [`try_acquire`](Self::try_acquire), with what is then left, if Redis said.
    pub async fn try_acquire_with_quota(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
    ) -> (Result<SharedLease, Refusal>, Option<Quota>) {
        let mut request = self.create_request(key, permits);
        request.request_quotas();
        let result = request.decide(None).await;
        (result, request.get_quotas().first().copied())
    }

    /// Waits for `permits`, in order with all processes' waiters for `key`.
    pub fn acquire(&self, key: impl AsRef<[u8]>, permits: u64) -> SharedAcquire {
        SharedAcquire::new(self.create_request(key, permits))
    }

    /// Holds `estimate` permits if they are free now, until the lease is
    /// [settled](SharedLease::settle) with the actual cost.
    ///
    /// The hold is renewed in the background. If the lease is dropped unsettled, or its process
    /// dies, the estimate is charged. On a concurrency limit it is an ordinary lease.
    ///
    /// # Errors
    /// The refusal.
    pub async fn try_reserve(
        &self,
        key: impl AsRef<[u8]>,
        estimate: u64,
    ) -> Result<SharedLease, Refusal> {
        self.create_request(key, estimate)
            .into_reserving()
            .decide(None)
            .await
    }

    /// Waits for `estimate` permits, and holds them as [`try_reserve`](Self::try_reserve) does.
    pub fn reserve(&self, key: impl AsRef<[u8]>, estimate: u64) -> SharedAcquire {
        SharedAcquire::new(self.create_request(key, estimate).into_reserving())
    }

    /// What `key` has left, and when more comes. It spends nothing.
    ///
    /// # Errors
    /// If Redis does not answer.
    pub async fn quota(&self, key: impl AsRef<[u8]>) -> Result<Quota, Error> {
        self.fetch_quota(self.get_key(key)).await
    }

    /// Counts `permits` as used, even past the limit. It does nothing to a concurrency limit.
    ///
    /// # Errors
    /// If Redis does not answer. The charge may have been made, so don't repeat it. A
    /// [local limit](crate::Outage::Local) for outages is then charged.
    pub async fn charge(&self, key: impl AsRef<[u8]>, permits: u64) -> Result<(), Error> {
        self.get_key(key).charge(permits).await
    }

    /// Grants `key` nothing for `duration`, in any process. Refills go on, and a shorter pause
    /// never cuts a longer one.
    ///
    /// # Errors
    /// If Redis does not answer.
    pub async fn pause_key_for(
        &self,
        key: impl AsRef<[u8]>,
        duration: Duration,
    ) -> Result<(), Error> {
        self.get_key(key).pause(duration).await
    }

    /// Ends the pause of `key`, in every process.
    ///
    /// # Errors
    /// If Redis does not answer.
    pub async fn resume_key(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        self.get_key(key).resume().await
    }

    /// Clears the usage of `key`, and any lock-out. Leases and reservations stay counted, and a
    /// pause goes on.
    ///
    /// # Errors
    /// If Redis does not answer.
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        self.get_key(key).reset().await
    }

    /// Gives `key` its own limit in every process, keeping its usage. Redis stores the key, with
    /// that limit, until it is [removed](Self::remove_key_limit).
    ///
    /// # Errors
    /// If [`set_limit`](Self::set_limit) would reject `limit`, or Redis does not answer.
    pub async fn set_key_limit(&self, key: impl AsRef<[u8]>, limit: Limit) -> Result<(), Error> {
        self.get_key(key).set_override(Some(&limit)).await
    }

    /// Returns `key` to each process's own limit, keeping its usage.
    ///
    /// # Errors
    /// If Redis does not answer.
    pub async fn remove_key_limit(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        self.get_key(key).set_override(None).await
    }

    /// Changes the limit that this process applies. Each key keeps what it has used.
    ///
    /// Processes with different limits each apply their own to the grants of all.
    ///
    /// # Errors
    /// If Redis cannot count the limit, or it changes between concurrency and a timed kind.
    pub fn set_limit(&self, limit: Limit) -> Result<(), ConfigError> {
        let mut limit = self.counter.convert_limit(&limit)?;
        limit.changed_at = Some(self.counter.dispatcher.time.now());
        self.counter.lock_state().settings.limit = Arc::new(limit);
        self.queues.notify_all();
        Ok(())
    }

    /// Refuses this process's waiters and later requests as `Closed`. Leases stay valid.
    pub fn close(&self) {
        self.counter.lock_state().is_closed = true;
        self.queues.notify_all();
    }

    /// This process's counters. [`quota`](Self::quota) says what a key has left.
    pub fn stats(&self) -> SharedStats {
        self.counter
            .reporter
            .get_stats(self.queues.sum_pending_permits())
    }

    pub(crate) async fn fetch_quota(&self, key: Key) -> Result<Quota, Error> {
        let answer = look_up(&[self.create_link(key, 0)], None).await?;
        Ok(answer.parts[0].to_quota())
    }

    pub(crate) fn get_key(&self, key: impl AsRef<[u8]>) -> Key {
        self.counter.get_key(key.as_ref(), LimitChoice::Default)
    }

    pub(crate) fn create_link(&self, key: Key, permits: u64) -> Link {
        Link::new(key, self.queues.clone(), permits)
    }

    fn create_request(&self, key: impl AsRef<[u8]>, permits: u64) -> Request {
        Request::single(self.create_link(self.get_key(key), permits))
    }
}

impl fmt::Debug for SharedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedLimiter")
            .field("name", &self.counter.name)
            .finish_non_exhaustive()
    }
}
