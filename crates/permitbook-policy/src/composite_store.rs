//! Acquires a request's local and shared claims as one.
//!
//! The claims of one store are reserved, those of the other are acquired, and the reservations are
//! then committed or cancelled. The local claims go first, so that a local refusal costs no round
//! trip. If a shared claim may wait, the shared ones go first, so that one key's queue never holds
//! the permits of an overall local rule.

use std::sync::Arc;
use std::time::Duration;

use permitbook::{ConfigError, Outcome, Quota, Refusal};

use crate::local_store::LocalStore;
use crate::store::{
    Answer, Claim, Counter, CounterStats, Decision, Grant, Held, Operation, PerRule, Store,
    StoreError, StoreFuture, Target,
};

/// Local counters are numbered first, and local claims are listed first. A claim on a concurrency
/// limit must have `reserves` set.
#[derive(Clone, Default)]
pub(crate) struct CompositeStore {
    pub(crate) local: LocalStore,
    pub(crate) shared: Option<Arc<dyn Store>>,
}

impl CompositeStore {
    /// If either store rejects its counters, neither has changed.
    pub(crate) fn with_counters(
        &self,
        local: &[Counter],
        shared: &[Counter],
    ) -> Result<Self, ConfigError> {
        let local = self.local.prepare(local)?;
        let store = self.shared.as_ref();
        let shared = store.map(|store| store.with_counters(shared)).transpose()?;
        local.replace(&self.local);
        Ok(Self { local, shared })
    }

    /// Returns the store of `counter`, and the counter's index there.
    fn locate(&self, counter: usize) -> (&dyn Store, usize) {
        match (
            &self.shared,
            counter.checked_sub(self.local.counter_count()),
        ) {
            (Some(shared), Some(index)) => (&**shared, index),
            _ => (&self.local, counter),
        }
    }

    pub(crate) fn apply(
        &self,
        target: &Target,
        operation: Operation,
    ) -> StoreFuture<Result<Quota, StoreError>> {
        let mut target = target.clone();
        let store;
        (store, target.counter) = self.locate(target.counter);
        store.apply(&target, operation)
    }

    pub(crate) fn get_stats(&self, counter: usize) -> CounterStats {
        let (store, counter) = self.locate(counter);
        store.get_stats(counter)
    }

    pub(crate) fn close(&self) {
        self.local.close();
        self.shared.iter().for_each(|shared| shared.close());
    }

    /// Like [`Store::acquire`], but the quotas may end before the shared claims.
    #[inline(always)]
    pub(crate) fn acquire(&self, claims: &[Claim], quotas: Option<&mut PerRule<Quota>>) -> Answer {
        let is_shared = |claim: &Claim| claim.target.counter >= self.local.counter_count();
        match &self.shared {
            Some(shared) if let Some(first_shared) = claims.iter().position(is_shared) => {
                self.acquire_with_shared(shared, claims.split_at(first_shared), quotas)
            }
            _ => self.local.acquire(claims, quotas),
        }
    }

    #[inline(never)]
    fn acquire_with_shared(
        &self,
        shared_store: &Arc<dyn Store>,
        (local_claims, shared_claims): (&[Claim], &[Claim]),
        quotas: Option<&mut PerRule<Quota>>,
    ) -> Answer {
        let mut shared_claims = PerRule::from(shared_claims);
        for claim in &mut shared_claims {
            claim.target.counter -= self.local.counter_count();
        }
        if local_claims.is_empty() {
            return shared_store.acquire(&shared_claims, quotas);
        }
        let timeouts = [local_claims, &shared_claims].map(Claim::combine_timeouts);
        let timeout = (timeouts.into_iter().flatten().min()).unwrap_or(Duration::MAX);
        let request = SplitRequest {
            local_store: self.local.clone(),
            local_claims: local_claims.into(),
            shared_store: shared_store.clone(),
            shared_claims,
            deadline: self.local.read_clock().saturating_add(timeout),
        };
        let refusal = if timeouts[1].is_some() {
            match request.find_local_refusal() {
                None => return request.acquire_shared_first(),
                Some(refusal) => refusal,
            }
        } else {
            match request.acquire_local_first() {
                Ok(answer) => return answer,
                Err(refusal) => refusal,
            }
        };
        if let Some(quotas) = quotas {
            *quotas = self.local.read_quotas(local_claims);
        }
        Answer::Ready(Err(refusal))
    }
}

/// A request with claims on both stores.
struct SplitRequest {
    local_store: LocalStore,
    local_claims: PerRule<Claim>,
    shared_store: Arc<dyn Store>,
    shared_claims: PerRule<Claim>,
    /// For both stores together, on the local clock.
    deadline: Duration,
}

impl SplitRequest {
    /// Returns the refusal of the local claims that may not wait, if one of them is exhausted.
    fn find_local_refusal(&self) -> Option<Refusal> {
        let claims = &self.local_claims;
        let quotas = self.local_store.read_quotas(claims);
        (claims.iter().zip(quotas).enumerate())
            .filter(|(_, (claim, quota))| claim.timeout.is_zero() && claim.exceeds(quota))
            .find_map(|(index, (claim, _))| {
                let claim = std::slice::from_ref(claim);
                match self.reserve(&self.local_store, claim) {
                    Reservations::Ready(Err(refusal), _) => Some(refusal.at_link(index)),
                    _ => None,
                }
            })
    }

