//! Rules that are validated and compiled for use.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use permitbook::{Clock, ConfigError, Limit};

use crate::composite_store::CompositeStore;
use crate::counters::{CompiledCounter, Counters};
use crate::key::{Key, RequestReader};
use crate::matcher::Matcher;
use crate::rejection::Rejection;
use crate::request::Protocol;
use crate::routes::RouteIndex;
use crate::rule::{Rule, RuleLimit, is_same_name};
use crate::stats::{RuleState, RuleStats};
use crate::store::{Counter, LimitChoice};

/// The request type of the frontend `F`.
pub(crate) type RequestOf<'a, F> = <<F as Frontend>::Protocol as Protocol>::Request<'a>;

/// What an adapter, such as a tower layer, keeps with each set of rules.
pub trait Frontend: Send + Sync + Sized + 'static {
    /// The protocol of its rules.
    type Protocol: Protocol;

    /// Whether it sends the requests. A client waits by default, reads no quotas, and holds a
    /// request's permits until its [`Permit`](crate::Permit) is finished.
    const IS_CLIENT: bool = false;

    /// Returns this frontend, with whatever it can precompute for a new set of rules.
    #[must_use]
    fn for_rules(
        &self,
        rules: &[CompiledRule<Self::Protocol>],
        counters: &[CompiledCounter],
    ) -> Self;

    /// Returns the advice to log when a rule needs a client address, and a request has none.
    fn missing_address_hint(&self) -> &str {
        ""
    }

    /// Called for each request that a rule rejects, or that a shadow rule would reject.
    fn report(
        &self,
        _build_rejection: impl FnOnce() -> Rejection,
        _request: &<Self::Protocol as Protocol>::Request<'_>,
    ) {
    }
}

/// The frontend of a server that keeps nothing with its rules.
#[derive(Clone, Copy, Debug)]
pub struct NoFrontend<P>(PhantomData<P>);

impl<P> NoFrontend<P> {
    /// Creates the frontend.
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

impl<P> Default for NoFrontend<P> {
    fn default() -> Self {
        Self::new()
    }
}

impl<P: Protocol> Frontend for NoFrontend<P> {
    type Protocol = P;

    fn for_rules(&self, _: &[CompiledRule<P>], _: &[CompiledCounter]) -> Self {
        *self
    }
}

/// The settings that apply to all rules.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) ipv6_prefix: u8,
    pub(crate) shadows_all: bool,
    pub(crate) shows_keys: bool,
}

/// What a rule does with the requests of one tier.
#[derive(Clone)]
pub(crate) enum Action {
    Count(usize, LimitChoice),
    Deny,
    Allow,
}

/// One [`Rule`] of a [`RuleSet`].
pub struct CompiledRule<P: Protocol> {
    pub(crate) rule: Rule<P>,
    pub(crate) matcher: Matcher,
    pub(crate) is_shadow: bool,
    pub(crate) has_unbounded_keys: bool,
    pub(crate) timeout: Duration,
    pub(crate) default_action: Action,
    /// In the order of the rule's tiers.
    pub(crate) tier_actions: Vec<Action>,
    pub(crate) counter_indices: std::ops::Range<usize>,
    pub(crate) state: Arc<RuleState>,
}

impl<P: Protocol> CompiledRule<P> {
    /// The rule as it was given.
    pub fn rule(&self) -> &Rule<P> {
        &self.rule
    }
}

/// The rules in force at one time. A request is decided by one set.
pub struct RuleSet<F: Frontend> {
    frontend: F,
    /// Enforced before shadow, and within each, local before shared.
    pub(crate) rules: Vec<CompiledRule<F::Protocol>>,
    pub(crate) counters: Arc<Counters>,
    pub(crate) routes: RouteIndex,
    pub(crate) options: Options,
    pub(crate) reads_paths: bool,
    /// Whether every grant needs its claims afterwards.
    pub(crate) keeps_claims: bool,
    #[cfg(feature = "metrics")]
    pub(crate) metrics: crate::metrics::GrantSeries,
}

impl<F: Frontend> RuleSet<F> {
    /// Returns a set without rules, from which to [compile](Self::compile) the first.
    pub(crate) fn empty(frontend: F, store: CompositeStore, options: Options) -> Self {
        let counters = Counters {
            store,
            ..Counters::default()
        };
        Self::assemble(frontend, Vec::new(), counters, options)
    }

