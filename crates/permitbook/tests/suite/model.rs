//! Seeded comparisons with a naive model, in which time passes one millisecond at a time.

mod chains;
mod counter;
mod fairness;
mod naive;
mod subject;

use std::collections::BTreeMap;

use fastrand::Rng;
use permitbook::{CancelToken, Headroom, Limit, ManualClock, Order, Refusal};

use self::counter::Shape;
use self::naive::{Naive, Verdict};
use self::subject::{Grant, Subject, Via};
use crate::support::*;

/// `PERMITBOOK_SEEDS=100000` searches further than the suite has time for.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("PERMITBOOK_SEEDS").map_or(200, |count| count.parse().unwrap())
}

#[test]
fn a_limiter_answers_as_the_model_does() {
    seeds().for_each(|seed| compare(seed, Via::Limiter, Readings::Rare));
}

#[test]
fn the_locked_path_answers_as_the_model_does() {
    seeds().for_each(|seed| compare(seed, Via::Limiter, Readings::AfterEveryStep));
}

#[test]
fn a_key_among_many_answers_as_the_model_does() {
    seeds().for_each(|seed| compare(seed, Via::Key, Readings::Rare));
}

#[test]
fn a_key_with_its_own_limit_answers_as_the_model_does() {
    seeds().for_each(|seed| compare(seed, Via::KeyWithOwnLimit, Readings::Rare));
}

#[test]
fn a_chain_of_one_link_answers_as_the_model_does() {
    seeds().for_each(|seed| compare(seed, Via::Chain, Readings::Rare));
}

#[test]
fn a_prepared_chain_of_one_link_matches_the_model() {
    seeds().for_each(|seed| compare(seed, Via::PreparedChain, Readings::Rare));
}

#[test]
fn a_chain_of_one_key_matches_the_model() {
    seeds().for_each(|seed| compare(seed, Via::KeyedChain, Readings::Rare));
}

#[test]
fn a_prepared_chain_of_one_key_matches_the_model() {
    seeds().for_each(|seed| compare(seed, Via::PreparedKeyedChain, Readings::Rare));
}

#[test]
fn a_tiered_key_matches_the_model() {
    seeds().for_each(|seed| compare(seed, Via::TieredKey, Readings::Rare));
}

#[test]
fn priorities_tenants_and_headroom_match_the_model() {
    for (via, readings) in [
        (Via::Limiter, Readings::Rare),
        (Via::Limiter, Readings::AfterEveryStep),
        (Via::Key, Readings::Rare),
        (Via::TieredKey, Readings::Rare),
        (Via::Chain, Readings::Rare),
        (Via::PreparedKeyedChain, Readings::Rare),
    ] {
        seeds().for_each(|seed| compare_with(seed, via, readings, true));
    }
}

/// Plenty, yet few enough for a table that is quick to build and to read.
const MAX_KEYS: usize = 10_000;

/// Reading the statistics takes the lock, which keeps the next request off the fast path.
#[derive(Clone, Copy, PartialEq)]
enum Readings {
    Rare,
    AfterEveryStep,
}

fn compare(seed: u64, via: Via, readings: Readings) {
    compare_with(seed, via, readings, false);
}

/// If `has_classes`, requests get priorities and tenants, and the headroom changes.
fn compare_with(seed: u64, via: Via, readings: Readings, has_classes: bool) {
    let mut rng = Rng::with_seed(seed);
    let shape = Shape::random(&mut rng);
    let (queue_limit, order) = random_queue(&mut rng);
    let clock = ManualClock::new();
    clock.advance(NS * rng.u32(..));
    let subject = Subject::new(via, shape.limit(), queue_limit, order, &clock);
    let mut run = Run {
        log: Log(vec![format!(
            "seed {seed}: {shape:?} {order:?} {queue_limit}"
        )]),
        model: Naive::new(shape, queue_limit, order),
        subject: &subject,
        clock,
        rng,
        waiters: BTreeMap::new(),
        grants: BTreeMap::new(),
        has_classes,
    };
    for id in 0..150 {
        run.step(id);
        // Sometimes nobody runs, so that chosen waiters meet the next step uncollected.
        if run.rng.u8(..5) > 0 {
            run.run_waiters();
        }
        if run.rng.u8(..12) == 0 || readings == Readings::AfterEveryStep {
            assert_eq!(subject.stats(), run.model.stats());
        }
    }
    run.give_everything_back();
}

