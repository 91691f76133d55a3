//! The usage under an overall counter's earlier limits, for when a change of limit is rolled back.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use permitbook::{ConfigError, Limit, Limiter, UsageCopy};

/// The usage is kept through this many further changes of the limit.
const MAX_CHANGES: usize = 4;

/// The usage under each recently replaced limit, the newest first.
#[derive(Default)]
pub(super) struct History(Mutex<VecDeque<(Limit, UsageCopy)>>);

impl History {
    /// Changes the limit of `limiter`, and restores the usage that it had under `limit`.
    pub(super) fn set_limit(&self, limiter: &Limiter, limit: Limit) -> Result<(), ConfigError> {
        let mut copies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (old_limit, old_usage) = (limiter.limit(), limiter.copy_usage());
        limiter.set_limit(limit)?;
        let new_limit = limiter.limit();
        if new_limit == old_limit {
            return Ok(());
        }
        let index = copies.iter().position(|(limit, _)| *limit == new_limit);
        if let Some((_, usage)) = index.and_then(|index| copies.remove(index)) {
            limiter.restore_usage(usage);
        }
        if let Some(usage) = old_usage {
            copies.truncate(MAX_CHANGES);
            copies.push_front((old_limit, usage));
        }
        Ok(())
    }

    /// Clears the usage of `limiter` under its current limit and the earlier ones.
    pub(super) fn reset_usage(&self, limiter: &Limiter) {
        let mut copies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        copies.clear();
        limiter.reset();
    }
}
