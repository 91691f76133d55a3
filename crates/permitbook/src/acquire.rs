//! A request that can wait.

mod first_of;
mod single;
mod waiter;

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use permitbook_core::{Refusal, Tenant};

pub use self::first_of::{FirstOf, first_of};
use self::single::SingleRequest;
pub use self::waiter::AcquireOptions;
use self::waiter::InlineDropOption;
pub(crate) use self::waiter::WaiterHandle;
use crate::cancel::Cancellation;
use crate::chain::ChainLease;
use crate::handle::Handle;
use crate::lease::Lease;
use crate::sync::thread;

/// A request for permits that waits in the queue. `.await` it on any runtime, or call
/// [`wait`](Self::wait) on a thread: both use the same queue. It is decided when it is first polled.
///
/// # Fairness
/// Waiters are served in the limiter's [`Order`](crate::Order), by default oldest first. No request
/// passes the head of the queue, however small it is. A [`priority`](Self::priority) or a
/// [`tenant`](Self::tenant) changes which waiter is the head.
///
/// # Cancellation
/// Dropping it, its [`timeout`](Self::timeout) and its [token](Self::cancel_on) all cancel the
/// request. A cancelled request takes no permits, even if they had been assigned to it: they go to
/// the next waiter. A new request starts at the back of the queue.
///
/// # A future that is not polled
/// Assigned permits are held until the future is polled. On a timed limit they go to the next
/// waiter after 50 ms, and the future returns to its position in the queue when it is polled. On a
/// concurrency or manual limit it holds them until it is polled or cancelled.
#[must_use = "nothing is requested until this is awaited or waited on"]
pub struct Acquire<'a, G: Grant = Lease<'a>> {
    /// `None` once it has completed.
    request: InlineDropOption<G::Request>,
    options: AcquireOptions,
    limiter: PhantomData<&'a ()>,
}

/// What an [`Acquire`] can yield: a [`Lease`], a [`Reservation`](crate::Reservation), a
/// [`ChainLease`](crate::ChainLease), or [`Consumed`]. It cannot be implemented elsewhere.
pub trait Grant: Requested {
    /// The same grant without a borrow.
    type Owned: Grant + 'static;

    #[doc(hidden)]
    fn into_owned_request(request: Self::Request) -> <Self::Owned as Requested>::Request;
}

/// The part of [`Grant`] that users cannot name.
pub trait Requested: Sized + Send {
    type Request: Send + Sync + Unpin;

    /// It does nothing to a request that is queued.
    fn set_priority(request: &mut Self::Request, priority: u8);

    /// Once this is ready, `request` must own nothing, because it is not dropped.
    fn poll(
        request: &mut Self::Request,
        options: &AcquireOptions,
        waker: &Waker,
    ) -> Poll<Result<Self, Refusal>>;
}

/// What [`Limiter::consume`](crate::Limiter::consume) yields. Unlike a lease it holds nothing, so
/// it can be ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Consumed<'a>(PhantomData<&'a ()>);

impl<'a, G: Grant<Request = SingleRequest<'a>>> Acquire<'a, G> {
    #[inline]
    pub(crate) fn single(handle: Handle<'a>) -> Self {
        Self::new(SingleRequest::new(handle))
    }
}

