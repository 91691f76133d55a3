//! The controller of an adaptive limit. It observes grants and releases, and enforces nothing.
//!
//! A service's *capacity* is the concurrency that it serves without queueing: its throughput times
//! its *baseline*, the latency without queueing. The controller decides after each window of
//! releases:
//!
//! | The window shows | The limit |
//! |---|---|
//! | reported overload | falls below the capacity, and then grows in small steps |
//! | latency at the baseline, and the limit reached | grows, up to doubling |
//! | latency at the baseline, and the limit not reached | rises to several times the capacity in use |
//! | higher latency, and the limit reached | becomes the capacity plus a short queue |
//! | higher latency, and the limit not reached | stays |
//!
//! Under overload every latency includes queueing, so a baseline that followed it would drift
//! upward. Instead a *probe* lowers the limit to just below the capacity, and measures the baseline
//! there. Probes run only while the limit is refusing requests anyway.

mod window;

use self::window::{Totals, Window};
use crate::time::Nanos;

const MILLISECOND: Nanos = 1_000_000;

const INITIAL_LIMIT: f64 = 20.0;

/// A window has at least this many releases, and lasts at least one mean latency.
const MIN_WINDOW_SAMPLES: u64 = 12;
/// Unless the limit is growing, a window goes on until it has this many releases or this duration.
const FULL_WINDOW: (u64, Nanos) = (256, 1000 * MILLISECOND);
/// A probe has at least this many releases, and up to twice as many if they vary much.
const MIN_PROBE_SAMPLES: f64 = 32.0;
/// Like [`FULL_WINDOW`], for a probe.
const FULL_PROBE: (u64, Nanos) = (2048, 2000 * MILLISECOND);
/// A probe lasts at least this long, so that those of machines with NTP clocks overlap.
const MIN_PROBE_DURATION: Nanos = 100 * MILLISECOND;
/// A probe measures for at least this many mean latencies.
const PROBE_ROUND_TRIPS: f64 = 2.0;
/// It measures for longer while it has fewer samples than this, times their variance.
const PRECISE_PROBE_SAMPLES: f64 = 500.0;
/// The interval between probes is at least this many times the duration of one.
const PROBE_INTERVAL_FACTOR: u64 = 16;
/// The limit during a probe, as a share of the capacity.
const PROBE_SHARE: f64 = 0.7;
/// The same, after a probe that found the baseline too high.
const REPEATED_PROBE_SHARE: f64 = 0.55;
/// An estimate of the capacity that falls to this share of its recent value may be following an outdated baseline.
const SUSPECT_DECREASE: f64 = 0.85;

/// Decisions average over about this many samples, or over one window if that has more.
const HISTORY_SAMPLES: f64 = 128.0;
/// The weight of the baseline against new samples is at most this.
const MAX_BASELINE_SAMPLES: f64 = 4096.0;
/// Latency up to this multiple of the baseline, plus the sampling error, is not queueing.
const LATENCY_TOLERANCE: f64 = 1.05;
/// Under overload, the limit is this multiple of the capacity, plus the sampling error and a queue.
const CAPACITY_GAIN: f64 = 1.09;

/// How the limit grows in the first, second and later consecutive windows in which it is too low.
const GROWTH_FACTORS: [f64; 3] = [1.1, 1.25, 2.0];
/// Below this saturation, the limit counts as not reached.
const MIN_SATURATION: f64 = 0.005;
/// From this saturation, the load counts as sustained overload rather than as bursts.
const OVERLOAD_SATURATION: f64 = 0.14;
/// Without overload, the limit is at least this multiple of the capacity in use.
const HEADROOM_FACTOR: f64 = 4.0;
/// Permits for the random bursts of a small service. Sustained overload removes them.
const BURST_PERMITS: f64 = 20.0;

/// The share of releases that may report overload without effect.
const TOLERATED_OVERLOAD_SHARE: f64 = 0.02;
/// After reported overload, the limit grows in small steps for this many windows.
const SLOW_GROWTH_WINDOWS: u8 = 16;
/// The same, after a probe showed that the service's throughput falls under more concurrency.
const COLLAPSE_WINDOWS: u8 = 240;
/// The bounds of the estimated variance of one latency, relative to the square of the mean.
const VARIANCE_RANGE: (f64, f64) = (0.5, 8.0);

