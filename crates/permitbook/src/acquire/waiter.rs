//! A request's entry in one wait queue, and what can cancel it. Single requests and chains share it.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use permitbook_core::time::{NEVER, Nanos, to_nanos};
use permitbook_core::{Reason, Refusal, Tenant, WaiterId};
use smallvec::SmallVec;

use crate::cancel::Cancellation;
use crate::clock::TimeSource;
use crate::shard::{Shard, ShardGuard, Slot, State};
use crate::sync::AtomicUsize;
use crate::telemetry::Telemetry;

/// A request's timeout, cancel tokens and tenants.
pub struct AcquireOptions {
    pub(crate) timeout: Nanos,
    extras: InlineDropOption<Extras>,
}

/// A sole token needs no allocation.
enum Extras {
    Token(Cancellation),
    Boxed(Box<BoxedExtras>),
}

#[derive(Default)]
struct BoxedExtras {
    tokens: SmallVec<Cancellation, 3>,
    /// The tenant of the links that `link_tenants` does not list.
    tenant: Tenant,
    link_tenants: SmallVec<(usize, Tenant), 1>,
}

/// An `Option` whose drop glue is one comparison and a call, and so is always inlined. With
/// plain `Option`s in it, a future that is granted at once costs twice as much.
pub(super) struct InlineDropOption<T>(pub(super) ManuallyDrop<Option<T>>);

impl<T> InlineDropOption<T> {
    const NONE: Self = Self::new(None);

    #[inline]
    pub(super) const fn new(value: Option<T>) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Drop for InlineDropOption<T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn clear<T>(value: &mut Option<T>) {
            *value = None;
        }
        if self.0.is_some() {
            clear(&mut *self.0);
        }
    }
}

impl Default for AcquireOptions {
    #[inline]
    fn default() -> Self {
        Self {
            timeout: NEVER,
            extras: InlineDropOption::NONE,
        }
    }
}

impl AcquireOptions {
    /// Shortens the timeout to `timeout`. It never lengthens it.
    #[inline]
    pub fn add_timeout(&mut self, timeout: Duration) {
        self.timeout = self.timeout.min(to_nanos(timeout));
    }

    /// Returns the shortest timeout that was added, or `Duration::MAX`.
    pub fn get_timeout(&self) -> Duration {
        match self.timeout {
            NEVER => Duration::MAX,
            timeout => Duration::from_nanos(timeout),
        }
    }

    /// Ends when any of the tokens fires.
    pub async fn cancelled(&self) {
        let listen = |token| Box::pin(Cancellation::cancelled(token));
        let mut listeners: Vec<_> = self.tokens().map(listen).collect();
        std::future::poll_fn(|cx| {
            let mut results = listeners
                .iter_mut()
                .map(|listener| listener.as_mut().poll(cx));
            results.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await;
    }

    /// Adds a token. Any one of them cancels the request.
    #[inline]
    pub fn add_token(&mut self, token: Cancellation) {
        match *self.extras.0 {
            None => *self.extras.0 = Some(Extras::Token(token)),
            Some(_) => self.update_boxed(|extras| extras.tokens.push(token)),
        }
    }

    /// Sets the tenant of the link at `link_index`, or with `None`, of every other link.
    pub(super) fn set_tenant(&mut self, link_index: Option<usize>, tenant: Tenant) {
        self.update_boxed(|extras| match link_index {
            Some(index) => extras.link_tenants.push((index, tenant)),
            None => extras.tenant = tenant,
        });
    }

    /// Returns the tenant of the link at `link_index`, which is 0 for a single request.
    #[inline]
    pub(crate) fn get_tenant(&self, link_index: usize) -> Tenant {
        let Some(Extras::Boxed(extras)) = &*self.extras.0 else {
            return Tenant::ANONYMOUS;
        };
        std::hint::cold_path();
        let own = (extras.link_tenants.iter()).rfind(|(index, _)| *index == link_index);
        own.map_or(extras.tenant, |(_, tenant)| *tenant)
    }

    fn update_boxed(&mut self, change: impl FnOnce(&mut BoxedExtras)) {
        let mut extras = match self.extras.0.take() {
            Some(Extras::Boxed(extras)) => extras,
            Some(Extras::Token(token)) => Box::new(BoxedExtras {
                tokens: SmallVec::from([token]),
                ..BoxedExtras::default()
            }),
            None => Box::default(),
        };
        change(&mut extras);
        *self.extras.0 = Some(Extras::Boxed(extras));
    }

    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        self.extras.0.is_some() && self.has_cancelled_token()
    }

    fn has_cancelled_token(&self) -> bool {
        self.tokens().any(Cancellation::is_cancelled)
    }

    /// Returns when the timeout passes if it starts now, on the clock of `guard`'s shard.
    #[inline]
    pub(crate) fn compute_deadline(&self, guard: &mut ShardGuard<'_>) -> Nanos {
        match self.timeout {
            NEVER => NEVER,
            timeout => guard.read_clock().saturating_add(timeout),
        }
    }

    #[inline]
    fn tokens(&self) -> impl Iterator<Item = &Cancellation> {
        match &*self.extras.0 {
            None => [].iter(),
            Some(Extras::Token(token)) => std::slice::from_ref(token).iter(),
            Some(Extras::Boxed(extras)) => extras.tokens.iter(),
        }
    }
}

/// Dropping it runs telemetry and locks its tokens, so that must happen outside every lock.
pub(crate) struct WaiterHandle {
    pub(crate) id: WaiterId,
    /// Boxed, since most waiters have none and a future should be small.
    extensions: Option<Box<WaiterExtensions>>,
}

#[derive(Default)]
struct WaiterExtensions {
    token_watches: Vec<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
    wait_timer: Option<WaitTimer>,
    waiter_slot: Option<WaiterSlot>,
}

impl WaiterHandle {
    #[inline]
    pub(crate) fn new(id: WaiterId) -> Self {
        Self {
            id,
            extensions: None,
        }
    }

