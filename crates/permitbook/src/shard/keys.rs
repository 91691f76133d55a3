//! The part of a shard's table that does not depend on the type of its keys.
//!
//! Each key has a [`KeyEntry`] of 32 bytes. A key that has holds, waiters or a pause also has an
//! extension, in [`KeyStates`].

use std::any::Any;
use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::task::Waker;

use permitbook_core::time::{NEVER, Nanos};
use permitbook_core::{AlgorithmState, Extension};
use slab::Slab;

use super::limits::{LimitRecord, Limits};

/// The address of a state within its shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(pub(crate) u32);

impl Slot {
    /// The shard's own state, which is not in its table of keys.
    pub(crate) const OWN: Self = Self(u32::MAX);

    /// Tells the compiler which kind of slot this is. A function that is generic over `IS_KEY` then
    /// has no code for the other kind, and keeps more in registers.
    #[inline]
    pub(crate) fn narrow<const IS_KEY: bool>(self) -> Self {
        debug_assert_eq!(self != Self::OWN, IS_KEY);
        assert!(!IS_KEY || self != Self::OWN);
        if IS_KEY { self } else { Self::OWN }
    }
}

/// A shard's table of keys, with the type of the keys erased.
pub(crate) trait KeyTable: Any + Send {
    /// Borrows the entry in `slot`, and what it refers to.
    fn open(&mut self, slot: Slot) -> (&mut KeyEntry, &mut KeyStates);

    fn states(&self) -> &KeyStates;

    fn contains(&self, slot: Slot) -> bool;

    /// Schedules the eviction of a key for which [`KeyEntry::unpin`] returned true. Returns whether
    /// this may have left [garbage](Self::take_garbage).
    fn track_expiration(&mut self, slot: Slot, now: Nanos) -> bool;

    /// Returns the evicted keys and replaced limits, whose drop runs the user's code.
    fn take_garbage(&mut self) -> Option<Box<dyn Send>>;
}

/// A key's state. It is *pinned* once for each handle that refers to it, and is then neither
/// evicted nor moved.
pub(crate) struct KeyEntry {
    pub(crate) usage: AlgorithmState,
    /// The number of pins times [`PIN`], plus [`UNTRACKED`].
    pins: u32,
    reference: Reference,
}

/// The key's expiration is computed when its last pin goes.
const UNTRACKED: u32 = 1;
const PIN: u32 = 2;

impl KeyEntry {
    /// Creates an entry that is pinned once.
    #[inline]
    pub(crate) fn new(usage: AlgorithmState, limit_index: usize) -> Self {
        Self {
            usage,
            pins: PIN | UNTRACKED,
            reference: Reference::new(limit_index, false),
        }
    }

    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        self.pins >= PIN
    }

    /// Only leaked handles can saturate the count, and their key then stays pinned.
    #[inline]
    pub(crate) fn pin(&mut self) {
        self.pins = self.pins.saturating_add(PIN);
    }

    /// Returns whether the caller must call [`KeyTable::track_expiration`].
    #[inline]
    pub(super) fn unpin(&mut self) -> bool {
        debug_assert!(self.is_pinned());
        if self.pins == PIN | UNTRACKED {
            self.pins = 0;
            return true;
        }
        if self.pins != u32::MAX {
            self.pins -= PIN;
        }
        false
    }

    /// Makes the last unpin of this pinned entry compute its expiration again.
    #[inline]
    pub(crate) fn invalidate_expiration(&mut self) {
        self.pins |= UNTRACKED;
    }

    #[inline]
    pub(super) fn extension_index(&self) -> Option<usize> {
        (self.reference.is_extension()).then(|| self.reference.index())
    }
}

/// The index of a key's limit or, if it has an extension, of that. The lowest bit is always set,
/// which gives the table's slab a niche for its vacant entries.
#[derive(Clone, Copy)]
struct Reference(NonZeroU32);

impl Reference {
    #[inline]
    fn new(index: usize, is_extension: bool) -> Self {
        Self(NonZeroU32::MIN | (index as u32) << 2 | u32::from(is_extension) << 1)
    }

    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize >> 2
    }

    #[inline]
    fn is_extension(self) -> bool {
        self.0.get() & 2 != 0
    }
}

struct KeyExtension {
    state: Extension<Waker>,
    /// Its entry in `KeyStates::deadlines`, or `NEVER`.
    deadline: Nanos,
    slot: Slot,
    limit: Reference,
}

