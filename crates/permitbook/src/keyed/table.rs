//! The keys of one shard.
//!
//! A hash index maps each key to a slot in a slab. The entry there is the key's only
//! representation.

mod earlier_usage;
#[cfg(feature = "persist")]
mod snapshot;

use std::sync::Arc;
use std::task::Waker;

use ahash::RandomState;
use hashbrown::HashTable;
use permitbook_core::time::{NEVER, Nanos};
use permitbook_core::{
    Accounting, AnyAlgorithm, ConfigError, Extension, Limit, Reason, SharedState, StateView,
};
use slab::Slab;

use self::earlier_usage::EarlierUsages;
use super::capacity::KeyCapacity;
use super::expiration_tree::ExpirationTree;
use super::key::{AsKey, Key, ResolvedTier};
use super::short_key::ShortKey;
use crate::shard::{
    KeyEntry, KeyStates, KeyTable, LimitRecord, LimitSource, Limits, ShardGuard, Slot, State,
};
use crate::sync::catch_panic;

/// The number of hash indexes in a table.
pub(super) const INDEX_COUNT: usize = 16;

/// A smaller slab grows without being swept first. Otherwise keys that expire at once would be
/// evicted and inserted again on every call.
const MIN_ENTRIES_TO_SWEEP: usize = 4096;

/// A slab with a smaller capacity is never compacted.
const MIN_CAPACITY_TO_COMPACT: usize = 128;

/// A pinned key can block a compaction, which is then not retried for this long.
const COMPACTION_RETRY_INTERVAL: Nanos = 1_000_000_000;

struct Entry<K> {
    key: K,
    state: KeyEntry,
}

/// Why a new key was not stored, and the capacity of the limit that it would have had.
pub(super) struct KeyError {
    pub(super) reason: Reason,
    pub(super) capacity: u64,
}

pub(super) struct Table<K> {
    /// Several tables, selected by the hash, so that no call has to rehash many keys.
    indexes: [HashTable<u32>; INDEX_COUNT],
    entries: Slab<Entry<K>>,
    /// By slot, up to the last one that has had a short key. Comparing a key itself would be one
    /// more cache miss, after that of its entry.
    short_keys: Vec<ShortKey>,
    states: KeyStates,
    earlier_usages: EarlierUsages,
    expirations: ExpirationTree,
    next_compaction: Nanos,
    hasher: RandomState,
    capacity: Arc<KeyCapacity>,
    shard_index: usize,
    evicted_keys: Vec<K>,
    /// A buffer in which to pass a key to the tier function, so that exempt keys allocate nothing.
    pub(super) key_buffer: Option<K>,
}

/// Lookup and insertion.
impl<K: Key> Table<K> {
    pub(super) fn new(
        default: AnyAlgorithm,
        hasher: RandomState,
        capacity: Arc<KeyCapacity>,
        shard_index: usize,
    ) -> Self {
        Self {
            indexes: Default::default(),
            entries: Slab::new(),
            short_keys: Vec::new(),
            states: KeyStates::new(Limits::new(default, hasher.clone())),
            earlier_usages: EarlierUsages::default(),
            expirations: ExpirationTree::new(0),
            next_compaction: 0,
            hasher,
            capacity,
            shard_index,
            evicted_keys: Vec::new(),
            key_buffer: None,
        }
    }

    /// Returns the table of a locked shard.
    #[inline]
    pub(super) fn of<'g>(guard: &'g mut ShardGuard<'_>) -> &'g mut Self {
        guard.states_as().into_table()
    }

    #[inline(always)]
    pub(super) fn find<Q: AsKey<K> + ?Sized>(&self, key: &Q, hash: u64) -> Option<Slot> {
        let index = &self.indexes[select_index(hash)];
        // Loading the likeliest slot now overlaps its cache miss with that of the control bytes.
        if let Some(slot) = index.get_bucket(hash as usize & (index.num_buckets() - 1)) {
            std::hint::black_box(*slot);
        }
        let found = match key.to_short_key() {
            Some(short) => index.find(hash, |slot| {
                self.short_keys.get(*slot as usize) == Some(&short)
            }),
            None => index.find(hash, |slot| {
                key.equals_key(&self.entries[*slot as usize].key)
            }),
        };
        found.copied().map(Slot)
    }

