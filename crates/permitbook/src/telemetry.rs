//! Reports grants, refusals and waits to the `metrics` and `tracing` crates.
//!
//! Without those features, `Telemetry` is zero-sized and its methods are empty.

#![cfg_attr(not(feature = "tracing"), expect(unused_variables))]

#[cfg(feature = "metrics")]
mod metrics;

use std::sync::Arc;
use std::time::Duration;

use crate::Refusal;
#[cfg(any(feature = "metrics", feature = "tracing"))]
use crate::sync::catch_panic;

/// A limiter's handle for reporting.
///
/// The `record_*` methods run the user's recorder and subscriber, which may call the limiter, so
/// the caller must hold no lock. Their panics are caught, because unwinding would leak the permits
/// that are being reported.
#[derive(Clone)]
pub struct Telemetry {
    #[cfg(any(feature = "metrics", feature = "tracing"))]
    inner: Option<Arc<TelemetryInner>>,
}

const _: () = assert!(size_of::<Telemetry>() <= 8);

#[cfg(any(feature = "metrics", feature = "tracing"))]
struct TelemetryInner {
    #[cfg(feature = "tracing")]
    name: Arc<str>,
    #[cfg(feature = "metrics")]
    metrics: metrics::Metrics,
}

impl Telemetry {
    /// `name` is the `limiter` label and field. With `None`, nothing is reported.
    pub fn new(name: Option<Arc<str>>) -> Self {
        Self {
            #[cfg(any(feature = "metrics", feature = "tracing"))]
            inner: name.map(|name| {
                Arc::new(TelemetryInner {
                    #[cfg(feature = "metrics")]
                    metrics: metrics::Metrics::new(Arc::clone(&name)),
                    #[cfg(feature = "tracing")]
                    name,
                })
            }),
        }
    }

    /// If `false`, the `record_*` methods do nothing, and the caller need not measure waits.
    #[inline]
    pub(crate) fn is_enabled(&self) -> bool {
        cfg_select! {
            any(feature = "metrics", feature = "tracing") => self.inner.is_some(),
            _ => false,
        }
    }

    /// Records one granted request. A probe for 0 `permits` is ignored, as in `Stats::granted`.
    #[inline]
    pub fn record_grant(&self, permits: u64) {
        #[cfg(any(feature = "metrics", feature = "tracing"))]
        if let Some(inner) = &self.inner
            && permits > 0
        {
            inner.record_grant(permits);
        }
    }

    /// Records one refused request.
    #[inline]
    pub fn record_refusal(&self, refusal: &Refusal) {
        #[cfg(any(feature = "metrics", feature = "tracing"))]
        if let Some(inner) = &self.inner {
            inner.record_refusal(refusal);
        }
    }

    /// Records that a request was queued. Exactly one call of `record_wait_end` must follow.
    #[inline]
    pub fn record_wait_start(&self) {
        #[cfg(any(feature = "metrics", feature = "tracing"))]
        if let Some(inner) = &self.inner {
            inner.record_wait_start();
        }
    }

    /// Records that a request left the queue after `waited`, whether or not it was granted.
    #[inline]
    pub fn record_wait_end(&self, waited: Duration) {
        #[cfg(any(feature = "metrics", feature = "tracing"))]
        if let Some(inner) = &self.inner {
            inner.record_wait_end(waited.as_secs_f64());
        }
    }
}

/// Each back end has its own `catch_panic`, so a panic in one does not suppress the other's report.
#[cfg(any(feature = "metrics", feature = "tracing"))]
impl TelemetryInner {
    fn record_grant(&self, permits: u64) {
        #[cfg(feature = "metrics")]
        catch_panic(|| self.metrics.record_grant());
        #[cfg(feature = "tracing")]
        catch_panic(|| {
            tracing::trace!(target: "permitbook", limiter = &*self.name, permits, "granted");
        });
    }

    fn record_refusal(&self, refusal: &Refusal) {
        #[cfg(feature = "metrics")]
        catch_panic(|| self.metrics.record_refusal(refusal.reason()));
        #[cfg(feature = "tracing")]
        catch_panic(|| {
            tracing::debug!(
                target: "permitbook",
                limiter = &*self.name,
                reason = refusal.reason().as_str(),
                retry_after = refusal.retry_after().map(|delay| delay.as_secs_f64()),
                "refused"
            );
        });
    }

    fn record_wait_start(&self) {
        #[cfg(feature = "metrics")]
        catch_panic(|| self.metrics.record_wait_start());
        #[cfg(feature = "tracing")]
        catch_panic(|| tracing::trace!(target: "permitbook", limiter = &*self.name, "queued"));
    }

    fn record_wait_end(&self, seconds: f64) {
        #[cfg(feature = "metrics")]
        catch_panic(|| self.metrics.record_wait_end(seconds));
        #[cfg(feature = "tracing")]
        catch_panic(|| {
            tracing::debug!(target: "permitbook", limiter = &*self.name, seconds, "waited");
        });
    }
}
