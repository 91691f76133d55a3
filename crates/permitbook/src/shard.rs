//! One lock, one timer, and the limiter states under them.
//!
//! A `Limiter` is one shard with no keys. A `Keyed` is several shards, each with a table of keys;
//! the state of such a shard's own slot is unlimited, and serves the exempt keys. So every state
//! has the address (shard, slot), and guards, waiters and chains need nothing else.
//!
//! Wakers, timers, telemetry and the drop of keys run the user's code, so they are deferred until
//! the lock is released.

mod guard;
mod keys;
mod limits;
mod timer;

use std::panic::RefUnwindSafe;
use std::sync::{Arc, Weak};
use std::task::Waker;

use permitbook_core::time::{NEVER, Nanos};
use permitbook_core::{
    AnyAlgorithm, Headroom, LimiterName, LimiterState, Outcome, PermitRequest, QueueConfig,
    Refusal, SharedState, StateView,
};

pub(crate) use self::guard::{Deferred, ShardGuard, State};
use self::guard::{FlushState, Locked};
pub(crate) use self::keys::{KeyEntry, KeyStates, KeyTable, Slot};
pub(crate) use self::limits::{LimitRecord, LimitSource, Limits};
use crate::clock::TimeSource;
use crate::fast_path::{CacheRecord, FastPath};
use crate::sync::{AtomicUsize, Mutex};
use crate::telemetry::Telemetry;

pub(crate) struct Name {
    pub(crate) full: Arc<str>,
    pub(crate) short: LimiterName,
}

impl Name {
    pub(crate) const UNNAMED: &str = "unnamed";
}

/// The settings that all the shards of a limiter have in common.
#[derive(Clone)]
pub(crate) struct ShardConfig {
    pub(crate) time: TimeSource,
    pub(crate) telemetry: Telemetry,
    pub(crate) name: Option<Arc<Name>>,
    pub(crate) queue: QueueConfig,
    pub(crate) headroom: Headroom,
    pub(crate) free_waiter_slots: Option<Arc<AtomicUsize>>,
}

/// The fields that the fast path reads come first, away from those that the lock's holder writes.
#[repr(C)]
pub(crate) struct Shard {
    pub(crate) fast_path: FastPath,
    pub(crate) time: TimeSource,
    pub(crate) telemetry: Telemetry,
    name: Option<Arc<Name>>,
    /// How many more requests may wait, across all the shards that share the counter.
    pub(crate) free_waiter_slots: Option<Arc<AtomicUsize>>,
    pub(crate) weak_self: Weak<Self>,
    locked: Mutex<Locked>,
}

// A panic in a user's code loses no permit, and leaves the shard usable.
impl RefUnwindSafe for Shard {}

impl Shard {
    pub(crate) fn new(
        config: ShardConfig,
        algorithm: AnyAlgorithm,
        keys: Option<Box<dyn KeyTable>>,
    ) -> Arc<Self> {
        let fast_path = FastPath::new(algorithm.accounting(), keys.is_none());
        let mut state = LimiterState::with_algorithm(algorithm);
        state.shared.queue_config = config.queue;
        state.shared.headroom = config.headroom;
        state.shared.grace_period = config.time.grace_period();
        Arc::new_cyclic(|weak_self| Self {
            fast_path,
            time: config.time,
            telemetry: config.telemetry,
            name: config.name,
            free_waiter_slots: config.free_waiter_slots,
            weak_self: weak_self.clone(),
            locked: Mutex::new(Locked {
                state,
                keys,
                flush: FlushState {
                    is_needed: false,
                    own_deadline: NEVER,
                },
                cache: CacheRecord::default(),
                timer: None,
            }),
        })
    }

    pub(crate) fn name(&self) -> &str {
        self.name.as_ref().map_or(Name::UNNAMED, |name| &name.full)
    }

    #[inline]
    pub(crate) fn has_keys(&self) -> bool {
        !self.fast_path.is_enabled
    }

