//! Locks the shards of a chain's links in one global order, so that chains cannot deadlock.

use permitbook_core::{PermitRequest, Reason, Refusal};
use smallvec::SmallVec;

use crate::handle::{Handle, Request};
use crate::shard::{Deferred, Shard, ShardGuard, State};

/// A list with an item for each link. For the usual few links it allocates nothing.
pub(super) type PerLink<T> = SmallVec<T, 4>;

/// One link, in lock order.
pub(super) struct Entry {
    pub(super) request: Request,
    /// The sum of all the links that have this target. It is `None` on all but the first of them.
    pub(super) sum: Option<PermitRequest>,
    /// The link's index in the order listed.
    pub(super) index: usize,
    /// The index of the shard's guard in the [`LockSet`].
    guard_index: u32,
    /// The sum does not fit in a `u64`, and so exceeds any limit.
    overflows: bool,
    /// Whether all the links that have this target may wait.
    pub(super) may_wait: bool,
}

impl Entry {
    #[inline]
    pub(super) fn new(request: Request, index: usize) -> Self {
        Self {
            request,
            sum: Some(request.to_permit_request()),
            index,
            guard_index: 0,
            overflows: false,
            may_wait: request.may_wait(),
        }
    }

    /// Returns why the request can be granted in no state, if that is so.
    #[inline(always)]
    pub(super) fn find_error(&self, state: &State<'_>) -> Option<Refusal> {
        if self.overflows && !state.is_closed() {
            return Some(Reason::TooLarge.into());
        }
        self.request.find_key_error(state)
    }
}

/// Returns the links in lock order, apart from the one at `skipped_index`, and merges those that
/// have the same target.
#[inline]
pub(super) fn sort_links(
    handles: &[Handle<'_>],
    skipped_index: Option<usize>,
    entries: &mut PerLink<Entry>,
) {
    for (index, handle) in handles.iter().enumerate() {
        if Some(index) != skipped_index {
            entries.push(Entry::new(handle.request, index));
        }
    }
    let rank = |entry: &Entry| handles[entry.index].shard.get().lock_rank();
    let target = |entry: &Entry| (rank(entry), entry.request.slot());
    if entries.is_sorted_by(|a, b| target(a) < target(b)) {
        return;
    }
    entries.sort_unstable_by_key(|entry| (target(entry), entry.index));
    let is_repeat = |a: &Entry, b: &Entry| handles[a.index].has_same_target(&handles[b.index]);
    for run in entries.chunk_by_mut(is_repeat) {
        let (first, repeats) = run.split_first_mut().expect("a chunk is not empty");
        for repeat in repeats {
            let sum = (first.sum.zip(repeat.sum.take())).and_then(|(a, b)| a.checked_add(b));
            first.may_wait &= repeat.may_wait;
            first.overflows |= sum.is_none();
            first.sum = sum.or(first.sum);
        }
    }
}

/// The locked shards of a chain. Dropping it unlocks all of them, and adds their work to `deferred`.
pub(super) struct LockSet<'h, 'd> {
    handles: &'h [Handle<'h>],
    guards: PerLink<ShardGuard<'h>>,
    deferred: &'d mut Deferred,
}

impl<'h, 'd> LockSet<'h, 'd> {
    #[inline]
    pub(super) fn new(handles: &'h [Handle<'h>], deferred: &'d mut Deferred) -> Self {
        Self {
            handles,
            guards: PerLink::new(),
            deferred,
        }
    }

    /// Locks the shard of `entry`, which must not come before any that is locked already.
    #[inline]
    pub(super) fn lock(&mut self, entry: &mut Entry) {
        let (shard, last) = (self.shard(entry), self.guards.last().map(ShardGuard::shard));
        debug_assert!(last.map(Shard::lock_rank) <= Some(shard.lock_rank()));
        if !last.is_some_and(|last| std::ptr::eq(last, shard)) {
            self.guards.push(shard.lock());
        }
        entry.guard_index = self.guards.len() as u32 - 1;
    }

    #[inline]
    pub(super) fn shard(&self, entry: &Entry) -> &'h Shard {
        self.handles[entry.index].shard.get()
    }

    #[inline]
    pub(super) fn guard(&mut self, entry: &Entry) -> &mut ShardGuard<'h> {
        &mut self.guards[entry.guard_index as usize]
    }

    #[inline]
    pub(super) fn update<R>(
        &mut self,
        entry: &Entry,
        operation: impl FnOnce(&mut State) -> R,
    ) -> R {
        self.guard(entry).update(entry.request.slot(), |state| {
            state.set_priority(entry.request.priority());
            operation(state)
        })
    }

    /// Records a link's final `request`, and unpins its slot unless that has a drop action.
    #[inline]
    pub(super) fn finish_link(&mut self, entry: &mut Entry, request: Request) {
        entry.request = request;
        if !request.has_drop_action() {
            self.guard(entry).unpin(request.slot());
        }
    }
}

impl Drop for LockSet<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        for guard in &mut self.guards {
            guard.unlock_into(self.deferred);
        }
    }
}
