//! The limiter behind one counter of a local store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use permitbook::{
    CancelToken, Clock, ConfigError, Keyed, KeyedBuilder, Limit, Limiter, LimiterBuilder, Link,
    Quota, Reason, Refusal, Timer, WithLimit,
};
#[cfg(feature = "persist")]
use permitbook::{Snapshot, SnapshotError};

use super::history::History;
use super::key_budget::KeyBudget;
use crate::key_id::KeyId;
use crate::store::{Claim, Counter, CounterStats, LimitChoice, Operation, StoreError, Target};

const DEFAULT_MAX_KEYS: usize = 4_000_000;

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) counter: Counter,
    /// Fires when the counter is removed. The limiter stays open, since it may be restored.
    pub(super) removed: CancelToken,
    counts_leases: bool,
    limiter: Arc<AnyLimiter>,
}

pub(super) enum AnyLimiter {
    Overall {
        limiter: Limiter,
        is_overridden: AtomicBool,
        history: History,
    },
    Keyed {
        keyed: Keyed<KeyId>,
        budget: KeyBudget,
    },
}

impl AnyLimiter {
    fn from_limiter(limiter: Limiter) -> Self {
        Self::Overall {
            limiter,
            is_overridden: AtomicBool::new(false),
            history: History::default(),
        }
    }

    fn from_keyed(keyed: Keyed<KeyId>, budget: KeyBudget) -> Self {
        Self::Keyed { keyed, budget }
    }
}

pub(super) enum AnyBuilder {
    Overall(LimiterBuilder),
    Keyed(KeyedBuilder<KeyId>, KeyBudget),
}

impl AnyBuilder {
    /// The limiters are silent, since rules report their own metrics.
    pub(super) fn new(counter: &Counter, clock: Option<&SharedClock>) -> Self {
        let (limit, name) = (counter.limit.clone(), &counter.rule);
        if counter.is_keyed {
            let max_keys = counter.max_keys.unwrap_or(DEFAULT_MAX_KEYS);
            let builder = Keyed::builder(limit).name(name).max_keys(max_keys).silent();
            let builder = builder.queue(counter.queue_limit, counter.order);
            return Self::Keyed(set_clock(builder, clock), KeyBudget::new(max_keys));
        }
        let mut builder = Limiter::builder(limit).name(name).silent();
        if let Some(clock) = clock {
            builder = builder.clock(clock.clone());
        }
        Self::Overall(builder.queue(counter.queue_limit, counter.order))
    }

    pub(super) fn build(self) -> Result<AnyLimiter, ConfigError> {
        match self {
            Self::Overall(builder) => builder.build().map(AnyLimiter::from_limiter),
            Self::Keyed(builder, budget) => {
                (builder.build()).map(|keyed| AnyLimiter::from_keyed(keyed, budget))
            }
        }
    }

    #[cfg(feature = "persist")]
    pub(super) fn restore(self, snapshot: &Snapshot) -> Result<AnyLimiter, SnapshotError> {
        match self {
            Self::Overall(builder) => builder.restore(snapshot).map(AnyLimiter::from_limiter),
            Self::Keyed(builder, budget) => {
                (builder.restore(snapshot)).map(|keyed| AnyLimiter::from_keyed(keyed, budget))
            }
        }
    }
}

fn set_clock(builder: KeyedBuilder<KeyId>, clock: Option<&SharedClock>) -> KeyedBuilder<KeyId> {
    match clock {
        Some(clock) => builder.clock(clock.clone()),
        None => builder,
    }
}

fn check_counter(counter: &Counter, earlier: Option<&Counter>) -> Result<(), ConfigError> {
    let fail = |field, problem: String| {
        let problem = format!("in rule {:?}, {problem}", counter.rule);
        Err(ConfigError::new(field, problem))
    };
    counter.limit.check()?;
    for (name, limit) in &counter.tiers {
        limit.check()?;
        if !counter.is_keyed || limit.counts_leases() != counter.limit.counts_leases() {
            return fail(
                "tiers",
                format!("tier {name:?} cannot share the rule's count"),
            );
        }
    }
    let get_max_keys = |counter: &Counter| counter.max_keys.unwrap_or(DEFAULT_MAX_KEYS);
    match (earlier.map(get_max_keys), get_max_keys(counter)) {
        (Some(current), requested) if current != requested => fail(
            "max_keys",
            format!(
                "it cannot be changed at run time (current {current}, requested {requested}); \
                 rename the rule to start a new count"
            ),
        ),
        _ => Ok(()),
    }
}

