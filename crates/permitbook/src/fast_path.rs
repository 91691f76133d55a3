//! Two lock-free caches in front of a `Limiter`'s lock. Deleting them would change only the speed.
//!
//! Between two refills a limit is only a counter, so the state can compute its results in advance.
//! [`PermitCache`] holds the available permits, and grants, releases and settles with one
//! compare-and-swap. [`RejectionCache`] repeats the last refusal. At most one of them is valid at a
//! time. A miss takes the lock, which drains both into the state, so no request is refused while
//! another thread's stripe has permits.
//!
//! A cached result has a deadline, which is checked on the coarse clock where that can tell, and
//! on the precise clock otherwise.

mod deadline;
mod permit_cache;
mod rejection_cache;
mod stripes;

use std::task::Waker;

use permitbook_core::time::{NEVER, Nanos};
use permitbook_core::{Accounting, CacheBudget, LimiterState, PermitRequest, Refusal, StateView};

use self::deadline::{AtomicDeadline, Deadline};
use self::permit_cache::{PermitCache, Word};
use self::rejection_cache::RejectionCache;
use self::stripes::Stripes;
use crate::clock::{TimeSource, monotonic, subtract_origin};

/// A cache that is valid for a shorter time costs more to fill than it saves.
const MIN_VALIDITY: Nanos = 1_000;

/// A smaller leeway would be refilled so often that the precise clock is cheaper.
const MIN_LEEWAY: u64 = 16;

#[repr(C)]
pub(crate) struct FastPath {
    /// No change of limit alters this.
    pub(crate) counts_leases: bool,
    /// It is false for a shard that has keys, whose caches are never filled.
    pub(crate) is_enabled: bool,
    /// The end of the validity of whichever cache is valid.
    deadline: AtomicDeadline,
    stripes: Stripes,
    rejection: RejectionCache,
}

/// What was put in the caches. It is kept under the lock.
#[derive(Default)]
pub(crate) struct CacheRecord {
    content: Content,
    filled_permits: u32,
    /// If not zero, the cached grants are dated when they are drained, or at this time if earlier.
    postdate_until: Nanos,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Content {
    #[default]
    Nothing,
    Permits,
    Rejection,
}

impl CacheRecord {
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.content != Content::Nothing
    }
}

impl FastPath {
    pub(crate) fn new(accounting: Accounting, is_enabled: bool) -> Self {
        Self {
            stripes: Stripes::default(),
            deadline: AtomicDeadline::default(),
            is_enabled,
            rejection: RejectionCache::default(),
            counts_leases: accounting == Accounting::Leases,
        }
    }

    /// What the limit records about a grant, if the fast path is enabled.
    #[inline]
    pub(crate) fn accounting(&self) -> Accounting {
        if self.counts_leases {
            Accounting::Leases
        } else {
            Accounting::Charges
        }
    }

