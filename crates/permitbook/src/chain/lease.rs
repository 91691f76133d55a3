//! The permits of a granted chain.

use std::error::Error;
use std::fmt;

use permitbook_core::{Accounting, Outcome};

use super::lock_set::PerLink;
use crate::handle::{Handle, Link};

/// The permits of a granted [`Chain`](crate::Chain). Keep it for as long as the work runs.
///
/// Dropping it releases its concurrency permits, and charges each unsettled reservation its
/// estimate.
#[must_use = "the permits are released, and estimates charged, as soon as the lease is dropped"]
pub struct ChainLease<'a> {
    /// In the order listed. Settling a link clears its `reserves`.
    handles: PerLink<Handle<'a>>,
}

impl<'a> ChainLease<'a> {
    #[inline]
    pub(super) fn new(handles: PerLink<Handle<'a>>) -> Self {
        Self { handles }
    }

    /// Charges the `actual` cost of what was [reserved](crate::Chain::reserve) on `link`, as
    /// [`Reservation::settle`](crate::Reservation::settle) does. A link that was reserved twice is
    /// settled in one call.
    ///
    /// # Errors
    /// If the chain has no reservation on that link. Nothing is charged then.
    #[inline]
    pub fn settle<'l, 'k>(
        &mut self,
        link: impl Into<Link<'l, 'k>>,
        mut actual: u64,
    ) -> Result<(), NotReserved> {
        let target = link.into().0;
        let mut result = Err(NotReserved);
        for handle in &mut self.handles {
            if handle.request.reserves() && handle.has_same_target(&target) {
                result = settle_handle(handle, std::mem::take(&mut actual));
                if target.is_exempt_key() {
                    // Any further match may be another exempt key.
                    break;
                }
            }
        }
        result.or_else(|_| self.settle_paused_exempt_key(&target))
    }

    /// A pause stores an exempt key, so its `target` is no longer the one that was reserved.
    #[cold]
    fn settle_paused_exempt_key(&mut self, target: &Handle<'_>) -> Result<(), NotReserved> {
        let shard = target.shard.get();
        let accounting = (shard.lock()).update(target.request.slot(), |state| {
            state.algorithm().accounting()
        });
        let is_exempt = accounting == Accounting::Unlimited && !target.request.has_key_error();
        let handle = self.handles.iter_mut().find(|handle| {
            is_exempt
                && handle.request.reserves()
                && handle.is_exempt_key()
                && std::ptr::eq(handle.shard.get(), shard)
        });
        settle_handle(handle.ok_or(NotReserved)?, 0)
    }

    /// Like [`settle`](Self::settle), for the link at `index` in the order listed.
    ///
    /// # Errors
    /// If the chain has no reservation on that link. Nothing is charged then.
    #[inline]
    pub fn settle_at(&mut self, index: usize, actual: u64) -> Result<(), NotReserved> {
        settle_handle(self.handles.get_mut(index).ok_or(NotReserved)?, actual)
    }

    /// Drops the lease, and [reports](crate::Lease::report) `outcome` to each adaptive link.
    pub fn report(mut self, outcome: Outcome) {
        for handle in &mut self.handles {
            handle.report(outcome);
        }
    }

    /// Releases the concurrency permits of the link at `index` in the order listed, with `outcome`,
    /// and keeps the other links. It does nothing if that link holds no such permits.
    pub fn report_at(&mut self, index: usize, outcome: Outcome) {
        if let Some(handle) = self.handles.get_mut(index) {
            handle.report(outcome);
        }
    }

    /// Returns the same lease without the borrows, to move into a thread or task.
    pub fn into_owned(mut self) -> ChainLease<'static> {
        let mut handles = PerLink::new();
        for handle in &mut self.handles {
            // `settle` identifies a reserved link by its shard, even if it has no drop action.
            handles.push(if handle.request.reserves() {
                handle.take().into_owned()
            } else {
                handle.take().into_owned_grant()
            });
        }
        ChainLease { handles }
    }
}

#[inline]
fn settle_handle(handle: &mut Handle<'_>, actual: u64) -> Result<(), NotReserved> {
    if !handle.request.reserves() {
        return Err(NotReserved);
    }
    handle.request.clear_reserves();
    handle.finish(actual);
    Ok(())
}

impl fmt::Debug for ChainLease<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChainLease").finish_non_exhaustive()
    }
}

/// [`ChainLease::settle`] named a link on which the chain has no reservation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct NotReserved;

impl fmt::Display for NotReserved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the chain reserved nothing on this link, or has settled it already")
    }
}

impl Error for NotReserved {}
