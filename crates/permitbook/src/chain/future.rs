//! A chain that waits. It queues on one link after another, and commits all of them at once.
//!
//! Every poll locks all the links, so a link that was paused or closed meanwhile is seen before
//! anything is charged. All chains acquire their holds in one global order, so they cannot deadlock.

use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker, ready};

use permitbook_core::time::{NEVER, Nanos};
use permitbook_core::{Accounting, PermitRequest, Reason, Refusal, Tenant, WaiterId, WaiterStatus};

use super::layout::Layout;
use super::lease::ChainLease;
use super::lock_set::{Entry, LockSet, PerLink, sort_links};
use super::protocol::{self, OnRefusal, merge_refusal};
use crate::acquire::{AcquireOptions, Grant, Requested, WaiterHandle};
use crate::handle::{DropAction, Handle};
use crate::shard::{Deferred, Shard, Slot};
use crate::sync::catch_panic;

pub struct ChainRequest<'a> {
    handles: PerLink<Handle<'a>>,
    /// One for each distinct target, in the order in which holds are acquired. It is empty until
    /// the chain has to wait.
    steps: Vec<Step>,
    layout: Layout,
}

struct Step {
    /// The link's index in lock order.
    entry_index: usize,
    request: PermitRequest,
    tenant: Tenant,
    /// On this link's clock.
    deadline: Nanos,
    waiter: Option<WaiterHandle>,
}

impl<'a> ChainRequest<'a> {
    #[inline]
    pub(super) fn new(handles: PerLink<Handle<'a>>, layout: Layout) -> Self {
        Self {
            handles,
            layout,
            steps: Vec::new(),
        }
    }

    pub(crate) fn link_count(&self) -> usize {
        self.handles.len()
    }

    /// Advances as far as it can. Without a waker, it cancels the request.
    #[inline(never)]
    fn poll_locked(
        &mut self,
        options: &AcquireOptions,
        waker: Option<&Waker>,
    ) -> Poll<Result<(), Refusal>> {
        let mut entries = PerLink::new();
        sort_links(&self.handles, None, &mut entries);
        let mut removed = Removed::default();
        let mut deferred = Deferred::default();
        let mut locks = LockSet::new(&self.handles, &mut deferred);
        entries.iter_mut().for_each(|entry| locks.lock(entry));
        // The steps move to the heap only once the chain is known to queue.
        let mut planned = PerLink::new();
        let steps = if self.steps.is_empty() {
            planned = plan_steps(&entries, &mut locks, options);
            &mut planned[..]
        } else {
            &mut self.steps[..]
        };
        let mut context = PollContext {
            entries: &mut entries,
            locks: &mut locks,
            removed: &mut removed,
        };
        let outcome = context.check(steps, waker).and_then(|waker| {
            self.steps.extend(planned);
            context.advance(&mut self.steps, waker)
        });
        drop(locks);
        drop(deferred);
        // A panic here would lose the permits that were just granted.
        catch_panic(|| drop(removed));

        let Ok(Some(blocked_index)) = outcome else {
            self.steps = Vec::new();
            for entry in &entries {
                self.handles[entry.index].request = entry.request;
            }
            if let Err(refusal) = outcome {
                let handles = std::mem::take(&mut self.handles);
                return Poll::Ready(Err(protocol::report_refusal(&handles, refusal)));
            }
            protocol::report_grant(&self.handles, self.layout);
            return Poll::Ready(Ok(()));
        };
        for (step_index, step) in self.steps.iter_mut().enumerate() {
            let Handle { shard, request } = &self.handles[entries[step.entry_index].index];
            let shard = shard.get();
            if let Some(waiter) = &mut step.waiter {
                if step_index == blocked_index {
                    waiter.start_wait_timer(shard);
                } else {
                    waiter.stop_waiting();
                }
                waiter.watch_tokens(shard, request.slot(), options);
            }
        }
        Poll::Pending
    }
}

