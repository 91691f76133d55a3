//! The store that puts a layer's rules in Redis.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use permitbook::{ConfigError, Limit, Quota, Reason, Refusal};
use permitbook_policy::KeyId;
use permitbook_policy::store::{
    Answer, Claim, Counter, CounterStats, Decision, Grant, Held, LimitChoice, OnOutage, Operation,
    PerRule, Store, StoreError, StoreFuture, Target,
};

use crate::chain::check_atomic;
use crate::client::Redis;
use crate::counter::{self, Key, Settings};
use crate::key::Keyspace;
use crate::lease::SharedLease;
use crate::limiter::SharedLimiter;
use crate::outage::{Outage, Policy};
use crate::request::{Link, Request};
use crate::script::ScriptLimit;
use crate::stats::SharedStats;
use crate::{Error, Few, lock};

type OutagePolicy = dyn Fn(&str) -> Outage + Send + Sync;
type SharedCounters = Arc<[SharedCounter]>;

/// Shares the rules of a server or client layer with every process that has the same store name.
///
/// A request's shared rules are taken in one atomic step. Rules marked `local` stay in the process.
///
/// ```
/// use permitbook_http::{Key, Rule, ServerLimitLayer};
/// use permitbook_redis::{Redis, RedisStore};
///
/// let redis = Redis::server("redis://127.0.0.1").build()?;
/// let layer = ServerLimitLayer::builder()
///     .rule(Rule::new("per-client", Key::address(), "100/min".parse()?))
///     .store(RedisStore::new(&redis, "api"))
///     .build()?;
/// # Ok::<(), permitbook::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct RedisStore {
    redis: Redis,
    name: String,
    slots: Slots,
    outage: Arc<OutagePolicy>,
    lease_life: Option<Duration>,
    /// In the order of the layer's counters.
    counters: SharedCounters,
    /// Shared by the stores of one layer's successive rules. `None` until it has any.
    layer: Option<Arc<Mutex<LayerState>>>,
    /// The counters that were last configured, for the user's copy of the store to read.
    latest: Arc<Mutex<SharedCounters>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Slots {
    Unspecified,
    SameKey,
    Pinned,
}

struct SharedCounter {
    counter: Counter,
    limiter: SharedLimiter,
}

#[derive(Default)]
struct LayerState {
    counters: SharedCounters,
    is_closed: bool,
}

impl RedisStore {
    /// A store for one layer. `name` keeps its counts apart from those of other layers and services.
    pub fn new(redis: &Redis, name: &str) -> Self {
        Self {
            redis: redis.clone(),
            name: name.to_owned(),
            slots: Slots::Unspecified,
            outage: Arc::new(|_| Outage::Refuse),
            lease_life: None,
            counters: Arc::default(),
            layer: None,
            latest: Arc::default(),
        }
    }

    /// What each rule, by its name, answers when Redis does not. By default all refuse, with a 503.
    ///
    /// It is called again for each change of rules. A rule's own `on_outage` takes precedence.
    #[must_use]
    pub fn on_outage(mut self, of_rule: impl Fn(&str) -> Outage + Send + Sync + 'static) -> Self {
        self.outage = Arc::new(of_rule);
        self
    }

    /// The [life of a lease](crate::SharedLimiterBuilder::lease_life) or reservation.
    #[must_use]
    pub fn lease_life(mut self, life: Duration) -> Self {
        self.lease_life = Some(life);
        self
    }

    /// On a cluster, keeps every key of every rule in one slot, so that rules with different keys
    /// can be taken together. One node then carries the whole layer.
    #[must_use]
    pub fn pin(mut self) -> Self {
        self.slots = Slots::Pinned;
        self
    }

    /// On a cluster, promises that all the shared rules give a request the same key, so that they
    /// need no pin. A request for which they don't is `Unavailable`.
    #[must_use]
    pub fn same_key(mut self) -> Self {
        self.slots = Slots::SameKey;
        self
    }

    /// This process's counters for a shared rule, over all its tiers. Keep a clone of the store
    /// that the layer was given, to read them.
    pub fn stats(&self, rule: &str) -> Option<SharedStats> {
        let latest = lock(&self.latest).clone();
        let tiers = latest.iter().filter(|shared| *shared.counter.rule == *rule);
        tiers.map(|shared| shared.limiter.stats()).reduce(add_stats)
    }

    /// Returns the stored name of a rule, or of one of its tiers.
    fn format_name(&self, rule: &str, tier: Option<&str>) -> String {
        let escape = |part: &str| part.replace('%', "%25").replace('/', "%2F");
        let parts = [&self.name, rule].into_iter().chain(tier);
        parts.map(escape).collect::<Vec<_>>().join("/")
    }

