//! The all-or-nothing protocol: check every link under its lock, and then commit every link.
//!
//! Keys come first in lock order. While their shards are locked, the plain limiters can be decided
//! by their fast paths instead, because every cached grant but the last can be rolled back. A sole
//! key is checked and committed in one visit, with the other links decided in between.

use permitbook_core::{PermitRequest, Quota, Refusal};

use super::layout::{Layout, LinkSet};
use super::lock_set::{Entry, LockSet, PerLink, sort_links};
use crate::handle::{DropAction, Handle, Request};
use crate::shard::{Deferred, Shard, Slot, State};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnRefusal {
    /// Counts and reports the refusal, and unpins the keys.
    Finish,
    /// Changes nothing, because the caller is about to wait.
    Ignore,
}

/// Grants every link or none, without waiting. After a grant, each handle has its drop action.
#[inline(never)]
pub(super) fn try_acquire(
    handles: &mut [Handle<'_>],
    layout: Layout,
    quotas: &mut [Quota],
    on_refusal: OnRefusal,
) -> Result<(), Refusal> {
    let mut attempt = Attempt::new(layout, quotas, on_refusal);
    match layout.sole_key() {
        Some(index) => handles[index].request = attempt.decide_with_pinned_key(handles, index),
        None => attempt.decide_others(handles),
    }
    attempt.finish(handles)
}

/// One decision of a chain that does not wait.
pub(super) struct Attempt<'q> {
    layout: Layout,
    quotas: &'q mut [Quota],
    on_refusal: OnRefusal,
    /// The refusal to report, of those that the links have given so far.
    refusal: Option<Refusal>,
    /// The links that were decided under their locks, with their final requests.
    locked_links: PerLink<Entry>,
    deferred: Deferred,
}

impl<'q> Attempt<'q> {
    #[inline]
    pub(super) fn new(layout: Layout, quotas: &'q mut [Quota], on_refusal: OnRefusal) -> Self {
        Self {
            layout,
            quotas,
            on_refusal,
            refusal: None,
            locked_links: PerLink::new(),
            deferred: Deferred::default(),
        }
    }

