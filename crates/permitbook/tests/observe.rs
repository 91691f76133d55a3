//! Tests of the `metrics` and `tracing` output.
//!
//! This is a separate binary because `tracing` caches callsite interest for the whole process.
//! Limiters with the same name share a waiter count, so each test uses its own names.

#![cfg(all(feature = "metrics", feature = "tracing", not(permitbook_loom)))]

#[expect(dead_code, reason = "the suite uses the rest")]
#[path = "suite/support.rs"]
mod support;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use metrics_util::MetricKindMask;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use permitbook::{CancelToken, Chain, Keyed, Limit, Limiter, ManualClock, Order};
use support::*;
use tracing::Level;

/// Metric values by `name label=value …` (for a histogram, the sum), and the logged lines.
struct Reports {
    metrics: BTreeMap<String, f64>,
    events: Vec<String>,
}

impl Reports {
    #[track_caller]
    fn assert_metrics<const N: usize>(&self, expected: [(&str, f64); N]) {
        let expected = expected.map(|(series, value)| (format!("permitbook_{series}"), value));
        assert_eq!(self.metrics, BTreeMap::from(expected));
    }
}

/// Runs a closure for each line that is logged.
struct Sink<F>(F);

impl<F: Fn(&str)> io::Write for &Sink<F> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0(str::from_utf8(line).unwrap().trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn with_logger(log: impl Fn(&str) + Send + Sync + 'static, work: impl FnOnce()) {
    // Serializes tests: with concurrent subscribers, a callsite can be cached as disabled.
    static SUBSCRIBER_LOCK: Mutex<()> = Mutex::new(());
    let _guard = SUBSCRIBER_LOCK.lock();
    let format = tracing_subscriber::fmt().with_max_level(Level::TRACE);
    let subscriber = format.without_time().with_writer(Arc::new(Sink(log)));
    tracing::subscriber::with_default(subscriber.finish(), work);
}

fn capture_reports(work: impl FnOnce()) -> Reports {
    let (recorder, events) = (DebuggingRecorder::new(), Arc::new(Mutex::new(Vec::new())));
    let lines = events.clone();
    with_logger(
        move |line| lines.lock().unwrap().push(line.to_owned()),
        || metrics::with_local_recorder(&recorder, work),
    );
    let snapshot = recorder.snapshotter().snapshot().into_vec();
    let metrics = snapshot.into_iter().map(|(key, _, _, value)| {
        let labels =
            (key.key().labels()).map(|label| format!(" {}={}", label.key(), label.value()));
        let value = match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(level) => level.0,
            DebugValue::Histogram(samples) => samples.iter().map(|sample| sample.0).sum(),
        };
        (
            format!("{}{}", key.key().name(), labels.collect::<String>()),
            value,
        )
    });
    Reports {
        metrics: metrics.collect(),
        events: events.lock().unwrap().clone(),
    }
}

fn create_named_limiter(name: &str, limit: Limit, clock: &ManualClock) -> Limiter {
    let builder = Limiter::builder(limit).queue(2, Order::NewestFirst);
    builder.name(name).clock(clock.clone()).build().unwrap()
}

#[test]
fn every_grant_and_refusal_is_reported_once_by_its_reason() {
    let clock = ManualClock::new();
    let api = create_named_limiter("api", Limit::fixed_window(3, MINUTE), &clock);
    assert_eq!(api.name(), "api");
    let reports = capture_reports(|| {
        take(&api, 0);
        (0..6).for_each(|_| drop(api.try_acquire(1)));
        drop(api.try_acquire_with_quota(4));
        drop(start(api.acquire(3)));
        drop(start(api.acquire(1).timeout(SECOND)));
        let token = CancelToken::new();
        let mut waiters = [(); 3].map(|()| queue(api.acquire(1).cancel_on(&token)));
        assert!(!waiters[0].is_waiting());
        token.cancel();
        assert!(!waiters[1].is_waiting());
    });
    reports.assert_metrics([
        ("granted_total limiter=api", 3.0),
        ("refused_total limiter=api reason=exhausted", 3.0),
        ("refused_total limiter=api reason=too_large", 1.0),
        ("refused_total limiter=api reason=queue_full", 1.0),
        ("refused_total limiter=api reason=timed_out", 1.0),
        ("refused_total limiter=api reason=evicted", 1.0),
        ("refused_total limiter=api reason=abandoned", 2.0),
        ("waiting limiter=api", 0.0),
        ("wait_seconds limiter=api", 0.0),
    ]);
    assert_eq!(counts(&api), (3, 9));
}

#[test]
fn queue_depth_and_waits_are_reported() {
    let clock = ManualClock::new();
    let api = create_named_limiter("depth", Limit::rate(1, secs(3), 1).starting_with(0), &clock);
    let mut still_waiting = None;
    let reports = capture_reports(|| {
        still_waiting = Some(queue(api.acquire(1).into_owned()));
        grant_times(&clock, &mut [queue(api.acquire(1))]);
    });
    reports.assert_metrics([
        ("granted_total limiter=depth", 1.0),
        ("waiting limiter=depth", 1.0),
        ("wait_seconds limiter=depth", 3.0),
    ]);
}

