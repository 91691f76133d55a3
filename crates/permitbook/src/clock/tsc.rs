//! Interpolation of `CLOCK_MONOTONIC` with the x86-64 time-stamp counter (TSC).
//!
//! Each thread stores an anchor: a TSC value and the clock reading at that value. For
//! [`WINDOW_TICKS`] after the anchor, the time is the anchor's reading plus the scaled tick count.
//! Any other TSC value, including a lower one, causes a call to `clock_gettime` that replaces the
//! anchor, so errors do not accumulate. The TSC is used only if it is the kernel's clock source,
//! which means that the kernel found it constant in rate and synchronized between CPUs.
//!
//! On a 2.45 GHz AMD EPYC under KVM, a reading takes 12 ns, and `clock_gettime` takes 30 ns. The
//! difference is mostly the fence in `clock_gettime`, which waits for all earlier instructions.
//!
//! # Error
//!
//! | Source | Bound | At 2.5 GHz |
//! |---|---|---|
//! | The anchor | half of [`MAX_SAMPLE_TICKS`] | 102 ns |
//! | The scale | [`MAX_SAMPLE_TICKS`] per [`MIN_CALIBRATION_NANOS`], over one window | 21 ns |
//! | A change of slew rate, until the next calibration | that change, over one window | 52 ns for 500 ppm |
//! | A suspend or migration that passes the scale check | 1/1024 of one window | 102 ns |
//! | TSC skew between CPUs | one window | 105 µs |
//!
//! Without a fence, the CPU can also read the TSC before earlier instructions complete, such as a
//! load that misses the cache. If the TSC is reset and a thread's next reading happens to fall
//! within its old window, that reading is as stale as the anchor.

use std::arch::x86_64::{_mm_lfence, _rdtsc};
use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::monotonic::read_system;

/// The number of ticks for which an anchor is valid: 105 µs at 2.5 GHz.
const WINDOW_TICKS: u64 = 1 << 18;

/// The maximum duration of a `clock_gettime` call that is used as an anchor. A call normally takes
/// about 120 ticks; a longer one was interrupted or missed the cache.
const MAX_SAMPLE_TICKS: u64 = 512;

/// The minimum interval over which the scale is measured.
const MIN_CALIBRATION_NANOS: u64 = 1_000_000;

/// A scale is nanoseconds per tick, in fixed point with this many fractional bits.
const SCALE_BITS: u32 = 32;

/// The scale of a 500 MHz TSC. It bounds what interpolation can add to an anchor to 524 µs.
const MAX_SCALE: u64 = 2 << SCALE_BITS;

thread_local! {
    static INTERPOLATOR: Cell<Interpolator> = const { Cell::new(Interpolator::UNCALIBRATED) };
}

/// Returns `CLOCK_MONOTONIC` in nanoseconds, within the error bounds of this module.
#[inline]
pub(super) fn read_interpolated() -> u64 {
    INTERPOLATOR
        .with(|interpolator| interpolator.get().interpolate(read_tsc))
        .unwrap_or_else(read_and_update_anchor)
}

#[cold]
fn read_and_update_anchor() -> u64 {
    if !is_tsc_clock_source() {
        return read_system();
    }
    let start_ticks = read_tsc();
    let nanos = read_system();
    let end_ticks = read_tsc_ordered();
    let mut interpolator = INTERPOLATOR.get();
    interpolator.record_sample(start_ticks, nanos, end_ticks);
    INTERPOLATOR.set(interpolator);
    nanos
}

#[inline]
#[expect(unsafe_code)]
fn read_tsc() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC, and it accesses no memory. It is executed only if the
    // kernel's clock source is the TSC, in which case `clock_gettime` also reads it in user mode.
    unsafe { _rdtsc() }
}

/// Reads the TSC after all earlier instructions have completed.
#[expect(unsafe_code)]
fn read_tsc_ordered() -> u64 {
    // SAFETY: LFENCE requires only SSE2, which every x86-64 CPU has, and it accesses no memory.
    unsafe { _mm_lfence() };
    read_tsc()
}

