//! What orders a request among others, apart from its arrival: its priority and its tenant.

use alloc::format;
use core::hash::{Hash, Hasher};
use core::num::NonZeroU16;

use crate::error::ConfigError;
use crate::limit::Limit;

/// Whom a request is for. Waiting tenants of one priority get permits in proportion to their weights.
///
/// It is a 64-bit hash of any value, so equal values of one type are one tenant. Requests that name
/// no tenant are all [`Tenant::ANONYMOUS`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(Rust, packed(2))]
pub struct Tenant {
    pub(crate) id: u64,
    pub(crate) weight: NonZeroU16,
}

impl Tenant {
    /// The tenant of the requests that name none. Its weight is 1.
    pub const ANONYMOUS: Self = Self {
        id: 0,
        weight: NonZeroU16::MIN,
    };

    /// Returns the tenant that `key` identifies, with a weight of 1.
    pub fn new(key: impl Hash) -> Self {
        #[expect(deprecated, reason = "its replacement needs `std`")]
        let mut hasher = core::hash::SipHasher::new();
        key.hash(&mut hasher);
        Self {
            id: hasher.finish(),
            ..Self::ANONYMOUS
        }
    }

    /// Returns the same tenant, with `weight` times the share of a tenant whose weight is 1.
    #[must_use]
    pub fn with_weight(self, weight: NonZeroU16) -> Self {
        Self { weight, ..self }
    }
}

impl Default for Tenant {
    #[inline]
    fn default() -> Self {
        Self::ANONYMOUS
    }
}

impl<T: Hash> From<T> for Tenant {
    fn from(key: T) -> Self {
        Self::new(key)
    }
}

/// A request's priority and tenant. The default is priority 0 and [`Tenant::ANONYMOUS`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RequestClass {
    /// A higher one is served first.
    pub priority: u8,
    /// It has a fair share of the permits that its priority gets.
    pub tenant: Tenant,
}

/// The share of a limit's capacity that requests of priority 0 must leave available.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Headroom {
    basis_points: u16,
}

const BASIS_POINTS_PER_UNIT: u16 = 10_000;

impl Headroom {
    /// Validates a `share` of `limit`, and rounds it to a multiple of 0.0001. Zero keeps nothing.
    ///
    /// # Errors
    /// Unless `share` is at least 0 and below 1. Also if it is above 0, and `limit` has a capacity
    /// of 1 or a lock-out.
    pub fn new(share: f64, limit: &Limit) -> Result<Self, ConfigError> {
        let problem = if share == 0.0 {
            return Ok(Self::default());
        } else if !(0.0..1.0).contains(&share) {
            format!("the share is {share}, but must be at least 0 and below 1")
        } else if limit.capacity() < 2 {
            format!("`{limit}` has a capacity of 1, which cannot be divided; raise its burst")
        } else if limit.lockout().is_some() {
            format!(
                "priority 0 could never use the last permit of `{limit}`, to start its lock-out"
            )
        } else {
            let rounded = (share * f64::from(BASIS_POINTS_PER_UNIT) + 0.5) as u16;
            let basis_points = rounded.clamp(1, BASIS_POINTS_PER_UNIT - 1);
            return Ok(Self { basis_points });
        };
        Err(ConfigError::new("headroom", problem))
    }

    /// Returns the permits that are kept out of `capacity`. That is rounded up, but is never all.
    #[inline]
    pub fn count_permits(self, capacity: u64) -> u64 {
        if self.is_zero() {
            0
        } else {
            self.scale(capacity)
        }
    }

    #[inline(always)]
    pub(crate) fn is_zero(self) -> bool {
        self.basis_points == 0
    }

    #[cold]
    fn scale(self, capacity: u64) -> u64 {
        let (share, unit) = (
            u64::from(self.basis_points),
            u64::from(BASIS_POINTS_PER_UNIT),
        );
        let permits = capacity / unit * share + (capacity % unit * share).div_ceil(unit);
        permits.min(capacity.saturating_sub(1))
    }
}