#[test]
fn events_have_limiter_name_and_fields() {
    let clock = ManualClock::new();
    let api = create_named_limiter("log", Limit::fixed_window(2, secs(3)), &clock);
    let reports = capture_reports(|| {
        take(&api, 2);
        drop(api.try_acquire(1));
        grant_times(&clock, &mut [queue(api.acquire(1))]);
    });
    let expected = [
        r#"TRACE permitbook: granted limiter="log" permits=2"#,
        r#"DEBUG permitbook: refused limiter="log" reason="exhausted" retry_after=3.0"#,
        r#"TRACE permitbook: queued limiter="log""#,
        r#"DEBUG permitbook: waited limiter="log" seconds=3.0"#,
        r#"TRACE permitbook: granted limiter="log" permits=1"#,
    ];
    assert_eq!(reports.events, expected);
}

#[test]
fn a_chain_reports_a_grant_on_every_link_and_a_refusal_on_one_and_never_a_key() {
    let clock = ManualClock::new();
    let site = create_named_limiter("site", Limit::fixed_window(10, MINUTE), &clock);
    let users = Keyed::<String>::builder(Limit::fixed_window(3, SECOND)).name("users");
    let users = users.max_keys(1).clock(clock.clone()).build().unwrap();
    let reports = capture_reports(|| {
        let chain = || Chain::new().take(&site, 1).take(users.key("secret"), 1);
        drop(users.try_acquire("secret", 1).unwrap());
        drop(users.acquire("secret", 1).wait().unwrap());
        drop(chain().try_acquire().unwrap());
        assert!(chain().try_acquire().is_err());
        assert!(users.try_acquire("another secret", 1).is_err());
        grant_times(&clock, &mut [queue(chain().acquire())]);
    });
    reports.assert_metrics([
        ("granted_total limiter=site", 2.0),
        ("granted_total limiter=users", 4.0),
        ("refused_total limiter=users reason=exhausted", 1.0),
        ("refused_total limiter=users reason=too_many_keys", 1.0),
        ("waiting limiter=users", 0.0),
        ("wait_seconds limiter=users", 1.0),
    ]);
    assert!(reports.events.iter().all(|line| !line.contains("secret")));
}

#[test]
fn a_silent_limiter_reports_nothing() {
    let reports = capture_reports(|| {
        let limiter = Limiter::builder(Limit::concurrency(1)).silent().build();
        let keyed = Keyed::<u8>::builder(Limit::concurrency(1)).silent().build();
        let (limiter, keyed) = (limiter.unwrap(), keyed.unwrap());
        let _leases = (limiter.try_acquire(1), keyed.try_acquire(&0, 1));
        queue(limiter.acquire(1));
        queue(keyed.acquire(&0, 1));
    });
    assert!(reports.metrics.is_empty() && reports.events.is_empty());
}

#[test]
fn a_subscriber_may_call_the_limiter_or_panic() {
    let (slots, clock) = limiter(Limit::concurrency(1));
    let users = keyed_on(&clock, Limit::concurrency(1));
    let handles = (slots.clone(), users.clone());
    let reenter_and_panic = move |_: &str| {
        let _ = (handles.0.stats(), handles.1.stats());
        std::panic::resume_unwind(Box::new("injected panic"));
    };
    with_logger(reenter_and_panic, || {
        let chain = || Chain::new().take(&slots, 1).take(users.key(&1), 1);
        let lease = chain().try_acquire().unwrap();
        assert!(chain().try_acquire().is_err() && users.try_acquire(&1, 1).is_err());
        let mut waiter = queue(chain().acquire());
        drop(lease);
        assert!(waiter.is_granted());
    });
    assert_eq!((available(&slots), users.stats_of(&1).available), (1, 1));
}

const IDLE_TIMEOUT: Duration = Duration::from_millis(20);

fn create_prometheus_recorder() -> PrometheusRecorder {
    let builder = PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(IDLE_TIMEOUT));
    builder.with_recommended_naming(true).build_recorder()
}

/// Also installs a logger, to serialize with the tests that check events.
fn with_prometheus(recorder: &PrometheusRecorder, work: impl FnOnce()) {
    with_logger(|_| {}, || metrics::with_local_recorder(recorder, work));
}

#[track_caller]
fn assert_exported(recorder: &PrometheusRecorder, expected_lines: &[&str]) {
    let output = recorder.handle().render();
    for expected in expected_lines {
        assert!(
            output.lines().any(|line| line == *expected),
            "no {expected} in:\n{output}"
        );
    }
}

/// The exporter removes a series when two scrapes an idle timeout apart find it unchanged.
#[track_caller]
fn expire_all_series(recorder: &PrometheusRecorder) {
    recorder.handle().render();
    thread::sleep(3 * IDLE_TIMEOUT);
    assert_eq!(recorder.handle().render().trim(), "");
}

