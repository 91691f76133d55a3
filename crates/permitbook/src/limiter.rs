//! One limit, shared by threads and tasks.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use permitbook_core::time::to_nanos;
use permitbook_core::{
    AnyAlgorithm, ConfigError, ConfigErrorKind, Headroom, Limit, LimitKind, Order, PermitRequest,
    QueueConfig, Quota, Refusal, Stats,
};

use crate::acquire::{Acquire, Consumed};
use crate::clock::{AlgorithmFactory, LimiterClock};
use crate::config::{LimiterConfig, config_methods};
use crate::handle::{Handle, Link, Request};
use crate::lease::Lease;
use crate::reservation::Reservation;
use crate::shard::{Shard, Slot, State};

/// An enforced [`Limit`]. Clones share it.
///
/// To refuse what does not fit, use [`try_acquire`](Self::try_acquire). To wait for permits, use
/// [`acquire`](Self::acquire). If the cost is known only afterwards, use
/// [`reserve`](Self::reserve).
///
/// ```
/// use permitbook::{Limit, Limiter, Reason};
///
/// let limiter = Limiter::new(Limit::concurrency(1))?;
/// let lease = limiter.try_acquire(1)?;
/// assert_eq!(limiter.try_acquire(1).unwrap_err().reason(), Reason::Exhausted);
/// drop(lease);
/// let _lease = limiter.acquire(1).wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Limiter {
    pub(crate) shard: Arc<Shard>,
}

impl Limiter {
    /// Creates a limiter on the system clock, with an unbounded, oldest-first queue.
    ///
    /// # Errors
    /// Names the invalid field of `limit`.
    pub fn new(limit: Limit) -> Result<Self, ConfigError> {
        Self::builder(limit).build()
    }

    /// Returns a builder, for a limiter with another queue, clock or name.
    pub fn builder(limit: Limit) -> LimiterBuilder {
        LimiterBuilder {
            config: LimiterConfig::new(limit),
        }
    }