    /// Queues a request for `permits` that cannot be granted now, unless it may not wait.
    #[inline(always)]
    pub(crate) fn enqueue(
        shard: &Shard,
        state: &mut State<'_>,
        tenant: Tenant,
        permits: u64,
        deadline: Nanos,
        waker: Option<&Waker>,
    ) -> Result<Self, Refusal> {
        state.check_can_enqueue_for(tenant, permits, deadline)?;
        let extensions = match &shard.free_waiter_slots {
            None => None,
            Some(free_slots) => match take_waiter_slot(free_slots) {
                None => return Err(state.build_refusal(Reason::QueueFull, permits)),
                extensions => extensions,
            },
        };
        let id = state.enqueue_for(tenant, permits, deadline, waker.cloned());
        Ok(Self { id, extensions })
    }

    /// Reports to telemetry that the request waits on `shard`, unless that has been reported.
    #[inline]
    pub(crate) fn start_wait_timer(&mut self, shard: &Shard) {
        if shard.telemetry.is_enabled() {
            let extensions = self.extensions.get_or_insert_default();
            (extensions.wait_timer).get_or_insert_with(|| WaitTimer::start(shard));
        }
    }

    /// Ends the wait of a chain that has moved on to another link.
    pub(crate) fn stop_waiting(&mut self) {
        if let Some(extensions) = &mut self.extensions {
            extensions.wait_timer = None;
        }
    }

    /// Counts a chain's former hold against `max_waiters`. Returns false if that is reached.
    pub(crate) fn try_take_waiter_slot(&mut self, shard: &Shard) -> bool {
        let Some(free_slots) = &shard.free_waiter_slots else {
            return true;
        };
        let slot = &mut self.extensions.get_or_insert_default().waiter_slot;
        *slot = slot.take().or_else(|| WaiterSlot::try_take(free_slots));
        slot.is_some()
    }

    /// Stops counting against `max_waiters`. It runs none of the user's code.
    pub(crate) fn release_waiter_slot(&mut self) {
        if let Some(extensions) = &mut self.extensions {
            extensions.waiter_slot = None;
        }
    }

    /// Makes each token cancel the waiter as it fires rather than at the next poll, since the
    /// permits must go to the next waiter even if there is no next poll.
    #[inline]
    pub(crate) fn watch_tokens(&mut self, shard: &Shard, slot: Slot, options: &AcquireOptions) {
        if options.extras.0.is_some() {
            self.watch_new_tokens(shard, slot, options);
        }
    }

    fn watch_new_tokens(&mut self, shard: &Shard, slot: Slot, options: &AcquireOptions) {
        let watch_count = (self.extensions.as_ref()).map_or(0, |e| e.token_watches.len());
        for token in options.tokens().skip(watch_count) {
            let waker = Waker::from(Arc::new(CancelWaker {
                shard: shard.weak_self.clone(),
                slot,
                id: self.id,
            }));
            let token = token.clone();
            let mut watch = Box::pin(async move { token.cancelled().await });
            if (watch.as_mut().poll(&mut Context::from_waker(&waker))).is_ready() {
                waker.wake();
            }
            (self.extensions.get_or_insert_default().token_watches).push(watch);
        }
    }
}

#[inline(never)]
fn take_waiter_slot(free_slots: &Arc<AtomicUsize>) -> Option<Box<WaiterExtensions>> {
    Some(Box::new(WaiterExtensions {
        waiter_slot: Some(WaiterSlot::try_take(free_slots)?),
        ..WaiterExtensions::default()
    }))
}

struct CancelWaker {
    shard: Weak<Shard>,
    slot: Slot,
    id: WaiterId,
}

impl Wake for CancelWaker {
    fn wake(self: Arc<Self>) {
        if let Some(shard) = self.shard.upgrade() {
            (shard.lock()).update_if_present(self.slot, |state| state.cancel_waiter(self.id));
        }
    }
}

/// One unit of `max_waiters`, which is returned on drop.
struct WaiterSlot(Arc<AtomicUsize>);

impl WaiterSlot {
    fn try_take(free_slots: &Arc<AtomicUsize>) -> Option<Self> {
        (free_slots.try_update(SeqCst, SeqCst, |free| free.checked_sub(1))).ok()?;
        Some(Self(free_slots.clone()))
    }
}

impl Drop for WaiterSlot {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

/// Reports the end of a wait on drop.
struct WaitTimer {
    telemetry: Telemetry,
    time: TimeSource,
    started_at: Nanos,
}

impl WaitTimer {
    fn start(shard: &Shard) -> Self {
        shard.telemetry.record_wait_start();
        Self {
            telemetry: shard.telemetry.clone(),
            time: shard.time.clone(),
            started_at: shard.time.now(),
        }
    }
}

impl Drop for WaitTimer {
    fn drop(&mut self) {
        let waited = self.time.now().saturating_sub(self.started_at);
        self.telemetry.record_wait_end(Duration::from_nanos(waited));
    }
}
