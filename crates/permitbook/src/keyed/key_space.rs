//! All the shards of a `Keyed`: finding or storing a key, and the sweeps that cross shards.
//!
//! No call holds two shards' locks, and `reconfiguration` is locked before any of them.

use std::hash::BuildHasher;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use ahash::RandomState;
use permitbook_core::time::Nanos;
use permitbook_core::{AnyAlgorithm, ConfigError, Limit, Reason};

use super::capacity::KeyCapacity;
use super::key::{AsKey, Key, ResolvedTier, Tier, TierFunction};
use super::table::{INDEX_COUNT, KeyError, Table};
use crate::clock::{AlgorithmFactory, TimeSource};
use crate::handle::{DropAction, Handle, Request};
use crate::shard::{Deferred, KeyTable, LimitSource, Shard, ShardConfig, ShardGuard, Slot, State};
use crate::sync::{Mutex, catch_panic, parallelism};

/// The longest stall is the growth of one hash index, so a full table has about this many keys in each.
const KEYS_PER_INDEX: usize = 16_384;

/// One in this many decisions of a shard is followed by a sweep.
const DECISIONS_PER_SWEEP: u64 = 32;

/// That sweep looks for expired keys in this many shards, and scans this many blocks of one.
const SHARDS_PER_SWEEP: usize = 16;
const BLOCKS_PER_SWEEP: usize = 8;

/// It leaves a key for this long after its expiration, or for this long for each stored key if that
/// is more. So keys in use are not evicted between calls, and sweeps cost under 1% of a core.
const MIN_EVICTION_DELAY: Nanos = 100_000_000;
const EVICTION_DELAY_PER_KEY: Nanos = 1_000;

/// How to store a key that is not in the table.
#[derive(Clone, Copy)]
pub(super) struct NewKey<'a> {
    /// A key is not stored for a request that exceeds its limit.
    pub(super) permits: u64,
    /// The limit to store an exempt key under. With `None`, it gets the shard's own slot.
    pub(super) if_exempt: Option<&'a AnyAlgorithm>,
    pub(super) if_invalid_tier: Option<&'a AnyAlgorithm>,
}

impl NewKey<'_> {
    #[inline]
    pub(super) fn for_request(permits: u64) -> Self {
        Self {
            permits,
            if_exempt: None,
            if_invalid_tier: None,
        }
    }
}

pub(crate) struct KeySpace<K> {
    /// A power of two of them.
    pub(crate) shards: Box<[Arc<Shard>]>,
    hasher: RandomState,
    time: TimeSource,
    pub(super) algorithms: AlgorithmFactory,
    /// Whether the limit that this was built with is timed. It affects only speed.
    reads_clock_early: bool,
    capacity: Arc<KeyCapacity>,
    tier_of: Option<TierFunction<K>>,
    /// Held while a change is made to every shard, so that all of them see changes in one order.
    reconfiguration: Mutex<()>,
}

// A panic in a user's code loses no permit, and leaves the table usable.
impl<K> RefUnwindSafe for KeySpace<K> {}

impl<K: Key> KeySpace<K> {
    pub(super) fn new(
        config: &ShardConfig,
        default: &Limit,
        max_keys: usize,
        tier_of: Option<TierFunction<K>>,
    ) -> Result<Self, ConfigError> {
        let algorithms = AlgorithmFactory::new(&config.time);
        let default = algorithms.create_algorithm(default)?;
        // Enough that threads rarely meet, and few enough that their locks stay in the CPU's cache.
        let shard_count = if cfg!(permitbook_loom) {
            1
        } else {
            let for_keys = max_keys / INDEX_COUNT / KEYS_PER_INDEX;
            (4 * parallelism())
                .max(for_keys)
                .clamp(16, 1024)
                .next_power_of_two()
        };

        let random = std::hash::RandomState::new();
        let [a, b, c, d] = [0, 1, 2, 3].map(|word| random.hash_one(word));
        let hasher = RandomState::with_seeds(a, b, c, d);
        let capacity = Arc::new(KeyCapacity::new(max_keys, shard_count));
        let create_shard = |shard_index| {
            let table = Table::<K>::new(
                default.clone(),
                hasher.clone(),
                capacity.clone(),
                shard_index,
            );
            Shard::new(
                config.clone(),
                AnyAlgorithm::unlimited(),
                Some(Box::new(table)),
            )
        };
        Ok(Self {
            algorithms,
            shards: (0..shard_count).map(create_shard).collect(),
            hasher,
            time: config.time.clone(),
            reads_clock_early: default.is_timed(),
            capacity,
            tier_of,
            reconfiguration: Mutex::default(),
        })
    }

