//! Read-only reports of a limiter's state.

use core::time::Duration;

/// A limiter's counters at one point in time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Permits that are free now. It excludes [`held`](Self::held).
    pub available: u64,
    /// Permits that are held and not yet charged: for reservations, for chains that wait, and for
    /// waiters that have been assigned them. Leases of a concurrency limit are not holds.
    pub held: u64,
    /// Permits that queued requests are waiting for.
    pub queued: u64,
    /// Requests granted so far, excluding probes for zero permits.
    pub granted: u64,
    /// Requests refused so far, including evicted and cancelled waiters.
    pub refused: u64,
}

/// The values for rate-limit headers: how many permits remain, and when more become available.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Quota {
    /// The limit's capacity, or the current value of an adaptive limit.
    pub limit: u64,
    /// The largest request that would be granted now.
    pub remaining: u64,
    /// The time until `remaining` grows. `None` if it equals `limit`, or time will not raise it.
    pub more_in: Option<Duration>,
}

impl Quota {
    /// The quota of an exempt key.
    pub const UNLIMITED: Self = Self {
        limit: u64::MAX,
        remaining: u64::MAX,
        more_in: None,
    };
}
