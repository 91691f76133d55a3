//! The contract between a rule set and the store that keeps its counts.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use std::{error, fmt};

use permitbook::{ConfigError, Limit, Order, Outcome, Quota, Refusal, Tenant};
use smallvec::SmallVec;

use crate::KeyId;

/// A list with an item for each of a request's rules. Up to three need no allocation.
pub type PerRule<T> = SmallVec<T, 3>;

/// A result that a store delivers later.
pub type StoreFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Keeps the counts for a list of [`Counter`]s, in memory or elsewhere.
///
/// No method may block. A remote store sends [`apply`](Self::apply), [`Held::settle`] and the drop
/// of a [`Held`] in the background, in the order of the calls, whether or not a result is awaited.
pub trait Store: Send + Sync + 'static {
    /// Returns the store that serves `counters`. It is called for the first rules, and then on the
    /// returned store for each change of rules.
    ///
    /// A counter that [continues](Counter::continues) an earlier one keeps its usage and waiters,
    /// under the new settings. The waiters of any other earlier counter are refused as `Closed`.
    ///
    /// # Errors
    /// If a counter has a setting that the store cannot enforce, or the counters cannot be acquired
    /// together. Nothing may have changed then.
    fn with_counters(&self, counters: &[Counter]) -> Result<Arc<dyn Store>, ConfigError>;

    /// Acquires all of `claims` or none. There is at least one, and each has its own counter.
    ///
    /// A refusal gives the index of its claim with [`Refusal::at_link`]. A claim that may not wait
    /// is refused as `Exhausted` or `Paused`, also beside claims that may. A store that cannot
    /// decide refuses as `Unavailable`. Dropping a pending answer cancels the request.
    ///
    /// `quotas` is empty. With a ready answer, the store adds what remains for each claim, in
    /// order, or nothing if it does not know. `None` means that the caller has no use for them.
    fn acquire(&self, claims: &[Claim], quotas: Option<&mut PerRule<Quota>>) -> Answer;

    /// Applies `operation` to one key, and returns the key's quota afterwards.
    fn apply(
        &self,
        target: &Target,
        operation: Operation,
    ) -> StoreFuture<Result<Quota, StoreError>>;

    /// Returns what this process knows of the counter at index `counter`.
    fn get_stats(&self, counter: usize) -> CounterStats;

    /// Refuses this process's waiters and every later request as `Closed`, also on the stores that
    /// came from this one or preceded it. Grants stay valid.
    fn close(&self);
}

/// One count for each key: that of a rule, or of a tier that is a separate pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Counter {
    /// The rule's name.
    pub rule: Arc<str>,
    /// The name of the tier, if this is a separate pool.
    pub pool: Option<Arc<str>>,
    /// The limit of [`LimitChoice::Default`].
    pub limit: Limit,
    /// The names and limits of the tiers that share each key's count. They are concurrency limits
    /// if `limit` is one, and otherwise timed.
    pub tiers: Vec<(Arc<str>, Limit)>,
    /// False for an overall rule, whose only key is [`KeyId::OVERALL`].
    pub is_keyed: bool,
    /// How many permits may be waited for on each key.
    pub queue_limit: u64,
    /// The order in which waiters are served.
    pub order: Order,
    /// The share of each limit that claims of priority 0 must leave available. See [`Headroom`].
    ///
    /// [`Headroom`]: permitbook::Headroom
    pub headroom: f64,
    /// The maximum number of keys, if the rule sets one.
    pub max_keys: Option<usize>,
    /// What a remote store answers during an outage, if the rule sets it.
    pub on_outage: Option<OnOutage>,
}

impl Counter {
    /// A keyed counter with no tier and no queue.
    pub fn new(rule: impl Into<Arc<str>>, limit: Limit) -> Self {
        Self {
            rule: rule.into(),
            pool: None,
            limit,
            tiers: Vec::new(),
            is_keyed: true,
            queue_limit: 0,
            order: Order::OldestFirst,
            headroom: 0.0,
            max_keys: None,
            on_outage: None,
        }
    }

    /// Returns the limit that `choice` selects.
    #[inline]
    pub fn get_limit<'a>(&'a self, choice: &'a LimitChoice) -> &'a Limit {
        match choice {
            LimitChoice::Default => &self.limit,
            LimitChoice::Tier(index) => &self.tiers[*index].1,
            LimitChoice::Custom(limit) => limit,
        }
    }

    /// Whether this is `earlier` again after a change of rules, perhaps with other settings.
    /// A change between concurrency and a timed limit, or overall and keyed, starts a new count.
    pub fn continues(&self, earlier: &Counter) -> bool {
        (&self.rule, &self.pool, self.is_keyed) == (&earlier.rule, &earlier.pool, earlier.is_keyed)
            && self.limit.counts_leases() == earlier.limit.counts_leases()
    }
}

/// What a rule answers when its remote store does not.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum OnOutage {
    /// Refuse as `Unavailable`.
    Refuse,
    /// Grant.
    Allow,
    /// Decide in this process, by this share of each limit. It is above 0 and at most 1.
    LocalShare(f64),
}

