//! Readers, writers and streams throttled by a [`Limiter`].
//!
//! ```
//! use std::io::Write;
//! use permitbook::Limiter;
//! use permitbook::io::Throttled;
//!
//! let uplink = Limiter::new("10MB/s".parse()?)?;
//! let mut file = Throttled::new(Vec::new(), uplink.clone());
//! file.write_all(b"one permit a byte")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Streams that share a limiter queue for one *quantum* of permits at a time: 50 ms' worth of a
//! [`rate`](crate::Limit::rate) and at most half its burst, or 1% of any other limit. Only the
//! bytes transferred are charged. On a limit that refills with time, a stream that stalls holds its
//! permits for at most 50 ms.

mod blocking;
mod expiry;
#[cfg(feature = "stream")]
mod stream;
mod throttle;
#[cfg(feature = "tokio")]
mod tokio;

use std::fmt;
use std::sync::Arc;

use self::expiry::ReservationExpiry;
#[cfg(feature = "stream")]
pub use self::stream::ThrottledStream;
use self::throttle::Throttle;
use crate::Limiter;

/// A reader or writer that charges one permit per byte, in either direction.
///
/// It implements `std::io`'s `Read` and `Write`, which block, and with the `tokio` feature
/// `AsyncRead` and `AsyncWrite`, if `T` does. One call transfers at most one [quantum](self), so a
/// large buffer is paced throughout. A cancelled async call transfers nothing and is not charged.
///
/// If the limiter refuses, as it does once closed, the call transfers nothing and fails with an
/// `io::Error` that wraps the [`Refusal`](crate::Refusal).
pub struct Throttled<T> {
    inner: T,
    limiter: Limiter,
    // One throttle per direction, because a different task may wait on each.
    read_throttle: Throttle,
    write_throttle: Throttle,
    /// The largest buffer that the next blocking write passes to `inner`.
    max_write_size: usize,
    /// Whether a blocking write in the current quantum was slow, so that the rest are small calls.
    is_write_slow: bool,
    /// Allocated by the first blocking write that holds a reservation.
    write_expiry: Option<Arc<ReservationExpiry>>,
}

impl<T> Throttled<T> {
    /// Throttles `inner` by `limiter`, whose limit it shares with every clone of `limiter`.
    pub fn new(inner: T, limiter: Limiter) -> Self {
        Self {
            inner,
            limiter,
            read_throttle: Throttle::default(),
            write_throttle: Throttle::default(),
            max_write_size: usize::MAX,
            is_write_slow: false,
            write_expiry: None,
        }
    }

    /// Returns the wrapped reader or writer.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// Returns the wrapped reader or writer. Bytes transferred directly through it are not charged.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// Unwraps the reader or writer. No bytes are buffered, so none are lost.
    pub fn into_inner(self) -> T {
        self.inner
    }
}

impl<T: fmt::Debug> fmt::Debug for Throttled<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Throttled")
            .field("inner", &self.inner)
            .finish_non_exhaustive()
    }
}