fn random_queue(rng: &mut Rng) -> (u64, Order) {
    let order = [Order::OldestFirst, Order::NewestFirst][rng.usize(..2)];
    ([rng.u64(..15), 1000][rng.usize(..2)], order)
}

/// The steps so far, printed if the test fails.
struct Log(Vec<String>);

impl Drop for Log {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0.join("\n"));
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct Request {
    permits: u64,
    reserves: bool,
    priority: u8,
    /// 0 is the anonymous tenant.
    tenant: u8,
    /// 1, 2 or 4.
    weight: u16,
}

impl Request {
    fn new(permits: u64, reserves: bool) -> Self {
        Self {
            permits,
            reserves,
            priority: 0,
            tenant: 0,
            weight: 1,
        }
    }
}

#[derive(Debug)]
enum Step {
    Try(Request),
    Wait(Request, Option<u64>),
    DropWaiter(u64),
    FireToken(u64),
    Finish(u64, Option<u64>),
    Advance(u64),
    Replenish,
    Charge(u64),
    Pause(u64),
    SetLimit(Shape),
    SetQueue(u64, Order),
    /// In quarters of the limit.
    SetHeadroom(u8),
    Reset,
}

struct Run<'a> {
    subject: &'a Subject,
    model: Naive,
    clock: ManualClock,
    rng: Rng,
    waiters: BTreeMap<u64, (Task<'a, Grant<'a>>, Request, CancelToken)>,
    grants: BTreeMap<u64, (Grant<'a>, Request)>,
    log: Log,
    has_classes: bool,
}

impl<'a> Run<'a> {
    fn choose_step(&mut self) -> Step {
        let (rng, size) = (&mut self.rng, self.model.shape().size);
        let permits = [1, 1, rng.u64(1..=size), rng.u64(0..=size + 1)][rng.usize(..4)];
        let mut request = Request::new(permits, rng.u8(..5) == 0);
        if self.has_classes {
            if rng.u8(..4) > 0 {
                request.priority = [0, 0, 0, 1, 1, u8::MAX][rng.usize(..6)];
                (request.tenant, request.weight) = (rng.u8(..4), [1, 1, 2, 4][rng.usize(..4)]);
            }
            match rng.u8(..100) {
                0..2 => return Step::SetHeadroom(rng.u8(..4)),
                2..20 => return Step::Wait(request, None),
                _ => {}
            }
        }
        let waiter = rng.choice(self.waiters.keys().copied());
        let grant = rng.choice(self.grants.keys().copied());
        match (rng.u8(..100), waiter, grant) {
            (0..12, ..) => Step::Wait(request, None),
            (12..20, ..) => {
                // Nothing says which of two waiters with the same deadline is looked at first.
                let timeout = (rng.u64(..80)..).find(|after| !self.model.has_deadline_in(*after));
                Step::Wait(request, timeout)
            }
            (20..23, Some(id), _) => Step::DropWaiter(id),
            (23..26, Some(id), _) => Step::FireToken(id),
            (26..46, _, Some(id)) => Step::Finish(id, rng.bool().then(|| rng.u64(..=2 * size))),
            (46..62, ..) => Step::Advance(rng.u64(1..20)),
            (62..64, ..) => Step::Advance(rng.u64(20..300)),
            (64..69, ..) => Step::Replenish,
            (69, ..) => Step::Charge(rng.u64(..=size)),
            (70, ..) => Step::Pause(rng.u64(..40)),
            (71..74, ..) => Step::SetLimit(self.model.shape().successor(rng)),
            (74, ..) => Step::Reset,
            (75, ..) => {
                let (queue_limit, order) = random_queue(rng);
                Step::SetQueue(queue_limit, order)
            }
            _ => Step::Try(request),
        }
    }

