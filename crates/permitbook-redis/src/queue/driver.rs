//! The task that calls Redis for one queue. It has one call in flight at most.
//!
//! Each call offers the first waiters, and describes the rest. The task calls when the queue
//! changes, when it is notified, and at the time that the last answer gave.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use permitbook::{Order, Reason};
use permitbook_core::WaiterId;

use super::state::{Deferred, Queue, QueueKey, QueueMap};
use crate::connection::{Signal, Subscription};
use crate::counter::Key;
use crate::error::ErrorKind;
use crate::hold::{Hold, generate_hold_id};
use crate::script::{Answer, Call, HoldId, Operation, WaiterRecord, encode_waiters};
use crate::{Error, Few, lock};

/// A call offers at least this many waiters, and more if the last answer had permits for them.
const MIN_OFFERED: usize = 4;
/// Bounds the work of one call in the script.
const MAX_OFFERED: usize = 128;
/// The script's own interval. Calls at its multiples share a batch with those of other queues.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// Without notifications, a queue polls at an interval that grows with the number of queues.
const POLL_INTERVAL_PER_QUEUE: Duration = Duration::from_micros(500);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// In an outage, the delay between calls is a tenth of its duration, within these bounds.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Driver {
    queues: Arc<QueueMap>,
    queue_key: QueueKey,
    key: Key,
    signal: Arc<Signal>,
    subscription: Option<Arc<Subscription>>,
    call_at: Duration,
    /// The permits that the last answer left available.
    available: u64,
    /// Whether Redis may have an entry for this queue.
    has_entry: bool,
    /// The capacity that the waiters were last compared with.
    checked_capacity: u64,
    has_finished: bool,
}

/// One call, and its result.
struct Exchange {
    offered: Vec<(WaiterId, HoldId, u64)>,
    /// Whether it listed any waiter that it did not offer.
    has_more: bool,
    sent_at: Duration,
    result: Result<Answer, Error>,
}

impl Driver {
    pub fn new(queues: Arc<QueueMap>, queue_key: QueueKey, key: Key, signal: Arc<Signal>) -> Self {
        Self {
            queues,
            queue_key,
            key,
            signal,
            subscription: None,
            call_at: Duration::ZERO,
            available: 0,
            has_entry: false,
            checked_capacity: u64::MAX,
            has_finished: false,
        }
    }

    pub async fn run(mut self) {
        let dispatcher = self.key.dispatcher().clone();
        let Ok(subscription) = dispatcher.connection.get_subscription() else {
            return;
        };
        subscription.add_listener(self.key.to_stored().id(), self.signal.clone());
        self.subscription = Some(subscription.clone());
        let mut in_flight: Option<BoxFuture<'static, Exchange>> = None;
        loop {
            let now = dispatcher.time.now();
            let Some((mut wake_at, needs_call)) = self.update_queue(now, in_flight.is_some())
            else {
                return;
            };
            if needs_call && self.call_at <= now {
                in_flight = Some(self.call_redis(subscription.channel_id).boxed());
            } else if needs_call {
                wake_at = wake_at.min(self.call_at);
            }
            let exchange = async {
                match &mut in_flight {
                    Some(exchange) => exchange.await,
                    None => pending().await,
                }
            };
            let exchange = tokio::select! {
                biased;
                exchange = exchange => exchange,
                () = self.signal.wait() => continue,
                () = dispatcher.time.sleep_until(wake_at) => continue,
            };
            in_flight = None;
            self.apply_exchange(exchange, &subscription);
        }
    }

