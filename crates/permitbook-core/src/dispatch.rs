//! Any validated limit as one type, and the migration from one limit to the next.

mod rollback;
mod saved;

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::mem::ManuallyDrop;
use core::num::NonZeroU64;
use core::time::Duration;

pub use self::saved::SavedProgress;
use crate::algorithm::{
    Adaptive, Algorithm, AlgorithmState, Calendar, Concurrency, CustomAlgorithm, Gcra,
    SlidingWindow, TokenBucket, Unlimited, WithLockout,
};
use crate::calendar::WallClock;
use crate::error::{ConfigError, ConfigErrorKind};
use crate::limit::{Limit, LimitKind};
use crate::time::{NEVER, Nanos, to_nanos};

/// What a limit records about a grant, and so what its holder has to do afterwards.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Accounting {
    /// Taken permits are charged for good. Reserved permits are held until they are settled.
    Charges,
    /// Taken and reserved permits are both in use until they are released.
    Leases,
    /// Nothing is recorded.
    Unlimited,
}

/// A validated [`Limit`]: the configuration that any number of [`AlgorithmState`]s share.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AnyAlgorithm {
    kind: Kind,
    capacity: u64,
    initial_used_permits: u64,
    manual: Option<ManualTime>,
    accounting: Accounting,
    is_timed: bool,
    /// A fixed window is a token bucket whose refill is its whole limit.
    is_fixed_window: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Kind {
    Concurrency(Concurrency),
    TokenBucket(TokenBucket),
    Gcra(Gcra),
    SlidingWindow(SlidingWindow),
    Unlimited(Unlimited),
    Custom(CustomAlgorithm),
    Calendar(Calendar),
    Lockout(Box<WithLockout>),
    Adaptive(Adaptive),
}

/// A manual limit has its own clock, on which each period or segment lasts one step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct ManualTime {
    steps: u64,
    configured_period: NonZeroU64,
}

/// Evaluates `$body` with the concrete algorithm.
macro_rules! dispatch {
    ($kind:expr, |$algorithm:ident| $body:expr) => {
        match &$kind {
            Kind::Concurrency($algorithm) => $body,
            Kind::TokenBucket($algorithm) => $body,
            Kind::Gcra($algorithm) => $body,
            Kind::SlidingWindow($algorithm) => $body,
            Kind::Unlimited($algorithm) => $body,
            Kind::Custom(CustomAlgorithm($algorithm)) => $body,
            Kind::Calendar($algorithm) => $body,
            Kind::Lockout($algorithm) => $body,
            Kind::Adaptive($algorithm) => $body,
        }
    };
}

impl AnyAlgorithm {
    /// Validates `limit`.
    ///
    /// # Errors
    /// As for [`Limit::check`].
    pub fn new(limit: &Limit) -> Result<Self, ConfigError> {
        limit.check()?;
        let mut manual = None;
        let mut to_period = |period: Duration, step_count: u64| {
            if !limit.is_manual() {
                return to_nanos(period);
            }
            manual = NonZeroU64::new(to_nanos(period)).map(|configured_period| ManualTime {
                steps: 0,
                configured_period,
            });
            step_count
        };
        let kind = match *limit.kind() {
            LimitKind::Concurrency { limit } => Kind::Concurrency(Concurrency { limit }),
            LimitKind::Adaptive { min, max } => Kind::Adaptive(Adaptive {
                min,
                max,
                unix_origin: 0,
            }),
            LimitKind::TokenBucket {
                limit,
                per_period,
                period,
            } => Kind::TokenBucket(TokenBucket::new(limit, per_period, to_period(period, 1))),
            LimitKind::FixedWindow { limit, window } => {
                Kind::TokenBucket(TokenBucket::new(limit, limit, to_period(window, 1)))
            }
            LimitKind::SlidingWindow {
                limit,
                window,
                segments,
            } => {
                let window = to_period(window, segments.into());
                Kind::SlidingWindow(SlidingWindow::new(limit, window, segments.into()))
            }
            LimitKind::Rate {
                permits,
                per,
                burst,
            } => Kind::Gcra(Gcra {
                permits,
                per: to_nanos(per),
                burst,
            }),
            LimitKind::AtMost { limit, span } => {
                Kind::SlidingWindow(SlidingWindow::at_most(limit, to_nanos(span)))
            }
            LimitKind::Calendar { limit, ref window } => Kind::Calendar(Calendar {
                limit,
                window: window.clone(),
                clock: None,
            }),
            LimitKind::Custom(ref custom) => Kind::Custom(custom.clone()),
        };
        let capacity = dispatch!(kind, |algorithm| algorithm.capacity());
        let base = Self {
            capacity,
            initial_used_permits: capacity - limit.starting_permits().unwrap_or(capacity),
            accounting: if dispatch!(kind, |algorithm| algorithm.counts_leases()) {
                Accounting::Leases
            } else {
                Accounting::Charges
            },
            is_timed: manual.is_none() && !matches!(kind, Kind::Concurrency(_)),
            is_fixed_window: matches!(limit.kind(), LimitKind::FixedWindow { .. }),
            manual,
            kind,
        };
        let Some(lockout) = limit.lockout() else {
            return Ok(base);
        };
        Ok(Self {
            capacity,
            initial_used_permits: base.initial_used_permits,
            manual: None,
            accounting: Accounting::Charges,
            is_timed: true,
            is_fixed_window: false,
            kind: Kind::Lockout(Box::new(WithLockout {
                base,
                duration: to_nanos(lockout.duration),
                max_duration: to_nanos(lockout.max_duration),
            })),
        })
    }

