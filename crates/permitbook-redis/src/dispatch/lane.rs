//! Decides which calls go together, and when.
//!
//! Calls queue in a lane for their slot (slot 0, outside a cluster) and tokio runtime. A task on
//! that runtime sends the queued calls, and ends when there are none. Nothing waits for a batch to
//! fill: a single call is sent at once, and batches grow only while earlier ones are in flight.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::future::BoxFuture;
use hashbrown::hash_map::Entry;
use smallvec::SmallVec;
use tokio::runtime::{self, Handle};

use super::{Dispatcher, Queued};
use crate::lock;

/// With more than one batch on its way, the server and this process work at the same time.
const BATCHES_IN_FLIGHT: usize = 4;
/// A queue up to this long goes as one batch, and a longer one is split.
const SMALL_BATCH: usize = 32;
/// Keeps one run of the script, during which the server does nothing else, to about a millisecond.
const LARGEST_BATCH: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct LaneId {
    runtime: runtime::Id,
    slot: u16,
}

#[derive(Default)]
pub(super) struct Lane {
    queue: VecDeque<Queued>,
    task: Option<Waker>,
}

/// Adds a call to the slot's lane. Returns whether it is the first there.
pub(super) fn push(dispatcher: &Arc<Dispatcher>, runtime: Handle, slot: u16, call: Queued) -> bool {
    let id = LaneId {
        runtime: runtime.id(),
        slot,
    };
    let mut lanes = lock(&dispatcher.lanes);
    let entry = lanes.entry(id);
    let is_new = matches!(entry, Entry::Vacant(_));
    let lane = entry.or_default();
    lane.queue.push_back(call);
    let task = lane.task.take();
    drop(lanes);

    if is_new {
        let task = LaneTask {
            dispatcher: dispatcher.clone(),
            id,
            finished: false,
        };
        dispatcher.spawn_on(runtime, task.run());
    } else if let Some(task) = task {
        task.wake();
    }
    is_new
}

type InFlight<'a> = SmallVec<BoxFuture<'a, ()>, BATCHES_IN_FLIGHT>;

struct LaneTask {
    dispatcher: Arc<Dispatcher>,
    id: LaneId,
    finished: bool,
}

impl LaneTask {
    async fn run(mut self) {
        let dispatcher = self.dispatcher.clone();
        let mut in_flight = InFlight::new();
        let mut has_yielded = false;
        poll_fn(|cx| {
            if std::mem::take(&mut has_yielded) {
                self.send_gathered(&dispatcher, &mut in_flight, cx);
            }
            // Oldest first, since several may be waiting for the same connection.
            let is_answered = |batch: &mut BoxFuture<'_, ()>| batch.as_mut().poll(cx).is_ready();
            if let Some(answered) = in_flight.iter_mut().position(is_answered) {
                drop(in_flight.remove(answered));
                // Redis answers together what arrives together. Letting these callers ask again
                // before the next hear their answers keeps the two sides from taking turns.
                if !in_flight.is_empty() {
                    has_yielded = true;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
            self.send_gathered(&dispatcher, &mut in_flight, cx);
            match self.finished {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }

    fn send_gathered<'a>(
        &mut self,
        dispatcher: &'a Dispatcher,
        in_flight: &mut InFlight<'a>,
        cx: &mut Context<'_>,
    ) {
        while in_flight.len() < BATCHES_IN_FLIGHT
            && let Some(batch) = self.next_batch(in_flight.is_empty(), cx)
        {
            let mut batch = Box::pin(dispatcher.send_batch(self.id.slot, batch));
            if batch.as_mut().poll(cx).is_pending() {
                in_flight.push(batch);
            }
        }
    }

    fn next_batch(&mut self, is_idle: bool, cx: &Context<'_>) -> Option<Vec<Queued>> {
        let mut lanes = lock(&self.dispatcher.lanes);
        let lane = lanes
            .get_mut(&self.id)
            .expect("only its task removes a lane");
        let waiting = lane.queue.len();
        if waiting > 0 {
            let size = (waiting / 2).clamp(SMALL_BATCH, LARGEST_BATCH).min(waiting);
            return Some(lane.queue.drain(..size).collect());
        }
        if is_idle {
            lanes.remove(&self.id);
            self.finished = true;
        } else {
            lane.task = Some(cx.waker().clone());
        }
        None
    }
}

impl Drop for LaneTask {
    /// Removes the lane, and fails its calls, if the runtime shut down before the task finished.
    fn drop(&mut self) {
        if !self.finished {
            let lane = lock(&self.dispatcher.lanes).remove(&self.id);
            drop(lane);
        }
    }
}