    /// Fails if the local store refuses at once.
    fn acquire_local_first(self) -> Result<Answer, Refusal> {
        let local = self.reserve(&self.local_store, &self.local_claims);
        if let Reservations::Ready(Err(refusal), _) = local {
            return Err(refusal);
        }
        Ok(Answer::Pending(Box::pin(async move {
            let local = match local.wait().await.0 {
                Ok(local) => local,
                Err(refusal) => return self.build_decision(Err(refusal), PerRule::new()),
            };
            let shared = self.acquire(&*self.shared_store, &self.shared_claims).await;
            let result = match shared.result {
                Ok(grant) => Ok(self.join(local.commit(&self.local_claims), grant)),
                Err(refusal) => {
                    drop(local);
                    Err(self.renumber(refusal))
                }
            };
            self.build_decision(result, shared.quotas)
        })))
    }

    fn acquire_shared_first(self) -> Answer {
        let shared = self.reserve(&*self.shared_store, &self.shared_claims);
        Answer::Pending(Box::pin(async move {
            let (shared, mut quotas) = match shared.wait().await {
                (Ok(shared), quotas) => (shared, quotas),
                (Err(refusal), quotas) => {
                    return self.build_decision(Err(self.renumber(refusal)), quotas);
                }
            };
            let local = self.acquire(&self.local_store, &self.local_claims).await;
            let commit = |local| self.join(local, shared.commit(&self.shared_claims));
            let result = local.result.map(commit);
            if result.is_err() {
                for (quota, claim) in quotas.iter_mut().zip(&self.shared_claims) {
                    quota.remaining = quota.remaining.saturating_add(claim.cost).min(quota.limit);
                }
            }
            self.build_decision(result, quotas)
        }))
    }

    /// Returns `claims` with no timeout that ends after the deadline.
    fn clamp_timeouts(&self, claims: &[Claim]) -> PerRule<Claim> {
        let mut claims = PerRule::from(claims);
        if self.deadline < Duration::MAX {
            // A timeout of zero would mean that the claim may not wait.
            let remaining = self.deadline.saturating_sub(self.local_store.read_clock());
            for claim in &mut claims {
                claim.timeout = claim.timeout.min(remaining.max(Duration::from_nanos(1)));
            }
        }
        claims
    }

    fn reserve(&self, store: &dyn Store, claims: &[Claim]) -> Reservations {
        let mut claims = self.clamp_timeouts(claims);
        claims.iter_mut().for_each(|claim| claim.reserves = true);
        let mut quotas = PerRule::new();
        match store.acquire(&claims, Some(&mut quotas)) {
            Answer::Ready(result) => {
                Reservations::Ready(result.map(|g| Uncommitted(g, claims.len())), quotas)
            }
            Answer::Pending(future) => Reservations::Pending(future, claims.len()),
        }
    }

    async fn acquire(&self, store: &dyn Store, claims: &[Claim]) -> Decision {
        let mut quotas = PerRule::new();
        match store.acquire(&self.clamp_timeouts(claims), Some(&mut quotas)) {
            Answer::Ready(result) => Decision { result, quotas },
            Answer::Pending(future) => future.await,
        }
    }

    /// Numbers a refusal of the shared store among all of the request's claims.
    fn renumber(&self, refusal: Refusal) -> Refusal {
        refusal.at_link(self.local_claims.len() + refusal.link().unwrap_or(0))
    }

    fn join(&self, local: Grant, shared: Grant) -> Grant {
        join_grants(local, self.local_claims.len(), shared)
    }

    fn build_decision(&self, result: Result<Grant, Refusal>, shared: PerRule<Quota>) -> Decision {
        let mut quotas = self.local_store.read_quotas(&self.local_claims);
        quotas.extend(shared);
        Decision { result, quotas }
    }
}

/// A store's answer to claims that all reserve. Dropping it charges nothing.
enum Reservations {
    Ready(Result<Uncommitted, Refusal>, PerRule<Quota>),
    /// With the number of claims.
    Pending(StoreFuture<Decision>, usize),
}

impl Reservations {
    async fn wait(self) -> (Result<Uncommitted, Refusal>, PerRule<Quota>) {
        match self {
            Self::Ready(result, quotas) => (result, quotas),
            Self::Pending(future, count) => {
                let Decision { result, quotas } = future.await;
                (result.map(|grant| Uncommitted(grant, count)), quotas)
            }
        }
    }
}

/// The reservations of a number of claims, which are cancelled unless they are committed.
struct Uncommitted(Grant, usize);

impl Uncommitted {
    /// Charges the claims that were reserved only for the other store's answer.
    fn commit(mut self, claims: &[Claim]) -> Grant {
        let mut grant = std::mem::take(&mut self.0);
        if !claims.iter().any(|claim| claim.reserves) {
            // Dropping the grant charges each estimate.
            return Grant::default();
        }
        for (index, claim) in claims.iter().enumerate().filter(|(_, c)| !c.reserves) {
            grant.settle(index, claim.cost);
        }
        grant
    }
}

impl Drop for Uncommitted {
    fn drop(&mut self) {
        (0..self.1).for_each(|claim| self.0.settle(claim, 0));
    }
}

/// Returns one grant for the `first_count` claims of `first`, followed by those of `second`.
#[inline]
pub(crate) fn join_grants(first: Grant, first_count: usize, second: Grant) -> Grant {
    if first_count == 0 {
        second
    } else if second.is_empty() {
        first
    } else {
        Grant::holding(JoinedGrants(first, first_count, second))
    }
}

struct JoinedGrants(Grant, usize, Grant);

impl Held for JoinedGrants {
    fn report(&mut self, outcome: Outcome) {
        self.0.report(outcome);
        self.2.report(outcome);
    }

    fn settle(&mut self, claim: usize, actual: u64) {
        let Self(first, first_count, second) = self;
        match claim.checked_sub(*first_count) {
            None => first.settle(claim, actual),
            Some(claim) => second.settle(claim, actual),
        }
    }
}