    /// Whether this is an adaptive limit.
    #[inline]
    pub fn is_adaptive(&self) -> bool {
        matches!(self.kind, Kind::Adaptive(_))
    }

    /// Gives an adaptive limit the Unix time at time 0, and does nothing to any other. See
    /// [`AdaptiveController::new`](crate::AdaptiveController::new).
    pub fn set_unix_origin(&mut self, unix_origin: Nanos) {
        if let Kind::Adaptive(adaptive) = &mut self.kind {
            adaptive.unix_origin = unix_origin;
        }
    }

    /// Whether this is a calendar limit.
    #[inline]
    pub fn uses_wall_clock(&self) -> bool {
        matches!(self.base().kind, Kind::Calendar(_))
    }

    /// Makes a calendar limit read the date from `clock`, and does nothing to any other. Without a
    /// clock, the time that a state is given is taken to be Unix time.
    pub fn set_wall_clock(&mut self, clock: Arc<dyn WallClock>) {
        if let Kind::Calendar(calendar) = &mut self.base_mut().kind {
            calendar.clock = Some(clock);
        }
    }

    /// Returns a copy without the effects of [`replenish`](Self::replenish) and
    /// [`migrate_config`](Self::migrate_config), which can replace another limit.
    #[must_use]
    pub fn clone_config(&self) -> Self {
        let mut copy = self.clone();
        if let Some(manual) = &mut copy.manual {
            manual.steps = 0;
        }
        if let Kind::TokenBucket(window) = &mut copy.base_mut().kind {
            window.set_reduction(None);
        }
        copy
    }

    /// Returns the limit without its lock-out.
    #[inline]
    fn base(&self) -> &Self {
        match &self.kind {
            Kind::Lockout(lockout) => &lockout.base,
            _ => self,
        }
    }

    fn base_mut(&mut self) -> &mut Self {
        match self.kind {
            Kind::Lockout(ref mut lockout) => &mut lockout.base,
            _ => self,
        }
    }

    /// Returns the algorithm that grants every request and records nothing.
    pub const fn unlimited() -> Self {
        Self {
            kind: Kind::Unlimited(Unlimited),
            capacity: u64::MAX,
            initial_used_permits: 0,
            manual: None,
            accounting: Accounting::Unlimited,
            is_timed: false,
            is_fixed_window: false,
        }
    }

