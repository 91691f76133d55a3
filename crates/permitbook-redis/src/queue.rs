//! This process's waiters, in a queue for each key and tokio runtime.
//!
//! A waiter never calls Redis. Its queue's [task](driver) does, and assigns it permits that Redis
//! holds, so a waiter that is cancelled or not polled takes nothing. `script/extended/queue.lua`
//! orders the queues of all processes.

mod driver;
mod state;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use hashbrown::hash_map::Entry;
use permitbook::{Order, Reason};
use permitbook_core::WaiterId;
use tokio::runtime::Handle;

use self::driver::Driver;
pub(crate) use self::state::ChainHolds;
use self::state::{Deferred, Queue, QueueKey, QueueMap, Status, Waiter};
use crate::counter::Key;
use crate::hold::Hold;
use crate::lock;
use crate::script::Part;

/// When a request first asked. It keeps that position in every queue that it joins.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    sequence: u64,
    time: Duration,
}

impl Arrival {
    pub fn new(time: Duration) -> Self {
        static SEQUENCE: AtomicU64 = AtomicU64::new(0);
        // Relaxed: one counter has one order, and it guards nothing else.
        let sequence = SEQUENCE.fetch_add(1, Ordering::Relaxed);
        Self { sequence, time }
    }
}

/// What a request learned before it joined.
#[derive(Clone, Copy)]
pub(crate) enum LastAttempt {
    None,
    /// Redis refused it until this time, if time will help.
    Refused(Option<Duration>),
    Failed,
}

/// Why a waiter got no permits.
pub(crate) struct Rejection {
    pub reason: Reason,
    /// Whether Redis was failing at the time.
    pub is_in_outage: bool,
}

/// The queues of one limiter.
#[derive(Clone, Default)]
pub(crate) struct Queues(Arc<QueueMap>);

impl Queues {
    /// Tells the script about the waiters who come before an incoming request for `part`.
    pub fn describe_waiters(&self, part: &mut Part) {
        let queues = lock(&self.0);
        if !queues.is_empty()
            && let Ok(runtime) = Handle::try_current()
            && let Some(queue) = queues.get(&(part.key.digest, runtime.id()))
        {
            part.queue_id = queue.id;
            if part.order == Order::OldestFirst {
                part.ahead = queue.waiters.pending_permits();
            }
        }
    }

    /// Whether the queue's bound lets a request for `permits` join.
    pub fn can_join(&self, key: &Key, permits: u64) -> bool {
        let config = key.counter.lock_state().settings.queue;
        let queues = lock(&self.0);
        let queue = Handle::try_current()
            .ok()
            .and_then(|runtime| queues.get(&(key.digest, runtime.id())));
        match queue {
            Some(queue) => queue.waiters.can_push(permits, config),
            None => permitbook_core::Waitlist::<()>::default().can_push(permits, config),
        }
    }

    pub fn sum_pending_permits(&self) -> u64 {
        let queues = lock(&self.0);
        let permits = queues.values().map(|queue| queue.waiters.pending_permits());
        permits.fold(0, u64::saturating_add)
    }

    /// Has every queue apply the limiter's settings again.
    pub fn notify_all(&self) {
        let signals: Vec<_> = lock(&self.0)
            .values()
            .map(|queue| queue.signal.clone())
            .collect();
        signals.iter().for_each(|signal| signal.request_call());
    }

    /// Waits until `permits` are held for the caller. Dropping the future leaves the queue.
    /// `chain_holds` is emptied if the future is not polled in time.
    pub async fn wait(
        &self,
        key: &Key,
        permits: u64,
        arrival: Arrival,
        deadline: Duration,
        last_attempt: LastAttempt,
        chain_holds: &mut ChainHolds,
    ) -> Result<Hold, Rejection> {
        let waiter = self
            .join(key, permits, arrival, last_attempt)
            .map_err(|reason| Rejection {
                reason,
                is_in_outage: matches!(last_attempt, LastAttempt::Failed),
            })?;
        tokio::select! {
            biased;
            result = poll_fn(|cx| waiter.poll(cx, chain_holds)) => return result,
            () = key.dispatcher().time.sleep_until(deadline) => waiter.expire(deadline),
        }
        poll_fn(|cx| waiter.poll(cx, chain_holds)).await
    }