/// Returns the limits of `counter` that `other` does not have.
fn subtract_limits(counter: &Counter, other: &Counter) -> Vec<Limit> {
    let list_limits = |counter: &Counter| {
        let tiers = counter.tiers.iter().map(|(_, limit)| limit.clone());
        Vec::from_iter(tiers.chain([counter.limit.clone()]))
    };
    let mut limits = list_limits(counter);
    let other_limits = list_limits(other);
    limits.retain(|limit| !other_limits.contains(limit));
    limits
}

/// Applies the new limit of each changed tier to its stored keys. Keys are told apart only by their
/// limit, so where tiers had the same one, the largest is applied until each key's next request.
fn move_tier_keys(keyed: &Keyed<KeyId>, old: &Counter, new: &Counter) {
    for old_limit in subtract_limits(old, new) {
        let had_old_limit =
            |name: &Arc<str>| old.tiers.contains(&(name.clone(), old_limit.clone()));
        let successors = new.tiers.iter().filter(|(name, _)| had_old_limit(name));
        if let Some((_, new_limit)) = successors.max_by_key(|(_, limit)| limit.capacity()) {
            keyed.move_keys(&old_limit, new_limit);
        }
    }
}

impl Entry {
    /// Shares the limiter of `earlier`, which is not changed until [`reconfigure`](Self::reconfigure).
    pub(super) fn new(
        counter: &Counter,
        earlier: Option<&Self>,
        create_limiter: impl FnOnce() -> Result<AnyLimiter, ConfigError>,
    ) -> Result<Self, ConfigError> {
        check_counter(counter, earlier.map(|earlier| &earlier.counter))?;
        let removed = earlier.map(|earlier| earlier.removed.clone());
        Ok(Self {
            counter: counter.clone(),
            removed: removed.filter(|t| !t.is_cancelled()).unwrap_or_default(),
            counts_leases: counter.limit.counts_leases(),
            limiter: match earlier {
                Some(earlier) => earlier.limiter.clone(),
                None => Arc::new(create_limiter()?),
            },
        })
    }

