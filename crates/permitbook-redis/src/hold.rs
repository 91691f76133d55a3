//! Permits that are held: a concurrency lease, a reservation, or those assigned to a waiter.

use std::future::pending;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use permitbook::{CancelToken, Reservation};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use crate::counter::Key;
use crate::error::ErrorKind;
use crate::id::generate_id;
use crate::script::{Answer, Call, HoldId, Operation, Status};
use crate::{Error, Few, lock};

/// A renewal that fails leaves two thirds of the life in which to try again.
const RENEWALS_PER_LIFE: u32 = 3;
/// A renewal or settlement that fails is sent again this often in a life, and at least once a second.
const RETRIES_PER_LIFE: u32 = 20;
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) fn generate_hold_id() -> HoldId {
    generate_id().to_le_bytes()
}

/// Dropping it charges nothing until it is [confirmed](Self::confirm), and then its permits.
pub(crate) struct Hold {
    /// `None` once it is settled, or if it was granted unchecked in an outage.
    source: Option<Source>,
    permits: u64,
    is_confirmed: bool,
}

enum Source {
    Remote(Arc<RemoteHold>, Option<AbortHandle>),
    /// Granted in an outage.
    Local(Key, Reservation<'static>),
}

struct RemoteHold {
    key: Key,
    id: HoldId,
    permits: u64,
    life: Duration,
    /// Counted from when the last confirmed call was sent, so it is never later than Redis's.
    expires_at: Mutex<Duration>,
    /// Redis lost it before it expired, and so has not charged it.
    is_forgotten: AtomicBool,
    lost: CancelToken,
}

impl Hold {
    /// A hold that Redis has granted, or may have, to a call that was sent at `sent_at`.
    pub fn remote(key: Key, id: HoldId, permits: u64, sent_at: Duration) -> Self {
        let life = key.counter.lock_state().settings.limit.hold_life;
        let remote = RemoteHold {
            key,
            id,
            permits,
            life,
            expires_at: Mutex::new(sent_at + life),
            is_forgotten: AtomicBool::new(false),
            lost: CancelToken::new(),
        };
        Self::new(Some(Source::Remote(Arc::new(remote), None)), permits)
    }

    pub fn local(key: Key, reservation: Reservation<'static>) -> Self {
        let permits = reservation.estimate();
        Self::new(Some(Source::Local(key, reservation)), permits)
    }

    pub fn unchecked() -> Self {
        Self::new(None, 0)
    }

    fn new(source: Option<Source>, permits: u64) -> Self {
        Self {
            source,
            permits,
            is_confirmed: false,
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.source, Some(Source::Remote(..)))
    }

    pub fn is_local(&self) -> bool {
        matches!(self.source, Some(Source::Local(..)))
    }

    /// Renews it in the background from now on.
    pub fn keep_alive(&mut self) {
        if let Some(Source::Remote(remote, renewer @ None)) = &mut self.source {
            *renewer = remote.key.dispatcher().spawn(remote.clone().renew());
        }
    }

    /// Stops the renewals that [`keep_alive`](Self::keep_alive) started.
    pub fn stop_renewal(&mut self) {
        if let Some(Source::Remote(_, renewer)) = &mut self.source
            && let Some(renewer) = renewer.take()
        {
            renewer.abort();
        }
    }

    /// Records that its request was granted.
    pub fn confirm(&mut self) {
        self.is_confirmed = true;
        self.keep_alive();
    }

    /// Reads the clock too, since the task that renews may be what is blocked.
    pub fn is_lost(&self) -> bool {
        let Some(Source::Remote(remote, _)) = &self.source else {
            return false;
        };
        if remote.has_expired() {
            remote.lost.cancel();
        }
        remote.lost.is_cancelled()
    }

    pub async fn wait_until_lost(&self) {
        let Some(Source::Remote(remote, _)) = &self.source else {
            return pending().await;
        };
        while !self.is_lost() {
            let expires_at = *lock(&remote.expires_at);
            tokio::select! {
                () = remote.lost.cancelled() => {}
                () = remote.key.dispatcher().time.sleep_until(expires_at) => {}
            }
        }
    }