    #[inline]
    fn permits(&self) -> PermitCache<'_> {
        PermitCache {
            stripes: &self.stripes,
            deadline: &self.deadline,
            counts_leases: self.counts_leases,
        }
    }

    #[inline]
    pub(crate) fn has_permit_cache(&self) -> bool {
        self.permits().is_filled()
    }

    /// Grants `request` with one attempt.
    #[inline(always)]
    pub(crate) fn try_grant(&self, request: PermitRequest, time: &TimeSource) -> bool {
        self.permits()
            .try_update(time, |word| self.grant_from(word, request))
    }

    /// Like [`try_grant`](Self::try_grant), doing all that is possible without the lock.
    #[inline(never)]
    pub(crate) fn retry_grant(&self, request: PermitRequest, time: &TimeSource) -> bool {
        let grant = |word| self.grant_from(word, request);
        self.permits().retry_update(time, grant)
    }

    #[inline]
    fn grant_from(&self, word: Word, request: PermitRequest) -> Option<Word> {
        let held = if self.counts_leases {
            0
        } else {
            request.reserved()
        };
        word.grant(request.total(), held)
    }

    /// Whether a request for `permits` is known to fit.
    #[inline]
    pub(crate) fn covers(&self, permits: u64, time: &TimeSource) -> bool {
        self.contains(permits) && self.deadline.check(time).is_some()
    }

    /// Whether this thread's share of the cache has `permits`, even if its deadline has passed.
    #[inline]
    pub(crate) fn contains(&self, permits: u64) -> bool {
        self.permits().contains(permits)
    }

    /// Returns the permits of a lease to the cache. Their time does not matter.
    #[inline]
    pub(crate) fn try_release(&self, permits: u64) -> bool {
        self.permits().update_untimed(|word| word.release(permits))
    }

    #[inline]
    pub(crate) fn try_settle(&self, estimate: u64, actual: u64, time: &TimeSource) -> bool {
        let settle = |word: Word| word.settle(estimate, actual);
        !self.counts_leases && self.permits().try_update(time, settle)
    }

    /// Undoes a cached grant of a lease or a reservation.
    pub(crate) fn try_rollback(&self, permits: u64) -> bool {
        self.permits().update_untimed(|word| {
            let word = word.uncount_grant()?;
            if self.counts_leases {
                word.release(permits)
            } else {
                word.settle(permits, 0)
            }
        })
    }

    /// Returns the cached refusal of a request for `permits`, without counting it. `timeout` is
    /// `None` for a request that does not wait.
    #[inline(always)]
    pub(crate) fn peek_refusal(
        &self,
        permits: u64,
        timeout: Option<Nanos>,
        time: &TimeSource,
    ) -> Option<Refusal> {
        self.rejection.load(&self.deadline, permits, timeout, time)
    }

    /// Like [`peek_refusal`](Self::peek_refusal), and counts the refusal.
    #[inline(always)]
    pub(crate) fn try_refuse(
        &self,
        permits: u64,
        timeout: Option<Nanos>,
        time: &TimeSource,
    ) -> Option<Refusal> {
        let refusal = self.peek_refusal(permits, timeout, time)?;
        self.count_refusal();
        Some(refusal)
    }

    #[inline]
    pub(crate) fn count_refusal(&self) {
        self.stripes.count_refusal();
    }

    /// Returns the number of refusals that the state has not seen.
    pub(crate) fn refusal_count(&self) -> u64 {
        self.stripes.refusal_count()
    }

    /// Invalidates the caches, and records their grants in `state`. Returns whether a refusal was
    /// cached. The caller holds the lock.
    #[inline(never)]
    pub(crate) fn drain(
        &self,
        record: &mut CacheRecord,
        state: &mut LimiterState<Waker>,
        time: &TimeSource,
    ) -> bool {
        if std::mem::take(&mut record.content) == Content::Rejection {
            self.rejection.invalidate();
            return true;
        }
        let usage = self.permits().drain(record.filled_permits.into());
        let mut state = match record.postdate_until {
            0 => state.view(),
            latest => state.at(time.now().min(latest)),
        };
        state.apply_cache_usage(usage);
        false
    }

    /// Caches the available permits, if the state allows it. The caller holds the lock.
    #[inline(never)]
    pub(crate) fn fill(
        &self,
        record: &mut CacheRecord,
        state: &mut StateView<'_, Waker>,
        time: &TimeSource,
    ) {
        debug_assert!(!record.is_active(), "the caches were drained");
        let Some(budget) = state.compute_cache_budget() else {
            return;
        };
        if budget.permits == 0 && !self.counts_leases && state.stats().held == 0 {
            // The next request will be refused. Caching that now saves it the lock.
            if let Err(refusal) = state.check(1) {
                self.cache_refusal(record, state, time, 1, &refusal, false);
            }
        } else if let Some(plan) = plan_fill(&budget, state.now(), time) {
            let permits = plan.permits.min(Word::MAX_FILL);
            *record = CacheRecord {
                content: Content::Permits,
                filled_permits: permits as u32,
                postdate_until: plan.postdate_until,
            };
            self.permits().fill(permits, plan.deadline);
        }
    }

    /// Caches the refusal of a request for `permits`, if the state allows it. The caller holds the
    /// lock. `extends_range` means that only the time has changed since the last cached refusal.
    #[inline(never)]
    pub(crate) fn cache_refusal(
        &self,
        record: &mut CacheRecord,
        state: &mut StateView<'_, Waker>,
        time: &TimeSource,
        permits: u64,
        refusal: &Refusal,
        extends_range: bool,
    ) {
        debug_assert!(!record.is_active(), "the caches were drained");
        if (self.rejection).store(&self.deadline, state, time, permits, refusal, extends_range) {
            record.content = Content::Rejection;
        }
    }
}

struct FillPlan {
    permits: u64,
    deadline: Deadline,
    postdate_until: Nanos,
}

/// Decides how many permits of `budget` to cache at `now`, and for how long.
fn plan_fill(budget: &CacheBudget, now: Nanos, time: &TimeSource) -> Option<FillPlan> {
    // An algorithm that tolerates a delay must never be backdated, so it allows for a stalled tick.
    let allows_for_stall = budget.tolerated_delay > 0;
    let exact = FillPlan {
        permits: budget.permits,
        deadline: Deadline::new(budget.valid_until, now, time, allows_for_stall),
        postdate_until: 0,
    };
    if budget.valid_until == NEVER || exact.deadline.uses_coarse_clock() {
        return Some(exact);
    }
    // The coarse clock cannot check so short a validity. It can if the algorithm accepts inexact
    // timestamps for a few permits.
    if budget.leeway >= MIN_LEEWAY
        && let Some((origin, lag)) = time.coarse_origin_and_lag()
        && let Some(coarse) = monotonic::read_coarse()
    {
        // The cache is valid until the coarse clock ticks, which is no later than this.
        let latest = subtract_origin(coarse + lag * (1 + monotonic::STALL_IN_LAGS), origin);
        if !allows_for_stall || latest.saturating_sub(now) <= budget.tolerated_delay {
            return Some(FillPlan {
                permits: budget.permits.min(budget.leeway),
                deadline: exact.deadline.with_coarse(coarse + 1),
                postdate_until: if allows_for_stall { latest } else { 0 },
            });
        }
    }
    (budget.valid_until.saturating_sub(now) >= MIN_VALIDITY).then_some(exact)
}