    /// Like [`find`](Self::find), and `None` if the key is not under the limit that it came with.
    #[inline(always)]
    pub(super) fn find_current<Q: AsKey<K> + ?Sized>(
        &mut self,
        key: &Q,
        hash: u64,
    ) -> Option<Slot> {
        let slot = self.find(key, hash)?;
        let is_current = |limit| self.is_under_limit(slot, limit);
        key.requested_limit().is_none_or(is_current).then_some(slot)
    }

    /// Whether a request that comes with `limit` is known to leave the key in `slot` unchanged.
    #[inline]
    pub(super) fn is_under_limit(&mut self, slot: Slot, limit: &Limit) -> bool {
        let record = self.limit_record_mut(slot);
        record.source == LimitSource::Override || record.requested.as_deref() == Some(limit)
    }

    #[inline]
    pub(super) fn limit_record_mut(&mut self, slot: Slot) -> &mut LimitRecord {
        let (limits, index, _) = self.states.resolve(&self.entries[slot.0 as usize].state);
        limits.get_mut(index)
    }

    #[inline]
    pub(super) fn default_algorithm(&self) -> &AnyAlgorithm {
        &self.states.limits[Limits::DEFAULT].algorithm
    }

    #[inline]
    pub(super) fn find_and_pin<Q: AsKey<K> + ?Sized>(
        &mut self,
        key: &Q,
        hash: u64,
    ) -> Option<Slot> {
        self.find(key, hash)
            .inspect(|slot| self.open(*slot).0.pin())
    }

    /// Stores a new key in `tier`, or under the default limit, and pins it.
    ///
    /// # Errors
    /// If the table is full, or if `permits` exceed the limit, so that the key would go unused.
    #[inline]
    pub(super) fn insert_and_pin<Q: AsKey<K> + ?Sized>(
        &mut self,
        (key, hash): (&Q, u64),
        tier: Option<(&AnyAlgorithm, LimitSource)>,
        permits: u64,
        now: Nanos,
    ) -> Result<Slot, KeyError> {
        let capacity = (tier.map_or(self.default_algorithm(), |(tier, _)| tier)).capacity();
        let error = |reason| KeyError { reason, capacity };
        if permits > capacity {
            return Err(error(Reason::TooLarge));
        }
        // Sweeping before the slab grows lets a flood of short-lived keys reuse its memory.
        let is_at_capacity = self.entries.len() == self.entries.capacity();
        if is_at_capacity && self.entries.len() >= MIN_ENTRIES_TO_SWEEP {
            self.sweep(now, now, 2);
        }
        if self.capacity.is_full() {
            return Err(error(Reason::TooManyKeys));
        }
        // The user's code, which may panic, runs before the key is counted.
        let key = key.to_key();
        let Self {
            indexes,
            entries,
            hasher,
            ..
        } = self;
        let index = &mut indexes[select_index(hash)];
        index.reserve(1, |slot| hasher.hash_one(&entries[*slot as usize].key));
        let limit_index = self.states.limits.add_key(tier);
        let usage = self.states.limits[limit_index].create_state(now);
        if !self.capacity.try_add_key() {
            self.states.limits.remove_key(limit_index);
            self.evicted_keys.push(key);
            return Err(error(Reason::TooManyKeys));
        }
        store_short_key(&mut self.short_keys, entries.vacant_key(), &key);
        let slot = entries.insert(Entry {
            key,
            state: KeyEntry::new(usage, limit_index),
        }) as u32;
        index.insert_unique(hash, slot, |_| unreachable!("capacity was reserved"));
        Ok(Slot(slot))
    }

    /// Runs `read` on the state that a new key would have in `tier`, or under the default limit.
    pub(super) fn inspect_new_key<R>(
        &self,
        tier: Option<&AnyAlgorithm>,
        shared: &mut SharedState<Waker>,
        read: impl FnOnce(&State) -> R,
    ) -> R {
        let tier_record = tier.map(|tier| self.states.limits.create_tier_record(tier));
        let record = (tier_record.as_ref()).unwrap_or(&self.states.limits[Limits::DEFAULT]);
        let mut usage = record.create_state(shared.now());
        let mut extension = Extension::default();
        let mut state = StateView::new(&record.algorithm, &mut usage, &mut extension, shared);
        state.advance(0);
        read(&state)
    }