    fn build_limiter(&self, counter: &Counter) -> Result<SharedLimiter, ConfigError> {
        if counter.max_keys.is_some() {
            let problem = "Redis's memory bounds the keys of a shared rule; remove the setting, or make the rule `local`";
            return Err(ConfigError::new("max_keys", problem));
        }
        let name = self.format_name(&counter.rule, counter.pool.as_deref());
        let mut builder = SharedLimiter::builder(&self.redis, &name, counter.limit.clone())
            .queue(counter.queue_limit, counter.order)
            .headroom(counter.headroom)
            .on_outage(
                counter
                    .on_outage
                    .map_or_else(|| (self.outage)(&counter.rule), |_| Outage::Refuse),
            );
        // The label that the rule would have in memory.
        builder.label = Some(
            [&counter.rule]
                .into_iter()
                .chain(&counter.pool)
                .map(|part| &**part)
                .collect::<Vec<_>>()
                .join("/"),
        );
        builder.overall_key = KeyId::OVERALL.to_bytes().into();
        let group = (self.slots == Slots::Pinned).then_some(&*self.name);
        if let Some(group) = group {
            builder = builder.pin(group);
        }
        if let Some(life) = self.lease_life {
            builder = builder.lease_life(life);
        }
        let limiter = builder.build()?;

        let mut settings = limiter.counter.lock_state().settings.clone();
        if !counter.tiers.is_empty() {
            settings.limit = Arc::new(convert_tier_limit(&limiter, &counter.limit)?);
        }
        for (tier, limit) in &counter.tiers {
            let name = self.format_name(&counter.rule, Some(tier));
            let space = Keyspace::new(&self.redis.prefix, &name, limit.counts_leases(), group);
            let mut limit = convert_tier_limit(&limiter, limit)?;
            limit.tier_space = Some(Arc::new(space));
            settings.tiers.push((tier.clone(), Arc::new(limit)));
        }
        settings.policy = match counter.on_outage {
            None => settings.policy,
            Some(OnOutage::Refuse) => Policy::Refuse,
            Some(OnOutage::Allow) => Policy::Allow,
            Some(OnOutage::LocalShare(share)) => Policy::Share(share),
            Some(other) => {
                return Err(ConfigError::new(
                    "on_outage",
                    format!("{other:?} is not supported"),
                ));
            }
        };
        limiter.counter.lock_state().settings = settings;
        Ok(limiter)
    }

    fn check_slots(&self, counters: &[SharedCounter]) -> Result<(), ConfigError> {
        let rules: Vec<_> = counters
            .iter()
            .filter(|shared| shared.counter.pool.is_none())
            .collect();
        let keyed_count = rules
            .iter()
            .filter(|shared| shared.counter.is_keyed)
            .count();
        let same_key =
            keyed_count == 0 || (keyed_count == rules.len() && self.slots == Slots::SameKey);
        let limiters: Vec<_> = rules.iter().map(|shared| &shared.limiter).collect();
        match check_atomic(&limiters, same_key) {
            _ if limiters.is_empty() => Ok(()),
            Err(error) if error.field() == "pin" => Err(ConfigError::new(
                "store",
                "on a cluster, one step cannot take rules whose keys lie in different slots; call \
                 `RedisStore::pin`, or `RedisStore::same_key` if all the shared rules have the same key",
            )),
            checked => checked,
        }
    }

    fn get_key(&self, target: &Target) -> Result<Key, ConfigError> {
        let SharedCounter { counter, limiter } = &self.counters[target.counter];
        let choice = match &target.limit {
            LimitChoice::Default => counter::LimitChoice::Default,
            LimitChoice::Tier(index) => counter::LimitChoice::Tier(counter.tiers[*index].0.clone()),
            LimitChoice::Custom(limit) => {
                counter::LimitChoice::Custom(convert_tier_limit(limiter, limit)?.into())
            }
        };
        Ok(limiter.counter.get_key(&target.key.to_bytes(), choice))
    }

    fn create_links(&self, claims: &[Claim]) -> Result<Few<Link>, Refusal> {
        let needs_same_key =
            self.slots == Slots::SameKey && self.redis.dispatcher.connection.is_cluster();
        let create_link = |(index, claim): (usize, &Claim)| {
            let refuse = |reason| Refusal::from(reason).at_link(index);
            if needs_same_key && claim.target.key != claims[0].target.key {
                let cause = "`RedisStore::same_key` was called, but a request has different keys; call `pin` instead";
                self.redis
                    .dispatcher
                    .health
                    .record_error(&Error::permanent(cause));
                return Err(refuse(Reason::Unavailable));
            }
            let key = self
                .get_key(&claim.target)
                .map_err(|_| refuse(Reason::InvalidTier))?;
            let mut link = self.counters[claim.target.counter]
                .limiter
                .create_link(key, claim.cost);
            (link.reserves, link.may_wait) = (claim.reserves, !claim.timeout.is_zero());
            (link.class.priority, link.class.tenant) = (claim.priority, claim.tenant);
            Ok(link)
        };
        claims.iter().enumerate().map(create_link).collect()
    }
}

/// A key changes tier with a request, so its usage is converted as of that call, as in memory.
fn convert_tier_limit(limiter: &SharedLimiter, limit: &Limit) -> Result<ScriptLimit, ConfigError> {
    let mut limit = limiter.counter.convert_limit(limit)?;
    limit.changed_at = Some(Duration::MAX);
    Ok(limit)
}