#[test]
fn idle_series_return_when_they_next_change() {
    let recorder = create_prometheus_recorder();
    let limiter = create_named_limiter("idle", Limit::concurrency(1), &ManualClock::new());
    with_prometheus(&recorder, || {
        for _ in 0..3 {
            let _lease = limiter.try_acquire(1).unwrap();
            drop(queue(limiter.acquire(1)));
            assert!(limiter.try_acquire(1).is_err());
            assert_exported(
                &recorder,
                &[
                    r#"permitbook_granted_total{limiter="idle"} 1"#,
                    r#"permitbook_refused_total{limiter="idle",reason="exhausted"} 1"#,
                    r#"permitbook_waiting{limiter="idle"} 0"#,
                    r#"permitbook_wait_seconds_count{limiter="idle"} 1"#,
                ],
            );
            expire_all_series(&recorder);
        }
    });
}

#[test]
fn waiting_gauge_returns_with_the_total_of_all_limiters_with_its_name() {
    let recorder = create_prometheus_recorder();
    let clock = ManualClock::new();
    let limiters = [(); 2].map(|()| create_named_limiter("pool", Limit::concurrency(1), &clock));
    with_prometheus(&recorder, || {
        let _leases = limiters.each_ref().map(|limiter| limiter.try_acquire(1));
        let waiters = limiters.each_ref().map(|limiter| queue(limiter.acquire(1)));
        expire_all_series(&recorder);
        let third_waiter = queue(limiters[0].acquire(1));
        assert_exported(&recorder, &[r#"permitbook_waiting{limiter="pool"} 3"#]);
        expire_all_series(&recorder);
        drop(third_waiter);
        assert_exported(&recorder, &[r#"permitbook_waiting{limiter="pool"} 2"#]);
        drop(waiters);
        assert_exported(&recorder, &[r#"permitbook_waiting{limiter="pool"} 0"#]);
    });
}

#[test]
fn waiting_gauge_is_exact_after_concurrent_updates() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let limiter = Limiter::builder(Limit::concurrency(1))
        .name("threads")
        .build()
        .unwrap();
    let cancel_waiters = || (0..20).for_each(|_| drop(queue(limiter.acquire(1))));
    with_prometheus(&recorder, || {
        let _lease = limiter.try_acquire(1).unwrap();
        for _ in 0..50 {
            thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| metrics::with_local_recorder(&recorder, cancel_waiters));
                }
            });
            assert_exported(&recorder, &[r#"permitbook_waiting{limiter="threads"} 0"#]);
        }
    });
}

#[test]
fn recorder_installed_after_first_report_receives_descriptions_and_units() {
    let recorder = DebuggingRecorder::new();
    let limiter = create_named_limiter("late", Limit::concurrency(1), &ManualClock::new());
    let report_all_metrics = || {
        let _lease = limiter.try_acquire(1).unwrap();
        assert!(limiter.try_acquire(1).is_err());
        drop(queue(limiter.acquire(1)));
    };
    with_logger(
        |_| {},
        || {
            report_all_metrics();
            metrics::with_local_recorder(&recorder, report_all_metrics);
        },
    );
    let mut units = BTreeMap::new();
    for (key, unit, description, _) in recorder.snapshotter().snapshot().into_vec() {
        assert!(description.is_some_and(|text| !text.is_empty()), "{key:?}");
        units.insert(key.key().name().to_owned(), unit);
    }
    let expected = [
        ("permitbook_granted_total", Unit::Count),
        ("permitbook_refused_total", Unit::Count),
        ("permitbook_waiting", Unit::Count),
        ("permitbook_wait_seconds", Unit::Seconds),
    ];
    assert_eq!(
        units,
        expected
            .map(|(name, unit)| (name.to_owned(), Some(unit)))
            .into()
    );
}

struct PanickingRecorder;

impl metrics::Recorder for PanickingRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        std::panic::resume_unwind(Box::new("injected panic"))
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        std::panic::resume_unwind(Box::new("injected panic"))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        std::panic::resume_unwind(Box::new("injected panic"))
    }
}

#[test]
fn recorder_panic_affects_neither_events_nor_waiter_count() {
    let limiter = create_named_limiter("panic", Limit::concurrency(1), &ManualClock::new());
    let mut waiters = Vec::new();
    let mut lease = None;
    let reports = capture_reports(|| {
        metrics::with_local_recorder(&PanickingRecorder, || {
            lease = Some(limiter.try_acquire(1).unwrap());
            waiters.push(queue(limiter.acquire(1)));
        });
        waiters.push(queue(limiter.acquire(1)));
    });
    reports.assert_metrics([("waiting limiter=panic", 2.0)]);
    assert_eq!(reports.events.len(), 3);
    capture_reports(|| drop((waiters, lease)));
}

#[test]
fn counter_reports_allocate_only_the_exporters_handle() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let limiter = create_named_limiter("allocation", Limit::concurrency(1), &ManualClock::new());
    let grant_and_refuse = || drop([limiter.try_acquire(1), limiter.try_acquire(1)]);
    with_prometheus(&recorder, || {
        tracing::subscriber::with_default(tracing::subscriber::NoSubscriber::new(), || {
            grant_and_refuse();
            // The exporter allocates one handle for each of the two lookups.
            assert!(allocation_counter::measure(grant_and_refuse).count_total <= 2);
        });
    });
}
