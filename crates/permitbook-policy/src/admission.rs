//! Takes one request through a rule set.
//!
//! The enforced claims are acquired together. If they are granted, the shadow claims follow as a
//! second group, so those count exactly what they would count if they were enforced too.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use permitbook::{Quota, Reason, Refusal};
use smallvec::SmallVec;

use crate::composite_store::join_grants;
use crate::concurrency::ConcurrencyClaims;
use crate::key::{KeyError, RequestReader};
use crate::key_id::KeyId;
use crate::live_rules::LiveRules;
use crate::path::{PathForm, list_path_forms};
use crate::permit::Permit;
use crate::rejection::{Cause, Rejection, RejectionInfo};
use crate::request::{Protocol, Request};
use crate::routes::Candidate;
use crate::rule_set::{Action, CompiledRule, Frontend, RequestOf, RuleSet};
use crate::store::{Answer, Claim, Decision, Grant, LimitChoice, PerRule, StoreFuture, Target};

const EMPTY_CLAIM: Claim = Claim {
    target: Target {
        counter: 0,
        key: KeyId::OVERALL,
        limit: LimitChoice::Default,
    },
    cost: 0,
    reserves: false,
    timeout: Duration::ZERO,
};

/// One request's claims, and their result. [`Policy::start`](crate::Policy::start) fills it in place.
#[derive(Default)]
pub struct Admission {
    claims: PerRule<Claim>,
    /// The number of claims, from the first, that are enforced.
    enforced_count: usize,
    decided_count: usize,
    /// What remains for the enforced claims, from the first, as far as it is known.
    quotas: PerRule<Quota>,
    grant: Grant,
    failure: Option<Failure>,
}

/// The rejection by an enforced rule, or else the first by a shadow rule.
struct Failure {
    info: RejectionInfo,
    /// What a store refused.
    target: Option<Target>,
}

impl Failure {
    fn without_claim(rule_index: usize, cause: Cause) -> Self {
        let info = RejectionInfo {
            rule_index,
            cause,
            retry_after: None,
        };
        Self { info, target: None }
    }
}

/// Calls `count` with the counter, key and limit under which `compiled` counts the request, if it
/// does. The method and path are not checked.
///
/// Returning those in a `Result` would copy them through memory, at a tenth of a request's cost.
#[inline(always)]
pub(crate) fn select_target<'r, 'a, P: Protocol>(
    compiled: &CompiledRule<P>,
    reader: &mut RequestReader<'r, 'a, P>,
    route: Option<&str>,
    count: impl FnOnce(&mut RequestReader<'r, 'a, P>, usize, KeyId, &LimitChoice) -> Result<(), Cause>,
) -> Result<(), Cause> {
    let (rule, request) = (&compiled.rule, reader.request);
    if !rule.predicates.iter().all(|applies| applies(request)) {
        return Ok(());
    }
    if compiled.matcher.reads_address {
        let address = reader.resolve_address().ok_or(Cause::NoPeerAddress)?;
        if !compiled.matcher.matches_address(address) {
            return Ok(());
        }
    }
    let tier_index = rule.select_tier(request);
    let action = tier_index.map_or(&compiled.default_action, |i| &compiled.tier_actions[i]);
    let custom_limit = reader
        .custom_limits
        .and_then(|limits| limits.get(&rule.name));
    let custom_choice = custom_limit.cloned().map(LimitChoice::Custom);
    let selection = match (action, &custom_choice) {
        (Action::Count(counter, choice), None) | (Action::Count(counter, _), Some(choice)) => {
            Ok((*counter, choice))
        }
        (_, Some(choice)) if tier_index.is_none() => (compiled.counter_indices.clone().next())
            .map(|counter| (counter, choice))
            .ok_or(Cause::Refused(Reason::InvalidTier)),
        (Action::Deny, _) => Err(Cause::Denied),
        (Action::Allow, _) => return Ok(()),
    };
    match rule.key.find(reader, route) {
        Ok(key) => {
            let (counter, choice) = selection?;
            count(reader, counter, key, choice)
        }
        Err(KeyError::MissingAttribute) => Ok(()),
        Err(_) if let Err(cause) = selection => Err(cause),
        Err(KeyError::MissingAddress) => Err(Cause::NoPeerAddress),
        Err(KeyError::Missing) if is_cors_preflight(request) => Ok(()),
        Err(_) => Err(Cause::NoKey),
    }
}

