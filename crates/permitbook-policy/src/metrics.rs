//! Reports to the `metrics` recorder, by rule and whatever the store.
//!
//! A recorder may remove an idle series, which disconnects its handles. So only keys are cached,
//! and gauges are set to absolute values.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use metrics::{Key, Label, Level, Metadata, Recorder, SharedString, Unit};
use permitbook::{Clock, SystemClock, Timer};

use crate::counters::CompiledCounter;
use crate::rejection::Cause;
use crate::stats::{RuleState, RuleStats};
use crate::store::{Claim, Grant, Held, LimitChoice, PerRule};

const REQUESTS: &str = "permitbook_rule_requests_total";
const RELOADS: &str = "permitbook_rule_reloads_total";
const WAIT_SECONDS: &str = "permitbook_rule_wait_seconds";
const LIMIT: &str = "permitbook_rule_limit";
const IN_USE: &str = "permitbook_rule_permits_in_use";
const QUEUED: &str = "permitbook_rule_permits_queued";
const KEYS: &str = "permitbook_rule_keys";

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

static METADATA: Metadata<'_> = Metadata::new("permitbook", Level::INFO, Some(module_path!()));

/// Calls `report` with the current recorder, after describing the metrics if that has changed.
fn with_recorder(report: impl FnOnce(&dyn Recorder)) {
    static DESCRIBED_RECORDER: AtomicUsize = AtomicUsize::new(0);
    metrics::with_recorder(|recorder| {
        let address = std::ptr::from_ref(recorder).addr();
        if DESCRIBED_RECORDER.load(Relaxed) != address {
            DESCRIBED_RECORDER.store(address, Relaxed);
            describe_metrics(recorder);
        }
        report(recorder);
    });
}

#[cold]
fn describe_metrics(recorder: &dyn Recorder) {
    let count = Some(Unit::Count);
    for (name, description) in [
        (REQUESTS, "Requests that a rule granted or rejected."),
        (RELOADS, "Changes of rules, applied or failed."),
    ] {
        recorder.describe_counter(name.into(), count, description.into());
    }
    for (name, description) in [
        (LIMIT, "The capacity of a rule's limit, for each key."),
        (IN_USE, "Concurrency permits that this process holds."),
        (QUEUED, "Permits that this process is waiting for."),
        (KEYS, "Keys that a rule has stored."),
    ] {
        recorder.describe_gauge(name.into(), count, description.into());
    }
    let description = "Time that a request waited under a rule with a queue.";
    recorder.describe_histogram(WAIT_SECONDS.into(), Some(Unit::Seconds), description.into());
}

fn increment_counter(key: &Key) {
    with_recorder(|recorder| recorder.register_counter(key, &METADATA).increment(1));
}

fn build_key(name: &'static str, rule: &Arc<str>, labels: &[(&'static str, SharedString)]) -> Key {
    let others = labels.iter().cloned().map(|(k, v)| Label::new(k, v));
    let labels = std::iter::once(Label::new("rule", rule.clone())).chain(others);
    Key::from_shared_labels(name, labels.collect())
}

fn build_request_key(rule: &Arc<str>, tier: &str, outcome: &'static str, is_shadow: bool) -> Key {
    let labels = [
        ("tier", tier.to_owned().into()),
        ("outcome", outcome.into()),
        ("shadow", if is_shadow { "true" } else { "false" }.into()),
    ];
    build_key(REQUESTS, rule, &labels)
}

/// For each counter, the series of its grants: under the default limit, each tier, and custom limits.
pub(crate) struct GrantSeries(Vec<Vec<Key>>);

impl GrantSeries {
    pub(crate) fn new(counters: &[CompiledCounter], is_shadow: impl Fn(usize) -> bool) -> Self {
        let build_keys = |compiled: &CompiledCounter| {
            let tiers = (compiled.list_limits()).map(|(choice, _)| compiled.get_tier_name(&choice));
            let (rule, is_shadow) = (&compiled.counter.rule, is_shadow(compiled.rule_index));
            (tiers.chain(["custom"]))
                .map(|tier| build_request_key(rule, tier, "granted", is_shadow))
                .collect()
        };
        Self(counters.iter().map(build_keys).collect())
    }

    pub(crate) fn record_grant(&self, claims: &[Claim]) {
        for Claim { target, .. } in claims {
            let keys = &self.0[target.counter];
            increment_counter(match target.limit {
                LimitChoice::Default => &keys[0],
                LimitChoice::Tier(index) => &keys[index + 1],
                LimitChoice::Custom(_) => &keys[keys.len() - 1],
            });
        }
    }
}

