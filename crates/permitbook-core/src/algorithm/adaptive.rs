//! Enforces the limit that an [`AdaptiveController`] computes.

use super::{Algorithm, AlgorithmState};
use crate::adaptive::{AdaptiveController, Outcome};
use crate::time::Nanos;

/// A key keeps its controller for this long after its last release.
const IDLE_TIMEOUT: Nanos = 60_000_000_000;

#[derive(Debug, Clone, Copy, Eq)]
pub(crate) struct Adaptive {
    pub(crate) min: u64,
    pub(crate) max: u64,
    /// See [`AdaptiveController::new`].
    pub(crate) unix_origin: Nanos,
}

/// Two readings of the origin differ slightly, and still describe the same limit.
impl PartialEq for Adaptive {
    fn eq(&self, other: &Self) -> bool {
        (self.min, self.max) == (other.min, other.max)
    }
}

// The controller is not inlined, so that it does not enlarge the code of the other kinds of limit.
impl Algorithm for Adaptive {
    type State = AlgorithmState;

    fn capacity(&self) -> u64 {
        self.max
    }

    #[inline(never)]
    fn start(&self, _: Nanos) -> AlgorithmState {
        let controller = AdaptiveController::new(self.min, self.max, self.unix_origin);
        AlgorithmState::from_controller(controller)
    }

    /// `timestamp` is the current time, which `release` is not given.
    #[inline]
    fn advance(&self, state: &mut AlgorithmState, now: Nanos) {
        state.timestamp = now;
    }

    #[inline(never)]
    fn available(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        let controller = state.controller();
        controller.limit().saturating_sub(controller.in_use())
    }

    #[inline(never)]
    fn charge(&self, state: &mut AlgorithmState, now: Nanos, permits: u64) {
        state.controller_mut().record_grant(now, permits);
    }

    fn ready_at(&self, _: &AlgorithmState, _: u64) -> Option<Nanos> {
        None
    }

    #[inline(never)]
    fn fresh_at(&self, state: &AlgorithmState) -> Option<Nanos> {
        let controller = state.controller();
        (controller.in_use() == 0).then(|| controller.updated_at().saturating_add(IDLE_TIMEOUT))
    }

    #[inline(never)]
    fn used(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        state.controller().in_use()
    }

    fn counts_leases(&self) -> bool {
        true
    }

    #[inline(never)]
    fn release(&self, state: &mut AlgorithmState, permits: u64) {
        let now = state.timestamp;
        (state.controller_mut()).record_release(now, permits, Outcome::Success);
    }
}
