//! Repeats a refusal without asking Redis, so that a flood on a spent key stays in its process.
//!
//! Other processes can only spend more. So a refusal that the key's usage alone explains stays true
//! until its retry time, unless one of them resets the key or changes its limit. [`MAX_AGE`] bounds
//! how late that is seen.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use hashbrown::HashMap;

use crate::key::KeyId;
use crate::script::{Answer, Call, Operation, Part};
use crate::{Few, lock};

const MAX_AGE: Duration = Duration::from_millis(100);
/// Clearing the cache at this size bounds memory, and costs one more round trip for each key.
const MAX_KEYS: usize = 16_384;

#[derive(Default)]
pub(crate) struct RefusalCache {
    entries: Mutex<HashMap<KeyId, Entry>>,
    /// Counts the calls that can make a cached refusal false. Changed only with `entries` locked.
    invalidation_count: AtomicU64,
}

/// When a batch was sent.
#[derive(Clone, Copy)]
pub(crate) struct Epoch {
    time: Duration,
    invalidation_count: u64,
}

struct Entry {
    parts: Few<Part>,
    answer: Answer,
    valid_until: Duration,
}

impl RefusalCache {
    /// Returns the answer to a take of `parts`, if the same take was just refused.
    pub fn get(&self, parts: &[Part], read_clock: impl Fn() -> Duration) -> Option<Answer> {
        let mut entries = lock(&self.entries);
        if entries.is_empty() {
            return None;
        }
        let (key, entry) = parts.iter().find_map(|part| {
            let entry = entries.get(&part.key.id())?;
            (*entry.parts == *parts).then_some((part.key.id(), entry))
        })?;
        let now = read_clock();
        if now >= entry.valid_until {
            entries.remove(&key);
            return None;
        }
        let mut answer = entry.answer.clone();
        let age = now.saturating_sub(answer.decided_at);
        answer.decided_at = now;
        for part in &mut answer.parts {
            let times = [&mut part.wait, &mut part.wait_alone, &mut part.more_in];
            for time in times.into_iter().flatten() {
                *time = time.saturating_sub(age).max(Duration::from_nanos(1));
            }
        }
        Some(answer)
    }

    /// Removes the refusals that `call`, which is about to be queued, could make false or outdate.
    pub fn invalidate(&self, call: &Call) {
        use Operation::{Charge, Override, Pause, Reset, Resume, Settle};
        if matches!(
            call.operation,
            Charge | Override | Pause | Reset | Resume | Settle
        ) {
            lock(&self.entries).remove(&call.parts[0].key.id());
        }
    }

    pub fn get_epoch(&self, time: Duration) -> Epoch {
        Epoch {
            time,
            invalidation_count: self.invalidation_count.load(SeqCst),
        }
    }

    /// Records the answers to a batch that was sent in `epoch`.
    pub fn update(&self, calls: &[(&Call, u16)], answers: &[Answer], epoch: Epoch) {
        let mut entries = lock(&self.entries);
        // Batches are answered in any order, and a refusal must not outlive a later reset.
        let is_current = self.invalidation_count.load(SeqCst) == epoch.invalidation_count;
        for (&(call, _), answer) in calls.iter().zip(answers) {
            if matches!(
                call.operation,
                Operation::Reset | Operation::Resume | Operation::Override
            ) {
                self.invalidation_count.fetch_add(1, SeqCst);
            }
            let spent = (call.parts.iter().zip(&answer.parts))
                .filter(|(_, part_answer)| part_answer.is_refused())
                .filter_map(|(part, part_answer)| {
                    Some((part, part_answer, part_answer.wait_alone?))
                })
                .max_by_key(|(_, _, wait)| *wait);
            if (spent.is_none() || answer.granted_count > 0) && !entries.is_empty() {
                for part in &call.parts {
                    entries.remove(&part.key.id());
                }
            }
            let Some((part, part_answer, wait)) =
                spent.filter(|_| is_current && call.operation == Operation::Take)
            else {
                continue;
            };
            let unchanged_for = part_answer
                .paused_for
                .or(part_answer.more_in)
                .unwrap_or(wait);
            if entries.len() >= MAX_KEYS {
                entries.clear();
            }
            let entry = Entry {
                parts: call.parts.clone(),
                answer: Answer {
                    granted_count: 0,
                    ..answer.clone()
                },
                valid_until: epoch.time + unchanged_for.min(wait).min(MAX_AGE),
            };
            entries.insert(part.key.id(), entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use permitbook::{Limit, Order};

    use super::*;
    use crate::key::{KeyHasher, Keyspace, StoredKey};
    use crate::script::{PartAnswer, ScriptLimit, Status};

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_refusal_that_is_received_after_a_later_reset_is_not_repeated() {
        let limit = ScriptLimit::new(&Limit::fixed_window(1, MINUTE), MINUTE);
        let part = Part {
            key: StoredKey {
                space: Keyspace::new("test", "limit", false, None).into(),
                digest: KeyHasher::default().digest(b"alice"),
            },
            limit: limit.unwrap().into(),
            amount: 1,
            holds: false,
            order: Order::OldestFirst,
            priority: 0,
            kept: 0,
            ahead: 0,
            queue_id: 0,
        };
        let cache = RefusalCache::default();
        let is_cached_after = |operation, status, epoch| {
            let answer = Answer {
                granted_count: 0,
                decided_at: Duration::ZERO,
                parts: Few::from([PartAnswer {
                    status,
                    capacity: 1,
                    remaining: 0,
                    more_in: Some(MINUTE),
                    wait: Some(MINUTE),
                    wait_alone: Some(MINUTE),
                    paused_for: None,
                }]),
            };
            let call = Call::new(operation, &[], Few::from([part.clone()]));
            cache.update(&[(&call, 1)], &[answer], epoch);
            cache.get(&call.parts, || Duration::ZERO).is_some()
        };
        let before = cache.get_epoch(Duration::ZERO);
        assert!(!is_cached_after(Operation::Reset, Status::Ok, before));
        assert!(!is_cached_after(Operation::Take, Status::Refused, before));

        let after = cache.get_epoch(Duration::ZERO);
        assert!(is_cached_after(Operation::Take, Status::Refused, after));
    }
}
