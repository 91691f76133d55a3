//! Wakers ordered by deadline, and by insertion order among equal deadlines.

use std::collections::BTreeMap;
use std::task::Waker;

/// Identifies one timer in a [`TimerQueue`] whose deadlines have type `T`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TimerKey<T> {
    pub(super) deadline: T,
    sequence_number: u64,
}

#[derive(Debug, Default)]
pub(super) struct TimerQueue<T> {
    wakers: BTreeMap<TimerKey<T>, Waker>,
    next_sequence_number: u64,
}

impl<T: Copy + Ord> TimerQueue<T> {
    pub(super) fn insert(&mut self, deadline: T, waker: Waker) -> TimerKey<T> {
        let key = TimerKey {
            deadline,
            sequence_number: self.next_sequence_number,
        };
        self.next_sequence_number += 1;
        self.wakers.insert(key, waker);
        key
    }

    #[must_use = "drop the waker after releasing the lock"]
    pub(super) fn remove(&mut self, key: TimerKey<T>) -> Option<Waker> {
        self.wakers.remove(&key)
    }

    pub(super) fn next_deadline(&self) -> Option<T> {
        self.wakers.first_key_value().map(|(key, _)| key.deadline)
    }

    /// Removes the first timer if its deadline is at or before `now`.
    pub(super) fn pop_expired(&mut self, now: T) -> Option<Waker> {
        let first = self.wakers.first_entry()?;
        (first.key().deadline <= now).then(|| first.remove())
    }
}
