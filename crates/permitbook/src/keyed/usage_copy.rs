//! Moves all the keys under one limit, and copies a limiter's usage for a rollback.

use std::fmt;

use permitbook_core::{AlgorithmState, AnyAlgorithm, Limit};

use super::Keyed;
use super::key::Key;
use crate::limiter::Limiter;
use crate::shard::{Slot, State};

/// The usage under one timed limit, from `copy_usage`. It must be restored to the limiter that it
/// came from.
///
/// A change to a limit of another period or kind keeps only an amount, up to the new capacity. This
/// keeps the whole usage with its timestamps, so that it expires as it would have.
pub struct UsageCopy {
    algorithm: AnyAlgorithm,
    usage: AlgorithmState,
}

impl fmt::Debug for UsageCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UsageCopy")
            .field("limit", &self.algorithm.to_limit())
            .finish_non_exhaustive()
    }
}

fn is_copyable(limit: &Limit) -> bool {
    !limit.counts_leases() && !limit.is_manual()
}

/// Returns `limit` as a limiter reports it.
fn normalize_limit(limit: &Limit) -> Option<Limit> {
    Some(AnyAlgorithm::new(limit).ok()?.to_limit())
}

impl Limiter {
    /// Copies the usage, with holds counted as charged. It is `None` for a concurrency or manual limit.
    pub fn copy_usage(&self) -> Option<UsageCopy> {
        let (algorithm, usage) = (self.shard.lock()).update(Slot::OWN, |state| {
            (state.algorithm().clone(), state.copy_usage())
        });
        is_copyable(&algorithm.to_limit()).then_some(UsageCopy { algorithm, usage })
    }

    /// Replaces the usage with what is left of `copy`, unless that would free permits.
    pub fn restore_usage(&self, copy: UsageCopy) {
        let restore = |state: &mut State| state.restore_usage(&copy.algorithm, copy.usage);
        self.shard.lock().update(Slot::OWN, restore);
    }
}

impl<K: Key> Keyed<K> {
    /// Puts each key that came with the limit `old` under `new` now, rather than at its next
    /// request. Its waiters follow `new` too.
    pub fn move_keys(&self, old: &Limit, new: &Limit) {
        let old = normalize_limit(old);
        let is_under_old = |state: &State| Some(state.algorithm().to_limit()) == old;
        for key in self
            .keys()
            .filter(|key| self.space.inspect(key, is_under_old))
        {
            drop(self.key_with_limit(&key, new));
        }
    }
}
