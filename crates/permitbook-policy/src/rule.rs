//! A named limit on some of the requests.

#[cfg(feature = "serde")]
mod config;
mod priority;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use permitbook::{ConfigError, Limit, Order, Reason};

use self::priority::Scheduling;
use crate::key::Key;
use crate::matcher::{Conditions, Matcher};
use crate::rejection::Cause;
use crate::request::{Callback, Protocol, Request, RequestFn};
use crate::store::OnOutage;

type TierFn<P> =
    Callback<dyn for<'r, 'a> Fn(&'r <P as Protocol>::Request<'a>) -> Option<&'r str> + Send + Sync>;

/// What a rule or a tier allows.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RuleLimit {
    Counted(Limit),
    Deny,
    Unlimited,
}

impl RuleLimit {
    pub(crate) fn as_counted(&self) -> Option<&Limit> {
        match self {
            Self::Counted(limit) => Some(limit),
            Self::Deny | Self::Unlimited => None,
        }
    }
}

/// What the status of a response does to the count of its request.
#[derive(Clone, Default)]
pub(crate) struct StatusRules {
    pub(crate) count: Option<Vec<u16>>,
    pub(crate) except: Option<Vec<u16>>,
    pub(crate) reset: Option<Vec<u16>>,
}

impl StatusRules {
    /// Whether the charge depends on the status.
    pub(crate) fn defers_charge(&self) -> bool {
        self.count.is_some() || self.except.is_some()
    }

    pub(crate) fn is_charged(&self, status: u16) -> bool {
        let contains = |statuses: &Vec<u16>| statuses.contains(&status);
        self.count.as_ref().is_none_or(contains) && !self.except.as_ref().is_some_and(contains)
    }

    pub(crate) fn resets(&self, status: u16) -> bool {
        (self.reset.as_ref()).is_some_and(|statuses| statuses.contains(&status))
    }
}

/// A named limit: which requests count, under which key, and at what cost.
///
/// A rule is validated when a layer or a policy is built from it. With the `serde` feature it can
/// be read from a configuration file.
#[derive(Clone)]
#[must_use]
pub struct Rule<P: Protocol> {
    pub(crate) name: Arc<str>,
    pub(crate) key: Key<P>,
    pub(crate) limit: RuleLimit,
    pub(crate) tiers: Vec<(Arc<str>, RuleLimit)>,
    tier_by: Option<TierFn<P>>,
    cost: u64,
    cost_by: Option<RequestFn<P, u64>>,
    pub(crate) conditions: Conditions,
    pub(crate) predicates: Vec<RequestFn<P, bool>>,
    pub(crate) statuses: StatusRules,
    status: Option<u16>,
    pub(crate) queue: Option<(u64, Duration)>,
    pub(crate) order: Order,
    pub(crate) scheduling: Scheduling<P>,
    pub(crate) max_keys: Option<usize>,
    pub(crate) on_outage: Option<OnOutage>,
    pub(crate) settles_later: bool,
    pub(crate) is_shadow: bool,
    pub(crate) is_hidden: bool,
    pub(crate) is_local: bool,
    pub(crate) ignores_pauses: bool,
}

impl<P: Protocol> Rule<P> {
    /// A rule that charges every request one permit of `limit`, counted for each `key`.
    ///
    /// The name is printable ASCII, and clients see it in response headers.
    pub fn new(name: impl AsRef<str>, key: Key<P>, limit: Limit) -> Self {
        Self::with_rule_limit(name.as_ref(), key, RuleLimit::Counted(limit))
    }

    /// A rule that refuses every request that it applies to, with 403.
    pub fn deny(name: impl AsRef<str>) -> Self {
        Self::with_rule_limit(name.as_ref(), Key::overall(), RuleLimit::Deny)
    }

    /// A rule that counts nothing, except in its [tiers](Self::tier). Other rules still apply.
    pub fn unlimited(name: impl AsRef<str>) -> Self {
        Self::with_rule_limit(name.as_ref(), Key::overall(), RuleLimit::Unlimited)
    }

