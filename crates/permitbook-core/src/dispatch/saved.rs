//! Saves and restores what an algorithm and its states have recorded.
//!
//! Times stay those of the limiter that saved them, so the one that restores them must continue
//! from that limiter's time.

use super::{AnyAlgorithm, Kind};
use crate::algorithm::{AlgorithmState, SavedUsage};
use crate::time::{MAX_PERIOD, Nanos};

/// What an [`AnyAlgorithm`] has recorded since it was created from its limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SavedProgress {
    /// The number of times that a manual limit has been replenished.
    pub manual_steps: u64,
    /// The end of the fixed window in which the limit was lowered, and that window's highest limit.
    pub reduction: Option<(Nanos, u64)>,
}

impl AnyAlgorithm {
    /// Returns the effects of [`replenish`](Self::replenish) and
    /// [`migrate_config`](Self::migrate_config).
    pub fn save_progress(&self) -> SavedProgress {
        SavedProgress {
            manual_steps: self.manual.map_or(0, |manual| manual.steps),
            reduction: match &self.base().kind {
                Kind::TokenBucket(window) => window.reduction(),
                _ => None,
            },
        }
    }

    /// Applies the `progress` of an algorithm that had the same limit. Returns `None` if no such
    /// algorithm can have had it.
    pub fn restore_progress(mut self, progress: SavedProgress) -> Option<Self> {
        if let Some(manual) = &mut self.manual {
            manual.steps = progress.manual_steps.min(MAX_PERIOD);
        }
        if self.base().is_fixed_window
            && let Kind::TokenBucket(window) = &mut self.base_mut().kind
        {
            window.set_reduction(progress.reduction);
        }
        (self.save_progress() == progress).then_some(self)
    }

    /// Returns the state that `usage` was copied from at `saved_at`. Returns `None` if this
    /// algorithm cannot have had that state then, or is a custom one.
    pub fn restore_usage(&self, usage: &SavedUsage, saved_at: Nanos) -> Option<AlgorithmState> {
        let state = usage.to_state()?;
        let now = self.local_time(saved_at);
        let is_valid = match &self.base().kind {
            Kind::SlidingWindow(window) => window.is_reachable(state.base(), now),
            _ if !usage.history.is_empty() => false,
            Kind::TokenBucket(bucket) => bucket.is_reachable(state.base(), now),
            Kind::Gcra(gcra) => gcra.is_reachable(state.base(), now),
            Kind::Calendar(_) => true,
            // No lease outlives its process.
            Kind::Concurrency(_) | Kind::Unlimited(_) => usage.used == 0,
            Kind::Adaptive(_) => return (usage.used == 0).then(|| self.create_state(saved_at, 0)),
            Kind::Custom(_) | Kind::Lockout(_) => false,
        };
        let has_lockout = matches!(self.kind, Kind::Lockout(_));
        (is_valid && (has_lockout || usage.lockout.is_none())).then_some(state)
    }
}