    fn join<'a>(
        &'a self,
        key: &'a Key,
        permits: u64,
        arrival: Arrival,
        last_attempt: LastAttempt,
    ) -> Result<WaiterGuard<'a>, Reason> {
        let runtime = Handle::try_current().map_err(|_| Reason::Unavailable)?;
        let queue_key = (key.digest, runtime.id());
        let dispatcher = key.dispatcher();
        let (config, now) = (
            key.counter.lock_state().settings.queue,
            dispatcher.time.now(),
        );

        let mut deferred = Deferred::default();
        let mut queues = lock(&self.0);
        let queue = match queues.entry(queue_key) {
            Entry::Occupied(entry) if entry.get().waiters.can_push(permits, config) => {
                entry.into_mut()
            }
            Entry::Vacant(entry) => {
                let queue = Queue::new(key.clone());
                if !queue.waiters.can_push(permits, config) {
                    return Err(Reason::QueueFull);
                }
                entry.insert(queue)
            }
            Entry::Occupied(_) => return Err(Reason::QueueFull),
        };
        queue.key = key.clone();
        match last_attempt {
            LastAttempt::Refused(ready_at) if queue.waiters.pending_permits() == 0 => {
                queue.ready_at = ready_at
            }
            LastAttempt::Failed => queue.record_failure(now),
            _ => {}
        }
        let is_in_outage = queue.is_in_outage();
        let evict =
            |evicted: &mut Waiter| evicted.reject(Reason::Evicted, is_in_outage, &mut deferred);
        let waiter = Waiter::new(permits, arrival.time);
        let id = queue
            .waiters
            .push(arrival.sequence, permits, waiter, config, evict);
        let signal = queue.signal.clone();
        let has_driver = std::mem::replace(&mut queue.has_driver, true);
        drop(queues);

        if !has_driver {
            runtime
                .spawn(Driver::new(self.0.clone(), queue_key, key.clone(), signal.clone()).run());
        }
        signal.request_call();
        key.counter.reporter.telemetry.record_wait_start();
        Ok(WaiterGuard {
            queues: &self.0,
            queue_key,
            id,
            key,
            joined_at: now,
        })
    }
}

/// A waiter's entry in its queue, which it removes when it is dropped.
struct WaiterGuard<'a> {
    queues: &'a QueueMap,
    queue_key: QueueKey,
    id: WaiterId,
    key: &'a Key,
    joined_at: Duration,
}

impl WaiterGuard<'_> {
    fn with_queue<T>(&self, operation: impl FnOnce(&mut Queue, &mut Deferred) -> T) -> T {
        let mut deferred = Deferred::default();
        let mut queues = lock(self.queues);
        let queue = queues
            .get_mut(&self.queue_key)
            .expect("a queue outlives its waiters");
        let result = operation(queue, &mut deferred);
        if queue.waiters.is_empty() && !queue.has_driver {
            queues.remove(&self.queue_key);
        }
        result
    }

    /// Moves `chain_holds` into the queue while it is pending, and back with the result.
    fn poll(
        &self,
        cx: &Context<'_>,
        chain_holds: &mut ChainHolds,
    ) -> Poll<Result<Hold, Rejection>> {
        let waker = cx.waker().clone();
        self.with_queue(|queue, deferred| {
            let waiter = queue
                .waiters
                .get_mut(self.id)
                .expect("only its guard removes a waiter");
            deferred.dropped_waker = waiter.waker.replace(waker);
            if matches!(waiter.status, Status::Pending | Status::Suspended) {
                waiter.chain_holds.append(chain_holds);
            } else {
                chain_holds.append(&mut waiter.chain_holds);
            }
            match std::mem::replace(&mut waiter.status, Status::Finished) {
                Status::Assigned(hold) => return Poll::Ready(Ok(hold)),
                Status::Rejected {
                    reason,
                    is_in_outage,
                } => {
                    return Poll::Ready(Err(Rejection {
                        reason,
                        is_in_outage,
                    }));
                }
                Status::Pending => waiter.status = Status::Pending,
                Status::Suspended => {
                    waiter.status = Status::Pending;
                    queue.waiters.set_pending(self.id, true);
                    deferred.request_call(&queue.signal);
                }
                Status::Finished => unreachable!("a waiter is not polled after its result"),
            }
            Poll::Pending
        })
    }

    /// Rejects the waiter, unless its permits were due by `deadline`. Redis's next answer then decides.
    fn expire(&self, deadline: Duration) {
        self.with_queue(|queue, deferred| queue.expire(self.id, deadline, deferred));
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        // It may have a hold, which must be dropped after the unlock.
        let _waiter = self.with_queue(|queue, deferred| {
            let waiter = queue.waiters.remove(self.id)?;
            if matches!(waiter.status, Status::Pending) {
                deferred.request_call(&queue.signal);
            } else if queue.waiters.is_empty() {
                deferred.wake_driver(&queue.signal);
            }
            Some(waiter)
        });
        let waited = self
            .key
            .dispatcher()
            .time
            .now()
            .saturating_sub(self.joined_at);
        self.key.counter.reporter.telemetry.record_wait_end(waited);
    }
}
