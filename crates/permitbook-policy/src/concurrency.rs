//! Releasing an admitted request's concurrency permits for a time, and acquiring them again.

use std::sync::Arc;

use permitbook::{Clock, Quota, Refusal};
use smallvec::SmallVec;

use crate::counters::Counters;
use crate::store::{Answer, Claim, Grant, Operation, PerRule, StoreFuture};

/// The claims of an admitted request on its enforced concurrency rules.
pub struct ConcurrencyClaims {
    counters: Arc<Counters>,
    /// Each with its index in the request's [`Grant`].
    claims: SmallVec<(usize, Claim), 1>,
}

impl ConcurrencyClaims {
    /// Returns `None` if none of `claims` is on a concurrency rule. Those after the first
    /// `enforced_count` are of shadow rules.
    #[inline]
    pub(crate) fn select(
        counters: &Arc<Counters>,
        claims: &[Claim],
        enforced_count: usize,
    ) -> Option<Self> {
        let holds = |claim: &Claim| counters.list[claim.target.counter].counts_leases;
        claims.iter().any(holds).then(|| Self {
            counters: counters.clone(),
            claims: (claims[..enforced_count].iter().enumerate())
                .filter(|(_, claim)| holds(claim) && claim.cost > 0)
                .map(|(index, claim)| (index, claim.clone()))
                .collect(),
        })
    }

    /// Whether there is none, as when the request has only shadow concurrency rules.
    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    /// The clock of the local rules.
    pub fn clock(&self) -> &dyn Clock {
        self.counters.store.local.clock()
    }

    /// Returns whether more than half of the permits of any of the claims' keys are in use. A store
    /// that does not answer counts as contended.
    pub fn check_contention(&self) -> StoreFuture<bool> {
        let store = &self.counters.store;
        let reads: Vec<_> = (self.claims.iter())
            .map(|(_, claim)| store.apply(&claim.target, Operation::Inspect))
            .collect();
        Box::pin(async move {
            let is_half_free = |quota: Quota| quota.remaining >= quota.limit.div_ceil(2);
            for read in reads {
                if !read.await.is_ok_and(is_half_free) {
                    return true;
                }
            }
            false
        })
    }

    /// Releases these claims' permits from `grant`, which is the request's own. Call it at most once.
    pub fn release(&self, grant: &mut Grant) {
        for (index, claim) in &self.claims {
            grant.settle(*index, claim.cost);
        }
    }

    /// Acquires the permits again, and waits where their rules queue. It leaves out adaptive
    /// limits, which a request holds only until its outcome is known.
    pub fn acquire(&self) -> StoreFuture<Result<Grant, Refusal>> {
        let counters = self.counters.clone();
        let claims: PerRule<_> = (self.claims.iter().map(|(_, claim)| claim.clone()))
            .filter(|claim| !counters.list[claim.target.counter].is_adaptive(claim))
            .collect();
        Box::pin(async move {
            if claims.is_empty() {
                return Ok(Grant::default());
            }
            let grant = match counters.store.acquire(&claims, None) {
                Answer::Ready(result) => result?,
                Answer::Pending(future) => future.await.result?,
            };
            cfg_select! {
                feature = "metrics" => {
                    Ok(crate::metrics::track_permits_in_use(&counters.list, &claims, grant))
                }
                _ => Ok(grant),
            }
        })
    }
}
