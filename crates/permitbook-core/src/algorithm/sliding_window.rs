//! A log of charges that each expire after one window: a sliding window, or `at_most`.
//!
//! The charges of one segment share a log entry. A sliding window dates the entry at the start of
//! its segment, and `at_most` at its last charge, so that no charge expires early. A small
//! `at_most` limit gives each charge its own entry, which makes it exact.
//!
//! `state.timestamp` is the expiration of the newest entry, whose permits are the part of
//! `state.used` that is not in the history.

use super::history::{Entry, History};
use super::{Algorithm, AlgorithmState, compute_stepped_leeway};
use crate::time::{NEVER, Nanos, divide, divide_up};

/// `at_most` counts a charge for at most one segment, 1% of the span, too long. It is also the
/// largest limit that gets an entry for each charge, so the log has about this many entries.
const AT_MOST_SEGMENTS: u64 = 100;

/// `at_most`'s limit divided by this is the number of permits that may be postdated.
const POSTDATING_DIVISOR: u64 = 1000;

/// More than a coarse clock lags, even when its tick has stalled.
const TOLERATED_DELAY: Nanos = 100_000_000;

/// Enough for `at_most` over one second, and an idle limiter stays within 1 kB. A longer history
/// grows on demand.
const MAX_PREALLOCATED_BYTES: u64 = 504;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlidingWindow {
    pub(crate) limit: u64,
    pub(crate) window: Nanos,
    pub(crate) segments: u64,
    /// `window / segments`, rounded down. Some segments are 1 ns longer.
    min_segment_length: Nanos,
    pub(crate) is_at_most: bool,
}

impl SlidingWindow {
    pub(crate) fn new(limit: u64, window: Nanos, segments: u64) -> Self {
        Self {
            limit,
            window,
            segments,
            min_segment_length: window / segments,
            is_at_most: false,
        }
    }

    pub(crate) fn at_most(limit: u64, span: Nanos) -> Self {
        Self {
            is_at_most: true,
            ..Self::new(limit, span, AT_MOST_SEGMENTS)
        }
    }

    pub(crate) fn has_same_alignment(&self, other: &Self) -> bool {
        let alignment = |this: &Self| (this.window, this.segments, this.is_at_most);
        alignment(self) == alignment(other)
    }

    /// Whether `state`, whose history is in order, can exist at `now`.
    pub(crate) fn is_reachable(&self, state: &AlgorithmState, now: Nanos) -> bool {
        let latest = self.compute_expiration(&AlgorithmState::default(), now);
        state.timestamp <= latest && (state.used == 0 || state.timestamp >= self.window)
    }

    /// Allocates a history of typical size, so that later charges need not.
    pub(crate) fn preallocate(&self, state: &mut AlgorithmState) {
        let entry_count = self.segments.min(self.limit);
        if entry_count > 1 {
            let size = History::estimate_size(entry_count, self.limit, self.window);
            let size = size.min(MAX_PREALLOCATED_BYTES);
            state.history_mut().reserve(size as usize);
        }
    }

    #[inline]
    fn segment_at(&self, time: Nanos) -> u64 {
        divide(u128::from(time) * u128::from(self.segments), self.window)
    }

    /// Rounds each boundary rather than the length, so that the segments add up to the window.
    #[inline]
    fn segment_start(&self, segment: u64) -> Nanos {
        divide_up(u128::from(segment) * u128::from(self.window), self.segments)
    }

    /// Returns when a charge made at `now` expires.
    #[inline]
    fn compute_expiration(&self, state: &AlgorithmState, now: Nanos) -> Nanos {
        if self.is_at_most {
            now + self.window
        } else if state.used > 0 && now + self.window - state.timestamp < self.min_segment_length {
            // `now` is in the newest entry's segment. This saves two divisions.
            state.timestamp
        } else {
            self.segment_start(self.segment_at(now)) + self.window
        }
    }