impl<G: Grant> Acquire<'_, G> {
    #[inline]
    pub(crate) fn new(request: G::Request) -> Self {
        Self {
            request: InlineDropOption::new(Some(request)),
            options: AcquireOptions::default(),
            limiter: PhantomData,
        }
    }

    /// Fails with `TimedOut` this long after the first poll, on the limiter's clock. The shortest
    /// of several timeouts applies; one that is set after the first poll does not.
    ///
    /// If the permits could not come in time even with an empty queue, it fails at once.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.add_timeout(timeout);
        self
    }

    /// Fails with `Abandoned` when `token` fires. A token that has already fired refuses the
    /// request even if permits are free. Any one of several tokens is enough.
    #[inline]
    pub fn cancel_on(mut self, token: impl Into<Cancellation>) -> Self {
        self.options.add_token(token.into());
        self
    }

    /// Sets the priority, which by default is 0, the lowest. For a chain, it sets that of every link.
    ///
    /// The request passes the waiters of lower priorities, and evicts them from a full queue. Above
    /// 0, it may use the limiter's [headroom](crate::LimiterBuilder::headroom). It never takes
    /// permits that have been granted or assigned. Set it before the first poll.
    #[inline]
    pub fn priority(mut self, priority: u8) -> Self {
        if let Some(request) = &mut *self.request.0 {
            G::set_priority(request, priority);
        }
        self
    }

    /// Names whom the request is for: a [`Tenant`], or any value that can be hashed.
    ///
    /// The waiting tenants of a priority get equal numbers of permits, or numbers in proportion to
    /// their [weights](Tenant::with_weight). A full queue evicts from the tenant that has the most
    /// queued. Set it before the first poll.
    pub fn tenant(mut self, tenant: impl Into<Tenant>) -> Self {
        self.options.set_tenant(None, tenant.into());
        self
    }

    /// Returns the same request without the borrow of its limiter. It yields an owned grant.
    #[inline]
    pub fn into_owned(mut self) -> Acquire<'static, G::Owned> {
        Acquire {
            request: InlineDropOption::new(self.request.0.take().map(G::into_owned_request)),
            options: self.options,
            limiter: PhantomData,
        }
    }

    /// Blocks this thread until the request is granted or refused. It needs no runtime, and should
    /// not be called on one of a runtime's own threads.
    ///
    /// The thread has the same position in the queue as a task would. Only a
    /// [`timeout`](Self::timeout) or a [token](Self::cancel_on) cancels it.
    ///
    /// # Errors
    /// The [`Refusal`].
    #[inline(always)]
    pub fn wait(mut self) -> Result<G, Refusal> {
        // Most requests are decided at once, and creating a thread's waker allocates.
        match self.poll_unbudgeted(Waker::noop()) {
            Poll::Ready(result) => result,
            Poll::Pending => Ok(block_on(|waker| self.poll_unbudgeted(waker))?),
        }
    }

    /// Waits for the permits, then runs `work` and keeps them until it ends or is dropped.
    ///
    /// It queues and is cancelled like the request itself. The timeout and tokens cover only the
    /// wait.
    ///
    /// # Errors
    /// The [`Refusal`], and then `work` never started.
    pub async fn run<F: IntoFuture>(self, work: F) -> Result<F::Output, Refusal> {
        let _grant = self.await?;
        Ok(work.await)
    }

    #[inline(always)]
    fn poll_unbudgeted(&mut self, waker: &Waker) -> Poll<Result<G, Refusal>> {
        let request =
            (self.request.0.as_mut()).expect("`Acquire` was polled after it had completed");
        let result = ready!(G::poll(request, &self.options, waker));
        std::mem::forget(self.request.0.take());
        Poll::Ready(result)
    }
}

impl<'a> Acquire<'a, ChainLease<'a>> {
    /// Like [`tenant`](Self::tenant), which it overrides, for only the link at `link_index`.
    ///
    /// # Panics
    /// If the chain has no such link.
    pub fn link_tenant(mut self, link_index: usize, tenant: impl Into<Tenant>) -> Self {
        if let Some(request) = &*self.request.0 {
            let link_count = request.link_count();
            assert!(
                link_index < link_count,
                "`link_index` is {link_index}, but the chain has {link_count} links"
            );
            self.options.set_tenant(Some(link_index), tenant.into());
        }
        self
    }
}

impl<G: Grant> Future for Acquire<'_, G> {
    type Output = Result<G, Refusal>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        poll_with_budget(
            cx,
            #[inline(always)]
            |waker| self.get_mut().poll_unbudgeted(waker),
        )
    }
}

impl<G: Grant> fmt::Debug for Acquire<'_, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").finish_non_exhaustive()
    }
}

/// Spends tokio's cooperative budget, so that a task whose requests are all granted still yields.
#[inline(always)]
fn poll_with_budget<T>(cx: &mut Context<'_>, poll: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
    cfg_select! {
        feature = "tokio" => {
            let budget = std::task::ready!(tokio::task::coop::poll_proceed(cx));
            let result = poll(cx.waker());
            if result.is_ready() {
                // The same as `made_progress`, without the call to its destructor.
                std::mem::forget(budget);
            }
            result
        }
        _ => poll(cx.waker()),
    }
}

#[inline(never)]
fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    let waker = Waker::from(Arc::new(ThreadWaker(thread::current())));
    loop {
        match poll(&waker) {
            Poll::Ready(result) => return result,
            Poll::Pending => thread::park(),
        }
    }
}

struct ThreadWaker(thread::Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
