//! A key that comes with its limit, as when each request carries its customer's plan.

use std::fmt;
use std::hash::{Hash, Hasher};

use permitbook_core::{Accounting, Limit, Reason};

use super::key::{AsKey, Key, ResolvedTier};
use super::key_space::{KeySpace, NewKey, to_pinned_request};
use super::short_key::ShortKey;
use super::table::Table;
use super::{Keyed, replace_key_limit};
use crate::handle::{Link, Request};
use crate::shard::{KeyTable, LimitSource, ShardGuard, Slot};

/// A key with the limit that it should be under. It can be passed wherever a [`Keyed`] or a
/// [`PreparedChain`](crate::PreparedChain) takes a key, with the effect that
/// [`Keyed::key_with_limit`] describes.
///
/// ```
/// use permitbook::{Keyed, Limit, WithLimit};
///
/// let per_user = Keyed::<String>::new("10/min".parse()?)?;
/// let pro: Limit = "100/min".parse()?;
/// per_user.try_consume("ada", 10)?;
/// per_user.try_consume(&WithLimit::new("ada", &pro), 1)?;
/// assert_eq!(per_user.quota("ada").remaining, 89);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct WithLimit<'a, Q: ?Sized> {
    key: &'a Q,
    limit: &'a Limit,
}

impl<'a, Q: ?Sized> WithLimit<'a, Q> {
    /// Pairs `key` with `limit`.
    #[inline]
    pub fn new(key: &'a Q, limit: &'a Limit) -> Self {
        Self { key, limit }
    }
}

impl<Q: Hash + ?Sized> Hash for WithLimit<'_, Q> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key.hash(state);
    }
}

impl<K, Q: AsKey<K> + ?Sized> AsKey<K> for WithLimit<'_, Q> {
    #[inline]
    fn equals_key(&self, key: &K) -> bool {
        self.key.equals_key(key)
    }

    #[inline]
    fn to_key(&self) -> K {
        self.key.to_key()
    }

    #[inline(always)]
    fn to_short_key(&self) -> Option<ShortKey> {
        self.key.to_short_key()
    }

    #[inline]
    fn requested_limit(&self) -> Option<&Limit> {
        Some(self.limit)
    }
}

/// The key is left out, since it may be a secret.
impl<Q: ?Sized> fmt::Debug for WithLimit<'_, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WithLimit")
            .field("limit", self.limit)
            .finish_non_exhaustive()
    }
}

impl<K: Key> Keyed<K> {
    /// Like [`key`](Self::key), and under the same lock puts the key under `limit`, keeping its
    /// usage as [`set_key_limit`](Self::set_key_limit) does.
    ///
    /// - A key that returns to an earlier limit has its usage there again, until that expires.
    /// - The key stays evictable, and keeps `limit` until it is evicted or given another.
    /// - A limit from `set_key_limit` takes precedence. The tier function is not called.
    /// - Passing the default [`limit`](Self::limit) returns the key to the default.
    /// - If `limit` is invalid, or only one of it and the default or current limit is a concurrency
    ///   limit, the link is refused as `InvalidTier` and the key is unchanged.
    ///
    /// `limit` is validated only when it differs from the key's. An unchanged limit costs one
    /// comparison and no allocation, and keys with equal limits share one copy in each shard.
    ///
    /// To do the same in any other call, or in a [`PreparedChain`](crate::PreparedChain), pass a
    /// [`WithLimit`] as the key.
    #[inline]
    pub fn key_with_limit<'k, Q: AsKey<K> + ?Sized>(
        &self,
        key: &'k Q,
        limit: &Limit,
    ) -> Link<'_, 'k> {
        Link::new(self.key(&WithLimit::new(key, limit)).0)
    }
}

impl<K: Key> KeySpace<K> {
    /// Finds or stores `key`, puts it under `limit`, and pins it.
    pub(super) fn pin_with_limit<Q: AsKey<K> + ?Sized>(
        &self,
        guard: &mut ShardGuard<'_>,
        (key, hash): (&Q, u64),
        new_key: NewKey<'_>,
        limit: &Limit,
    ) -> Request {
        let table = Table::<K>::of(guard);
        let request = match table.find_and_pin(key, hash) {
            Some(slot) => to_pinned_request(slot),
            None => {
                let tier = self.resolve_requested_limit(table, limit);
                self.insert_in_tier(guard, (key, hash), new_key, &tier)
            }
        };
        if request.has_key_error() || self.try_apply_limit(guard, request.slot(), limit) {
            return request;
        }
        guard.unpin(request.slot());
        Request::for_key_error(Reason::InvalidTier, u64::MAX)
    }

    /// Validates `limit`, and compares it with the default limit of `table`.
    pub(super) fn resolve_requested_limit(&self, table: &Table<K>, limit: &Limit) -> ResolvedTier {
        let default = table.default_algorithm();
        let counts_leases = default.accounting() == Accounting::Leases;
        match self.algorithms.create_algorithm(limit) {
            Ok(algorithm) if algorithm.to_limit() == default.to_limit() => ResolvedTier::Default,
            Ok(algorithm) if limit.counts_leases() == counts_leases => {
                ResolvedTier::Limit(algorithm, LimitSource::Request)
            }
            _ => ResolvedTier::Invalid,
        }
    }

    /// Puts the key in the pinned `slot` under `limit`. Returns false if that is not possible.
    fn try_apply_limit(&self, guard: &mut ShardGuard<'_>, slot: Slot, limit: &Limit) -> bool {
        if Table::<K>::of(guard).is_under_limit(slot, limit) {
            return true;
        }
        // Storing the key may have released the lock, and the default may have changed meanwhile.
        let tier = self.resolve_requested_limit(Table::<K>::of(guard), limit);
        let (algorithm, source) = match (tier, self.algorithms.create_algorithm(limit)) {
            (ResolvedTier::Limit(algorithm, source), _) => (algorithm, source),
            (ResolvedTier::Default, Ok(algorithm)) => (algorithm, LimitSource::Default),
            _ => return false,
        };
        let record = Table::<K>::of(guard).limit_record_mut(slot);
        if record.source != source || record.algorithm.to_limit() != algorithm.to_limit() {
            if replace_key_limit::<K>(guard, slot, algorithm, source).is_err() {
                return false;
            }
            Table::<K>::of(guard).open(slot).0.invalidate_expiration();
        }
        let record = Table::<K>::of(guard).limit_record_mut(slot);
        if record.requested.as_deref() != Some(limit) {
            record.requested = Some(Box::new(limit.clone()));
        }
        true
    }
}
