//! How each kind of limit counts. Every method is pure: the time is an argument.

mod adaptive;
mod calendar;
mod concurrency;
mod custom;
mod gcra;
mod history;
mod lockout;
mod saved;
mod sliding_window;
mod state;
mod token_bucket;
mod unlimited;

pub(crate) use adaptive::Adaptive;
pub(crate) use calendar::Calendar;
pub(crate) use concurrency::Concurrency;
pub use custom::CustomAlgorithm;
pub(crate) use gcra::Gcra;
pub(crate) use lockout::WithLockout;
pub use saved::SavedUsage;
pub(crate) use sliding_window::SlidingWindow;
pub use state::AlgorithmState;
pub(crate) use token_bucket::TokenBucket;
pub(crate) use unlimited::Unlimited;

use crate::time::Nanos;

/// A limit's capacity divided by this is the number of permits that may be backdated.
const BACKDATING_DIVISOR: u64 = 50;

/// Returns the [`leeway`](Algorithm::leeway) of a limit that is replenished every `step`. Long
/// steps need none, because a coarse clock can nearly always tell that the next one has not come.
fn compute_stepped_leeway(capacity: u64, step: Nanos) -> u64 {
    const MIN_LONG_STEP: Nanos = 100_000_000;
    if step < MIN_LONG_STEP {
        capacity / BACKDATING_DIVISOR
    } else {
        0
    }
}

/// A way of counting permits. [`Limit::custom`](crate::Limit::custom) turns it into a limit.
///
/// `self` is the configuration, which all keys share; [`State`](Self::State) is the usage of one
/// limiter or key. The methods run under a lock, so they must be quick and pure, and must not call
/// a limiter. `now` never decreases, and [`advance`](Self::advance) is called with it first.
///
/// ```
/// use permitbook_core::{Algorithm, Limit, Nanos};
///
/// /// Grants one permit, and then none for the given time.
/// struct Cooldown(Nanos);
///
/// impl Algorithm for Cooldown {
///     /// When the next permit is available.
///     type State = Nanos;
///
///     fn capacity(&self) -> u64 { 1 }
///     fn start(&self, now: Nanos) -> Nanos { now }
///     fn advance(&self, ready: &mut Nanos, now: Nanos) { *ready = now.max(*ready) }
///     fn available(&self, ready: &Nanos, now: Nanos) -> u64 { u64::from(*ready <= now) }
///     fn charge(&self, ready: &mut Nanos, _now: Nanos, permits: u64) {
///         *ready = ready.saturating_add(self.0.saturating_mul(permits));
///     }
///     fn ready_at(&self, ready: &Nanos, permits: u64) -> Option<Nanos> {
///         Some(ready.saturating_add(self.0.saturating_mul(permits - 1)))
///     }
/// }
///
/// assert_eq!(Limit::custom(Cooldown(60_000_000_000)).capacity(), 1);
/// ```
pub trait Algorithm: Send + Sync + 'static {
    /// The usage of one limiter or key.
    type State: Clone + Send + 'static;

    /// Returns the most permits that are ever available. A larger request is `TooLarge`.
    fn capacity(&self) -> u64;

    /// Returns the state of a limiter or key that is created at `now`.
    fn start(&self, now: Nanos) -> Self::State;

    /// Updates `state` to `now`. That may be years later, so compute the result rather than loop.
    fn advance(&self, state: &mut Self::State, now: Nanos);

    /// Returns how many permits can be charged at `now` without exceeding the limit.
    fn available(&self, state: &Self::State, now: Nanos) -> u64;

    /// Counts `permits`, at least 1, as used. After an overrun, `permits` exceeds what is available.
    fn charge(&self, state: &mut Self::State, now: Nanos, permits: u64);

    /// Returns the first time at which `permits`, at least 1, are available if nothing is charged.
    ///
    /// A time in the past means now, and `None` that time alone will not make them available.
    /// Waiters sleep until the result, so it must not be late. With a queue, `permits` can exceed
    /// the capacity: return when that many could have been granted in total.
    fn ready_at(&self, state: &Self::State, permits: u64) -> Option<Nanos>;

    /// [`ready_at`](Self::ready_at), for an algorithm whose state does not record `now`.
    #[doc(hidden)]
    #[inline]
    fn ready_at_from(&self, state: &Self::State, _now: Nanos, permits: u64) -> Option<Nanos> {
        self.ready_at(state, permits)
    }

    /// Whether [`available`](Self::available) is at least `permits`, where that is cheaper to tell.
    #[doc(hidden)]
    #[inline]
    fn has_available(&self, state: &Self::State, now: Nanos, permits: u64) -> bool {
        self.available(state, now) >= permits
    }

    /// Returns the time until which the limit is only a counter, so that requests can skip the lock.
    ///
    /// Before that time, a charge must have the same effect as one made at `now` and must lower
    /// [`available`](Self::available) by exactly its size, and nothing else may lower it. The
    /// default, `now`, guarantees nothing.
    fn steady_until(&self, _state: &Self::State, now: Nanos) -> Nanos {
        now
    }

    /// Returns how many permits at a time may get a timestamp from a coarse clock, so that requests
    /// can skip the lock although the limit is not steady. They are backdated by a few
    /// milliseconds, unless [`tolerated_delay`](Self::tolerated_delay) is set. Defaults to 0.
    fn leeway(&self) -> u64 {
        0
    }

    /// Returns the maximum number of nanoseconds by which the timestamps of the
    /// [`leeway`](Self::leeway) may exceed the actual time. If it is not 0, the default, no grant
    /// is backdated. Nothing but a charge may lower `available` during that interval.
    fn tolerated_delay(&self) -> Nanos {
        0
    }

    /// Returns when `state`, left alone, is equivalent to a new one, so that its key can be evicted.
    ///
    /// The default is when the whole capacity is available. Override it if the state records more
    /// than that, or if [`ready_at`](Self::ready_at) cannot tell.
    #[inline]
    fn fresh_at(&self, state: &Self::State) -> Option<Nanos> {
        self.ready_at(state, self.capacity())
    }

    /// [`fresh_at`](Self::fresh_at), for an algorithm whose state does not record `now`.
    #[doc(hidden)]
    #[inline]
    fn fresh_at_from(&self, state: &Self::State, _now: Nanos) -> Option<Nanos> {
        self.fresh_at(state)
    }

    /// Returns how many permits are in use, to be carried over to a new limit.
    fn used(&self, state: &Self::State, now: Nanos) -> u64 {
        self.capacity().saturating_sub(self.available(state, now))
    }

    /// Whether permits return when their lease is dropped, as under a concurrency limit.
    fn counts_leases(&self) -> bool {
        false
    }

    /// Returns the permits of a dropped lease to `state`, if [`counts_leases`](Self::counts_leases).
    fn release(&self, _state: &mut Self::State, _permits: u64) {}
}
