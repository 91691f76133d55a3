//! The rules of the queue with nothing clever in them: no timer, no wakers, no fast path.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use permitbook::{Order, Reason};

use super::Request;
use super::counter::{Counter, Shape};
use super::fairness::{self, Pending, Tags};

/// A grant, or a reason with a retry time in milliseconds.
pub type Verdict = Result<(), (Reason, Option<u64>)>;

pub struct Naive {
    counter: Counter,
    queue_limit: u64,
    order: Order,
    /// By order of arrival.
    waiters: BTreeMap<u64, Waiter>,
    reserved: u64,
    paused_until: u64,
    granted: u64,
    refused: u64,
    assignment_count: u64,
    tags: Tags,
    headroom_quarters: u64,
}

struct Waiter {
    request: Request,
    deadline: Option<u64>,
    stage: Stage,
    was_assigned: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    /// With the time at which it is suspended, if the limit is timed, and a number that orders
    /// equal times.
    Assigned(Option<(u64, u64)>),
    Suspended,
    Refused(Reason),
}

/// In milliseconds.
const COMMIT_TIMEOUT: u64 = 50;

impl Waiter {
    fn is_assigned(&self) -> bool {
        matches!(self.stage, Stage::Assigned(_))
    }

    fn commit_deadline(&self) -> Option<(u64, u64)> {
        match self.stage {
            Stage::Assigned(deadline) => deadline,
            _ => None,
        }
    }
}

impl Naive {
    pub fn new(shape: Shape, queue_limit: u64, order: Order) -> Self {
        Self {
            counter: Counter::new(shape, 0),
            queue_limit,
            order,
            waiters: BTreeMap::new(),
            reserved: 0,
            paused_until: 0,
            granted: 0,
            refused: 0,
            assignment_count: 0,
            tags: Tags::default(),
            headroom_quarters: 0,
        }
    }

    pub fn shape(&self) -> Shape {
        self.counter.shape
    }

    pub fn now(&self) -> u64 {
        self.counter.now
    }

    /// Available, queued, granted and refused.
    pub fn stats(&self) -> [u64; 4] {
        [self.free(), self.queued(), self.granted, self.refused]
    }

    pub fn has_deadline_in(&self, millis: u64) -> bool {
        !self
            .select(|w| w.deadline == Some(self.now() + millis))
            .is_empty()
    }

    pub fn try_now(&mut self, request: Request) -> Verdict {
        match self.obstacle(request) {
            None => self.grant(request),
            Some(reason) => self.refuse(reason, request),
        }
    }

    /// `None` if the request now waits.
    pub fn ask(&mut self, id: u64, request: Request, timeout: Option<u64>) -> Option<Verdict> {
        let permits = request.permits;
        if permits == 0 || matches!(self.obstacle(request), None | Some(Reason::TooLarge)) {
            return Some(self.try_now(request));
        }
        let at_best = self
            .counter
            .clone()
            .wait_for(permits + self.count_kept(request));
        let at_best = at_best.map_or(1, |wait| wait.max(self.pause_left()).max(1));
        if timeout.is_some_and(|timeout| timeout < at_best) {
            return Some(self.refuse(Reason::TimedOut, request));
        }
        let evictable = fairness::count_evictable(&self.list_pending(), request, self.order);
        if self.queued() + permits - evictable > self.queue_limit {
            return Some(self.refuse(Reason::QueueFull, request));
        }
        while self.queued() + permits > self.queue_limit {
            let victim = fairness::find_victim(&self.list_pending(), request, self.order);
            self.end(victim, Reason::Evicted);
        }
        self.tags.join(request, &self.list_pending());
        let waiter = Waiter {
            request,
            deadline: timeout.map(|timeout| self.now() + timeout),
            stage: Stage::Waiting,
            was_assigned: false,
        };
        self.waiters.insert(id, waiter);
        self.serve();
        self.ask_again(id)
    }

    pub fn ask_again(&mut self, id: u64) -> Option<Verdict> {
        if self.waiters[&id].stage == Stage::Suspended {
            self.resume(id);
        }
        let Waiter { request, stage, .. } = self.waiters[&id];
        if stage == Stage::Waiting {
            return None;
        }
        self.waiters.remove(&id);
        Some(match stage {
            Stage::Refused(reason) => Err((reason, self.retry_time(reason, request))),
            _ => self.grant(request),
        })
    }

