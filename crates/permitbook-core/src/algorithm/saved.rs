//! A state as plain numbers, which can outlive the process.

use alloc::vec::Vec;

use super::AlgorithmState;
use super::history::Entry;
use super::lockout::LockoutState;
use crate::time::Nanos;

/// An [`AlgorithmState`] as plain numbers. See
/// [`AnyAlgorithm::restore_usage`](crate::AnyAlgorithm::restore_usage).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SavedUsage {
    /// The permits in use. For a rate, the high half of its theoretical arrival time.
    pub used: u64,
    /// When `used` next changes. For a rate, the low half of its theoretical arrival time.
    pub timestamp: Nanos,
    /// The permits and expirations of a sliding window's older entries, oldest first.
    pub history: Vec<(u64, Nanos)>,
    /// The end of the last lock-out and the level, if that is above 0.
    pub lockout: Option<(Nanos, u64)>,
}

impl SavedUsage {
    /// Copies `state`. That of a custom algorithm is left out.
    pub fn new(state: &AlgorithmState) -> Self {
        let base = state.base();
        let entries = base.history().into_iter().flat_map(|older| older.iter());
        Self {
            used: base.used,
            timestamp: base.timestamp,
            history: entries.map(|e| (e.permits, e.expires_at)).collect(),
            lockout: state.lockout().map(|last| (last.ends_at, last.level)),
        }
    }

    /// Returns `None` if the history is out of order, or has more permits than are in use.
    pub(crate) fn to_state(&self) -> Option<AlgorithmState> {
        let mut state = AlgorithmState::with_timestamp(self.timestamp);
        state.used = self.used;
        let mut remaining = self.used;
        for (index, &(permits, expires_at)) in self.history.iter().enumerate() {
            let next_expiration = (self.history.get(index + 1)).map_or(self.timestamp, |e| e.1);
            remaining = remaining.checked_sub(permits)?;
            next_expiration.checked_sub(expires_at)?;
            let entry = Entry {
                permits,
                expires_at,
            };
            state.history_mut().push(entry, next_expiration);
        }
        state.set_lockout((self.lockout).map(|(ends_at, level)| LockoutState { ends_at, level }));
        Some(state)
    }
}