    pub(super) fn key_count(&self) -> usize {
        self.capacity.key_count()
    }

    pub(super) fn now(&self) -> Nanos {
        self.time.now()
    }

    /// Returns the shard of `key`, and the key's hash.
    #[inline(always)]
    pub(crate) fn find_shard<Q: AsKey<K> + ?Sized>(&self, key: &Q) -> (&Arc<Shard>, u64) {
        let hash = self.hasher.hash_one(key);
        let index = (hash >> 32) as usize & (self.shards.len() - 1);
        (&self.shards[index], hash)
    }

    /// Finds or stores `key`, and returns a handle that pins it.
    #[inline(always)]
    pub(super) fn pin<Q: AsKey<K> + ?Sized>(&self, key: &Q, new_key: NewKey<'_>) -> Handle<'_> {
        let (shard, hash) = self.find_shard(key);
        let mut guard = shard.lock_keys();
        let decision_count = guard.shared().decision_count();
        let mut states = guard.states_as::<Table<K>>();
        let request = match states.table().find_current(key, hash) {
            Some(slot) => {
                states.table().open(slot).0.pin();
                guard.release();
                to_pinned_request(slot)
            }
            None => {
                std::hint::cold_path();
                self.insert(&mut { guard }, (key, hash), new_key)
            }
        };
        self.sweep_if_due(decision_count, hash);
        Handle::new(shard, request)
    }

    /// Finds or stores `key` in its `shard` for a request of `permits`, and runs `decide` on its
    /// state under the same lock. The slot stays pinned if the request that `decide` returns has a
    /// drop action.
    #[inline(always)]
    pub(crate) fn update<Q: AsKey<K> + ?Sized, R>(
        &self,
        shard: &Shard,
        (key, hash): (&Q, u64),
        permits: u64,
        decide: impl FnOnce(&mut State, Request) -> (Request, R),
    ) -> (Request, R) {
        let now = self.reads_clock_early.then(|| self.time.now());
        let mut guard = shard.lock_keys();
        guard.clock_reading = now;
        let mut states = guard.states_as::<Table<K>>();
        let Some(slot) = states.table().find_current(key, hash) else {
            std::hint::cold_path();
            return self.insert_and_update(guard, (key, hash), permits, decide);
        };
        let output = states.update_key(
            slot,
            false,
            #[inline(always)]
            |state| {
                let output = decide(state, Request::new(slot));
                (output.0.has_drop_action(), output)
            },
        );
        self.release_and_sweep(guard, hash);
        output
    }

    #[inline(never)]
    fn insert_and_update<Q: AsKey<K> + ?Sized, R>(
        &self,
        mut guard: ShardGuard<'_>,
        (key, hash): (&Q, u64),
        permits: u64,
        decide: impl FnOnce(&mut State, Request) -> (Request, R),
    ) -> (Request, R) {
        let request = self.insert(&mut guard, (key, hash), NewKey::for_request(permits));
        let output = guard.states().update(
            request.slot(),
            true,
            #[inline(always)]
            |state| {
                let output = decide(state, request.with_drop_action(DropAction::Nothing));
                (output.0.has_drop_action(), output)
            },
        );
        self.release_and_sweep(guard, hash);
        output
    }

    #[inline]
    fn release_and_sweep(&self, mut guard: ShardGuard<'_>, hash: u64) {
        let decision_count = guard.shared().decision_count();
        guard.release();
        self.sweep_if_due(decision_count, hash);
    }

    #[inline]
    fn sweep_if_due(&self, decision_count: u64, hash: u64) {
        if decision_count.is_multiple_of(DECISIONS_PER_SWEEP) {
            self.sweep_in_background(hash ^ (decision_count / DECISIONS_PER_SWEEP));
        }
    }

    /// Stores and pins a key that the locked shard does not have, or has under another limit than
    /// the requested one, unless it is exempt or there is a key error. It releases the lock to call
    /// the tier function or to sweep other shards, and another thread may store the key meanwhile.
    #[inline(never)]
    fn insert<Q: AsKey<K> + ?Sized>(
        &self,
        guard: &mut ShardGuard<'_>,
        (key, hash): (&Q, u64),
        new_key: NewKey<'_>,
    ) -> Request {
        if let Some(limit) = key.requested_limit() {
            return self.pin_with_limit(guard, (key, hash), new_key, limit);
        }
        let mut resolved = ResolvedTier::Default;
        if let Some(tier_of) = &self.tier_of {
            let owns_memory = std::mem::needs_drop::<K>();
            let buffer = owns_memory.then(|| Table::<K>::of(guard).key_buffer.take());
            let owned_key = guard.run_unlocked(|| {
                let owned_key = match buffer.flatten() {
                    Some(mut buffer) => {
                        key.copy_into(&mut buffer);
                        buffer
                    }
                    None => key.to_key(),
                };
                resolved = validate_tier(&tier_of(&owned_key), &self.algorithms);
                owned_key
            });
            let table = Table::<K>::of(guard);
            table.key_buffer = Some(owned_key);
            if let Some(slot) = table.find_and_pin(key, hash) {
                return to_pinned_request(slot);
            }
        }
        self.insert_in_tier(guard, (key, hash), new_key, &resolved)
    }

    /// Like [`insert`](Self::insert), once the key's tier is known.
    #[inline(always)]
    pub(super) fn insert_in_tier<Q: AsKey<K> + ?Sized>(
        &self,
        guard: &mut ShardGuard<'_>,
        (key, hash): (&Q, u64),
        new_key: NewKey<'_>,
        resolved: &ResolvedTier,
    ) -> Request {
        let tier = match (resolved, new_key.if_exempt, new_key.if_invalid_tier) {
            (ResolvedTier::Default, ..) => None,
            (ResolvedTier::Limit(algorithm, source), ..) => Some((algorithm, *source)),
            (ResolvedTier::Exempt, Some(algorithm), _)
            | (ResolvedTier::Invalid, _, Some(algorithm)) => Some((algorithm, LimitSource::Tier)),
            (ResolvedTier::Exempt, None, _) => return Request::new(Slot::OWN),
            (ResolvedTier::Invalid, _, None) => {
                return Request::for_key_error(Reason::InvalidTier, u64::MAX);
            }
        };
        loop {
            let mut states = guard.states_as::<Table<K>>();
            let now = states.read_clock();
            let result = (states.table()).insert_and_pin((key, hash), tier, new_key.permits, now);
            if states.table().has_garbage() {
                states.request_flush();
            }
            let KeyError { reason, capacity } = match result {
                Ok(slot) => return to_pinned_request(slot),
                Err(error) => error,
            };
            // Expirations are tracked in the limiter's time, which does not jump with the calendar.
            if reason == Reason::TooManyKeys && self.algorithms.detect_forward_jump() {
                guard.run_unlocked(|| self.reset_expirations());
            } else if reason != Reason::TooManyKeys || !self.may_have_capacity(now) {
                return Request::for_key_error(reason, capacity);
            }
            guard.run_unlocked(|| self.reclaim_capacity(hash, now));
            if let Some(slot) = Table::<K>::of(guard).find_and_pin(key, hash) {
                return to_pinned_request(slot);
            }
        }
    }

    /// Runs the user's tier function, so the caller must hold no lock.
    pub(super) fn resolve_tier<Q: AsKey<K> + ?Sized>(&self, key: &Q) -> ResolvedTier {
        if let Some(limit) = key.requested_limit() {
            let mut guard = self.find_shard(key).0.lock();
            return self.resolve_requested_limit(Table::<K>::of(&mut guard), limit);
        }
        let tier = self.tier_of.as_ref().map(|tier_of| tier_of(&key.to_key()));
        validate_tier(&tier.unwrap_or_default(), &self.algorithms)
    }

    /// Runs `read` on the state of `key`, without storing the key or changing its limit.
    pub(super) fn inspect<Q: AsKey<K> + ?Sized, R: Default>(
        &self,
        key: &Q,
        read: impl FnOnce(&State) -> R,
    ) -> R {
        let (shard, hash) = self.find_shard(key);
        let mut guard = shard.lock_keys();
        let mut states = guard.states_as::<Table<K>>();
        if let Some(slot) = states.table().find_current(key, hash) {
            return guard.update(slot, |state| read(state));
        }
        if let Some(limit) = key.requested_limit()
            && let Some(slot) = states.table().find(key, hash)
        {
            let algorithm = match self.resolve_requested_limit(states.table(), limit) {
                ResolvedTier::Limit(algorithm, _) => algorithm,
                ResolvedTier::Default => states.table().default_algorithm().clone_config(),
                _ => return R::default(),
            };
            guard.read_clock();
            guard.update(slot, |_| ());
            let mut states = guard.states_as::<Table<K>>();
            let (table, shared) = states.table_and_shared();
            return (table.inspect_under_limit(slot, algorithm, shared, read)).unwrap_or_default();
        }
        drop(guard);
        match self.resolve_tier(key) {
            ResolvedTier::Default => inspect_new_key::<K, R>(shard, None, read),
            ResolvedTier::Limit(tier, _) => inspect_new_key::<K, R>(shard, Some(&tier), read),
            ResolvedTier::Exempt => {
                inspect_new_key::<K, R>(shard, Some(&AnyAlgorithm::unlimited()), read)
            }
            ResolvedTier::Invalid => R::default(),
        }
    }

    /// Runs `read` on the state that a new key would have under the default limit.
    pub(super) fn inspect_new_key<R>(&self, read: impl FnOnce(&State) -> R) -> R {
        inspect_new_key::<K, R>(&self.shards[0], None, read)
    }

    /// Runs `change` on every shard, and then the work that it deferred.
    pub(super) fn reconfigure(&self, mut change: impl FnMut(&Shard) -> Deferred) {
        let lock = self.reconfiguration.lock();
        let deferred: Vec<_> = self.shards.iter().map(|shard| change(shard)).collect();
        drop(lock);
        drop(deferred);
    }

    #[cold]
    fn reset_expirations(&self) {
        for shard in &self.shards {
            let mut guard = shard.lock_keys();
            Table::<K>::of(&mut guard).reset_expirations();
        }
    }

    fn may_have_capacity(&self, now: Nanos) -> bool {
        let expired_shard = self.capacity.find_expired_shard(0, self.shards.len(), now);
        expired_shard.is_some() || !self.capacity.is_full()
    }

    /// Evicts expired keys until the table is not full, or none is left.
    fn reclaim_capacity(&self, start: u64, now: Nanos) {
        let find_shard =
            || (self.capacity).find_expired_shard(start as usize, self.shards.len(), now);
        while self.capacity.is_full()
            && let Some(index) = find_shard()
        {
            let mut guard = self.shards[index].lock_keys();
            let mut states = guard.states_as::<Table<K>>();
            let (table, shared) = states.table_and_shared();
            let now = shared.advance(now);
            table.sweep(now, now, 1);
        }
    }

    /// Evicts a few keys that expired a while ago. `start` selects the shards to look at.
    #[cold]
    fn sweep_in_background(&self, start: u64) {
        let now = self.now();
        let delay = EVICTION_DELAY_PER_KEY.saturating_mul(self.key_count() as u64);
        if let Some(cutoff) = now.checked_sub(delay.max(MIN_EVICTION_DELAY))
            && let Some(index) =
                (self.capacity).find_expired_shard(start as usize, SHARDS_PER_SWEEP, cutoff)
        {
            // A panic in a key's `Hash` or an algorithm must not drop the caller's grant.
            catch_panic(|| {
                let mut guard = self.shards[index].lock_keys();
                let mut states = guard.states_as::<Table<K>>();
                let (table, shared) = states.table_and_shared();
                let now = shared.advance(now);
                table.sweep(now, cutoff, BLOCKS_PER_SWEEP);
                table.compact_if_sparse(now, cutoff);
            });
        }
    }
}

#[inline]
pub(super) fn to_pinned_request(slot: Slot) -> Request {
    Request::new(slot).with_drop_action(DropAction::Unpin)
}

fn inspect_new_key<K: Key, R>(
    shard: &Shard,
    tier: Option<&AnyAlgorithm>,
    read: impl FnOnce(&State) -> R,
) -> R {
    let mut guard = shard.lock_keys();
    guard.read_clock();
    let mut states = guard.states_as::<Table<K>>();
    let (table, shared) = states.table_and_shared();
    table.inspect_new_key(tier, shared, read)
}

#[inline(always)]
fn validate_tier(tier: &Tier, algorithms: &AlgorithmFactory) -> ResolvedTier {
    match tier {
        Tier::Default => ResolvedTier::Default,
        Tier::Exempt => ResolvedTier::Exempt,
        Tier::Limit(limit) => match algorithms.create_algorithm(limit) {
            Ok(algorithm) => ResolvedTier::Limit(algorithm, LimitSource::Tier),
            Err(_) => ResolvedTier::Invalid,
        },
    }
}
