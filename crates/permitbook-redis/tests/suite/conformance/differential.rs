//! Seeded random histories, in which Redis must answer each step as the local store does.
//!
//! It uses the kinds whose periods have no grid, since a grid starts at different times in the two
//! stores. `property.rs` compares the others.

use std::task::{Context, Poll, Waker};

use fastrand::Rng;

use super::*;

const STEP_COUNT: u32 = 120;
const KEYS: [&str; 2] = ["ann", "bob"];

/// A request's refusal with times in whole microseconds, if it was refused.
type Outcome = Option<(Reason, Option<usize>, Option<u128>)>;

fn to_micros(time: Option<Duration>) -> Option<u128> {
    time.map(|time| time.as_nanos().div_ceil(1000))
}

fn to_outcome(result: &Result<Grant, Refusal>) -> Outcome {
    let refusal = result.as_ref().err()?;
    Some((
        refusal.reason(),
        refusal.link(),
        to_micros(refusal.retry_after()),
    ))
}

fn round_quota(quota: &Quota) -> (u64, u64, Option<u128>) {
    (quota.limit, quota.remaining, to_micros(quota.more_in))
}

fn generate_limit(rng: &mut Rng, kind: u32) -> Limit {
    let capacity = rng.u64(3..=8);
    match kind {
        0 => Limit::concurrency(capacity),
        1 => Limit::at_most(capacity, secs(5)),
        2 => Limit::rate(1, secs(2), capacity),
        _ => Limit::at_most(capacity, secs(3)).with_doubling_lockout(secs(2), secs(8)),
    }
}

struct History {
    rng: Rng,
    kinds: [u32; 2],
    counters: [Counter; 2],
    local: Subject,
    redis: Subject,
    /// Each local request, and the same one on Redis.
    waiters: Vec<(BoxFuture<'static, Decision>, JoinHandle<Decision>)>,
    grants: Vec<[Grant; 2]>,
    log: Vec<String>,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let kinds = [rng.u32(..4), rng.u32(..4)];
        let counters = [0, 1].map(|index| {
            let mut counter =
                Counter::new(index.to_string(), generate_limit(&mut rng, kinds[index]));
            counter.queue_limit = rng.u64(4..20);
            counter.order =
                [Order::OldestFirst, Order::NewestFirst][usize::from(rng.u32(..4) == 0)];
            counter
        });
        let redis = Subject::redis(&counters);
        Self {
            local: Subject::local_on(redis.clock.clone(), &counters),
            log: vec![format!("seed {seed}: {counters:?}")],
            rng,
            kinds,
            counters,
            redis,
            waiters: Vec::new(),
            grants: Vec::new(),
        }
    }

    fn generate_claim(&mut self, counter: usize) -> Claim {
        let mut claim = Claim::new(
            create_target(counter, KEYS[self.rng.usize(..2)]),
            self.rng.u64(0..=4),
        );
        claim.reserves = self.rng.bool();
        claim
    }

    async fn step(&mut self) {
        let counter = self.rng.usize(..2);
        let mut claims = vec![self.generate_claim(counter)];
        match self.rng.u32(..100) {
            0..20 => {
                claims.extend(self.rng.bool().then(|| self.generate_claim(1 - counter)));
                // Only a claim that holds can be settled, and the first one may be.
                claims[0].reserves |= claims.len() > 1;
                self.request(&claims);
            }
            20..45 => {
                // No timeout ends at the instant of a refill.
                claims[0].timeout =
                    [Duration::MAX, millis(500 + 1000 * self.rng.u64(..8))][self.rng.usize(..2)];
                self.request(&claims);
            }
            45..62 if !self.grants.is_empty() => {
                let (index, actual) = (self.rng.usize(..self.grants.len()), self.rng.u64(..6));
                self.log.push(format!("settle grant {index} at {actual}"));
                // The chain's other claim is settled by the drop.
                for mut grant in self.grants.swap_remove(index) {
                    if actual < 5 {
                        grant.settle(0, actual);
                    }
                }
            }
            62..67 if !self.waiters.is_empty() => {
                let (_, waiter) = self.waiters.remove(self.rng.usize(..self.waiters.len()));
                self.log.push("cancel a waiter".to_owned());
                waiter.abort();
                assert!(waiter.await.is_err(), "{:#?}", self.log);
            }
            67..77 => {
                let operation = match self.rng.u32(..6) {
                    0 => Operation::Charge(self.rng.u64(1..4)),
                    1 => Operation::Reset,
                    2 => Operation::Pause(secs(self.rng.u64(1..4))),
                    3 => Operation::Resume,
                    4 => Operation::Override(Some(generate_limit(
                        &mut self.rng,
                        self.kinds[counter],
                    ))),
                    _ => Operation::Override(None),
                };
                self.log
                    .push(format!("{operation:?} on {:?}", describe(&claims[0])));
                for subject in [&self.local, &self.redis] {
                    subject
                        .store
                        .apply(&claims[0].target, operation.clone())
                        .await
                        .unwrap();
                }
            }
            77..80 => {
                self.counters[counter].limit = generate_limit(&mut self.rng, self.kinds[counter]);
                self.log
                    .push(format!("set {counter} to {}", self.counters[counter].limit));
                self.local.reconfigure(&self.counters);
                self.redis.reconfigure(&self.counters);
            }
            _ => {
                self.log.push("advance 1 s".to_owned());
                self.redis.clock.advance(secs(1));
            }
        }
        self.compare().await;
    }