/// How the work under a lease ended. Only an [adaptive](crate::Limit::adaptive) limit uses it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The work was done. Dropping a lease reports this.
    #[default]
    Success,
    /// The service refused the work for lack of capacity, or timed out. The limit falls if more
    /// than 2% of the outcomes are this.
    Overload,
    /// The caller stopped waiting. It counts as `Overload` if it is more frequent than `Success`
    /// and takes longer, and otherwise as `Ignore`.
    Cancelled,
    /// The result says nothing about capacity, as with an invalid request or a cache hit. It is
    /// not counted as completed work. The time for which it held its permits still counts as load.
    Ignore,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Steady,
    /// A probe is waiting for the queue inside the service to empty.
    Draining,
    Probing,
}

/// Computes the value of an [adaptive](crate::Limit::adaptive) limit, for a caller that enforces it
/// by other means. It is deterministic, and reads no clock.
///
/// ```
/// use permitbook_core::{AdaptiveController, Outcome};
///
/// let mut controller = AdaptiveController::new(4, 256, 0);
/// if controller.in_use() < controller.limit() {
///     controller.record_grant(0, 1);
///     controller.record_release(5_000_000, 1, Outcome::Success);
/// }
/// assert_eq!((controller.limit(), controller.in_use()), (20, 0));
/// ```
#[derive(Debug, Clone)]
pub struct AdaptiveController {
    in_use: u64,
    /// `target`, rounded and within the bounds.
    limit: u64,
    updated_at: Nanos,
    /// The size of the last grant, which is taken to be that of the next request.
    request_permits: u64,
    next_probe_at: Nanos,
    window: Window,
    phase: Phase,
    /// The number of consecutive windows in which the limit was too low. A new limit doubles.
    growth_count: u8,
    slow_growth_windows: u8,
    min: u64,
    max: u64,
    unix_origin: Nanos,
    target: f64,
    /// The highest estimate of the capacity under queueing since the last probe.
    reference_capacity: f64,
    history: Totals,
    /// In nanoseconds. It is 0 until a window has had a success.
    baseline: f64,
    baseline_samples: f64,
    /// See [`VARIANCE_RANGE`].
    variance: f64,
    is_probe_scheduled: bool,
    /// A power of two.
    probe_interval: Nanos,
}

impl AdaptiveController {
    /// Creates a controller whose limit stays from `min` to `max`, and starts as near 20 as that
    /// allows.
    ///
    /// `unix_origin` is the Unix time at time 0, or 0 if that is unknown. Probes start at round
    /// Unix times, so that all the clients of one service let its queue empty together.
    ///
    /// # Panics
    /// If `min` is 0 or exceeds `max`.
    pub fn new(min: u64, max: u64, unix_origin: Nanos) -> Self {
        let mut controller = Self {
            in_use: 0,
            limit: 0,
            updated_at: 0,
            request_permits: 1,
            next_probe_at: 0,
            window: Window::default(),
            phase: Phase::Steady,
            growth_count: 2,
            slow_growth_windows: 0,
            min,
            max,
            unix_origin,
            target: INITIAL_LIMIT,
            reference_capacity: 0.0,
            history: Totals::default(),
            baseline: 0.0,
            baseline_samples: 0.0,
            variance: 1.5,
            is_probe_scheduled: false,
            probe_interval: (4000 * MILLISECOND).next_power_of_two(),
        };
        controller.set_bounds(min, max);
        controller
    }

    /// Changes the bounds, and keeps the measurements.
    ///
    /// # Panics
    /// If `min` is 0 or exceeds `max`.
    pub fn set_bounds(&mut self, min: u64, max: u64) {
        assert!(0 < min && min <= max, "invalid bounds {min}..{max}");
        (self.min, self.max) = (min, max);
        self.set_target(self.target);
    }

    /// How many permits should be in use at most.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The permits that have been granted and not released.
    #[inline]
    pub fn in_use(&self) -> u64 {
        self.in_use
    }

    /// The time of the last grant or release.
    pub fn updated_at(&self) -> Nanos {
        self.updated_at
    }

    /// Records that `permits` are in use from `now`.
    #[inline]
    pub fn record_grant(&mut self, now: Nanos, permits: u64) {
        self.advance(now);
        self.in_use += permits;
        self.request_permits = permits;
    }

    /// Records that a request released its `permits` at `now`. Only this changes the limit.
    ///
    /// # Panics
    /// If fewer than `permits` are in use.
    #[inline]
    pub fn record_release(&mut self, now: Nanos, permits: u64, outcome: Outcome) {
        self.advance(now);
        self.in_use = (self.in_use.checked_sub(permits)).expect("`permits` exceeds those in use");
        self.window.record_release(permits, outcome);
        if self.phase != Phase::Steady {
            self.continue_probe();
        } else if self.updated_at >= self.next_probe_at {
            self.start_scheduled_probe();
        } else if self.is_window_complete() {
            self.finish_window();
        }
    }

