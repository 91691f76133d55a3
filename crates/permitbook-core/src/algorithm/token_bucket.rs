//! Permits that return in steps: a token bucket, or a fixed window, whose step is its whole limit.
//!
//! `state.timestamp` is the time of the next refill. Any part of `state.used` above the limit is
//! debt from an overrun.

use super::{Algorithm, AlgorithmState, compute_stepped_leeway};
use crate::time::{Nanos, divide_up};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TokenBucket {
    pub(crate) limit: u64,
    pub(crate) per_period: u64,
    pub(crate) period: Nanos,
    reduction: LimitReduction,
}

/// The fixed window during which the limit was lowered. Permits granted under the higher limit are
/// not debt, and all expire with that window. It is stored here to keep each key's state small.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct LimitReduction {
    /// Zero, which is never a refill time, if the limit was not lowered.
    window_end: Nanos,
    highest_limit: u64,
}

impl TokenBucket {
    pub(crate) fn new(limit: u64, per_period: u64, period: Nanos) -> Self {
        Self {
            limit,
            per_period,
            period,
            reduction: LimitReduction::default(),
        }
    }

    /// Records that this fixed window replaces `old`, which has the same period, at `now`.
    pub(crate) fn migrate_window(&mut self, old: &Self, now: Nanos) {
        let current = self.start(now);
        let highest_limit = old.next_refill_size(&current);
        if highest_limit > self.limit {
            self.reduction = LimitReduction {
                window_end: current.timestamp,
                highest_limit,
            };
        }
    }

    /// Returns the end of the window in which the limit was lowered, and its highest limit.
    pub(crate) fn reduction(&self) -> Option<(Nanos, u64)> {
        let reduction = self.reduction;
        (reduction.highest_limit > self.limit)
            .then_some((reduction.window_end, reduction.highest_limit))
    }

    pub(crate) fn set_reduction(&mut self, reduction: Option<(Nanos, u64)>) {
        let (window_end, highest_limit) = reduction.unwrap_or_default();
        self.reduction = LimitReduction {
            window_end,
            highest_limit,
        };
    }

    /// Whether `state` can exist at `now`.
    pub(crate) fn is_reachable(&self, state: &AlgorithmState, now: Nanos) -> bool {
        (self.period..=self.start(now).timestamp).contains(&state.timestamp)
            && state.timestamp.is_multiple_of(self.period)
    }

    #[inline]
    fn next_refill_size(&self, state: &AlgorithmState) -> u64 {
        if state.timestamp == self.reduction.window_end {
            self.reduction.highest_limit
        } else {
            self.per_period
        }
    }
}

impl Algorithm for TokenBucket {
    type State = AlgorithmState;

    #[inline]
    fn capacity(&self) -> u64 {
        self.limit
    }

    #[inline]
    fn start(&self, now: Nanos) -> AlgorithmState {
        AlgorithmState::with_timestamp(now - now % self.period + self.period)
    }

    #[inline]
    fn advance(&self, state: &mut AlgorithmState, now: Nanos) {
        let Some(overdue) = now.checked_sub(state.timestamp) else {
            return;
        };
        let later_refills = overdue / self.period;
        state.used = (state.used.saturating_sub(self.next_refill_size(state)))
            .saturating_sub(later_refills.saturating_mul(self.per_period));
        state.timestamp += (later_refills + 1) * self.period;
    }

    #[inline]
    fn available(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        self.limit.saturating_sub(state.used)
    }

    #[inline]
    fn charge(&self, state: &mut AlgorithmState, now: Nanos, permits: u64) {
        let available = self.available(state, now);
        state.used = if state.timestamp == self.reduction.window_end && permits > available {
            // An overrun is debt, so it is added above all that the end of the window will clear.
            (state.used.max(self.reduction.highest_limit)).saturating_add(permits - available)
        } else {
            state.used.saturating_add(permits)
        };
    }

    #[inline]
    fn ready_at(&self, state: &AlgorithmState, permits: u64) -> Option<Nanos> {
        let required = u128::from(state.used) + u128::from(permits);
        let missing = required.saturating_sub(self.limit.into());
        if missing == 0 {
            return Some(state.timestamp - self.period);
        }
        // The larger refill of a lowered window clears only what is in use.
        let first_refill = self
            .next_refill_size(state)
            .min(state.used.max(self.per_period));
        let later_refills = divide_up(missing.saturating_sub(first_refill.into()), self.per_period);
        let wait = later_refills.saturating_mul(self.period);
        Some(state.timestamp.saturating_add(wait))
    }

    #[inline]
    fn steady_until(&self, state: &AlgorithmState, _: Nanos) -> Nanos {
        state.timestamp
    }

    fn leeway(&self) -> u64 {
        compute_stepped_leeway(self.limit, self.period)
    }

    #[inline]
    fn used(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        state.used
    }
}
