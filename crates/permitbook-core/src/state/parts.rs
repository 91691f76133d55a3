//! The data that the state machine works on, apart from the algorithm's.

use alloc::boxed::Box;
use alloc::vec::Vec;

use crate::queue::{QueueConfig, WaitQueue};
use crate::time::{MAX_TIMESTAMP, Nanos};

/// The permits that one request asks of one limit. The sum of the two must fit in a `u64`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PermitRequest {
    pub(super) take: u64,
    pub(super) reserve: u64,
}

impl PermitRequest {
    /// A request for `permits` that are charged when it is granted.
    #[inline]
    pub fn take(permits: u64) -> Self {
        Self {
            take: permits,
            reserve: 0,
        }
    }

    /// A request for an `estimate` that is held from its grant until it is settled.
    #[inline]
    pub fn reserve(estimate: u64) -> Self {
        Self {
            take: 0,
            reserve: estimate,
        }
    }

    /// Combines two requests. Returns `None` if their total overflows.
    #[inline]
    pub fn checked_add(self, other: Self) -> Option<Self> {
        self.total().checked_add(other.total())?;
        Some(Self {
            take: self.take + other.take,
            reserve: self.reserve + other.reserve,
        })
    }

    /// The permits that must be free for the request to be granted.
    #[inline]
    pub fn total(self) -> u64 {
        self.take + self.reserve
    }

    /// The part of the total that is reserved.
    #[inline]
    pub fn reserved(self) -> u64 {
        self.reserve
    }
}

/// The part of a limiter's or key's state that is empty most of the time.
pub struct Extension<W> {
    /// Permits of reservations and assigned waiters: not available, and not yet charged.
    pub(super) held: u64,
    pub(super) paused_until: Nanos,
    /// Allocated for the first waiter.
    pub(super) queue: Option<Box<WaitQueue<W>>>,
}

impl<W> Default for Extension<W> {
    #[inline]
    fn default() -> Self {
        Self {
            held: 0,
            paused_until: 0,
            queue: None,
        }
    }
}

impl<W> Extension<W> {
    /// Whether it is as [`default`](Self::default) creates it.
    #[inline]
    pub fn is_default(&self) -> bool {
        self.held == 0 && self.paused_until == 0 && self.queue.is_none()
    }

    /// Whether it has no hold and no waiter, and its pause has ended at `now`.
    #[inline]
    pub fn is_idle(&self, now: Nanos) -> bool {
        self.held == 0 && self.paused_until <= now && !self.has_waiters()
    }

    /// Whether it has a waiter in any phase.
    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| !queue.is_empty())
    }

    /// When its own pause ends.
    #[inline]
    pub fn paused_until(&self) -> Nanos {
        self.paused_until
    }
}

/// The part of a limiter's state that many keys can share.
///
/// After changing it for keys that have waiters, call [`StateView::advance`](super::StateView) on
/// each of those.
// The fields that every decision writes come first, to share a cache line with a lock.
#[repr(C)]
pub struct SharedState<W> {
    /// No state that shares this has been advanced further.
    pub(super) now: Nanos,
    pub(super) granted: u64,
    pub(super) refused: u64,
    pub(super) paused_until: Nanos,
    pub(super) woken: Woken<W>,
    pub(super) is_closed: bool,
    /// For a clock whose timers are late: how many nanoseconds a waiter has left to commit, once it
    /// is found to have been assigned its permits by its deadline. Defaults to 0.
    pub grace_period: u32,
    /// The bound and order of each queue. Waiters stay if the bound is lowered.
    pub queue_config: QueueConfig,
    pub(super) last_sequence: u64,
}

impl<W> Default for SharedState<W> {
    fn default() -> Self {
        Self {
            now: 0,
            granted: 0,
            refused: 0,
            paused_until: 0,
            woken: Woken::default(),
            is_closed: false,
            grace_period: 0,
            queue_config: QueueConfig::default(),
            last_sequence: 0,
        }
    }
}

impl<W> SharedState<W> {
    /// The latest time that it has been given.
    #[inline]
    pub fn now(&self) -> Nanos {
        self.now
    }

    /// Moves the time forward to `now`, and returns the result. It ignores an earlier time.
    #[inline]
    pub fn advance(&mut self, now: Nanos) -> Nanos {
        if now > MAX_TIMESTAMP {
            core::hint::cold_path();
            self.now = MAX_TIMESTAMP;
        } else {
            self.now = self.now.max(now);
        }
        self.now
    }

    /// The number of requests granted and refused so far.
    #[inline]
    pub fn decision_count(&self) -> u64 {
        self.granted.wrapping_add(self.refused)
    }

    /// Whether [`StateView::close`](super::StateView::close) has been called.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// When the pause of all the states that share this ends.
    pub fn paused_until(&self) -> Nanos {
        self.paused_until
    }

    /// Pauses all the states that share this until `deadline`. A time in the past ends the pause.
    /// Call [`StateView::apply_pause`](super::StateView::apply_pause) on those that have waiters.
    pub fn set_paused_until(&mut self, deadline: Nanos) {
        self.paused_until = deadline;
    }

    /// Whether [`take_woken`](Self::take_woken) would return anything.
    #[inline]
    pub fn has_woken(&self) -> bool {
        self.woken.first.is_some()
    }

    /// Returns the wakers of the waiters that were assigned permits or rejected, in that order.
    /// Each of those waiters should now be [polled](super::StateView::poll_waiter).
    #[inline]
    pub fn take_woken(&mut self) -> Woken<W> {
        core::mem::take(&mut self.woken)
    }
}

/// Wakers in the order in which they were woken, from [`SharedState::take_woken`]. A single one,
/// as in a hand-off, needs no allocation.
pub struct Woken<W> {
    first: Option<W>,
    #[expect(
        clippy::box_collection,
        reason = "a bare Vec would enlarge every limiter"
    )]
    rest: Option<Box<Vec<W>>>,
}

impl<W> Default for Woken<W> {
    #[inline]
    fn default() -> Self {
        Self {
            first: None,
            rest: None,
        }
    }
}

impl<W> Woken<W> {
    #[inline]
    pub(super) fn push(&mut self, waker: W) {
        match self.first {
            None => self.first = Some(waker),
            Some(_) => self.push_rest(waker),
        }
    }

    #[cold]
    fn push_rest(&mut self, waker: W) {
        self.rest.get_or_insert_default().push(waker);
    }

    /// Calls `wake` with each waker.
    #[inline]
    pub fn for_each(self, mut wake: impl FnMut(W)) {
        if let Some(first) = self.first {
            wake(first);
        }
        if let Some(rest) = self.rest {
            rest.into_iter().for_each(wake);
        }
    }
}

impl<W> IntoIterator for Woken<W> {
    type Item = W;
    type IntoIter = core::iter::Chain<core::option::IntoIter<W>, alloc::vec::IntoIter<W>>;

    fn into_iter(self) -> Self::IntoIter {
        let rest = self.rest.map(|rest| *rest).unwrap_or_default();
        self.first.into_iter().chain(rest)
    }
}
