//! A request to one limiter or key that can wait.

use std::marker::PhantomData;
use std::task::{Poll, Waker, ready};

use permitbook_core::{Nanos, Reason, Refusal, RequestClass, WaiterStatus};

use super::{AcquireOptions, Consumed, Grant, Requested, WaiterHandle};
use crate::handle::{DropAction, Handle, Request};
use crate::lease::Lease;
use crate::reservation::Reservation;
use crate::shard::{Shard, Slot, State};
use crate::sync::catch_panic;

pub struct SingleRequest<'a> {
    /// It refers to nothing once the request has completed.
    handle: Handle<'a>,
    waiter: Option<WaiterHandle>,
}

impl<'a> SingleRequest<'a> {
    #[inline]
    pub(super) fn new(handle: Handle<'a>) -> Self {
        Self {
            handle,
            waiter: None,
        }
    }

    #[inline(always)]
    fn poll(
        &mut self,
        options: &AcquireOptions,
        waker: &Waker,
    ) -> Poll<Result<Handle<'a>, Refusal>> {
        let (shard, request) = (self.handle.shard.get(), self.handle.request);
        let (fast_path, time) = (&shard.fast_path, &shard.time);
        // Until it is granted, a request has a drop action only if it pins a key.
        let is_key = request.has_drop_action();
        if options.is_cancelled() {
            return Poll::Ready(Err(self.cancel_any_slot()));
        } else if self.waiter.is_some() && is_key {
            ready!(self.poll_queued::<true>(options, waker))?;
        } else if self.waiter.is_some() {
            ready!(self.poll_queued::<false>(options, waker))?;
        } else if is_key {
            ready!(self.acquire_or_enqueue::<true>(options, waker))?;
        } else if fast_path.try_grant(request.to_permit_request(), time) {
            shard.telemetry.record_grant(request.permits);
            let request = request.into_granted(fast_path.accounting());
            // Storing `request` in the handle first would stall the load that moves it out.
            return Poll::Ready(Ok(self.handle.take().map(|_| request)));
        } else if has_default_class(request, options)
            && let Some(refusal) =
                fast_path.try_refuse(request.permits, Some(options.timeout), time)
        {
            let refusal = shard.report_refusal(refusal);
            self.handle.take();
            return Poll::Ready(Err(refusal));
        } else {
            ready!(self.acquire_or_enqueue::<false>(options, waker))?;
        }
        Poll::Ready(Ok(self.handle.take()))
    }

    /// Makes the first decision under the lock.
    #[inline(never)]
    fn acquire_or_enqueue<const IS_KEY: bool>(
        &mut self,
        options: &AcquireOptions,
        waker: &Waker,
    ) -> Poll<Result<(), Refusal>> {
        if has_default_class(self.handle.request, options) {
            self.decide::<IS_KEY>(RequestClass::default(), options, waker)
        } else {
            self.decide_with_class::<IS_KEY>(options, waker)
        }
    }

    /// A copy of its own, so that the compiler removes the checks of the class from the other.
    #[cold]
    #[inline(never)]
    fn decide_with_class<const IS_KEY: bool>(
        &mut self,
        options: &AcquireOptions,
        waker: &Waker,
    ) -> Poll<Result<(), Refusal>> {
        let class = RequestClass {
            priority: self.handle.request.priority(),
            tenant: options.get_tenant(0),
        };
        self.decide::<IS_KEY>(class, options, waker)
    }

    #[inline(always)]
    fn decide<const IS_KEY: bool>(
        &mut self,
        class: RequestClass,
        options: &AcquireOptions,
        waker: &Waker,
    ) -> Poll<Result<(), Refusal>> {
        let (shard, request) = (self.handle.shard.get(), self.handle.request);
        let (slot, permits) = (request.slot().narrow::<IS_KEY>(), request.permits);
        let retry = || (shard.fast_path).retry_grant(request.to_permit_request(), &shard.time);
        let Some(mut guard) = shard.lock_unless(slot, retry) else {
            shard.telemetry.record_grant(permits);
            self.handle.request = request.into_granted(shard.fast_path.accounting());
            return Poll::Ready(Ok(()));
        };
        let deadline = options.compute_deadline(&mut guard);
        let mut queued = None;
        let granted = guard.states().update(
            slot,
            true,
            #[inline(always)]
            |state| {
                state.set_priority(class.priority);
                if (!IS_KEY && request.has_key_error()) || !state.can_grant(permits) {
                    // A key queues in a second visit, so that the copies of this one stay small.
                    if !IS_KEY {
                        queued = Some(enqueue(shard, state, request, class, deadline, waker));
                    }
                    return (true, None);
                }
                state.grant(request.to_permit_request());
                let request = request.into_granted(state.algorithm().accounting());
                (request.has_drop_action(), Some(request))
            },
        );
        if let Some(request) = granted {
            self.handle.request = request;
            guard.fill_cache();
            guard.release();
            return self.complete(&Ok(()));
        }
        let result = match queued {
            Some(result) => result,
            None => guard.update(slot, |state| {
                enqueue(shard, state, request, class, deadline, waker)
            }),
        };
        match result {
            Ok(waiter) => {
                let waiter = self.waiter.insert(waiter);
                guard.release();
                waiter.start_wait_timer(shard);
                waiter.watch_tokens(shard, slot, options);
                Poll::Pending
            }
            Err(refusal) => {
                guard.unpin(slot);
                self.handle.request = request.with_drop_action(DropAction::Nothing);
                if class == RequestClass::default() {
                    guard.cache_result(permits, &Err(refusal));
                }
                guard.release();
                self.complete(&Err(refusal))
            }
        }
    }

    #[inline(never)]
    fn poll_queued<const IS_KEY: bool>(
        &mut self,
        options: &AcquireOptions,
        waker: &Waker,
    ) -> Poll<Result<(), Refusal>> {
        let (shard, request) = (self.handle.shard.get(), self.handle.request);
        let waiter = self.waiter.as_mut().expect("the request is queued");
        let slot = request.slot().narrow::<IS_KEY>();
        waiter.watch_tokens(shard, slot, options);
        let id = waiter.id;
        // Declared before the guard, because dropping a waker runs the user's code.
        let mut old_waker = None;
        let mut result = Ok(());
        let mut guard = shard.lock();
        let mut is_pending = false;
        self.handle.request = Request::update(
            &mut guard,
            slot,
            #[inline(always)]
            |state| match state.poll_waiter(id) {
                WaiterStatus::Pending => {
                    let stored = state.waker_mut(id);
                    if !stored.as_ref().is_some_and(|old| old.will_wake(waker)) {
                        old_waker = stored.replace(waker.clone());
                    }
                    is_pending = true;
                    request
                }
                WaiterStatus::Assigned => {
                    old_waker = state.commit(id, request.to_permit_request());
                    request.into_granted(state.algorithm().accounting())
                }
                WaiterStatus::Rejected(reason) => {
                    old_waker = state.remove_waiter(id, true);
                    state.set_priority(request.priority());
                    result = Err(state.build_refusal(reason, request.permits));
                    request.with_drop_action(DropAction::Nothing)
                }
            },
        );
        if is_pending {
            guard.release();
            return Poll::Pending;
        }
        guard.fill_cache();
        guard.release();
        self.waiter = None;
        if old_waker.is_some() {
            // A panic here would lose the permits that were just granted.
            catch_panic(|| drop(old_waker));
        }
        self.complete(&result)
    }

    /// Refuses the request as `Abandoned`, unless its waiter was rejected for another reason.
    #[inline(always)]
    fn cancel(&mut self, slot: Slot) -> Refusal {
        let (shard, request) = (self.handle.shard.get(), self.handle.request);
        let waiter = self.waiter.take();
        let mut refusal = Refusal::from(Reason::Abandoned);
        let mut guard = shard.lock();
        let _old_waker = guard.states().update(
            slot,
            true,
            #[inline(always)]
            |state| {
                let Some(waiter) = &waiter else {
                    state.count_refusal();
                    return (false, None);
                };
                if let WaiterStatus::Rejected(reason) = state.waiter_status(waiter.id) {
                    state.set_priority(request.priority());
                    refusal = state.build_refusal(reason, request.permits);
                }
                (false, state.remove_waiter(waiter.id, true))
            },
        );
        guard.release();
        drop(waiter);
        self.handle.request = request.with_drop_action(DropAction::Nothing);
        self.handle.take().shard.get().report_refusal(refusal)
    }

    #[cold]
    fn cancel_any_slot(&mut self) -> Refusal {
        self.cancel(self.handle.request.slot())
    }

    /// Reports the `result`. After a refusal, the handle refers to nothing.
    #[inline(always)]
    fn complete(&mut self, result: &Result<(), Refusal>) -> Poll<Result<(), Refusal>> {
        if let Err(refusal) = result {
            return Poll::Ready(Err(self.handle.take().shard.get().report_refusal(*refusal)));
        }
        (self.handle.shard.get().telemetry).record_grant(self.handle.request.permits);
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn into_owned(mut self) -> SingleRequest<'static> {
        SingleRequest {
            handle: self.handle.take().into_owned(),
            waiter: self.waiter.take(),
        }
    }
}

