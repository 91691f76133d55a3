//! Access to a locked shard's states, and the work that is deferred until it is unlocked.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::Waker;

use permitbook_core::time::{NEVER, Nanos};
use permitbook_core::{Extension, LimiterState, Refusal, SharedState, StateView};
use smallvec::SmallVec;

use super::Shard;
use super::keys::{KeyTable, Slot};
use super::timer::TimerState;
use crate::clock::TimeSource;
use crate::fast_path::CacheRecord;
use crate::sync::{MutexGuard, catch_panic};

pub(crate) type State<'a> = StateView<'a, Waker>;

/// The state comes first, so that the fields that every decision writes are next to the mutex.
#[repr(C)]
pub(super) struct Locked {
    pub(super) state: LimiterState<Waker>,
    pub(super) keys: Option<Box<dyn KeyTable>>,
    pub(super) flush: FlushState,
    pub(super) cache: CacheRecord,
    /// Allocated when a waiter first has a deadline.
    pub(super) timer: Option<Box<TimerState>>,
}

pub(super) struct FlushState {
    /// A deadline has changed, or the table may have garbage.
    pub(super) is_needed: bool,
    /// The next deadline of the shard's own state.
    pub(super) own_deadline: Nanos,
}

impl Locked {
    pub(super) fn next_deadline(&self) -> Nanos {
        let key_deadline = self.first_key_deadline();
        (self.flush.own_deadline).min(key_deadline.map_or(NEVER, |(deadline, _)| deadline))
    }

    pub(super) fn first_key_deadline(&self) -> Option<(Nanos, Slot)> {
        self.keys.as_ref()?.states().first_deadline()
    }

    #[inline]
    fn has_deferred_work(&self) -> bool {
        self.flush.is_needed || self.state.shared.has_woken()
    }
}

/// The states of a locked shard. `T` is the table's concrete type where the caller knows it, so
/// that the table's methods are inlined.
pub(crate) struct States<'g, T: ?Sized> {
    pub(crate) own: &'g mut LimiterState<Waker>,
    keys: Option<&'g mut T>,
    flush: &'g mut FlushState,
    clock: LazyClock<'g>,
}

const NO_TABLE: &str = "only a shard with a table has key slots";

impl<'g, T: KeyTable + ?Sized> States<'g, T> {
    /// Advances the state in `slot` to the current time, and runs `operation` on it.
    ///
    /// A key has one pin for each handle that has a drop action. `was_pinned` is whether the
    /// caller's handle had one, and `operation` returns whether it now has.
    #[inline(always)]
    pub(crate) fn update<R>(
        &mut self,
        slot: Slot,
        was_pinned: bool,
        operation: impl FnOnce(&mut State) -> (bool, R),
    ) -> R {
        if slot == Slot::OWN {
            self.update_own(operation).1
        } else {
            self.update_key(slot, was_pinned, operation)
        }
    }

    /// Like [`update`](Self::update), for the shard's own slot.
    #[inline(always)]
    pub(crate) fn update_own<R>(&mut self, operation: impl FnOnce(&mut State) -> R) -> R {
        let (result, deadline) = self.clock.run(self.own.view(), operation);
        if self.flush.own_deadline != deadline {
            self.flush.own_deadline = deadline;
            self.flush.is_needed = true;
        }
        result
    }

    /// Like [`update`](Self::update), for the slot of a key.
    #[inline(always)]
    pub(crate) fn update_key<R>(
        &mut self,
        slot: Slot,
        was_pinned: bool,
        operation: impl FnOnce(&mut State) -> (bool, R),
    ) -> R {
        let (entry, keys) = self.keys.as_mut().expect(NO_TABLE).open(slot);
        let (limits, limit_index, extension) = keys.resolve(entry);
        let (algorithm, shared) = (&limits[limit_index].algorithm, &mut self.own.shared);
        let ((is_pinned, result), has_new_deadline) = if let Some(extension) = extension {
            std::hint::cold_path();
            let state = StateView::new(algorithm, &mut entry.usage, extension, shared);
            let (output, deadline) = self.clock.run(state, operation);
            (output, keys.update_extension(entry, shared.now(), deadline))
        } else {
            // In this copy of `operation`, the compiler removes the checks of an empty extension.
            let mut extension = Extension::default();
            let (output, deadline) = algorithm.specialize(
                #[inline(always)]
                |algorithm| {
                    let state = StateView::with_new_extension(
                        algorithm,
                        &mut entry.usage,
                        &mut extension,
                        shared,
                    );
                    self.clock.run(state, operation)
                },
            );
            let is_used = !extension.is_default();
            (
                output,
                is_used && keys.add_extension((entry, slot), extension, deadline),
            )
        };
        if has_new_deadline {
            self.flush.is_needed = true;
        }
        if is_pinned && !was_pinned {
            entry.pin();
        } else if was_pinned && !is_pinned && entry.unpin() {
            self.track_expiration(slot);
        }
        result
    }