    fn with_rule_limit(name: &str, key: Key<P>, limit: RuleLimit) -> Self {
        Self {
            name: name.trim().into(),
            key,
            limit,
            tiers: Vec::new(),
            tier_by: None,
            cost: 1,
            cost_by: None,
            conditions: Conditions::default(),
            predicates: Vec::new(),
            statuses: StatusRules::default(),
            status: None,
            queue: None,
            order: Order::OldestFirst,
            scheduling: Scheduling::default(),
            max_keys: None,
            on_outage: None,
            settles_later: false,
            is_shadow: false,
            is_hidden: false,
            is_local: false,
            ignores_pauses: false,
        }
    }

    /// The rule's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Replaces the key, as for a rule that was read from a file and needs a closure.
    pub fn key(mut self, key: Key<P>) -> Self {
        self.key = key;
        self
    }

    /// Gives requests of the tier `name` this limit instead. A key keeps its usage when its tier
    /// changes. The tiers of an overall rule are separate pools.
    ///
    /// A request's tier is its [`TierName`](crate::TierName) extension unless
    /// [`tier_by`](Self::tier_by) is set. Names are compared without case or surrounding space. With
    /// no tier, or an unknown one, the rule's own limit applies.
    pub fn tier(self, name: impl AsRef<str>, limit: Limit) -> Self {
        self.add_tier(name.as_ref(), RuleLimit::Counted(limit))
    }

    /// Lets requests of the tier `name` pass this rule uncounted.
    pub fn exempt_tier(self, name: impl AsRef<str>) -> Self {
        self.add_tier(name.as_ref(), RuleLimit::Unlimited)
    }

    /// Refuses requests of the tier `name` with 403.
    pub fn deny_tier(self, name: impl AsRef<str>) -> Self {
        self.add_tier(name.as_ref(), RuleLimit::Deny)
    }

    fn add_tier(mut self, name: &str, limit: RuleLimit) -> Self {
        self.tiers.push((name.trim().into(), limit));
        self
    }

    /// Finds a request's tier with `find`.
    pub fn tier_by(
        mut self,
        find: impl for<'r, 'a> Fn(&'r P::Request<'a>) -> Option<&'r str> + Send + Sync + 'static,
    ) -> Self {
        self.tier_by = Some(Callback(Arc::new(find)));
        self
    }

    /// Charges each request `permits`.
    ///
    /// A cost of 0 passes a server's rule while anything is left, and a client's rule always. As
    /// the [estimate](Self::settle_later) of a rule that waits, it counts as 1.
    pub fn cost(mut self, permits: u64) -> Self {
        self.cost = permits;
        self.cost_by = None;
        self
    }

