//! Identifiers that are unique among all processes.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

/// Returns the next value of a counter that has a random start.
pub(crate) fn generate_id() -> u128 {
    static START: LazyLock<u128> = LazyLock::new(|| {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).expect("the system gives random numbers");
        u128::from_le_bytes(bytes)
    });
    static COUNT: AtomicU64 = AtomicU64::new(0);
    // Relaxed: the count only has to differ each time.
    START.wrapping_add(COUNT.fetch_add(1, Ordering::Relaxed).into())
}