impl Drop for ChainRequest<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.steps.is_empty() {
            let _ = self.poll_locked(&AcquireOptions::default(), None);
        }
    }
}

/// Keys come first, so that a tenant who waits for its own limit holds nothing of a shared one.
/// Timed limits come before concurrency, so that no lease is idle while time passes.
fn plan_steps(
    entries: &[Entry],
    locks: &mut LockSet<'_, '_>,
    options: &AcquireOptions,
) -> PerLink<Step> {
    let mut steps = PerLink::new();
    for (entry_index, entry) in entries.iter().enumerate() {
        steps.extend(entry.sum.map(|request| Step {
            entry_index,
            request,
            tenant: options.get_tenant(entry.index),
            deadline: options.compute_deadline(locks.guard(entry)),
            waiter: None,
        }));
    }
    steps.sort_by_key(|step| {
        let entry = &entries[step.entry_index];
        let accounting = locks.update(entry, |state| state.algorithm().accounting());
        (
            !locks.shard(entry).has_keys(),
            accounting == Accounting::Leases,
        )
    });
    steps
}

/// What a poll has removed from the queues, to be dropped outside the locks.
#[derive(Default)]
struct Removed {
    waiters: PerLink<WaiterHandle>,
    wakers: PerLink<Waker>,
}

/// One poll's work under the locks.
struct PollContext<'p, 'h, 'd> {
    entries: &'p mut [Entry],
    locks: &'p mut LockSet<'h, 'd>,
    removed: &'p mut Removed,
}

