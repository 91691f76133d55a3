//! Results that the state can compute in advance, for a caller that caches them outside its lock.
//!
//! Each is valid only until the state is next used. A budget is for any request, and a refusal only
//! for one with no priority and no tenant.

use super::parts::PermitRequest;
use super::view::StateView;
use crate::dispatch::Accounting;
use crate::refusal::{Reason, Refusal};
use crate::time::{NEVER, Nanos};

/// Requests for up to `permits` in total would all be granted before `valid_until`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheBudget {
    /// The permits that are available.
    pub permits: u64,
    /// See [`Algorithm::steady_until`](crate::Algorithm::steady_until).
    pub valid_until: Nanos,
    /// See [`Algorithm::leeway`](crate::Algorithm::leeway).
    pub leeway: u64,
    /// See [`Algorithm::tolerated_delay`](crate::Algorithm::tolerated_delay).
    pub tolerated_delay: Nanos,
}

/// What happened to the permits of a [`CacheBudget`].
#[derive(Debug, Clone, Copy, Default)]
pub struct CacheUsage {
    /// The permits that were put in the cache.
    pub filled: u64,
    /// The permits that are still there. It exceeds `filled` if earlier leases were released.
    pub remaining: u64,
    /// The permits that were reserved and not settled.
    pub held: u64,
    /// The number of requests that were granted.
    pub grants: u64,
}

impl<W> StateView<'_, W> {
    /// Returns what can be granted, released and settled without consulting the state.
    #[inline]
    pub fn compute_cache_budget(&self) -> Option<CacheBudget> {
        // An adaptive limit has to observe the time of each grant and release.
        if self.has_pending_waiters() || !self.is_admitting() || self.algorithm.is_adaptive() {
            return None;
        }
        let algorithm = self.algorithm();
        // While more is in use than a lowered limit allows, a release frees nothing.
        let uncharged =
            (algorithm.capacity()).checked_sub(algorithm.used(self.usage, self.now()))?;
        Some(CacheBudget {
            permits: (uncharged.checked_sub(self.extension.held)?)
                .checked_sub(self.count_kept_permits())?,
            valid_until: algorithm.steady_until(self.usage, self.now()),
            leeway: algorithm.leeway(),
            tolerated_delay: algorithm.tolerated_delay(),
        })
    }

    /// Records the use of the last budget, dated at the state's time.
    #[inline]
    pub fn apply_cache_usage(&mut self, usage: CacheUsage) {
        self.shared.granted += usage.grants;
        self.extension.held += usage.held;
        let uncharged = usage.remaining + usage.held;
        match usage.filled.checked_sub(uncharged) {
            Some(charged) => (self.algorithm()).charge(self.usage, self.shared.now, charged),
            None => (self.algorithm()).release(self.usage, uncharged - usage.filled),
        }
    }

    /// Undoes the grant of a lease or a reservation, whose chain was refused by another link.
    pub fn rollback_grant(&mut self, request: PermitRequest) {
        self.shared.granted -= 1;
        if self.algorithm().accounting() == Accounting::Leases {
            self.release(request.total());
        } else {
            debug_assert_eq!(request.take, 0, "a charge is never refunded");
            self.settle(request.reserve, 0);
        }
    }

    /// Returns until when the request that just got `refusal` would still not fit, and would
    /// get the same absolute retry time.
    #[inline]
    pub fn rejection_valid_until(&mut self, refusal: &Refusal) -> Option<Nanos> {
        if refusal.reason() == Reason::TooLarge || !self.is_admitting() {
            return None;
        }
        let algorithm = self.algorithm();
        if algorithm.uses_wall_clock() {
            return None;
        }
        if !algorithm.is_timed() {
            return Some(self.next_deadline());
        }
        // Holds are assumed to be charged now, so with any of them the retry time keeps moving.
        let retry_at = self.now().saturating_add(refusal.retry_after_nanos()?);
        if self.extension.held > 0 || retry_at == NEVER {
            return None;
        }
        if !self.has_pending_waiters() {
            return Some(retry_at);
        }
        // A probe ignores the queue, so it fits before its retry time.
        if refusal.requested() == Some(0) {
            return None;
        }
        let steady_until = algorithm.steady_until(self.usage, self.now());
        Some(retry_at.min(steady_until).min(self.next_deadline()))
    }
}
