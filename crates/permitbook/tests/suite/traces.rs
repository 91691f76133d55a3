//! Replays the recorded scenarios that `tests/data/README.md` describes.

use std::collections::BTreeMap;

use permitbook::{CancelToken, Lease, Limit, Limiter, ManualClock, Order, Reason, Refusal};
use serde::Deserialize;

use crate::support::*;

const DOTNET: &str = include_str!("../data/dotnet.jsonl");
const TIMED: &str = include_str!("../data/timed.jsonl");

#[test]
fn dotnet_traces_pass_when_futures_are_dropped() {
    assert_eq!(replay_all(DOTNET, Cancel::ByDrop), 240);
}

#[test]
fn dotnet_traces_pass_when_tokens_fire() {
    assert_eq!(replay_all(DOTNET, Cancel::ByToken), 240);
}

#[test]
fn timed_traces_pass_when_futures_are_dropped() {
    assert_eq!(replay_all(TIMED, Cancel::ByDrop), 185);
}

#[test]
fn timed_traces_pass_when_tokens_fire() {
    assert_eq!(replay_all(TIMED, Cancel::ByToken), 185);
}

#[derive(Clone, Copy, PartialEq)]
enum Cancel {
    ByDrop,
    ByToken,
}

#[derive(Deserialize)]
struct Trace {
    name: String,
    limiter: Settings,
    steps: Vec<Step>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    kind: String,
    limit: u64,
    queue_limit: u64,
    order: String,
    per_period: u64,
    period_ms: u64,
    window_ms: u64,
    segments: u32,
    automatic: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Step {
    op: String,
    id: u64,
    permits: u64,
    ms: u64,
    result: Option<String>,
    retry_after_ms: Option<u64>,
    woken: BTreeMap<u64, String>,
    available: u64,
    queued: u64,
}

impl Settings {
    fn build(&self) -> (Limiter, ManualClock) {
        let limit = match &*self.kind {
            "concurrency" => Limit::concurrency(self.limit),
            "token_bucket" => Limit::token_bucket(self.limit, self.per_period, ms(self.period_ms)),
            "fixed_window" => Limit::fixed_window(self.limit, ms(self.window_ms)),
            "sliding_window" => {
                Limit::sliding_window(self.limit, ms(self.window_ms), self.segments)
            }
            other => panic!("unknown kind {other}"),
        };
        let order = match &*self.order {
            "oldest_first" => Order::OldestFirst,
            "newest_first" => Order::NewestFirst,
            other => panic!("unknown order {other}"),
        };
        match self.automatic {
            Some(false) => with_queue(limit.manual(), self.queue_limit, order),
            _ => with_queue(limit, self.queue_limit, order),
        }
    }
}

/// Returns how many traces there were.
fn replay_all(lines: &str, cancel: Cancel) -> usize {
    for line in lines.lines() {
        let trace: Trace = serde_json::from_str(line).unwrap();
        let (limiter, clock) = trace.limiter.build();
        let mut replay = Replay {
            limiter: &limiter,
            clock,
            cancel,
            leases: BTreeMap::new(),
            waiters: BTreeMap::new(),
            woken: BTreeMap::new(),
        };
        for (number, step) in trace.steps.iter().enumerate() {
            replay.check(step, &format!("{} step {number}", trace.name));
        }
    }
    lines.lines().count()
}

struct Replay<'a> {
    limiter: &'a Limiter,
    clock: ManualClock,
    cancel: Cancel,
    leases: BTreeMap<u64, Lease<'a>>,
    waiters: BTreeMap<u64, (Task<'a, Lease<'a>>, CancelToken)>,
    woken: BTreeMap<u64, String>,
}

impl<'a> Replay<'a> {
    fn check(&mut self, step: &Step, place: &str) {
        let answer = self.perform(step);
        if let Some(retry_after) = step.retry_after_ms {
            let refusal = answer.as_ref().and_then(|answer| answer.as_ref().err());
            let actual = refusal.and_then(Refusal::retry_after);
            assert_eq!(actual, Some(ms(retry_after)), "{place}");
        }
        if let Some(expected) = &step.result {
            let result = answer.map_or("queued", |answer| self.record(step.id, answer));
            assert_eq!(result, expected, "{place}");
        }
        self.run_woken();
        assert_eq!(std::mem::take(&mut self.woken), step.woken, "{place}");
        let stats = self.limiter.stats();
        let expected = (step.available, step.queued);
        assert_eq!((stats.available, stats.queued), expected, "{place}");
    }

    fn perform(&mut self, step: &Step) -> Option<Result<Lease<'a>, Refusal>> {
        match &*step.op {
            "try" => return Some(self.limiter.try_acquire(step.permits)),
            "acquire" => return self.acquire(step),
            "release" => drop(self.leases.remove(&step.id).unwrap()),
            "cancel" => {
                let (mut task, token) = self.waiters.remove(&step.id).unwrap();
                if self.cancel == Cancel::ByToken {
                    token.cancel();
                    assert_eq!(task.reason(), Some(Reason::Abandoned));
                }
            }
            "replenish" => _ = self.limiter.replenish(),
            "advance" => self.advance(step.ms),
            other => panic!("unknown op {other}"),
        }
        None
    }

    fn acquire(&mut self, step: &Step) -> Option<Result<Lease<'a>, Refusal>> {
        let (request, token) = (self.limiter.acquire(step.permits), CancelToken::new());
        let mut task = match self.cancel {
            Cancel::ByDrop => start(request),
            Cancel::ByToken => start(request.cancel_on(&token)),
        };
        let answer = task.take_answer();
        if answer.is_none() {
            self.waiters.insert(step.id, (task, token));
        }
        answer
    }

    fn advance(&mut self, mut millis: u64) {
        while millis > 0 && !self.waiters.is_empty() {
            self.clock.advance(MS);
            self.run_woken();
            millis -= 1;
        }
        self.clock.advance(ms(millis));
    }

    fn run_woken(&mut self) {
        while let Some((&id, (task, _))) = self.waiters.iter_mut().find(|(_, w)| w.0.is_woken()) {
            let answer = task.take_answer().expect("only those answered are woken");
            self.waiters.remove(&id);
            let result = self.record(id, answer);
            self.woken.insert(id, result.into());
        }
    }

    fn record(&mut self, id: u64, answer: Result<Lease<'a>, Refusal>) -> &'static str {
        match answer.map_err(|refusal| refusal.reason()) {
            Ok(lease) => {
                self.leases.insert(id, lease);
                "granted"
            }
            Err(Reason::TooLarge) => "exceeds",
            Err(Reason::Exhausted | Reason::QueueFull) => "denied",
            Err(other) => other.as_str(),
        }
    }
}