    /// Decides a chain whose sole key is the link at `index`. Returns the key's final request.
    #[inline(never)]
    fn decide_with_pinned_key(&mut self, handles: &[Handle<'_>], index: usize) -> Request {
        let request = handles[index].request;
        let mut guard = handles[index].shard.get().lock_keys();
        let request = Request::update(
            &mut guard,
            request.slot(),
            #[inline(always)]
            |state| self.decide_with_sole_key(handles, Entry::new(request, index), state),
        );
        guard.release();
        request
    }

    /// Decides the chain, given the locked `state` of its sole key. Returns the key's final request.
    #[inline(always)]
    pub(super) fn decide_with_sole_key(
        &mut self,
        handles: &[Handle<'_>],
        key: Entry,
        state: &mut State<'_>,
    ) -> Request {
        self.check_link(&key, state);
        self.decide_others(handles);
        self.commit_link(&key, state)
    }

    /// Reports the result, once no lock is held, and gives each handle its drop action.
    #[inline]
    pub(super) fn finish(&self, handles: &mut [Handle<'_>]) -> Result<(), Refusal> {
        for entry in &self.locked_links {
            handles[entry.index].request = entry.request;
        }
        match self.refusal {
            Some(refusal) if self.on_refusal == OnRefusal::Ignore => Err(refusal),
            Some(refusal) => Err(report_refusal(handles, refusal)),
            None => {
                for index in self.layout.limiters.difference(self.layout.charges) {
                    let Handle { shard, request } = &mut handles[index];
                    *request = request.into_granted(shard.get().fast_path.accounting());
                }
                report_grant(handles, self.layout);
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn check_link(&mut self, entry: &Entry, state: &State<'_>) {
        if let Some(refusal) = entry.find_error(state) {
            merge_refusal(&mut self.refusal, entry.index, refusal);
        } else if let Some(sum) = entry.sum
            && let Err(refusal) = state.check(sum.total())
        {
            merge_refusal(&mut self.refusal, entry.index, refusal);
        }
    }

    /// Applies the chain's result to one link, and returns the link's final request.
    #[inline(always)]
    fn commit_link(&mut self, entry: &Entry, state: &mut State<'_>) -> Request {
        let request = match &self.refusal {
            None => {
                state.grant(entry.sum.unwrap_or_default());
                entry.request.into_granted(state.algorithm().accounting())
            }
            Some(_) if self.on_refusal == OnRefusal::Ignore => entry.request,
            Some(refusal) => {
                if refusal.link() == Some(entry.index) {
                    state.count_refusal();
                }
                entry.request.with_drop_action(DropAction::Nothing)
            }
        };
        if let Some(quota) = self.quotas.get_mut(entry.index)
            && !request.has_key_error()
        {
            *quota = state.quota();
        }
        request
    }

    /// Decides every link but the sole key.
    #[inline(never)]
    fn decide_others(&mut self, handles: &[Handle<'_>]) {
        if self.layout.has_several_keys() || !self.decide_cached(handles) {
            self.decide_locked(handles);
        }
    }

    #[inline(never)]
    fn decide_locked(&mut self, handles: &[Handle<'_>]) {
        let mut entries = PerLink::new();
        sort_links(handles, self.layout.sole_key(), &mut entries);
        let is_key = |entry: &&Entry| handles[entry.index].shard.get().has_keys();
        let key_count = entries.iter().take_while(is_key).count();
        let mut deferred = std::mem::take(&mut self.deferred);
        let mut locks = LockSet::new(handles, &mut deferred);
        for locked_count in 0..entries.len() {
            if locked_count == key_count && key_count > 0 && self.decide_cached(handles) {
                entries.truncate(key_count);
                break;
            }
            let entry = &mut entries[locked_count];
            locks.lock(entry);
            let slot = entry.request.slot();
            (locks.guard(entry).states()).update(
                slot,
                false,
                #[inline(always)]
                |state| (false, self.check_link(entry, state)),
            );
        }
        for entry in &mut entries {
            entry.request = Request::update(
                locks.guard(entry),
                entry.request.slot(),
                #[inline(always)]
                |state| self.commit_link(entry, state),
            );
        }
        if self.quotas.is_empty() {
            refill_caches(&entries[key_count..], &mut locks, self.refusal.is_none());
        }
        drop(locks);
        self.deferred.append(deferred);
        self.locked_links = entries;
    }

    /// Decides the plain limiters without their locks, and grants them if no link has refused.
    /// Returns false, having changed nothing, if their caches cannot tell.
    #[inline(always)]
    fn decide_cached(&mut self, handles: &[Handle<'_>]) -> bool {
        if self.layout.needs_locks || !self.quotas.is_empty() {
            return !self.layout.needs_locks && self.layout.limiters.is_empty();
        }
        (self.refusal.is_none() && self.grant_cached(handles)) || self.refuse_cached(handles)
    }

    /// Takes from every cache or from none. A charge cannot be undone, so only one is made at once,
    /// at the end. The other links are reserved first, which for leases is the same as taking them.
    #[inline(always)]
    fn grant_cached(&mut self, handles: &[Handle<'_>]) -> bool {
        let Layout {
            limiters, charges, ..
        } = self.layout;
        let reserved = limiters.difference(charges.first());
        // Other requests can see a reservation that is then rolled back. After this check, that
        // happens only if the chain loses a race for the last permits of another link.
        for index in limiters.difference(reserved.first()) {
            let Handle { shard, request } = &handles[index];
            if !shard.get().fast_path.contains(request.permits) {
                return false;
            }
        }
        let mut remaining = reserved;
        for index in reserved {
            if !grant_from_cache::<true>(&handles[index]) {
                self.roll_back(handles, reserved.difference(remaining));
                return false;
            }
            remaining.next();
        }
        if let Some(index) = charges.first().next()
            && !grant_from_cache::<false>(&handles[index])
        {
            self.roll_back(handles, reserved);
            return false;
        }
        for index in charges.difference(charges.first()) {
            let (shard, permits) = (handles[index].shard.get(), handles[index].request.permits);
            if !shard.fast_path.try_settle(permits, permits, &shard.time) {
                self.update_limiter(shard, |state| state.settle(permits, permits));
            }
        }
        true
    }

    #[cold]
    fn roll_back(&mut self, handles: &[Handle<'_>], reserved: LinkSet) {
        for index in reserved {
            let (shard, permits) = (handles[index].shard.get(), handles[index].request.permits);
            if !shard.fast_path.try_rollback(permits) {
                let request = PermitRequest::reserve(permits);
                self.update_limiter(shard, |state| state.rollback_grant(request));
            }
        }
    }

    /// Locks one limiter while the shards of the chain's keys are locked.
    #[cold]
    fn update_limiter(&mut self, shard: &Shard, operation: impl FnOnce(&mut State)) {
        let mut guard = shard.lock();
        guard.update(Slot::OWN, operation);
        guard.unlock_into(&mut self.deferred);
    }

    /// Refuses the chain, if some link does and every limiter has its result cached.
    #[inline(never)]
    fn refuse_cached(&mut self, handles: &[Handle<'_>]) -> bool {
        let mut limiter_refusal = None;
        for index in self.layout.limiters {
            let (shard, permits) = (handles[index].shard.get(), handles[index].request.permits);
            if !shard.fast_path.covers(permits, &shard.time) {
                let Some(refusal) = shard.fast_path.peek_refusal(permits, None, &shard.time) else {
                    return false;
                };
                merge_refusal(&mut limiter_refusal, index, refusal);
            }
        }
        if let Some(refusal) = limiter_refusal
            && let Some(index) = refusal.link()
            && merge_refusal(&mut self.refusal, index, refusal)
            && self.on_refusal == OnRefusal::Finish
        {
            handles[index].shard.get().fast_path.count_refusal();
        }
        self.refusal.is_some()
    }
}

#[inline(never)]
fn grant_from_cache<const RESERVES: bool>(handle: &Handle<'_>) -> bool {
    let (shard, permits) = (handle.shard.get(), handle.request.permits);
    let request = if RESERVES {
        PermitRequest::reserve(permits)
    } else {
        PermitRequest::take(permits)
    };
    let (fast_path, time) = (&shard.fast_path, &shard.time);
    fast_path.try_grant(request, time)
        || (fast_path.has_permit_cache() && fast_path.retry_grant(request, time))
}

/// Lets the fast paths of the locked `limiters` decide the next chain.
fn refill_caches(limiters: &[Entry], locks: &mut LockSet<'_, '_>, is_granted: bool) {
    for entry in limiters {
        if let Some(permits) = entry.sum.map(PermitRequest::total) {
            let result = if is_granted {
                Ok(())
            } else {
                locks.update(entry, |state| state.check(permits))
            };
            locks.guard(entry).cache_result(permits, &result);
        }
    }
}

/// Keeps the refusal of the link at `index` if it is the one to report so far. Returns whether it is.
#[inline]
pub(super) fn merge_refusal(worst: &mut Option<Refusal>, index: usize, refusal: Refusal) -> bool {
    let refusal = refusal.at_link(index);
    let is_worst = (worst.as_ref()).is_none_or(|worst| refusal.has_priority_over(worst));
    if is_worst {
        *worst = Some(refusal);
    }
    is_worst
}

/// Reports one grant on each limiter and key, for the sum of its links. No lock may be held.
#[inline]
pub(super) fn report_grant(handles: &[Handle<'_>], layout: Layout) {
    if layout.has_telemetry {
        let mut entries = PerLink::new();
        sort_links(handles, None, &mut entries);
        for entry in &entries {
            let telemetry = &handles[entry.index].shard.get().telemetry;
            telemetry.record_grant(entry.sum.unwrap_or_default().total());
        }
    }
}

/// Reports a refusal on the link that it names. No lock may be held.
#[inline]
pub(super) fn report_refusal(handles: &[Handle<'_>], refusal: Refusal) -> Refusal {
    match refusal.link() {
        Some(index) => handles[index].shard.get().report_refusal(refusal),
        None => refusal,
    }
}