    /// Charges each request what `compute` returns.
    pub fn cost_by(
        mut self,
        compute: impl Fn(&P::Request<'_>) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.cost_by = Some(Callback(Arc::new(compute)));
        self
    }

    /// Treats the cost as an estimate, held until a [`Settlement`](crate::Settlement) gives the
    /// actual cost. Left unsettled, the estimate is charged.
    pub fn settle_later(mut self) -> Self {
        self.settles_later = true;
        self
    }

    /// Reserves the cost on entry, and charges it only for these statuses or if there is no response.
    pub fn count_statuses(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.statuses.count.get_or_insert_default().extend(statuses);
        self
    }

    /// Reserves the cost on entry, and charges it unless the response has one of these statuses.
    pub fn except_statuses(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        (self.statuses.except.get_or_insert_default()).extend(statuses);
        self
    }

    /// Clears the key's usage and lock-out when the response has one of these statuses.
    pub fn reset_statuses(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.statuses.reset.get_or_insert_default().extend(statuses);
        self
    }

    /// Refuses with `status`, from 400 to 599, in place of 429, of 503 for an adaptive rule, or
    /// of 403 for a
    /// [`deny`](Self::deny) rule.
    pub fn status(mut self, status: u16) -> Self {
        self.status = Some(status);
        self
    }

    /// Applies only to this method, and to others added the same way. `GET` includes `HEAD`, which
    /// runs the same handler.
    pub fn method(mut self, method: impl AsRef<str>) -> Self {
        let method = method.as_ref().trim().to_ascii_uppercase();
        if method == "GET" {
            self.conditions.methods.push("HEAD".to_owned());
        }
        self.conditions.methods.push(method);
        self
    }

    /// Applies only to this path and those below it, in any letter case, and to other paths and
    /// routes added the same way. `/api` covers `/api/users`, but not `/apiary`.
    pub fn path(mut self, path: impl AsRef<str>) -> Self {
        self.conditions.paths.push(path.as_ref().trim().into());
        self
    }

    /// Does not apply to this path or those below it. It must be the whole path, also inside a
    /// nested router, and in the request's letter case.
    pub fn except_path(mut self, path: impl AsRef<str>) -> Self {
        (self.conditions.except_paths).push(path.as_ref().trim().into());
        self
    }

    /// Applies only to paths that match `pattern`, and to other paths and routes added the same way.
    /// The syntax is axum's: `/users/{id}/export` or `/files/{*rest}`. Letter case and a trailing
    /// slash are ignored.
    pub fn route(mut self, pattern: impl AsRef<str>) -> Self {
        self.conditions.routes.push(pattern.as_ref().trim().into());
        self
    }

    /// Applies only to clients in these addresses or networks. An empty list has no client.
    pub fn addresses(mut self, networks: impl IntoIterator<Item: ToString>) -> Self {
        let networks = networks.into_iter().map(|network| network.to_string());
        (self.conditions.addresses.get_or_insert_default()).extend(networks);
        self
    }

    /// Does not apply to clients in these addresses or networks.
    pub fn except_addresses(mut self, networks: impl IntoIterator<Item: ToString>) -> Self {
        let networks = networks.into_iter().map(|network| network.to_string());
        (self.conditions.except_addresses.get_or_insert_default()).extend(networks);
        self
    }

    /// Applies only where `applies` returns true, along with every other condition.
    pub fn when(
        mut self,
        applies: impl Fn(&P::Request<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.predicates.push(Callback(Arc::new(applies)));
        self
    }

    /// Lets requests for up to `permits` in all wait, for each key, for at most `timeout`.
    ///
    /// Without it a server refuses at once, and a client waits with no timeout. A request under
    /// several queueing rules waits no longer than the shortest timeout.
    pub fn queue(mut self, permits: u64, timeout: Duration) -> Self {
        self.queue = Some((permits, timeout));
        self
    }

    /// Serves the queue newest first, and evicts its oldest request when it is full. Under
    /// overload that spends the server's time on clients that are still waiting.
    pub fn newest_first(mut self) -> Self {
        self.order = Order::NewestFirst;
        self
    }

    /// Stores at most `count` keys. Requests with further keys are refused.
    pub fn max_keys(mut self, count: usize) -> Self {
        self.max_keys = Some(count);
        self
    }

    /// Sets what the rule answers while its remote store does not.
    pub fn on_outage(mut self, on_outage: OnOutage) -> Self {
        self.on_outage = Some(on_outage);
        self
    }

    /// Counts and reports what this rule would refuse, but refuses and queues nothing.
    pub fn shadow(mut self) -> Self {
        self.is_shadow = true;
        self
    }

    /// Leaves the rule out of the rate-limit headers and of a client's usage. A refusal still has
    /// `Retry-After`.
    pub fn hidden(mut self) -> Self {
        self.is_hidden = true;
        self
    }

    /// Counts in this process even when there is a shared [`Store`](crate::store::Store).
    pub fn local(mut self) -> Self {
        self.is_local = true;
        self
    }

    /// On a client, keeps this rule going when a server requests a pause. Use it on a wide rule
    /// (per host) where the server's quota follows a narrower one (per API key).
    pub fn ignore_pauses(mut self) -> Self {
        self.ignores_pauses = true;
        self
    }

    /// Returns the HTTP status with which this rule rejects a request for `cause`.
    pub fn get_status(&self, cause: Cause) -> u16 {
        match cause {
            Cause::Refused(Reason::TooManyKeys | Reason::Closed | Reason::Unavailable) => 503,
            Cause::Refused(Reason::InvalidTier | Reason::Unsupported) | Cause::NoPeerAddress => 500,
            Cause::Refused(_) if self.is_adaptive() => self.status.unwrap_or(503),
            Cause::Refused(_) => self.status.unwrap_or(429),
            Cause::Denied if self.limit == RuleLimit::Deny => self.status.unwrap_or(403),
            Cause::Denied => 403,
            Cause::NoKey => 400,
        }
    }

    /// Returns what a request must have to be counted, such as "one x-api-key header".
    pub fn describe_key(&self) -> String {
        self.key.to_string()
    }

    #[inline]
    pub(crate) fn compute_cost(&self, request: &P::Request<'_>) -> u64 {
        (self.cost_by.as_ref()).map_or(self.cost, |compute| compute(request))
    }

    /// Returns the index of the request's tier in `tiers`.
    #[inline]
    pub(crate) fn select_tier(&self, request: &P::Request<'_>) -> Option<usize> {
        if self.tiers.is_empty() {
            return None;
        }
        self.find_tier(self.find_tier_name(request)?)
    }

    #[inline]
    fn find_tier_name<'r>(&self, request: &'r P::Request<'_>) -> Option<&'r str> {
        match &self.tier_by {
            Some(find) => find(request),
            None => request.tier(),
        }
    }

    pub(crate) fn find_tier(&self, name: &str) -> Option<usize> {
        (self.tiers.iter()).position(|(tier, _)| is_same_name(tier, name.trim()))
    }

    /// Returns the limits of the rule and its tiers that count requests.
    pub(crate) fn counted_limits(&self) -> impl Iterator<Item = &Limit> {
        let tiers = self.tiers.iter().map(|(_, limit)| limit);
        (std::iter::once(&self.limit).chain(tiers)).filter_map(RuleLimit::as_counted)
    }

    /// Whether its limit, or that of a tier, is adaptive. Such a rule is never in a shared store.
    pub(crate) fn is_adaptive(&self) -> bool {
        self.counted_limits().any(Limit::is_adaptive)
    }

    /// Returns the names of the settings that differ from those of `earlier`.
    pub(crate) fn list_changed_fields(&self, earlier: &Self) -> Vec<&'static str> {
        let mut names = Vec::new();
        macro_rules! compare {
            ($($name:literal: $($field:ident).+,)*) => {$(
                if self.$($field).+ != earlier.$($field).+ {
                    names.push($name);
                }
            )*};
        }
        compare! {
            "key": key, "limit": limit, "tiers": tiers, "tier_by": tier_by, "cost": cost,
            "cost_by": cost_by, "methods": conditions.methods, "paths": conditions.paths,
            "except_paths": conditions.except_paths, "routes": conditions.routes,
            "addresses": conditions.addresses, "except_addresses": conditions.except_addresses,
            "when": predicates, "count_statuses": statuses.count,
            "except_statuses": statuses.except, "reset_statuses": statuses.reset,
            "status": status, "queue": queue, "newest_first": order, "max_keys": max_keys,
            "on_outage": on_outage, "settle_later": settles_later, "shadow": is_shadow,
            "hidden": is_hidden, "local": is_local, "ignore_pauses": ignores_pauses,
            "priority": scheduling.priority, "fair_by": scheduling.fair_by,
            "weights": scheduling.weights, "headroom": scheduling.headroom,
        }
        names
    }

    pub(crate) fn build_error(
        &self,
        field: &'static str,
        problem: impl fmt::Display,
    ) -> ConfigError {
        ConfigError::new(field, format!("in rule {:?}, {problem}", self.name))
    }

    /// Validates every setting, and returns the compiled conditions.
    pub(crate) fn validate(&self) -> Result<Matcher, ConfigError> {
        let result = (self.check_names())
            .and_then(|()| self.check_queue_and_outage())
            .and_then(|()| self.check_statuses())
            .and_then(|()| self.counted_limits().try_for_each(|l| self.check_limit(l)))
            .and_then(|()| self.check_scheduling())
            .and_then(|()| Matcher::new(&self.conditions));
        result.map_err(|(field, problem)| self.build_error(field, problem))
    }

    fn check_names(&self) -> Result<(), FieldError> {
        let is_printable = self.name.bytes().all(|b| (b' '..=b'~').contains(&b));
        if !is_printable || !(1..=64).contains(&self.name.len()) {
            let problem = "a name is sent in headers, so it is 1 to 64 printable ASCII characters";
            return fail("name", problem);
        }
        check_tier_names("tiers", self.tiers.iter().map(|(name, _)| name))?;
        self.key.check().map_err(|problem| ("key", problem))
    }

    fn check_queue_and_outage(&self) -> Result<(), FieldError> {
        match (self.queue, self.on_outage) {
            (Some((permits, timeout)), _) if permits == 0 || timeout.is_zero() => {
                fail("queue", "a queue needs a size and a timeout above zero")
            }
            (None, _) if self.order == Order::NewestFirst => fail(
                "queue",
                "newest-first needs a queue, with a size and a timeout",
            ),
            (_, Some(OnOutage::LocalShare(share))) if !(share > 0.0 && share <= 1.0) => fail(
                "on_outage",
                format!("`local_share` is {share}, but must be above 0 and at most 1"),
            ),
            (_, Some(_)) if self.is_adaptive() => fail(
                "on_outage",
                "an adaptive rule is decided in this process, so no outage affects it",
            ),
            _ if self.max_keys == Some(0) => fail("max_keys", "it must be more than zero"),
            _ => Ok(()),
        }
    }

    fn check_statuses(&self) -> Result<(), FieldError> {
        let rules = &self.statuses;
        let lists = [
            ("count_statuses", &rules.count),
            ("except_statuses", &rules.except),
            ("reset_statuses", &rules.reset),
        ];
        for (field, statuses) in lists {
            let Some(statuses) = statuses else { continue };
            if statuses.is_empty() {
                return fail(field, "the list is empty; leave it out, or add a status");
            } else if let Some(status) = statuses.iter().find(|s| !(100..600).contains(*s)) {
                return fail(field, format!("{status} is not a status from 100 to 599"));
            } else if self.counted_limits().any(Limit::counts_leases) {
                return fail(
                    field,
                    "a concurrency limit has no charge that a status could change",
                );
            }
        }
        if rules.count.is_some() && rules.except.is_some() {
            return fail(
                "except_statuses",
                "it cannot be combined with `count_statuses`",
            );
        }
        if let Some(status) = rules.count.iter().flatten().find(|s| rules.resets(**s)) {
            return fail(
                "reset_statuses",
                format!("{status} is also in `count_statuses`"),
            );
        }
        match self.status {
            Some(status) if !(400..600).contains(&status) => fail(
                "status",
                format!("{status} is not a status from 400 to 599"),
            ),
            _ => Ok(()),
        }
    }

    fn check_limit(&self, limit: &Limit) -> Result<(), FieldError> {
        limit
            .check()
            .map_err(|error| ("limit", error.to_string()))?;
        let is_other_kind = |other: &&Limit| other.counts_leases() != limit.counts_leases();
        let capacity = limit.capacity();
        let cost = if self.cost_by.is_none() { self.cost } else { 0 };
        if !self.key.is_overall()
            && let Some(other) = self.counted_limits().find(is_other_kind)
        {
            let problem = "share each key's count, so both or neither must be a concurrency limit";
            fail("tiers", format!("`{limit}` and `{other}` {problem}"))
        } else if self.settles_later && limit.counts_leases() {
            fail("settle_later", "a concurrency limit has no cost to settle")
        } else if cost > capacity {
            fail(
                "cost",
                format!("a cost of {cost} never fits a limit of {capacity}"),
            )
        } else if let Some((permits, _)) = self.queue.filter(|(permits, _)| cost > *permits) {
            fail(
                "queue",
                format!("a cost of {cost} never fits a queue of {permits} permits"),
            )
        } else {
            Ok(())
        }
    }
}

/// The name of an invalid field, and its problem.
type FieldError = (&'static str, String);

fn fail(field: &'static str, problem: impl Into<String>) -> Result<(), FieldError> {
    Err((field, problem.into()))
}

fn check_tier_names<'a>(
    field: &'static str,
    names: impl Iterator<Item = &'a Arc<str>> + Clone,
) -> Result<(), FieldError> {
    let is_visible = |c: char| c.is_ascii_graphic() || c.is_alphanumeric() || c == ' ';
    for (index, name) in names.clone().enumerate() {
        if name.is_empty() || !name.chars().all(is_visible) {
            let problem = "is not a tier name; use letters, digits and ASCII punctuation";
            return fail(field, format!("{name:?} {problem}"));
        } else if (names.clone().take(index)).any(|earlier| is_same_name(earlier, name)) {
            return fail(field, format!("tier {name:?} is listed twice"));
        }
    }
    Ok(())
}

/// Compares the names of two rules or tiers without case.
pub(crate) fn is_same_name(first: &str, second: &str) -> bool {
    first.eq_ignore_ascii_case(second)
        || (!first.is_ascii() && first.to_lowercase() == second.to_lowercase())
}

impl<P: Protocol> fmt::Debug for Rule<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rule")
            .field("name", &self.name)
            .field("key", &self.key)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}