    pub fn abandon(&mut self, id: u64) {
        self.end(id, Reason::Abandoned);
        self.serve();
    }

    pub fn finish(&mut self, request: Request, actual: Option<u64>) {
        if request.reserves {
            self.reserved -= request.permits;
            self.charge(actual.unwrap_or(request.permits));
        } else {
            self.counter.release(request.permits);
            self.serve();
        }
    }

    pub fn charge(&mut self, permits: u64) {
        if !self.shape().is_concurrency() {
            self.counter.charge(permits);
        }
        self.apply_lockout();
        self.serve();
    }

    fn apply_lockout(&mut self) {
        if self.counter.is_locked_out() {
            self.requeue_assigned();
        }
    }

    pub fn tick(&mut self) {
        self.counter.tick();
        let now = self.now();
        for id in self.select(|w| w.commit_deadline().is_some_and(|(time, _)| time <= now)) {
            self.set_stage(id, Stage::Suspended);
        }
        for id in self.select(|w| w.deadline.is_some_and(|deadline| deadline < now)) {
            self.end(id, Reason::TimedOut);
        }
        self.serve();
        for id in self.select(|w| w.deadline == Some(now) && w.stage == Stage::Waiting) {
            self.end(id, Reason::TimedOut);
        }
        self.serve();
    }

    pub fn replenish(&mut self) {
        self.counter.replenish();
        self.serve();
    }

    pub fn pause_for(&mut self, millis: u64) {
        self.paused_until = self.paused_until.max(self.now() + millis);
        if self.pause_left() > 0 {
            self.requeue_assigned();
        }
    }

    pub fn set_limit(&mut self, shape: Shape) {
        let was_timed = self.shape().is_timed();
        self.counter.set_limit(shape);
        self.reject_oversized();
        if self.held() > self.counter.available() {
            self.requeue_assigned();
        }
        if shape.is_timed() != was_timed {
            (self.select(Waiter::is_assigned).into_iter()).for_each(|id| self.assign(id));
        }
        self.serve();
    }

    pub fn set_queue(&mut self, queue_limit: u64, order: Order) {
        (self.queue_limit, self.order) = (queue_limit, order);
        self.serve();
    }

    pub fn set_headroom(&mut self, quarters: u64) {
        self.headroom_quarters = quarters;
        self.reject_oversized();
        self.serve();
    }

    fn reject_oversized(&mut self) {
        for id in self.select(|waiter| self.count_required(waiter.request) > self.shape().size) {
            self.end(id, Reason::TooLarge);
        }
    }

    fn count_kept(&self, request: Request) -> u64 {
        let size = self.shape().size;
        let kept = (size * self.headroom_quarters).div_ceil(4).min(size - 1);
        kept * u64::from(request.priority == 0)
    }

    /// Returns the permits that must be free for `request` to be granted.
    fn count_required(&self, request: Request) -> u64 {
        request.permits.max(1) + self.count_kept(request)
    }

    pub fn reset(&mut self) {
        self.counter.reset();
        self.serve();
    }

    fn select(&self, wanted: impl Fn(&Waiter) -> bool) -> Vec<u64> {
        let matching = self.waiters.iter().filter(|(_, waiter)| wanted(waiter));
        matching.map(|(id, _)| *id).collect()
    }

    fn list_pending(&self) -> Vec<Pending> {
        let pending = (self.waiters.iter()).filter(|(_, waiter)| waiter.stage == Stage::Waiting);
        Vec::from_iter(pending.map(|(&id, waiter)| Pending {
            id,
            request: waiter.request,
            was_assigned: waiter.was_assigned,
        }))
    }

    fn sum_permits(&self, predicate: impl Fn(&Waiter) -> bool) -> u64 {
        let matching = self.waiters.values().filter(|waiter| predicate(waiter));
        matching.map(|waiter| waiter.request.permits).sum()
    }

    fn queued(&self) -> u64 {
        self.sum_permits(|waiter| waiter.stage == Stage::Waiting)
    }