    /// Reads the clock, even if no state needs it, and returns the time.
    #[inline]
    pub(crate) fn read_clock(&mut self) -> Nanos {
        let now = self.clock.read();
        self.own.shared.advance(now)
    }

    #[inline]
    pub(crate) fn unpin(&mut self, slot: Slot) {
        if slot != Slot::OWN && self.table().open(slot).0.unpin() {
            self.track_expiration(slot);
        }
    }

    #[inline]
    fn track_expiration(&mut self, slot: Slot) {
        let now = self.own.shared.now();
        self.flush.is_needed |= self.table().track_expiration(slot, now);
    }

    #[inline]
    pub(crate) fn table(&mut self) -> &mut T {
        self.keys.as_mut().expect(NO_TABLE)
    }

    #[inline]
    pub(crate) fn into_table(self) -> &'g mut T {
        self.keys.expect(NO_TABLE)
    }

    /// Has the table's garbage dropped when the shard is unlocked.
    #[inline]
    pub(crate) fn request_flush(&mut self) {
        self.flush.is_needed = true;
    }

    /// Returns the table for a change that may leave garbage, with the state that its keys share.
    pub(crate) fn table_and_shared(&mut self) -> (&mut T, &mut SharedState<Waker>) {
        self.request_flush();
        (self.keys.as_mut().expect(NO_TABLE), &mut self.own.shared)
    }
}

/// The clock is read at most once under a lock, so that a check and its commit agree.
struct LazyClock<'g> {
    time: &'g TimeSource,
    reading: &'g mut Option<Nanos>,
    /// Whether to advance the states, which calls their algorithms.
    advances: bool,
}

impl LazyClock<'_> {
    #[inline]
    fn read(&mut self) -> Nanos {
        let now = match *self.reading {
            Some(now) => now,
            None => self.time.now(),
        };
        *self.reading.insert(now)
    }

    /// Advances `state`, and runs `operation`. Also returns the state's next deadline.
    #[inline(always)]
    fn run<R>(
        &mut self,
        mut state: State<'_>,
        operation: impl FnOnce(&mut State) -> R,
    ) -> (R, Nanos) {
        if self.advances && state.needs_advance() {
            let now = if state.needs_time() { self.read() } else { 0 };
            state.advance(now);
        }
        (operation(&mut state), state.next_deadline())
    }
}

/// A locked shard. Dropping it unlocks the shard and then runs the deferred work, so a caller that
/// holds another lock must call [`unlock`](Self::unlock) instead.
pub(crate) struct ShardGuard<'a> {
    shard: &'a Shard,
    /// `None` once it is unlocked. `drop` moves it out, which keeps the drop glue small enough to
    /// be inlined, and so the guard in registers.
    locked: ManuallyDrop<Option<MutexGuard<'a, Locked>>>,
    /// The time, once the clock has been read for this lock.
    pub(crate) clock_reading: Option<Nanos>,
    /// Whether the fast path had a refusal cached when the shard was locked.
    had_cached_rejection: bool,
}

impl<'a> ShardGuard<'a> {
    #[inline]
    pub(super) fn new(shard: &'a Shard, locked: MutexGuard<'a, Locked>) -> Self {
        Self {
            shard,
            locked: ManuallyDrop::new(Some(locked)),
            clock_reading: None,
            had_cached_rejection: false,
        }
    }

    /// Moves the contents of the fast path's caches into the state.
    #[inline]
    pub(super) fn drain_caches(mut self) -> Self {
        let shard = self.shard;
        let Locked { cache, state, .. } = self.locked();
        self.had_cached_rejection =
            cache.is_active() && shard.fast_path.drain(cache, state, &shard.time);
        self
    }