    /// Ends the hold, and charges `actual` to a timed limit. The future gives the result of the
    /// first attempt. After a failure, more follow in the background.
    pub fn settle(&mut self, actual: u64) -> impl Future<Output = Result<(), Error>> + use<> {
        let result = match self.source.take() {
            Some(Source::Remote(remote, renewer)) => {
                renewer.as_ref().map(AbortHandle::abort);
                Some(remote.settle(actual))
            }
            Some(Source::Local(key, reservation)) => {
                reservation.settle(actual);
                key.notify_waiters();
                None
            }
            None => None,
        };
        async {
            match result {
                Some(result) => result.await.unwrap_or_else(|_| Err(Error::no_runtime())),
                None => Ok(()),
            }
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        drop(self.settle(if self.is_confirmed { self.permits } else { 0 }));
    }
}

impl RemoteHold {
    fn read_clock(&self) -> Duration {
        self.key.dispatcher().time.now()
    }

    fn has_expired(&self) -> bool {
        self.read_clock() >= *lock(&self.expires_at)
    }

    fn compute_retry_time(&self, sent_at: Duration) -> Duration {
        sent_at + (self.life / RETRIES_PER_LIFE).min(MAX_RETRY_DELAY)
    }

    fn send(
        &self,
        operation: Operation,
        amount: u64,
        amount_if_missing: u64,
    ) -> impl Future<Output = Result<Answer, Error>> + use<> {
        let mut part = self.key.build_part(amount);
        part.ahead = amount_if_missing;
        (self.key.dispatcher()).send(Call::new(operation, &self.id, Few::from([part])))
    }

    /// Redis charges the estimate of a hold that expires. If it has lost the hold in any other way,
    /// as in a restart, all of `actual` is still to be charged.
    fn compute_uncharged(&self, actual: u64) -> u64 {
        if self.has_expired() && !self.is_forgotten.load(SeqCst) {
            actual.saturating_sub(self.permits)
        } else {
            actual
        }
    }

    fn settle(self: Arc<Self>, actual: u64) -> oneshot::Receiver<Result<(), Error>> {
        let sent_at = self.read_clock();
        let answer = self.send(Operation::Settle, actual, self.compute_uncharged(actual));
        if actual < self.permits || self.key.counter.space.counts_leases {
            self.key.notify_waiters();
        }
        let (sender, receiver) = oneshot::channel();
        self.key.dispatcher().clone().spawn(async move {
            let result = answer.await.map(drop);
            let error_kind = result.as_ref().err().map(|error| error.kind);
            let _ = sender.send(result);
            if let Some(error_kind) = error_kind {
                Box::pin(self.retry_settlement(actual, sent_at, error_kind)).await;
            }
        });
        receiver
    }

    /// Retries until the hold would have expired anyway.
    async fn retry_settlement(
        &self,
        actual: u64,
        mut sent_at: Duration,
        mut error_kind: ErrorKind,
    ) {
        let dispatcher = self.key.dispatcher();
        let Ok(_lease) = dispatcher.retry_limiter.try_acquire(1) else {
            return;
        };
        let deadline = sent_at + self.life;
        let mut may_have_run = false;
        while sent_at < deadline {
            // A missing hold may then mean that an earlier attempt charged `actual`.
            may_have_run |= error_kind == ErrorKind::Unanswered;
            dispatcher
                .time
                .sleep_until(self.compute_retry_time(sent_at))
                .await;
            sent_at = self.read_clock();
            let uncharged = if may_have_run {
                0
            } else {
                self.compute_uncharged(actual)
            };
            match self.send(Operation::Settle, actual, uncharged).await {
                Ok(_) => return,
                Err(error) => error_kind = error.kind,
            }
        }
    }

    async fn renew(self: Arc<Self>) {
        let interval = self.life / RENEWALS_PER_LIFE;
        let mut renew_at = *lock(&self.expires_at) - self.life + interval;
        loop {
            self.key.dispatcher().time.sleep_until(renew_at).await;
            let sent_at = self.read_clock();
            if self.has_expired() || self.lost.is_cancelled() {
                break;
            }
            renew_at = match self.send(Operation::Renew, 0, 0).await {
                Ok(answer) if answer.parts[0].status == Status::HoldMissing => {
                    self.is_forgotten.store(!self.has_expired(), SeqCst);
                    break;
                }
                Ok(_) => {
                    *lock(&self.expires_at) = sent_at + self.life;
                    sent_at + interval
                }
                Err(_) => self.compute_retry_time(sent_at),
            };
        }
        self.lost.cancel();
        tracing::warn!(
            limiter = &*self.key.counter.name,
            "a shared lease or reservation was lost"
        );
    }
}
