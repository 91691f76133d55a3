//! Permits that were granted.

use std::fmt;

use permitbook_core::Outcome;

use crate::handle::{DropAction, Handle};

/// Granted permits. Keep it for as long as the work runs.
///
/// Dropping it returns the permits to a concurrency limit, also during a panic. Any other limit
/// charged them when it granted them, and gets nothing back.
#[must_use = "a concurrency limit gets the permits back as soon as the lease is dropped"]
pub struct Lease<'a>(pub(crate) Handle<'a>);

impl Lease<'_> {
    /// How many permits were granted.
    pub fn permits(&self) -> u64 {
        self.0.request.permits
    }

    /// Returns the same lease without the borrow, to move into a thread or task.
    #[inline]
    pub fn into_owned(self) -> Lease<'static> {
        Lease(self.0.into_owned_grant())
    }

    /// Drops the lease, and tells an [adaptive](crate::Limit::adaptive) limit how the work ended.
    /// A plain drop reports [`Outcome::Success`]. Any other limit ignores `outcome`.
    pub fn report(mut self, outcome: Outcome) {
        self.0.report(outcome);
    }

    /// Drops the lease without releasing its permits, so that a concurrency limit counts them for
    /// good. [`Limiter::add_permits`](crate::Limiter::add_permits) can make up for them.
    pub fn forget(self) {
        drop((self.0).map(|request| request.with_drop_action(DropAction::Nothing)));
    }
}

impl fmt::Debug for Lease<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("permits", &self.permits())
            .finish()
    }
}