    /// Whether an `at_most` charge at `now` is added to the newest entry, which it then postpones.
    #[inline]
    fn merges_into_newest(&self, state: &AlgorithmState, now: Nanos) -> bool {
        // Overruns can exceed a small limit, and must not grow its log without bound.
        let is_segmented = self.limit > AT_MOST_SEGMENTS || state.used >= AT_MOST_SEGMENTS;
        self.is_at_most
            && is_segmented
            && self.segment_at(state.timestamp - self.window) == self.segment_at(now)
    }

    fn move_newest_to_history(state: &mut AlgorithmState, next_expiration: Nanos) {
        let entry = Entry {
            permits: state.used - state.history().map_or(0, History::permits),
            expires_at: state.timestamp,
        };
        state.history_mut().push(entry, next_expiration);
    }

    /// Returns when at least `permits`, which must not exceed `state.used`, will have expired.
    fn find_expiration(state: &AlgorithmState, permits: u64) -> Nanos {
        let mut expired = 0;
        let history = state.history().filter(|older| older.permits() >= permits);
        let entry = history.and_then(|history| {
            history.iter().find(|entry| {
                expired += entry.permits;
                expired >= permits
            })
        });
        entry.map_or(state.timestamp, |entry| entry.expires_at)
    }
}

impl Algorithm for SlidingWindow {
    type State = AlgorithmState;

    #[inline]
    fn capacity(&self) -> u64 {
        self.limit
    }

    #[inline]
    fn start(&self, _: Nanos) -> AlgorithmState {
        AlgorithmState::default()
    }

    #[inline]
    fn advance(&self, state: &mut AlgorithmState, now: Nanos) {
        if state.history().map_or(NEVER, History::first_expiration) <= now {
            state.used -= state.history_mut().remove_expired(now);
        }
        if state.timestamp <= now {
            state.used = 0;
        }
    }

    #[inline]
    fn available(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        self.limit.saturating_sub(state.used)
    }

    #[inline]
    fn charge(&self, state: &mut AlgorithmState, now: Nanos, permits: u64) {
        let expires_at = self.compute_expiration(state, now);
        if state.used > 0 && expires_at != state.timestamp {
            if !self.merges_into_newest(state, now) {
                Self::move_newest_to_history(state, expires_at);
            } else if state.history().is_some() {
                let delay = expires_at - state.timestamp;
                state.history_mut().postpone_next(delay);
            }
        }
        state.timestamp = expires_at;
        state.used = state.used.saturating_add(permits);
    }

    fn ready_at(&self, state: &AlgorithmState, permits: u64) -> Option<Nanos> {
        self.ready_at_from(state, state.timestamp.saturating_sub(self.window), permits)
    }

    fn ready_at_from(&self, state: &AlgorithmState, now: Nanos, permits: u64) -> Option<Nanos> {
        // Permits beyond the limit have to be granted and expire again, one window per round.
        let (rounds, last_round) = match permits.saturating_sub(1) {
            earlier if earlier < self.limit => (0, permits),
            earlier => (earlier / self.limit, earlier % self.limit + 1),
        };
        let start = match state.used.saturating_sub(self.limit - last_round) {
            0 => self.compute_expiration(state, now) - self.window,
            excess => Self::find_expiration(state, excess),
        };
        Some(start.saturating_add(rounds.saturating_mul(self.window)))
    }

    fn steady_until(&self, _: &AlgorithmState, now: Nanos) -> Nanos {
        if self.is_at_most {
            now
        } else {
            self.segment_start(self.segment_at(now) + 1)
        }
    }

    fn leeway(&self) -> u64 {
        if self.is_at_most {
            self.limit / POSTDATING_DIVISOR
        } else {
            compute_stepped_leeway(self.limit, self.min_segment_length)
        }
    }

    fn tolerated_delay(&self) -> Nanos {
        if self.is_at_most { TOLERATED_DELAY } else { 0 }
    }

    #[inline]
    fn fresh_at(&self, state: &AlgorithmState) -> Option<Nanos> {
        Some(state.timestamp)
    }

    #[inline]
    fn used(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        state.used
    }
}