    /// Runs `read` on a copy of the state in `slot`, migrated to `algorithm`.
    pub(super) fn inspect_under_limit<R>(
        &mut self,
        slot: Slot,
        algorithm: AnyAlgorithm,
        shared: &mut SharedState<Waker>,
        read: impl FnOnce(&State) -> R,
    ) -> Result<R, ConfigError> {
        let entry = &self.entries[slot.0 as usize].state;
        let (limits, index, extension) = self.states.resolve(entry);
        let current = &limits[index].algorithm;
        let algorithm = algorithm.migrate_config(current, shared.now())?;
        let mut usage = entry.usage.clone();
        algorithm.migrate_state(current, &mut usage, shared.now());
        let mut empty = Extension::default();
        for (earlier, copy) in self.earlier_usages.get_copies(slot.0 as usize) {
            if earlier.has_same_count(&algorithm) {
                StateView::new(&algorithm, &mut usage, &mut empty, shared)
                    .restore_usage(earlier, copy.clone());
            }
        }
        let extension = extension.unwrap_or(&mut empty);
        Ok(read(&StateView::new(
            &algorithm, &mut usage, extension, shared,
        )))
    }

    pub(super) fn copy_keys(&self) -> Vec<K> {
        self.entries.iter().map(|(_, e)| e.key.clone()).collect()
    }
}

/// Changes of limit. The caller updates the affected keys that have waiters before and afterwards.
impl<K: Key> Table<K> {
    pub(super) fn set_key_limit(
        &mut self,
        slot: Slot,
        algorithm: AnyAlgorithm,
        source: LimitSource,
        shared: &mut SharedState<Waker>,
    ) -> Result<(), ConfigError> {
        let slot = slot.0 as usize;
        let entry = &mut self.entries[slot].state;
        let (limits, old_index, extension) = self.states.resolve(entry);
        let record = limits[old_index].migrate(algorithm, source, shared.now())?;
        let records = (&limits[old_index], &record);
        (self.earlier_usages).migrate_entry(slot, (entry, extension), records, shared);
        self.states.replace_limit(entry, record);
        Ok(())
    }

    pub(super) fn clear_earlier_usages(&mut self, slot: Slot) {
        self.earlier_usages.remove_key(slot.0 as usize);
    }

    /// If the key in `slot` has its own limit, makes it evictable and returns the limit to replace
    /// that with.
    pub(super) fn remove_override(
        &mut self,
        slot: Slot,
        tier: &ResolvedTier,
    ) -> Option<(AnyAlgorithm, LimitSource)> {
        let (_, index, _) = self.states.resolve(&self.entries[slot.0 as usize].state);
        if self.states.limits[index].source != LimitSource::Override {
            return None;
        }
        self.states.limits.get_mut(index).source = LimitSource::Tier;
        let current = &self.states.limits[index].algorithm;
        Some(match tier {
            ResolvedTier::Default => (
                self.default_algorithm().clone_config(),
                LimitSource::Default,
            ),
            ResolvedTier::Limit(algorithm, source) => (algorithm.clone(), *source),
            ResolvedTier::Invalid => (current.clone_config(), LimitSource::Tier),
            // Its leases may still be out, and have to be released to something.
            ResolvedTier::Exempt if current.accounting() == Accounting::Leases => {
                let unbounded = AnyAlgorithm::new(&Limit::concurrency(u64::MAX)).ok()?;
                (unbounded, LimitSource::Tier)
            }
            ResolvedTier::Exempt => (AnyAlgorithm::unlimited(), LimitSource::Tier),
        })
    }