/// Gives `limiter`, which keeps its waiters and its statistics, the settings of `replacement`.
fn reconfigure(limiter: &SharedLimiter, replacement: &SharedLimiter) {
    let Settings {
        limit,
        tiers,
        queue,
        headroom,
        policy,
    } = replacement.counter.lock_state().settings.clone();
    let now = limiter.counter.dispatcher.time.now();
    let mut state = limiter.counter.lock_state();
    let current = &state.settings.limit;
    let changed_at = if current.source == limit.source {
        current.changed_at
    } else {
        Some(now)
    };
    let mut limit = ScriptLimit::clone(&limit);
    limit.changed_at = limit.changed_at.or(changed_at);
    let limit = Arc::new(limit);
    state.settings = Settings {
        limit,
        tiers,
        queue,
        headroom,
        policy,
    };
    drop(state);
    limiter.queues.notify_all();
}

impl Store for RedisStore {
    fn with_counters(&self, counters: &[Counter]) -> Result<Arc<dyn Store>, ConfigError> {
        let share = |counter: &Counter| {
            let limiter = self.build_limiter(counter).map_err(|error| {
                ConfigError::new(
                    error.field(),
                    format!("rule {:?} cannot be shared: {error}", counter.rule),
                )
            })?;
            let counter = counter.clone();
            Ok(SharedCounter { counter, limiter })
        };
        let mut counters = counters
            .iter()
            .map(share)
            .collect::<Result<Vec<_>, ConfigError>>()?;
        self.check_slots(&counters)?;

        let layer = self.layer.clone().unwrap_or_default();
        let mut state = lock(&layer);
        for old in &*state.counters {
            match counters
                .iter_mut()
                .find(|new| new.counter.continues(&old.counter))
            {
                Some(new) => {
                    reconfigure(&old.limiter, &new.limiter);
                    new.limiter = old.limiter.clone();
                }
                None => old.limiter.close(),
            }
        }
        if state.is_closed {
            counters.iter().for_each(|new| new.limiter.close());
        }
        state.counters = counters.into();
        *lock(&self.latest) = state.counters.clone();
        Ok(Arc::new(Self {
            counters: state.counters.clone(),
            layer: Some(layer.clone()),
            ..self.clone()
        }))
    }

    fn acquire(&self, claims: &[Claim], quotas: Option<&mut PerRule<Quota>>) -> Answer {
        let links = match self.create_links(claims) {
            Ok(links) => links,
            Err(refusal) => return Answer::Ready(Err(refusal)),
        };
        let holds = (links.iter()).any(|link| link.reserves || link.holds());
        let timeout = Claim::combine_timeouts(claims);
        let mut request = Request::chain(links);
        if quotas.is_some() {
            request.request_quotas();
        }
        Answer::Pending(Box::pin(async move {
            let to_grant = |lease| {
                if holds {
                    Grant::holding(lease)
                } else {
                    Grant::default()
                }
            };
            Decision {
                result: request.decide(timeout).await.map(to_grant),
                quotas: request.get_quotas().into(),
            }
        }))
    }

    fn apply(
        &self,
        target: &Target,
        operation: Operation,
    ) -> StoreFuture<Result<Quota, StoreError>> {
        let limiter = self.counters[target.counter].limiter.clone();
        let sent = self
            .get_key(target)
            .map_err(StoreError::new)
            .and_then(|key| {
                let result = match operation {
                    Operation::Inspect => std::future::ready(Ok(())).boxed(),
                    Operation::Charge(permits) => key.charge(permits).boxed(),
                    Operation::Reset => key.reset().boxed(),
                    Operation::Pause(duration) => key.pause(duration).boxed(),
                    Operation::Resume => key.resume().boxed(),
                    Operation::Override(limit) => key.set_override(limit.as_ref()).boxed(),
                    other => return Err(StoreError::new(format!("{other:?} is not supported"))),
                };
                Ok((key, result))
            });
        Box::pin(async move {
            let (key, result) = sent?;
            result.await.map_err(StoreError::new)?;
            limiter.fetch_quota(key).await.map_err(StoreError::new)
        })
    }

    fn get_stats(&self, counter: usize) -> CounterStats {
        let mut stats = CounterStats::default();
        stats.queued = self.counters[counter].limiter.stats().queued;
        stats
    }

    fn close(&self) {
        if let Some(layer) = &self.layer {
            let mut state = lock(layer);
            state.is_closed = true;
            state
                .counters
                .iter()
                .for_each(|shared| shared.limiter.close());
        }
    }
}

impl Held for SharedLease {
    fn settle(&mut self, claim: usize, actual: u64) {
        drop(self.settle_at(claim, actual));
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

fn add_stats(a: SharedStats, b: SharedStats) -> SharedStats {
    SharedStats {
        queued: a.queued.saturating_add(b.queued),
        granted: a.granted + b.granted,
        refused: a.refused + b.refused,
        unanswered: a.unanswered + b.unanswered,
        granted_unanswered: a.granted_unanswered + b.granted_unanswered,
    }
}
