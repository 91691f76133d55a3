//! Operations on one key of one rule.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use permitbook::{ConfigError, Limit, Quota};

use crate::counters::Counters;
use crate::key_id::KeyId;
use crate::rule::is_same_name;
use crate::store::{LimitChoice, Operation, StoreError, StoreFuture, Target};

/// The result of an operation: the key's quota afterwards.
type QuotaFuture = StoreFuture<Result<Quota, StoreError>>;

/// One key of one rule, in whichever store counts it. It is from [`Policy::key`](crate::Policy::key),
/// and is meant for immediate use: it does not follow a change of rules.
///
/// Each operation starts when it is called, and yields the key's quota afterwards. That quota is
/// under the rule's own limit unless a [`tier`](Self::tier) is selected or the key is overridden.
#[derive(Clone)]
pub struct KeyHandle {
    pub(crate) counters: Arc<Counters>,
    pub(crate) target: Target,
}

impl KeyHandle {
    /// The key's id.
    pub fn id(&self) -> KeyId {
        self.target.key
    }

    /// Selects the limit of the tier `name`, or its pool if the rule is overall.
    ///
    /// # Errors
    /// If the rule counts no such tier.
    pub fn tier(mut self, name: &str) -> Result<Self, ConfigError> {
        let rule = &self.counters.list[self.target.counter].counter.rule;
        let counters = self.counters.list.iter().enumerate();
        let selection = (counters.filter(|(_, compiled)| compiled.counter.rule == *rule)).find_map(
            |(index, compiled)| {
                let mut choices = compiled.list_limits().map(|(choice, _)| choice);
                let has_name =
                    |c: &LimitChoice| is_same_name(compiled.get_tier_name(c), name.trim());
                Some((index, choices.find(has_name)?))
            },
        );
        (self.target.counter, self.target.limit) = selection.ok_or_else(|| {
            ConfigError::new("tier", format!("rule {rule:?} counts no tier {name:?}"))
        })?;
        Ok(self)
    }

    /// Reads what the key has left. It consumes nothing.
    pub fn quota(&self) -> QuotaFuture {
        self.apply(Operation::Inspect)
    }

    /// Counts `permits` as used, even beyond the limit. A concurrency rule ignores it.
    pub fn charge(&self, permits: u64) -> QuotaFuture {
        self.apply(Operation::Charge(permits))
    }

    /// Clears the key's usage and lock-out. Requests in flight stay counted, and a pause continues.
    pub fn reset(&self) -> QuotaFuture {
        self.apply(Operation::Reset)
    }

    /// Grants the key nothing for `duration`. It never shortens a pause.
    pub fn pause_for(&self, duration: Duration) -> QuotaFuture {
        self.apply(Operation::Pause(duration))
    }

    /// Ends the key's pause.
    pub fn resume(&self) -> QuotaFuture {
        self.apply(Operation::Resume)
    }

    /// Overrides the limit of the key, whatever its tier, and keeps its usage.
    pub fn set_limit(&self, limit: Limit) -> QuotaFuture {
        self.apply(Operation::Override(Some(limit)))
    }

    /// Removes the override of [`set_limit`](Self::set_limit).
    pub fn remove_limit(&self) -> QuotaFuture {
        self.apply(Operation::Override(None))
    }

    fn apply(&self, operation: Operation) -> QuotaFuture {
        self.counters.store.apply(&self.target, operation)
    }
}

impl fmt::Debug for KeyHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeyHandle").field(&self.target).finish()
    }
}