/// Reads the kernel's clock source on the first call, without allocating, and caches the result.
fn is_tsc_clock_source() -> bool {
    const PATH: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    const UNKNOWN: u8 = 2;
    // Not a `LazyLock`, which would block forever in a child forked during its initialization.
    // `Relaxed` suffices because the value publishes no other data.
    static IS_TSC: AtomicU8 = AtomicU8::new(UNKNOWN);

    if IS_TSC.load(Relaxed) == UNKNOWN {
        let mut name = [0; 4];
        let result = File::open(PATH).and_then(|mut file| file.read_exact(&mut name));
        IS_TSC.store(u8::from(result.is_ok() && name == *b"tsc\n"), Relaxed);
    }
    IS_TSC.load(Relaxed) == 1
}

/// Simultaneous values of the TSC and `CLOCK_MONOTONIC`.
#[derive(Clone, Copy)]
struct Sample {
    ticks: u64,
    nanos: u64,
}

#[derive(Clone, Copy)]
struct Interpolator {
    anchor: Sample,
    /// The scale in use, or 0 if interpolation is disabled.
    scale: u64,
    /// The start of the current calibration interval.
    calibration_start: Option<Sample>,
    /// The scale measured over the previous calibration interval, or 0.
    measured_scale: u64,
}

impl Interpolator {
    const UNCALIBRATED: Self = Self {
        anchor: Sample { ticks: 0, nanos: 0 },
        scale: 0,
        calibration_start: None,
        measured_scale: 0,
    };

    /// Returns the time at `read_ticks()`, or `None` if that is outside the anchor's window.
    /// Does not call `read_ticks` while disabled, because a hypervisor may trap RDTSC.
    #[inline]
    fn interpolate(&self, read_ticks: impl FnOnce() -> u64) -> Option<u64> {
        if self.scale == 0 {
            return None;
        }
        let ticks = read_ticks().wrapping_sub(self.anchor.ticks);
        (ticks < WINDOW_TICKS).then(|| self.anchor.nanos + ((ticks * self.scale) >> SCALE_BITS))
    }

    /// Makes `nanos`, which was read between `start_ticks` and `end_ticks`, the anchor, unless
    /// those are more than [`MAX_SAMPLE_TICKS`] apart.
    fn record_sample(&mut self, start_ticks: u64, nanos: u64, end_ticks: u64) {
        let sample_ticks = end_ticks.wrapping_sub(start_ticks);
        if sample_ticks > MAX_SAMPLE_TICKS {
            return;
        }
        let ticks = start_ticks.wrapping_add(sample_ticks / 2);
        self.anchor = Sample { ticks, nanos };

        let start = *self.calibration_start.get_or_insert(self.anchor);
        let elapsed_nanos = nanos.saturating_sub(start.nanos);
        if elapsed_nanos >= MIN_CALIBRATION_NANOS {
            self.update_scale(elapsed_nanos, ticks.wrapping_sub(start.ticks));
            self.calibration_start = Some(self.anchor);
        }
    }

