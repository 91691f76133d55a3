//! A set of rules in use.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;

use permitbook::{ConfigError, Limit, Quota};

use crate::admission::{Admission, Outcome, PendingAdmission, select_target};
use crate::changes::RuleChanges;
use crate::key::KeyValue;
use crate::key_handle::KeyHandle;
use crate::live_rules::LiveRules;
use crate::rule::{Rule, RuleLimit};
use crate::rule_set::{Frontend, RequestOf, RuleSet};
use crate::stats::{RefusedKey, RuleStats};
use crate::store::{Operation, StoreError, Target};

/// Rules and their counts, from a [`PolicyBuilder`](crate::PolicyBuilder). Clones share them.
pub struct Policy<F: Frontend> {
    pub(crate) live_rules: Arc<LiveRules<F>>,
}

/// What a client has left under one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The rule's name.
    pub rule: String,
    /// The client's quota.
    pub quota: Quota,
}

impl<F: Frontend> Policy<F> {
    /// Returns the current rules. The guard is for brief use; clone its `Arc` to keep them.
    #[inline]
    pub fn load_rules(&self) -> impl Deref<Target = Arc<RuleSet<F>>> + use<F> {
        self.live_rules.current.load()
    }

    /// Decides `request`, and waits where its rules queue. Dropping the future cancels the request.
    pub async fn decide(&self, request: &RequestOf<'_, F>) -> Outcome<F> {
        self.decide_selected(request, None).await
    }

    /// Like [`decide`](Self::decide), under only the rules whose key has the attribute `name`. It is
    /// for a key that becomes known after the other rules have admitted the request.
    pub async fn decide_attribute(&self, name: &str, request: &RequestOf<'_, F>) -> Outcome<F> {
        let outcome = self.decide_selected(request, Some(name)).await;
        if !(outcome.rules.rules.iter()).any(|compiled| compiled.rule.key.uses_attribute(name)) {
            tracing::warn!("no rule is keyed by the attribute {name:?}, so nothing was counted");
        }
        outcome
    }

    async fn decide_selected(
        &self,
        request: &RequestOf<'_, F>,
        attribute: Option<&str>,
    ) -> Outcome<F> {
        let rules = self.live_rules.current.load_full();
        let mut admission = Admission::default();
        let future = admission.start(&rules, request, attribute);
        let outcome = Outcome { rules, admission };
        let mut pending =
            PendingAdmission::new(self.live_rules.clone(), outcome, future, attribute);
        poll_fn(|cx| pending.poll(cx, request)).await;
        pending.into_outcome()
    }

    /// Like [`decide`](Self::decide), for an adapter with its own future. It leaves the result in
    /// `admission`, which must be new, or returns what has to be polled. `rules` is from
    /// [`load_rules`](Self::load_rules).
    #[inline(always)]
    pub fn start(
        &self,
        rules: &Arc<RuleSet<F>>,
        admission: &mut Admission,
        request: &RequestOf<'_, F>,
    ) -> Option<Box<PendingAdmission<F>>> {
        let future = admission.start(rules, request, None);
        if future.is_none() && !admission.needs_retry(&self.live_rules, rules) {
            admission.report(rules, request);
            return None;
        }
        let outcome = Outcome {
            rules: rules.clone(),
            admission: std::mem::take(admission),
        };
        let pending = PendingAdmission::new(self.live_rules.clone(), outcome, future, None);
        Some(Box::new(pending))
    }

    /// Returns what the sender of `request` has left, and consumes nothing.
    ///
    /// It lists each keyed rule that would count the sender on some method and path, except for
    /// hidden and shadow rules and those keyed by route.
    ///
    /// # Errors
    /// If the store does not answer.
    pub fn read_usage(
        &self,
        request: &RequestOf<'_, F>,
    ) -> impl Future<Output = Result<Vec<Usage>, StoreError>> + Send + use<F> {
        let rules = self.load_rules();
        let mut reader = rules.create_reader(request);
        let mut reads = Vec::new();
        for compiled in rules.rules.iter().filter(|c| !c.rule.key.uses_route()) {
            // A rule that would reject the sender has no usage to report.
            _ = select_target(compiled, &mut reader, None, |_, counter, key, limit| {
                let compiled_counter = &rules.counters.list[counter];
                if compiled_counter.is_visible && compiled_counter.counter.is_keyed {
                    let limit = limit.clone();
                    let target = Target {
                        counter,
                        key,
                        limit,
                    };
                    let read = rules.counters.store.apply(&target, Operation::Inspect);
                    reads.push((compiled.rule.name().to_owned(), read));
                }
                Ok(())
            });
        }
        async move {
            let mut usages = Vec::new();
            for (rule, read) in reads {
                let quota = read.await?;
                usages.push(Usage { rule, quota });
            }
            Ok(usages)
        }
    }

