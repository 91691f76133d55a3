//! Enforces `max_keys` across the shards, exactly.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use permitbook_core::time::{NEVER, Nanos};

use crate::sync::{AtomicU64, AtomicUsize, CachePadded};

pub(super) struct KeyCapacity {
    max_keys: usize,
    key_count: CachePadded<AtomicUsize>,
    /// For each shard, a time before which none of its keys expires. Written under its lock.
    next_expirations: Box<[AtomicU64]>,
}

impl KeyCapacity {
    pub(super) fn new(max_keys: usize, shard_count: usize) -> Self {
        Self {
            max_keys,
            key_count: CachePadded::default(),
            next_expirations: (0..shard_count).map(|_| AtomicU64::new(NEVER)).collect(),
        }
    }

    pub(super) fn key_count(&self) -> usize {
        self.key_count.0.load(SeqCst)
    }

    pub(super) fn is_full(&self) -> bool {
        self.key_count() >= self.max_keys
    }

    /// Counts one more key, unless the table is full.
    #[inline]
    pub(super) fn try_add_key(&self) -> bool {
        let increment = |count| (count < self.max_keys).then_some(count + 1);
        (self.key_count.0.try_update(SeqCst, SeqCst, increment)).is_ok()
    }

    /// Call this before [`publish_next_expiration`](Self::publish_next_expiration). Otherwise
    /// another thread could skip the shard, still see a full table, and return `TooManyKeys`.
    pub(super) fn remove_keys(&self, count: usize) {
        self.key_count.0.fetch_sub(count, SeqCst);
    }

    #[inline]
    pub(super) fn publish_next_expiration(&self, shard_index: usize, time: Nanos) {
        // The shard's lock orders this load after the last store.
        if self.next_expirations[shard_index].load(Relaxed) != time {
            self.next_expirations[shard_index].store(time, SeqCst);
        }
    }

    /// Returns the first of `count` shards from `start`, wrapping around, that may have a key that
    /// expired by `time`.
    pub(super) fn find_expired_shard(
        &self,
        start: usize,
        count: usize,
        time: Nanos,
    ) -> Option<usize> {
        let mask = self.next_expirations.len() - 1;
        let mut indices = (0..count).map(|offset| start.wrapping_add(offset) & mask);
        indices.find(|&index| self.next_expirations[index].load(SeqCst) <= time)
    }
}
