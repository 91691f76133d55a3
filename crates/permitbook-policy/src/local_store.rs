//! The store that keeps counts in this process.

mod adaptive;
mod entry;
mod history;
mod key_budget;
#[cfg(feature = "persist")]
mod sections;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use permitbook::{
    CancelToken, Chain, ChainLease, Clock, ConfigError, Quota, Reason, Refusal, SystemClock, Tenant,
};

use self::adaptive::AdaptiveLease;
use self::entry::{AnyBuilder, AnyLimiter, Entry, SharedClock};
use crate::key_id::KeyId;
use crate::store::{
    Answer, Claim, Counter, CounterStats, Decision, Grant, Held, Operation, PerRule, Store,
    StoreError, StoreFuture, Target,
};

/// The counts of this many removed counters are kept, in case they are restored.
const MAX_REMOVED_ENTRIES: usize = 32;

/// A [`Store`] in this process's memory. It allocates nothing for a request that it answers at
/// once and that holds no permits.
#[derive(Clone, Default)]
pub struct LocalStore {
    /// In the order of the counters.
    entries: Arc<[Entry]>,
    /// The most recently removed first.
    removed_entries: Arc<[Entry]>,
    clock: Option<SharedClock>,
    /// Shared with every store that came from this one or preceded it.
    closed: CancelToken,
    /// The sections of a state file that no counter has been restored from.
    #[cfg(feature = "persist")]
    unused_sections: Arc<permitbook::SnapshotSet>,
}

impl LocalStore {
    /// Creates a store with no counters, on the system clock.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `clock` for the counters that are added from now on.
    #[must_use]
    pub fn with_clock(mut self, clock: impl Clock) -> Self {
        self.clock = Some(SharedClock(Arc::new(clock)));
        self
    }

    pub(crate) fn clock(&self) -> &dyn Clock {
        (self.clock.as_ref()).map_or(&SystemClock, |clock| &*clock.0)
    }

    pub(crate) fn read_clock(&self) -> Duration {
        self.clock().now()
    }

    #[inline]
    pub(crate) fn counter_count(&self) -> usize {
        self.entries.len()
    }