    /// Returns a handle to read, reset, pause or override one key of `rule`. For an overall rule,
    /// `key` is ignored.
    ///
    /// # Errors
    /// If there is no such rule, it counts nothing, or `key` does not have the form of its key.
    pub fn key(&self, rule: &str, key: impl Into<KeyValue>) -> Result<KeyHandle, ConfigError> {
        let rules = self.load_rules();
        let compiled = rules.find_rule(rule)?;
        let rule = &compiled.rule;
        let counter = (compiled.counter_indices.clone().next())
            .ok_or_else(|| rule.build_error("limit", "no request is counted"))?;
        let key = (rule.key.resolve(&key.into(), rules.options.ipv6_prefix))
            .map_err(|problem| rule.build_error("key", problem))?;
        Ok(KeyHandle {
            counters: rules.counters.clone(),
            target: Target::new(counter, key),
        })
    }

    /// Replaces the rules, and reports what changed.
    ///
    /// A rule that keeps its name keeps its usage and its queue, unless it changes between local and
    /// shared, overall and keyed, or concurrency and a timed limit. Requests that wait for a rule
    /// that is removed start again under the new rules.
    ///
    /// # Errors
    /// If a rule is invalid, or changes its `max_keys`. The old rules then stay in force.
    pub fn set_rules(
        &self,
        rules: impl IntoIterator<Item = Rule<F::Protocol>>,
    ) -> Result<RuleChanges, ConfigError> {
        let rules = rules.into_iter().collect();
        self.live_rules.change(|_| Ok(rules))
    }

    /// Changes the limit of one rule, and keeps its usage.
    ///
    /// # Errors
    /// If there is no such rule, or the limit is invalid for it.
    pub fn set_limit(&self, rule: &str, limit: Limit) -> Result<(), ConfigError> {
        let result = self.live_rules.change(|current| {
            let name = &current.find_rule(rule)?.rule.name;
            let mut rules: Vec<_> = current.rules.iter().map(|c| c.rule.clone()).collect();
            if let Some(rule) = rules.iter_mut().find(|rule| rule.name == *name) {
                rule.limit = RuleLimit::Counted(limit);
            }
            Ok(rules)
        });
        result.map(drop)
    }

    /// Returns this process's counters for `rule`, if there is such a rule.
    pub fn stats(&self, rule: &str) -> Option<RuleStats> {
        let rules = self.load_rules();
        Some(rules.read_stats(rules.find_rule(rule).ok()?))
    }

    /// Returns up to 64 of the keys that `rule` has refused most in this process, the most refused
    /// first. Any key with more than 1/64 of the refusals is among them.
    pub fn most_refused_keys(&self, rule: &str) -> Option<Vec<RefusedKey>> {
        let rules = self.load_rules();
        Some(rules.find_rule(rule).ok()?.state.refused_keys.list())
    }

    /// Sets the gauges to their current values. That also happens once a second.
    #[cfg(feature = "metrics")]
    pub fn record_gauges(&self) {
        let rules = self.live_rules.current.load_full();
        for compiled in &rules.rules {
            let counters = &rules.counters.list[compiled.counter_indices.clone()];
            crate::metrics::record_gauges(counters, rules.read_stats(compiled));
        }
    }

    /// Refuses this process's waiters, and every later request that a rule counts, as `Closed`.
    /// Granted permits stay valid. With a state file, it blocks until the counts are saved.
    pub fn close(&self) {
        self.live_rules.close();
    }
}

impl<F: Frontend> Clone for Policy<F> {
    #[inline]
    fn clone(&self) -> Self {
        let live_rules = self.live_rules.clone();
        Self { live_rules }
    }
}

impl<F: Frontend> fmt::Debug for Policy<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.load_rules();
        (f.debug_list().entries(rules.rules.iter().map(|c| &c.rule))).finish()
    }
}
