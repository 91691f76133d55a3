//! The access to a table's entries that saving and restoring need.

use std::task::Waker;

use permitbook_core::time::Nanos;
use permitbook_core::{AlgorithmState, AnyAlgorithm, Extension, SharedState, StateView};

use super::Table;
use crate::keyed::key::Key;
use crate::shard::{KeyTable, LimitRecord, Limits, Slot};

impl<K: Key> Table<K> {
    /// Returns a number above every slot in use. Keys only ever move to lower slots.
    pub(in crate::keyed) fn slot_bound(&self) -> u32 {
        self.entries.capacity() as u32
    }

    /// Returns the key in `slot`, and the index of its limit.
    pub(in crate::keyed) fn get_key(&mut self, slot: Slot) -> Option<(&K, usize)> {
        let entry = self.entries.get(slot.0 as usize)?;
        Some((&entry.key, self.states.resolve(&entry.state).1))
    }

    /// Returns the usage in `slot` with its holds charged, and the end of its pause. It does not
    /// advance the key, which would postpone the eviction of one that has expired.
    pub(in crate::keyed) fn copy_state(
        &mut self,
        slot: Slot,
        shared: &mut SharedState<Waker>,
    ) -> (AlgorithmState, Nanos) {
        let (entry, states) = self.open(slot);
        let (limits, index, extension) = states.resolve(entry);
        let mut empty = Extension::default();
        let extension = extension.unwrap_or(&mut empty);
        let paused_until = extension.paused_until();
        let state = StateView::new(
            &limits[index].algorithm,
            &mut entry.usage,
            extension,
            shared,
        );
        (state.copy_usage(), paused_until)
    }

    /// Returns the usage in `slot` under its earlier limits, the oldest first.
    pub(in crate::keyed) fn get_earlier_usages(
        &self,
        slot: Slot,
    ) -> &[(AnyAlgorithm, AlgorithmState)] {
        self.earlier_usages.get_copies(slot.0 as usize)
    }

    /// Keeps the usage in `slot` as an earlier one, before it is replaced.
    pub(in crate::keyed) fn add_earlier_usage(&mut self, slot: Slot, now: Nanos) {
        let slot = slot.0 as usize;
        let entry = &self.entries[slot].state;
        let (limits, index, _) = self.states.resolve(entry);
        (self.earlier_usages).add_copy(slot, &limits[index].algorithm, &entry.usage, now);
    }

    pub(in crate::keyed) fn limits_mut(&mut self) -> &mut Limits {
        &mut self.states.limits
    }

    /// Replaces the limit and the usage of the pinned `slot`, which has no holds or waiters.
    pub(in crate::keyed) fn replace_state(
        &mut self,
        slot: Slot,
        record: LimitRecord,
        usage: AlgorithmState,
    ) {
        let (entry, states) = self.open(slot);
        entry.usage = usage;
        entry.invalidate_expiration();
        states.replace_limit(entry, record);
    }
}
