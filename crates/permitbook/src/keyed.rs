//! One limit for each key.
//!
//! A key's hash selects a [`Shard`], whose [`Table`] maps the key to a slot. From there on, a key
//! is decided by the same code as a `Limiter`.

mod builder;
mod capacity;
mod expiration_tree;
mod key;
mod key_space;
#[cfg(feature = "persist")]
mod restore;
#[cfg(feature = "persist")]
mod save;
mod short_key;
mod table;
mod usage_copy;
mod with_limit;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use permitbook_core::time::to_nanos;
use permitbook_core::{
    AnyAlgorithm, ConfigError, ConfigErrorKind, Limit, Order, QueueConfig, Quota, Reason, Refusal,
    Stats,
};

pub use self::builder::KeyedBuilder;
pub use self::key::{AsKey, Key, Tier};
use self::key_space::{KeySpace, NewKey};
use self::table::Table;
pub use self::usage_copy::UsageCopy;
pub use self::with_limit::WithLimit;
use crate::acquire::{Acquire, Consumed};
use crate::handle::{DropAction, Handle, Link};
use crate::lease::Lease;
use crate::reservation::Reservation;
use crate::shard::{Deferred, LimitSource, Shard, ShardGuard, Slot, State};

/// A [`Limit`] for each key: each user, address or host. Clones share it.
///
/// Ordinary calls evict the keys whose state equals that of a new key, so eviction never resets a
/// key's usage. Keys are hashed with a random seed.
///
/// A key's `Hash`, `Eq` and `Clone` run under a lock, and must not call the limiter.
///
/// ```
/// use permitbook::Keyed;
///
/// let per_user = Keyed::<String>::new("1/min".parse()?)?;
/// assert!(per_user.try_acquire("ann", 1).is_ok());
/// assert!(per_user.try_acquire("ann", 1).is_err());
/// assert!(per_user.try_acquire("bob", 1).is_ok());
/// # Ok::<(), permitbook::ConfigError>(())
/// ```
pub struct Keyed<K> {
    pub(crate) space: Arc<KeySpace<K>>,
}

impl<K: Key> Keyed<K> {
    /// Creates a keyed limiter on the system clock, for up to 4 million keys, each with an
    /// unbounded, oldest-first queue.
    ///
    /// # Errors
    /// Names the invalid field of `limit`.
    pub fn new(limit: Limit) -> Result<Self, ConfigError> {
        Self::builder(limit).build()
    }

    /// Returns a builder, for a keyed limiter with other settings.
    pub fn builder(limit: Limit) -> KeyedBuilder<K> {
        KeyedBuilder::new(limit)
    }