    #[inline]
    pub(crate) fn shard(&self) -> &'a Shard {
        self.shard
    }

    #[inline]
    pub(super) fn locked(&mut self) -> &mut Locked {
        self.locked.as_mut().expect("the shard is locked")
    }

    #[inline]
    pub(crate) fn shared(&mut self) -> &mut SharedState<Waker> {
        &mut self.locked().state.shared
    }

    #[inline]
    pub(crate) fn states(&mut self) -> States<'_, dyn KeyTable> {
        self.map_states(|keys| keys)
    }

    /// Like [`states`](Self::states), for a caller that knows the table's type.
    #[inline]
    pub(crate) fn states_as<T: KeyTable>(&mut self) -> States<'_, T> {
        self.map_states(|keys| {
            let keys: &mut dyn Any = keys;
            keys.downcast_mut()
                .expect("the table has the caller's type")
        })
    }

    #[inline]
    fn map_states<T: ?Sized>(
        &mut self,
        cast: impl for<'t> FnOnce(&'t mut (dyn KeyTable + 'static)) -> &'t mut T,
    ) -> States<'_, T> {
        let locked = &mut **self.locked.as_mut().expect("the shard is locked");
        States {
            own: &mut locked.state,
            keys: locked.keys.as_deref_mut().map(cast),
            flush: &mut locked.flush,
            clock: LazyClock {
                time: &self.shard.time,
                reading: &mut self.clock_reading,
                advances: true,
            },
        }
    }

    /// Like [`States::update`], for an `operation` that changes no pin and is not worth inlining.
    #[inline]
    pub(crate) fn update<R>(&mut self, slot: Slot, operation: impl FnOnce(&mut State) -> R) -> R {
        let (mut operation, mut result) = (Some(operation), None);
        self.access(slot, true, &mut |state| {
            result = operation.take().map(|operation| operation(state));
        });
        result.expect("`access` runs the operation once")
    }

    #[inline(never)]
    fn access(&mut self, slot: Slot, advances: bool, operation: &mut dyn FnMut(&mut State)) {
        let mut states = self.states();
        states.clock.advances = advances;
        states.update(slot, false, |state| (false, operation(state)));
    }

    /// Like [`update`](Self::update), for a slot that is not pinned and may have been evicted.
    pub(crate) fn update_if_present(&mut self, slot: Slot, operation: impl FnOnce(&mut State)) {
        if slot == Slot::OWN || self.states().table().contains(slot) {
            self.update(slot, operation);
        }
    }

    /// Runs `operation` at the current time on the shard's own state, and on each key that has
    /// waiters or holds.
    pub(crate) fn update_waiting(&mut self, mut operation: impl FnMut(&mut State)) {
        self.read_clock();
        for slot in self.list_active_slots() {
            self.access(slot, true, &mut |state| {
                // The caller may have changed the shared state, which `needs_advance` ignores.
                state.advance(0);
                operation(state);
            });
        }
    }

    /// Like [`update_waiting`](Self::update_waiting), without calling the algorithm or the clock.
    pub(super) fn access_waiting(&mut self, mut operation: impl FnMut(&mut State)) {
        for slot in self.list_active_slots() {
            self.access(slot, false, &mut operation);
        }
    }

    fn list_active_slots(&mut self) -> impl Iterator<Item = Slot> + use<> {
        let key_slots = self
            .locked()
            .keys
            .as_ref()
            .map(|keys| keys.states().list_active_slots());
        key_slots.into_iter().flatten().chain([Slot::OWN])
    }

    /// See [`States::read_clock`].
    #[inline]
    pub(crate) fn read_clock(&mut self) -> Nanos {
        self.states().read_clock()
    }

    #[inline]
    pub(crate) fn unpin(&mut self, slot: Slot) {
        self.states().unpin(slot);
    }

    /// Lets the fast path grant what is available. Nothing may use the state after this.
    #[inline]
    pub(crate) fn fill_cache(&mut self) {
        let shard = self.shard;
        let Locked { cache, state, .. } = self.locked();
        if !shard.has_keys() && !state.view().has_pending_waiters() {
            shard.fast_path.fill(cache, &mut state.view(), &shard.time);
        }
    }

    /// Lets the fast path repeat the `result` of a request for `permits`, which must be the only
    /// operation under this lock. Nothing may use the state after this.
    #[inline]
    pub(crate) fn cache_result(&mut self, permits: u64, result: &Result<(), Refusal>) {
        let (shard, extends_range) = (self.shard, self.had_cached_rejection);
        match result {
            Ok(()) => self.fill_cache(),
            Err(_) if shard.has_keys() => {}
            Err(refusal) => {
                let Locked { cache, state, .. } = self.locked();
                let (fast_path, state) = (&shard.fast_path, &mut state.view());
                fast_path.cache_refusal(cache, state, &shard.time, permits, refusal, extends_range);
            }
        }
    }

    /// Unlocks the shard, and returns the work to run once the caller holds no lock.
    pub(crate) fn unlock(mut self) -> Deferred {
        let mut deferred = Deferred::default();
        self.unlock_into(&mut deferred);
        deferred
    }

    /// Unlocks the shard, and runs the deferred work. Unlike a drop, this is sure to be inlined.
    #[inline(always)]
    pub(crate) fn release(mut self) {
        let (shard, locked) = (self.shard, self.locked.take());
        std::mem::forget(self);
        if locked
            .as_ref()
            .is_some_and(|locked| locked.has_deferred_work())
        {
            unlock_and_run(shard, locked);
        }
    }

    /// Unlocks a shard that has keys, runs the deferred work and `operation`, and locks it again.
    #[inline]
    pub(crate) fn run_unlocked<R>(&mut self, operation: impl FnOnce() -> R) -> R {
        Self {
            locked: ManuallyDrop::new(self.locked.take()),
            ..*self
        }
        .release();
        let result = operation();
        std::mem::forget(std::mem::replace(self, self.shard.lock_keys()));
        result
    }

    /// Like [`unlock`](Self::unlock), adding the work to `deferred`.
    #[inline]
    pub(crate) fn unlock_into(&mut self, deferred: &mut Deferred) {
        if let Some(mut locked) = self.locked.take()
            && locked.has_deferred_work()
        {
            deferred.collect(self.shard, &mut locked);
        }
    }
}