    /// Takes `permits` if they are free and no waiter comes first. It never waits.
    ///
    /// Zero permits is a probe: it succeeds if any permit is free, even ahead of waiters, and takes
    /// nothing.
    ///
    /// # Errors
    /// A [`Refusal`], which has consumed nothing and says when to retry.
    #[inline(always)]
    pub fn try_acquire(&self, permits: u64) -> Result<Lease<'_>, Refusal> {
        self.shard.try_acquire(PermitRequest::take(permits))?;
        Ok(Lease(self.create_granted_handle(permits, false)))
    }

    /// Like [`try_acquire`](Self::try_acquire), and drops the lease. Use it with a timed limit,
    /// whose leases return nothing.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    #[inline]
    pub fn try_consume(&self, permits: u64) -> Result<(), Refusal> {
        self.try_acquire(permits).map(drop)
    }

    /// Like [`try_acquire`](Self::try_acquire), and atomically reads the quota that then remains.
    pub fn try_acquire_with_quota(&self, permits: u64) -> (Result<Lease<'_>, Refusal>, Quota) {
        let request = PermitRequest::take(permits);
        let (result, quota) = self.update(|state| (state.try_acquire(request), state.quota()));
        let result = self.shard.report(permits, result);
        let create_lease = |()| Lease(self.create_granted_handle(permits, false));
        (result.map(create_lease), quota)
    }

    /// Waits for `permits`: `.await` it, or call [`.wait()`](Acquire::wait) on a thread.
    ///
    /// Waiters are served in the queue's order, and one that is dropped, cancelled or timed out
    /// takes nothing. See [`Acquire`].
    #[inline]
    pub fn acquire(&self, permits: u64) -> Acquire<'_> {
        Acquire::single(self.create_handle(permits, false))
    }

    /// Like [`acquire`](Self::acquire), and drops the lease. Use it with a timed limit, whose
    /// leases return nothing.
    #[inline]
    pub fn consume(&self, permits: u64) -> Acquire<'_, Consumed<'_>> {
        Acquire::single(self.create_handle(permits, false))
    }

    /// Holds `estimate` permits, if they are free and no waiter comes first, until the actual cost
    /// is [settled](Reservation::settle). It never waits.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    #[inline]
    pub fn try_reserve(&self, estimate: u64) -> Result<Reservation<'_>, Refusal> {
        self.shard.try_acquire(PermitRequest::reserve(estimate))?;
        Ok(Reservation(self.create_granted_handle(estimate, true)))
    }

    /// Like [`try_reserve`](Self::try_reserve), but it may pass the waiters, and a failure is not
    /// counted as a refusal. It suits a caller that has queued already, and continues in pieces.
    #[inline]
    pub fn try_reserve_barging(&self, estimate: u64) -> Option<Reservation<'_>> {
        let (shard, request) = (&*self.shard, PermitRequest::reserve(estimate));
        let reserve_locked = || {
            let mut guard = shard.lock();
            let reserve = |state: &mut State| {
                let fits = state.has_available(estimate);
                fits.then(|| state.grant(request))
            };
            guard.states().update_own(reserve)?;
            guard.fill_cache();
            Some(())
        };
        if !shard.fast_path.try_grant(request, &shard.time) {
            reserve_locked()?;
        }
        shard.telemetry.record_grant(estimate);
        Some(Reservation(self.create_granted_handle(estimate, true)))
    }

    /// Waits to hold `estimate` permits until the actual cost is [settled](Reservation::settle).
    ///
    /// It has the same queue, fairness and cancellation as [`acquire`](Self::acquire).
    #[inline]
    pub fn reserve(&self, estimate: u64) -> Acquire<'_, Reservation<'_>> {
        Acquire::single(self.create_handle(estimate, true))
    }

    /// Charges `permits` that were used without a request, even beyond the limit, which delays
    /// later requests. On a concurrency limit it does nothing.
    #[inline]
    pub fn charge(&self, permits: u64) {
        self.shard.settle(Slot::OWN, 0, permits, false);
    }

    /// Whether `permits` are free, ignoring any waiters, and the limiter is neither paused nor
    /// closed. It takes nothing.
    #[inline]
    pub fn has_available(&self, permits: u64) -> bool {
        self.shard.fast_path.covers(permits, &self.shard.time)
            || self.update(|state| state.has_available(permits))
    }

    /// Returns the limiter's counters. It consumes nothing.
    pub fn stats(&self) -> Stats {
        let mut stats = self.update(|state| state.stats());
        stats.refused += self.shard.fast_path.refusal_count();
        stats
    }

    /// Returns how many permits remain, and when more become available. It consumes nothing.
    pub fn quota(&self) -> Quota {
        self.update(|state| state.quota())
    }

    /// Returns the current limit.
    pub fn limit(&self) -> Limit {
        self.shard.lock().states().own.algorithm().to_limit()
    }

    /// Moves a [manual](Limit::manual) limit forward by one period, window or segment. On any other
    /// it does nothing and returns false.
    pub fn replenish(&self) -> bool {
        let mut guard = self.shard.lock();
        guard.update(Slot::OWN, |_| ());
        let is_manual = guard.states().own.replenish();
        guard.update(Slot::OWN, |_| is_manual)
    }

    /// Changes the limit, and keeps the queue and the usage.
    ///
    /// With 60 of 60 used, a limit of 70 leaves 10 and one of 40 leaves none. If the period or the
    /// kind changes, the usage is charged to the new limit, up to its capacity. Waiters that exceed
    /// the new capacity are `TooLarge`.
    ///
    /// # Errors
    /// If `limit` is invalid, or only one of the two is a concurrency limit. Nothing changes then.
    pub fn set_limit(&self, limit: Limit) -> Result<(), ConfigError> {
        let algorithm = AlgorithmFactory::new(&self.shard.time).create_algorithm(&limit)?;
        self.replace_algorithm(|_| Ok(algorithm))
    }

    /// Atomically raises a [concurrency](Limit::concurrency) limit by `permits`.
    ///
    /// # Errors
    /// If the limit is of another kind, or the sum overflows. Nothing changes then.
    pub fn add_permits(&self, permits: u64) -> Result<(), ConfigError> {
        self.replace_algorithm(|current| {
            let current = current.to_limit();
            let LimitKind::Concurrency { limit } = *current.kind() else {
                let problem =
                    format!("`{current}` is not a fixed concurrency limit; use `set_limit`");
                let error = ConfigError::new("limit", problem);
                return Err(error.with_kind(ConfigErrorKind::Incompatible));
            };
            let overflow = || ConfigError::new("permits", format!("{limit} + {permits} overflows"));
            let sum = limit.checked_add(permits).ok_or_else(overflow)?;
            AnyAlgorithm::new(&Limit::concurrency(sum))
        })
    }

    /// Changes the queue's bound and order. Current waiters stay, even beyond a smaller bound.
    pub fn set_queue(&self, queue_limit: u64, order: Order) {
        self.shard
            .set_queue(QueueConfig::bounded(queue_limit, order));
    }

    /// Changes the [headroom](LimiterBuilder::headroom). Waiters of priority 0 that can no longer
    /// fit are `TooLarge`.
    pub fn set_headroom(&self, headroom: Headroom) {
        self.shard.set_headroom(headroom);
    }

    /// Returns how many permits the [headroom](LimiterBuilder::headroom) keeps from priority 0.
    pub fn kept_permits(&self) -> u64 {
        self.update(|state| state.count_kept_permits())
    }

    /// Clears the usage, and any lock-out with its level. Outstanding leases and reservations still
    /// count, and a pause continues.
    pub fn reset(&self) {
        self.update(|state| state.reset());
    }

    /// Grants nothing for `duration`: `try_acquire` is `Paused`, waiters wait, and refills continue.
    /// It never shortens a pause.
    pub fn pause_for(&self, duration: Duration) {
        let deadline = self.shard.time.now().saturating_add(to_nanos(duration));
        self.shard.pause_until(deadline);
    }

    /// Ends a pause now. A lock-out continues.
    pub fn resume(&self) {
        self.shard.resume();
    }

    /// Refuses every waiter and every later request as `Closed`. Granted permits stay granted.
    pub fn close(&self) {
        self.shard.close();
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.shard.is_closed()
    }

    /// The name given to [`LimiterBuilder::name`].
    pub fn name(&self) -> &str {
        self.shard.name()
    }

    /// Returns the clock that the limiter decides by, for code that has to keep time with it.
    pub fn clock(&self) -> LimiterClock {
        LimiterClock(self.shard.time.clone())
    }

    #[inline]
    fn update<R>(&self, operation: impl FnOnce(&mut State) -> R) -> R {
        self.shard.lock().states().update_own(operation)
    }

    fn replace_algorithm(
        &self,
        create: impl FnOnce(&AnyAlgorithm) -> Result<AnyAlgorithm, ConfigError>,
    ) -> Result<(), ConfigError> {
        let mut guard = self.shard.lock();
        let now = guard.read_clock();
        let state = guard.states().own;
        let old = create(state.algorithm()).and_then(|new| state.set_algorithm(now, new));
        guard.update(Slot::OWN, |_| ());
        // Dropping a custom algorithm runs the user's code.
        drop(guard);
        old.map(drop)
    }

    #[inline]
    pub(crate) fn create_handle(&self, permits: u64, reserves: bool) -> Handle<'_> {
        let request = Request::new(Slot::OWN).with_permits(permits, reserves);
        Handle::new(&self.shard, request)
    }

    #[inline]
    fn create_granted_handle(&self, permits: u64, reserves: bool) -> Handle<'_> {
        let accounting = self.shard.fast_path.accounting();
        (self.create_handle(permits, reserves)).map(|request| request.into_granted(accounting))
    }
}

