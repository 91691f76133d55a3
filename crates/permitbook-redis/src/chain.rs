//! Several shared limits in one atomic step.

use std::sync::Arc;

use permitbook::{ConfigError, Refusal};

use crate::acquire::SharedAcquire;
use crate::lease::SharedLease;
use crate::limiter::SharedLimiter;
use crate::request::Request;

/// Bounds the work of one run of the script, during which Redis serves nobody else.
const MAX_LINKS: usize = 64;

/// Limiters that are taken together or not at all, each under a key of its own.
///
/// A refusal spends nothing, and names the link with the longest wait. A chain that has waited for
/// one link can hold it while it waits for another. Give an overall limit the key `""`, so that it
/// is never held during a wait for a user's own key.
///
/// ```no_run
/// # async fn example(redis: permitbook_redis::Redis) -> Result<(), Box<dyn std::error::Error>> {
/// use permitbook_redis::{SharedChain, SharedLimiter};
///
/// let per_user = SharedLimiter::builder(&redis, "user", "100/min".parse()?).pin("api").build()?;
/// let overall = SharedLimiter::builder(&redis, "site", "5000/min".parse()?).pin("api").build()?;
/// let both = SharedChain::new([&per_user, &overall])?;
///
/// let lease = both.try_acquire([("alice", 1), ("", 1)]).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct SharedChain<const N: usize>([SharedLimiter; N]);

impl<const N: usize> SharedChain<N> {
    /// # Errors
    /// If the limiters cannot be taken atomically: they must differ, come from one
    /// [`Redis`](crate::Redis), and on a cluster be [pinned](crate::SharedLimiterBuilder::pin) to
    /// one group.
    pub fn new(limiters: [&SharedLimiter; N]) -> Result<Self, ConfigError> {
        check_atomic(&limiters, false)?;
        Ok(Self(limiters.map(Clone::clone)))
    }

    /// Takes each link's permits under its key, if all are free now.
    ///
    /// # Errors
    /// The refusal, whose [`link`](Refusal::link) counts from 0 in the order listed.
    pub async fn try_acquire(
        &self,
        links: [(impl AsRef<[u8]>, u64); N],
    ) -> Result<SharedLease, Refusal> {
        self.create_request(links).decide(None).await
    }

    /// Waits for every link.
    pub fn acquire(&self, links: [(impl AsRef<[u8]>, u64); N]) -> SharedAcquire {
        SharedAcquire::new(self.create_request(links))
    }

    /// Like [`try_acquire`](Self::try_acquire), but [reserves](SharedLimiter::try_reserve) each link
    /// until it is [settled](SharedLease::settle_at).
    ///
    /// # Errors
    /// The refusal.
    pub async fn try_reserve(
        &self,
        links: [(impl AsRef<[u8]>, u64); N],
    ) -> Result<SharedLease, Refusal> {
        self.create_request(links)
            .into_reserving()
            .decide(None)
            .await
    }

    /// Waits for every link, and reserves them as [`try_reserve`](Self::try_reserve) does.
    pub fn reserve(&self, links: [(impl AsRef<[u8]>, u64); N]) -> SharedAcquire {
        SharedAcquire::new(self.create_request(links).into_reserving())
    }

    fn create_request(&self, links: [(impl AsRef<[u8]>, u64); N]) -> Request {
        let links = self.0.iter().zip(links);
        Request::chain(
            links.map(|(limiter, (key, permits))| {
                limiter.create_link(limiter.get_key(key), permits)
            }),
        )
    }
}

