//! The last refusal, repeated without the lock for as long as it is valid.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;

use permitbook_core::time::{NEVER, Nanos};
use permitbook_core::{Reason, Refusal, StateView};

use super::deadline::{AtomicDeadline, Deadline, Reading};
use crate::clock::{TimeSource, subtract_origin};
use crate::sync::AtomicU64;

// The flags in the low bits of `RejectionCache::version`.
const IS_VALID: u64 = 1;
const IS_QUEUE_FULL: u64 = 2;
const IS_QUEUE_EMPTY: u64 = 4;
const FLAGS: u64 = 7;

/// A sequence lock, which also covers the deadline. Its writer holds the limiter's lock. The
/// `Release` stores pair with the `Acquire` loads in `load`: a reader that sees a newer field also
/// sees a newer version.
#[derive(Default)]
pub(super) struct RejectionCache {
    version: AtomicU64,
    /// The smallest request that the refusal applies to in the low half, and the largest in the high.
    sizes: AtomicU64,
    decided_at: AtomicU64,
    /// `NEVER` if the refusal has no retry time.
    retry_at: AtomicU64,
    capacity: AtomicU64,
}

impl RejectionCache {
    /// Returns whether the refusal can be cached. See [`FastPath::cache_refusal`].
    ///
    /// [`FastPath::cache_refusal`]: super::FastPath::cache_refusal
    pub(super) fn store(
        &self,
        deadline: &AtomicDeadline,
        state: &mut StateView<'_, Waker>,
        time: &TimeSource,
        permits: u64,
        refusal: &Refusal,
        extends_range: bool,
    ) -> bool {
        let (Ok(permits), Some(valid_until)) =
            (u32::try_from(permits), state.rejection_valid_until(refusal))
        else {
            return false;
        };
        let now = state.now();
        let retry_at = (refusal.retry_after_nanos()).map_or(NEVER, |delay| now + delay);
        let flags = (IS_QUEUE_FULL * u64::from(refusal.reason() == Reason::QueueFull))
            | (IS_QUEUE_EMPTY * u64::from(state.queued_permits() == 0));

        // A result that is the same for two sizes is the same for every size between them.
        let version = self.version.load(Relaxed);
        let (mut min, mut max) = (permits, permits);
        let is_valid = extends_range && now < deadline.load_precise();
        if is_valid && self.retry_at.load(Relaxed) == retry_at && version & FLAGS == flags {
            let sizes = self.sizes.load(Relaxed);
            min = min.min(sizes as u32);
            max = max.max((sizes >> u32::BITS) as u32);
        }
        (self.sizes).store(u64::from(max) << u32::BITS | u64::from(min), Release);
        deadline.store(Deadline::new(valid_until, now, time, false));
        self.decided_at.store(now, Release);
        self.retry_at.store(retry_at, Release);
        self.capacity.store(state.algorithm().capacity(), Release);
        (self.version).store(((version | FLAGS) + 1) | flags | IS_VALID, Release);
        true
    }

    #[inline]
    pub(super) fn invalidate(&self) {
        (self.version).store(self.version.load(Relaxed) & !IS_VALID, Release);
    }

    /// See [`FastPath::peek_refusal`](super::FastPath::peek_refusal).
    #[inline(always)]
    pub(super) fn load(
        &self,
        deadline: &AtomicDeadline,
        permits: u64,
        timeout: Option<Nanos>,
        time: &TimeSource,
    ) -> Option<Refusal> {
        let version = self.version.load(Acquire);
        let may_queue = timeout == Some(NEVER) && version & IS_QUEUE_FULL == 0;
        if version & IS_VALID == 0 || may_queue {
            return None;
        }
        let sizes = self.sizes.load(Acquire);
        if permits < u64::from(sizes as u32) || permits > sizes >> u32::BITS {
            return None;
        }
        // The current time is at least `earliest`, and at most `lag` later.
        let (earliest, lag) = match deadline.check(time)? {
            Reading::Untimed => (0, 0),
            Reading::Precise(now) => (now, 0),
            Reading::Coarse(coarse) => {
                let (origin, lag) = time.coarse_origin_and_lag()?;
                (subtract_origin(coarse, origin), lag)
            }
        };
        let earliest = earliest.max(self.decided_at.load(Acquire));
        let retry_at = self.retry_at.load(Acquire);
        let capacity = self.capacity.load(Acquire);
        if self.version.load(Relaxed) != version {
            return None;
        }

        let delay = (retry_at != NEVER).then(|| retry_at - earliest);
        let reason = match timeout {
            None => Reason::Exhausted,
            Some(_) if permits == 0 => return None,
            Some(timeout) if timeout > 0 && delay.is_none_or(|delay| delay <= timeout) => {
                (version & IS_QUEUE_FULL != 0).then_some(Reason::QueueFull)?
            }
            // With waiters ahead, the retry time does not tell whether the timeout could be met.
            Some(timeout) => {
                let is_too_late = delay.is_some_and(|delay| delay.saturating_sub(lag) > timeout);
                let is_certain = timeout == 0 || (is_too_late && version & IS_QUEUE_EMPTY != 0);
                is_certain.then_some(Reason::TimedOut)?
            }
        };
        Some(Refusal::from_nanos(reason, delay).with_sizes(permits, capacity))
    }
}