    pub(super) fn set_default_limit(
        &mut self,
        new: &AnyAlgorithm,
        is_reversible: bool,
        shared: &mut SharedState<Waker>,
    ) -> Result<(), ConfigError> {
        let replaced = self.states.limits.replace_default(new, shared.now())?;
        for (slot, Entry { state: entry, .. }) in &mut self.entries {
            let (limits, index, extension) = self.states.resolve(entry);
            if let Ok(position) = replaced.binary_search_by_key(&index, |(index, _)| *index) {
                let (old, new) = (&replaced[position].1, &limits[index]);
                if is_reversible {
                    (self.earlier_usages).migrate_entry(
                        slot,
                        (entry, extension),
                        (old, new),
                        shared,
                    );
                } else {
                    migrate_entry((entry, extension), old, new, shared);
                }
            }
        }
        (self.states.limits.garbage).extend(replaced.into_iter().map(|(_, record)| record));
        self.reset_expirations();
        Ok(())
    }

    pub(super) fn replenish(&mut self) {
        self.states.limits.replenish();
        self.reset_expirations();
    }
}

/// Eviction.
impl<K: Key> Table<K> {
    /// Evicts the keys that expired by `cutoff`, from at most `max_blocks` blocks of slots.
    pub(super) fn sweep(&mut self, now: Nanos, cutoff: Nanos, max_blocks: usize) {
        for _ in 0..max_blocks {
            if self.expirations.min() > cutoff {
                break;
            }
            let block = self.expirations.find_min_block();
            let (mut next_expiration, mut evicted_count) = (NEVER, 0);
            for slot in block.clone() {
                let Some(entry) = self.entries.get_mut(slot) else {
                    continue;
                };
                if entry.state.is_pinned() {
                    entry.state.invalidate_expiration();
                    continue;
                }
                let (expiration, _) = self.compute_expiration(slot, now);
                if expiration > cutoff {
                    next_expiration = next_expiration.min(expiration);
                } else if self.evict(slot) {
                    evicted_count += 1;
                }
            }
            self.expirations
                .set_block_bound(block.start, next_expiration);
            if evicted_count > 0 {
                self.capacity.remove_keys(evicted_count);
            }
        }
        self.publish_next_expiration();
    }

    /// Frees the memory of a slab that is mostly vacant, once no key has expired by `cutoff`.
    pub(super) fn compact_if_sparse(&mut self, now: Nanos, cutoff: Nanos) {
        let is_sparse = |entries: &Slab<_>| {
            entries.capacity() >= MIN_CAPACITY_TO_COMPACT && entries.len() <= entries.capacity() / 8
        };
        if !is_sparse(&self.entries)
            || self.expirations.min() <= cutoff
            || now < self.next_compaction
        {
            return;
        }
        self.entries.compact(|entry, old_slot, new_slot| {
            let hash = || catch_panic(|| self.hasher.hash_one(&entry.key));
            let Some(hash) = (!entry.state.is_pinned()).then(hash).flatten() else {
                return false;
            };
            let index = &mut self.indexes[select_index(hash)];
            let Some(slot) = index.find_mut(hash, |slot| *slot as usize == old_slot) else {
                return false;
            };
            *slot = new_slot as u32;
            store_short_key(&mut self.short_keys, new_slot, &entry.key);
            self.states.move_entry(&entry.state, Slot(*slot));
            self.earlier_usages.move_key(old_slot, new_slot);
            true
        });
        self.reset_expirations();
        if is_sparse(&self.entries) {
            self.next_compaction = now.saturating_add(COMPACTION_RETRY_INTERVAL);
        }
        self.short_keys.truncate(self.entries.capacity());
        self.short_keys.shrink_to_fit();
        self.states.shrink_to_fit();
        for index in &mut self.indexes {
            let rehash = |slot: &u32| self.hasher.hash_one(&self.entries[*slot as usize].key);
            index.shrink_to(2 * index.len(), rehash);
        }
    }

    /// Returns when the key in `slot` may be evicted, and what its limit records about a grant.
    #[inline]
    fn compute_expiration(&mut self, slot: usize, now: Nanos) -> (Nanos, Accounting) {
        let entry = &mut self.entries[slot].state;
        let (limits, index, extension) = self.states.resolve(entry);
        let limit = limits.get_mut(index);
        let expiration = match limit.source {
            LimitSource::Override => NEVER,
            _ => limit.compute_expiration(&mut entry.usage, now),
        };
        let expiration = expiration.max(self.earlier_usages.compute_expiration(slot, now));
        let pause_end = extension.map_or(0, |extension| extension.paused_until());
        (expiration.max(pause_end), limit.algorithm.accounting())
    }

