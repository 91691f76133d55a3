//! What a shared limit reports to the `metrics` recorder.

use std::collections::BTreeMap;

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use permitbook::Limit;
use permitbook_redis::Redis;
use permitbook_test_servers::Server;

use crate::support::*;

#[tokio::test]
async fn it_reports_what_a_local_limiter_does_and_the_stores_latency_and_errors() {
    let recorder = DebuggingRecorder::new();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let mut server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture.named("observed", Limit::at_most(1, secs(1)));
    assert!(limiter.try_acquire("secret", 1).await.is_ok());
    assert!(limiter.try_acquire("secret", 1).await.is_err());
    let waiter = spawn_waiter(&limiter, limiter.acquire("secret", 1)).await;
    fixture.clock.advance(secs(1));
    assert!(join_waiter(waiter).await.is_ok());
    assert_eq!(get_remaining(&limiter, "secret").await, 0);
    server.stop();
    assert!(limiter.try_acquire("other", 1).await.is_err());

    let mut values = BTreeMap::new();
    for (key, _, description, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
        let value = match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(value) => value.0,
            DebugValue::Histogram(values) => values.iter().map(|value| value.0).sum(),
        };
        assert!(description.is_some(), "{key:?}");
        values.insert(format!("{} {}", key.key().name(), labels.join(" ")), value);
    }
    assert!(values.remove("permitbook_redis_latency_seconds ").unwrap() > 0.0);
    let error_count: f64 = values
        .extract_if(.., |name, _| {
            name.starts_with("permitbook_redis_errors_total")
        })
        .map(|(_, count)| count)
        .sum();
    assert!(error_count >= 1.0);
    let expected = [
        ("permitbook_granted_total observed", 2.0),
        ("permitbook_refused_total observed exhausted", 1.0),
        ("permitbook_refused_total observed unavailable", 1.0),
        ("permitbook_unanswered_total observed refused", 1.0),
        ("permitbook_wait_seconds observed", 1.0),
        ("permitbook_waiting observed", 0.0),
    ];
    assert_eq!(
        values,
        expected
            .map(|(name, value)| (name.to_owned(), value))
            .into()
    );
}
