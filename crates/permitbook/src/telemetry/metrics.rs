//! Reports to the `metrics` recorder.
//!
//! A recorder may remove an idle series, as the Prometheus exporter does with `idle_timeout`. That
//! disconnects existing handles without notice, and a series that is registered again starts at 0.
//! Therefore:
//!
//! - Only keys are cached, which hold a precomputed hash. Each report looks its handle up.
//! - The waiting gauge is set to an absolute value. Limiters with the same name report to the same
//!   series, so they share the count behind it.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use metrics::{Key, Label, Level, Metadata, Recorder, Unit};

use crate::Reason;

const GRANTED: &str = "permitbook_granted_total";
const REFUSED: &str = "permitbook_refused_total";
const WAITING: &str = "permitbook_waiting";
const WAIT_SECONDS: &str = "permitbook_wait_seconds";

static METADATA: Metadata<'_> = Metadata::new("permitbook", Level::INFO, Some(module_path!()));

/// Locked only for a limiter's first report, and when the last limiter with a name is dropped.
static SERIES_BY_NAME: Mutex<BTreeMap<Arc<str>, Weak<SeriesSet>>> = Mutex::new(BTreeMap::new());

/// One limiter's metrics state.
pub(super) struct Metrics {
    name: Arc<str>,
    series: OnceLock<Arc<SeriesSet>>,
    /// The address of the recorder that last received the descriptions, or 0.
    described_recorder: AtomicUsize,
}

impl Metrics {
    pub(super) fn new(name: Arc<str>) -> Self {
        Self {
            name,
            series: OnceLock::new(),
            described_recorder: AtomicUsize::new(0),
        }
    }

    pub(super) fn record_grant(&self) {
        let key = &self.series().granted;
        self.with_recorder(|recorder| recorder.register_counter(key, &METADATA).increment(1));
    }

    pub(super) fn record_refusal(&self, reason: Reason) {
        let key = self.series().refused[reason as usize]
            .get_or_init(|| Box::new(build_key(REFUSED, &self.name, Some(reason))));
        self.with_recorder(|recorder| recorder.register_counter(key, &METADATA).increment(1));
    }

    pub(super) fn record_wait_start(&self) {
        let series = self.series();
        // Updated before the recorder runs, so that a panic in it cannot corrupt the count.
        series.waiter_count.fetch_add(1, AcqRel);
        self.with_recorder(|recorder| series.publish_waiter_count(recorder));
    }

    pub(super) fn record_wait_end(&self, seconds: f64) {
        let series = self.series();
        let previous_count = series.waiter_count.fetch_sub(1, AcqRel);
        debug_assert!(previous_count > 0, "unpaired `record_wait_end`");
        self.with_recorder(|recorder| {
            series.publish_waiter_count(recorder);
            let histogram = recorder.register_histogram(&series.wait_seconds, &METADATA);
            histogram.record(seconds);
        });
    }

    fn series(&self) -> &SeriesSet {
        self.series
            .get_or_init(|| SeriesSet::get_or_create(&self.name))
    }

    /// Calls `report` with the current recorder. Sends the descriptions first if the recorder has
    /// changed, as it does when one is installed after the limiter's first report.
    fn with_recorder(&self, report: impl FnOnce(&dyn Recorder)) {
        metrics::with_recorder(|recorder| {
            let address = ptr::from_ref(recorder).addr();
            if self.described_recorder.load(Relaxed) != address {
                self.described_recorder.store(address, Relaxed);
                describe_metrics(recorder);
            }
            report(recorder);
        });
    }
}

#[cold]
fn describe_metrics(recorder: &dyn Recorder) {
    let count = Some(Unit::Count);
    recorder.describe_counter(GRANTED.into(), count, "Requests granted.".into());
    recorder.describe_counter(REFUSED.into(), count, "Requests refused, by reason.".into());
    recorder.describe_gauge(WAITING.into(), count, "Requests in the wait queue.".into());
    let description = "Time that a request spent in the wait queue, whether or not it was granted.";
    recorder.describe_histogram(WAIT_SECONDS.into(), Some(Unit::Seconds), description.into());
}

fn build_key(metric: &'static str, limiter: &Arc<str>, reason: Option<Reason>) -> Key {
    let mut labels = vec![Label::new("limiter", Arc::clone(limiter))];
    labels.extend(reason.map(|reason| Label::new("reason", reason.as_str())));
    // Recorders call `to_retained` on each lookup, which copies the labels unless they are shared.
    Key::from_shared_labels(metric, labels.into())
}

/// The series of all limiters with one name.
struct SeriesSet {
    name: Arc<str>,
    granted: Key,
    /// Indexed by `Reason as usize`. Built on first use, because most reasons never occur.
    refused: [OnceLock<Box<Key>>; Reason::ALL.len()],
    waiting: Key,
    wait_seconds: Key,
    waiter_count: AtomicUsize,
}

impl SeriesSet {
    fn get_or_create(name: &Arc<str>) -> Arc<Self> {
        let mut registry = SERIES_BY_NAME
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let entry = registry.entry(Arc::clone(name)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let series = Arc::new(Self::new(name));
            *entry = Arc::downgrade(&series);
            series
        })
    }

    fn new(name: &Arc<str>) -> Self {
        Self {
            name: Arc::clone(name),
            granted: build_key(GRANTED, name, None),
            refused: [const { OnceLock::new() }; _],
            waiting: build_key(WAITING, name, None),
            wait_seconds: build_key(WAIT_SECONDS, name, None),
            waiter_count: AtomicUsize::new(0),
        }
    }

    fn publish_waiter_count(&self, recorder: &dyn Recorder) {
        let gauge = recorder.register_gauge(&self.waiting, &METADATA);
        let mut count = self.waiter_count.load(Acquire);
        // Thread A may load 1, B change the count to 0 and set the gauge, and A then set the stale
        // 1. So A checks the count after `set`. The check is a read-modify-write: if it succeeds,
        // A's `set` happens before every later change of the count, and that change's `set`.
        loop {
            gauge.set(count as f64);
            match self
                .waiter_count
                .compare_exchange(count, count, AcqRel, Acquire)
            {
                Ok(_) => return,
                Err(current_count) => count = current_count,
            }
        }
    }
}

impl Drop for SeriesSet {
    fn drop(&mut self) {
        let mut registry = SERIES_BY_NAME
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        // `get_or_create` may have replaced the entry since this set's strong count reached 0.
        if registry
            .get(&self.name)
            .is_some_and(|entry| entry.strong_count() == 0)
        {
            registry.remove(&self.name);
        }
    }
}
