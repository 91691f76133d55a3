//! The future of a request that may wait.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use permitbook::remote::AcquireOptions;
use permitbook::{Cancellation, Reason, Refusal};

use crate::lease::SharedLease;
use crate::request::Request;

/// A request that waits for its permits, in one queue with those of all processes. It asks when
/// first polled, and borrows nothing.
///
/// # Cancellation
/// Dropping it, its [`timeout`](Self::timeout) and its [token](Self::cancel_on) all cancel the
/// request. A cancelled waiter takes no permits. Only if it is dropped or its token fires during
/// its first call to Redis, or a chain's call for its remaining links, can a timed limit stay
/// charged, and then not by `reserve`.
///
/// # A future that is not polled
/// Permits that are assigned to it go to the next waiter after 50 ms. It returns to its position in
/// the queue when it is polled.
#[must_use = "a request does nothing until it is awaited"]
pub struct SharedAcquire {
    /// Taken by the first poll.
    request: Option<(Request, AcquireOptions)>,
    running: Option<BoxFuture<'static, Result<SharedLease, Refusal>>>,
}

impl SharedAcquire {
    pub(crate) fn new(request: Request) -> Self {
        Self {
            request: Some((request, AcquireOptions::default())),
            running: None,
        }
    }

    /// Fails with `TimedOut` this long after the first poll, and at once if the permits cannot come
    /// in time. The shortest of several timeouts applies.
    ///
    /// The request's first call to Redis still gets its answer, within twice Redis's own
    /// [timeout](crate::RedisBuilder::timeout), so a timeout never wastes a charge.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        if let Some((_, options)) = &mut self.request {
            options.add_timeout(timeout);
        }
        self
    }

    /// Fails with `Abandoned` when `token` fires. Any one of several tokens is enough.
    pub fn cancel_on(mut self, token: impl Into<Cancellation>) -> Self {
        if let Some((_, options)) = &mut self.request {
            options.add_token(token.into());
        }
        self
    }
}

impl Future for SharedAcquire {
    type Output = Result<SharedLease, Refusal>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some((request, options)) = self.request.take() {
            self.running = Some(Box::pin(run(request, options)));
        }
        let running = self
            .running
            .as_mut()
            .expect("there is a request until it runs");
        running.as_mut().poll(cx)
    }
}

async fn run(mut request: Request, options: AcquireOptions) -> Result<SharedLease, Refusal> {
    tokio::select! {
        biased;
        () = options.cancelled() => {}
        result = request.decide(Some(options.get_timeout())) => return result,
    }
    Err(request.refuse(Reason::Abandoned.into()))
}

impl fmt::Debug for SharedAcquire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedAcquire").finish_non_exhaustive()
    }
}
