//! A flag for a log line that is written once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Lets one caller write a log line. It orders no other memory access.
#[derive(Debug, Default)]
pub struct LogOnce(AtomicBool);

impl LogOnce {
    /// Whether the line has not been written yet.
    #[inline]
    pub fn is_pending(&self) -> bool {
        !self.0.load(Relaxed)
    }

    /// Returns true to the first caller only.
    pub fn try_fire(&self) -> bool {
        self.is_pending() && !self.0.swap(true, Relaxed)
    }
}