    /// Returns the limit that this was created from. For [`unlimited`](Self::unlimited), that is a
    /// concurrency of `u64::MAX`.
    pub fn to_limit(&self) -> Limit {
        let configured = self.manual.map(|manual| manual.configured_period.get());
        let to_duration = |period| Duration::from_nanos(configured.unwrap_or(period));
        let capacity = self.capacity;
        let mut limit = match &self.kind {
            Kind::Concurrency(_) | Kind::Unlimited(_) => Limit::concurrency(capacity),
            Kind::TokenBucket(bucket) if self.is_fixed_window => {
                Limit::fixed_window(capacity, to_duration(bucket.period))
            }
            Kind::TokenBucket(bucket) => {
                Limit::token_bucket(capacity, bucket.per_period, to_duration(bucket.period))
            }
            Kind::Gcra(gcra) => Limit::rate(gcra.permits, to_duration(gcra.per), capacity),
            Kind::SlidingWindow(log) if log.is_at_most => {
                Limit::at_most(capacity, to_duration(log.window))
            }
            Kind::SlidingWindow(log) => {
                Limit::sliding_window(capacity, to_duration(log.window), log.segments as u32)
            }
            Kind::Adaptive(adaptive) => Limit::adaptive_between(adaptive.min, capacity),
            Kind::Custom(custom) => Limit::from_kind(LimitKind::Custom(custom.clone())),
            Kind::Calendar(calendar) => Limit::calendar(capacity, calendar.window.clone()),
            Kind::Lockout(lockout) => (lockout.base.to_limit()).with_doubling_lockout(
                Duration::from_nanos(lockout.duration),
                Duration::from_nanos(lockout.max_duration),
            ),
        };
        if self.is_manual() {
            limit = limit.manual();
        }
        if self.starts_below_capacity() {
            limit = limit.starting_with(capacity - self.initial_used_permits);
        }
        limit
    }

    /// Calls `operation` with this limit or an equal one. Where `operation` is inlined, the compiler
    /// makes a copy of it for each built-in kind, which then dispatches once instead of at each step.
    #[inline(always)]
    pub fn specialize<R>(&self, operation: impl FnOnce(&Self) -> R) -> R {
        let copy = |kind| {
            let is_timed = !matches!(kind, Kind::Concurrency(_));
            ManuallyDrop::new(Self {
                kind,
                manual: None,
                accounting: if is_timed {
                    Accounting::Charges
                } else {
                    Accounting::Leases
                },
                is_timed,
                ..*self
            })
        };
        match self.kind {
            Kind::Concurrency(kind) => operation(&copy(Kind::Concurrency(kind))),
            Kind::Gcra(kind) => operation(&copy(Kind::Gcra(kind))),
            Kind::TokenBucket(kind) if self.is_timed => operation(&copy(Kind::TokenBucket(kind))),
            Kind::SlidingWindow(kind) if self.is_timed => {
                operation(&copy(Kind::SlidingWindow(kind)))
            }
            _ => {
                core::hint::cold_path();
                operation(self)
            }
        }
    }

    /// The largest request that can be granted.
    #[inline]
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// What this limit records about a grant.
    #[inline]
    pub fn accounting(&self) -> Accounting {
        self.accounting
    }