/// A browser sends a preflight request without credentials or custom headers.
fn is_cors_preflight(request: &impl Request) -> bool {
    let mut requested_methods = request.header_values("access-control-request-method");
    request.method() == Some("OPTIONS") && requested_methods.next().is_some()
}

impl Admission {
    /// The claims of the enforced rules, in the order of the rules.
    #[inline]
    pub fn claims(&self) -> &[Claim] {
        &self.claims[..self.enforced_count]
    }

    /// What remains for each of the [claims](Self::claims). It ends early if a store does not know.
    #[inline]
    pub fn quotas(&self) -> &[Quota] {
        &self.quotas
    }

    /// Returns why an enforced rule of `rules` rejected the request, if one did.
    #[inline]
    pub fn get_rejection<F: Frontend>(&self, rules: &RuleSet<F>) -> Option<RejectionInfo> {
        let info = self.failure.as_ref()?.info;
        (!rules.rules[info.rule_index].is_shadow).then_some(info)
    }

    /// Returns the indices of the visible rules, besides that of `info`, that are exhausted too.
    pub fn list_other_violations<F: Frontend>(
        &self,
        rules: &RuleSet<F>,
        info: RejectionInfo,
    ) -> impl Iterator<Item = usize> {
        let has_others = info.cause.is_over_limit() && !rules.rules[info.rule_index].is_shadow;
        (self.claims().iter().zip(&self.quotas))
            .filter(move |(claim, quota)| has_others && claim.exceeds(quota))
            .map(|(claim, _)| &rules.counters.list[claim.target.counter])
            .filter(move |counter| counter.is_visible && counter.rule_index != info.rule_index)
            .map(|counter| counter.rule_index)
    }

    /// Returns the self-contained form of `info`.
    pub fn build_rejection<F: Frontend>(
        &self,
        rules: &RuleSet<F>,
        info: RejectionInfo,
    ) -> Rejection {
        let compiled = &rules.rules[info.rule_index];
        let indices =
            std::iter::once(info.rule_index).chain(self.list_other_violations(rules, info));
        Rejection {
            rules: indices.map(|i| rules.rules[i].rule.name.clone()).collect(),
            info,
            status: compiled.rule.get_status(info.cause),
            is_shadow: compiled.is_shadow,
            expected_key: match info.cause {
                Cause::NoKey => compiled.rule.describe_key(),
                _ => String::new(),
            },
        }
    }

    /// Returns the claims on concurrency rules, or `None` if no such rule counted the request. Call
    /// it before [`take_permit`](Self::take_permit).
    #[inline]
    pub fn select_concurrency_claims<F: Frontend>(
        &self,
        rules: &RuleSet<F>,
    ) -> Option<ConcurrencyClaims> {
        ConcurrencyClaims::select(&rules.counters, &self.claims, self.enforced_count)
    }

    /// Moves the permits and claims of an admitted request to its guard.
    #[inline(always)]
    pub fn take_permit<F: Frontend>(&mut self, rules: &RuleSet<F>) -> Permit {
        let grant = std::mem::take(&mut self.grant);
        #[cfg(feature = "metrics")]
        let grant = crate::metrics::track_permits_in_use(&rules.counters.list, &self.claims, grant);
        let depends_on_status = |claim: &Claim| {
            let statuses = &rules.counters.list[claim.target.counter].statuses;
            statuses.defers_charge() || statuses.reset.is_some()
        };
        if rules.keeps_claims || self.claims.iter().any(depends_on_status) {
            self.enforced_count = 0;
            Permit::with_claims(grant, &rules.counters, std::mem::take(&mut self.claims))
        } else {
            Permit::from_grant(grant)
        }
    }