impl<'a> From<&'a Limiter> for Link<'a, '_> {
    #[inline]
    fn from(limiter: &'a Limiter) -> Self {
        Self::new(limiter.create_handle(0, false))
    }
}

// An `impl Into` argument is not dereferenced, so `&limiter` needs these two as well.
impl<'a> From<&&'a Limiter> for Link<'a, '_> {
    #[inline]
    fn from(limiter: &&'a Limiter) -> Self {
        Self::from(*limiter)
    }
}

impl<'a> From<&'a Arc<Limiter>> for Link<'a, '_> {
    #[inline]
    fn from(limiter: &'a Arc<Limiter>) -> Self {
        Self::from(&**limiter)
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("name", &self.name())
            .field("stats", &self.stats())
            .finish()
    }
}

/// The settings of a [`Limiter`], from [`Limiter::builder`].
#[must_use = "a builder does nothing until it is built"]
pub struct LimiterBuilder {
    pub(crate) config: LimiterConfig,
}

impl LimiterBuilder {
    config_methods!();

    /// Builds the limiter. Its periods and windows start now.
    ///
    /// # Errors
    /// Names the invalid field of the limit.
    pub fn build(self) -> Result<Limiter, ConfigError> {
        let limit = self.config.limit.clone();
        let config = self.config.into_shard_config()?;
        let algorithm = AlgorithmFactory::new(&config.time).create_algorithm(&limit)?;
        let shard = Shard::new(config, algorithm, None);
        Ok(Limiter { shard })
    }
}

impl fmt::Debug for LimiterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimiterBuilder")
            .field("limit", &self.config.limit)
            .finish_non_exhaustive()
    }
}