    /// Whether the time affects the usage.
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.is_timed
    }

    /// Whether only [`replenish`](Self::replenish) returns permits.
    #[inline]
    pub fn is_manual(&self) -> bool {
        self.manual.is_some()
    }

    /// Whether the limit was given fewer [starting permits](Limit::starting_with) than its capacity.
    #[inline]
    pub fn starts_below_capacity(&self) -> bool {
        self.initial_used_permits > 0
    }

    /// Moves a manual limit forward by `step_count` periods or segments, and does nothing to any
    /// other. Each state follows when it is next advanced.
    pub fn replenish(&mut self, step_count: u64) {
        if let Some(manual) = &mut self.manual {
            manual.steps += step_count;
        }
    }

    /// Returns the state at time 0, with the limit's [starting permits](Limit::starting_with).
    pub fn create_initial_state(&self) -> AlgorithmState {
        match &self.base().kind {
            Kind::Calendar(calendar) => calendar.create_initial_state(self.initial_used_permits),
            _ => self.create_state(0, self.initial_used_permits),
        }
    }

    /// Returns a state that was created at `now` and charged `used_permits`. It has no lock-out.
    #[inline(always)]
    pub fn create_state(&self, now: Nanos, used_permits: u64) -> AlgorithmState {
        let mut state = dispatch!(self.kind, |algorithm| algorithm.start(self.local_time(now)));
        self.advance(&mut state, now);
        self.base().charge(&mut state, now, used_permits);
        state
    }

    /// Allocates the memory that later charges of `state` would typically need.
    pub fn preallocate(&self, state: &mut AlgorithmState) {
        if let Kind::SlidingWindow(window) = &self.base().kind {
            window.preallocate(state.base_mut());
        }
    }

    /// Returns when `state`, left alone, is equivalent to a new one. `NEVER` if that takes a
    /// release or a replenishment.
    #[inline]
    pub fn compute_expiration(&self, state: &mut AlgorithmState, now: Nanos) -> Nanos {
        let is_expired = match self.fresh_at(state, now) {
            Some(fresh_at) if self.is_manual() => fresh_at <= self.local_time(now),
            Some(fresh_at) => return fresh_at,
            None if self.accounting == Accounting::Leases => {
                self.advance(state, now);
                self.used(state, now) == 0
            }
            None => false,
        };
        if is_expired { 0 } else { NEVER }
    }

    /// Advances both states to `now`, and returns whether they are then known to be equal.
    pub fn has_same_usage(
        &self,
        a: &mut AlgorithmState,
        b: &mut AlgorithmState,
        now: Nanos,
    ) -> bool {
        self.advance(a, now);
        self.advance(b, now);
        a.is_known_equal(b)
    }

    /// Prepares this limit to replace `old` at `now`.
    ///
    /// # Errors
    /// If only one of the two counts leases: its leases could not be released under the other.
    pub fn migrate_config(mut self, old: &Self, now: Nanos) -> Result<Self, ConfigError> {
        let counts_leases = |algorithm: &Self| algorithm.accounting == Accounting::Leases;
        if counts_leases(&self) != counts_leases(old) && old.accounting != Accounting::Unlimited {
            let problem = alloc::format!(
                "cannot change between a concurrency limit and a timed one \
                 (current `{}`, requested `{}`)",
                old.to_limit(),
                self.to_limit(),
            );
            return Err(ConfigError::new("limit", problem).with_kind(ConfigErrorKind::Incompatible));
        }
        let (base, old) = (self.base_mut(), old.base());
        if base.has_same_alignment(old) {
            base.replenish(old.manual.map_or(0, |manual| manual.steps));
            if base.is_fixed_window
                && let (Kind::TokenBucket(new), Kind::TokenBucket(window)) =
                    (&mut base.kind, &old.kind)
            {
                new.migrate_window(window, old.local_time(now));
            }
        }
        Ok(self)
    }

    /// Converts `state` from `old` to this limit, which [`migrate_config`](Self::migrate_config)
    /// returned. It keeps the usage, and the lock-out if this limit has one.
    pub fn migrate_state(&self, old: &Self, state: &mut AlgorithmState, now: Nanos) {
        old.advance(state, now);
        if !matches!(self.kind, Kind::Lockout(_)) {
            state.set_lockout(None);
        }
        (self.base()).migrate_usage(old.base(), state.base_mut(), now);
    }

    fn migrate_usage(&self, old: &Self, state: &mut AlgorithmState, now: Nanos) {
        if !self.has_same_alignment(old) {
            let mut used = old.used(state, now);
            // Every lease will be released, so leases above the new capacity stay counted.
            if self.accounting != Accounting::Leases {
                used = used.min(self.capacity);
            }
            *state = self.create_state(now, used);
        } else if let (Kind::Gcra(new), Kind::Gcra(old)) = (&self.kind, &old.kind) {
            new.rescale(old, state, now);
        } else if let Kind::Adaptive(new) = &self.kind {
            state.controller_mut().set_bounds(new.min, new.max);
        }
    }

    /// Whether a state of `old` has the same meaning under this limit.
    fn has_same_alignment(&self, old: &Self) -> bool {
        let has_same_steps = match (&self.kind, &old.kind) {
            (Kind::TokenBucket(new), Kind::TokenBucket(old)) => new.period == old.period,
            (Kind::Gcra(new), Kind::Gcra(old)) => new.per == old.per,
            (Kind::SlidingWindow(new), Kind::SlidingWindow(old)) => new.has_same_alignment(old),
            (Kind::Calendar(new), Kind::Calendar(old)) => new.window == old.window,
            (Kind::Custom(new), Kind::Custom(old)) => new == old,
            (Kind::Adaptive(_), Kind::Adaptive(_)) => true,
            _ => false,
        };
        has_same_steps
            && self.is_fixed_window == old.is_fixed_window
            && self.is_manual() == old.is_manual()
    }

    #[inline]
    fn local_time(&self, now: Nanos) -> Nanos {
        self.manual.map_or(now, |manual| manual.steps)
    }

    #[inline(always)]
    pub(crate) fn advance(&self, state: &mut AlgorithmState, now: Nanos) {
        let now = self.local_time(now);
        dispatch!(self.kind, |algorithm| algorithm.advance(state, now));
    }

    #[inline(always)]
    pub(crate) fn available(&self, state: &AlgorithmState, now: Nanos) -> u64 {
        let now = self.local_time(now);
        dispatch!(self.kind, |algorithm| algorithm.available(state, now))
    }

    #[inline(always)]
    pub(crate) fn has_available(&self, state: &AlgorithmState, now: Nanos, permits: u64) -> bool {
        let now = self.local_time(now);
        dispatch!(self.kind, |algorithm| algorithm
            .has_available(state, now, permits))
    }

    #[inline(always)]
    pub(crate) fn charge(&self, state: &mut AlgorithmState, now: Nanos, permits: u64) {
        let now = self.local_time(now);
        if permits > 0 {
            dispatch!(self.kind, |algorithm| algorithm.charge(state, now, permits));
        }
    }

    #[inline(always)]
    pub(crate) fn release(&self, state: &mut AlgorithmState, permits: u64) {
        dispatch!(self.kind, |algorithm| algorithm.release(state, permits));
    }

    #[inline]
    pub(crate) fn used(&self, state: &AlgorithmState, now: Nanos) -> u64 {
        let now = self.local_time(now);
        dispatch!(self.kind, |algorithm| algorithm.used(state, now))
    }

    #[inline(always)]
    pub(crate) fn ready_at(
        &self,
        state: &AlgorithmState,
        now: Nanos,
        permits: u64,
    ) -> Option<Nanos> {
        if self.is_manual() {
            return None;
        }
        dispatch!(self.kind, |algorithm| algorithm
            .ready_at_from(state, now, permits))
    }

    /// Like [`ready_at`](Self::ready_at), as if `charged` permits had been charged first,
    /// without starting a lock-out.
    #[cold]
    pub(crate) fn ready_at_after_charge(
        &self,
        state: &AlgorithmState,
        now: Nanos,
        charged: u64,
        permits: u64,
    ) -> Option<Nanos> {
        let mut state = state.clone();
        self.base().charge(state.base_mut(), now, charged);
        self.ready_at(&state, now, permits)
    }

    #[inline(always)]
    pub(crate) fn fresh_at(&self, state: &AlgorithmState, now: Nanos) -> Option<Nanos> {
        dispatch!(self.kind, |algorithm| algorithm.fresh_at_from(state, now))
    }

    #[inline]
    pub(crate) fn is_locked_out(&self, state: &AlgorithmState, now: Nanos) -> bool {
        matches!(self.kind, Kind::Lockout(_)) && WithLockout::is_locked_out(state, now)
    }

    /// Returns the time by which a state with waiters has to read the wall clock again.
    #[inline]
    pub(crate) fn next_poll_time(&self, now: Nanos) -> Nanos {
        match &self.base().kind {
            Kind::Calendar(Calendar {
                clock: Some(clock), ..
            }) => now.saturating_add(clock.poll_interval()),
            _ => NEVER,
        }
    }

    #[inline]
    pub(crate) fn steady_until(&self, state: &AlgorithmState, now: Nanos) -> Nanos {
        if !self.is_timed {
            return NEVER;
        }
        dispatch!(self.kind, |algorithm| algorithm.steady_until(state, now))
    }

    #[inline]
    pub(crate) fn leeway(&self) -> u64 {
        dispatch!(self.kind, |algorithm| algorithm.leeway())
    }

    #[inline]
    pub(crate) fn tolerated_delay(&self) -> Nanos {
        dispatch!(self.kind, |algorithm| algorithm.tolerated_delay())
    }
}
