//! Puts concurrent calls into one run of the script.

mod lane;
mod refusal_cache;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use hashbrown::HashMap;
use permitbook::{ConfigError, Lease, Limit, Limiter};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

use self::lane::{Lane, LaneId};
use self::refusal_cache::RefusalCache;
use crate::connection::{Connection, Sharding};
use crate::error::ErrorKind;
use crate::health::Health;
use crate::script::{Answer, Call, Invocation, Operation, Status, decode_answers};
use crate::time::Time;
use crate::{Error, Few, lock, metrics};

/// A take is not sent in the last quarter of its timeout. Under overload every call reaches the
/// front that late, and all would be charged for answers that nobody waits for any more.
const ANSWER_SHARE_OF_TIMEOUT: u32 = 4;
/// So few calls are answered well within any timeout, however many requests wait.
const MAX_WAITER_CALLS: u64 = 4096;

pub(crate) struct Dispatcher {
    pub connection: Connection,
    timeout: Duration,
    pub time: Time,
    pub outage_grace_period: Duration,
    pub refusal_cache: RefusalCache,
    pub health: Health,
    /// Bounds the calls that wait for Redis.
    call_limiter: Limiter,
    /// Bounds those of requests that may wait, which queue for it instead of being refused.
    waiter_limiter: Limiter,
    /// Bounds the settlements that failed, and wait to be sent again.
    pub retry_limiter: Limiter,
    lanes: Mutex<HashMap<LaneId, Lane>>,
    /// The runtime last used, for leases that are dropped outside any.
    runtime: Mutex<Option<Handle>>,
}

type Caller = oneshot::Sender<(Result<Answer, Error>, UndoGuard)>;
pub(crate) type Undo = Box<dyn FnOnce() + Send + Sync>;

/// Undoes a take when it is dropped, unless its caller has received the answer.
struct UndoGuard(Option<Undo>);

impl Drop for UndoGuard {
    fn drop(&mut self) {
        if let Some(undo) = self.0.take() {
            undo();
        }
    }
}

struct Queued {
    call: Call,
    undo: Option<Undo>,
    caller: Caller,
    deadline: Instant,
    admission: Option<Lease<'static>>,
    is_from_waiter: bool,
}

impl Dispatcher {
    pub fn new(
        connection: Connection,
        timeout: Duration,
        outage_grace_period: Duration,
        time: Time,
        max_pending: u64,
    ) -> Result<Self, ConfigError> {
        let build_limiter = |calls| Limiter::builder(Limit::concurrency(calls)).silent().build();
        Ok(Self {
            connection,
            timeout,
            time,
            outage_grace_period,
            refusal_cache: RefusalCache::default(),
            health: Health::default(),
            call_limiter: build_limiter(max_pending)?,
            waiter_limiter: build_limiter(max_pending.min(MAX_WAITER_CALLS))?,
            retry_limiter: build_limiter(max_pending)?,
            lanes: Mutex::default(),
            runtime: Mutex::default(),
        })
    }

    /// Queues `call` now, so that the calls of one runtime reach the server in order.
    /// The future gives the answer. Dropping it withdraws only a take or look that is not yet sent.
    pub fn send(
        self: &Arc<Self>,
        call: Call,
    ) -> impl Future<Output = Result<Answer, Error>> + use<> {
        self.send_with(call, None, None)
    }