/// The limits and extensions that the entries of one table refer to.
pub(crate) struct KeyStates {
    pub(crate) limits: Limits,
    extensions: Slab<KeyExtension>,
    deadlines: BTreeSet<(Nanos, Slot)>,
}

impl KeyStates {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            extensions: Slab::with_capacity(1),
            deadlines: BTreeSet::new(),
        }
    }

    /// Returns the index of an entry's limit, and its extension if it has one.
    #[inline]
    pub(crate) fn resolve(
        &mut self,
        entry: &KeyEntry,
    ) -> (&mut Limits, usize, Option<&mut Extension<Waker>>) {
        let Some(index) = entry.extension_index() else {
            let mut index = Limits::DEFAULT;
            // A predicted branch lets the limit be loaded before the entry has been. Testing the
            // entry instead would be mispredicted where keys have different tiers.
            if self.limits.has_several() {
                std::hint::cold_path();
                index = entry.reference.index();
            }
            return (&mut self.limits, index, None);
        };
        let KeyExtension { state, limit, .. } = &mut self.extensions[index];
        (&mut self.limits, limit.index(), Some(state))
    }

    /// Puts `entry` under `record`, without converting its usage.
    pub(crate) fn replace_limit(&mut self, entry: &mut KeyEntry, record: LimitRecord) {
        let (limits, old_index, _) = self.resolve(entry);
        let limit = Reference::new(limits.add_key_with_record(record), false);
        limits.remove_key(old_index);
        match entry.extension_index() {
            Some(index) => self.extensions[index].limit = limit,
            None => entry.reference = limit,
        }
    }

    /// Gives an entry that has no extension the `state` that an operation left, with its next
    /// `deadline`. Returns whether the table's deadlines changed.
    #[inline]
    pub(super) fn add_extension(
        &mut self,
        (entry, slot): (&mut KeyEntry, Slot),
        state: Extension<Waker>,
        deadline: Nanos,
    ) -> bool {
        let extension = KeyExtension {
            state,
            deadline,
            slot,
            limit: entry.reference,
        };
        entry.reference = Reference::new(self.extensions.insert(extension), true);
        self.move_deadline(slot, NEVER, deadline)
    }

    /// Records the next `deadline` of an entry that has an extension, and removes the extension if
    /// it is idle at `now`. Returns whether the table's deadlines changed.
    #[inline]
    pub(super) fn update_extension(
        &mut self,
        entry: &mut KeyEntry,
        now: Nanos,
        deadline: Nanos,
    ) -> bool {
        let index = entry.reference.index();
        let extension = &mut self.extensions[index];
        let (slot, old_deadline) = (extension.slot, extension.deadline);
        extension.deadline = deadline;
        if extension.state.is_idle(now) {
            debug_assert_eq!(deadline, NEVER, "only a waiter has a deadline");
            entry.reference = self.extensions.remove(index).limit;
        }
        self.move_deadline(slot, old_deadline, deadline)
    }

    #[inline]
    fn move_deadline(&mut self, slot: Slot, old: Nanos, new: Nanos) -> bool {
        if old != new {
            std::hint::cold_path();
            self.deadlines.remove(&(old, slot));
            (self.deadlines).extend((new != NEVER).then_some((new, slot)));
        }
        old != new
    }

    /// Records that an unpinned entry is now in `slot`.
    pub(crate) fn move_entry(&mut self, entry: &KeyEntry, slot: Slot) {
        if let Some(index) = entry.extension_index() {
            self.extensions[index].slot = slot;
        }
    }

    /// Frees what an evicted entry referred to.
    #[inline]
    pub(crate) fn remove_entry(&mut self, entry: &KeyEntry) {
        let (limits, limit_index, _) = self.resolve(entry);
        limits.remove_key(limit_index);
        if let Some(index) = entry.extension_index() {
            let is_idle = self.extensions.remove(index).state.is_idle(NEVER);
            debug_assert!(is_idle, "holds and waiters pin their key");
        }
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.extensions.shrink_to_fit();
        self.limits.shrink_to_fit();
    }

    /// Returns the earliest deadline of any key, and that key's slot.
    pub(super) fn first_deadline(&self) -> Option<(Nanos, Slot)> {
        self.deadlines.first().copied()
    }

    /// Returns the slots that have waiters or holds.
    pub(super) fn list_active_slots(&self) -> Vec<Slot> {
        let extensions = self.extensions.iter().map(|(_, extension)| extension);
        let active = extensions.filter(|extension| !extension.state.is_idle(NEVER));
        active.map(|extension| extension.slot).collect()
    }
}
