//! What the controller measures between two decisions.
//!
//! No lease has a timestamp. By Little's law, the mean latency is the integral of the permits in
//! use over time, divided by the permits that completed.

use super::Outcome;

/// Sums over an interval. Times are in nanoseconds.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Totals {
    /// The integral of the permits in use.
    permit_time: f64,
    /// The time that the same work would have taken at the concurrency that requests saw. Unlike
    /// the elapsed time, it leaves out lulls between bursts.
    active_time: f64,
    /// The time for which any permit was in use.
    busy_time: f64,
    /// The time for which a request would not have fitted.
    saturated_time: f64,
    /// The permits that completed successfully.
    completed_permits: f64,
    /// The same, corrected for the requests that span either end of the interval.
    timed_permits: f64,
    /// The requests that completed successfully.
    pub(super) sample_count: f64,
}

impl Totals {
    /// Multiplies every sum by `weight`, and adds those of `newer`.
    pub(super) fn decay_and_add(&mut self, weight: f64, newer: &Self) {
        let update = |sum: &mut f64, addend: f64| *sum = *sum * weight + addend;
        update(&mut self.permit_time, newer.permit_time);
        update(&mut self.active_time, newer.active_time);
        update(&mut self.busy_time, newer.busy_time);
        update(&mut self.saturated_time, newer.saturated_time);
        update(&mut self.completed_permits, newer.completed_permits);
        update(&mut self.timed_permits, newer.timed_permits);
        update(&mut self.sample_count, newer.sample_count);
    }

    /// The time for which permits were in use, for each one that completed.
    pub(super) fn latency(&self) -> f64 {
        (self.permit_time / self.timed_permits).max(1.0)
    }

    /// The permits in use, as the average request saw them. Idle time does not lower it.
    pub(super) fn concurrency(&self) -> f64 {
        self.permit_time / self.active_time.max(1.0)
    }

    /// Completed permits per nanosecond, at that concurrency.
    pub(super) fn throughput(&self) -> f64 {
        self.completed_permits / self.active_time.max(1.0)
    }

    /// The share of the busy time for which the limit was reached.
    pub(super) fn saturation(&self) -> f64 {
        self.saturated_time / self.busy_time.max(1.0)
    }
}

/// The measurements since `started_at`.
#[derive(Debug, Clone, Default)]
pub(super) struct Window {
    totals: Totals,
    /// The integral of the square of the permits in use.
    squared_permit_time: f64,
    pub(super) started_at: u64,
    initial_in_use: u64,
    /// Of every outcome but `Ignore`, as is `release_count`.
    pub(super) released_permits: u64,
    pub(super) release_count: u64,
    pub(super) overload_count: u64,
    pub(super) cancelled_count: u64,
}

impl Window {
    pub(super) fn new(started_at: u64, initial_in_use: u64) -> Self {
        Self {
            started_at,
            initial_in_use,
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn record_interval(&mut self, elapsed: f64, in_use: f64, is_saturated: bool) {
        let totals = &mut self.totals;
        totals.busy_time += elapsed;
        totals.permit_time += elapsed * in_use;
        self.squared_permit_time += elapsed * in_use * in_use;
        if is_saturated {
            totals.saturated_time += elapsed;
        }
    }

    #[inline]
    pub(super) fn record_release(&mut self, permits: u64, outcome: Outcome) {
        match outcome {
            Outcome::Success => {
                self.totals.completed_permits += permits as f64;
                self.totals.sample_count += 1.0;
            }
            Outcome::Overload => self.overload_count += 1,
            Outcome::Cancelled => self.cancelled_count += 1,
            Outcome::Ignore => return,
        }
        self.released_permits = self.released_permits.saturating_add(permits);
        self.release_count += 1;
    }

    /// The mean time for which a permit was in use, whether or not its request succeeded.
    pub(super) fn hold_time(&self) -> f64 {
        self.totals.permit_time / self.released_permits.max(1) as f64
    }

    /// Returns the totals, given the permits that are still `in_use`.
    pub(super) fn finish(&self, in_use: u64) -> Totals {
        // On average, half the time of the permits in use at either end falls inside the window.
        let partial_permits = (in_use as f64 - self.initial_in_use as f64) / 2.0;
        let completed = self.totals.completed_permits;
        let permit_time = self.totals.permit_time;
        Totals {
            active_time: permit_time * permit_time / self.squared_permit_time.max(1.0),
            timed_permits: completed + partial_permits.clamp(-completed / 2.0, completed),
            ..self.totals
        }
    }
}
