//! The usage of keys under the limits that they had before.
//!
//! A change to another period or kind carries over only an amount, which then expires by the new
//! limit. Without these copies, a key could clear a daily count by spending a second under `10/s`.

use std::collections::BTreeMap;
use std::task::Waker;

use permitbook_core::time::Nanos;
use permitbook_core::{AlgorithmState, AnyAlgorithm, Extension, SharedState, StateView};

use super::migrate_entry;
use crate::shard::{KeyEntry, LimitRecord, LimitSource};

const MAX_COPIES_PER_KEY: usize = 4;

type EarlierUsage = (AnyAlgorithm, AlgorithmState);

/// By slot, and for each the oldest first. A key is not evicted until its copies have expired.
#[derive(Default)]
pub(super) struct EarlierUsages(BTreeMap<usize, Vec<EarlierUsage>>);

impl EarlierUsages {
    /// Converts a key's state from `old` to `new`, and restores what it had used under `new`. An
    /// override is neither copied nor restored to.
    pub(super) fn migrate_entry(
        &mut self,
        slot: usize,
        (entry, mut extension): (&mut KeyEntry, Option<&mut Extension<Waker>>),
        (old, new): (&LimitRecord, &LimitRecord),
        shared: &mut SharedState<Waker>,
    ) {
        let mut copies = Vec::new();
        if new.source != LimitSource::Override
            && let Some(stored) = self.0.get_mut(&slot)
        {
            stored.retain(|copy @ (earlier, _)| {
                let is_restored = earlier.has_same_count(&new.algorithm);
                if is_restored {
                    copies.push(copy.clone());
                }
                // A smaller window takes only part of the usage.
                !is_restored || earlier.is_larger_window_than(&new.algorithm)
            });
        }
        if old.source != LimitSource::Override && !old.algorithm.has_same_count(&new.algorithm) {
            self.add_copy(slot, &old.algorithm, &entry.usage, shared.now());
        }
        migrate_entry((entry, extension.as_deref_mut()), old, new, shared);
        let mut empty = Extension::default();
        let extension = extension.unwrap_or(&mut empty);
        let mut state = StateView::new(&new.algorithm, &mut entry.usage, extension, shared);
        for (algorithm, usage) in copies {
            state.restore_usage(&algorithm, usage);
        }
    }

    /// Keeps a copy of `usage` under `old`, unless it has expired.
    pub(super) fn add_copy(
        &mut self,
        slot: usize,
        old: &AnyAlgorithm,
        usage: &AlgorithmState,
        now: Nanos,
    ) {
        if let Some(usage) = old.copy_state_for_rollback(usage, now) {
            let copies = self.0.entry(slot).or_default();
            copies.retain_mut(|(algorithm, usage)| algorithm.compute_expiration(usage, now) > now);
            if copies.len() == MAX_COPIES_PER_KEY {
                copies.remove(0);
            }
            copies.reserve_exact(1);
            copies.push((old.clone(), usage));
        }
    }

    pub(super) fn get_copies(&self, slot: usize) -> &[EarlierUsage] {
        self.0.get(&slot).map_or(&[], Vec::as_slice)
    }

    /// Returns when the last copy in `slot` expires, or 0 if there is none.
    #[inline]
    pub(super) fn compute_expiration(&mut self, slot: usize, now: Nanos) -> Nanos {
        self.0.get_mut(&slot).map_or(0, |copies| {
            let copies = copies.iter_mut();
            copies.fold(0, |latest, (algorithm, usage)| {
                algorithm.compute_expiration(usage, now).max(latest)
            })
        })
    }

    #[inline]
    pub(super) fn remove_key(&mut self, slot: usize) {
        self.0.remove(&slot);
    }

    pub(super) fn move_key(&mut self, old_slot: usize, new_slot: usize) {
        if let Some(copies) = self.0.remove(&old_slot) {
            self.0.insert(new_slot, copies);
        }
    }
}
