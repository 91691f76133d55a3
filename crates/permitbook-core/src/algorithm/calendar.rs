//! A count that is cleared at each boundary of a calendar window.
//!
//! `state.timestamp` is the end of the window as Unix time, so no change of the wall clock alters a
//! state. Nothing here is steady, because the wall clock can pass a boundary at any time.

use alloc::sync::Arc;
use core::fmt;
use core::time::Duration;

use super::{Algorithm, AlgorithmState};
use crate::calendar::{CalendarWindow, WallClock, WallTime};
use crate::time::{NEVER, Nanos, to_nanos};

#[derive(Clone)]
pub(crate) struct Calendar {
    pub(crate) limit: u64,
    pub(crate) window: CalendarWindow,
    /// Without one, the limiter's own time is Unix time.
    pub(crate) clock: Option<Arc<dyn WallClock>>,
}

impl Calendar {
    /// Returns the state at the limiter's time 0.
    pub(crate) fn create_initial_state(&self, used_permits: u64) -> AlgorithmState {
        let origin = self.clock.as_ref().map_or(0, |clock| clock.origin());
        let mut state = AlgorithmState::with_timestamp(self.find_boundary(origin, 1));
        state.used = used_permits;
        state
    }

    fn read_clock(&self, now: Nanos) -> WallTime {
        let own_time = WallTime {
            current: now,
            latest: now,
        };
        self.clock.as_ref().map_or(own_time, |clock| clock.read())
    }

    fn find_boundary(&self, unix_time: Nanos, count: u64) -> Nanos {
        to_nanos((self.window).find_boundary(Duration::from_nanos(unix_time), count))
    }

    /// Converts a Unix time to the limiter's time. One that has passed is 0.
    fn to_limiter_time(&self, unix_time: Nanos, now: Nanos) -> Nanos {
        let wall_time = self.read_clock(now);
        match unix_time {
            NEVER => NEVER,
            _ if unix_time <= wall_time.latest => 0,
            _ => now.saturating_add(unix_time.saturating_sub(wall_time.current)),
        }
    }
}

impl Algorithm for Calendar {
    type State = AlgorithmState;

    #[inline]
    fn capacity(&self) -> u64 {
        self.limit
    }

    #[inline]
    fn start(&self, _: Nanos) -> AlgorithmState {
        AlgorithmState::default()
    }

    #[inline(never)]
    fn advance(&self, state: &mut AlgorithmState, now: Nanos) {
        if (self.clock.as_ref()).is_some_and(|clock| clock.is_known_before(state.timestamp)) {
            return;
        }
        let latest = self.read_clock(now).latest;
        if state.timestamp <= latest && state.timestamp != NEVER {
            state.used = 0;
            state.timestamp = self.find_boundary(latest, 1);
        }
    }

    #[inline]
    fn available(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        self.limit.saturating_sub(state.used)
    }

    #[inline]
    fn charge(&self, state: &mut AlgorithmState, _: Nanos, permits: u64) {
        state.used = state.used.saturating_add(permits);
    }

    fn ready_at(&self, _: &AlgorithmState, _: u64) -> Option<Nanos> {
        None
    }

    #[inline(never)]
    fn ready_at_from(&self, state: &AlgorithmState, now: Nanos, permits: u64) -> Option<Nanos> {
        let missing = permits.saturating_sub(self.available(state, now));
        let unix_time = match missing.div_ceil(self.limit) {
            0 => return Some(0),
            1 => state.timestamp,
            window_count => self.find_boundary(state.timestamp, window_count - 1),
        };
        Some(self.to_limiter_time(unix_time, now))
    }

    #[inline(never)]
    fn fresh_at_from(&self, state: &AlgorithmState, now: Nanos) -> Option<Nanos> {
        self.ready_at_from(state, now, self.limit)
    }

    #[inline]
    fn used(&self, state: &AlgorithmState, _: Nanos) -> u64 {
        state.used
    }
}

impl PartialEq for Calendar {
    fn eq(&self, other: &Self) -> bool {
        self.limit == other.limit && self.window == other.window
    }
}

impl Eq for Calendar {}

impl fmt::Debug for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Calendar({}/{})", self.limit, self.window)
    }
}
