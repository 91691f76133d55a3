//! Takes a snapshot of a `Keyed` while it serves requests.
//!
//! Each lock is held only to clone one batch of keys, and the shards take turns. Slots are visited
//! from the highest, so a compaction can make a key be copied twice, but never be missed.

use permitbook_core::AlgorithmState;
use permitbook_core::time::Nanos;
use serde::Serialize;

use super::Keyed;
use super::key::Key;
use super::table::Table;
use crate::shard::{LimitRecord, LimitSource, Limits, Shard, Slot};
use crate::snapshot::{
    Entry, Header, SavedLimit, Snapshot, SnapshotError, SnapshotErrorKind, Usage,
};

/// Copying this many slots takes less time than a request spins for the lock. After that it would
/// yield, and could lose its processor for a whole time slice.
const BATCH_SIZE: u32 = 32;

/// A limit's source is saved as its index here.
pub(super) const SOURCES: [LimitSource; 4] = [
    LimitSource::Default,
    LimitSource::Tier,
    LimitSource::Request,
    LimitSource::Override,
];

impl<K: Key + Serialize> Keyed<K> {
    /// Copies each key with its usage, lock-out, pause and limit. Holds count as charged. Leases of
    /// a concurrency limit, waiters and [`stats`](Self::stats) are left out.
    ///
    /// Requests continue meanwhile. It has every grant that was made before the call.
    ///
    /// # Errors
    /// `Unsupported`, if a key is under a custom limit or cannot be serialized.
    pub fn snapshot(&self) -> Result<Snapshot, SnapshotError> {
        let shards = &self.space.shards;
        let mut guard = shards[0].lock();
        let paused_until = guard.shared().paused_until();
        let mut states = guard.states_as::<Table<K>>();
        let limits = states.table().limits_mut();
        let (default, replenish_count) = (limits[Limits::DEFAULT].clone(), limits.replenish_count);
        let mut copied_at = states.read_clock();
        drop(guard);

        let mut encoder = Encoder::default();
        encoder.add_limit(&default)?;
        let get_slot_bound = |shard: &Shard| Table::<K>::of(&mut shard.lock()).slot_bound();
        let mut cursors: Vec<_> = shards.iter().map(|shard| get_slot_bound(shard)).collect();
        let mut batch = Batch::<K>::new();
        while cursors.iter().any(|cursor| *cursor > 0) {
            for (shard, cursor) in shards.iter().zip(&mut cursors) {
                let end = std::mem::replace(cursor, cursor.saturating_sub(BATCH_SIZE));
                let now = batch.copy_from(shard, *cursor..end);
                encoder.add_batch(&mut batch, now)?;
                copied_at = copied_at.max(now);
            }
        }
        let header = Header {
            has_keys: true,
            paused_until,
            replenish_count,
            ..Header::new(&shards[0].time, copied_at, encoder.limits)?
        };
        let entries = encoder.entries;
        Ok(Snapshot { header, entries })
    }
}

struct Batch<K> {
    keys: Vec<CopiedKey<K>>,
    /// The keys' records, each with its index in the table, unless it is of an earlier limit.
    records: Vec<(Option<usize>, LimitRecord)>,
}

struct CopiedKey<K> {
    key: K,
    /// An index into `Batch::records`.
    record_index: usize,
    paused_until: Nanos,
    /// Whether the key's entries for earlier limits precede this one.
    has_earlier_usage: bool,
    usage: AlgorithmState,
}

impl<K: Key> Batch<K> {
    fn new() -> Self {
        Self {
            keys: Vec::with_capacity(BATCH_SIZE as usize),
            records: Vec::with_capacity(BATCH_SIZE as usize),
        }
    }

    /// Clones the keys in `slots`, and returns the time at which it did.
    fn copy_from(&mut self, shard: &Shard, slots: std::ops::Range<u32>) -> Nanos {
        let mut guard = shard.lock();
        let mut states = guard.states_as::<Table<K>>();
        let now = states.read_clock();
        for slot in slots.map(Slot) {
            let Some((key, index)) = states.table().get_key(slot) else {
                continue;
            };
            let key = key.clone();
            let earlier_usages = states.table().get_earlier_usages(slot);
            let has_earlier_usage = !earlier_usages.is_empty();
            for (algorithm, usage) in earlier_usages {
                self.keys.push(CopiedKey {
                    key: key.clone(),
                    record_index: self.records.len(),
                    paused_until: 0,
                    has_earlier_usage: false,
                    usage: usage.clone(),
                });
                let mut record = LimitRecord::new(algorithm.clone(), LimitSource::Request, 0);
                record.initial_state = None;
                self.records.push((None, record));
            }
            let record_index = (self.records.iter()).position(|(other, _)| *other == Some(index));
            let record_index = record_index.unwrap_or_else(|| {
                (self.records).push((Some(index), states.table().limits_mut()[index].clone()));
                self.records.len() - 1
            });
            let (table, shared) = states.table_and_shared();
            let (usage, paused_until) = table.copy_state(slot, shared);
            self.keys.push(CopiedKey {
                key,
                record_index,
                paused_until,
                has_earlier_usage,
                usage,
            });
        }
        now
    }
}

#[derive(Default)]
struct Encoder {
    limits: Vec<SavedLimit>,
    limit_indices: std::collections::HashMap<SavedLimit, usize>,
    entries: Vec<u8>,
    key_buffer: Vec<u8>,
}

impl Encoder {
    /// Returns the index of `record` among the saved limits.
    fn add_limit(&mut self, record: &LimitRecord) -> Result<usize, SnapshotError> {
        let mut limit = SavedLimit::new(&record.algorithm)?;
        let source = SOURCES.iter().position(|source| *source == record.source);
        limit.source = source.expect("every source is listed") as u8;
        limit.initial_usage = record.initial_state.as_ref().map(Usage::new);
        let entry = self.limit_indices.entry(limit);
        Ok(*entry.or_insert_with_key(|limit| {
            self.limits.push(limit.clone());
            self.limits.len() - 1
        }))
    }

    /// Encodes the keys of `batch` that had not expired at `now`, and empties it.
    fn add_batch<K: Serialize>(
        &mut self,
        batch: &mut Batch<K>,
        now: Nanos,
    ) -> Result<(), SnapshotError> {
        let limit_indices = (batch.records.iter())
            .map(|(_, record)| self.add_limit(record))
            .collect::<Result<Vec<_>, _>>()?;
        for mut copy in batch.keys.drain(..) {
            let record = &mut batch.records[copy.record_index].1;
            if copy.paused_until <= now
                && !copy.has_earlier_usage
                && record.has_expired(&mut copy.usage, now)
            {
                continue;
            }
            self.key_buffer.clear();
            postcard::to_extend(&copy.key, &mut self.key_buffer).map_err(|error| {
                let message = format!("a key cannot be serialized: {error}");
                SnapshotError::new(SnapshotErrorKind::Unsupported, message)
            })?;
            let entry = Entry {
                key: &self.key_buffer,
                limit_index: limit_indices[copy.record_index],
                paused_until: copy.paused_until,
                usage: Usage::new(&copy.usage),
            };
            entry.write_to(&mut self.entries);
        }
        batch.records.clear();
        Ok(())
    }
}

impl LimitRecord {
    /// Whether a key with this limit and `usage` could be evicted at `now`, if it is not paused.
    pub(super) fn has_expired(&mut self, usage: &mut AlgorithmState, now: Nanos) -> bool {
        self.source != LimitSource::Override && self.compute_expiration(usage, now) <= now
    }
}