    /// Chains lock shards in increasing order of this: those with keys, then concurrency limiters,
    /// then timed ones, and within each class by address.
    #[inline]
    pub(crate) fn lock_rank(&self) -> u64 {
        let class = u64::from(!self.has_keys()) * (2 - u64::from(self.fast_path.counts_leases));
        class << 62 | std::ptr::from_ref(self).addr() as u64 >> 2
    }

    /// Locks the shard, and drains the fast path's caches into its state.
    #[inline]
    pub(crate) fn lock(&self) -> ShardGuard<'_> {
        self.lock_keys().drain_caches()
    }

    /// Like [`lock`](Self::lock), for a shard that has keys, and so no caches.
    #[inline]
    pub(crate) fn lock_keys(&self) -> ShardGuard<'_> {
        ShardGuard::new(self, self.locked.lock())
    }

    /// Like [`lock`](Self::lock), unless `retry_fast_path` succeeds before or after the wait.
    ///
    /// The previous holder may have just refilled the cache. Draining it again would send that
    /// thread to the lock in turn, and the two would keep each other there.
    #[inline(always)]
    pub(crate) fn lock_unless(
        &self,
        slot: Slot,
        retry_fast_path: impl Fn() -> bool,
    ) -> Option<ShardGuard<'_>> {
        if slot != Slot::OWN {
            return Some(self.lock_keys());
        }
        if self.fast_path.has_permit_cache() && retry_fast_path() {
            return None;
        }
        let locked = self.locked.lock();
        if self.fast_path.has_permit_cache() && retry_fast_path() {
            return None;
        }
        Some(ShardGuard::new(self, locked).drain_caches())
    }

    /// Reports the result of a request for `permits` to telemetry, and names the limiter in a
    /// refusal. The caller must hold no lock.
    #[inline]
    pub(crate) fn report(&self, permits: u64, result: Result<(), Refusal>) -> Result<(), Refusal> {
        match result {
            Ok(()) => {
                self.telemetry.record_grant(permits);
                Ok(())
            }
            Err(refusal) => Err(self.report_refusal(refusal)),
        }
    }

    /// See [`report`](Self::report).
    #[inline]
    pub(crate) fn report_refusal(&self, refusal: Refusal) -> Refusal {
        self.telemetry.record_refusal(&refusal);
        match &self.name {
            Some(name) => refusal.with_limiter_name(name.short),
            None => refusal,
        }
    }

    /// Grants or refuses a request to the shard's own slot, without waiting.
    #[inline(always)]
    pub(crate) fn try_acquire(&self, request: PermitRequest) -> Result<(), Refusal> {
        if self.fast_path.try_grant(request, &self.time) {
            return self.report(request.total(), Ok(()));
        }
        if let Some(refusal) = self.fast_path.try_refuse(request.total(), None, &self.time) {
            return Err(self.report_refusal(refusal));
        }
        // Rewrapping keeps the results above in registers, rather than in this call's return slot.
        self.try_acquire_slow(request)?;
        Ok(())
    }

    #[inline(never)]
    fn try_acquire_slow(&self, request: PermitRequest) -> Result<(), Refusal> {
        let retry = || self.fast_path.retry_grant(request, &self.time);
        let result = self
            .lock_unless(Slot::OWN, retry)
            .map_or(Ok(()), |mut guard| {
                let result = guard
                    .states()
                    .update_own(|state| state.try_acquire(request));
                guard.cache_result(request.total(), &result);
                guard.release();
                result
            });
        self.report(request.total(), result)
    }

    /// Returns the permits of a lease. Unpins the slot if `unpins`.
    #[inline]
    pub(crate) fn release(&self, slot: Slot, permits: u64, unpins: bool) {
        if slot != Slot::OWN {
            self.release_locked::<true>(slot, permits, unpins);
        } else if !self.fast_path.try_release(permits) {
            self.release_locked::<false>(slot, permits, unpins);
        }
    }

    #[inline(never)]
    fn release_locked<const IS_KEY: bool>(&self, slot: Slot, permits: u64, unpins: bool) {
        let retry = || self.fast_path.try_release(permits);
        self.return_permits(
            slot.narrow::<IS_KEY>(),
            unpins,
            retry,
            #[inline(always)]
            |state| state.release(permits),
        );
    }

    /// Like [`release`](Self::release), and tells an adaptive limit how the work ended.
    #[inline(never)]
    pub(crate) fn release_with_outcome(
        &self,
        slot: Slot,
        permits: u64,
        unpins: bool,
        outcome: Outcome,
    ) {
        let retry = || self.fast_path.try_release(permits);
        self.return_permits(slot, unpins, retry, |state| {
            state.release_with_outcome(permits, outcome);
        });
    }

    /// Ends a hold of `estimate` and charges `actual`. Unpins the slot if `unpins`.
    #[inline]
    pub(crate) fn settle(&self, slot: Slot, estimate: u64, actual: u64, unpins: bool) {
        if slot != Slot::OWN {
            self.settle_locked::<true>(slot, estimate, actual, unpins);
        } else if !self.fast_path.try_settle(estimate, actual, &self.time) {
            self.settle_locked::<false>(slot, estimate, actual, unpins);
        }
    }

    #[inline(never)]
    fn settle_locked<const IS_KEY: bool>(
        &self,
        slot: Slot,
        estimate: u64,
        actual: u64,
        unpins: bool,
    ) {
        let retry = || self.fast_path.try_settle(estimate, actual, &self.time);
        self.return_permits(
            slot.narrow::<IS_KEY>(),
            unpins,
            retry,
            #[inline(always)]
            |state| state.settle(estimate, actual),
        );
    }

    #[inline(always)]
    fn return_permits(
        &self,
        slot: Slot,
        unpins: bool,
        retry_fast_path: impl Fn() -> bool,
        operation: impl FnOnce(&mut State),
    ) {
        if let Some(mut guard) = self.lock_unless(slot, retry_fast_path) {
            guard.states().update(
                slot,
                unpins,
                #[inline(always)]
                |state| (false, operation(state)),
            );
            guard.fill_cache();
            guard.release();
        }
    }

    #[inline(never)]
    pub(crate) fn unpin(&self, slot: Slot) {
        self.lock().unpin(slot);
    }

    /// Makes a change that affects every state of the shard. `change_shared` runs once, and
    /// `apply` on each state that may have waiters.
    pub(crate) fn reconfigure(
        &self,
        change_shared: impl FnOnce(&mut SharedState<Waker>),
        apply: impl Fn(&mut StateView<'_, Waker>),
    ) -> Deferred {
        let mut guard = self.lock();
        guard.update_waiting(|_| ());
        change_shared(guard.shared());
        guard.update_waiting(apply);
        guard.unlock()
    }

    /// Pauses every state until `deadline`, unless they are paused for longer.
    pub(crate) fn pause_until(&self, deadline: Nanos) -> Deferred {
        self.reconfigure(
            |shared| shared.set_paused_until(shared.paused_until().max(deadline)),
            |state| state.apply_pause(),
        )
    }

    pub(crate) fn resume(&self) -> Deferred {
        self.reconfigure(|shared| shared.set_paused_until(0), |_| ())
    }

    pub(crate) fn set_queue(&self, config: QueueConfig) -> Deferred {
        self.reconfigure(|shared| shared.queue_config = config, |_| ())
    }

    pub(crate) fn set_headroom(&self, headroom: Headroom) -> Deferred {
        self.reconfigure(
            |shared| shared.headroom = headroom,
            |state| state.apply_headroom(),
        )
    }

    pub(crate) fn close(&self) -> Deferred {
        self.reconfigure(|_| (), |state| state.close())
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.lock().shared().is_closed()
    }
}