impl PollContext<'_, '_, '_> {
    /// Refuses the chain if it has no `waker`, or if it can be seen to fail without queueing.
    fn check<'w>(
        &mut self,
        steps: &mut [Step],
        waker: Option<&'w Waker>,
    ) -> Result<&'w Waker, Refusal> {
        for step in steps.iter().filter(|step| step.deadline != NEVER) {
            // An untimed link that the chain has not reached would not read its clock.
            (self.locks.guard(&self.entries[step.entry_index])).read_clock();
        }
        if let Some(refusal) = self.find_waiter_refusal(steps, waker.is_none()) {
            return Err(self.refuse(steps, refusal, true));
        }
        let result = match waker {
            Some(waker) => self.check_remaining(steps).map(|()| waker),
            None if self.entries.is_empty() => Err(Reason::Abandoned.into()),
            None => Err(Refusal::from(Reason::Abandoned).at_link(0)),
        };
        result.map_err(|refusal| self.refuse(steps, refusal, false))
    }

    /// Returns the index of the step that the chain now waits on, or `None` if it is granted.
    fn advance(&mut self, steps: &mut [Step], waker: &Waker) -> Result<Option<usize>, Refusal> {
        let progress = self.acquire_holds(steps);
        match progress {
            Ok(Some(blocked_index)) => self.register_wakers(steps, blocked_index, waker),
            Ok(None) => self.commit(steps),
            Err(refusal) => _ = self.refuse(steps, refusal, false),
        }
        progress
    }

    /// A timeout or a token rejects all of the waiters at once. The one to name is the last, on
    /// which the chain was waiting.
    fn find_waiter_refusal(&mut self, steps: &[Step], is_cancelled: bool) -> Option<Refusal> {
        let refusals = steps.iter().filter_map(|step| {
            let (entry, id) = (&self.entries[step.entry_index], step.waiter.as_ref()?.id);
            self.locks.update(entry, |state| {
                let reason = match state.waiter_status(id) {
                    WaiterStatus::Rejected(reason) => reason,
                    _ => is_cancelled.then_some(Reason::Abandoned)?,
                };
                let refusal = state.build_refusal(reason, step.request.total());
                Some(refusal.at_link(entry.index))
            })
        });
        refusals.max_by_key(|refusal| match refusal.reason() {
            Reason::Abandoned => 0,
            Reason::TimedOut => 1,
            _ => 2,
        })
    }

    /// Checks the links that the chain has not reached, so that it does not queue for a request
    /// that one of them is certain to refuse. If it has reached none, this includes the queue that
    /// it would join first.
    fn check_remaining(&mut self, steps: &[Step]) -> Result<(), Refusal> {
        let mut worst = None;
        let mut first_queue = steps
            .iter()
            .any(|step| step.waiter.is_some())
            .then_some(Ok(()));
        for step in steps.iter().filter(|step| step.waiter.is_none()) {
            let (entry, permits) = (&self.entries[step.entry_index], step.request.total());
            let result = self.locks.update(entry, |state| {
                if first_queue.is_none() && !state.can_grant(permits) {
                    let result = state.check_can_enqueue_for(step.tenant, permits, step.deadline);
                    first_queue = Some(result.map_err(|refusal| refusal.at_link(entry.index)));
                }
                if let Some(refusal) = entry.find_error(state) {
                    Err(refusal)
                } else if entry.may_wait {
                    state.check_preconditions(permits, step.deadline)
                } else {
                    state.check(permits)
                }
            });
            if let Err(refusal) = result {
                merge_refusal(&mut worst, entry.index, refusal);
            }
        }
        worst.map_or(first_queue.unwrap_or(Ok(())), Err)
    }

    /// Holds each link's permits in order, and returns the index of the first step that has to wait.
    fn acquire_holds(&mut self, steps: &mut [Step]) -> Result<Option<usize>, Refusal> {
        for (step_index, step) in steps.iter_mut().enumerate() {
            let (entry, permits) = (&self.entries[step.entry_index], step.request.total());
            let (shard, tenant, deadline) = (self.locks.shard(entry), step.tenant, step.deadline);
            let is_held = self.locks.update(entry, |state| match &mut step.waiter {
                Some(waiter) if state.poll_waiter(waiter.id) == WaiterStatus::Assigned => Ok(true),
                Some(waiter) if entry.may_wait => match waiter.try_take_waiter_slot(shard) {
                    true => Ok(false),
                    false => Err(state.build_refusal(Reason::QueueFull, permits)),
                },
                Some(_) => Err((state.check(permits).err()).unwrap_or(Reason::Exhausted.into())),
                None if permits == 0 => Ok(true),
                None if state.can_grant(permits) => {
                    let id = state.enqueue_assigned_for(tenant, permits, deadline.max(state.now()));
                    step.waiter = Some(WaiterHandle::new(id));
                    Ok(true)
                }
                None => {
                    let waiter =
                        WaiterHandle::enqueue(shard, state, tenant, permits, deadline, None)?;
                    let status = state.waiter_status(waiter.id);
                    step.waiter = Some(waiter);
                    Ok(status == WaiterStatus::Assigned)
                }
            });
            if !is_held.map_err(|refusal| refusal.at_link(entry.index))? {
                return Ok(Some(step_index));
            }
            if let Some(waiter) = &mut step.waiter {
                waiter.release_waiter_slot();
            }
        }
        Ok(None)
    }

    /// Prepares to wait on the step at `blocked_index`.
    fn register_wakers(&mut self, steps: &mut [Step], blocked_index: usize, task: &Waker) {
        // A pause can send the chain back to an earlier link. Keeping later holds could deadlock.
        self.remove_waiters(&mut steps[blocked_index + 1..], false);
        let waiters = steps
            .iter()
            .filter_map(|step| Some((&self.entries[step.entry_index], step.waiter.as_ref()?.id)));
        let mut holds: Vec<_> = (waiters.clone())
            .map(|(entry, id)| {
                (
                    self.locks.shard(entry).weak_self.clone(),
                    entry.request.slot(),
                    id,
                )
            })
            .collect();
        holds.pop();
        let hold_count = holds.len();
        let task = task.clone();
        let waker = Waker::from(Arc::new(ChainWaker { holds, task }));
        for (waiter_index, (entry, id)) in waiters.enumerate() {
            let old_waker = self.locks.update(entry, |state| {
                state.set_held_for_chain(id, waiter_index < hold_count);
                state.waker_mut(id).replace(waker.clone())
            });
            self.removed.wakers.extend(old_waker);
        }
    }

    fn commit(&mut self, steps: &mut [Step]) {
        for step in steps {
            if let Some(waiter) = step.waiter.take() {
                let entry = &self.entries[step.entry_index];
                let waker =
                    (self.locks).update(entry, |state| state.commit(waiter.id, step.request));
                self.removed.wakers.extend(waker);
                self.removed.waiters.push(waiter);
            }
        }
        for entry in self.entries.iter_mut() {
            let accounting = (self.locks).update(entry, |state| state.algorithm().accounting());
            (self.locks).finish_link(entry, entry.request.into_granted(accounting));
        }
    }

    /// Ends the chain. If `is_from_waiter`, the refusal is counted by the removal of that waiter.
    fn refuse(&mut self, steps: &mut [Step], refusal: Refusal, is_from_waiter: bool) -> Refusal {
        self.remove_waiters(steps, is_from_waiter);
        for entry in self.entries.iter_mut() {
            if !is_from_waiter && refusal.link() == Some(entry.index) {
                self.locks.update(entry, |state| state.count_refusal());
            }
            (self.locks).finish_link(entry, entry.request.with_drop_action(DropAction::Nothing));
        }
        refusal
    }

    fn remove_waiters(&mut self, steps: &mut [Step], is_refused: bool) {
        for step in steps {
            if let Some(waiter) = step.waiter.take() {
                let entry = &self.entries[step.entry_index];
                let waker = (self.locks).update(entry, |s| s.remove_waiter(waiter.id, is_refused));
                self.removed.wakers.extend(waker);
                self.removed.waiters.push(waiter);
            }
        }
    }
}

