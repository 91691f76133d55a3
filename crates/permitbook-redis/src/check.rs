//! Tests a deployment with the calls that limiters make.

use std::time::Duration;

use permitbook::Limit;

use crate::Error;
use crate::client::Redis;
use crate::limiter::SharedLimiter;

impl Redis {
    /// Connects, reserves and settles a timed limit, acquires and releases a concurrency lease, and
    /// reads the eviction policy of each primary. The keys that it writes expire within seconds.
    ///
    /// It logs a warning if an ACL denies `INFO`, so that the eviction policy is unknown, or if it
    /// cannot subscribe to notifications, so that waiters poll.
    ///
    /// # Errors
    /// Says why decisions would be `Unavailable`: no server, a wrong password, a missing right.
    /// Also fails if a server has a `maxmemory` and a policy other than `noeviction`, unless
    /// [`accept_eviction`](crate::RedisBuilder::accept_eviction) was called.
    pub async fn check(&self) -> Result<(), Error> {
        // The limits are high enough that concurrent checks do not refuse each other.
        let capacity = u32::MAX.into();
        for limit in [
            Limit::fixed_window(capacity, Duration::from_millis(1)),
            Limit::concurrency(capacity),
        ] {
            let limiter = SharedLimiter::builder(self, "permitbook-check", limit)
                .silent()
                .build();
            let limiter = limiter.map_err(|error| Error::permanent(error.to_string()))?;
            let lease = limiter.try_reserve("", 1).await.map_err(|refusal| {
                self.last_error()
                    .unwrap_or_else(|| Error::new(refusal.to_string()))
            })?;
            lease.release().await?;
        }
        let connection = &self.dispatcher.connection;
        if !self.accepts_eviction {
            connection.check_eviction_policies().await?;
        }
        if let Err(cause) = connection.check_notifications().await {
            tracing::warn!(%cause, "waiters will poll Redis, since they cannot subscribe to notifications");
        }
        Ok(())
    }
}
