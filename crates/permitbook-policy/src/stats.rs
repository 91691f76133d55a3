//! What a process records about each rule.

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::key_id::KeyId;
use crate::log_once::LogOnce;

/// A key with more than this fraction of a rule's refusals is always listed.
const MAX_REFUSED_KEYS: usize = 64;
const MAX_KEY_TEXT_BYTES: usize = 128;

/// One rule's counters in this process, since the rule was added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleStats {
    /// Requests that the rule stopped.
    pub rejected: u64,
    /// Requests that it would have stopped, had it not been in shadow mode. Outages are excluded.
    pub would_reject: u64,
    /// Requests that it could not decide, because its store was unavailable.
    pub unavailable: u64,
    /// Permits that this process's requests are waiting for.
    pub queued: u64,
    /// The number of stored keys, if the rule's store knows it.
    pub key_count: Option<usize>,
}

/// One of the keys that a rule has refused most.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RefusedKey {
    /// The key's id, which [`Policy::key`](crate::Policy::key) accepts.
    pub id: KeyId,
    /// The first 128 bytes of the key, if [`show_keys`](crate::PolicyBuilder::show_keys) is set
    /// and no closure or extension gave it. The client chose this text.
    pub text: Option<String>,
    /// The refusals since the key entered the list.
    pub count: u64,
}

/// The state of a rule that is kept while a rule of its name exists. The counters order no other
/// memory access.
#[derive(Default)]
pub(crate) struct RuleState {
    pub(crate) rejected: AtomicU64,
    pub(crate) would_reject: AtomicU64,
    pub(crate) unavailable: AtomicU64,
    #[cfg(feature = "metrics")]
    pub(crate) permits_in_use: AtomicU64,
    pub(crate) missing_address_error: LogOnce,
    pub(crate) refused_keys: RefusedKeys,
}

/// The Space-Saving algorithm: a new key replaces the entry with the lowest weight, and inherits
/// that weight.
#[derive(Default)]
pub(crate) struct RefusedKeys(Mutex<Vec<(u64, RefusedKey)>>);

impl RefusedKeys {
    fn lock(&self) -> MutexGuard<'_, Vec<(u64, RefusedKey)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn record(&self, id: KeyId, mut text: Option<String>) {
        let mut entries = self.lock();
        if let Some((weight, key)) = entries.iter_mut().find(|(_, key)| key.id == id) {
            *weight += 1;
            key.count += 1;
            return;
        }
        if let Some(text) = &mut text {
            text.truncate(text.floor_char_boundary(MAX_KEY_TEXT_BYTES));
            text.shrink_to_fit();
        }
        let key = RefusedKey { id, text, count: 1 };
        if entries.len() < MAX_REFUSED_KEYS {
            entries.push((1, key));
        } else if let Some(lightest) = entries.iter_mut().min_by_key(|(weight, _)| *weight) {
            *lightest = (lightest.0 + 1, key);
        }
    }

    /// Returns the keys, the most refused first.
    pub(crate) fn list(&self) -> Vec<RefusedKey> {
        let mut keys: Vec<_> = self.lock().iter().map(|(_, key)| key.clone()).collect();
        keys.sort_by_key(|key| std::cmp::Reverse(key.count));
        keys
    }
}