    /// Returns the admission for one call of a request that may wait, unless others have them all.
    pub fn try_admit_waiter(&self) -> Option<Lease<'static>> {
        self.waiter_limiter
            .try_acquire(1)
            .ok()
            .map(Lease::into_owned)
    }

    /// Waits for such an admission. Only a queue's task may do so: a request that is not polled
    /// would keep the admission from all the others.
    pub async fn admit_waiter(&self) -> Lease<'static> {
        let lease = self.waiter_limiter.acquire(1).await;
        lease
            .expect("the queue is unbounded and never closed")
            .into_owned()
    }

    /// Like [`send`](Self::send). It calls `undo` if permits may have been granted and the future
    /// does not say so. That waits for the call to end: a redirect could let `undo` overtake it.
    /// With the `admission` of a waiter, the call does not count against `max_pending`, and has no
    /// timeout but that of its batch: the time that it queues behind other calls is no outage.
    pub fn send_with(
        self: &Arc<Self>,
        call: Call,
        undo: Option<Undo>,
        admission: Option<Lease<'static>>,
    ) -> impl Future<Output = Result<Answer, Error>> + use<> {
        let deadline = Instant::now() + self.timeout;
        let is_from_waiter = admission.is_some();
        let (caller, delivery) = oneshot::channel();
        let queued = Queued {
            call,
            undo,
            caller,
            deadline,
            admission,
            is_from_waiter,
        };
        let is_first = self
            .enqueue(queued)
            .inspect_err(|error| self.health.record_error(error));
        let dispatcher = self.clone();
        async move {
            // A batch has a timeout of its own, so only a call that waits for one needs a timer.
            let is_first = is_first?;
            let delivery = if Handle::try_current().is_err() {
                Err(Error::no_runtime())
            } else if is_first || is_from_waiter {
                delivery.await.map_err(|_| Error::no_runtime())
            } else {
                match timeout_at(deadline, delivery).await {
                    Ok(delivery) => delivery.map_err(|_| Error::no_runtime()),
                    Err(_) => Err(Error::new("Redis gave no answer within the timeout")
                        .with_kind(ErrorKind::Unanswered)),
                }
            };
            let (answer, mut undo_guard) =
                delivery.inspect_err(|error| dispatcher.health.record_error(error))?;
            if answer.is_ok() {
                undo_guard.0 = None;
            }
            answer
        }
    }

    /// Returns whether the call is the first in its lane.
    fn enqueue(self: &Arc<Self>, mut queued: Queued) -> Result<bool, Error> {
        let runtime = self.select_runtime().ok_or_else(Error::no_runtime)?;
        let call = &queued.call;
        // Holds bound their own renewals and settlements, and refusing those would only lose them.
        if queued.admission.is_none()
            && !matches!(call.operation, Operation::Renew | Operation::Settle)
        {
            let lease = self.call_limiter.try_acquire(1).map_err(|_| {
                Error::new("too many calls are waiting for Redis (`max_pending`)")
                    .with_kind(ErrorKind::Overloaded)
            })?;
            queued.admission = Some(lease.into_owned());
        }
        self.refusal_cache.invalidate(call);
        let slot = if self.connection.is_cluster() {
            call.parts[0].key.slot()
        } else {
            0
        };
        Ok(lane::push(self, runtime, slot, queued))
    }

    /// Runs `task` on the current runtime, or else the last. Without one, `task` is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Option<AbortHandle> {
        Some(self.spawn_on(self.select_runtime()?, task))
    }

    fn select_runtime(&self) -> Option<Handle> {
        Handle::try_current()
            .ok()
            .or_else(|| lock(&self.runtime).clone())
    }

    fn spawn_on(
        &self,
        runtime: Handle,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> AbortHandle {
        let task = runtime.spawn(task).abort_handle();
        let _previous = lock(&self.runtime).replace(runtime);
        task
    }

    async fn send_batch(&self, slot: u16, mut batch: Vec<Queued>) {
        let now = Instant::now();
        let answered_by = now + self.timeout / ANSWER_SHARE_OF_TIMEOUT;
        for queued in batch.extract_if(.., |queued| !queued.is_needed(now, answered_by)) {
            if !queued.caller.is_closed() {
                let error = Error::new("earlier calls kept Redis busy for most of the timeout");
                self.deliver(queued, Err(error.with_kind(ErrorKind::Overloaded)));
            }
        }
        if batch.is_empty() {
            return;
        }
        let deadline = now + self.timeout;
        match self.connection.get_sharding(deadline).await {
            Ok(Sharding::Unsharded) => self.run_script(slot, batch, deadline).await,
            Ok(sharding) => {
                let groups = self.split_batch(batch, &sharding);
                let runs = groups.map(|group| self.run_script(slot, group, deadline));
                join_all(runs).await;
            }
            Err(error) => self.fail_batch(slot, batch, &error),
        }
    }

    /// Groups the calls that may share a run of the script, preserving their order in each group.
    /// A call whose own keys may be on different servers fails.
    fn split_batch(
        &self,
        batch: Vec<Queued>,
        sharding: &Sharding,
    ) -> impl Iterator<Item = Vec<Queued>> {
        let mut groups: HashMap<u128, Vec<Queued>> = HashMap::new();
        for queued in batch {
            match sharding.compute_group(&queued.call) {
                Ok(group) => groups.entry(group).or_default().push(queued),
                Err(error) => self.deliver(queued, Err(error)),
            }
        }
        groups.into_values()
    }

    async fn run_script(&self, slot: u16, batch: Vec<Queued>, deadline: Instant) {
        let mut calls: Vec<(&Call, u16)> = Vec::with_capacity(batch.len());
        for Queued { call, .. } in &batch {
            match calls.last_mut() {
                Some((last, repeats)) if last.is_repeated_by(call) => *repeats += 1,
                _ => calls.push((call, 1)),
            }
        }

        let sent_at = self.time.now();
        let epoch = self.refusal_cache.get_epoch(sent_at);
        let invocation = Invocation::new(&calls, &self.time, sent_at);
        let reply = self.connection.run(slot, &invocation, deadline).await;
        let decided_at = if self.time.manual.is_some() {
            sent_at
        } else {
            self.time.now()
        };
        let answers = match reply.and_then(|reply| decode_answers(&reply, &calls, decided_at)) {
            Ok(answers) => answers,
            Err(error) => return self.fail_batch(slot, batch, &error),
        };
        metrics::record_latency(deadline - self.timeout);
        self.health.record_success(slot);
        self.refusal_cache.update(&calls, &answers, epoch);
        let repeat_counts: Few<u16> = calls.iter().map(|&(_, repeats)| repeats).collect();
        let repeats = (answers.iter().zip(repeat_counts))
            .flat_map(|(answer, repeats)| (0..repeats).map(move |index| (answer, index)));
        for (queued, (answer, index)) in batch.into_iter().zip(repeats) {
            let result = check_statuses(answer.select_repeat(index, &queued.call), &queued.call);
            self.deliver(queued, result);
        }
    }

    fn fail_batch(&self, slot: u16, batch: Vec<Queued>, error: &Error) {
        self.health
            .record_failure(slot, error.kind, self.time.now());
        for queued in batch {
            self.deliver(queued, Err(error.clone()));
        }
    }

    fn deliver(&self, queued: Queued, result: Result<Answer, Error>) {
        let may_be_granted = match &result {
            Ok(answer) => answer.granted_count > 0,
            Err(error) => {
                // A waiter whose call was not sent goes on waiting, so nothing has failed.
                if !queued.is_from_waiter || error.kind != ErrorKind::Overloaded {
                    self.health.record_error(error);
                }
                error.kind == ErrorKind::Unanswered
            }
        };
        drop(queued.admission);
        let undo_guard = UndoGuard(queued.undo.filter(|_| may_be_granted));
        let _ = queued.caller.send((result, undo_guard));
    }
}

/// Converts the statuses that mean that the script could not decide.
fn check_statuses(answer: Answer, call: &Call) -> Result<Answer, Error> {
    for (part_answer, part) in answer.parts.iter().zip(&call.parts) {
        if part_answer.status == Status::Unreadable {
            return Err(Error::permanent(format!(
                "the Redis key {:?} is not in format version 1 or 2: upgrade this program, or delete the key",
                String::from_utf8_lossy(&part.key.name())
            )));
        } else if part_answer.status == Status::ClockSkew {
            return Err(Error::permanent(
                "the clocks of Redis and of this machine differ by more than a calendar window",
            ));
        }
    }
    Ok(answer)
}

impl Queued {
    fn is_needed(&self, now: Instant, answered_by: Instant) -> bool {
        match self.call.operation {
            Operation::Take | Operation::Look | Operation::Serve => {
                answered_by < self.deadline && !self.caller.is_closed()
            }
            _ => now < self.deadline,
        }
    }
}
