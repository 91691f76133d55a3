//! Permits that are in use from their grant until their release.

use super::{Algorithm, AlgorithmState};
use crate::time::{NEVER, Nanos};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Concurrency {
    pub(crate) limit: u64,
}

impl Algorithm for Concurrency {
    type State = AlgorithmState;

    #[inline]
    fn capacity(&self) -> u64 {
        self.limit
    }

    #[inline]
    fn start(&self, _: Nanos) -> AlgorithmState {
        AlgorithmState::default()
    }

    #[inline]
    fn advance(&self, _: &mut AlgorithmState, _: Nanos) {}

    #[inline]
    fn available(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        self.limit.saturating_sub(state.used)
    }

    #[inline]
    fn charge(&self, state: &mut AlgorithmState, _: Nanos, permits: u64) {
        state.used += permits;
    }

    #[inline]
    fn ready_at(&self, _: &AlgorithmState, _: u64) -> Option<Nanos> {
        None
    }

    #[inline]
    fn steady_until(&self, _: &AlgorithmState, _: Nanos) -> Nanos {
        NEVER
    }

    #[inline]
    fn used(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        state.used
    }

    #[inline]
    fn counts_leases(&self) -> bool {
        true
    }

    #[inline]
    fn release(&self, state: &mut AlgorithmState, permits: u64) {
        state.used -= permits;
    }
}
