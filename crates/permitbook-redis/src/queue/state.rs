//! The state of one queue, and the transitions of its waiters. All of it is under one lock.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use hashbrown::HashMap;
use permitbook::Reason;
use permitbook_core::{COMMIT_TIMEOUT, WaiterId, Waitlist};
use tokio::runtime;

use crate::Few;
use crate::connection::Signal;
use crate::counter::Key;
use crate::hold::Hold;
use crate::id::generate_id;
use crate::key::Digest;

/// Each runtime has its own queue and task, so that an idle one blocks no other.
pub(super) type QueueKey = (Digest, runtime::Id);
pub(super) type QueueMap = Mutex<HashMap<QueueKey, Queue>>;

/// The holds of a request's other links, each with the index of its link.
pub(crate) type ChainHolds = Vec<(usize, Hold)>;

pub(super) struct Queue {
    /// Identifies its entry in Redis. It is not 0, and is exact as a double.
    pub id: u64,
    /// The key of the latest request, whose limit applies to all, as in a local limiter.
    pub key: Key,
    pub waiters: Waitlist<Waiter>,
    pub signal: Arc<Signal>,
    pub has_driver: bool,
    /// When Redis last said that the first waiter's permits would be free, if time will free them.
    pub ready_at: Option<Duration>,
    /// When the current outage began.
    pub failing_since: Option<Duration>,
    /// The client's success count at the last failure, or `None` if that failure is permanent.
    success_count_at_failure: Option<u64>,
    /// The waiters whose timeout has passed, with their deadlines.
    expired: Vec<(Duration, WaiterId)>,
    /// The assigned waiters, with the times of their assignments.
    assigned: Vec<(Duration, WaiterId)>,
}

pub(super) struct Waiter {
    pub permits: u64,
    pub arrived_at: Duration,
    pub status: Status,
    pub waker: Option<Waker>,
    /// They are dropped when it is suspended, so that it blocks nobody on those links either.
    pub chain_holds: ChainHolds,
    /// Doubles with each suspension, so that a task which is always polled late is still served.
    /// It applies only while the waiter delays no other request of this queue or on another link.
    commit_timeout: Duration,
}

pub(super) enum Status {
    Pending,
    Assigned(Hold),
    /// It was not polled in time. It holds nothing and blocks nobody until it is.
    Suspended,
    Rejected {
        reason: Reason,
        is_in_outage: bool,
    },
    /// Its owner has the result.
    Finished,
}

/// What must happen after the unlock. Declare it before the lock's guard.
#[derive(Default)]
pub(super) struct Deferred {
    wakers: Few<Waker>,
    pub dropped_holds: Vec<Hold>,
    pub dropped_waker: Option<Waker>,
    /// A queue's signal, and whether to request a call.
    signal: Option<(Arc<Signal>, bool)>,
}

impl Deferred {
    pub fn request_call(&mut self, signal: &Arc<Signal>) {
        self.signal = Some((signal.clone(), true));
    }

    pub fn wake_driver(&mut self, signal: &Arc<Signal>) {
        self.signal.get_or_insert_with(|| (signal.clone(), false));
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.dropped_holds.clear();
        match &self.signal {
            Some((signal, true)) => signal.request_call(),
            Some((signal, false)) => signal.wake(),
            None => {}
        }
        self.wakers.drain(..).for_each(Waker::wake);
    }
}

impl Waiter {
    pub fn new(permits: u64, arrived_at: Duration) -> Self {
        Self {
            permits,
            arrived_at,
            status: Status::Pending,
            waker: None,
            chain_holds: Vec::new(),
            commit_timeout: Duration::from_nanos(COMMIT_TIMEOUT),
        }
    }

    /// Sets the status, and wakes the waiter. The caller sets it aside in its `Waitlist`.
    fn set_status(&mut self, status: Status, deferred: &mut Deferred) {
        let keeps_chain_holds = match status {
            Status::Suspended => false,
            // The outage policy may still grant this link.
            Status::Rejected { is_in_outage, .. } => is_in_outage,
            _ => true,
        };
        if !keeps_chain_holds {
            let holds = self.chain_holds.drain(..).map(|(_, hold)| hold);
            deferred.dropped_holds.extend(holds);
        }
        if let Status::Assigned(hold) = std::mem::replace(&mut self.status, status) {
            deferred.dropped_holds.push(hold);
        }
        deferred.wakers.extend(self.waker.take());
    }

    pub fn reject(&mut self, reason: Reason, is_in_outage: bool, deferred: &mut Deferred) {
        if !matches!(self.status, Status::Rejected { .. } | Status::Finished) {
            self.set_status(
                Status::Rejected {
                    reason,
                    is_in_outage,
                },
                deferred,
            );
        }
    }
}