    fn held(&self) -> u64 {
        self.reserved + self.sum_permits(Waiter::is_assigned)
    }

    fn free(&self) -> u64 {
        self.counter.available().saturating_sub(self.held())
    }

    fn count_ahead(&self, request: Request) -> u64 {
        fairness::count_ahead(&self.list_pending(), request.priority, self.order)
    }

    fn pause_left(&self) -> u64 {
        self.paused_until.saturating_sub(self.now())
    }

    fn obstacle(&self, request: Request) -> Option<Reason> {
        let required = self.count_required(request);
        if required > self.shape().size {
            Some(Reason::TooLarge)
        } else if self.pause_left() > 0 {
            Some(Reason::Paused)
        } else if self.free() < required || (request.permits > 0 && self.count_ahead(request) > 0) {
            Some(Reason::Exhausted)
        } else {
            None
        }
    }

    fn retry_time(&self, reason: Reason, request: Request) -> Option<u64> {
        if matches!(reason, Reason::TooLarge | Reason::Abandoned) {
            return None;
        }
        let mut charged = self.counter.clone();
        charged.add_usage(self.held());
        let wait = charged.wait_for(self.count_ahead(request) + self.count_required(request));
        let pause = Some(self.pause_left()).filter(|left| *left > 0);
        wait.max(pause).map(|wait| wait.max(1))
    }

    fn grant(&mut self, request: Request) -> Verdict {
        self.granted += u64::from(request.permits > 0);
        if request.reserves {
            self.reserved += request.permits;
        } else {
            self.counter.charge(request.permits);
            self.apply_lockout();
        }
        Ok(())
    }

    fn refuse(&mut self, reason: Reason, request: Request) -> Verdict {
        self.refused += 1;
        Err((reason, self.retry_time(reason, request)))
    }

    fn end(&mut self, id: u64, reason: Reason) {
        let stage = &mut self.waiters.get_mut(&id).unwrap().stage;
        if !matches!(stage, Stage::Refused(_)) {
            *stage = Stage::Refused(reason);
            self.refused += 1;
        }
    }

    fn requeue_assigned(&mut self) {
        for id in self.select(Waiter::is_assigned) {
            self.set_stage(id, Stage::Waiting);
        }
    }

    fn set_stage(&mut self, id: u64, stage: Stage) {
        if stage == Stage::Waiting {
            (self.tags).join(self.waiters[&id].request, &self.list_pending());
        }
        let waiter = self.waiters.get_mut(&id).unwrap();
        waiter.stage = stage;
        if waiter.is_assigned() && !std::mem::replace(&mut waiter.was_assigned, true) {
            self.tags.charge(waiter.request);
        }
    }

    fn assign(&mut self, id: u64) {
        self.assignment_count += 1;
        let deadline = (self.now() + COMMIT_TIMEOUT, self.assignment_count);
        self.set_stage(
            id,
            Stage::Assigned(self.shape().is_timed().then_some(deadline)),
        );
    }

    /// A suspended waiter that is the head of the queue takes back what later waiters have not
    /// committed, starting with the most recent assignment.
    fn resume(&mut self, id: u64) {
        self.set_stage(id, Stage::Waiting);
        while self.find_head() == Some(id) && !self.fits(id) {
            let committing = self.select(|waiter| waiter.commit_deadline().is_some());
            let latest =
                (committing.into_iter()).max_by_key(|id| self.waiters[id].commit_deadline());
            let get_key = |id| {
                let priority = self.waiters[&id].request.priority;
                (Reverse(priority), fairness::compute_rank(id, self.order))
            };
            match latest {
                Some(other) if get_key(id) < get_key(other) => {
                    self.set_stage(other, Stage::Waiting);
                }
                _ => break,
            }
        }
        self.serve();
    }

    fn find_head(&self) -> Option<u64> {
        self.tags.find_head(&self.list_pending(), self.order)
    }

    fn fits(&self, id: u64) -> bool {
        self.count_required(self.waiters[&id].request) <= self.free()
    }

    fn serve(&mut self) {
        while let Some(id) = self.find_head()
            && self.pause_left() == 0
            && self.fits(id)
        {
            self.assign(id);
        }
    }
}