impl Drop for ShardGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        unlock_and_run(self.shard, self.locked.take());
    }
}

#[inline(never)]
fn unlock_and_run(shard: &Shard, locked: Option<MutexGuard<'_, Locked>>) {
    let Some(mut locked) = locked else {
        return;
    };
    if locked.flush.is_needed {
        let mut deferred = Deferred::default();
        deferred.collect(shard, &mut locked);
        drop(locked);
    } else {
        // A hand-off has only wakers, and this way it allocates nothing.
        let wakers = locked.state.shared.take_woken();
        drop(locked);
        wakers.for_each(wake);
    }
}

#[inline]
fn wake(waker: Waker) {
    catch_panic(|| waker.wake());
}

/// Work that runs the user's code when this is dropped, which must happen outside every lock.
#[derive(Default)]
pub(crate) struct Deferred(Option<Box<DeferredWork>>);

#[derive(Default)]
struct DeferredWork {
    timers_to_reset: SmallVec<Arc<Shard>, 1>,
    wakers: SmallVec<Waker, 1>,
    garbage: Vec<Box<dyn Send>>,
}

impl Deferred {
    #[inline(never)]
    fn collect(&mut self, shard: &Shard, locked: &mut Locked) {
        if locked.state.shared.has_woken() {
            self.work().wakers.extend(locked.state.shared.take_woken());
        }
        if std::mem::take(&mut locked.flush.is_needed) {
            if let Some(garbage) = locked.keys.as_mut().and_then(|keys| keys.take_garbage()) {
                self.work().garbage.push(garbage);
            }
            if locked.try_begin_timer_reset() {
                self.work()
                    .timers_to_reset
                    .extend(shard.weak_self.upgrade());
            }
        }
    }

    /// Takes over the work of `other`.
    #[inline]
    pub(crate) fn append(&mut self, other: Self) {
        if let Some(mut other) = other.0 {
            let work = self.work();
            work.timers_to_reset.append(&mut other.timers_to_reset);
            work.wakers.append(&mut other.wakers);
            work.garbage.append(&mut other.garbage);
        }
    }

    fn work(&mut self) -> &mut DeferredWork {
        self.0.get_or_insert_default()
    }
}

impl Drop for DeferredWork {
    fn drop(&mut self) {
        // Timers come first: a waker may run its task at once, and that task may wait for a timer.
        for shard in &self.timers_to_reset {
            shard.reset_timer();
        }
        self.wakers.drain(..).for_each(wake);
        for garbage in self.garbage.drain(..) {
            catch_panic(|| drop(garbage));
        }
    }
}