    /// Enables interpolation only if two consecutive intervals agree on the scale within 1/1024.
    /// An interval that contains a suspend or a TSC jump has an arbitrary scale.
    fn update_scale(&mut self, elapsed_nanos: u64, elapsed_ticks: u64) {
        let scale = (u128::from(elapsed_nanos) << SCALE_BITS)
            .checked_div(elapsed_ticks.into())
            .filter(|&scale| scale <= MAX_SCALE.into())
            .map_or(0, |scale| scale as u64);
        let is_consistent = scale.abs_diff(self.measured_scale) <= scale / 1024;
        self.scale = if is_consistent { scale } else { 0 };
        self.measured_scale = scale;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    /// Records an exact sample of a 2 GHz TSC whose value at time 0 is `tick_offset`.
    fn record_exact_sample(interpolator: &mut Interpolator, nanos: u64, tick_offset: u64) {
        let ticks = tick_offset.wrapping_add(2 * nanos);
        interpolator.record_sample(ticks, nanos, ticks);
    }

    /// Returns an interpolator for a 2 GHz TSC, anchored at 2 ms.
    fn create_calibrated() -> Interpolator {
        let mut interpolator = Interpolator::UNCALIBRATED;
        for index in 0..3 {
            assert_eq!(interpolator.interpolate(|| unreachable!()), None);
            record_exact_sample(&mut interpolator, index * MILLISECOND, 0);
        }
        interpolator
    }

    #[test]
    fn interpolates_only_within_window() {
        let interpolator = create_calibrated();
        let interpolate = |ticks| interpolator.interpolate(|| ticks);
        let anchor_ticks = 4 * MILLISECOND;
        assert_eq!(interpolate(anchor_ticks), Some(2 * MILLISECOND));
        assert_eq!(
            interpolate(anchor_ticks + WINDOW_TICKS - 2),
            Some(2 * MILLISECOND + WINDOW_TICKS / 2 - 1)
        );
        assert_eq!(interpolate(anchor_ticks + WINDOW_TICKS), None);
        assert_eq!(interpolate(anchor_ticks - 1), None);
    }

    #[test]
    fn short_intervals_do_not_calibrate() {
        let mut interpolator = Interpolator::UNCALIBRATED;
        for nanos in (0..2 * MILLISECOND).step_by(10_000) {
            record_exact_sample(&mut interpolator, nanos, 0);
            assert_eq!(interpolator.scale, 0);
        }
    }

    #[test]
    fn interrupted_sample_is_discarded() {
        let mut interpolator = create_calibrated();
        let start_ticks = 6 * MILLISECOND;
        for end_ticks in [start_ticks + MAX_SAMPLE_TICKS + 1, start_ticks - 1] {
            interpolator.record_sample(start_ticks, 3 * MILLISECOND, end_ticks);
            assert_eq!(interpolator.anchor.nanos, 2 * MILLISECOND);
        }
    }

    #[test]
    fn tsc_jump_disables_interpolation_until_recalibrated() {
        for jump_ticks in [10_000, 1 << 40, -10_000, -2_000_000, -5_000_000_i64] {
            let tick_offset = jump_ticks.cast_unsigned();
            let mut interpolator = create_calibrated();
            for nanos in [3 * MILLISECOND, 4 * MILLISECOND] {
                record_exact_sample(&mut interpolator, nanos, tick_offset);
                assert_eq!(interpolator.scale, 0, "jump of {jump_ticks} ticks");
            }
            record_exact_sample(&mut interpolator, 5 * MILLISECOND, tick_offset);
            let ticks = tick_offset.wrapping_add(10 * MILLISECOND + 200);
            let expected = Some(5 * MILLISECOND + 100);
            assert_eq!(interpolator.interpolate(|| ticks), expected);
        }
    }

    #[test]
    fn scale_above_maximum_is_rejected() {
        let mut interpolator = Interpolator::UNCALIBRATED;
        for index in 0..5 {
            interpolator.record_sample(index, index * MILLISECOND, index);
            assert_eq!(interpolator.scale, 0);
        }
    }

    #[test]
    fn error_is_bounded_with_maximum_sample_jitter() {
        // At 2 GHz: 128 ns from the anchor, 34 ns from the scale and 1 ns from rounding.
        const MAX_ERROR_NANOS: u64 = 163;
        let mut interpolator = create_calibrated();
        for index in 3..1000 {
            let nanos = index * MILLISECOND;
            let start_ticks = 2 * nanos - index % 2 * MAX_SAMPLE_TICKS;
            interpolator.record_sample(start_ticks, nanos, start_ticks + MAX_SAMPLE_TICKS);
            let ticks = interpolator.anchor.ticks + WINDOW_TICKS - 2;
            let reading = interpolator.interpolate(|| ticks).unwrap();
            assert!(reading.abs_diff(ticks / 2) <= MAX_ERROR_NANOS);
        }
    }
}
