//! A user's algorithm with its types erased, so that limiters need no type parameter.

use alloc::sync::Arc;
use core::fmt;
use core::hash::{Hash, Hasher};

use super::{Algorithm, AlgorithmState};
use crate::time::Nanos;

/// An [`Algorithm`] inside a [`Limit`](crate::Limit). Two are equal if one is a clone of the other.
#[derive(Clone)]
pub struct CustomAlgorithm(pub(crate) Arc<dyn Algorithm<State = AlgorithmState>>);

impl CustomAlgorithm {
    pub(crate) fn new(algorithm: impl Algorithm) -> Self {
        Self(Arc::new(Erased(algorithm)))
    }
}

impl PartialEq for CustomAlgorithm {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for CustomAlgorithm {}

impl Hash for CustomAlgorithm {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).addr().hash(state);
    }
}

impl fmt::Debug for CustomAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomAlgorithm")
            .field("capacity", &self.0.capacity())
            .finish_non_exhaustive()
    }
}

struct Erased<A>(A);

impl<A: Algorithm> Algorithm for Erased<A> {
    type State = AlgorithmState;

    fn capacity(&self) -> u64 {
        self.0.capacity()
    }

    fn start(&self, now: Nanos) -> AlgorithmState {
        AlgorithmState::from_custom(self.0.start(now))
    }

    fn advance(&self, state: &mut AlgorithmState, now: Nanos) {
        self.0.advance(state.custom_mut(), now);
    }

    fn available(&self, state: &AlgorithmState, now: Nanos) -> u64 {
        self.0.available(state.custom(), now)
    }

    fn charge(&self, state: &mut AlgorithmState, now: Nanos, permits: u64) {
        self.0.charge(state.custom_mut(), now, permits);
    }

    fn ready_at(&self, state: &AlgorithmState, permits: u64) -> Option<Nanos> {
        self.0.ready_at(state.custom(), permits)
    }

    fn steady_until(&self, state: &AlgorithmState, now: Nanos) -> Nanos {
        self.0.steady_until(state.custom(), now)
    }

    fn leeway(&self) -> u64 {
        self.0.leeway()
    }

    fn tolerated_delay(&self) -> Nanos {
        self.0.tolerated_delay()
    }

    fn fresh_at(&self, state: &AlgorithmState) -> Option<Nanos> {
        self.0.fresh_at(state.custom())
    }

    fn used(&self, state: &AlgorithmState, now: Nanos) -> u64 {
        self.0.used(state.custom(), now)
    }

    fn counts_leases(&self) -> bool {
        self.0.counts_leases()
    }

    fn release(&self, state: &mut AlgorithmState, permits: u64) {
        self.0.release(state.custom_mut(), permits);
    }
}
