//! What one process has seen of a shared limit.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use permitbook::Refusal;
use permitbook::remote::Telemetry;

use crate::metrics;

/// A [`SharedLimiter`](crate::SharedLimiter)'s counters in this process, over all its keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedStats {
    /// Permits being waited for.
    pub queued: u64,
    /// Requests granted so far. Probes for zero permits are left out.
    pub granted: u64,
    /// Requests refused so far, evicted and cancelled waiters included.
    pub refused: u64,
    /// Requests that Redis did not answer, and that the [`Outage`](crate::Outage) policy decided.
    /// They are also among the granted or the refused.
    pub unanswered: u64,
    /// Of the unanswered requests, those that were granted: unchecked, or by the local limit.
    pub granted_unanswered: u64,
}

/// Counts results, and reports them. The counters order nothing, so all access is relaxed.
pub(crate) struct Reporter {
    pub name: Arc<str>,
    pub telemetry: Telemetry,
    is_silent: bool,
    granted: AtomicU64,
    refused: AtomicU64,
    unanswered: AtomicU64,
    granted_unanswered: AtomicU64,
}

impl Reporter {
    pub fn new(name: Arc<str>, is_silent: bool) -> Self {
        Self {
            telemetry: Telemetry::new((!is_silent).then(|| name.clone())),
            is_silent,
            name,
            granted: AtomicU64::new(0),
            refused: AtomicU64::new(0),
            unanswered: AtomicU64::new(0),
            granted_unanswered: AtomicU64::new(0),
        }
    }

    pub fn record_grant(&self, permits: u64) {
        self.granted.fetch_add((permits > 0).into(), Relaxed);
        self.telemetry.record_grant(permits);
    }

    pub fn record_refusal(&self, refusal: &Refusal) {
        self.refused.fetch_add(1, Relaxed);
        self.telemetry.record_refusal(refusal);
    }

    pub fn record_unanswered(&self, is_granted: bool) {
        self.unanswered.fetch_add(1, Relaxed);
        self.granted_unanswered
            .fetch_add(is_granted.into(), Relaxed);
        if !self.is_silent {
            metrics::record_unanswered(&self.name, is_granted);
        }
    }

    pub fn get_stats(&self, queued: u64) -> SharedStats {
        SharedStats {
            queued,
            granted: self.granted.load(Relaxed),
            refused: self.refused.load(Relaxed),
            unanswered: self.unanswered.load(Relaxed),
            granted_unanswered: self.granted_unanswered.load(Relaxed),
        }
    }
}