pub(crate) fn record_rejection(rule: &Arc<str>, tier: &str, cause: Cause, is_shadow: bool) {
    increment_counter(&build_request_key(rule, tier, cause.as_str(), is_shadow));
}

pub(crate) fn record_reload(is_applied: bool) {
    let outcome = Label::new("outcome", if is_applied { "applied" } else { "failed" });
    increment_counter(&Key::from_parts(RELOADS, vec![outcome]));
}

pub(crate) fn record_wait(counters: &[CompiledCounter], claims: &[Claim], start: Instant) {
    for claim in claims.iter().filter(|claim| !claim.timeout.is_zero()) {
        let key = build_key(
            WAIT_SECONDS,
            &counters[claim.target.counter].counter.rule,
            &[],
        );
        with_recorder(|r| {
            r.register_histogram(&key, &METADATA)
                .record(start.elapsed())
        });
    }
}

/// Sets the gauges of the rule that has `counters`.
pub(crate) fn record_gauges(counters: &[CompiledCounter], stats: RuleStats) {
    let Some(first) = counters.first() else {
        return;
    };
    let set_gauge = |name, labels: &[_], value: u64| {
        let key = build_key(name, &first.counter.rule, labels);
        with_recorder(|recorder| recorder.register_gauge(&key, &METADATA).set(value as f64));
    };
    for compiled in counters {
        for (choice, limit) in compiled.list_limits() {
            let tier = compiled.get_tier_name(&choice).to_owned();
            set_gauge(LIMIT, &[("tier", tier.into())], limit.capacity());
        }
    }
    if counters.iter().any(|compiled| compiled.counts_leases) {
        set_gauge(IN_USE, &[], first.state.permits_in_use.load(Relaxed));
    }
    if first.counter.queue_limit > 0 {
        set_gauge(QUEUED, &[], stats.queued);
    }
    if let Some(key_count) = stats.key_count {
        set_gauge(KEYS, &[], key_count as u64);
    }
}

/// Returns `grant`, with its concurrency permits counted as in use until it is dropped.
pub(crate) fn track_permits_in_use(
    counters: &[CompiledCounter],
    claims: &[Claim],
    grant: Grant,
) -> Grant {
    let mut leases = PerRule::new();
    for (index, claim) in claims.iter().enumerate() {
        let compiled = &counters[claim.target.counter];
        if compiled.counts_leases {
            compiled.state.permits_in_use.fetch_add(claim.cost, Relaxed);
            let (state, permits) = (compiled.state.clone(), claim.cost);
            let is_adaptive = compiled.is_adaptive(claim);
            leases.push((
                index,
                PermitsInUse {
                    state,
                    permits,
                    is_adaptive,
                },
            ));
        }
    }
    if leases.is_empty() {
        return grant;
    }
    Grant::holding(TrackedGrant { grant, leases })
}

struct TrackedGrant {
    grant: Grant,
    /// With the index of each one's claim.
    leases: PerRule<(usize, PermitsInUse)>,
}

impl Held for TrackedGrant {
    fn report(&mut self, outcome: permitbook::Outcome) {
        self.leases.retain(|(_, lease)| !lease.is_adaptive);
        self.grant.report(outcome);
    }

    fn settle(&mut self, claim: usize, actual: u64) {
        self.leases.retain(|(index, _)| *index != claim);
        self.grant.settle(claim, actual);
    }
}

struct PermitsInUse {
    state: Arc<RuleState>,
    permits: u64,
    is_adaptive: bool,
}

impl Drop for PermitsInUse {
    fn drop(&mut self) {
        self.state.permits_in_use.fetch_sub(self.permits, Relaxed);
    }
}

/// Calls `sample` on the system clock's timer thread, once a second until it returns false.
pub(crate) fn sample_periodically(sample: impl Fn() -> bool + Send + Sync + 'static) {
    let timer = Mutex::default();
    Arc::new(Sampler { sample, timer }).schedule();
}

/// Its pending timer keeps it alive.
struct Sampler<F> {
    sample: F,
    timer: Mutex<Timer>,
}

impl<F: Fn() -> bool + Send + Sync + 'static> Sampler<F> {
    fn schedule(self: &Arc<Self>) {
        let mut timer = self.timer.lock().unwrap_or_else(PoisonError::into_inner);
        let deadline = SystemClock.now() + SAMPLE_INTERVAL;
        *timer = SystemClock.wake_at(deadline, Waker::from(self.clone()));
    }
}

impl<F: Fn() -> bool + Send + Sync + 'static> Wake for Sampler<F> {
    fn wake(self: Arc<Self>) {
        if (self.sample)() {
            self.schedule();
        }
    }
}
