//! Gives calendar limits the wall time of their limiter's clock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use permitbook_core::time::{NEVER, Nanos};
use permitbook_core::{AnyAlgorithm, ConfigError, Limit, WallClock, WallTime};

use super::{TimeSource, monotonic};

const SECOND: Nanos = 1_000_000_000;

/// Validates limits for one limiter, and connects the calendar limits among them to one wall clock.
pub(crate) struct AlgorithmFactory {
    time: TimeSource,
    /// Created for the first calendar limit.
    wall_clock: OnceLock<Arc<LimiterWallClock>>,
}

impl AlgorithmFactory {
    pub(crate) fn new(time: &TimeSource) -> Self {
        Self {
            time: time.clone(),
            wall_clock: OnceLock::new(),
        }
    }

    #[inline]
    pub(crate) fn create_algorithm(&self, limit: &Limit) -> Result<AnyAlgorithm, ConfigError> {
        let mut algorithm = AnyAlgorithm::new(limit)?;
        if algorithm.uses_wall_clock() {
            algorithm.set_wall_clock(self.wall_clock().clone());
        } else if algorithm.is_adaptive() {
            let unix_time = self.time.read_unix_time().unwrap_or(0);
            algorithm.set_unix_origin(unix_time.wrapping_sub(self.time.now()));
        }
        Ok(algorithm)
    }

    /// Records that an earlier run has seen `unix_time`, so that no window before it is repeated.
    #[cfg(feature = "persist")]
    pub(crate) fn record_wall_time(&self, unix_time: Nanos) {
        self.wall_clock().latest.fetch_max(unix_time, Relaxed);
    }

    /// Whether the wall clock has jumped forward by more than a second since the last call, if any
    /// limit reads it.
    pub(crate) fn detect_forward_jump(&self) -> bool {
        self.wall_clock.get().is_some_and(|clock| {
            let offset = clock.read().current.saturating_sub(self.time.now());
            let previous = clock.last_offset.load(Relaxed);
            offset.abs_diff(previous) > SECOND && clock.last_offset.swap(offset, Relaxed) < offset
        })
    }

    fn wall_clock(&self) -> &Arc<LimiterWallClock> {
        self.wall_clock.get_or_init(|| {
            let unix_time = self.time.read_unix_time().unwrap_or(0);
            let origin = unix_time.saturating_sub(self.time.now());
            Arc::new(LimiterWallClock {
                time: self.time.clone(),
                origin,
                last_offset: AtomicU64::new(origin),
                latest: AtomicU64::new(unix_time),
            })
        })
    }
}

struct LimiterWallClock {
    time: TimeSource,
    origin: Nanos,
    /// The wall time minus the limiter's time, when a jump was last detected.
    last_offset: AtomicU64,
    /// Boundaries are whole seconds, so this is written only when the second changes. A key's
    /// eviction and its next insertion are ordered by the lock of its shard.
    latest: AtomicU64,
}

impl WallClock for LimiterWallClock {
    fn read(&self) -> WallTime {
        let latest = self.latest.load(Relaxed);
        let current = self.time.read_unix_time().unwrap_or(latest);
        if current / SECOND > latest / SECOND {
            self.latest.fetch_max(current, Relaxed);
        }
        WallTime {
            current,
            latest: latest.max(current),
        }
    }

    /// The margin is far more than the coarse clock lags. The kernel steps both clocks together.
    fn is_known_before(&self, unix_time: Nanos) -> bool {
        matches!(self.time, TimeSource::System { .. })
            && self.latest.load(Relaxed) < unix_time
            && monotonic::read_coarse_unix_time()
                .is_some_and(|time| time < unix_time.saturating_sub(SECOND))
    }

    fn origin(&self) -> Nanos {
        self.origin
    }

    /// The system's timers run on the monotonic clock, which a suspend or a correction leaves behind.
    fn poll_interval(&self) -> Nanos {
        match self.time {
            TimeSource::System { .. } => SECOND,
            TimeSource::Custom(_) => NEVER,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::TimeSourceBuilder;

    #[test]
    fn a_time_that_has_passed_is_never_known_to_be_ahead() {
        let factory = AlgorithmFactory::new(&TimeSourceBuilder::default().build());
        let clock = factory.wall_clock();
        let now = clock.read().current;
        let next_hour = now + 3600 * SECOND;
        assert!(!clock.is_known_before(now));
        let has_coarse_clock = monotonic::read_coarse_unix_time().is_some();
        assert_eq!(clock.is_known_before(next_hour), has_coarse_clock);

        // The clock has been there, and has stepped back.
        clock.latest.store(next_hour, Relaxed);
        assert!(!clock.is_known_before(next_hour));
    }
}