impl Queue {
    pub fn new(key: Key) -> Self {
        Self {
            id: (generate_id() as u64) % (1 << 52) + 1,
            key,
            waiters: Waitlist::default(),
            signal: Arc::default(),
            has_driver: false,
            ready_at: None,
            failing_since: None,
            success_count_at_failure: None,
            expired: Vec::new(),
            assigned: Vec::new(),
        }
    }

    /// An outage that other calls met earlier counts from then, so that each new key does not wait
    /// for a grace period of its own.
    pub fn record_failure(&mut self, now: Duration) {
        let health = &self.key.dispatcher().health;
        let started_at = health.get_outage_start(now).unwrap_or(now);
        self.failing_since.get_or_insert(started_at);
        self.success_count_at_failure = Some(health.get_success_count());
    }

    /// Records a failure that no grace period would help.
    pub fn record_permanent_failure(&mut self, now: Duration) {
        self.failing_since = Some(now.saturating_sub(self.key.dispatcher().outage_grace_period));
        self.success_count_at_failure = None;
    }

    /// Whether the last call failed, and Redis has not recovered since. The queue's own next call
    /// can be much later, behind those of other queues.
    pub fn is_in_outage(&self) -> bool {
        let dispatcher = self.key.dispatcher();
        let has_recovered = |count| {
            dispatcher
                .health
                .has_recovered_since(count, dispatcher.time.now())
        };
        self.failing_since.is_some() && !self.success_count_at_failure.is_some_and(has_recovered)
    }

    pub fn reject(&mut self, id: WaiterId, reason: Reason, deferred: &mut Deferred) {
        let is_in_outage = self.is_in_outage();
        self.waiters.set_pending(id, false);
        if let Some(waiter) = self.waiters.get_mut(id) {
            waiter.reject(reason, is_in_outage, deferred);
            deferred.request_call(&self.signal);
        }
    }

    /// Rejects the waiters, in any status, whose permits match `predicate`.
    pub fn reject_matching(
        &mut self,
        predicate: impl Fn(u64) -> bool,
        reason: Reason,
        deferred: &mut Deferred,
    ) {
        for id in self.waiters.select(predicate) {
            self.reject(id, reason, deferred);
        }
    }

    /// Rejects a waiter whose `deadline` has passed, unless Redis may still grant it as of then.
    pub fn expire(&mut self, id: WaiterId, deadline: Duration, deferred: &mut Deferred) {
        let is_due =
            self.failing_since.is_none() && self.ready_at.is_some_and(|time| time <= deadline);
        match self.waiters.get_mut(id).map(|waiter| &waiter.status) {
            None => {}
            // It is pending again if it is not polled in time.
            Some(Status::Assigned(_)) => self.expired.push((deadline, id)),
            Some(Status::Pending) if is_due => self.expired.push((deadline, id)),
            Some(_) => self.reject(id, Reason::TimedOut, deferred),
        }
    }

    /// Applies [`expire`](Self::expire) again to the waiters that it has not rejected.
    pub fn reject_expired(&mut self, deferred: &mut Deferred) {
        for (deadline, id) in std::mem::take(&mut self.expired) {
            self.expire(id, deadline, deferred);
        }
    }

    /// Gives `hold` to a waiter, or drops it if that is no longer pending.
    pub fn assign(&mut self, id: WaiterId, hold: Hold, now: Duration, deferred: &mut Deferred) {
        match self.waiters.get_mut(id) {
            Some(waiter) if matches!(waiter.status, Status::Pending) => {
                waiter.set_status(Status::Assigned(hold), deferred);
                self.assigned.push((now, id));
                self.waiters.set_pending(id, false);
            }
            _ => deferred.dropped_holds.push(hold),
        }
    }

    /// Takes back the holds that were not collected in time. Returns when the next one is due.
    /// `max_timeout` keeps that within the life of a hold, which is not renewed until then.
    pub fn suspend_overdue(
        &mut self,
        now: Duration,
        max_timeout: Duration,
        deferred: &mut Deferred,
    ) -> Duration {
        let has_pending = self.waiters.pending_permits() > 0;
        let mut next_deadline = Duration::MAX;
        self.assigned.retain(|&(assigned_at, id)| {
            let waiter = self.waiters.get_mut(id);
            let Some(waiter) = waiter.filter(|waiter| matches!(waiter.status, Status::Assigned(_)))
            else {
                return false;
            };
            let commit_deadline = if has_pending || !waiter.chain_holds.is_empty() {
                assigned_at + Duration::from_nanos(COMMIT_TIMEOUT)
            } else {
                assigned_at + waiter.commit_timeout
            };
            if commit_deadline <= now {
                waiter.commit_timeout = max_timeout.min(waiter.commit_timeout * 2);
                waiter.set_status(Status::Suspended, deferred);
            } else {
                next_deadline = next_deadline.min(commit_deadline);
            }
            commit_deadline > now
        });
        next_deadline
    }
}
