//! Permits that are held until the actual cost is known.

use std::fmt;

use crate::handle::Handle;

/// An estimate that is held: no other request can get those permits, and they are not yet charged.
///
/// If it is dropped unsettled, its estimate is charged. On a concurrency limit it is a lease.
///
/// Held permits occupy a limit's capacity, so estimates far above the actual cost lower throughput
/// for as long as they are held.
#[must_use = "a reservation is charged its estimate as soon as it is dropped"]
pub struct Reservation<'a>(pub(crate) Handle<'a>);

impl Reservation<'_> {
    /// How many permits are held.
    pub fn estimate(&self) -> u64 {
        self.0.request.permits
    }

    /// Charges the `actual` cost, dated now. If it is less than the estimate, the rest is freed at
    /// once. If it is more, it is charged in full, even beyond the limit.
    #[inline]
    pub fn settle(mut self, actual: u64) {
        self.0.finish(actual);
    }

    /// Frees the held permits and charges nothing.
    #[inline]
    pub fn cancel(self) {
        self.settle(0);
    }

    /// Lowers the estimate to `estimate`, and frees the difference at once. It never raises it.
    pub fn shrink_to(&mut self, estimate: u64) {
        self.0.shrink_to(estimate);
    }

    /// Returns the same reservation without the borrow, to move into a thread or task.
    #[inline]
    pub fn into_owned(self) -> Reservation<'static> {
        Reservation(self.0.into_owned_grant())
    }
}

impl fmt::Debug for Reservation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("estimate", &self.estimate())
            .finish()
    }
}
