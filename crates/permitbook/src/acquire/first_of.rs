//! Waiting for whichever of several requests is granted first.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{Acquire, Grant, block_on, poll_with_budget};
use crate::cancel::Cancellation;
use crate::lease::Lease;
use crate::{Reason, Refusal};

/// Waits for whichever of `requests` is granted first, and returns its index with its grant.
///
/// Only that one consumes permits. `.await` the result, or [`wait`](FirstOf::wait) on a thread.
///
/// ```
/// use permitbook::{Limiter, first_of};
///
/// let api_keys = [Limiter::new("1/day".parse()?)?, Limiter::new("1/day".parse()?)?];
/// let next = || first_of(api_keys.iter().map(|key| key.acquire(1))).wait();
/// assert_eq!(next()?.0, 0);
/// assert_eq!(next()?.0, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn first_of<'a, G: Grant>(
    requests: impl IntoIterator<Item = Acquire<'a, G>>,
) -> FirstOf<'a, G> {
    FirstOf(requests.into_iter().enumerate().collect())
}

/// Several requests of which only one is granted, from [`first_of`].
///
/// A request that is refused drops out. If all are, the result is the last refusal; if there were
/// none, it is `Exhausted`. Each poll takes time in proportion to the number of requests.
///
/// # Fairness
/// Each request has its own position in its own limiter's queue. Of those that are ready together,
/// the one listed first wins.
///
/// # Cancellation
/// The others are cancelled when one is granted, and all of them when this is dropped. A cancelled
/// request takes no permits, and counts as refused if it had been polled.
#[must_use = "nothing is requested until this is awaited or waited on"]
pub struct FirstOf<'a, G: Grant = Lease<'a>>(Vec<(usize, Acquire<'a, G>)>);

impl<'a, G: Grant> FirstOf<'a, G> {
    /// Gives every request this [`timeout`](Acquire::timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        self.map(|request| request.timeout(timeout))
    }

    /// Gives every request this [`priority`](Acquire::priority).
    pub fn priority(self, priority: u8) -> Self {
        self.map(|request| request.priority(priority))
    }

    /// Has every request [`cancel_on`](Acquire::cancel_on) this token.
    pub fn cancel_on(self, token: impl Into<Cancellation>) -> Self {
        let token = token.into();
        self.map(|request| request.cancel_on(token.clone()))
    }

    /// Blocks this thread, as [`Acquire::wait`] does.
    ///
    /// # Errors
    /// The last [`Refusal`], if every request is refused.
    pub fn wait(mut self) -> Result<(usize, G), Refusal> {
        block_on(|waker| self.poll_unbudgeted(waker))
    }

    fn map(self, change: impl Fn(Acquire<'a, G>) -> Acquire<'a, G>) -> Self {
        let requests = self.0.into_iter();
        Self((requests.map(|(index, request)| (index, change(request)))).collect())
    }

    fn poll_unbudgeted(&mut self, waker: &Waker) -> Poll<Result<(usize, G), Refusal>> {
        let mut result = Err(Reason::Exhausted.into());
        // A request is charged only when it is polled, so none may be polled after the first grant.
        self.0.retain_mut(|(index, request)| {
            if result.is_ok() {
                return false;
            }
            let Poll::Ready(outcome) = request.poll_unbudgeted(waker) else {
                return true;
            };
            result = outcome.map(|grant| (*index, grant));
            false
        });
        if result.is_err() && !self.0.is_empty() {
            return Poll::Pending;
        }
        self.0.clear();
        Poll::Ready(result)
    }
}

impl<G: Grant> Future for FirstOf<'_, G> {
    type Output = Result<(usize, G), Refusal>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        poll_with_budget(cx, |waker| self.get_mut().poll_unbudgeted(waker))
    }
}

impl<G: Grant> fmt::Debug for FirstOf<'_, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FirstOf").field(&self.0).finish()
    }
}

#[cfg(all(test, not(permitbook_loom)))]
mod tests {
    use super::*;
    use crate::{CancelToken, Limiter, ManualClock};

    const SECOND: Duration = Duration::from_secs(1);

    fn spent_windows(clock: &ManualClock) -> [Limiter; 3] {
        ["1/9s", "1/2s", "1/2s"].map(|figure| {
            let limit = format!("fixed window {figure}, starting with 0").parse();
            let builder = Limiter::builder(limit.unwrap()).clock(clock.clone());
            builder.build().unwrap()
        })
    }

    fn poll(first: &mut FirstOf<'_>) -> Poll<Result<usize, Reason>> {
        let answer = Pin::new(first).poll(&mut Context::from_waker(Waker::noop()));
        (answer.map_ok(|(position, _)| position)).map_err(|refusal| refusal.reason())
    }

    #[test]
    fn of_two_that_are_ready_together_only_the_first_is_charged() {
        let clock = ManualClock::new();
        let limiters = spent_windows(&clock);
        let mut first = first_of(limiters.iter().map(|limiter| limiter.acquire(1)));
        assert!(poll(&mut first).is_pending());
        clock.advance(2 * SECOND);
        assert_eq!(poll(&mut first), Poll::Ready(Ok(1)));

        let stats = limiters.each_ref().map(Limiter::stats);
        let left = stats.map(|stats| (stats.available, stats.queued));
        assert_eq!(left, [(0, 0), (0, 0), (1, 0)]);
    }

    #[test]
    fn refused_requests_drop_out_and_the_rest_keep_their_positions() {
        let clock = ManualClock::new();
        let limiters = spent_windows(&clock);
        let requests = limiters.iter().map(|limiter| limiter.acquire(1));
        let mut first = first_of(requests).timeout(3 * SECOND);
        limiters[1].close();
        assert!(poll(&mut first).is_pending());
        assert_eq!(limiters[0].stats().queued, 0);
        clock.advance(2 * SECOND);
        assert_eq!(poll(&mut first), Poll::Ready(Ok(2)));
    }

    #[test]
    fn it_is_refused_once_no_request_is_left() {
        let (limiters, token) = (spent_windows(&ManualClock::new()), CancelToken::new());
        let requests = limiters.iter().map(|limiter| limiter.acquire(1));
        let mut first = first_of(requests).cancel_on(&token);
        assert!(poll(&mut first).is_pending());
        token.cancel();
        assert_eq!(poll(&mut first), Poll::Ready(Err(Reason::Abandoned)));
        assert_eq!(poll(&mut first_of([])), Poll::Ready(Err(Reason::Exhausted)));
    }
}
