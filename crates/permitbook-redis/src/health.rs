//! Keeps the cause and the start of an outage, and reports failures without flooding the log.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crate::error::ErrorKind;
use crate::{Error, lock, metrics};

const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// A failure this long after the previous one starts a new outage.
const MAX_FAILURE_GAP: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Health {
    /// The last failure, and when one was last logged.
    last_error: Mutex<Option<(Error, Instant)>>,
    outage: Mutex<Option<CurrentOutage>>,
    /// Whether `outage` is `Some`, so that a success need not lock it.
    has_outage: AtomicBool,
    success_count: AtomicU64,
}

struct CurrentOutage {
    started_at: Duration,
    last_failure_at: Duration,
    /// Only a success on one of these ends the outage: a cluster's other nodes prove nothing.
    failed_slots: HashSet<u16>,
}

impl Health {
    pub fn record_error(&self, error: &Error) {
        metrics::record_error(error.kind);
        let mut last_error = lock(&self.last_error);
        let warned_at = (last_error.as_ref().map(|&(_, warned_at)| warned_at))
            .filter(|warned_at| warned_at.elapsed() < WARNING_INTERVAL);
        *last_error = Some((error.clone(), warned_at.unwrap_or_else(Instant::now)));
        drop(last_error);
        if warned_at.is_none() {
            tracing::warn!(%error, "a shared limit is unavailable");
        }
    }

    /// Records that a run of the script for `slot` failed at `now`.
    pub fn record_failure(&self, slot: u16, kind: ErrorKind, now: Duration) {
        if kind == ErrorKind::Permanent {
            return;
        }
        let mut outage = lock(&self.outage);
        outage.take_if(|outage| now > outage.last_failure_at + MAX_FAILURE_GAP);
        let outage = outage.get_or_insert_with(|| CurrentOutage {
            started_at: now,
            last_failure_at: now,
            failed_slots: HashSet::new(),
        });
        outage.last_failure_at = now;
        outage.failed_slots.insert(slot);
        self.has_outage.store(true, Relaxed);
    }

    pub fn record_success(&self, slot: u16) {
        self.success_count.fetch_add(1, Relaxed);
        if self.has_outage.load(Relaxed) {
            let mut outage = lock(&self.outage);
            outage.take_if(|outage| outage.failed_slots.contains(&slot));
            self.has_outage.store(outage.is_some(), Relaxed);
        }
    }

    /// Whether `error` shows that Redis is failing. A call that was not sent shows nothing itself.
    pub fn is_outage(&self, error: &Error, now: Duration) -> bool {
        error.kind != ErrorKind::Overloaded || self.get_outage_start(now).is_some()
    }

    /// An outage also ends by time, since a cluster's failed slots may never be used again.
    pub fn get_outage_start(&self, now: Duration) -> Option<Duration> {
        let outage = lock(&self.outage);
        let outage = outage.as_ref()?;
        (now <= outage.last_failure_at + MAX_FAILURE_GAP).then_some(outage.started_at)
    }

    /// Returns the number of runs of the script that Redis has answered.
    pub fn get_success_count(&self) -> u64 {
        self.success_count.load(Relaxed)
    }

    /// Whether Redis has answered since the count was `success_count`, and is not failing now.
    pub fn has_recovered_since(&self, success_count: u64, now: Duration) -> bool {
        self.get_success_count() != success_count && self.get_outage_start(now).is_none()
    }

    pub fn get_last_error(&self) -> Option<Error> {
        let last_error = lock(&self.last_error);
        last_error.as_ref().map(|(error, _)| error.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_on_a_slot_that_is_not_used_again_is_no_permanent_outage() {
        let health = Health::default();
        health.record_failure(1, ErrorKind::Unanswered, Duration::ZERO);
        health.record_success(2);
        let overloaded = Error::new("not sent").with_kind(ErrorKind::Overloaded);
        assert!(health.is_outage(&overloaded, MAX_FAILURE_GAP));
        assert!(!health.is_outage(&overloaded, MAX_FAILURE_GAP * 2));
    }
}