    /// Does all that needs no call. Returns when to do so again, and whether to call Redis at
    /// `call_at`. Returns `None` if the queue was empty, and has been removed.
    fn update_queue(&mut self, now: Duration, is_calling: bool) -> Option<(Duration, bool)> {
        let mut deferred = Deferred::default();
        let mut queues = lock(&self.queues);
        let queue = queues
            .get_mut(&self.queue_key)
            .expect("a queue outlives its task");
        let state = queue.key.counter.lock_state();
        let limit = queue.key.get_limit(&state).clone();
        let (is_closed, is_policy_local) = (state.is_closed, state.settings.policy.is_local());
        let order = state.settings.queue.order();
        drop(state);

        if is_closed && (self.checked_capacity > 0 || queue.waiters.pending_permits() > 0) {
            queue.reject_matching(|_| true, Reason::Closed, &mut deferred);
        } else if limit.size < self.checked_capacity {
            queue.reject_matching(
                |permits| permits > limit.size,
                Reason::TooLarge,
                &mut deferred,
            );
        }
        self.checked_capacity = if is_closed { 0 } else { limit.size };
        // A waiter that joined while the limit was being lowered.
        while let Some(head) = queue.waiters.peek(order)
            && queue
                .waiters
                .get_mut(head)
                .is_some_and(|waiter| waiter.permits > limit.size)
        {
            queue.reject(head, Reason::TooLarge, &mut deferred);
        }

        let mut wake_at = Duration::MAX;
        if let Some(failing_since) = queue.failing_since
            && queue.is_in_outage()
        {
            let grace_period = if is_policy_local {
                Duration::ZERO
            } else {
                self.key.dispatcher().outage_grace_period
            };
            // Until `ready_at`, the waiters would have waited anyway.
            wake_at = failing_since
                .saturating_add(grace_period)
                .max(queue.ready_at.unwrap_or_default());
            if wake_at <= now {
                wake_at = serve_by_policy(queue, order, now, &mut deferred);
            }
        }
        wake_at = wake_at.min(queue.suspend_overdue(now, limit.hold_life / 2, &mut deferred));
        if !is_calling && self.signal.take_call_request() && queue.failing_since.is_none() {
            self.call_at = now;
        }

        let needs_call = !is_calling && (self.has_entry || queue.waiters.pending_permits() > 0);
        if !is_calling && !needs_call && queue.waiters.is_empty() {
            let _queue = queues.remove(&self.queue_key);
            self.has_finished = true;
            return None;
        }
        Some((wake_at, needs_call))
    }

    fn call_redis(&self, channel_id: u64) -> impl Future<Output = Exchange> + use<> {
        let (queues, queue_key, mut available) =
            (self.queues.clone(), self.queue_key, self.available);
        let dispatcher = self.key.dispatcher().clone();
        async move {
            let admission = dispatcher.admit_waiter().await;
            let sent_at = dispatcher.time.now();
            let (key, offered, has_more, call) = {
                let mut queues = lock(&queues);
                let queue = queues
                    .get_mut(&queue_key)
                    .expect("a queue outlives its task");
                let mut part = queue.key.build_part(0);
                part.queue_id = queue.id;
                let (mut offered_count, mut is_last) = (0, false);
                let ids = queue.waiters.peek_while(part.order, |permits| {
                    let is_offered = offered_count < MIN_OFFERED
                        || offered_count < MAX_OFFERED && permits <= available;
                    available = available.saturating_sub(permits);
                    offered_count += usize::from(is_offered && !is_last);
                    // One more is listed, to be the entry's first waiter if all are granted.
                    !std::mem::replace(&mut is_last, !is_offered)
                });
                let reverse = match part.order {
                    Order::OldestFirst => Order::NewestFirst,
                    Order::NewestFirst => Order::OldestFirst,
                };
                let last = queue.waiters.peek(reverse);
                let mut describe = |id| {
                    let waiter = queue.waiters.get_mut(id).expect("it was just listed");
                    WaiterRecord {
                        age: sent_at.saturating_sub(waiter.arrived_at),
                        permits: waiter.permits,
                        hold_id: generate_hold_id(),
                    }
                };
                let last_age = last.map(|id| describe(id).age).unwrap_or_default();
                let records: Vec<_> = ids.iter().copied().map(describe).collect();
                let address = (channel_id, part.key.id());
                let data = encode_waiters(
                    address,
                    &records,
                    offered_count,
                    queue.waiters.pending_permits(),
                    last_age,
                );
                let offered = (ids.iter().zip(&records).take(offered_count))
                    .map(|(id, record)| (*id, record.hold_id, record.permits));
                let call = Call::new(Operation::Serve, &data, Few::from([part]));
                (
                    queue.key.clone(),
                    offered.collect::<Vec<_>>(),
                    ids.len() > offered_count,
                    call,
                )
            };
            let holds = offered.clone();
            let undo = move || {
                for (_, hold_id, permits) in holds {
                    drop(Hold::remote(key.clone(), hold_id, permits, sent_at));
                }
            };
            let result = dispatcher
                .send_with(call, Some(Box::new(undo)), Some(admission))
                .await;
            Exchange {
                offered,
                has_more,
                sent_at,
                result,
            }
        }
    }