/// Whether the request has no priority and no tenant. Only then may it use the rejection cache.
#[inline(always)]
fn has_default_class(request: Request, options: &AcquireOptions) -> bool {
    request.priority() == 0 && options.get_tenant(0) == RequestClass::default().tenant
}

/// Queues a request that cannot be granted now, or counts its refusal.
#[inline(always)]
fn enqueue(
    shard: &Shard,
    state: &mut State<'_>,
    request: Request,
    class: RequestClass,
    deadline: Nanos,
    waker: &Waker,
) -> Result<WaiterHandle, Refusal> {
    state.set_priority(class.priority);
    let result = match request.find_key_error(state) {
        Some(refusal) => Err(refusal),
        None => WaiterHandle::enqueue(
            shard,
            state,
            class.tenant,
            request.permits,
            deadline,
            Some(waker),
        ),
    };
    if result.is_err() {
        state.count_refusal();
    }
    result
}

impl Drop for SingleRequest<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.waiter.is_none() {
            return;
        }
        if self.handle.request.slot() == Slot::OWN {
            self.cancel(Slot::OWN);
        } else {
            self.cancel_any_slot();
        }
    }
}

macro_rules! impl_grant {
    ($grant:ident, $from_handle:expr) => {
        impl<'a> Requested for $grant<'a> {
            type Request = SingleRequest<'a>;

            #[inline]
            fn set_priority(request: &mut SingleRequest<'a>, priority: u8) {
                if request.waiter.is_none() {
                    request.handle.request = request.handle.request.with_priority(priority);
                }
            }

            #[inline(always)]
            fn poll(
                request: &mut SingleRequest<'a>,
                options: &AcquireOptions,
                waker: &Waker,
            ) -> Poll<Result<Self, Refusal>> {
                request.poll(options, waker).map_ok($from_handle)
            }
        }

        impl<'a> Grant for $grant<'a> {
            type Owned = $grant<'static>;

            #[inline]
            fn into_owned_request(request: SingleRequest<'a>) -> SingleRequest<'static> {
                request.into_owned()
            }
        }
    };
}

impl_grant!(Lease, Lease);
impl_grant!(Reservation, Reservation);
impl_grant!(Consumed, |_| Consumed(PhantomData));
