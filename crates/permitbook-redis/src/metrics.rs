//! Reports the store's latency and errors. Without the `metrics` feature it does nothing.

#![cfg_attr(not(feature = "metrics"), expect(unused_variables))]

use std::sync::Arc;

use tokio::time::Instant;

use crate::error::ErrorKind;

#[cfg(feature = "metrics")]
mod names {
    pub const LATENCY: &str = "permitbook_redis_latency_seconds";
    pub const ERRORS: &str = "permitbook_redis_errors_total";
    pub const UNANSWERED: &str = "permitbook_unanswered_total";
}

/// Sends the descriptions to the current recorder.
pub(crate) fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Unit, describe_counter, describe_histogram};
        describe_histogram!(
            names::LATENCY,
            Unit::Seconds,
            "Time that Redis took to answer a batch of calls."
        );
        describe_counter!(
            names::ERRORS,
            Unit::Count,
            "Calls that Redis did not answer, by cause."
        );
        describe_counter!(
            names::UNANSWERED,
            Unit::Count,
            "Requests that an outage policy decided."
        );
    }
}

pub(crate) fn record_latency(sent_at: Instant) {
    #[cfg(feature = "metrics")]
    metrics::histogram!(names::LATENCY).record(sent_at.elapsed());
}

pub(crate) fn record_error(kind: ErrorKind) {
    #[cfg(feature = "metrics")]
    {
        let cause = match kind {
            ErrorKind::Unavailable => "unavailable",
            ErrorKind::Unanswered => "no_reply",
            ErrorKind::Overloaded => "overloaded",
            ErrorKind::Permanent => "invalid",
        };
        metrics::counter!(names::ERRORS, "cause" => cause).increment(1);
    }
}

pub(crate) fn record_unanswered(limiter: &Arc<str>, is_granted: bool) {
    #[cfg(feature = "metrics")]
    {
        let outcome = if is_granted { "granted" } else { "refused" };
        metrics::counter!(names::UNANSWERED, "limiter" => limiter.clone(), "outcome" => outcome)
            .increment(1);
    }
}
