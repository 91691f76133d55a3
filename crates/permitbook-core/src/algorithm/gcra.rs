//! Permits that accrue evenly: the generic cell rate algorithm, behind `Limit::rate`.
//!
//! Time is counted in ticks of 1/`permits` ns, so one permit takes exactly `per` ticks and nothing
//! is rounded. The state is the theoretical arrival time (TAT): the tick, 128 bits wide, at which
//! the whole burst is available.

use super::{Algorithm, AlgorithmState, BACKDATING_DIVISOR};
use crate::time::{Nanos, divide_up};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Gcra {
    pub(crate) permits: u64,
    pub(crate) per: Nanos,
    pub(crate) burst: u64,
}

#[inline]
fn load_tat(state: &AlgorithmState) -> u128 {
    u128::from(state.used) << u64::BITS | u128::from(state.timestamp)
}

#[inline]
fn store_tat(state: &mut AlgorithmState, tat: u128) {
    state.used = (tat >> u64::BITS) as u64;
    state.timestamp = tat as u64;
}

impl Gcra {
    #[inline]
    fn tick_at(&self, now: Nanos) -> u128 {
        u128::from(now) * u128::from(self.permits)
    }

    #[inline]
    fn ticks_for(&self, permits: u64) -> u128 {
        u128::from(permits) * u128::from(self.per)
    }

    /// Whether `state` can exist at `now`.
    pub(crate) fn is_reachable(&self, state: &AlgorithmState, now: Nanos) -> bool {
        load_tat(state) <= self.tick_at(now) + self.ticks_for(u64::MAX)
    }

    /// Converts a state of `old`, which has the same `per`, keeping fractions of a permit.
    pub(crate) fn rescale(&self, old: &Self, state: &mut AlgorithmState, now: Nanos) {
        let used_ticks = load_tat(state) - old.tick_at(now);
        store_tat(state, self.tick_at(now) + used_ticks);
    }
}

impl Algorithm for Gcra {
    type State = AlgorithmState;

    #[inline]
    fn capacity(&self) -> u64 {
        self.burst
    }

    #[inline]
    fn start(&self, now: Nanos) -> AlgorithmState {
        let mut state = AlgorithmState::default();
        self.advance(&mut state, now);
        state
    }

    #[inline]
    fn advance(&self, state: &mut AlgorithmState, now: Nanos) {
        // A refusal then writes nothing, so processors can share the cache line.
        if load_tat(state) < self.tick_at(now) {
            store_tat(state, self.tick_at(now));
        }
    }

    #[inline]
    fn available(&self, state: &AlgorithmState, now: Nanos) -> u64 {
        self.burst.saturating_sub(self.used(state, now))
    }

    #[inline(always)]
    fn has_available(&self, state: &AlgorithmState, now: Nanos, permits: u64) -> bool {
        let used_ticks = load_tat(state) - self.tick_at(now);
        let fits = |spare| used_ticks <= self.ticks_for(spare);
        permits == 0 || self.burst.checked_sub(permits).is_some_and(fits)
    }

    #[inline(always)]
    fn charge(&self, state: &mut AlgorithmState, now: Nanos, permits: u64) {
        let mut tat = load_tat(state).saturating_add(self.ticks_for(permits));
        // Debt is capped at `u64::MAX` permits, which keeps the TAT within 128 bits.
        if (tat >> u64::BITS) as u64 >= self.per - 1 {
            core::hint::cold_path();
            tat = tat.min(self.tick_at(now) + self.ticks_for(u64::MAX));
        }
        store_tat(state, tat);
    }

    #[inline(always)]
    fn ready_at(&self, state: &AlgorithmState, permits: u64) -> Option<Nanos> {
        let tick = match self.burst.checked_sub(permits) {
            Some(spare) => load_tat(state).saturating_sub(self.ticks_for(spare)),
            None => load_tat(state).saturating_add(self.ticks_for(permits - self.burst)),
        };
        Some(divide_up(tick, self.permits))
    }

    /// The time of a charge matters only once the burst is full and permits stop accruing.
    #[inline]
    fn steady_until(&self, state: &AlgorithmState, _: Nanos) -> Nanos {
        divide_up(load_tat(state), self.permits)
    }

    fn leeway(&self) -> u64 {
        self.burst / BACKDATING_DIVISOR
    }

    #[inline]
    fn used(&self, state: &AlgorithmState, now: Nanos) -> u64 {
        divide_up(load_tat(state) - self.tick_at(now), self.per)
    }
}