/// Which limit applies to a key's count. A key keeps its usage when this changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum LimitChoice {
    /// [`Counter::limit`].
    #[default]
    Default,
    /// The limit at this index of [`Counter::tiers`].
    Tier(usize),
    /// A limit that came with the request. One that the store cannot apply is `InvalidTier`.
    Custom(Arc<Limit>),
}

/// One key of one counter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Target {
    /// The counter's index in the list that [`Store::with_counters`] was given.
    pub counter: usize,
    /// The key.
    pub key: KeyId,
    /// The limit that applies, unless the key has an [override](Operation::Override).
    pub limit: LimitChoice,
}

impl Target {
    /// A key under the counter's default limit.
    pub fn new(counter: usize, key: KeyId) -> Self {
        Self {
            counter,
            key,
            limit: LimitChoice::Default,
        }
    }
}

/// What one request asks of one counter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// The counter and key.
    pub target: Target,
    /// The permits requested. Zero is a probe, which never waits.
    pub cost: u64,
    /// Whether a timed limit holds the permits in the [`Grant`] until they are settled, instead of
    /// charging them now. A concurrency limit always holds them.
    pub reserves: bool,
    /// How long the request may wait: zero to refuse at once, and [`Duration::MAX`] for no limit.
    pub timeout: Duration,
    /// A higher one passes the waiters of a lower one, and evicts them from a full queue.
    pub priority: u8,
    /// The waiting tenants of one priority share the permits, at least within each process.
    pub tenant: Tenant,
}

impl Claim {
    /// A claim that is charged at once, and does not wait.
    pub fn new(target: Target, cost: u64) -> Self {
        Self {
            target,
            cost,
            reserves: false,
            timeout: Duration::ZERO,
            priority: 0,
            tenant: Tenant::ANONYMOUS,
        }
    }

    /// Whether `quota` has too few permits for this claim.
    #[inline]
    pub fn exceeds(&self, quota: &Quota) -> bool {
        quota.remaining < self.cost.max(1)
    }

    /// Returns the timeout of a whole request: the shortest of the claims that may wait, if any may.
    #[inline]
    pub fn combine_timeouts(claims: &[Claim]) -> Option<Duration> {
        let timeouts = claims.iter().map(|claim| claim.timeout);
        timeouts.filter(|timeout| !timeout.is_zero()).min()
    }
}

/// Something to do to one key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Operation {
    /// Changes nothing.
    Inspect,
    /// Counts these permits as used, even beyond the limit. A concurrency limit ignores it.
    Charge(u64),
    /// Clears the usage and any lock-out. Leases and reservations stay counted, and a pause goes on.
    Reset,
    /// Grants nothing for this long. It never shortens a pause.
    Pause(Duration),
    /// Ends a pause.
    Resume,
    /// Applies this limit in place of any [`LimitChoice`], until it is overridden with `None`.
    Override(Option<Limit>),
}

/// The result of [`Store::acquire`].
#[must_use]
pub enum Answer {
    /// Decided without waiting.
    Ready(Result<Grant, Refusal>),
    /// To be awaited.
    Pending(StoreFuture<Decision>),
}

/// The result of a request that could not be decided at once.
#[derive(Debug)]
pub struct Decision {
    /// The grant or refusal.
    pub result: Result<Grant, Refusal>,
    /// What remains for each claim, in order. It is empty if the store does not know.
    pub quotas: PerRule<Quota>,
}

/// What a process knows of one counter, over all its keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CounterStats {
    /// Permits that this process's requests are waiting for.
    pub queued: u64,
    /// The number of keys, if the store knows it.
    pub key_count: Option<usize>,
}

/// Why an [`Operation`] failed. The message has no key in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreError(String);

impl StoreError {
    /// An error with the message of `cause`.
    pub fn new(cause: impl fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for StoreError {}

/// Permits that a store holds for one request. Dropping it releases the concurrency permits, and
/// charges each unsettled reservation its estimate.
pub trait Held: Send + Sync + 'static {
    /// Ends the hold of the claim at index `claim`: a reservation is charged `actual`, and
    /// concurrency permits are released. It is called at most once for each claim that holds.
    fn settle(&mut self, claim: usize, actual: u64);

    /// Releases the permits of the claims on adaptive limits, with `outcome`. Only the first call
    /// has an effect. The default does nothing, for a store that has no adaptive limits.
    fn report(&mut self, _outcome: Outcome) {}
}

/// What a granted request keeps. The default keeps nothing, for claims that were all charged.
#[derive(Default)]
pub struct Grant(Option<Box<dyn Held>>);

impl Grant {
    /// A grant that keeps `held` until it is dropped.
    pub fn holding(held: impl Held) -> Self {
        Self(Some(Box::new(held)))
    }

    /// Whether it holds nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Calls [`Held::report`].
    #[inline]
    pub fn report(&mut self, outcome: Outcome) {
        if let Some(held) = &mut self.0 {
            held.report(outcome);
        }
    }

    /// Calls [`Held::settle`].
    pub fn settle(&mut self, claim: usize, actual: u64) {
        if let Some(held) = &mut self.0 {
            held.settle(claim, actual);
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let holds = !self.is_empty();
        f.debug_struct("Grant").field("holds", &holds).finish()
    }
}
