//! A timed limit that grants nothing for a while after its last permit is charged.
//!
//! A state at level 0 is the base limit's own, so only keys with a level take more memory. Nothing
//! here is steady, because a lock-out starts at the exact time of its charge.

use super::{Algorithm, AlgorithmState};
use crate::dispatch::AnyAlgorithm;
use crate::time::Nanos;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct WithLockout {
    pub(crate) base: AnyAlgorithm,
    pub(crate) duration: Nanos,
    pub(crate) max_duration: Nanos,
}

/// The last lock-out of a key whose level is above 0.
#[derive(Clone, Copy)]
pub(crate) struct LockoutState {
    pub(crate) ends_at: Nanos,
    pub(crate) level: u64,
}

impl WithLockout {
    #[inline(never)]
    pub(crate) fn is_locked_out(state: &AlgorithmState, now: Nanos) -> bool {
        state.lockout().is_some_and(|last| now < last.ends_at)
    }

    /// Returns when the level returns to 0.
    fn compute_level_expiration(&self, state: &AlgorithmState) -> Nanos {
        (state.lockout()).map_or(0, |last| last.ends_at.saturating_add(self.max_duration))
    }
}

impl Algorithm for WithLockout {
    type State = AlgorithmState;

    #[inline]
    fn capacity(&self) -> u64 {
        self.base.capacity()
    }

    #[inline(never)]
    fn start(&self, now: Nanos) -> AlgorithmState {
        self.base.create_state(now, 0)
    }

    #[inline(never)]
    fn advance(&self, state: &mut AlgorithmState, now: Nanos) {
        self.base.advance(state.base_mut(), now);
        if self.compute_level_expiration(state) <= now {
            state.set_lockout(None);
        }
    }

    #[inline(never)]
    fn available(&self, state: &AlgorithmState, now: Nanos) -> u64 {
        if Self::is_locked_out(state, now) {
            return 0;
        }
        self.base.available(state.base(), now)
    }

    #[inline(never)]
    fn charge(&self, state: &mut AlgorithmState, now: Nanos, permits: u64) {
        self.base.charge(state.base_mut(), now, permits);
        if self.base.has_available(state.base(), now, 1) || Self::is_locked_out(state, now) {
            return;
        }
        let level = state.lockout().map_or(0, |last| last.level);
        let duration = self.duration.saturating_mul(1 << level.min(63));
        state.set_lockout(Some(LockoutState {
            ends_at: now.saturating_add(duration.min(self.max_duration)),
            level: level.saturating_add(1),
        }));
    }

    fn ready_at(&self, _: &AlgorithmState, _: u64) -> Option<Nanos> {
        None
    }

    #[inline(never)]
    fn ready_at_from(&self, state: &AlgorithmState, now: Nanos, permits: u64) -> Option<Nanos> {
        let ready_at = self.base.ready_at(state.base(), now, permits)?;
        Some(ready_at.max(state.lockout().map_or(0, |last| last.ends_at)))
    }

    #[inline(never)]
    fn fresh_at_from(&self, state: &AlgorithmState, now: Nanos) -> Option<Nanos> {
        let fresh_at = self.base.fresh_at(state.base(), now)?;
        Some(fresh_at.max(self.compute_level_expiration(state)))
    }

    #[inline(never)]
    fn used(&self, state: &AlgorithmState, now: Nanos) -> u64 {
        self.base.used(state.base(), now)
    }
}