    #[inline]
    fn advance(&mut self, now: Nanos) {
        let elapsed = now.saturating_sub(self.updated_at);
        self.updated_at += elapsed;
        if self.in_use > 0 {
            let is_saturated = self.request_permits > self.limit.saturating_sub(self.in_use);
            (self.window).record_interval(elapsed as f64, self.in_use as f64, is_saturated);
        }
    }

    #[inline]
    fn window_duration(&self) -> Nanos {
        self.updated_at - self.window.started_at
    }

    #[inline]
    fn has_measured(&self, (sample_count, duration): (u64, Nanos)) -> bool {
        self.window.release_count >= sample_count || self.window_duration() >= duration
    }

    #[inline]
    fn is_window_complete(&self) -> bool {
        let is_urgent = self.is_doubling() || self.window.overload_count >= MIN_WINDOW_SAMPLES;
        (is_urgent || self.has_measured(FULL_WINDOW))
            && self.window.release_count >= MIN_WINDOW_SAMPLES
            && self.window.released_permits >= self.in_use
            && self.window_duration() as f64 >= self.baseline
    }

    fn take_window(&mut self) -> Window {
        core::mem::replace(&mut self.window, Window::new(self.updated_at, self.in_use))
    }

    fn set_target(&mut self, target: f64) {
        self.target = target.max(self.min as f64).min(self.max as f64);
        self.limit = ((self.target + 0.5) as u64).clamp(self.min, self.max);
    }

    fn estimate_capacity(&self) -> f64 {
        self.history.throughput() * self.baseline
    }

    /// Returns the relative error to expect between the baseline and a mean of `sample_count`.
    fn estimate_error(&self, sample_count: f64) -> f64 {
        let weight = 1.0 / self.baseline_samples.max(1.0) + 1.0 / sample_count.max(1.0);
        compute_square_root(self.variance.max(VARIANCE_RANGE.0) * weight)
    }

    /// Learns the sampling error from how far a window is from the history. A change of concurrency
    /// moves the latency or the throughput, while chance moves both.
    fn update_variance(&mut self, totals: &Totals) {
        if self.history.sample_count > 0.0 {
            let latency_change = totals.latency() / self.history.latency() - 1.0;
            let throughput_change = self.history.throughput() / totals.throughput() - 1.0;
            let change = latency_change.abs().min(throughput_change.abs());
            let variance =
                (2.0 * change * change * totals.sample_count).min(6.0 * self.variance.max(1.0));
            self.variance =
                (self.variance + (variance - self.variance) / 16.0).min(VARIANCE_RANGE.1);
        }
    }

    fn add_to_baseline(&mut self, totals: &Totals) {
        let sample_count = self.baseline_samples + totals.sample_count;
        self.baseline += (totals.latency() - self.baseline) * totals.sample_count / sample_count;
        self.baseline_samples = sample_count.min(MAX_BASELINE_SAMPLES);
    }

    fn replace_baseline(&mut self, totals: &Totals) {
        self.baseline_samples = 0.0;
        self.add_to_baseline(totals);
    }

    fn is_saturated(&self) -> bool {
        self.history.saturation() > MIN_SATURATION
    }

    /// Whether a window at the limit completed far less than chance explains. The history then
    /// overstates the capacity, and a probe based on it would take queueing for the baseline.
    fn has_throughput_dropped(&self, totals: &Totals) -> bool {
        let error = compute_square_root(self.variance.max(1.0) / totals.sample_count);
        totals.saturation() > OVERLOAD_SATURATION
            && self.history.throughput() > totals.throughput() * (1.3 + 4.0 * error)
    }

    fn update_history(&mut self, totals: &Totals) {
        // While the limit doubles, earlier windows describe a much lower concurrency.
        let memory = if self.has_throughput_dropped(totals) {
            0.0
        } else if self.is_doubling() {
            HISTORY_SAMPLES / 8.0
        } else {
            HISTORY_SAMPLES * self.variance.clamp(1.0, 3.0)
        };
        (self.history).decay_and_add(memory / (memory + totals.sample_count), totals);
    }

    /// Between probes, an established baseline can only fall.
    fn update_baseline(&mut self, totals: &Totals) {
        if self.baseline == 0.0 {
            return self.replace_baseline(totals);
        }
        let history = self.history;
        // After the limit rises, fast requests complete before slow ones, and the latency dips.
        let dip = if self.is_saturated() { 0.5 } else { 0.0 };
        let error = self.estimate_error(history.sample_count);
        if history.latency() * (1.0 + dip + 3.0 * error) < self.baseline {
            self.replace_baseline(&history);
        }
        // The first window alone may have had none of the slow requests.
        let is_new =
            self.baseline_samples < 2.0 * HISTORY_SAMPLES && self.reference_capacity == 0.0;
        if is_new && !self.is_saturated() {
            self.add_to_baseline(totals);
        }
    }