    /// Takes `permits` of this key if they are free and none of its waiters comes first. It never
    /// waits.
    ///
    /// # Errors
    /// A [`Refusal`], which has consumed nothing.
    #[inline]
    pub fn try_acquire<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        permits: u64,
    ) -> Result<Lease<'_>, Refusal> {
        self.decide(key, permits, false, |_| ()).map(Lease)
    }

    /// Like [`try_acquire`](Self::try_acquire), and drops the lease. Use it with a timed limit,
    /// whose leases return nothing.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    #[inline]
    pub fn try_consume<Q: AsKey<K> + ?Sized>(&self, key: &Q, permits: u64) -> Result<(), Refusal> {
        self.try_acquire(key, permits).map(drop)
    }

    /// Like [`try_acquire`](Self::try_acquire), and atomically reads the key's remaining quota.
    pub fn try_acquire_with_quota<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        permits: u64,
    ) -> (Result<Lease<'_>, Refusal>, Quota) {
        let mut quota = None;
        let result = self.decide(key, permits, false, |state| quota = Some(state.quota()));
        let quota = match result {
            Err(refusal) if quota.is_none() && refusal.reason() != Reason::TooManyKeys => {
                self.quota(key)
            }
            _ => quota.unwrap_or_default(),
        };
        (result.map(Lease), quota)
    }

    /// Waits for `permits` of this key: `.await` it, or call [`.wait()`](Acquire::wait) on a thread.
    ///
    /// Each key's waiters are served in the queue's order, and never wait for another key's. One
    /// that is dropped, cancelled or timed out takes nothing. The key is looked up by this call, so
    /// the request does not borrow it.
    #[inline(always)]
    pub fn acquire<Q: AsKey<K> + ?Sized>(&self, key: &Q, permits: u64) -> Acquire<'_> {
        Acquire::single(self.create_handle(key, permits, false))
    }

    /// Like [`acquire`](Self::acquire), and drops the lease. Use it with a timed limit, whose
    /// leases return nothing.
    #[inline(always)]
    pub fn consume<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        permits: u64,
    ) -> Acquire<'_, Consumed<'_>> {
        Acquire::single(self.create_handle(key, permits, false))
    }

    /// Holds `estimate` permits of this key, if they are free, until the actual cost is
    /// [settled](Reservation::settle). It never waits.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    #[inline]
    pub fn try_reserve<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        estimate: u64,
    ) -> Result<Reservation<'_>, Refusal> {
        self.decide(key, estimate, true, |_| ()).map(Reservation)
    }

    /// Waits to hold `estimate` permits of this key until the actual cost is
    /// [settled](Reservation::settle).
    ///
    /// It has the same queue, fairness and cancellation as [`acquire`](Self::acquire).
    #[inline(always)]
    pub fn reserve<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        estimate: u64,
    ) -> Acquire<'_, Reservation<'_>> {
        Acquire::single(self.create_handle(key, estimate, true))
    }

    /// Looks up this key, and returns it as a link of a [`Chain`](crate::Chain).
    #[inline(always)]
    pub fn key<'k, Q: AsKey<K> + ?Sized>(&self, key: &'k Q) -> Link<'_, 'k> {
        Link::new(self.space.pin(key, NewKey::for_request(0)))
    }

    /// Charges this key `permits` that were used without a request, even beyond the limit. On a
    /// concurrency limit it does nothing.
    ///
    /// # Errors
    /// If the key is new and cannot be stored, as with `TooManyKeys`.
    pub fn charge<Q: AsKey<K> + ?Sized>(&self, key: &Q, permits: u64) -> Result<(), Refusal> {
        self.modify(key, NewKey::for_request(0), |guard, slot| {
            guard.update(slot, |state| state.settle(0, permits));
        })
    }

    /// Returns how many keys are stored, including those that have expired and are not yet evicted.
    pub fn len(&self) -> usize {
        self.space.key_count()
    }

    /// Whether `key` is stored, even if it has expired and is not yet evicted.
    pub fn contains_key<Q: AsKey<K> + ?Sized>(&self, key: &Q) -> bool {
        let (shard, hash) = self.space.find_shard(key);
        let mut guard = shard.lock();
        (guard.states_as::<Table<K>>().table().find(key, hash)).is_some()
    }

    /// Whether no key is stored.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns copies of the stored keys, in no particular order.
    ///
    /// They are copied one shard at a time as the iterator advances, so it may or may not include
    /// a key that is added or evicted meanwhile.
    pub fn keys(&self) -> impl Iterator<Item = K> {
        let copy_keys = |shard: &Arc<Shard>| Table::<K>::of(&mut shard.lock()).copy_keys();
        self.space.shards.iter().flat_map(copy_keys)
    }

    /// Returns the counters of all keys together. `available` is what a new key would have.
    ///
    /// The shards are read one after another, so that requests continue. While waiters come and
    /// go, `queued` and `held` may therefore add up permits that never coexisted.
    pub fn stats(&self) -> Stats {
        let mut total = Stats::default();
        for shard in &self.space.shards {
            let mut guard = shard.lock();
            guard.update_waiting(|state| {
                let stats = state.stats();
                total.held = total.held.saturating_add(stats.held);
                total.queued = total.queued.saturating_add(stats.queued);
            });
            let stats = guard.update(Slot::OWN, |state| state.stats());
            total.granted += stats.granted;
            total.refused += stats.refused;
        }
        total.available = self.space.inspect_new_key(|state| state.stats().available);
        total
    }

    /// Returns what is `available`, `held` and `queued` for one key. Requests are counted only for
    /// all keys together, so `granted` and `refused` are those of [`stats`](Self::stats).
    pub fn stats_of<Q: AsKey<K> + ?Sized>(&self, key: &Q) -> Stats {
        let mut stats = self.space.inspect(key, |state| state.stats());
        let total = self.stats();
        stats.granted = total.granted;
        stats.refused = total.refused;
        stats
    }

    /// Returns how many permits this key has left, and when more become available. It consumes
    /// nothing, and stores no key.
    pub fn quota<Q: AsKey<K> + ?Sized>(&self, key: &Q) -> Quota {
        self.space.inspect(key, |state| state.quota())
    }

    /// Returns the limit of the keys that have no tier or limit of their own.
    pub fn limit(&self) -> Limit {
        (self.space).inspect_new_key(|state| state.algorithm().to_limit())
    }

    /// Clears this key's usage, and any lock-out with its level. Its leases, reservations, pause
    /// and own limit stay.
    pub fn reset<Q: AsKey<K> + ?Sized>(&self, key: &Q) {
        // A new key that cannot be stored has no usage to clear.
        let _ = self.modify(key, NewKey::for_request(0), |guard, slot| {
            guard.update(slot, |state| state.reset());
            Table::<K>::of(guard).clear_earlier_usages(slot);
        });
    }

    /// Grants this key nothing for `duration`. It never shortens a pause. On an exempt key, it
    /// applies to the requests that are created after this call.
    ///
    /// # Errors
    /// If the key is new and cannot be stored, as with `TooManyKeys`.
    pub fn pause_key_for<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        duration: Duration,
    ) -> Result<(), Refusal> {
        let unlimited = AnyAlgorithm::unlimited();
        let new_key = NewKey {
            if_exempt: Some(&unlimited),
            ..NewKey::for_request(0)
        };
        self.modify(key, new_key, |guard, slot| {
            let deadline = guard.read_clock().saturating_add(to_nanos(duration));
            guard.update(slot, |state| state.pause_until(deadline));
        })
    }

    /// Ends the pause that [`pause_key_for`](Self::pause_key_for) began. A pause of all keys continues.
    pub fn resume_key<Q: AsKey<K> + ?Sized>(&self, key: &Q) {
        self.modify_if_stored(key, |guard, slot| {
            guard.update(slot, |state| state.resume());
        });
    }

    /// Gives this key its own limit, as [`Limiter::set_limit`](crate::Limiter::set_limit) would.
    /// The key is stored, with that limit, until it is [removed](Self::remove_key_limit).
    ///
    /// # Errors
    /// If `limit` is invalid, if only one of it and the key's current limit is a concurrency limit,
    /// or if the key is new and the table is full.
    pub fn set_key_limit<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        limit: Limit,
    ) -> Result<(), ConfigError> {
        let algorithm = self.space.algorithms.create_algorithm(&limit)?;
        let new_key = NewKey {
            if_exempt: Some(&algorithm),
            if_invalid_tier: Some(&algorithm),
            ..NewKey::for_request(0)
        };
        let result = self.modify(key, new_key, |guard, slot| {
            replace_key_limit::<K>(guard, slot, algorithm.clone(), LimitSource::Override)
        });
        result.unwrap_or_else(|refusal| {
            let error = ConfigError::new("key", format!("cannot be stored: {refusal}"));
            Err(error.with_kind(ConfigErrorKind::TooManyKeys))
        })
    }

    /// Returns this key to the limit that it would otherwise have, keeping its usage. Returns
    /// whether it had its own limit.
    pub fn remove_key_limit<Q: AsKey<K> + ?Sized>(&self, key: &Q) -> bool {
        let tier = self.space.resolve_tier(key);
        let remove = |guard: &mut ShardGuard<'_>, slot| {
            let Some((algorithm, source)) = Table::<K>::of(guard).remove_override(slot, &tier)
            else {
                return false;
            };
            // If its tier is now one that it cannot change to, it keeps its limit until it is
            // evicted, like any key whose tier changes.
            let _ = replace_key_limit::<K>(guard, slot, algorithm, source);
            true
        };
        self.modify_if_stored(key, remove).unwrap_or(false)
    }

    /// Changes the limit of every key that has no tier or limit of its own, as
    /// [`Limiter::set_limit`](crate::Limiter::set_limit) would. It visits every key, in place.
    ///
    /// # Errors
    /// If `limit` is invalid, or only one of the two is a concurrency limit. Nothing changes then.
    pub fn set_limit(&self, limit: Limit) -> Result<(), ConfigError> {
        self.set_default_limit(limit, false)
    }

    /// Like [`set_limit`](Self::set_limit), and each key also keeps its usage under the old limit,
    /// until that expires. It is restored if this method or a [`WithLimit`] returns the key there.
    ///
    /// # Errors
    /// As for `set_limit`.
    pub fn set_limit_reversibly(&self, limit: Limit) -> Result<(), ConfigError> {
        self.set_default_limit(limit, true)
    }

    fn set_default_limit(&self, limit: Limit, is_reversible: bool) -> Result<(), ConfigError> {
        let algorithm = self.space.algorithms.create_algorithm(&limit)?;
        let mut result = Ok(());
        self.reconfigure_tables(|table, shared| {
            result = table.set_default_limit(&algorithm, is_reversible, shared)
        });
        result
    }

    /// Changes every key's queue, as [`Limiter::set_queue`](crate::Limiter::set_queue) would.
    pub fn set_queue(&self, queue_limit: u64, order: Order) {
        let config = QueueConfig::bounded(queue_limit, order);
        self.space.reconfigure(|shard| shard.set_queue(config));
    }

    /// Grants no key anything for `duration`. It never shortens a pause.
    pub fn pause_for(&self, duration: Duration) {
        let deadline = self.space.now().saturating_add(to_nanos(duration));
        self.space.reconfigure(|shard| shard.pause_until(deadline));
    }

    /// Ends the pause that [`pause_for`](Self::pause_for) began. Pauses of single keys continue.
    pub fn resume(&self) {
        self.space.reconfigure(Shard::resume);
    }

    /// Refuses every waiter and every later request as `Closed`. Granted permits stay granted.
    pub fn close(&self) {
        self.space.reconfigure(Shard::close);
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.space.shards[0].is_closed()
    }

    /// Moves every key under a [manual](Limit::manual) limit forward by one step. Returns whether
    /// the default [`limit`](Self::limit) is manual.
    pub fn replenish(&self) -> bool {
        self.reconfigure_tables(|table, _| table.replenish());
        self.limit().is_manual()
    }

    /// The name given to [`KeyedBuilder::name`].
    pub fn name(&self) -> &str {
        self.space.shards[0].name()
    }

    /// Looks up `key` for a request, and pins its slot.
    #[inline(always)]
    fn create_handle<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        permits: u64,
        reserves: bool,
    ) -> Handle<'_> {
        (self.key(key).0).map(|request| request.with_permits(permits, reserves))
    }

    /// Grants or refuses a request without waiting, and then lets `read` see the key's state.
    #[inline(always)]
    fn decide<Q: AsKey<K> + ?Sized>(
        &self,
        key: &Q,
        permits: u64,
        reserves: bool,
        read: impl FnOnce(&State),
    ) -> Result<Handle<'_>, Refusal> {
        let (shard, hash) = self.space.find_shard(key);
        let (request, result) = self.space.update(
            shard,
            (key, hash),
            permits,
            #[inline(always)]
            move |state, request| {
                let request = request.with_permits(permits, reserves);
                if let Some(refusal) = request.find_key_error(state) {
                    state.count_refusal();
                    return (request, Err(refusal));
                }
                let result = state.try_acquire(request.to_permit_request());
                read(state);
                match result {
                    Ok(()) => (request.into_granted(state.algorithm().accounting()), result),
                    Err(_) => (request, result),
                }
            },
        );
        if let Err(refusal) = result {
            return Err(shard.report_refusal(refusal));
        }
        shard.telemetry.record_grant(permits);
        Ok(Handle::new(shard, request))
    }

    /// Runs `change` on the slot of `key`, after storing the key if it is new.
    fn modify<Q: AsKey<K> + ?Sized, R>(
        &self,
        key: &Q,
        new_key: NewKey<'_>,
        change: impl FnOnce(&mut ShardGuard<'_>, Slot) -> R,
    ) -> Result<R, Refusal> {
        let mut handle = self.space.pin(key, new_key);
        let request = handle.request;
        handle.request = request.with_drop_action(DropAction::Nothing);
        let mut guard = handle.shard.get().lock();
        if let Some(refusal) = guard.update(Slot::OWN, |state| request.find_key_error(state)) {
            return Err(refusal);
        }
        Ok(change_and_unpin(&mut guard, request.slot(), change))
    }

    fn modify_if_stored<Q: AsKey<K> + ?Sized, R>(
        &self,
        key: &Q,
        change: impl FnOnce(&mut ShardGuard<'_>, Slot) -> R,
    ) -> Option<R> {
        let (shard, hash) = self.space.find_shard(key);
        let mut guard = shard.lock();
        let slot = Table::<K>::of(&mut guard).find_and_pin(key, hash)?;
        Some(change_and_unpin(&mut guard, slot, change))
    }

    /// Runs `change` on each shard's table, with its waiters up to date before and afterwards.
    fn reconfigure_tables(
        &self,
        mut change: impl FnMut(&mut Table<K>, &mut permitbook_core::SharedState<std::task::Waker>),
    ) {
        self.space.reconfigure(|shard| -> Deferred {
            let mut guard = shard.lock();
            guard.update_waiting(|_| ());
            let mut states = guard.states_as::<Table<K>>();
            let (table, shared) = states.table_and_shared();
            change(table, shared);
            guard.update_waiting(|_| ());
            guard.unlock()
        });
    }
}

/// Runs a `change` that may bring the expiration of the pinned `slot` forward.
fn change_and_unpin<R>(
    guard: &mut ShardGuard<'_>,
    slot: Slot,
    change: impl FnOnce(&mut ShardGuard<'_>, Slot) -> R,
) -> R {
    let result = change(guard, slot);
    if slot != Slot::OWN {
        guard.states().table().open(slot).0.invalidate_expiration();
        guard.unpin(slot);
    }
    result
}

fn replace_key_limit<K: Key>(
    guard: &mut ShardGuard<'_>,
    slot: Slot,
    algorithm: AnyAlgorithm,
    source: LimitSource,
) -> Result<(), ConfigError> {
    guard.read_clock();
    guard.update(slot, |_| ());
    let mut states = guard.states_as::<Table<K>>();
    let (table, shared) = states.table_and_shared();
    table.set_key_limit(slot, algorithm, source, shared)?;
    guard.update(slot, |_| ());
    Ok(())
}

impl<K> Clone for Keyed<K> {
    fn clone(&self) -> Self {
        Self {
            space: self.space.clone(),
        }
    }
}

/// Keys are left out, since they may be secrets.
impl<K> fmt::Debug for Keyed<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyed")
            .field("name", &self.space.shards[0].name())
            .finish_non_exhaustive()
    }
}
