//! What an admitted request holds until its response is known.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use permitbook::Outcome;

use crate::counters::Counters;
use crate::settlement::{SettleError, Settlement};
use crate::store::{Claim, Grant, Operation, PerRule};

/// The guard of an admitted request. Keep it for as long as the work runs.
///
/// Dropping it releases the request's concurrency permits, and charges whatever was reserved.
#[derive(Default)]
#[must_use = "concurrency permits are released, and reservations charged, when it is dropped"]
pub struct Permit {
    grant: Grant,
    /// `None` if neither a status, a settlement nor a pause can affect the request's rules.
    context: Option<Box<Context>>,
}

struct Context {
    counters: Arc<Counters>,
    claims: PerRule<Claim>,
    settlement: Option<Settlement>,
}

impl Permit {
    #[inline]
    pub(crate) fn from_grant(grant: Grant) -> Self {
        let context = None;
        Self { grant, context }
    }

    pub(crate) fn with_claims(
        mut grant: Grant,
        counters: &Arc<Counters>,
        claims: PerRule<Claim>,
    ) -> Self {
        let settlement = (!counters.settled_rules.is_empty())
            .then(|| Settlement::share(counters, &claims, &mut grant));
        let context = Some(Box::new(Context {
            counters: counters.clone(),
            claims,
            settlement,
        }));
        Self { grant, context }
    }

    /// The request's settlement, if any rule settles later. It may outlive this permit.
    #[inline]
    pub fn settlement(&self) -> Option<&Settlement> {
        self.context.as_ref()?.settlement.as_ref()
    }

    /// Calls [`Settlement::settle`].
    ///
    /// # Errors
    /// If no rule of that name settles later, or if it was settled already.
    pub fn settle(&self, rule: &str, actual: u64) -> Result<(), SettleError> {
        (self.settlement().cloned().unwrap_or_default()).settle(rule, actual)
    }

    /// Releases the permits of the request's adaptive rules, and tells them how the work ended.
    /// Only the first call has an effect. Without one, dropping the permit reports a success.
    #[inline]
    pub fn report(&mut self, outcome: Outcome) {
        self.grant.report(outcome);
    }

    /// Whether it holds any permits.
    #[inline]
    pub fn holds_permits(&self) -> bool {
        !self.grant.is_empty()
    }

    /// Applies the response's `status` to the rules that count or reset by status. Returns the
    /// concurrency permits and open estimates, for a response body to keep.
    #[inline]
    pub fn finish(self, status: u16) -> Grant {
        self.finish_repeated(status, 1)
    }

    /// Like [`finish`](Self::finish), for a client's request that reached the server
    /// `request_count` times, as through a redirect.
    #[inline]
    pub fn finish_repeated(self, status: u16, request_count: u64) -> Grant {
        match self.context {
            None => self.grant,
            Some(context) => context.finish(self.grant, status, request_count),
        }
    }

    /// Pauses the keys of a client's request, except under rules that ignore pauses. Overall rules
    /// are paused only if there is no such key, so that one host cannot stop requests to another.
    pub fn pause_for(&self, duration: Duration) {
        let Some(context) = &self.context else { return };
        let counters = &context.counters;
        let pausable = (context.claims.iter())
            .map(|claim| (&claim.target, &counters.list[claim.target.counter]))
            .filter(|(_, compiled)| compiled.is_pausable);
        let has_key = pausable.clone().any(|(_, c)| c.counter.is_keyed);
        for (target, compiled) in pausable.filter(|(_, c)| c.counter.is_keyed == has_key) {
            let rule = &*compiled.counter.rule;
            tracing::debug!(rule, pause = ?duration, "pausing at the server's request");
            drop(counters.store.apply(target, Operation::Pause(duration)));
        }
    }
}

impl Context {
    fn finish(&self, mut grant: Grant, status: u16, request_count: u64) -> Grant {
        let mut holds_permits = false;
        for (index, claim) in self.claims.iter().enumerate() {
            let compiled = &self.counters.list[claim.target.counter];
            if !compiled.statuses.is_charged(status) {
                grant.settle(index, 0);
            } else if compiled.counts_leases || compiled.settles_later {
                holds_permits = true;
            } else if claim.reserves {
                grant.settle(index, claim.cost.saturating_mul(request_count));
            }
            if compiled.statuses.resets(status) {
                drop(self.counters.store.apply(&claim.target, Operation::Reset));
            }
        }
        if holds_permits {
            grant
        } else {
            Grant::default()
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.grant).finish()
    }
}