    fn request(&mut self, claims: &[Claim]) {
        self.log.push(format!(
            "request {:?}",
            claims.iter().map(describe).collect::<Vec<_>>()
        ));
        let waiter = tokio::spawn(self.redis.request(claims));
        self.waiters.push((self.local.request(claims), waiter));
    }

    /// Requires the requests that ended locally, and no others, to end alike on Redis, and then
    /// every key to have the same quota and every counter the same queue.
    async fn compare(&mut self) {
        let mut index = 0;
        let mut ended = Vec::new();
        while let Some((local, _)) = self.waiters.get_mut(index) {
            index += 1;
            if let Poll::Ready(decision) =
                local.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                ended.push((decision.result, self.waiters.remove(index - 1).1));
                index = 0;
            }
        }
        for (expected, waiter) in ended {
            let actual = tokio::time::timeout(TEST_TIMEOUT, waiter).await;
            let actual = actual
                .unwrap_or_else(|_| panic!("no answer: {:#?}", self.log))
                .unwrap()
                .result;
            // A waiter's retry time depends on which others have left by the time it is read.
            let normalize = |result| match to_outcome(result) {
                Some((reason @ (Reason::TimedOut | Reason::Evicted), link, _)) => {
                    Some((reason, link, None))
                }
                outcome => outcome,
            };
            assert_eq!(normalize(&actual), normalize(&expected), "{:#?}", self.log);
            if let (Ok(expected), Ok(actual)) = (expected, actual) {
                self.grants
                    .extend((!expected.is_empty()).then_some([expected, actual]));
            }
        }

        let expected = read_state(&self.local).await;
        let deadline = std::time::Instant::now() + TEST_TIMEOUT;
        loop {
            let actual = read_state(&self.redis).await;
            if actual == expected {
                break;
            }
            assert!(
                std::time::Instant::now() < deadline,
                "{actual:?} != {expected:?}: {:#?}",
                self.log
            );
        }
        assert!(
            !self.waiters.iter().any(|(_, waiter)| waiter.is_finished()),
            "{:#?}",
            self.log
        );
    }
}

fn describe(claim: &Claim) -> String {
    let Claim {
        target,
        cost,
        reserves,
        timeout,
        ..
    } = claim;
    let key = KEYS[usize::from(target.key != KeyId::of(KEYS[0]))];
    format!(
        "{}/{key} {cost} reserves={reserves} {timeout:?}",
        target.counter
    )
}

async fn read_state(subject: &Subject) -> Vec<(u64, (u64, u64, Option<u128>))> {
    let targets = [0, 1].map(|counter| KEYS.map(|key| create_target(counter, key)));
    let read = async |target: &Target| {
        let quota = subject
            .store
            .apply(target, Operation::Inspect)
            .await
            .unwrap();
        (subject.count_queued(target.counter), round_quota(&quota))
    };
    futures_util::future::join_all(targets.as_flattened().iter().map(read)).await
}

#[tokio::test]
async fn redis_answers_every_history_as_the_local_store_does() {
    for seed in list_seeds() {
        let mut history = History::new(seed);
        for _ in 0..STEP_COUNT {
            history.step().await;
        }
        history.local.store.close();
        history.redis.store.close();
        for (local, waiter) in history.waiters {
            assert_eq!(
                to_outcome(&join(waiter).await),
                to_outcome(&local.await.result)
            );
        }
    }
}