    /// The clock of the local rules.
    pub fn clock(&self) -> &dyn Clock {
        self.counters.store.local.clock()
    }

    fn assemble(
        frontend: F,
        rules: Vec<CompiledRule<F::Protocol>>,
        counters: Counters,
        options: Options,
    ) -> Self {
        let matchers = || rules.iter().map(|rule| &rule.matcher);
        Self {
            frontend,
            routes: RouteIndex::new(matchers().map(|m| (&m.routes[..], m.requires_route()))),
            reads_paths: matchers().any(|matcher| matcher.reads_path),
            keeps_claims: F::IS_CLIENT || !counters.settled_rules.is_empty(),
            #[cfg(feature = "metrics")]
            metrics: crate::metrics::GrantSeries::new(&counters.list, |i| rules[i].is_shadow),
            counters: Arc::new(counters),
            rules,
            options,
        }
    }

    /// The frontend, as it was prepared for these rules.
    #[inline]
    pub fn frontend(&self) -> &F {
        &self.frontend
    }

    /// The rules, in the order in which they are evaluated.
    pub fn rules(&self) -> &[CompiledRule<F::Protocol>] {
        &self.rules
    }

    /// The counters, which claims refer to by index.
    pub fn counters(&self) -> &[CompiledCounter] {
        &self.counters.list
    }

    #[inline]
    pub(crate) fn create_reader<'r, 'a>(
        &self,
        request: &'r RequestOf<'a, F>,
    ) -> RequestReader<'r, 'a, F::Protocol> {
        RequestReader::new(request, self.options.ipv6_prefix, F::IS_CLIENT)
    }

    pub(crate) fn find_rule(&self, name: &str) -> Result<&CompiledRule<F::Protocol>, ConfigError> {
        (self.rules.iter())
            .find(|compiled| is_same_name(&compiled.rule.name, name.trim()))
            .ok_or_else(|| ConfigError::new("name", format!("there is no rule {name:?}")))
    }

    pub(crate) fn read_stats(&self, rule: &CompiledRule<F::Protocol>) -> RuleStats {
        let mut stats = RuleStats {
            rejected: rule.state.rejected.load(Relaxed),
            would_reject: rule.state.would_reject.load(Relaxed),
            unavailable: rule.state.unavailable.load(Relaxed),
            ..RuleStats::default()
        };
        for counter in rule.counter_indices.clone() {
            let counter_stats = self.counters.store.get_stats(counter);
            stats.queued = stats.queued.saturating_add(counter_stats.queued);
            stats.key_count = stats.key_count.or(counter_stats.key_count);
        }
        stats
    }

    /// Returns the set that follows this one, and changes the stores to match. After an error,
    /// nothing has changed.
    pub(crate) fn compile(&self, mut rules: Vec<Rule<F::Protocol>>) -> Result<Self, ConfigError> {
        check_together::<F>(&rules)?;
        let store = &self.counters.store;
        let is_shared = |rule: &Rule<F::Protocol>| {
            store.shared.is_some() && !rule.is_local && !rule.is_adaptive()
        };
        rules.sort_by_key(is_shared);
        let mut list = Vec::new();
        let mut compiled = Vec::new();
        let mut local_count = 0;
        for rule in rules {
            let is_local = !is_shared(&rule);
            compiled.push(self.compile_rule(rule, &mut list)?);
            if is_local {
                local_count = list.len();
            }
        }
        compiled.sort_by_key(|rule| rule.is_shadow);
        for (rule_index, rule) in compiled.iter().enumerate() {
            for counter in &mut list[rule.counter_indices.clone()] {
                counter.rule_index = rule_index;
            }
        }

        let frontend = self.frontend.for_rules(&compiled, &list);
        let counters: Vec<_> = list.iter().map(|c| c.counter.clone()).collect();
        let (local, shared) = counters.split_at(local_count);
        let settled_rules = compiled.iter().map(|c| &c.rule).filter(|r| r.settles_later);
        let counters = Counters {
            settled_rules: settled_rules.map(|rule| rule.name.clone()).collect(),
            store: store.with_counters(local, shared)?,
            list,
        };
        Ok(Self::assemble(frontend, compiled, counters, self.options))
    }

