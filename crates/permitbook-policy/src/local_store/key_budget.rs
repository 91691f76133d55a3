//! Keeps one client from filling a table with keys of its own invention.
//!
//! The last quarter of a table is rationed: a client address may have added at most an eighth as
//! many keys as there are free slots. Each further address gets a smaller share, and never none.

use std::sync::OnceLock;
use std::time::Duration;

use permitbook::{Keyed, KeyedBuilder, Limit, Limiter, ManualClock};

use crate::key_id::KeyId;

const RATIONED_FRACTION: usize = 4;
const FREE_SLOTS_PER_ADDED_KEY: usize = 8;

/// Counts the keys that each client address has added to a nearly full table.
pub(super) struct KeyBudget {
    max_keys: usize,
    added_keys: OnceLock<Keyed<KeyId>>,
}

impl KeyBudget {
    pub(super) fn new(max_keys: usize) -> Self {
        Self {
            max_keys,
            added_keys: OnceLock::new(),
        }
    }

    #[inline]
    pub(super) fn is_rationed(&self, key_count: usize) -> bool {
        key_count >= self.max_keys - self.max_keys / RATIONED_FRACTION
    }

    /// Counts a new key against `origin`, for as long as a key under `limit` can stay stored.
    pub(super) fn try_charge(
        &self,
        origin: KeyId,
        key_count: usize,
        limit: &Limit,
        set_clock: impl FnOnce(KeyedBuilder<KeyId>) -> KeyedBuilder<KeyId>,
    ) -> bool {
        let added_keys = self.added_keys.get_or_init(|| {
            let limit = Limit::at_most(self.max_keys as u64, compute_recovery_time(limit));
            let builder = Keyed::builder(limit).max_keys(self.max_keys).silent();
            set_clock(builder)
                .build()
                .expect("`max_keys` is above zero")
        });
        let quota = added_keys.quota(&origin);
        let free_slots = self.max_keys.saturating_sub(key_count);
        let share = free_slots.div_ceil(FREE_SLOTS_PER_ADDED_KEY).max(1);
        quota.limit - quota.remaining < share as u64 && added_keys.charge(&origin, 1).is_ok()
    }
}

/// Returns how long an exhausted `limit` takes to be full again, within the bounds of a period.
fn compute_recovery_time(limit: &Limit) -> Duration {
    const UNKNOWN: Duration = Duration::from_hours(24);
    const MAX: Duration = Duration::from_hours(24 * 366);
    let builder = Limiter::builder(limit.clone()).clock(ManualClock::new());
    let retry_after = builder.silent().build().ok().and_then(|limiter| {
        limiter.charge(limit.capacity());
        limiter.try_consume(limit.capacity()).err()?.retry_after()
    });
    retry_after.unwrap_or(UNKNOWN).min(MAX)
}
