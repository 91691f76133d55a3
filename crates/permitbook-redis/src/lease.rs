//! What a granted request keeps.

use std::fmt;
use std::future::pending;

use futures_util::future::{Either, select_all, try_join_all};

use crate::counter::Key;
use crate::hold::Hold;
use crate::{Error, Few};

/// Permits that were granted. Dropping it releases those of a concurrency limit, and charges each
/// unsettled reservation its estimate, in the background.
#[must_use = "dropping a lease releases its concurrency permits, and charges its reservations"]
#[doc(alias = "Reservation")]
pub struct SharedLease {
    links: Few<GrantedLink>,
}

pub(crate) struct GrantedLink {
    key: Key,
    permits: u64,
    status: Status,
}

enum Status {
    /// Charged in Redis.
    Charged,
    /// Charged to the local limit of an outage.
    ChargedLocally,
    Held(Hold),
    /// Settled, or granted unchecked in an outage.
    Ended,
}

impl GrantedLink {
    /// Keeps `hold` if `keeps_hold`, and otherwise charges it. With no hold, Redis has charged.
    pub fn new(key: Key, permits: u64, hold: Option<Hold>, keeps_hold: bool) -> Self {
        let status = match hold {
            None => Status::Charged,
            Some(mut hold) if keeps_hold => {
                hold.confirm();
                Status::Held(hold)
            }
            Some(mut hold) => {
                let status = match (hold.is_remote(), hold.is_local()) {
                    (true, _) => Status::Charged,
                    (_, true) => Status::ChargedLocally,
                    _ => Status::Ended,
                };
                drop(hold.settle(permits));
                status
            }
        };
        Self {
            key,
            permits,
            status,
        }
    }

    fn settle(&mut self, actual: u64) -> impl Future<Output = Result<(), Error>> + use<> {
        let excess = actual.saturating_sub(self.permits);
        let is_timed = !self.key.counter.space.counts_leases;
        let result = match std::mem::replace(&mut self.status, Status::Ended) {
            Status::Held(mut hold) => Some(Either::Left(hold.settle(actual))),
            Status::Charged if excess > 0 && is_timed => {
                Some(Either::Right(self.key.charge(excess)))
            }
            Status::ChargedLocally => {
                self.key.charge_fallback(excess);
                None
            }
            Status::Charged | Status::Ended => None,
        };
        async {
            match result {
                Some(result) => result.await,
                None => Ok(()),
            }
        }
    }
}

impl SharedLease {
    pub(crate) fn new(links: Few<GrantedLink>) -> Self {
        Self { links }
    }

    /// Gives the actual cost of a [`SharedLimiter`](crate::SharedLimiter)'s lease, or of a chain's
    /// first link. The other links end as when the lease is dropped.
    ///
    /// | The permits came from | Effect |
    /// |---|---|
    /// | `reserve` | `actual` is charged, even beyond the limit, and the rest of the estimate is freed. |
    /// | `acquire` | They are charged already. Any excess is charged too, and nothing is refunded. |
    /// | a concurrency limit | They are released. |
    ///
    /// It is sent at once. Await the result to know that it arrived, or drop it.
    pub fn settle(mut self, actual: u64) -> impl Future<Output = Result<(), Error>> + use<> {
        self.settle_at(0, actual)
    }

    /// [`settle`](Self::settle) for the link at `index` of a chain. The other links go on.
    ///
    /// # Errors
    /// If the chain has no such link, or Redis does not answer. Settling again does nothing.
    pub fn settle_at(
        &mut self,
        index: usize,
        actual: u64,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let result = self.links.get_mut(index).map(|link| link.settle(actual));
        async move {
            let no_link = || Error::permanent(format!("the lease has no link {index}"));
            result.ok_or_else(no_link)?.await
        }
    }

    /// Ends the lease as dropping does, and lets you wait for Redis to confirm it: before the
    /// process exits, for example.
    pub fn release(self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.settle_all(|permits| permits)
    }

    /// Like [`release`](Self::release), but frees the reservations and charges nothing for them.
    pub fn cancel(self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.settle_all(|_| 0)
    }

    /// Whether Redis may have given a concurrency permit or a reservation of this lease to someone
    /// else: it could not be renewed in time, or Redis has lost it. A lost lease stays lost.
    pub fn is_lost(&self) -> bool {
        self.iter_holds().any(Hold::is_lost)
    }

    /// Ends when the lease [is lost](Self::is_lost). Race your work against it, if the work must
    /// stop then.
    pub async fn lost(&self) {
        let holds: Vec<_> = self
            .iter_holds()
            .map(|hold| Box::pin(hold.wait_until_lost()))
            .collect();
        if holds.is_empty() {
            pending::<()>().await;
        }
        select_all(holds).await;
    }

    fn settle_all(
        mut self,
        get_actual: fn(u64) -> u64,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let results: Few<_> = (self.links.iter_mut())
            .map(|link| link.settle(get_actual(link.permits)))
            .collect();
        async { try_join_all(results).await.map(drop) }
    }

    fn iter_holds(&self) -> impl Iterator<Item = &Hold> {
        self.links.iter().filter_map(|link| match &link.status {
            Status::Held(hold) => Some(hold),
            _ => None,
        })
    }
}

impl fmt::Debug for SharedLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let links = self
            .links
            .iter()
            .map(|link| (&link.key.counter.name, link.permits));
        f.write_str("SharedLease ")?;
        f.debug_map().entries(links).finish()
    }
}