    fn step(&mut self, id: u64) {
        let step = self.choose_step();
        (self.log.0).push(format!("{} ms: #{id} {step:?}", self.model.now()));
        let (subject, model) = (self.subject, &mut self.model);
        match step {
            Step::Try(request) => {
                let expected = model.try_now(request);
                self.check(id, request, Some(subject.try_now(request)), Some(expected));
            }
            Step::Wait(request, timeout) => {
                let token = CancelToken::new();
                let mut task = start(subject.wait(request, timeout.map(ms), token.clone()));
                let expected = model.ask(id, request, timeout);
                self.check(id, request, task.take_answer(), expected);
                if expected.is_none() {
                    self.waiters.insert(id, (task, request, token));
                }
            }
            Step::DropWaiter(id) => self.drop_waiter(id),
            Step::FireToken(id) => {
                self.waiters[&id].2.cancel();
                model.abandon(id);
            }
            Step::Finish(id, actual) => self.finish(id, actual),
            Step::Advance(millis) => self.advance(millis),
            Step::Replenish => {
                subject.replenish();
                model.replenish();
            }
            Step::Charge(permits) => {
                subject.charge(permits);
                model.charge(permits);
            }
            Step::Pause(millis) => {
                subject.pause_for(ms(millis));
                model.pause_for(millis);
            }
            Step::SetLimit(shape) => {
                subject.set_limit(shape.limit());
                model.set_limit(shape);
            }
            Step::SetQueue(queue_limit, order) => {
                subject.set_queue(queue_limit, order);
                model.set_queue(queue_limit, order);
            }
            Step::SetHeadroom(quarters) => {
                let headroom = Headroom::new(f64::from(quarters) / 4.0, &Limit::concurrency(4));
                subject.set_headroom(headroom.unwrap());
                model.set_headroom(quarters.into());
            }
            Step::Reset => {
                subject.reset();
                model.reset();
            }
        }
    }

    fn advance(&mut self, mut millis: u64) {
        let waiters_run = self.rng.u8(..5) > 0;
        while millis > 0 {
            let jump = if self.waiters.is_empty() { millis } else { 1 };
            self.clock.advance(ms(jump));
            (0..jump).for_each(|_| self.model.tick());
            if waiters_run {
                self.run_waiters();
            }
            millis -= jump;
        }
        self.subject.meet_other_keys();
    }

    /// In the model every waiter asks again. Of the real ones, only those that were woken do.
    fn run_waiters(&mut self) {
        for (id, (mut task, request, token)) in std::mem::take(&mut self.waiters) {
            let expected = self.model.ask_again(id);
            self.check(id, request, task.take_answer(), expected);
            if expected.is_none() {
                self.waiters.insert(id, (task, request, token));
            }
        }
    }

    fn check(
        &mut self,
        id: u64,
        request: Request,
        answer: Option<Result<Grant<'a>, Refusal>>,
        expected: Option<Verdict>,
    ) {
        let verdict = answer.map(|answer| match answer {
            Ok(grant) => {
                self.grants.insert(id, (grant, request));
                Ok(())
            }
            Err(refusal) => {
                let wait = refusal.retry_after();
                let millis = wait.map(|wait| wait.as_nanos().div_ceil(1_000_000) as u64);
                Err((refusal.reason(), millis))
            }
        });
        assert_eq!(verdict, expected, "#{id} at {} ms", self.model.now());
    }

    fn drop_waiter(&mut self, id: u64) {
        self.waiters.remove(&id);
        self.model.abandon(id);
        self.model.ask_again(id);
    }

    fn finish(&mut self, id: u64, actual: Option<u64>) {
        let (grant, request) = self.grants.remove(&id).unwrap();
        let actual = actual.filter(|_| request.reserves && request.permits > 0);
        grant.finish(actual);
        self.model.finish(request, actual);
    }

    fn give_everything_back(&mut self) {
        while let Some(&id) = self.waiters.keys().next() {
            self.drop_waiter(id);
        }
        while let Some(&id) = self.grants.keys().next() {
            self.finish(id, None);
        }
        assert_eq!(self.subject.stats(), self.model.stats());
        assert_eq!(self.clock.until_next_timer(), None);
        self.clock.advance(YEAR);
        (0..200).for_each(|_| self.subject.replenish());
        assert_eq!(self.subject.stats()[0], self.model.shape().size);
    }
}