    #[inline(never)]
    fn finish_window(&mut self) {
        let window = self.take_window();
        let totals = window.finish(self.in_use);
        if self.apply_overload(&window, &totals) || totals.sample_count == 0.0 {
            return;
        }
        self.update_variance(&totals);
        self.update_history(&totals);
        self.update_baseline(&totals);
        let error = self.estimate_error(self.history.sample_count);
        let is_saturated = self.is_saturated();
        let is_queueing = self.history.latency() > self.baseline * (LATENCY_TOLERANCE + error);
        let growth_count = core::mem::take(&mut self.growth_count);
        self.slow_growth_windows = self.slow_growth_windows.saturating_sub(1);
        match (is_queueing, is_saturated) {
            (true, true) => self.follow_capacity(),
            (true, false) => {}
            (false, true) => self.raise_limit(growth_count, &totals),
            (false, false) if self.slow_growth_windows > 0 => {}
            (false, false) => {
                let headroom = HEADROOM_FACTOR * self.estimate_capacity() + BURST_PERMITS;
                self.set_target(headroom.clamp(self.target, 2.0 * self.target));
            }
        }
    }

    /// Lowers the limit if the outcomes of `window` report overload, and returns whether they do.
    fn apply_overload(&mut self, window: &Window, totals: &Totals) -> bool {
        let tolerated_count = (TOLERATED_OVERLOAD_SHARE * window.release_count as f64).max(1.0);
        let has_timeouts = window.cancelled_count > window.release_count / 2
            && window.hold_time() > self.baseline
            && (self.baseline > 0.0
                || (totals.sample_count == 0.0 && totals.saturation() > OVERLOAD_SATURATION));
        if window.overload_count as f64 <= tolerated_count && !has_timeouts {
            return false;
        }
        let used_limit = self.target.min(2.0 * totals.concurrency());
        let capacity = if totals.sample_count == 0.0 {
            0.0
        } else if self.baseline == 0.0 {
            totals.concurrency()
        } else {
            totals.throughput() * self.baseline
        };
        self.set_target(0.9 * capacity.clamp(used_limit / 2.0, used_limit));
        self.slow_growth_windows = self.slow_growth_windows.max(SLOW_GROWTH_WINDOWS);
        self.growth_count = 0;
        true
    }

    fn compute_slow_step(&self) -> f64 {
        self.target * 1.02 + 0.25
    }

    /// Whether the limit has been too low for long enough to be doubled.
    fn is_doubling(&self) -> bool {
        self.growth_count > 1
    }

    /// The limit is reached, and nothing queues.
    fn raise_limit(&mut self, growth_count: u8, totals: &Totals) {
        if totals.saturation() <= MIN_SATURATION {
            return;
        }
        if self.slow_growth_windows > 0 {
            if self.history.saturation() > OVERLOAD_SATURATION {
                self.slow_growth_windows = self.slow_growth_windows.min(SLOW_GROWTH_WINDOWS);
            }
            return self.set_target(self.compute_slow_step());
        }
        if growth_count > 1 && self.reference_capacity == 0.0 {
            self.add_to_baseline(totals);
        }
        self.growth_count = growth_count.saturating_add(1);
        let factor = GROWTH_FACTORS[usize::from(growth_count.min(2))];
        self.set_target(self.target * factor + 1.0);
    }

    /// The limit is reached, and requests queue inside the service.
    fn follow_capacity(&mut self) {
        let mut target = self.compute_saturated_target();
        if self.slow_growth_windows > 0 {
            target = target.min(self.compute_slow_step());
        }
        let capacity = self.estimate_capacity();
        let error = self.estimate_error(self.history.sample_count);
        let is_suspect = capacity * (1.0 + error) < SUSPECT_DECREASE * self.reference_capacity;
        self.reference_capacity = self.reference_capacity.max(capacity);
        if is_suspect && self.history.saturation() > OVERLOAD_SATURATION {
            self.is_probe_scheduled = false;
            self.start_probe(PROBE_SHARE);
        } else {
            self.set_target(target);
        }
    }