    fn list_all_entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().chain(&*self.removed_entries)
    }

    fn create_limiter(&self, counter: &Counter) -> Result<AnyLimiter, ConfigError> {
        let builder = AnyBuilder::new(counter, self.clock.as_ref());
        #[cfg(feature = "persist")]
        if let Some(snapshot) = self.unused_sections.get(&sections::format_name(counter)) {
            return builder.restore(snapshot).map_err(|error| {
                ConfigError::new("persist", format!("in rule {:?}, {error}", counter.rule))
            });
        }
        builder.build()
    }

    /// Makes the counters that are added from now on start from their sections of `saved`.
    #[cfg(feature = "persist")]
    pub(crate) fn load_sections(&mut self, saved: permitbook::SnapshotSet) {
        self.unused_sections = Arc::new(saved);
    }

    /// Returns a section for each counter, current or removed, and the unused sections.
    #[cfg(feature = "persist")]
    pub(crate) fn take_snapshots(
        &self,
    ) -> Result<permitbook::SnapshotSet, permitbook::SnapshotError> {
        let now = (self.clock.as_ref()).map_or_else(|| SystemClock.unix_time(), Clock::unix_time);
        let mut snapshots = sections::remove_stale(&self.unused_sections, now);
        for entry in self.list_all_entries() {
            snapshots.insert(
                sections::format_name(&entry.counter),
                entry.take_snapshot()?,
            );
        }
        Ok(snapshots)
    }

    /// Returns the store for `counters`. Nothing changes until that [replaces](Self::replace) this.
    pub(crate) fn prepare(&self, counters: &[Counter]) -> Result<Self, ConfigError> {
        let prepare_entry = |counter: &Counter| {
            let is_restorable = |entry: &&Entry| entry.counter.max_keys == counter.max_keys;
            let earlier = find_earlier(&self.entries, counter)
                .or_else(|| find_earlier(&self.removed_entries, counter).filter(is_restorable));
            Entry::new(counter, earlier, || self.create_limiter(counter))
        };
        let removed_entries = (self.list_all_entries())
            .filter(|entry| !counters.iter().any(|c| c.continues(&entry.counter)))
            .take(MAX_REMOVED_ENTRIES);
        Ok(Self {
            entries: counters
                .iter()
                .map(prepare_entry)
                .collect::<Result<_, _>>()?,
            removed_entries: removed_entries.cloned().collect(),
            #[cfg(feature = "persist")]
            unused_sections: Arc::new(sections::remove_used(&self.unused_sections, counters)),
            ..self.clone()
        })
    }

    /// Applies the new settings to the limiters that this shares with `old`, and refuses the waiters
    /// of the counters that were removed.
    pub(crate) fn replace(&self, old: &Self) {
        for earlier in old.list_all_entries() {
            if let Some(entry) = self.entries.iter().find(|e| e.has_same_limiter(earlier)) {
                entry.reconfigure(&earlier.counter);
            }
        }
        for earlier in &*old.entries {
            if !self.entries.iter().any(|e| e.has_same_limiter(earlier)) {
                earlier.removed.cancel();
            }
        }
    }

    pub(crate) fn read_quotas(&self, claims: &[Claim]) -> PerRule<Quota> {
        let read = |claim: &Claim| self.entries[claim.target.counter].read_claim_quota(claim);
        claims.iter().map(read).collect()
    }

    /// Whether new keys of `counter` need [`try_add_key`](Self::try_add_key).
    #[inline]
    pub(crate) fn is_nearly_full(&self, counter: usize) -> bool {
        (self.entries.get(counter)).is_some_and(Entry::is_nearly_full)
    }

    /// Returns false if the key is new, and the client `origin` has used its share of the table.
    pub(crate) fn try_add_key(&self, counter: usize, key: KeyId, origin: KeyId) -> bool {
        self.entries[counter].try_add_key(key, origin, self.clock.as_ref())
    }

    #[inline(always)]
    fn build_chain<'a, 'k>(
        &'a self,
        claims: &'k [Claim],
        chain: &mut Chain<'a, 'k>,
    ) -> Result<(), Refusal> {
        for (index, claim) in claims.iter().enumerate() {
            let entry = &self.entries[claim.target.counter];
            let mut link = (entry.create_link(&claim.target)).map_err(|e| e.at_link(index))?;
            link = link.priority(claim.priority);
            if claim.timeout.is_zero() || claim.cost == 0 {
                link = link.no_wait();
            }
            if entry.holds(claim) {
                chain.push_reserve(link, claim.cost);
            } else {
                chain.push_take(link, claim.cost);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn try_acquire(&self, claims: &[Claim], quotas: &mut [Quota]) -> Result<Grant, Refusal> {
        // One key that is charged at once needs one lock, where a chain takes two.
        if let ([claim], [quota]) = (claims, &mut *quotas)
            && let Some(result) = self.entries[claim.target.counter].try_charge_key(claim, quota)
        {
            return result.map(|()| Grant::default());
        }
        self.try_acquire_chain(claims, quotas)
    }

    #[inline(never)]
    fn try_acquire_chain(&self, claims: &[Claim], quotas: &mut [Quota]) -> Result<Grant, Refusal> {
        let mut chain = Chain::new();
        self.build_chain(claims, &mut chain)?;
        Ok(self.create_grant(chain.try_acquire_with_quotas(quotas)?, claims))
    }

    #[inline(always)]
    fn create_grant(&self, lease: ChainLease<'_>, claims: &[Claim]) -> Grant {
        if (claims.iter()).any(|claim| self.entries[claim.target.counter].holds(claim)) {
            self.hold_lease(lease.into_owned(), claims)
        } else {
            Grant::default()
        }
    }

    fn hold_lease(&self, lease: ChainLease<'static>, claims: &[Claim]) -> Grant {
        let is_adaptive = |index: &usize| {
            let Target { counter, limit, .. } = &claims[*index].target;
            self.entries[*counter]
                .counter
                .get_limit(limit)
                .is_adaptive()
        };
        let claims: PerRule<_> = (0..claims.len()).filter(is_adaptive).collect();
        if claims.is_empty() {
            Grant::holding(lease)
        } else {
            Grant::holding(AdaptiveLease { lease, claims })
        }
    }

    #[inline(never)]
    fn enqueue(&self, claims: &[Claim], timeout: Duration) -> Answer {
        let mut chain = Chain::new();
        if let Err(refusal) = self.build_chain(claims, &mut chain) {
            return Answer::Ready(Err(refusal));
        }
        let mut acquire = chain.acquire().timeout(timeout);
        for (index, claim) in claims.iter().enumerate() {
            if claim.tenant != Tenant::ANONYMOUS {
                acquire = acquire.link_tenant(index, claim.tenant);
            }
        }
        // This joins the queue in the order of the calls, and refuses without allocating.
        let poll = Pin::new(&mut acquire).poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(result) = poll {
            return Answer::Ready(result.map(|lease| self.create_grant(lease, claims)));
        }
        let mut acquire = acquire.into_owned().cancel_on(&self.closed);
        for claim in claims {
            acquire = acquire.cancel_on(&self.entries[claim.target.counter].removed);
        }
        let (store, claims) = (self.clone(), PerRule::from(claims));
        Answer::Pending(Box::pin(async move {
            let result = match acquire.await {
                Ok(lease) => Ok(store.create_grant(lease, &claims)),
                Err(refusal) if refusal.reason() == Reason::Abandoned => {
                    Err(Refusal::from(Reason::Closed).at_link(refusal.link().unwrap_or(0)))
                }
                Err(refusal) => Err(refusal),
            };
            let quotas = store.read_quotas(&claims);
            Decision { result, quotas }
        }))
    }
}

fn find_earlier<'a>(entries: &'a [Entry], counter: &Counter) -> Option<&'a Entry> {
    (entries.iter()).find(|entry| counter.continues(&entry.counter))
}

