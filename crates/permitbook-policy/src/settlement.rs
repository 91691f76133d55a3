//! Charging the actual cost of a request in place of its estimate.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{error, fmt};

use permitbook::Outcome;

use crate::counters::Counters;
use crate::store::{Claim, Grant, Held, PerRule};

/// Gives the actual cost of a request to the rules that [settle later](crate::Rule::settle_later).
///
/// An estimate that is still open when the request's permit and every clone of this are dropped is
/// charged in full. The default has no rule.
#[derive(Clone, Default)]
pub struct Settlement(Option<Arc<SharedGrant>>);

struct SharedGrant {
    counters: Arc<Counters>,
    holds: Mutex<Holds>,
}

struct Holds {
    grant: Grant,
    /// In the order of the claims.
    claims: PerRule<ClaimHold>,
}

struct ClaimHold {
    counter: usize,
    cost: u64,
    is_open: bool,
    /// Whether [`Settlement::settle`] has been called for it.
    is_settled: bool,
}

impl Holds {
    fn end_hold(&mut self, claim: usize, actual: u64) {
        if std::mem::take(&mut self.claims[claim].is_open) {
            self.grant.settle(claim, actual);
        }
    }
}

impl SharedGrant {
    fn lock(&self) -> MutexGuard<'_, Holds> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Settlement {
    /// Shares `grant` with a new settlement. Dropping `grant` then ends only the holds of the rules
    /// that do not settle later.
    pub(crate) fn share(counters: &Arc<Counters>, claims: &[Claim], grant: &mut Grant) -> Self {
        let create_hold = |claim: &Claim| ClaimHold {
            counter: claim.target.counter,
            cost: claim.cost,
            is_open: claim.reserves,
            is_settled: false,
        };
        let shared = Arc::new(SharedGrant {
            counters: counters.clone(),
            holds: Mutex::new(Holds {
                grant: std::mem::take(grant),
                claims: claims.iter().map(create_hold).collect(),
            }),
        });
        *grant = Grant::holding(GrantShare(shared.clone()));
        Self(Some(shared))
    }

    /// Whether a rule of this name settles later, whether or not it counted this request.
    pub fn has_rule(&self, rule: &str) -> bool {
        let mut rules = self.0.iter().flat_map(|s| &s.counters.settled_rules);
        rules.any(|name| **name == *rule)
    }

    /// Charges `actual` to `rule` in place of its estimate. Less frees the rest at once; more is
    /// charged in full, even past the limit. It does nothing if the rule did not count this request.
    ///
    /// # Errors
    /// If no rule of that name settles later, or if it was settled already.
    pub fn settle(&self, rule: &str, actual: u64) -> Result<(), SettleError> {
        let fail = |problem| {
            let rule = rule.to_owned();
            Err(SettleError { rule, problem })
        };
        let Some(shared) = self.0.as_ref().filter(|_| self.has_rule(rule)) else {
            return fail("is not a rule that settles later");
        };
        let mut holds = shared.lock();
        let is_of_rule =
            |hold: &ClaimHold| *shared.counters.list[hold.counter].counter.rule == *rule;
        if let Some(index) = holds.claims.iter().position(is_of_rule) {
            if std::mem::replace(&mut holds.claims[index].is_settled, true) {
                return fail("is settled already");
            }
            holds.end_hold(index, actual);
        }
        Ok(())
    }
}

/// Releases the concurrency permits with the request, however long the settlement is kept.
struct GrantShare(Arc<SharedGrant>);

impl Held for GrantShare {
    fn report(&mut self, outcome: Outcome) {
        self.0.lock().grant.report(outcome);
    }

    fn settle(&mut self, claim: usize, actual: u64) {
        self.0.lock().end_hold(claim, actual);
    }
}

impl Drop for GrantShare {
    fn drop(&mut self) {
        let mut holds = self.0.lock();
        for index in 0..holds.claims.len() {
            let ClaimHold { counter, cost, .. } = holds.claims[index];
            if !self.0.counters.list[counter].settles_later {
                holds.end_hold(index, cost);
            }
        }
    }
}

impl fmt::Debug for Settlement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settlement").finish_non_exhaustive()
    }
}

/// A cost that could not be settled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettleError {
    rule: String,
    problem: &'static str,
}

impl fmt::Display for SettleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.rule, self.problem)
    }
}

impl error::Error for SettleError {}
