//! The algorithm of exempt keys, which counts nothing.

use super::{Algorithm, AlgorithmState};
use crate::time::Nanos;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Unlimited;

impl Algorithm for Unlimited {
    type State = AlgorithmState;

    #[inline]
    fn capacity(&self) -> u64 {
        u64::MAX
    }

    #[inline]
    fn start(&self, _: Nanos) -> AlgorithmState {
        AlgorithmState::default()
    }

    #[inline]
    fn advance(&self, _: &mut AlgorithmState, _: Nanos) {}

    #[inline]
    fn available(&self, _: &AlgorithmState, _: Nanos) -> u64 {
        u64::MAX
    }

    #[inline]
    fn charge(&self, _: &mut AlgorithmState, _: Nanos, _: u64) {}

    #[inline]
    fn ready_at(&self, _: &AlgorithmState, _: u64) -> Option<Nanos> {
        Some(0)
    }
}