    fn apply_exchange(&mut self, exchange: Exchange, subscription: &Subscription) {
        let Exchange {
            offered,
            has_more,
            sent_at,
            result,
        } = exchange;
        let dispatcher = self.key.dispatcher();
        let now = dispatcher.time.now();
        let result = result
            .and_then(|answer| Ok((self.key.learn_override(&answer.parts[0].status)?, answer)));
        let poll_interval = (!subscription.is_active()).then(|| {
            (POLL_INTERVAL_PER_QUEUE * subscription.count_keys() as u32)
                .clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
        });

        let mut deferred = Deferred::default();
        let mut queues = lock(&self.queues);
        let queue = queues
            .get_mut(&self.queue_key)
            .expect("a queue outlives its task");
        match result {
            Ok((true, _)) => self.call_at = now,
            Ok((false, answer)) => {
                let (granted_count, part) = (usize::from(answer.granted_count), &answer.parts[0]);
                for &(id, hold_id, permits) in &offered[..granted_count] {
                    let hold = Hold::remote(queue.key.clone(), hold_id, permits, sent_at);
                    queue.assign(id, hold, now, &mut deferred);
                }
                self.has_entry = has_more || granted_count < offered.len();
                self.available = part.remaining;
                let due_in = part.more_in.unwrap_or_default();
                self.call_at = answer.decided_at + due_in;
                if due_in >= HEARTBEAT_INTERVAL {
                    let elapsed = self.call_at.as_nanos() % HEARTBEAT_INTERVAL.as_nanos();
                    self.call_at -= Duration::from_nanos(elapsed as u64);
                }
                if let Some(interval) = poll_interval {
                    // Only a reset could shorten a wait that the key's usage alone explains.
                    let interval = part.wait_alone.map_or(interval, |_| MAX_POLL_INTERVAL);
                    self.call_at = self.call_at.min(answer.decided_at + interval);
                }
                let wait = if due_in.is_zero() {
                    Some(due_in)
                } else {
                    part.wait
                };
                queue.ready_at = wait.map(|wait| answer.decided_at + wait);
                queue.failing_since = None;
            }
            Err(error) => {
                // Any entry expires by itself.
                self.has_entry = false;
                if error.kind == ErrorKind::Permanent {
                    queue.record_permanent_failure(now);
                } else if dispatcher.health.is_outage(&error, now) {
                    queue.record_failure(now);
                }
                let outage_duration = now.saturating_sub(queue.failing_since.unwrap_or(now));
                self.call_at =
                    sent_at + (outage_duration / 10).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
            }
        }
        queue.reject_expired(&mut deferred);
    }
}

/// Serves the waiters by the outage policy. Returns when it can serve the next one.
fn serve_by_policy(
    queue: &mut Queue,
    order: Order,
    now: Duration,
    deferred: &mut Deferred,
) -> Duration {
    while let Some(head) = queue.waiters.peek(order) {
        let permits = queue.waiters.get_mut(head).expect("it is the head").permits;
        match queue.key.reserve_fallback(permits) {
            Ok(reservation) => queue.assign(
                head,
                Hold::local(queue.key.clone(), reservation),
                now,
                deferred,
            ),
            Err(refusal) if refusal.reason() == Reason::Unavailable => {
                queue.reject(head, Reason::Unavailable, deferred)
            }
            Err(refusal) => {
                return refusal
                    .retry_after()
                    .map_or(Duration::MAX, |delay| now + delay);
            }
        }
    }
    Duration::MAX
}

impl Drop for Driver {
    /// Rejects the waiters, if the runtime shut down before the task finished.
    fn drop(&mut self) {
        if let Some(subscription) = &self.subscription {
            subscription.remove_listener(self.key.to_stored().id(), &self.signal);
        }
        let mut deferred = Deferred::default();
        let mut queues = lock(&self.queues);
        if let Some(queue) = queues
            .get_mut(&self.queue_key)
            .filter(|_| !self.has_finished)
        {
            queue.has_driver = false;
            queue.reject_matching(|_| true, Reason::Unavailable, &mut deferred);
            if queue.waiters.is_empty() {
                queues.remove(&self.queue_key);
            }
        }
    }
}