/// A [`SharedChain`] whose links all take the same key. It needs no pin on a cluster: one key's
/// counts lie together, and different keys spread over the nodes.
///
/// ```no_run
/// # async fn example(redis: permitbook_redis::Redis) -> Result<(), Box<dyn std::error::Error>> {
/// use permitbook_redis::{SameKeyChain, SharedLimiter};
///
/// let requests = SharedLimiter::new(&redis, "requests", "500/min".parse()?)?;
/// let tokens = SharedLimiter::new(&redis, "tokens", "200000/min".parse()?)?;
/// let both = SameKeyChain::new([&requests, &tokens])?;
///
/// let mut lease = both.reserve("alice", [1, 1500]).await?;
/// lease.settle_at(0, 1).await?;
/// // ... the work turns out to cost less than the estimate ...
/// lease.settle_at(1, 400).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct SameKeyChain<const N: usize>(SharedChain<N>);

impl<const N: usize> SameKeyChain<N> {
    /// # Errors
    /// If the limiters cannot be taken atomically: they must differ, come from one
    /// [`Redis`](crate::Redis), and on a cluster be pinned to one group or not at all.
    pub fn new(limiters: [&SharedLimiter; N]) -> Result<Self, ConfigError> {
        check_atomic(&limiters, true)?;
        Ok(Self(SharedChain(limiters.map(Clone::clone))))
    }

    /// Takes each link's permits under `key`, if all are free now.
    ///
    /// # Errors
    /// The refusal, whose [`link`](Refusal::link) counts from 0 in the order listed.
    pub async fn try_acquire(
        &self,
        key: impl AsRef<[u8]>,
        permits: [u64; N],
    ) -> Result<SharedLease, Refusal> {
        self.0
            .try_acquire(permits.map(|permits| (key.as_ref(), permits)))
            .await
    }

    /// Waits for every link.
    pub fn acquire(&self, key: impl AsRef<[u8]>, permits: [u64; N]) -> SharedAcquire {
        self.0
            .acquire(permits.map(|permits| (key.as_ref(), permits)))
    }

    /// Like [`try_acquire`](Self::try_acquire), but [reserves](SharedLimiter::try_reserve) each link
    /// until it is [settled](SharedLease::settle_at).
    ///
    /// # Errors
    /// The refusal.
    pub async fn try_reserve(
        &self,
        key: impl AsRef<[u8]>,
        estimates: [u64; N],
    ) -> Result<SharedLease, Refusal> {
        self.0
            .try_reserve(estimates.map(|estimate| (key.as_ref(), estimate)))
            .await
    }

    /// Waits for every link, and reserves them as [`try_reserve`](Self::try_reserve) does.
    pub fn reserve(&self, key: impl AsRef<[u8]>, estimates: [u64; N]) -> SharedAcquire {
        self.0
            .reserve(estimates.map(|estimate| (key.as_ref(), estimate)))
    }
}

pub(crate) fn check_atomic(limiters: &[&SharedLimiter], same_key: bool) -> Result<(), ConfigError> {
    if !(1..=MAX_LINKS).contains(&limiters.len()) {
        return Err(ConfigError::new(
            "limiters",
            format!("one step takes 1 to {MAX_LINKS} shared limits"),
        ));
    }
    let first = &limiters[0].counter;
    for (index, SharedLimiter { counter: other, .. }) in limiters.iter().enumerate().skip(1) {
        let names = format!("{:?} and {:?}", first.name, other.name);
        if !Arc::ptr_eq(&first.dispatcher, &other.dispatcher) {
            return Err(ConfigError::new(
                "limiters",
                format!("{names} must be built from the same `Redis`"),
            ));
        }
        if limiters[..index]
            .iter()
            .any(|earlier| earlier.counter.space.id == other.space.id)
        {
            return Err(ConfigError::new(
                "limiters",
                format!("{:?} is listed twice; ask it for the sum", other.name),
            ));
        }
        let share_slot =
            first.space.pin == other.space.pin && (same_key || first.space.pin.is_some());
        if first.dispatcher.connection.is_cluster() && !share_slot {
            let problem = format!(
                "{names} can lie in different slots of the cluster, where one step cannot take both; \
                 call `pin` with the same group for both"
            );
            return Err(ConfigError::new("pin", problem));
        }
    }
    Ok(())
}
