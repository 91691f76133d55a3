//! A `Stream` whose items are charged before they are yielded.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_core::Stream;
use pin_project_lite::pin_project;

use super::throttle::Throttle;
use crate::sync::Mutex;
use crate::{Clock, Limiter, Reason, Refusal, Timer};

/// The longest delay before a refused request is retried. The stream is not queued meanwhile, so
/// `close`, `set_limit` and `replenish` cannot wake it.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

pin_project! {
    /// A stream that yields each item once its permits have been granted.
    ///
    /// It takes one item ahead, to compute its cost, and charges it one [quantum](super) at a time,
    /// so an item may cost more than the limit's capacity. Dropping a `next()` future loses nothing.
    ///
    /// # Refusals
    /// The stream yields at most one [`Refusal`] per item for a full queue, and keeps the item. If
    /// it is polled further, it retries until the item is granted. It ends after yielding:
    ///
    /// - [`Closed`](Reason::Closed), once the limiter is closed;
    /// - [`Unsupported`](Reason::Unsupported), on the first poll, for a
    ///   [concurrency](crate::Limit::concurrency) limit. A stream cannot tell when the work on an
    ///   item ends, so use [`Acquire::run`](crate::Acquire::run) for each item instead.
    #[must_use = "streams do nothing unless polled"]
    pub struct ThrottledStream<S: Stream, F = fn(&<S as Stream>::Item) -> u64> {
        #[pin]
        inner: S,
        cost: F,
        limiter: Limiter,
        throttle: Throttle,
        item: Option<S::Item>,
        state: StreamState,
    }
}

enum StreamState {
    Active,
    /// A refusal was yielded for `item`. The mutex only keeps the stream `Sync`.
    Retrying(Mutex<Timer>),
    /// The limit counts leases, and the first poll has yet to report that.
    Unsupported,
    Ended,
}

impl<S: Stream> ThrottledStream<S> {
    /// Throttles `inner` by `limiter`, at one permit per item.
    pub fn new(inner: S, limiter: Limiter) -> Self {
        Self::weighted(inner, limiter, |_| 1)
    }
}

impl<S: Stream, F: FnMut(&S::Item) -> u64> ThrottledStream<S, F> {
    /// Throttles `inner` by `limiter`, at `cost(&item)` permits per item, such as its length.
    pub fn weighted(inner: S, limiter: Limiter, cost: F) -> Self {
        let state = if limiter.limit().counts_leases() {
            StreamState::Unsupported
        } else {
            StreamState::Active
        };
        Self {
            inner,
            cost,
            limiter,
            throttle: Throttle::default(),
            item: None,
            state,
        }
    }

    /// Returns the item that was taken and not yet yielded, if any, and the rest of the stream.
    pub fn into_parts(self) -> (Option<S::Item>, S) {
        (self.item, self.inner)
    }
}

impl<S: Stream, F: FnMut(&S::Item) -> u64> Stream for ThrottledStream<S, F> {
    type Item = Result<S::Item, Refusal>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.project();
        match this.state {
            StreamState::Ended => return Poll::Ready(None),
            StreamState::Unsupported => {
                *this.state = StreamState::Ended;
                return Poll::Ready(Some(Err(Refusal::new(Reason::Unsupported, None))));
            }
            StreamState::Active | StreamState::Retrying(_) => {}
        }
        if this.item.is_none() {
            let Poll::Ready(item) = this.inner.poll_next(cx) else {
                this.throttle.margin = None;
                return Poll::Pending;
            };
            *this.item = item;
            this.throttle.uncharged_permits = this.item.as_ref().map_or(0, this.cost);
        }
        let Err(refusal) = ready!(this.throttle.poll_charged(cx, this.limiter)) else {
            *this.state = StreamState::Active;
            return Poll::Ready(this.item.take().map(Ok));
        };
        if refusal.reason() == Reason::Closed {
            *this.state = StreamState::Ended;
        } else if let StreamState::Retrying(timer) = this.state {
            let delay = refusal.retry_after().unwrap_or(Duration::MAX);
            let clock = this.limiter.clock();
            let deadline = clock.now().saturating_add(delay.min(MAX_RETRY_DELAY));
            *timer = Mutex::new(clock.wake_at(deadline, cx.waker().clone()));
            return Poll::Pending;
        } else {
            *this.state = StreamState::Retrying(Mutex::new(Timer::default()));
        }
        Poll::Ready(Some(Err(refusal)))
    }
}

impl Throttle {
    /// Returns `Ready(Ok(()))` once `uncharged_permits` is 0.
    #[inline]
    fn poll_charged(
        &mut self,
        cx: &mut Context<'_>,
        limiter: &Limiter,
    ) -> Poll<Result<(), Refusal>> {
        while self.uncharged_permits > 0 {
            let budget = match self.try_get_budget(limiter, self.uncharged_permits) {
                Some(budget) => budget,
                None => ready!(self.poll_quantum(cx, limiter, self.uncharged_permits))?,
            };
            self.charge_pending(budget);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream + fmt::Debug, F> fmt::Debug for ThrottledStream<S, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottledStream")
            .field("inner", &self.inner)
            .finish_non_exhaustive()
    }
}