    pub(super) fn has_same_limiter(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.limiter, &other.limiter)
    }

    /// Changes the limiter from the settings of `earlier` to this entry's.
    pub(super) fn reconfigure(&self, earlier: &Counter) {
        let counter = &self.counter;
        let set_limit = |set: &dyn Fn(Limit) -> Result<(), ConfigError>| {
            if counter.limit != earlier.limit {
                set(counter.limit.clone()).expect("the limit is valid, and of the same kind");
            }
        };
        match &*self.limiter {
            AnyLimiter::Overall { is_overridden, .. } if is_overridden.load(Relaxed) => {}
            AnyLimiter::Overall {
                limiter, history, ..
            } => set_limit(&|limit| history.set_limit(limiter, limit)),
            AnyLimiter::Keyed { keyed, .. } => {
                set_limit(&|limit| keyed.set_limit_reversibly(limit));
                move_tier_keys(keyed, earlier, counter);
            }
        }
        let (size, order) = (counter.queue_limit, counter.order);
        if (size, order) != (earlier.queue_limit, earlier.order) {
            match &*self.limiter {
                AnyLimiter::Overall { limiter, .. } => limiter.set_queue(size, order),
                AnyLimiter::Keyed { keyed, .. } => keyed.set_queue(size, order),
            }
        }
    }

    /// Whether the permits of `claim` stay with its grant.
    #[inline]
    pub(super) fn holds(&self, claim: &Claim) -> bool {
        claim.reserves || self.counts_leases
    }

    #[inline]
    fn select_limit<'a>(&'a self, target: &'a Target) -> &'a Limit {
        match &target.limit {
            LimitChoice::Default => &self.counter.limit,
            LimitChoice::Tier(index) => &self.counter.tiers[*index].1,
            LimitChoice::Custom(limit) => limit,
        }
    }

    #[inline]
    fn pair_with_limit<'a>(&'a self, target: &'a Target) -> WithLimit<'a, KeyId> {
        WithLimit::new(&target.key, self.select_limit(target))
    }

    #[inline(always)]
    pub(super) fn create_link<'k>(&self, target: &'k Target) -> Result<Link<'_, 'k>, Refusal> {
        match (&*self.limiter, &target.limit) {
            (AnyLimiter::Keyed { keyed, .. }, _) => {
                Ok(keyed.key_with_limit(&target.key, self.select_limit(target)))
            }
            (AnyLimiter::Overall { limiter, .. }, LimitChoice::Default) => Ok(limiter.into()),
            (AnyLimiter::Overall { .. }, _) => Err(Reason::InvalidTier.into()),
        }
    }

    /// Decides `claim` without waiting, if it is for a key and holds nothing.
    #[inline(always)]
    pub(super) fn try_charge_key(
        &self,
        claim: &Claim,
        quota: &mut Quota,
    ) -> Option<Result<(), Refusal>> {
        match &*self.limiter {
            AnyLimiter::Keyed { keyed, .. } if !self.holds(claim) => {
                let key = self.pair_with_limit(&claim.target);
                let result;
                (result, *quota) = keyed.try_acquire_with_quota(&key, claim.cost);
                Some(result.map(drop).map_err(|refusal| refusal.at_link(0)))
            }
            _ => None,
        }
    }

    pub(super) fn read_quota(&self, target: &Target) -> Quota {
        match &*self.limiter {
            AnyLimiter::Overall { limiter, .. } => limiter.quota(),
            AnyLimiter::Keyed { keyed, .. } => keyed.quota(&self.pair_with_limit(target)),
        }
    }

    #[cfg(feature = "persist")]
    pub(super) fn take_snapshot(&self) -> Result<Snapshot, SnapshotError> {
        match &*self.limiter {
            AnyLimiter::Overall { limiter, .. } => limiter.snapshot(),
            AnyLimiter::Keyed { keyed, .. } => keyed.snapshot(),
        }
    }

    pub(super) fn read_stats(&self) -> CounterStats {
        let (stats, key_count) = match &*self.limiter {
            AnyLimiter::Overall { limiter, .. } => (limiter.stats(), None),
            AnyLimiter::Keyed { keyed, .. } => (keyed.stats(), Some(keyed.len())),
        };
        let queued = stats.queued;
        CounterStats { queued, key_count }
    }

    /// A key of a concurrency limit expires with its last lease, so it needs no budget.
    #[inline]
    pub(super) fn is_nearly_full(&self) -> bool {
        matches!(&*self.limiter, AnyLimiter::Keyed { keyed, budget, .. }
            if !self.counts_leases && budget.is_rationed(keyed.len()))
    }

    pub(super) fn try_add_key(
        &self,
        key: KeyId,
        origin: KeyId,
        clock: Option<&SharedClock>,
    ) -> bool {
        let AnyLimiter::Keyed { keyed, budget, .. } = &*self.limiter else {
            return true;
        };
        let limit = &self.counter.limit;
        keyed.contains_key(&key)
            || budget.try_charge(origin, keyed.len(), limit, |b| set_clock(b, clock))
    }

    pub(super) fn apply(&self, target: &Target, operation: Operation) -> Result<Quota, StoreError> {
        if let LimitChoice::Custom(limit) = &target.limit {
            limit.check().map_err(StoreError::new)?;
            if !self.counter.is_keyed || limit.counts_leases() != self.counts_leases {
                return Err(StoreError::new(Reason::InvalidTier));
            }
        }
        match &*self.limiter {
            AnyLimiter::Keyed { keyed, .. } => self.apply_to_key(keyed, target, operation)?,
            AnyLimiter::Overall {
                limiter,
                is_overridden,
                history,
            } => match operation {
                Operation::Inspect => {}
                Operation::Charge(permits) => limiter.charge(permits),
                Operation::Reset => history.reset_usage(limiter),
                Operation::Pause(duration) => limiter.pause_for(duration),
                Operation::Resume => limiter.resume(),
                Operation::Override(limit) => {
                    let next = limit.as_ref().unwrap_or(&self.counter.limit);
                    history
                        .set_limit(limiter, next.clone())
                        .map_err(StoreError::new)?;
                    is_overridden.store(limit.is_some(), Relaxed);
                }
            },
        }
        Ok(self.read_quota(target))
    }

    fn apply_to_key(
        &self,
        keyed: &Keyed<KeyId>,
        target: &Target,
        operation: Operation,
    ) -> Result<(), StoreError> {
        let (key, key_with_limit) = (&target.key, &self.pair_with_limit(target));
        match operation {
            Operation::Inspect => {}
            Operation::Charge(n) => keyed.charge(key_with_limit, n).map_err(StoreError::new)?,
            Operation::Reset => keyed.reset(key),
            Operation::Pause(time) => keyed.pause_key_for(key, time).map_err(StoreError::new)?,
            Operation::Resume => keyed.resume_key(key),
            Operation::Override(Some(limit)) => {
                keyed.set_key_limit(key, limit).map_err(StoreError::new)?;
            }
            Operation::Override(None) => _ = keyed.remove_key_limit(key_with_limit),
        }
        Ok(())
    }
}

/// Lets all the limiters of a store use the one clock that it was given.
#[derive(Clone)]
pub(super) struct SharedClock(pub(super) Arc<dyn Clock>);

impl Clock for SharedClock {
    fn now(&self) -> Duration {
        self.0.now()
    }

    fn unix_time(&self) -> Duration {
        self.0.unix_time()
    }

    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        self.0.wake_at(deadline, waker)
    }
}
