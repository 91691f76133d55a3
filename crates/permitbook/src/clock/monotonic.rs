//! Readings of the system's monotonic clock, in nanoseconds from one process-wide origin.
//!
//! | Function | On Linux | Elsewhere |
//! |---|---|---|
//! | [`read_system`] | `CLOCK_MONOTONIC` | `Instant` |
//! | [`read_precise`] | the same; on x86-64, interpolated with the TSC | `Instant` |
//! | [`read_coarse`] | `CLOCK_MONOTONIC_COARSE` | `None` |

pub(crate) use platform::{coarse_lag, read_coarse};
pub(super) use platform::{read_coarse_unix_time, read_system};

/// The delay that a stalled kernel tick can add to [`read_coarse`], in multiples of
/// [`coarse_lag`]. If the timekeeping CPU is descheduled, as a virtual CPU can be, Linux updates
/// the clock from another CPU after five ticks.
pub(crate) const STALL_IN_LAGS: u64 = 2;

/// Returns the current time from the cheapest source with nanosecond resolution.
///
/// An interpolated reading can differ from [`read_system`] in either direction; `tsc.rs` gives the
/// bounds. A reading can therefore be less than an earlier one, even on the same thread or under a
/// lock. Callers that require a non-decreasing time must take the maximum.
#[inline]
pub(crate) fn read_precise() -> u64 {
    cfg_select! {
        all(target_os = "linux", target_arch = "x86_64", not(permitbook_portable), not(miri)) => {
            super::tsc::read_interpolated()
        }
        _ => read_system(),
    }
}

#[cfg(all(target_os = "linux", not(permitbook_portable)))]
mod platform {
    use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

    #[inline]
    fn to_nanos(time: Timespec) -> u64 {
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    /// Returns the operating system's reading, which never decreases.
    #[inline]
    pub(crate) fn read_system() -> u64 {
        to_nanos(clock_gettime(ClockId::Monotonic))
    }

    /// Returns a reading that never exceeds [`read_system`], at a fraction of its cost.
    #[inline]
    pub(crate) fn read_coarse() -> Option<u64> {
        Some(to_nanos(clock_gettime(ClockId::MonotonicCoarse)))
    }

    /// Returns the wall time since the Unix epoch, with the cost and the lag of [`read_coarse`].
    #[inline]
    pub(crate) fn read_coarse_unix_time() -> Option<u64> {
        let time = clock_gettime(ClockId::RealtimeCoarse);
        (time.tv_sec >= 0).then(|| to_nanos(time))
    }

    /// Returns the maximum lag of [`read_coarse`] in nanoseconds, excluding stalls: 2.5 kernel
    /// ticks. The kernel adds whole ticks, so a value can be one tick old when it is published, and
    /// is current for one more. The remaining half tick allows for interrupt latency.
    pub(crate) fn coarse_lag() -> u32 {
        clock_getres(ClockId::MonotonicCoarse).tv_nsec as u32 * 5 / 2
    }
}

#[cfg(not(all(target_os = "linux", not(permitbook_portable))))]
mod platform {
    use std::sync::LazyLock;
    use std::time::Instant;

    use permitbook_core::time::to_nanos;

    #[inline]
    pub(crate) fn read_system() -> u64 {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        to_nanos(ORIGIN.elapsed())
    }

    #[inline]
    pub(crate) fn read_coarse() -> Option<u64> {
        None
    }

    #[inline]
    pub(crate) fn read_coarse_unix_time() -> Option<u64> {
        None
    }

    pub(crate) fn coarse_lag() -> u32 {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reading is compared with system readings taken before and after it, so preemption only
    /// widens the accepted range. The tolerance covers the fastest slew that Linux permits.
    #[test]
    fn precise_clock_agrees_with_system_clock() {
        const TOLERANCE: u64 = 100_000;
        let end = read_system() + 50_000_000;
        loop {
            let before = read_system();
            let reading = read_precise();
            let after = read_system();
            assert!(
                before <= reading + TOLERANCE && reading <= after + TOLERANCE,
                "reading {reading} is not within {TOLERANCE} ns of {before}..={after}"
            );
            if after >= end {
                break;
            }
        }
    }
}
