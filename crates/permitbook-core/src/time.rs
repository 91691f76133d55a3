//! Timestamps, and saturating arithmetic on them.

use core::time::Duration;

/// A timestamp in nanoseconds since the limiter was built.
pub type Nanos = u64;

/// A deadline that no clock reaches. Sums of timestamps saturate here.
pub const NEVER: Nanos = Nanos::MAX;

/// The longest period of a limit, about 146 years.
pub const MAX_PERIOD: Nanos = (1 << 62) - 1;

/// The latest time that a limiter accepts. Adding [`MAX_PERIOD`] to it does not overflow.
pub const MAX_TIMESTAMP: Nanos = NEVER - MAX_PERIOD - 1;

/// Converts `duration`, saturating at [`NEVER`].
#[inline]
pub fn to_nanos(duration: Duration) -> Nanos {
    saturate(duration.as_nanos())
}

#[inline]
pub(crate) fn saturate(wide: u128) -> u64 {
    u64::try_from(wide).unwrap_or(u64::MAX)
}

/// Returns `dividend / divisor`, saturated. Most dividends fit in 64 bits, where division is one
/// instruction.
#[inline]
pub(crate) fn divide(dividend: u128, divisor: u64) -> u64 {
    match u64::try_from(dividend) {
        Ok(narrow) => narrow / divisor,
        Err(_) => saturate(dividend / u128::from(divisor)),
    }
}

/// Like [`divide`], rounding up.
#[inline]
pub(crate) fn divide_up(dividend: u128, divisor: u64) -> u64 {
    match dividend.checked_sub(1) {
        Some(predecessor) => divide(predecessor, divisor).saturating_add(1),
        None => 0,
    }
}