    #[inline]
    pub(super) fn has_garbage(&self) -> bool {
        !self.evicted_keys.is_empty() || !self.states.limits.garbage.is_empty()
    }

    /// Removes an unpinned key. The caller updates `capacity`. It fails only if the key's `Hash`
    /// panics or has changed.
    fn evict(&mut self, slot: usize) -> bool {
        let Some(hash) = catch_panic(|| self.hasher.hash_one(&self.entries[slot].key)) else {
            return false;
        };
        let index = &mut self.indexes[select_index(hash)];
        let Ok(indexed) = index.find_entry(hash, |other| *other as usize == slot) else {
            return false;
        };
        indexed.remove();
        let entry = self.entries.remove(slot);
        self.states.remove_entry(&entry.state);
        self.earlier_usages.remove_key(slot);
        if std::mem::needs_drop::<K>() {
            self.evicted_keys.push(entry.key);
        }
        true
    }

    /// Makes the next sweeps compute every key's expiration again.
    pub(super) fn reset_expirations(&mut self) {
        let slot_count = self.entries.iter().next_back().map_or(0, |(s, _)| s + 1);
        self.expirations = ExpirationTree::new(slot_count);
        self.publish_next_expiration();
    }

    #[inline]
    fn publish_next_expiration(&self) {
        (self.capacity).publish_next_expiration(self.shard_index, self.expirations.min());
    }
}

impl<K: Key> KeyTable for Table<K> {
    #[inline]
    fn open(&mut self, slot: Slot) -> (&mut KeyEntry, &mut KeyStates) {
        (&mut self.entries[slot.0 as usize].state, &mut self.states)
    }

    fn states(&self) -> &KeyStates {
        &self.states
    }

    fn contains(&self, slot: Slot) -> bool {
        self.entries.contains(slot.0 as usize)
    }

    /// Adds the key to the expiration tree, or evicts it if it is unused.
    fn track_expiration(&mut self, slot: Slot, now: Nanos) -> bool {
        let slot = slot.0 as usize;
        let (expiration, accounting) = self.compute_expiration(slot, now);
        // A concurrency key expires at every release, and is likely to be used again soon.
        if expiration <= now && accounting != Accounting::Leases && self.evict(slot) {
            self.capacity.remove_keys(1);
        } else {
            self.expirations.insert(slot, expiration.max(now));
            self.publish_next_expiration();
        }
        self.has_garbage()
    }

    fn take_garbage(&mut self) -> Option<Box<dyn Send>> {
        if !self.has_garbage() {
            return None;
        }
        let keys = std::mem::take(&mut self.evicted_keys);
        Some(Box::new((
            keys,
            std::mem::take(&mut self.states.limits.garbage),
        )))
    }
}

#[inline]
fn store_short_key<K: Key>(short_keys: &mut Vec<ShortKey>, slot: usize, key: &K) {
    let short_key = ShortKey::from_key(key);
    if short_key.is_some() && slot >= short_keys.len() {
        short_keys.resize(slot + 1, ShortKey::default());
    }
    if let Some(stored) = short_keys.get_mut(slot) {
        *stored = short_key.unwrap_or_default();
    }
}

/// Converts a key's state from the limit `old` to `new`.
fn migrate_entry(
    (entry, extension): (&mut KeyEntry, Option<&mut Extension<Waker>>),
    old: &LimitRecord,
    new: &LimitRecord,
    shared: &mut SharedState<Waker>,
) {
    let mut empty = Extension::default();
    let extension = extension.unwrap_or(&mut empty);
    StateView::new(&old.algorithm, &mut entry.usage, extension, shared).migrate_to(&new.algorithm);
}

/// Uses the middle of the hash: the shard uses the bits below, and a `HashTable` both ends.
#[inline]
fn select_index(hash: u64) -> usize {
    (hash >> 44) as usize % INDEX_COUNT
}