    /// Returns the capacity plus a queue that keeps the service busy although the estimate varies.
    fn compute_saturated_target(&self) -> f64 {
        let capacity = self.estimate_capacity();
        let gain = CAPACITY_GAIN + self.estimate_error(f64::INFINITY);
        let saturation = self.history.saturation();
        let allows_bursts = self.slow_growth_windows <= SLOW_GROWTH_WINDOWS;
        let burst_share =
            f64::from(allows_bursts) * (1.0 - saturation / OVERLOAD_SATURATION).max(0.0);
        // The fewer requests are refused, the longer a freed permit waits for the next arrival.
        let queue = compute_square_root(capacity) * (2.5 - 3.0 * saturation).max(1.0);
        gain * capacity + queue + burst_share * BURST_PERMITS
    }

    fn schedule_probe(&mut self) {
        let unix_time = self.unix_origin.wrapping_add(self.updated_at);
        let delay = self.probe_interval - unix_time % self.probe_interval;
        self.next_probe_at = self.updated_at.saturating_add(delay);
    }

    #[cold]
    fn start_scheduled_probe(&mut self) {
        let is_on_time = self.updated_at - self.next_probe_at < self.probe_interval / 4;
        let is_overloaded = self.history.saturation() > OVERLOAD_SATURATION / 2.0;
        self.schedule_probe();
        if is_on_time && is_overloaded && !self.is_doubling() {
            self.is_probe_scheduled = true;
            self.start_probe(PROBE_SHARE);
        }
    }

    fn start_probe(&mut self, share: f64) {
        // Rounding up matters to a small service, where one permit is a large share.
        self.set_target(self.target.min(share * self.estimate_capacity() + 0.4));
        self.phase = Phase::Draining;
        self.take_window();
    }

    #[inline(never)]
    fn continue_probe(&mut self) {
        let released_permits = self.window.released_permits;
        if self.phase == Phase::Probing {
            let variance = self.variance.max(1.0);
            let is_precise = self.window.release_count as f64 >= variance * PRECISE_PROBE_SAMPLES;
            let round_trips = PROBE_ROUND_TRIPS * if is_precise { 1.0 } else { 1.5 * variance };
            if self.window.release_count as f64 >= variance.min(2.0) * MIN_PROBE_SAMPLES
                && released_permits as f64 >= round_trips * self.in_use as f64
                && self.window_duration() >= MIN_PROBE_DURATION
                && self.has_measured(FULL_PROBE)
            {
                self.finish_probe();
            }
        } else if self.in_use > self.limit {
            self.take_window();
        } else if released_permits >= self.in_use {
            self.take_window();
            self.phase = Phase::Probing;
        }
    }

    fn finish_probe(&mut self) {
        let window = self.take_window();
        let totals = window.finish(self.in_use);
        let interval = (self.updated_at - window.started_at).saturating_mul(PROBE_INTERVAL_FACTOR);
        self.probe_interval = interval.min(1 << 62).next_power_of_two();
        self.schedule_probe();
        self.phase = Phase::Steady;
        self.growth_count = 0;
        if totals.sample_count > 0.0 {
            let ratio = totals.latency() / self.baseline;
            let error = self.estimate_error(totals.sample_count);
            let has_collapsed = totals.throughput() > self.history.throughput() * (1.0 + error);
            // Other clients of the service do not join an unscheduled probe, and their queue stays.
            let shared_queue = if self.is_probe_scheduled {
                0.0
            } else {
                0.1 + 1.0 / compute_square_root(self.limit as f64)
            };
            if has_collapsed {
                self.slow_growth_windows = COLLAPSE_WINDOWS;
                self.history.decay_and_add(0.1, &totals);
            }
            if ratio > 1.0 + 2.0 * error + shared_queue || 1.0 / ratio > 1.0 + 2.0 * error {
                self.replace_baseline(&totals);
            } else if self.is_probe_scheduled || ratio < 1.0 {
                self.baseline_samples = self.baseline_samples.min(2.0 * totals.sample_count);
                self.add_to_baseline(&totals);
            }
            // Latency that fell in step with the limit may still include queueing.
            if ratio < PROBE_SHARE.midpoint(1.0).min(1.0 - error) && self.limit > self.min {
                self.history.decay_and_add(0.25, &totals);
                return self.start_probe(REPEATED_PROBE_SHARE);
            }
        }
        if !self.apply_overload(&window, &totals) {
            self.set_target(self.compute_saturated_target());
        }
        self.reference_capacity = self.estimate_capacity();
    }
}

/// Accurate to 1/65536. `f64::sqrt` needs `std`.
fn compute_square_root(value: f64) -> f64 {
    const SCALE: f64 = 65_536.0;
    ((value * SCALE * SCALE) as u128).isqrt() as f64 / SCALE
}