    /// Adds the rule's counters to `list`: one for a keyed rule, and one for each pool otherwise.
    fn compile_rule(
        &self,
        rule: Rule<F::Protocol>,
        list: &mut Vec<CompiledCounter>,
    ) -> Result<CompiledRule<F::Protocol>, ConfigError> {
        let matcher = rule.validate()?;
        if F::IS_CLIENT && matcher.reads_address {
            return Err(rule.build_error("addresses", "a client has no peer address"));
        }
        let is_shadow = rule.is_shadow || self.options.shadows_all;
        let is_keyed = !rule.key.is_overall();
        let earlier = self.find_rule(&rule.name);
        let state = earlier.map_or_else(|_| Arc::default(), |earlier| earlier.state.clone());
        let (queue_limit, timeout) = match rule.queue {
            Some(queue) => queue,
            None if F::IS_CLIENT => (u64::MAX, Duration::MAX),
            None => (0, Duration::ZERO),
        };
        let create_counter = |pool: Option<&Arc<str>>, limit: &Limit| CompiledCounter {
            counter: Counter {
                pool: pool.filter(|_| !is_keyed).cloned(),
                is_keyed,
                queue_limit,
                order: rule.order,
                headroom: rule.scheduling.headroom,
                max_keys: rule.max_keys.filter(|_| is_keyed),
                on_outage: rule.on_outage,
                ..Counter::new(rule.name.clone(), limit.clone())
            },
            rule_index: 0,
            counts_leases: limit.counts_leases(),
            reserves: F::IS_CLIENT
                || limit.counts_leases()
                || rule.settles_later
                || rule.statuses.defers_charge(),
            settles_later: rule.settles_later,
            is_pausable: !rule.ignores_pauses && !is_shadow,
            is_visible: !rule.is_hidden && !is_shadow,
            statuses: rule.statuses.clone(),
            state: state.clone(),
        };
        let first_index = list.len();
        let mut compile_action = |tier: Option<&Arc<str>>, limit: &RuleLimit| {
            let limit = match limit {
                RuleLimit::Counted(limit) => limit,
                RuleLimit::Deny => return Action::Deny,
                RuleLimit::Unlimited => return Action::Allow,
            };
            if !is_keyed || list.len() == first_index {
                list.push(create_counter(tier, limit));
            }
            let index = list.len() - 1;
            let Some(name) = tier.filter(|_| is_keyed) else {
                return Action::Count(index, LimitChoice::Default);
            };
            let tiers = &mut list[index].counter.tiers;
            tiers.push((name.clone(), limit.clone()));
            Action::Count(index, LimitChoice::Tier(tiers.len() - 1))
        };
        let default_action = compile_action(None, &rule.limit);
        let tiers = rule.tiers.iter();
        let tier_actions = (tiers.map(|(name, limit)| compile_action(Some(name), limit))).collect();
        Ok(CompiledRule {
            has_unbounded_keys: !F::IS_CLIENT && rule.key.is_unbounded(),
            timeout: if is_shadow { Duration::ZERO } else { timeout },
            counter_indices: first_index..list.len(),
            rule,
            matcher,
            is_shadow,
            default_action,
            tier_actions,
            state,
        })
    }
}

fn check_together<F: Frontend>(rules: &[Rule<F::Protocol>]) -> Result<(), ConfigError> {
    // An empty or misread file must not remove every limit.
    if rules.is_empty() {
        return Err(ConfigError::new("rules", "there must be at least one rule"));
    }
    for (index, rule) in rules.iter().enumerate() {
        // Clients compare the names in the headers without case.
        if (rules[..index].iter()).any(|earlier| is_same_name(&earlier.name, &rule.name)) {
            return Err(rule.build_error("name", "the name is used twice, ignoring letter case"));
        }
        if F::IS_CLIENT && rule.key.uses_address() {
            return Err(rule.build_error("key", "a client has no peer address; key it by host"));
        }
        if F::IS_CLIENT && (rule.scheduling.fair_by.as_ref()).is_some_and(Key::uses_address) {
            return Err(rule.build_error("fair_by", "a client has no peer address"));
        }
    }
    Ok(())
}