/// Starts the commit timeouts of a chain's holds when the chain is woken. Otherwise a chain that
/// is never polled again would keep them for good.
struct ChainWaker {
    holds: Vec<(Weak<Shard>, Slot, WaiterId)>,
    task: Waker,
}

impl Wake for ChainWaker {
    fn wake(self: Arc<Self>) {
        // The task is woken last. If a concurrent poll has just renewed the holds, the poll that
        // follows this wake-up renews them again.
        for (shard, slot, id) in &self.holds {
            if let Some(shard) = shard.upgrade() {
                (shard.lock()).update_if_present(*slot, |state| state.start_commit_timeout(*id));
            }
        }
        self.task.wake_by_ref();
    }
}

impl<'a> Requested for ChainLease<'a> {
    type Request = ChainRequest<'a>;

    fn set_priority(request: &mut ChainRequest<'a>, priority: u8) {
        if request.steps.is_empty() {
            for handle in &mut request.handles {
                handle.request = handle.request.with_priority(priority);
            }
        }
    }

    #[inline]
    fn poll(
        request: &mut ChainRequest<'a>,
        options: &AcquireOptions,
        waker: &Waker,
    ) -> Poll<Result<Self, Refusal>> {
        let waker = (!options.is_cancelled()).then_some(waker);
        let is_granted_at_once = request.steps.is_empty()
            && waker.is_some()
            && protocol::try_acquire(
                &mut request.handles,
                request.layout,
                &mut [],
                OnRefusal::Ignore,
            )
            .is_ok();
        if !is_granted_at_once {
            ready!(request.poll_locked(options, waker))?;
        }
        Poll::Ready(Ok(ChainLease::new(std::mem::take(&mut request.handles))))
    }
}

impl<'a> Grant for ChainLease<'a> {
    type Owned = ChainLease<'static>;

    fn into_owned_request(mut request: ChainRequest<'a>) -> ChainRequest<'static> {
        ChainRequest {
            handles: request.handles.drain(..).map(Handle::into_owned).collect(),
            steps: std::mem::take(&mut request.steps),
            layout: request.layout,
        }
    }
}