    /// Decides as much as is possible now. With `attribute`, only the rules keyed by it apply.
    #[inline(always)]
    pub(crate) fn start<F: Frontend>(
        &mut self,
        rules: &RuleSet<F>,
        request: &RequestOf<'_, F>,
        attribute: Option<&str>,
    ) -> Option<StoreFuture<Decision>> {
        let mut reader = rules.create_reader(request);
        let path_forms = rules.reads_paths.then(|| list_path_forms(request));
        let path_forms = path_forms.as_deref().unwrap_or_default();
        let mut buffer = SmallVec::new();
        for &candidate in rules.routes.find_candidates(path_forms, &mut buffer) {
            let compiled = &rules.rules[candidate.rule_index];
            if attribute.is_none_or(|name| compiled.rule.key.uses_attribute(name))
                && let Err(cause) = self.add_claim(rules, candidate, &mut reader, path_forms)
            {
                if !compiled.is_shadow {
                    self.enforced_count = 0;
                }
                self.claims.truncate(self.enforced_count);
                self.failure = Some(Failure::without_claim(candidate.rule_index, cause));
                break;
            }
        }
        self.advance(rules)
    }

    #[inline(always)]
    fn add_claim<F: Frontend>(
        &mut self,
        rules: &RuleSet<F>,
        candidate: Candidate,
        reader: &mut RequestReader<'_, '_, F::Protocol>,
        path_forms: &[PathForm<'_>],
    ) -> Result<(), Cause> {
        let compiled = &rules.rules[candidate.rule_index];
        let (matcher, request) = (&compiled.matcher, reader.request);
        let route = candidate.route_index.map(|i| &*matcher.routes[i].text);
        if !matcher.matches_method(|| request.method())
            || (matcher.reads_path && !matcher.matches_path(path_forms, route.is_some()))
        {
            return Ok(());
        }
        select_target(
            compiled,
            reader,
            route,
            #[inline(always)]
            |reader, counter_index, key, limit| {
                let local_store = &rules.counters.store.local;
                if compiled.has_unbounded_keys
                    && local_store.is_nearly_full(counter_index)
                    && let Some(address) = reader.resolve_address()
                    && !local_store.try_add_key(
                        counter_index,
                        key,
                        address.to_key(reader.ipv6_prefix),
                    )
                {
                    return Err(Cause::Refused(Reason::TooManyKeys));
                }
                let counter = &rules.counters.list[counter_index];
                let cost = match compiled.rule.compute_cost(request) {
                    // A probe never queues, so it would be refused where it should wait.
                    0 if counter.settles_later && !compiled.timeout.is_zero() => 1,
                    0 if F::IS_CLIENT && !counter.settles_later => return Ok(()),
                    cost => cost,
                };
                // Filled in place: copying fields that were just written stalls the processor.
                let claim = self.claims.push_mut(EMPTY_CLAIM);
                claim.target.counter = counter_index;
                claim.target.key = key;
                claim.target.limit = limit.clone();
                claim.cost = cost;
                claim.reserves = counter.reserves;
                claim.timeout = compiled.timeout;
                self.enforced_count += usize::from(!compiled.is_shadow);
                Ok(())
            },
        )
    }

    /// The claims that are decided next: the enforced ones, and then the shadow ones.
    #[inline]
    fn next_group(&self) -> Range<usize> {
        if self.decided_count < self.enforced_count {
            0..self.enforced_count
        } else {
            self.enforced_count..self.claims.len()
        }
    }

    #[inline(always)]
    fn advance<F: Frontend>(&mut self, rules: &RuleSet<F>) -> Option<StoreFuture<Decision>> {
        while self.decided_count < self.claims.len() {
            let claims = &self.claims[self.next_group()];
            let reads_quotas = !F::IS_CLIENT && self.decided_count < self.enforced_count;
            let quotas = reads_quotas.then_some(&mut self.quotas);
            match rules.counters.store.acquire(claims, quotas) {
                Answer::Ready(result) => self.record_result(rules, result),
                Answer::Pending(future) => return Some(future),
            }
        }
        None
    }

    #[inline(always)]
    fn record_result<F: Frontend>(&mut self, rules: &RuleSet<F>, result: Result<Grant, Refusal>) {
        let group = self.next_group();
        match result {
            Ok(grant) => {
                if !grant.is_empty() {
                    self.grant = join_grants(std::mem::take(&mut self.grant), group.start, grant);
                }
                self.decided_count = group.end;
            }
            Err(refusal) => self.record_refusal(rules, group, &refusal),
        }
    }

    #[inline(never)]
    fn record_refusal<F: Frontend>(
        &mut self,
        rules: &RuleSet<F>,
        group: Range<usize>,
        refusal: &Refusal,
    ) {
        let quotas = self.quotas.get(group.start..).unwrap_or_default();
        let claims = &self.claims[group];
        let claim = (refusal.link().and_then(|link| claims.get(link))).unwrap_or(&claims[0]);
        // A client that returns when this rule has permits must not find another still exhausted.
        let other_waits = (claims.iter().zip(quotas))
            .filter_map(|(claim, quota)| quota.more_in.filter(|_| claim.exceeds(quota)));
        let info = RejectionInfo {
            rule_index: rules.counters.list[claim.target.counter].rule_index,
            cause: Cause::Refused(refusal.reason()),
            retry_after: match refusal.reason() {
                Reason::TooLarge | Reason::Closed | Reason::InvalidTier => None,
                _ => other_waits.max().max(refusal.retry_after()),
            },
        };
        let target = Some(claim.target.clone());
        self.failure = Some(Failure { info, target });
        self.claims.truncate(self.enforced_count);
        self.decided_count = self.enforced_count;
    }

    /// Whether a change of rules may have closed one of the request's counters.
    #[inline]
    pub(crate) fn needs_retry<F: Frontend>(
        &self,
        live_rules: &LiveRules<F>,
        rules: &Arc<RuleSet<F>>,
    ) -> bool {
        let cause = self.get_rejection(rules).map(|info| info.cause);
        cause == Some(Cause::Refused(Reason::Closed)) && live_rules.is_outdated(rules)
    }

    /// Records the final result in the statistics, the log and the frontend.
    #[inline(always)]
    pub(crate) fn report<F: Frontend>(&self, rules: &RuleSet<F>, request: &RequestOf<'_, F>) {
        #[cfg(feature = "metrics")]
        if self.get_rejection(rules).is_none() {
            rules.metrics.record_grant(&self.claims);
        }
        if let Some(failure) = &self.failure {
            self.report_failure(rules, request, failure);
        }
    }

    #[inline(never)]
    fn report_failure<F: Frontend>(
        &self,
        rules: &RuleSet<F>,
        request: &RequestOf<'_, F>,
        Failure { info, target }: &Failure,
    ) {
        let compiled = &rules.rules[info.rule_index];
        let (rule, cause, state) = (&*compiled.rule.name, info.cause, &compiled.state);
        #[cfg(feature = "metrics")]
        {
            let tier = match (target, compiled.rule.select_tier(request)) {
                (Some(t), _) => rules.counters.list[t.counter].get_tier_name(&t.limit),
                (None, Some(index)) => &compiled.rule.tiers[index].0,
                (None, None) => "default",
            };
            crate::metrics::record_rejection(&compiled.rule.name, tier, cause, compiled.is_shadow);
        }
        if cause == Cause::Refused(Reason::Unavailable) {
            state.unavailable.fetch_add(1, Relaxed);
        }
        // Neither the key nor the path is logged: either may hold a credential.
        if !compiled.is_shadow {
            state.rejected.fetch_add(1, Relaxed);
            tracing::debug!(rule, ?cause, "request rejected");
        } else if matches!(cause, Cause::Refused(Reason::Unavailable | Reason::Closed)) {
            return;
        } else {
            state.would_reject.fetch_add(1, Relaxed);
            tracing::info!(rule, ?cause, "a shadow rule would reject this request");
        }
        if cause == Cause::NoPeerAddress && state.missing_address_error.try_fire() {
            let hint = rules.frontend().missing_address_hint();
            tracing::error!(rule, "the request has no peer address. {hint}");
        }
        if let Some(Target { key, .. }) = *target
            && cause.is_over_limit()
            && key != KeyId::OVERALL
        {
            let shows_keys = rules.options.shows_keys;
            let text = shows_keys.then(|| find_key_text(rules, info.rule_index, request));
            state.refused_keys.record(key, text.flatten());
        }
        (rules.frontend()).report(|| self.build_rejection(rules, *info), request);
    }
}

fn find_key_text<F: Frontend>(
    rules: &RuleSet<F>,
    rule_index: usize,
    request: &RequestOf<'_, F>,
) -> Option<String> {
    let compiled = &rules.rules[rule_index];
    let mut buffer = SmallVec::new();
    let candidates = (rules.routes).find_candidates(&list_path_forms(request), &mut buffer);
    let candidate = candidates.iter().find(|c| c.rule_index == rule_index)?;
    let route = (candidate.route_index).map(|index| &*compiled.matcher.routes[index].text);
    (compiled.rule.key).find_text(&mut rules.create_reader(request), route)
}

/// An [`Admission`] with the rule set that decided it.
pub struct Outcome<F: Frontend> {
    /// The rule set.
    pub rules: Arc<RuleSet<F>>,
    /// The request's claims, and their result.
    pub admission: Admission,
}

impl<F: Frontend> Outcome<F> {
    /// Returns the request's guard.
    ///
    /// # Errors
    /// If a rule rejected the request.
    pub fn into_result(mut self) -> Result<Permit, Rejection> {
        match self.admission.get_rejection(&self.rules) {
            None => Ok(self.admission.take_permit(&self.rules)),
            Some(info) => Err(self.admission.build_rejection(&self.rules, info)),
        }
    }
}

/// An admission that waits in a queue, or for a shared store. Dropping it cancels the request.
pub struct PendingAdmission<F: Frontend> {
    live_rules: Arc<LiveRules<F>>,
    outcome: Outcome<F>,
    future: Option<StoreFuture<Decision>>,
    attribute: Option<Box<str>>,
    #[cfg(feature = "metrics")]
    wait_start: Option<std::time::Instant>,
}

impl<F: Frontend> PendingAdmission<F> {
    /// `future` and `attribute` are the result and the argument of [`Admission::start`].
    pub(crate) fn new(
        live_rules: Arc<LiveRules<F>>,
        outcome: Outcome<F>,
        future: Option<StoreFuture<Decision>>,
        attribute: Option<&str>,
    ) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            wait_start: future.is_some().then(std::time::Instant::now),
            live_rules,
            outcome,
            future,
            attribute: attribute.map(Box::from),
        }
    }

    /// Advances the admission of `request`. If a change of rules removes a rule that it waits for,
    /// it starts again under the new rules. It must not be polled after it is ready.
    pub fn poll(&mut self, cx: &mut Context<'_>, request: &RequestOf<'_, F>) -> Poll<()> {
        let Outcome { rules, admission } = &mut self.outcome;
        loop {
            while let Some(future) = &mut self.future {
                let decision = ready!(future.as_mut().poll(cx));
                if admission.decided_count < admission.enforced_count {
                    admission.quotas = decision.quotas;
                }
                admission.record_result(rules, decision.result);
                self.future = admission.advance(rules);
            }
            if !admission.needs_retry(&self.live_rules, rules) {
                #[cfg(feature = "metrics")]
                if let Some(start) = self.wait_start {
                    crate::metrics::record_wait(rules.counters(), admission.claims(), start);
                }
                admission.report(rules, request);
                return Poll::Ready(());
            }
            let current = self.live_rules.current.load_full();
            if Arc::ptr_eq(&current, rules) {
                // The change has reached the stores, and is about to be published.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            *rules = current;
            *admission = Admission::default();
            self.future = admission.start(rules, request, self.attribute.as_deref());
        }
    }

    /// Returns the result, once [`poll`](Self::poll) is ready.
    pub fn into_outcome(self) -> Outcome<F> {
        self.outcome
    }
}
