//! The usage that a change of limit does not carry over, for when the change is rolled back.

use super::{AnyAlgorithm, Kind};
use crate::algorithm::AlgorithmState;
use crate::time::Nanos;

impl AnyAlgorithm {
    /// Whether both limits store and expire a charge alike, so that a change between them loses
    /// neither usage nor a lock-out.
    pub fn has_same_count(&self, other: &Self) -> bool {
        let has_lockout = |algorithm: &Self| matches!(algorithm.kind, Kind::Lockout(_));
        let get_refill = |algorithm: &Self| match &algorithm.base().kind {
            Kind::TokenBucket(bucket) if !algorithm.base().is_fixed_window => bucket.per_period,
            Kind::Gcra(gcra) => gcra.permits,
            _ => 0,
        };
        self.base().has_same_alignment(other.base())
            && get_refill(self) == get_refill(other)
            && has_lockout(self) == has_lockout(other)
    }

    /// Copies `state` for [`restore_usage`](crate::StateView::restore_usage). It is `None` if that
    /// has expired, and for a concurrency, manual or custom limit.
    pub fn copy_state_for_rollback(
        &self,
        state: &AlgorithmState,
        now: Nanos,
    ) -> Option<AlgorithmState> {
        if !self.is_timed || matches!(self.base().kind, Kind::Custom(_) | Kind::Adaptive(_)) {
            return None;
        }
        let mut copy = state.clone();
        self.advance(&mut copy, now);
        (self.compute_expiration(&mut copy, now) > now).then_some(copy)
    }

    /// Whether this is a fixed window that has had a higher limit than `new`. Its usage above the
    /// capacity of `new` is then not debt.
    pub fn is_larger_window_than(&self, new: &Self) -> bool {
        let base = self.base();
        matches!(base.kind, Kind::TokenBucket(window) if base.is_fixed_window
            && window.reduction().map_or(window.limit, |(_, highest)| highest) > new.capacity)
    }

    /// Like [`migrate_state`](Self::migrate_state), for a copy from a limit that this did not replace.
    pub(crate) fn migrate_copy(&self, old: &Self, copy: &mut AlgorithmState, now: Nanos) {
        self.migrate_state(old, copy, now);
        if old.is_larger_window_than(self) {
            let used = self.used(copy, now).min(self.capacity);
            *copy.base_mut() = self.base().create_state(now, used);
        }
    }
}
