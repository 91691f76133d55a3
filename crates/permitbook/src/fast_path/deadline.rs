//! The end of a cached result's validity, in a form that the coarse clock can check.

use std::sync::atomic::Ordering::{Acquire, Release};

use permitbook_core::time::{NEVER, Nanos};

use crate::clock::{TimeSource, monotonic};
use crate::sync::AtomicU64;

/// It has not passed while either clock is before its own field.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    /// A reading of the system's coarse clock. Zero if that clock is not worth reading.
    coarse: u64,
    precise: Nanos,
}

impl Deadline {
    /// Subtracts the coarse clock's lag from `deadline`, and that of a stalled tick if
    /// `allows_for_stall`.
    #[inline]
    pub(super) fn new(
        deadline: Nanos,
        now: Nanos,
        time: &TimeSource,
        allows_for_stall: bool,
    ) -> Self {
        let coarse = match time.coarse_origin_and_lag() {
            _ if deadline == NEVER => NEVER,
            Some((origin, lag)) => {
                let margin = lag + lag * monotonic::STALL_IN_LAGS * u64::from(allows_for_stall);
                let latest = deadline.saturating_sub(margin);
                if latest > now {
                    latest.saturating_add_signed(origin).min(NEVER - 1)
                } else {
                    0
                }
            }
            None => 0,
        };
        Self {
            coarse,
            precise: deadline,
        }
    }

    pub(super) fn with_coarse(self, coarse: u64) -> Self {
        Self { coarse, ..self }
    }

    pub(super) fn uses_coarse_clock(self) -> bool {
        self.coarse > 0
    }
}

/// Its stores are `Release` and its loads `Acquire`, as [`RejectionCache`](super::RejectionCache)'s
/// sequence lock requires.
#[derive(Default)]
pub(super) struct AtomicDeadline {
    coarse: AtomicU64,
    precise: AtomicU64,
}

/// The result of [`AtomicDeadline::check`] before the deadline.
#[derive(Clone, Copy)]
pub(super) enum Reading {
    /// There is no deadline, so no clock was read.
    Untimed,
    /// A reading of the system's coarse clock.
    Coarse(u64),
    Precise(Nanos),
}

impl AtomicDeadline {
    #[inline]
    pub(super) fn store(&self, deadline: Deadline) {
        self.coarse.store(deadline.coarse, Release);
        self.precise.store(deadline.precise, Release);
    }

    pub(super) fn load_precise(&self) -> Nanos {
        self.precise.load(Acquire)
    }

    /// Reads the cheapest clock that can tell. Returns `None` if the deadline has passed.
    #[inline(always)]
    pub(super) fn check(&self, time: &TimeSource) -> Option<Reading> {
        let coarse_deadline = self.coarse.load(Acquire);
        if coarse_deadline == NEVER {
            return Some(Reading::Untimed);
        }
        if coarse_deadline > 0
            && let Some(coarse) = monotonic::read_coarse()
            && coarse < coarse_deadline
        {
            return Some(Reading::Coarse(coarse));
        }
        self.check_precise(time).map(Reading::Precise)
    }

    #[inline]
    fn check_precise(&self, time: &TimeSource) -> Option<Nanos> {
        let deadline = self.load_precise();
        Some(time.now()).filter(|now| *now < deadline)
    }
}
