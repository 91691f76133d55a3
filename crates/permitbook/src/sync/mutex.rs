//! A mutex for critical sections of a few nanoseconds, which unlocks with a plain store.
//!
//! A mutex that wakes its waiters needs a second atomic read-modify-write to unlock, which waits
//! for every cache miss under the lock. Here the waiters poll instead, at growing intervals.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use spin::mutex::SpinMutex;
pub(crate) use spin::mutex::SpinMutexGuard as MutexGuard;

/// The numbers of pauses before the first attempts: a few microseconds in all.
const PAUSE_COUNTS: [u32; 3] = [32, 64, 128];

/// The later attempts yield first, since the holder may be waiting for this processor.
const YIELD_COUNT: usize = 16;

/// The rest sleep first, so that a holder of any priority gets to run.
const SLEEP_DURATION: Duration = Duration::from_micros(50);

/// It is not poisoned by a panic: a limiter must stay usable for everyone else.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(SpinMutex<T>);

impl<T> UnwindSafe for Mutex<T> {}
impl<T> RefUnwindSafe for Mutex<T> {}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        let mut failure_count = 0;
        loop {
            if let Some(guard) = self.0.try_lock() {
                return guard;
            }
            back_off(failure_count);
            failure_count += 1;
        }
    }
}

/// Moving the guarded data between cores costs more than any call's work on it. So a thread that
/// finds the lock taken stays away a while, and lets the holder make several calls.
#[cold]
fn back_off(failure_count: usize) {
    match PAUSE_COUNTS.get(failure_count) {
        Some(&pause_count) => (0..pause_count).for_each(|_| std::hint::spin_loop()),
        None if failure_count < PAUSE_COUNTS.len() + YIELD_COUNT => std::thread::yield_now(),
        None => std::thread::sleep(SLEEP_DURATION),
    }
}