impl Store for LocalStore {
    fn with_counters(&self, counters: &[Counter]) -> Result<Arc<dyn Store>, ConfigError> {
        let next = self.prepare(counters)?;
        next.replace(self);
        Ok(Arc::new(next))
    }

    #[inline(always)]
    fn acquire(&self, claims: &[Claim], mut quotas: Option<&mut PerRule<Quota>>) -> Answer {
        if self.closed.is_cancelled() {
            return Answer::Ready(Err(Refusal::from(Reason::Closed).at_link(0)));
        }
        let quota_slots = quotas.as_deref_mut().map_or(&mut [][..], |quotas| {
            claims.iter().for_each(|_| quotas.push(Quota::default()));
            &mut quotas[..]
        });
        match self.try_acquire(claims, quota_slots) {
            Err(refusal)
                if matches!(refusal.reason(), Reason::Exhausted | Reason::Paused)
                    && let Some(timeout) = Claim::combine_timeouts(claims) =>
            {
                let answer = self.enqueue(claims, timeout);
                match (quotas, &answer) {
                    (Some(quotas), Answer::Pending(_)) => quotas.clear(),
                    (Some(quotas), Answer::Ready(Ok(_))) => *quotas = self.read_quotas(claims),
                    _ => {}
                }
                answer
            }
            result => Answer::Ready(result),
        }
    }

    fn apply(
        &self,
        target: &Target,
        operation: Operation,
    ) -> StoreFuture<Result<Quota, StoreError>> {
        let result = self.entries[target.counter].apply(target, operation);
        Box::pin(std::future::ready(result))
    }

    fn get_stats(&self, counter: usize) -> CounterStats {
        self.entries[counter].read_stats()
    }

    fn close(&self) {
        self.closed.cancel();
    }
}

impl Held for ChainLease<'static> {
    fn settle(&mut self, claim: usize, actual: u64) {
        // It fails only for a claim that holds nothing.
        _ = self.settle_at(claim, actual);
    }
}

impl fmt::Debug for LocalStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counters = self.entries.iter().map(|entry| &entry.counter);
        f.debug_list().entries(counters).finish()
    }
}
